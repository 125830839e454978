//! The state of one worker, and the loop that drives it.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use memlane_plugin_api::TransportInfo;
use memlane_plugin_api::abi::TRANSPORT_REGISTER_LOCAL;
use slotmap::SlotMap;

use super::arrival::{Arrival, Spares};
use super::budget::Budget;
use super::delivery::{Delivery, DeliveryId};
use super::epochs::Epochs;
use super::fetch::{Fetch, FetchId};
use super::headers::Headers;
use super::headroom::Headroom;
use super::initiator::PushId;
use super::leases::{DeviceKeys, OwnKeys};
use super::limits::Limits;
use super::nic_atomics::{NicAtomicId, NicAtomics};
use super::offload::Offload;
use super::parts::{Part, PartId};
use super::peer::{Endpoint, EndpointEvent, Link, LinkId, Peer, PeerId};
use super::rails::GpuDistances;
use super::receive::MessageId;
use super::requests::{RequestId, Requests};
use super::send::{Send, SendId};
use super::serve::{Chunk, ChunkId};
use super::tally::Tally;
use super::target::DeviceAtomic;
use crate::matching::{Posted, Unexpected};
use crate::memory::bounce::Bounce;
use crate::memory::copies::Copies;
use crate::memory::devices::Devices;
use crate::memory::imports::Imports;
use crate::memory::regions::{RegionId, Regions};
use crate::plugin::transport::Transport;
use crate::route::{Lane, Tuning};
use crate::wire::address::{Address, Contents, Entry, WorkerId};
use crate::wire::control::Control;
use crate::{Error, Result};

/// How long a worker may sleep while a GPU works for it, since that wakes nobody.
const DEVICE_POLL: Duration = Duration::from_micros(100);
/// The same for lanes without a wake-up descriptor, and for peers that are dying.
const LANE_POLL: Duration = Duration::from_millis(1);
/// A lane that needs this much CPU time for a message is taken to enter the kernel to poll.
const KERNEL_OVERHEAD_NS: u64 = 500;

slotmap::new_key_type! {
    pub struct TokenId;
}

/// What goes on when a lane's operation or a copy ends.
#[derive(Clone, Copy)]
pub enum Waiter {
    Nobody,
    /// An operation that is complete once its one frame is sure to arrive.
    Request(PeerId, RequestId),
    /// The first frame to a peer.
    Start(PeerId),
    Send(SendId),
    /// A send that the peer's card may read by itself.
    Rendezvous(SendId),
    Push(PeerId, PushId),
    Chunk(ChunkId),
    Delivery(DeliveryId),
    /// The `Finish` frame of a delivery.
    Finish(DeliveryId),
    Fetch(FetchId),
    Part(PartId),
    /// The copy of a staged part into its buffer.
    Unstage(PartId),
    DeviceAtomic,
    NicAtomic(NicAtomicId),
}

/// Work that is put off until no lane's callback is running.
pub enum Task {
    Ended(Waiter, Result<()>),
    Deliver(DeliveryId),
    Fetch(FetchId),
    /// Starts `next_fetch`.
    NextFetch,
    Control(PeerId, Control),
    /// The peer has read the send with this ticket.
    Read(PeerId, u64),
    /// Ends one use of the region.
    Release(RegionId),
    /// Takes in the peer's backlog.
    Replay(PeerId),
    /// Ends a connection that came for a failed or closed endpoint.
    TurnAway(LinkId),
    LinkFailed(LinkId, Error),
    LaneFailed(usize, Error),
    Offload,
}

/// An operation that waits for one of the application's streams, or for a busy card.
#[derive(Clone, Copy)]
pub enum Gated {
    Send(SendId),
    Delivery(DeliveryId),
    Offload,
}

/// What the worker passes on to the application's callbacks.
pub enum Notice {
    Active(Arrival),
    /// Active messages from this peer have got their headers.
    Headers(Endpoint),
    Endpoint(EndpointEvent),
}

/// Fields drop in order: lanes and copies stop before any memory that they use is freed.
pub struct Engine {
    /// Empty while they are being polled, so that a callback cannot call one.
    pub(super) transports: Vec<Transport>,
    pub(super) copies: Copies<Waiter>,
    pub(super) lanes: Vec<Lane>,
    /// A bit for each lane that has connections or did something at the last housekeeping.
    pub(super) busy_lanes: u64,
    /// A bit for each lane whose poll is a system call.
    costly_lanes: u64,
    /// The lane whose callbacks are running.
    pub(super) polled_lane: usize,
    pub(super) limits: Limits,
    pub(super) headroom: Headroom,
    pub(super) address: Address,

    pub(super) peers: SlotMap<PeerId, Peer>,
    pub(super) links: SlotMap<LinkId, Link>,
    pub(super) by_worker: HashMap<WorkerId, PeerId>,
    /// The peers that are in the table only until their last messages have come.
    pub(super) closed_peers: usize,
    pub(super) epochs: Epochs,
    pub(super) dying: Vec<PeerId>,
    /// A connection has come since the dying were last looked at.
    pub(super) has_accepted: bool,
    /// Connections whose lane was too busy to tell the peer of their end.
    pub(super) goodbyes: Vec<LinkId>,
    pub(super) budget: Budget,
    pub(super) headers: Headers,

    pub requests: Requests,
    pub notices: VecDeque<Notice>,
    pub(super) posted: Posted<RequestId>,
    pub(super) unexpected: Unexpected<Arrival>,
    pub(super) claimed: SlotMap<MessageId, Arrival>,
    pub(super) sends: SlotMap<SendId, Send>,
    pub(super) chunks: SlotMap<ChunkId, Chunk>,
    pub(super) deliveries: SlotMap<DeliveryId, Delivery>,
    pub(super) fetches: SlotMap<FetchId, Fetch>,
    /// One that has not started. It enters the table only if it does not end within its get.
    pub(super) next_fetch: Option<Fetch>,
    pub(super) parts: SlotMap<PartId, Part>,
    /// The lanes' pending operations, each with its lane.
    pub(super) tokens: SlotMap<TokenId, (usize, Waiter)>,
    pub(super) device_atomics: VecDeque<DeviceAtomic>,

    pub(super) tasks: VecDeque<Task>,
    /// Peers with something new to send, and peers whose lane was busy.
    pub(super) unflushed: VecDeque<PeerId>,
    pub(super) blocked: Vec<PeerId>,
    pub(super) gated: Vec<Gated>,
    /// Something suggests that the lanes have news that only housekeeping finds.
    pub(super) wants_housekeeping: bool,

    pub(super) device_keys: DeviceKeys,
    pub(super) own_keys: OwnKeys,
    pub(super) bounce: Bounce,
    pub(super) nic_atomics: NicAtomics,
    pub(super) gpu_distances: GpuDistances,
    pub(super) resting_rails: Vec<super::rails::Resting>,
    pub(super) imports: Imports,
    pub regions: Regions,
    pub(super) devices: Arc<Devices>,
    pub(super) tally: Tally,
    pub(super) spares: Spares,
    /// See `release_handled`.
    pub(super) handled: Option<Arrival>,
    pub(super) scratch: Vec<u8>,
    pub(super) offload: Offload,
}

impl Engine {
    pub const MAX_LANES: usize = 64;

    pub fn new(
        opened: Vec<(Transport, TransportInfo)>,
        worker: WorkerId,
        node: [u8; 16],
        devices: &Arc<Devices>,
        tuning: &Tuning,
    ) -> Result<Self> {
        let settings = &devices.settings;
        let (limits, budget) = (Limits::new(settings), Budget::new(settings));
        let (mut transports, mut lanes, mut entries) = (Vec::new(), Vec::new(), Vec::new());
        for (mut transport, info) in opened.into_iter().take(Self::MAX_LANES) {
            entries.push(Entry {
                lane: info.lane.as_str().into(),
                max_message: info.max_message as u32,
                address: transport.address()?,
            });
            let mut lane = tuning.apply(Lane::new(info, transport.can_get(), transport.can_put()));
            lane.is_direct = transport.can_send_in_place() && !lane.has(TRANSPORT_REGISTER_LOCAL);
            lanes.push(lane);
            transports.push(transport);
        }
        Ok(Self {
            offload: Offload::new(settings, &devices.counters, &lanes, &mut transports),
            transports,
            copies: Copies::new(devices.clone(), true),
            tally: Tally::new(&devices.counters, &lanes),
            costly_lanes: (lanes.iter().enumerate())
                .map(|(at, lane)| u64::from(lane.info.overhead_ns >= KERNEL_OVERHEAD_NS) << at)
                .sum(),
            lanes,
            busy_lanes: 0,
            polled_lane: 0,
            address: Address::new(Contents {
                worker,
                node,
                window: limits.window,
                lends: budget.lends(),
                entries,
            })?,
            limits,
            headroom: Headroom::default(),
            peers: SlotMap::with_key(),
            links: SlotMap::with_key(),
            by_worker: HashMap::default(),
            closed_peers: 0,
            epochs: Epochs::default(),
            dying: Vec::new(),
            has_accepted: false,
            goodbyes: Vec::new(),
            budget,
            headers: Headers::default(),
            requests: Requests::default(),
            notices: VecDeque::new(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            claimed: SlotMap::with_key(),
            sends: SlotMap::with_key(),
            chunks: SlotMap::with_key(),
            deliveries: SlotMap::with_key(),
            fetches: SlotMap::with_key(),
            next_fetch: None,
            parts: SlotMap::with_key(),
            tokens: SlotMap::with_key(),
            device_atomics: VecDeque::new(),
            tasks: VecDeque::new(),
            unflushed: VecDeque::new(),
            blocked: Vec::new(),
            gated: Vec::new(),
            wants_housekeeping: false,
            device_keys: DeviceKeys::default(),
            own_keys: OwnKeys::default(),
            bounce: Bounce::default(),
            nic_atomics: NicAtomics::default(),
            gpu_distances: GpuDistances::default(),
            resting_rails: Vec::new(),
            imports: Imports::new(settings),
            regions: Regions::new(devices),
            devices: devices.clone(),
            spares: Spares::default(),
            handled: None,
            scratch: Vec::new(),
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn lanes(&self) -> impl Iterator<Item = &TransportInfo> {
        self.lanes.iter().map(|lane| &lane.info)
    }

    /// How many entries each table has that an operation or an endpoint should give back.
    pub fn census(&self) -> [(&'static str, usize); 10] {
        let links = self.links.values().filter(|link| link.peer.is_some());
        [
            ("endpoints", self.peers.len()),
            ("connections", links.count()),
            ("requests", self.requests.slots.len()),
            ("held_messages", self.claimed.len()),
            ("memory_handles", self.regions.table.len()),
            ("sends", self.sends.len()),
            ("deliveries", self.deliveries.len() + self.fetches.len()),
            ("parts", self.parts.len() + self.chunks.len()),
            ("lane_operations", self.tokens.len()),
            ("offloaded", self.offload.census()),
        ]
    }

    /// Polls the lanes that have connections. Returns how many things happened.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        let count = self.poll_lanes(self.busy_lanes, false).0;
        if self.tasks.is_empty()
            && self.unflushed.is_empty()
            && self.blocked.is_empty()
            && self.gated.is_empty()
            && self.copies.is_idle()
        {
            return count;
        }
        count + self.progress_operations()
    }

    /// Whether a poll that finds nothing only reads memory.
    #[inline(always)]
    pub fn is_cheap_to_poll(&self) -> bool {
        self.busy_lanes & self.costly_lanes == 0 && self.gated.is_empty() && self.copies.is_idle()
    }

    #[inline(never)]
    fn progress_operations(&mut self) -> usize {
        if !self.copies.is_idle() {
            self.copies.poll();
        }
        let count = if self.gated.is_empty() {
            0
        } else {
            self.poll_gated()
        };
        if !self.blocked.is_empty() {
            self.unflushed.extend(self.blocked.drain(..));
        }
        count + self.run_tasks()
    }

    #[inline(never)]
    fn poll_gated(&mut self) -> usize {
        let mut count = 0;
        for gated in std::mem::take(&mut self.gated) {
            let is_through = match gated {
                Gated::Send(id) => self.poll_gated_send(id),
                Gated::Delivery(id) => self.poll_gated_delivery(id),
                Gated::Offload => {
                    self.retry_card();
                    true
                }
            };
            if is_through {
                count += 1
            } else {
                self.gated.push(gated)
            }
        }
        count
    }

    /// Also polls for connections and dead peers, and ages the caches.
    pub fn housekeeping(&mut self, now: Duration) -> usize {
        self.wants_housekeeping = false;
        self.review_headroom();
        let count = self.poll_all_lanes() + self.run_tasks() + self.bury_the_dying(now);
        let count = count + self.release_vacated();
        for link in std::mem::take(&mut self.goodbyes) {
            self.say_goodbye(link);
        }
        self.age_backlogs(now);
        self.answer_for_credit();
        self.lend_to_the_refused();
        self.age_rails(now);
        self.revive_rails(now);
        self.retry_nic_atomics();
        self.imports.sweep(now);
        self.sweep_device_keys(now);
        self.devices.sweep(now);
        self.publish_counters();
        count + self.progress_operations()
    }

    #[inline]
    pub fn wants_housekeeping(&self) -> bool {
        self.wants_housekeeping
    }

    pub fn publish_counters(&mut self) {
        self.tally.publish();
        self.offload.publish();
    }

    pub(super) fn poll_all_lanes(&mut self) -> usize {
        if self.is_paused() {
            self.busy_lanes = 0;
            return 0;
        }
        let (count, stirred) =
            self.poll_lanes(u64::MAX >> (Self::MAX_LANES - self.lanes.len()), true);
        self.busy_lanes = self
            .links
            .values()
            .fold(stirred, |busy, link| busy | 1 << link.path.lane);
        count
    }

    /// Returns how many things happened, and a bit for each lane on which something did.
    #[inline(always)]
    pub(super) fn poll_lanes(&mut self, mut lanes: u64, housekeeping: bool) -> (usize, u64) {
        let mut transports = std::mem::take(&mut self.transports);
        let (mut total, mut stirred) = (0, 0);
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize;
            lanes &= lanes - 1;
            self.polled_lane = lane;
            match transports[lane].progress(housekeeping, self) {
                Ok(count) => {
                    (total, stirred) = (
                        total + count as usize,
                        stirred | u64::from(count > 0) << lane,
                    )
                }
                Err(error) if transports[lane].is_open() => {
                    self.tasks.push_back(Task::LaneFailed(lane, error))
                }
                Err(_) => {}
            }
        }
        // What is replaced is the empty vector, which owns nothing.
        std::mem::forget(std::mem::replace(&mut self.transports, transports));
        (total, stirred)
    }

    /// Does all the work that is due. Returns how many things happened.
    pub(super) fn run_tasks(&mut self) -> usize {
        let mut count = 0;
        loop {
            if let Some(task) = self.tasks.pop_front() {
                match task {
                    Task::Ended(waiter, result) => self.resume(waiter, result),
                    Task::Deliver(id) => self.advance_delivery(id),
                    Task::Fetch(id) => self.start_fetch(id),
                    Task::NextFetch => self.start_next_fetch(),
                    Task::Control(peer, control) => self.obey(peer, control),
                    Task::Read(peer, ticket) => self.was_read(peer, ticket),
                    Task::Release(region) => self.release_region(Some(region)),
                    Task::Replay(peer) => self.replay(peer),
                    Task::TurnAway(link) => self.turn_away(link),
                    Task::LinkFailed(link, error) => self.link_failed(link, error),
                    Task::LaneFailed(lane, error) => self.lane_failed(lane, error),
                    Task::Offload => self.tend_card(),
                }
                count += 1;
            } else if let Some((waiter, result)) = self.copies.finished.pop_front() {
                self.resume(waiter, result);
                count += 1;
            } else if let Some(peer) = self.unflushed.pop_front() {
                count += self.flush_peer(peer);
            } else {
                return count;
            }
        }
    }

    pub(super) fn resume(&mut self, waiter: Waiter, result: Result<()>) {
        match waiter {
            Waiter::Nobody => {}
            Waiter::Request(peer, request) => {
                self.requests.end(request, result);
                self.operation_ended(peer);
            }
            Waiter::Start(peer) => self.start_sent(peer, result),
            Waiter::Send(id) => self.send_hold_ended(id, result),
            Waiter::Rendezvous(id) => self.rendezvous_ended(id, result),
            Waiter::Push(peer, id) => self.push_hold_ended(peer, id, result),
            Waiter::Chunk(id) => self.chunk_staged(id, result),
            Waiter::Delivery(id) => self.delivery_hold_ended(id, result),
            Waiter::Finish(id) => self.finish_sent(id, result),
            Waiter::Fetch(id) => self.fetch_ended(id, result),
            Waiter::Part(id) => self.part_arrived(id, result),
            Waiter::Unstage(id) => self.part_ended(id, result),
            Waiter::DeviceAtomic => self.device_atomic_stepped(result),
            Waiter::NicAtomic(id) => self.nic_atomic_ended(id, result),
        }
    }

    pub fn wakeup_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.transports.iter().filter_map(Transport::wakeup_fd)
    }

    /// Arms the lanes. False if there is work, so that the worker must not sleep.
    pub fn arm(&mut self) -> bool {
        self.free_handled();
        self.tasks.is_empty()
            && self.unflushed.is_empty()
            && !self.wants_housekeeping
            && self.transports.iter_mut().all(Transport::arm)
    }

    /// How long the worker may sleep even though no descriptor is readable.
    pub fn longest_sleep(&self) -> Option<Duration> {
        if !self.copies.is_idle() || !self.gated.is_empty() {
            Some(DEVICE_POLL)
        } else if !self.dying.is_empty()
            || self.epochs.is_waiting()
            || self.is_short_of_memory()
            || self.budget.owes_answers()
            || self.nic_atomics.is_waiting()
            || !self.regions.visited.is_empty()
            || self
                .transports
                .iter()
                .any(|transport| transport.is_open() && !transport.can_wake())
        {
            Some(LANE_POLL)
        } else {
            let ages = !self.imports.is_empty()
                || !self.device_keys.is_empty()
                || self.devices.has_entries();
            ages.then(|| (self.imports.max_age / 2).max(LANE_POLL))
        }
    }
}
