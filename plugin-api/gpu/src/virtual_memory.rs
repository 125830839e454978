//! Ranges of virtual memory, which may lie over several chunks. Such a range has an identity of its own,
//! and a peer maps its chunks side by side again, so one copy still moves all of it.

use memlane_plugin_api::abi::{MEMORY_COMPOSITE, MEMORY_JOINED};
use memlane_plugin_api::{Allocation, Error, Result, Status};

use super::descriptors::Grant;
use super::{Driver, Mapping, Place, VIRTUAL};

/// Set in the identities of joined ranges, and in none that a driver gives.
const JOINED: u64 = 1 << 62;

pub fn is_joined(identity: u64) -> bool {
    identity & JOINED != 0
}

/// Adds to a chunk those that follow it without a gap, as far as `end`. `chunk_at` classifies one.
#[inline]
pub fn join(
    mut range: Allocation,
    end: u64,
    chunk_at: impl Fn(u64) -> Result<Option<Allocation>>,
) -> Result<Allocation> {
    let mut is_identified = range.flags == 0;
    while range.base + range.length < end {
        let at = range.base + range.length;
        let Some(next) = chunk_at(at)?.filter(|next| next.base == at && next.length > 0) else {
            break;
        };
        is_identified &= next.flags == 0;
        range.flags = (MEMORY_COMPOSITE | if is_identified { MEMORY_JOINED } else { 0 }) as u32;
        range.identity = mix(mix(range.identity) ^ next.identity) % JOINED + JOINED;
        range.length += next.length;
    }
    Ok(range)
}

/// Spreads each bit over all. No two values give the same.
fn mix(value: u64) -> u64 {
    let step = |value: u64| (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    step(step(step(value)))
}

/// The length of the chunk that starts at `address`.
pub fn chunk_length<D: Driver>(address: u64) -> Option<u64> {
    let chunk = D::classify(address, 1).ok()??;
    (chunk.base == address && chunk.length > 0).then_some(chunk.length)
}

/// Maps the `length` bytes that a grant stands for. `place` is entered.
pub fn open<D: Driver>(driver: &D, place: Place, grant: Grant, length: u64) -> Result<Mapping> {
    let address = driver.reserve(length)?;
    let mut mapped = 0;
    let mut map_next = || {
        let (chunk, size) = grant.fetch(mapped)?;
        if !(1..=length - mapped).contains(&size) {
            let message = "the peer's GPU memory has another length than its handle says";
            return Err(Error::new(Status::INVALID, message));
        }
        // SAFETY: the addresses lie in the reservation, behind those that are mapped.
        unsafe { driver.map_chunk(place, address + mapped, size, &chunk) }?;
        mapped += size;
        Ok(mapped == length)
    };
    let outcome = std::iter::repeat_with(&mut map_next).find(|step| !matches!(step, Ok(false)));
    if let Some(Err(error)) = outcome {
        // SAFETY: so much was mapped here, and nothing else has seen it.
        unsafe { undo(driver, address, mapped, length) };
        return Err(error);
    }
    Ok(Mapping {
        method: VIRTUAL,
        address,
        length,
        owner: 0,
    })
}

/// # Safety
/// `open` made the mapping in the entered context, and nothing uses it.
pub unsafe fn close<D: Driver>(driver: &D, mapping: Mapping) {
    // SAFETY: the caller's promise.
    unsafe { undo(driver, mapping.address, mapping.length, mapping.length) }
}

/// # Safety
/// The first `mapped` bytes of the reservation are chunks that nothing uses.
unsafe fn undo<D: Driver>(driver: &D, address: u64, mapped: u64, reserved: u64) {
    let mut offset = 0;
    while offset < mapped {
        let left = mapped - offset;
        let length = chunk_length::<D>(address + offset).map_or(left, |length| length.min(left));
        // SAFETY: the caller's promise.
        unsafe { driver.unmap_chunk(address + offset, length) };
        offset += length;
    }
    // SAFETY: nothing is mapped there any more.
    unsafe { driver.unreserve(address, reserved) };
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The range over chunks of ten bytes that have these identities.
    fn range(identities: &[u64], end: u64) -> Allocation {
        let chunk_at = |base: u64| {
            Ok(
                (identities.get(base as usize / 10)).map(|&identity| Allocation {
                    identity,
                    base,
                    length: 10,
                    ..Allocation::default()
                }),
            )
        };
        join(chunk_at(0).unwrap().unwrap(), end, chunk_at).unwrap()
    }

    #[test]
    fn a_joined_identity_follows_every_chunk_and_their_order() {
        let lists: [&[u64]; 5] = [&[1, 2, 3], &[1, 2, 4], &[1, 4, 3], &[2, 1, 3], &[1, 2]];
        let identities = lists.map(|list| range(list, 30).identity);
        assert!(identities.iter().all(|&identity| is_joined(identity)));
        assert_eq!(std::collections::BTreeSet::from(identities).len(), 5);
        assert_eq!(range(&[1, 2, 3], 21).identity, identities[0]);
        let alone = range(&[1, 2, 3], 10);
        assert_eq!((alone.identity, alone.flags, alone.length), (1, 0, 10));
    }
}
