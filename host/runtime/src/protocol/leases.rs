//! Memory that is registered with a lane.
//!
//! Registrations are kept for memory handles, for the worker's own buffers, and for device
//! allocations under their identity. Other host memory has no identity, so it is registered for
//! one operation, or copied if that is cheaper.
//!
//! A lease that peers may read opens only its own range if a handle keeps them from the rest.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use memlane_plugin_api::Region as Range;
use memlane_plugin_api::abi::*;

use super::engine::Engine;
use super::tally::Fallback;
use crate::Result;
use crate::log::log;
use crate::memory::buffer::Buffer;
use crate::memory::regions::{Backing, RegionId};
use crate::memory::resident::Resident;
use crate::plugin::transport::Registration;
use crate::wire::key::Share;

const FULL_ACCESS: u32 =
    ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC | ACCESS_LOCAL_WRITE;
const MAX_DEVICE_KEYS: usize = 256;

/// The use of a registration by one operation. It must go back to `end_lease`.
pub struct Lease {
    pub lane: usize,
    pub registration: Registration,
    /// Whether it was made for this operation alone.
    is_own: bool,
    /// Keeps a device allocation's entry from ageing out.
    _user: Option<Arc<()>>,
}

impl Lease {
    /// For a registration that was made for one operation.
    #[inline(always)]
    pub(super) fn own(lane: usize, id: u64, key: &[u8]) -> Self {
        Self {
            lane,
            registration: Registration::new(id, key),
            is_own: true,
            _user: None,
        }
    }

    /// The registration's id, if deregistering that is all there is to ending the lease.
    #[inline(always)]
    pub(super) fn plain_id(&self) -> Option<u64> {
        self.is_own.then_some(self.registration.id)
    }
}

struct DeviceKey {
    lane: usize,
    resident: Arc<Resident>,
    /// Peers may read by it. Otherwise it is for local use.
    offered: bool,
    /// `None` where the lane refused.
    registration: Option<Registration>,
    users: Arc<()>,
    idle_since: Option<Duration>,
}

/// The registrations of device allocations, the least recently used first.
#[derive(Default)]
pub struct DeviceKeys(Vec<DeviceKey>);

impl DeviceKeys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The registrations of the worker's staging and bounce memory, by lane and first byte. That
/// memory outlives the lanes.
#[derive(Default)]
pub struct OwnKeys(Vec<(usize, u64, Option<u64>)>);

impl Engine {
    /// The local registration of a range that the worker keeps for as long as it lives.
    pub(super) fn own_key(&mut self, lane: usize, (base, length): (u64, u64)) -> Option<u64> {
        if let Some(&(.., known)) = self
            .own_keys
            .0
            .iter()
            .find(|key| (key.0, key.1) == (lane, base))
        {
            return known;
        }
        // SAFETY: the memory is freed only after the lanes are closed.
        let registration = unsafe { self.register(lane, base, length, None, ACCESS_LOCAL_WRITE) };
        let registration = registration.map(|registration| registration.id);
        self.own_keys.0.push((lane, base, registration));
        registration
    }

    pub(super) fn bounce_key(&mut self, lane: usize) -> Option<u64> {
        let range = self.bounce.range()?;
        self.own_key(lane, range)
    }

    /// Whether a put or get on `lane` can use a contiguous buffer, itself or by bouncing it.
    pub(super) fn can_reach(&mut self, lane: usize, buffer: &Buffer) -> bool {
        let Some(device) = buffer.device() else {
            return !self.lanes[lane].has(TRANSPORT_REGISTER_LOCAL)
                || self.bounce_key(lane).is_some();
        };
        if !device.is_fixed() || !self.lanes[lane].has(TRANSPORT_DEVICE_MEMORY) {
            return false;
        }
        match self.regions.holding(buffer.address, buffer.length) {
            Some(region) => self.region_key(lane, region).is_some(),
            None => self.device_key(lane, device, false).registration.is_some(),
        }
    }

    /// Registers a range that lies in `region` or on `device`, if those are given.
    ///
    /// # Safety
    /// The range stays valid until the lease is ended, and `region` stays acquired.
    pub(super) unsafe fn lease(
        &mut self,
        lane: usize,
        address: u64,
        length: u64,
        region: Option<RegionId>,
        device: Option<&Arc<Resident>>,
        access: u32,
    ) -> Option<Lease> {
        if device.is_some_and(|device| {
            !device.is_fixed() || !self.lanes[lane].has(TRANSPORT_DEVICE_MEMORY)
        }) {
            return None;
        }
        let is_offered = access & ACCESS_REMOTE_READ != 0;
        let (registration, is_own, user) = match (region, device) {
            (Some(region), _) if !is_offered || self.regions.table[region].is_readable() => {
                (self.region_key(lane, region), false, None)
            }
            (None, Some(device)) if !is_offered || !self.regions.guards(device) => {
                let key = self.device_key(lane, device, is_offered);
                (key.registration.clone(), false, Some(key.users.clone()))
            }
            _ => {
                let device = device.map(Arc::as_ref);
                let access = match is_offered {
                    true => access | self.lanes[lane].rendezvous_access(),
                    false => access,
                };
                // SAFETY: the caller's promise.
                let own = unsafe { self.register(lane, address, length, device, access) };
                (own, true, None)
            }
        };
        if registration.is_none() {
            self.tally.fall_back(Fallback::Register);
        }
        Some(Lease {
            lane,
            registration: registration?,
            is_own,
            _user: user,
        })
    }

    /// Whether offering host memory that lies in `region` takes a registration of its own.
    pub(super) fn offer_registers(&self, region: Option<RegionId>) -> bool {
        region.is_none_or(|region| !self.regions.table[region].is_readable())
    }

    pub(super) fn end_lease(&mut self, lease: Lease) {
        if lease.is_own {
            self.transports[lease.lane].deregister(lease.registration);
        }
    }

    /// # Safety
    /// The range stays valid until it is deregistered, or is device memory, which a NIC's
    /// registration outlives harmlessly.
    unsafe fn register(
        &mut self,
        lane: usize,
        base: u64,
        length: u64,
        device: Option<&Resident>,
        access: u32,
    ) -> Option<Registration> {
        let mut register = || -> Result<Registration> {
            let (range, _dmabuf) = match device {
                Some(device) => device.plugin.prepare_dma(&Range {
                    base,
                    length,
                    ..device.region
                })?,
                None => (Range::host(base, length), None),
            };
            // SAFETY: the caller's promise.
            unsafe { self.transports[lane].register(&range, access) }
        };
        register()
            .inspect_err(|error| {
                log!(
                    INFO,
                    "{} cannot register a buffer: {error}",
                    self.lanes[lane].label()
                )
            })
            .ok()
    }

    /// The registration of a handle's memory, which is tried once for each lane.
    pub(super) fn region_key(&mut self, lane: usize, id: RegionId) -> Option<Registration> {
        let region = &self.regions.table[id];
        if let Some((_, known)) = region
            .registrations
            .iter()
            .find(|(known, _)| *known == lane)
        {
            return known.clone();
        }
        let (base, length, device) = (region.base, region.length as u64, region.device.clone());
        let is_possible = length > 0
            && device.as_ref().is_none_or(|device| {
                device.is_fixed() && self.lanes[lane].has(TRANSPORT_DEVICE_MEMORY)
            });
        // An offer may carry this key, and its holder must not get round a restriction.
        let access = match region.access {
            Some(_) if region.is_readable() => ACCESS_REMOTE_READ | ACCESS_LOCAL_WRITE,
            Some(_) => ACCESS_LOCAL_WRITE,
            None => FULL_ACCESS,
        };
        // SAFETY: a region's memory is valid until `release_region` has deregistered it.
        let registration = is_possible
            .then(|| unsafe { self.register(lane, base, length, device.as_deref(), access) })
            .flatten();
        self.regions.table[id]
            .registrations
            .push((lane, registration.clone()));
        registration
    }

    /// The registration through which a lane streams puts into a handle's host memory. It is apart
    /// from `region_key`'s, since it ends as soon as the deregistration starts.
    pub(super) fn landing_key(&mut self, lane: usize, id: RegionId) -> Option<Registration> {
        let region = &self.regions.table[id];
        if let Some((_, known)) = region.streams.iter().find(|(known, _)| *known == lane) {
            return Some(known.clone());
        }
        let (base, length) = (region.base, NonZero::new(region.length as u64)?.get());
        // SAFETY: a region's memory is valid until its deregistration, which ends this first.
        let registration = unsafe { self.register(lane, base, length, None, ACCESS_REMOTE_WRITE) }?;
        (self.regions.table[id].streams).push((lane, registration.clone()));
        Some(registration)
    }

    fn device_key(&mut self, lane: usize, device: &Arc<Resident>, offered: bool) -> &DeviceKey {
        let is_same = |key: &DeviceKey| {
            (key.lane, key.offered) == (lane, offered) && Arc::ptr_eq(&key.resident, device)
        };
        let key = match self.device_keys.0.iter().rposition(is_same) {
            Some(known) => self.device_keys.0.remove(known),
            None => {
                let Range { base, length, .. } = device.region;
                let mut excess = (self.device_keys.0.len() + 1).saturating_sub(MAX_DEVICE_KEYS);
                // Another allocation at these addresses must have been freed.
                self.drop_device_keys(|key| {
                    let old = &key.resident.region;
                    let is_evicted = excess > 0
                        || old.identity != device.region.identity
                            && old.base < base + length
                            && base < old.base + old.length;
                    excess = excess.saturating_sub(1);
                    is_evicted
                });
                let access = if offered {
                    ACCESS_REMOTE_READ
                } else {
                    ACCESS_LOCAL_WRITE
                };
                // SAFETY: it is device memory.
                let registration =
                    unsafe { self.register(lane, base, length, Some(device), access) };
                DeviceKey {
                    lane,
                    resident: device.clone(),
                    offered,
                    registration,
                    users: Arc::default(),
                    idle_since: None,
                }
            }
        };
        self.device_keys.0.push(DeviceKey {
            idle_since: None,
            ..key
        });
        &self.device_keys.0[self.device_keys.0.len() - 1]
    }

    /// Deregisters the keys that nobody uses and that `evicted` picks.
    fn drop_device_keys(&mut self, mut evicted: impl FnMut(&mut DeviceKey) -> bool) {
        for key in self
            .device_keys
            .0
            .extract_if(.., |key| Arc::strong_count(&key.users) == 1 && evicted(key))
        {
            if let Some(registration) = key.registration {
                self.transports[key.lane].deregister(registration);
            }
        }
    }

    pub(super) fn sweep_device_keys(&mut self, now: Duration) {
        let max_age = self.imports.max_age;
        self.drop_device_keys(|key| now - *key.idle_since.get_or_insert(now) > max_age);
    }

    /// How a peer on this node can map the memory, if it can.
    pub(super) fn share(
        &mut self,
        region: Option<RegionId>,
        device: Option<&Resident>,
    ) -> Option<Box<Share>> {
        let (range, export) = match (
            device,
            region.map(|region| &self.regions.table[region].backing),
        ) {
            // A mapping opens the whole allocation, to reads and writes.
            (Some(device), _) if self.regions.guards(device) => return None,
            (Some(device), _) => (&device.region, self.devices.export(device)),
            (None, Some(Backing::Mappable(mappable))) => {
                (&mappable.allocation.region, Some(&mappable.export))
            }
            _ => return None,
        };
        if export.is_none() && device.is_some_and(|device| device.sharing.is_some()) {
            self.tally.fall_back(Fallback::Export);
        }
        let (
            export,
            Range {
                identity,
                base,
                length,
                ..
            },
        ) = (export?, *range);
        Some(Box::new(Share {
            lane: export.plugin.lane().into(),
            identity,
            base,
            length,
            handle: export.handle.clone(),
        }))
    }

    /// `release_region`, for where a lane's callback may be running.
    pub(super) fn release_region_later(&mut self, id: Option<RegionId>) {
        self.tasks.extend(id.map(super::engine::Task::Release));
    }

    /// Ends one use of a region, and the region itself if it was waiting for that.
    pub(super) fn release_region(&mut self, id: Option<RegionId>) {
        let Some(id) = id else { return };
        let region = &mut self.regions.table[id];
        region.users -= 1;
        let Some(request) = region.closing.filter(|_| region.users == 0) else {
            return;
        };
        for (lane, registration) in std::mem::take(&mut region.registrations) {
            if let Some(registration) = registration {
                self.transports[lane].deregister(registration);
            }
        }
        self.regions.remove(id);
        self.requests.end(request.0, Ok(()));
    }
}
