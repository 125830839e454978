//! Starts an operation whose turn has come. Each takes the first way that it can: loads and stores
//! on a mapping, a single copy, a one-sided lane, or frames that the target's CPU carries out.
//!
//! Whoever queued an operation keeps its buffer valid until it ends.

use super::atomic::apply_atomic;
use super::{OneSided, Operation, RemoteKey, TransferId, answers, push};
use crate::Result;
use crate::memory::buffer::Buffer;
use crate::protocol::core::{Completion, Core, RequestId, Stage, Waiter};
use crate::protocol::rndv::Purpose;
use crate::protocol::{outbox, wireup};
use crate::route::Path;
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::frame::{Class, Envelope};
use crate::wire::key::RemoteBuffer;

/// How a put that is no mapped copy travels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    /// A one-sided lane writes it.
    Rails,
    Push,
    /// As a message: eager, or by a rendezvous.
    Message,
}

/// Whether the CPU can use all of the buffer now.
pub(super) fn is_at_hand(buffer: &Buffer) -> bool {
    buffer.device().is_none() && !buffer.waits_for_stream()
}

pub(super) fn put_envelope(key: &RemoteKey, address: u64) -> Envelope {
    Envelope::new(Class::Put, 0, key.region, Some(address))
}

impl OneSided<'_> {
    pub(super) fn issue(
        &mut self,
        key: &RemoteKey,
        address: u64,
        operation: Operation,
        request: RequestId,
    ) {
        match operation {
            Operation::Put(buffer) if key.copies(&buffer) => {
                self.add_to_batch((key, address), buffer, request, true)
            }
            Operation::Get(buffer) if key.copies(&buffer) => {
                self.add_to_batch((key, address), buffer, request, false)
            }
            Operation::Put(buffer) => match self.copy_on_mapping(key, address, &buffer, false) {
                Some(result) => {
                    (self.core.peers[key.endpoint.0].rma).note_failure(result.clone().err());
                    self.core.requests.end(request, result)
                }
                None => {
                    let way = self.way_of_put(key, &buffer);
                    self.issue_put(way, (key, address), buffer, Some(request));
                }
            },
            Operation::Get(buffer) => match self.copy_on_mapping(key, address, &buffer, true) {
                Some(result) => self.core.requests.end(request, result),
                None => self.issue_get(key, address, buffer, request),
            },
            Operation::Atomic { frame, fetch } => self.issue_atomic(key, frame, fetch, request),
        }
    }

    fn issue_get(&mut self, key: &RemoteKey, address: u64, mut buffer: Buffer, request: RequestId) {
        let id = key.endpoint.0;
        wireup::bind(self.core, self.lanes, id);
        let transfer = self.start_transfer(id, Some(request), false);
        if self.has_one_sided_rail(key, &buffer) {
            return self.issue_on_rails(key, address, buffer, Purpose::Get(transfer));
        }
        let get = Control::Get {
            request: request.to_raw(),
            region: key.region,
            address,
            length: buffer.length as u64,
        };
        self.core.regions.keep_for(&mut buffer);
        self.core.requests.pending(request).buffer = buffer;
        answers::expect(self.core, id, request, Some(transfer));
        outbox::queue_control(self.core, id, get, Waiter::Nobody);
    }

    pub(super) fn way_of_put(&mut self, key: &RemoteKey, buffer: &Buffer) -> Way {
        wireup::bind(self.core, self.lanes, key.endpoint.0);
        if self.has_one_sided_rail(key, buffer) {
            Way::Rails
        } else if push::is_best(self.core, key, buffer) {
            Way::Push
        } else {
            Way::Message
        }
    }

    pub(super) fn issue_put(
        &mut self,
        way: Way,
        (key, address): (&RemoteKey, u64),
        buffer: Buffer,
        request: Option<RequestId>,
    ) -> TransferId {
        let id = key.endpoint.0;
        let transfer = self.start_transfer(id, request, true);
        match way {
            Way::Rails => self.issue_on_rails(key, address, buffer, Purpose::Put(transfer)),
            Way::Push => push::start(self.core, (key, address), buffer, None, transfer),
            Way::Message => {
                self.core.peers[id].rma.is_unconfirmed = true;
                let (envelope, waiter) = (put_envelope(key, address), Waiter::Transfer(transfer));
                let message =
                    |core: &mut Core| core.start_outgoing(id, envelope, &[], buffer, waiter);
                let queued = self.outbox.send(self.core, self.lanes, self.rndv, message);
                if let Some(request) = request {
                    self.core.requests.pending(request).stage = Stage::Queued(queued);
                }
            }
        }
        transfer
    }

    pub(super) fn issue_atomic(
        &mut self,
        key: &RemoteKey,
        mut frame: AtomicFrame,
        fetch: bool,
        request: RequestId,
    ) {
        let (id, core) = (key.endpoint.0, &mut *self.core);
        if let (true, Some(failure)) = (frame.signal, &core.peers[id].rma.failure) {
            return core.requests.end(request, Err(failure.clone()));
        }
        if let Some(mapped) = key.mapped(frame.address) {
            let result = mapped.map(|(integer, _hazard)| {
                core.counts.mapped.add(frame.width());
                // SAFETY: the integer is aligned and lies in the mapping.
                Completion::of_value(unsafe { apply_atomic(integer, &frame) } * u64::from(fetch))
            });
            return core.requests.complete(request, result);
        }
        wireup::bind(core, self.lanes, id);
        if let Some(rail) = self.atomic_rail(key) {
            return self.issue_nic_atomic(key, rail, frame, request, fetch);
        }
        let core = &mut *self.core;
        let peer = &mut core.peers[id];
        peer.rma.is_unconfirmed = true;
        core.counts.atomics.add(frame.width());
        core.counts.add_to_lane(peer.route.lane, frame.width());
        let waiter = if fetch {
            frame.request = Some(request.to_raw());
            answers::expect(core, id, request, None);
            Waiter::Nobody
        } else {
            peer.start_operation();
            Waiter::Frame(id, request)
        };
        outbox::queue_control(core, id, Control::Atomic(frame), waiter);
    }

    /// Carries a put or get out on the key's mapping, if it has one and the CPU can do that now.
    pub(super) fn copy_on_mapping(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: &Buffer,
        is_get: bool,
    ) -> Option<Result<()>> {
        let mapped = is_at_hand(buffer).then(|| key.mapped(address))??;
        Some(mapped.and_then(|(mapped, _hazard)| {
            self.core.counts.mapped.add(buffer.length);
            // SAFETY: the range was checked against the key, and the buffer is valid host memory.
            unsafe {
                match is_get {
                    true => buffer.unpack(0, mapped, buffer.length),
                    false => buffer.pack(0, std::slice::from_raw_parts_mut(mapped, buffer.length)),
                }
            }
        }))
    }

    /// Whether a NIC can reach both sides. Host memory that it cannot register is bounced.
    pub(super) fn has_one_sided_rail(&mut self, key: &RemoteKey, buffer: &Buffer) -> bool {
        let Some(keys) =
            (key.rails.as_ref()).filter(|_| buffer.is_contiguous() && !buffer.is_empty())
        else {
            return false;
        };
        let has_key = |rail: &Path| keys.get(rail.entry).is_some();
        let rails = wireup::rails_near(self.core, key.endpoint.0, buffer.device(), has_key);
        rails.iter().any(|rail| {
            self.core.lane_info[rail.lane].is_one_sided()
                && self.core.can_reach(self.lanes, rail.lane, buffer)
        })
    }

    fn issue_on_rails(&mut self, key: &RemoteKey, address: u64, buffer: Buffer, purpose: Purpose) {
        let remote = RemoteBuffer {
            address,
            length: buffer.length as u64,
            keys: key.rails.as_deref().cloned().unwrap_or_default(),
            ..RemoteBuffer::default()
        };
        // SAFETY: whoever queued the operation keeps its buffer valid until it ends.
        unsafe { (self.rndv).transfer(self.core, key.endpoint.0, (buffer, remote), purpose) }
    }
}
