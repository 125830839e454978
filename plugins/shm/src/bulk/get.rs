//! The getter's side. A get completes only when the owner can no longer write to its buffer, and
//! succeeds only if the owner still stood behind the bytes after the last of them was read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Events, Outcome, Result, Status, Token, Transfer};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::claim::{Claim, MAX_LENGTH, SERIALS};
use super::keys::{not_covered, peer_covers};
use super::method::{Chooser, Method, Traffic};
use super::records::{ASK, Ask, INLINE, Job, Piece};
use super::{Bulk, copy, cross};
use crate::layout::{JOBS, SLOT_BYTES};
use crate::link::{Link, Stage, violation};
use crate::sharing::{Allocations, Window};

/// An owner that has sent nothing for this long is taken to be away.
const PATIENCE: Duration = Duration::from_micros(8);
/// The most that one kernel copy moves, so that the two sides finish close together.
const LARGEST_PIECE: usize = 512 << 10;

/// What the getter reads in the time that its ask takes to reach the owner, and the answer back.
const HEAD_START: usize = 4096;
/// A buffer of this length does not stay in the cache anyway, so it is written past it.
pub const UNCACHED: u64 = 12 << 20;

/// What each side takes at a time of a split get.
pub fn split_piece(length: usize) -> usize {
    length.div_ceil(2).min(LARGEST_PIECE)
}

struct Get {
    ask: Ask,
    local: usize,
    token: Token,
    method: Method,
    traffic: Traffic,
    /// The allocations of the source and of the buffer, if both lie in one and this side maps it.
    windows: Option<[Window; 2]>,
    /// The bytes that have not landed.
    missing: usize,
    /// Taken by this side when the get started, and not yet read.
    taken: Range<usize>,
    is_asked: bool,
    /// There may be pieces that this side can read.
    can_read: bool,
    started: Option<Instant>,
    error: Option<Error>,
}

impl Get {
    /// Counts bytes that were copied once.
    fn count(&self, bytes: u64, bulk: &mut Bulk) {
        match self.windows {
            Some(_) => bulk.mapped_bytes += bytes,
            None => bulk.single_copy_bytes += bytes,
        }
    }
}

pub struct Gets {
    jobs: VecDeque<Get>,
    /// A bit for each claim word in use.
    used: u32,
    serial: u32,
    single_copy: bool,
    /// By `Traffic`.
    choosers: [Chooser; 2],
    /// Since when nothing has come from the owner.
    quiet_since: Option<Instant>,
    last_end: Option<Instant>,
    /// The bytes in the owner's slots that were read, but are not published as free.
    unfreed: usize,
}

impl Gets {
    pub fn new(single_copy: bool, method: Option<Method>) -> Self {
        Self {
            jobs: VecDeque::new(),
            used: 0,
            serial: 0,
            single_copy,
            choosers: [Traffic::OneWay, Traffic::TwoWay]
                .map(|traffic| Chooser::new(method, traffic)),
            quiet_since: None,
            last_end: None,
            unfreed: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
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
    fn claim(&self, ask: &Ask) -> Claim<'_> {
        Claim {
            word: &self.incoming().claims[ask.job.index as usize].0,
            serial: ask.job.serial,
            length: ask.length as usize,
        }
    }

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
            return Err(Error::new(
                Status::PEER_FAILED,
                "it has disconnected or exited",
            ));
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
        let traffic = if bulk.keys.is_offering() {
            Traffic::TwoWay
        } else {
            Traffic::OneWay
        };
        let Some(method) = windows
            .map(|_| Method::Split)
            .or_else(|| gets.choosers[traffic as usize].start(length, can_read))
        else {
            return Ok(Outcome::Busy);
        };
        (gets.used, gets.serial) = (gets.used | 1 << index, (gets.serial + 1) % SERIALS);
        if gets.jobs.is_empty() {
            gets.quiet_since = None;
        }
        // Alone, this side starts first, and takes its piece before anything is shared.
        let own = match method {
            Method::Read => length.min(LARGEST_PIECE),
            Method::Split if gets.jobs.is_empty() => split_piece(length) + HEAD_START,
            _ => 0,
        };
        let destination = if method == Method::Split {
            transfer.local as u64
        } else {
            0
        };
        let ask = Ask {
            job: Job {
                index,
                serial: gets.serial,
            },
            key,
            address: transfer.remote,
            length: length as u64,
            destination,
            past_cache: (method == Method::Stream).into(),
        };
        let taken = self.claim(&ask).open(own);
        let is_asked = method == Method::Read || self.ask(&ask, windows);
        let started = Some(Instant::now());
        self.gets.jobs.push_back(Get {
            ask,
            local: transfer.local as usize,
            token: transfer.token,
            method,
            traffic,
            windows,
            missing: length,
            taken,
            is_asked,
            can_read,
            started,
            error: None,
        });
        Ok(Outcome::Pending)
    }

    fn ask(&mut self, ask: &Ask, windows: Option<[Window; 2]>) -> bool {
        let target = windows.as_ref().map(|[_, target]| target.as_bytes());
        self.send_record(ASK, ask, target.unwrap_or_default())
    }

    /// The running get that a piece belongs to, with the piece's range checked.
    fn landing(&mut self, piece: &Piece) -> Result<Option<&mut Get>> {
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
        let source = match piece.slot {
            INLINE => (piece.length == inline.len() as u64).then_some(inline.as_ptr()),
            _ if piece.length > SLOT_BYTES as u64 => None,
            slot => self
                .peer_hub()
                .and_then(|hub| hub.slots.get(slot as usize))
                .map(|slot| slot.as_ptr().cast_const()),
        };
        let source = source.ok_or_else(|| violation("a chunk lies outside its slot"))?;
        self.gets.unfreed += piece.length as usize;
        if let Some(get) = self.landing(&piece)? {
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
    fn quiet_time(&mut self) -> Duration {
        let now = Instant::now();
        now - *self.gets.quiet_since.get_or_insert(now)
    }

    pub(super) fn piece_written(&mut self, piece: Piece, bulk: &mut Bulk) -> Result<()> {
        if let Some(get) = self.landing(&piece)? {
            get.count(piece.length, bulk);
        }
        Ok(())
    }

    pub(super) fn refused(&mut self, job: Job) {
        if let Some(at) = self.gets.jobs.iter().position(|get| get.ask.job == job) {
            self.fail_get(at, &not_covered());
        }
    }

    fn fail_get(&mut self, at: usize, cause: &Error) {
        self.claim(&self.gets.jobs[at].ask).close();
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
                self.gets.jobs[at].is_asked = self.ask(&ask, windows);
            }
        }
        if self.has_record() {
            return 0;
        }
        if self.gets.unfreed > 0 && (self.gets.jobs.is_empty() || self.quiet_time() > PATIENCE / 4)
        {
            self.free_slots(true);
        }
        let Some(at) = self.gets.jobs.iter().position(|get| get.can_read) else {
            return 0;
        };
        let Get { ask, method, .. } = self.gets.jobs[at];
        let bytes = if method == Method::Split {
            split_piece(ask.length as usize)
        } else if method == Method::Read {
            LARGEST_PIECE
        } else {
            if self.quiet_time() < PATIENCE {
                return 0;
            }
            LARGEST_PIECE / 4
        };
        let taken = std::mem::take(&mut self.gets.jobs[at].taken);
        match Some(taken)
            .filter(|taken| !taken.is_empty())
            .or_else(|| self.claim(&ask).take_back(bytes))
        {
            Some(range) => self.read_piece(at, range, bulk),
            None => self.gets.jobs[at].can_read = false,
        }
        1
    }

    /// Leaves a piece, and the rest of its get, to the owner, which may have dropped the job.
    fn leave_to_owner(&mut self, at: usize, range: Range<usize>) {
        self.claim(&self.gets.jobs[at].ask).give_back(range);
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
        let is_covered = |link: &mut Self| {
            link.peer_hub()
                .is_some_and(|hub| peer_covers(hub, ask.key, ask.address, ask.length))
        };
        if self.peer_hub().is_none() {
            return self.leave_to_owner(at, range);
        }
        if !is_covered(self) || range.len() > missing {
            return self.fail_get(at, &not_covered());
        }
        let (local, remote) = (local + range.start, ask.address + range.start as u64);
        let view = windows.and_then(|[source, _]| bulk.views.find(&source, remote, range.len()));
        if view.is_none() && (self.process.pid == 0 || !self.gets.single_copy) {
            return self.leave_to_owner(at, range);
        }
        // SAFETY: the range lies in the get's buffer, which is valid until the completion, and
        // in the view.
        let read = unsafe {
            match view {
                Some(view) => {
                    copy::copy(
                        view as *const u8,
                        local as *mut u8,
                        range.len(),
                        ask.length >= UNCACHED,
                    );
                    Ok(())
                }
                None => cross::copy(self.process.pid, false, local, remote, range.len()),
            }
        };
        match read {
            _ if !self.peer_was_just_there() => self.fail_get(
                at,
                &Error::new(Status::PEER_FAILED, "it has disconnected or exited"),
            ),
            Ok(()) if !is_covered(self) => self.fail_get(at, &not_covered()),
            Ok(()) => {
                let get = &mut self.gets.jobs[at];
                get.missing -= range.len();
                get.can_read = range.start > 0;
                get.count(range.len() as u64, bulk);
            }
            Err(error) => {
                self.gets.single_copy &= error == Errno::FAULT;
                self.leave_to_owner(at, range);
            }
        }
    }

    /// Whether a piece that the owner took before the claims were closed may still be landing.
    pub fn peer_may_write(&self) -> bool {
        // Pairs with the store in `write_piece`: either that sees the closed claim, or this the flag.
        self.gets.jobs.iter().any(|get| get.ask.destination != 0)
            && self.incoming().writing.0.load(SeqCst) != 0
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
            let closed = || {
                self.peer_has_closed()
                    .then(|| Error::new(Status::PEER_FAILED, "it has disconnected or exited"))
            };
            events.completed(
                get.token,
                get.error.or_else(closed).as_ref().map_or(Ok(0), Err),
            );
            // Gets that overlap are timed from one completion to the next.
            let now = Instant::now();
            let last = self.gets.last_end.replace(now);
            let time = get
                .started
                .map(|started| now - last.map_or(started, |last| last.max(started)));
            if get.windows.is_none() {
                self.gets.choosers[get.traffic as usize].ended(get.ask.length as usize, time);
            }
            count += 1;
        }
        count
    }
}
