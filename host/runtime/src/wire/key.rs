//! The ways into a peer's memory. An RTS carries them for one message, and a remote key for a memory
//! handle.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::address::{ContextId, WorkerId};
use super::sealed;
use crate::Result;

const MAGIC: &[u8; 4] = b"MLky";

/// A range of the owner's memory, and every way to reach it besides asking the owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RemoteBuffer {
    pub address: u64,
    pub length: u64,
    pub keys: SmallVec<[RailKey; 1]>,
    pub share: Option<Box<Share>>,
    /// In an RTS, if the owner's GPU can write the range to where the receiver asks.
    #[serde(skip)]
    pub writer: Option<Writer>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Writer {
    /// By which the receiver can tell that it has died.
    pub process: u64,
    /// Otherwise the range is pinned host memory.
    pub is_on_device: bool,
}

/// What follows the keys in a frame, unless both are absent.
type Trailer = (Option<Box<Share>>, Option<Writer>);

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
    /// It is a range over several allocations, and may overlap others that are alive.
    pub is_joined: bool,
    pub handle: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackedKey {
    /// The worker that packed it, whose lanes alone know the keys in `buffer`.
    pub worker: WorkerId,
    pub context: ContextId,
    pub region: u64,
    /// The owner's CPU applies puts as they arrive.
    pub host: bool,
    /// The device, by its place in the owner's address, that does all atomics. `None` for the CPU.
    pub atomic_entry: Option<u16>,
    pub buffer: RemoteBuffer,
    /// The hazard slots of host memory that a peer on the node may copy by itself.
    pub hazards: Option<Share>,
}

impl PackedKey {
    pub fn to_bytes(&self) -> Vec<u8> {
        sealed::seal(MAGIC, self)
    }

    /// Of the keys for one handle that follow one another in `bytes`, the one that `worker` packed, or
    /// else the first.
    pub fn best_for(worker: WorkerId, mut bytes: &[u8]) -> Result<Self> {
        let mut next = || {
            let (key, length) = sealed::open::<Self>(MAGIC, "remote key", bytes)?;
            bytes = &bytes[length..];
            Result::Ok(key)
        };
        let first: Self = next()?;
        let is_fellow = |key: &Self| (key.context, key.region) == (first.context, first.region);
        let fellows = std::iter::from_fn(|| next().ok().filter(is_fellow));
        let mut own = fellows.filter(|key| key.worker == worker);
        Ok(own.next().unwrap_or(first))
    }
}

impl RemoteBuffer {
    /// Its form in a frame, where the time to read it counts: address and length in eight bytes each,
    /// the number of keys, each key's entry, length and bytes, and then the trailer.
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
        if self.share.is_some() || self.writer.is_some() {
            *out = postcard::to_extend(&(&self.share, self.writer), std::mem::take(out))
                .expect("plain data can be encoded");
        }
    }

    /// `None` if it is malformed.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut keys = SmallVec::new();
        let add = |entry, key: &[u8]| {
            let key = SmallVec::from_slice(key);
            keys.push(RailKey { entry, key })
        };
        let (address, length, (share, writer)) = Self::read(bytes, add)?;
        Some(Self {
            address,
            length,
            keys,
            share,
            writer,
        })
    }

    /// The length of an encoded one, unless it is malformed.
    pub fn length_of(bytes: &[u8]) -> Option<u64> {
        Self::read(bytes, |_, _| {}).map(|(_, length, _)| length)
    }

    fn read(bytes: &[u8], mut take_key: impl FnMut(u16, &[u8])) -> Option<(u64, u64, Trailer)> {
        let (range, bytes) = bytes.split_first_chunk()?;
        let (range, (&count, mut bytes)) = (u128::from_le_bytes(*range), bytes.split_first()?);
        let (address, length) = (range as u64, (range >> 64) as u64);
        (address.checked_add(length)).filter(|_| length <= isize::MAX as u64)?;
        for _ in 0..count {
            let (&[entry, length], rest) = bytes.split_first_chunk()?;
            let key;
            (key, bytes) = rest.split_at_checked(length.into())?;
            take_key(entry.into(), key);
        }
        let trailer = match bytes {
            [] => (None, None),
            _ => postcard::from_bytes(bytes).ok()?,
        };
        Some((address, length, trailer))
    }

    /// How many of the longest keys fit in `room` bytes, beside the longest share.
    pub fn keys_that_fit(room: usize) -> usize {
        use memlane_plugin_api::abi::{MAX_KEY, MAX_SHARING_HANDLE};
        const FIXED: usize = 128 + MAX_SHARING_HANDLE;
        room.saturating_sub(FIXED) / (MAX_KEY + 4)
    }
}
