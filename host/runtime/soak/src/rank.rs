//! One process of the soak. It starts and answers exchanges, and any panic is a fault that ends it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::mpsc::{self, Receiver};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};
use std::{fs, io, mem, panic, process, thread};

use memlane::{Address, Endpoint, EndpointEvent, ErrorKind, Filter, Message};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::Args;
use crate::deliveries::Numbers;
use crate::exchange::{ANNOUNCEMENT, CONTROL, Exchange, INDEX, Operation};
use crate::node::Node;
use crate::orders::{self, Closing, Order, Report, Sabotage};
use crate::usage::Usage;

/// The exchanges that a rank starts and has under way at once.
const IN_FLIGHT: usize = 4;
/// Where an endpoint may be closed, it is after about this many exchanges that one side starts.
const EXCHANGES_PER_CLOSE: u64 = 12;
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// What a worker without peers may hold beyond a new one: tables that have grown, up to 2 MiB of
/// spare buffers for unexpected messages, and its pool of staging buffers, which keeps the most that
/// were ever in use.
const AT_REST: Usage = Usage {
    heap: 3 << 20,
    pinned: 128 << 20,
    ..Usage::NONE
};
/// What may outlive the context: the process's own tables, and those of this program.
const AT_EXIT: Usage = Usage {
    heap: 64 << 10,
    ..Usage::NONE
};
/// The ROCm plugin keeps a byte on each of the two devices, by which it tells that one was reset.
/// The emulator backs each with a file.
const WITNESSES: Usage = Usage {
    device: 2,
    descriptors: 2,
    mapped: 128 << 10,
    ..Usage::NONE
};

/// Both GPU plugins keep a page for each device, into which its streams write. Pages have up to 64 KiB.
const STREAM_WORDS: Usage = Usage {
    mapped: 128 << 10,
    ..Usage::NONE
};

fn allowance(node: &Node, usual: Usage) -> Usage {
    let with_gpu = usual.combine(STREAM_WORDS, u64::saturating_add);
    match node.gpu.as_deref() {
        Some("rocm") => with_gpu.combine(WITNESSES, u64::saturating_add),
        Some(_) => with_gpu,
        None => usual,
    }
}

/// What of a worker's growth can be staging that its peers' GPUs write: whole arenas and the page of
/// their permits, each with a file and a table of hazard slots.
fn shared_staging(growth: Usage) -> Usage {
    const ARENA: u64 = 4 << 20;
    let arenas = growth.mapped.min(AT_REST.pinned) / ARENA;
    let permits = u64::from(growth.mapped > 32 << 10);
    Usage {
        descriptors: arenas + permits,
        mapped: arenas * (ARENA + (64 << 10)) + permits * (128 << 10),
        ..Usage::NONE
    }
}

enum Event {
    Announced(Endpoint, Vec<u8>, Option<Message>),
    Endpoint(EndpointEvent),
}

struct Task<'a> {
    name: String,
    is_own: bool,
    start: Instant,
    steps: Pin<Box<dyn Future<Output = ()> + 'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Working,
    Finishing,
    Resting(Instant),
}

struct Rank<'a> {
    node: &'a Node,
    patience: Duration,
    phase: Phase,
    peers: BTreeMap<usize, (Address, u32, Closing)>,
    numbers: Numbers,
    endpoints: BTreeSet<Endpoint>,
    tasks: Vec<Task<'a>>,
    longest: Duration,
    /// What it held with a new worker.
    baseline: Usage,
}

pub fn run(args: &Args, seed: u64) {
    let patience = args.patience();
    panic::set_hook(Box::new(move |fault| {
        Report::Fault(fault.to_string()).send();
        // The supervisor ends it first. Otherwise a peer's report of its loss could overtake this one.
        thread::sleep(patience);
        process::exit(1);
    }));
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || {
        orders::read(io::stdin()).for_each(|order| _ = sender.send(order));
        // The supervisor is gone.
        process::exit(1);
    });
    let before = Usage::now();
    let node = Node::new(seed, args.sabotage);
    // A worker opens this descriptor once, at the latest when it packs a key.
    node.worker().waker().unwrap();
    Rank {
        node: &node,
        patience: args.patience(),
        phase: Phase::Waiting,
        peers: BTreeMap::new(),
        numbers: Numbers::new(),
        endpoints: BTreeSet::new(),
        tasks: Vec::new(),
        longest: Duration::ZERO,
        baseline: Usage::now(),
    }
    .serve(&orders);
    let allowed = allowance(&node, AT_EXIT);
    drop(node);
    let left = Usage::now().combine(before, u64::saturating_sub);
    let excess = left.excess(allowed);
    assert!(excess.is_empty(), "leak after the context: {excess:?}");
}

/// Passes on what the worker's callbacks hear.
fn listen(node: &Node) -> Receiver<Event> {
    let (sender, events) = mpsc::channel();
    let announcements = sender.clone();
    let mut worker = node.worker();
    worker.on_endpoint_event(move |_, event| _ = sender.send(Event::Endpoint(event)));
    worker.set_active_handler(ANNOUNCEMENT, move |worker, message| {
        let (source, header) = (message.source(), message.header().to_vec());
        let has_payload = Operation::of(tag_in(&header)) == Operation::Active;
        let payload = has_payload.then(|| worker.hold(message).unwrap());
        _ = announcements.send(Event::Announced(source, header, payload));
    });
    events
}

fn tag_in(header: &[u8]) -> u64 {
    u64::from_le_bytes(*header.first_chunk().unwrap())
}

impl<'a> Rank<'a> {
    fn serve(mut self, orders: &Receiver<Order>) {
        let events = listen(self.node);
        Report::Born(self.node.worker().address().as_bytes().into()).send();
        let mut reported = Instant::now();
        loop {
            for order in orders.try_iter() {
                match order {
                    Order::Connect {
                        slot,
                        pid,
                        address,
                        closing,
                    } => {
                        let address = Address::from_bytes(&address).unwrap();
                        self.peers.insert(slot, (address, pid, closing));
                    }
                    Order::Work => self.phase = Phase::Working,
                    Order::Finish => self.phase = Phase::Finishing,
                    Order::Rest => self.phase = Phase::Resting(Instant::now()),
                    Order::Leave => return,
                    Order::Exit => self.exit(),
                }
            }
            events.try_iter().for_each(|event| self.hear(event));
            self.numbers.receive(self.node);
            let own = self.tasks.iter().filter(|task| task.is_own).count();
            match self.phase {
                Phase::Working if own < IN_FLIGHT => self.start(),
                Phase::Finishing if own == 0 => self.answer(&Report::Idle),
                Phase::Resting(since) if self.tasks.is_empty() => self.rest(since),
                _ => {}
            }
            self.poll_tasks();
            if reported.elapsed() > REPORT_INTERVAL {
                self.report();
                reported = Instant::now();
            }
            let nap = if self.tasks.is_empty() { 10 } else { 2 };
            (self.node.worker()).wait_for_activity(Some(Duration::from_millis(nap)));
        }
    }

    fn exit(&mut self) -> ! {
        for (address, pid, _) in self.peers.values() {
            let peer = self.node.worker().connect(address);
            peer.into_iter()
                .for_each(|peer| self.numbers.send(self.node, peer, *pid, 100));
        }
        self.node.worker().progress();
        self.report();
        process::exit(0)
    }

    fn report(&mut self) {
        self.numbers.report();
        let (counts, longest_ms) = (self.node.counts(), self.longest.as_millis() as u64);
        Report::Counts { counts, longest_ms }.send();
    }

    fn answer(&mut self, report: &Report) {
        self.report();
        report.send();
        self.phase = Phase::Waiting;
    }

    fn spawn(&mut self, name: String, is_own: bool, steps: impl Future<Output = ()> + 'a) {
        let (start, steps) = (Instant::now(), Box::pin(steps));
        self.tasks.push(Task {
            name,
            is_own,
            start,
            steps,
        });
    }

    fn poll_tasks(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        self.tasks.retain_mut(|task| {
            let is_pending = task.steps.as_mut().poll(&mut context).is_pending();
            let (name, age) = (&task.name, task.start.elapsed());
            self.longest = self.longest.max(age);
            let is_hung = is_pending && age > self.patience;
            assert!(
                !is_hung,
                "hang: {name} after {age:.0?}, in {:?}",
                self.node.worker()
            );
            is_pending
        });
    }

    fn hear(&mut self, event: Event) {
        match event {
            Event::Announced(peer, header, payload) => {
                let (node, tag) = (self.node, tag_in(&header));
                let exchange = Exchange { node, peer, tag };
                if payload.is_some() {
                    exchange.check_header(&header);
                }
                self.spawn(
                    format!("the answer to {exchange}"),
                    false,
                    exchange.answer(payload),
                );
            }
            Event::Endpoint(EndpointEvent::Connected(peer)) => _ = self.endpoints.insert(peer),
            Event::Endpoint(EndpointEvent::Failed(peer, cause)) => {
                if let Ok(address) = self.node.worker().endpoint_address(peer) {
                    let (address, cause) = (address.as_bytes().into(), cause.to_string());
                    Report::Lost { address, cause }.send();
                }
                self.discard(peer);
            }
            Event::Endpoint(other) => panic!("unknown event {other:?}"),
        }
    }

    /// Starts an exchange with a random peer, or closes the endpoint under those in flight.
    fn start(&mut self) {
        let node = self.node;
        let choice = node.below(self.peers.len().max(1) as u64) as usize;
        let Some((&slot, (address, pid, closing))) = self.peers.iter().nth(choice) else {
            return;
        };
        // It refuses while the last endpoint is closing, and that has a time limit of its own.
        let peer = match node.worker().connect(address) {
            Err(error) if error.message().contains("still closing") => return,
            Err(error) if error.kind() == ErrorKind::Limit => return,
            peer => peer.unwrap(),
        };
        self.endpoints.insert(peer);
        self.numbers.send(node, peer, *pid, 4);
        let closes = match closing {
            Closing::Never => {
                node.below(EXCHANGES_PER_CLOSE) == 0 && node.commits(Sabotage::Disconnect)
            }
            _ => node.below(EXCHANGES_PER_CLOSE) == 0,
        };
        let force = *closing != Closing::Either || node.below(2) == 0;
        let tag = node.below(u64::MAX) & !INDEX;
        let exchange = Exchange { node, peer, tag };
        self.spawn(
            format!("{exchange} to slot {slot}"),
            true,
            exchange.initiate(),
        );
        if closes {
            let counter = if force {
                "done.forced_close"
            } else {
                "done.close"
            };
            self.spawn(format!("the close of slot {slot}"), true, async move {
                node.dawdle().await;
                node.count(counter, close(node, peer, force).await.into());
            });
        }
    }

    fn discard(&mut self, peer: Endpoint) {
        let node = self.node;
        self.endpoints.remove(&peer);
        self.spawn("the close of an endpoint".into(), false, async move {
            close(node, peer, true).await;
        });
    }

    /// Called until all is given back. Peers' closes and the ageing of imports take their time.
    fn rest(&mut self, since: Instant) {
        self.leak();
        for peer in self.endpoints.clone() {
            self.discard(peer);
        }
        let mut worker = self.node.worker();
        // These belong to exchanges that failed.
        for channel in [0, CONTROL] {
            let anything = Filter::tag(0).mask(0).channel(channel);
            while let Some((message, _)) = worker.claim(anything).unwrap() {
                worker.release_message(message).unwrap();
            }
        }
        let growth = Usage::now().combine(self.baseline, u64::saturating_sub);
        let pools = AT_REST.combine(shared_staging(growth), u64::saturating_add);
        let (mut excess, census) = (
            growth.excess(allowance(self.node, pools)),
            format!("{worker:?}"),
        );
        drop(worker);
        excess.extend(Some(census).filter(|census| census != "Worker { .. }"));
        if excess.is_empty() && self.tasks.is_empty() {
            return self.answer(&Report::Rested(growth));
        }
        assert!(since.elapsed() < self.patience, "leak at rest: {excess:?}");
    }

    fn leak(&self) {
        let node = self.node;
        if node.commits_once(Sabotage::Heap) {
            mem::forget(std::hint::black_box(vec![0u8; AT_REST.heap as usize]));
        } else if node.commits_once(Sabotage::Descriptor) {
            mem::forget(fs::File::open("/dev/null"));
        } else if node.commits_once(Sabotage::Mapping) {
            let (length, anywhere) = (1 << 20, std::ptr::null_mut());
            // SAFETY: it maps new pages.
            unsafe { mmap_anonymous(anywhere, length, ProtFlags::READ, MapFlags::SHARED) }.unwrap();
        } else if node.commits_once(Sabotage::Device) {
            let kind = node.gpu.as_deref().unwrap();
            mem::forget(node.worker().context().allocate(kind, Some(0), 8));
        } else if node.commits_once(Sabotage::Request) {
            _ = node
                .worker()
                .start_receive(Filter::tag(0).channel(CONTROL + 1), vec![0u8]);
        }
    }
}

/// False if the endpoint was closed already. A graceful close may report that something was lost.
async fn close(node: &Node, peer: Endpoint, force: bool) -> bool {
    let request = match force {
        true => node.worker().force_close(peer),
        false => node.worker().close(peer),
    };
    let Ok(request) = request else { return false };
    node.finish(request).await.is_ok()
}
