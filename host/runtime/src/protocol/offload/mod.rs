//! Tag offload: a card's list mirrors some of the posted receives. The matcher stays the truth, and
//! every message matches the receive that it would without a card.
//!
//! A card compares 64 bits and knows no sources, so the top 16 bits of its tags name the sender.
//! It gets the messages on channel 0 whose tags leave those bits clear, and the receives that accept
//! no others. Three rules keep the order:
//!
//! 1. A sender that was invited gives the card all such messages, so none passes a mirrored receive
//!    in software (`invitation`, `sending`).
//! 2. A receive is mirrored only if every older one that could take the same message is (`mirror`).
//! 3. Software takes a mirrored receive only for a message that the card has called unexpected,
//!    which means that the receive is dormant (`arrivals`). Anything else first gets the card's
//!    answer to a cancel (`withdraw`).

mod arrivals;
mod invitation;
mod mirror;
mod sending;
mod withdraw;

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use memlane_plugin_api::{TagCounters, TagInfo};

use self::arrivals::Partial;
use self::invitation::Senders;
pub use self::invitation::Terms;
use self::mirror::{Mirror, Waiting};
use super::arrival::Arrival;
use super::engine::{Engine, Task};
use super::peer::PeerId;
use super::requests::RequestId;
use super::tally::Count;
use crate::config::Settings;
use crate::counters::Counters;
use crate::log::log;
use crate::memory::pages::Pages;
use crate::plugin::transport::Transport;
use crate::route::Lane;
use crate::wire::frame::{Class, Envelope};
use crate::{Error, ErrorKind, Result};

/// The bits of a card's tag that hold the application's.
const TAG_BITS: u32 = 48;
const LOW: u64 = (1 << TAG_BITS) - 1;
/// While nothing is mirrored, the card hears of unexpected messages in batches of this many.
const SYNC_BATCH: usize = 256;

/// Whether a message goes through the card, once its sender is invited.
#[inline]
fn is_for_card(envelope: &Envelope) -> bool {
    envelope.class == Class::Tagged && envelope.channel == 0 && envelope.word <= LOW
}

/// The one device whose list is used: that of the first peer to ask.
struct Card {
    lane: usize,
    info: TagInfo,
    /// The longest eager message that senders may give it, and so the shortest buffer on its list.
    room: usize,
    /// `room` bytes for each place on the list. They stand in for a short buffer, or keep the first
    /// bytes of a long one.
    slots: Pages,
    free: Vec<usize>,
    counted: TagCounters,
}

/// Why a receive stays in software.
#[derive(Clone, Copy, PartialEq)]
enum Refusal {
    /// The list has no free place.
    Full,
    /// A message that does not pass the card could take it.
    Lane,
    /// An older receive that is in software could take the same message.
    Order,
    /// It is too short to pay, or is not plain host memory.
    Buffer,
    Register,
}

#[derive(Default)]
pub struct Offload {
    pub is_on: bool,
    /// By lane, the limits of those that match tags.
    devices: Vec<Option<TagInfo>>,
    /// Why the others that have the table do not.
    reasons: Vec<String>,
    min_size: Option<usize>,
    card: Option<Card>,

    senders: Senders,
    /// Peers that have asked, and wait for the receives from any source to leave the list.
    applicants: Vec<PeerId>,
    /// Peers whose messages may pass the card by. While there are any, no receive from any source
    /// is mirrored.
    outsiders: HashSet<PeerId>,
    /// Their messages, while such receives are being withdrawn.
    deferred: VecDeque<Arrival>,
    /// Unexpected messages whose last fragment has not come.
    partials: HashMap<PeerId, Partial>,
    spare_bytes: Vec<Vec<u8>>,

    /// The receives in software that a card's message could take, oldest first, among some that
    /// have ended.
    waiting: VecDeque<Waiting>,
    waiting_limit: usize,
    posts: u64,
    mirrors: HashMap<RequestId, Mirror>,
    /// How many of them take any source, and how many wait for the answer to a cancel.
    wild: usize,
    leaving: usize,
    /// The last receive that ended because the card gave it up.
    cancelled: Option<RequestId>,
    /// Mirrors that have ended inside a callback, each with whether the card still lists it.
    spent: Vec<(Mirror, bool)>,
    /// Closing peers that wait for the card to fill a receive.
    closers: Vec<PeerId>,
    /// Unexpected messages that no `sync` has covered.
    uncovered: usize,
    /// A task is queued; the card was busy, and the next progress tries again.
    is_due: bool,
    is_retrying: bool,

    /// By `Refusal`, and in the order of `TagCounters`.
    refusals: Vec<Count>,
    counts: Vec<Count>,
}

impl Offload {
    pub fn new(
        settings: &Settings,
        counters: &Counters,
        lanes: &[Lane],
        transports: &mut [Transport],
    ) -> Self {
        if !settings.flag("tag_offload") || lanes.is_empty() {
            return Self::default();
        }
        let (mut devices, mut reasons) = (Vec::new(), Vec::new());
        for (lane, transport) in lanes.iter().zip(transports) {
            let refused = |error| reasons.push(format!("{}: {error}", lane.label()));
            devices.push(
                transport
                    .tag_info()
                    .and_then(|info| info.map_err(refused).ok()),
            );
        }
        let is_on = devices.iter().any(Option::is_some);
        if !is_on {
            reasons.push("no lane matches tags, so all matching stays in software".into());
            log!(WARN, "tag_offload is on, but {}", reasons.join("; "));
        }
        let count = |prefix: &str, names: &str| {
            let count = |name| Count::new(counters, &format!("{prefix}{name}"));
            names.split(' ').map(count).collect()
        };
        Self {
            is_on,
            devices,
            reasons,
            min_size: settings
                .optional_size("tag_offload_min_size")
                .map(|size| size as usize),
            refusals: count("fallback.offload_", "full lane order buffer register"),
            counts: count(
                "offload.",
                "expected_eager unexpected_eager expected_rendezvous unexpected_rendezvous additions removals syncs",
            ),
            ..Self::default()
        }
    }

    pub fn publish(&mut self) {
        self.refusals
            .iter_mut()
            .chain(&mut self.counts)
            .for_each(Count::publish);
    }

    /// What it holds for operations that have not ended.
    pub fn census(&self) -> usize {
        self.mirrors.len() + self.spent.len() + self.deferred.len() + self.partials.len()
    }
}

impl Engine {
    /// Has `tend_card` run once no callback does.
    fn wake_card(&mut self) {
        if !std::mem::replace(&mut self.offload.is_due, true) {
            self.tasks.push_back(Task::Offload);
        }
    }

    /// Does all that the card's events and the application's calls have made due.
    pub(super) fn tend_card(&mut self) {
        self.offload.is_due = false;
        self.refill();
    }

    /// The card was busy at the last try.
    pub(super) fn retry_card(&mut self) {
        self.offload.is_retrying = false;
        self.wake_card();
    }

    /// Returns why the newest receive stays in software, if it does.
    fn refill(&mut self) -> Option<Refusal> {
        let offload = &self.offload;
        if offload.wild > 0 && !(offload.outsiders.is_empty() && offload.deferred.is_empty()) {
            self.withdraw(|_, _| true, None);
        }
        self.match_deferred();
        self.invite_applicants();
        let refusal = self.settle_list().map(|()| self.mirror_waiting());
        self.count_card();
        refusal.unwrap_or_else(|error| {
            self.card_failed(error);
            Some(Refusal::Lane)
        })
    }

    /// Tells the card which receives software has taken, and only then what it has seen.
    fn settle_list(&mut self) -> Result<()> {
        self.free_spent()?;
        let offload = &self.offload;
        if offload.uncovered >= SYNC_BATCH || !offload.mirrors.is_empty() {
            self.sync_card()?;
        }
        Ok(())
    }

    fn sync_card(&mut self) -> Result<()> {
        debug_assert!(self.offload.spent.is_empty());
        match self
            .offload
            .card
            .as_ref()
            .filter(|_| self.offload.uncovered > 0)
        {
            Some(card) => {
                self.offload.uncovered = 0;
                // SAFETY: the receives that software took were in `spent`, and are cancelled.
                unsafe { self.transports[card.lane].sync_tags() }
            }
            None => Ok(()),
        }
    }

    fn count_card(&mut self) {
        let Some(card) = &mut self.offload.card else {
            return;
        };
        let Ok(now) = self.transports[card.lane].tag_counters() else {
            return;
        };
        let fields = |c: &TagCounters| {
            [
                c.expected_eager,
                c.unexpected_eager,
                c.expected_rendezvous,
                c.unexpected_rendezvous,
                c.additions,
                c.removals,
                c.syncs,
            ]
        };
        let before = fields(&std::mem::replace(&mut card.counted, now));
        for ((count, now), before) in self.offload.counts.iter_mut().zip(fields(&now)).zip(before) {
            count.add(now.saturating_sub(before) as usize);
        }
    }

    /// A list whose state is not known could write to any of its buffers, so the lane is closed.
    #[cold]
    fn card_failed(&mut self, error: Error) {
        if let Some(card) = &self.offload.card {
            self.lane_failed(card.lane, error);
        }
    }

    /// For an event that the table's contract rules out. Safe in a callback.
    #[cold]
    fn card_misbehaved(&mut self, what: &str) {
        let error = Error::new(
            ErrorKind::Plugin,
            format!("its tag offload reported {what}"),
        );
        self.tasks
            .push_back(Task::LaneFailed(self.polled_lane, error));
    }
}
