//! Memory handles that belong to no worker, for programs that register before they have one.

use std::sync::Arc;

use super::{Context, Worker};
use crate::Result;
use crate::memory::buffer::check_range;
use crate::memory::handles::{MemoryHandle, Region, RegionId, stale_handle};
use crate::memory::reserve::check_memory;

/// A handle that no worker and no peer can start to use any more.
#[must_use = "the memory may still be in use"]
pub struct Deregistration {
    id: RegionId,
    region: Arc<Region>,
}

impl Deregistration {
    /// Whether no peer on this node is inside a put, get or atomic that it carries out itself.
    pub fn is_vacant(&self) -> bool {
        self.region.is_vacant()
    }

    /// Whether nothing can touch the memory any more. If so, memory that was allocated with the
    /// handle is freed. That needs each worker's progress, or its [`Worker::let_go`].
    pub fn is_complete(&self) -> bool {
        self.region.free_if_unused()
    }
}

impl Context {
    /// Like [`Worker::register`], but the handle outlives every worker.
    ///
    /// Peers on this node put to and get from its host memory without this process's progress, where
    /// the kernel lets them copy between processes. Each batch of such operations is a system call.
    ///
    /// # Safety
    /// The memory stays valid until its deregistration completes, or the context and its workers
    /// are dropped. Peers may change it at any time until then.
    pub unsafe fn register(&self, address: *mut u8, length: usize) -> Result<MemoryHandle> {
        check_memory(0, "register memory")?;
        check_range(address as u64, length)?;
        let own = &self.own()?.0;
        let region = Region::passive(&own.devices, address as u64, length)?;
        Ok(MemoryHandle(own.handles.insert(Arc::new(region))))
    }

    /// Like [`Worker::allocate`], but the handle outlives every worker, and there is no kind `nic`.
    pub fn allocate_registered(
        &self,
        kind: &str,
        device: Option<u32>,
        length: usize,
    ) -> Result<(MemoryHandle, *mut u8)> {
        check_memory(0, "allocate")?;
        let own = &self.own()?.0;
        let region = Region::allocate(&own.devices, &own.allocator, (kind, device), length)?;
        let base = region.base as *mut u8;
        Ok((MemoryHandle(own.handles.insert(Arc::new(region))), base))
    }

    /// A remote key that serves the peers of every worker, but not by a NIC. Keys from
    /// [`Worker::pack_key`] may follow it in the same bytes, and a worker's peers then take that one's.
    pub fn pack_key(&self, handle: MemoryHandle) -> Result<Vec<u8>> {
        let own = &self.own()?.0;
        let region = own.handles.get(handle.0).ok_or_else(stale_handle)?;
        Ok(region.key(handle.0, own.id)?.to_bytes())
    }

    /// Starts to end any handle of the context. Later accesses fail.
    pub fn deregister(&self, handle: MemoryHandle) -> Result<Deregistration> {
        let (id, handles) = (handle.0, &self.own()?.0.handles);
        let region = handles.get(id).filter(|_| handles.close(id, None));
        let region = region.ok_or_else(stale_handle)?;
        Ok(Deregistration { id, region })
    }
}

impl Worker {
    /// Does this worker's part of a deregistration now, and not in its next progress. It runs no
    /// callback. The worker's operations on the memory still take their course.
    pub fn let_go(&mut self, deregistration: &Deregistration) {
        (self.0.engine).let_go_of(deregistration.id, &deregistration.region);
    }
}
