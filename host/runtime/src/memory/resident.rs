//! One allocation that a memory plugin knows, with everything about it that is expensive to get.
//! Operations hold it while they run, so leaving the cache never takes it from under them.
//!
//! What a worker keeps for it beyond an operation has only a weak reference, and ends when that does.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use memlane_plugin_api::Region;
use memlane_plugin_api::abi::{
    IMPLICIT_STREAM, MEMORY_COMPOSITE, MEMORY_IMPLICIT_STREAM, MEMORY_JOINED, MEMORY_MANAGED,
};

use super::windows::Windows;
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
    /// Tried once: `None` inside means that it failed.
    pub export: OnceLock<Option<Export>>,
    pub windows: Windows,
}

/// Whether the identity of a range that has these flags vouches for all of it.
pub fn is_identified(flags: u64) -> bool {
    flags & (MEMORY_COMPOSITE | MEMORY_JOINED) != MEMORY_COMPOSITE
}

impl Resident {
    /// Whether its pages stay where they are under one identity, so that they can be exported,
    /// pinned or registered.
    pub fn is_fixed(&self) -> bool {
        self.region.flags & MEMORY_MANAGED == 0 && is_identified(self.region.flags)
    }

    /// The same memory for operations that only a NIC is to carry out, and that so call no driver.
    pub fn for_nic(&self) -> Self {
        let flags = self.region.flags & !MEMORY_IMPLICIT_STREAM;
        Self {
            region: Region {
                flags,
                ..self.region
            },
            plugin: self.plugin.clone(),
            copiers: Vec::new(),
            can_stage: true,
            sharing: None,
            last_use: AtomicU64::new(0),
            export: OnceLock::new(),
            windows: Windows::default(),
        }
    }

    /// Whether it may overlap other ranges that are alive.
    pub fn is_joined(&self) -> bool {
        self.region.flags & MEMORY_JOINED != 0
    }

    /// Whether a peer on the node can map it, as far as is known.
    pub fn may_export(&self) -> bool {
        self.sharing.is_some() && self.is_fixed() && !self.has_failed_export()
    }

    pub fn has_failed_export(&self) -> bool {
        matches!(self.export.get(), Some(None))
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
