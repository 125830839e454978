//! Messages move beside the application's own use of the driver: its synchronous copies, its graph
//! captures, its last error and its held streams.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{slice, thread};

use memlane::{Buffer, ErrorKind};
use memlane_emulator::Control;

use crate::gpu::{Gpu, Kind, Memory, Vendor};
use crate::link::{LARGE, Link};
use crate::pattern::{assert_same, pattern};
use crate::rank::{Rank, emulator, skip};
use crate::{call, try_call};

cases! {
    a_send_right_after_a_synchronous_copy_delivers_the_new_bytes: 1,
    transfers_follow_hips_synchronous_copies_and_fills: 2,
    an_iovec_follows_the_null_stream_of_each_of_its_devices: 1,
    reading_an_allocation_follows_a_synchronous_fill: 1,
    detection_keeps_the_other_flags_of_a_context: 1,
    traffic_leaves_a_graph_capture_intact: 2,
    a_stream_that_is_capturing_is_refused: 1,
    managed_memory_under_hmm_waits_for_its_stream: 1,
    traffic_leaves_the_applications_last_error: 2,
    the_application_sees_no_error_of_ours: 2,
    a_held_stream_does_not_stop_progress_when_imports_age: 2,
    a_held_stream_does_not_stop_messages_when_imports_are_replaced: 2,
}

/// Leaves the copies of `work` unfinished for as long as nothing waits for them.
fn slowly(work: impl FnOnce()) {
    let control = Control::current();
    control.inspect(|control| {
        control.set("FORBID_NULL_STREAM", 0);
        control.set("DELAY_US", 60_000_000);
    });
    work();
    control.inspect(|control| control.set("DELAY_US", 50));
}

/// The first round of each allocation copies before Memlane has seen it.
fn a_send_right_after_a_synchronous_copy_delivers_the_new_bytes(rank: &mut Rank) {
    rank.needs_cuda();
    let (mut link, host) = (Link::to_itself(&[]), Memory::host(LARGE));
    for &kind in rank.device_kinds() {
        let gpu = Gpu::in_new_context();
        let [memory, scratch] = [kind, Kind::Device].map(|kind| gpu.allocate(kind, LARGE));
        for (round, size) in (0..).zip([LARGE, 8, LARGE, 8, 8, 8, 8, 8, 8]) {
            let mut bytes = pattern(round, size);
            scratch.write(0, &bytes);
            slowly(|| match round % 3 {
                0 => call!(gpu, cuMemcpyHtoD_v2(memory.address, bytes.as_ptr(), size)),
                1 => call!(gpu, cuMemcpyDtoD_v2(memory.address, scratch.address, size)),
                _ => {
                    bytes.fill(round as u8);
                    call!(gpu, cuMemsetD8_v2(memory.address, bytes[0], size));
                }
            });
            let requests = [
                link.start_receive(host.whole()),
                link.start_send(memory.part(0, size)),
            ];
            for request in requests {
                link.wait(request.unwrap()).unwrap();
            }
            assert_same(&host.read(0, size), &bytes, (kind, round));
        }
    }
}

/// The sender's bytes would be old, and the receiver's fill would overwrite what has come. A kernel
/// in the null stream is stood in for by a wait, which ends long after an unordered transfer would.
fn transfers_follow_hips_synchronous_copies_and_fills(rank: &mut Rank) {
    const DEVICE_TO_DEVICE: u32 = 3;
    if rank.vendor != Vendor::Rocm {
        skip("ROCm");
    }
    Control::current().inspect(|control| control.set("FORBID_NULL_STREAM", 0));
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let [memory, scratch] = [(); 2].map(|()| gpu.allocate(Kind::Device, LARGE));
    let flag = gpu.allocate(Kind::Pinned, 4);
    // SAFETY: the word is pinned host memory, which outlives the reference.
    let word = unsafe { AtomicU32::from_ptr(flag.address as *mut u32) };
    link.pass_whole(&memory, 99);
    for round in 0..8 {
        let (size, is_fill) = ([8, LARGE][round & 1], round & 2 != 0);
        let is_late = link.sends == (round & 4 == 0);
        let fill = round as u8 + 1;
        let bytes = match is_fill {
            true => vec![fill; size],
            false => pattern(round as u64, size),
        };
        let (ours, fill) = match link.sends {
            true => (bytes.clone(), fill),
            false => (vec![0; size], 0),
        };
        scratch.write(0, &ours);
        word.store((!is_late).into(), Ordering::SeqCst);
        gpu.on_stream(0).hold_stream(&flag);
        match is_fill {
            true => call!(gpu, hipMemset(memory.address, i32::from(fill), size)),
            false => call!(
                gpu,
                hipMemcpy(memory.address, scratch.address, size, DEVICE_TO_DEVICE)
            ),
        }
        link.meet();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(100));
                word.store(1, Ordering::SeqCst);
            });
            link.transfer(memory.part(0, size)).unwrap();
        });
        gpu.on_stream(0).finish();
        assert_same(&memory.read(0, size), &bytes, round);
        link.meet();
    }
}

/// The late fill is in the last piece, behind one that has no null stream, or another.
fn an_iovec_follows_the_null_stream_of_each_of_its_devices(rank: &mut Rank) {
    if rank.vendor != Vendor::Rocm {
        skip("ROCm");
    }
    Control::current().inspect(|control| control.set("FORBID_NULL_STREAM", 0));
    let ([other, gpu], mut link) = (rank.two_gpus(), Link::to_itself(&[]));
    let (host, flag) = (Memory::host(16), gpu.allocate(Kind::Pinned, 4));
    for (fill, first_gpu, kind) in [(1, gpu, Kind::Managed), (2, other, Kind::Device)] {
        let pieces = [first_gpu.allocate(kind, 8), gpu.allocate(Kind::Device, 8)];
        pieces.iter().for_each(|piece| piece.write(0, &[9; 8]));
        // What may wait for the device is done beforehand.
        (pieces.iter()).for_each(|piece| link.pass_locally(piece, &Memory::host(8), 1));
        flag.write(0, &[0; 4]);
        gpu.on_stream(0).hold_stream(&flag);
        call!(gpu, hipMemset(pieces[1].address, i32::from(fill), 8usize));
        let iovec = Buffer::iovec(pieces.iter().map(|it| (it.pointer(0).cast_const(), 8)));
        let receive = link.start_receive(host.whole()).unwrap();
        let send = link.start_send(iovec.unwrap()).unwrap();
        let early = link.wait_timeout(receive, Duration::from_millis(100));
        flag.write(0, &1u32.to_ne_bytes());
        assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
        link.wait(send).and(link.wait(receive)).unwrap();
        assert_same(&host.read(8, 8), &[fill; 8], kind);
    }
}

fn reading_an_allocation_follows_a_synchronous_fill(rank: &mut Rank) {
    let (gpu, link, mut bytes) = (rank.gpu(), Link::to_itself(&[]), [0; 8]);
    let mut own = (link.context().allocate(rank.vendor.name(), None, 8)).unwrap();
    own.write(0, &bytes).unwrap();
    let control = Control::current();
    control.inspect(|control| {
        control.set("FORBID_NULL_STREAM", 0);
        control.set("DELAY_US", 200_000);
    });
    call!(
        gpu,
        cuMemsetD8_v2(own.as_ptr(), 7u8, 8usize),
        hipMemset(own.as_ptr(), 7, 8usize)
    );
    control.inspect(|control| control.set("DELAY_US", 50));
    own.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [7; 8]);
}

fn detection_keeps_the_other_flags_of_a_context(rank: &mut Rank) {
    const SCHEDULING: u32 = 7;
    const YIELD: u32 = 2;
    const SYNC_MEMOPS: u32 = 0x80;
    rank.needs_cuda();
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    call!(gpu, cuCtxSetFlags(YIELD));
    for (kind, added) in [(Kind::Device, 0), (Kind::Virtual, SYNC_MEMOPS)] {
        link.pass_locally(&gpu.allocate(kind, 8), &Memory::host(8), 1);
        let mut flags = 0u32;
        call!(gpu, cuCtxGetFlags(&raw mut flags));
        assert_eq!(flags & (SCHEDULING | SYNC_MEMOPS), YIELD | added);
    }
}

/// Memory for each route, with a pattern in the sender's.
fn prepare(link: &Link, gpu: Gpu) -> [Memory; 2] {
    [Kind::Device, Kind::Managed].map(|kind| {
        let memory = gpu.allocate(kind, LARGE);
        memory.write(0, &pattern(link.sends.into(), LARGE));
        memory
    })
}

/// Takes each route for the first time, without a driver call of the application's.
fn transfer(link: &mut Link, memories: &[Memory]) {
    for memory in memories {
        for size in [8, LARGE] {
            link.transfer(memory.part(0, size)).unwrap();
        }
    }
    link.meet();
}

fn check(memories: &[Memory]) {
    for memory in memories {
        assert_same(&memory.read(0, LARGE), &pattern(1, LARGE), memory.kind);
    }
}

/// The capturing thread itself makes progress in rank 0, and another thread in rank 1.
fn traffic_leaves_a_graph_capture_intact(rank: &mut Rank) {
    const GLOBAL: u32 = 0;
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memories = prepare(&link, gpu);
    gpu.capturing(|| match link.sends {
        true => transfer(&mut link, &memories),
        false => thread::scope(|scope| _ = scope.spawn(|| transfer(&mut link, &memories))),
    });
    let mut mode = GLOBAL;
    call!(
        gpu,
        cuThreadExchangeStreamCaptureMode(&raw mut mode),
        hipThreadExchangeStreamCaptureMode(&raw mut mode)
    );
    assert_eq!(mode, GLOBAL);
    check(&memories);
}

fn a_stream_that_is_capturing_is_refused(rank: &mut Rank) {
    let (gpu, mut link) = (rank.gpu(), Link::to_itself(&[]));
    let [from, to] = [LARGE; 2].map(|size| gpu.allocate(Kind::Device, size));
    gpu.capturing(|| {
        let error = link
            .start_send(from.whole().after_stream(gpu.stream as _))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.message().contains("capturing"), "{error}");
    });
    assert!(Control::current().is_none_or(|control| control.report().captured_operations == 0));
    link.pass_locally(&from, &to, 1);
}

fn managed_memory_under_hmm_waits_for_its_stream(rank: &mut Rank) {
    if rank.vendor != Vendor::Rocm {
        skip("ROCm");
    }
    Control::current().inspect(|control| control.set("HMM", 1));
    let (gpu, mut link, host) = (rank.gpu(), Link::to_itself(&[]), Memory::host(100));
    let [managed, scratch, flag] =
        [Kind::Managed, Kind::Device, Kind::Pinned].map(|kind| gpu.allocate(kind, 100));
    scratch.write(0, &pattern(1, 100));
    flag.write(0, &[0; 4]);
    gpu.hold_stream(&flag);
    gpu.start_copy(managed.address, scratch.address, 100);
    let receive = link.start_receive(host.whole()).unwrap();
    let send = link
        .start_send(managed.whole().after_stream(gpu.stream as _))
        .unwrap();
    let early = link.wait_timeout(receive, Duration::from_millis(20));
    flag.write(0, &1u32.to_ne_bytes());
    assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
    link.wait(send).and(link.wait(receive)).unwrap();
    assert_same(&host.read(0, 100), &pattern(1, 100), "after the stream");
    assert!(
        link.start_send(host.whole().after_stream(gpu.stream as _))
            .is_err()
    );
}

/// Has HIP refuse a call of Memlane's, and keep it polling, and returns the last error after that.
fn last_error_after_traffic(rank: &mut Rank, before: impl FnOnce(Gpu)) -> i32 {
    if rank.vendor != Vendor::Rocm {
        skip("ROCm");
    }
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &[]));
    let memories = prepare(&link, gpu);
    if let Some(control) = Control::current() {
        control.set("DELAY_US", 20_000);
        control.fail_once("hipHostRegister", 2, 0);
    }
    before(gpu);
    transfer(&mut link, &memories);
    let error = try_call!(gpu, hipGetLastError());
    check(&memories);
    error
}

fn traffic_leaves_the_applications_last_error(rank: &mut Rank) {
    const INVALID_DEVICE: i32 = 101;
    let fail = |gpu: Gpu| assert_eq!(try_call!(gpu, hipSetDevice(1000)), INVALID_DEVICE);
    assert_eq!(last_error_after_traffic(rank, fail), INVALID_DEVICE);
}

fn the_application_sees_no_error_of_ours(rank: &mut Rank) {
    assert_eq!(last_error_after_traffic(rank, drop), 0);
}

/// Runs `work` while one of the receiver's streams waits for it to end.
fn holding_a_stream(link: &mut Link, gpu: Gpu, work: impl FnOnce(&mut Link)) {
    let holder = Gpu::open(gpu.vendor, gpu.device);
    let flag = holder.allocate(Kind::Pinned, 4);
    flag.write(0, &[0; 4]);
    if !link.sends {
        holder.hold_stream(&flag);
    }
    // SAFETY: the word is pinned host memory, which outlives the reference.
    let word = unsafe { AtomicU32::from_ptr(flag.address as *mut u32) };
    let (done, ended) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let watchdog = scope.spawn(move || {
            let in_time = ended.recv_timeout(Duration::from_secs(20)).is_ok();
            word.store(1, Ordering::SeqCst);
            in_time
        });
        work(link);
        _ = done.send(());
        assert!(watchdog.join().unwrap(), "progress waited for the stream");
    });
    holder.finish();
}

fn a_held_stream_does_not_stop_progress_when_imports_age(rank: &mut Rank) {
    let control = emulator();
    let (gpu, mut link) = (
        rank.gpu(),
        Link::new(rank, &[("import_cache_age", "100ms")]),
    );
    let memory = gpu.allocate(Kind::Device, LARGE);
    holding_a_stream(&mut link, gpu, |link| {
        link.pass_whole(&memory, 1);
        if !link.sends {
            let close = rank.either("cuIpcCloseMemHandle", "hipIpcCloseMemHandle");
            link.progress_until(|| control.report().calls(close) > 0);
        }
        link.meet();
        link.pass_whole(&memory, 2);
        link.meet();
    });
    link.progress_until(|| control.report().imported_bytes == 0);
    link.meet();
}

/// The sender reuses one address, and then has more allocations than the receiver's cache holds.
fn a_held_stream_does_not_stop_messages_when_imports_are_replaced(rank: &mut Rank) {
    let control = emulator();
    let settings = [("import_cache_size", "3MiB")];
    let (gpu, mut link) = (rank.gpu(), Link::new(rank, &settings));
    let lasting = gpu.allocate(Kind::Device, LARGE);
    let mut kept = Vec::new();
    holding_a_stream(&mut link, gpu, |link| {
        for seed in 0..8 {
            let fresh = link.sends.then(|| gpu.allocate(Kind::Device, LARGE));
            link.pass_whole(fresh.as_ref().unwrap_or(&lasting), seed);
            kept.extend(fresh.filter(|_| seed >= 3));
        }
        link.meet();
    });
    // What had to be staged meanwhile is mapped now.
    link.progress_until(|| control.report().imported_bytes <= 3 << 20);
    let before = link.counter("fallback.import");
    for memory in if link.sends {
        &kept
    } else {
        slice::from_ref(&lasting)
    }
    .iter()
    .cycle()
    .take(5)
    {
        link.pass_whole(memory, 9);
    }
    assert_eq!(link.counter("fallback.import"), before);
    link.meet();
}
