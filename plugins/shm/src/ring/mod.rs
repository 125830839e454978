//! A ring of records of varying length, from one producer to one consumer.
//!
//! A record starts at a cell boundary with one word: its position, kind and length. That word is
//! also its ready flag, so a small message and its flag cross between cores in one cache line, and
//! the consumer writes nothing for it.
//!
//! A position counts bytes and never wraps. A record may run past the last cell, since the memory
//! after that mirrors the ring.
//!
//! The consumer polls the cell after the last record, so that cell must never look ready by
//! chance. Old headers carry old positions. Old payload could be anything, so for a lap after any
//! that may mislead, the producer looks at the next cell before it publishes a record, and clears it if
//! need be. That look may be a cache miss, so a short record's payload is checked as it is written.
//!
//! The producer gets ownership of free cells' cache lines early, by one store to each cell.
//! The misses of adjacent stores overlap, while those within a copy, or of separate messages,
//! are waited for nearly one by one. A prefetch would not do: some CPUs ignore one of a shared line.
//! Only the lines of a reply, and of a burst of long records, are prefetched: there a store would
//! cost more than it gains.

#[cfg(test)]
pub mod tests;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use crate::sync::AtomicU64;

/// The bytes in a cell.
pub const CELL: usize = 64;
/// The bytes before a record's payload.
pub const HEADER: usize = 8;

/// The longest payload of a record of one cell.
pub const ONE_CELL: usize = CELL - HEADER;
/// The longest that follows its header directly, and whose lines are asked for without bookkeeping.
pub const SHORT: usize = ONE_CELL + CELL;
/// How far ahead a burst gets ownership of cache lines.
const AHEAD: u64 = 64 * STEP;
/// The lines of a payload this long are not asked for early: two do not fit the ring, and its copy
/// overlaps its own misses.
const LONG: usize = 30 << 10;
/// The first position. It is odd, and so all are: no zeroed word carries one.
pub const START: u64 = 1;

/// For a number of cells that is not known beforehand.
pub const ANY: u64 = 0;

/// A cell, as a step of a position.
const STEP: u64 = CELL as u64;

/// The memory of a ring. It starts zeroed.
pub trait Cells {
    /// A power of two.
    const BYTES: usize;
    /// The longest payload. It fits beside what the consumer has not published.
    const MAX_PAYLOAD: usize = Self::BYTES * 5 / 8 - HEADER;

    /// The first word of the cell that is `ahead` bytes, less than a lap, after the one at `position`.
    /// Through the mirror, cells that are near one position need no wrap of their own.
    fn word(&self, position: u64, ahead: u64) -> &AtomicU64;
    /// A hint about the cells in `bytes` from a position on.
    fn prefetch_for_store(&self, _position: u64, _bytes: u64) {}
    /// The consumer's published position.
    fn consumed(&self) -> &AtomicU64;
}

/// Stores zero to the first word of each cell in `bytes` from a position on, which is at least one. Runs of
/// a fixed length, of which the last may overlap the one before, take about one instruction for each.
#[inline(always)]
fn clear<C: Cells>(cells: &C, position: u64, bytes: u64) {
    let run = |first: u64, count: u64| {
        (0..count).for_each(|cell| cells.word(position, first + cell * STEP).store(0, Relaxed))
    };
    let ends = |count: u64| [0, bytes - count * STEP].map(|first| run(first, count));
    if bytes > 8 * STEP {
        ends(8);
        let mut first = 8 * STEP;
        while first < bytes - 8 * STEP {
            run(first, 8);
            first += 8 * STEP;
        }
    } else if bytes > 4 * STEP {
        ends(4);
    } else if bytes > 2 * STEP {
        ends(2);
    } else {
        ends(1);
    }
    // A payload may reach the same cells through the mirror.
    compiler_fence(SeqCst);
}

/// Where the cell at a position starts in the ring.
#[inline]
pub fn offset_of<C: Cells>(position: u64) -> usize {
    position as usize & (C::BYTES - CELL)
}

/// The bytes in the record of a payload of at most `MAX_PAYLOAD`.
#[inline]
fn size_for(length: usize) -> u64 {
    ((length + (HEADER + CELL - 1)) & !(CELL - 1)) as u64
}

/// Where the payload starts in a record that is not short. It ends where its cells do: that aligns the
/// application's bytes, whose number is usually round, whatever comes before them.
#[inline]
fn padding_for(length: usize) -> usize {
    size_for(length) as usize - length
}

/// A header has the low half of its position, then 24 bits of length, and then the kind.
#[inline]
pub fn header(position: u64, kind: u8, length: usize) -> u64 {
    u64::from(position as u32) | (length as u64 | u64::from(kind) << 24) << 32
}

#[inline]
fn is_header(word: u64, position: u64) -> bool {
    word as u32 == position as u32
}

pub struct Producer {
    position: u64,
    /// The consumer's position when it was last read.
    consumed: u64,
    /// A record that ends here or earlier fits, as does a short one that starts earlier. The two cells
    /// after either are free too, and may be cleared.
    limit: u64,
    /// Cells before this position may start with old payload that looks like a header.
    dirty_until: u64,
    /// The end of the cells whose lines were last asked for. It is never past `limit`.
    owned_until: u64,
}

impl Default for Producer {
    fn default() -> Self {
        Self {
            position: START,
            consumed: START,
            limit: 0,
            dirty_until: 0,
            owned_until: 0,
        }
    }
}

impl Producer {
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The consumer's position when it was last read.
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Reads the consumer's position.
    #[inline]
    pub fn refresh<C: Cells>(&mut self, cells: &C) {
        // Pairs with the store in `Consumer::publish`: the consumer's reads precede our writes.
        let published = cells.consumed().load(Acquire) / STEP * STEP + START;
        self.consumed = published.min(self.position).max(self.consumed);
        self.limit = self.consumed + C::BYTES as u64 - 3 * STEP;
    }

    /// `reserve`, where that needs neither the consumer's position nor more cache lines.
    #[inline]
    pub fn reserve_at_once<C: Cells>(&self, length: usize) -> Option<usize> {
        let offset = offset_of::<C>(self.position);
        if length <= SHORT {
            return (self.position < self.limit).then_some(offset + HEADER);
        }
        let fits = length < LONG && self.position + size_for(length) <= self.owned_until;
        fits.then(|| offset + padding_for(length))
    }

    /// Makes room for a payload of at most `MAX_PAYLOAD` bytes, and returns its offset.
    #[inline]
    pub fn reserve<C: Cells>(&mut self, cells: &C, length: usize) -> Option<usize> {
        let end = self.position + size_for(length);
        if end > self.limit {
            self.refresh(cells);
        }
        if length <= SHORT {
            return self.reserve_at_once::<C>(length);
        }
        self.own_lines(cells, length);
        (end <= self.limit).then_some(offset_of::<C>(self.position) + padding_for(length))
    }

    /// `own_lines` after a record of two cells that starts at `position`, for another like it.
    #[inline]
    pub fn own_second_line<C: Cells>(&self, cells: &C, position: u64) {
        cells.word(position, 3 * STEP).store(0, Relaxed);
        // A payload may reach the same cell through the mirror.
        compiler_fence(SeqCst);
    }

    /// Whether a burst of short records would gain from `own_lines_ahead`.
    #[inline]
    pub fn lacks_lines(&self) -> bool {
        self.position >= self.owned_until
    }

    /// Gets ownership of the next lines of a burst of short records, as far as they are free. It takes no
    /// more than the ring has carried so far, so that one message to each of many peers costs no new pages.
    pub fn own_lines_ahead<C: Cells>(&mut self, cells: &C) {
        let ahead = AHEAD.min(self.position - START);
        self.own(cells, self.position, self.position + ahead);
    }

    /// The same for a next record of `length` that is not short. It leaves the first line, which the
    /// consumer is about to poll, and goes no further than the last: the consumer's prefetcher would
    /// take those back before they are written.
    #[inline(always)]
    pub fn own_lines<C: Cells>(&mut self, cells: &C, length: usize) {
        if length < LONG {
            self.own(
                cells,
                self.position + STEP,
                self.position + size_for(length),
            );
        }
    }

    #[inline(always)]
    fn own<C: Cells>(&mut self, cells: &C, start: u64, end: u64) {
        let (start, end) = (start.max(self.owned_until), end.min(self.limit));
        if start < end {
            self.owned_until = end;
            clear(cells, start, end - start);
        }
    }

    /// Does without the lines of a next record of `length`, and of one more like it. In a stream of
    /// long records there is no pause in which to ask for them, so their copies get them sooner.
    pub fn forgo_lines<C: Cells>(&mut self, cells: &C, length: usize) {
        let end = self.position + 2 * size_for(length);
        if end > self.limit {
            self.refresh(cells);
        }
        self.owned_until = self.owned_until.max(end.min(self.limit));
    }

    /// `forgo_lines` in a burst, which also starts the misses of the record after the next.
    pub fn prefetch_lines<C: Cells>(&mut self, cells: &C, length: usize) {
        self.forgo_lines(cells, length);
        let start = self.position + size_for(length);
        let bytes = (self.owned_until.saturating_sub(start)).min(AHEAD);
        cells.prefetch_for_store(start, bytes);
    }

    /// Publishes the reserved record, and returns its position. `CELLS` is its size or `ANY`.
    #[inline(always)]
    pub fn commit<const CELLS: u64, C: Cells>(
        &mut self,
        cells: &C,
        kind: u8,
        length: usize,
    ) -> u64 {
        let size = if CELLS == ANY {
            size_for(length)
        } else {
            CELLS * STEP
        };
        debug_assert_eq!(size, size_for(length));
        let (start, end) = (self.position, self.position + size);
        // In every lap a cell gets a header, is checked here or counts as dirty. So only the next one matters.
        let lap = C::BYTES as u64;
        let may_mislead = CELLS == ANY
            || CELLS == 2 && is_header(cells.word(start, STEP).load(Relaxed), start + STEP + lap);
        if may_mislead {
            self.dirty_until = end + lap;
        }
        let next = cells.word(start, size);
        if (may_mislead || end < self.dirty_until) && is_header(next.load(Relaxed), end) {
            next.store(0, Relaxed);
        }
        self.position = end;
        // Pairs with the load in `Consumer::word`: the payload and the clearing precede it.
        (cells.word(start, 0)).store(header(start, kind, length), Release);
        start
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub kind: u8,
    /// The offset of its payload in the ring.
    pub payload: usize,
    /// At most `MAX_PAYLOAD`.
    pub length: usize,
    /// The position after it.
    end: u64,
}

impl Record {
    /// The record at `position`, if `header` is of `kind` and its length is allowed.
    #[inline]
    pub fn decode<C: Cells>(position: u64, header: u64, kind: u8) -> Option<Self> {
        // With any other kind, this is far too long.
        let length = ((header >> 32) as u32).wrapping_sub(u32::from(kind) << 24) as usize;
        let payload = match length {
            ..=SHORT => offset_of::<C>(position) | HEADER,
            _ if length <= C::MAX_PAYLOAD => offset_of::<C>(position) + padding_for(length),
            _ => return None,
        };
        Some(Self {
            kind,
            payload,
            length,
            end: position + size_for(length),
        })
    }
}

/// The producer wrote a record that is too long.
#[derive(Debug)]
pub struct Corrupt;

/// What `Consumer::take` finds.
#[derive(Debug, PartialEq)]
pub enum Next {
    Taken(Record),
    Nothing,
    /// One that it would take after a `publish`, and that is too short to need another.
    Due,
    /// Something that `peek` has to look at.
    Other,
}

pub struct Consumer {
    position: u64,
    /// The position from which `publish` is due.
    publish_at: u64,
}

impl Default for Consumer {
    fn default() -> Self {
        Self {
            position: START,
            publish_at: START + 1,
        }
    }
}

impl Consumer {
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Where the next record starts in the ring.
    #[inline]
    pub fn offset<C: Cells>(&self) -> usize {
        offset_of::<C>(self.position)
    }

    #[inline]
    fn word<C: Cells>(&self, cells: &C) -> u64 {
        // Pairs with the store in `Producer::commit`.
        cells.word(self.position, 0).load(Acquire)
    }

    #[inline]
    pub fn is_ready<C: Cells>(&self, cells: &C) -> bool {
        is_header(self.word(cells), self.position)
    }

    /// The next record, which stays until `advance`.
    #[inline]
    pub fn peek<C: Cells>(&self, cells: &C) -> Result<Option<Record>, Corrupt> {
        let word = self.word(cells);
        let decode = || Record::decode::<C>(self.position, word, (word >> 56) as u8).ok_or(Corrupt);
        is_header(word, self.position).then(decode).transpose()
    }

    #[inline]
    pub fn advance(&mut self, record: Record) {
        self.position = record.end;
    }

    /// `peek` and `advance` in one, for a valid record of `kind` after which `publish` is not due.
    #[inline(always)]
    pub fn take<C: Cells>(&mut self, cells: &C, kind: u8) -> Next {
        let (position, word) = (self.position, self.word(cells));
        if !is_header(word, position) {
            return Next::Nothing;
        }
        match Record::decode::<C>(position, word, kind) {
            Some(record) if record.end < self.publish_at => {
                self.advance(record);
                Next::Taken(record)
            }
            Some(record) if record.length <= C::BYTES / 16 => Next::Due,
            _ => Next::Other,
        }
    }

    /// `publish`, after `Next::Due`. If `is_awaited` then says that the producer must be woken, it
    /// returns false, and `publish` is still due after the next record.
    #[inline(always)]
    pub fn publish_early<C: Cells>(
        &mut self,
        cells: &C,
        is_awaited: impl FnOnce() -> bool,
    ) -> bool {
        self.publish(cells);
        let is_awaited = is_awaited();
        if is_awaited {
            self.publish_at = self.position + 1;
        }
        !is_awaited
    }

    /// Publishing costs the producer a cache miss, so it waits for a quarter of the ring.
    #[inline]
    pub fn should_publish(&self) -> bool {
        self.position >= self.publish_at
    }

    #[inline]
    pub fn publish<C: Cells>(&mut self, cells: &C) {
        self.publish_at = self.position + (C::BYTES / 4) as u64;
        // Pairs with the load in `Producer::refresh`.
        cells.consumed().store(self.position, Release);
    }
}
