//! The operations on one peer, in order. A fence or flush is a barrier: what follows one waits here
//! until everything before it is known to be applied.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use slab::Slab;

use super::Operation;
use super::push::Push;
use super::signals::{Carrier, Signal};
use crate::memory::buffer::Buffer;
use crate::memory::regions::RegionId;
use crate::protocol::engine::{Engine, Waiter};
use crate::protocol::keys::RemoteKey;
use crate::protocol::peer::{Endpoint, Health, PeerId};
use crate::protocol::requests::{Request, RequestId, State};
use crate::wire::control::Control;
use crate::{Error, Result};

/// If its buffer names a handle, it is a user of that region.
pub(super) enum Queued {
    Operation {
        key: RemoteKey,
        address: u64,
        operation: Operation,
        request: RequestId,
    },
    /// A put, for which its signal's request stands too.
    Signalled {
        key: RemoteKey,
        address: u64,
        buffer: Buffer,
        signal: Signal,
    },
    /// A fence, or with a request a flush.
    Barrier(Option<RequestId>),
}

impl Queued {
    fn buffer(&mut self) -> Option<&mut Buffer> {
        match self {
            Self::Operation {
                operation: Operation::Put(buffer) | Operation::Get(buffer),
                ..
            }
            | Self::Signalled { buffer, .. } => Some(buffer),
            _ => None,
        }
    }

    fn region(&mut self) -> Option<RegionId> {
        self.buffer()?.region()
    }
}

#[derive(Default)]
pub struct Initiator {
    pub(super) queue: VecDeque<Queued>,
    pub(super) pushes: Slab<Push>,
    /// Signals that wait for the end of their puts, the oldest first.
    pub(super) signals: VecDeque<(Carrier, Signal)>,
    /// Puts and gets that have not ended, signals that wait, and a `Flush` that is not answered.
    pub outstanding: usize,
    /// Frames were sent that the target may not have applied.
    pub unconfirmed: bool,
    pub(super) is_flushing: bool,
    /// The first failed put or atomic since the last flush.
    pub failure: Option<Error>,
}

impl Initiator {
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.outstanding == 0
    }

    #[inline]
    fn needs_flush(&self) -> bool {
        !self.is_idle() || self.unconfirmed || self.failure.is_some()
    }

    pub(super) fn note_failure(&mut self, error: Option<Error>) {
        self.failure = self.failure.take().or(error);
    }
}

impl Engine {
    /// Queues what `queued` makes of a new request, and starts it if it can.
    #[inline(always)]
    pub(super) fn enqueue(
        &mut self,
        endpoint: Endpoint,
        queued: impl FnOnce(RequestId) -> Queued,
    ) -> Result<Request> {
        self.endpoint_status(endpoint)?;
        let request = self.requests.start(State::Running);
        let mut queued = queued(request);
        if let Some(buffer) = queued.buffer() {
            self.regions.keep_for(buffer);
        }
        self.peers[endpoint.0].initiator.queue.push_back(queued);
        self.advance_one_sided(endpoint.0);
        self.run_tasks();
        Ok(Request(request))
    }

    /// A fence, or with `is_flush` a flush.
    #[inline]
    pub fn barrier(&mut self, endpoint: Endpoint, is_flush: bool) -> Result<Request> {
        self.endpoint_status(endpoint)?;
        // Orders the stores to mappings before whatever follows.
        fence(Ordering::SeqCst);
        if !self.peers[endpoint.0].initiator.needs_flush() {
            return Ok(Request::done());
        }
        let request = is_flush.then(|| self.requests.start(State::Running));
        self.queue_barrier(endpoint.0, request);
        self.run_tasks();
        Ok(request.map_or(Request::done(), Request))
    }

    /// The endpoints that have something to flush.
    pub fn unflushed_endpoints(&self) -> Vec<Endpoint> {
        self.peers
            .iter()
            .filter(|(_, peer)| peer.closing.is_none() && peer.initiator.needs_flush())
            .map(|(id, _)| Endpoint(id))
            .collect()
    }

    pub(in crate::protocol) fn queue_barrier(&mut self, id: PeerId, request: Option<RequestId>) {
        let queue = &mut self.peers[id].initiator.queue;
        queue.push_back(Queued::Barrier(request));
        self.advance_one_sided(id);
    }

    /// Starts what is queued, up to a barrier that has to wait. A dying peer's queue waits too.
    fn advance_one_sided(&mut self, id: PeerId) {
        while self.peers[id].is_open() {
            let initiator = &mut self.peers[id].initiator;
            if matches!(initiator.queue.front(), Some(Queued::Barrier(_))) {
                if initiator.outstanding > 0 {
                    return;
                }
                if std::mem::take(&mut initiator.unconfirmed) {
                    (initiator.outstanding, initiator.is_flushing) = (1, true);
                    return self.queue_control_in_order(id, Control::Flush, Waiter::Nobody);
                }
                fence(Ordering::SeqCst);
            }
            let mut next = initiator.queue.pop_front();
            let region = next.as_mut().and_then(Queued::region);
            match next {
                Some(Queued::Barrier(Some(request))) => self
                    .requests
                    .end(request, initiator.failure.take().map_or(Ok(()), Err)),
                Some(Queued::Barrier(None)) => {}
                Some(Queued::Operation {
                    key,
                    address,
                    operation,
                    request,
                }) => self.issue(&key, address, operation, request),
                Some(Queued::Signalled {
                    key,
                    address,
                    buffer,
                    signal,
                }) => self.issue_signalled(&key, address, buffer, signal),
                None => break,
            }
            self.release_region_later(region);
        }
        if self.peers[id].closing.is_some() {
            self.wake_peer(id);
        }
    }

    /// A put or get that counted as outstanding has ended. `result` is what a flush should say.
    pub(in crate::protocol) fn one_sided_ended(&mut self, id: PeerId, result: Result<()>) {
        let peer = &mut self.peers[id];
        if peer.is_open() {
            peer.initiator.note_failure(result.err());
        }
        peer.initiator.outstanding -= 1;
        self.give_signals(id);
        if self.peers[id].is_open() {
            self.advance_one_sided(id)
        } else {
            self.drain_one_sided(id)
        }
    }

    /// Fails what waits for a peer that has failed. `unanswered` gets were failed already.
    pub(in crate::protocol) fn fail_one_sided(
        &mut self,
        id: PeerId,
        unanswered: usize,
        cause: &Error,
    ) {
        let initiator = &mut self.peers[id].initiator;
        initiator.outstanding -=
            unanswered + usize::from(std::mem::take(&mut initiator.is_flushing));
        self.fail_pushes(id, cause);
        self.give_signals(id);
        self.drain_one_sided(id);
    }

    /// Fails a failed peer's queue. That waits for the outstanding operations, because a signal's
    /// request also stands for the buffer of its put.
    fn drain_one_sided(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let (Health::Failed(cause), 0) = (&peer.health, peer.initiator.outstanding) else {
            return;
        };
        let cause = cause.clone();
        for mut queued in std::mem::take(&mut peer.initiator.queue) {
            self.release_region_later(queued.region());
            if let Queued::Operation { request, .. }
            | Queued::Signalled {
                signal: Signal { request, .. },
                ..
            }
            | Queued::Barrier(Some(request)) = queued
            {
                self.requests.end(request, Err(cause.clone()));
            }
        }
        // A close may have waited for this.
        self.wake_peer(id);
    }
}
