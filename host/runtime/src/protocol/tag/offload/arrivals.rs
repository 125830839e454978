//! The NIC's events, and the tagged messages that pass it by.

use memlane_plugin_api::{Cookie, TagFragment, TagReceived, TagRendezvous, Token};

use super::invitation::{Inward, Sender};
use super::mirror::{Mirror, Stage};
use super::{Offload, is_for_nic, nic_misbehaved};
use crate::memory::buffer::host_bytes;
use crate::plugin::offload::TagEvents;
use crate::protocol::core::{
    self, Arrival, Core, LinkId, PeerId, RequestId, closed_endpoint, completion, violation,
};
use crate::protocol::engine::View;
use crate::protocol::tag::label;
use crate::protocol::wireup;
use crate::wire::control::Method;
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame};
use crate::wire::key::RemoteBuffer;
use crate::{Error, Result};

/// An unexpected message that is coming in fragments.
pub(super) struct Partial {
    bytes: Vec<u8>,
    /// If it fits a dormant receive, it is matched at its first fragment, before that can go live.
    pub receive: Option<RequestId>,
}

fn eager(tag: u64, immediate: Option<u64>, body: &[u8]) -> MessageFrame<'_> {
    MessageFrame {
        envelope: Envelope::new(Class::Tagged, 0, tag, immediate),
        header: &[],
        body,
    }
}

/// The frame that a rendezvous stands for. That of the NIC's own sort is written to `rts`.
fn frame_of<'a>(
    sender: Sender,
    tag: u64,
    rendezvous: &TagRendezvous<'a>,
    rts: &'a mut Vec<u8>,
) -> Result<MessageFrame<'a>> {
    let frame = match rendezvous.remote {
        Some(remote) => rendezvous.header.try_into().ok().map(|id| {
            let (range, keys) = (
                (remote.address, remote.length),
                [(sender.entry, remote.key)],
            );
            RemoteBuffer::encode_from(range, keys, (None, None), rts);
            let envelope = Envelope::new(Class::Tagged, 0, tag, None).with_kind(BodyKind::Rts);
            MessageFrame {
                envelope: envelope.with_request_id(Some(u64::from_le_bytes(id))),
                header: &[],
                body: rts,
            }
        }),
        None => MessageFrame::parse(rendezvous.header),
    };
    let is_sound = |frame: &MessageFrame<'_>| {
        is_for_nic(&frame.envelope)
            && frame.envelope.word == tag
            && frame.envelope.kind() != BodyKind::First
    };
    frame
        .filter(is_sound)
        .ok_or_else(|| violation("a malformed rendezvous header"))
}

impl TagEvents for View {
    fn tag_consumed(&mut self, receive: Token) {
        let request = RequestId::from_raw(receive.0);
        let mirror = self.tag.offload.mirrors.get(&request);
        if mirror.is_none_or(|mirror| matches!(mirror.stage, Stage::Consumed)) {
            return nic_misbehaved(&mut self.core, "a match for a receive that was not live");
        }
        if let Some(mut mirror) = self.tag.offload.unlist(request) {
            self.tag.posted.remove(request);
            self.start_filling(request);
            mirror.stage = Stage::Consumed;
            self.tag.offload.mirrors.insert(request, mirror);
        }
    }

    fn tag_completed(&mut self, receive: Token, result: Result<TagReceived>) {
        // Software may have taken a receive whose cancel was under way.
        let Some(mirror) = self.tag.offload.unlist(RequestId::from_raw(receive.0)) else {
            return;
        };
        match (matches!(mirror.stage, Stage::Consumed), result) {
            (true, Ok(received)) => {
                let result = self.filled(&mirror, &received);
                self.unless_refused(mirror.receive.request, received.cookie, result);
            }
            (true, Err(error)) => self
                .core
                .requests
                .complete(mirror.receive.request, Err(error)),
            (false, result) => {
                if result.is_ok() || matches!(mirror.stage, Stage::Listed) {
                    nic_misbehaved(
                        &mut self.core,
                        "the end of a receive that was neither matched nor cancelled",
                    );
                }
                self.tag.mirror_left(&mut self.core, &mirror);
            }
        }
        self.tag.offload.spend(&mut self.core, mirror, false);
    }

    fn tag_eager(&mut self, fragment: &TagFragment<'_>) {
        self.tag.offload.uncovered += usize::from(fragment.first);
        self.unexpected_from_nic(fragment.cookie, fragment.tag, |view, sender, tag| {
            view.fragment_arrived(sender.peer, tag, fragment)
        });
    }

    fn tag_rendezvous(&mut self, receive: Token, rendezvous: &TagRendezvous<'_>) {
        let mut rts = Vec::new();
        if receive == Token::NONE {
            self.tag.offload.uncovered += 1;
            return self.unexpected_from_nic(
                rendezvous.cookie,
                rendezvous.tag,
                |view, sender, tag| {
                    view.match_in_software(
                        sender.peer,
                        &frame_of(sender, tag, rendezvous, &mut rts)?,
                    )
                },
            );
        }
        let request = RequestId::from_raw(receive.0);
        let is_consumed = |mirror: &Mirror| matches!(mirror.stage, Stage::Consumed);
        let is_matched = self
            .tag
            .offload
            .mirrors
            .get(&request)
            .is_some_and(is_consumed);
        let Some(mirror) = is_matched
            .then(|| self.tag.offload.unlist(request))
            .flatten()
        else {
            return nic_misbehaved(
                &mut self.core,
                "a rendezvous for a receive that was not matched",
            );
        };
        if let (Some(nic), Some(_)) = (&self.tag.offload.nic, &mirror.registered) {
            // SAFETY: the buffer is still the request's, and the slot has kept these bytes of it.
            unsafe {
                (mirror.address as *mut u8)
                    .copy_from_nonoverlapping(nic.slot(mirror.slot), nic.info.min_receive as usize)
            };
        }
        let result = self
            .tag
            .offload
            .senders
            .split(rendezvous.cookie, rendezvous.tag)
            .and_then(|(sender, tag)| {
                self.fill(
                    request,
                    sender.peer,
                    &frame_of(sender, tag, rendezvous, &mut rts)?,
                )
            });
        self.unless_refused(request, rendezvous.cookie, result);
        self.tag.offload.spend(&mut self.core, mirror, false);
    }
}

impl View {
    /// Called for a receive that has just left the matcher.
    fn start_filling(&mut self, request: RequestId) {
        self.core.requests.pending(request).stage = core::Stage::Running;
    }

    /// Gives a frame to a receive that was set aside for it. After an error the receive is untouched.
    fn fill(&mut self, request: RequestId, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        self.core.peers.get(peer).ok_or_else(closed_endpoint)?;
        let length = self.core.checked_length(peer, frame)?;
        self.matched(Some(request), peer, frame, length);
        Ok(())
    }

    /// The NIC has written a payload to the receive's buffer, or to the slot that stood in for it.
    fn filled(&mut self, mirror: &Mirror, received: &TagReceived) -> Result<()> {
        let (Sender { peer, .. }, tag) = self
            .tag
            .offload
            .senders
            .split(received.cookie, received.tag)?;
        let (request, length) = (mirror.receive.request, received.length);
        if length as u64 > mirror.length || received.rendezvous && mirror.registered.is_none() {
            return Err(violation("a message outside the limits of its invitation"));
        }
        if mirror.registered.is_none() {
            // SAFETY: the slot has that many bytes, and the NIC is done with it.
            let payload = unsafe { host_bytes(mirror.address, length) };
            return self.fill(request, peer, &eager(tag, received.immediate, payload));
        }
        let envelope = eager(tag, received.immediate, &[]).envelope;
        self.core
            .requests
            .complete(request, Ok(completion(peer, &envelope, length)));
        if received.rendezvous {
            self.core.counts.received[Method::Rails as usize].add(length);
            self.core.counts.add_to_lane(self.core.polled_lane, length);
        } else {
            self.core.consumed(peer, length);
        }
        Ok(())
    }

    /// Fails a receive that the NIC gave to a bad message, and the connection that brought it.
    fn unless_refused(&mut self, request: RequestId, cookie: Cookie, result: Result<()>) {
        if let Err(error) = result {
            self.core.requests.complete(request, Err(error.clone()));
            self.distrust_cookie(cookie, error);
        }
    }

    fn distrust_cookie(&mut self, cookie: Cookie, error: Error) {
        let link = LinkId::from_raw(cookie.0);
        if wireup::is_trusted(&self.core, link) {
            wireup::distrust(&mut self.core, link, error);
        }
    }

    fn unexpected_from_nic(
        &mut self,
        cookie: Cookie,
        tag: u64,
        take: impl FnOnce(&mut Self, Sender, u64) -> Result<()>,
    ) {
        self.tag.offload.wake(&mut self.core);
        if wireup::is_trusted(&self.core, LinkId::from_raw(cookie.0))
            && let Err(error) = self
                .tag
                .offload
                .senders
                .split(cookie, tag)
                .and_then(|(sender, tag)| take(self, sender, tag))
        {
            self.distrust_cookie(cookie, error);
        }
    }

    /// The oldest receive that fits a message which the NIC has called unexpected.
    fn take_dormant(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Option<RequestId> {
        let request = self.tag.posted.take(label(peer, &frame.envelope))?;
        if let Some(mirror) = self.tag.offload.unlist(request) {
            self.tag.offload.spend(&mut self.core, mirror, true);
        }
        Some(request)
    }

    fn fits_a_mirror(&self, peer: PeerId, frame: &MessageFrame<'_>) -> bool {
        let (label, mut mirrors) = (
            label(peer, &frame.envelope),
            self.tag.offload.mirrors.values(),
        );
        mirrors.any(|mirror| {
            !matches!(mirror.stage, Stage::Consumed) && mirror.receive.pattern.fits(&label)
        })
    }

    fn match_in_software(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let length = self.core.checked_length(peer, frame)?;
        let request = self.take_dormant(peer, frame);
        self.matched(request, peer, frame, length);
        Ok(())
    }

    fn matched(
        &mut self,
        request: Option<RequestId>,
        peer: PeerId,
        frame: &MessageFrame<'_>,
        length: usize,
    ) {
        (self.tag).matched(
            &mut self.core,
            &mut self.rndv,
            request,
            (peer, frame, length),
        );
    }

    fn fragment_arrived(
        &mut self,
        peer: PeerId,
        tag: u64,
        fragment: &TagFragment<'_>,
    ) -> Result<()> {
        let (frame, before) = (
            eager(tag, fragment.immediate, fragment.data),
            self.tag.offload.partials.get(&peer),
        );
        let length = before.map_or(0, |partial| partial.bytes.len()) + fragment.data.len();
        if before.is_some() == fragment.first
            || self
                .tag
                .offload
                .nic
                .as_ref()
                .is_none_or(|nic| length > nic.room)
        {
            return Err(violation(
                "an eager message that is cut short, or longer than its invitation allows",
            ));
        }
        if fragment.first && !fragment.more {
            return self.match_in_software(peer, &frame);
        }
        let mut partial = self
            .tag
            .offload
            .partials
            .remove(&peer)
            .unwrap_or_else(|| Partial {
                bytes: self.tag.offload.spare_bytes.pop().unwrap_or_default(),
                receive: self
                    .fits_a_mirror(peer, &frame)
                    .then(|| self.take_dormant(peer, &frame))
                    .flatten()
                    .inspect(|&request| self.start_filling(request)),
            });
        partial.bytes.extend_from_slice(fragment.data);
        if fragment.more {
            self.tag.offload.partials.insert(peer, partial);
            return Ok(());
        }
        let frame = MessageFrame {
            body: &partial.bytes,
            ..frame
        };
        let result = match partial.receive {
            Some(request) => self
                .fill(request, peer, &frame)
                .inspect_err(|error| self.core.requests.complete(request, Err(error.clone()))),
            None => self.match_in_software(peer, &frame),
        };
        partial.bytes.clear();
        self.tag.offload.spare_bytes.push(partial.bytes);
        result
    }
}

impl Offload {
    /// Called for a tagged message that came as an ordinary frame while offload is on. Whether it must go
    /// to `defer`.
    pub(in crate::protocol::tag) fn defers(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        envelope: Envelope,
    ) -> Result<bool> {
        let is_switched = matches!(core.peers[peer].offload.inward, Inward::Switched(_));
        if is_for_nic(&envelope) {
            if is_switched {
                return Err(violation(
                    "an untagged message after it had switched to tag offload",
                ));
            }
            self.outsiders.insert(peer);
        }
        // A receive from any source may be the NIC's and this message's at once. Those that follow
        // wait too, to keep their order.
        let must_wait = self.wild > 0 || !self.deferred.is_empty();
        let is_deferred = must_wait && !is_switched && self.outsiders.contains(&peer);
        // What it takes may have kept a newer receive off the list.
        if self.nic.is_some() && envelope.channel() == 0 && !self.waiting.is_empty() {
            self.wake(core);
        }
        Ok(is_deferred)
    }

    pub(in crate::protocol::tag) fn defer(&mut self, core: &mut Core, arrival: Arrival) {
        self.deferred.push_back(arrival);
        self.wake(core);
    }
}
