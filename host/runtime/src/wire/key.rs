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

/// An offer with one key and no share, as it lies in its frame.
#[derive(Clone, Copy)]
pub struct PlainOffer<'a> {
    pub address: u64,
    pub length: u64,
    pub entry: u8,
    pub key: &'a [u8],
}

impl PlainOffer<'_> {
    const FIXED: usize = 19;

    #[inline(always)]
    pub fn encoded_length(&self) -> usize {
        Self::FIXED + self.key.len()
    }

    /// Fills `out` with what [`Offer::encode`] would.
    #[inline(always)]
    pub fn encode(&self, out: &mut [u8]) {
        let (fixed, key) = out.split_at_mut(Self::FIXED);
        fixed[..8].copy_from_slice(&self.address.to_le_bytes());
        fixed[8..16].copy_from_slice(&self.length.to_le_bytes());
        fixed[16..].copy_from_slice(&[1, self.entry, self.key.len() as u8]);
        key.copy_from_slice(self.key);
    }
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
    /// Its form in a frame, where the time to read it counts: address and length in eight bytes each,
    /// the number of keys, each key's entry, length and bytes, and then the share if there is one.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(
            &(u128::from(self.length) << 64 | u128::from(self.address)).to_le_bytes(),
        );
        out.push(self.keys.len() as u8);
        for RailKey { entry, key } in &self.keys {
            out.extend_from_slice(&[*entry as u8, key.len() as u8]);
            out.extend_from_slice(key);
        }
        if let Some(share) = &self.share {
            *out =
                postcard::to_extend(share, std::mem::take(out)).expect("plain data can be encoded");
        }
    }

    /// `None` if it is malformed.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (range, bytes) = bytes.split_first_chunk()?;
        let (range, (&count, mut bytes)) = (u128::from_le_bytes(*range), bytes.split_first()?);
        let mut offer = Self {
            address: range as u64,
            length: (range >> 64) as u64,
            ..Self::default()
        };
        offer
            .address
            .checked_add(offer.length)
            .filter(|_| offer.length <= isize::MAX as u64)?;
        for _ in 0..count {
            let (&[entry, length], rest) = bytes.split_first_chunk()?;
            let key;
            (key, bytes) = rest.split_at_checked(length.into())?;
            offer.keys.push(RailKey {
                entry: entry.into(),
                key: SmallVec::from_slice(key),
            });
        }
        if !bytes.is_empty() {
            offer.share = Some(postcard::from_bytes(bytes).ok()?);
        }
        Some(offer)
    }

    /// `None` unless it is well formed and plain.
    #[inline(always)]
    pub fn decode_plain(bytes: &[u8]) -> Option<PlainOffer<'_>> {
        let (range, bytes) = bytes.split_first_chunk()?;
        let (&[count, entry, key_length], key) = bytes.split_first_chunk()?;
        let range = u128::from_le_bytes(*range);
        let (address, length) = (range as u64, (range >> 64) as u64);
        let is_valid = address.checked_add(length).is_some() && length <= isize::MAX as u64;
        (is_valid && count == 1 && key.len() == key_length.into()).then_some(PlainOffer {
            address,
            length,
            entry,
            key,
        })
    }

    /// How many of the longest keys fit in `room` bytes, beside the longest share.
    pub fn keys_that_fit(room: usize) -> usize {
        use memlane_plugin_api::abi::{MAX_KEY, MAX_SHARING_HANDLE};
        const FIXED: usize = 128 + MAX_SHARING_HANDLE;
        room.saturating_sub(FIXED) / (MAX_KEY + 4)
    }
}
