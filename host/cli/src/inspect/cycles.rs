//! Finds processes that wait for each other.
//!
//! A process is stuck if nothing has moved in it between two reports, and it has an old operation that
//! only a stuck process can end. For a receive from any source, all its peers must be stuck.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Duration;

use memlane::inspect::{Kind, Report, Wait};

use super::processes::{self, Process};
use super::tags::Tags;

const OLD_MS: u64 = 1000;
const BETWEEN_REPORTS: Duration = Duration::from_millis(200);

/// One process's part in a cycle. Both are places in the list of processes.
#[derive(Clone)]
pub struct Step {
    pub process: usize,
    pub waits_for: usize,
    pub kind: Kind,
    /// Any of its peers could end it.
    pub is_from_any: bool,
}

/// What each of a process's old operations could be ended by. Those that name their peer come first.
fn waits(all: &[Process], place: usize, owners: &BTreeMap<&str, usize>) -> Vec<Vec<Step>> {
    let (process, mut waits) = (&all[place], Vec::new());
    let tags = Tags::of(process);
    for report in process.answers() {
        let state = &report.state;
        let on_peers = (state.operations.iter())
            .filter(|it| it.age_ms >= OLD_MS && !matches!(it.waits_for, Wait::Stream | Wait::Copy));
        for operation in on_peers {
            let owner = |name: &String| owners.get(name.as_str()).copied();
            let is_of_rank = |rank, it: &Process| {
                it.job() == process.job() && it.identity().rank() == Some(rank)
            };
            let (enders, is_from_any) = match (&operation.peer, tags.source(operation)) {
                (Some(peer), _) => (vec![owner(peer)], false),
                (None, Some(rank)) => (vec![all.iter().position(|it| is_of_rank(rank, it))], false),
                (None, None) if state.peers.len() < state.peer_count => continue,
                (None, None) => (
                    state.peers.iter().map(|it| owner(&it.worker)).collect(),
                    true,
                ),
            };
            let others = enders.into_iter().filter(|&ender| ender != Some(place));
            let step = |waits_for| Step {
                process: place,
                waits_for,
                kind: operation.kind,
                is_from_any,
            };
            let steps: Option<Vec<_>> = others.map(|ender| ender.map(step)).collect();
            waits.extend(steps.filter(|steps| !steps.is_empty()));
        }
    }
    waits.sort_by_key(|steps| steps[0].is_from_any);
    waits
}

/// For each stuck process, the one that it waits for.
fn stuck(all: &[Process], mut candidates: BTreeSet<usize>) -> BTreeMap<usize, Step> {
    let workers = |(place, process): (usize, _)| {
        let process: &Process = process;
        (process.workers.iter()).map(move |worker| (worker.report.worker.as_str(), place))
    };
    let owners = all.iter().enumerate().flat_map(workers).collect();
    let waits = BTreeMap::from_iter(candidates.iter().map(|&it| (it, waits(all, it, &owners))));
    loop {
        let is_hopeless =
            |steps: &&Vec<Step>| steps.iter().all(|it| candidates.contains(&it.waits_for));
        let step = |&place| Some((place, waits[&place].iter().find(is_hopeless)?[0].clone()));
        let steps = BTreeMap::from_iter(candidates.iter().filter_map(step));
        if steps.len() == candidates.len() {
            return steps;
        }
        candidates = steps.into_keys().collect();
    }
}

/// The processes have been asked. Those that seem stuck are asked again.
pub fn find(all: &mut [Process], patience: Duration) -> Vec<Vec<Step>> {
    let suspects = stuck(all, (0..all.len()).collect());
    if suspects.is_empty() {
        return Vec::new();
    }
    let traffic = |process: &Process| {
        let counters = |report: &Report| report.counters.clone();
        Vec::from_iter(process.answers().map(counters))
    };
    let before = Vec::from_iter(all.iter().map(traffic));
    thread::sleep(BETWEEN_REPORTS);
    let again = (all.iter_mut().enumerate()).filter(|(place, _)| suspects.contains_key(place));
    processes::ask(again.map(|(_, process)| process), patience);
    let still = (suspects.into_keys()).filter(|&place| traffic(&all[place]) == before[place]);
    let (mut steps, mut cycles) = (stuck(all, still.collect()), Vec::new());
    while let Some((_, first)) = steps.pop_first() {
        let mut path = vec![first];
        while let Some(next) = steps.remove(&path[path.len() - 1].waits_for) {
            path.push(next);
        }
        let end = path[path.len() - 1].waits_for;
        if let Some(start) = path.iter().position(|step| step.process == end) {
            cycles.push(path.split_off(start));
        }
    }
    cycles
}
