//! Sending a message. A small one from host memory goes straight to the lane. Any other waits its
//! turn in the outbox, and goes as eager if it is short and the peer's window has room, and
//! otherwise as an offer that stays open until the peer's `Finish`.

use std::io::IoSlice;

use memlane_plugin_api::{Outcome, Token};
use slotmap::Key;
use smallvec::SmallVec;

use super::engine::{Engine, Gated, Waiter};
use super::leases::Lease;
use super::outbox::Turn;
use super::peer::{Endpoint, LinkId, Outgoing, PeerId, charge};
use super::requests::{Request, RequestId, State};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::memory::copies::Flow;
use crate::memory::regions::RegionId;
use crate::memory::staging::Staged;
use crate::wire::control::{Fault, Method};
use crate::wire::frame::{BodyKind, Class, Envelope, MAX_PREFIX, encode};
use crate::{Error, ErrorKind, Result};

/// This many small device messages are copied to the host ahead of their turn.
const STAGE_AHEAD: usize = 32;

slotmap::new_key_type! {
    pub struct SendId;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Its stream has not let it go yet.
    Gated,
    Queued,
    /// It waits for the peer's `Finish`.
    Offered,
    /// It waits only for its holds.
    Ending,
}

pub struct Send {
    pub peer: PeerId,
    /// `ticket` is set if the application wants to hear of the match.
    envelope: Envelope,
    pub header: Box<[u8]>,
    /// It counts in its peer's `withheld`.
    pub withholds: bool,
    pub buffer: Buffer,
    request: Option<RequestId>,
    pub phase: Phase,
    pub holds: usize,
    pub error: Option<Error>,
    pub region: Option<RegionId>,
    /// The payload of a small device message.
    staged: Option<Staged>,
    /// The encoded offer, if the lane was busy when it was made.
    pub offer: Vec<u8>,
    pub leases: SmallVec<[Lease; 1]>,
    /// The lane and token of a rendezvous that waits for the peer's card.
    pub rendezvous: Option<(usize, Token)>,
}

impl Send {
    #[inline(always)]
    pub(super) fn new(
        peer: PeerId,
        envelope: Envelope,
        buffer: Buffer,
        request: Option<RequestId>,
    ) -> Self {
        Self {
            peer,
            envelope,
            header: Box::default(),
            withholds: false,
            buffer,
            request,
            phase: Phase::Queued,
            holds: 0,
            error: None,
            region: None,
            staged: None,
            offer: Vec::new(),
            leases: SmallVec::new(),
            rendezvous: None,
        }
    }

    /// The request, lane, registration and length of a tagged send that waits only for `Finish`,
    /// and has nothing else to give back or to free.
    #[inline(always)]
    pub(super) fn as_plain_offer(&self) -> Option<(RequestId, usize, u64, usize)> {
        let Self {
            peer: _,
            envelope,
            header,
            withholds: false,
            buffer,
            request: Some(request),
            phase: Phase::Offered,
            holds: 0,
            error: None,
            region: None,
            staged: None,
            offer,
            leases,
            rendezvous: None,
        } = self
        else {
            return None;
        };
        let [lease] = &leases[..] else { return None };
        let is_plain = envelope.class == Class::Tagged
            && header.is_empty()
            && buffer.is_plain()
            && offer.capacity() == 0
            && !leases.spilled();
        let registration = lease.plain_id().filter(|_| is_plain)?;
        Some((*request, lease.lane, registration, buffer.length))
    }
}

impl Engine {
    /// Sends a located buffer.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the request completes.
    pub unsafe fn send(
        &mut self,
        to: Endpoint,
        envelope: &Envelope,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(end) = self.exchange_end(to.0, &buffer)
                && let Some(result) = self.send_shorter_than(end, to.0, envelope, header, &buffer)
            {
                return result;
            }
            if header.is_empty()
                && let Some(request) = self.offer_directly(to.0, envelope, &buffer)
            {
                return Ok(request);
            }
            match self.send_directly(to.0, envelope, header, &buffer) {
                Some(result) => result,
                None => self.send_in_turn(to, *envelope, header, buffer),
            }
        }
    }

    /// A longer limit for an eager message, where the peer is probably sending too. It then has no
    /// time to spare for a rendezvous, whose kernel copy costs more than the two plain ones.
    #[inline(always)]
    fn exchange_end(&self, id: PeerId, buffer: &Buffer) -> Option<usize> {
        let peer = self.peers.get(id).filter(|peer| peer.direct_end != 0)?;
        let end = peer.thresholds.exchange_end;
        let applies = (peer.direct_end..end).contains(&buffer.length)
            && !self.posted.is_empty()
            && peer.offload.outward.is_none()
            && self.is_ordinary(buffer);
        applies.then_some(end)
    }

    /// Sends at once, if the message is small, plain and first in line, and the lane has room.
    ///
    /// # Safety
    /// The buffer is valid during the call.
    pub(super) unsafe fn send_directly(
        &mut self,
        id: PeerId,
        envelope: &Envelope,
        header: &[u8],
        buffer: &Buffer,
    ) -> Option<Result<Request>> {
        let end = self.peers.get(id)?.direct_end;
        // SAFETY: the caller's promise.
        unsafe { self.send_shorter_than(end, id, envelope, header, buffer) }
    }

    /// # Safety
    /// As for `send_directly`.
    unsafe fn send_shorter_than(
        &mut self,
        end: usize,
        id: PeerId,
        envelope: &Envelope,
        header: &[u8],
        buffer: &Buffer,
    ) -> Option<Result<Request>> {
        let peer = self.peers.get_mut(id)?;
        let (length, source) = (buffer.length, buffer.address as *const u8);
        let bytes = header.len() + length;
        if bytes >= end
            || peer.credit < charge(bytes)
            || !buffer.is_plain()
            || envelope.ticket.is_some()
        {
            return None;
        }
        if peer.invitation(envelope).is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.send_directly_to_card(id, envelope, buffer) }.map(Ok);
        }
        let (lane, prefix) = (peer.lane, envelope.prefix_length());
        let sent = self.transports[lane].send_in_place(peer.connection, prefix + bytes, |frame| {
            envelope.write_prefix(BodyKind::Eager, header.len(), frame);
            // SAFETY: the frame has room for both after the prefix, and the caller vouches for
            // the payload.
            unsafe {
                copy_bytes(
                    header.as_ptr(),
                    frame.as_mut_ptr().add(prefix),
                    header.len(),
                );
                copy_bytes(
                    source,
                    frame.as_mut_ptr().add(prefix + header.len()),
                    length,
                );
            }
        });
        let request = match sent {
            Some(Ok(())) => {
                peer.credit -= charge(bytes);
                Request::done()
            }
            Some(Err(error)) => {
                let link = peer.link?;
                self.call_failed(link, error);
                return None;
            }
            // SAFETY: the caller's promise.
            None => self.send_by_pieces(id, envelope, header, unsafe {
                host_bytes(buffer.address, length)
            })?,
        };
        self.tally.sent[Method::Eager as usize].add(length);
        self.tally.lanes[lane].add(length);
        Some(Ok(request))
    }

    #[inline(never)]
    pub(super) fn send_by_pieces(
        &mut self,
        id: PeerId,
        envelope: &Envelope,
        header: &[u8],
        payload: &[u8],
    ) -> Option<Request> {
        let link = self.peers[id]
            .link
            .filter(|_| self.has_room_for_request())?;
        let request = self.requests.start(State::Running);
        let outcome = self.transmit_message(
            link,
            envelope,
            BodyKind::Eager,
            header,
            payload,
            Waiter::Request(id, request),
        );
        let peer = &mut self.peers[id];
        if outcome != Outcome::Busy {
            peer.credit -= charge(header.len() + payload.len());
        }
        if outcome == Outcome::Pending {
            peer.operations += 1;
            return Some(Request(request));
        }
        self.requests.slots.remove(request);
        (outcome == Outcome::Done).then(Request::done)
    }

    fn transmit_message(
        &mut self,
        link: LinkId,
        envelope: &Envelope,
        kind: BodyKind,
        header: &[u8],
        body: &[u8],
        waiter: Waiter,
    ) -> Outcome {
        let peer = self.links[link].peer.and_then(|peer| self.peers.get(peer));
        if let Some(invitation) = peer.and_then(|peer| peer.invitation(envelope)) {
            return self.transmit_tagged(link, invitation, envelope, (kind, body), waiter);
        }
        let mut prefix = [0; MAX_PREFIX];
        envelope.write_prefix(kind, header.len(), &mut prefix);
        let pieces = [&prefix[..envelope.prefix_length()], header, body].map(IoSlice::new);
        // The application does not wait for an answer to its peer's get, so nothing would push it.
        self.transmit(link, &pieces, envelope.class != Class::Reply, waiter)
    }

    /// # Safety
    /// As for `send`.
    #[inline(never)]
    unsafe fn send_in_turn(
        &mut self,
        to: Endpoint,
        envelope: Envelope,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Request> {
        self.watch(to)?;
        self.look_for_credit(to.0, header.len() + buffer.length);
        self.endpoint_status(to)?;
        self.check_request_limit()?;
        let request = self.requests.start(State::Running);
        // SAFETY: the caller's promise.
        unsafe { self.queue_send(to.0, envelope, header, buffer, Some(request)) };
        self.run_tasks();
        Ok(Request(request))
    }

    /// A sender that never waits has not seen the credit that came back.
    pub(super) fn look_for_credit(&mut self, id: PeerId, bytes: usize) {
        let peer = &self.peers[id];
        if bytes < peer.direct_end && peer.credit < charge(bytes) {
            self.poll_lanes(self.busy_lanes, false);
            self.run_tasks();
        }
    }

    /// Puts a message in the outbox of a peer that has not failed.
    ///
    /// # Safety
    /// The buffer stays valid until the send ends.
    pub(super) unsafe fn queue_send(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        header: &[u8],
        buffer: Buffer,
        request: Option<RequestId>,
    ) -> SendId {
        let is_gated = buffer
            .detail
            .as_ref()
            .is_some_and(|detail| detail.mark.is_some());
        let id = self.sends.insert(Send {
            header: header.into(),
            region: self.regions.acquire(&buffer),
            phase: if is_gated {
                Phase::Gated
            } else {
                Phase::Queued
            },
            ..Send::new(peer, envelope, buffer, request)
        });
        if let Some(request) = request {
            self.requests.slots[request].state = State::Sending(id);
        }
        self.gated.extend(is_gated.then_some(Gated::Send(id)));
        self.add_send(peer, id);
        self.queue_in_order(peer, Outgoing::Message(id));
        if self.peers[peer].outbox.len() <= STAGE_AHEAD {
            self.stage(id);
        }
        id
    }

    #[inline]
    pub(super) fn add_send(&mut self, peer: PeerId, id: SendId) {
        let peer = &mut self.peers[peer];
        peer.operations += 1;
        peer.sends.push(id, |id| self.sends.contains_key(id));
    }

    pub(super) fn poll_gated_send(&mut self, id: SendId) -> bool {
        let Some(send) = self
            .sends
            .get_mut(id)
            .filter(|send| send.phase == Phase::Gated)
        else {
            return true;
        };
        match send.buffer.poll_ready() {
            Ok(false) => return false,
            ready => (send.phase, send.error) = (Phase::Queued, ready.err()),
        }
        let peer = send.peer;
        self.wake_peer(peer);
        true
    }

    pub(super) fn stage_ahead(&mut self, peer: PeerId) {
        if let Some(&Outgoing::Message(id)) = self.peers[peer].outbox.get(STAGE_AHEAD - 1) {
            self.stage(id);
        }
    }

    /// Starts to copy a small device message to the host, unless that is done or not needed.
    fn stage(&mut self, id: SendId) {
        let Some(send) = self.sends.get_mut(id) else {
            return;
        };
        let Some(device) = send.buffer.device().filter(|device| device.can_stage) else {
            return;
        };
        let (length, is_due) = (
            send.buffer.length,
            send.phase == Phase::Queued && send.staged.is_none() && send.error.is_none(),
        );
        if !is_due || send.header.len() + length >= self.peers[send.peer].thresholds.eager_end {
            return;
        }
        match self.copies.staging.take(device, length) {
            Ok(staged) => {
                // SAFETY: the hold keeps the send, and so both buffers, until the copy ends.
                unsafe {
                    self.copies.start(
                        &send.buffer,
                        0,
                        length,
                        Flow::ToHost,
                        staged.address,
                        Waiter::Send(id),
                    )
                };
                (send.staged, send.holds) = (Some(staged), send.holds + 1);
            }
            Err(error) => send.error = Some(error),
        }
    }

    /// Sends the envelope of the message at the head of the outbox.
    pub(super) fn push_message(&mut self, id: SendId, link: LinkId) -> Turn {
        self.stage(id);
        let send = &self.sends[id];
        if send.phase == Phase::Gated || send.holds > 0 {
            return Turn::Idle;
        }
        let (peer_id, length, mut envelope) = (send.peer, send.buffer.length, send.envelope);
        let (peer, bytes) = (&self.peers[peer_id], send.header.len() + length);
        let invitation = peer.invitation(&envelope);
        if envelope.class == Class::Active && peer.withheld > 0 {
            envelope.ticket = Some(0);
        }
        // A card's eager message has no place for a ticket, so that must fit a request.
        let is_small = bytes < peer.thresholds.eager_end
            && invitation
                .is_none_or(|terms| envelope.ticket.is_none() || bytes <= terms.max_body())
            && (send.buffer.device().is_none() || send.staged.is_some());
        let (may_be_eager, header) = (is_small && send.offer.is_empty(), send.header.len());
        let for_header = if header == 0 { 0 } else { charge(header) };
        let wanted = if may_be_eager {
            charge(bytes)
        } else {
            for_header
        };
        let (credit, is_lost) = (peer.credit, send.error.is_some());
        if !is_lost && credit < wanted && self.awaits_credit(peer_id) {
            return Turn::Idle;
        }
        let (kind, charged) = if is_lost {
            (BodyKind::Lost, 0)
        } else if may_be_eager && credit >= wanted {
            (BodyKind::Eager, wanted)
        } else if credit >= for_header {
            (BodyKind::Offer, for_header)
        } else {
            envelope.withhold_header(header);
            (BodyKind::Offer, 0)
        };
        let is_offered =
            kind == BodyKind::Offer || kind == BodyKind::Eager && envelope.ticket.is_some();
        envelope.ticket = is_offered.then(|| id.data().as_ffi());
        envelope.ends_on_arrival &= kind == BodyKind::Eager;

        let lent = invitation.and_then(|terms| self.lend_to_card(id, link, terms, &envelope, kind));
        let outcome =
            lent.unwrap_or_else(|| self.transmit_send(id, link, &envelope, kind, is_small));
        if outcome == Outcome::Busy {
            return Turn::Blocked;
        }
        let send = &mut self.sends[id];
        send.phase = if is_offered {
            Phase::Offered
        } else {
            Phase::Ending
        };
        send.holds += usize::from(outcome == Outcome::Pending);
        self.copies.staging.give_back(send.staged.take());
        let peer = &mut self.peers[peer_id];
        peer.credit -= charged;
        send.withholds = envelope.withheld_header().is_some();
        peer.withheld += usize::from(send.withholds);
        if kind == BodyKind::Eager {
            self.tally.sent[Method::Eager as usize].add(length);
            self.tally.lanes[peer.lane].add(length);
        }
        self.settle_send(id);
        Turn::Sent
    }

    fn transmit_send(
        &mut self,
        id: SendId,
        link: LinkId,
        envelope: &Envelope,
        kind: BodyKind,
        is_small: bool,
    ) -> Outcome {
        let in_place = self.write_body(id, kind, is_small);
        let send = &mut self.sends[id];
        let (header, body, length) = (
            std::mem::take(&mut send.header),
            std::mem::take(&mut self.scratch),
            send.buffer.length,
        );
        // SAFETY: it is the send's own buffer or its staged copy, in host memory.
        let payload = in_place.map_or(&body[..], |address| unsafe { host_bytes(address, length) });
        let sent = if envelope.withheld_header().is_some() {
            &[]
        } else {
            &header[..]
        };
        let outcome = self.transmit_message(link, envelope, kind, sent, payload, Waiter::Send(id));
        self.scratch = body;
        let send = &mut self.sends[id];
        send.header = header;
        if outcome == Outcome::Busy && kind == BodyKind::Offer {
            send.offer.clone_from(&self.scratch);
        }
        outcome
    }

    /// The most that a send's offer may take. An invitation to the peer's card lowers it.
    pub(super) fn offer_room(&self, send: &Send) -> usize {
        let peer = &self.peers[send.peer];
        let plain = peer.thresholds.max_frame - MAX_PREFIX - send.header.len();
        peer.invitation(&send.envelope)
            .map_or(plain, |terms| terms.max_body())
    }

    /// Leaves the frame's body in `scratch`, or returns the address at which it already lies.
    fn write_body(&mut self, id: SendId, kind: BodyKind, is_small: bool) -> Option<u64> {
        let send = &self.sends[id];
        match (kind, &send.error, &send.staged) {
            (_, Some(error), _) => encode(&Fault::from(error), &mut self.scratch),
            (BodyKind::Eager, _, Some(staged)) => return Some(staged.address),
            (BodyKind::Eager, ..) if send.buffer.is_contiguous() => {
                return Some(send.buffer.address);
            }
            (BodyKind::Eager, ..) => {
                self.scratch.resize(send.buffer.length, 0);
                // SAFETY: the send keeps its buffer valid, and a device buffer would be staged.
                unsafe { send.buffer.pack(0, &mut self.scratch) };
            }
            _ if (1..=self.offer_room(send)).contains(&send.offer.len()) => {
                self.scratch.clone_from(&send.offer)
            }
            _ => {
                let offer = self.make_offer(id, is_small);
                offer.encode(&mut self.scratch);
            }
        }
        None
    }

    pub(super) fn send_hold_ended(&mut self, id: SendId, result: Result<()>) {
        let send = &mut self.sends[id];
        send.holds -= 1;
        send.error = send.error.take().or(result.err());
        if send.phase == Phase::Queued {
            let peer = send.peer;
            self.wake_peer(peer);
        }
        self.settle_send(id);
    }

    /// Completes the send if nothing is left of it.
    pub(super) fn settle_send(&mut self, id: SendId) {
        if self.sends[id].phase != Phase::Ending || self.sends[id].holds > 0 {
            return;
        }
        self.stop_withholding(id);
        let Some(Send {
            peer,
            envelope,
            request,
            error,
            region,
            staged,
            leases,
            ..
        }) = self.sends.remove(id)
        else {
            return;
        };
        self.copies.staging.give_back(staged);
        leases.into_iter().for_each(|lease| self.end_lease(lease));
        self.release_region(region);
        let result = error.map_or(Ok(()), Err);
        if envelope.class == Class::Put {
            self.one_sided_ended(peer, result.clone());
        }
        if let Some(request) = request {
            self.requests.end(request, result);
        }
        self.operation_ended(peer);
    }

    pub(super) fn fail_sends(&mut self, peer: PeerId, cause: &Error) {
        for id in self.peers[peer].sends.take() {
            if (self.sends.get(id)).is_some_and(|send| send.phase != Phase::Ending) {
                self.abandon_send(id, cause.clone());
            }
        }
    }

    fn abandon_send(&mut self, id: SendId, cause: Error) {
        let send = &mut self.sends[id];
        send.phase = Phase::Ending;
        send.error.get_or_insert(cause);
        self.settle_send(id);
    }

    pub fn is_queued(&self, request: Request) -> bool {
        matches!(self.requests.slots.get(request.0).map(|slot| &slot.state), Some(&State::Sending(id))
            if matches!(self.sends[id].phase, Phase::Gated | Phase::Queued))
    }

    pub(super) fn is_cancelled(&self, item: &Outgoing) -> bool {
        matches!(*item, Outgoing::Message(id)
            if self.sends.get(id).is_none_or(|send| send.phase == Phase::Ending))
    }

    /// Withdraws a send whose envelope has not left yet.
    pub(super) fn cancel_send(&mut self, id: SendId) -> bool {
        let Send {
            peer,
            phase: Phase::Gated | Phase::Queued,
            ..
        } = self.sends[id]
        else {
            return false;
        };
        self.abandon_send(
            id,
            Error::new(ErrorKind::Cancelled, "the send was cancelled"),
        );
        // Its entry stays in the outbox until its turn, or until such entries are the majority.
        self.peers[peer].cancelled += 1;
        if 2 * self.peers[peer].cancelled > self.peers[peer].outbox.len() {
            let mut outbox = std::mem::take(&mut self.peers[peer].outbox);
            outbox.retain(|item| !self.is_cancelled(item));
            (self.peers[peer].outbox, self.peers[peer].cancelled) = (outbox, 0);
        }
        self.wake_peer(peer);
        true
    }
}

/// # Safety
/// The bytes are valid host memory that does not change during `'a`.
#[inline(always)]
pub(super) unsafe fn host_bytes<'a>(address: u64, length: usize) -> &'a [u8] {
    if length == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(address as *const u8, length) }
}
