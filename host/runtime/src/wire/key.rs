//! The ways into a peer's memory. An RTS carries them for one message, and a remote key for a memory
//! handle.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::address::{ContextId, WorkerId};
use super::sealed;
use crate::Result;

const MAGIC: &[u8; 4] = b"MLky";
/// The bytes of an address and of the low half of a length in a frame.
const RANGE: usize = 12;
/// Beside the number of keys: the high half of the length comes next.
const IS_LONG: u8 = 0x80;

/// A range of the owner's memory, and every way to reach it besides asking the owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RemoteBuffer {
    pub address: u64,
    pub length: u64,
    pub keys: RailKeys,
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
#[inline(never)]
fn decode_trailer(bytes: &[u8]) -> Option<(Option<Box<Share>>, Option<Writer>)> {
    postcard::from_bytes(bytes).ok()
}

/// The keys of a range's registrations, each under its device's place in the owner's address. They stay as
/// they travel: a byte for that entry, a byte for the length, and then the key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RailKeys(SmallVec<[u8; 24]>);

/// An entry and its key.
type RailKey<'a> = (u16, &'a [u8]);

/// The first key, and what follows it.
#[inline]
fn split_key(bytes: &[u8]) -> Option<(RailKey<'_>, &[u8])> {
    let (&[entry, length], rest) = bytes.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(length.into())?;
    Some(((entry.into(), key), rest))
}

/// What stands before a key.
#[inline]
fn key_prefix(entry: u16, key: &[u8]) -> [u8; 2] {
    [entry as u8, key.len() as u8]
}

impl RailKeys {
    pub fn push(&mut self, entry: u16, key: &[u8]) {
        self.0.extend_from_slice(&key_prefix(entry, key));
        self.0.extend_from_slice(key);
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u16, &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let key;
            (key, rest) = split_key(rest)?;
            Some(key)
        })
    }

    #[inline]
    pub fn get(&self, entry: usize) -> Option<&[u8]> {
        let mut keys = self.iter();
        Some(keys.find(|&(known, _)| usize::from(known) == entry)?.1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> FromIterator<(u16, &'a [u8])> for RailKeys {
    fn from_iter<I: IntoIterator<Item = (u16, &'a [u8])>>(keys: I) -> Self {
        let mut all = Self::default();
        (keys.into_iter()).for_each(|(entry, key)| all.push(entry, key));
        all
    }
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
    /// Replaces the contents of `out` by its form in a frame.
    #[cfg(any(test, fuzzing))]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let trailer = (self.share.as_deref(), self.writer);
        Self::encode_from((self.address, self.length), self.keys.iter(), trailer, out)
    }

    /// The same for one that is given by its fields. The time to read it counts, so it is the address, the
    /// length, the number of keys, the keys, and then the trailer. With one key of eight bytes, an RTS fits
    /// a cache line of `shm`.
    #[inline]
    pub fn encode_from<'a>(
        (address, length): (u64, u64),
        keys: impl IntoIterator<Item = (u16, &'a [u8])>,
        trailer: (Option<&Share>, Option<Writer>),
        out: &mut Vec<u8>,
    ) {
        let mut start = [0; RANGE + 1];
        start[..8].copy_from_slice(&address.to_le_bytes());
        start[8..RANGE].copy_from_slice(&(length as u32).to_le_bytes());
        out.clear();
        out.extend_from_slice(&start);
        if let high @ 1.. = (length >> 32) as u32 {
            out[RANGE] = IS_LONG;
            out.extend_from_slice(&high.to_le_bytes());
        }
        for (entry, key) in keys {
            out[RANGE] += 1;
            out.extend_from_slice(&key_prefix(entry, key));
            out.extend_from_slice(key);
        }
        if !matches!(trailer, (None, None)) {
            *out = postcard::to_extend(&trailer, std::mem::take(out))
                .expect("plain data can be encoded");
        }
    }

    /// `None` if it is malformed.
    #[cfg(any(test, fuzzing))]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut buffer = Self::default();
        buffer.decode_from(bytes).map(|()| buffer)
    }

    /// Fills in an empty one, which stays empty if `bytes` are malformed.
    #[inline]
    pub fn decode_from(&mut self, bytes: &[u8]) -> Option<()> {
        let (address, length, keys, trailer) = Self::split(bytes)?;
        if !trailer.is_empty() {
            (self.share, self.writer) = decode_trailer(trailer)?;
        }
        (self.address, self.length) = (address, length);
        self.keys = RailKeys(SmallVec::from_slice(keys));
        Some(())
    }

    /// The length of an encoded one, unless it is malformed.
    pub fn length_of(bytes: &[u8]) -> Option<u64> {
        let (_, length, _, trailer) = Self::split(bytes)?;
        (trailer.is_empty() || decode_trailer(trailer).is_some()).then_some(length)
    }

    /// The address, the length, the keys and the trailer.
    #[inline]
    fn split(bytes: &[u8]) -> Option<(u64, u64, &[u8], &[u8])> {
        let (&[address @ .., a, b, c, d, count], mut keys) =
            bytes.split_first_chunk::<{ RANGE + 1 }>()?;
        let (address, mut length) = (
            u64::from_le_bytes(address),
            u64::from(u32::from_le_bytes([a, b, c, d])),
        );
        if count & IS_LONG != 0 {
            let high;
            (high, keys) = keys.split_first_chunk()?;
            length |= u64::from(u32::from_le_bytes(*high)) << 32;
        }
        (address.checked_add(length)).filter(|_| length <= isize::MAX as u64)?;
        let trailer = (0..count & !IS_LONG).try_fold(keys, |rest, _| Some(split_key(rest)?.1))?;
        Some((
            address,
            length,
            &keys[..keys.len() - trailer.len()],
            trailer,
        ))
    }

    /// How many of the longest keys fit in `room` bytes, beside the longest share.
    pub fn keys_that_fit(room: usize) -> usize {
        use memlane_plugin_api::abi::{MAX_KEY, MAX_SHARING_HANDLE};
        const FIXED: usize = 128 + MAX_SHARING_HANDLE;
        room.saturating_sub(FIXED) / (MAX_KEY + 4)
    }
}
