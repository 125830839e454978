//! What lies in shared memory. It holds no pointers, starts zeroed, and is valid whatever a peer
//! writes to it. Any change here needs a new [`VERSION`].

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::bulk::steal::{StealWord, WritingFlag};
use crate::doorbell::{Doorbell, RingFlags, RoomRequest};
use crate::ring::{CELL, Cells, Record, offset_of};
use crate::segment::Shared;

pub const VERSION: u64 = 6;

/// A multiple of every page size.
const RING_BYTES: usize = 64 << 10;
/// The gets that one connection has under way in one direction.
pub const JOBS: usize = 16;
pub const SLOTS: usize = 32;
pub const SLOT_BYTES: usize = 32 << 10;
pub const REGISTRATIONS: usize = 16 << 10;

/// Keeps a value away from its neighbours' cache lines, and from their adjacent-line prefetches.
#[repr(C, align(128))]
struct Padded<T>(T);

#[repr(C, align(4096))]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> Bytes<N> {
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.get().cast()
    }
}

/// One direction of a connection.
#[repr(C)]
pub struct Channel {
    /// The ring, and then the same pages again.
    ring: Bytes<{ 2 * RING_BYTES }>,
    consumed: Padded<AtomicU64>,
    pub flags: RingFlags,
    pub room_request: RoomRequest,
    pub writing: WritingFlag,
    /// One for each of the consumer's gets.
    pub steal_words: [StealWord; JOBS],
    /// Never touched. It makes the next channel start on a page.
    _rest: Bytes<{ RING_BYTES - 4096 }>,
}

/// A connection. The side that made it produces on the first channel.
#[repr(C)]
pub struct Pair(pub [Channel; 2]);

/// Memory that peers may read, while `stamp` is the key's.
#[repr(C, align(32))]
pub struct Registration {
    pub stamp: AtomicU64,
    pub base: AtomicU64,
    pub length: AtomicU64,
}

/// What belongs to one worker and serves all its peers, so that it does not grow with them.
#[repr(C)]
pub struct ControlSegment {
    pub doorbell: Doorbell,
    pub registrations: [Registration; REGISTRATIONS],
    /// Chunks of large messages on their way out.
    pub slots: Bytes<{ SLOTS * SLOT_BYTES }>,
}

// SAFETY: both hold only atomics and bytes in `UnsafeCell`s.
unsafe impl Shared for Pair {
    const MIRRORED: &[Range<usize>] = &[0..RING_BYTES, 3 * RING_BYTES..4 * RING_BYTES];
}
const _: () = assert!(size_of::<Channel>() == 3 * RING_BYTES);
// SAFETY: as above.
unsafe impl Shared for ControlSegment {}

impl Channel {
    /// The address of an offset in the ring or its mirror.
    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.ring.as_ptr().wrapping_add(offset)
    }

    /// # Safety
    /// The record is one that the consumer found, and has not published as consumed.
    #[inline]
    pub unsafe fn bytes<'a>(&self, record: Record) -> &'a [u8] {
        // SAFETY: such a record lies in the ring and its mirror, and its producer leaves it alone.
        unsafe { std::slice::from_raw_parts(self.at(record.payload), record.length) }
    }

    /// The first word of the cell `ahead` bytes after the one at `position`. That is less than a lap.
    #[inline]
    fn word(&self, position: u64, ahead: usize) -> &AtomicU64 {
        let offset = offset_of::<Self>(position) + ahead;
        // SAFETY: the word is aligned and lies in the ring or its mirror. While either side uses it
        // as a header, neither uses it as payload.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }
    }
}

impl Cells for Channel {
    const BYTES: usize = RING_BYTES;

    #[inline]
    fn load(&self, position: u64, order: Ordering) -> u64 {
        self.word(position, 0).load(order)
    }

    #[inline]
    fn store(&self, position: u64, word: u64, order: Ordering) {
        self.word(position, 0).store(word, order);
    }

    /// Through the mirror the cells never wrap. Runs of a fixed length, of which the last may overlap
    /// the one before, take about one instruction for each cell.
    #[inline]
    fn clear(&self, position: u64, count: usize) {
        let run = |first: usize, length: usize| {
            for cell in 0..length {
                self.word(position, (first + cell) * CELL)
                    .store(0, Ordering::Relaxed);
            }
        };
        match count {
            ..=2 => [0, count - 1].into_iter().for_each(|first| run(first, 1)),
            3..=4 => [0, count - 2].into_iter().for_each(|first| run(first, 2)),
            5..=8 => [0, count - 4].into_iter().for_each(|first| run(first, 4)),
            _ => {
                let mut first = 0;
                while first < count - 8 {
                    run(first, 8);
                    first += 8;
                }
                run(count - 8, 8);
            }
        }
    }

    #[inline]
    fn prefetch_for_store(&self, position: u64, cells: Range<usize>) {
        let start = offset_of::<Self>(position);
        cells.for_each(|cell| crate::cpu::prefetch_for_store(self.at(start + cell * CELL)));
    }

    #[inline]
    fn load_consumed(&self, order: Ordering) -> u64 {
        self.consumed.0.load(order)
    }

    #[inline]
    fn store_consumed(&self, position: u64, order: Ordering) {
        self.consumed.0.store(position, order);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::segment::Segment;

    #[test]
    fn clearing_touches_exactly_its_cells_even_across_the_end_of_the_ring() {
        let pair = Segment::<Pair>::create("rings").unwrap().0;
        let (ring, first) = (&pair.0[0], RING_BYTES / CELL - 20);
        let position = |cell| ((first + cell) * CELL) as u64;
        for count in 1..50 {
            (0..52).for_each(|cell| ring.store(position(cell), 1, Ordering::Relaxed));
            ring.clear(position(1), count);
            let is_clear = |&cell: &usize| ring.load(position(cell), Ordering::Relaxed) == 0;
            assert!((0..52).filter(is_clear).eq(1..=count), "{count}");
        }
    }
}
