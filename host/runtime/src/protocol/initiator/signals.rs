//! A signal is applied after its put, and waits for as little as that allows.
//!
//! | The put | Its signal |
//! |---|---|
//! | Is pushed, and the signal is a frame | Goes in the put's last frame |
//! | Has landed when it ends here | Leaves then. Other operations go on meanwhile. |
//! | Any other | Follows a fence |

use std::sync::atomic::{Ordering, fence};

use super::Operation;
use super::issue::Way;
use super::push::PushId;
use super::queue::Queued;
use crate::memory::buffer::Buffer;
use crate::protocol::delivery::DeliveryId;
use crate::protocol::engine::Engine;
use crate::protocol::keys::RemoteKey;
use crate::protocol::peer::{Health, PeerId};
use crate::protocol::requests::RequestId;
use crate::protocol::send::SendId;
use crate::wire::control::AtomicFrame;

pub(super) struct Signal {
    pub key: RemoteKey,
    pub frame: AtomicFrame,
    pub request: RequestId,
}

/// What carries a put. The put has ended when that is gone from its table.
#[derive(Clone, Copy)]
pub(super) enum Carrier {
    /// It was copied at once.
    Mapping,
    Rails(DeliveryId),
    Push(PushId),
    Message(SendId),
}

impl Engine {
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
            self.peers[id].initiator.note_failure(result.err());
            fence(Ordering::Release);
            return self.hold_signal(id, Carrier::Mapping, signal);
        }
        let way = self.way_of_put(key, &buffer);
        let follows = self.follows_in_frames(key, &signal.key);
        let initiator = &self.peers[id].initiator;
        let is_next = initiator.signals.is_empty() && initiator.failure.is_none();
        if way == Way::Push && follows && is_next {
            self.start_push(
                key,
                address,
                buffer,
                Some(signal.frame),
                Some(signal.request),
            );
            return;
        }
        let carrier = self.issue_put(way, key, address, buffer, None);
        if way == Way::Rails || follows {
            // Only a frame stays behind frames, also if the rail to the signal's NIC comes back.
            signal.key.atomic_entry.take_if(|_| way != Way::Rails);
            return self.hold_signal(id, carrier, signal);
        }
        let Signal {
            key,
            frame,
            request,
        } = signal;
        let queue = &mut self.peers[id].initiator.queue;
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

    fn hold_signal(&mut self, id: PeerId, carrier: Carrier, signal: Signal) {
        let initiator = &mut self.peers[id].initiator;
        initiator.outstanding += 1;
        initiator.signals.push_back((carrier, signal));
        self.give_signals(id);
    }

    /// Gives the oldest signals whose puts have ended. A dying peer's wait for its failure.
    pub(super) fn give_signals(&mut self, id: PeerId) {
        while let Some(&(carrier, _)) = self.peers[id].initiator.signals.front() {
            let peer = &mut self.peers[id];
            let is_under_way = match carrier {
                Carrier::Mapping => false,
                Carrier::Rails(delivery) => self.deliveries.contains_key(delivery),
                Carrier::Push(push) => peer.initiator.pushes.contains(push.index()),
                Carrier::Message(send) => self.sends.contains_key(send),
            };
            if is_under_way || matches!(peer.health, Health::Dying { .. }) {
                return;
            }
            let Some((_, signal)) = peer.initiator.signals.pop_front() else {
                return;
            };
            peer.initiator.outstanding -= 1;
            match peer.check_health() {
                Ok(()) => self.issue_atomic(&signal.key, signal.frame, false, signal.request),
                Err(cause) => self.requests.end(signal.request, Err(cause)),
            }
        }
    }
}
