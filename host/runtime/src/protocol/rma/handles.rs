//! The calls on memory handles that need a lane.

use std::sync::Arc;

use crate::memory::handles::{Applier, Backing, MemoryHandle, Region, RegionId, stale_handle};
use crate::protocol::core::{Request, Rights};
use crate::protocol::engine::Engine;
use crate::route::Lane;
use crate::{Error, ErrorKind, Result, Waker};

impl Engine {
    /// Allocates on the NIC of that number among those with atomics, or else on the nearest that can.
    pub fn allocate_on_nic(
        &mut self,
        device: Option<u32>,
        length: usize,
        waker: &Waker,
    ) -> Result<(MemoryHandle, u64)> {
        let core = &mut self.view.core;
        let has_atomics = |&lane: &usize| core.lane_info[lane].has_atomics(true);
        let mut lanes = Vec::from_iter((0..self.lanes.len()).filter(has_atomics));
        match device {
            Some(index) => lanes = lanes.get(index as usize).copied().into_iter().collect(),
            None => lanes.sort_by_key(|&lane| core.lane_info[lane].host_distance),
        }
        let mut refusal = None;
        for lane in lanes {
            match self.lanes[lane].allocate(length as u64) {
                Some(Ok((base, registration))) => {
                    let region = Region::new((base, length), None, None, Backing::Nic);
                    (region.applier).get_or_init(|| Applier::Nic(core.lane_info[lane].label()));
                    let id = core.regions.insert(region);
                    core.registrations.add_allocated(id, lane, registration);
                    // Only this worker can free it.
                    let user = core.regions.add_user(id);
                    user.inspect(|&id| core.regions.expose(id, waker));
                    core.release_region(user);
                    return Ok((MemoryHandle(id), base));
                }
                Some(Err(error)) => refusal = refusal.or(Some(error)),
                None => {}
            }
        }
        let none =
            "this worker has no such NIC with memory of its own; `memlane info` lists its lanes";
        Err(refusal.unwrap_or_else(|| Error::new(ErrorKind::Unsupported, none)))
    }

    pub fn deregister_memory(&mut self, handle: MemoryHandle) -> Result<Request> {
        let request = self.view.core.close_region(handle.0)?;
        self.withdraw_region(handle.0);
        self.run_due_tasks();
        Ok(request)
    }

    /// For a region that is closed.
    pub fn let_go_of(&mut self, id: RegionId, region: &Arc<Region>) {
        if self.view.core.regions.knows(id, region) {
            self.withdraw_region(id);
            self.run_due_tasks();
        }
    }

    fn withdraw_region(&mut self, id: RegionId) {
        self.view.core.withdraw_region(&mut self.lanes, id);
        self.unmirror_region(id);
    }

    /// The handles' part of housekeeping. Returns how many deregistrations ended.
    pub(in crate::protocol) fn tend_handles(&mut self) -> usize {
        for id in self.view.core.regions.closed_by_others() {
            self.withdraw_region(id);
        }
        self.view.rma.foreign_keys.sweep();
        self.view.core.finish_deregistrations()
    }

    /// `waker` is asked for only if a lane lets peers write to the memory.
    pub fn pack_key(
        &mut self,
        handle: MemoryHandle,
        waker: impl FnOnce() -> Result<Waker>,
    ) -> Result<Vec<u8>> {
        let (core, id) = (&mut self.view.core, handle.0);
        let region = core.regions.open(id)?.clone();
        let mut key = region.key(id, core.address.contents().context)?;
        let is_host = key.host;
        let rights = |lane: &Lane| match lane.is_one_sided() {
            true => Some(Rights::Full),
            false => (is_host && lane.streams_puts()).then_some(Rights::Stream),
        };
        let is_exposed = core.lane_info.iter().any(|lane| rights(lane).is_some());
        let waker = is_exposed.then(waker).transpose()?;
        core.regions.add_user(id).ok_or_else(stale_handle)?;
        waker.inspect(|waker| core.regions.expose(id, waker));
        for lane in 0..self.lanes.len() {
            let made = rights(&core.lane_info[lane])
                .and_then(|rights| core.region_key(&mut self.lanes, lane, id, rights));
            made.inspect(|made| key.buffer.keys.push(lane as u16, &made.key));
        }
        core.release_region(Some(id));
        key.atomic_entry = self.one_sided().choose_applier(&region, &key.buffer.keys);
        key.worker = self.core().address.contents().worker;
        self.run_due_tasks();
        Ok(key.to_bytes())
    }
}
