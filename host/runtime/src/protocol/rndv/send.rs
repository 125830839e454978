//! The sender's side: a message from the moment that its envelope leaves until its FIN has come.

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use memlane_plugin_api::{Outcome, Token};
use smallvec::SmallVec;

use super::plan::SMALLEST_STRIPE;
use super::{Rndv, SendId, write};
use crate::inspect::Wait;
use crate::protocol::core::{
    Core, Lanes, Outgoing, PeerId, Registered, Waiter, violation, window_charge,
};
use crate::protocol::survey::Visitor;
use crate::protocol::tag::offload;
use crate::protocol::{eager, wireup};
use crate::wire::control::{Control, Fault, Method};
use crate::wire::frame::{Envelope, MAX_PREFIX, MessageFrame};
use crate::wire::key::RemoteBuffer;
use crate::{Error, ErrorKind, Result};

pub(super) struct Send {
    pub message: Outgoing,
    pub awaits_fin: bool,
    pub holds: usize,
    /// The bytes that this side has written into the peer's memory, and has counted.
    pub written: usize,
    /// It counts in its peer's `withheld`.
    withholds_header: bool,
    /// Only the window kept it from being eager.
    is_small: bool,
    rts: Rts,
    /// The lane and token of a rendezvous that waits for the peer's NIC.
    nic_read: Option<(usize, Token)>,
}

/// What was made for an RTS. It is kept while the lane is busy, and must end in `end`.
#[derive(Default)]
pub struct Rts {
    encoded: Vec<u8>,
    registered: SmallVec<[Registered; 1]>,
}

/// What follows the envelope.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    Payload(&'a [u8]),
    /// With `is_small`, the payload is not worth a registration.
    Rts {
        is_small: bool,
    },
}

impl Rts {
    pub fn is_made(&self) -> bool {
        !self.encoded.is_empty()
    }

    pub fn end(&mut self, lanes: &mut Lanes) {
        while let Some(registered) = self.registered.pop() {
            registered.end(lanes);
        }
    }

    /// Opens the message's buffer to the peer in every way that pays, and writes those to `out`.
    fn make(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        message: &Outgoing,
        is_small: bool,
        out: &mut Vec<u8>,
    ) {
        let (peer, buffer, region) = (&core.peers[message.peer], &message.buffer, message.region);
        let room = match peer.offload.invitation_for(&message.envelope) {
            Some(invitation) => invitation.max_body(),
            None => peer.route.thresholds.max_frame - MAX_PREFIX - message.header.len(),
        };
        if (1..=room).contains(&self.encoded.len()) {
            return out.clone_from(&self.encoded);
        }
        let (device, length) = (buffer.device(), buffer.length as u64);
        let writer = (peer.same_node && !is_small).then(|| write::writer_for(core, message));
        let writer = writer.flatten();
        if is_small || !buffer.is_contiguous() || buffer.is_empty() {
            return RemoteBuffer::encode_from((0, length), [], (None, writer), out);
        }
        let share = (peer.same_node).then(|| core.share(message.peer, region, device));
        let (share, first) = (share.flatten(), self.registered.len());
        let rails = wireup::rails_near(core, message.peer, device, |_| true);
        for (known, rail) in (0..).zip(rails.iter().take(RemoteBuffer::keys_that_fit(room))) {
            // Each further registration has to pay for itself with its share of the message.
            let (lane, share) = (rail.lane, length / (known + 1));
            let pays = device.is_some()
                || core.lane_info[lane].registering_pays(share)
                || !core.rts_registers(region);
            let is_used = known == 0 || share >= SMALLEST_STRIPE as u64;
            let (range, access) = ((buffer, length), ACCESS_REMOTE_READ);
            // SAFETY: it is ended before the message is.
            let made = unsafe {
                match is_used.then(|| core.kept_host_key(lanes, lane, range, region, access)) {
                    Some(Some(kept)) => Some(kept),
                    _ if pays => core.register_unkept(lanes, lane, range, region, access),
                    _ => break,
                }
            };
            if let Some(registered) = made {
                self.registered.push(registered);
            }
        }
        let keys = self.registered[first..].iter();
        RemoteBuffer::encode_from(
            (buffer.address, length),
            keys.map(|made| (made.lane as u16, &made.registration.key[..])),
            (share.as_deref(), writer),
            out,
        );
    }
}

/// Sends the envelope, and what `body` says.
fn transmit(
    core: &mut Core,
    lanes: &mut Lanes,
    message: &Outgoing,
    (envelope, body): (Envelope, Body<'_>),
    rts: &mut Rts,
    waiter: Waiter,
) -> Outcome {
    let header = match envelope.withheld_header() {
        Some(_) => &[],
        None => &message.header[..],
    };
    let frame = |body| MessageFrame {
        envelope,
        header,
        body,
    };
    let is_small = match body {
        Body::Payload(bytes) => {
            return eager::send(core, lanes, message.peer, &frame(bytes), waiter);
        }
        Body::Rts { is_small } => is_small,
    };
    let mut scratch = std::mem::take(&mut core.scratch);
    rts.make(core, lanes, message, is_small, &mut scratch);
    let frame = MessageFrame {
        envelope,
        header,
        body: &scratch,
    };
    let outcome = eager::send(core, lanes, message.peer, &frame, waiter);
    match outcome {
        Outcome::Busy => rts.encoded.clone_from(&scratch),
        _ => (core.peers[message.peer].credits).spend(window_charge(&frame)),
    }
    core.scratch = scratch;
    outcome
}

impl Rndv {
    /// Sends a message that outlasts its envelope. Unless the lane is busy, this takes `message` and
    /// `rts` over.
    pub fn send(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        message: &mut Outgoing,
        envelope: Envelope,
        body: Body<'_>,
        rts: &mut Rts,
    ) -> Outcome {
        let (peer, awaits_fin) = (message.peer, envelope.request_id().is_some());
        let withholds_header = envelope.withheld_header().is_some();
        let is_small = matches!(body, Body::Rts { is_small: true });
        let mut outcome = Outcome::Busy;
        let inserted = self.sends.try_insert_with_key(|id| {
            let envelope = envelope.with_request_id(awaits_fin.then_some(id.to_raw()));
            let lent = (core.peers[peer].offload.is_invited() && !rts.is_made())
                .then(|| offload::lend(core, lanes, message, &envelope, id));
            let mut nic_read = None;
            if let Some(lent) = lent.flatten() {
                nic_read = awaits_fin.then_some((lent.registered.lane, lent.token));
                rts.registered.push(lent.registered);
                outcome = lent.outcome;
            } else {
                outcome = transmit(
                    core,
                    lanes,
                    message,
                    (envelope, body),
                    rts,
                    Waiter::Send(id),
                );
            }
            if outcome == Outcome::Busy {
                return Err(());
            }
            Ok(Send {
                message: message.take(),
                awaits_fin,
                holds: usize::from(outcome == Outcome::Pending),
                written: 0,
                withholds_header,
                is_small,
                rts: std::mem::take(rts),
                nic_read,
            })
        });
        if let Ok(id) = inserted {
            let peer = &mut core.peers[peer];
            peer.rndv.sends.push(id, |id| self.sends.contains_key(id));
            peer.rndv.withheld += usize::from(withholds_header);
            peer.set_clear(peer.is_clear() && !withholds_header);
            self.held_by_windows += usize::from(is_small);
            self.settle_send(core, lanes, id);
        }
        outcome
    }

    pub fn visit_sends<'a>(&'a self, visit: Visitor<'a, '_>) {
        let sighting = |send: &'a Send| {
            send.message.sighting(match send.awaits_fin {
                false => Wait::Lane,
                true if send.is_small => Wait::Window,
                true => Wait::Receive,
            })
        };
        self.sends.values().filter_map(sighting).for_each(visit);
    }

    /// The send that a frame from `peer` names, which must be waiting for it.
    pub(super) fn named_send(&mut self, peer: PeerId, id: u64) -> Result<(SendId, &mut Send)> {
        let id = SendId::from_raw(id);
        (self.sends.get_mut(id))
            .filter(|send| send.message.peer == peer && send.awaits_fin)
            .map(|send| (id, send))
            .ok_or_else(|| violation("it named a send that does not wait for it"))
    }

    pub fn fin_arrived(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        (peer, request_id): (PeerId, u64),
        result: std::result::Result<Method, Fault>,
    ) -> Result<()> {
        let (id, send) = self.named_send(peer, request_id)?;
        send.awaits_fin = false;
        match result {
            Ok(Method::Eager) => {}
            Ok(method) => send.count(core, method),
            Err(fault) => send.message.note(Err(fault.into())),
        }
        if let Some((lane, token)) = send.nic_read.take() {
            lanes[lane].cancel_rendezvous(token);
        }
        self.settle_send(core, lanes, id);
        Ok(())
    }

    pub fn header_asked(&mut self, core: &mut Core, peer: PeerId, request_id: u64) -> Result<()> {
        let (_, send) = self.named_send(peer, request_id)?;
        send.stop_withholding(core);
        let header = send.message.header.clone();
        core.queue_control(peer, Control::Header { request_id, header }, Waiter::Nobody);
        Ok(())
    }

    /// The peer's NIC has read the payload, or its rendezvous has ended otherwise.
    pub fn nic_read_ended(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: SendId,
        result: Result<()>,
    ) {
        let send = &mut self.sends[id];
        let was_waiting = send.nic_read.take().is_some();
        match result {
            // It was delivered, even if the peer's end was reported first.
            Ok(()) if was_waiting => {
                (send.awaits_fin, send.message.error) = (false, None);
                send.count(core, Method::Rails);
            }
            Ok(()) => {}
            Err(_) if !send.awaits_fin => {}
            // The peer's failure ends the send, unless a FIN on its other connection is first.
            Err(error) if error.kind() == ErrorKind::PeerFailed => {}
            Err(error) => {
                // The peer may still name the send, so its connection cannot go on.
                if let Some(link) = core.peers[send.message.peer].route.link {
                    core.call_failed(link, error);
                }
            }
        }
        self.send_hold_ended(core, lanes, id, Ok(()));
    }

    pub fn send_hold_ended(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: SendId,
        result: Result<()>,
    ) {
        let send = &mut self.sends[id];
        send.holds -= 1;
        send.message.note(result);
        self.settle_send(core, lanes, id);
    }

    /// Ends the send if nothing is left of it.
    fn settle_send(&mut self, core: &mut Core, lanes: &mut Lanes, id: SendId) {
        let send = &mut self.sends[id];
        if !send.awaits_fin && send.holds == 0 {
            self.held_by_windows -= usize::from(send.is_small);
            send.stop_withholding(core);
            let is_revoked = send.message.error.is_some() && !send.rts.registered.is_empty();
            send.rts.end(lanes);
            if is_revoked {
                core.forget_host_keys(lanes);
            }
            core.end_outgoing(&mut send.message);
            self.sends.delete(id);
        }
    }

    pub(super) fn fail_sends(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        peer: PeerId,
        cause: &Error,
    ) {
        for id in core.peers[peer].rndv.sends.take() {
            if let Some(send) = self.sends.get_mut(id).filter(|send| send.awaits_fin) {
                send.awaits_fin = false;
                send.message.note(Err(cause.clone()));
                self.settle_send(core, lanes, id);
            }
        }
    }
}

impl Send {
    fn stop_withholding(&mut self, core: &mut Core) {
        if std::mem::take(&mut self.withholds_header) {
            core.peers[self.message.peer].rndv.withheld -= 1;
            core.wake_peer(self.message.peer);
        }
    }

    fn count(&self, core: &mut Core, method: Method) {
        let (buffer, rails) = (&self.message.buffer, &self.rts.registered);
        let (counts, length) = (&mut core.counts, buffer.length);
        counts.sent[method as usize].add(length);
        let sent = &mut core.peers[self.message.peer].credits.uncharged[0];
        *sent = sent.wrapping_add(length as u64);
        let length = length.saturating_sub(self.written);
        match (
            method,
            buffer.device().and_then(|device| device.sharing.as_ref()),
        ) {
            (Method::Mapped, Some(sharing)) => counts.add_to_named_lane(sharing.lane(), length),
            (Method::Rails, _) if !rails.is_empty() => {
                (rails.iter()).for_each(|rail| counts.add_to_lane(rail.lane, length / rails.len()))
            }
            _ => counts.add_to_lane(core.peers[self.message.peer].route.lane, length),
        }
    }
}
