//! The start of a get: its method, its ask and its first piece. It ends here if nothing is missing
//! after that piece.

use memlane_plugin_api::abi::TRANSFER_SINGLE_COPY;
use memlane_plugin_api::{Outcome, Result, Transfer};
use zerocopy::{FromBytes, IntoBytes};

use super::Bulk;
use super::get::{Get, LARGEST_READ, is_halved, split_piece};
use super::keys::{self, not_covered};
use super::method::{Method, Traffic};
use super::read::Source;
use super::records::{ASK, Ask, Job, Piece, WROTE};
use super::steal::{MAX_LENGTH, SERIALS, left_by};
use crate::clock::{self, Nanos};
use crate::layout::JOBS;
use crate::link::{Link, Stage, peer_gone};
use crate::ring::ONE_CELL;
use crate::sharing::{Allocations, Window};

/// What the getter reads in the time that its ask takes to reach the owner, and the answer back.
const HEAD_START: usize = 4096;

impl Link {
    /// # Safety
    /// The local buffer stays writable until the completion.
    pub(super) unsafe fn start_get(
        &mut self,
        transfer: &Transfer<'_>,
        allocations: &Allocations,
        bulk: &mut Bulk,
    ) -> Result<Outcome> {
        let length = transfer.length;
        let (key, window) = u64::read_from_prefix(transfer.key).map_err(|_| not_covered())?;
        if !(1..=MAX_LENGTH).contains(&length)
            || transfer.remote.checked_add(length as u64).is_none()
        {
            return Err(not_covered());
        }
        if self.stage != Stage::Open {
            return Err(peer_gone());
        }
        // Start the cache misses of the ask and of the key's check.
        self.own_next_lines(ONE_CELL);
        if let Some(control) = &self.peer_control {
            keys::prefetch_entry(control, key);
        }
        let gets = &mut self.gets;
        let index = gets.used.trailing_ones();
        if index as usize >= JOBS {
            return Ok(Outcome::Busy);
        }
        let windows = Window::read_from_bytes(window).ok().and_then(|source| {
            let target = allocations.holding(transfer.local as u64, length as u64)?;
            bulk.views
                .find(&source, transfer.remote, length)
                .map(|_| [source, target])
        });
        let can_read = windows.is_some() || gets.single_copy && self.process.pid != 0;
        let traffic = if bulk.keys.is_sending() {
            Traffic::TwoWay
        } else {
            Traffic::OneWay
        };
        let chooser = &mut gets.choosers[traffic as usize];
        let given = match windows {
            Some(_) => Some(Method::Split),
            None if can_read && transfer.flags & TRANSFER_SINGLE_COPY != 0 => chooser.single_copy(),
            None => None,
        };
        let Some(method) = given.or_else(|| chooser.start(length, can_read)) else {
            return Ok(Outcome::Busy);
        };
        let source = Source {
            key,
            address: transfer.remote,
            length,
        };
        let (local, chooser) = (transfer.local as usize, given.is_none().then_some(traffic));
        if given.is_none() && method == Method::Read && length <= LARGEST_READ {
            let started = clock::now();
            // SAFETY: the caller's promise.
            match unsafe { self.read(source, None, local, 0..length, bulk) } {
                Ok(Some(ended)) => return self.end_at_once(chooser, length, (started, ended)),
                Ok(None) => {}
                Err(error) => {
                    self.gets.choosers[traffic as usize].ended(length, None);
                    return Err(error);
                }
            }
        }
        let gets = &mut self.gets;
        let serial = (gets.serials[index as usize] + 1) % SERIALS;
        gets.serials[index as usize] = serial;
        let is_alone = gets.jobs.is_empty();
        // Alone, this side starts first. Otherwise it takes its half only if that is one piece.
        let own = match method {
            Method::Split if is_alone => split_piece(length) + HEAD_START,
            Method::Split if is_halved(length) => split_piece(length),
            _ => 0,
        };
        let destination = if method == Method::Split {
            transfer.local as u64
        } else {
            0
        };
        let ask = Ask {
            job: Job { index, serial },
            key,
            address: transfer.remote,
            length: length as u64,
            destination,
            past_cache: (method == Method::Stream).into(),
            left: left_by(own, length) as u32,
        };
        let mut taken = self.work(&ask).open();
        let is_asked = method == Method::Read || ask.left == 0 || self.ask(&ask, windows.as_ref());
        let (started, mut missing) = (clock::now(), length);
        let window = windows.as_ref().map(|[source, _]| source);
        // A read that fails here is made again by progress, which deals with that.
        if is_alone
            && can_read
            && !taken.is_empty()
            // SAFETY: the caller's promise.
            && let Ok(Some(ended)) = unsafe { self.read(source, window, local, taken.clone(), bulk) }
        {
            (missing, taken) = (taken.start, 0..0);
            if missing == 0 || self.take_written(ask.job, missing) {
                bulk.count_single_copy(missing as u64, window.is_some());
                return self.end_at_once(chooser, length, (started, ended));
            }
        }
        self.gets.used |= 1 << index;
        self.gets.jobs.push_back(Get {
            ask,
            local,
            token: transfer.token,
            method,
            chooser,
            windows,
            missing,
            taken,
            is_asked,
            can_read,
            started: Some(started),
            error: None,
        });
        if is_alone {
            self.gets.quiet_since = None;
        }
        Ok(Outcome::Pending)
    }

    /// Consumes the next record if it says that the first `length` bytes of `job` are written.
    #[inline]
    fn take_written(&mut self, job: Job, length: usize) -> bool {
        let front = Piece::written(job, &(0..length));
        let Ok(Some(record)) = self.consumer.peek(self.incoming()) else {
            return false;
        };
        // SAFETY: the record is consumed only after this.
        let is_front =
            record.kind == WROTE && unsafe { self.incoming().bytes(record) } == front.as_bytes();
        if is_front {
            self.consumer.advance(record);
            self.publish_if_due();
        }
        is_front
    }

    #[inline]
    fn end_at_once(
        &mut self,
        chooser: Option<Traffic>,
        length: usize,
        span: (Nanos, Nanos),
    ) -> Result<Outcome> {
        self.get_ended(chooser, length, Some(span));
        match self.peer_has_closed() {
            true => Err(peer_gone()),
            false => Ok(Outcome::Done),
        }
    }

    #[inline]
    pub(super) fn ask(&mut self, ask: &Ask, windows: Option<&[Window; 2]>) -> bool {
        let target = windows.map(|[_, target]| target.as_bytes());
        self.send_record(ASK, ask, target.unwrap_or_default())
    }
}
