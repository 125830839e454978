//! Runs part of a test in fresh processes on the emulator. The test program starts itself again for
//! that one test, which runs up to the same call, does the part, and exits.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use crate::{Control, Emulator, Reports};

/// `CALL RANK`, in a child.
const ROLE: &str = "ISOLATED_TEST";
const FINISHED: &str = "the isolated part finished";
const TIME_LIMIT: Duration = Duration::from_secs(120);

thread_local! {
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

impl Emulator {
    /// Runs `part` in a new process on this machine. Panics if it panics, crashes, takes over two
    /// minutes or leaves misuse. Call it from a test's own thread, as often as needed.
    #[track_caller]
    pub fn isolate(&self, part: impl FnOnce(Control)) {
        if let Err(failure) = self.try_isolate(part) {
            panic!("{failure}");
        }
    }

    /// The same for a part that is expected to fail. Only a test's last call may be this one.
    pub fn try_isolate(&self, part: impl FnOnce(Control)) -> Result<(), String> {
        run(&[self], || vec![Stdio::null()], |control, _| part(control))
    }

    /// Runs `part` as rank 0 on this machine and as rank 1 on `other`, with a socket between them.
    #[track_caller]
    pub fn isolate_pair(&self, other: &Self, part: impl FnOnce(Control, usize, UnixStream)) {
        let inputs = || {
            let ends: [_; 2] = UnixStream::pair().expect("a socket pair").into();
            ends.map(|end| OwnedFd::from(end).into()).into()
        };
        let result = run(&[self, other], inputs, |control, rank| {
            let socket = io::stdin().as_fd().try_clone_to_owned();
            part(control, rank, socket.expect("the socket").into());
        });
        if let Err(failure) = result {
            panic!("{failure}");
        }
    }
}

fn run(
    machines: &[&Emulator],
    inputs: impl FnOnce() -> Vec<Stdio>,
    part: impl FnOnce(Control, usize),
) -> Result<(), String> {
    let call = CALLS.replace(CALLS.get() + 1);
    if let Ok(role) = env::var(ROLE) {
        if let Some(rank) = role.strip_prefix(&format!("{call} ")) {
            part(
                Control::current().expect("the emulator"),
                rank.parse().expect("a rank"),
            );
            println!("{FINISHED}");
            process::exit(0);
        }
        return Ok(());
    }

    let reports = Reports::default();
    let log = |rank| reports.folder().join(format!("rank-{rank}"));
    let spawn = |(rank, input): (usize, Stdio)| {
        let output = fs::File::create(log(rank)).expect("our own folder");
        Command::new(env::current_exe().expect("this program's path"))
            .args(["--exact", "--include-ignored", "--nocapture"])
            .arg(thread::current().name().expect("a test's thread"))
            .envs(machines[rank].clone().reports(&reports).environment())
            .env(ROLE, format!("{call} {rank}"))
            .stdin(input)
            .stderr(output.try_clone().expect("a descriptor"))
            .stdout(output)
            .spawn()
            .expect("this program")
    };
    let children: Vec<_> = inputs().into_iter().enumerate().map(spawn).collect();

    let deadline = Instant::now() + TIME_LIMIT;
    let mut failure = String::new();
    for (rank, child) in children.into_iter().enumerate() {
        let outcome = wait(child, deadline);
        let output = String::from_utf8_lossy(&fs::read(log(rank)).expect("the log")).into_owned();
        match outcome {
            Ok(()) if output.contains(FINISHED) => print!("{output}"),
            Ok(()) => failure += &format!("rank {rank} left before the end:\n{output}\n"),
            Err(how) => failure += &format!("rank {rank} ended with {how}:\n{output}\n"),
        }
    }
    for line in reports.misuse() {
        failure += &format!("misuse: {line}\n");
    }
    if failure.is_empty() {
        Ok(())
    } else {
        Err(failure)
    }
}

fn wait(mut child: Child, deadline: Instant) -> Result<(), String> {
    while Instant::now() < deadline {
        match child.try_wait().expect("our own child") {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(status.to_string()),
            None => thread::sleep(Duration::from_millis(5)),
        }
    }
    let _ = child.kill();
    let _ = child.wait();
    Err("a time-out".into())
}
