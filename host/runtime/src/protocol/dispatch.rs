//! The way from a lane's event to its protocol. A callback only copies what is borrowed, and matches in
//! the order of arrival. Whatever needs a lane becomes a task.

use std::any::Any;

use memlane_plugin_api::{Connection, Cookie, Token};

use super::core::{LinkId, Notice, PeerId, Runner, Task, Waiter, violation};
use super::engine::{Engine, View};
use super::wireup::{self, Ending, Heard};
use super::{am, eager, rma};
use crate::plugin::port::Pulled;
use crate::plugin::transport::Events;
use crate::wire::control::Control;
use crate::wire::frame::{BodyKind, Class, Envelope, Frame, MessageFrame, PREFIX, SelfContained};
use crate::{Error, Result};

impl Events for View {
    fn accepted(&mut self, connection: Connection) -> Cookie {
        Cookie(self.wireup.accepted(&mut self.core, connection).to_raw())
    }

    #[inline(always)]
    fn message(&mut self, cookie: Cookie, bytes: &[u8]) {
        if !self.try_dispatch(cookie, bytes, &mut ()) {
            self.dispatch(cookie, bytes);
        }
    }

    #[inline(always)]
    fn completed(&mut self, token: Token, result: Result<u64>) {
        let waiter = match (self.core.tokens.take(token), &result) {
            (Some(Waiter::Frame(peer, request)), Ok(_)) => {
                return self.core.frame_ended(peer, request, Ok(()));
            }
            (Some(Waiter::NicAtomic(id, _)), &Ok(old)) => Waiter::NicAtomic(id, old),
            (waiter, _) => waiter.unwrap_or(Waiter::Nobody),
        };
        self.core.notify(waiter, result.map(drop));
    }

    fn failed(&mut self, cookie: Cookie, error: Error) {
        (self.core.tasks).push(Task::LinkFailed(LinkId::from_raw(cookie.0), error));
    }

    #[inline]
    fn panic(&mut self) -> &mut Option<Box<dyn Any + Send>> {
        &mut self.panic
    }
}

impl View {
    /// Takes a self-contained message that needs only a copy. Otherwise nothing happens.
    #[inline(always)]
    pub(super) fn try_dispatch(
        &mut self,
        cookie: Cookie,
        bytes: &[u8],
        runner: &mut impl Runner,
    ) -> bool {
        if bytes.len() < PREFIX {
            return false;
        }
        let Some(intake) = self.core.intake(cookie) else {
            return false;
        };
        if let Some(frame) = SelfContained::parse(bytes, Class::Tagged) {
            self.tag.try_arrive(intake, frame, runner)
        } else if let Some(frame) = SelfContained::parse(bytes, Class::Active) {
            self.am.try_arrive(intake, frame, runner)
        } else {
            false
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn dispatch_pulled(&mut self, pulled: &Pulled<'_>) {
        self.dispatch(pulled.cookie, pulled.bytes());
    }

    /// Takes any frame.
    #[inline(always)]
    fn dispatch(&mut self, cookie: Cookie, bytes: &[u8]) {
        let link = LinkId::from_raw(cookie.0);
        let result = match self.core.links.get(link).and_then(|link| link.source) {
            None => self.frame_on_new_or_ending_link(link, bytes),
            Some(peer) => match SelfContained::parse(bytes, Class::Active) {
                Some(frame) => am::arrived(&mut self.core, peer, frame.frame()),
                None => self.frame_arrived(link, peer, bytes),
            },
        };
        if let Err(error) = result {
            wireup::distrust(&mut self.core, link, error);
        }
    }

    #[inline(never)]
    fn message_arrived(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let (core, rndv) = (&mut self.core, &mut self.rndv);
        match frame.envelope.class() {
            _ if frame.envelope.kind() == BodyKind::First => {
                let is_tagged = |envelope: &&Envelope| envelope.class() == Class::Tagged;
                eager::start(core, peer, frame, |envelope| {
                    self.tag
                        .match_start(peer, Some(envelope).filter(is_tagged)?)
                })
            }
            Class::Tagged => self.tag.arrived(core, rndv, peer, frame),
            Class::Active => am::arrived(core, peer, *frame),
            Class::Put => rma::put_arrived(core, rndv, peer, frame),
            Class::Reply => rma::reply_arrived(core, rndv, peer, frame),
        }
    }

    fn next_fragment_arrived(&mut self, peer: PeerId, bytes: &[u8]) -> Result<()> {
        match eager::fragment_arrived(&mut self.core, peer, bytes)? {
            Some(whole) if whole.arrival.envelope.class() == Class::Tagged => {
                return self.tag.assembled(&mut self.core, &mut self.rndv, whole);
            }
            Some(whole) => self.core.notices.push_back(Notice::Active(whole.arrival)),
            None => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn frame_arrived(&mut self, link: LinkId, peer: PeerId, bytes: &[u8]) -> Result<()> {
        if let Some(frame) = MessageFrame::parse(bytes) {
            return self.message_arrived(peer, &frame);
        }
        let core = &mut self.core;
        match Frame::parse(bytes).ok_or_else(malformed)? {
            Frame::Fragment(bytes) => return self.next_fragment_arrived(peer, bytes),
            Frame::Data { part, bytes } => return self.rndv.data_arrived(core, peer, part, bytes),
            Frame::Control(Control::Credit(credit)) => core.credit_arrived(peer, Some(credit)),
            Frame::Control(Control::NoCredit) => core.credit_arrived(peer, None),
            Frame::Control(Control::Start { after, credit }) => {
                core.links[link].source = None;
                return self.wireup.start_arrived(core, peer, after, credit);
            }
            Frame::Control(control) => core.tasks.push(Task::Control(peer, control)),
            frame => return self.wireup.link_frame_arrived(core, link, frame),
        }
        Ok(())
    }

    #[cold]
    fn frame_on_new_or_ending_link(&mut self, link: LinkId, bytes: &[u8]) -> Result<()> {
        match wireup::hear(&mut self.core, link, bytes) {
            Heard::Done => Ok(()),
            Heard::AboutLink => {
                let frame = Frame::parse(bytes).ok_or_else(malformed)?;
                self.wireup.link_frame_arrived(&mut self.core, link, frame)
            }
            Heard::From(peer) => self.frame_arrived(link, peer, bytes),
            Heard::Late(peer) => self.late_frame_arrived(peer, bytes),
        }
    }

    /// Takes a frame from a peer that can no longer be answered. Only a message that needs no answer
    /// can have completed at its sender, so the rest is dropped.
    pub(super) fn late_frame_arrived(&mut self, peer: PeerId, bytes: &[u8]) -> Result<()> {
        let needs_no_answer = |envelope: &Envelope| {
            matches!(envelope.class(), Class::Tagged | Class::Active)
                && (envelope.is_self_contained() || envelope.kind() == BodyKind::First)
        };
        match (MessageFrame::parse(bytes), Frame::parse(bytes)) {
            (Some(frame), _) if needs_no_answer(&frame.envelope) => {
                self.message_arrived(peer, &frame)
            }
            (_, Some(Frame::Fragment(bytes))) => self.next_fragment_arrived(peer, bytes),
            (_, Some(Frame::Control(Control::Start { after, credit }))) => self
                .wireup
                .start_arrived(&mut self.core, peer, after, credit),
            _ => Ok(()),
        }
    }
}

#[cold]
fn malformed() -> Error {
    violation("a malformed frame, or one of another wire version")
}

impl Engine {
    /// Carries out a control frame.
    #[inline(never)]
    pub(super) fn obey(&mut self, peer: PeerId, control: Control) {
        let (view, lanes) = (&mut self.view, &mut self.lanes);
        let (core, rndv) = (&mut view.core, &mut view.rndv);
        if (core.peers.get(peer)).is_none_or(|peer| peer.failure().is_some()) {
            return;
        }
        let result = match control {
            Control::Start { .. } | Control::Credit(_) | Control::NoCredit => Ok(()),
            Control::AskCredit => return core.credit_asked(peer),
            Control::AskHeader { request_id } => rndv.header_asked(core, peer, request_id),
            Control::Header { request_id, header } => {
                view.am.header_arrived(core, (peer, request_id), &header)
            }
            Control::Fin { request_id, result } => {
                rndv.fin_arrived(core, lanes, (peer, request_id), result)
            }
            Control::Pull {
                request_id,
                part,
                offset,
                length,
            } => rndv.pulled(core, (peer, request_id), part, (offset, length)),
            Control::Abort { part, fault } => rndv.part_aborted(core, peer, part, fault),
            Control::Write(write) => rndv.write_asked(core, peer, &write),
            Control::Written { part, is_done } => rndv.written(core, lanes, (peer, part), is_done),
            Control::Freed { base, identity } => {
                return core.imports.forget_freed(peer.to_raw(), base, identity);
            }
            Control::Recall(ids) => {
                return super::rndv::recall_arrived(core, &mut view.tag, peer, &ids);
            }
            Control::Offload(step) => view.tag.offload.step(core, peer, step),
            Control::Get {
                request,
                region,
                address,
                length,
            } => (self.one_sided()).get_asked(peer, request, (region, address, length)),
            Control::Atomic(atomic) => self.one_sided().atomic_asked(peer, atomic),
            Control::Pushed {
                region,
                address,
                length,
                signal,
            } => (self.one_sided()).push_ended(peer, (region, address, length), signal),
            Control::Fetched { request, result } => rma::fetched(core, peer, request, result),
            Control::Flush => rma::flush_asked(core, peer),
            Control::Flushed(fault) => self.one_sided().flushed(peer, fault),
        };
        if let Err(error) = result {
            let name = self.view.core.peers[peer].address.name();
            let cause = Error::new(error.kind(), format!("peer {name} failed: {error}"));
            self.fail_peer(peer, cause, Ending::Disconnect);
        }
    }
}
