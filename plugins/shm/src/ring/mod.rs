//! A ring of records of varying length, from one producer to one consumer.
//!
//! A record starts at a cell boundary with one word: its position, kind and length. That word is
//! also its ready flag, so a small message and its flag cross between cores in one cache line, and
//! the consumer writes nothing for it.
//!
//! A record may run past the last cell, since the memory after that mirrors the ring.
//!
//! The consumer polls the cell after the last record, so that cell must never look ready by
//! chance. Old headers carry old positions. Old payload could be anything, so the producer
//! looks at the next cell before it publishes a record, and clears it if need be.
//!
//! The producer *takes* free cells' cache lines from the consumer early, with one store to each.
//! The misses of adjacent stores overlap, while those within a copy, or of separate messages, are
//! waited for nearly one by one. A prefetch does not do it: AMD CPUs ignore one of a shared line.

#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::atomic::compiler_fence;

/// The bytes in a cell.
pub const CELL: usize = 64;
/// The bytes before a record's payload.
pub const HEADER: usize = 8;

/// How many cells a burst takes at once. They fit in a store buffer.
const AHEAD: u64 = 32;

/// The memory of a ring. It starts zeroed.
pub trait Cells {
    /// A power of two.
    const COUNT: usize;
    /// The longest payload. It fits beside what the consumer has not published.
    const MAX_PAYLOAD: usize = Self::COUNT * 5 / 8 * CELL - HEADER;

    /// The first word of a cell.
    fn load(&self, cell: usize, order: Ordering) -> u64;
    fn store(&self, cell: usize, word: u64, order: Ordering);
    /// Starts to take one free cell's line.
    #[inline(always)]
    fn take_line(&self, cell: usize) {
        self.store(cell, 0, Relaxed);
    }
    /// The number of cells that the consumer is done with.
    fn load_consumed(&self, order: Ordering) -> u64;
    fn store_consumed(&self, cells: u64, order: Ordering);
}

#[inline(always)]
fn cells_for(length: usize) -> usize {
    // Unlike `div_ceil`, this is two instructions. Lengths are far too small to overflow.
    (length + (HEADER + CELL - 1)) / CELL
}

#[inline(always)]
fn header(position: u64, kind: u8, length: usize) -> u64 {
    position << 32 | (length as u64) << 8 | u64::from(kind)
}

#[inline(always)]
fn is_header(word: u64, position: u64) -> bool {
    word >> 32 == position & 0xffff_ffff && word as u8 != 0
}

/// Where a payload starts in its record. One of several cells ends where they do: that aligns the
/// application's bytes, whose number is usually round, whatever comes before them.
#[inline(always)]
pub fn payload_offset(length: usize) -> usize {
    if length <= CELL - HEADER {
        HEADER
    } else {
        cells_for(length) * CELL - length
    }
}

#[derive(Default)]
pub struct Producer {
    /// In cells, since the start.
    position: u64,
    /// The consumer's position when it was last read.
    consumed: u64,
    /// Cells before this position may start with old payload.
    dirty_until: u64,
    /// The end of the cells whose lines were last taken.
    taken: u64,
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
    pub fn refresh(&mut self, cells: &impl Cells) {
        // Pairs with the store in `Consumer::publish`: the consumer's reads precede our writes.
        self.consumed = cells
            .load_consumed(Acquire)
            .clamp(self.consumed, self.position);
    }

    /// `reserve`, where that needs nothing of the consumer, and no lines to be taken.
    #[inline(always)]
    pub fn reserve_at_once<C: Cells>(&self, length: usize) -> Option<usize> {
        let (cell, needed) = (self.position as usize % C::COUNT, cells_for(length));
        let is_ready = needed == 1 || self.position + needed as u64 <= self.taken;
        (is_ready && self.has_room::<C>(needed)).then_some(cell)
    }

    /// Whether the lines of a record of `length` were taken.
    #[inline(always)]
    pub fn has_taken(&self, length: usize) -> bool {
        self.position + cells_for(length) as u64 <= self.taken
    }

    /// Makes room for a payload of at most `MAX_PAYLOAD` bytes, and returns its record's cell.
    #[inline(always)]
    pub fn reserve<C: Cells>(&mut self, cells: &C, length: usize) -> Option<usize> {
        let needed = cells_for(length);
        if !self.has_room::<C>(needed) {
            self.refresh(cells);
        }
        (self.has_room::<C>(needed)).then_some(self.position as usize % C::COUNT)
    }

    /// One cell more is needed, since `commit` may clear it.
    #[inline(always)]
    fn has_room<C: Cells>(&self, needed: usize) -> bool {
        (self.position - self.consumed) as usize + needed < C::COUNT
    }

    /// Takes the next cell's line, which the consumer polls, for a record that follows at once.
    #[inline(always)]
    pub fn take_next<C: Cells>(&self, cells: &C) {
        cells.take_line(self.position as usize % C::COUNT);
    }

    /// Takes the lines that a record of `length` would fill after its first, if they are free.
    #[inline(always)]
    pub fn take_for<C: Cells>(&mut self, cells: &C, length: usize) {
        let end = self.position + cells_for(length) as u64;
        if end > self.taken.max(self.position + 1) {
            self.take(cells, self.position + 1, end);
        }
    }

    /// Takes lines for a burst of short records, many at a time.
    #[inline(always)]
    pub fn take_for_burst<C: Cells>(&mut self, cells: &C, length: usize) {
        if !self.has_taken(length) {
            self.take(
                cells,
                self.position,
                self.position + AHEAD.max(cells_for(length) as u64),
            );
        }
    }

    #[inline(never)]
    fn take<C: Cells>(&mut self, cells: &C, start: u64, end: u64) {
        let start = start.max(self.taken);
        self.taken = end.min(self.consumed + C::COUNT as u64);
        for position in start..self.taken {
            cells.store(position as usize % C::COUNT, 0, Relaxed);
        }
        // A payload may reach the same cells through the mirror.
        compiler_fence(Ordering::SeqCst);
    }

    /// Publishes the reserved record. `kind` is not 0.
    #[inline(always)]
    pub fn commit<C: Cells>(&mut self, cells: &C, kind: u8, length: usize) {
        let end = self.position + cells_for(length) as u64;
        if length > CELL - HEADER {
            self.dirty_until = end + C::COUNT as u64;
        }
        let next = end as usize % C::COUNT;
        if end < self.dirty_until && is_header(cells.load(next, Relaxed), end) {
            cells.store(next, 0, Relaxed);
        }
        // Pairs with the load in `Consumer::peek`: the payload and the clearing precede it.
        cells.store(
            self.position as usize % C::COUNT,
            header(self.position, kind, length),
            Release,
        );
        self.position = end;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub kind: u8,
    pub cell: usize,
    /// At most `MAX_PAYLOAD`.
    pub length: usize,
}

/// The producer wrote a record that is too long.
#[derive(Debug)]
pub struct Corrupt;

#[derive(Default)]
pub struct Consumer {
    position: u64,
    published: u64,
}

impl Consumer {
    /// Where the next record starts.
    #[inline(always)]
    pub fn cell<C: Cells>(&self) -> usize {
        self.position as usize % C::COUNT
    }

    #[inline(always)]
    pub fn is_ready<C: Cells>(&self, cells: &C) -> bool {
        self.ready_word(cells).is_some()
    }

    #[inline(always)]
    fn ready_word<C: Cells>(&self, cells: &C) -> Option<u64> {
        // Pairs with the store in `Producer::commit`.
        let word = cells.load(self.cell::<C>(), Acquire);
        is_header(word, self.position).then_some(word)
    }

    /// The next record, which stays until `advance`.
    #[inline(always)]
    pub fn peek<C: Cells>(&self, cells: &C) -> Result<Option<Record>, Corrupt> {
        let record = self.ready_word(cells).map(|word| Record {
            kind: word as u8,
            cell: self.cell::<C>(),
            length: (word as u32 >> 8) as usize,
        });
        match record {
            Some(record) if record.length > C::MAX_PAYLOAD => Err(Corrupt),
            _ => Ok(record),
        }
    }

    /// Hands on and consumes up to `most` records, for as long as they are of `kind` and there is
    /// no need to publish. Returns how many.
    #[inline(always)]
    pub fn take_run<C: Cells>(
        &mut self,
        cells: &C,
        kind: u8,
        most: u32,
        mut take: impl FnMut(Record),
    ) -> u32 {
        let (mut position, mut left) = (self.position, most);
        let due = self.published + (C::COUNT / 8) as u64;
        loop {
            let cell = position as usize % C::COUNT;
            // Pairs with the store in `Producer::commit`.
            let word = cells.load(cell, Acquire);
            let length = (word as u32 >> 8) as usize;
            if (word >> 32) as u32 != position as u32
                || word as u8 != kind
                || length > C::MAX_PAYLOAD
            {
                break;
            }
            position += cells_for(length) as u64;
            take(Record { kind, cell, length });
            left -= 1;
            if left == 0 || position >= due {
                break;
            }
        }
        self.position = position;
        most - left
    }

    #[inline(always)]
    pub fn advance(&mut self, record: Record) {
        self.position += cells_for(record.length) as u64;
    }

    /// Publishing costs the producer a cache miss, so it waits until it is worth that.
    #[inline(always)]
    pub fn should_publish<C: Cells>(&self) -> bool {
        self.position - self.published >= (C::COUNT / 8) as u64
    }

    #[inline]
    pub fn publish(&mut self, cells: &impl Cells) {
        self.published = self.position;
        // Pairs with the load in `Producer::refresh`.
        cells.store_consumed(self.position, Release);
    }
}
