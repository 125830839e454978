//! `memlane inspect`.

use std::fs;

use serde_json::{Value, json};

use crate::job::{Mpi, run, succeed};
use crate::node::{HOST, Node, assert_has};
use crate::{memlane, mpi_program};

fn has_cycle(report: &Value) -> bool {
    report["cycles"][0].is_array()
}

fn pid(report: &Value, rank: usize) -> String {
    assert_eq!(report["processes"][rank]["rank"], rank, "{report:#}");
    report["processes"][rank]["pid"].to_string()
}

/// It has these fields, among others.
#[track_caller]
fn assert_fields(object: &Value, wanted: Value) {
    for (name, value) in wanted.as_object().unwrap() {
        assert_eq!(&object[name], value, "{name} in {object:#}");
    }
}

#[test]
#[ignore = "rig: root, network-tools"]
fn sleeping_ranks_tell_what_they_wait_for_and_only_their_cycle_is_named() {
    let mut node = Node::new();
    assert_has(&node.inspect(""), &["No process"]);
    node.start_ring(&["receive", "send", "receive"], &[]);
    let report = node.report_when(has_cycle);
    let pids = [0, 1, 2].map(|rank| report["processes"][rank]["pid"].clone());
    assert_eq!(report["cycles"], json!([pids]));
    let [first, second, third] = [0, 1, 2].map(|rank| &report["processes"][rank]["workers"][0]);
    assert_fields(
        &first["operations"][0],
        json!({"kind": "receive", "peer": second["name"], "tag": "0x22", "size": 100, "memory": "host", "waits_for": "message"}),
    );
    assert_fields(
        &second["operations"][0],
        json!({"kind": "send", "peer": third["name"], "tag": "0x33", "size": 1 << 20, "waits_for": "receive"}),
    );
    assert_fields(
        &second["unexpected"][0],
        json!({"peer": first["name"], "tag": "0x11", "size": 10, "has_payload": true}),
    );
    assert_fields(
        &third["unexpected"][0],
        json!({"tag": "0x33", "has_payload": false}),
    );
    assert_fields(
        &first["peers"][0],
        json!({"host": HOST, "rank": 1, "pid": pids[1], "lanes": ["shm"], "sent_bytes": 138, "credit_bytes": (1 << 20) - 138}),
    );
    assert_fields(
        &second["peers"][1],
        json!({"rank": 0, "received_bytes": 138, "held_bytes": 138}),
    );

    let [one, two] = [1, 2].map(|rank| pid(&report, rank));
    let text = node.inspect(&one);
    assert_has(
        &text,
        &[
            &format!("send {HOST}:{two} rank 2 0x33 1048576 host the peer to receive it"),
            &format!("rank 1 (pid {one}): its send waits for rank 2 (pid {two})"),
        ],
    );
    assert!(!text.contains("swordfish") && !report.to_string().contains("swordfish"));
    assert_has(
        &node.inspect(""),
        &[&format!("{one} 1 ring in Memlane shm 0 B 0 B 1; for")],
    );
    assert_eq!(node.log(), "");
}

#[test]
#[ignore = "rig: root, network-tools"]
fn an_age_counts_from_before_a_sleep_and_a_silent_process_is_called_outside_or_stopped() {
    let mut node = Node::new();
    // As the rank's parent, `nsenter` would stop when that does, and so outlast the node.
    node.start_ring(&["receive", "timeout 180 compute"], &[]);
    let is_waiting = || {
        succeed(
            node.command("sh")
                .args(["-c", "grep -l poll /proc/*/wchan; true"]),
        )
        .text
    };
    node.wait_for(is_waiting, |text| !text.is_empty());
    std::thread::sleep(std::time::Duration::from_secs(2));
    let report = node.report_when(|it| it["processes"][0]["state"] == "inside");
    let (all, pid) = (report["processes"].as_array().unwrap(), pid(&report, 1));
    assert!(
        all.len() == 2 && all[1]["state"] == "outside" && !has_cycle(&report),
        "{report:#}"
    );
    assert!(
        all[0]["workers"][0]["operations"][0]["age_s"].as_f64() > Some(1.5),
        "{report:#}"
    );
    assert_has(
        &node.inspect(&format!("{pid} --wait 0")),
        &["is outside Memlane"],
    );

    succeed(
        node.command("sh")
            .args(["-c", &format!("kill -STOP {pid}")]),
    );
    // It would wait that long for one that is not stopped.
    assert_has(
        &node.inspect(&format!("{pid} --wait 1000")),
        &["is stopped"],
    );
    assert_has(&node.inspect(&self::pid(&report, 0)), &["open; stopped"]);

    let refusal = |command: &mut std::process::Command, cause| {
        let outcome = run(command);
        assert!(
            outcome.code == Some(1) && outcome.text.contains(cause),
            "{}",
            outcome.text
        );
    };
    refusal(
        node.command(memlane()).args(["inspect", "1"]),
        "has no Memlane worker",
    );
    refusal(
        node.command(memlane()).args(["inspect", "99999"]),
        "there is no process",
    );
    // The build folder may be closed to other users.
    succeed(
        std::process::Command::new("cp")
            .arg(memlane())
            .arg(node.path("memlane")),
    );
    fs::set_permissions(
        node.path(""),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let stranger = || {
        let mut command = node.command("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        command.arg(node.path("memlane")).arg("inspect");
        command
    };
    refusal(stranger().arg(pid), "belongs to another user");
    assert_has(&succeed(&mut stranger()).text, &["No process"]);
}

#[test]
#[ignore = "rig: root, network-tools"]
fn ranks_whose_messages_move_are_no_cycle_and_a_denied_single_copy_is_noted() {
    let mut node = Node::new();
    node.start_ring(&["unshare --map-root-user chat"; 2], &[]);
    let is_old = |it: &Value| it["workers"][0]["operations"][0]["age_s"].as_f64() > Some(1.5);
    let report = node.report_when(|it| is_old(&it["processes"][0]) && is_old(&it["processes"][1]));
    assert!(!has_cycle(&report), "{report:#}");
    let peer = &report["processes"][0]["workers"][0]["peers"][0];
    assert!(
        peer["sent_bytes"]
            .as_u64()
            .min(peer["received_bytes"].as_u64())
            >= Some(1 << 20),
        "{peer}"
    );
    let denial = format!("single copy from process {} is denied", pid(&report, 1));
    assert_has(&node.inspect(&pid(&report, 0)), &[&denial]);
}

#[test]
#[ignore = "rig: root, network-tools"]
fn ranks_in_another_network_namespace_answer_and_doctor_sees_what_they_lose() {
    let mut node = Node::new();
    let ip = crate::job::rig("network-tools").join("bin/ip");
    let script = r#"mount -t tmpfs tmpfs /run; ip=$0
        $ip netns add apart; $ip link add net0 type veth peer name net0 netns apart
        $ip address add 10.1.0.10/24 dev net0; $ip -n apart address add 10.1.0.11/24 dev net0
        $ip link set net0 up; $ip -n apart link set net0 up
        for where in "" "-n apart"; do until $ip $where link show net0 | grep -q 'state UP'; do sleep 0.05; done; done"#;
    succeed(node.command("sh").args(["-ec", script]).arg(&ip));
    let parts = ["receive", "nsenter --net=/run/netns/apart receive"];
    node.start_ring(&parts, &[("MEMLANE_NET_DEVICES", "net0")]);
    let report = node.report_when(has_cycle);
    assert_has(
        &node.inspect(&pid(&report, 1)),
        &[
            "rank 0 tcp/net0",
            "shm: the peer is in another network namespace",
        ],
    );
    let doctor = succeed(node.command(memlane()).args(["doctor", "--no-mpi"]));
    assert_has(
        &doctor.text,
        &[
            "warning shared memory: the running job of ring",
            "2 network namespaces",
        ],
    );
}

/// But for their numbers, the lines of the page's sample are in `text`.
fn assert_is_the_sample(text: &str) {
    let page = include_str!("../../../../docs/troubleshooting.md");
    let sample = page
        .split_once("```text")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    let plain = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    for line in sample.lines() {
        assert_has(
            &plain(text),
            &[&Vec::from_iter(plain(line).split_whitespace()).join(" ")],
        );
    }
}

#[test]
#[ignore = "rig: root, network-tools, openmpi"]
fn a_deadlock_under_mpi_is_named_through_the_drop_in_and_the_provider() {
    for via in ["ucp", "libfabric"] {
        let mut node = Node::new();
        let mut job = node.command(memlane());
        job.args(["run", "--via", via, "--"])
            .args(Mpi::Open.launcher(2));
        node.start(job.arg(mpi_program(Mpi::Open)).arg("deadlock"));
        let report = node.report_when(has_cycle);
        let [zero, one] = [0, 1].map(|rank| pid(&report, rank));
        let text = node.inspect(&zero);
        let step =
            format!("rank 0 (pid {zero}): its receive waits for rank 1 (pid {one}) rank 1 (pid");
        assert_has(&text, &[&step, " 4000 host a message"]);
        if via == "ucp" {
            assert_has(&text, &[" MPI 7 "]);
            assert_is_the_sample(&text.replace("job-Open", "job").replace(HOST, "node7"));
        }
    }
}
