//! Stream memory operations: a stream writes a word, or waits until a word passes a comparison.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::copy::{Claim, Place};
use super::engine::Action;
use super::memory::Kind;
use super::{Handle, State};
use crate::control::rocm_version;
use crate::error::{Error, Result};

pub const WAIT_32: u32 = 1;
pub const WRITE_32: u32 = 2;
pub const WAIT_64: u32 = 4;
pub const WRITE_64: u32 = 5;
const BARRIER: u32 = 6;
const FLUSH_REMOTE_WRITES: u32 = 3;
const WAIT_FLUSH: u32 = 1 << 30;

/// `CUstreamBatchMemOpParams` and `hipStreamBatchMemOpParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Batched {
    operation: u32,
    address: usize,
    value: u64,
    flags: u32,
    rest: [u64; 2],
}

/// One operation, from the vendors' number for its kind.
pub fn operation(kind: u32, address: usize, value: u64, flags: u32) -> Result<FlagOperation> {
    // The devices do not claim `CAN_FLUSH_REMOTE_WRITES`.
    Error::NOT_SUPPORTED.unless(kind != FLUSH_REMOTE_WRITES && flags & WAIT_FLUSH == 0)?;
    let wait = match kind {
        WAIT_32 | WAIT_64 => Some(flags),
        WRITE_32 | WRITE_64 if flags <= 1 => None,
        _ => return Err(Error::INVALID_VALUE),
    };
    let wide = matches!(kind, WAIT_64 | WRITE_64);
    Ok(FlagOperation {
        address,
        wide,
        value,
        mask: u64::MAX,
        wait,
    })
}

/// An aligned word that a stream writes or waits for, and the value in question.
#[derive(Clone)]
pub struct Flag {
    place: Place,
    wide: bool,
    value: u64,
    mask: u64,
}

/// A stream memory operation, as the caller gave it.
#[derive(Clone, Copy)]
pub struct FlagOperation {
    pub address: usize,
    pub wide: bool,
    pub value: u64,
    pub mask: u64,
    /// The comparison to wait for (0 at least, 1 equal, 2 and, 3 nor); `None` writes.
    pub wait: Option<u32>,
}

impl Flag {
    pub(super) fn uses(&self, region: u64) -> bool {
        self.place.uses(region)
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.place.is_mapped()
    }

    pub(super) fn write(&self) {
        let word = self.place.host();
        // SAFETY: aligned, and mapped as for a transfer. Pairs with the load in `passes`, or a CPU's.
        unsafe {
            match self.wide {
                true => AtomicU64::from_ptr(word as _).store(self.value, SeqCst),
                false => AtomicU32::from_ptr(word as _).store(self.value as u32, SeqCst),
            }
        }
    }

    pub(super) fn passes(&self, comparison: u32) -> bool {
        let word = self.place.host();
        // SAFETY: as in `write`, with whose store this pairs.
        let seen = unsafe {
            match self.wide {
                true => AtomicU64::from_ptr(word as _).load(SeqCst),
                false => AtomicU32::from_ptr(word as _).load(SeqCst).into(),
            }
        };
        // In the top bits, both widths compare alike.
        let shift = if self.wide { 0 } else { 32 };
        let (seen, value) = ((seen & self.mask) << shift, self.value << shift);
        match comparison {
            // CUDA's comparison is cyclic; HIP's is not.
            0 if rocm_version().is_none() => seen.wrapping_sub(value) as i64 >= 0,
            0 => seen >= value,
            1 => seen == value,
            2 => seen & value != 0,
            _ => !(seen | value) & (self.mask << shift) != 0,
        }
    }
}

impl State {
    /// Queues all of the operations, or none.
    pub fn enqueue_flags(&mut self, stream: Handle, operations: &[FlagOperation]) -> Result {
        Error::NOT_SUPPORTED.unless(self.settings.stream_memops)?;
        let stream = self.working_stream(stream)?;
        let mut actions = Vec::new();
        for &FlagOperation {
            address,
            wide,
            value,
            mask,
            wait,
        } in operations
        {
            let size = if wide { 8 } else { 4 };
            Error::INVALID_VALUE.unless(address.is_multiple_of(size) && wait <= Some(3))?;
            let place = self.place(Claim::Device.at(address), size, 1, wait.is_none())?;
            Error::INVALID_VALUE.unless(place.kind != Some(Kind::Managed))?;
            let flag = Flag {
                place,
                wide,
                value,
                mask,
            };
            actions.push(match wait {
                Some(comparison) => Action::Wait(flag, comparison),
                None => Action::Write(flag),
            });
        }
        for action in actions {
            self.enqueue(stream, action, None);
        }
        Ok(())
    }

    pub fn enqueue_batch(&mut self, stream: Handle, batch: &[Batched]) -> Result {
        let operations = (batch.iter().filter(|entry| entry.operation != BARRIER))
            .map(|entry| operation(entry.operation, entry.address, entry.value, entry.flags));
        self.enqueue_flags(stream, &operations.collect::<Result<Vec<_>>>()?)
    }
}
