//! A signal is applied after its put, and waits for as little as that allows.
//!
//! | The put | Its signal |
//! |---|---|
//! | Is pushed, and the signal is a frame | Goes in the put's last frame |
//! | Has landed when it ends here | Leaves then. Other operations go on meanwhile. |
//! | Any other | Follows a fence |

use std::sync::atomic::{Ordering, fence};

use super::issue::Way;
use super::queue::Queued;
use super::{OneSided, Operation, RemoteKey, TransferId, push};
use crate::memory::buffer::Buffer;
use crate::protocol::core::{PeerId, RequestId};
use crate::wire::control::AtomicFrame;

pub(super) struct Signal {
    pub key: RemoteKey,
    pub frame: AtomicFrame,
    pub request: RequestId,
}

impl OneSided<'_> {
    /// Whether the target applies a signal in order with the frames of a put on `key`.
    pub(super) fn follows_in_frames(&self, key: &RemoteKey, signal: &RemoteKey) -> bool {
        key.is_host && !signal.is_mapped() && self.atomic_rail(signal).is_none()
    }

    pub(super) fn issue_signalled(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        mut signal: Signal,
    ) {
        let id = key.endpoint.0;
        if let Some(result) = self.copy_on_mapping(key, address, &buffer, false) {
            self.core.peers[id].rma.note_failure(result.err());
            fence(Ordering::Release);
            return self.hold_signal(id, None, signal);
        }
        let way = self.way_of_put(key, &buffer);
        let follows = self.follows_in_frames(key, &signal.key);
        let state = &self.core.peers[id].rma;
        let is_next = state.signals.is_empty() && state.failure.is_none();
        if way == Way::Push && follows && is_next {
            let transfer = self.start_transfer(id, Some(signal.request), true);
            return push::start(
                self.core,
                (key, address),
                buffer,
                Some(signal.frame),
                transfer,
            );
        }
        let put = self.issue_put(way, (key, address), buffer, None);
        if way == Way::Rails || follows {
            // Only a frame stays behind frames, also if the rail to the signal's NIC comes back.
            signal.key.atomic_entry.take_if(|_| way != Way::Rails);
            return self.hold_signal(id, Some(put), signal);
        }
        let Signal {
            key,
            frame,
            request,
        } = signal;
        let queue = &mut self.core.peers[id].rma.queue;
        queue.push_front(Queued::Operation {
            key,
            address: frame.address,
            operation: Operation::Atomic {
                frame,
                fetch: false,
            },
            request,
        });
        queue.push_front(Queued::Barrier(None));
    }

    /// Without `put`, that was a copy and has ended.
    fn hold_signal(&mut self, id: PeerId, put: Option<TransferId>, signal: Signal) {
        let state = &mut self.core.peers[id].rma;
        state.outstanding += 1;
        state.signals.push_back((put, signal));
        self.give_signals(id);
    }

    /// Gives the oldest signals whose puts have ended. A dying peer's wait for its failure.
    pub(super) fn give_signals(&mut self, id: PeerId) {
        while let Some(&(put, _)) = self.core.peers[id].rma.signals.front() {
            let peer = &mut self.core.peers[id];
            let is_dying = !peer.is_open() && peer.failure().is_none();
            if is_dying || put.is_some_and(|put| self.rma.transfers.contains_key(put)) {
                return;
            }
            let Some((_, signal)) = peer.rma.signals.pop_front() else {
                return;
            };
            peer.rma.outstanding -= 1;
            match peer.check_health() {
                Ok(()) => self.issue_atomic(&signal.key, signal.frame, false, signal.request),
                Err(cause) => self.core.requests.end(signal.request, Err(cause)),
            }
        }
    }
}
