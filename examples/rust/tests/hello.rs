//! Runs the example as its documentation says.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

fn hello() -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["60", env!("CARGO_BIN_EXE_memlane-hello")])
        .env("MEMLANE_NET_DEVICES", "lo");
    command
}

#[test]
fn the_greeting_arrives() {
    let mut server = hello().stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let first = lines.next().unwrap();
    assert!(
        hello()
            .args(first.rsplit(' ').next())
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(lines.next().unwrap(), "Hello from Rust");
    assert!(server.wait().unwrap().success());
}
