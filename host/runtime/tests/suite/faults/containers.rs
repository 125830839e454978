//! What containers take away, or keep apart.

use std::ffi::CStr;
use std::time::Duration;
use std::{env, fs, ptr, thread};

use memlane::Endpoint;
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::harness::process::Line;
use crate::harness::*;

on_lanes! { [shm_as_root]
    dev_shm_may_be_read_only: HOST_AND_ALLOCATED.after(|| cover(c"/dev/shm", libc::MS_RDONLY, c"")),
    dev_shm_may_be_tiny: HOST_AND_ALLOCATED.after(|| cover(c"/dev/shm", 0, c"size=4k")),
    dev_shm_may_be_absent: HOST_AND_ALLOCATED.after(remove_dev_shm),
    each_rank_may_have_its_own_ipc_namespace: HOST_AND_ALLOCATED.after(|| unshare(libc::CLONE_NEWIPC)),
    each_rank_may_be_process_one_of_its_own_namespace: HOST_AND_ALLOCATED.after(become_process_one),
    a_dead_peer_in_another_pid_namespace_is_noticed: HOST.after(become_process_one),
    a_user_namespace_may_deny_single_copies: HOST_AND_ALLOCATED.after(second_enters_a_user_namespace),
}

on_lanes! { [tcp_as_root]
    another_user_is_reached_by_tcp: HOST.with(&[("MEMLANE_TRANSPORTS", "shm,tcp")]).after(second_is_nobody),
}

on_lanes! { [shm_denied]
    denied_single_copies_are_pipelined_and_explained: HOST,
}

on_lanes! { [shm]
    single_copies_may_be_denied_to_the_sender_after_the_start: HOST,
    single_copies_may_be_denied_to_the_receiver_after_the_start: HOST,
}

fn dev_shm_may_be_read_only(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
}

fn dev_shm_may_be_tiny(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
}

fn dev_shm_may_be_absent(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
}

fn each_rank_may_have_its_own_ipc_namespace(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
}

fn each_rank_may_be_process_one_of_its_own_namespace(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
}

#[track_caller]
pub fn unshare(namespaces: libc::c_int) {
    assert_eq!(
        unsafe { libc::unshare(namespaces) },
        0,
        "this test needs root"
    );
}

/// Mounts a new file system on a folder, for this thread and its children alone.
fn cover(folder: &CStr, flags: libc::c_ulong, options: &CStr) {
    unshare(libc::CLONE_NEWNS);
    let private = libc::MS_REC | libc::MS_PRIVATE;
    let kind = if folder == c"/proc" {
        c"proc"
    } else {
        c"tmpfs"
    }
    .as_ptr();
    unsafe {
        assert_eq!(
            libc::mount(
                ptr::null(),
                c"/".as_ptr(),
                ptr::null(),
                private,
                ptr::null()
            ),
            0
        );
        assert_eq!(
            libc::mount(kind, folder.as_ptr(), kind, flags, options.as_ptr().cast()),
            0
        );
    }
}

fn remove_dev_shm() {
    cover(c"/dev", 0, c"");
    fs::write("/dev/null", "").unwrap();
}

/// Returns in a child, which has one thread. This process only passes its exit code on.
fn go_on_in_a_child() {
    if let Some(child) = Pid::from_raw(unsafe { libc::fork() }) {
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        unsafe { libc::_exit(status.exit_status().unwrap_or(1)) }
    }
}

/// Both ranks get the same process id, and the same descriptor numbers.
fn become_process_one() {
    unshare(libc::CLONE_NEWPID);
    go_on_in_a_child();
    cover(c"/proc", 0, c"");
    assert_eq!(std::process::id(), 1);
}

fn a_dead_peer_in_another_pid_namespace_is_noticed(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    rank.barrier();
    if rank.index == 1 {
        unsafe { libc::_exit(0) }
    }
    rank.child = None;
    let result = rank.receive(memlane::Filter::ANY.source(peer), &mut []);
    fails(result, memlane::ErrorKind::PeerFailed);
}

fn second_enters_a_user_namespace() {
    if rank::is_second() {
        go_on_in_a_child();
        unshare(libc::CLONE_NEWUSER);
        fs::write("/proc/self/uid_map", "0 0 1").unwrap();
    }
}

/// As under Yama, the receiver may read its own memory, and learns only from a peer that it may not
/// read that one's.
fn a_user_namespace_may_deny_single_copies(rank: &mut Rank, peer: Endpoint) {
    static BYTE: u8 = 1;
    if rank.index == 0 {
        rank.tell_number(std::process::id().into());
        rank.tell_number(&raw const BYTE as u64);
    } else {
        let (sender, address, mut room) = (rank.hear_number(), rank.hear_number(), 0_u8);
        let [local, remote] = [&raw mut room, address as *mut u8].map(|start| libc::iovec {
            iov_base: start.cast(),
            iov_len: 1,
        });
        let read = unsafe { libc::process_vm_readv(sender as i32, &local, 1, &remote, 1, 0) };
        let error = std::io::Error::last_os_error().raw_os_error();
        assert_eq!((read, error), (-1, Some(libc::EPERM)));
    }
    rank.exercise(peer);
}

fn second_is_nobody() {
    if rank::is_second() {
        assert_eq!(unsafe { libc::setuid(65534) }, 0, "this test needs root");
    }
}

fn another_user_is_reached_by_tcp(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
    let notes = rank.routes(peer).unwrap().notes;
    assert!(
        rank.index == 1 || notes.iter().any(|note| note.contains("another user")),
        "{notes:?}"
    );
}

fn denied_single_copies_are_pipelined_and_explained(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
    let notes = rank.routes(peer).unwrap().notes;
    assert!(
        notes.iter().any(|note| note.contains("process_vm_readv")),
        "{notes:?}"
    );
    // The plugin adds its counts during housekeeping.
    while rank.counter("shm.pipelined.bytes") == 0 {
        rank.progress();
    }
    assert_eq!(rank.counter("shm.single_copy.bytes"), 0);
}

fn deny_late(rank: &mut Rank, peer: Endpoint, denied: usize) {
    if rank.index == denied {
        seccomp::deny_single_copy();
    }
    rank.exercise(peer);
}

fn single_copies_may_be_denied_to_the_sender_after_the_start(rank: &mut Rank, peer: Endpoint) {
    deny_late(rank, peer, 0);
}

fn single_copies_may_be_denied_to_the_receiver_after_the_start(rank: &mut Rank, peer: Endpoint) {
    deny_late(rank, peer, 1);
}

fn start_up_again_and_again(line: Line) {
    line.tell(b"");
    loop {
        let context = cases::context();
        let (mut first, mut second) = (context.worker().unwrap(), context.worker().unwrap());
        let to = first.connect(second.address()).unwrap();
        first.establish(to).unwrap();
        first.allocate("host", None, 4096).unwrap();
        second.progress();
    }
}

#[test]
#[ignore = "rig: root"]
fn a_process_that_is_killed_during_start_up_leaves_nothing() {
    let kill_often = |_| {
        cover(c"/dev/shm", 0, c"");
        for pause in 0..30 {
            let (mut victim, line) = Process::start(process::command(start_up_again_and_again));
            line.hear();
            thread::sleep(Duration::from_micros(150 * pause));
            victim.signal(Signal::KILL);
            assert_eq!(victim.reap().code(), None);
        }
        for folder in ["/dev/shm".into(), env::temp_dir()] {
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        }
    };
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Lane::Shm.command(kill_often));
    let places = ["TMPDIR", "HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"];
    command
        .current_dir(&folder)
        .envs(places.map(|place| (place, folder.path())));
    process::run("the killer", command);
}
