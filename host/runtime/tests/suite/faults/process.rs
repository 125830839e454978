//! The application's process stays its own.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::{fs, ptr};

use memlane::{Endpoint, ErrorKind, Filter, SendOptions, SharedWorker};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::harness::process::{Line, try_run};
use crate::harness::*;

on_lanes! { [shm tcp verbs]
    no_signal_function_or_thread_is_touched: HOST_AND_ALLOCATED.after(note_the_process),
    floating_point_traps_stay_quiet: HOST.after(trap_floating_point),
    traffic_goes_on_across_fork_and_system: HOST_AND_ALLOCATED,
    every_descriptor_is_closed_on_exec: HOST_AND_ALLOCATED.after(note_the_process),
}

on_lanes! { [shm tcp]
    a_peer_that_calls_exec_is_gone_although_its_process_lives: HOST,
}

#[derive(Debug, PartialEq)]
struct Traits {
    handlers: Vec<usize>,
    blocked: String,
    /// Where the functions that others patch are, and their first instructions.
    functions: Vec<(usize, [u8; 32])>,
    threads: Vec<String>,
}

fn traits() -> Traits {
    const PATCHED: [&CStr; 8] = [
        c"mmap", c"munmap", c"mremap", c"madvise", c"brk", c"shmat", c"malloc", c"free",
    ];
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    let function = |name: &CStr| unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (address as usize, *address.cast())
    };
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).unwrap();
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    Traits {
        handlers: (1..=libc::SIGRTMAX()).map(handler).collect(),
        blocked: status
            .lines()
            .filter(|line| line.starts_with("SigBlk"))
            .collect(),
        functions: PATCHED.map(function).into(),
        threads: tasks.map(|task| name(task.unwrap())).collect(),
    }
}

fn descriptors_that_survive_exec() -> BTreeSet<i32> {
    (0..1024)
        .filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0)
        .collect()
}

static BEFORE: OnceLock<(Traits, BTreeSet<i32>)> = OnceLock::new();

fn note_the_process() {
    // Rust ignores it, and C programs do not.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    BEFORE
        .set((traits(), descriptors_that_survive_exec()))
        .unwrap();
}

fn no_signal_function_or_thread_is_touched(rank: &mut Rank, peer: Endpoint) {
    rank.exercise(peer);
    let mut after = traits();
    if rank.lane == Lane::Verbs {
        // One answers for busy workers, and the other watches the memory that stays registered.
        let is_needed = |name: &str| matches!(name.trim(), "memlane-verbs" | "memlane-unmaps");
        after.threads.retain(|name| !is_needed(name));
    }
    assert_eq!(after, BEFORE.get().unwrap().0);
    rank.barrier();
    if rank.index == 1 {
        unsafe { libc::_exit(0) }
    }
    // Writing to a peer that is gone raises no SIGPIPE.
    rank.child.take().unwrap().reap();
    while rank.send(peer, 0, &[0; 100]).is_ok() {}
}

fn every_descriptor_is_closed_on_exec(rank: &mut Rank, peer: Endpoint) {
    rank.waker().unwrap();
    let listener = rank.listen("127.0.0.1:0", b"").unwrap();
    let _client = std::net::TcpStream::connect(rank.listener_address(listener).unwrap()).unwrap();
    rank.exercise(peer);
    assert_eq!(descriptors_that_survive_exec(), BEFORE.get().unwrap().1);
}

fn a_peer_that_calls_exec_is_gone_although_its_process_lives(rank: &mut Rank, peer: Endpoint) {
    rank.pass(peer, 1, 8);
    rank.barrier();
    if rank.index == 1 {
        panic!("{}", Command::new("sleep").arg("600").exec());
    }
    let mut child = rank.child.take().unwrap();
    let result = rank.receive(Filter::ANY.source(peer), &mut []);
    fails(result, ErrorKind::PeerFailed);
    child.signal(Signal::KILL);
    assert_eq!(child.reap().code(), None);
}

fn trap_floating_point() {
    #[link(name = "m")]
    unsafe extern "C" {
        fn feenableexcept(exceptions: libc::c_int) -> libc::c_int;
    }
    // Invalid operations, divisions by zero and overflows. Most Arm cores cannot trap.
    let is_x86 = cfg!(target_arch = "x86_64");
    assert!(unsafe { feenableexcept(if is_x86 { 0b1101 } else { 0b111 }) } >= 0 || !is_x86);
}

fn floating_point_traps_stay_quiet(rank: &mut Rank, peer: Endpoint) {
    assert!(rank.lanes().len() >= 2 && !rank.context().settings().is_empty());
    rank.exercise(peer);
}

fn traffic_goes_on_across_fork_and_system(rank: &mut Rank, peer: Endpoint) {
    const SIZE: usize = 2 << 20;
    let (_, exposed) = rank.expose(8);
    let key = rank.key(peer);
    for tag in 0..4 {
        let (send, receive) = (
            rank.sending(peer, tag, SIZE),
            rank.receiving(Filter::tag(tag), SIZE),
        );
        rank.progress();
        if tag % 2 == 0 {
            assert_eq!(unsafe { libc::system(c"exit 3".as_ptr()) }, 3 << 8);
        } else if let Some(child) = Pid::from_raw(unsafe { libc::fork() }) {
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
        } else {
            rank.worker = None;
            std::process::exit(0);
        }
        rank.succeeds(send);
        rank.receives(receive, tag, SIZE);
    }
    rank.put(&key, key.address(), b"12345678").unwrap();
    rank.flushed(peer).unwrap();
    rank.barrier();
    same(&exposed.read(), b"12345678");
}

/// Leaves with transfers under way, a progress thread running, and nothing dropped.
fn exit_in_mid_transfer(_: Line) {
    let context = cases::context();
    let (mut sender, mut receiver) = (context.worker().unwrap(), context.worker().unwrap());
    let to = sender.connect(receiver.address()).unwrap();
    receiver.allocate("host", None, 1 << 20).unwrap();
    let _ = receiver.start_receive(Filter::tag(1), vec![0; 32 << 20]);
    let receiver = SharedWorker::new(receiver).unwrap();
    receiver.start_progress_thread().unwrap();
    sender.send(to, 0, b"connected").unwrap();
    assert_eq!(sender.counters()["sent.eager.messages"], 1);
    let _ = sender.start_send(to, 1, vec![1; 32 << 20], SendOptions::new());
    sender.progress();
    std::process::exit(7);
}

#[test]
fn the_stats_setting_prints_the_counters_once_at_exit() {
    let mut command = Lane::Shm.command(exit_in_mid_transfer);
    command.env("MEMLANE_STATS", "on").env_remove("MEMLANE_LOG");
    let (status, output) = try_run(command);
    assert_eq!(
        (status.code(), output.lines().count()),
        (Some(7), 1),
        "{output}"
    );
    assert!(output.contains(" sent.eager.messages=1"), "{output}");
}

#[test]
fn an_exit_without_clean_up_keeps_its_code_prints_nothing_and_leaves_no_file() {
    for lane in [Lane::Shm, Lane::Tcp] {
        let (folder, mut command) = (
            tempfile::tempdir().unwrap(),
            lane.command(exit_in_mid_transfer),
        );
        let places = ["TMPDIR", "HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"];
        command
            .current_dir(&folder)
            .envs(places.map(|place| (place, folder.path())));
        command.env_remove("MEMLANE_LOG");
        let (status, output) = try_run(command);
        assert_eq!((status.code(), &*output), (Some(7), ""));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
