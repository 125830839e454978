//! What lies in shared memory. It holds no pointers, starts zeroed, and is valid whatever a peer
//! writes to it. Any change here needs a new [`VERSION`].

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::ring::{CELL, Cells, Record, payload_offset};
use crate::segment::Shared;

pub const VERSION: u64 = 3;

/// A multiple of every page size.
const RING_BYTES: usize = 64 << 10;
/// The gets that one connection has under way in one direction.
pub const JOBS: usize = 16;
pub const SLOTS: usize = 32;
pub const SLOT_BYTES: usize = 32 << 10;
pub const REGISTRATIONS: usize = 16 << 10;

/// Keeps a value away from its neighbours' cache lines, and from their adjacent-line prefetches.
#[repr(C, align(128))]
pub struct Alone<T>(pub T);

#[repr(C, align(4096))]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.get().cast()
    }
}

/// In `Channel::attention`: the consumer does not poll this ring, so ring its bell.
pub const PARKED: u32 = 1;
/// The consumer has disconnected.
pub const CLOSED: u32 = 2;
/// The producer's greeting has not gone out, so nothing that it wrote would arrive.
pub const HELD: u32 = 4;
/// The bits from here up give the ring's bit in the consumer's bell.
pub const BELL_SHIFT: u32 = 8;

/// One direction of a connection.
#[repr(C)]
pub struct Channel {
    /// The ring, and then the same pages again.
    ring: Bytes<{ 2 * RING_BYTES }>,
    consumed: Alone<AtomicU64>,
    /// Read by the producer for every record, and rarely written.
    pub attention: Alone<AtomicU32>,
    /// The producer sleeps until `consumed` moves.
    pub wants_room: Alone<AtomicU32>,
    /// The producer may be writing into the consumer's own memory.
    pub writing: Alone<AtomicU32>,
    /// What is left of each of the consumer's gets; see `bulk::claim`.
    pub claims: [Alone<AtomicU64>; JOBS],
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
pub struct Hub {
    /// Bits of parked rings that have news.
    pub bell: Alone<AtomicU64>,
    /// The number of the worker's present sleep, which a write to a socket ends. Zero while awake.
    pub sleeping: Alone<AtomicU64>,
    pub registrations: [Registration; REGISTRATIONS],
    /// Chunks of large messages on their way out.
    pub slots: [Bytes<SLOT_BYTES>; SLOTS],
}

// SAFETY: both hold only atomics and bytes in `UnsafeCell`s.
unsafe impl Shared for Pair {
    const MIRRORED: &[Range<usize>] = &[0..RING_BYTES, 3 * RING_BYTES..4 * RING_BYTES];
}
const _: () = assert!(size_of::<Channel>() == 3 * RING_BYTES);
// SAFETY: as above.
unsafe impl Shared for Hub {}

impl Channel {
    /// The payload of the record that starts in `cell`.
    #[inline(always)]
    pub fn payload(&self, cell: usize, length: usize) -> *mut u8 {
        self.cell(cell).wrapping_add(payload_offset(length))
    }

    /// # Safety
    /// The record is one that the consumer found, and has not published as consumed.
    #[inline(always)]
    pub unsafe fn bytes<'a>(&self, record: Record) -> &'a [u8] {
        // SAFETY: such a record lies in the ring and its mirror, and its producer leaves it alone.
        unsafe {
            std::slice::from_raw_parts(self.payload(record.cell, record.length), record.length)
        }
    }

    #[inline(always)]
    fn cell(&self, cell: usize) -> *mut u8 {
        self.ring.as_ptr().wrapping_add(cell % Self::COUNT * CELL)
    }

    #[inline(always)]
    fn word(&self, cell: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and lies in the ring. While either side uses it as a header,
        // neither uses it as payload.
        unsafe { AtomicU64::from_ptr(self.cell(cell).cast()) }
    }
}

impl Cells for Channel {
    const COUNT: usize = RING_BYTES / CELL;

    #[inline(always)]
    fn load(&self, cell: usize, order: Ordering) -> u64 {
        self.word(cell).load(order)
    }

    #[inline(always)]
    fn store(&self, cell: usize, word: u64, order: Ordering) {
        self.word(cell).store(word, order);
    }

    /// A store that misses holds up all later ones, so Intel CPUs get the prefetch that they heed.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn take_line(&self, cell: usize) {
        use std::arch::asm;
        if crate::cpu::is_intel() {
            // SAFETY: it is only a hint, which those that lack it ignore.
            unsafe {
                asm!("prefetchw [{}]", in(reg) self.cell(cell), options(nostack, preserves_flags))
            }
        } else {
            self.store(cell, 0, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn load_consumed(&self, order: Ordering) -> u64 {
        self.consumed.0.load(order)
    }

    #[inline(always)]
    fn store_consumed(&self, cells: u64, order: Ordering) {
        self.consumed.0.store(cells, order);
    }
}
