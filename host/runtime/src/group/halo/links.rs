//! The flags between a plan and its neighbours. The application's thread and the plan's share them.
//!
//! Each round, a rank tells every neighbour that it has started, whichever way their data flows,
//! and waits to hear the same from each. A rank starts only when it has finished with the round
//! before. So with two halves that take turns, none is written while a neighbour still reads it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::pattern::Move;
use super::puts::Puts;
use super::round::{LAST_ROUND, Round, conflict, sizes_differ};
use crate::group::block::{Block, Extent, Place, Shared, View};
use crate::group::control::Topic;
use crate::group::team::{Departure, Team};
use crate::group::waiting::Pace;
use crate::{Error, Result};

/// A word on a cache line of its own.
#[repr(C, align(128))]
pub struct Word(pub AtomicU32);

/// The start of a plan's flag block. An inbox for each neighbour follows.
#[repr(C)]
pub struct Header {
    pub wakeup_request: Word,
    /// The last round that the stream has staged for puts.
    pub staged: Word,
    /// The last round whose puts are done. The stream waits for it.
    pub gate: Word,
    /// The last round that the stream has left behind.
    pub finished: Word,
}

/// What one mapped neighbour writes.
#[repr(C, align(128))]
pub struct Inbox {
    /// The last round whose data can be read. The neighbour's CPU stores it, or its stream.
    pub flag: AtomicU32,
    /// Set before a neighbour that has failed lets its stream run on, raising flags that mean
    /// nothing.
    has_failed: AtomicU32,
    /// The stamps of the last two rounds that its CPU has started.
    stamps: [AtomicU64; 2],
}

// SAFETY: both hold only atomic integers.
unsafe impl Shared for Header {}
// SAFETY: as above.
unsafe impl Shared for Inbox {}

pub fn inbox_offset(neighbour: usize) -> usize {
    size_of::<Header>() + neighbour * size_of::<Inbox>()
}

/// A neighbour whose flag block and send buffer are mapped here. It may be this rank.
pub struct Link {
    pub rank: usize,
    pub inbox: Place<Inbox>,
    pub outbox: Place<Inbox>,
    pub header: Place<Header>,
    pub flag_block: Extent,
    /// Its send buffer, by turn.
    pub source: [u64; 2],
    pub incoming: Vec<Move>,
    pub _views: Vec<View>,
}

impl Link {
    #[inline]
    pub fn has_arrived(&self, number: u32) -> bool {
        // Pairs with the store in `raise`, or with a stream's.
        self.inbox.flag.load(Ordering::Acquire) >= number
    }
}

pub struct Links {
    pub mapped: Vec<Link>,
    pub puts: Option<Puts>,
    pub header: Place<Header>,
    pub flag_block: Block,
    /// Some neighbour's flags may come from its stream, which wakes nobody.
    pub is_silent: bool,
    /// The first message of a neighbour that is wiring the plan anew.
    pub renewal: Topic,
    pub team: Arc<Team>,
}

impl Links {
    /// Tells mapped neighbours the round's item size. The flags order it for those that read it.
    #[inline]
    pub fn announce(&self, round: Round) {
        for link in &self.mapped {
            link.outbox.stamps[round.turn()].store(round.stamp(), Ordering::Relaxed);
        }
    }

    /// Lets every neighbour have a round whose data is ready.
    #[inline]
    pub fn raise(&self, round: Round) -> Result<()> {
        for link in &self.mapped {
            link.outbox.stamps[round.turn()].store(round.stamp(), Ordering::Relaxed);
            // Pairs with the load in `has_arrived`.
            link.outbox.flag.store(round.number, Ordering::Release);
        }
        self.wake();
        self.puts.as_ref().map_or(Ok(()), |puts| {
            puts.post(round)?;
            puts.background().begin(&self.team.comm.shared)
        })
    }

    #[inline]
    fn wake(&self) {
        let wakeup_requests = self.mapped.iter();
        (self.team.comm)
            .wake(wakeup_requests.map(|link| (link.rank, &link.header.wakeup_request.0)));
    }

    /// Waits until a mapped neighbour's data can be read.
    #[inline]
    pub fn await_link(&self, link: &Link, round: Round) -> Result<()> {
        let has_arrived = || link.has_arrived(round.number);
        // Puts need the worker's progress meanwhile.
        if self.puts.is_some() || !self.team.comm.spin(has_arrived) {
            self.wait(round, &mut || Ok(has_arrived()))?;
        }
        self.audit_link(link, round)
    }

    pub fn await_puts(&self, round: Round) -> Result<()> {
        let Some(puts) = &self.puts else {
            return Ok(());
        };
        let result = self.wait(round, &mut || puts.is_done(round));
        puts.background().end();
        result
    }

    fn wait(&self, round: Round, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        let pace = Pace {
            wakeup_request: Some(&self.header.wakeup_request.0),
            is_silent: self.is_silent,
            limit: None,
        };
        let mut step = || Ok(is_done()? || self.watch(round.number).map(|()| false)?);
        self.team.comm.wait(pace, &mut step).map(drop)
    }

    /// Fails if the neighbour has failed, or is known to have used another item size.
    #[inline]
    pub fn audit_link(&self, link: &Link, round: Round) -> Result<()> {
        // Pairs with the store in `fail`.
        if link.inbox.has_failed.load(Ordering::Acquire) != 0 {
            return self
                .team
                .health()
                .and_then(|()| Err(self.team.departure_cause(link.rank)));
        }
        let theirs = link.inbox.stamps[round.turn()].load(Ordering::Relaxed);
        if conflict(round.stamp(), theirs) {
            return Err(sizes_differ(self.team.comm.rank, link.rank));
        }
        Ok(())
    }

    /// Fails if some neighbour will never do its part of a round.
    pub fn watch(&self, number: u32) -> Result<()> {
        let (team, control) = (&self.team, self.team.comm.lock());
        // A neighbour raises its flags before it leaves, so they are looked at afterwards.
        let look = |rank, has_arrived: &dyn Fn() -> bool| {
            if control.message(self.renewal, rank).is_some() && !has_arrived() {
                return Err(sizes_differ(team.comm.rank, rank));
            }
            match team.departure(&control, rank) {
                Some(Departure::Gone(_)) if has_arrived() => Ok(()),
                departure => departure.map_or(Ok(()), |departure| Err(departure.into_error())),
            }
        };
        for link in &self.mapped {
            look(link.rank, &|| link.has_arrived(number))?;
        }
        for target in self.puts.iter().flat_map(|puts| &puts.targets) {
            look(target.agreement.rank, &|| target.has_arrived(number))?;
        }
        Ok(())
    }

    /// The round that the stream has started and cannot end, because some neighbour has not begun
    /// it. `None` while it is only this stream, or a mapped neighbour's, that is busy.
    pub fn held_round(&self) -> Option<u32> {
        // These loads only judge how long to wait, and order nothing.
        let number = self.header.finished.0.load(Ordering::Relaxed) + 1;
        let is_absent = |link: &Link| {
            let announced = link.inbox.stamps[number as usize % 2].load(Ordering::Relaxed) as u32;
            link.outbox.flag.load(Ordering::Relaxed) >= number && announced < number
        };
        let is_staged = self.header.staged.0.load(Ordering::Relaxed) >= number;
        let is_gated = is_staged && self.header.gate.0.load(Ordering::Relaxed) < number;
        (is_gated || self.mapped.iter().any(is_absent)).then_some(number)
    }

    /// Ends the plan here and for its neighbours. Returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let error = self.team.fail(error);
        // No wait will end the open round.
        self.puts.iter().for_each(|puts| puts.background().end());
        for link in &self.mapped {
            // Pairs with the load in `audit_link`. `release` comes after it.
            link.outbox.has_failed.store(1, Ordering::SeqCst);
        }
        error
    }

    /// Lets the stream of a plan that has failed pass all its waits. A live neighbour may lower its
    /// flag again, so this is repeated until the stream is through.
    pub fn release(&self) {
        let flags = self.mapped.iter().map(|link| &link.inbox.flag);
        for flag in flags.chain([&self.header.gate.0]) {
            // Pairs with the stream's wait, and keeps the stores in `fail` ahead.
            flag.store(LAST_ROUND, Ordering::SeqCst);
        }
    }
}
