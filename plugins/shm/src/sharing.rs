//! The Sharing table: host allocations that peers map. An importer opens the exporter's `memfd`
//! through `/proc`, which needs nothing from the exporter and is allowed where `ptrace` is not.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memlane_plugin_api::abi::{Growable, MEMORY_HOST_ACCESSIBLE};
use memlane_plugin_api::{Error, Export, Name, Region, Result, Sharing, SharingInfo, Status};
use rustix::fs::{Mode, OFlags, Stat};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Shm;
use crate::segment::Mapping;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Handle {
    pid: u32,
    fd: i32,
    /// They tell the file from whatever else has that number, as in another PID namespace.
    device: u64,
    inode: u64,
    length: u64,
}

impl Handle {
    fn names(&self, stat: &Stat) -> bool {
        (stat.st_dev, stat.st_ino) == (self.device, self.inode)
    }
}

/// Mappings by their address. Allocations have a descriptor, and imports none.
#[derive(Default)]
pub struct Allocations(Mutex<HashMap<u64, (Mapping, Option<OwnedFd>)>>);

impl Allocations {
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, (Mapping, Option<OwnedFd>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, mapping: Mapping, fd: Option<OwnedFd>, identity: u64) -> Region {
        let region = Region {
            identity,
            ..Region::host(mapping.address as u64, mapping.length as u64)
        };
        self.lock().insert(region.base, (mapping, fd));
        region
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
        let allocations = self.allocations.lock();
        let Some((mapping, Some(fd))) = allocations.get(&region.base) else {
            return Err(Error::unsupported(
                "exporting memory that it did not allocate",
            ));
        };
        let stat = stat(fd)?;
        let handle = Handle {
            pid: std::process::id(),
            fd: fd.as_raw_fd(),
            device: stat.st_dev,
            inode: stat.st_ino,
            length: mapping.length as u64,
        };
        Ok(Export {
            id: 0,
            handle: handle.as_bytes().to_vec(),
        })
    }

    fn import(&self, handle: &[u8], _near: &Region) -> Result<Region> {
        let handle = Handle::read_from_bytes(handle).ok().filter(|handle| {
            handle.length > 0
                && handle
                    .length
                    .is_multiple_of(rustix::param::page_size() as u64)
        });
        let handle =
            handle.ok_or_else(|| Error::new(Status::INVALID, "the handle is malformed"))?;
        let open = |path: String, flags| {
            rustix::fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty())
                .map_err(|error| Error::system(&format!("open {path}"), error))
        };
        // It is identified before it is really opened, since opening a device can have effects.
        let found = open(
            format!("/proc/{}/fd/{}", handle.pid, handle.fd),
            OFlags::PATH,
        )?;
        if !handle.names(&stat(&found)?) {
            return Err(Error::new(
                Status::UNREACHABLE,
                "the allocation was freed, or its process is in another PID namespace",
            ));
        }
        let fd = open(format!("/proc/self/fd/{}", found.as_raw_fd()), OFlags::RDWR)?;
        Ok(self.allocations.keep(
            Mapping::open(fd.as_fd(), handle.length as usize)?,
            None,
            handle.inode,
        ))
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
        let identity = stat(&fd)?.st_ino;
        Ok(self.allocations.keep(mapping, Some(fd), identity))
    }

    unsafe fn free_shared(&self, region: &Region) {
        self.allocations.lock().remove(&region.base);
    }
}
