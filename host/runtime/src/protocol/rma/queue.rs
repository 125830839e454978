//! The operations on one peer, in order. A fence or flush is a barrier: what follows one waits here
//! until everything before it is known to be applied.

use std::sync::atomic::{Ordering, fence};

use super::signals::Signal;
use super::{OneSided, Operation, RemoteKey, Transfer, TransferId, answers, push};
use crate::inspect::{Kind, Wait};
use crate::memory::buffer::Buffer;
use crate::memory::handles::RegionId;
use crate::protocol::core::{PeerId, RequestId, Waiter, violation};
use crate::protocol::outbox;
use crate::protocol::survey::Sighting;
use crate::wire::control::{Control, Fault};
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
    pub(super) fn sighting(&self, peer: PeerId, is_first: bool) -> Option<Sighting<'_>> {
        let (request, kind, buffer) = match self {
            Self::Barrier(request) => ((*request)?, Kind::Flush, None),
            Self::Signalled { .. } => return None,
            Self::Operation {
                operation, request, ..
            } => match operation {
                Operation::Put(buffer) => (*request, Kind::Put, Some(buffer)),
                Operation::Get(buffer) => (*request, Kind::Get, Some(buffer)),
                Operation::Atomic { .. } => (*request, Kind::Atomic, None),
            },
        };
        let wait = if is_first { Wait::Answer } else { Wait::Turn };
        Some(Sighting {
            buffer,
            ..Sighting::new(request, kind, peer, wait)
        })
    }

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

impl OneSided<'_> {
    pub(super) fn queue(&mut self, id: PeerId, mut queued: Queued) {
        if let Some(buffer) = queued.buffer() {
            self.core.regions.keep_for(buffer);
        }
        self.core.peers[id].rma.queue.push_back(queued);
        self.advance(id);
    }

    pub fn queue_barrier(&mut self, id: PeerId, request: Option<RequestId>) {
        self.rma.copy_batch(self.core);
        self.queue(id, Queued::Barrier(request));
    }

    /// Starts what is queued, up to a barrier that has to wait. A dying peer's queue waits too.
    fn advance(&mut self, id: PeerId) {
        while self.core.peers[id].is_open() {
            let state = &mut self.core.peers[id].rma;
            if matches!(state.queue.front(), Some(Queued::Barrier(_))) {
                if state.outstanding > 0 {
                    return;
                }
                if std::mem::take(&mut state.is_unconfirmed) {
                    (state.outstanding, state.is_flushing) = (1, true);
                    return outbox::queue_control(self.core, id, Control::Flush, Waiter::Nobody);
                }
                fence(Ordering::SeqCst);
            }
            let mut next = state.queue.pop_front();
            let region = next.as_mut().and_then(Queued::region);
            match next {
                Some(Queued::Barrier(Some(request))) => {
                    (self.core.requests).end(request, state.failure.take().map_or(Ok(()), Err))
                }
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
            self.core.release_region(region);
        }
        if self.core.peers[id].is_closing() {
            self.core.wake_peer(id);
        }
    }

    /// It must end in `Waiter::Transfer`.
    pub(super) fn start_transfer(
        &mut self,
        peer: PeerId,
        request: Option<RequestId>,
        is_put: bool,
    ) -> TransferId {
        self.core.peers[peer].rma.outstanding += 1;
        self.rma.transfers.insert(Transfer {
            peer,
            request,
            is_put,
        })
    }

    pub fn transfer_ended(&mut self, id: TransferId, result: Result<()>) {
        let transfer = self.rma.transfers.remove(id).expect("a transfer ends once");
        if let Some(request) = transfer.request {
            self.core.requests.end(request, result.clone());
        }
        self.ended(transfer.peer, result.err().filter(|_| transfer.is_put));
    }

    pub fn flushed(&mut self, id: PeerId, fault: Option<Fault>) -> Result<()> {
        if !std::mem::take(&mut self.core.peers[id].rma.is_flushing) {
            return Err(violation("it answered a flush that was not asked for"));
        }
        self.ended(id, fault.map(Error::from));
        Ok(())
    }

    /// Something that counted as outstanding has ended. `failure` is what a flush should say.
    pub(super) fn ended(&mut self, id: PeerId, failure: Option<Error>) {
        let peer = &mut self.core.peers[id];
        if peer.is_open() {
            peer.rma.note_failure(failure);
        }
        peer.rma.outstanding -= 1;
        self.give_signals(id);
        match self.core.peers[id].is_open() {
            true => self.advance(id),
            false => self.drain(id),
        }
    }

    /// Fails what waits for a peer that has failed.
    pub fn fail(&mut self, id: PeerId, cause: &Error) {
        let state = &mut self.core.peers[id].rma;
        state.outstanding -= usize::from(std::mem::take(&mut state.is_flushing));
        answers::fail(self.core, id, cause);
        push::fail(self.core, id, cause);
        self.give_signals(id);
        self.drain(id);
    }

    /// Fails a failed peer's queue. That waits for the outstanding operations, because a signal's
    /// request also stands for the buffer of its put.
    fn drain(&mut self, id: PeerId) {
        let peer = &mut self.core.peers[id];
        let (Some(cause), 0) = (peer.failure().cloned(), peer.rma.outstanding) else {
            return;
        };
        for mut queued in std::mem::take(&mut peer.rma.queue) {
            self.core.release_region(queued.region());
            if let Queued::Operation { request, .. }
            | Queued::Signalled {
                signal: Signal { request, .. },
                ..
            }
            | Queued::Barrier(Some(request)) = queued
            {
                self.core.requests.end(request, Err(cause.clone()));
            }
        }
        // A close may have waited for this.
        self.core.wake_peer(id);
    }
}
