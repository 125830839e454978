//! Starts an operation whose turn has come. Each takes the first way that it can: loads and stores
//! on a mapping, a one-sided lane, or frames that the target's CPU carries out.

use slotmap::Key;

use super::signals::Carrier;
use super::{Operation, put_envelope};
use crate::Result;
use crate::memory::buffer::Buffer;
use crate::protocol::atomic::apply_atomic;
use crate::protocol::delivery::{DeliveryId, Purpose};
use crate::protocol::engine::{Engine, Waiter};
use crate::protocol::keys::RemoteKey;
use crate::protocol::requests::{Completion, RequestId};
use crate::route::Path;
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::key::Offer;

/// How a put that is no mapped copy travels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    /// A one-sided lane writes it.
    Rails,
    Push,
    /// As a message: eager, or as an offer that the target fetches.
    Message,
}

/// Whether the CPU can use all of the buffer now.
pub(super) fn is_at_hand(buffer: &Buffer) -> bool {
    (buffer.detail.as_ref()).is_none_or(|detail| detail.resident.is_none() && detail.mark.is_none())
}

impl Engine {
    pub(super) fn issue(
        &mut self,
        key: &RemoteKey,
        address: u64,
        operation: Operation,
        request: RequestId,
    ) {
        let id = key.endpoint.0;
        match operation {
            Operation::Put(buffer) => match self.copy_on_mapping(key, address, &buffer, false) {
                Some(result) => self.requests.end(request, result),
                None => {
                    let way = self.way_of_put(key, &buffer);
                    self.issue_put(way, key, address, buffer, Some(request));
                }
            },
            Operation::Get(mut buffer) => {
                if let Some(result) = self.copy_on_mapping(key, address, &buffer, true) {
                    return self.requests.end(request, result);
                }
                self.bind(id);
                if self.has_one_sided_rail(key, &buffer) {
                    self.issue_on_rails(key, address, buffer, Purpose::Get(request));
                    return;
                }
                let get = Control::Get {
                    request: request.data().as_ffi(),
                    region: key.region,
                    address,
                    length: buffer.length as u64,
                };
                self.regions.keep_for(&mut buffer);
                self.await_answer(id, request, Some(buffer));
                self.peers[id].initiator.outstanding += 1;
                self.queue_control_in_order(id, get, Waiter::Nobody);
            }
            Operation::Atomic { frame, fetch } => self.issue_atomic(key, frame, fetch, request),
        }
    }

    pub(super) fn way_of_put(&mut self, key: &RemoteKey, buffer: &Buffer) -> Way {
        self.bind(key.endpoint.0);
        if self.has_one_sided_rail(key, buffer) {
            Way::Rails
        } else if self.should_push(key, buffer) {
            Way::Push
        } else {
            Way::Message
        }
    }

    /// Whoever queued the put keeps its buffer valid until it ends.
    pub(super) fn issue_put(
        &mut self,
        way: Way,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        request: Option<RequestId>,
    ) -> Carrier {
        match way {
            Way::Rails => {
                Carrier::Rails(self.issue_on_rails(key, address, buffer, Purpose::Put(request)))
            }
            Way::Push => Carrier::Push(self.start_push(key, address, buffer, None, request)),
            Way::Message => {
                let (id, envelope) = (key.endpoint.0, put_envelope(key, address));
                let initiator = &mut self.peers[id].initiator;
                (initiator.outstanding, initiator.unconfirmed) = (initiator.outstanding + 1, true);
                // SAFETY: whoever queued the put keeps its buffer valid until it ends.
                Carrier::Message(unsafe { self.queue_send(id, envelope, &[], buffer, request) })
            }
        }
    }

    pub(super) fn issue_atomic(
        &mut self,
        key: &RemoteKey,
        mut frame: AtomicFrame,
        fetch: bool,
        request: RequestId,
    ) {
        let id = key.endpoint.0;
        if let (true, Some(failure)) = (frame.signal, &self.peers[id].initiator.failure) {
            return self.requests.end(request, Err(failure.clone()));
        }
        if let Some(mapped) = key.mapped(frame.address) {
            let result = mapped.map(|(integer, _visit)| {
                self.tally.mapped.add(frame.width());
                Completion {
                    // SAFETY: the integer is aligned and lies in the mapping.
                    value: unsafe { apply_atomic(integer, &frame) } * u64::from(fetch),
                    ..Completion::default()
                }
            });
            return self.requests.complete(request, result);
        }
        self.bind(id);
        if let Some(rail) = self.atomic_rail(key) {
            return self.issue_nic_atomic(key, rail, frame, request, fetch);
        }
        let peer = &mut self.peers[id];
        peer.initiator.unconfirmed = true;
        self.tally.atomics.add(frame.width());
        self.tally.lanes[peer.lane].add(frame.width());
        let waiter = if fetch {
            frame.request = Some(request.data().as_ffi());
            self.await_answer(id, request, None);
            Waiter::Nobody
        } else {
            peer.operations += 1;
            Waiter::Request(id, request)
        };
        self.queue_control_in_order(id, Control::Atomic(frame), waiter);
    }

    /// Carries a put or get out on the key's mapping, if it has one and the CPU can do that now.
    pub(super) fn copy_on_mapping(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: &Buffer,
        is_get: bool,
    ) -> Option<Result<()>> {
        if !is_at_hand(buffer) {
            return None;
        }
        Some(key.mapped(address)?.map(|(mapped, _visit)| {
            // SAFETY: the range was checked against the key, and whoever queued the operation
            // keeps its buffer valid; that is host memory.
            unsafe {
                if is_get {
                    buffer.unpack(0, mapped, buffer.length)
                } else {
                    buffer.pack(0, std::slice::from_raw_parts_mut(mapped, buffer.length))
                }
            }
            self.tally.mapped.add(buffer.length);
        }))
    }

    /// Whether a NIC can reach both sides. Host memory that it cannot register is bounced.
    pub(super) fn has_one_sided_rail(&mut self, key: &RemoteKey, buffer: &Buffer) -> bool {
        let Some(keys) = key
            .rails
            .as_ref()
            .filter(|_| buffer.is_contiguous() && !buffer.is_empty())
        else {
            return false;
        };
        let has_key = |rail: &Path| keys.iter().any(|key| usize::from(key.entry) == rail.entry);
        let rails = self.rails_near(
            key.endpoint.0,
            buffer.device().map(|device| &**device),
            has_key,
        );
        rails
            .iter()
            .any(|rail| self.lanes[rail.lane].is_one_sided() && self.can_reach(rail.lane, buffer))
    }

    fn issue_on_rails(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        purpose: Purpose,
    ) -> DeliveryId {
        let keys = key
            .rails
            .iter()
            .flat_map(|keys| keys.iter().cloned())
            .collect();
        let (completion, offer) = (
            Completion {
                length: buffer.length,
                ..Completion::default()
            },
            Offer {
                address,
                length: buffer.length as u64,
                keys,
                share: None,
            },
        );
        self.peers[key.endpoint.0].initiator.outstanding += 1;
        // SAFETY: whoever queued the operation keeps its buffer valid until it ends.
        unsafe { self.add_delivery(key.endpoint.0, buffer, purpose, completion, offer) }
    }
}
