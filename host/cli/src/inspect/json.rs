//! The reports as JSON. Tags are strings, since many readers round numbers of 64 bits.

use memlane::inspect::{Operation, Peer, Report, Unexpected};
use serde_json::{Value, json};

use super::cycles::Step;
use super::processes::{Process, Worker};
use super::tags::Tags;

fn hex(number: u64) -> String {
    format!("{number:#x}")
}

fn operation(it: &Operation, report: &Report, tags: Tags) -> Value {
    json!({
        "kind": it.kind,
        "age_s": it.age_ms as f64 / 1e3,
        "peer": it.peer.as_ref().or(tags.peer(report, it).map(|peer| &peer.worker)),
        "tag": it.tag.map(hex),
        "mask": it.mask.map(hex),
        "mpi_tag": it.tag.and_then(|tag| tags.mpi_tag(tag, it.mask.unwrap_or(!0))),
        "channel": it.channel,
        "size": it.size,
        "memory": it.memory,
        "waits_for": it.waits_for,
    })
}

fn unexpected(it: &Unexpected, tags: Tags) -> Value {
    json!({
        "peer": it.peer,
        "tag": hex(it.tag),
        "mpi_tag": tags.mpi_tag(it.tag, !0),
        "channel": it.channel,
        "size": it.size,
        "has_payload": it.has_payload,
    })
}

fn peer(it: &Peer) -> Value {
    json!({
        "name": it.worker,
        "host": it.process.host(),
        "pid": it.process.pid(),
        "rank": it.process.rank(),
        "same_node": it.same_node,
        "state": it.state,
        "lanes": it.lanes,
        "refused": it.refused,
        "sent_bytes": it.sent_bytes,
        "received_bytes": it.received_bytes,
        "credit_bytes": it.credit_bytes,
        "window_bytes": it.window_bytes,
        "held_bytes": it.held_bytes,
    })
}

fn worker(it: &Worker, tags: Tags) -> Value {
    let (report, state) = (&it.report, &it.report.state);
    if !it.has_answered {
        return json!({ "name": report.worker, "lanes": report.lanes, "answered": false });
    }
    json!({
        "name": report.worker,
        "lanes": report.lanes,
        "answered": true,
        "operations": Vec::from_iter(state.operations.iter().map(|it| operation(it, report, tags))),
        "operation_count": state.operation_count,
        "unexpected": Vec::from_iter(state.unexpected.iter().map(|it| unexpected(it, tags))),
        "unexpected_count": state.unexpected_count,
        "held_bytes": state.held_bytes,
        "peers": Vec::from_iter(state.peers.iter().map(peer)),
        "peer_count": state.peer_count,
    })
}

fn process(it: &Process) -> Value {
    let fallback =
        |(name, count, reason)| json!({ "name": name, "count": count, "reason": reason });
    let tags = Tags::of(it);
    json!({
        "pid": it.pid,
        "command": it.command,
        "host": it.identity().host(),
        "rank": it.identity().rank(),
        "state": it.state(),
        "counters": it.counters(),
        "fallbacks": Vec::from_iter(it.fallbacks().map(fallback)),
        "notes": it.notes(),
        "workers": Vec::from_iter(it.workers.iter().map(|it| worker(it, tags))),
    })
}

/// The first `shown` of the processes, and the cycles among all.
pub fn all(all: &[Process], shown: usize, cycles: &[Vec<Step>]) -> Value {
    let pids = |cycle: &Vec<Step>| Vec::from_iter(cycle.iter().map(|step| all[step.process].pid));
    json!({
        "processes": Vec::from_iter(all[..shown].iter().map(process)),
        "cycles": Vec::from_iter(cycles.iter().map(pids)),
    })
}
