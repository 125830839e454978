//! Runs the suite on a lane that needs an environment of its own.

use std::env;
use std::process::Command;

/// Runs the tests that take their lane from the environment, and whose
/// names contain one of `filters`.
pub fn passes(launcher: &[&str], variables: Vec<(&str, String)>, memory: &str, filters: &[&str]) {
    let list = Command::new(env::current_exe().unwrap())
        .args(["--list", "--ignored"])
        .args(filters)
        .output();
    let list = String::from_utf8(list.unwrap().stdout).unwrap();
    let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
    // The races need a NIC that matches tags.
    let is_wanted = |name: &&str| name.ends_with("::chosen") && !name.starts_with("offload::");
    let names = Vec::from_iter(names.filter(is_wanted));
    assert!(!names.is_empty());
    let output = Command::new("env")
        .args(launcher)
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact"])
        .args(names)
        .envs(variables)
        .env("TEST_MEMORY", memory)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}");
}
