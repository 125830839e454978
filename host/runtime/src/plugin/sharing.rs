//! Safe faces for a Sharing table, and for the exports, imports and allocations that it makes.

use std::sync::Arc;

use memlane_plugin_api::abi::*;

use super::instance::Instance;
use super::{not_offered, required};
use crate::Result;
use crate::fork::Origin;
use crate::wire::key::Share;

pub struct SharingPlugin {
    pub info: SharingInfo,
    table: SharingTable,
    instance: Arc<Instance>,
    origin: Origin,
}

impl SharingPlugin {
    pub fn new(instance: &Arc<Instance>) -> Result<Option<Self>> {
        if instance.table().sharing.is_null() {
            return Ok(None);
        }
        // SAFETY: a loaded plugin's tables live for ever.
        let table = unsafe { SharingTable::read_known(instance.table().sharing) };
        let mut info = SharingInfo::EMPTY;
        // SAFETY: the instance is open, and the output is writable.
        instance.check(unsafe { required(table.info)(instance.raw(), &mut info) })?;
        Ok(Some(Self {
            info,
            table,
            instance: instance.clone(),
            origin: Origin::here(),
        }))
    }

    pub fn plugin_name(&self) -> &str {
        self.instance.name()
    }

    pub fn lane(&self) -> &str {
        self.info.lane.as_str()
    }

    /// Whether it shares the host memory that it allocates, and not a device's.
    pub fn is_for_host(&self) -> bool {
        self.info.flags & MEMORY_HOST_ACCESSIBLE != 0
    }

    pub fn export(self: &Arc<Self>, region: &Region) -> Result<Export> {
        let (mut id, mut handle, mut length) = (0, vec![0; MAX_SHARING_HANDLE], 0);
        // SAFETY: the instance is open, and the outputs have the agreed sizes.
        let status = unsafe {
            required(self.table.export_region)(
                self.instance.raw(),
                region,
                &mut id,
                handle.as_mut_ptr(),
                &mut length,
            )
        };
        self.instance.check(status)?;
        handle.truncate(length);
        Ok(Export {
            handle,
            id,
            plugin: self.clone(),
        })
    }

    pub fn import(self: &Arc<Self>, handle: &[u8], near: &Region) -> Result<Import> {
        let mut region = Region::EMPTY;
        // SAFETY: the instance is open, and every argument outlives the call.
        let status = unsafe {
            required(self.table.import_region)(
                self.instance.raw(),
                handle.as_ptr(),
                handle.len(),
                near,
                &mut region,
            )
        };
        self.instance.check(status).map(|()| Import {
            region,
            plugin: self.clone(),
            may_linger: false,
        })
    }

    pub fn copies_between_processes(&self) -> bool {
        self.is_for_host() && self.table.copy_process.is_some()
    }

    /// Copies pairs of ranges from the process that exported `handle`, or with `write` to it.
    ///
    /// # Safety
    /// The local ranges are valid, and the side that is written expects that.
    pub unsafe fn copy_process(
        &self,
        handle: &[u8],
        [local, remote]: [&[IoVec]; 2],
        write: bool,
    ) -> Result<()> {
        let copy = (self.table.copy_process).ok_or_else(|| not_offered("copying"))?;
        // SAFETY: the instance is open, and the caller vouches for the ranges.
        self.instance.check(unsafe {
            copy(
                self.instance.raw(),
                handle.as_ptr(),
                handle.len(),
                local.as_ptr(),
                remote.as_ptr(),
                local.len().min(remote.len()),
                write.into(),
            )
        })
    }

    pub fn allocate(self: &Arc<Self>, length: u64) -> Result<SharedAllocation> {
        let allocate = self
            .table
            .allocate
            .ok_or_else(|| not_offered("allocation"))?;
        let mut region = Region::EMPTY;
        self.instance
            // SAFETY: the instance is open, and the output is writable.
            .check(unsafe { allocate(self.instance.raw(), length, &mut region) })?;
        Ok(SharedAllocation {
            region,
            plugin: self.clone(),
        })
    }
}

pub struct Export {
    pub handle: Vec<u8>,
    pub plugin: Arc<SharingPlugin>,
    id: u64,
}

impl Export {
    /// What a peer needs to map `region`, which this was made from.
    pub fn share(&self, region: &Region) -> Share {
        Share {
            lane: self.plugin.lane().into(),
            identity: region.identity,
            base: region.base,
            length: region.length,
            is_joined: region.flags & MEMORY_JOINED != 0,
            handle: self.handle.clone(),
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Some(release) = self.plugin.table.release_export {
            // SAFETY: the instance is open, and this is the export's last use.
            unsafe { release(self.plugin.instance.raw(), self.id) }
        }
    }
}

/// A peer's allocation, mapped here for as long as this lives.
pub struct Import {
    pub region: Region,
    pub plugin: Arc<SharingPlugin>,
    may_linger: bool,
}

impl Import {
    /// Lets the mapping outlast the drop, which then never waits for a device.
    pub fn lingering(mut self, may_linger: bool) -> Self {
        self.may_linger = may_linger;
        self
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // A forked child may drop a remote key, and must not call its parent's plugin.
        if self.plugin.origin.is_forked() {
            return std::mem::forget(self.plugin.clone());
        }
        let table = &self.plugin.table;
        let retire = table.retire_import.filter(|_| self.may_linger);
        // SAFETY: the instance is open, and this is the import's last use.
        unsafe { required(retire.or(table.close_import))(self.plugin.instance.raw(), &self.region) }
    }
}

/// Zeroed host memory that the plugin can export.
pub struct SharedAllocation {
    pub region: Region,
    plugin: Arc<SharingPlugin>,
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        if let Some(free) = self.plugin.table.free {
            // SAFETY: the instance is open, and this is the allocation's last use.
            unsafe { free(self.plugin.instance.raw(), &self.region) }
        }
    }
}
