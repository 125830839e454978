//! `memlane inspect`: what the running processes of this user wait for.

mod cycles;
mod json;
pub mod processes;
mod tables;
mod tags;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::Result;

use self::processes::Process;

#[derive(clap::Args)]
pub struct Args {
    /// Without it, a line for each of this user's processes that has a worker.
    pid: Option<u32>,
    /// Print one JSON object, with all that is known of each process.
    #[arg(long)]
    json: bool,
    /// How long to wait for a process that is outside Memlane.
    #[arg(long, value_name = "SECONDS", default_value_t = 2)]
    wait: u32,
}

/// What a context's counters say about its slower routes.
const FALLBACKS: [(&str, &str); 8] = [
    (
        "window",
        "small messages waited for their receives, because the peer held too many",
    ),
    ("export", "device buffers could not be shared with a peer"),
    ("import", "a peer's buffers could not be mapped or read"),
    (
        "register",
        "buffers could not be registered with a NIC, and were copied",
    ),
    ("pin", "device buffers could not be pinned for the CPU"),
    ("rail", "parts failed on a lane, and took another"),
    ("write", "the sender's GPU could not write into the buffer"),
    ("offload", "receives were matched in software"),
];

impl Process {
    /// Those of all its contexts, if it has answered.
    fn counters(&self) -> BTreeMap<&str, u64> {
        let mut contexts = BTreeMap::<u32, BTreeMap<&str, u64>>::new();
        for report in self.answers() {
            for (name, &count) in &report.counters {
                let known = contexts
                    .entry(report.context)
                    .or_default()
                    .entry(name)
                    .or_default();
                *known = count.max(*known);
            }
        }
        let mut sums = BTreeMap::<&str, u64>::new();
        for (name, count) in contexts.into_values().flatten() {
            let sum = sums.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
        sums
    }

    /// Each one's name, count and reason.
    fn fallbacks(&self) -> impl Iterator<Item = (&str, u64, &'static str)> {
        self.counters().into_iter().filter_map(|(counter, count)| {
            let name = counter.strip_prefix("fallback.")?;
            let known = FALLBACKS.iter().find(|row| name.starts_with(row.0));
            Some((name, count, known.map_or("", |row| row.1)))
        })
    }

    fn notes(&self) -> Vec<&str> {
        let (notes, mut seen) = (self.answers().flat_map(|it| &it.notes), BTreeSet::new());
        (notes.map(String::as_str).filter(|&note| seen.insert(note))).collect()
    }
}

/// The process first, and then those of the node that it reaches by its peers and theirs, or by its job.
fn ask_around(pid: u32, patience: Duration) -> Result<Vec<Process>> {
    let (mut found, mut asked) = (vec![Process::find(pid)?], 0);
    let mut others = Process::find_all()?;
    others.retain(|other| other.pid != pid);
    while asked < found.len() {
        processes::ask(&mut found[asked..], patience);
        let reports = Vec::from_iter(found[asked..].iter().flat_map(Process::answers));
        let peers = reports.iter().flat_map(|report| &report.state.peers);
        let peers = BTreeSet::from_iter(peers.map(|peer| &peer.worker));
        let is_near = |other: &mut Process| {
            (reports.iter()).any(|report| report.job.is_some() && report.job == other.job())
                || (other.workers.iter()).any(|worker| peers.contains(&worker.report.worker))
        };
        let near = Vec::from_iter(others.extract_if(.., is_near));
        asked = found.len();
        found.extend(near);
    }
    Ok(found)
}

pub fn run(args: Args) -> Result<()> {
    let patience = Duration::from_secs(args.wait.into());
    let mut all = match args.pid {
        Some(pid) => ask_around(pid, patience)?,
        None => Process::find_all()?,
    };
    if args.pid.is_none() {
        processes::ask(&mut all, patience);
    }
    let cycles = cycles::find(&mut all, patience);
    let (mut out, shown) = (stdout().lock(), args.pid.map_or(all.len(), |_| 1));
    if args.json {
        let text = json::all(&all, shown, &cycles).to_string();
        return Ok(writeln!(out, "{}", crate::text::json(&text))?);
    }
    match args.pid {
        Some(_) => tables::process(&mut out, &all[0], &all[1..])?,
        None => tables::list(&mut out, &all)?,
    }
    Ok(tables::cycles(&mut out, &all, &cycles)?)
}
