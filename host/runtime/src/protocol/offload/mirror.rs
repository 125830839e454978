//! Which receives go on the card's list, and with which memory.

use memlane_plugin_api::abi::ACCESS_LOCAL_WRITE;
use memlane_plugin_api::{Outcome, TagPiece, Token};
use slotmap::Key;
use smallvec::SmallVec;

use super::invitation::Inward;
use super::{LOW, Refusal, TAG_BITS};
use crate::log::log;
use crate::matching::{ANY_SOURCE, Pattern};
use crate::memory::buffer::Buffer;
use crate::memory::regions::RegionId;
use crate::protocol::engine::{Engine, Gated};
use crate::protocol::leases::Lease;
use crate::protocol::peer::PeerId;
use crate::protocol::requests::{RequestId, State};
use crate::{Error, ErrorKind, Result};

/// A receive may pass this many older ones that stay in software, which bounds the search.
const MAX_PASSED: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Waiting {
    pub request: RequestId,
    pub pattern: Pattern,
    /// Its place in the order of posting.
    pub sequence: u64,
    /// Set if it can never be mirrored.
    refusal: Option<Refusal>,
}

/// A receive that is on the list, or that the card is filling.
pub(super) struct Mirror {
    pub receive: Waiting,
    pub source: Option<PeerId>,
    pub slot: usize,
    /// The memory that the card writes to.
    pub address: u64,
    pub length: u64,
    /// Set if the card writes to the receive's own buffer. Its slot then keeps the first bytes.
    pub lease: Option<Lease>,
    pub region: Option<RegionId>,
    pub stage: Stage,
}

pub(super) enum Stage {
    Listed,
    /// The card has yet to answer its cancel. With an error, it then ends with that.
    Leaving(Option<Error>),
    /// It has left the matcher.
    Consumed(Buffer),
}

impl Engine {
    /// Called for each receive that enters the matcher while offload is on.
    #[inline(never)]
    pub(in crate::protocol) fn mirror_posted(&mut self, pattern: Pattern, request: RequestId) {
        let offload = &mut self.offload;
        if pattern.label.channel != 0 || pattern.label.tag & pattern.mask > LOW {
            return;
        }
        if offload.waiting.len() >= offload.waiting_limit {
            offload
                .waiting
                .retain(|waiting| self.requests.is_posted(waiting.request));
            offload.waiting_limit = 2 * offload.waiting.len() + 64;
        }
        offload.posts += 1;
        let refusal = (pattern.mask | LOW != u64::MAX).then_some(Refusal::Lane);
        offload.waiting.push_back(Waiting {
            request,
            pattern,
            sequence: offload.posts,
            refusal,
        });
        if let Some(refusal) = self.refill() {
            self.offload.refusals[refusal as usize].add(1);
        }
    }

    /// Mirrors the oldest receives that can be. Returns why the newest is not.
    pub(super) fn mirror_waiting(&mut self) -> Option<Refusal> {
        let offload = &self.offload;
        if offload
            .card
            .as_ref()
            .is_none_or(|card| !self.transports[card.lane].is_open())
        {
            return Some(Refusal::Lane);
        }
        // The card has counted such a message, so a receive that fits it would be live too early.
        if offload
            .partials
            .values()
            .any(|partial| partial.receive.is_none())
        {
            return Some(Refusal::Order);
        }
        let (mut passed, mut last) = (SmallVec::<[Pattern; MAX_PASSED]>::new(), None);
        while let Some(&receive) = self.offload.waiting.get(passed.len()) {
            let place = passed.len();
            if !self.requests.is_posted(receive.request) {
                self.offload.waiting.remove(place);
                continue;
            }
            if place == MAX_PASSED {
                return Some(Refusal::Order);
            }
            last = match receive.refusal {
                None if passed.iter().any(|older| older.overlaps(&receive.pattern)) => {
                    Some(Refusal::Order)
                }
                None => self.mirror(receive).err(),
                refusal => refusal,
            };
            match last {
                None => _ = self.offload.waiting.remove(place),
                Some(Refusal::Full) => break,
                Some(refusal) => {
                    if matches!(refusal, Refusal::Buffer | Refusal::Register) {
                        self.offload.waiting[place].refusal = last;
                    }
                    passed.push(receive.pattern);
                }
            }
        }
        last
    }

    /// The tag and mask on the card, if only its messages can take the receive.
    fn card_pattern(
        &self,
        Pattern { label, mask }: Pattern,
        source: Option<PeerId>,
    ) -> Option<(u64, u64)> {
        if label.source == ANY_SOURCE {
            return self
                .offload
                .outsiders
                .is_empty()
                .then_some((label.tag & mask, mask & LOW));
        }
        match self.peers.get(source?)?.offload.inward {
            Inward::Switched(number) => {
                Some((u64::from(number) << TAG_BITS | label.tag & mask, mask))
            }
            _ => None,
        }
    }

    fn mirror(&mut self, receive: Waiting) -> std::result::Result<(), Refusal> {
        let State::Posted { buffer, source } = &self.requests.slots[receive.request].state else {
            unreachable!("it was found to be posted")
        };
        let (card, source) = (self.offload.card.as_ref().ok_or(Refusal::Lane)?, *source);
        let (tag, mask) = self
            .card_pattern(receive.pattern, source)
            .ok_or(Refusal::Lane)?;
        let (lane, room, head) = (card.lane, card.room, card.info.min_receive as usize);
        let (address, length) = (
            buffer.address,
            (buffer.length as u64).min(card.info.max_rendezvous),
        );
        let is_direct = buffer.length >= room;
        let pays = match self.offload.min_size {
            Some(least) => buffer.length >= least,
            None => {
                is_direct
                    && (self.lanes[lane].registering_pays(length)
                        || self.regions.holding(address, buffer.length).is_some())
            }
        };
        if !pays || is_direct && !buffer.is_plain() {
            return Err(Refusal::Buffer);
        }
        let slot = *card.free.last().ok_or(Refusal::Full)?;
        let (slots, stand_in) = (
            (card.slots.address, card.slots.length as u64),
            card.slot(slot),
        );

        let mut mirror = Mirror {
            receive,
            source,
            slot,
            address: stand_in as u64,
            length: room as u64,
            lease: None,
            region: None,
            stage: Stage::Listed,
        };
        let registration = if is_direct {
            mirror.region = self.regions.acquire(buffer);
            let is_closing = mirror
                .region
                .is_some_and(|region| self.regions.open(region).is_err());
            // SAFETY: a posted buffer is valid, and this one is host memory of at least `room`
            // bytes, as is the slot. The lease ends before the application can learn of the end.
            unsafe {
                stand_in.copy_from_nonoverlapping(address as *const u8, head);
                if !is_closing {
                    mirror.lease = self.lease(
                        lane,
                        address,
                        length,
                        mirror.region,
                        None,
                        ACCESS_LOCAL_WRITE,
                    );
                }
            }
            (mirror.address, mirror.length) = (address, length);
            mirror.lease.as_ref().map(|lease| lease.registration.id)
        } else {
            self.own_key(lane, slots)
        };
        let posted = registration
            .ok_or(Refusal::Register)
            .and_then(|registration| {
                let piece = TagPiece {
                    base: mirror.address as *mut u8,
                    length: mirror.length,
                    registration,
                };
                self.post_to_card(lane, receive.request, (tag, mask), &piece)
            });
        if posted.is_err() {
            self.let_go(mirror);
            return posted;
        }
        let offload = &mut self.offload;
        offload.card.as_mut().and_then(|card| card.free.pop());
        offload.wild += usize::from(source.is_none());
        offload.mirrors.insert(receive.request, mirror);
        Ok(())
    }

    fn post_to_card(
        &mut self,
        lane: usize,
        request: RequestId,
        (tag, mask): (u64, u64),
        piece: &TagPiece,
    ) -> std::result::Result<(), Refusal> {
        // The card also counts the messages of connections that have ended, which no event tells of.
        self.offload.uncovered += 1;
        // SAFETY: the piece is within the limits, and its mirror keeps it until the card is done.
        let posted = self.sync_card().and_then(|()| unsafe {
            self.transports[lane].post_tagged(token(request), tag, mask, piece)
        });
        match posted {
            Ok(Outcome::Busy) => {
                if !std::mem::replace(&mut self.offload.is_retrying, true) {
                    self.gated.push(Gated::Offload);
                }
                Err(Refusal::Full)
            }
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::Limit => Err(Refusal::Full),
            Err(error) => {
                log!(
                    INFO,
                    "{} refuses a receive: {error}",
                    self.lanes[lane].label()
                );
                Err(Refusal::Register)
            }
        }
    }

    /// Takes a mirror off the books. Safe in a callback. It must end in `spend`.
    pub(super) fn unlist(&mut self, request: RequestId) -> Option<Mirror> {
        let offload = &mut self.offload;
        let mirror = offload.mirrors.remove(&request)?;
        offload.wild -=
            usize::from(mirror.source.is_none() && !matches!(mirror.stage, Stage::Consumed(_)));
        offload.leaving -= usize::from(matches!(mirror.stage, Stage::Leaving(_)));
        Some(mirror)
    }

    /// Has a mirror's memory freed once no callback runs. If the card still lists it, it is dormant.
    pub(super) fn spend(&mut self, mirror: Mirror, is_listed: bool) {
        self.offload.spent.push((mirror, is_listed));
        self.wake_card();
    }

    pub(super) fn free_spent(&mut self) -> Result<()> {
        let mut result = Ok(());
        while let (Some(card), Some((mirror, is_listed))) =
            (&mut self.offload.card, self.offload.spent.pop())
        {
            if is_listed {
                // SAFETY: it is dormant, and no `sync` comes before `spent` is empty.
                result = result.and(unsafe {
                    self.transports[card.lane].cancel_tagged(token(mirror.receive.request), true)
                });
            }
            card.free.push(mirror.slot);
            self.let_go(mirror);
        }
        while let Some(peer) = self.offload.closers.pop() {
            self.wake_peer(peer);
        }
        result
    }

    fn let_go(&mut self, mirror: Mirror) {
        mirror
            .lease
            .into_iter()
            .for_each(|lease| self.end_lease(lease));
        self.release_region(mirror.region);
    }
}

impl super::Card {
    pub(super) fn slot(&self, slot: usize) -> *mut u8 {
        (self.slots.address as usize + slot * self.room) as *mut u8
    }
}

pub(super) fn token(request: RequestId) -> Token {
    Token(request.data().as_ffi())
}
