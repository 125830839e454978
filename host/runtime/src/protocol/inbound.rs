//! The lanes' callbacks. Everything here runs inside a lane's `progress`, so it only copies what
//! is borrowed, matches in the order of arrival, and leaves the rest to tasks.

use memlane_plugin_api::{Connection, Cookie, Token};
use slotmap::{Key, KeyData};

use super::arrival::Arrival;
use super::engine::{Engine, Notice, Task, Waiter};
use super::peer::{Endpoint, Link, LinkId, PeerId, charge, violation};
use super::requests::Completion;
use crate::plugin::transport::Events;
use crate::route::Path;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{BodyKind, Class, Envelope, Frame, MessageFrame, parse_read};
use crate::wire::key::Offer;
use crate::{Error, Result};

#[inline(always)]
pub(super) fn completion(peer: PeerId, envelope: &Envelope, length: usize) -> Completion {
    let (tag, immediate) = if envelope.class == Class::Tagged {
        (envelope.word, envelope.extra)
    } else {
        (0, None)
    };
    Completion {
        length,
        tag,
        source: Some(Endpoint(peer)),
        immediate,
        value: 0,
    }
}

#[inline(never)]
fn offered_length(frame: &MessageFrame<'_>) -> Result<usize> {
    let plain = frame
        .envelope
        .ticket
        .and_then(|_| Offer::decode_plain(frame.body));
    let length = plain
        .map(|offer| offer.length)
        .or_else(|| Some(frame.offer()?.length));
    Ok(length.ok_or_else(|| violation("a malformed offer"))? as usize)
}

impl Events for Engine {
    fn accepted(&mut self, connection: Connection) -> Cookie {
        let path = Path {
            lane: self.polled_lane,
            entry: 0,
        };
        self.busy_lanes |= 1 << path.lane;
        let link = Link::new(None, path, connection, false, Vec::new());
        Cookie(self.links.insert(link).data().as_ffi())
    }

    #[inline(always)]
    fn common_message(&mut self, cookie: Cookie, bytes: &[u8]) -> bool {
        self.small_arrived(KeyData::from_ffi(cookie.0).into(), bytes)
            .is_some()
    }

    #[inline(always)]
    fn message(&mut self, cookie: Cookie, bytes: &[u8]) {
        let id = LinkId::from(KeyData::from_ffi(cookie.0));
        let Some(link) = self.links.get(id).filter(|link| !link.distrusted) else {
            return;
        };
        let result = match link.direct_from {
            Some(peer) => self.direct_frame_arrived(id, peer, bytes),
            None => self.frame_arrived(id, bytes),
        };
        if let Err(error) = result {
            self.distrust(id, error);
        }
    }

    fn completed(&mut self, token: Token, result: Result<u64>) {
        match self.tokens.remove(KeyData::from_ffi(token.0).into()) {
            Some((_, waiter @ Waiter::Request(..))) => self.resume(waiter, result.map(drop)),
            Some((_, waiter)) => {
                if let (Waiter::NicAtomic(id), Ok(old)) = (waiter, &result) {
                    self.nic_atomics.set_old_value(id, *old);
                }
                self.tasks.push_back(Task::Ended(waiter, result.map(drop)));
            }
            None => {}
        }
    }

    fn failed(&mut self, cookie: Cookie, error: Error) {
        self.tasks
            .push_back(Task::LinkFailed(KeyData::from_ffi(cookie.0).into(), error));
    }
}

impl Engine {
    /// Ends a connection on which something malformed came, and ignores what follows on it.
    #[cold]
    pub(super) fn distrust(&mut self, id: LinkId, error: Error) {
        let link = &mut self.links[id];
        link.broken = true;
        link.heard |= link.peer.is_some() && link.envelopes;
        (link.distrusted, link.direct_from) = (true, None);
        self.tasks.push_back(Task::LinkFailed(id, error));
    }

    /// `frame_arrived`, compiled apart for the most common shapes of frame.
    #[inline(always)]
    fn direct_frame_arrived(&mut self, id: LinkId, peer: PeerId, bytes: &[u8]) -> Result<()> {
        if let Some(frame) = MessageFrame::parse_small(bytes, Class::Active) {
            let length = self.checked_length(peer, &frame)?;
            let arrival = self.keep_checked(peer, &frame, length);
            self.notices.push_back(Notice::Active(arrival));
            Ok(())
        } else if let Some(frame) = MessageFrame::parse_small(bytes, Class::Tagged) {
            self.tagged_arrived(peer, &frame)
        } else if let Some(ticket) = parse_read(bytes) {
            self.tasks.push_back(Task::Read(peer, ticket));
            Ok(())
        } else if self.offer_arrived(peer, bytes).is_some() {
            Ok(())
        } else {
            self.frame_arrived(id, bytes)
        }
    }

    #[inline(never)]
    fn frame_arrived(&mut self, id: LinkId, bytes: &[u8]) -> Result<()> {
        let link = &mut self.links[id];
        let peer = link.peer.filter(|_| link.envelopes);
        let (Some(peer), Some(frame)) = (peer, MessageFrame::parse(bytes)) else {
            return self.other_frame_arrived(id, peer, bytes);
        };
        if link.direct_from.is_none() {
            (link.heard, link.direct_from) = (true, (!self.offload.is_on).then_some(peer));
            if self.offload.is_on && frame.envelope.class == Class::Tagged {
                return self.passed_the_card(peer, &frame);
            }
        }
        match frame.envelope.class {
            Class::Tagged => self.tagged_arrived(peer, &frame),
            Class::Put => self.put_arrived(peer, &frame),
            Class::Reply => self.reply_arrived(peer, &frame),
            Class::Active => self
                .keep(peer, &frame)
                .map(|arrival| self.notices.push_back(Notice::Active(arrival))),
        }
    }

    fn other_frame_arrived(
        &mut self,
        id: LinkId,
        peer: Option<PeerId>,
        bytes: &[u8],
    ) -> Result<()> {
        let frame = Frame::parse(bytes)
            .ok_or_else(|| violation("a malformed frame, or one of another wire version"))?;
        let link = &mut self.links[id];
        link.heard |= peer.is_some();
        match (frame, peer) {
            (Frame::Hello { last, bytes }, _) => return self.hello_arrived(id, last, bytes),
            (Frame::Data { part, bytes }, Some(peer)) => {
                return self.data_arrived(peer, part, bytes);
            }
            (Frame::Control(Control::Credit(credit)), Some(peer)) => {
                self.peers[peer].credit = self.peers[peer].credit.saturating_add(credit)
            }
            (Frame::Control(control), Some(peer)) => {
                self.tasks.push_back(Task::Control(peer, control))
            }
            (_, None) => return Err(violation("a frame on a connection that may not carry it")),
        }
        Ok(())
    }

    /// Carries out a control frame. This is a task, not a callback.
    pub(super) fn obey(&mut self, peer: PeerId, control: Control) {
        if self
            .peers
            .get(peer)
            .is_none_or(|peer| matches!(peer.health, super::peer::Health::Failed(_)))
        {
            return;
        }
        let result = match control {
            Control::Credit(_) => Ok(()),
            Control::Finish { ticket, result } => self.finished(peer, ticket, result),
            Control::Pull {
                ticket,
                part,
                offset,
                length,
            } => self.pulled(peer, ticket, part, offset, length),
            Control::Abort { part, fault } => self.part_aborted(peer, part, fault),
            Control::Get {
                request,
                region,
                address,
                length,
            } => self.get_asked(peer, request, region, address, length),
            Control::Atomic(atomic) => self.atomic_asked(peer, atomic),
            Control::Pushed {
                region,
                address,
                length,
                signal,
            } => self.push_ended(peer, (region, address, length), signal),
            Control::Fetched { request, result } => self.fetched(peer, request, result),
            Control::Flush => self.flush_asked(peer),
            Control::Offload(step) => self.offload_step(peer, step),
            Control::Flushed(fault) => self.flushed(peer, fault),
        };
        if let Err(error) = result {
            let cause = format!("peer {} failed: {error}", self.peers[peer].address.name());
            self.fail_peer(peer, Error::new(error.kind(), cause));
        }
    }

    /// The length of a message's payload, if the message is in order.
    #[inline(always)]
    pub(super) fn checked_length(&self, id: PeerId, frame: &MessageFrame<'_>) -> Result<usize> {
        let size = frame.header.len() + frame.body.len();
        match frame.kind {
            BodyKind::Eager if self.peers[id].held + charge(size) > self.limits.window => {
                Err(violation("it sent more than its window allows"))
            }
            BodyKind::Eager => Ok(frame.body.len()),
            BodyKind::Offer => offered_length(frame),
            BodyKind::Lost => Ok(0),
        }
    }

    /// Checks a message and copies it off the lane. It must end in `discard`.
    pub(super) fn keep(&mut self, id: PeerId, frame: &MessageFrame<'_>) -> Result<Arrival> {
        let length = self.checked_length(id, frame)?;
        Ok(self.keep_checked(id, frame, length))
    }

    #[inline(always)]
    pub(super) fn keep_checked(
        &mut self,
        id: PeerId,
        frame: &MessageFrame<'_>,
        length: usize,
    ) -> Arrival {
        let size = frame.header.len() + frame.body.len();
        if frame.kind == BodyKind::Eager {
            self.peers[id].held += charge(size);
        }
        self.spares.copy(id, frame, length)
    }

    /// Frees an arrival, and its part of the window.
    #[inline(always)]
    pub(super) fn discard(&mut self, arrival: Arrival) {
        if arrival.kind == BodyKind::Eager {
            self.tally.received[Method::Eager as usize].add(arrival.length);
        }
        self.free(arrival);
    }

    #[inline(always)]
    fn free(&mut self, arrival: Arrival) {
        if arrival.kind == BodyKind::Eager {
            let charged = charge(arrival.size());
            self.reopen_window(arrival.peer, charged, charged);
        }
        self.spares.give_back(arrival);
    }

    /// Releases an active message after its handler. Freeing the last one waits for `free_handled`,
    /// since the application may be about to answer it.
    #[inline(always)]
    pub fn release_handled(&mut self, arrival: Arrival) {
        if arrival.kind != BodyKind::Eager || arrival.envelope.ticket.is_some() {
            return self.release(arrival);
        }
        self.tally.received[Method::Eager as usize].add(arrival.length);
        self.free_handled();
        self.handled = Some(arrival);
    }

    #[inline(always)]
    pub fn free_handled(&mut self) {
        #[inline(never)]
        fn free(engine: &mut Engine, arrival: Arrival) {
            engine.free(arrival);
        }
        if let Some(arrival) = self.handled.take() {
            free(self, arrival);
        }
    }

    /// Counts an eager message whose bytes are no longer held.
    #[inline(always)]
    pub(super) fn consumed(&mut self, id: PeerId, header: usize, payload: usize) {
        self.tally.received[Method::Eager as usize].add(payload);
        self.reopen_window(id, charge(header + payload), 0);
    }

    #[inline(always)]
    fn reopen_window(&mut self, id: PeerId, charged: u64, held: u64) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        (peer.owed, peer.held) = (peer.owed + charged, peer.held - held);
        if peer.owed >= self.limits.credit_step() {
            self.return_credit(id);
        }
    }

    #[cold]
    pub(super) fn return_credit(&mut self, id: PeerId) {
        let credit = std::mem::take(&mut self.peers[id].owed);
        self.queue_control(id, Control::Credit(credit), Waiter::Nobody);
    }
}
