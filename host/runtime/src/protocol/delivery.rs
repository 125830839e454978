//! Moving a matched message into its buffer, by the best route that works for these two buffers.
//!
//! A delivery that the sender waits for completes only after its `Finish` is sure to arrive, so
//! that the sender never depends on a later call of the receiver.

use std::ops::Range;
use std::sync::Arc;

use memlane_plugin_api::abi::TRANSPORT_SHARED_COPY;
use slotmap::Key;
use smallvec::SmallVec;

use super::arrival::Arrival;
use super::engine::{Engine, Gated, Task, Waiter};
use super::leases::Lease;
use super::outbox::Turn;
use super::parts::PartId;
use super::peer::{PeerId, closed_endpoint, violation};
use super::requests::{Completion, RequestId};
use super::tally::Fallback;
use crate::memory::buffer::Buffer;
use crate::memory::copies::Flow;
use crate::memory::regions::{Backing, RegionId, lies_in};
use crate::memory::staging::Staged;
use crate::plugin::sharing::Import;
use crate::wire::control::{Control, Method};
use crate::wire::frame::BodyKind;
use crate::wire::key::Offer;
use crate::{Error, ErrorKind, Result};

/// Below this, one core has copied a message before a second could be asked to help.
const SMALLEST_SHARED_COPY: usize = 128 << 10;

slotmap::new_key_type! {
    pub struct DeliveryId;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Receive(RequestId),
    /// The application does not want the payload.
    Release,
    /// A peer's put, into a region.
    Apply,
    /// This side's get.
    Get(RequestId),
    /// This side's put by a one-sided lane: the bytes flow out of the buffer.
    Put(Option<RequestId>),
}

pub struct Delivery {
    pub peer: PeerId,
    pub buffer: Buffer,
    pub purpose: Purpose,
    completion: Completion,
    /// The bytes to move.
    pub length: usize,
    /// Kept until its payload is copied.
    arrival: Option<Arrival>,
    pub offer: Offer,
    /// The sender waits for `Finish` with this.
    pub ticket: Option<u64>,
    /// `None` until it has started.
    pub method: Option<Method>,
    /// The ranges that no part covers yet.
    pub todo: SmallVec<[Range<usize>; 1]>,
    pub holds: usize,
    pub error: Option<Error>,
    pub region: Option<RegionId>,
    /// Parts that wait for data frames.
    pub pulls: SmallVec<[PartId; 1]>,
    pub leases: SmallVec<[Lease; 1]>,
    /// A bit for each lane that failed it, and for each that cannot reach the buffer itself.
    pub failed_lanes: u64,
    pub indirect_lanes: u64,
    /// Counts parts, to take the rails in turn.
    pub turn: usize,
    /// It is in the peer's `stalled` or in the engine's `gated`, and they will go on with it.
    pub is_parked: bool,
    is_finishing: bool,
    import: Option<Arc<Import>>,
    staged: Option<Staged>,
}

impl Engine {
    /// Starts to deliver an arrival, or with `error` to refuse it. Safe in a callback.
    ///
    /// # Safety
    /// The buffer stays valid until the delivery ends.
    pub(super) unsafe fn deliver(
        &mut self,
        arrival: Arrival,
        buffer: Buffer,
        purpose: Purpose,
        error: Option<Error>,
    ) {
        let frame = arrival.frame();
        let (offer, lost) = match arrival.kind {
            BodyKind::Eager => (None, None),
            BodyKind::Offer => (frame.offer(), None),
            BodyKind::Lost => (
                None,
                Some(
                    frame
                        .fault()
                        .map_or_else(|| violation("a malformed fault"), Error::from),
                ),
            ),
        };
        // SAFETY: the caller's promise.
        let id = unsafe {
            self.add_delivery(
                arrival.peer,
                buffer,
                purpose,
                arrival.completion(),
                offer.unwrap_or_default(),
            )
        };
        let delivery = &mut self.deliveries[id];
        (delivery.ticket, delivery.error) = (arrival.envelope.ticket, error.or(lost));
        if arrival.kind == BodyKind::Eager {
            delivery.arrival = Some(arrival)
        } else {
            self.discard(arrival)
        }
    }

    /// # Safety
    /// The buffer stays valid until the delivery ends.
    pub(super) unsafe fn add_delivery(
        &mut self,
        peer: PeerId,
        buffer: Buffer,
        purpose: Purpose,
        completion: Completion,
        offer: Offer,
    ) -> DeliveryId {
        let id = self.deliveries.insert(Delivery {
            peer,
            length: completion.length.min(buffer.length),
            region: self.regions.acquire(&buffer),
            buffer,
            purpose,
            completion,
            arrival: None,
            offer,
            ticket: None,
            method: None,
            todo: SmallVec::new(),
            holds: 0,
            error: None,
            pulls: SmallVec::new(),
            leases: SmallVec::new(),
            failed_lanes: 0,
            indirect_lanes: 0,
            turn: 0,
            is_parked: false,
            is_finishing: false,
            import: None,
            staged: None,
        });
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.operations += 1;
            peer.deliveries
                .push(id, |id| self.deliveries.contains_key(id));
        }
        self.tasks.push_back(Task::Deliver(id));
        id
    }

    /// Does whatever the delivery can do now.
    pub(super) fn advance_delivery(&mut self, id: DeliveryId) {
        let Some(delivery) = self
            .deliveries
            .get(id)
            .filter(|delivery| !delivery.is_finishing)
        else {
            return;
        };
        if delivery.error.is_none()
            && !delivery.is_parked
            && let Err(error) = self.move_payload(id)
        {
            self.deliveries[id].error = Some(error);
        }
        if self.deliveries[id].error.is_some() {
            self.drop_pulls(id);
        }
        let delivery = &self.deliveries[id];
        if delivery.holds == 0
            && (delivery.error.is_some() || delivery.method.is_some() && delivery.todo.is_empty())
        {
            self.conclude(id);
        }
    }

    fn move_payload(&mut self, id: DeliveryId) -> Result<()> {
        let delivery = &mut self.deliveries[id];
        if delivery.method.is_none() {
            if !delivery.buffer.poll_ready()? {
                delivery.is_parked = true;
                self.gated.push(Gated::Delivery(id));
                return Ok(());
            }
            let method = if delivery.arrival.is_some() || delivery.length == 0 {
                self.copy_eager(id)?
            } else {
                self.start_rendezvous(id)?
            };
            self.deliveries[id].method = Some(method);
        }
        self.issue_parts(id)
    }

    pub(super) fn poll_gated_delivery(&mut self, id: DeliveryId) -> bool {
        let Some(delivery) = self.deliveries.get_mut(id) else {
            return true;
        };
        match delivery.buffer.poll_ready() {
            Ok(false) => return false,
            ready => {
                (delivery.is_parked, delivery.error) =
                    (false, delivery.error.take().or(ready.err()))
            }
        }
        self.tasks.push_back(Task::Deliver(id));
        true
    }

    /// Gives the peer's oldest stalled delivery another try.
    pub(super) fn retry_stalled(&mut self, peer: PeerId) -> Turn {
        let Some(id) = self.peers[peer].stalled.pop_front() else {
            return Turn::Idle;
        };
        let Some(delivery) = self.deliveries.get_mut(id) else {
            return Turn::Sent;
        };
        delivery.is_parked = false;
        self.advance_delivery(id);
        let stalled = &mut self.peers[peer].stalled;
        if stalled.back() != Some(&id) {
            return Turn::Sent;
        }
        stalled.rotate_right(1);
        Turn::Blocked
    }

    fn copy_eager(&mut self, id: DeliveryId) -> Result<Method> {
        let delivery = &mut self.deliveries[id];
        let (Some(payload), length @ 1..) = (
            delivery.arrival.as_ref().and_then(Arrival::payload),
            delivery.length,
        ) else {
            return Ok(Method::Eager);
        };
        let Some(device) = delivery.buffer.device() else {
            // SAFETY: the delivery keeps its buffer valid, and both are at least `length` long.
            unsafe { delivery.buffer.unpack(0, payload.as_ptr(), length) };
            return Ok(Method::Eager);
        };
        let staged = self.copies.staging.take(device, length)?;
        // SAFETY: the staging buffer has room, and the hold keeps both until the copy ends.
        unsafe {
            (staged.address as *mut u8).copy_from_nonoverlapping(payload.as_ptr(), length);
            self.copies.start(
                &delivery.buffer,
                0,
                length,
                Flow::FromHost,
                staged.address,
                Waiter::Delivery(id),
            );
        }
        (delivery.staged, delivery.holds) = (Some(staged), delivery.holds + 1);
        Ok(Method::Eager)
    }

    fn start_rendezvous(&mut self, id: DeliveryId) -> Result<Method> {
        let peer = self.deliveries[id].peer;
        self.peers
            .get(peer)
            .ok_or_else(closed_endpoint)?
            .check_health()?;
        self.bind(peer);
        if !self.is_shared_copy(id) && self.copy_mapped(id) {
            return Ok(Method::Mapped);
        }
        let delivery = &mut self.deliveries[id];
        delivery.todo.push(0..delivery.length);
        // Scattered host memory is filled straight from data frames.
        let can_get = delivery.buffer.is_contiguous() || delivery.buffer.device().is_some();
        Ok(if can_get && !delivery.offer.keys.is_empty() {
            Method::Rails
        } else {
            Method::Stream
        })
    }

    /// Whether a rail can put both sides' cores to work between two mappable allocations.
    fn is_shared_copy(&self, id: DeliveryId) -> bool {
        let delivery = &self.deliveries[id];
        let (Some(share), Some(region)) = (&delivery.offer.share, delivery.region) else {
            return false;
        };
        let mut lanes = self.peers[delivery.peer]
            .rails
            .iter()
            .map(|rail| &self.lanes[rail.lane]);
        delivery.length >= SMALLEST_SHARED_COPY
            && delivery.buffer.is_contiguous()
            && !delivery.offer.keys.is_empty()
            && matches!(self.regions.table[region].backing, Backing::Mappable(_))
            && lanes.any(|lane| lane.has(TRANSPORT_SHARED_COPY) && lane.name() == share.lane)
    }

    /// Starts one copy from a mapping of the sender's allocation, if there can be one. Device
    /// memory is mapped only for a device buffer, so that a process without one starts no driver.
    fn copy_mapped(&mut self, id: DeliveryId) -> bool {
        let delivery = &mut self.deliveries[id];
        let Some(share) = delivery
            .offer
            .share
            .as_deref()
            .filter(|_| self.peers[delivery.peer].same_node)
        else {
            return false;
        };
        let device = delivery.buffer.device();
        let sharing = match device {
            Some(device) => device
                .sharing
                .as_ref()
                .filter(|sharing| sharing.lane() == share.lane && !delivery.buffer.has_pieces()),
            None => self
                .devices
                .sharings
                .iter()
                .find(|sharing| sharing.is_for_host() && sharing.lane() == share.lane),
        };
        let Some(sharing) = sharing.filter(|_| {
            lies_in(
                delivery.offer.address,
                delivery.offer.length,
                share.base,
                share.length,
            )
        }) else {
            return false;
        };
        let Some(import) = self.imports.get(
            delivery.peer.data().as_ffi(),
            share,
            sharing,
            device.map(Arc::as_ref),
        ) else {
            self.tally.fall_back(Fallback::Import);
            return false;
        };
        let source = import.region.base + (delivery.offer.address - share.base);
        self.tally.add_to_lane(&share.lane, delivery.length);
        // SAFETY: the range lies in the import, which the delivery keeps, as it does its buffer.
        unsafe {
            if device.is_some() {
                delivery.holds += 1;
                self.copies.start(
                    &delivery.buffer,
                    0,
                    delivery.length,
                    Flow::FromImport,
                    source,
                    Waiter::Delivery(id),
                );
            } else {
                delivery
                    .buffer
                    .unpack(0, source as *const u8, delivery.length);
            }
        }
        delivery.import = Some(import);
        true
    }

    pub(super) fn delivery_hold_ended(&mut self, id: DeliveryId, result: Result<()>) {
        let delivery = &mut self.deliveries[id];
        delivery.holds -= 1;
        delivery.error = delivery.error.take().or(result.err());
        self.advance_delivery(id);
    }

    /// Lets go of everything but the buffer, and tells the sender.
    fn conclude(&mut self, id: DeliveryId) {
        let delivery = &mut self.deliveries[id];
        (delivery.is_finishing, delivery.import) = (true, None);
        self.copies.staging.give_back(delivery.staged.take());
        let (arrival, leases) = (
            delivery.arrival.take(),
            std::mem::take(&mut delivery.leases),
        );
        if let Some(device) = delivery
            .buffer
            .device()
            .filter(|_| !leases.is_empty() && delivery.error.is_none())
        {
            delivery.error = device.plugin.flush_dma(device.region.context).err();
        }
        let method = delivery.method.unwrap_or(Method::Eager);
        if method != Method::Eager && delivery.error.is_none() {
            let way = if matches!(delivery.purpose, Purpose::Put(_)) {
                &mut self.tally.sent
            } else {
                &mut self.tally.received
            };
            way[method as usize].add(delivery.length);
        }
        let (peer, ticket, result) = (
            delivery.peer,
            delivery.ticket,
            delivery
                .error
                .as_ref()
                .map_or(Ok(method), |error| Err(error.into())),
        );
        arrival
            .into_iter()
            .for_each(|arrival| self.discard(arrival));
        leases.into_iter().for_each(|lease| self.end_lease(lease));
        match ticket {
            Some(ticket) => {
                self.queue_control(peer, Control::Finish { ticket, result }, Waiter::Finish(id))
            }
            None => self.finish_sent(id, Ok(())),
        }
    }

    pub(super) fn finish_sent(&mut self, id: DeliveryId, result: Result<()>) {
        let Some(Delivery {
            peer,
            buffer,
            purpose,
            completion,
            ticket,
            method,
            mut error,
            region,
            ..
        }) = self.deliveries.remove(id)
        else {
            return;
        };
        // A sender that has let go of its buffer may have changed it during a copy from a mapping.
        if method == Some(Method::Mapped) {
            error = error.or(result.err());
        }
        self.release_region(region);
        let (sent, room) = (completion.length, buffer.length);
        let truncation = || {
            Error::new(
                ErrorKind::Truncated,
                format!("a message of {sent} bytes was cut to fit a buffer of {room}"),
            )
        };
        let result = error.map_or(Ok(()), Err);
        match purpose {
            Purpose::Receive(request) => {
                let result = result.and_then(|()| {
                    if sent > room {
                        Err(truncation())
                    } else {
                        Ok(completion)
                    }
                });
                self.requests.complete(
                    request,
                    result.map_err(|error| error.with_completion(completion)),
                );
            }
            Purpose::Release => {}
            // The initiator of a rendezvous has heard the result already.
            Purpose::Apply => self.applied(peer, result.err().filter(|_| ticket.is_none())),
            Purpose::Get(request) => {
                self.requests.end(request, result);
                self.one_sided_ended(peer, Ok(()));
            }
            Purpose::Put(request) => {
                request
                    .into_iter()
                    .for_each(|request| self.requests.end(request, result.clone()));
                self.one_sided_ended(peer, result);
            }
        }
        if self.peers.contains_key(peer) {
            self.operation_ended(peer);
        }
    }

    /// Fails the deliveries that still need the peer. Those whose bytes are all here go on.
    pub(super) fn fail_deliveries(&mut self, peer: PeerId, cause: &Error) {
        self.give_up_fetches(peer);
        for id in self.peers[peer].deliveries.take() {
            if let Some(delivery) = self.deliveries.get_mut(id)
                && !delivery.is_finishing
                && delivery.arrival.is_none()
                && (delivery.method.is_none()
                    || !delivery.todo.is_empty()
                    || !delivery.pulls.is_empty())
            {
                delivery.error.get_or_insert_with(|| cause.clone());
                self.tasks.push_back(Task::Deliver(id));
            }
        }
    }
}
