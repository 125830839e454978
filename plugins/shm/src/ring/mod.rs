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
//! chance. Old headers carry old positions. Old payload could be anything, so the producer
//! looks at the next cell before it publishes a record, and clears it if need be.
//!
//! The producer gets ownership of free cells' cache lines early, by one store to each cell.
//! The misses of adjacent stores overlap, while those within a copy, or of separate messages,
//! are waited for nearly one by one. A prefetch would not do: some CPUs ignore one of a shared line.
//! Only the lines of a reply, and of a burst of long records, are prefetched: there a store would
//! cost more than it gains.

#[cfg(test)]
pub mod tests;

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::atomic::compiler_fence;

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
/// How many lines a consumer that polls takes back.
const AGAIN: usize = 8;
/// The lines of a payload this long are not asked for early: two do not fit the ring, and its copy
/// overlaps its own misses.
const LONG: usize = 30 << 10;
/// The first position. It is a multiple of every ring's size, and no zeroed word carries it.
pub const START: u64 = 1 << 16;

/// A cell, as a step of a position.
const STEP: u64 = CELL as u64;

/// The memory of a ring. It starts zeroed.
pub trait Cells {
    /// A power of two.
    const BYTES: usize;
    /// The longest payload. It fits beside what the consumer has not published.
    const MAX_PAYLOAD: usize = Self::BYTES * 5 / 8 - HEADER;

    /// The first word of the cell at a position.
    fn load(&self, position: u64, order: Ordering) -> u64;
    fn store(&self, position: u64, word: u64, order: Ordering);
    /// Stores zero to the first word of `count` cells, which is at least one.
    fn clear(&self, position: u64, count: usize);
    /// A hint about these of the cells from a position on.
    fn prefetch_for_store(&self, _position: u64, _cells: Range<usize>) {}
    /// The consumer's published position.
    fn load_consumed(&self, order: Ordering) -> u64;
    fn store_consumed(&self, position: u64, order: Ordering);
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
    word as u32 == position as u32 && word >> 56 != 0
}

pub struct Producer {
    position: u64,
    /// The consumer's position when it was last read.
    consumed: u64,
    /// A record that ends here or earlier fits, as does a short one that starts earlier. The two cells
    /// after either are free too, and may be cleared.
    limit: u64,
    /// Cells before this position may start with old payload.
    dirty_until: u64,
    /// The end of the cells whose lines were last asked for. It is never past `limit`.
    owned_until: u64,
    /// That of the last record's payload.
    last_length: usize,
}

impl Default for Producer {
    fn default() -> Self {
        Self {
            position: START,
            consumed: START,
            limit: 0,
            dirty_until: 0,
            owned_until: 0,
            last_length: 0,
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
        let published = cells.load_consumed(Acquire) / STEP * STEP;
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
        if self.lacks_lines(length, false) {
            self.own_lines(cells, length, false);
        }
        (end <= self.limit).then_some(offset_of::<C>(self.position) + padding_for(length))
    }

    /// Asks for the next cell's line, which the consumer polls, for a record like the last that follows at
    /// once. Its prefetcher has taken back the lines after that, so the first few are asked for again.
    ///
    /// A store would hold up all that the caller stores on its way to that record, until the line is there.
    #[inline]
    pub fn own_next_lines<C: Cells>(&self, cells: &C) {
        let own = |lines: Range<usize>| cells.prefetch_for_store(self.position, lines);
        own(0..1);
        if self.last_length > ONE_CELL {
            own(1..2);
            if self.last_length > SHORT {
                own(2..4);
                if self.last_length > SHORT + 2 * CELL {
                    own(4..AGAIN);
                }
            }
        }
    }

    /// `own_lines` outside a burst, for a record of two cells that starts at `position`.
    #[inline]
    pub fn own_second_line<C: Cells>(&self, cells: &C, position: u64) {
        cells.store(position + STEP, 0, Relaxed);
        // A payload may reach the same cell through the mirror.
        compiler_fence(Ordering::SeqCst);
    }

    /// Whether a next record of `length` would gain from `own_lines`.
    #[inline]
    pub fn lacks_lines(&self, length: usize, is_burst: bool) -> bool {
        match length {
            ..=SHORT => is_burst && self.position >= self.owned_until,
            _ => self.position + size_for(length) > self.owned_until && length < LONG,
        }
    }

    /// Gets ownership of the lines of a next record of `length`, as far as they are free. Outside a
    /// burst it leaves the first, which the consumer is about to poll, and goes no further than the
    /// last: the consumer's prefetcher would take those back before they are written.
    #[inline]
    pub fn own_lines<C: Cells>(&mut self, cells: &C, length: usize, is_burst: bool) {
        let (first, size) = match is_burst {
            true => (self.position, size_for(length).max(AHEAD)),
            false => (self.position + STEP, size_for(length)),
        };
        let (start, end) = (
            first.max(self.owned_until),
            self.limit.min(self.position + size),
        );
        if start < end {
            self.owned_until = end;
            cells.clear(start, ((end - start) / STEP) as usize);
            // A payload may reach the same cells through the mirror.
            compiler_fence(Ordering::SeqCst);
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
        cells.prefetch_for_store(start, 0..(bytes / STEP) as usize);
    }

    /// Publishes the reserved record. `kind` is not 0.
    pub fn commit<C: Cells>(&mut self, cells: &C, kind: u8, length: usize) {
        self.commit_sized(cells, kind, length, size_for(length));
    }

    /// `commit`, for a caller that knows the record's size. Returns its end.
    #[inline(always)]
    pub fn commit_sized<C: Cells>(&mut self, cells: &C, kind: u8, length: usize, size: u64) -> u64 {
        let (start, end) = (self.position, self.position + size);
        if size > STEP {
            self.dirty_until = end + C::BYTES as u64;
        }
        if (size > STEP || end < self.dirty_until) && cells.load(end, Relaxed) as u32 == end as u32
        {
            cells.store(end, 0, Relaxed);
        }
        (self.position, self.last_length) = (end, length);
        // Pairs with the load in `Consumer::word`: the payload and the clearing precede it.
        cells.store(start, header(start, kind, length), Release);
        end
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
        let length = ((header >> 32) ^ u64::from(kind) << 24) as usize;
        let start = match length {
            ..=SHORT => HEADER,
            _ if length <= C::MAX_PAYLOAD => padding_for(length),
            _ => return None,
        };
        Some(Self {
            kind,
            payload: offset_of::<C>(position) + start,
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
        cells.load(self.position, Acquire)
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
    #[inline]
    pub fn take<C: Cells>(&mut self, cells: &C, kind: u8) -> Next {
        let (position, word) = (self.position, self.word(cells));
        if word as u32 != position as u32 {
            return Next::Nothing;
        }
        let record = Record::decode::<C>(position, word, kind);
        let record = record.filter(|record| record.end < self.publish_at);
        (record.inspect(|&record| self.advance(record))).map_or(Next::Other, Next::Taken)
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
        cells.store_consumed(self.position, Release);
    }
}
