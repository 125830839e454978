//! Short verified transfers between two new processes, on each lane and kind of memory.

use std::collections::BTreeSet;

use anyhow::Result;
use memlane::{Context, PluginState};

use super::Findings;
use crate::pair;

/// Sizes and counts. Some lanes serve only small buffers that are reused.
const RUNS: [(&str, &str); 2] = [("8", "100"), ("1048576", "2")];

pub fn check(context: &Context, findings: &mut Findings) {
    let transports: BTreeSet<_> = match context.worker() {
        Ok(worker) => worker.lanes().into_iter().map(|lane| lane.name).collect(),
        Err(error) => return findings.problem("worker", error.message(), "see the limits below"),
    };
    let transports: Vec<_> = transports.iter().filter(|&lane| lane != "self").collect();
    if transports.is_empty() {
        let remedy =
            "install the plugins in lib/memlane, and see MEMLANE_TRANSPORTS and MEMLANE_PLUGINS";
        return findings.problem("lanes", "no lane reaches another process", remedy);
    }
    let mut used = BTreeSet::new();
    for lane in transports {
        let remedy = format!(
            "exclude it with MEMLANE_TRANSPORTS=^{lane}; `memlane plugin check` on its file tells more"
        );
        used.insert(lane.clone());
        report(
            &format!("lane {lane}"),
            transfer("host", Some(lane)),
            &remedy,
            findings,
        );
    }
    for kind in context.memory_kinds().iter().filter(|&kind| kind != "host") {
        let check = &format!("memory {kind}");
        if let Err(error) = context.allocate(kind, None, 4096) {
            let remedy =
                "check that this job has been given a device, and its *_VISIBLE_DEVICES variables";
            findings.warn(check, &format!("none can be allocated: {error}"), remedy);
            continue;
        }
        let remedy = "`memlane plugin check` on its plugin's file tells more";
        used.extend(report(check, transfer(kind, None), remedy, findings));
    }
    let loaded = context
        .plugins()
        .iter()
        .filter(|plugin| plugin.state == PluginState::Loaded);
    for lane in loaded
        .flat_map(|plugin| &plugin.lanes)
        .filter(|&lane| !used.contains(lane))
    {
        let remedy = "`memlane info --routes` says why; it may be excluded, or lack a device";
        findings.warn(
            &format!("lane {lane}"),
            "it is loaded, but no transfer used it",
            remedy,
        );
    }
}

/// Returns the lanes that were used.
fn report(
    check: &str,
    result: Result<BTreeSet<String>>,
    remedy: &str,
    findings: &mut Findings,
) -> Vec<String> {
    let lanes = Vec::from_iter(result.as_ref().into_iter().flatten().cloned());
    match result {
        Ok(_) => findings.ok(
            check,
            &format!("8 B and 1 MiB arrived intact over {}", lanes.join(", ")),
        ),
        Err(error) => findings.problem(check, &format!("a transfer failed: {error:#}"), remedy),
    }
    lanes
}

/// The lanes that carried the messages.
fn transfer(kind: &str, only: Option<&str>) -> Result<BTreeSet<String>> {
    let mut lanes = BTreeSet::new();
    for (size, count) in RUNS {
        let mut perf = pair::command(only)?;
        perf.args(["-t", "tag_lat", "-w", "0", "--verify"]);
        let rows = pair::rows(perf.args(["-s", size, "-n", count, "-m", kind]))?;
        let labels = rows
            .iter()
            .filter_map(|row| row["lanes"].as_array())
            .flatten()
            .filter_map(|lane| lane.as_str());
        // A label may go on with the lane's device.
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        lanes.extend(
            labels.filter_map(|label| label.split(|c| !is_name(c)).next().map(String::from)),
        );
    }
    Ok(lanes)
}
