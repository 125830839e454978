//! Puts, gets, atomics and flushes.
//!
//! | Module | Job |
//! |---|---|
//! | `calls` | Checks each call, and carries it out at once if it is loads and stores, or one small frame |
//! | `queue` | The order that fences and flushes impose, and the end of a peer |
//! | `issue` | The way that an operation takes: a mapping, a one-sided lane, or the target's CPU |
//! | `push` | Puts that go one way, without an RTS |
//! | `single_copy` | Puts and gets that the kernel copies between two processes, in batches |
//! | `signals` | Keeping a signal behind its put |
//! | `answers` | What the target sends back |
//! | `target`, `device_atomics` | The target's side of what comes as frames |
//! | `atomic`, `nic_atomics` | Atomics by a CPU and by a NIC |
//! | `handles`, `keys` | Memory handles as the application sees them, and their remote keys |

mod answers;
mod atomic;
mod calls;
mod device_atomics;
mod handles;
mod issue;
mod keys;
mod nic_atomics;
mod prepared;
mod push;
mod queue;
mod signals;
mod single_copy;
mod target;

use std::collections::VecDeque;

use slab::Slab;
use slotmap::SlotMap;

pub use self::answers::{fetched, reply_arrived};
pub use self::atomic::{Atomic, AtomicOp};
use self::device_atomics::DeviceAtomic;
use self::keys::ForeignKeys;
pub use self::keys::RemoteKey;
use self::nic_atomics::NicAtomics;
use self::push::Push;
pub use self::push::{PushId, push_hold_ended, push_put};
use self::queue::Queued;
use self::signals::Signal;
use self::single_copy::Batch;
use self::target::Target;
pub use self::target::{applied, flush_asked, put_arrived};
use super::core::{Core, Lanes, PeerId, Pending, RequestId};
use super::engine::Engine;
use super::outbox::Outbox;
use super::rndv::Rndv;
use super::survey::{Sighting, Visitor};
use crate::Error;
use crate::inspect::{Kind, Wait};
use crate::memory::buffer::Buffer;
use crate::wire::control::AtomicFrame;

crate::handle::key!(TransferId);
crate::handle::key!(NicAtomicId);

enum Operation {
    Put(Buffer),
    Get(Buffer),
    Atomic { frame: AtomicFrame, fetch: bool },
}

/// A put or get that has been issued and has not ended. It counts as outstanding.
struct Transfer {
    peer: PeerId,
    /// A signalled put may have none: its signal's request stands for it.
    request: Option<RequestId>,
    is_put: bool,
}

#[derive(Default)]
pub struct Rma {
    transfers: SlotMap<TransferId, Transfer>,
    device_atomics: VecDeque<DeviceAtomic>,
    nic_atomics: NicAtomics,
    foreign_keys: ForeignKeys,
    batch: Batch,
}

#[derive(Default)]
pub struct PeerState {
    queue: VecDeque<Queued>,
    pushes: Slab<Push>,
    /// Signals that wait for the end of their puts, the oldest first.
    signals: VecDeque<(Option<TransferId>, Signal)>,
    /// Gets and atomics that wait for the peer's answer.
    questions: Pending<RequestId>,
    /// Transfers, NIC atomics, signals that wait, and a `Flush` that is not answered.
    outstanding: usize,
    /// Frames were sent that the target may not have applied.
    is_unconfirmed: bool,
    is_flushing: bool,
    /// The first failed put or atomic since the last flush.
    failure: Option<Error>,
    target: Target,
}

impl PeerState {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.outstanding == 0
    }

    #[inline]
    fn needs_flush(&self) -> bool {
        !self.is_idle() || self.is_unconfirmed || self.failure.is_some()
    }

    /// Has the next barrier wait for the peer's answer.
    pub fn require_flush(&mut self) {
        self.is_unconfirmed = true;
    }

    pub fn note_failure(&mut self, error: Option<Error>) {
        self.failure = self.failure.take().or(error);
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}

impl Rma {
    pub fn visit<'a>(&self, core: &'a Core, visit: Visitor<'a, '_>) {
        for transfer in self.transfers.values() {
            let kind = if transfer.is_put {
                Kind::Put
            } else {
                Kind::Get
            };
            if let Some(request) = transfer.request {
                visit(Sighting::new(request, kind, transfer.peer, Wait::Answer));
            }
        }
        for (request, peer) in core.requests.asked_atomics() {
            visit(Sighting::new(request, Kind::Atomic, peer, Wait::Answer));
        }
        for (id, peer) in core.peers.iter() {
            let queue = peer.rma.queue.iter().enumerate();
            (queue.filter_map(|(place, queued)| queued.sighting(id, place == 0)))
                .for_each(&mut *visit);
        }
    }

    /// Whether it waits for something that wakes nobody.
    pub fn needs_polling(&self) -> bool {
        self.nic_atomics.is_waiting()
    }
}

/// `Rma`, with all that it borrows to issue an operation.
pub struct OneSided<'a> {
    rma: &'a mut Rma,
    core: &'a mut Core,
    lanes: &'a mut Lanes,
    outbox: &'a mut Outbox,
    rndv: &'a mut Rndv,
}

impl Engine {
    #[inline]
    pub(super) fn one_sided(&mut self) -> OneSided<'_> {
        OneSided {
            rma: &mut self.view.rma,
            core: &mut self.view.core,
            lanes: &mut self.lanes,
            outbox: &mut self.view.outbox,
            rndv: &mut self.view.rndv,
        }
    }
}
