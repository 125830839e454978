//! The Sharing table: host allocations that peers map.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memlane_plugin_api::abi::{Growable, IoVec, MEMORY_HOST_ACCESSIBLE};
use memlane_plugin_api::{Error, Export, Name, Region, Result, Sharing, SharingInfo, Status};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Shm;
use crate::backing::{Files, Handle, malformed};
use crate::bulk::cross;
use crate::segment::Mapping;

/// An allocation, and where its owner has it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    pub handle: Handle,
    pub base: u64,
}

/// Imports have only the mapping.
type Entry = (Mapping, Option<Handle>);

/// Mappings by their address.
#[derive(Default)]
pub struct Allocations {
    entries: Mutex<BTreeMap<u64, Entry>>,
    files: Mutex<Files>,
    /// Spares programs that allocate nothing the lock.
    was_used: AtomicBool,
}

impl Allocations {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn files(&self) -> MutexGuard<'_, Files> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, entry: Entry, identity: u64) -> Region {
        let region = Region {
            identity,
            ..Region::host(entry.0.address as u64, entry.0.length as u64)
        };
        self.lock().insert(region.base, entry);
        // Whoever learns of the address learns of this with it.
        self.was_used.store(true, Relaxed);
        region
    }

    pub fn sweep(&self) {
        if self.was_used.load(Relaxed)
            && let Ok(mut files) = self.files.try_lock()
        {
            files.sweep();
        }
    }

    /// This process's allocation that holds the range.
    #[inline]
    pub fn holding(&self, address: u64, length: u64) -> Option<Window> {
        (self.was_used.load(Relaxed)).then(|| self.search(address, length))?
    }

    #[inline(never)]
    fn search(&self, address: u64, length: u64) -> Option<Window> {
        let entries = self.lock();
        let (&base, (_, owned)) = entries.range(..=address).next_back()?;
        let handle = (*owned)?;
        Region::host(base, handle.length)
            .contains(address, length)
            .then_some(Window { handle, base })
    }
}

// SAFETY: every region is a mapping that stays in `allocations` until it is closed or freed.
unsafe impl Sharing for Shm {
    const ALLOCATES: bool = true;
    const COPIES: bool = true;

    fn sharing_info(&self) -> SharingInfo {
        SharingInfo {
            lane: Name::new("shm"),
            flags: MEMORY_HOST_ACCESSIBLE,
            bandwidth: 25_000_000_000,
            ..SharingInfo::EMPTY
        }
    }

    fn export(&self, region: &Region) -> Result<Export> {
        let window = self
            .allocations
            .holding(region.base, 1)
            .filter(|window| window.base == region.base);
        let window = window
            .ok_or_else(|| Error::unsupported("exporting memory that it did not allocate"))?;
        Ok(Export {
            id: 0,
            handle: window.handle.as_bytes().to_vec(),
        })
    }

    fn import(&self, handle: &[u8], _near: &Region) -> Result<Region> {
        let handle = Handle::read_from_bytes(handle).map_err(|_| malformed())?;
        Ok(self
            .allocations
            .keep((handle.open()?, None), handle.identity()))
    }

    unsafe fn close_import(&self, mapped: &Region) {
        self.allocations.lock().remove(&mapped.base);
    }

    fn allocate_shared(&self, length: u64) -> Result<Region> {
        let pages = (length.max(1) as usize).checked_next_multiple_of(rustix::param::page_size());
        let pages =
            pages.ok_or_else(|| Error::new(Status::NO_MEMORY, "the allocation is too large"))?;
        let (mapping, handle) = self.allocations.files().allocate(pages as u64)?;
        Ok(self
            .allocations
            .keep((mapping, Some(handle)), handle.identity()))
    }

    unsafe fn free_shared(&self, region: &Region) {
        let entry = self.allocations.lock().remove(&region.base);
        if let Some((_mapping, Some(handle))) = entry {
            self.allocations.files().free(&handle);
        }
    }

    unsafe fn copy_process(
        &self,
        handle: &[u8],
        local: &[IoVec],
        remote: &[IoVec],
        write: bool,
    ) -> Result<()> {
        let handle = Handle::read_from_bytes(handle).map_err(|_| malformed())?;
        if let Some(why) = self.single_copy_denied {
            return Err(Error::new(Status::UNSUPPORTED, why));
        }
        // SAFETY: the caller's promise.
        unsafe { cross::copy_ranges(handle.pid as i32, write, local, remote) }.map_err(|error| {
            let (status, why) = match error {
                Errno::SRCH => (Status::PEER_FAILED, "the peer's process has ended"),
                Errno::FAULT => (Status::ACCESS, "a range is unmapped or read-only"),
                Errno::PERM => (Status::UNSUPPORTED, "the kernel forbids single copies"),
                _ => return Error::system("copy between processes", error),
            };
            Error::new(status, why)
        })
    }
}
