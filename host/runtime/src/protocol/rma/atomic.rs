//! Atomic operations: how the application describes one, and how a CPU applies it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use memlane_plugin_api::AtomicOp as Code;

use super::RemoteKey;
use crate::wire::control::AtomicFrame;
use crate::{Error, Result};

/// What an [`Atomic`] does to the integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replaces it.
    Swap,
    /// Replaces it if it equals this value.
    CompareSwap(u64),
}

/// An atomic operation on an aligned, unsigned integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    op: AtomicOp,
    operand: u64,
    wide: bool,
}

impl Atomic {
    /// On 32 bits. Only the low half of a value to compare with counts.
    #[inline]
    pub const fn u32(op: AtomicOp, operand: u32) -> Self {
        Self {
            op,
            operand: operand as u64,
            wide: false,
        }
    }

    /// On 64 bits.
    #[inline]
    pub const fn u64(op: AtomicOp, operand: u64) -> Self {
        Self {
            op,
            operand,
            wide: true,
        }
    }

    #[inline]
    pub(super) fn frame(self, key: &RemoteKey, address: u64) -> Result<AtomicFrame> {
        let (code, compare) = match self.op {
            AtomicOp::Add => (Code::ADD, 0),
            AtomicOp::And => (Code::AND, 0),
            AtomicOp::Or => (Code::OR, 0),
            AtomicOp::Xor => (Code::XOR, 0),
            AtomicOp::Swap => (Code::SWAP, 0),
            AtomicOp::CompareSwap(compare) => (Code::COMPARE_SWAP, compare),
        };
        let frame = AtomicFrame {
            request: None,
            region: key.region,
            address,
            op: code.0,
            wide: self.wide,
            operand: self.operand,
            compare,
            signal: false,
        };
        key.check(address, frame.width())?;
        if !address.is_multiple_of(frame.width() as u64) {
            return Err(Error::invalid(format!(
                "an atomic on {} bytes at {address:#x} is not aligned",
                frame.width()
            )));
        }
        Ok(frame)
    }
}

/// Whether it only reads, and so may be applied to memory that cannot be written.
#[inline]
pub(super) fn is_load(frame: &AtomicFrame) -> bool {
    Code(frame.op) == Code::OR && frame.operand == 0
}

/// Returns the old value.
///
/// # Safety
/// `address` is an aligned integer of the frame's width in host memory.
#[inline]
pub(super) unsafe fn apply_atomic(address: *mut u8, frame: &AtomicFrame) -> u64 {
    macro_rules! apply {
        ($atomic:ty) => {{
            let (integer, operand) = (
                // SAFETY: the caller's promise.
                unsafe { <$atomic>::from_ptr(address.cast()) },
                frame.operand as _,
            );
            match Code(frame.op) {
                Code::ADD => integer.fetch_add(operand, SeqCst),
                Code::AND => integer.fetch_and(operand, SeqCst),
                _ if is_load(frame) => integer.load(SeqCst),
                Code::OR => integer.fetch_or(operand, SeqCst),
                Code::XOR => integer.fetch_xor(operand, SeqCst),
                Code::SWAP => integer.swap(operand, SeqCst),
                _ => integer
                    .compare_exchange(frame.compare as _, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    if frame.wide {
        apply!(AtomicU64)
    } else {
        apply!(AtomicU32).into()
    }
}
