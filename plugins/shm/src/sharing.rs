//! The Sharing table: host allocations that peers map. An importer opens the exporter's `memfd`
//! through `/proc`, which needs nothing from the exporter and is allowed where `ptrace` is not.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memlane_plugin_api::abi::{Growable, MEMORY_HOST_ACCESSIBLE};
use memlane_plugin_api::{Error, Export, Name, Region, Result, Sharing, SharingInfo, Status};
use rustix::fs::{Mode, OFlags, Stat};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Shm;
use crate::segment::Mapping;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Handle {
    pid: u32,
    fd: i32,
    /// They tell the file from whatever else has that number, as in another PID namespace.
    device: u64,
    inode: u64,
    length: u64,
}

/// An allocation, and where its owner has it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    pub handle: Handle,
    pub base: u64,
}

impl Handle {
    pub fn open(&self) -> Result<Mapping> {
        if self.length == 0
            || !self
                .length
                .is_multiple_of(rustix::param::page_size() as u64)
        {
            return Err(malformed());
        }
        let open = |path: String, flags| {
            rustix::fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty())
                .map_err(|error| Error::system(&format!("open {path}"), error))
        };
        // It is identified before it is really opened, since opening a device can have effects.
        let found = open(format!("/proc/{}/fd/{}", self.pid, self.fd), OFlags::PATH)?;
        let stat = stat(&found)?;
        if (stat.st_dev, stat.st_ino) != (self.device, self.inode) {
            return Err(Error::new(
                Status::UNREACHABLE,
                "the allocation was freed, or its process is in another PID namespace",
            ));
        }
        let fd = open(format!("/proc/self/fd/{}", found.as_raw_fd()), OFlags::RDWR)?;
        Mapping::open(fd.as_fd(), self.length as usize)
    }
}

fn malformed() -> Error {
    Error::new(Status::INVALID, "the handle is malformed")
}

/// Imports have only the mapping.
type Entry = (Mapping, Option<(Handle, OwnedFd)>);

/// Mappings by their address.
#[derive(Default)]
pub struct Allocations {
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// Spares programs that allocate nothing the lock.
    was_used: AtomicBool,
}

impl Allocations {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// This process's allocation that holds the range.
    #[inline]
    pub fn holding(&self, address: u64, length: u64) -> Option<Window> {
        if !self.was_used.load(Relaxed) {
            return None;
        }
        let entries = self.lock();
        let (&base, (_, owned)) = entries.range(..=address).next_back()?;
        let handle = owned.as_ref()?.0;
        Region::host(base, handle.length)
            .contains(address, length)
            .then_some(Window { handle, base })
    }
}

fn stat(fd: &OwnedFd) -> Result<Stat> {
    rustix::fs::fstat(fd).map_err(|error| Error::system("examine shared memory", error))
}

// SAFETY: every region is a mapping that stays in `allocations` until it is closed or freed.
unsafe impl Sharing for Shm {
    const ALLOCATES: bool = true;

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
        Ok(self.allocations.keep((handle.open()?, None), handle.inode))
    }

    unsafe fn close_import(&self, mapped: &Region) {
        self.allocations.lock().remove(&mapped.base);
    }

    fn allocate_shared(&self, length: u64) -> Result<Region> {
        let pages = (length.max(1) as usize).checked_next_multiple_of(rustix::param::page_size());
        let (mapping, fd) = Mapping::create(
            "memlane-allocation",
            pages.ok_or_else(|| Error::new(Status::NO_MEMORY, "the allocation is too large"))?,
        )?;
        let stat = stat(&fd)?;
        let handle = Handle {
            pid: std::process::id(),
            fd: fd.as_raw_fd(),
            device: stat.st_dev,
            inode: stat.st_ino,
            length: mapping.length as u64,
        };
        Ok(self
            .allocations
            .keep((mapping, Some((handle, fd))), handle.inode))
    }

    unsafe fn free_shared(&self, region: &Region) {
        self.allocations.lock().remove(&region.base);
    }
}
