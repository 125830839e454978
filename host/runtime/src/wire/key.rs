//! The ways into a peer's memory: an offer, which a rendezvous carries for one message, and a
//! remote key, which an application carries for a memory handle.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::address::WorkerId;
use super::sealed;
use crate::Result;

const MAGIC: &[u8; 4] = b"MLky";

/// A range of the owner's memory, and every way to reach it besides asking the owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    pub address: u64,
    pub length: u64,
    pub keys: SmallVec<[RailKey; 1]>,
    pub share: Option<Box<Share>>,
}

/// The key of a registration on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RailKey {
    /// The device's place in the owner's address.
    pub entry: u16,
    pub key: SmallVec<[u8; 16]>,
}

/// An exported allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub lane: String,
    pub identity: u64,
    pub base: u64,
    pub length: u64,
    pub handle: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PackedKey {
    pub worker: WorkerId,
    pub region: u64,
    /// The owner's CPU applies puts as they arrive.
    pub host: bool,
    /// The device, by its place in the owner's address, that does all atomics. `None` for the CPU.
    pub atomic_entry: Option<u16>,
    pub offer: Offer,
}

impl PackedKey {
    pub fn to_bytes(&self) -> Vec<u8> {
        sealed::seal(MAGIC, self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        sealed::open(MAGIC, "remote key", bytes).map(|(key, _)| key)
    }
}

impl Offer {
    /// How many of the longest keys fit in `room` bytes, beside the longest share.
    pub fn keys_that_fit(room: usize) -> usize {
        use memlane_plugin_api::abi::{MAX_KEY, MAX_SHARING_HANDLE};
        const FIXED: usize = 128 + MAX_SHARING_HANDLE;
        room.saturating_sub(FIXED) / (MAX_KEY + 4)
    }
}
