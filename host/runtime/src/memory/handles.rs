//! A context's memory handles, which all its workers can use.
//!
//! A worker looks a handle up here once, and then keeps it in its own [`Regions`](super::regions).
//! Each region counts the workers that are using it. A deregistration closes it, so that no worker
//! starts to, and completes when the count is zero.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use slotmap::SlotMap;

use super::allocation::{Allocation, Allocator, HOST_KIND};
use super::devices::Devices;
use super::mappable::Mappable;
use super::resident::Resident;
use crate::log::log;
use crate::wire::address::ContextId;
use crate::wire::key::{PackedKey, RemoteBuffer, Share};
use crate::{Error, ErrorKind, Result, Waker};

crate::handle::key!(RegionId);

crate::handle::handle! {
    /// Registered memory, which holders of its remote key may access. Every worker of the context
    /// can use the handle, until it is deregistered or the worker that made it is dropped.
    MemoryHandle(RegionId)
}

/// What peers may do to a memory handle. An atomic counts as a write, unless it is an `Or` with zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RemoteAccess {
    /// Nothing.
    None,
    /// Gets.
    Read,
    /// Puts.
    Write,
    /// Both.
    ReadWrite,
}

/// Who owns a region's memory.
pub enum Backing {
    Application,
    Mappable(Box<Mappable>),
    /// The application's, with hazard slots of its own for the peers that copy to and from it.
    Passive(Box<Mappable>),
    Allocated {
        _allocation: Allocation,
    },
    /// A lane's device. Its registration frees it, and the CPU must not copy to or from it.
    Nic,
}

impl Backing {
    /// What holds the hazard slots.
    fn mappable(&self) -> Option<&Mappable> {
        match self {
            Self::Mappable(mappable) | Self::Passive(mappable) => Some(mappable),
            _ => None,
        }
    }
}

/// What carries out all the atomics on a region.
pub enum Applier {
    Cpu,
    /// The device of the lanes that have this label.
    Nic(String),
}

/// In `Region::state`, above the number of workers.
const CLOSED: usize = 1 << (usize::BITS - 1);

pub struct Region {
    pub base: u64,
    pub length: usize,
    pub device: Option<Arc<Resident>>,
    /// Set if it is restricted.
    pub access: Option<RemoteAccess>,
    /// How peers on this node map it, if it is host memory that they can map.
    pub share: Option<Share>,
    /// How they map its hazard slots, if it is host memory that they can only copy.
    pub hazards: Option<Share>,
    pub is_on_nic: bool,
    /// Decided at the first atomic or packed key.
    pub applier: OnceLock<Applier>,
    state: AtomicUsize,
    backing: Mutex<Backing>,
    /// Of the workers whose lanes let peers write to it.
    exposers: Mutex<Vec<Waker>>,
    is_in_atomic: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `length` bytes at `address` lie in the `size` bytes at `base`.
#[inline]
pub fn lies_in(address: u64, length: u64, base: u64, size: u64) -> bool {
    address >= base && length <= size && address - base <= size - length
}

impl Region {
    pub fn new(
        (base, length): (u64, usize),
        device: Option<Arc<Resident>>,
        access: Option<RemoteAccess>,
        backing: Backing,
    ) -> Self {
        let share = (backing.mappable()).map(|it| it.export.share(&it.allocation.region));
        let (share, hazards) = match backing {
            Backing::Passive(_) => (None, share),
            _ => (share, None),
        };
        Self {
            base,
            length,
            device,
            access,
            share,
            hazards,
            is_on_nic: matches!(backing, Backing::Nic),
            applier: OnceLock::new(),
            state: AtomicUsize::new(0),
            backing: Mutex::new(backing),
            exposers: Mutex::default(),
            is_in_atomic: AtomicBool::new(false),
        }
    }

    /// New memory of a kind. Peers on this node can map `host` memory, if a plugin shares it.
    pub fn allocate(
        devices: &Devices,
        allocator: &Arc<Allocator>,
        (kind, device): (&str, Option<u32>),
        length: usize,
    ) -> Result<Self> {
        let mut sharings = devices.sharings.iter();
        let sharing = sharings.find(|sharing| kind == HOST_KIND && sharing.is_for_host());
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
        Ok(Self::new((base, length), resident, None, backing))
    }

    /// The application's memory, which peers on this node copy by themselves if it is the host's.
    pub fn passive(devices: &Devices, base: u64, length: usize) -> Result<Self> {
        let device = devices.device_holding(base, length)?;
        let mut sharings = devices.sharings.iter();
        let sharing = sharings.find(|it| device.is_none() && it.copies_between_processes());
        let hazards = sharing.and_then(|sharing| {
            Mappable::new(sharing, 0)
                .inspect_err(|error| log!(INFO, "peers will need this side's progress: {error}"))
                .ok()
        });
        let backing = hazards.map_or(Backing::Application, |it| Backing::Passive(Box::new(it)));
        Ok(Self::new((base, length), device, None, backing))
    }

    /// Its key, without the ways that belong to one worker.
    pub fn key(&self, id: RegionId, context: ContextId) -> Result<PackedKey> {
        if self.access.is_some() {
            return Err(Error::invalid(
                "a restricted handle has no packed key, since a NIC would not keep to its access",
            ));
        }
        Ok(PackedKey {
            worker: Default::default(),
            context,
            region: id.to_raw(),
            host: self.device.is_none() && !self.is_on_nic,
            atomic_entry: None,
            buffer: RemoteBuffer {
                address: self.base,
                length: self.length as u64,
                // A peer never maps device memory to write it, since nothing could take that back.
                share: self.share.clone().map(Box::new),
                ..RemoteBuffer::default()
            },
            hazards: self.hazards.clone(),
        })
    }

    /// Whether peers may read all of it, whatever is being sent.
    pub fn is_readable(&self) -> bool {
        matches!(
            self.access,
            None | Some(RemoteAccess::Read | RemoteAccess::ReadWrite)
        )
    }

    #[inline]
    pub fn check(&self, address: u64, length: u64) -> Result<()> {
        match lies_in(address, length, self.base, self.length as u64) {
            true => Ok(()),
            false => Err(outside(address, length, self.base, self.length as u64)),
        }
    }

    /// It orders nothing: whoever goes on to touch the memory must `enter`.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.state.load(Relaxed) & CLOSED != 0
    }

    /// Counts one more worker as a user, unless it is closed. The count and the close are changes to
    /// one word, so one of them sees the other.
    pub fn enter(&self) -> bool {
        let entered = |state| (state & CLOSED == 0).then_some(state + 1);
        self.state.fetch_update(Relaxed, Relaxed, entered).is_ok()
    }

    pub fn leave(&self) {
        // Pairs with the load in `free_if_unused`, which so follows this worker's accesses.
        self.state.fetch_sub(1, Release);
    }

    /// The device allocation that must not be mapped, since that would get round the restriction.
    fn guarded(&self) -> Option<&Resident> {
        let denies = (self.access).is_some_and(|access| access != RemoteAccess::ReadWrite);
        self.device.as_deref().filter(|_| denies)
    }

    /// Has a worker woken at the deregistration, which waits for it.
    pub fn wake_at_close(&self, waker: Waker) {
        lock(&self.exposers).push(waker);
    }

    /// Whether no peer is inside an access of its own to a closed region.
    pub fn is_vacant(&self) -> bool {
        (lock(&self.backing).mappable()).is_none_or(Mappable::is_vacant)
    }

    /// Ends a closed region, if no worker uses it and no peer is at its mapping.
    pub fn free_if_unused(&self) -> bool {
        let mut backing = lock(&self.backing);
        let is_unused = self.state.load(Acquire) == CLOSED
            && backing.mappable().is_none_or(Mappable::is_vacant);
        if is_unused {
            *backing = Backing::Application;
        }
        is_unused
    }

    /// An atomic on device memory is a copy out and a copy back, so workers take turns.
    pub fn try_begin_atomic(self: &Arc<Self>) -> Option<AtomicTurn> {
        // Pairs with the store that ends the last turn.
        (!self.is_in_atomic.swap(true, Acquire)).then(|| AtomicTurn(self.clone()))
    }
}

pub struct AtomicTurn(Arc<Region>);

impl Drop for AtomicTurn {
    fn drop(&mut self) {
        // Pairs with the swap in `try_begin_atomic`.
        self.0.is_in_atomic.store(false, Release);
    }
}

/// The device allocations of the open regions that deny peers something.
#[derive(Default)]
struct Guards {
    /// The end of each, by its base and its region.
    ends: BTreeMap<(u64, RegionId), u64>,
    /// The longest that has been joined. Only such a range can hold another's base.
    longest_joined: u64,
}

#[derive(Default)]
pub struct Handles {
    open: Mutex<SlotMap<RegionId, Arc<Region>>>,
    closes: AtomicU64,
    guards: Mutex<Guards>,
    /// There has been one. It orders nothing: whoever hands a buffer to another thread does that.
    has_guards: AtomicBool,
}

impl Handles {
    pub fn insert(&self, region: Arc<Region>) -> RegionId {
        let id = lock(&self.open).insert(region.clone());
        if let Some(device) = region.guarded() {
            let (mut guards, range) = (lock(&self.guards), &device.region);
            (guards.ends).insert((range.base, id), range.base + range.length);
            if device.is_joined() {
                guards.longest_joined = guards.longest_joined.max(range.length);
            }
            self.has_guards.store(true, Relaxed);
        }
        id
    }

    /// Whether a mapping of the allocation would get round a region's restriction.
    pub fn guards(&self, device: &Resident) -> bool {
        if !self.has_guards.load(Relaxed) {
            return false;
        }
        let (guards, base) = (lock(&self.guards), device.region.base);
        let [first, last] = [
            base.saturating_sub(guards.longest_joined),
            base + device.region.length,
        ]
        .map(|address| (address, RegionId::from_raw(0)));
        guards.ends.range(first..last).any(|(_, &end)| end > base)
    }

    pub fn get(&self, id: RegionId) -> Option<Arc<Region>> {
        lock(&self.open).get(id).cloned()
    }

    /// From now on, no worker and no peer starts to use the region. False if it was closed already.
    /// Whoever calls this goes on to `free_if_unused`.
    pub fn close(&self, id: RegionId, caller: Option<&Waker>) -> bool {
        let Some(region) = lock(&self.open).remove(id) else {
            return false;
        };
        if let Some(device) = region.guarded() {
            lock(&self.guards).ends.remove(&(device.region.base, id));
        }
        let backing = lock(&region.backing);
        region.state.fetch_or(CLOSED, Relaxed);
        if let Some(mappable) = backing.mappable() {
            mappable.close();
        }
        // Pairs with the load in `closes`: a worker that sees the count sees the region as closed.
        self.closes.fetch_add(1, AcqRel);
        let exposers = std::mem::take(&mut *lock(&region.exposers));
        let is_other = |waker: &&Waker| caller.is_none_or(|caller| !caller.is_same(waker));
        exposers.iter().filter(is_other).for_each(Waker::wake);
        true
    }

    /// How many regions have been closed.
    pub fn closes(&self) -> u64 {
        self.closes.load(Acquire)
    }
}

#[cold]
pub fn outside(address: u64, length: u64, base: u64, registered: u64) -> Error {
    Error::new(
        ErrorKind::Access,
        format!(
            "{length} bytes at {address:#x} lie outside the {registered} bytes that are registered at {base:#x}"
        ),
    )
}

#[cold]
pub fn stale_key() -> Error {
    Error::new(
        ErrorKind::Access,
        "the remote key is stale: its memory is no longer registered",
    )
}

#[cold]
pub fn stale_handle() -> Error {
    Error::invalid(
        "the memory handle is not valid: it was deregistered, or belongs to another context",
    )
}
