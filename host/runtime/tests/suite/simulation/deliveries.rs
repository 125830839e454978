//! The oracle of one promise: a send that has completed is received once, and in order. Workers send
//! numbered messages while they close their endpoints, connect again, exit and turn each other away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use memlane::{Config, Context, Endpoint, EndpointEvent, Filter, SendOptions, Transfer, Worker};

use super::network::{Conditions, Dice, NETWORK, Network};
use crate::harness::{pattern, same};

const NODES: usize = 3;
const ACTIONS: usize = 250;

struct Node {
    /// Counts the workers that there have been.
    name: usize,
    worker: Worker,
    events: Receiver<EndpointEvent>,
    sends: Vec<(usize, Transfer<Vec<u8>>)>,
    /// In the order of their matches.
    receives: Vec<(usize, Transfer<Vec<u8>>)>,
}

struct Send {
    from: usize,
    to: usize,
    length: usize,
    has_completed: bool,
    /// Its place among all matches, and whether its receive succeeded.
    matched: Option<usize>,
    is_received: bool,
}

struct World {
    dice: Dice,
    config: Config,
    nodes: Vec<Node>,
    workers: usize,
    sends: Vec<Send>,
    matches: usize,
    /// Receivers that have closed their endpoint for a sender by force, each with that sender.
    forced: BTreeSet<(usize, usize)>,
}

impl World {
    fn new_node(&mut self) -> Node {
        let limit = self.dice.pick(&["1", "2", "1000", "1000"]);
        let context = Context::with_config(self.config.set("endpoint_limit", limit)).unwrap();
        let (mut worker, (sender, events)) = (context.worker().unwrap(), channel());
        worker.on_endpoint_event(move |_, event| _ = sender.send(event));
        self.workers += 1;
        Node {
            name: self.workers,
            worker,
            events,
            sends: Vec::new(),
            receives: Vec::new(),
        }
    }

    /// Returns how many things happened.
    fn progress(&mut self, index: usize) -> usize {
        let node = &mut self.nodes[index];
        // Arming makes housekeeping due, so that the seed decides when it runs.
        node.worker.arm();
        let mut count = node.worker.progress();
        for event in Vec::from_iter(node.events.try_iter()) {
            if let EndpointEvent::Failed(endpoint, _) = event {
                close(&mut node.worker, endpoint, false);
            }
        }
        while let Some((message, seen)) = node.worker.claim(Filter::ANY).unwrap() {
            let (number, send) = (seen.tag as usize, &mut self.sends[seen.tag as usize]);
            assert_eq!((send.to, send.length), (node.name, seen.length));
            assert_eq!(
                send.matched.replace(self.matches),
                None,
                "{number} came twice"
            );
            let receive = node
                .worker
                .start_receive_message(message, vec![0; seen.length]);
            node.receives.push((number, receive));
            (self.matches, count) = (self.matches + 1, count + 1);
        }
        self.collect(index);
        count
    }

    fn collect(&mut self, index: usize) {
        let Node {
            worker,
            sends,
            receives,
            ..
        } = &mut self.nodes[index];
        for (list, is_send) in [(sends, true), (receives, false)] {
            for (number, transfer) in std::mem::take(list) {
                if worker.is_pending(transfer.request()) {
                    list.push((number, transfer));
                    continue;
                }
                let ((result, bytes), send) = (worker.finish(transfer), &mut self.sends[number]);
                if is_send {
                    send.has_completed = result.is_ok();
                } else if result.is_ok() {
                    same(&bytes, &pattern(number as u64, send.length));
                    send.is_received = true;
                }
            }
        }
    }

    fn act(&mut self) {
        let index = self.dice.below(NODES);
        let other = &self.nodes[(index + 1 + self.dice.below(NODES - 1)) % NODES];
        let (to, address) = (other.name, other.worker.address().clone());
        let choice = self.dice.below(60);
        if choice == 0 {
            self.collect(index);
            self.nodes[index] = self.new_node();
            return;
        }
        let node = &mut self.nodes[index];
        // It is at its limit, or the last endpoint is still closing.
        let Ok(endpoint) = node.worker.connect(&address) else {
            return;
        };
        if choice < 14 {
            let force = self.dice.one_in(2);
            self.forced.extend(force.then_some((node.name, to)));
            return close(&mut node.worker, endpoint, force);
        }
        let longest = self.dice.pick(&[40, 40, 40, 1500, 9000]);
        let (number, length) = (self.sends.len(), self.dice.below(longest));
        let bytes = pattern(number as u64, length);
        let send = node
            .worker
            .start_send(endpoint, number as u64, bytes, SendOptions::new());
        node.sends.push((number, send));
        self.sends.push(Send {
            from: node.name,
            to,
            length,
            has_completed: false,
            matched: None,
            is_received: false,
        });
    }

    fn settle(&mut self) {
        let (started, mut idle) = (Instant::now(), 0);
        let is_busy = |node: &Node| !node.sends.is_empty() || !node.receives.is_empty();
        while idle < 20 || self.nodes.iter().any(is_busy) || !NETWORK.with_borrow(Network::is_quiet)
        {
            let count: usize = (0..NODES).map(|index| self.progress(index)).sum();
            idle = if count > 0 { 0 } else { idle + 1 };
            assert!(
                idle < 1500 || started.elapsed() < Duration::from_secs(5),
                "it hangs"
            );
        }
    }

    /// A lane without `shutdown` may lose what a receiver's forced close cuts off.
    fn check(&self, has_shutdown: bool) {
        let mut latest = BTreeMap::new();
        for (number, send) in self
            .sends
            .iter()
            .enumerate()
            .filter(|(_, send)| send.has_completed)
        {
            let is_excused = self.nodes.iter().all(|node| node.name != send.to)
                || !has_shutdown && self.forced.contains(&(send.to, send.from));
            assert!(
                send.is_received || is_excused,
                "{number} completed, and is lost"
            );
            if let Some(matched) = send.matched {
                let earlier = latest.insert((send.from, send.to), matched);
                assert!(earlier < Some(matched), "{number} overtook another");
            }
        }
    }
}

/// It may be closed already.
fn close(worker: &mut Worker, endpoint: Endpoint, force: bool) {
    let request = match force {
        true => worker.force_close(endpoint),
        false => worker.close(endpoint),
    };
    _ = request.and_then(|request| worker.on_complete(request, |_, _| {}));
}

pub fn play(seed: u64, conditions: Conditions) {
    let mut world = World {
        dice: Dice(seed),
        config: super::lane::network(seed, conditions),
        nodes: Vec::new(),
        workers: 0,
        sends: Vec::new(),
        matches: 0,
        forced: BTreeSet::new(),
    };
    world.nodes = (0..NODES).map(|_| world.new_node()).collect();
    // One worker at a time is busy, and makes no progress.
    let (pace, mut busy) = (world.dice.pick(&[2, 4, 8]), 0);
    for _ in 0..ACTIONS {
        world.act();
        if world.dice.one_in(25) {
            busy = world.dice.below(NODES + 1);
        }
        for _ in 0..world.dice.below(pace) {
            let index = world.dice.below(NODES);
            if index != busy {
                world.progress(index);
            }
        }
    }
    world.settle();
    world.check(conditions.has_shutdown);
}

pub fn lose_a_connection(seed: u64, conditions: Conditions) {
    let mut config = super::lane::network(seed, conditions);
    let context = Context::with_config(config.set("peer_timeout", "20ms")).unwrap();
    let [mut sender, mut receiver] = [(); 2].map(|()| context.worker().unwrap());
    let (failures, failure) = channel();
    receiver.on_endpoint_event(move |_, event| {
        if let EndpointEvent::Failed(_, cause) = event {
            failures.send(cause).unwrap();
        }
    });
    let first = sender.connect(receiver.address()).unwrap();
    sender.send(first, 1, b"lost").unwrap();
    let closing = sender.close(first).unwrap();
    sender.wait(closing).unwrap();
    NETWORK.with_borrow_mut(|network| {
        (network.ends.iter_mut()).for_each(|end| {
            (end.inbox, end.unsent, end.is_cut) = (Default::default(), Default::default(), true)
        })
    });
    let second = sender.connect(receiver.address()).unwrap();
    sender.send(second, 2, b"next").unwrap();
    assert_eq!(receiver.receive(Filter::ANY, &mut [0; 4]).unwrap().tag, 2);
    let cause = failure.try_recv().expect("the failure comes first");
    assert!(cause.message().contains("never arrived"), "{cause}");
}
