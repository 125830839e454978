//! The model must notice each way in which `misuse.c` goes wrong, and nothing if it does not.

use std::process::Command;

use memlane_mlx5_model::{Nic, compiler, libraries};

#[test]
#[ignore = "rig: verbs, mlx5-commands"]
fn each_misuse_ends_the_process_and_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("misuse");
    let mut cc = compiler();
    cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/model/misuse.c"));
    assert!(
        cc.arg(libraries().join("libibverbs.so.1"))
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    for (fault, complaint) in [
        ("none", ""),
        ("skipped state", "cannot go from state 0 to 2"),
        ("missing attribute", "takes the attributes"),
        ("early post", "posted in the state 2"),
        ("local key", "has never been a local key"),
        ("remote key", "has never been a remote key"),
        ("range", "does not allow reading"),
        ("index", "has the index"),
        ("no record", "doorbell rang without its record"),
        ("send overrun", "send queue has overrun"),
        ("completion overrun", "completion queue has overrun"),
        (
            "arm without record",
            "completion queue's doorbell rang without its record",
        ),
        ("library poll", "the library polls"),
        ("leaked region", "freed with 1 objects left"),
        ("leaked domain", "closed with 1 objects left"),
    ] {
        let nic = Nic::new();
        let output = Command::new("timeout")
            .arg("30")
            .arg(&program)
            .arg(fault)
            .envs(nic.environment())
            .output()
            .unwrap();
        let (noted, code) = (nic.take_misuse(), if complaint.is_empty() { 0 } else { 86 });
        assert!(
            output.status.code() == Some(code) && noted.contains(complaint),
            "{fault}: {output:?}"
        );
    }
}
