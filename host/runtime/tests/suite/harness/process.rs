//! Runs a function in a new process of this program. No process outlives its test.

use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

/// The child's function, as its distance from `child`, which is the same in every process.
const ENTRY: &str = "TEST_ENTRY";

/// The socket between a process and the one that started it.
pub struct Line(UnixStream);

impl Line {
    pub fn pair() -> [Self; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(Self)
    }

    pub fn tell(&self, bytes: &[u8]) {
        let framed = [&bytes.len().to_ne_bytes()[..], bytes].concat();
        (&self.0).write_all(&framed).expect("the other side left");
    }

    pub fn hear(&self) -> Vec<u8> {
        let read = |room: &mut [u8]| (&self.0).read_exact(room).expect("the other side left");
        let mut length = [0; size_of::<usize>()];
        read(&mut length);
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        read(&mut bytes);
        bytes
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn has_news(&self) -> bool {
        readable([self.fd()], Some(Duration::ZERO))
    }
}

/// Whether any of them becomes readable in time.
pub fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], limit: Option<Duration>) -> bool {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let limit = limit.map(|limit| Timespec::try_from(limit).unwrap());
    rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref())).unwrap() > 0
}

#[test]
#[ignore = "it is where the other tests' processes start"]
fn child() {
    let Ok(distance) = env::var(ENTRY) else {
        return;
    };
    // The runtime catches the panics of callbacks, and a thread's would leave the others waiting.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprint!("process {}:", std::process::id());
        report(panic);
        unsafe { libc::_exit(101) }
    }));
    let entry = (child as *const ()).wrapping_byte_offset(distance.parse().unwrap());
    let entry = unsafe { std::mem::transmute::<*const (), fn(Line)>(entry) };
    let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    entry(Line(socket.into()));
    std::process::exit(0);
}

/// A command that runs this process's own function once more.
pub fn again() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "harness::process::child", "--ignored"]);
    command.args(["--nocapture", "--test-threads=1"]);
    command.stdout(Stdio::null());
    let orphan_dies = || rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    unsafe { command.pre_exec(move || Ok(orphan_dies()?)) };
    command
}

/// A command that runs `entry`.
pub fn command(entry: fn(Line)) -> Command {
    let distance = (entry as *const () as isize).wrapping_sub(child as *const () as isize);
    let mut command = again();
    command.env(ENTRY, distance.to_string());
    command
}

/// Runs `body` in a forked child, which must succeed within a minute, and runs no destructor.
pub fn forked(body: impl FnOnce()) {
    let (child, mut status) = (unsafe { libc::fork() }, 0);
    if child == 0 {
        unsafe { libc::alarm(60) };
        body();
        unsafe { libc::_exit(0) }
    }
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the forked child failed");
}

pub struct Process(Child);

impl Process {
    pub fn start(mut command: Command) -> (Self, Line) {
        let [near, far] = Line::pair();
        let child = command.stdin(OwnedFd::from(far.0)).spawn().unwrap();
        (Self(child), near)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Whether it has ended. That leaves it a zombie.
    pub fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        waitid(WaitId::Pid(self.pid()), options).unwrap().is_some()
    }

    pub fn reap(&mut self) -> ExitStatus {
        self.0.wait().unwrap()
    }
}

/// Runs a command, and whatever it starts, under the time limit. Returns its standard error.
pub fn try_run(mut command: Command) -> (ExitStatus, String) {
    let own = command
        .get_envs()
        .find(|(name, _)| *name == "TEST_TIME_LIMIT");
    let limit = env::var_os("TEST_TIME_LIMIT").or(own.and_then(|(_, value)| Some(value?.into())));
    let limit = limit.map_or(120, |seconds| seconds.to_str().unwrap().parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(limit);
    let mut log = tempfile::tempfile().unwrap();
    command.process_group(0).stderr(log.try_clone().unwrap());
    let (mut process, _line) = Process::start(command);
    while !process.has_ended() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(4));
    }
    let mut output = Vec::new();
    if !process.has_ended() {
        output.extend(b"it ran out of time\n");
    }
    process.signal(Signal::KILL);
    let _ = kill_process_group(process.pid(), Signal::KILL);
    let status = process.reap();
    log.rewind().unwrap();
    log.read_to_end(&mut output).unwrap();
    (status, String::from_utf8_lossy(&output).into())
}

/// The same, and it must succeed.
#[track_caller]
pub fn run(what: &str, command: Command) {
    let (status, output) = try_run(command);
    assert!(status.success(), "{what} ended with {status}:\n{output}");
    eprint!("{output}");
}
