//! The headers that a tag-matching NIC reads, and what the plugin keeps in their free word.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::mlx5::*;

/// In a message without immediate data, the free word says what it is: an eager message, a request
/// that the hosts carry out, or else the number of a rendezvous.
pub const EAGER: u32 = 0;
pub const REQUEST: u32 = u32::MAX;

/// `ibv_tmh`.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct TagHeader {
    pub opcode: u8,
    reserved: [u8; 3],
    pub word: U32,
    pub tag: U64,
}

/// `ibv_rvh`.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct RendezvousHeader {
    pub address: U64,
    pub rkey: U32,
    pub length: U32,
}

impl TagHeader {
    pub fn new(opcode: u8, word: u32, tag: u64) -> Self {
        Self {
            opcode,
            reserved: [0; 3],
            word: word.into(),
            tag: tag.into(),
        }
    }

    /// An eager message's header has the upper half of the immediate data, and its last packet the
    /// lower half, which this returns too.
    pub fn eager(tag: u64, immediate: Option<u64>) -> (Self, Option<u32>) {
        let word = immediate.map_or(EAGER, |value| (value >> 32) as u32);
        (
            Self::new(IBV_TMH_EAGER, word, tag),
            immediate.map(|value| (value as u32).to_be()),
        )
    }

    pub fn immediate(&self, lower: Option<u32>) -> Option<u64> {
        lower.map(|lower| u64::from(self.word.get()) << 32 | u64::from(u32::from_be(lower)))
    }
}
