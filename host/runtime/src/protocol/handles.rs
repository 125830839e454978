//! Memory handles. A deregistration completes when nothing touches the memory any more: no send, put,
//! get or matched receive of this worker, no lane, and no peer that has it mapped.

use std::sync::Arc;

use super::engine::Engine;
use super::nic_atomics::NIC_KIND;
use super::requests::{Request, State};
use crate::Result;
use crate::log::log;
use crate::memory::allocation::{Allocator, HOST_KIND};
use crate::memory::buffer::{Hint, check_range};
use crate::memory::mappable::Mappable;
use crate::memory::regions::{Backing, MemoryHandle};

impl Engine {
    /// # Safety
    /// The memory stays valid until its deregistration completes.
    pub unsafe fn register_memory(&mut self, address: u64, length: usize) -> Result<MemoryHandle> {
        check_range(address, length)?;
        let device = self.regions.device_of(Hint::None, address, length)?;
        Ok(MemoryHandle(self.regions.insert(
            address,
            length,
            device,
            Backing::Application,
        )))
    }

    /// Returns the handle and its first byte.
    pub fn allocate_memory(
        &mut self,
        allocator: &Arc<Allocator>,
        kind: &str,
        device: Option<u32>,
        length: usize,
    ) -> Result<(MemoryHandle, u64)> {
        if kind == NIC_KIND {
            return self.allocate_on_nic(device, length);
        }
        let sharing = self
            .devices
            .sharings
            .iter()
            .find(|sharing| kind == HOST_KIND && sharing.is_for_host());
        let mappable = sharing.and_then(|sharing| {
            Mappable::new(sharing, length)
                .inspect_err(|error| log!(INFO, "peers will not map this allocation: {error}"))
                .ok()
        });
        let (base, resident, backing) = match mappable {
            Some(mappable) => (
                mappable.allocation.region.base,
                None,
                Backing::Mappable(Box::new(mappable)),
            ),
            None => {
                let allocation = allocator.allocate(kind, device, length)?;
                (
                    allocation.as_ptr() as u64,
                    allocation.device().cloned(),
                    Backing::Allocated {
                        _allocation: allocation,
                    },
                )
            }
        };
        Ok((
            MemoryHandle(self.regions.insert(base, length, resident, backing)),
            base,
        ))
    }

    pub fn deregister_memory(&mut self, handle: MemoryHandle) -> Result<Request> {
        self.regions.open(handle.0)?;
        let request = Request(self.requests.start(State::Running));
        self.regions.close(handle.0, request);
        let region = &mut self.regions.table[handle.0];
        region.users += 1;
        for (lane, registration) in std::mem::take(&mut region.streams) {
            self.transports[lane].deregister(registration);
        }
        self.release_region(Some(handle.0));
        self.unmirror_region(handle.0);
        Ok(request)
    }

    /// Goes on with the deregistrations whose peers have let go or died. Returns how many.
    pub(super) fn release_vacated(&mut self) -> usize {
        let vacated = self.regions.take_vacated();
        vacated.iter().for_each(|&id| self.release_region(Some(id)));
        vacated.len()
    }
}
