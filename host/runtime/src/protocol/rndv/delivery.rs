//! Moving a matched message into its buffer, by the best route that works for these two buffers.
//!
//! A delivery that the sender waits for completes only after its FIN is sure to arrive, so that the
//! sender never depends on a later call of the receiver.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::landing::Landing;
use super::mapped::Mapping;
use super::parts::Parts;
use super::plan::Piece;
use super::uncovered::Uncovered;
use super::{DeliveryId, PartId, Rndv};
use crate::inspect::{Kind, Wait};
use crate::memory::buffer::Buffer;
use crate::memory::copies::Flow;
use crate::memory::handles::RegionId;
use crate::memory::staging::Staged;
use crate::protocol::core::{
    Arrival, Completion, Core, Gated, Lanes, PeerId, Registered, RequestId, Task, Turn, Waiter,
    closed_endpoint, completion, violation,
};
use crate::protocol::rma::TransferId;
use crate::protocol::survey::{Sighting, Visitor};
use crate::protocol::wireup;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{BodyKind, MessageFrame};
use crate::wire::key::RemoteBuffer;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Receive(RequestId),
    /// The application does not want the payload.
    Release,
    /// A peer's put, into a region.
    Apply,
    /// This side's get.
    Get(TransferId),
    /// This side's put by a one-sided lane: the bytes flow out of the buffer.
    Put(TransferId),
}

pub(super) struct Delivery {
    pub peer: PeerId,
    pub buffer: Buffer,
    pub purpose: Purpose,
    completion: Completion,
    /// The bytes to move.
    pub length: usize,
    /// An eager payload, until it is copied.
    arrival: Option<Arrival>,
    pub remote: RemoteBuffer,
    /// The sender waits for a FIN with this.
    pub request_id: Option<u64>,
    /// `None` until it has started.
    pub method: Option<Method>,
    pub uncovered: Uncovered,
    pub holds: usize,
    pub error: Option<Error>,
    pub region: Option<RegionId>,
    /// Parts that wait for the sender's data frames, or for its writes.
    pub pulls: SmallVec<[PartId; 1]>,
    pub registered: SmallVec<[Registered; 1]>,
    /// A bit for each lane that failed it, and for each that cannot reach the buffer itself.
    pub failed_lanes: u64,
    pub indirect_lanes: u64,
    /// The same for each with which it is registered in pieces.
    pub pieced_lanes: u64,
    pub last_piece: Option<Box<Piece>>,
    /// Counts parts, to take the rails in turn.
    pub turn: usize,
    /// It is stalled or gated, and whatever lists it as that will go on with it.
    pub is_parked: bool,
    is_finishing: bool,
    pub landing: Landing,
    /// The sender has refused to write into the buffer itself.
    pub is_direct_refused: bool,
    /// It has failed, and is gated until the sender's writes are over.
    pub is_revoking: bool,
    pub mapping: Option<Mapping>,
    staged: Option<Staged>,
}

impl Delivery {
    pub fn is_put(&self) -> bool {
        matches!(self.purpose, Purpose::Put(_))
    }

    /// Whether all of its bytes have moved, or are on their way.
    fn is_covered(&self) -> bool {
        self.method.is_some() && self.uncovered.is_empty()
    }

    /// Keeps the first error.
    pub fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.error.get_or_insert(error);
        }
    }
}

impl Rndv {
    pub fn visit_receives<'a>(&'a self, visit: Visitor<'a, '_>) {
        for delivery in self.deliveries.values() {
            let wait = match delivery.buffer.waits_for_stream() {
                true => Wait::Stream,
                false => Wait::Payload,
            };
            if let Purpose::Receive(request) = delivery.purpose {
                visit(Sighting {
                    tag: Some(delivery.completion.tag),
                    buffer: Some(&delivery.buffer),
                    ..Sighting::new(request, Kind::Receive, delivery.peer, wait)
                });
            }
        }
    }

    /// Starts to deliver a checked message that is still on its lane, or with an error to refuse it.
    /// `length` is that of its payload.
    ///
    /// # Safety
    /// The buffer stays valid until the delivery ends.
    pub unsafe fn deliver_frame(
        &mut self,
        core: &mut Core,
        (peer, frame, length): (PeerId, &MessageFrame<'_>, usize),
        buffer: Result<Buffer>,
        purpose: Purpose,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match frame.envelope.kind() {
                BodyKind::Eager => {
                    let arrival = core.keep(peer, frame, length);
                    self.deliver(core, arrival, buffer, purpose)
                }
                _ => _ = self.add_message(core, (peer, frame, length), buffer, purpose),
            }
        }
    }

    /// The same for one that was kept.
    ///
    /// # Safety
    /// As for `deliver_frame`.
    pub unsafe fn deliver(
        &mut self,
        core: &mut Core,
        arrival: Arrival,
        buffer: Result<Buffer>,
        purpose: Purpose,
    ) {
        let message = (arrival.peer, &arrival.frame(), arrival.length);
        // SAFETY: the caller's promise.
        let delivery = unsafe { self.add_message(core, message, buffer, purpose) };
        match arrival.envelope.kind() {
            BodyKind::Eager => delivery.arrival = Some(arrival),
            _ => core.discard(arrival),
        }
    }

    /// # Safety
    /// As for `deliver_frame`.
    unsafe fn add_message(
        &mut self,
        core: &mut Core,
        (peer, frame, length): (PeerId, &MessageFrame<'_>, usize),
        buffer: Result<Buffer>,
        purpose: Purpose,
    ) -> &mut Delivery {
        let (buffer, refusal) = match buffer {
            Ok(buffer) => (buffer, Ok(())),
            Err(error) => (Buffer::none(), Err(error)),
        };
        let done = completion(peer, &frame.envelope, length);
        // SAFETY: the caller's promise.
        let delivery = unsafe { self.add(core, peer, buffer, purpose, done) };
        delivery.request_id = frame.envelope.request_id();
        delivery.note(refusal);
        match frame.envelope.kind() {
            BodyKind::Rts if delivery.request_id.is_none() => {
                delivery.note(Err(super::recall::recalled()))
            }
            BodyKind::Rts => _ = delivery.remote.decode_from(frame.body),
            BodyKind::Lost => {
                let lost = frame.fault().map(Error::from);
                delivery.note(Err(lost.unwrap_or_else(|| violation("a malformed fault"))));
            }
            _ => {}
        }
        delivery
    }

    /// Starts a put or get of all of `buffer` on the rails that `remote` has keys for.
    ///
    /// # Safety
    /// As for `deliver_frame`.
    pub unsafe fn transfer(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        (buffer, remote): (Buffer, RemoteBuffer),
        purpose: Purpose,
    ) {
        let done = Completion {
            length: buffer.length,
            ..Completion::default()
        };
        // SAFETY: the caller's promise.
        unsafe { self.add(core, peer, buffer, purpose, done) }.remote = remote;
    }

    /// # Safety
    /// As for `deliver_frame`.
    #[inline]
    unsafe fn add(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        buffer: Buffer,
        purpose: Purpose,
        completion: Completion,
    ) -> &mut Delivery {
        let (region, length) = (
            core.regions.acquire(&buffer),
            completion.length.min(buffer.length),
        );
        let error = buffer.expect(length).err();
        let id = self.deliveries.insert_with(|| Delivery {
            peer,
            length,
            region,
            buffer,
            purpose,
            completion,
            arrival: None,
            remote: RemoteBuffer::default(),
            request_id: None,
            method: None,
            uncovered: Uncovered::default(),
            holds: 0,
            error,
            pulls: SmallVec::new(),
            registered: SmallVec::new(),
            failed_lanes: 0,
            indirect_lanes: 0,
            pieced_lanes: 0,
            last_piece: None,
            turn: 0,
            is_parked: false,
            is_finishing: false,
            landing: Landing::Lane,
            is_direct_refused: false,
            is_revoking: false,
            mapping: None,
            staged: None,
        });
        if let Some(peer) = core.peers.get_mut(peer) {
            peer.start_operation();
            (peer.rndv.deliveries).push(id, |id| self.deliveries.contains_key(id));
        }
        core.tasks.push(Task::Deliver(id));
        &mut self.deliveries[id]
    }

    /// Does whatever the delivery can do now.
    pub fn advance(&mut self, core: &mut Core, lanes: &mut Lanes, id: DeliveryId) {
        let (delivery, parts) = (self.deliveries.get_mut(id), &mut self.parts);
        let Some(delivery) = delivery.filter(|delivery| !delivery.is_finishing) else {
            return;
        };
        if delivery.error.is_none() && !delivery.is_parked && !delivery.is_covered() {
            let moved = delivery.move_payload(core, lanes, parts, id);
            delivery.note(moved);
        }
        if delivery.error.is_some()
            && !delivery.drop_pulls(core, parts)
            && !std::mem::replace(&mut delivery.is_revoking, true)
        {
            core.tasks.gate(Gated::Delivery(id));
        }
        if delivery.holds == 0
            && (delivery.error.is_some() || delivery.is_covered())
            && delivery.conclude(core, lanes, id)
        {
            self.fin_sent(core, id, Ok(()));
        }
    }

    /// Whether the delivery no longer waits for its stream, or for the end of its sender's writes.
    pub fn poll_gated(&mut self, core: &mut Core, id: DeliveryId) -> bool {
        let Some(delivery) = self.deliveries.get_mut(id) else {
            return true;
        };
        if delivery.is_revoking && !delivery.drop_pulls(core, &mut self.parts) {
            return false;
        }
        match delivery.buffer.poll_ready() {
            Ok(false) => return false,
            ready => delivery.note(ready.map(drop)),
        }
        delivery.is_parked = false;
        core.tasks.push(Task::Deliver(id));
        true
    }

    /// Gives the peer's oldest stalled delivery another try.
    pub fn retry_stalled(&mut self, core: &mut Core, lanes: &mut Lanes, peer: PeerId) -> Turn {
        let Some(id) = core.peers[peer].rndv.stalled.pop_front() else {
            return Turn::Idle;
        };
        let Some(delivery) = self.deliveries.get_mut(id) else {
            return Turn::Sent;
        };
        delivery.is_parked = false;
        self.advance(core, lanes, id);
        let stalled = &mut core.peers[peer].rndv.stalled;
        if stalled.back() != Some(&id) {
            return Turn::Sent;
        }
        stalled.rotate_right(1);
        Turn::Blocked
    }

    pub fn delivery_hold_ended(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: DeliveryId,
        result: Result<()>,
    ) {
        let delivery = &mut self.deliveries[id];
        delivery.holds -= 1;
        delivery.note(result);
        self.advance(core, lanes, id);
    }

    pub fn fin_sent(&mut self, core: &mut Core, id: DeliveryId, result: Result<()>) {
        let Some(delivery) = self.deliveries.get_mut(id) else {
            return;
        };
        // A sender that has let go of its buffer may have changed it during a copy from a mapping.
        if delivery.method == Some(Method::Mapped) {
            delivery.note(result);
        }
        core.release_region(delivery.region);
        let (peer, done, room) = (delivery.peer, delivery.completion, delivery.buffer.length);
        let result = delivery.error.take().map_or(Ok(()), Err);
        match delivery.purpose {
            Purpose::Receive(request) if result.is_ok() && done.length <= room => {
                core.requests.succeed(request, done)
            }
            Purpose::Receive(request) => {
                let error = result
                    .err()
                    .unwrap_or_else(|| truncation(done.length, room));
                (core.requests).complete(request, Err(error.with_completion(done)));
            }
            Purpose::Release => {}
            // The initiator of a rendezvous has heard the result already.
            Purpose::Apply if delivery.request_id.is_some() => {
                core.notify(Waiter::Applied(peer), Ok(()))
            }
            Purpose::Apply => core.notify(Waiter::Applied(peer), result),
            Purpose::Get(id) | Purpose::Put(id) => core.notify(Waiter::Transfer(id), result),
        }
        self.deliveries.delete(id);
        if core.peers.contains_key(peer) {
            core.operation_ended(peer);
        }
    }

    /// Fails the deliveries that still need the peer. Those whose bytes are all here go on.
    pub(super) fn fail_deliveries(&mut self, core: &mut Core, peer: PeerId, cause: &Error) {
        for id in core.peers[peer].rndv.deliveries.take() {
            if let Some(delivery) = self.deliveries.get_mut(id)
                && !delivery.is_finishing
                && delivery.arrival.is_none()
                && (delivery.method.is_none()
                    || !delivery.uncovered.is_empty()
                    || !delivery.pulls.is_empty())
            {
                delivery.note(Err(cause.clone()));
                core.tasks.push(Task::Deliver(id));
            }
        }
    }
}

#[cold]
fn truncation(sent: usize, room: usize) -> Error {
    let message = format!("a message of {sent} bytes was cut to fit a buffer of {room}");
    Error::new(ErrorKind::Truncated, message)
}

/// Its steps.
impl Delivery {
    fn move_payload(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        parts: &mut Parts,
        id: DeliveryId,
    ) -> Result<()> {
        if self.method.is_none() {
            if self.buffer.waits_for_stream() && !self.buffer.poll_ready()? {
                self.is_parked = true;
                core.tasks.gate(Gated::Delivery(id));
                return Ok(());
            }
            self.method = Some(if self.arrival.is_some() || self.length == 0 {
                self.copy_eager(core, id)?
            } else {
                self.start_rendezvous(core, lanes, id)?
            });
        }
        self.issue_parts(core, lanes, parts, id)
    }

    /// Lets go of everything but the buffer, and tells the sender. False if that is still to come.
    fn conclude(&mut self, core: &mut Core, lanes: &mut Lanes, id: DeliveryId) -> bool {
        (self.is_finishing, self.mapping) = (true, None);
        core.copies.staging.give_back(self.staged.take());
        let was_written = !self.registered.is_empty() && !self.is_put() && self.error.is_none();
        if let Some(device) = self.buffer.device().filter(|_| was_written) {
            self.error = device.plugin.flush_dma(device.region.context).err();
        }
        let method = self.method.unwrap_or(Method::Eager);
        if method == Method::Mapped {
            // The FIN vouches for the copy, so the lane's look at whether the sender has closed must follow
            // its reads. This pairs with the sender's fence between closing and reusing its buffers.
            fence(Acquire);
        }
        if method != Method::Eager && self.error.is_none() {
            let way = match self.is_put() {
                true => &mut core.counts.sent,
                false => &mut core.counts.received,
            };
            way[method as usize].add(self.length);
            if let Some(peer) = core.peers.get_mut(self.peer) {
                let total = &mut peer.credits.uncharged[usize::from(!self.is_put())];
                *total = total.wrapping_add(self.length as u64);
            }
        }
        if let Some(arrival) = self.arrival.take() {
            core.discard(arrival);
        }
        while let Some(registered) = self.registered.pop() {
            registered.end(lanes);
        }
        self.request_id.is_none_or(|request_id| {
            let result = (self.error.as_ref()).map_or(Ok(method), |error| Err(error.into()));
            let fin = Control::Fin { request_id, result };
            // The next task may be another FIN, which takes this one along. If not, the receive is
            // pending until the progress that does.
            let deferrable = core.tasks.is_due() && matches!(self.purpose, Purpose::Receive(_));
            core.send_control(lanes, self.peer, fin, deferrable, Waiter::Fin(id))
        })
    }

    #[inline(never)]
    fn copy_eager(&mut self, core: &mut Core, id: DeliveryId) -> Result<Method> {
        let payload = self.arrival.as_ref().and_then(Arrival::payload);
        let (Some(payload), length @ 1..) = (payload, self.length) else {
            return Ok(Method::Eager);
        };
        let Some(device) = self.buffer.device() else {
            // SAFETY: the delivery keeps its buffer valid, and both are at least `length` long.
            return unsafe { self.buffer.unpack(0, payload.as_ptr(), length) }
                .map(|()| Method::Eager);
        };
        let (staged, waiter) = (
            core.copies.staging.take(device, length)?,
            Waiter::Delivery(id),
        );
        // SAFETY: the staging buffer has room, and the hold keeps both until the copy ends.
        unsafe {
            (staged.address as *mut u8).copy_from_nonoverlapping(payload.as_ptr(), length);
            core.copy(
                &self.buffer,
                0..length,
                Flow::FromHost.at(staged.address),
                waiter,
            );
        }
        (self.staged, self.holds) = (Some(staged), self.holds + 1);
        Ok(Method::Eager)
    }

    fn start_rendezvous(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: DeliveryId,
    ) -> Result<Method> {
        (core.peers.get(self.peer).ok_or_else(closed_endpoint)?).check_health()?;
        wireup::bind(core, lanes, self.peer);
        if self.remote.share.is_some() && self.copy_mapped(core, id)? {
            return Ok(Method::Mapped);
        }
        self.uncovered.push(0..self.length);
        if self.remote.writer.is_some() && matches!(self.landing, Landing::Lane) {
            self.choose_landing(core);
        }
        Ok(self.method_of_parts())
    }

    pub fn method_of_parts(&self) -> Method {
        // Scattered host memory is filled straight from data frames.
        let can_get = self.buffer.is_contiguous() || self.buffer.device().is_some();
        match self.landing {
            Landing::Direct(_) => Method::Mapped,
            Landing::Lane if can_get && !self.remote.keys.is_empty() => Method::Rails,
            _ => Method::Stream,
        }
    }
}
