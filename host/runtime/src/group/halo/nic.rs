//! A device plan's buffers as its NICs know them, so that puts need no staging.

use std::sync::Arc;

use memlane_plugin_api::abi::MEMORY_ORDERED_DMA;

use super::device::Device;
use crate::group::team::Team;
use crate::log::log;
use crate::{Allocation, Buffer, MemoryHandle, RemoteKey, Result};

/// A buffer with a half for each turn. Its plan keeps it beyond this drop, since puts may still use it.
pub struct Registered {
    handle: MemoryHandle,
    memory: Arc<Allocation>,
    pub half: usize,
    team: Arc<Team>,
}

impl Registered {
    fn new(
        team: &Arc<Team>,
        memory: &Arc<Allocation>,
        half: usize,
        is_target: bool,
    ) -> Option<Self> {
        let device = memory.device().filter(|device| device.is_fixed())?;
        let register = || {
            let (prepared, _dmabuf) = device.plugin.prepare_dma(&device.region)?;
            let mut control = team.comm.lock();
            Ok((control.worker.engine()).register_prepared(device, &prepared, is_target))
        };
        let handle = (device.plugin.inside(device.region.context, register))
            .inspect_err(|error| log!(INFO, "a NIC cannot have a halo's buffer: {error}"))
            .ok()?;
        Some(Self {
            handle,
            memory: memory.clone(),
            half,
            team: team.clone(),
        })
    }

    pub fn key(&self) -> Result<Vec<u8>> {
        self.team.comm.lock().worker.pack_key(self.handle)
    }

    pub fn buffer(&self, offset: usize, length: usize) -> Buffer {
        Buffer::new(self.memory.as_ptr().wrapping_add(offset), length).with_handle(self.handle)
    }

    /// Whether a NIC can put from it to the memory of `key`.
    pub fn reaches(&self, key: &RemoteKey) -> bool {
        (self.team.comm.lock().worker.engine()).puts_by_nic(key, self.buffer(0, self.half))
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if !self.team.comm.is_inherited() {
            let (plan, memory) = (self.team.plan, self.memory.clone());
            self.team
                .comm
                .lock()
                .keep_registered(plan, self.handle, memory);
        }
    }
}

pub struct NicBuffers {
    pub send: Registered,
    pub receive: Registered,
}

impl NicBuffers {
    /// `None` unless a NIC may have them. Nothing can flush a NIC's writes for a stream that waits by
    /// itself, so there the device must order them. Nor may the put that releases it wait for it.
    pub fn new(team: &Arc<Team>, device: &Device, is_blocking: bool) -> Option<Self> {
        let is_safe = is_blocking
            || device.resident.region.flags & MEMORY_ORDERED_DMA != 0
                && !(team.comm.lock().worker.engine()).has_nic_that_calls_drivers();
        let receive_half = device.receive_half.filter(|_| is_safe)?;
        Some(Self {
            send: Registered::new(team, &device.send, device.send_half, false)?,
            receive: Registered::new(team, &device.receive, receive_half, true)?,
        })
    }
}
