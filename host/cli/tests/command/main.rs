//! The `memlane` command, run as a user would run it.

mod env;
mod info;
mod perf;
mod tune;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Output};
use std::time::Duration;

use serde_json::Value;

/// The command with these words as arguments, on loopback, with no settings but the test's own.
fn untimed(words: &str) -> Command {
    prepared(Command::new(env!("CARGO_BIN_EXE_memlane")), words)
}

/// The same, under a time limit.
fn memlane(words: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120", env!("CARGO_BIN_EXE_memlane")]);
    prepared(command, words)
}

fn prepared(mut command: Command, words: &str) -> Command {
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"MEMLANE_") {
            command.env_remove(name);
        }
    }
    command
        .args(words.split_whitespace())
        .env("MEMLANE_NET_DEVICES", "lo");
    command
}

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {status}\n{}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn json_lines(command: &mut Command) -> Vec<Value> {
    stdout(command)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// It must end with this code, and one line that holds `cause`.
#[track_caller]
fn assert_fails(output: Output, code: i32, cause: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{errors}");
    assert!(
        errors.lines().count() == 1 && errors.contains(cause),
        "{errors}"
    );
}

#[test]
fn a_line_on_standard_error_is_one_write_so_that_ranks_do_not_mix_theirs() {
    for (words, start) in [
        ("perf --bind 127.0.0.1 -p 0", "Waiting for a client on 127."),
        ("perf --pair -c 999,999", "memlane: "),
    ] {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let mut child = (untimed(words).stderr(OwnedFd::from(theirs)).spawn()).unwrap();
        let mut bytes = [0; 4096];
        let length = ours.recv(&mut bytes);
        child.kill().unwrap();
        child.wait().unwrap();
        let line = String::from_utf8_lossy(&bytes[..length.unwrap()]);
        assert!(line.starts_with(start) && line.ends_with('\n'), "{line:?}");
    }
}
