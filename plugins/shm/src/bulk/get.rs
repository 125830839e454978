//! The getter's side. A get completes only when the owner can no longer write to its buffer, and
//! succeeds only if the range was still registered and the owner connected after the last read.

use std::collections::VecDeque;
use std::ops::Range;

use memlane_plugin_api::{Error, Events, Result, Token};

use super::keys::not_covered;
use super::method::{Chooser, Method, Traffic};
use super::read::Source;
use super::records::{Ask, INLINE, Job, Piece};
use super::slots::map_pages;
use super::steal::Work;
use super::{Bulk, copy};
use crate::clock::{self, MICROSECOND, Nanos};
use crate::layout::{JOBS, SLOT_BYTES, SLOTS};
use crate::link::{Link, peer_gone, violation};
use crate::ring::ONE_CELL;
use crate::sharing::Window;

/// An owner that has sent nothing for this long is taken to be away.
const PATIENCE: Nanos = 8 * MICROSECOND;
/// Longer than the host takes between two gets that it has ready, and shorter than a round trip.
const AT_ONCE: Nanos = MICROSECOND;
/// The most that one kernel copy moves, so that the two sides finish close together.
const LARGEST_PIECE: usize = 512 << 10;
/// The same without the owner's help, so that other links get their turn.
pub(super) const LARGEST_READ: usize = 2 << 20;

/// A buffer of this length does not stay in the cache anyway, so it is written past it.
pub const UNCACHED: u64 = 12 << 20;

/// What each side takes at a time of a split get.
pub fn split_piece(length: usize) -> usize {
    length.div_ceil(2).min(LARGEST_PIECE)
}

/// Whether each side of a split get keeps to its half, unless the owner is away. A buffer that is
/// used again then finds each half in the right cache.
pub(super) fn is_halved(length: usize) -> bool {
    length <= LARGEST_PIECE
}

pub(super) struct Get {
    pub(super) ask: Ask,
    pub(super) local: usize,
    pub(super) token: Token,
    pub(super) method: Method,
    /// The one that chose its method, if any did.
    pub(super) chooser: Option<Traffic>,
    /// The allocations of the source and of the buffer, if both lie in one and this side maps it.
    pub(super) windows: Option<[Window; 2]>,
    /// The bytes that have not arrived.
    pub(super) missing: usize,

    /// Taken by this side when the get started, and not yet read.
    pub(super) taken: Range<usize>,
    pub(super) is_asked: bool,
    /// There may be pieces that this side can read.
    pub(super) can_read: bool,
    pub(super) started: Option<Nanos>,
    pub(super) error: Option<Error>,
}

pub struct Gets {
    pub(super) jobs: VecDeque<Get>,
    /// A bit for each work-stealing word in use.
    pub(super) used: u32,
    /// The last job of each.
    pub(super) serials: [u32; JOBS],
    pub(super) single_copy: bool,
    /// By `Traffic`.
    pub(super) choosers: [Chooser; 2],
    /// Since when nothing has come from the owner.
    pub(super) quiet_since: Option<Nanos>,
    last_end: Option<Nanos>,
    /// The bytes in the owner's slots that were read, but are not published as free.
    unfreed: usize,
    has_mapped_slots: bool,
}

impl Gets {
    pub fn new(single_copy: bool, method: Option<Method>) -> Self {
        Self {
            jobs: VecDeque::new(),
            used: 0,
            serials: [0; JOBS],
            single_copy,
            choosers: [Traffic::OneWay, Traffic::TwoWay]
                .map(|traffic| Chooser::new(method, traffic)),
            quiet_since: None,
            last_end: None,
            unfreed: 0,
            has_mapped_slots: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// It has no gets, and owes the owner no slots.
    pub(super) fn is_idle(&self) -> bool {
        self.is_empty() && self.unfreed == 0
    }

    /// What a get added to the time in which the connection was busy. Gets that overlap, or follow
    /// one another at once, are timed from one end to the next.
    fn time_of(&mut self, started: Nanos, ended: Nanos) -> Nanos {
        let last = self.last_end.replace(ended);
        ended
            - last
                .filter(|&last| last + AT_ONCE > started)
                .unwrap_or(started)
    }

    /// Whether progress would do something even if nothing comes from the owner.
    pub fn can_advance(&self) -> bool {
        self.unfreed > 0 && !self.jobs.is_empty()
            || self
                .jobs
                .iter()
                .any(|get| get.can_read || get.missing == 0 || get.error.is_some())
    }
}

impl Link {
    pub(super) fn work(&self, ask: &Ask) -> Work<'_> {
        ask.work(self.incoming())
    }

    /// The running get that a piece belongs to, with the piece's range checked.
    fn account_piece(&mut self, piece: &Piece) -> Result<Option<&mut Get>> {
        self.gets.quiet_since = None;
        let Some(get) = self
            .gets
            .jobs
            .iter_mut()
            .find(|get| get.ask.job == piece.job && get.error.is_none())
        else {
            return Ok(None);
        };
        if piece.length > get.missing as u64 || piece.offset > get.ask.length - piece.length {
            return Err(violation("a piece lies outside its get"));
        }
        get.missing -= piece.length as usize;
        Ok(Some(get))
    }

    pub(super) fn chunk_arrived(
        &mut self,
        piece: Piece,
        inline: &[u8],
        bulk: &mut Bulk,
    ) -> Result<()> {
        if piece.place != INLINE && !std::mem::replace(&mut self.gets.has_mapped_slots, true) {
            self.peer_control().inspect(|control| map_pages(control));
        }
        let source = match piece.place {
            INLINE => (piece.length == inline.len() as u64).then_some(inline.as_ptr()),
            place if place.saturating_add(piece.length) > (SLOTS * SLOT_BYTES) as u64 => None,
            place => (self.peer_control()).map(|control| {
                control
                    .slots
                    .as_ptr()
                    .wrapping_add(place as usize)
                    .cast_const()
            }),
        };
        let source = source.ok_or_else(|| violation("a chunk lies outside the slots"))?;
        self.gets.unfreed += piece.length as usize;
        if let Some(get) = self.account_piece(&piece)? {
            // SAFETY: both ranges were checked, and the buffer is valid until the completion.
            unsafe {
                copy::copy(
                    source,
                    (get.local + piece.offset as usize) as *mut u8,
                    piece.length as usize,
                    get.ask.length >= UNCACHED,
                )
            };
            bulk.pipelined_bytes += piece.length;
        }
        Ok(())
    }

    /// Publishing frees the owner's slots, but waits for a cache miss. So it is put off until a get
    /// ends, the owner is `overdue`, or enough is freed to be worth it.
    pub(super) fn free_slots(&mut self, overdue: bool) {
        if self.gets.unfreed >= if overdue { 1 } else { 2 * SLOT_BYTES } {
            self.gets.unfreed = 0;
            self.publish();
        }
    }

    /// For how long nothing has come from the owner.
    fn quiet_time(&mut self) -> Nanos {
        let now = clock::now();
        now - *self.gets.quiet_since.get_or_insert(now)
    }

    pub(super) fn piece_written(&mut self, piece: Piece, bulk: &mut Bulk) -> Result<()> {
        if let Some(get) = self.account_piece(&piece)? {
            bulk.count_single_copy(piece.length, get.windows.is_some());
        }
        Ok(())
    }

    pub(super) fn refused(&mut self, job: Job) {
        if let Some(at) = self.gets.jobs.iter().position(|get| get.ask.job == job) {
            self.fail_get(at, &not_covered());
        }
    }

    fn fail_get(&mut self, at: usize, cause: &Error) {
        self.work(&self.gets.jobs[at].ask).close();
        let get = &mut self.gets.jobs[at];
        get.can_read = false;
        get.error.get_or_insert_with(|| cause.clone());
    }

    pub(super) fn fail_gets(&mut self, cause: &Error) {
        (0..self.gets.jobs.len()).for_each(|at| self.fail_get(at, cause));
    }

    /// Sends the asks that found no room, and reads one piece if that is due.
    pub(super) fn advance_gets(&mut self, bulk: &mut Bulk) -> u32 {
        for at in 0..self.gets.jobs.len() {
            if let Get {
                ask,
                windows,
                is_asked: false,
                ..
            } = self.gets.jobs[at]
            {
                self.gets.jobs[at].is_asked = self.ask(&ask, windows.as_ref());
            }
        }
        if self.has_record() {
            return 0;
        }
        if self.gets.unfreed > 0 && (self.gets.jobs.is_empty() || self.quiet_time() > PATIENCE / 4)
        {
            self.free_slots(true);
        }
        if self.read_taken(bulk) {
            return 1;
        }
        let Some(at) = self.gets.jobs.iter().position(|get| get.can_read) else {
            return 0;
        };
        let Get { ask, method, .. } = self.gets.jobs[at];
        let bytes = if method == Method::Split && !is_halved(ask.length as usize) {
            split_piece(ask.length as usize)
        } else if method == Method::Read {
            LARGEST_READ
        } else {
            if self.quiet_time() < PATIENCE {
                return 0;
            }
            if ask.destination != 0 {
                LARGEST_PIECE
            } else {
                LARGEST_PIECE / 4
            }
        };
        match self.work(&ask).take_back(bytes) {
            Some(range) => self.read_piece(at, range, bulk),
            None => self.gets.jobs[at].can_read = false,
        }
        1
    }

    /// Reads the oldest piece that was taken at the start of its get, if there is one.
    fn read_taken(&mut self, bulk: &mut Bulk) -> bool {
        let is_due = |get: &Get| get.can_read && !get.taken.is_empty();
        let Some(at) = self.gets.jobs.iter().position(is_due) else {
            return false;
        };
        let taken = std::mem::take(&mut self.gets.jobs[at].taken);
        self.read_piece(at, taken, bulk);
        true
    }

    /// Leaves a piece, and the rest of its get, to the owner, which may have dropped the job.
    fn leave_to_owner(&mut self, at: usize, range: Range<usize>) {
        self.work(&self.gets.jobs[at].ask).give_back(range);
        let get = &mut self.gets.jobs[at];
        (get.can_read, get.is_asked, get.started) = (false, false, None);
    }

    fn read_piece(&mut self, at: usize, range: Range<usize>, bulk: &mut Bulk) {
        let Get {
            ask,
            local,
            missing,
            windows,
            ..
        } = self.gets.jobs[at];
        if range.len() > missing {
            return self.fail_get(at, &not_covered());
        }
        let source = Source {
            key: ask.key,
            address: ask.address,
            length: ask.length as usize,
        };
        let window = windows.map(|[source, _]| source);
        // SAFETY: the range lies in the get's buffer, which is valid until the completion.
        match unsafe { self.read(source, window.as_ref(), local, range.clone(), bulk) } {
            Ok(Some(_)) => {
                let get = &mut self.gets.jobs[at];
                (get.missing, get.can_read) = (missing - range.len(), range.start > 0);
            }
            Ok(None) => self.leave_to_owner(at, range),
            Err(error) => self.fail_get(at, &error),
        }
    }

    /// Whether a piece that the owner took before its get was closed may still be being written.
    pub fn peer_may_write(&self) -> bool {
        self.gets.jobs.iter().any(|get| get.ask.destination != 0)
            && self.incoming().writing.is_set()
            && self.peer_is_there()
    }

    pub(super) fn complete_gets(&mut self, events: &mut Events<'_>) -> u32 {
        let mut count = 0;
        while let Some(at) = self
            .gets
            .jobs
            .iter()
            .position(|get| get.missing == 0 || get.error.is_some() && !self.peer_may_write())
        {
            let Some(get) = self.gets.jobs.remove(at) else {
                break;
            };
            self.gets.used &= !(1 << get.ask.job.index);
            let closed = || self.peer_has_closed().then(peer_gone);
            events.completed(
                get.token,
                get.error.or_else(closed).as_ref().map_or(Ok(0), Err),
            );
            let span = get.started.map(|started| (started, clock::now()));
            self.get_ended(get.chooser, get.ask.length as usize, span);
            count += 1;
        }
        count
    }

    /// Tells the get's chooser when it started and ended, if that says how fast its method is.
    #[inline]
    pub(super) fn get_ended(
        &mut self,
        chooser: Option<Traffic>,
        length: usize,
        span: Option<(Nanos, Nanos)>,
    ) {
        let time = span.map(|(started, ended)| self.gets.time_of(started, ended));
        if let Some(traffic) = chooser {
            self.gets.choosers[traffic as usize].ended(length, time);
        }
        // For the host's FIN. If it were asked for sooner, the owner's poll would take it back.
        self.own_next_lines(ONE_CELL);
    }
}
