//! Large messages on one node that do not go by one read between devices: how often a CPU copies them,
//! and what becomes of a write into the receiver's memory when either side gives up.

use std::time::Duration;

use memlane::{Buffer, ErrorKind, Request};
use memlane_emulator::Control;

use super::costs::{Added, SET_UP, settle};
use crate::call;
use crate::gpu::{Kind, Memory};
use crate::link::{LARGE, Link};
use crate::pattern::{assert_same, pattern};
use crate::rank::{Rank, emulator};

cases! {
    cpus_copy_only_ordinary_host_memory_and_only_once: 2,
    writes_arrive_whole_across_windows_and_from_rows: 2,
    without_a_fast_link_the_sender_writes: 2,
    refused_writes_take_another_route: 2,
    memory_that_is_no_longer_pinned_is_not_offered_as_pinned: 2,
    a_write_that_has_not_begun_is_revoked: 2,
    a_receive_outlasts_a_write_that_has_begun: 2,
    a_receive_fails_when_its_writer_dies: 2,
}

/// The payload that this rank's CPU has copied: in the runtime, and in the lane's ways of getting.
fn copied_by_cpu(link: &mut Link) -> u64 {
    // A plugin publishes its counts at housekeeping.
    link.wait_until(Some(Duration::from_millis(20)), |_| false);
    link.progress();
    let ways = [
        ("rendezvous.copied", 1),
        ("shm.single_copy", 1),
        ("shm.mapped", 1),
        ("shm.pipelined", 2),
    ];
    (ways.iter())
        .map(|(way, copies)| copies * link.counter(&format!("{way}.bytes")))
        .sum()
}

fn cpus_copy_only_ordinary_host_memory_and_only_once(rank: &mut Rank) {
    let other = u32::from_ne_bytes(
        rank.swap(&std::process::id().to_ne_bytes())
            .try_into()
            .unwrap(),
    );
    // SAFETY: it only lets the other rank read this one's memory where Yama would not.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(other)) };
    let (gpu, without_ipc) = (rank.gpu(), format!("^{}", rank.lane("ipc")));
    let [device, pinned, host] =
        [Kind::Device, Kind::Pinned, Kind::Host].map(|kind| gpu.allocate(kind, LARGE));
    let check =
        |link: &mut Link, ends: [&Memory; 2], [by_cpus, by_gpus]: [usize; 2], what: &str| {
            let memory = ends[usize::from(!link.sends)];
            link.pass_whole(memory, 1);
            let before = copied_by_cpu(link);
            let mut work = || _ = link.transfer(memory.whole()).unwrap();
            if let Some(control) = Control::current() {
                let added = Added::by(control, work);
                let moved = added.of(|all| {
                    all.host_to_device_bytes + all.device_to_host_bytes + all.device_to_device_bytes
                });
                assert_eq!(link.total(moved), (by_gpus * LARGE) as u64, "{what}");
                assert_eq!(
                    added.calls(&SET_UP)
                        + added.of(|all| all.pageable_copies + all.host_to_host_bytes),
                    0,
                    "{what}"
                );
            } else {
                work();
            }
            let copied = copied_by_cpu(link) - before;
            assert_eq!(link.total(copied), (by_cpus * LARGE) as u64, "{what}");
        };
    let mut link = Link::new(rank, &[]);
    let mappable = link.mappable(LARGE);
    for (other, by_cpus, name) in [
        (&pinned, 0, "pinned"),
        (&mappable, 0, "mappable"),
        (&host, 1, "ordinary"),
    ] {
        check(
            &mut link,
            [&device, other],
            [by_cpus, 1],
            &format!("to {name} memory"),
        );
        check(
            &mut link,
            [other, &device],
            [by_cpus, 1],
            &format!("from {name} memory"),
        );
    }
    let mut link = Link::new(rank, &[("transports", &without_ipc)]);
    check(&mut link, [&device; 2], [0, 2], "staged");
}

fn writes_arrive_whole_across_windows_and_from_rows(rank: &mut Rank) {
    const WINDOW: usize = 16 << 20;
    const ROWS: usize = 3000;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let (device, mappable) = (
        gpu.allocate(Kind::Device, WINDOW + LARGE),
        link.mappable(WINDOW + LARGE),
    );
    for is_host in [link.sends, !link.sends] {
        link.pass(
            if is_host { &mappable } else { &device },
            WINDOW - 70_001,
            LARGE,
            is_host as u64 ^ rank.index as u64,
        );
    }
    let (bytes, host) = (pattern(3, 500 * ROWS), Memory::host(333 * ROWS));
    let rows = Vec::from_iter(bytes.chunks(500).flat_map(|row| &row[..333]).copied());
    device.write(0, &bytes);
    for (target, offset) in [(&*mappable, WINDOW - 1000), (&host, 0)] {
        let buffer = match link.sends {
            true => Buffer::strided(device.pointer(0), 333, 500, ROWS).unwrap(),
            false => target.part(offset, rows.len()),
        };
        link.transfer(buffer).unwrap();
        if !link.sends {
            assert_same(&target.read(offset, rows.len()), &rows, offset);
        }
    }
    link.meet();
}

fn without_a_fast_link_the_sender_writes(rank: &mut Rank) {
    let control = emulator();
    let (gpus, mut link) = (rank.two_gpus(), Link::new(rank, &[]));
    for (has_fast_link, size, copier) in [(1, LARGE, 1), (0, LARGE, 0), (0, 64 << 10, 1)] {
        control.set("FAST_LINKS", has_fast_link);
        let memory = gpus[rank.index].allocate(Kind::Device, size);
        let added = Added::by(control, || link.pass_whole(&memory, size as u64));
        let expected = if rank.index == copier { size } else { 0 };
        assert_eq!(added.of(|report| report.ipc_bytes), expected as u64);
        link.meet();
    }
    if link.sends {
        control.fail(
            rank.either("cuIpcOpenMemHandle", "hipIpcOpenMemHandle"),
            999,
        );
    }
    let memory = gpus[rank.index].allocate(Kind::Device, LARGE);
    let added = Added::by(control, || link.pass_whole(&memory, 3));
    assert_eq!(
        added.of(|report| report.ipc_bytes),
        (rank.index * LARGE) as u64
    );
    assert_eq!(link.counter("fallback.write"), rank.index as u64);
    link.meet();
}

/// The sender's driver first fails one copy of many, and then pins nothing more.
fn refused_writes_take_another_route(rank: &mut Rank) {
    let (control, gpu, mut link) = (emulator(), rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate(
        if link.sends { Kind::Device } else { Kind::Host },
        4 * LARGE,
    );
    let (mappable, bytes) = (link.mappable(4 * LARGE), pattern(1, 4 * LARGE));
    if link.sends {
        memory.write(0, &bytes);
        control.fail_once(rank.either("cuMemcpyAsync", "hipMemcpyAsync"), 999, 2);
    }
    link.transfer(memory.whole()).unwrap();
    assert_same(&memory.read(0, 4 * LARGE), &bytes, "in part");
    assert_eq!(link.counter("fallback.write"), rank.index as u64);
    control.fail(rank.either("cuMemHostRegister", "hipHostRegister"), 999);
    link.pass_whole(if link.sends { &memory } else { &mappable }, 2);
    assert!(link.sends || link.counter("fallback.write") > 1);
    link.meet();
}

fn memory_that_is_no_longer_pinned_is_not_offered_as_pinned(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate([Kind::Host, Kind::Device][rank.index], LARGE);
    let (address, ipc) = (memory.address, rank.lane_bytes("ipc"));
    if link.sends {
        call!(
            gpu,
            cuMemHostRegister_v2(address, LARGE, 3),
            hipHostRegister(address, LARGE, 3)
        );
    }
    link.pass_whole(&memory, 1);
    if link.sends {
        call!(
            gpu,
            cuMemHostUnregister(address),
            hipHostUnregister(address)
        );
    }
    link.pass_whole(&memory, 2);
    let counts = [&ipc, "fallback.write"].map(|name| link.counter(name));
    assert_eq!(counts, [LARGE as u64, 0]);
    link.meet();
}

/// Returns with the receiver having asked for a write into its own buffer, and the sender not having
/// seen that.
fn ask_for_a_write(rank: &mut Rank, link: &mut Link, memory: &Memory) -> Request {
    link.pass_whole(memory, 1);
    link.meet();
    if link.sends {
        memory.write(0, &pattern(2, LARGE));
        let request = link.start_send(memory.whole()).unwrap();
        link.push();
        rank.swap(&[]);
        return request;
    }
    rank.hear();
    let request = link.start_receive(memory.whole()).unwrap();
    assert!(
        link.wait_timeout(request, Duration::from_millis(20))
            .is_err()
    );
    rank.tell(&[]);
    request
}

fn a_write_that_has_not_begun_is_revoked(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let (device, mappable) = (gpu.allocate(Kind::Device, LARGE), link.mappable(LARGE));
    let memory = if link.sends { &device } else { &mappable };
    let (request, peer) = (ask_for_a_write(rank, &mut link, memory), link.peer);
    if link.sends {
        rank.hear();
        assert!(link.wait(request).is_err());
        return rank.tell(&[]);
    }
    link.force_close(peer).unwrap();
    assert_eq!(link.wait(request).unwrap_err().kind(), ErrorKind::Cancelled);
    rank.swap(&[]);
    assert_same(
        &mappable.read(0, LARGE),
        &pattern(1, LARGE),
        "after the close",
    );
}

/// Has the sender start its copy, which then stands still.
fn begin_write(rank: &mut Rank, link: &mut Link, control: Control) {
    if link.sends {
        control.set("PAUSED", 1);
        link.progress_until(|| control.report().pending_operations > 0);
    }
    rank.swap(&[]);
}

/// The sender makes no call after it has started its copy.
fn a_receive_outlasts_a_write_that_has_begun(rank: &mut Rank) {
    let (control, gpu) = (emulator(), rank.gpu());
    for is_direct in [true, false] {
        let own = gpu.allocate([Kind::Device, Kind::Host][rank.index], LARGE);
        let mut link = Link::new(rank, &[]);
        let mappable = link.mappable(LARGE);
        let memory = if is_direct && !link.sends {
            &mappable
        } else {
            &own
        };
        let (request, peer) = (ask_for_a_write(rank, &mut link, memory), link.peer);
        begin_write(rank, &mut link, control);
        if link.sends {
            rank.hear();
            control.set("PAUSED", 0);
            settle(control);
            rank.swap(&[]);
            continue;
        }
        link.force_close(peer).unwrap();
        let patience = Duration::from_millis(if is_direct { 50 } else { 60_000 });
        let mut outcome = link.wait_timeout(request, patience).unwrap_err().kind();
        rank.swap(&[]);
        if is_direct {
            assert_eq!(outcome, ErrorKind::TimedOut);
            outcome = link.wait(request).unwrap_err().kind();
        }
        assert_eq!(outcome, ErrorKind::Cancelled);
        assert_same(
            &memory.read(0, LARGE),
            &pattern(1 + u64::from(is_direct), LARGE),
            is_direct,
        );
        rank.tell(&[]);
    }
}

fn a_receive_fails_when_its_writer_dies(rank: &mut Rank) {
    let (control, gpu, mut link) = (emulator(), rank.gpu(), Link::new(rank, &[]));
    let memory = gpu.allocate([Kind::Pinned, Kind::Device][rank.index], LARGE);
    let request = ask_for_a_write(rank, &mut link, &memory);
    begin_write(rank, &mut link, control);
    if link.sends {
        // SAFETY: it only ends the process, without any clean-up.
        unsafe { libc::_exit(0) }
    }
    assert_eq!(
        link.wait(request).unwrap_err().kind(),
        ErrorKind::PeerFailed
    );
}
