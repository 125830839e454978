//! Registered buffers of one size, named by their index. They are shared by all peers.

use std::ops::Range;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::process::{Resource, geteuid, getrlimit};

use crate::nic::{self, Device, MemoryRegion};
use crate::sys::{
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_READ, ibv_sge,
};

/// What a work request's identifier starts with; the rest is a number of that class's own.
#[derive(Clone, Copy)]
pub enum Class {
    Send,
    Receive,
}

impl Class {
    #[inline]
    pub fn identifier(self, number: u64) -> u64 {
        number << 1 | self as u64
    }

    #[inline]
    pub fn of(identifier: u64) -> (Self, u64) {
        let classes = [Self::Send, Self::Receive];
        (classes[identifier as usize & 1], identifier >> 1)
    }
}

/// The bytes that a port may add to its buffers. Under a limit of locked memory that is a quarter,
/// which leaves the rest to the application's own.
pub fn allowance() -> usize {
    let limit = getrlimit(Resource::Memlock).current;
    (limit.filter(|_| !geteuid().is_root())).map_or(usize::MAX, |bytes| bytes as usize / 4)
}

/// Zeroed pages.
pub struct Mapping(usize, usize);

impl Mapping {
    pub fn new(length: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        unsafe {
            let base = mmap_anonymous(std::ptr::null_mut(), length, protection, MapFlags::PRIVATE)
                .map_err(|error| Error::system("allocate RDMA buffers", error))?;
            // A fork would otherwise copy every pinned page.
            let _ = madvise(base, length, Advice::LinuxWipeOnFork);
            Ok(Self(base as usize, length))
        }
    }

    pub fn base(&self) -> *mut u8 {
        self.0 as *mut u8
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped the range, and its registration has ended.
        let _ = unsafe { munmap(self.0 as _, self.1) };
    }
}

pub struct Buffers {
    size: usize,
    access: u32,
    /// The address and local key of each.
    places: Vec<(u64, u32)>,
    blocks: Vec<(MemoryRegion, Mapping)>,
}

impl Buffers {
    /// Only a completion says that one is filled, so the NIC may write them in any order.
    pub fn new(device: &Arc<Device>, size: usize, count: usize) -> Result<Self> {
        Self::with_access(
            device,
            size,
            count,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING,
        )
    }

    /// Peers may read these.
    pub fn readable(device: &Arc<Device>, size: usize, count: usize) -> Result<Self> {
        Self::with_access(
            device,
            size,
            count,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
        )
    }

    fn with_access(device: &Arc<Device>, size: usize, count: usize, access: u32) -> Result<Self> {
        let mut buffers = Self {
            size,
            access,
            places: Vec::new(),
            blocks: Vec::new(),
        };
        buffers.grow(device, count)?;
        Ok(buffers)
    }

    pub fn grow(&mut self, device: &Arc<Device>, count: usize) -> Result<()> {
        let mapping = Mapping::new(count * self.size)?;
        let (base, length) = (mapping.0 as u64, mapping.1 as u64);
        // SAFETY: the mapping outlives its registration.
        let region = unsafe { device.register(base, length, self.access) }
            .map_err(|error| nic::failure("register RDMA buffers", Some(length), error))?;
        self.places
            .extend((0..count).map(|index| ((mapping.0 + index * self.size) as u64, region.lkey)));
        self.blocks.push((region, mapping));
        Ok(())
    }

    /// Grows to `total`, or by as many as can be locked. Returns the new ones.
    pub fn grow_towards(&mut self, device: &Arc<Device>, total: usize) -> Range<u32> {
        let before = self.count();
        let mut count = total.saturating_sub(before);
        while count > 0 && self.grow(device, count).is_err() {
            count /= 4;
        }
        before as u32..self.count() as u32
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    /// The first `length` bytes of a buffer, for the NIC.
    #[inline]
    pub fn entry(&self, index: u32, length: usize) -> ibv_sge {
        let (addr, lkey) = self.places[index as usize];
        ibv_sge {
            addr,
            length: length.min(self.size) as u32,
            lkey,
        }
    }

    pub fn remote_key(&self, index: u32) -> u32 {
        let mut regions = self.blocks.iter().map(|block| &block.0);
        (regions.find(|region| region.lkey == self.places[index as usize].1))
            .map_or(0, |region| region.rkey)
    }

    /// The first `length` bytes of a buffer, which can be read while the NIC does not have it.
    #[inline]
    pub fn start(&self, index: u32, length: usize) -> *const [u8] {
        std::ptr::slice_from_raw_parts(
            self.places[index as usize].0 as *const u8,
            length.min(self.size),
        )
    }

    /// # Safety
    /// The NIC does not have the buffer.
    #[inline]
    pub unsafe fn bytes(&mut self, index: u32) -> &mut [u8] {
        // SAFETY: it lies in a mapping of ours, and nothing else uses it.
        unsafe {
            std::slice::from_raw_parts_mut(self.places[index as usize].0 as *mut u8, self.size)
        }
    }
}
