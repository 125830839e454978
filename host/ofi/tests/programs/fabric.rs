//! libfabric's calls, one by one, on an old and a new release. The cases are in `tests/c`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::job::{SOURCES, STRICT, rig, run, scratch, selected, succeed};

const EVERY_LANE: [&str; 5] = ["control", "closing", "messages", "one_sided", "peers"];

fn build(name: &str, headers: &str, library: &str) -> PathBuf {
    let (program, folder) = (scratch(name), rig(library).join("lib"));
    let files = [
        "fabric",
        "control",
        "closing",
        "messages",
        "one_sided",
        "devices",
        "scale",
    ];
    succeed(
        Command::new("cc")
            .args(STRICT)
            .args(files.map(|file| format!("{SOURCES}/{file}.c")))
            .args(["-isystem".into(), rig(headers).join("include")])
            .arg(folder.join("libfabric.so.1"))
            .arg(format!("-Wl,-rpath,{}", folder.display()))
            .args(["-pthread", "-ldl", "-o"])
            .arg(&program),
    );
    program
}

pub fn cases_on_libfabric_1() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| build("cases-1", "libfabric1", "libfabric1"))
}

fn pass_on(program: &Path, lane: &str) {
    let mut command = selected(program, 120);
    command
        .args(EVERY_LANE)
        .args((lane == "shm").then_some("shm"));
    let outcome = succeed(command.env("MEMLANE_TRANSPORTS", lane));
    let carried: u64 = outcome.counter(&format!("lane.{lane}.bytes")).iter().sum();
    assert!(carried > 8 * 300_000, "{}", outcome.text);
}

#[test]
#[ignore = "rig: libfabric1"]
fn the_cases_pass_under_libfabric_1_over_shared_memory() {
    pass_on(cases_on_libfabric_1(), "shm");
}

#[test]
#[ignore = "rig: libfabric2-headers, openmpi"]
fn the_cases_pass_under_libfabric_2_over_shared_memory_and_tcp() {
    let program = build("cases-2", "libfabric2-headers", "openmpi");
    pass_on(&program, "shm");
    pass_on(&program, "tcp");
}

#[test]
#[ignore = "rig: libfabric1"]
fn exits_deliver_injections_and_do_not_hang() {
    for (lane, limit) in [("shm", "auto"), ("shm", "65536"), ("tcp", "65536")] {
        let settings = [
            ("MEMLANE_TRANSPORTS", lane),
            ("MEMLANE_UNEXPECTED_LIMIT", limit),
        ];
        succeed(
            selected(cases_on_libfabric_1(), 120)
                .arg("exits")
                .envs(settings),
        );
    }
}

#[test]
#[ignore = "rig: libfabric1"]
fn an_end_outwaits_a_busy_receiver_and_not_a_silent_target() {
    succeed(
        selected(cases_on_libfabric_1(), 180)
            .arg("long_waits")
            .env("MEMLANE_UNEXPECTED_LIMIT", "65536"),
    );
}

#[test]
#[ignore = "rig: libfabric1"]
fn long_queues_cost_in_proportion() {
    succeed(
        selected(cases_on_libfabric_1(), 300)
            .arg("scale")
            .env("MEMLANE_TRANSPORTS", "shm"),
    );
}

#[test]
#[ignore = "rig: libfabric1"]
fn a_shortage_of_memory_drops_no_completion() {
    // One poll of TCP takes in far more than one of shared memory.
    succeed(
        selected(cases_on_libfabric_1(), 120)
            .arg("remote_writes")
            .env("MEMLANE_TRANSPORTS", "tcp"),
    );
}

#[test]
#[ignore = "rig: libfabric1"]
fn fi_info_lists_it_only_when_it_is_asked_for() {
    let is_listed = |chosen: Option<&str>, arguments: &[&str]| {
        let mut command = selected(rig("libfabric1").join("bin/fi_info"), 60);
        command
            .env_remove("FI_PROVIDER")
            .envs(chosen.map(|list| ("FI_PROVIDER", list)));
        run(command.args(arguments))
            .text
            .contains("provider: memlane\n")
    };
    assert!(is_listed(Some("memlane"), &[]));
    assert!(is_listed(Some("tcp,MEMLANE"), &["-c", "FI_TAGGED|FI_HMEM"]));
    assert!(is_listed(None, &["-p", "memlane"]));
    assert!(!is_listed(None, &[]));
    assert!(!is_listed(Some("^tcp"), &[]));
    assert!(!is_listed(Some("memlane"), &["-t", "FI_EP_MSG"]));
}

#[test]
#[ignore = "rig: libfabric1"]
fn a_refusal_is_explained_in_words() {
    let mut command = selected(cases_on_libfabric_1(), 60);
    let outcome = succeed(command.arg("no_plugin").env("MEMLANE_PLUGINS", "shm"));
    assert!(
        outcome
            .text
            .contains("cuda memory: its plugin is not loaded"),
        "{}",
        outcome.text
    );
    let outcome = run(command.env("MEMLANE_TRANSPORTS", "smh"));
    assert_eq!(outcome.code, Some(1));
    assert!(
        outcome.text.contains("MEMLANE_TRANSPORTS"),
        "{}",
        outcome.text
    );
}
