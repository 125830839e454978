//! Puts between device buffers that only a NIC carries out, for a caller that must never be inside a
//! driver while it uses the worker.

use std::sync::Arc;

use memlane_plugin_api::Region as Range;
use memlane_plugin_api::abi::{TRANSPORT_CALLS_DRIVER, TRANSPORT_DEVICE_MEMORY};

use super::RemoteKey;
use super::issue::Way;
use crate::memory::buffer::Buffer;
use crate::memory::handles::MemoryHandle;
use crate::memory::resident::Resident;
use crate::protocol::core::Rights;
use crate::protocol::engine::Engine;

impl Engine {
    pub fn has_nic_for_devices(&self) -> bool {
        (self.core().lane_info.iter())
            .any(|lane| lane.is_one_sided() && lane.has(TRANSPORT_DEVICE_MEMORY))
    }

    /// Whether such a put could wait for a stream after all.
    pub fn has_nic_that_calls_drivers(&self) -> bool {
        (self.core().lane_info.iter())
            .any(|lane| lane.is_one_sided() && lane.has(TRANSPORT_CALLS_DRIVER))
    }

    /// Makes a handle for the source of such puts, or with `is_target` for their target. `prepared` is
    /// what the plugin's `prepare_dma` gave, and the memory's context is entered.
    pub fn register_prepared(
        &mut self,
        device: &Resident,
        prepared: &Range,
        is_target: bool,
    ) -> MemoryHandle {
        let rights = if is_target {
            Rights::Full
        } else {
            Rights::Local
        };
        let memory = (Arc::new(device.for_nic()), prepared);
        MemoryHandle(
            self.view
                .core
                .register_prepared(&mut self.lanes, memory, rights),
        )
    }

    /// Whether a NIC would carry a put of a buffer that names such a handle.
    pub fn puts_by_nic(&mut self, key: &RemoteKey, buffer: Buffer) -> bool {
        // SAFETY: such a buffer has no stream.
        let located = unsafe { self.view.core.locate(buffer) };
        self.view.core.endpoint_status(key.endpoint).is_ok()
            && located.is_ok_and(|buffer| self.one_sided().way_of_put(key, &buffer) == Way::Rails)
    }
}
