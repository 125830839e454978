//! Virtual memory management: physical allocations, reserved ranges and the mappings between them.
//! A physical allocation lives until its last handle and its last mapping are gone.

use std::ops::Range;
use std::sync::Arc;

use super::backing::Backing;
use super::device::Device;
use super::memory::{Access, Kind};
use super::{Handle, State};
use crate::error::{Error, Result};

pub const GRANULARITY: usize = 2 << 20;

/// The vendors' number for handles that are POSIX file descriptors.
pub const DESCRIPTOR: u32 = 1;

/// `CUmemLocation` and `hipMemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    kind: u32,
    ordinal: i32,
}

/// `CUmemAllocationProp` and `hipMemAllocationProp`. A pool's properties begin with the same fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    kind: u32,
    pub handle_types: u32,
    location: Location,
    windows_only: usize,
    compression: u8,
    pub rdma_capable: u8,
    usage: [u8; 6],
}

/// `CUmemAccessDesc` and `hipMemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Grant {
    location: Location,
    flags: u32,
}

pub struct Physical {
    pub backing: Arc<Backing>,
    pub imported: bool,
    pub handle_types: u32,
    pub rdma_capable: bool,
    handles: u32,
}

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;

fn is_granular(value: usize) -> Result {
    Error::INVALID_VALUE.unless(value > 0 && value.is_multiple_of(GRANULARITY))
}

impl State {
    pub fn locate(&self, location: Location) -> Result<Device> {
        Error::NOT_SUPPORTED.unless(location.kind == ON_DEVICE)?;
        self.device(location.ordinal)
    }

    /// The device that valid properties name.
    pub(super) fn check(&self, properties: Properties) -> Result<Device> {
        Error::INVALID_VALUE.unless(properties.kind == PINNED)?;
        Error::NOT_SUPPORTED.unless(properties.handle_types & !DESCRIPTOR == 0)?;
        self.locate(properties.location)
    }

    pub(super) fn grant(&self, owner: Device, grants: &[Grant]) -> Result<Access> {
        let check = |grant: &Grant| {
            let device = self.locate(grant.location)?;
            Error::INVALID_VALUE.unless([0, 1, 3].contains(&grant.flags))?;
            Error::INVALID_DEVICE.unless(self.can_reach(device, owner))?;
            Ok((device, grant.flags))
        };
        grants.iter().map(check).collect()
    }

    pub fn reserve(&mut self, size: usize, alignment: usize) -> Result<usize> {
        is_granular(size)?;
        Error::INVALID_VALUE.unless(alignment == 0 || alignment.is_power_of_two())?;
        let base = self.space.take(size, alignment.max(GRANULARITY))?;
        self.reservations.insert(base, size);
        Ok(base)
    }

    pub fn unreserve(&mut self, base: usize, size: usize) -> Result {
        if self.reservations.get(&base) != Some(&size) || self.overlaps(base, size) {
            return Err(self.misuse(Error::INVALID_VALUE, "not a whole, unmapped reservation"));
        }
        self.reservations.remove(&base);
        self.space.give_back(base);
        Ok(())
    }

    pub fn reservation(&self, address: usize) -> Option<Range<usize>> {
        let (&base, &size) = self.reservations.range(..=address).next_back()?;
        Some(base..base + size).filter(|range| range.contains(&address))
    }

    pub fn create_physical(&mut self, size: usize, properties: Properties) -> Result<Handle> {
        let device = self.check(properties)?;
        is_granular(size)?;
        Error::OUT_OF_MEMORY.unless(size <= self.free_bytes(device))?;
        Ok(self.add_physical(Physical {
            backing: Backing::new("physical", device, size)?,
            imported: false,
            handle_types: properties.handle_types,
            rdma_capable: properties.rdma_capable != 0,
            handles: 1,
        }))
    }

    fn add_physical(&mut self, physical: Physical) -> Handle {
        let handle = self.new_handle();
        self.physical.insert(handle, physical);
        handle
    }

    /// A physical allocation that the caller still has a handle of.
    pub fn held(&mut self, handle: Handle) -> Result<&mut Physical> {
        if self.physical.get(&handle).is_none_or(|p| p.handles == 0) {
            return Err(self.misuse(Error::INVALID_VALUE, "no such allocation handle"));
        }
        Ok(self.physical.get_mut(&handle).expect("just seen"))
    }

    /// The physical allocation behind a mapping.
    pub fn physical(&self, handle: Handle) -> &Physical {
        &self.physical[&handle]
    }

    pub fn properties(&mut self, handle: Handle) -> Result<Properties> {
        self.held(handle)?;
        let physical = self.physical(handle);
        Ok(Properties {
            kind: PINNED,
            handle_types: physical.handle_types,
            location: Location {
                kind: ON_DEVICE,
                ordinal: self.ordinal(physical.backing.device),
            },
            windows_only: 0,
            compression: 0,
            rdma_capable: physical.rdma_capable.into(),
            usage: [0; 6],
        })
    }

    pub fn retain_physical(&mut self, address: usize) -> Result<Handle> {
        let Kind::Mapped(handle) = self.region(address)?.kind else {
            return Err(Error::INVALID_VALUE);
        };
        self.physical.get_mut(&handle).expect("mapped").handles += 1;
        Ok(handle)
    }

    pub fn release_physical(&mut self, handle: Handle) -> Result {
        self.held(handle)?.handles -= 1;
        self.forget_if_unused(handle);
        Ok(())
    }

    pub(super) fn forget_if_unused(&mut self, handle: Handle) {
        let mapped = self
            .regions
            .values()
            .any(|r| r.kind == Kind::Mapped(handle));
        if !mapped && self.physical(handle).handles == 0 {
            self.physical.remove(&handle);
        }
    }

    pub fn export_physical(&mut self, handle: Handle, handle_type: u32) -> Result<i32> {
        let physical = self.held(handle)?;
        Error::INVALID_VALUE
            .unless(handle_type == DESCRIPTOR && physical.handle_types == DESCRIPTOR)?;
        physical.backing.descriptor(0)
    }

    /// The caller keeps `fd`.
    pub fn import_physical(&mut self, fd: i32, handle_type: u32) -> Result<Handle> {
        Error::NOT_SUPPORTED.unless(handle_type == DESCRIPTOR)?;
        let backing = Backing::open("physical", "self", fd)?;
        self.count_import(backing.device, backing.size)?;
        Ok(self.add_physical(Physical {
            backing,
            imported: true,
            handle_types: DESCRIPTOR,
            rdma_capable: false,
            handles: 1,
        }))
    }

    /// Maps a whole physical allocation. No device can use it before [`State::set_access`].
    pub fn map(&mut self, base: usize, size: usize, offset: usize, handle: Handle) -> Result {
        let Physical {
            backing, imported, ..
        } = self.held(handle)?;
        let (backing, imported) = (backing.clone(), *imported);
        is_granular(base)?;
        Error::NOT_SUPPORTED.unless(offset == 0 && size == backing.size)?;
        let reserved = self
            .reservation(base)
            .is_some_and(|range| size <= range.end - base);
        Error::INVALID_VALUE.unless(reserved && !self.overlaps(base, size))?;
        let region = self.add_region(base, size, Kind::Mapped(handle), backing.device);
        (region.backing, region.imports) = (Some(backing), imported.into());
        Ok(())
    }

    /// The bases of the mappings that make up exactly this range.
    fn mappings(&self, base: usize, size: usize) -> Result<Vec<usize>> {
        let (mut bases, mut next) = (Vec::new(), base);
        while next - base < size {
            let region = self
                .regions
                .get(&next)
                .filter(|r| matches!(r.kind, Kind::Mapped(_)));
            bases.push(next);
            next = region.ok_or(Error::INVALID_VALUE)?.end();
        }
        Error::INVALID_VALUE.unless(size > 0 && next - base == size)?;
        Ok(bases)
    }

    pub fn unmap(&mut self, base: usize, size: usize) -> Result {
        let bases = self.mappings(base, size);
        for base in bases.map_err(|error| self.misuse(error, "not a run of whole mappings"))? {
            self.expect_idle(self.regions[&base].id);
            self.remove_region(base);
        }
        Ok(())
    }

    pub fn set_access(&mut self, base: usize, size: usize, grants: &[Grant]) -> Result {
        for base in self.mappings(base, size)? {
            let access = self.grant(self.regions[&base].device, grants)?;
            self.region_mut(base)?.access.extend(access);
        }
        Ok(())
    }

    /// The access flags that `device` has for the memory at `address`.
    pub fn access(&self, address: usize, device: Device) -> Result<u32> {
        let region = self.region(address)?;
        let access = match region.kind {
            Kind::Mapped(_) => &region.access,
            Kind::Pool(pool) => &self.pools[&pool].access,
            _ => return Ok(3),
        };
        Ok(access.get(&device).copied().unwrap_or(0))
    }
}
