//! Three workers on the simulated network, driven from one thread by one seed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use memlane::{
    Completion, Context, Endpoint, EndpointEvent, ErrorKind, Message, Request, Result, Worker,
};

use super::ledger::{Kind, Ledger, Memory, Operation};
use super::network::{Conditions, Dice, NETWORK, Network};

pub const NODES: usize = 3;
/// The class of sends that are active messages.
pub const ACTIVE: u64 = 3;

/// What the application does besides starting operations.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mix {
    pub cancels: bool,
    pub closes: bool,
    pub deregisters: bool,
}

enum News {
    Completed(usize, Result<Completion>),
    /// The node, the message, its send and its length.
    Active(usize, Message, usize, usize),
    Endpoint(usize, EndpointEvent),
}

pub struct Scenario {
    pub dice: Dice,
    pub mix: Mix,
    conditions: Conditions,
    /// Before the ledger, which holds their buffers.
    pub workers: Vec<Worker>,
    pub ledger: Ledger,
    pub pending: Vec<usize>,
    polled: BTreeSet<usize>,
    pub endpoints: BTreeSet<(usize, Endpoint)>,
    pub unflushed: BTreeMap<(usize, Endpoint), Vec<usize>>,
    /// Whether one node has closed its endpoint for another by force.
    pub has_closed: [[bool; NODES]; NODES],
    news: (Sender<News>, Receiver<News>),
}

impl Scenario {
    pub fn new(seed: u64, conditions: Conditions, mix: Mix) -> Self {
        let mut dice = Dice(seed);
        let mut config = super::lane::network(seed, conditions);
        match dice.pick(&["0", "4KiB", "16KiB", "1MiB", "auto"]) {
            "auto" => config.set("unexpected_budget", dice.pick(&["0", "auto"])),
            limit => config.set("unexpected_limit", limit),
        };
        if !conditions.is_reliable() {
            config.set("peer_timeout", "10ms");
        }
        let (context, news) = (Context::with_config(&config).unwrap(), channel());
        let worker = |node| {
            let (mut worker, actives, events) =
                (context.worker().unwrap(), news.0.clone(), news.0.clone());
            worker.set_active_handler(0, move |worker, message| {
                let send = message.header().try_into().map_or(0, usize::from_ne_bytes);
                let held = worker.hold(message).unwrap();
                actives
                    .send(News::Active(node, held, send, message.length()))
                    .unwrap();
            });
            worker.on_endpoint_event(move |_, event| {
                events.send(News::Endpoint(node, event)).unwrap()
            });
            worker
        };
        Self {
            dice,
            mix,
            conditions,
            workers: (0..NODES).map(worker).collect(),
            ledger: Ledger::default(),
            pending: Vec::new(),
            polled: BTreeSet::new(),
            endpoints: BTreeSet::new(),
            unflushed: BTreeMap::new(),
            has_closed: Default::default(),
            news,
        }
    }

    /// The number of the next operation.
    pub fn next(&self) -> usize {
        self.ledger.operations.len()
    }

    /// Enters an operation, and picks one of the three ways to hear of its completion.
    pub fn record(
        &mut self,
        node: usize,
        endpoint: Option<Endpoint>,
        kind: Kind,
        memory: Memory,
        request: Result<Request>,
    ) {
        let (number, sender) = (self.next(), self.news.0.clone());
        self.ledger.operations.push(Operation {
            node,
            endpoint,
            kind,
            memory,
            request: request.clone().ok(),
            result: None,
            is_cancelled: false,
            witness: None,
        });
        let (Ok(request), worker) = (request.clone(), &mut self.workers[node]) else {
            return self
                .ledger
                .complete(number, request.map(|_| unreachable!()));
        };
        self.pending.push(number);
        match self.dice.below(3) {
            0 => worker.queue_completion(request, number as u64).unwrap(),
            1 => {
                let callback =
                    move |_: &mut _, result| sender.send(News::Completed(number, result)).unwrap();
                worker.on_complete(request, callback).unwrap();
            }
            _ => _ = self.polled.insert(number),
        }
        self.collect();
    }

    fn complete(&mut self, number: usize, result: Result<Completion>) {
        self.pending.retain(|&pending| pending != number);
        self.ledger.complete(number, result);
    }

    fn collect(&mut self) {
        for number in self.polled.clone() {
            let operation = &self.ledger.operations[number];
            if let Some(result) = self.workers[operation.node].test(operation.request.unwrap()) {
                self.polled.remove(&number);
                self.complete(number, result);
            }
        }
        for node in 0..NODES {
            while let Some((number, result)) = self.workers[node].next_completion() {
                self.complete(number as usize, result);
            }
        }
    }

    /// Returns how many things happened.
    fn progress(&mut self, node: usize) -> usize {
        // Arming makes housekeeping due, so that the seed decides when it runs and the clock does not.
        self.workers[node].arm();
        let count = self.workers[node].progress();
        self.collect();
        while let Ok(news) = self.news.1.try_recv() {
            match news {
                News::Completed(number, result) => self.complete(number, result),
                News::Active(node, message, send, length) => self.take(node, message, send, length),
                News::Endpoint(node, EndpointEvent::Connected(endpoint)) => {
                    _ = self.endpoints.insert((node, endpoint))
                }
                News::Endpoint(node, EndpointEvent::Failed(endpoint, _)) if self.dice.one_in(2) => {
                    self.close(node, endpoint, false)
                }
                News::Endpoint(..) => {}
            }
        }
        count
    }

    /// Makes progress and takes every message, until nothing is under way and `is_done` holds.
    fn settle(&mut self, is_done: impl Fn(&Self) -> bool) {
        let (started, mut idle) = (Instant::now(), 0);
        while idle < 3 || !is_done(self) || !NETWORK.with_borrow(Network::is_quiet) {
            let activity =
                (0..NODES).map(|node| self.progress(node) + usize::from(self.claim(node)));
            idle = if activity.sum::<usize>() > 0 {
                0
            } else {
                idle + 1
            };
            // Only a dying peer's last words are waited for by the clock.
            if idle > 200 {
                std::thread::sleep(Duration::from_millis(2));
                let stuck = self
                    .pending
                    .iter()
                    .map(|&number| (number, &self.ledger.operations[number]));
                let stuck: Vec<_> = stuck
                    .map(|(number, stuck)| (number, stuck.node, stuck.endpoint, &stuck.kind))
                    .collect();
                assert!(
                    idle < 1500 || started.elapsed().as_secs() < 5,
                    "it hangs with {stuck:?} in {:?}, on {:?}",
                    self.workers,
                    NETWORK.with_borrow(Network::connections),
                );
            }
        }
    }

    /// Does so many random things, finishes them, closes everything, and checks what happened.
    pub fn run(&mut self, actions: usize) {
        self.ledger.is_garbled = self.conditions.damage != 0;
        (0..NODES).for_each(|node| self.register(node));
        let pace = self.dice.pick(&[2, 4, 12]);
        for _ in 0..actions {
            self.act();
            for _ in 0..self.dice.below(pace) {
                let node = self.dice.below(NODES);
                self.progress(node);
            }
            let area = self.dice.below(self.ledger.areas.len());
            self.ledger.check_area(area);
        }
        // Only a receive may wait for what never comes, unless frames were lost.
        let is_garbled = self.ledger.is_garbled;
        self.settle(|this| {
            let mut pending = this
                .pending
                .iter()
                .map(|&number| &this.ledger.operations[number].kind);
            is_garbled || pending.all(|kind| *kind == Kind::Receive { of: None })
        });
        self.pending
            .clone()
            .into_iter()
            .for_each(|number| self.try_cancel(number));
        for (node, endpoint) in self.endpoints.clone().into_iter().filter(|_| !is_garbled) {
            self.flush(node, endpoint);
        }
        self.settle(|this| is_garbled || this.pending.is_empty());
        self.check_outcomes();

        while !self.endpoints.is_empty() {
            for (node, endpoint) in std::mem::take(&mut self.endpoints) {
                self.close(node, endpoint, is_garbled);
            }
            self.settle(|_| true);
        }
        (0..self.ledger.areas.len()).for_each(|area| self.deregister(area));
        self.settle(|this| this.pending.is_empty());
        self.settle(|this| {
            this.workers
                .iter()
                .all(|worker| format!("{worker:?}") == "Worker { .. }")
        });
        self.ledger.check_end();
        NETWORK.with_borrow(|network| {
            // A connection whose hello was lost belongs to no endpoint, nor does a NIC's to itself.
            assert!(
                is_garbled || network.connections().iter().all(|(near, far)| near == far),
                "connections are left"
            );
            // Each device may keep the worker's bounce buffers.
            assert!(
                network.registrations.len() <= network.devices.len(),
                "registrations are left"
            );
        });
    }

    /// Nothing fails without a reason, and no completed send is lost without one.
    fn check_outcomes(&self) {
        let Mix {
            cancels,
            closes,
            deregisters,
        } = self.mix;
        for (number, operation) in self
            .ledger
            .operations
            .iter()
            .enumerate()
            .filter(|_| self.conditions.is_reliable())
        {
            let may_fail = match operation.kind {
                _ if closes || operation.is_cancelled => true,
                Kind::Send { .. } | Kind::Receive { .. } | Kind::Deregister { .. } => false,
                _ => cancels || deregisters || self.conditions.refusals != 0,
            };
            match (operation.result.as_ref().unwrap(), &operation.kind) {
                (Err(error), kind) => assert!(
                    may_fail || error.kind() == ErrorKind::Truncated,
                    "{number} {kind:?}: {error:?}"
                ),
                (Ok(_), &Kind::Send { to, .. })
                    if self.conditions.has_shutdown
                        || !self.has_closed[to][operation.node]
                        || to == operation.node =>
                {
                    assert!(
                        operation.witness.is_some(),
                        "{number} {:?} of {} is lost",
                        operation.kind,
                        operation.node
                    );
                }
                _ => {}
            }
        }
    }
}
