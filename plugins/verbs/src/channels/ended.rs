//! What is left of the channels that have ended. It tells a peer that has missed the end which of
//! its sends were delivered, and keeps a repeated `Open` from delivering anything twice.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use zerocopy::IntoBytes;

use super::packet::{Header, Kind};
use super::stream::pause;
use crate::datagrams::{Datagrams, Target};

/// The last so many are remembered, and up to the second number of those whose peers may not know.
const REMEMBERED: usize = 4096;
const MOST_UNTOLD: usize = 1 << 20;
/// How often an end is sent unasked, which takes about ten seconds.
const TRIES: u8 = 14;

struct Remains {
    target: Target,
    ack: u32,
    tries: u8,
    /// When it is sent again.
    next: Option<Instant>,
    /// The peer will send nothing more.
    is_told: bool,
}

#[derive(Default)]
pub struct Ended {
    remains: HashMap<u64, Remains>,
    order: VecDeque<u64>,
    repeats: BTreeSet<(Instant, u64)>,
}

impl Ended {
    /// With `next`, the peer is told from then on until it answers.
    pub fn insert(&mut self, name: u64, (target, ack): (Target, u32), next: Option<Instant>) {
        let remains = Remains {
            target,
            ack,
            tries: 0,
            next,
            is_told: next.is_none(),
        };
        self.remains.insert(name, remains);
        self.order.push_back(name);
        self.repeats.extend(next.map(|next| (next, name)));
        // Two, so that it shrinks again.
        for _ in 0..2 {
            if self.order.len() > REMEMBERED
                && let Some(oldest) = self.order.pop_front()
            {
                let is_untold = (self.remains.get(&oldest)).is_some_and(|old| !old.is_told);
                if is_untold && self.order.len() < MOST_UNTOLD {
                    self.order.push_back(oldest);
                } else {
                    self.settle(oldest);
                    self.remains.remove(&oldest);
                }
            }
        }
    }

    /// The peer knows of the end.
    pub fn settle(&mut self, name: u64) {
        if let Some(remains) = self.remains.get_mut(&name) {
            remains.is_told = true;
            if let Some(next) = remains.next.take() {
                self.repeats.remove(&(next, name));
            }
        }
    }

    /// Answers a datagram. False if it is not for a channel that has ended.
    pub fn answer(&mut self, name: u64, kind: Kind, datagrams: &mut Datagrams) -> bool {
        let Some(remains) = self.remains.get_mut(&name) else {
            return false;
        };
        let answer = match kind {
            Kind::End => Some(Kind::EndSeen),
            Kind::EndSeen | Kind::Alive | Kind::Destroyed => None,
            _ => Some(Kind::End),
        };
        if let Some(answer) = answer {
            let header = Header::new(name, answer, remains.ack);
            datagrams.send(&remains.target, header.as_bytes(), &[]);
        }
        if matches!(kind, Kind::End | Kind::EndSeen | Kind::Destroyed) {
            self.settle(name);
        }
        true
    }

    pub fn next_repeat(&self) -> Option<Instant> {
        self.repeats.first().map(|first| first.0)
    }

    /// Sends the ends that are due, as far as there is room.
    pub fn repeat(&mut self, now: Instant, datagrams: &mut Datagrams) {
        while let Some(&(_, name)) = self.repeats.first().filter(|first| first.0 <= now) {
            self.repeats.pop_first();
            let Some(remains) = self.remains.get_mut(&name) else {
                continue;
            };
            let header = Header::new(name, Kind::End, remains.ack);
            let has_left = datagrams.send(&remains.target, header.as_bytes(), &[]);
            let next = now + pause(remains.tries, (name >> 8) as u8);
            remains.tries += u8::from(has_left);
            remains.next = (remains.tries < TRIES).then_some(next);
            self.repeats.extend(remains.next.map(|next| (next, name)));
            if !has_left {
                return;
            }
        }
    }
}
