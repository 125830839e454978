//! A ring of records of varying length, from one producer to one consumer.
//!
//! A record starts at a cell boundary with one word: its position, kind and length. That word is
//! also its ready flag, so a small message and its flag cross between cores in one cache line, and
//! the consumer writes nothing for it.
//!
//! The consumer polls the cell after the last record, so that cell must never look ready by
//! chance. Old headers carry old positions. Old payload could be anything, so the producer
//! remembers which cells hold some, and clears the next one before it publishes a record.

#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The bytes in a cell.
pub const CELL: usize = 64;
/// The bytes before a record's payload.
pub const HEADER: usize = 8;

/// Fills the end of the ring, so that no record wraps.
const PADDING: u8 = 0xff;

/// The memory of a ring. It starts zeroed.
pub trait Cells {
    /// A power of two.
    const COUNT: usize;
    /// The longest payload. With padding and what the consumer has not published, it still fits.
    const MAX_PAYLOAD: usize = Self::COUNT / 4 * CELL - HEADER;

    /// The first word of a cell.
    fn load(&self, cell: usize, order: Ordering) -> u64;
    fn store(&self, cell: usize, word: u64, order: Ordering);
    /// The number of cells that the consumer is done with.
    fn load_consumed(&self, order: Ordering) -> u64;
    fn store_consumed(&self, cells: u64, order: Ordering);
}

#[inline(always)]
fn cells_for(length: usize) -> usize {
    (HEADER + length).div_ceil(CELL)
}

#[inline(always)]
fn header(position: u64, kind: u8, length: usize) -> u64 {
    position << 32 | (length as u64) << 8 | u64::from(kind)
}

pub struct Producer {
    /// In cells, since the start.
    position: u64,
    /// The consumer's position when it was last read.
    consumed: u64,
    /// Which cells start with payload.
    dirty: Box<[bool]>,
}

impl Producer {
    pub fn new<C: Cells>() -> Self {
        Self {
            position: 0,
            consumed: 0,
            dirty: vec![false; C::COUNT].into(),
        }
    }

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

    /// Makes room for a payload of at most `MAX_PAYLOAD` bytes, and returns its record's cell.
    #[inline(always)]
    pub fn reserve<C: Cells>(&mut self, cells: &C, length: usize) -> Option<usize> {
        let (cell, needed) = (self.position as usize % C::COUNT, cells_for(length));
        if cell + needed <= C::COUNT && self.has_room::<C>(needed) {
            Some(cell)
        } else {
            self.reserve_slowly(cells, needed)
        }
    }

    /// One cell more is needed, since `commit` may clear it.
    #[inline(always)]
    fn has_room<C: Cells>(&self, needed: usize) -> bool {
        (self.position - self.consumed) as usize + needed < C::COUNT
    }

    #[inline(never)]
    fn reserve_slowly<C: Cells>(&mut self, cells: &C, needed: usize) -> Option<usize> {
        let cell = self.position as usize % C::COUNT;
        let padding = if cell + needed > C::COUNT {
            C::COUNT - cell
        } else {
            0
        };
        if !self.has_room::<C>(padding + needed) {
            self.refresh(cells);
            if !self.has_room::<C>(padding + needed) {
                return None;
            }
        }
        if padding > 0 {
            self.commit(cells, PADDING, padding * CELL - HEADER);
        }
        Some(self.position as usize % C::COUNT)
    }

    /// Publishes the reserved record. `kind` is neither 0 nor 255.
    #[inline(always)]
    pub fn commit<C: Cells>(&mut self, cells: &C, kind: u8, length: usize) {
        let (cell, used) = (self.position as usize % C::COUNT, cells_for(length));
        if used > 1 {
            self.dirty[cell + 1..cell + used].fill(true);
        }
        let next = (cell + used) % C::COUNT;
        if self.dirty[next] {
            self.dirty[next] = false;
            cells.store(next, 0, Relaxed);
        }
        // Pairs with the load in `Consumer::peek`: the payload and the clearing precede it.
        cells.store(cell, header(self.position, kind, length), Release);
        self.position += used as u64;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub kind: u8,
    pub cell: usize,
    /// Checked to lie inside the ring.
    pub length: usize,
}

/// The producer wrote a record that runs past the end of the ring.
#[derive(Debug)]
pub struct Corrupt;

#[derive(Default)]
pub struct Consumer {
    position: u64,
    published: u64,
}

impl Consumer {
    #[inline(always)]
    pub fn is_ready<C: Cells>(&self, cells: &C) -> bool {
        self.ready_word(cells).is_some()
    }

    #[inline(always)]
    fn ready_word<C: Cells>(&self, cells: &C) -> Option<u64> {
        // Pairs with the store in `Producer::commit`.
        let word = cells.load(self.position as usize % C::COUNT, Acquire);
        (word >> 32 == self.position & 0xffff_ffff && word as u8 != 0).then_some(word)
    }

    /// The next record, which stays until `advance`.
    #[inline(always)]
    pub fn peek<C: Cells>(&mut self, cells: &C) -> Result<Option<Record>, Corrupt> {
        loop {
            let Some(word) = self.ready_word(cells) else {
                return Ok(None);
            };
            let record = Record {
                kind: word as u8,
                cell: self.position as usize % C::COUNT,
                length: (word as u32 >> 8) as usize,
            };
            if record.cell + cells_for(record.length) > C::COUNT {
                return Err(Corrupt);
            }
            if record.kind != PADDING {
                return Ok(Some(record));
            }
            self.advance(record);
        }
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
