//! The page that the two sides of a connection share, on which they divide the work of a get. The
//! reader takes pieces from the front, and the buffer's owner, if it is polling, from the back.

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::attachments::Span;

const SMALLEST_PIECE: usize = 32 << 10;
pub const MOST_PIECES: usize = 16;
pub const OPEN: u32 = 1;
pub const CLOSED: u32 = 2;

/// One side's get. Its range stays as it is while a piece is unclaimed or unreported.
#[repr(C, align(128))]
pub struct Job {
    /// The first unclaimed piece, and 16 bits higher the end of those.
    unclaimed: AtomicU32,
    /// How many pieces the owner has reported, and whether it failed at any.
    reported: AtomicU32,
    is_spoilt: AtomicU32,
    /// Zero until the reader's side has the connection, then `OPEN`, and then `CLOSED`.
    pub state: AtomicU32,
    range: [AtomicUsize; 3],
}

fn piece_length(whole: Span) -> usize {
    (whole.length.div_ceil(MOST_PIECES))
        .next_multiple_of(SMALLEST_PIECE)
        .max(1)
}

impl Job {
    pub fn post(&self, whole: Span) {
        let values = [whole.local, whole.remote, whole.length];
        (self.range.iter().zip(values)).for_each(|(cell, value)| cell.store(value, Relaxed));
        self.reported.store(0, Relaxed);
        self.is_spoilt.store(0, Relaxed);
        // Pairs with `claim`.
        let pieces = whole.length.div_ceil(piece_length(whole)) as u32;
        self.unclaimed.store(pieces << 16, Release);
    }

    pub fn has_pieces(&self) -> bool {
        let word = self.unclaimed.load(Relaxed);
        word & 0xffff < word >> 16
    }

    /// The number of a piece from either end, if any is left.
    pub fn claim(&self, is_owner: bool) -> Option<usize> {
        let step = |word: u32| {
            (word & 0xffff < word >> 16).then(|| if is_owner { word - (1 << 16) } else { word + 1 })
        };
        // Pairs with `post`.
        let word = self.unclaimed.fetch_update(AcqRel, Relaxed, step).ok()?;
        Some(if is_owner {
            (word >> 16) - 1
        } else {
            word & 0xffff
        } as usize)
    }

    /// The range as the owner sees it, once it has claimed a piece. It comes from the peer.
    pub fn range_for_owner(&self) -> Span {
        let [remote, local, length] = self.range.each_ref().map(|cell| cell.load(Relaxed));
        Span {
            local,
            remote,
            length,
        }
    }

    pub fn report(&self, is_copied: bool) {
        self.is_spoilt.fetch_or(u32::from(!is_copied), Relaxed);
        // Pairs with `outcome`, and publishes the piece's bytes.
        self.reported.fetch_add(1, Release);
    }

    /// Once the owner has reported all that the reader did not take, whether it copied them.
    pub fn outcome(&self, whole: Span, taken: usize) -> Option<bool> {
        let left = whole
            .length
            .div_ceil(piece_length(whole))
            .saturating_sub(taken);
        // Pairs with `report`.
        (self.reported.load(Acquire) as usize >= left).then(|| self.is_spoilt.load(Relaxed) == 0)
    }
}

/// Empty if `whole` has no such piece.
pub fn piece(whole: Span, number: usize) -> Span {
    let offset = (number * piece_length(whole)).min(whole.length);
    Span {
        local: whole.local + offset,
        remote: whole.remote.wrapping_add(offset),
        length: piece_length(whole).min(whole.length - offset),
    }
}

/// The caller's job, and the acceptor's.
pub struct Page(NonNull<[Job; 2]>);

// SAFETY: it holds only atomics.
unsafe impl Send for Page {}

impl Page {
    const SIZE: usize = size_of::<[Job; 2]>();

    pub fn new_file() -> Result<OwnedFd> {
        let file = fs::memfd_create(
            "memlane-xpmem",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        fs::ftruncate(&file, Self::SIZE as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
    }

    pub fn map(file: &OwnedFd) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || fs::fstat(file)?.st_size < Self::SIZE as _ {
            return Err(Errno::INVAL);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an unused address.
        let start = unsafe {
            mmap(
                ptr::null_mut(),
                Self::SIZE,
                access,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        NonNull::new(start.cast()).map(Self).ok_or(Errno::NOMEM)
    }

    pub fn job(&self, of_caller: bool) -> &Job {
        // SAFETY: the mapping lives as long as this, and cannot shrink.
        unsafe { &self.0.as_ref()[usize::from(!of_caller)] }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), Self::SIZE) };
    }
}
