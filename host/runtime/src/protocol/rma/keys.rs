//! The remote keys through which peers name a memory handle.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::single_copy::PeerProcess;
use crate::memory::handles::{lies_in, outside, stale_key};
use crate::memory::mappable::{Hazard, HazardSlot};
use crate::plugin::sharing::Import;
use crate::protocol::core::{Endpoint, Fallback};
use crate::protocol::engine::Engine;
use crate::route::Lane;
use crate::wire::address::{Address, ContextId};
use crate::wire::key::{PackedKey, RailKeys, RemoteBuffer};
use crate::{Error, Result};

/// What it takes for another worker to open the same key.
struct Source {
    context: ContextId,
    peer: Address,
    /// `None` for a bare handle.
    packed: Option<PackedKey>,
}

/// This worker's own forms of other workers' keys, by the address of their source.
#[derive(Default)]
pub(super) struct ForeignKeys(HashMap<usize, (Weak<Source>, Arc<RemoteKey>)>);

impl ForeignKeys {
    /// Forgets those whose key has been dropped.
    pub fn sweep(&mut self) {
        self.0.retain(|_, (source, _)| source.strong_count() > 0);
    }
}

/// Access to one memory handle of one peer.
///
/// Every worker of the context can use it. Any but the one that opened it goes by its own endpoint for the
/// same peer, which [`Worker::key_endpoint`](crate::Worker::key_endpoint) gives.
#[derive(Clone)]
pub struct RemoteKey {
    /// The worker that `endpoint` and the hazard slot belong to, by `Core::serial`.
    source: Option<(u64, Arc<Source>)>,
    pub(super) endpoint: Endpoint,
    pub(super) region: u64,
    base: u64,
    length: u64,
    /// The peer's CPU applies puts as they arrive.
    pub(super) is_host: bool,
    pub(super) always_pushes: bool,
    /// The memory itself.
    mapping: Option<Arc<Import>>,
    /// What to add to the peer's addresses to get those of the mapping.
    shift: u64,
    /// Without one, operations do not use the mapping.
    slot: Option<Arc<HazardSlot>>,
    /// The way to host memory on this node that is not mapped.
    pub(super) process: Option<Arc<PeerProcess>>,
    /// The keys of one-sided lanes.
    pub(super) rails: Option<Arc<RailKeys>>,
    /// The keys of lanes with a streamed put.
    pub(super) streams: Option<Arc<RailKeys>>,
    /// The peer's device that does all atomics, if its CPU does not.
    pub(super) atomic_entry: Option<u16>,
}

impl RemoteKey {
    /// The key for the peer's handle whose [`to_raw`](crate::MemoryHandle::to_raw) is `handle`, for
    /// interfaces whose keys have 64 bits. Only the peer checks ranges, and every operation needs
    /// its progress. It serves only the worker of `endpoint`; see
    /// [`Worker::key_for_handle`](crate::Worker::key_for_handle).
    pub fn from_handle(endpoint: Endpoint, handle: u64) -> Self {
        Self {
            source: None,
            endpoint,
            region: handle,
            base: 0,
            length: u64::MAX,
            is_host: false,
            always_pushes: false,
            mapping: None,
            shift: 0,
            slot: None,
            process: None,
            rails: None,
            streams: None,
            atomic_entry: None,
        }
    }

    /// The peer that owns the memory, as the worker that opened the key knows it.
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

    #[inline]
    pub(super) fn check(&self, address: u64, length: usize) -> Result<()> {
        let length = length as u64;
        if lies_in(address, length, self.base, self.length) {
            Ok(())
        } else {
            Err(outside(address, length, self.base, self.length))
        }
    }

    /// Whether puts, gets and atomics are loads and stores.
    #[inline]
    pub(super) fn is_mapped(&self) -> bool {
        self.slot.is_some()
    }

    /// Where a checked address lies in this process. It may be touched while the hazard lasts.
    #[inline]
    pub(super) fn mapped(&self, address: u64) -> Option<Result<(*mut u8, Hazard<'_>)>> {
        let hazard = self.slot.as_ref()?.protect().ok_or_else(stale_key);
        Some(hazard.map(|hazard| (address.wrapping_add(self.shift) as *mut u8, hazard)))
    }

    /// Has puts from host memory pushed, even on a lane that is quicker to fetch a long one.
    pub(crate) fn pushing(self) -> Self {
        Self {
            always_pushes: true,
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
    /// This worker's form of the key, if another opened it.
    #[inline]
    pub fn translate(&mut self, key: &RemoteKey) -> Result<Option<Arc<RemoteKey>>> {
        match &key.source {
            Some((worker, source)) if *worker != self.view.core.serial => {
                self.open_foreign(source, key.region).map(Some)
            }
            _ => Ok(None),
        }
    }

    #[cold]
    fn open_foreign(&mut self, source: &Arc<Source>, region: u64) -> Result<Arc<RemoteKey>> {
        let (core, id) = (&self.view.core, Arc::as_ptr(source).addr());
        if let Some((_, key)) = self.view.rma.foreign_keys.0.get(&id)
            && core.peer(key.endpoint).is_ok()
        {
            return Ok(key.clone());
        }
        if let Some(halt) = core.halt() {
            return Err(halt.error());
        }
        if source.context != core.address.contents().context {
            return Err(Error::invalid("the remote key belongs to another context"));
        }
        let endpoint = self.connect(&source.peer)?;
        let key = Arc::new(match &source.packed {
            Some(packed) => self.open_key(endpoint, packed)?,
            None => RemoteKey::from_handle(endpoint, region),
        });
        (self.view.rma.foreign_keys.0).insert(id, (Arc::downgrade(source), key.clone()));
        Ok(key)
    }

    fn for_all_workers(&self, key: RemoteKey, packed: Option<PackedKey>) -> Result<RemoteKey> {
        let core = self.core();
        let source = Source {
            context: core.address.contents().context,
            peer: core.endpoint_address(key.endpoint)?.clone(),
            packed,
        };
        let source = Some((core.serial, Arc::new(source)));
        Ok(RemoteKey { source, ..key })
    }

    pub fn key_for_handle(&self, endpoint: Endpoint, handle: u64) -> Result<RemoteKey> {
        self.core().endpoint_status(endpoint)?;
        self.for_all_workers(RemoteKey::from_handle(endpoint, handle), None)
    }

    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        let peer = self.core().endpoint_address(endpoint)?.contents().worker;
        let packed = PackedKey::best_for(peer, bytes)?;
        let key = self.open_key(endpoint, &packed)?;
        self.for_all_workers(key, Some(packed))
    }

    fn open_key(&mut self, endpoint: Endpoint, packed: &PackedKey) -> Result<RemoteKey> {
        let core = &mut self.view.core;
        let (
            peer,
            &RemoteBuffer {
                address, length, ..
            },
        ) = (core.peer(endpoint)?, &packed.buffer);
        let theirs = peer.address.contents();
        if packed.context != theirs.context {
            let name = peer.address.name();
            return Err(Error::invalid(format!(
                "the remote key is not from peer {name}, nor from its context"
            )));
        }
        if address.checked_add(length).is_none() {
            return Err(Error::invalid("the remote key is corrupt: its range wraps"));
        }
        let share = (packed.buffer.share.as_deref())
            .filter(|share| peer.same_node && lies_in(address, length, share.base, share.length));
        let hazards = packed.hazards.as_ref().filter(|_| peer.same_node);
        // The lanes of the packer's siblings know none of its keys.
        let is_packer = packed.worker == theirs.worker;
        let entries = peer.address.entries();
        let keys_for = |is_wanted: fn(&Lane) -> bool| {
            let keys = packed.buffer.keys.iter().filter(|&(entry, _)| {
                let mut lanes = core.lane_info.iter().filter(|lane| is_wanted(lane));
                let entry = entries.get(usize::from(entry));
                entry.is_some_and(|entry| lanes.any(|lane| entry.lane == lane.name()))
            });
            Some(Arc::new(RailKeys::from_iter(keys))).filter(|keys| is_packer && !keys.is_empty())
        };
        let (rails, streams) = (keys_for(Lane::is_one_sided), keys_for(Lane::streams_puts));
        let (mut shift, mut slot) = (0, None);
        let mapping = share.and_then(|share| {
            let sharing = (core.devices.sharings.iter())
                .find(|sharing| sharing.is_for_host() && sharing.lane() == share.lane)?;
            let import = core.imports.get(endpoint.to_raw(), share, sharing, None);
            if let Some(import) = &import {
                shift = import.region.base.wrapping_sub(share.base);
                slot = core.imports.hazard_slot(endpoint.to_raw(), share, import);
            }
            if slot.is_none() {
                core.counts.fall_back(Fallback::Import);
            }
            share.lane.clone_into(&mut core.counts.mapping_lane);
            import
        });
        let process = hazards.and_then(|hazards| PeerProcess::open(core, endpoint, hazards));
        self.watch(endpoint)?;
        Ok(RemoteKey {
            source: None,
            endpoint,
            region: packed.region,
            base: address,
            length,
            is_host: packed.host,
            always_pushes: false,
            mapping,
            shift,
            slot,
            process: process.map(Arc::new),
            rails,
            streams,
            atomic_entry: packed.atomic_entry.filter(|_| is_packer),
        })
    }
}
