//! A short soak, and one for each fault that it must find.

use std::process::Command;

/// Whether it passed, and all that it printed.
fn soak(arguments: &str) -> (bool, String) {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "600", env!("CARGO_BIN_EXE_memlane-soak")]);
    let output = command.args(arguments.split(' ')).output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    (
        output.status.success(),
        String::from_utf8_lossy(&text).into(),
    )
}

#[test]
fn twenty_seconds_bring_no_wrong_byte_loss_hang_or_leak() {
    let (passed, text) = soak("--seconds 20 --seed 1");
    assert!(
        passed && text.ends_with("No wrong byte, loss, hang or leak.\n"),
        "{text}"
    );
}

#[track_caller]
fn finds(arguments: &str, fault: &str, words: &str) {
    let (passed, text) = soak(&format!("--processes 6 {arguments} --sabotage {fault}"));
    assert!(!passed && text.contains(words), "{fault}: {text}");
}

/// Each soak ends as soon as it has found the fault.
#[test]
fn a_wrong_byte_an_unexplained_failure_and_a_hang_are_found() {
    finds("--seconds 120", "byte", "wrong byte in");
    finds("--seconds 120", "disconnect", "unexplained loss of slot 0");
    finds("--seconds 120 --patience 2", "hang", "hang: ");
}

#[test]
fn a_lost_message_and_one_out_of_order_are_found() {
    finds(
        "--seconds 3 --patience 4",
        "loss",
        "completed, and are lost",
    );
    finds("--seconds 120", "order", "twice or out of order");
}

#[test]
fn each_kind_of_leak_is_found() {
    for (fault, words) in [
        ("heap", "heap bytes with"),
        ("mapping", "mapped bytes with"),
        ("device", "device bytes with"),
        ("descriptor", "descriptors with"),
        ("request", "Worker { requests: 1"),
    ] {
        finds("--seconds 0 --patience 4", fault, words);
    }
}
