//! Runs the helper, which this library carries, from an anonymous file. That needs no folder, and
//! nothing of the application runs in the child, so its threads and signal handlers do not matter.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::Verdict;

pub(super) const HELPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trial-helper"));

/// The time that the helper gets for its own work, on top of the plugin's.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// The helper prints this when it starts. Anything before it is a preloaded library's.
const MARK: &str = "\x1ememlane-trial\x1e";

pub(super) fn run(arguments: &[OsString], limit: Duration) -> Verdict {
    let mut child = match spawn(arguments, limit) {
        Ok(child) => child,
        Err(error) => return Verdict::Untried(error.to_string()),
    };
    let mut output = Vec::new();
    let deadline = Instant::now() + limit + GRACE;
    let ended = (child.stdout.take()).is_some_and(|pipe| read_all(pipe, deadline, &mut output));
    if !ended {
        // Its pipe is open, so it is alive and its process id is not yet anybody else's.
        let _ = child.kill();
    }
    // This fails if the application ignores SIGCHLD or has reaped the helper itself.
    let _ = child.wait();
    let output = String::from_utf8_lossy(&output);
    let Some((_, verdict)) = output.split_once(MARK) else {
        return Verdict::Untried("it did not start".into());
    };
    Verdict::parse(verdict)
        .unwrap_or_else(|| Verdict::Rejected("its trial ended without a verdict".into()))
}

fn spawn(arguments: &[OsString], limit: Duration) -> io::Result<Child> {
    const NAME: &str = "memlane-trial";
    // Older kernels refuse the flag that newer ones may insist on.
    let file = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::EXEC)
        .or_else(|_| memfd_create(NAME, MemfdFlags::CLOEXEC))?;
    // Above the standard descriptors, which the child replaces.
    let mut file = File::from(fcntl_dupfd_cloexec(file, 3)?);
    // Writing past a file-size limit would raise SIGXFSZ in the application.
    let size_limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if size_limit.is_some_and(|bytes| bytes < HELPER.len() as u64) {
        return Err(io::Error::other("RLIMIT_FSIZE is too low"));
    }
    file.write_all(HELPER)?;
    let mut command = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
    command
        .arg0(NAME)
        .arg(limit.as_millis().to_string())
        .args(arguments);
    // The verdict serves every rank, whichever devices each may see.
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_visibility_mask(name)) {
        command.env_remove(name);
    }
    command
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .stdout(Stdio::piped());
    // Its own group, so that the terminal's Ctrl-C does not leave a verdict behind.
    command.process_group(0).spawn()
}

pub(super) fn is_visibility_mask(variable: &OsString) -> bool {
    let name = variable.as_encoded_bytes();
    name.ends_with(b"_VISIBLE_DEVICES") || name.ends_with(b"_DEVICE_ORDINAL")
}

/// Whether the pipe was closed in time.
fn read_all(mut pipe: ChildStdout, deadline: Instant, output: &mut Vec<u8>) -> bool {
    let mut buffer = [0; 4096];
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(&pipe, PollFlags::IN)], left.as_ref()) {
            Err(Errno::INTR) => continue,
            Ok(0) | Err(_) => return false,
            Ok(_) => {}
        }
        match pipe.read(&mut buffer) {
            Ok(0) => return true,
            Ok(length) => output.extend(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return false,
        }
    }
}
