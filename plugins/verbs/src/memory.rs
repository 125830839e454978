//! Registration of the application's memory, and the keys that peers get for it. Nothing is cached
//! here: the runtime knows which memory has an identity.

use std::io;
use std::sync::Arc;

use memlane_plugin_api::abi::*;
use memlane_plugin_api::{Error, Result};
use slab::Slab;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::VERSION;
use crate::nic::{self, Device, MemoryRegion, NicMemory};
use crate::settings::Paging;
use crate::sys::*;

/// In a key's `access`: the NIC counts addresses from the first byte.
const ZERO_BASED: u8 = 0x80;
/// In a key's `access`: the memory lies on a GPU or on the NIC.
const ON_DEVICE: u8 = 0x40;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Key {
    version: u8,
    access: u8,
    rkey: U32,
    /// The tag of the transport that made it.
    owner: U64,
    base: U64,
    length: U64,
}

impl Key {
    /// The key to a range that a peer has named in the NIC's own terms.
    pub fn readable(owner: u64, rkey: u32, base: u64, length: u64) -> Self {
        Self::new(owner, ACCESS_REMOTE_READ as u8, rkey, base, length)
    }

    fn new(owner: u64, access: u8, rkey: u32, base: u64, length: u64) -> Self {
        Self {
            version: VERSION,
            access,
            rkey: rkey.into(),
            owner: owner.into(),
            base: base.into(),
            length: length.into(),
        }
    }
}

/// The NIC's name for `address`, if `key` allows `access` to the range. Checking here spares the
/// connection, which the NIC would end.
#[inline]
pub fn remote_key(key: &[u8], owner: u64, access: u32, address: u64, length: u64) -> Result<Rdma> {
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
        let origin = if key.access & ZERO_BASED == 0 {
            0
        } else {
            key.base.get()
        };
        return Ok(Rdma {
            remote_addr: address - origin,
            rkey: key.rkey.get(),
        });
    };
    Err(Error::new(Status::ACCESS, cause))
}

/// What to read behind a write to `target`, whose `key` has been checked.
///
/// A NIC acknowledges a write once it has posted the bytes on PCIe, and only a read along the same
/// path is sure to push them into memory. To the host, that is a read of the peer's `status_word`,
/// which outlives every key. To a device, it must be of the memory itself.
#[inline]
pub fn read_back(key: &[u8], target: Rdma, status_word: Rdma) -> Rdma {
    match Key::read_from_bytes(key) {
        Ok(key) if key.access & ON_DEVICE != 0 => target,
        _ => status_word,
    }
}

enum Entry {
    Application {
        region: MemoryRegion,
        /// The CPU reads it quickly, so small puts can go inline.
        ordinary: bool,
    },
    OnNic(NicMemory),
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
    pub unsafe fn insert(&mut self, region: &Region, mut access: u32) -> Result<(u64, Key)> {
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
        let mut flags = flags
            .iter()
            .filter(|flag| access & flag.0 != 0)
            .fold(0, |all, flag| all | flag.1);
        let on_device = !region.is_host_accessible() && region.flags & MEMORY_MANAGED == 0;
        let writes = access & (ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC) != 0;
        // The owner of memory that peers write may watch its last byte, or a flag behind it. In
        // all else, only a completion says that bytes have come.
        if !writes {
            flags |= IBV_ACCESS_RELAXED_ORDERING;
        }
        if on_device && writes && access & ACCESS_REMOTE_READ == 0 {
            return Err(Error::unsupported(
                "device memory that peers may write but not read back",
            ));
        }
        // SAFETY: the caller's promise.
        let registered = unsafe {
            if on_device {
                self.register_device(region, flags)
            } else {
                self.register_host(region, flags)
            }
        }?;
        let key = Key::new(
            self.owner,
            access as u8 | if on_device { ON_DEVICE } else { 0 },
            registered.rkey,
            region.base,
            region.length,
        );
        let ordinary = region.is_host_accessible() && region.flags & MEMORY_MANAGED == 0;
        let slot = self.entries.insert(Entry::Application {
            region: registered,
            ordinary,
        });
        Ok((slot as u64, key))
    }

    /// Allocates and registers memory on the NIC, and returns its address too.
    pub fn allocate(&mut self, length: u64) -> Result<(u64, (u64, Key))> {
        let flags = IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_ATOMIC;
        let length = length.clamp(1, u32::MAX.into()).next_multiple_of(8);
        let memory = self.device.allocate(length as usize, flags)?;
        let access = (ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC) as u8
            | ZERO_BASED
            | ON_DEVICE;
        let (address, key) = (
            memory.address,
            Key::new(
                self.owner,
                access,
                memory.region.rkey,
                memory.address,
                length,
            ),
        );
        Ok((
            address,
            (self.entries.insert(Entry::OnNic(memory)) as u64, key),
        ))
    }

    /// Whether it pins no host memory that peers only read.
    pub fn always_pages(&self) -> bool {
        let needed = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
        self.paging == Paging::Always && self.device.paging & needed == needed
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

    /// The NIC's name for a local buffer, and whether the memory is ordinary.
    #[inline]
    pub fn local(&self, slot: u64, address: u64, length: u32) -> Result<(ibv_sge, bool)> {
        let (region, addr, ordinary) = match self.entries.get(slot as usize) {
            Some(Entry::Application { region, ordinary }) => (region, address, *ordinary),
            Some(Entry::OnNic(memory)) => {
                (&memory.region, address.wrapping_sub(memory.address), false)
            }
            None => {
                return Err(Error::new(
                    Status::INVALID,
                    "the local buffer is not registered",
                ));
            }
        };
        Ok((
            ibv_sge {
                addr,
                length,
                lkey: region.lkey,
            },
            ordinary,
        ))
    }

    pub fn remote_key(&self, slot: u64) -> u32 {
        match self.entries.get(slot as usize) {
            Some(Entry::Application { region, .. } | Entry::OnNic(NicMemory { region, .. })) => {
                region.rkey
            }
            None => 0,
        }
    }
}
