//! One allocation that a memory plugin knows, with everything about it that is expensive to get.
//! Operations hold it while they run, so leaving the cache never takes it from under them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use memlane_plugin_api::Region;
use memlane_plugin_api::abi::{
    IMPLICIT_STREAM, MEMORY_COMPOSITE, MEMORY_IMPLICIT_STREAM, MEMORY_MANAGED,
};

use crate::plugin::copier::Attachment;
use crate::plugin::memory::MemoryPlugin;
use crate::plugin::sharing::{Export, SharingPlugin};

pub struct Resident {
    pub region: Region,
    pub plugin: Arc<MemoryPlugin>,
    /// The copiers that accept it, by their place in `Devices::copiers`.
    pub copiers: Vec<usize>,
    /// Whether the settings allow one of those that needs no attachment.
    pub can_stage: bool,
    /// The lane that can map it in a peer, if the settings allow that.
    pub sharing: Option<Arc<SharingPlugin>>,
    /// When it was last looked up, on the clock of `Devices`.
    pub last_use: AtomicU64,
    /// How often a copier that needs an attachment would have been the best.
    pub wanted_attached: AtomicU32,
    /// Tried once: `None` inside means that it failed.
    pub export: OnceLock<Option<Export>>,
    pub pin: OnceLock<Option<Pin>>,
}

impl Resident {
    /// Whether its pages stay where they are under one identity, so that they can be exported,
    /// pinned or registered.
    pub fn is_fixed(&self) -> bool {
        self.region.flags & (MEMORY_MANAGED | MEMORY_COMPOSITE) == 0
    }

    /// What an operation that is given no stream must wait for.
    pub fn implicit_stream(&self) -> Option<usize> {
        (self.region.flags & MEMORY_IMPLICIT_STREAM != 0).then_some(IMPLICIT_STREAM as usize)
    }

    pub fn kind(&self) -> &str {
        self.region.kind.as_str()
    }

    /// Equal for all allocations that can share copy queues and staging buffers.
    pub fn context(&self) -> ContextKey {
        ContextKey(Arc::as_ptr(&self.plugin) as usize, self.region.context)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextKey(usize, u64);

/// An attachment that counts against the pin budget while it lives.
pub struct Pin {
    pub copier: usize,
    pub attachment: Attachment,
    pub bytes: u64,
    pub pinned: Arc<AtomicU64>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pinned.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
