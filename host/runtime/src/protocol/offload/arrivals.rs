//! The card's events, and the tagged messages that pass it by. All but `match_deferred` runs in a
//! callback.

use memlane_plugin_api::{Cookie, TagFragment, TagReceived, TagRendezvous, Token};
use slotmap::KeyData;
use smallvec::smallvec;

use super::invitation::{Inward, Sender};
use super::is_for_card;
use super::mirror::{Mirror, Stage};
use crate::memory::buffer::Buffer;
use crate::plugin::offload::TagEvents;
use crate::protocol::delivery::Purpose;
use crate::protocol::engine::Engine;
use crate::protocol::inbound::completion;
use crate::protocol::peer::{LinkId, PeerId, closed_endpoint, violation};
use crate::protocol::receive::label;
use crate::protocol::requests::{RequestId, State};
use crate::protocol::send::host_bytes;
use crate::wire::control::Method;
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame};
use crate::wire::key::{Offer, RailKey};
use crate::{Error, Result};

/// An unexpected message that is coming in fragments.
pub(super) struct Partial {
    bytes: Vec<u8>,
    /// If it fits a dormant receive, it is matched at its first fragment, before that can go live.
    pub receive: Option<(RequestId, Buffer)>,
}

fn eager(tag: u64, immediate: Option<u64>, body: &[u8]) -> MessageFrame<'_> {
    let envelope = Envelope {
        extra: immediate,
        ..Envelope::new(Class::Tagged, tag)
    };
    MessageFrame {
        envelope,
        kind: BodyKind::Eager,
        header: &[],
        body,
    }
}

/// The frame that a rendezvous stands for. That of the card's own sort is written to `offer`.
fn frame_of<'a>(
    sender: Sender,
    tag: u64,
    rendezvous: &TagRendezvous<'a>,
    offer: &'a mut Vec<u8>,
) -> Result<MessageFrame<'a>> {
    let frame = match rendezvous.remote {
        Some(remote) => rendezvous.header.try_into().ok().map(|ticket| {
            let keys = smallvec![RailKey {
                entry: sender.entry,
                key: remote.key.into()
            }];
            Offer {
                address: remote.address,
                length: remote.length,
                keys,
                share: None,
            }
            .encode(offer);
            let envelope = Envelope {
                ticket: Some(u64::from_le_bytes(ticket)),
                ..Envelope::new(Class::Tagged, tag)
            };
            MessageFrame {
                envelope,
                kind: BodyKind::Offer,
                header: &[],
                body: offer,
            }
        }),
        None => MessageFrame::parse(rendezvous.header),
    };
    let is_sound = |frame: &MessageFrame<'_>| {
        is_for_card(&frame.envelope) && frame.envelope.word == tag && frame.header.is_empty()
    };
    frame
        .filter(is_sound)
        .ok_or_else(|| violation("a malformed rendezvous header"))
}

impl TagEvents for Engine {
    fn tag_consumed(&mut self, receive: Token) {
        let request = RequestId::from(KeyData::from_ffi(receive.0));
        let mirror = self.offload.mirrors.get(&request);
        if mirror.is_none_or(|mirror| matches!(mirror.stage, Stage::Consumed(_))) {
            return self.card_misbehaved("a match for a receive that was not live");
        }
        if let Some(mut mirror) = self.unlist(request) {
            self.posted.remove(request);
            mirror.stage = Stage::Consumed(self.start_filling(request));
            self.offload.mirrors.insert(request, mirror);
        }
    }

    fn tag_completed(&mut self, receive: Token, result: Result<TagReceived>) {
        // Software may have taken a receive whose cancel was under way.
        let Some(mut mirror) = self.unlist(KeyData::from_ffi(receive.0).into()) else {
            return;
        };
        match (mirror.take_buffer(), result) {
            (Some(buffer), Ok(received)) => {
                let result = self.filled(&mirror, buffer, &received);
                self.unless_refused(mirror.receive.request, received.cookie, result);
            }
            (Some(_), Err(error)) => self.requests.complete(mirror.receive.request, Err(error)),
            (None, result) => {
                if result.is_ok() || matches!(mirror.stage, Stage::Listed) {
                    self.card_misbehaved(
                        "the end of a receive that was neither matched nor cancelled",
                    );
                }
                self.mirror_left(&mirror);
            }
        }
        self.spend(mirror, false);
    }

    fn tag_eager(&mut self, fragment: &TagFragment<'_>) {
        self.offload.uncovered += usize::from(fragment.first);
        self.unexpected_from_card(fragment.cookie, fragment.tag, |engine, sender, tag| {
            engine.fragment_arrived(sender.peer, tag, fragment)
        });
    }

    fn tag_rendezvous(&mut self, receive: Token, rendezvous: &TagRendezvous<'_>) {
        let mut offer = Vec::new();
        if receive == Token::NONE {
            self.offload.uncovered += 1;
            return self.unexpected_from_card(
                rendezvous.cookie,
                rendezvous.tag,
                |engine, sender, tag| {
                    engine.match_in_software(
                        sender.peer,
                        &frame_of(sender, tag, rendezvous, &mut offer)?,
                    )
                },
            );
        }
        let request = RequestId::from(KeyData::from_ffi(receive.0));
        let buffer = self
            .offload
            .mirrors
            .get_mut(&request)
            .and_then(Mirror::take_buffer);
        let Some((buffer, mirror)) =
            buffer.and_then(|buffer| Some((buffer, self.unlist(request)?)))
        else {
            return self.card_misbehaved("a rendezvous for a receive that was not matched");
        };
        if let (Some(card), Some(_)) = (&self.offload.card, &mirror.lease) {
            // SAFETY: the buffer is still the request's, and the slot has kept these bytes of it.
            unsafe {
                (mirror.address as *mut u8).copy_from_nonoverlapping(
                    card.slot(mirror.slot),
                    card.info.min_receive as usize,
                )
            };
        }
        let result = self
            .offload
            .senders
            .split(rendezvous.cookie, rendezvous.tag)
            .and_then(|(sender, tag)| {
                self.fill(
                    request,
                    buffer,
                    sender.peer,
                    &frame_of(sender, tag, rendezvous, &mut offer)?,
                )
            });
        self.unless_refused(request, rendezvous.cookie, result);
        self.spend(mirror, false);
    }
}

impl Mirror {
    /// The receive's buffer, if the card has consumed it.
    fn take_buffer(&mut self) -> Option<Buffer> {
        let Stage::Consumed(buffer) = &mut self.stage else {
            return None;
        };
        Some(std::mem::replace(buffer, Buffer::new(std::ptr::null(), 0)))
    }
}

impl Engine {
    /// The buffer of a receive that has just left the matcher.
    fn start_filling(&mut self, request: RequestId) -> Buffer {
        match std::mem::replace(&mut self.requests.slots[request].state, State::Running) {
            State::Posted { buffer, .. } => buffer,
            _ => unreachable!("only posted receives are in the matcher"),
        }
    }

    /// Gives a frame to a receive that was set aside for it. After an error the receive is untouched.
    fn fill(
        &mut self,
        request: RequestId,
        buffer: Buffer,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> Result<()> {
        self.peers.get(peer).ok_or_else(closed_endpoint)?;
        let length = self.checked_length(peer, frame)?;
        self.requests.slots[request].state = State::Posted {
            buffer,
            source: None,
        };
        self.frame_matched(Some(request), peer, frame, length);
        Ok(())
    }

    /// The card has written a payload to the receive's buffer, or to the slot that stood in for it.
    fn filled(&mut self, mirror: &Mirror, buffer: Buffer, received: &TagReceived) -> Result<()> {
        let (Sender { peer, .. }, tag) =
            self.offload.senders.split(received.cookie, received.tag)?;
        let (request, length) = (mirror.receive.request, received.length);
        if length as u64 > mirror.length || received.rendezvous && mirror.lease.is_none() {
            return Err(violation("a message outside the limits of its invitation"));
        }
        if mirror.lease.is_none() {
            // SAFETY: the slot has that many bytes, and the card is done with it.
            let payload = unsafe { host_bytes(mirror.address, length) };
            return self.fill(
                request,
                buffer,
                peer,
                &eager(tag, received.immediate, payload),
            );
        }
        let envelope = eager(tag, received.immediate, &[]).envelope;
        self.requests
            .complete(request, Ok(completion(peer, &envelope, length)));
        if received.rendezvous {
            self.tally.received[Method::Rails as usize].add(length);
            self.tally.lanes[self.polled_lane].add(length);
        } else {
            self.consumed(peer, 0, length);
        }
        Ok(())
    }

    /// Fails a receive that the card gave to a bad message, and the connection that brought it.
    fn unless_refused(&mut self, request: RequestId, cookie: Cookie, result: Result<()>) {
        if let Err(error) = result {
            self.requests.complete(request, Err(error.clone()));
            self.distrust_cookie(cookie, error);
        }
    }

    fn trusted_link(&self, cookie: Cookie) -> Option<LinkId> {
        let id = LinkId::from(KeyData::from_ffi(cookie.0));
        self.links
            .get(id)
            .is_some_and(|link| !link.distrusted)
            .then_some(id)
    }

    fn distrust_cookie(&mut self, cookie: Cookie, error: Error) {
        if let Some(link) = self.trusted_link(cookie) {
            self.distrust(link, error);
        }
    }

    fn unexpected_from_card(
        &mut self,
        cookie: Cookie,
        tag: u64,
        take: impl FnOnce(&mut Self, Sender, u64) -> Result<()>,
    ) {
        self.wake_card();
        if self.trusted_link(cookie).is_some()
            && let Err(error) = self
                .offload
                .senders
                .split(cookie, tag)
                .and_then(|(sender, tag)| take(self, sender, tag))
        {
            self.distrust_cookie(cookie, error);
        }
    }

    /// The oldest receive that fits a message which the card has called unexpected.
    fn take_dormant(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Option<RequestId> {
        let request = self.posted.take(&label(peer, frame))?;
        if let Some(mirror) = self.unlist(request) {
            self.spend(mirror, true);
        }
        Some(request)
    }

    fn fits_a_mirror(&self, peer: PeerId, frame: &MessageFrame<'_>) -> bool {
        let (label, mut mirrors) = (label(peer, frame), self.offload.mirrors.values());
        mirrors.any(|mirror| {
            !matches!(mirror.stage, Stage::Consumed(_)) && mirror.receive.pattern.fits(&label)
        })
    }

    fn match_in_software(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let length = self.checked_length(peer, frame)?;
        let request = self.take_dormant(peer, frame);
        self.frame_matched(request, peer, frame, length);
        Ok(())
    }

    fn fragment_arrived(
        &mut self,
        peer: PeerId,
        tag: u64,
        fragment: &TagFragment<'_>,
    ) -> Result<()> {
        let (frame, before) = (
            eager(tag, fragment.immediate, fragment.data),
            self.offload.partials.get(&peer),
        );
        let length = before.map_or(0, |partial| partial.bytes.len()) + fragment.data.len();
        if before.is_some() == fragment.first
            || self
                .offload
                .card
                .as_ref()
                .is_none_or(|card| length > card.room)
        {
            return Err(violation(
                "an eager message that is cut short, or longer than its invitation allows",
            ));
        }
        if fragment.first && !fragment.more {
            return self.match_in_software(peer, &frame);
        }
        let mut partial = self
            .offload
            .partials
            .remove(&peer)
            .unwrap_or_else(|| Partial {
                bytes: self.offload.spare_bytes.pop().unwrap_or_default(),
                receive: self
                    .fits_a_mirror(peer, &frame)
                    .then(|| self.take_dormant(peer, &frame))
                    .flatten()
                    .map(|request| (request, self.start_filling(request))),
            });
        partial.bytes.extend_from_slice(fragment.data);
        if fragment.more {
            self.offload.partials.insert(peer, partial);
            return Ok(());
        }
        let frame = MessageFrame {
            body: &partial.bytes,
            ..frame
        };
        let result = match partial.receive {
            Some((request, buffer)) => self
                .fill(request, buffer, peer, &frame)
                .inspect_err(|error| self.requests.complete(request, Err(error.clone()))),
            None => self.match_in_software(peer, &frame),
        };
        partial.bytes.clear();
        self.offload.spare_bytes.push(partial.bytes);
        result
    }

    /// Takes a tagged message that came as an ordinary frame while offload is on.
    pub(in crate::protocol) fn passed_the_card(
        &mut self,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> Result<()> {
        let offload = &mut self.offload;
        let is_switched = matches!(self.peers[peer].offload.inward, Inward::Switched(_));
        if is_for_card(&frame.envelope) {
            if is_switched {
                return Err(violation(
                    "an untagged message after it had switched to tag offload",
                ));
            }
            offload.outsiders.insert(peer);
        }
        // A receive from any source may be the card's and this message's at once. Those that follow
        // wait too, to keep their order.
        let must_wait = offload.wild > 0 || !offload.deferred.is_empty();
        if is_switched || !must_wait || !offload.outsiders.contains(&peer) {
            // What it takes may have kept a newer receive off the list.
            if offload.card.is_some() && frame.envelope.channel == 0 && !offload.waiting.is_empty()
            {
                self.wake_card();
            }
            return self.tagged_arrived(peer, frame);
        }
        let arrival = self.keep(peer, frame)?;
        self.offload.deferred.push_back(arrival);
        self.wake_card();
        Ok(())
    }

    /// No receive that these messages could take is on the list any more.
    pub(super) fn match_deferred(&mut self) {
        while let Some(arrival) = self.offload.deferred.pop_front() {
            let label = label(arrival.peer, &arrival.frame());
            let Some(request) = self.posted.take(&label) else {
                self.keep_unexpected(label, arrival);
                continue;
            };
            let buffer = self.start_filling(request);
            // SAFETY: a posted buffer is valid until its request completes.
            unsafe { self.deliver(arrival, buffer, Purpose::Receive(request), None) };
        }
    }
}
