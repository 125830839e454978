//! A message's turn. It goes eager if it is short and the peer's window has room, and otherwise as an
//! RTS. One that waits for a FIN then passes to the rendezvous.

use memlane_plugin_api::Outcome;

use super::{Entry, Outbox, QueuedId, STAGE_AHEAD, add};
use crate::inspect::Wait;
use crate::memory::buffer::host_bytes;
use crate::memory::copies::Flow;
use crate::memory::staging::Staged;
use crate::protocol::core::{
    Core, Fallback, Gated, Lanes, LinkId, Outgoing, PeerId, Turn, Waiter, charge,
};
use crate::protocol::eager;
use crate::protocol::rndv::{Body, Rndv, Rts};
use crate::protocol::survey::Sighting;
use crate::protocol::tag::offload;
use crate::wire::control::Fault;
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame, encode};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// Its stream has not let it go yet.
    Gated,
    Ready,
    /// The lane has so many of its bytes.
    Fragments(usize),
    /// It waits only for its hold.
    Ending,
}

pub(super) struct Queued {
    message: Outgoing,
    pub phase: Phase,
    /// Its copy to the host, or its last frame, is pending.
    is_held: bool,
    /// The payload of a small device message.
    staged: Option<Staged>,
    rts: Rts,
}

impl Queued {
    pub fn peer(&self) -> PeerId {
        self.message.peer
    }

    /// `first` is what holds up the first message to its peer, if this is that.
    pub fn sighting(&self, first: Option<Wait>) -> Option<Sighting<'_>> {
        self.message.sighting(match self.phase {
            Phase::Gated => Wait::Stream,
            Phase::Ready if self.is_held => Wait::Copy,
            // It was cancelled, or has failed, during its copy.
            Phase::Ending if self.message.error.is_some() => Wait::Copy,
            Phase::Ending => Wait::Lane,
            _ => first.unwrap_or(Wait::Turn),
        })
    }
}

/// How a message goes.
enum Choice {
    Frame(Envelope),
    Fragments,
    /// With `is_small`, only the window keeps it from being eager.
    Rts {
        envelope: Envelope,
        is_small: bool,
    },
}

/// `None` while it waits for the peer's answer to a request for credit.
fn choose(core: &mut Core, queued: &Queued) -> Option<Choice> {
    let message = &queued.message;
    let (peer, header) = (&core.peers[message.peer], message.header.len());
    let (mut envelope, size) = (message.envelope, header + message.buffer.length);
    // It may have to queue behind one that lacks its header, and so completes once it is handled.
    if envelope.class() == Class::Active && peer.rndv.withholds_headers() {
        envelope = envelope.with_fin(false);
    }
    let (ends, has_fin) = (&peer.route.thresholds, envelope.request_id().is_some());
    let is_cut = (ends.frame_end..ends.eager_end).contains(&size)
        && message.buffer.length > 1
        && message.buffer.is_plain()
        && matches!(envelope.class(), Class::Tagged | Class::Active)
        && !has_fin
        // A handle's memory needs no registration, and may be mapped.
        && (size < ends.whole_end || message.region.is_none());
    // A NIC's eager message has no place for a request id, so that must fit a request.
    let fits_nic = (peer.offload.invitation_for(&envelope))
        .is_none_or(|invitation| !has_fin || size <= invitation.max_body());
    let is_small = is_cut
        || size < ends.whole_end
            && fits_nic
            && (message.buffer.device().is_none() || queued.staged.is_some());
    let (may_be_eager, credit) = (is_small && !queued.rts.is_made(), peer.credits.left());
    let for_header = if header == 0 { 0 } else { charge(header) };
    let wanted = if may_be_eager {
        charge(size)
    } else {
        for_header
    };
    if credit < wanted && core.awaits_credit(message.peer) {
        return None;
    }
    if may_be_eager && credit >= wanted {
        return Some(if is_cut {
            Choice::Fragments
        } else {
            Choice::Frame(envelope)
        });
    }
    if credit < for_header {
        envelope.withhold_header(header);
    }
    let envelope = envelope.with_fin(false).with_kind(BodyKind::Rts);
    Some(Choice::Rts { envelope, is_small })
}

impl Outbox {
    /// Sends a message to a peer that has not failed, now or in its turn.
    /// It is made in its place.
    #[inline]
    pub fn send(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        rndv: &mut Rndv,
        make: impl FnOnce(&mut Core) -> Outgoing,
    ) -> QueuedId {
        let id = self.messages.insert_with(|| Queued {
            message: make(core),
            phase: Phase::Ready,
            is_held: false,
            staged: None,
            rts: Rts::default(),
        });
        self.push_or_queue(core, lanes, rndv, id);
        id
    }

    fn push_or_queue(&mut self, core: &mut Core, lanes: &mut Lanes, rndv: &mut Rndv, id: QueuedId) {
        let queued = &mut self.messages[id];
        let peer = queued.peer();
        if queued.message.buffer.waits_for_stream() {
            queued.phase = Phase::Gated;
            core.tasks.gate(Gated::Queued(id));
        }
        let link = (core.peers[peer].route.link).filter(|_| core.peers[peer].is_clear());
        if link.is_none_or(|link| self.push_message(core, lanes, rndv, id, link) != Turn::Sent) {
            add(core, peer, Entry::Message(id));
            if core.peers[peer].outbox.entries.len() <= STAGE_AHEAD {
                self.stage(core, id);
            }
        }
    }

    /// Whether the message no longer waits for its stream.
    pub fn poll_gated(&mut self, core: &mut Core, id: QueuedId) -> bool {
        let queued = self.messages.get_mut(id);
        let Some(queued) = queued.filter(|queued| queued.phase == Phase::Gated) else {
            return true;
        };
        match queued.message.buffer.poll_ready() {
            Ok(false) => return false,
            ready => queued.message.note(ready.map(drop)),
        }
        queued.phase = Phase::Ready;
        core.wake_peer(queued.peer());
        true
    }

    /// Starts to copy a small device message to the host, unless that is done or not needed.
    pub(super) fn stage(&mut self, core: &mut Core, id: QueuedId) {
        let Some(queued) = self.messages.get_mut(id) else {
            return;
        };
        let (message, length) = (&queued.message, queued.message.buffer.length);
        let Some(device) = message.buffer.device().filter(|device| device.can_stage) else {
            return;
        };
        let peer = &core.peers[message.peer];
        let may_be_mapped = peer.same_node
            && message.buffer.is_contiguous()
            && device.may_export()
            && !core.regions.guards(device);
        let whole_end = peer.route.thresholds.whole_end;
        if queued.phase != Phase::Ready
            || queued.staged.is_some()
            || message.error.is_some()
            || message.header.len() + length >= whole_end
            || length >= core.devices.eager_end(whole_end, may_be_mapped)
        {
            return;
        }
        match core.copies.staging.take(device, length) {
            Ok(staged) => {
                let (buffer, waiter) = (&message.buffer, Waiter::Queued(id));
                // SAFETY: the hold keeps the message, and so both buffers, until the copy ends.
                unsafe { core.copy(buffer, 0..length, Flow::ToHost.at(staged.address), waiter) };
                (queued.staged, queued.is_held) = (Some(staged), true);
            }
            Err(error) => queued.message.error = Some(error),
        }
    }

    /// Sends what the lane takes of a message that is first in line.
    pub(super) fn push_message(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        rndv: &mut Rndv,
        id: QueuedId,
        link: LinkId,
    ) -> Turn {
        if self.messages[id].message.buffer.device().is_some() {
            self.stage(core, id);
        }
        let (queued, waiter) = (&mut self.messages[id], Waiter::Queued(id));
        let choice = match queued.phase {
            _ if core.links[link].is_broken => return Turn::Blocked,
            Phase::Fragments(_) => Some(Choice::Fragments),
            Phase::Ready if queued.is_held => None,
            Phase::Ready if queued.message.error.is_some() => {
                Some(Choice::Frame(queued.message.envelope))
            }
            Phase::Ready => choose(core, queued),
            Phase::Gated | Phase::Ending => None,
        };
        let (outcome, is_passed_on) = match choice {
            None => return Turn::Idle,
            Some(Choice::Frame(envelope)) => queued.push_frame(core, lanes, rndv, envelope, waiter),
            Some(Choice::Fragments) => (queued.push_fragments(core, lanes, link, waiter), false),
            Some(Choice::Rts { envelope, is_small }) => {
                let (message, body) = (&mut queued.message, Body::Rts { is_small });
                let outcome = rndv.send(core, lanes, message, envelope, body, &mut queued.rts);
                if is_small && outcome != Outcome::Busy {
                    core.counts.fall_back(Fallback::Window);
                }
                (outcome, true)
            }
        };
        if outcome == Outcome::Busy {
            return Turn::Blocked;
        }
        core.copies.staging.give_back(queued.staged.take());
        if is_passed_on {
            self.messages.delete(id);
        } else {
            (queued.phase, queued.is_held) = (Phase::Ending, outcome == Outcome::Pending);
            self.settle(core, lanes, id);
        }
        Turn::Sent
    }

    pub fn hold_ended(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: QueuedId,
        result: Result<()>,
    ) {
        let queued = &mut self.messages[id];
        queued.is_held = false;
        queued.message.note(result);
        if queued.phase == Phase::Ready {
            core.wake_peer(queued.peer());
        }
        self.settle(core, lanes, id);
    }

    pub(super) fn abandon(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: QueuedId,
        cause: Error,
    ) {
        let queued = &mut self.messages[id];
        queued.phase = Phase::Ending;
        queued.message.note(Err(cause));
        self.settle(core, lanes, id);
    }

    /// Ends the message if nothing is left of it.
    fn settle(&mut self, core: &mut Core, lanes: &mut Lanes, id: QueuedId) {
        let queued = &mut self.messages[id];
        if queued.phase == Phase::Ending && !queued.is_held {
            core.copies.staging.give_back(queued.staged.take());
            queued.rts.end(lanes);
            core.end_outgoing(&mut queued.message);
            self.messages.delete(id);
        }
    }
}

impl Queued {
    /// Sends the payload as one frame, or else why it cannot be read. Also says whether the message has
    /// passed to the rendezvous.
    fn push_frame(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        rndv: &mut Rndv,
        envelope: Envelope,
        waiter: Waiter,
    ) -> (Outcome, bool) {
        let (message, mut scratch) = (&mut self.message, std::mem::take(&mut core.scratch));
        let (peer, header, length) = (message.peer, message.header.len(), message.buffer.length);
        let payload = match (&message.error, &self.staged) {
            (Some(error), _) => Err(error.clone()),
            // SAFETY: the message keeps its staged copy valid.
            (None, Some(staged)) => Ok(unsafe { host_bytes(staged.address, length) }),
            // SAFETY: the message keeps its buffer valid, and without a staged copy that is on the host.
            (None, None) => unsafe { message.buffer.range(0, length, &mut scratch) },
        };
        let sent = match payload {
            Ok(body) if envelope.request_id().is_some() || offload::would_lend(core, message) => {
                let body = Body::Payload(body);
                (
                    rndv.send(core, lanes, message, envelope, body, &mut self.rts),
                    true,
                )
            }
            Ok(body) => {
                let frame = MessageFrame {
                    envelope,
                    header: &message.header,
                    body,
                };
                (eager::send(core, lanes, peer, &frame, waiter), false)
            }
            Err(error) => {
                encode(&Fault::from(&error), &mut scratch);
                message.error = Some(error);
                let frame = MessageFrame {
                    envelope: envelope.with_request_id(None).with_kind(BodyKind::Lost),
                    header: &message.header,
                    body: &scratch,
                };
                (eager::send(core, lanes, peer, &frame, waiter), false)
            }
        };
        if sent.0 != Outcome::Busy && message.error.is_none() {
            eager::count_sent(core, peer, header, length);
        }
        core.scratch = scratch;
        sent
    }

    fn push_fragments(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        link: LinkId,
        waiter: Waiter,
    ) -> Outcome {
        let mut sent = match self.phase {
            Phase::Fragments(sent) => sent,
            _ => 0,
        };
        let outcome = eager::send_fragments(core, lanes, link, &self.message, &mut sent, waiter);
        if sent > 0 {
            self.phase = Phase::Fragments(sent);
        }
        outcome
    }
}
