//! What a job prints by itself.

use crate::job::succeed;
use crate::memlane;
use crate::node::{HOST, Node, assert_has};

const SOON: (&str, &str) = ("MEMLANE_STALL_WARNING", "1s");

/// The one line that rank 0 prints, and what it then waits for.
fn stall(parts: [&str; 2], variables: &[(&str, &str)]) -> (String, String) {
    let mut node = Node::new();
    node.start_ring(&parts, &[&[SOON], variables].concat());
    let is_stall = |line: &&str| line.contains("has been held");
    node.wait_for(|| node.log(), |log| log.lines().any(|line| is_stall(&line)));
    let oldest = |it: &serde_json::Value| it["processes"][0]["workers"][0]["operations"][0].clone();
    let report = node.report_when(|it| oldest(it)["age_s"].as_f64() > Some(3.0));
    let (log, [me, peer]) = (
        node.log(),
        [0, 1].map(|rank| &report["processes"][rank]["pid"]),
    );
    let lines = Vec::from_iter(log.lines().filter(is_stall));
    assert_eq!(lines.len(), 1, "{log}");
    let start = format!("memlane[{HOST}:{me} rank 0] warn: a send to peer");
    let (name, advice) = (
        format!("({HOST}:{peer} rank 1)"),
        format!("`memlane inspect {peer}`"),
    );
    assert_has(lines[0], &[&start, &name, &advice]);
    (lines[0].into(), oldest(&report)["waits_for"].to_string())
}

#[test]
#[ignore = "rig: root, network-tools"]
fn a_held_send_gets_one_warning_with_its_peer_cause_and_remedy() {
    let (line, wait) = stall(["flood", "compute"], &[]);
    assert_has(
        &(line + &wait),
        &[
            "shm takes nothing more",
            "have it make progress",
            "\"lane\"",
        ],
    );
    let (line, wait) = stall(["flood", "compute"], &[("MEMLANE_TRANSPORTS", "tcp")]);
    assert_has(&(line + &wait), &["on tcp/lo", "outside Memlane"]);
    let (line, wait) = stall(["flood", "send"], &[("MEMLANE_UNEXPECTED_BUDGET", "1")]);
    assert_has(
        &(line + &wait),
        &["raise its MEMLANE_UNEXPECTED_BUDGET", "\"window\""],
    );
}

#[test]
#[ignore = "rig: root, network-tools"]
fn a_long_send_waits_for_its_receive_in_silence_and_a_death_names_both_ranks() {
    let mut node = Node::new();
    node.start_ring(&["send", "receive"], &[SOON]);
    let report = node.report_when(|it| {
        it["processes"][0]["workers"][0]["operations"][0]["age_s"].as_f64() > Some(2.5)
    });
    assert_eq!(node.log(), "");
    let [me, peer] = [0, 1].map(|rank| &report["processes"][rank]["pid"]);
    succeed(node.command("sh").args(["-c", &format!("kill {peer}")]));
    let log = node.wait_for(|| node.log(), |log| log.contains("has ended"));
    assert_has(
        &log,
        &[
            &format!("({HOST}:{peer} rank 1) failed"),
            &format!("(this is {HOST}:{me} rank 0)"),
        ],
    );
}

#[test]
#[ignore = "rig: root, network-tools"]
fn a_large_job_warns_of_a_setting_once_and_of_a_node_once_on_each() {
    for (ranks, first, wanted) in [("4", 1, [3, 3]), ("4096", 0, [1, 1]), ("4096", 64, [0, 1])] {
        let mut node = Node::new();
        std::fs::write(node.path("libmemlane_cut.so"), b"\x7fELF").unwrap();
        for rank in first..first + 3 {
            // It keeps its context while it waits for a client.
            let mut server = node.command(memlane());
            server.args("perf --bind 127.0.0.1 -p 0".split(' '));
            server.envs([
                ("PMI_SIZE", ranks),
                ("SLURM_JOB_ID", "1"),
                ("MEMLANE_MISSPELT", "1"),
            ]);
            server.env("PMI_RANK", rank.to_string());
            node.start(server.env("MEMLANE_PLUGIN_PATH", node.path("")));
        }
        let log = node.wait_for(|| node.log(), |log| log.matches("127.0.0.1").count() == 3);
        let count = |words| log.lines().filter(|line| line.contains(words)).count();
        assert_eq!(
            ["MEMLANE_MISSPELT", "libmemlane_cut.so"].map(count),
            wanted,
            "{log}"
        );
    }
}
