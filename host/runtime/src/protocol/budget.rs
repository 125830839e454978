//! Flow control. What a receiver may have to keep is charged to the sender's window, and goes back
//! as credit once it is consumed. A sender that runs out asks for more. The window then grows while
//! all that the worker holds is within its budget; otherwise the sender keeps its data, and sends only
//! envelopes. The answer waits for no match, unless the process is out of memory.

use std::collections::VecDeque;

use super::engine::{Engine, Waiter};
use super::peer::{PeerId, charge};
use crate::Result;
use crate::config::Settings;
use crate::log::log;
use crate::memory::limit::MemoryLimit;
use crate::memory::reserve::is_available;
use crate::wire::control::Control;
use crate::wire::frame::{BodyKind, MessageFrame};

/// What a peer may have on its way, unless `unexpected_limit` is set.
pub const USUAL_WINDOW: u64 = 1 << 20;
/// The default budget is the process's memory divided by this. A message can take twice its charge.
const SHARE_OF_MEMORY: u64 = 4;
/// It also ends when less memory is left than this, or than is held.
const LEAST_LEFT: u64 = 32 << 20;
/// What a refusal of credit allows. Envelopes take memory too, so their sender keeps asking.
const ENVELOPES: u32 = 4096;

/// Where a sender stands with its request for more credit.
#[derive(Clone, Copy, PartialEq)]
pub enum Credit {
    Unasked,
    Asked,
    /// It asks again when some credit has come, or after this many more envelopes.
    Refused(u32),
}

enum Size {
    /// `unexpected_limit` fixes each window instead.
    None,
    Set(u64),
    Automatic,
}

pub struct Budget {
    size: Size,
    /// The charges of all arrivals, envelopes among them.
    pub held: u64,
    /// The peers that were refused, and get credit when there is room again.
    refused: Vec<PeerId>,
    /// The peers whose question waits until there is memory.
    unanswered: VecDeque<PeerId>,
    has_warned: bool,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        let [limit, budget] =
            ["unexpected_limit", "unexpected_budget"].map(|name| settings.optional_size(name));
        Self {
            size: match (limit, budget) {
                (Some(_), _) => Size::None,
                (None, Some(bytes)) => Size::Set(bytes),
                (None, None) => Size::Automatic,
            },
            held: 0,
            refused: Vec::new(),
            unanswered: VecDeque::new(),
            has_warned: false,
        }
    }

    pub fn owes_answers(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Whether windows may grow.
    pub fn lends(&self) -> bool {
        !matches!(self.size, Size::None)
    }

    fn has_room(&self) -> bool {
        match self.size {
            Size::None => false,
            Size::Set(bytes) => self.held < bytes,
            // Envelopes need what is left, when the application has most of the memory.
            Size::Automatic => {
                self.held < MemoryLimit::now().bytes / SHARE_OF_MEMORY
                    && is_available(self.held.max(LEAST_LEFT) as usize)
            }
        }
    }
}

/// What a message takes from its sender's window: all of an eager one, and the header of an offer.
#[inline(always)]
pub fn window_charge(frame: &MessageFrame<'_>) -> u64 {
    match frame.kind {
        BodyKind::Eager => charge(frame.header.len() + frame.body.len()),
        BodyKind::Offer
            if !frame.header.is_empty() && frame.envelope.withheld_header().is_none() =>
        {
            charge(frame.header.len())
        }
        _ => 0,
    }
}

impl Engine {
    /// Whether a message that lacks credit should wait for the peer's answer.
    pub(super) fn awaits_credit(&mut self, id: PeerId) -> bool {
        let peer = &mut self.peers[id];
        if let Credit::Refused(left) = peer.more_credit {
            peer.more_credit = left.checked_sub(1).map_or(Credit::Unasked, Credit::Refused);
        }
        if peer.more_credit == Credit::Unasked && peer.address.contents().lends {
            peer.more_credit = Credit::Asked;
            self.queue_control(id, Control::AskCredit, Waiter::Nobody);
        }
        self.peers[id].more_credit == Credit::Asked
    }

    /// `None` is a refusal. Runs in a callback.
    pub(super) fn credit_arrived(&mut self, id: PeerId, credit: Option<u64>) {
        let peer = &mut self.peers[id];
        peer.credit = peer.credit.saturating_add(credit.unwrap_or(0));
        let answer = credit.map_or(Credit::Refused(ENVELOPES), |_| Credit::Unasked);
        if std::mem::replace(&mut peer.more_credit, answer) == Credit::Asked {
            self.wake_peer(id);
        }
    }

    /// Hands back what was consumed. A window that has grown shrinks with what is held of it.
    #[cold]
    pub(super) fn return_credit(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let usual = self.limits.window;
        let keeps_growth = peer.window > usual && self.budget.has_room();
        let wanted = if keeps_growth {
            peer.held + usual
        } else {
            usual
        };
        let credit = self.resize_window(id, wanted.min(peer.window));
        if credit > 0 {
            self.queue_control(id, Control::Credit(credit), Waiter::Nobody);
        }
    }

    /// Brings a window as near to `wanted` as the credit that the peer has allows. Returns the credit
    /// that it is now due.
    fn resize_window(&mut self, id: PeerId, wanted: u64) -> u64 {
        let peer = &mut self.peers[id];
        let in_use = peer.window.saturating_sub(std::mem::take(&mut peer.owed));
        peer.window = wanted.max(in_use);
        peer.window - in_use
    }

    pub(super) fn credit_asked(&mut self, id: PeerId) -> Result<()> {
        if self.withholds_credit() {
            if !self.budget.unanswered.contains(&id) {
                self.budget.unanswered.push_back(id);
            }
            return Ok(());
        }
        let peer = &mut self.peers[id];
        for &link in &peer.links {
            peer.owed += std::mem::take(&mut self.links[link].owed);
        }
        if self.budget.has_room() {
            self.lend(id);
            return Ok(());
        }
        self.return_credit(id);
        self.queue_control(id, Control::NoCredit, Waiter::Nobody);
        if !std::mem::replace(&mut self.peers[id].is_refused, true) {
            self.budget.refused.push(id);
        }
        if !std::mem::replace(&mut self.budget.has_warned, true) {
            let origin = match self.budget.size {
                Size::Automatic => format!(
                    "a quarter of {}, or half of what is free",
                    MemoryLimit::now()
                ),
                _ => self.devices.settings.describe("unexpected_budget"),
            };
            log!(
                WARN,
                "this worker holds {} bytes of unreceived messages, which fills its budget ({origin}), \
                 so further sends to it wait for their receives; post receives earlier, or raise \
                 MEMLANE_UNEXPECTED_BUDGET",
                self.budget.held
            );
        }
        Ok(())
    }

    /// Lets the peer have a usual window on its way, whatever is held of its messages.
    fn lend(&mut self, id: PeerId) {
        let credit = self.resize_window(id, self.peers[id].held + self.limits.window);
        self.queue_control(id, Control::Credit(credit), Waiter::Nobody);
    }

    /// One peer at a time, so that each answer's messages are counted before the next.
    pub(super) fn answer_for_credit(&mut self) {
        while !self.withholds_credit()
            && let Some(id) = self.budget.unanswered.pop_front()
        {
            if self.peers.get(id).is_some_and(|peer| peer.is_open()) {
                _ = self.credit_asked(id);
                self.wants_housekeeping |= !self.is_short_of_memory();
                return;
            }
        }
    }

    pub(super) fn lend_to_the_refused(&mut self) {
        if self.budget.refused.is_empty() || self.is_short_of_memory() || !self.budget.has_room() {
            return;
        }
        for id in std::mem::take(&mut self.budget.refused) {
            if let Some(peer) = self.peers.get_mut(id) {
                peer.is_refused = false;
                self.lend(id);
            }
        }
    }
}
