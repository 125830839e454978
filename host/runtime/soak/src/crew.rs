//! The soak's processes: what each is like, starting and killing them, and hearing their reports.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use memlane_emulator::Emulator;
use rustix::process::Signal;

use crate::Args;
use crate::deliveries::Oracle;
use crate::orders::{self, Closing, Counts, Order, Report};
use crate::usage::Usage;

/// The slots whose processes are never killed, so that what leaks in them adds up.
pub const SURVIVORS: usize = 4;
/// The slot that has too few endpoints for its peers, and turns some away.
const CROWDED: usize = 5;

/// A third of the pairs close their endpoints. The others lose them only to a kill.
fn closing(from: usize, to: usize) -> Closing {
    match ((from + to) % 3, from < to) {
        (0, true) => Closing::Either,
        (0, false) => Closing::Forced,
        _ => Closing::Never,
    }
}

/// A process's index, and its report or the end of its output.
type News = (usize, Option<Report>);

struct Process {
    slot: usize,
    child: Child,
    /// Empty until it has a worker.
    address: Vec<u8>,
    heard: Instant,
    has_answered: bool,
    /// It was killed, or with `has_exited` told to exit.
    is_replaced: bool,
    has_exited: bool,
    has_ended: bool,
    counts: Counts,
}

pub struct Crew<'a> {
    args: &'a Args,
    /// Every process that there has been, and for each slot the index of its present one.
    processes: Vec<Process>,
    slots: BTreeMap<usize, usize>,
    reports: (Sender<News>, Receiver<News>),
    /// What all were last told.
    phase: Order,
    oracle: Oracle,
    pub longest: Duration,
    /// The most that any process has held at rest, beyond a new worker.
    pub growth: Usage,
}

impl<'a> Crew<'a> {
    pub fn new(args: &'a Args) -> Self {
        Self {
            args,
            processes: Vec::new(),
            slots: BTreeMap::new(),
            reports: mpsc::channel(),
            phase: Order::Finish,
            oracle: Oracle::default(),
            longest: Duration::ZERO,
            growth: Usage::NONE,
        }
    }

    /// Starts a process in a slot, and kills the one that was there or tells it to exit.
    pub fn start(&mut self, slot: usize, seed: u64) -> Result<()> {
        let index = self.processes.len();
        if let Some(old) = self.slots.insert(slot, index) {
            self.processes[old].is_replaced = true;
            self.processes[old].has_exited = seed.is_multiple_of(3);
            match self.processes[old].has_exited {
                true => self.tell(old, &Order::Exit),
                false => self.processes[old].child.kill()?,
            }
        }
        let mut command = Command::new(env::current_exe()?);
        command.args(["--rank", "--seed", &seed.to_string()]);
        command.args(["--patience", &self.args.patience.to_string()]);
        if let Some(fault) =
            (self.args.sabotage.filter(|_| slot == 0)).and_then(|fault| fault.to_possible_value())
        {
            command.args(["--sabotage", fault.get_name()]);
        }
        let (emulator, plugins) = match slot % 4 {
            0 => (Some(Emulator::cuda()), "shm,tcp,cuda"),
            1 => (Some(Emulator::rocm(6)), "shm,tcp,rocm"),
            2 if slot % 8 == 6 => (Some(Emulator::cuda().gdrcopy()), "shm,tcp,cuda,gdrcopy"),
            _ => (None, "shm,tcp"),
        };
        if let Some(emulator) = emulator {
            command.envs(emulator.set("DELAY_US", 20).set("SEED", seed).environment());
        }
        command.envs([("MEMLANE_PLUGINS", plugins), ("MEMLANE_NET_DEVICES", "lo")]);
        if slot % 5 == 3 {
            command.env("MEMLANE_TRANSPORTS", "^shm");
        }
        if slot == CROWDED {
            command.envs([("MEMLANE_ENDPOINT_LIMIT", "3"), ("MEMLANE_LOG", "error")]);
        }
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (output, sender) = (child.stdout.take(), self.reports.0.clone());
        let output = output.context("a process has no output")?;
        thread::spawn(move || {
            let mut reports = orders::read(output).map(Some).chain([None]);
            reports.try_for_each(|report| sender.send((index, report)).ok())
        });
        self.processes.push(Process {
            slot,
            child,
            address: Vec::new(),
            heard: Instant::now(),
            has_answered: false,
            is_replaced: false,
            has_exited: false,
            has_ended: false,
            counts: Counts::new(),
        });
        self.tell(index, &self.phase.clone());
        Ok(())
    }

    fn tell(&mut self, index: usize, order: &Order) {
        if let Some(input) = &mut self.processes[index].child.stdin {
            // A process that has ended is noticed by its output.
            _ = orders::write(input, order);
        }
    }

    pub fn order(&mut self, order: Order) {
        for index in self.slots.clone().into_values() {
            self.processes[index].has_answered = false;
            self.tell(index, &order);
        }
        self.phase = order;
    }

    pub fn await_answers(&mut self) -> Result<()> {
        while (self.slots.values()).any(|&index| !self.processes[index].has_answered) {
            self.watch(Duration::from_millis(10))?;
        }
        Ok(())
    }

    /// Only the end of its receiver or a kill of its sender excuses a send that completed.
    pub fn await_deliveries(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            let pids = |is_chosen: fn(&&Process) -> bool| {
                BTreeSet::from_iter(
                    self.processes
                        .iter()
                        .filter(is_chosen)
                        .map(|one| one.child.id()),
                )
            };
            let (living, exited) = (pids(|one| !one.is_replaced), pids(|one| one.has_exited));
            let missing = (self.oracle).missing(|to, from| {
                !living.contains(&to) || !(living.contains(&from) || exited.contains(&from))
            });
            if missing == 0 {
                return Ok(());
            }
            ensure!(
                start.elapsed() < self.args.patience(),
                "{missing} sends completed, and are lost"
            );
            self.watch(Duration::from_millis(10))?;
        }
    }

    /// Takes reports for a while.
    pub fn watch(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        let left = || end.saturating_duration_since(Instant::now());
        while let Ok((index, report)) = self.reports.1.recv_timeout(left()) {
            let slot = self.processes[index].slot;
            (self.hear(index, report)).with_context(|| format!("slot {slot}"))?;
        }
        // A rank that still runs its loop names its hang itself, and sooner.
        let limit = 2 * self.args.patience() + Duration::from_secs(10);
        for process in self.processes.iter().filter(|process| !process.has_ended) {
            let (slot, silence) = (process.slot, process.heard.elapsed());
            ensure!(
                silence < limit,
                "slot {slot}: hang: silent for {silence:.0?}"
            );
        }
        Ok(())
    }

    fn hear(&mut self, index: usize, report: Option<Report>) -> Result<()> {
        let process = &mut self.processes[index];
        process.heard = Instant::now();
        match report {
            Some(Report::Born(address)) => {
                process.address = address;
                self.introduce(index);
            }
            Some(Report::Counts { counts, longest_ms }) => {
                process.counts = counts;
                self.longest = self.longest.max(Duration::from_millis(longest_ms));
            }
            Some(Report::Lost { address, cause }) => self.judge_loss(index, &address, &cause)?,
            Some(Report::Numbers {
                completed,
                received,
            }) => {
                completed
                    .into_iter()
                    .for_each(|message| self.oracle.completed(message));
                for tag in received {
                    self.oracle.received(process.child.id(), tag)?;
                }
            }
            Some(Report::Idle) => process.has_answered = true,
            Some(Report::Rested(growth)) => {
                process.has_answered = true;
                self.growth = self.growth.combine(growth, u64::max);
            }
            Some(Report::Fault(fault)) => bail!(fault),
            None => {
                let status = process.child.wait()?;
                (process.has_ended, process.has_answered) = (true, true);
                let has_left =
                    (matches!(self.phase, Order::Leave) || process.has_exited) && status.success();
                let was_killed =
                    process.is_replaced && status.signal() == Some(Signal::KILL.as_raw());
                ensure!(has_left || was_killed, "its process ended with {status}");
            }
        }
        Ok(())
    }

    /// Tells a new process and the others of each other. It may have been killed already.
    fn introduce(&mut self, new: usize) {
        for other in self.slots.clone().into_values() {
            for (to, about) in [(new, other), (other, new)] {
                let (listener, peer) = (&self.processes[to], &self.processes[about]);
                let are_born = !listener.address.is_empty() && !peer.address.is_empty();
                if listener.slot != peer.slot && are_born && !peer.is_replaced {
                    let (slot, pid, address) = (peer.slot, peer.child.id(), peer.address.clone());
                    let closing = closing(listener.slot, slot);
                    self.tell(
                        to,
                        &Order::Connect {
                            slot,
                            pid,
                            address,
                            closing,
                        },
                    );
                }
            }
        }
    }

    fn judge_loss(&self, index: usize, address: &[u8], cause: &str) -> Result<()> {
        let peer = self.processes.iter().find(|peer| peer.address == address);
        let peer = peer.context("it lost a peer that never was")?;
        ensure!(
            peer.is_replaced
                || [self.processes[index].slot, peer.slot].contains(&CROWDED)
                || closing(self.processes[index].slot, peer.slot) != Closing::Never
                || matches!(self.phase, Order::Rest | Order::Leave),
            "unexplained loss of slot {}, which lives: {cause}",
            peer.slot
        );
        Ok(())
    }

    /// The sums over every process that there has been.
    pub fn counts(&self) -> Counts {
        let mut sums = Counts::new();
        for (name, count) in self.processes.iter().flat_map(|process| &process.counts) {
            *sums.entry(name.clone()).or_default() += count;
        }
        for (name, has_exited) in [("kills", false), ("exits", true)] {
            let ended =
                |process: &&Process| process.is_replaced && process.has_exited == has_exited;
            sums.insert(
                name.into(),
                self.processes.iter().filter(ended).count() as u64,
            );
        }
        sums.insert("deliveries".into(), self.oracle.checked);
        sums
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        for process in &mut self.processes {
            _ = process.child.kill();
        }
        for process in &mut self.processes {
            _ = process.child.wait();
        }
    }
}
