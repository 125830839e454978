//! All atomics in terms of the NIC's two, 64-bit fetch-add and compare-swap. The others repeat a
//! compare-swap on the aligned word until it takes, so all are atomic with respect to each other.

use memlane_plugin_api::{AtomicOp, Error, Result, Status, Token};

use crate::sys::{self, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};

/// A bit for each operation.
pub const ALL: u32 = 0b11_1111;

pub struct Update {
    op: AtomicOp,
    operand: u64,
    compare: u64,
    /// The integer's bits within the word.
    mask: u64,
    target: sys::Rdma,
    /// What the word is believed to hold.
    guess: u64,
    pub token: Token,
}

impl Update {
    /// The integer at `remote` has `width` bytes. `authorise` gives the NIC's name for a word.
    pub fn new(
        (op, width): (AtomicOp, u32),
        (operand, compare): (u64, u64),
        remote: u64,
        token: Token,
        authorise: impl FnOnce(u64) -> Result<sys::Rdma>,
    ) -> Result<Self> {
        let width = u64::from(width);
        if !matches!(width, 4 | 8)
            || !remote.is_multiple_of(width)
            || op.0 > AtomicOp::COMPARE_SWAP.0
        {
            return Err(Error::new(
                Status::INVALID,
                "an atomic needs a known operation and an aligned integer of 4 or 8 bytes",
            ));
        }
        let (address, shift) = (remote & !7, (remote & 7) * 8);
        let mask = u64::MAX >> (64 - 8 * width) << shift;
        let compare = compare << shift & mask;
        Ok(Self {
            op,
            operand: operand << shift & mask,
            compare,
            mask,
            target: authorise(address)?,
            guess: if op == AtomicOp::COMPARE_SWAP {
                compare
            } else {
                0
            },
            token,
        })
    }

    /// Adding to the top of the word cannot carry into a neighbour.
    fn is_addition(&self) -> bool {
        self.op == AtomicOp::ADD && self.mask >> 63 == 1
    }

    fn applied_to(&self, word: u64) -> u64 {
        let old = word & self.mask;
        let new = match self.op {
            AtomicOp::ADD => old.wrapping_add(self.operand),
            AtomicOp::AND => old & self.operand,
            AtomicOp::OR => old | self.operand,
            AtomicOp::XOR => old ^ self.operand,
            AtomicOp::COMPARE_SWAP if old != self.compare => old,
            _ => self.operand,
        };
        word & !self.mask | new & self.mask
    }

    /// The opcode and arguments of the next attempt.
    pub fn request(&self) -> (u32, sys::Atomic) {
        let (opcode, compare_add, swap) = if self.is_addition() {
            (IBV_WR_ATOMIC_FETCH_AND_ADD, self.operand, 0)
        } else {
            (
                IBV_WR_ATOMIC_CMP_AND_SWP,
                self.guess,
                self.applied_to(self.guess),
            )
        };
        (
            opcode,
            sys::Atomic {
                remote_addr: self.target.remote_addr,
                compare_add,
                swap,
                rkey: self.target.rkey,
            },
        )
    }

    /// Takes the word that an attempt found. Returns the integer's old value if that was the last.
    pub fn finish(&mut self, found: u64) -> Option<u64> {
        let done = self.is_addition() || found == self.guess || self.applied_to(found) == found;
        self.guess = found;
        done.then(|| (found & self.mask) >> self.mask.trailing_zeros())
    }
}
