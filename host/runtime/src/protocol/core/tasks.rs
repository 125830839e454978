//! Work that is put off: until no lane's callback is running, or until the next progress.

use std::collections::VecDeque;

use super::{LinkId, PeerId, RequestId};
use crate::memory::handles::RegionId;
use crate::protocol::outbox::QueuedId;
use crate::protocol::rma::{NicAtomicId, PushId, TransferId};
use crate::protocol::rndv::{ChunkId, DeliveryId, PartId, SendId, WriteId};
use crate::wire::control::Control;
use crate::{Error, Result};

/// What goes on when a lane's operation, a copy or a message ends.
#[derive(Clone, Copy)]
pub enum Waiter {
    Nobody,
    Request(RequestId),
    /// One of the peer's operations, which is complete once its one frame is sure to arrive.
    Frame(PeerId, RequestId),
    /// The first frame to a peer.
    Start(PeerId),
    Queued(QueuedId),
    Send(SendId),
    /// A send that the peer's NIC may read by itself.
    NicRead(SendId),
    Chunk(ChunkId),
    /// This side's copy into its peer's memory.
    Write(WriteId),
    Delivery(DeliveryId),
    /// The FIN of a delivery.
    Fin(DeliveryId),
    Part(PartId),
    /// The copy of a staged part into its buffer.
    Unstage(PartId),
    /// This side's put or get.
    Transfer(TransferId),
    Push(PeerId, PushId),
    /// The peer's put.
    Applied(PeerId),
    DeviceAtomic,
    /// With the old value, once the lane has reported it.
    NicAtomic(NicAtomicId, u64),
}

pub enum Task {
    Ended(Waiter, Result<()>),
    Deliver(DeliveryId),
    Control(PeerId, Control),
    /// Lets go of a closed region that has no user left.
    Retire(RegionId),
    /// Takes in the peer's backlog.
    Replay(PeerId),
    /// Ends a connection that came for a failed or closed endpoint.
    TurnAway(LinkId),
    LinkFailed(LinkId, Error),
    LaneFailed(usize, Error),
    Offload,
}

/// What is looked at in each progress, because nothing tells when it can go on.
#[derive(Clone, Copy)]
pub enum Gated {
    /// It waits for one of the application's streams.
    Queued(QueuedId),
    /// The same, or it has failed and its sender is still writing.
    Delivery(DeliveryId),
    /// The NIC was busy.
    Offload,
    /// Another worker is inside an atomic on the same memory.
    DeviceAtomic,
    /// Single copies wait for more, to share a system call with.
    Batch,
}

#[derive(Default)]
pub struct Tasks {
    /// Zero only if all four lists are empty and no copy is running.
    work: usize,
    queue: VecDeque<Task>,
    /// Peers with something new to send, and peers whose lane was busy.
    unflushed: VecDeque<PeerId>,
    blocked: Vec<PeerId>,
    gated: Vec<Gated>,
    /// Something suggests that the lanes have news that only housekeeping finds.
    pub wants_housekeeping: bool,
    /// A connection to a peer was begun since the last housekeeping.
    pub has_connected: bool,
}

impl Tasks {
    #[inline]
    pub fn has_work(&self) -> bool {
        self.work != 0
    }

    #[inline]
    pub(super) fn work(&self) -> usize {
        self.work
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.work = 1;
    }

    /// Called when all that was due is done.
    pub fn review(&mut self, is_copying: bool) {
        self.work =
            (is_copying || self.is_due() || !self.blocked.is_empty() || self.is_gated()).into();
    }

    /// Whether something can be done now.
    #[inline]
    pub fn is_due(&self) -> bool {
        !self.queue.is_empty() || !self.unflushed.is_empty()
    }

    #[inline]
    pub fn is_gated(&self) -> bool {
        !self.gated.is_empty()
    }

    pub fn push(&mut self, task: Task) {
        self.queue.push_back(task);
        self.note_work();
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Task> {
        self.queue.pop_front()
    }

    pub(super) fn flush_now(&mut self, peer: PeerId) {
        self.unflushed.push_back(peer);
        self.note_work();
    }

    pub(super) fn flush_later(&mut self, peer: PeerId) {
        self.blocked.push(peer);
        self.note_work();
    }

    #[inline]
    pub fn next_to_flush(&mut self) -> Option<PeerId> {
        self.unflushed.pop_front()
    }

    #[inline]
    pub fn retry_blocked(&mut self) {
        if !self.blocked.is_empty() {
            self.unblock();
        }
    }

    #[inline(never)]
    fn unblock(&mut self) {
        self.unflushed.extend(self.blocked.drain(..));
    }

    pub fn gate(&mut self, gated: Gated) {
        self.gated.push(gated);
        self.note_work();
    }

    pub fn take_gated(&mut self) -> Vec<Gated> {
        std::mem::take(&mut self.gated)
    }
}
