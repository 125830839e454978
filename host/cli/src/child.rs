//! Child processes, all of which are this command again.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

pub const TIME_LIMIT: Duration = Duration::from_secs(60);
/// A launcher gets this long to end its ranks.
const GRACE: Duration = Duration::from_secs(3);

/// This command, as a child that can be waited for.
pub fn command() -> io::Result<Command> {
    // An ignored SIGCHLD is inherited, and makes the kernel discard a child's exit status.
    // SAFETY: the default disposition runs no code, and this program installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    env::current_exe().map(Command::new)
}

/// Runs it, and returns its status, its output and its errors. It has no status if it had to be ended at
/// the time limit: what hangs must not hang the caller.
pub fn finish(command: &mut Command) -> io::Result<(Option<ExitStatus>, String, String)> {
    // Unlike pipes, files neither fill up nor wait for a grandchild to close them.
    let file = || -> io::Result<File> {
        let file = memfd_create("memlane-output", MemfdFlags::CLOEXEC)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(file.into())
    };
    let (output, errors) = (file()?, file()?);
    command.stdin(Stdio::null()).process_group(0);
    let mut child = (command
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?))
    .spawn()?;
    let (start, group) = (Instant::now(), Pid::from_child(&child));
    let mut signals = vec![
        (TIME_LIMIT + GRACE, Signal::KILL),
        (TIME_LIMIT, Signal::TERM),
    ];
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break (signals.len() == 2).then_some(status);
        }
        if let Some((_, signal)) = signals.pop_if(|(due, _)| start.elapsed() > *due) {
            kill_process_group(group, signal)?;
        }
        thread::sleep(Duration::from_millis(2));
    };
    if status.is_none() {
        // Others of its group may have outlived it.
        let _ = kill_process_group(group, Signal::KILL);
    }
    let text = |mut file: File| -> io::Result<String> {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    };
    Ok((status, text(output)?, text(errors)?))
}
