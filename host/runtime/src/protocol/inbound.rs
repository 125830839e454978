//! The lanes' callbacks. Everything here runs inside a lane's `progress`, so it only copies what
//! is borrowed, matches in the order of arrival, and leaves the rest to tasks.

use memlane_plugin_api::{Connection, Cookie, Token};
use slotmap::{Key, KeyData};

use super::arrival::Arrival;
use super::budget::window_charge;
use super::closing::Ending;
use super::engine::{Engine, Notice, Task, Waiter};
use super::peer::{Endpoint, Link, LinkId, PeerId, charge, violation};
use super::requests::Completion;
use crate::plugin::transport::Events;
use crate::route::Path;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{
    BodyKind, Class, Envelope, Frame, GOODBYE_FRAME, MAX_HEADER, MessageFrame, parse_read,
};
use crate::wire::key::Offer;
use crate::{Error, ErrorKind, Result};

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
        // The lane may have more.
        (self.has_accepted, self.wants_housekeeping) = (true, true);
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
            self.active_arrived(peer, &frame)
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
        let link = &self.links[id];
        let peer = link.peer.filter(|_| link.envelopes);
        if let Some(peer) =
            peer.filter(|&peer| link.direct_from.is_none() && self.is_diverted(peer))
            && bytes != GOODBYE_FRAME
        {
            self.links[id].heard = true;
            return self.diverted_frame_arrived(peer, bytes);
        }
        let link = &mut self.links[id];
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
            Class::Active => self.active_arrived(peer, &frame),
        }
    }

    #[cold]
    fn diverted_frame_arrived(&mut self, peer: PeerId, bytes: &[u8]) -> Result<()> {
        match &mut self.peers[peer].backlog {
            Some(backlog) => backlog.frames.push(bytes.into()),
            None => return self.late_frame_arrived(peer, bytes),
        }
        Ok(())
    }

    /// Takes a frame from a peer that can no longer be answered. Only a message that needs no answer
    /// can have completed at its sender, so the rest is dropped.
    pub(super) fn late_frame_arrived(&mut self, peer: PeerId, bytes: &[u8]) -> Result<()> {
        let Some(frame) = MessageFrame::parse(bytes) else {
            return match Frame::parse(bytes) {
                Some(Frame::Control(Control::Start { after, credit })) => {
                    self.start_arrived(peer, after, credit)
                }
                _ => Ok(()),
            };
        };
        match frame.envelope.class {
            _ if frame.kind != BodyKind::Eager || frame.envelope.ticket.is_some() => Ok(()),
            Class::Tagged if self.offload.is_on => self.passed_the_card(peer, &frame),
            Class::Tagged => self.tagged_arrived(peer, &frame),
            Class::Active => self.active_arrived(peer, &frame),
            Class::Put | Class::Reply => Ok(()),
        }
    }

    #[inline(always)]
    fn active_arrived(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let length = self.checked_length(peer, frame)?;
        let arrival = self.keep_checked(peer, frame, length);
        self.notices.push_back(Notice::Active(arrival));
        Ok(())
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
        link.heard |= peer.is_some() && !matches!(frame, Frame::Goodbye);
        match (frame, peer) {
            (Frame::Goodbye, _) => {
                let cause = Error::new(ErrorKind::PeerFailed, "it has disconnected");
                self.tasks.push_back(Task::LinkFailed(id, cause));
            }
            (Frame::Control(Control::Start { after, credit }), Some(peer)) => {
                link.direct_from = None;
                return self.start_arrived(peer, after, credit);
            }
            (Frame::Hello { last, bytes }, _) => return self.hello_arrived(id, last, bytes),
            (Frame::Data { part, bytes }, Some(peer)) => {
                return self.data_arrived(peer, part, bytes);
            }
            (Frame::Control(Control::Credit(credit)), Some(peer)) => {
                self.credit_arrived(peer, Some(credit))
            }
            (Frame::Control(Control::NoCredit), Some(peer)) => self.credit_arrived(peer, None),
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
            Control::Start { .. } | Control::Credit(_) | Control::NoCredit => Ok(()),
            Control::AskCredit => self.credit_asked(peer),
            Control::AskHeader { ticket } => self.header_asked(peer, ticket),
            Control::Header { ticket, header } => self.header_arrived(peer, ticket, &header),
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
            self.fail_peer(peer, Error::new(error.kind(), cause), Ending::Disconnect);
        }
    }

    /// The length of a message's payload, if the message is in order.
    #[inline(always)]
    pub(super) fn checked_length(&self, id: PeerId, frame: &MessageFrame<'_>) -> Result<usize> {
        let (peer, charged) = (&self.peers[id], window_charge(frame));
        match frame.kind {
            _ if peer.held + charged > peer.window => {
                Err(violation("it sent more than its window allows"))
            }
            _ if (frame.envelope.withheld_header()).is_some_and(|length| {
                frame.kind != BodyKind::Offer || !(1..=MAX_HEADER as u64).contains(&length)
            }) =>
            {
                Err(violation("it withheld a header that it cannot have"))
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
        self.budget.held += charge(frame.header.len() + frame.body.len());
        if let Some(peer) = self.peers.get_mut(id) {
            peer.held += window_charge(frame);
        }
        self.copy_arrival(id, frame, length)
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
        self.budget.held -= charge(arrival.size());
        let charged = match arrival.kind {
            BodyKind::Eager => charge(arrival.size()),
            _ => window_charge(&arrival.frame()),
        };
        if charged != 0 {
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
}
