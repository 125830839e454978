//! Registration of the application's memory, and the keys that peers get for it. Nothing is cached
//! here: the runtime knows which memory has an identity.

use std::io;
use std::sync::Arc;

use memlane_plugin_api::abi::*;
use memlane_plugin_api::{Error, Registration, Result};
use slab::Slab;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::VERSION;
use crate::nic::{self, Device, MemoryRegion};
use crate::settings::Paging;
use crate::sys::*;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Key {
    version: u8,
    access: u8,
    rkey: U32,
    /// The tag of the transport that made it.
    owner: U64,
    base: U64,
    length: U64,
}

/// The NIC's part of `key`, if it allows `access` to the range. Checking here spares the
/// connection, which the NIC would end.
#[inline]
pub fn remote_key(key: &[u8], owner: u64, access: u32, address: u64, length: u64) -> Result<u32> {
    let key = (Key::read_from_bytes(key)
        .ok()
        .filter(|key| key.version == VERSION))
    .ok_or_else(|| {
        Error::new(
            Status::INVALID,
            "the verbs key is truncated, corrupt or newer",
        )
    })?;
    let end = address
        .checked_sub(key.base.get())
        .and_then(|offset| offset.checked_add(length));
    let cause = if key.owner != owner {
        "the key belongs to another worker or port"
    } else if u32::from(key.access) & access == 0 {
        "the key does not allow this kind of access"
    } else if end.is_none_or(|end| end > key.length.get()) {
        "the range lies outside the registered memory"
    } else {
        return Ok(key.rkey.get());
    };
    Err(Error::new(Status::ACCESS, cause))
}

struct Entry {
    region: MemoryRegion,
    /// The CPU reads it quickly, so small puts can go inline.
    ordinary: bool,
}

pub struct Registrations {
    entries: Slab<Entry>,
    device: Arc<Device>,
    paging: Paging,
    owner: u64,
}

impl Registrations {
    pub fn new(device: Arc<Device>, paging: Paging, owner: u64) -> Self {
        Self {
            entries: Slab::new(),
            device,
            paging,
            owner,
        }
    }

    /// # Safety
    /// The region stays valid until it is removed.
    pub unsafe fn insert(&mut self, region: &Region, mut access: u32) -> Result<Registration> {
        if self.device.limits.atomic_cap == IBV_ATOMIC_NONE {
            access &= !ACCESS_REMOTE_ATOMIC;
        }
        let flags = [
            (ACCESS_LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
            (ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_READ),
            (
                ACCESS_REMOTE_WRITE,
                IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE,
            ),
            (
                ACCESS_REMOTE_ATOMIC,
                IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE,
            ),
        ];
        let flags = flags
            .iter()
            .filter(|flag| access & flag.0 != 0)
            .fold(0, |all, flag| all | flag.1);
        // SAFETY: the caller's promise.
        let registered = unsafe {
            if region.is_host_accessible() || region.flags & MEMORY_MANAGED != 0 {
                self.register_host(region, flags)
            } else {
                self.register_device(region, flags)
            }
        }?;
        let key = Key {
            version: VERSION,
            access: access as u8,
            rkey: registered.rkey.into(),
            owner: self.owner.into(),
            base: region.base.into(),
            length: region.length.into(),
        };
        let ordinary = region.is_host_accessible() && region.flags & MEMORY_MANAGED == 0;
        let slot = self.entries.insert(Entry {
            region: registered,
            ordinary,
        });
        Ok(Registration::new(slot as u64, key.as_bytes()))
    }

    /// Pinning is tried first, because the NIC's page faults cost far more than it does.
    unsafe fn register_host(&self, region: &Region, flags: u32) -> Result<MemoryRegion> {
        let (base, length) = (region.base, region.length);
        let atomic = if flags & IBV_ACCESS_REMOTE_ATOMIC != 0 {
            IBV_ODP_SUPPORT_ATOMIC
        } else {
            0
        };
        let needed = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE | atomic;
        let can_page = self.paging != Paging::Never && self.device.paging & needed == needed;
        let managed = region.flags & MEMORY_MANAGED != 0;
        if managed && !can_page {
            return Err(Error::unsupported(
                "RDMA on managed memory without on-demand paging",
            ));
        }
        // SAFETY: the caller's promise, as in `insert`.
        let register = |extra| unsafe { self.device.register(base, length, flags | extra) };
        let registered = if can_page && (managed || self.paging == Paging::Always) {
            register(IBV_ACCESS_ON_DEMAND)
        } else {
            register(0).or_else(|error| match error.raw_os_error() {
                Some(libc::ENOMEM | libc::EPERM) if can_page => {
                    register(IBV_ACCESS_ON_DEMAND).map_err(|_| error)
                }
                _ => Err(error),
            })
        };
        registered.map_err(|error| nic::failure("register memory for RDMA", Some(length), error))
    }

    /// By dma-buf, or else through the GPU driver's peer-memory module.
    unsafe fn register_device(&self, region: &Region, flags: u32) -> Result<MemoryRegion> {
        let (base, length) = (region.base, region.length);
        let offset = (region.flags & MEMORY_DMABUF != 0).then_some(region.dmabuf_offset);
        // SAFETY: the caller's promise, as in `insert`.
        unsafe {
            let by_dmabuf = match offset {
                Some(offset) => {
                    self.device
                        .register_dmabuf((region.dmabuf_fd, offset), base, length, flags)
                }
                None => Err(io::Error::other("the GPU driver exports none")),
            };
            by_dmabuf.or_else(|first| {
                self.device.register(base, length, flags).map_err(|second| {
                    let message = format!("GPUDirect RDMA is not available by dma-buf ({first}) or by peer memory ({second})");
                    Error::new(Status::UNSUPPORTED, message)
                })
            })
        }
    }

    pub fn remove(&mut self, slot: u64) {
        self.entries.try_remove(slot as usize);
    }

    /// The local key, and whether the memory is ordinary.
    #[inline]
    pub fn local_key(&self, slot: u64) -> Result<(u32, bool)> {
        let entry = self.entries.get(slot as usize);
        let entry = entry
            .ok_or_else(|| Error::new(Status::INVALID, "the local buffer is not registered"))?;
        Ok((entry.region.lkey, entry.ordinary))
    }
}
