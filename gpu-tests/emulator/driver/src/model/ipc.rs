//! Sharing allocations between processes by 64-byte handles, which name the exporter's memory file.

use std::os::fd::AsRawFd;
use std::process;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::backing::Backing;
use super::device::Device;
use super::memory::{Kind, PAGE, Region};
use super::{Gpu, State, context};
use crate::control::rocm_version;
use crate::error::{Error, Result};

const MAGIC: u64 = u64::from_le_bytes(*b"emulated");

/// `CUipcMemHandle`, `hipIpcMemHandle_t` and the export data of a pool's pointer.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct IpcHandle([u8; 64]);

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub(super) struct Ticket {
    magic: u64,
    process: u32,
    fd: i32,
    pub base: u64,
    pub size: u64,
    /// Zero on ROCm, where a new allocation at an old address can have the old handle.
    inode: u64,
    /// The inode of the pool's file, or zero.
    pub pool: u64,
    unused: [u64; 2],
}

impl IpcHandle {
    pub(super) fn new(region: &Region, pool: u64) -> Result<Self> {
        let backing = region.device_backing()?;
        Ok(Self(zerocopy::transmute!(Ticket {
            magic: MAGIC,
            process: process::id(),
            fd: backing.file.as_raw_fd(),
            base: region.base as u64,
            size: region.size as u64,
            inode: rocm_version().map_or(backing.inode, |_| 0),
            pool,
            unused: [0; 2],
        })))
    }

    pub(super) fn ticket(self) -> Result<Ticket> {
        let ticket: Ticket = zerocopy::transmute!(self.0);
        Error::INVALID_VALUE.unless(ticket.magic == MAGIC)?;
        Ok(ticket)
    }
}

impl Ticket {
    /// Fails once the exporter has freed the allocation or ended.
    pub(super) fn redeem(&self) -> Result<Arc<Backing>> {
        let backing = Backing::open(
            &format!("{:x}", self.base),
            &self.process.to_string(),
            self.fd,
        )?;
        let same = self.inode == 0 || self.inode == backing.inode;
        Error::INVALID_VALUE.unless(same && (1..=backing.size as u64).contains(&self.size))?;
        Ok(backing)
    }
}

impl State {
    /// CUDA takes any address and exports its whole allocation; HIP wants the base.
    pub fn export(&mut self, address: usize) -> Result<IpcHandle> {
        self.expect_context()?;
        let region = self.region(address)?;
        Error::INVALID_VALUE.unless(region.kind == Kind::Device)?;
        Error::INVALID_VALUE.unless(rocm_version().is_none() || address == region.base)?;
        IpcHandle::new(region, 0)
    }

    /// Returns the base of the exported allocation.
    pub fn import(&mut self, handle: IpcHandle, enable_peer_access: bool) -> Result<usize> {
        let (context, device) = self.current()?;
        let ticket = handle.ticket()?;
        Error::INVALID_VALUE.unless(ticket.pool == 0)?;
        if ticket.process == process::id() {
            return Err(self.misuse(
                Error::INVALID_CONTEXT,
                "a process cannot open its own handle",
            ));
        }
        // HIP 7 looks the handle's bytes up first, so it can return memory that was freed since.
        let has_handle = |region: &&mut Region| region.opened_by == Some(handle);
        if rocm_version() >= Some(7)
            && let Some(region) = self.regions.values_mut().find(has_handle)
        {
            region.imports += 1;
            return Ok(region.base);
        }
        let backing = ticket.redeem()?;
        Error::NO_PEER_ACCESS.unless(self.can_reach(device, backing.device))?;
        Error::PEER_NOT_ENABLED.unless(enable_peer_access || device == backing.device)?;

        let is_open = |region: &&mut Region| {
            let same = |other: &Arc<Backing>| other.inode == backing.inode;
            region.context == Some(context) && region.backing.as_ref().is_some_and(same)
        };
        if let Some(region) = self.regions.values_mut().find(is_open) {
            region.imports += 1;
            return Ok(region.base);
        }
        let region = self.add_import(&ticket, backing, Kind::Device)?;
        (region.context, region.opened_by) = (Some(context), Some(handle));
        Ok(region.base)
    }

    pub(super) fn add_import(
        &mut self,
        ticket: &Ticket,
        backing: Arc<Backing>,
        kind: Kind,
    ) -> Result<&mut Region> {
        let size = ticket.size as usize;
        self.count_import(backing.device, size)?;
        let base = self.space.take(size, PAGE)?;
        let region = self.add_region(base, size, kind, backing.device);
        (region.backing, region.imports) = (Some(backing), 1);
        Ok(region)
    }

    pub(super) fn count_import(&mut self, device: Device, size: usize) -> Result {
        Error::OUT_OF_MEMORY.unless(size <= self.free_bytes(device))?;
        let level = self.imported_bytes() + size;
        self.ledger.raise("peak_imported_bytes", level);
        Ok(())
    }
}

impl Gpu {
    /// HIP first waits for every stream of the device that opened the handle.
    pub fn close_import(&mut self, base: usize) -> Result {
        self.expect_context()?;
        if rocm_version().is_some()
            && let Ok(&Region {
                id,
                context: Some(context),
                ..
            }) = self.region(base)
        {
            let _ = self.synchronize_context(context);
            // The device may have been reset meanwhile.
            Error::INVALID_VALUE.unless(self.region(base)?.id == id)?;
        }
        let region = self.releasable(base, |r| r.kind == Kind::Device && r.imports > 0)?;
        let (id, imports) = (region.id, region.imports);
        if region.context != context::top() && rocm_version().is_none() {
            return Err(self.misuse(Error::INVALID_CONTEXT, "another context opened the handle"));
        }
        if imports > 1 {
            self.region_mut(base)?.imports -= 1;
        } else {
            self.expect_idle(id);
            self.remove_region(base);
        }
        Ok(())
    }
}
