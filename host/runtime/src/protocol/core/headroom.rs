//! Takes on work only while there is memory for it. Each kind of entry has a high-water mark up to
//! which the worker's part of the reserve covers it, so work below the marks pays nothing.
//!
//! A call that would pass a mark is refused. An arrival cannot be: the worker first withholds credit,
//! which stops the senders, and if they still send it leaves their frames in the lanes. Nothing is
//! dropped either way.

use super::Core;
use super::requests::Slot;
use crate::Result;
use crate::log::log;
use crate::memory::reserve::{Reservation, is_exhausted, shortage};

/// How far a check moves the marks of requests and of results.
const ENTRY_STEP: usize = 256;
/// The results past their mark that the reserve's margin has room for.
const RESULT_OVERRUN: usize = 8192;
/// One in this many handles, keys and endpoints is checked.
const OBJECT_STEP: u32 = 64;
/// New arrivals are checked after this many bytes, and each counts as at least `SMALLEST_ARRIVAL`: a
/// thread whose heap cannot grow gets whole pages from `malloc`.
const ARRIVAL_STEP: u64 = 256 << 10;
const SMALLEST_ARRIVAL: u64 = 1 << 10;
/// After this many rounds of housekeeping far below the mark of requests, the marks come down.
const QUIET_ROUNDS: u32 = 256;

// What an entry may yet need, if every table that it can enter doubles and it ends in an error.
const REQUEST_BYTES: usize = 640;
/// For the matcher's tables by slot, which any receive may extend to all slots that there have been.
const SLOT_BYTES: usize = 128;
const RESULT_BYTES: usize = 2 * size_of::<Slot>();
const SEND_BYTES: usize = 256;
const MESSAGE_BYTES: usize = 128;
const OBJECT_BYTES: usize = 2048;
/// What one poll may bring from a connection, and from all of them.
const BURST_BYTES: [usize; 2] = [64 << 10, 64 << 20];

#[derive(Default)]
pub struct Headroom {
    reservation: Reservation,
    requests: usize,
    results: usize,
    /// The messages that have not ended at this side.
    pub outgoing: usize,
    /// The charges of messages that lack fragments. Only polling can make them receivable.
    pub(super) unfinished: u64,
    objects_left: u32,
    quiet_rounds: u32,
    /// A call was refused, so the application wants the memory back as soon as it is not needed.
    has_refused: bool,
    /// The new arrivals since the last check.
    arrived: u64,
    shortage: Option<Shortage>,
    has_warned: bool,
}

/// The charges of arrivals at which a worker without memory stops giving credit, and stops polling.
/// Below them it uses again what was freed.
#[derive(Clone, Copy)]
struct Shortage {
    credit_ends: u64,
    polling_ends: u64,
}

impl Core {
    /// Reserves what the entries may need, with the marks of requests and results at these values.
    fn reserve_up_to(&mut self, requests: usize, results: usize) -> bool {
        let messages = self.arrivals.count() + self.notices.len();
        let objects = self.peers.len() + self.regions.len();
        let bytes = (requests + ENTRY_STEP) * REQUEST_BYTES
            + self.requests.peak() * SLOT_BYTES
            + self.headroom.outgoing * SEND_BYTES
            + results.max(self.requests.due_results()) * RESULT_BYTES
            + messages * MESSAGE_BYTES
            + self.budget.held() as usize / 8
            + objects * OBJECT_BYTES
            + BURST_BYTES[1].min(self.links.len() * BURST_BYTES[0]);
        let headroom = &mut self.headroom;
        let has_room = headroom.reservation.change_to(bytes);
        (headroom.requests, headroom.results) = match has_room {
            true => (requests, results),
            false => (
                requests.min(headroom.requests),
                results.min(headroom.results),
            ),
        };
        self.limits.admit_requests(headroom.requests);
        has_room
    }

    /// Renews the reservation, with marks that are at least these. If memory is short, they are no higher
    /// than they need be.
    fn renew_reservation(&mut self, requests: usize, results: usize) -> bool {
        let (old_requests, old_results) = (self.headroom.requests, self.headroom.results);
        let usual = (requests.max(old_requests), results.max(old_results));
        let needed = old_requests.min(self.requests.len() + ENTRY_STEP);
        let least = (requests.max(needed), results.max(ENTRY_STEP));
        let has_room = self.reserve_up_to(usual.0, usual.1)
            || least != usual && self.reserve_up_to(least.0, least.1);
        self.headroom.has_refused |= !has_room;
        has_room
    }

    /// Gives back the reservation for a peak of requests that has passed.
    fn lower_marks(&mut self) {
        let (headroom, needed) = (&mut self.headroom, self.requests.len() + ENTRY_STEP);
        let is_quiet = 8 * needed < headroom.requests;
        headroom.quiet_rounds = if is_quiet {
            headroom.quiet_rounds + 1
        } else {
            0
        };
        if is_quiet
            && (std::mem::take(&mut headroom.has_refused) || headroom.quiet_rounds > QUIET_ROUNDS)
        {
            self.reserve_up_to(needed, ENTRY_STEP);
        }
    }

    /// The first reservation, which lets a worker do a little whatever happens later.
    pub fn reserve_headroom(&mut self) -> Result<()> {
        self.headroom.objects_left = OBJECT_STEP;
        let has_room = self.reserve_up_to(ENTRY_STEP, ENTRY_STEP);
        has_room
            .then_some(())
            .ok_or_else(|| shortage("make a worker", "free some memory"))
    }

    #[inline]
    pub(in crate::protocol) fn has_room_for_request(&mut self) -> bool {
        !self.is_at_request_limit() || self.raise_request_mark()
    }

    /// Results that nobody takes hold up new requests too.
    #[cold]
    fn raise_request_mark(&mut self) -> bool {
        let count = self.requests.len();
        let results = self.requests.due_results();
        if count < self.headroom.requests && results <= self.headroom.results {
            self.limits.admit_requests(self.headroom.requests);
            return true;
        }
        self.renew_reservation(count + ENTRY_STEP, results)
    }

    /// Before a result is promised to a place that has `count`.
    #[inline]
    pub fn check_room_for_result(&mut self, is_immediate: bool, count: usize) -> Result<()> {
        match count < self.headroom.results {
            true => Ok(()),
            false => self.raise_result_mark(is_immediate, count),
        }
    }

    /// The reservation for a request covers its result, so only an immediate one is ever refused.
    #[cold]
    fn raise_result_mark(&mut self, is_immediate: bool, count: usize) -> Result<()> {
        if let Some(halt) = self.halt() {
            return Err(halt.error());
        }
        if self.renew_reservation(0, count + ENTRY_STEP) {
            return Ok(());
        }
        self.limits.admit_requests(0);
        if !is_immediate || count < self.headroom.results + RESULT_OVERRUN {
            return Ok(());
        }
        Err(shortage(
            "keep one more result",
            "take the results that have come",
        ))
    }

    /// Before a memory handle, a key or an endpoint is made.
    pub fn check_room_for_object(&mut self, action: &str) -> Result<()> {
        if let Some(halt) = self.halt() {
            return Err(halt.error());
        }
        if self.headroom.objects_left == 0 {
            if !self.renew_reservation(0, 0) {
                return Err(shortage(action, "free some memory"));
            }
            self.headroom.objects_left = OBJECT_STEP;
        }
        self.headroom.objects_left -= 1;
        Ok(())
    }

    /// Called when an arrival of `size` bytes needs new memory.
    pub(in crate::protocol) fn arrivals_grew(&mut self, size: usize) {
        self.headroom.arrived += SMALLEST_ARRIVAL.max(size as u64);
        if self.headroom.arrived >= ARRIVAL_STEP {
            self.check_arrivals();
        }
        if self.is_paused() {
            self.ports.set_busy(0);
        }
    }

    fn check_arrivals(&mut self) {
        self.headroom.arrived = 0;
        if self.renew_reservation(0, 0) {
            self.headroom.shortage = None;
            return;
        }
        // The ends follow what is held downwards, since the application may take what is freed.
        let end = self.budget.held() + ARRIVAL_STEP;
        let ends = self.headroom.shortage.get_or_insert(Shortage {
            credit_ends: end,
            polling_ends: u64::MAX,
        });
        ends.credit_ends = ends.credit_ends.min(end);
        ends.polling_ends = match is_exhausted() {
            true if ends.polling_ends == u64::MAX => self.budget.held().max(ends.credit_ends),
            true => ends.polling_ends.min(end),
            false => u64::MAX,
        };
    }

    /// For housekeeping: lowers the marks, sees whether a shortage has ended, and warns of one that
    /// stops senders.
    pub(in crate::protocol) fn review_headroom(&mut self) {
        self.lower_marks();
        if self.headroom.shortage.is_some() {
            self.check_arrivals();
        }
        if self.withholds_credit() && !std::mem::replace(&mut self.headroom.has_warned, true) {
            let remedy = "their senders wait until you receive some or free other memory";
            log!(
                WARN,
                "{}",
                shortage("keep more unreceived messages", remedy)
            );
        }
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.headroom.shortage.is_some()
    }

    pub(in crate::protocol) fn withholds_credit(&self) -> bool {
        (self.headroom.shortage).is_some_and(|ends| self.budget.held() >= ends.credit_ends)
    }

    /// Whether it leaves frames in its lanes for want of memory.
    pub fn is_paused(&self) -> bool {
        (self.headroom.shortage)
            .is_some_and(|ends| self.budget.held() - self.headroom.unfinished >= ends.polling_ends)
    }
}
