//! `memlane perf --pair` as a child process, for the commands that try or measure a lane.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// The command, with only `lane` allowed if there is one.
pub fn command(lane: Option<&str>) -> Result<Command> {
    let mut perf = crate::child::command()?;
    perf.args(["perf", "--pair", "--json"])
        .env("MEMLANE_LOG", "error");
    perf.envs(lane.map(|lane| ("MEMLANE_TRANSPORTS", lane)));
    Ok(perf)
}

/// A row for each size, of which there are few. A lane that hangs must not hang the caller.
pub fn rows(command: &mut Command) -> Result<Vec<Value>> {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.process_group(0).spawn()?;
    let deadline = Instant::now() + TIME_LIMIT;
    while child.try_wait()?.is_none() {
        if Instant::now() > deadline {
            kill_process_group(Pid::from_child(&child), Signal::KILL)?;
            child.wait()?;
            bail!("it did not end in {TIME_LIMIT:?}");
        }
        thread::sleep(Duration::from_millis(2));
    }
    let output = child.wait_with_output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{} ({})",
        errors.lines().last().unwrap_or("no message"),
        output.status
    );
    Ok(serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .collect::<Result<_, _>>()?)
}
