//! The records of a get. Each names its job by the index of its work-stealing word and by a serial
//! number, so that one which comes after its job has ended is ignored.

use std::ops::Range;

use memlane_plugin_api::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::steal::Work;
use crate::layout::Channel;
use crate::link::{Link, violation};

/// From the getter: an [`Ask`], and the window of its destination if that has one.
pub const ASK: u8 = 2;
/// From the owner: a [`Piece`] whose bytes lie in a slot, or follow it.
pub const CHUNK: u8 = 3;
/// From the owner: a [`Piece`] that it has written into the getter's buffer.
pub const WROTE: u8 = 4;
/// From the owner: the [`Job`]'s key does not cover its range.
pub const REFUSED: u8 = 5;

/// The `slot` of a chunk whose bytes follow it in the ring.
pub const INLINE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Job {
    pub index: u32,
    pub serial: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ask {
    pub job: Job,
    pub key: u64,
    pub address: u64,
    pub length: u64,
    /// The getter's buffer if the owner should write to it; zero if it should use its slots.
    pub destination: u64,
    /// Non-zero if the slots should be written past the cache.
    pub past_cache: u32,
    /// As in `Work`.
    pub left: u32,
}

impl Ask {
    /// The shared state of the get. `channel` is the one that the getter consumes.
    pub fn work<'a>(&self, channel: &'a Channel) -> Work<'a> {
        Work {
            word: &channel.steal_words[self.job.index as usize],
            serial: self.job.serial,
            length: self.length as usize,
            left: self.left as usize,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Piece {
    pub job: Job,
    pub offset: u64,
    pub length: u64,
    /// Where its bytes are among those of the owner's slots, or `INLINE`.
    pub place: u64,
}

impl Piece {
    /// The payload of a `WROTE`.
    #[inline]
    pub fn written(job: Job, bytes: &Range<usize>) -> Self {
        Self {
            job,
            offset: bytes.start as u64,
            length: bytes.len() as u64,
            place: 0,
        }
    }
}

/// A copy of the record, and the bytes after it.
pub fn parse<T: FromBytes>(payload: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(payload).map_err(|_| violation("a record is too short"))
}

impl Link {
    /// False if there is no room for it now.
    #[inline]
    pub(super) fn send_record<T: IntoBytes + Immutable>(
        &mut self,
        kind: u8,
        record: &T,
        inline: &[u8],
    ) -> bool {
        let length = size_of::<T>() + inline.len();
        let room = self.reserve(length);
        if room.is_null() {
            return false;
        }
        // SAFETY: the room holds both.
        unsafe {
            room.copy_from_nonoverlapping(record.as_bytes().as_ptr(), size_of::<T>());
            room.add(size_of::<T>())
                .copy_from_nonoverlapping(inline.as_ptr(), inline.len());
        }
        self.commit(kind, length, 1);
        true
    }
}
