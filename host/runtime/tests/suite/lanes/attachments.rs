//! The `xpmem` lane beside `shm`. Rank 0 sends. Its buffers are mappings of files, which the stand-in
//! for xpmem can attach, and whose truncation raises `SIGBUS` in the peer as an unmapping does.

#[path = "../../../../../plugins/xpmem/double/rig.rs"]
mod rig;

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use memlane::{Endpoint, ErrorKind, Filter, SendOptions};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::Resource;

use crate::faults::limits::{first_free_descriptor, limit};
use crate::harness::process::{self, Line};
use crate::harness::{Block, Rank, fails, pattern, rank};

const SIZE: usize = 1 << 20;
/// Buffers this far apart share no attachment.
const APART: usize = 8 << 20;

fn command(entry: fn(Line), folder: &tempfile::TempDir) -> Command {
    let mut command = process::command(entry);
    command.envs(rig::environment(folder.path())).envs([
        ("TEST_LANE", "chosen"),
        ("TEST_MEMORY", "host,host"),
        ("MEMLANE_TRANSPORTS", "shm,xpmem"),
        ("MEMLANE_XPMEM_ATTACHMENTS", "4"),
    ]);
    command
}

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        mod on_shm {
            $(#[test]
            #[ignore = "rig: xpmem"]
            fn $name() {
                let folder = tempfile::tempdir().unwrap();
                let entry = |line| super::rank::play(line, super::$name);
                super::process::run("the two ranks", super::command(entry, &folder));
            })*
        }
    };
}

cases! {
    a_buffer_is_attached_once_and_both_sides_copy,
    attachments_are_bounded,
    the_kernel_copies_once_the_application_has_taken_sigbus,
    a_sender_that_died_with_its_buffer_attached_is_an_error,
    a_buffer_that_was_unmapped_after_a_forced_close_is_an_error,
    a_forked_childs_worker_shares_its_own_memory_and_not_its_parents,
    a_sender_without_descriptors_sends_over_shm,
}

/// The file's name ends in its descriptor, by which the stand-in finds it.
fn mapping(length: usize) -> (OwnedFd, Block) {
    mapping_at(std::ptr::null_mut(), length)
}

fn mapping_at(place: *mut u8, length: usize) -> (OwnedFd, Block) {
    static NEXT: AtomicI32 = AtomicI32::new(500);
    let number = NEXT.fetch_add(1, Relaxed);
    let name = CString::new(format!("xpmem-double-{number}")).unwrap();
    let file = memfd_create(name, MemfdFlags::CLOEXEC).unwrap();
    let file = rustix::io::fcntl_dupfd_cloexec(file, number).unwrap();
    assert_eq!(file.as_raw_fd(), number);
    ftruncate(&file, length as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let mut flags = MapFlags::SHARED;
    flags.set(MapFlags::FIXED, !place.is_null());
    let start = unsafe { mmap(place.cast(), length, access, flags, &file, 0) };
    (file, Block::on_host(start.unwrap().cast(), length))
}

fn pass(rank: &mut Rank, peer: Endpoint, tag: u64, block: Block) {
    if rank.index == 0 {
        block.write(0, &pattern(tag, block.length));
        let send = unsafe { rank.post_send(peer, tag, block.buffer(), SendOptions::new()) };
        // It keeps polling, so that it can take its share.
        let send = send.unwrap();
        while rank.is_pending(send) {
            rank.progress();
        }
        rank.succeeds(send);
    } else {
        let receive = unsafe { rank.post_receive(Filter::tag(tag), block.buffer()) };
        rank.succeeds(receive.unwrap());
        assert!(block.read() == pattern(tag, block.length));
    }
}

fn counted(rank: &mut Rank, name: &str) -> usize {
    rank.counter(&format!("xpmem.{name}")) as usize
}

fn a_buffer_is_attached_once_and_both_sides_copy(rank: &mut Rank, peer: Endpoint) {
    const LONG: usize = 4 * SIZE + 13;
    let (_file, block) = mapping(LONG + 3);
    let block = block.part(3, LONG);
    // The sender attaches the receiver's buffer when it first takes a piece.
    for round in 1.. {
        pass(rank, peer, round as u64, block);
        let attachments = counted(rank, "attachments");
        rank.tell_number(attachments as u64);
        let theirs = rank.hear_number() as usize;
        if rank.index == 1 {
            assert_eq!(counted(rank, "attached_bytes"), round * LONG);
            assert_eq!(counted(rank, "kernel_bytes"), 0);
        }
        if round >= 5 && attachments.min(theirs) > 0 {
            assert!(rank.index == 1 || attachments == 1);
            break;
        }
    }
    assert!(rank.counter("lane.xpmem.bytes") as usize >= 5 * LONG);
    assert!((rank.counter("lane.shm.bytes") as usize) < SIZE);
    leave(rank);
}

/// Ends the test without the harness's check that one lane has carried everything.
fn leave(rank: &mut Rank) {
    if let Some(mut child) = rank.child.take() {
        rank.barrier();
        assert!(child.reap().success());
    } else if rank.index == 1 {
        rank.barrier();
    }
    rank.worker = None;
    std::process::exit(0)
}

fn attachments_are_bounded(rank: &mut Rank, peer: Endpoint) {
    let (_file, block) = mapping(12 * APART);
    let attached_size = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let lines = maps
            .lines()
            .filter(|line| line.contains(" rw-s ") && !line.contains("memlane"));
        let sizes = lines.map(|line| {
            let mut ends = line
                .split(['-', ' '])
                .map(|end| usize::from_str_radix(end, 16).unwrap());
            ends.next().unwrap().abs_diff(ends.next().unwrap())
        });
        sizes.sum::<usize>().saturating_sub(block.length)
    };
    for round in 0..24 {
        pass(
            rank,
            peer,
            round as u64,
            block.part(round % 12 * APART, SIZE),
        );
        // Each of the four spans at most two units.
        assert!(attached_size() <= 4 * (4 << 20));
    }
    if rank.index == 1 {
        assert!(attached_size() >= 2 << 20 && counted(rank, "attachments") >= 24);
        assert_eq!(counted(rank, "attached_bytes"), 24 * SIZE);
    }
    leave(rank);
}

fn the_kernel_copies_once_the_application_has_taken_sigbus(rank: &mut Rank, peer: Endpoint) {
    let (_file, block) = mapping(SIZE);
    pass(rank, peer, 1, block);
    unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
    rank.barrier();
    let attachments = counted(rank, "attachments");
    pass(rank, peer, 2, block);
    assert_eq!(counted(rank, "attachments"), attachments);
    assert_eq!(counted(rank, "kernel_bytes"), rank.index * SIZE);
    leave(rank);
}

/// Rank 1 sends here. Its second message is announced, and then it takes its buffer away.
fn after_an_announcement(rank: &mut Rank, peer: Endpoint, end: fn(&mut Rank, Endpoint)) {
    let (file, block) = mapping(SIZE);
    let is_sender = rank.index == 1;
    rank.index = usize::from(!is_sender);
    pass(rank, peer, 1, block);
    rank.index = usize::from(is_sender);
    if is_sender {
        unsafe { rank.post_send(peer, 2, block.buffer(), SendOptions::new()) }.unwrap();
        rank.settle(peer);
        rank.quiet_barrier();
        end(rank, peer);
        ftruncate(file, 0).unwrap();
        unsafe { libc::munmap(block.start.cast(), SIZE) };
        rank.tell(b"gone");
        let is_killed = rank.line.hear() == b"die";
        unsafe { libc::raise(libc::SIGKILL * i32::from(is_killed)) };
        return leave(rank);
    }
    assert_eq!(counted(rank, "attached_bytes"), SIZE);
    rank.settle(peer);
    rank.quiet_barrier();
    rank.line.hear();
}

/// The receiver has made no progress, so it still takes the sender for alive and touches its buffer.
fn is_refused(rank: &mut Rank) {
    let (request, _) = rank.receiving(Filter::tag(2), SIZE);
    let result = rank.wait_timeout(request, Duration::from_secs(30));
    fails(result, ErrorKind::PeerFailed);
    assert_eq!(counted(rank, "attached_bytes"), SIZE);
    assert_eq!(
        counted(rank, "kernel_bytes"),
        SIZE,
        "the copy did not fault"
    );
}

fn a_sender_that_died_with_its_buffer_attached_is_an_error(rank: &mut Rank, peer: Endpoint) {
    after_an_announcement(rank, peer, |_, _| {});
    rank.tell(b"die");
    assert!(!rank.child.take().unwrap().reap().success());
    is_refused(rank);
    leave(rank);
}

fn a_buffer_that_was_unmapped_after_a_forced_close_is_an_error(rank: &mut Rank, peer: Endpoint) {
    after_an_announcement(rank, peer, |rank, peer| {
        let close = rank.force_close(peer).unwrap();
        rank.succeeds(close);
    });
    let (request, _) = rank.receiving(Filter::tag(2), SIZE);
    fails(rank.result(request), ErrorKind::PeerFailed);
    rank.tell(b"live");
    leave(rank);
}

/// Parent and child have different memory at the same address.
fn a_forked_childs_worker_shares_its_own_memory_and_not_its_parents(rank: &mut Rank, _: Endpoint) {
    const LONG: usize = 4 * SIZE;
    let (_file, block) = mapping(LONG);
    if rank.index == 1 {
        block.write(0, &pattern(0, LONG));
        process::forked(|| {
            let (_file, own) = mapping_at(block.start, LONG);
            own.write(0, &pattern(1, LONG));
            rank.worker = Some(rank.context().worker().unwrap());
            let peer = rank.reconnect();
            let send = unsafe { rank.post_send(peer, 1, own.buffer(), SendOptions::new()) };
            rank.succeeds(send.unwrap());
        });
    } else {
        let receive = unsafe { rank.post_receive(Filter::tag(1), block.buffer()) };
        rank.succeeds(receive.unwrap());
        assert!(block.read() == pattern(1, LONG));
        assert_eq!(counted(rank, "attached_bytes"), LONG);
    }
    leave(rank);
}

/// It cannot accept the receiver's connection.
fn a_sender_without_descriptors_sends_over_shm(rank: &mut Rank, peer: Endpoint) {
    let (_file, block) = mapping(SIZE);
    rank.settle(peer);
    // Housekeeping takes the last descriptors that `shm` needs.
    rank.wait_until(Some(Duration::from_millis(50)), |_| false);
    if rank.index == 0 {
        limit(Resource::Nofile, Some(first_free_descriptor()));
    }
    rank.barrier();
    pass(rank, peer, 1, block);
    assert!(rank.index == 0 || rank.counter("lane.shm.bytes") as usize >= SIZE);
    leave(rank);
}

/// A crash handler that is for one use expects the second fault to end the process.
#[test]
#[ignore = "rig: xpmem"]
fn the_applications_own_sigbus_still_ends_it() {
    extern "C" fn report(_: i32) {
        static CALLS: AtomicI32 = AtomicI32::new(0);
        assert_eq!(CALLS.fetch_add(1, Relaxed), 0);
        eprintln!("reported");
    }
    fn fault(handler: libc::sighandler_t) {
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_RESETHAND);
        unsafe { libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut()) };
        let _worker = crate::harness::cases::context().worker().unwrap();
        let (file, block) = mapping(SIZE);
        ftruncate(file, 0).unwrap();
        unsafe { block.start.write_volatile(1) };
    }
    let folder = tempfile::tempdir().unwrap();
    let entries: [fn(Line); 2] = [
        |_| fault(libc::SIG_DFL),
        |_| fault(report as *const () as _),
    ];
    for (entry, is_reported) in entries.into_iter().zip([false, true]) {
        let (status, output) = process::try_run(command(entry, &folder));
        assert_eq!(status.signal(), Some(libc::SIGBUS), "{output}");
        assert_eq!(output.contains("reported"), is_reported);
    }
}

/// With no other lane it carries the envelopes too. The stand-in cannot attach these buffers, so
/// every copy faults and is done again by the kernel.
#[test]
#[ignore = "rig: xpmem"]
fn the_suite_passes_on_xpmem_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mut variables = rig::environment(folder.path());
    variables.push(("MEMLANE_TRANSPORTS", "xpmem".into()));
    crate::harness::chosen::passes(&[], variables, "host", &[]);
}
