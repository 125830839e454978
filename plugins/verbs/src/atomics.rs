//! All 64-bit atomics in terms of the NIC's two, fetch-add and compare-swap. The others repeat a
//! compare-swap until it takes, so all are atomic with respect to each other.
//!
//! There are none of 32 bits: the NIC writes the whole word back, which could undo a store to the
//! other half.

use memlane_plugin_api::abi::ACCESS_REMOTE_ATOMIC;
use memlane_plugin_api::{AtomicOp, Error, Result, Status, Token};

use crate::links::link::Link;
use crate::memory::{read_back, remote_key};
use crate::sys::{self, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};

/// A bit for each operation.
pub const ALL: u32 = 0b11_1111;

pub struct Update {
    op: AtomicOp,
    operand: u64,
    compare: u64,
    target: sys::Rdma,
    /// What is read behind each attempt.
    pub read_back: sys::Rdma,
    /// What the word is believed to hold.
    guess: u64,
    pub token: Token,
}

impl Update {
    /// `key` is unchecked, and `link` leads to its owner.
    pub fn new(
        (op, width): (AtomicOp, u32),
        (operand, compare): (u64, u64),
        (remote, key): (u64, &[u8]),
        token: Token,
        link: &Link,
    ) -> Result<Self> {
        if width != 8 || !remote.is_multiple_of(8) || op.0 > AtomicOp::COMPARE_SWAP.0 {
            return Err(Error::new(
                Status::INVALID,
                "an atomic needs a known operation and an aligned integer of 8 bytes",
            ));
        }
        let target = remote_key(key, link.peer_tag, ACCESS_REMOTE_ATOMIC, remote, 8)?;
        Ok(Self {
            op,
            operand,
            compare,
            target,
            read_back: read_back(key, target, link.peer_status),
            guess: if op == AtomicOp::COMPARE_SWAP {
                compare
            } else {
                0
            },
            token,
        })
    }

    fn is_addition(&self) -> bool {
        self.op == AtomicOp::ADD
    }

    fn applied_to(&self, old: u64) -> u64 {
        match self.op {
            AtomicOp::ADD => old.wrapping_add(self.operand),
            AtomicOp::AND => old & self.operand,
            AtomicOp::OR => old | self.operand,
            AtomicOp::XOR => old ^ self.operand,
            AtomicOp::COMPARE_SWAP if old != self.compare => old,
            _ => self.operand,
        }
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

    /// Takes the word that an attempt found. Returns it if that attempt was the last.
    pub fn finish(&mut self, found: u64) -> Option<u64> {
        let done = self.is_addition() || found == self.guess || self.applied_to(found) == found;
        self.guess = found;
        done.then_some(found)
    }
}
