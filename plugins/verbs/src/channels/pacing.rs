//! Bounds the packets that a worker has on their way to all its peers together. Each brings an
//! acknowledgement, and what finds no receive buffer is lost. With only a window for each peer,
//! the repeats to hundreds of peers take all the buffers, and nothing new gets through.
//!
//! A busy peer answers late, and must not hold the others up. So a packet counts only for `TERM`.

use std::time::{Duration, Instant};

use super::timers::Jitter;

const TERM: Duration = Duration::from_millis(10);

/// A channel's share of the unanswered packets, and the term in which it sent them.
#[derive(Default)]
pub struct Charge {
    term: u64,
    count: u32,
}

#[derive(Default)]
pub struct Pacing {
    term: u64,
    unanswered: usize,
    /// When those are written off.
    until: Option<Instant>,
    /// The channels that wait for room.
    held: Vec<usize>,
}

impl Pacing {
    /// The worker has that many receive buffers. Half are left to the peers' own packets.
    pub fn has_room(&self, buffers: usize) -> bool {
        self.unanswered < buffers / 2
    }

    pub fn hold(&mut self, slot: usize) {
        self.held.push(slot);
    }

    /// A channel for which there is room now. It is drawn by lot, since the ranks of a job tend to
    /// go through their peers in the same order, and would all send to the same few.
    pub fn release(&mut self, buffers: usize, jitter: &mut Jitter) -> Option<usize> {
        (!self.held.is_empty() && self.has_room(buffers))
            .then(|| (self.held).swap_remove(jitter.next() as usize % self.held.len()))
    }

    pub fn sent(&mut self, charge: &mut Charge) {
        if self.unanswered == 0 {
            self.until = Some(Instant::now() + TERM);
        }
        if std::mem::replace(&mut charge.term, self.term) != self.term {
            charge.count = 0;
        }
        charge.count += 1;
        self.unanswered += 1;
    }

    /// That many of a channel's have been acknowledged, or are known to be lost.
    pub fn settled(&mut self, charge: &mut Charge, count: usize) {
        if charge.term == self.term {
            let count = count.min(charge.count as usize);
            charge.count -= count as u32;
            self.unanswered -= count;
        }
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.until.filter(|_| !self.held.is_empty())
    }

    /// Writes the unanswered packets off if their term is over.
    pub fn renew(&mut self) {
        if self.unanswered > 0 && self.until.is_some_and(|until| until <= Instant::now()) {
            (self.unanswered, self.term) = (0, self.term + 1);
        }
    }
}
