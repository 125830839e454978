//! A worker's memory handles, and the look-up that tells what a buffer is.
//!
//! A region that is being deregistered takes no new users, and goes when its last one has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use slotmap::{Key, SlotMap};

use super::allocation::Allocation;
use super::buffer::{Buffer, Detail, Hint, Shape, check_range};
use super::copies::no_lane;
use super::devices::Devices;
use super::mappable::Mappable;
use super::resident::Resident;
use crate::plugin::transport::Registration;
use crate::{Error, ErrorKind, Request, Result};

slotmap::new_key_type! {
    pub struct RegionId;
}

crate::handle::handle! {
    /// Memory that is registered with one worker, and that holders of its remote key may access.
    MemoryHandle(RegionId)
}

/// Who owns a region's memory.
pub enum Backing {
    Application,
    Mappable(Box<Mappable>),
    Allocated {
        _allocation: Allocation,
    },
    /// A lane's device. Its registration frees it, and the CPU must not copy to or from it.
    Nic,
}

/// What carries out all the atomics on a region.
#[derive(Clone, Copy, PartialEq)]
pub enum Applier {
    /// The CPU, until its key is first packed.
    Undecided,
    Cpu,
    /// The device of this lane.
    Nic(usize),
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

pub struct Region {
    pub base: u64,
    pub length: usize,
    pub device: Option<Arc<Resident>>,
    pub backing: Backing,
    pub applier: Applier,
    /// Set if it is restricted.
    pub access: Option<RemoteAccess>,
    /// By lane. `None` where the lane refused.
    pub registrations: Vec<(usize, Option<Registration>)>,
    /// By lane, for streamed puts.
    pub streams: Vec<(usize, Registration)>,
    /// The operations that touch it now, or are queued to.
    pub users: usize,
    /// Its deregistration.
    pub closing: Option<Request>,
}

/// Whether `length` bytes at `address` lie in the `size` bytes at `base`.
#[inline(always)]
pub fn lies_in(address: u64, length: u64, base: u64, size: u64) -> bool {
    address >= base && length <= size && address - base <= size - length
}

impl Region {
    /// Whether peers may read all of it, whatever is being sent.
    pub fn is_readable(&self) -> bool {
        matches!(
            self.access,
            None | Some(RemoteAccess::Read | RemoteAccess::ReadWrite)
        )
    }

    #[inline]
    fn check(&self, address: u64, length: u64) -> Result<()> {
        let size = self.length as u64;
        if lies_in(address, length, self.base, size) {
            Ok(())
        } else {
            Err(outside(address, length, self.base, size))
        }
    }
}

pub struct Regions {
    pub table: SlotMap<RegionId, Region>,
    by_base: BTreeMap<(u64, u64), RegionId>,
    /// The regions on devices that deny peers something, each after the base of its allocation.
    guarded: BTreeSet<(u64, u64)>,
    /// Regions that are being deregistered while a peer is at their mapping. Each counts as a user.
    pub visited: Vec<RegionId>,
    /// False where every buffer is host memory, whatever the application loads.
    may_detect: bool,
    devices: Arc<Devices>,
}

impl Regions {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self {
            table: SlotMap::with_key(),
            by_base: BTreeMap::new(),
            guarded: BTreeSet::new(),
            visited: Vec::new(),
            may_detect: devices.may_detect(),
            devices: devices.clone(),
        }
    }

    pub fn insert(
        &mut self,
        base: u64,
        length: usize,
        device: Option<Arc<Resident>>,
        backing: Backing,
    ) -> RegionId {
        let id = self.table.insert(Region {
            base,
            length,
            device,
            backing,
            applier: Applier::Undecided,
            access: None,
            registrations: Vec::new(),
            streams: Vec::new(),
            users: 0,
            closing: None,
        });
        self.by_base.insert((base, id.data().as_ffi()), id);
        id
    }

    /// From now on, only its handle finds the region, and peers may do no more than `access`.
    pub fn restrict(&mut self, id: RegionId, access: RemoteAccess) {
        let region = &mut self.table[id];
        region.access = Some(access);
        self.by_base.remove(&(region.base, id.data().as_ffi()));
        if let Some(device) = region
            .device
            .as_ref()
            .filter(|_| access != RemoteAccess::ReadWrite)
        {
            self.guarded
                .insert((device.region.base, id.data().as_ffi()));
        }
    }

    /// Whether a mapping of the allocation would get round a region's restriction.
    pub fn guards(&self, device: &Resident) -> bool {
        let base = device.region.base;
        self.guarded
            .range((base, 0)..=(base, u64::MAX))
            .next()
            .is_some()
    }

    /// Forgets a region whose deregistration is done.
    pub fn remove(&mut self, id: RegionId) {
        if let Some(device) = self.table.remove(id).and_then(|region| region.device) {
            self.guarded
                .remove(&(device.region.base, id.data().as_ffi()));
        }
    }

    /// Starts a deregistration: from now on, nothing finds the region.
    pub fn close(&mut self, id: RegionId, request: Request) {
        let region = &mut self.table[id];
        region.closing = Some(request);
        self.by_base.remove(&(region.base, id.data().as_ffi()));
        if matches!(&region.backing, Backing::Mappable(mappable) if !mappable.close()) {
            region.users += 1;
            self.visited.push(id);
        }
    }

    /// Takes out of `visited` the regions whose peers have let go or died.
    pub fn take_vacated(&mut self) -> Vec<RegionId> {
        let is_visited = |backing: &Backing| matches!(backing, Backing::Mappable(mappable) if !mappable.is_vacant());
        let vacated = self
            .visited
            .extract_if(.., |id| !is_visited(&self.table[*id].backing));
        vacated.collect()
    }

    #[inline]
    pub fn open(&self, id: RegionId) -> Result<&Region> {
        let region = self.table.get(id).filter(|region| region.closing.is_none());
        region.ok_or_else(|| {
            Error::invalid(
                "the memory handle is not valid: it was deregistered, or belongs to another worker",
            )
        })
    }

    /// The region that holds the range. Where regions overlap, only the nearest is tried.
    #[inline(always)]
    pub fn holding(&self, address: u64, length: usize) -> Option<RegionId> {
        if self.by_base.is_empty() {
            return None;
        }
        self.search(address, length)
    }

    fn search(&self, address: u64, length: usize) -> Option<RegionId> {
        let (_, &id) = self.by_base.range(..=(address, u64::MAX)).next_back()?;
        let region = &self.table[id];
        lies_in(address, length as u64, region.base, region.length as u64).then_some(id)
    }

    /// The region that a located, contiguous buffer lies in. It counts as in use until the
    /// engine lets it go.
    pub fn acquire(&mut self, buffer: &Buffer) -> Option<RegionId> {
        let id = match buffer.hint {
            Hint::Handle(id) => self.table.contains_key(id).then_some(id),
            _ if buffer.is_contiguous() => self.holding(buffer.address, buffer.length),
            _ => None,
        }?;
        self.table[id].users += 1;
        Some(id)
    }

    /// `acquire`, for an operation that has to wait. The buffer then names that region or none, and
    /// so finds it even once its deregistration has started.
    pub fn keep_for(&mut self, buffer: &mut Buffer) {
        match self.acquire(buffer) {
            Some(id) => buffer.hint = Hint::Handle(id),
            None if buffer.region().is_some() => buffer.hint = Hint::None,
            None => {}
        }
    }

    /// The part of a region that a peer asks to put or get.
    pub fn slice(&self, id: u64, address: u64, length: u64, writes: bool) -> Result<Buffer> {
        self.part(id, address, length, writes, false)
    }

    /// The same for a put, a get or an `atomic`.
    pub fn part(
        &self,
        id: u64,
        address: u64,
        length: u64,
        writes: bool,
        atomic: bool,
    ) -> Result<Buffer> {
        let found =
            MemoryHandle::from_raw(id).and_then(|handle| Some((handle, self.open(handle.0).ok()?)));
        let (handle, region) = found.ok_or_else(stale_key)?;
        region.check(address, length)?;
        let needed = if writes {
            RemoteAccess::Write
        } else {
            RemoteAccess::Read
        };
        if region
            .access
            .is_some_and(|access| access != needed && access != RemoteAccess::ReadWrite)
        {
            let message = "the memory is not registered for this kind of access";
            return Err(Error::new(ErrorKind::Access, message));
        }
        if matches!(region.backing, Backing::Nic) && !atomic {
            let message =
                "this put or get does not go through the NIC that holds the memory; use atomics";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut buffer = Buffer::new(address as *const u8, length as usize).with_handle(handle);
        if let Some(device) = region.device.as_ref().filter(|_| length > 0) {
            buffer.detail_mut().resident = Some(device.clone());
        }
        Ok(buffer)
    }

    #[inline(always)]
    fn detects(&self) -> bool {
        self.may_detect && self.devices.detects()
    }

    /// The first step of `locate`, which says whether it was also the last. It leaves what it has
    /// learnt in the buffer, so that no driver is asked twice.
    #[inline(always)]
    pub fn is_plain_host(&self, buffer: &mut Buffer) -> Result<bool> {
        if !buffer.is_plain() {
            return Ok(false);
        }
        check_range(buffer.address, buffer.length)?;
        if matches!(buffer.hint, Hint::Host) || matches!(buffer.hint, Hint::None) && !self.detects()
        {
            return Ok(true);
        }
        match self.device_of(buffer.hint, buffer.address, buffer.length)? {
            Some(device) => buffer.detail = Some(Detail::on(device)),
            None if matches!(buffer.hint, Hint::None) => buffer.hint = Hint::Host,
            None => {}
        }
        Ok(buffer.is_plain())
    }

    /// Whether it is valid, contiguous host memory, as far as that is known without a call.
    #[inline(always)]
    pub fn is_known_as_host(&self, buffer: &Buffer) -> bool {
        buffer.is_plain()
            && (buffer.address.wrapping_sub(1) | buffer.length as u64) < isize::MAX as u64
            && (buffer.hint == Hint::Host || buffer.hint == Hint::None && !self.detects())
    }

    /// Checks a buffer from the application and finds out where it lives.
    ///
    /// # Safety
    /// The buffer's stream, if it has one, is live.
    #[inline(always)]
    pub unsafe fn locate(&self, buffer: &mut Buffer) -> Result<()> {
        if self.is_plain_host(buffer)? {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.locate_detailed(buffer) }
    }

    /// # Safety
    /// As for `locate`.
    #[inline(never)]
    unsafe fn locate_detailed(&self, buffer: &mut Buffer) -> Result<()> {
        let (hint, address, extent) = (buffer.hint, buffer.address, buffer.extent());
        check_range(address, extent)?;
        let Detail {
            shape,
            resident,
            stream,
            mark,
        } = buffer.detail_mut();
        let movable = |device: &Arc<Resident>| {
            if device.can_stage || device.sharing.is_some() {
                Ok(())
            } else {
                Err(no_lane(&self.devices, device))
            }
        };
        let is_ours = |device: &Arc<Resident>| {
            self.devices
                .memories
                .iter()
                .any(|plugin| Arc::ptr_eq(plugin, &device.plugin))
        };
        if let Shape::Pieces(pieces) = shape {
            for piece in pieces.iter_mut() {
                piece.resident = self.device_of(hint, piece.address, piece.length)?;
                piece.resident.as_ref().map_or(Ok(()), movable)?;
            }
            *resident = pieces.iter().find_map(|piece| piece.resident.clone());
        } else if extent == 0 || resident.is_none() {
            *resident = self.device_of(hint, address, extent)?;
        } else if !resident.as_ref().is_some_and(is_ours) {
            return Err(Error::invalid(
                "the allocation belongs to another context than this worker",
            ));
        } else if let Hint::Handle(id) = hint {
            self.open(id)?.check(address, extent as u64)?;
        }
        resident.as_ref().map_or(Ok(()), movable)?;
        let stream = stream.or_else(|| resident.as_ref()?.implicit_stream());
        if let Some(stream) = stream.filter(|_| extent > 0) {
            let owner = resident
                .clone()
                .map_or_else(|| self.devices.query(address, 1), |device| Ok(Some(device)))?;
            let owner = owner.ok_or_else(|| Error::invalid("a stream was given for ordinary host memory; only device, managed and pinned memory can wait for one"))?;
            // SAFETY: the caller's promise.
            let marked = unsafe { owner.plugin.mark(owner.region.context, stream as *mut _) };
            *mark = Some(marked.inspect_err(|error| self.devices.forget_after(error, &owner))?);
        }
        Ok(())
    }

    #[inline]
    pub fn device_of(
        &self,
        hint: Hint,
        address: u64,
        length: usize,
    ) -> Result<Option<Arc<Resident>>> {
        let id = match hint {
            Hint::Handle(id) if length > 0 => id,
            Hint::None if self.detects() && length > 0 => match self.holding(address, length) {
                Some(id) => id,
                None => return self.devices.device_holding(address, length),
            },
            _ => return Ok(None),
        };
        let region = self.open(id)?;
        region
            .check(address, length as u64)
            .map_err(|error| Error::invalid(error.message()))?;
        Ok(region.device.clone())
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
