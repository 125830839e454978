//! Memory handles, and the remote keys through which peers name them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use slotmap::Key;

use super::engine::Engine;
use super::nic_atomics::NIC_KIND;
use super::peer::Endpoint;
use super::requests::{Request, State};
use super::tally::Fallback;
use crate::log::log;
use crate::memory::allocation::{Allocator, HOST_KIND};
use crate::memory::buffer::{Hint, check_range};
use crate::memory::regions::{
    Backing, Mappable, MemoryHandle, lies_in, live_word, outside, stale_key,
};
use crate::plugin::sharing::Import;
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
    /// The memory itself, and what to add to the peer's addresses to get this side's.
    mapping: Option<(Arc<Import>, u64)>,
    /// The keys of one-sided lanes.
    pub(super) rails: Option<Arc<[RailKey]>>,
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
            mapping: None,
            rails: None,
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
    /// key lives.
    pub fn local_pointer(&self) -> Option<*mut u8> {
        self.mapping
            .as_ref()
            .map(|(_, shift)| self.base.wrapping_add(*shift) as *mut u8)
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

    /// Where a checked address lies in this process. A store that races the owner's
    /// deregistration lands in memory that only peers still map.
    #[inline(always)]
    pub(super) fn mapped(&self, address: u64) -> Option<Result<*mut u8>> {
        let (import, shift) = self.mapping.as_ref()?;
        // SAFETY: the import keeps the mapping alive during the load.
        let is_live = unsafe { live_word(&import.region) }.load(Ordering::Relaxed) != 0;
        Some(if is_live {
            Ok(address.wrapping_add(*shift) as *mut u8)
        } else {
            Err(stale_key())
        })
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
    /// # Safety
    /// The memory stays valid until its deregistration completes.
    pub unsafe fn register_memory(&mut self, address: u64, length: usize) -> Result<MemoryHandle> {
        check_range(address, length)?;
        let device = self.regions.device_of(Hint::None, address, length)?;
        Ok(MemoryHandle(self.regions.insert(
            address,
            length,
            device,
            Backing::Application,
        )))
    }

    /// Returns the handle and its first byte.
    pub fn allocate_memory(
        &mut self,
        allocator: &Arc<Allocator>,
        kind: &str,
        device: Option<u32>,
        length: usize,
    ) -> Result<(MemoryHandle, u64)> {
        if kind == NIC_KIND {
            return self.allocate_on_nic(device, length);
        }
        let sharing = self
            .devices
            .sharings
            .iter()
            .find(|sharing| kind == HOST_KIND && sharing.is_for_host());
        let mappable = sharing.and_then(|sharing| {
            Mappable::new(sharing, length)
                .inspect_err(|error| log!(INFO, "peers will not map this allocation: {error}"))
                .ok()
        });
        let (base, resident, backing) = match mappable {
            Some(mappable) => (
                mappable.allocation.region.base,
                None,
                Backing::Mappable(Box::new(mappable)),
            ),
            None => {
                let allocation = allocator.allocate(kind, device, length)?;
                (
                    allocation.as_ptr() as u64,
                    allocation.device().cloned(),
                    Backing::Allocated {
                        _allocation: allocation,
                    },
                )
            }
        };
        Ok((
            MemoryHandle(self.regions.insert(base, length, resident, backing)),
            base,
        ))
    }

    pub fn deregister_memory(&mut self, handle: MemoryHandle) -> Result<Request> {
        self.regions.open(handle.0)?;
        let request = Request(self.requests.start(State::Running));
        self.regions.close(handle.0, request);
        self.regions.table[handle.0].users += 1;
        self.release_region(Some(handle.0));
        self.unmirror_region(handle.0);
        Ok(request)
    }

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
            if self.lanes[lane].is_one_sided() {
                offer
                    .keys
                    .extend(self.region_key(lane, handle.0).map(|registration| RailKey {
                        entry: lane as u16,
                        key: registration.key,
                    }));
            }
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
        let mapping = share.and_then(|share| {
            let sharing = self
                .devices
                .sharings
                .iter()
                .find(|sharing| sharing.is_for_host() && sharing.lane() == share.lane)?;
            let import = self
                .imports
                .get(endpoint.0.data().as_ffi(), share, sharing, None);
            if import.is_none() {
                self.tally.fall_back(Fallback::Import);
            }
            share.lane.clone_into(&mut self.tally.mapping_lane);
            import.map(|import| (import.clone(), import.region.base.wrapping_sub(share.base)))
        });
        self.watch(endpoint)?;
        let rails = (!offer.keys.is_empty()).then(|| offer.keys.into_vec().into());
        Ok(RemoteKey {
            endpoint,
            region,
            base: offer.address,
            length: offer.length,
            is_host: host,
            mapping,
            rails,
            atomic_entry,
        })
    }
}
