//! What a worker knows about one other worker, and about each connection to it.

use std::collections::VecDeque;
use std::time::Duration;

use memlane_plugin_api::Connection;
use smallvec::SmallVec;

use super::budget::Credit;
use super::delivery::DeliveryId;
use super::engine::Waiter;
use super::epochs::Backlog;
use super::fetch::FetchId;
use super::initiator::{Initiator, PushId};
use super::offload::Terms;
use super::pending::Pending;
use super::rails::Connecting;
use super::requests::RequestId;
use super::send::SendId;
use super::serve::{ChunkId, Serve};
use super::target::Target;
use crate::route::{Path, Paths, Thresholds};
use crate::wire::address::Address;
use crate::wire::control::Control;
use crate::{Error, ErrorKind, Result};

slotmap::new_key_type! {
    pub struct PeerId;
    pub struct LinkId;
}

crate::handle::handle! {
    /// A peer of one worker. A worker has one endpoint for each peer, whichever side connected.
    Endpoint(PeerId)
}

/// News about an endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EndpointEvent {
    /// A peer for which there was no endpoint has connected.
    Connected(Endpoint),
    /// The peer died or closed its side. Messages that had arrived can still be received. Close
    /// the endpoint to free it.
    Failed(Endpoint, Error),
}

/// What an eager message takes from its receiver's window: its bytes, and its bookkeeping.
#[inline(always)]
pub fn charge(bytes: usize) -> u64 {
    bytes as u64 + 128
}

pub enum Health {
    Open,
    /// It cannot be sent to, but its messages may still be on a connection that was not read yet.
    Dying {
        cause: Error,
        since: Option<Duration>,
    },
    Failed(Error),
}

#[derive(Clone, Copy)]
pub enum Closing {
    Requested(RequestId),
    /// The application has no such endpoint, but messages may still come from it.
    Done,
}

/// What must keep its place among the envelopes.
pub enum Outgoing {
    Message(SendId),
    Push(PushId),
    /// The next of the peer's `ordered` frames.
    Control,
}

pub struct Peer {
    /// Messages shorter than this may bypass the outbox. Zero whenever that is not empty, or the
    /// peer is not ready for them.
    pub direct_end: usize,
    /// What is left of the peer's window.
    pub credit: u64,
    pub more_credit: Credit,
    /// Its window at this worker.
    pub window: u64,
    /// It was told that the budget is used up.
    pub is_refused: bool,
    /// What was consumed of our window and is not yet handed back.
    pub owed: u64,
    /// What the peer's unconsumed messages hold of our window.
    pub held: u64,
    /// The lane and connection of `link`.
    pub lane: usize,
    pub connection: Connection,
    /// The connection of every frame to it. It is chosen at the first frame and then stays, which
    /// is what keeps them in order.
    pub link: Option<LinkId>,
    pub thresholds: Thresholds,
    pub health: Health,
    pub closing: Option<Closing>,
    /// The application has been told of its failure.
    pub is_reported: bool,
    pub address: Address,
    pub epoch: u32,
    pub same_node: bool,
    pub was_linked: bool,
    /// A hello has gone one way or the other, so that the peer may have an endpoint of this epoch.
    pub has_met: bool,
    /// This side's `Start` has left, and the peer's has come.
    pub has_started: bool,
    pub was_heard: bool,
    pub backlog: Option<Box<Backlog>>,
    pub links: SmallVec<[LinkId; 2]>,
    /// Found at first use.
    pub paths: Option<Paths>,
    pub rails: Vec<Path>,
    pub crossings: Vec<Path>,

    pub outbox: VecDeque<Outgoing>,
    /// How many of its entries are sends that were cancelled.
    pub cancelled: usize,
    /// Active messages whose header it has yet to ask for. Later ones may queue behind those, and so
    /// complete only once they are handled.
    pub withheld: usize,
    /// The control frames in the outbox. They lie apart so that its entries stay small.
    pub ordered: VecDeque<(Control, Waiter)>,
    /// Frames that overtake the outbox, so that they never wait for a stream or a copy.
    pub control: VecDeque<(Control, Waiter)>,
    pub serves: VecDeque<Serve>,
    pub chunks: VecDeque<ChunkId>,
    /// Deliveries that wait for a lane or for their turn at staging.
    pub stalled: VecDeque<DeliveryId>,
    /// Fetches that wait for the lane.
    pub fetches: VecDeque<FetchId>,
    pub staged_parts: usize,
    /// It is in the list of peers to flush.
    pub listed: bool,
    /// Its sends and deliveries that have not ended.
    pub operations: usize,
    pub sends: Pending<SendId>,
    pub deliveries: Pending<DeliveryId>,
    /// Gets and atomics that wait for its answer.
    pub questions: Pending<RequestId>,
    pub initiator: Initiator,
    pub target: Target,
    pub offload: Terms,
}

impl Peer {
    pub fn new(address: Address, epoch: u32, same_node: bool, window: u64) -> Self {
        Self {
            direct_end: 0,
            credit: address.contents().window,
            more_credit: Credit::Unasked,
            window,
            is_refused: false,
            owed: 0,
            held: 0,
            lane: 0,
            connection: Connection(0),
            link: None,
            thresholds: Thresholds::default(),
            health: Health::Open,
            closing: None,
            is_reported: false,
            address,
            epoch,
            same_node,
            was_linked: false,
            has_met: false,
            has_started: false,
            was_heard: false,
            backlog: None,
            links: SmallVec::new(),
            paths: None,
            rails: Vec::new(),
            crossings: Vec::new(),
            outbox: VecDeque::new(),
            cancelled: 0,
            withheld: 0,
            ordered: VecDeque::new(),
            control: VecDeque::new(),
            serves: VecDeque::new(),
            chunks: VecDeque::new(),
            stalled: VecDeque::new(),
            fetches: VecDeque::new(),
            staged_parts: 0,
            listed: false,
            operations: 0,
            sends: Pending::default(),
            deliveries: Pending::default(),
            questions: Pending::default(),
            initiator: Initiator::default(),
            target: Target::default(),
            offload: Terms::default(),
        }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.health, Health::Open)
    }

    /// Why nothing can be sent to it, if that is so.
    #[inline]
    pub fn check_health(&self) -> Result<()> {
        match &self.health {
            Health::Open => Ok(()),
            Health::Dying { cause, .. } | Health::Failed(cause) => Err(cause.clone()),
        }
    }

    /// Why nothing more can come from it, if that is so.
    #[inline]
    pub fn silence(&self) -> Option<&Error> {
        match &self.health {
            Health::Failed(cause) if self.links.is_empty() && self.backlog.is_none() => Some(cause),
            _ => None,
        }
    }

    /// Whether no operation is under way with it.
    pub fn is_idle(&self) -> bool {
        self.operations == 0 && self.initiator.is_idle()
    }

    pub fn has_frames(&self) -> bool {
        !(self.control.is_empty()
            && self.outbox.is_empty()
            && self.serves.is_empty()
            && self.chunks.is_empty())
    }
}

pub struct Link {
    /// `None` until an accepted connection's hello is complete.
    pub peer: Option<PeerId>,
    pub path: Path,
    pub connection: Connection,
    /// It may carry frames, and is not only a rail.
    pub envelopes: bool,
    /// The peer sends its frames on this one.
    pub heard: bool,
    /// Its peer, if messages have come on it and the next may take the short cut. With tag offload
    /// none does.
    pub direct_from: Option<PeerId>,
    /// What those consumed of our window, and is not yet added to the peer's `owed`.
    pub owed: u64,
    /// A call on it failed, and its failure is about to be handled.
    pub broken: bool,
    /// This side sends no more on it, and reads it to its end.
    pub is_shut: bool,
    /// Something malformed came on it, so nothing more is read.
    pub distrusted: bool,
    /// What is still to be sent of our hello, or what has come of the peer's.
    pub hello: Vec<u8>,
    pub connecting: Connecting,
}

impl Link {
    pub fn new(
        peer: Option<PeerId>,
        path: Path,
        connection: Connection,
        envelopes: bool,
        hello: Vec<u8>,
    ) -> Self {
        Self {
            peer,
            path,
            connection,
            envelopes,
            heard: false,
            direct_from: None,
            owed: 0,
            broken: false,
            is_shut: false,
            distrusted: false,
            hello,
            connecting: Connecting::Begun,
        }
    }
}

#[cold]
pub fn closed_endpoint() -> Error {
    Error::invalid("the endpoint is not valid: it was closed, or belongs to another worker")
}

#[cold]
pub fn violation(what: &str) -> Error {
    Error::new(
        ErrorKind::PeerFailed,
        format!("it broke the protocol: {what}"),
    )
}
