//! The state of one connection: its numbered frames, and when a send is sure to arrive.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, Result, Token};

use crate::wire::{Header, Hello};

/// The most unacknowledged frames before a message must wait. It bounds what a provider buffers.
pub const WINDOW: usize = 64;

/// The results that the host is owed.
pub type Ended = VecDeque<(Token, Result<()>)>;

/// A numbered frame that has not been acknowledged.
pub struct Sent {
    pub token: Token,
    pub length: usize,
    /// Whether the provider's completion can stand in for the acknowledgement.
    pub is_trusted: bool,
    /// From when it does.
    pub sure_at: Option<Instant>,
}

/// Why a connection broke, which decides whether its transfers can still move bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// The peer's process has ended or its endpoint is closed, so they cannot.
    Dead,
    /// The peer has ended its own, or a provider reported an error and will end them.
    Broken,
    /// The peer may yet go on.
    Silent,
}

#[derive(Default)]
pub struct Link {
    /// Its index, under a random number.
    pub id: u64,
    /// The provider's handle for the peer.
    pub peer: u64,
    /// The other side, once it has answered.
    pub remote: Option<Hello>,
    /// The peer's process, if it is on this node.
    pub watch: Option<OwnedFd>,
    /// The tag of its transport's `Presence`, if that can be seen from here.
    pub tag: Option<u64>,
    pub cookie: Option<Cookie>,
    /// The host has disconnected.
    pub is_released: bool,
    /// It is in the transport's list of links with work to do.
    pub is_active: bool,

    /// The slots that wait for the provider to take them.
    pub queue: VecDeque<usize>,
    /// How many frames the provider has not completed.
    pub unfinished: usize,
    pub sent: VecDeque<Sent>,
    pub sent_bytes: usize,
    /// The number of the first of `sent`.
    pub first: u16,
    /// How many of `sent` the host is done with.
    pub settled: usize,

    /// The number of the next frame to be handled, and those that have overtaken it.
    pub expected: u16,
    pub early: HashMap<u16, (Header, Vec<u8>)>,
    /// How many of its messages wait for the next `progress`.
    pub held: usize,
    /// What can be acknowledged, what has been, and the flags that asked for the difference.
    pub delivered: u16,
    pub acknowledged: u16,
    pub wishes: u8,
    pub idle_polls: u32,

    /// The slots of this side's transfers.
    pub transfers: Vec<usize>,
    /// The peer's transfers on this side's memory, each with its registration.
    pub leases: Vec<(u32, usize)>,

    pub has_sent_fin: bool,
    /// Once the peer's FIN has come, until when pending sends may still be acknowledged.
    pub fin_deadline: Option<Instant>,
    /// It broke, and fails once what has arrived is delivered.
    pub doom: Option<(Fate, Error, Instant)>,
    pub has_failed: bool,
    /// Its transfers have ended since, and the peer may know.
    pub is_reset: bool,
    /// `failed` is on its way to the host.
    pub is_reported: bool,
    pub silence: Duration,
    /// The part of that in which no busy peer can have held a keepalive up.
    pub unexplained_silence: Duration,
    pub has_keepalive: bool,
}

impl Link {
    pub fn is_open(&self) -> bool {
        !self.has_sent_fin && self.fin_deadline.is_none() && self.doom.is_none()
    }

    #[inline]
    pub fn note_life(&mut self) {
        (self.silence, self.unexplained_silence) = Default::default();
    }

    pub fn next_number(&self) -> u16 {
        self.first.wrapping_add(self.sent.len() as u16)
    }

    /// Takes the peer's acknowledgement. One that a later one has overtaken is ignored.
    #[inline]
    pub fn acknowledge(&mut self, ack: u16, ended: &mut Ended) {
        let count = usize::from(ack.wrapping_sub(self.first));
        if count <= self.sent.len() {
            self.settle(count, Ok(()), ended);
            let bytes: usize = self.sent.drain(..count).map(|sent| sent.length).sum();
            self.sent_bytes -= bytes;
            (self.first, self.settled) = (ack, self.settled - count);
        }
    }

    /// Completes the sends that are sure by now. They go in order, so that an exit leaves no gap.
    #[inline]
    pub fn settle_sure(&mut self, now: Instant, ended: &mut Ended) {
        let is_sure = |sent: &&Sent| sent.sure_at.is_some_and(|time| time <= now);
        let count = self.sent.range(self.settled..).take_while(is_sure).count();
        self.settle(self.settled + count, Ok(()), ended);
    }

    /// Gives the host the result of the first `count` frames, as far as it lacks one.
    #[inline]
    pub fn settle(&mut self, count: usize, result: Result<()>, ended: &mut Ended) {
        while self.settled < count {
            let token = self.sent[self.settled].token;
            if token != Token::NONE {
                ended.push_back((token, result.clone()));
            }
            self.settled += 1;
        }
    }

    pub fn owes_results(&self) -> bool {
        (self.sent.range(self.settled..)).any(|sent| sent.token != Token::NONE)
    }

    /// Only what the host has been given is acknowledged.
    #[inline]
    pub fn note_delivery(&mut self) {
        if self.held == 0 && !self.is_released {
            self.delivered = self.expected;
        }
    }

    /// Whether nothing more can happen on it.
    pub fn is_finished(&self) -> bool {
        let is_closed = self.fin_deadline.is_some() && self.queue.is_empty();
        self.is_released
            && (self.is_reset || is_closed && self.unfinished == 0)
            && self.transfers.is_empty()
            && self.leases.is_empty()
    }
}
