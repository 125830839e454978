//! Messages for a peer's card. Plain eager ones go as they are, and a long one from host memory as
//! a rendezvous that the card can read by itself. Every other frame goes whole, as the header of a
//! request, and is then handled as if it had come untagged.

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use memlane_plugin_api::{Outcome, TagPiece, Token};
use slotmap::Key;
use smallvec::SmallVec;

use super::{TAG_BITS, is_for_card};
use crate::memory::buffer::Buffer;
use crate::plugin::offload::Payload;
use crate::protocol::engine::{Engine, Waiter};
use crate::protocol::peer::{LinkId, Peer, PeerId};
use crate::protocol::requests::Request;
use crate::protocol::send::{Phase, SendId, host_bytes};
use crate::wire::control::{Invitation, Method};
use crate::wire::frame::{BodyKind, Envelope, MAX_PREFIX};
use crate::{ErrorKind, Result};

/// From this size, an eager message in registered memory is not copied.
const ZERO_COPY: usize = 4 << 10;

impl Peer {
    /// Set if this message must go through the peer's card.
    #[inline(always)]
    pub fn invitation(&self, envelope: &Envelope) -> Option<Invitation> {
        self.offload.outward.filter(|_| is_for_card(envelope))
    }
}

impl Invitation {
    /// The longest body of a frame that goes as a request.
    pub fn max_body(&self) -> usize {
        self.max_request as usize - MAX_PREFIX
    }
}

impl Engine {
    /// `send_directly` for a message that goes through the card. One that needs no copy is left to
    /// the outbox, which can keep its buffer.
    ///
    /// # Safety
    /// The buffer is plain host memory that is valid during the call.
    #[inline(never)]
    pub(in crate::protocol) unsafe fn send_directly_to_card(
        &mut self,
        id: PeerId,
        envelope: &Envelope,
        buffer: &Buffer,
    ) -> Option<Request> {
        let (address, length) = (buffer.address, buffer.length);
        if length >= ZERO_COPY && self.regions.holding(address, length).is_some() {
            return None;
        }
        // SAFETY: the caller's promise.
        let request =
            self.send_by_pieces(id, envelope, &[], unsafe { host_bytes(address, length) })?;
        self.tally.sent[Method::Eager as usize].add(length);
        self.tally.lanes[self.peers[id].lane].add(length);
        Some(request)
    }

    /// `transmit` for a frame that goes through the card.
    pub(in crate::protocol) fn transmit_tagged(
        &mut self,
        link: LinkId,
        invitation: Invitation,
        envelope: &Envelope,
        (kind, body): (BodyKind, &[u8]),
        waiter: Waiter,
    ) -> Outcome {
        let mut frame = SmallVec::<[u8; 128]>::new();
        let (payload, immediate) = if kind == BodyKind::Eager && envelope.ticket.is_none() {
            let info = self.offload.devices[self.links[link].path.lane];
            match info.is_some_and(|info| body.len() as u64 <= info.max_short) {
                true => (Payload::Short(body), envelope.extra),
                false => (Payload::Packed(body), envelope.extra),
            }
        } else {
            frame.resize(envelope.prefix_length(), 0);
            envelope.write_prefix(kind, 0, &mut frame);
            frame.extend_from_slice(body);
            assert!(
                frame.len() as u64 <= invitation.max_request,
                "a body is made to fit"
            );
            (Payload::Request(&frame), None)
        };
        // SAFETY: the invitation has lowered the eager threshold to the limits, and there is no piece.
        unsafe {
            self.send_to_card(
                link,
                invitation,
                (envelope.word, immediate),
                &payload,
                waiter,
            )
        }
        .0
    }

    /// # Safety
    /// As for `Transport::send_tagged`.
    unsafe fn send_to_card(
        &mut self,
        id: LinkId,
        invitation: Invitation,
        (tag, immediate): (u64, Option<u64>),
        payload: &Payload<'_>,
        waiter: Waiter,
    ) -> (Outcome, Token) {
        let (link, mut used) = (&self.links[id], Token::NONE);
        if link.broken {
            return (Outcome::Busy, used);
        }
        let (lane, connection) = (link.path.lane, link.connection);
        let tag = u64::from(invitation.number) << TAG_BITS | tag;
        let outcome = self.with_token(lane, waiter, |engine, token| {
            used = token;
            // SAFETY: the caller's promise.
            unsafe {
                engine.transports[lane].send_tagged(connection, (tag, immediate), payload, token)
            }
        });
        let outcome = outcome.unwrap_or_else(|error| {
            self.call_failed(id, error);
            Outcome::Busy
        });
        (outcome, used)
    }

    /// Lets the card read a send's own buffer, if that is possible and pays. Otherwise, and if the
    /// card is busy, nothing has happened, and the message goes as a frame.
    pub(in crate::protocol) fn lend_to_card(
        &mut self,
        id: SendId,
        link: LinkId,
        invitation: Invitation,
        envelope: &Envelope,
        kind: BodyKind,
    ) -> Option<Outcome> {
        let (send, lane) = (&self.sends[id], self.links[link].path.lane);
        let (address, length, region) =
            (send.buffer.address, send.buffer.length as u64, send.region);
        let is_worth_it = match kind {
            BodyKind::Eager => {
                envelope.ticket.is_none() && region.is_some() && length >= ZERO_COPY as u64
            }
            // A card reads on one rail, and its rendezvous has no place for immediate data.
            BodyKind::Offer => {
                length > invitation.max_eager
                    && length <= invitation.max_rendezvous
                    && envelope.extra.is_none()
                    && self.peers[send.peer].rails.len() < 2
                    && (!self.offer_registers(region) || self.lanes[lane].registering_pays(length))
            }
            BodyKind::Lost => false,
        };
        if !is_worth_it
            || !send.buffer.is_contiguous()
            || send.buffer.device().is_some()
            || !send.offer.is_empty()
        {
            return None;
        }
        let access = if kind == BodyKind::Offer {
            ACCESS_REMOTE_READ
        } else {
            0
        };
        // SAFETY: the lease is returned before the send ends.
        let lease = unsafe { self.lease(lane, address, length, region, None, access) }?;
        let piece = TagPiece {
            base: address as *mut u8,
            length,
            registration: lease.registration.id,
        };
        let ticket = id.data().as_ffi().to_le_bytes();
        let (payload, waiter) = match kind {
            BodyKind::Eager => (Payload::ZeroCopy(piece), Waiter::Send(id)),
            _ => (Payload::Rendezvous(piece, &ticket), Waiter::Rendezvous(id)),
        };
        // SAFETY: the length is checked above, and a pending operation is one of the send's holds.
        let (outcome, token) = unsafe {
            self.send_to_card(
                link,
                invitation,
                (envelope.word, envelope.extra),
                &payload,
                waiter,
            )
        };
        // With too many rendezvous pending the card stays busy until one is matched, and an
        // envelope must never wait for that.
        if outcome == Outcome::Busy {
            self.end_lease(lease);
            return None;
        }
        let send = &mut self.sends[id];
        send.leases.push(lease);
        send.rendezvous = (kind == BodyKind::Offer).then_some((lane, token));
        Some(outcome)
    }

    /// The peer's card has read the payload, or the rendezvous has ended otherwise.
    pub(in crate::protocol) fn rendezvous_ended(&mut self, id: SendId, result: Result<()>) {
        let send = &mut self.sends[id];
        let was_waiting = send.rendezvous.take().is_some();
        match result {
            // It was delivered, even if the peer's end was reported first.
            Ok(()) if was_waiting => {
                (send.phase, send.error) = (Phase::Ending, None);
                self.count_rendezvous(id, Method::Rails);
            }
            Ok(()) => {}
            Err(_) if send.phase != Phase::Offered => {}
            // The peer's failure ends the send, unless a `Finish` on its other connection is first.
            Err(error) if error.kind() == ErrorKind::PeerFailed => {}
            Err(error) => {
                // The peer may still name the send, so its connection cannot go on.
                if let Some(link) = self.peers[send.peer].link {
                    self.call_failed(link, error);
                }
            }
        }
        self.send_hold_ended(id, Ok(()));
    }
}
