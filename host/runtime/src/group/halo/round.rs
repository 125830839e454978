//! A round's number and item size, and the stamp by which neighbours compare theirs.

use crate::Error;

/// A plan is wired anew after this round, so that flags never wrap. Not every driver allows that.
pub const LAST_ROUND: u32 = 1 << 30;

#[derive(Clone, Copy, Default)]
pub struct Round {
    /// From one. Zero stands for the time before the first.
    pub number: u32,
    pub item_size: usize,
    /// A hash of all item sizes so far, so that a disagreement shows in every later round too.
    history: u32,
}

impl Round {
    #[inline]
    pub fn next(self, item_size: usize) -> Self {
        let mixed =
            (u64::from(self.history) << 32 ^ item_size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self {
            number: self.number + 1,
            item_size,
            history: (mixed >> 32) as u32,
        }
    }

    /// Which half of the buffers it uses.
    #[inline]
    pub fn turn(self) -> usize {
        self.number as usize % 2
    }

    /// The number is in the low half.
    #[inline]
    pub fn stamp(self) -> u64 {
        u64::from(self.history) << 32 | u64::from(self.number)
    }
}

/// Whether two stamps are of one round, but of different item sizes.
#[inline]
pub fn conflict(ours: u64, theirs: u64) -> bool {
    ours != theirs && ours as u32 == theirs as u32
}

#[cold]
pub fn sizes_differ(me: usize, rank: usize) -> Error {
    Error::invalid(format!(
        "ranks {me} and {rank} gave different item sizes; neighbours must use the same in each round"
    ))
}
