//! The remote keys through which peers name a memory handle.

use std::sync::Arc;

use slotmap::Key;

use super::engine::Engine;
use super::peer::Endpoint;
use super::tally::Fallback;
use crate::memory::mappable::{Hazard, HazardSlot};
use crate::memory::regions::{Backing, MemoryHandle, lies_in, outside, stale_key};
use crate::plugin::sharing::Import;
use crate::route::Lane;
use crate::wire::key::{Offer, PackedKey, RailKey};
use crate::{Error, Result};

/// Access to one memory handle of one peer.
#[derive(Clone)]
pub struct RemoteKey {
    pub(super) endpoint: Endpoint,
    pub(super) region: u64,
    base: u64,
    length: u64,
    /// The peer's CPU applies puts as they arrive.
    pub(super) is_host: bool,
    pub(super) never_offers: bool,
    /// The memory itself.
    mapping: Option<Arc<Import>>,
    /// What to add to the peer's addresses to get those of the mapping.
    shift: u64,
    /// Without one, operations do not use the mapping.
    seat: Option<Arc<HazardSlot>>,
    /// The keys of one-sided lanes.
    pub(super) rails: Option<Arc<[RailKey]>>,
    /// The keys of lanes with a streamed put.
    pub(super) streams: Option<Arc<[RailKey]>>,
    /// The peer's device that does all atomics, if its CPU does not.
    pub(super) atomic_entry: Option<u16>,
}

impl RemoteKey {
    /// The key for the peer's handle whose [`to_raw`](MemoryHandle::to_raw) is `handle`, for
    /// interfaces whose keys have 64 bits. Only the peer checks ranges, and every operation needs
    /// its progress.
    pub fn from_handle(endpoint: Endpoint, handle: u64) -> Self {
        Self {
            endpoint,
            region: handle,
            base: 0,
            length: u64::MAX,
            is_host: false,
            never_offers: false,
            mapping: None,
            shift: 0,
            seat: None,
            rails: None,
            streams: None,
            atomic_entry: None,
        }
    }

    /// The peer that owns the memory.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// The memory's first address, in the peer's process.
    pub fn address(&self) -> u64 {
        self.base
    }

    /// The memory's length in bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The memory's first byte in this process, if it is mapped here. It stays mapped while this
    /// key lives. A deregistration does not wait for accesses through the pointer; later ones reach
    /// pages that the owner no longer has.
    pub fn local_pointer(&self) -> Option<*mut u8> {
        self.mapping
            .as_ref()
            .map(|_| self.base.wrapping_add(self.shift) as *mut u8)
    }

    #[inline(always)]
    pub(super) fn check(&self, address: u64, length: usize) -> Result<()> {
        let length = length as u64;
        if lies_in(address, length, self.base, self.length) {
            Ok(())
        } else {
            Err(outside(address, length, self.base, self.length))
        }
    }

    /// Whether puts, gets and atomics are loads and stores.
    #[inline(always)]
    pub(super) fn is_mapped(&self) -> bool {
        self.seat.is_some()
    }

    /// Where a checked address lies in this process. It may be touched while the visit lasts.
    #[inline(always)]
    pub(super) fn mapped(&self, address: u64) -> Option<Result<(*mut u8, Hazard<'_>)>> {
        let visit = self.seat.as_ref()?.protect().ok_or_else(stale_key);
        Some(visit.map(|visit| (address.wrapping_add(self.shift) as *mut u8, visit)))
    }

    /// Has puts from host memory pushed, even on a lane that is quicker to fetch a long one.
    pub(crate) fn without_offers(self) -> Self {
        Self {
            never_offers: true,
            ..self
        }
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "RemoteKey({} bytes at {:#x})",
            self.length, self.base
        )
    }
}

impl Engine {
    pub fn pack_key(&mut self, handle: MemoryHandle) -> Result<Vec<u8>> {
        let region = self.regions.open(handle.0)?;
        let host = region.device.is_none() && !matches!(region.backing, Backing::Nic);
        let mut offer = Offer {
            address: region.base,
            length: region.length as u64,
            ..Offer::default()
        };
        // A peer never maps device memory to write it, since nothing could take that back.
        offer.share = self.share(Some(handle.0), None);
        for lane in 0..self.lanes.len() {
            let registration = if self.lanes[lane].is_one_sided() {
                self.region_key(lane, handle.0)
            } else if host && self.lanes[lane].streams_puts() {
                self.landing_key(lane, handle.0)
            } else {
                None
            };
            offer.keys.extend(registration.map(|registration| RailKey {
                entry: lane as u16,
                key: registration.key,
            }));
        }
        Ok(PackedKey {
            worker: self.address.contents().worker,
            region: handle.to_raw(),
            host,
            atomic_entry: self.choose_applier(handle.0).map(|lane| lane as u16),
            offer,
        }
        .to_bytes())
    }

    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        let PackedKey {
            worker,
            region,
            host,
            atomic_entry,
            offer,
        } = PackedKey::from_bytes(bytes)?;
        let peer = self.peer(endpoint)?;
        if worker != peer.address.contents().worker {
            return Err(Error::invalid(format!(
                "the remote key is not from peer {}",
                peer.address.name()
            )));
        }
        if offer.address.checked_add(offer.length).is_none() {
            return Err(Error::invalid("the remote key is corrupt: its range wraps"));
        }
        let share = offer.share.as_deref().filter(|share| {
            peer.same_node && lies_in(offer.address, offer.length, share.base, share.length)
        });
        let entries = &peer.address.contents().entries;
        let keys_for = |is_wanted: fn(&Lane) -> bool| {
            let keys = offer.keys.iter().filter(|key| {
                let mut lanes = self.lanes.iter().filter(|lane| is_wanted(lane));
                let entry = entries.get(usize::from(key.entry));
                entry.is_some_and(|entry| lanes.any(|lane| entry.lane == lane.name()))
            });
            Some(keys.cloned().collect::<Arc<[_]>>()).filter(|keys| !keys.is_empty())
        };
        let (rails, streams) = (keys_for(Lane::is_one_sided), keys_for(Lane::streams_puts));
        let (mut shift, mut seat) = (0, None);
        let mapping = share.and_then(|share| {
            let sharing = self
                .devices
                .sharings
                .iter()
                .find(|sharing| sharing.is_for_host() && sharing.lane() == share.lane)?;
            let owner = endpoint.0.data().as_ffi();
            let import = self.imports.get(owner, share, sharing, None);
            if let Some(import) = &import {
                shift = import.region.base.wrapping_sub(share.base);
                seat = self.imports.hazard_slot(owner, share, import);
            }
            if seat.is_none() {
                self.tally.fall_back(Fallback::Import);
            }
            share.lane.clone_into(&mut self.tally.mapping_lane);
            import
        });
        self.watch(endpoint)?;
        Ok(RemoteKey {
            endpoint,
            region,
            base: offer.address,
            length: offer.length,
            is_host: host,
            never_offers: false,
            mapping,
            shift,
            seat,
            rails,
            streams,
            atomic_entry,
        })
    }
}
