//! `memlane doctor` finds what is really wrong, and only that.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use memlane_emulator::Emulator;
use serde_json::Value;

use crate::site::{Site, json, succeed, text};

/// There must be such a finding, with `words` in its detail or remedy.
#[track_caller]
pub fn expect_finding(report: &Value, check: &str, status: &str, words: &str) {
    let findings = report["findings"].as_array().unwrap();
    let wanted =
        |f: &Value| f["check"] == check && f["status"] == status && f.to_string().contains(words);
    assert!(findings.iter().any(wanted), "{check}: {report:#}");
    for finding in findings {
        let has_remedy = finding["remedy"]
            .as_str()
            .is_some_and(|remedy| !remedy.is_empty());
        assert_eq!(has_remedy, finding["status"] != "ok", "{finding}");
    }
}

#[test]
fn a_healthy_install_has_no_problem_and_a_transfer_on_each_lane() {
    let site = Site::new(&["shm", "tcp", "cuda", "gdrcopy"]);
    let mut doctor = site.memlane("doctor --json");
    let report = json(&succeed(
        doctor.envs(Emulator::cuda().gdrcopy().environment()),
    ));
    expect_finding(&report, "lane shm", "ok", "intact over shm");
    expect_finding(&report, "lane tcp", "ok", "intact over tcp");
    expect_finding(&report, "memory cuda", "ok", "cuda_ipc");
    expect_finding(&report, "memory cuda-managed", "ok", "intact");
    expect_finding(&report, "plugin cuda", "ok", "loaded");
}

#[test]
fn rejected_plugins_and_broken_lanes_are_problems() {
    let site = Site::new(&[]);
    fs::write(site.plugin("cut\x1b[2J"), b"\x7fELF").unwrap();
    site.compile("faulty", "host/cli/tests/plugins/faulty.c", &[]);
    let doctor = |words| {
        let mut doctor = site.memlane(words);
        doctor.env("MEMLANE_FAULTY_FAULT", "crash");
        doctor.output().unwrap()
    };
    let output = doctor("doctor --json");
    assert_eq!(output.status.code(), Some(1));
    expect_finding(
        &json(&output),
        "plugin cut\x1b[2J",
        "problem",
        "install it again",
    );
    expect_finding(
        &json(&output),
        "lane faulty",
        "problem",
        "MEMLANE_TRANSPORTS=^faulty",
    );
    let lines = text(&doctor("doctor"));
    assert!(
        lines.contains("remedy: install it again") && !lines.contains('\x1b'),
        "{lines}"
    );
}

#[test]
fn a_driver_without_a_device_and_gdrcopy_without_its_module_are_named() {
    let site = Site::new(&["tcp", "cuda", "gdrcopy"]);
    let emulator = Emulator::cuda()
        .gdrcopy()
        .set("DEVICES", 0)
        .set("GDRDRV", 0);
    let report = json(&succeed(
        site.memlane("doctor --json").envs(emulator.environment()),
    ));
    expect_finding(&report, "plugin cuda", "warning", "its driver is installed");
    expect_finding(
        &report,
        "plugin gdrcopy",
        "warning",
        "load the kernel module gdrdrv",
    );
}

#[test]
fn low_limits_are_named_with_their_values() {
    let site = Site::new(&["tcp"]);
    let mut command = site.program("prlimit");
    command
        .args(["--nofile=100", "--memlock=32768"])
        .arg(site.path("bin/memlane"));
    let report = json(&succeed(command.args(["doctor", "--json"])));
    expect_finding(&report, "descriptors", "warning", "RLIMIT_NOFILE is 100");
    expect_finding(
        &report,
        "locked memory",
        "warning",
        "RLIMIT_MEMLOCK is 32 KiB",
    );
}

/// Makes `process_vm_readv` fail, as a container's seccomp profile does.
pub fn deny_single_copy(command: &mut Command) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes only system calls, with a program that outlives them.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog {
                len: 4,
                filter: filter.as_mut_ptr(),
            };
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
    };
}

#[test]
fn a_denied_single_copy_is_named_and_shm_still_works() {
    let site = Site::new(&["shm", "tcp"]);
    let mut doctor = site.memlane("doctor --json");
    deny_single_copy(&mut doctor);
    let report = json(&succeed(&mut doctor));
    expect_finding(&report, "single copy", "warning", "seccomp");
    expect_finding(&report, "lane shm", "ok", "intact");
}

#[test]
#[ignore = "rig: rdma-vm"]
fn a_port_that_is_down_is_named() {
    let site = Site::new(&["verbs"]);
    let interface = fs::read_to_string("/sys/class/infiniband/rxe3/parent").unwrap();
    let set = |state| succeed(Command::new("ip").args(["link", "set", interface.trim(), state]));
    set("down");
    let mut doctor = site.memlane("doctor --json");
    let output = doctor
        .env("MEMLANE_NET_DEVICES", "rxe0:1")
        .env("MEMLANE_TRANSPORTS", "verbs")
        .output();
    set("up");
    let report = json(&output.unwrap());
    expect_finding(
        &report,
        "plugin verbs",
        "warning",
        "the port rxe3:1 is down",
    );
    expect_finding(&report, "lane verbs", "ok", "intact");
}

#[test]
fn commands_with_children_work_when_sigchld_is_ignored() {
    let site = Site::new(&["shm"]);
    let check = format!(
        "plugin check --case transport/messages {}",
        site.plugin("shm").display()
    );
    for words in [
        "perf --pair -t tag_lat -n 10 -w 1",
        "doctor",
        "tune --rounds 1 -o tuned.toml",
        &check,
    ] {
        let mut command = site.program("env");
        command
            .arg("--ignore-signal=CHLD")
            .arg(site.path("bin/memlane"));
        succeed(
            command
                .args(words.split(' '))
                .env("MEMLANE_TRANSPORTS", "shm"),
        );
    }
}
