//! The benchmark's child processes. Each has a time limit, and its traffic stays on loopback.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Seconds after which a run counts as hung.
const TIME_LIMIT: &str = "60";

/// A command whose arguments are the program to run, and the program's own.
pub fn limit() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--signal=KILL", TIME_LIMIT]);
    command
        .envs([("MEMLANE_NET_DEVICES", "lo"), ("UCX_NET_DEVICES", "lo")])
        .stdin(Stdio::null());
    command
}

pub fn limited(program: impl AsRef<OsStr>) -> Command {
    let mut command = limit();
    command.arg(program);
    command
}

/// `limit`, for programs that listen on every address. They get a network of their own, and end together.
pub fn isolated(ip: &Path) -> Command {
    let mut command = limited("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--net", "--pid", "--kill-child", "--mount-proc"]);
    command
        .args(["sh", "-c", r#""$0" link set lo up && "$@""#])
        .arg(ip);
    command
}

/// The standard output and standard error of a command that succeeds.
pub fn outputs(command: &mut Command) -> Result<[String; 2]> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let [text, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    ensure!(
        output.status.success(),
        "{command:?} ended with {}\n{text}{errors}",
        output.status
    );
    Ok([text, errors])
}

pub fn stdout(command: &mut Command) -> Result<String> {
    outputs(command).map(|[text, _]| text)
}
