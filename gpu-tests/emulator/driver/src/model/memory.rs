//! Regions: the address ranges that the driver knows. They never overlap, and each has an id that no
//! other has had, although its address may have been another's a moment ago.

use std::collections::BTreeMap;
use std::sync::Arc;

pub use super::address_space::PAGE;
use super::backing::{self, Backing};
use super::device::Device;
use super::ipc::IpcHandle;
use super::{Gpu, Handle, State};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Device,
    Managed,
    Pinned,
    Registered,
    /// From this pool.
    Pool(Handle),
    /// A mapping of this physical allocation.
    Mapped(Handle),
}

/// The vendors' access flags (1 read, 3 read and write), by device.
pub type Access = BTreeMap<Device, u32>;

pub struct Region {
    pub base: usize,
    pub size: usize,
    pub id: u64,
    pub kind: Kind,
    pub device: Device,
    /// Pool and virtual memory belong to no context.
    pub context: Option<Handle>,
    /// Registered host memory has none.
    pub backing: Option<Arc<Backing>>,
    /// How often it has been opened, if it is another process's memory.
    pub imports: u32,
    /// The legacy handle that opened it.
    pub opened_by: Option<IpcHandle>,
    /// For mappings only.
    pub access: Access,
    pub sync_memops: bool,
}

impl Region {
    pub fn end(&self) -> usize {
        self.base + self.size
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }

    /// The backing of memory that a NIC or gdrcopy can be given.
    pub fn device_backing(&self) -> Result<&Arc<Backing>> {
        let on_device = !self.is_host() && self.kind != Kind::Managed && self.imports == 0;
        self.backing
            .as_ref()
            .filter(|_| on_device)
            .ok_or(Error::INVALID_VALUE)
    }
}

impl State {
    pub fn region(&self, address: usize) -> Result<&Region> {
        let before = self.regions.range(..=address).next_back();
        let region = before
            .map(|(_, region)| region)
            .filter(|r| address < r.end());
        region.ok_or(Error::INVALID_VALUE)
    }

    pub fn region_mut(&mut self, address: usize) -> Result<&mut Region> {
        let base = self.region(address)?.base;
        Ok(self.regions.get_mut(&base).expect("just seen"))
    }

    pub(super) fn overlaps(&self, base: usize, size: usize) -> bool {
        let before = self.regions.range(..base.saturating_add(size)).next_back();
        before.is_some_and(|(_, region)| region.end() > base)
    }

    pub(super) fn add_region(
        &mut self,
        base: usize,
        size: usize,
        kind: Kind,
        device: Device,
    ) -> &mut Region {
        let region = Region {
            base,
            size,
            id: self.new_handle() as u32 as u64 / 16,
            kind,
            device,
            context: None,
            backing: None,
            imports: 0,
            opened_by: None,
            access: Access::new(),
            sync_memops: false,
        };
        self.regions.entry(base).or_insert(region)
    }

    pub(super) fn remove_region(&mut self, base: usize) {
        match self.regions.remove(&base).map(|region| region.kind) {
            None | Some(Kind::Registered) => {}
            Some(Kind::Mapped(physical)) => self.forget_if_unused(physical),
            Some(_) => self.space.give_back(base),
        }
    }

    pub(super) fn region_bytes(&self, counts: impl Fn(&Region) -> bool) -> usize {
        self.regions
            .values()
            .filter(|r| counts(r))
            .map(|r| r.size)
            .sum()
    }

    /// Bytes of device memory that this process holds, chosen by device and by being imported.
    pub(super) fn device_bytes(&self, counts: impl Fn(Device, bool) -> bool) -> usize {
        let physical = self
            .physical
            .values()
            .filter(|p| counts(p.backing.device, p.imported));
        let direct = |r: &Region| !r.is_host() && !matches!(r.kind, Kind::Mapped(_));
        physical
            .map(|physical| physical.backing.size)
            .sum::<usize>()
            + self.region_bytes(|r| direct(r) && counts(r.device, r.imports > 0))
    }

    pub(super) fn imported_bytes(&self) -> usize {
        self.device_bytes(|_, imported| imported)
    }

    /// Imports count against a device's memory, as they do once their exporter has freed them.
    pub fn free_bytes(&self, device: Device) -> usize {
        (self.settings.memory).saturating_sub(self.device_bytes(|on, _| on == device))
    }

    /// Allocates device, managed or pinned memory in the current context.
    pub fn allocate(&mut self, kind: Kind, size: usize) -> Result<usize> {
        let (context, device) = self.current()?;
        self.allocate_on(device, Some(context), kind, size)
    }

    pub(super) fn allocate_on(
        &mut self,
        device: Device,
        context: Option<Handle>,
        kind: Kind,
        size: usize,
    ) -> Result<usize> {
        Error::INVALID_VALUE.unless(size > 0)?;
        Error::OUT_OF_MEMORY.unless(kind == Kind::Pinned || size <= self.free_bytes(device))?;
        let base = self.space.take(size, PAGE)?;
        let backing = Backing::new(&format!("{base:x}"), device, size).and_then(|backing| {
            if matches!(kind, Kind::Managed | Kind::Pinned) {
                self.space.expose(base, &backing)?;
            }
            Ok(backing)
        });
        let backing = backing.inspect_err(|_| self.space.give_back(base))?;
        let region = self.add_region(base, size, kind, device);
        (region.context, region.backing) = (context, Some(backing));
        Ok(base)
    }

    pub fn register(&mut self, base: usize, size: usize) -> Result {
        let (context, device) = self.current()?;
        Error::INVALID_VALUE.unless(size > 0 && !self.space.contains(base))?;
        Error::INVALID_VALUE.unless(backing::is_mapped(base, size))?;
        Error::ALREADY_REGISTERED.unless(!self.overlaps(base, size))?;
        self.add_region(base, size, Kind::Registered, device)
            .context = Some(context);
        Ok(())
    }

    /// The region that starts at `base`, if the current call may release it. Anything else is misuse.
    pub(super) fn releasable(
        &mut self,
        base: usize,
        may: impl Fn(&Region) -> bool,
    ) -> Result<&Region> {
        if !self.regions.get(&base).is_some_and(may) {
            let what = format!("{base:#x} is released twice, or is not this call's to release");
            return Err(self.misuse(Error::INVALID_VALUE, what));
        }
        Ok(&self.regions[&base])
    }

    /// For releases that the vendors do not promise to order after queued work.
    pub(super) fn expect_idle(&mut self, region: u64) {
        if self.is_in_use(region) {
            self.misuse(Error::INVALID_VALUE, "queued work still uses the memory");
        }
    }

    /// A descriptor that stands in for a dma-buf. Its file position is the range's offset.
    pub fn dma_buf(&self, address: usize, size: usize) -> Result<i32> {
        Error::NOT_SUPPORTED.unless(self.settings.dma_buf)?;
        let region = self.region(address)?;
        let (backing, offset) = (region.device_backing()?, address - region.base);
        Error::INVALID_VALUE.unless(size > 0 && size <= backing.size - offset)?;
        backing.descriptor(offset)
    }
}

impl Gpu {
    /// Frees device memory, after waiting for everything queued on its device.
    pub fn free(&mut self, base: usize) -> Result {
        self.expect_context()?;
        let region = self.releasable(base, |region| match region.kind {
            Kind::Device | Kind::Managed => region.imports == 0,
            kind => matches!(kind, Kind::Pool(_)),
        })?;
        if let Kind::Pool(_) = region.kind {
            let id = region.id;
            self.expect_idle(id);
            self.remove_region(base);
            return Ok(());
        }
        self.release_after_waiting(base)
    }

    /// Frees pinned memory or unregisters registered memory.
    pub fn release_host(&mut self, base: usize, kind: Kind) -> Result {
        self.expect_context()?;
        Error::NOT_REGISTERED.unless(kind == Kind::Pinned || self.region(base).is_ok())?;
        let id = self.releasable(base, |region| region.kind == kind)?.id;
        self.expect_idle(id);
        self.release_after_waiting(base)
    }

    pub(super) fn release_after_waiting(&mut self, base: usize) -> Result {
        let Region { id, context, .. } = self.regions[&base];
        if let Some(context) = context {
            self.synchronize_context(context)?;
        }
        // Another thread may have been first.
        self.releasable(base, |region| region.id == id)?;
        self.remove_region(base);
        Ok(())
    }
}
