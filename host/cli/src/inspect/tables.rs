//! The reports, for people.

use std::collections::BTreeSet;
use std::io::{Result, Write};

use memlane::inspect::{Kind, Operation, Peer, Report, Wait};

use super::cycles::Step;
use super::processes::{Process, State};
use super::tags::Tags;
use crate::text::{printable, table};

const UNKNOWN: &str = "-";

fn bytes(count: u64) -> String {
    let unit = (count.max(1).ilog2() / 10).min(5);
    match unit.checked_sub(1) {
        None => format!("{count} B"),
        Some(prefix) => {
            let amount = count as f64 / (1_u64 << (10 * unit)) as f64;
            format!(
                "{amount:.1} {}iB",
                ["K", "M", "G", "T", "P"][prefix as usize]
            )
        }
    }
}

fn age(operation: &Operation) -> String {
    format!("{:.1} s", operation.age_ms as f64 / 1e3)
}

fn state_words(state: State) -> &'static str {
    match state {
        State::Inside => "in Memlane",
        State::Outside => "outside Memlane",
        State::Stopped => "stopped",
        State::Ended => "ended",
    }
}

fn kind_words(kind: Kind) -> &'static str {
    match kind {
        Kind::Send => "send",
        Kind::ActiveMessage => "active message",
        Kind::Receive => "receive",
        Kind::Put => "put",
        Kind::Get => "get",
        Kind::Atomic => "atomic",
        Kind::Flush => "flush",
        Kind::Close => "close",
    }
}

fn wait_words(wait: Wait) -> &'static str {
    match wait {
        Wait::Message => "a message",
        Wait::Payload => "the rest of its message",
        Wait::Receive => "the peer to receive it",
        Wait::Window => "the peer to receive it, because its window is full",
        Wait::Credit => "credit from the peer",
        Wait::Connection => "the connection to be made",
        Wait::Lane => "the lane to deliver it",
        Wait::Turn => "earlier operations",
        Wait::Answer => "the peer's answer",
        Wait::Stream => "its GPU stream",
        Wait::Copy => "a copy from its device",
    }
}

fn peer_words(peer: Option<&Peer>) -> String {
    peer.map_or("a closed endpoint".into(), |peer| peer.process.to_string())
}

fn other_side(report: &Report, operation: &Operation, tags: Tags) -> String {
    match (tags.peer(report, operation), tags.source(operation)) {
        (None, Some(rank)) => format!("rank {rank}"),
        (None, None) if operation.peer.is_none() => "any".into(),
        (peer, _) => peer_words(peer),
    }
}

fn tag_words(tag: u64, mask: u64, channel: u16, tags: Tags) -> String {
    let text = match (tags.mpi_tag(tag, mask), mask) {
        (Some(..0), _) => "MPI collective".into(),
        (Some(tag), _) => format!("MPI {tag}"),
        (None, 0) => "any".into(),
        (None, u64::MAX) => format!("{tag:#x}"),
        (None, _) => format!("{tag:#x}/{mask:#x}"),
    };
    match channel {
        0 => text,
        _ => format!("{text}, channel {channel}"),
    }
}

fn summary(process: &Process) -> [String; 8] {
    let (counters, state) = (process.counters(), process.state());
    let total = |starts: &[&str]| {
        let is_it =
            |name: &str| name.ends_with(".bytes") && starts.iter().any(|it| name.starts_with(it));
        let counts = counters.iter().filter(|(name, _)| is_it(name));
        match state {
            State::Inside => bytes(counts.fold(0, |sum, (_, &count)| count.saturating_add(sum))),
            _ => UNKNOWN.into(),
        }
    };
    let peers = process.answers().flat_map(|report| &report.state.peers);
    let carriers =
        (counters.keys()).filter_map(|it| it.strip_prefix("lane.")?.strip_suffix(".bytes"));
    let lanes = peers.flat_map(|peer| peer.lanes.first().map(String::as_str));
    let lanes = Vec::from_iter(BTreeSet::from_iter(lanes.chain(carriers))).join(", ");
    let operations = (process.answers())
        .flat_map(|report| report.state.operations.first().map(|first| (report, first)));
    let oldest = operations.max_by_key(|(_, operation)| operation.age_ms);
    let count: usize = process.answers().map(|it| it.state.operation_count).sum();
    [
        process.pid.to_string(),
        (process.identity().rank()).map_or(UNKNOWN.into(), |rank| rank.to_string()),
        process.command.clone(),
        state_words(state).into(),
        if lanes.is_empty() {
            UNKNOWN.into()
        } else {
            lanes
        },
        total(&["sent.", "one_sided."]),
        total(&["received."]),
        match oldest {
            Some((report, it)) => {
                let (kind, peer) = (
                    kind_words(it.kind),
                    other_side(report, it, Tags::of(process)),
                );
                format!("{count}; for {} a {kind}, peer {peer}", age(it))
            }
            None if state == State::Inside => count.to_string(),
            None => UNKNOWN.into(),
        },
    ]
}

pub fn list(out: &mut impl Write, all: &[Process]) -> Result<()> {
    if all.is_empty() {
        return writeln!(
            out,
            "No process of this user has a Memlane worker on this node."
        );
    }
    let headings = [
        "PID", "RANK", "COMMAND", "STATE", "LANES", "SENT", "RECEIVED", "PENDING",
    ];
    table(out, headings, all.iter().map(summary))
}

/// Starts a table of `shown` of `count` things. False if there are none.
fn heading(out: &mut impl Write, title: &str, shown: usize, count: usize) -> Result<bool> {
    match shown < count {
        true => writeln!(out, "\n{title}: {count}, of which {shown} are listed")?,
        false => writeln!(out, "\n{title}: {count}")?,
    }
    Ok(shown > 0)
}

fn worker(out: &mut impl Write, report: &Report, tags: Tags, others: &[Process]) -> Result<()> {
    let state = &report.state;
    if heading(
        out,
        "Pending",
        state.operations.len(),
        state.operation_count,
    )? {
        let rows = state.operations.iter().map(|it| {
            let tag = |tag| tag_words(tag, it.mask.unwrap_or(!0), it.channel, tags);
            [
                age(it),
                kind_words(it.kind).into(),
                other_side(report, it, tags),
                it.tag.map_or(UNKNOWN.into(), tag),
                it.size.map_or(UNKNOWN.into(), |size| size.to_string()),
                it.memory.clone().unwrap_or(UNKNOWN.into()),
                wait_words(it.waits_for).into(),
            ]
        });
        table(
            out,
            [
                "AGE",
                "OPERATION",
                "PEER",
                "TAG",
                "SIZE",
                "MEMORY",
                "WAITS FOR",
            ],
            rows,
        )?;
    }
    if heading(
        out,
        "Unexpected messages",
        state.unexpected.len(),
        state.unexpected_count,
    )? {
        let rows = state.unexpected.iter().map(|it| {
            let mut peers = state.peers.iter();
            [
                peer_words(peers.find(|peer| Some(&peer.worker) == it.peer.as_ref())),
                tag_words(it.tag, !0, it.channel, tags),
                it.size.to_string(),
                if it.has_payload {
                    "here"
                } else {
                    "at the sender, which waits"
                }
                .into(),
            ]
        });
        table(out, ["PEER", "TAG", "SIZE", "PAYLOAD"], rows)?;
    }
    if !heading(out, "Peers", state.peers.len(), state.peer_count)? {
        return Ok(());
    }
    let rows = state.peers.iter().map(|peer| {
        let has_it = |it: &&Process| it.workers.iter().any(|it| it.report.worker == peer.worker);
        let found = others.iter().find(has_it).map(Process::state);
        [
            peer_words(Some(peer)),
            peer.lanes.join(", "),
            bytes(peer.sent_bytes),
            bytes(peer.received_bytes),
            bytes(peer.credit_bytes),
            format!("{} of {}", bytes(peer.held_bytes), bytes(peer.window_bytes)),
            match found {
                Some(state) => format!("{}; {}", peer.state, state_words(state)),
                None => peer.state.clone(),
            },
        ]
    });
    table(
        out,
        [
            "PEER", "LANES", "SENT", "RECEIVED", "CREDIT", "HELD", "STATE",
        ],
        rows,
    )?;
    let refusals = state.peers.iter().flat_map(|peer| &peer.refused);
    // No peer is reached by that lane, so it explains nothing.
    for why in BTreeSet::from_iter(refusals.filter(|why| !why.starts_with("self:"))) {
        let count = state
            .peers
            .iter()
            .filter(|it| it.refused.contains(why))
            .count();
        writeln!(out, "Not used for {count} of them: {}", printable(why))?;
    }
    Ok(())
}

pub fn process(out: &mut impl Write, process: &Process, others: &[Process]) -> Result<()> {
    let (state, command) = (process.state(), printable(&process.command));
    let (name, host) = (process.name(), process.identity().host());
    writeln!(
        out,
        "{command}, {name} on {host}, is {}.",
        state_words(state)
    )?;
    match state {
        State::Inside => {}
        State::Outside => {
            let advice = "It computes, or waits for something else. A debugger shows where; `--wait` gives it longer.";
            return writeln!(out, "{advice}");
        }
        State::Stopped => return writeln!(out, "A signal or a debugger holds it."),
        State::Ended => return Ok(()),
    }
    let tags = Tags::of(process);
    for it in &process.workers {
        let (name, lanes) = (&it.report.worker, it.report.lanes.join(", "));
        writeln!(
            out,
            "\n{}",
            printable(&format!("Worker {name}, with the lanes {lanes}"))
        )?;
        match it.has_answered {
            true => worker(out, &it.report, tags, others)?,
            false => writeln!(out, "It has made no progress meanwhile.")?,
        }
    }
    let fallback =
        |(name, count, why): (&str, u64, &str)| [name.into(), count.to_string(), why.into()];
    let fallbacks = Vec::from_iter(process.fallbacks().map(fallback));
    if !fallbacks.is_empty() {
        writeln!(out)?;
        table(out, ["FALLBACK", "COUNT", "REASON"], fallbacks)?;
    }
    for (place, note) in process.notes().into_iter().enumerate() {
        let title = if place == 0 { "\nNotes:\n" } else { "" };
        writeln!(out, "{title}- {}", printable(note))?;
    }
    Ok(())
}

pub fn cycles(out: &mut impl Write, all: &[Process], cycles: &[Vec<Step>]) -> Result<()> {
    for cycle in cycles {
        writeln!(
            out,
            "\nThese processes wait for each other, and nothing moves:"
        )?;
        for step in cycle {
            let (name, other) = (all[step.process].name(), all[step.waits_for].name());
            let any = if step.is_from_any {
                " or any other peer, none of which moves"
            } else {
                ""
            };
            writeln!(
                out,
                "  {name}: its {} waits for {other}{any}",
                kind_words(step.kind)
            )?;
        }
    }
    Ok(())
}
