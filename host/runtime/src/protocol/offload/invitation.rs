//! How a sender comes to use its peer's card: it asks, is invited under a number, and says when its
//! last message of the other sort has left. Until then it sends as it does without offload.

use std::collections::VecDeque;

use memlane_plugin_api::Cookie;
use slotmap::Key;

use super::{Card, LOW, TAG_BITS};
use crate::Result;
use crate::log::log;
use crate::memory::pages::Pages;
use crate::protocol::engine::{Engine, Waiter};
use crate::protocol::peer::{LinkId, PeerId, violation};
use crate::route::{Path, Thresholds};
use crate::wire::control::{Control, Invitation, OffloadStep};

/// The most memory that the places of the list take.
const MAX_SLOT_BYTES: usize = 4 << 20;

/// What holds between this worker and one peer.
#[derive(Default)]
pub struct Terms {
    /// For this side's messages, within the limits of both devices.
    pub outward: Option<Invitation>,
    pub(super) inward: Inward,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Inward {
    #[default]
    Plain,
    Asked(LinkId),
    Invited(u16),
    /// All that it sends for the card goes through the card.
    Switched(u16),
}

#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub peer: PeerId,
    pub link: LinkId,
    /// Its device's place in its address.
    pub entry: u16,
}

/// The invited peers, by number. An entry outlasts its peer, whose last messages may still be
/// filling receives, so a number is used again as late as possible.
#[derive(Default)]
pub(super) struct Senders {
    table: Vec<Sender>,
    free: VecDeque<u16>,
}

impl Senders {
    fn add(&mut self, sender: Sender) -> Option<u16> {
        if let Ok(number) = u16::try_from(self.table.len()) {
            self.table.push(sender);
            return Some(number);
        }
        let number = self.free.pop_front()?;
        self.table[usize::from(number)] = sender;
        Some(number)
    }

    /// Who sent a card's tag, and the application's part of it.
    pub fn split(&self, cookie: Cookie, tag: u64) -> Result<(Sender, u64)> {
        let sender = self.table.get((tag >> TAG_BITS) as usize);
        let sender = sender.filter(|sender| sender.link.data().as_ffi() == cookie.0);
        let sender = sender
            .ok_or_else(|| violation("a tagged message under a number that it was not given"))?;
        Ok((*sender, tag & LOW))
    }
}

impl Engine {
    /// Called when the connection for a peer's frames is chosen.
    pub(in crate::protocol) fn ask_for_card(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        // It is chosen again if the first failed before it carried anything.
        peer.control
            .retain(|(control, _)| !matches!(control, Control::Offload(OffloadStep::Ask)));
        if self.offload.is_on && self.offload.devices[peer.lane].is_some() {
            self.queue_control(id, Control::Offload(OffloadStep::Ask), Waiter::Nobody);
        }
    }

    pub(in crate::protocol) fn offload_step(
        &mut self,
        id: PeerId,
        step: OffloadStep,
    ) -> Result<()> {
        let peer = &mut self.peers[id];
        match (step, peer.offload.inward) {
            (OffloadStep::Ask, Inward::Plain) => self.apply(id),
            (OffloadStep::Invite(invitation), _) => return self.accept(id, invitation),
            (OffloadStep::Switched, Inward::Invited(number)) => {
                peer.offload.inward = Inward::Switched(number);
                if peer.closing.is_none() {
                    self.offload.outsiders.remove(&id);
                }
                self.wake_card();
            }
            _ => return Err(violation("a step of tag offload out of turn")),
        }
        Ok(())
    }

    /// A peer that cannot use the card gets no answer.
    fn apply(&mut self, id: PeerId) {
        let mut links = self.peers[id].links.iter().copied();
        let Some(link) = links.find(|&link| self.links[link].heard) else {
            return;
        };
        if self.adopt(self.links[link].path.lane) {
            self.peers[id].offload.inward = Inward::Asked(link);
            self.offload.applicants.push(id);
            self.offload.outsiders.insert(id);
            self.wake_card();
        }
    }

    /// Whether `lane` is the card, which the first one that matches tags becomes.
    fn adopt(&mut self, lane: usize) -> bool {
        if let Some(card) = &self.offload.card {
            return card.lane == lane;
        }
        let Some(&Some(info)) = self.offload.devices.get(lane) else {
            return false;
        };
        let path = Path { lane, entry: lane };
        let own = Thresholds::new(
            &self.lanes[lane],
            path,
            self.address.contents(),
            self.limits.eager,
        );
        let room = (own.eager_end - 1)
            .min(info.max_eager as usize)
            .max(info.min_receive as usize);
        let places = (info.max_receives as usize).min((MAX_SLOT_BYTES / room).max(2));
        let slots = Pages::new(places * room)
            .inspect_err(|error| log!(WARN, "tags stay in software: {error}"));
        self.offload.card = slots.ok().map(|slots| Card {
            lane,
            info,
            room,
            slots,
            free: (0..places).collect(),
            counted: Default::default(),
        });
        self.offload.card.is_some()
    }

    /// No receive from any source is on the list now, and none is until these have switched.
    pub(super) fn invite_applicants(&mut self) {
        while let (Some(card), Some(id)) = (&self.offload.card, self.offload.applicants.pop()) {
            let Some(peer) = self.peers.get_mut(id) else {
                continue;
            };
            let Inward::Asked(link) = peer.offload.inward else {
                continue;
            };
            let entry = self.links.get(link).map(|link| link.path.entry as u16);
            let sender = entry.map(|entry| Sender {
                peer: id,
                link,
                entry,
            });
            let Some(number) = sender.and_then(|sender| self.offload.senders.add(sender)) else {
                continue;
            };
            peer.offload.inward = Inward::Invited(number);
            let invitation = Invitation {
                number,
                max_eager: card.room as u64,
                max_request: card.info.max_request,
                max_rendezvous: card.info.max_rendezvous,
            };
            self.queue_control(
                id,
                Control::Offload(OffloadStep::Invite(invitation)),
                Waiter::Nobody,
            );
        }
    }

    fn accept(&mut self, id: PeerId, theirs: Invitation) -> Result<()> {
        let peer = &mut self.peers[id];
        if peer.link.is_none() && peer.was_linked && !peer.is_open() {
            return Ok(());
        }
        let is_sound = theirs.max_request >= memlane_plugin_api::abi::MIN_TAG_REQUEST as u64;
        let device = self.offload.devices.get(peer.lane).copied().flatten();
        let Some(info) =
            device.filter(|_| is_sound && peer.link.is_some() && peer.offload.outward.is_none())
        else {
            return Err(violation(
                "an invitation to tag offload that is malformed or was not asked for",
            ));
        };
        peer.offload.outward = Some(Invitation {
            max_request: theirs.max_request.min(info.max_request),
            max_rendezvous: theirs.max_rendezvous.min(info.max_rendezvous),
            ..theirs
        });
        let eager_end = theirs.max_eager.min(info.max_eager).min(1 << 20) as usize + 1;
        peer.thresholds.eager_end = peer.thresholds.eager_end.min(eager_end);
        peer.direct_end = peer.direct_end.min(eager_end);
        // It may overtake the outbox, since what is in there now goes through the card.
        self.queue_control(id, Control::Offload(OffloadStep::Switched), Waiter::Nobody);
        Ok(())
    }

    /// A failed peer sends nothing more.
    pub(super) fn dismiss(&mut self, id: PeerId) {
        let inward = std::mem::take(&mut self.peers[id].offload.inward);
        if let Inward::Invited(number) | Inward::Switched(number) = inward {
            self.offload.senders.free.push_back(number);
        }
        self.offload.outsiders.remove(&id);
    }

    /// What the route report says about tag offload.
    pub(in crate::protocol) fn offload_notes(&self, id: PeerId) -> Vec<String> {
        let notes = self
            .offload
            .reasons
            .iter()
            .map(|reason| format!("tag offload: {reason}"));
        let in_use = self.peers[id]
            .offload
            .outward
            .map(|_| "tag offload: the peer's device matches tags".into());
        notes.chain(in_use).collect()
    }
}
