//! Memory that is registered with a lane.
//!
//! Registrations are kept for memory handles, for the worker's own buffers, and for device
//! allocations under their identity. Other host memory has no identity, so it is registered for
//! one operation, or copied if that is cheaper.
//!
//! One that peers may read opens only its own range if a handle keeps them from the rest.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use memlane_plugin_api::Region as Range;
use memlane_plugin_api::abi::*;

use super::{Core, Fallback, Lanes};
use crate::Result;
use crate::log::log;
use crate::memory::bounce::Bounce;
use crate::memory::buffer::Buffer;
use crate::memory::handles::RegionId;
use crate::memory::resident::Resident;
use crate::plugin::transport::Registration;
use crate::wire::key::Share;

const MAX_DEVICE_KEYS: usize = 256;

/// The use of a registration by one operation. It must end in `end`.
pub struct Registered {
    pub lane: usize,
    pub registration: Registration,
    /// Whether it was made for this operation alone.
    is_own: bool,
    /// Keeps a device allocation's entry from ageing out.
    _user: Option<Arc<()>>,
}

impl Registered {
    pub fn end(self, lanes: &mut Lanes) {
        if self.is_own {
            lanes[self.lane].deregister(self.registration.id);
        }
    }
}

/// What a registration of a handle's memory is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    /// This worker's own operations. An RTS may carry its key, so that lets peers only read, and only
    /// if the handle does.
    Local,
    /// Everything. Its key leaves the worker only while the region is exposed.
    Full,
    /// Streamed puts. It ends as soon as the deregistration starts.
    Stream,
}

struct RegionKey {
    lane: usize,
    rights: Rights,
    /// `None` where the lane refused.
    registration: Option<Registration>,
}

struct DeviceKey {
    lane: usize,
    resident: Arc<Resident>,
    /// Peers may read by it. Otherwise it is for local use.
    is_readable: bool,
    /// `None` where the lane refused.
    registration: Option<Registration>,
    users: Arc<()>,
    idle_since: Option<Duration>,
}

#[derive(Default)]
pub struct Registrations {
    regions: HashMap<RegionId, Vec<RegionKey>>,
    /// The least recently used first.
    devices: Vec<DeviceKey>,
    /// Those of the worker's staging and bounce memory, by lane and first byte. That memory outlives
    /// the lanes.
    own: Vec<(usize, u64, Option<u64>)>,
    pub bounce: Bounce,
}

impl Registrations {
    pub fn has_device_keys(&self) -> bool {
        !self.devices.is_empty()
    }

    /// Keeps the only registration that memory on a NIC can have.
    pub fn add_allocated(&mut self, id: RegionId, lane: usize, registration: Registration) {
        self.regions.entry(id).or_default().push(RegionKey {
            lane,
            rights: Rights::Full,
            registration: Some(registration),
        });
    }

    pub(super) fn end_streams(&mut self, lanes: &mut Lanes, id: RegionId) {
        if let Some(keys) = self.regions.get_mut(&id) {
            let streams = keys.extract_if(.., |key| key.rights == Rights::Stream);
            streams.for_each(|key| deregister(lanes, key.lane, key.registration));
        }
    }

    pub(super) fn end_region(&mut self, lanes: &mut Lanes, id: RegionId) {
        for key in self.regions.remove(&id).into_iter().flatten() {
            deregister(lanes, key.lane, key.registration);
        }
    }

    /// Deregisters the device keys that nobody uses and that `is_evicted` picks.
    fn evict(&mut self, lanes: &mut Lanes, mut is_evicted: impl FnMut(&mut DeviceKey) -> bool) {
        let is_chosen = |key: &mut DeviceKey| Arc::strong_count(&key.users) == 1 && is_evicted(key);
        for key in self.devices.extract_if(.., is_chosen) {
            deregister(lanes, key.lane, key.registration);
        }
    }

    pub fn sweep(&mut self, lanes: &mut Lanes, now: Duration, max_age: Duration) {
        self.evict(lanes, |key| {
            now - *key.idle_since.get_or_insert(now) > max_age
        });
    }
}

fn deregister(lanes: &mut Lanes, lane: usize, registration: Option<Registration>) {
    if let Some(registration) = registration {
        lanes[lane].deregister(registration.id);
    }
}

impl Core {
    /// The local registration of a range that the worker keeps for as long as it lives.
    pub(in crate::protocol) fn own_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (base, length): (u64, u64),
    ) -> Option<u64> {
        let mut own = self.registrations.own.iter();
        if let Some(&(.., known)) = own.find(|key| (key.0, key.1) == (lane, base)) {
            return known;
        }
        // SAFETY: the memory is freed only after the lanes are closed.
        let made = unsafe { self.register(lanes, lane, (base, length), None, ACCESS_LOCAL_WRITE) };
        let registration = made.map(|registration| registration.id);
        self.registrations.own.push((lane, base, registration));
        registration
    }

    pub(in crate::protocol) fn bounce_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
    ) -> Option<u64> {
        let range = self.registrations.bounce.range()?;
        self.own_key(lanes, lane, range)
    }

    fn can_register(&self, lane: usize, device: Option<&Arc<Resident>>) -> bool {
        device.is_none_or(|device| {
            device.is_fixed() && self.lane_info[lane].has(TRANSPORT_DEVICE_MEMORY)
        })
    }

    /// Whether a put or get on `lane` can use a contiguous buffer, itself or by bouncing it.
    pub(in crate::protocol) fn can_reach(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        buffer: &Buffer,
    ) -> bool {
        let Some(device) = buffer.device() else {
            return !self.lane_info[lane].has(TRANSPORT_REGISTER_LOCAL)
                || self.bounce_key(lanes, lane).is_some();
        };
        if !self.can_register(lane, Some(device)) {
            return false;
        }
        let Some(region) = self.regions.acquire(buffer) else {
            return (self.device_key(lanes, lane, device, false).registration).is_some();
        };
        let key = self.region_key(lanes, lane, region, Rights::Local);
        self.release_region(Some(region));
        key.is_some()
    }

    /// Registers the first `length` bytes of a contiguous buffer, which lies in `region` if that is
    /// given.
    ///
    /// # Safety
    /// The buffer stays valid until the result is ended, and `region` stays acquired.
    pub(in crate::protocol) unsafe fn register_for_operation(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (buffer, length): (&Buffer, u64),
        region: Option<RegionId>,
        access: u32,
    ) -> Option<Registered> {
        let device = buffer.device();
        if !self.can_register(lane, device) {
            return None;
        }
        let is_read = access & ACCESS_REMOTE_READ != 0;
        let (registration, is_own, user) = match (region, device) {
            (Some(region), _) if !is_read || self.regions.get(region).is_readable() => {
                let key = self.region_key(lanes, lane, region, Rights::Local);
                (key, false, None)
            }
            (None, Some(device)) if !is_read || !self.regions.guards(device) => {
                let key = self.device_key(lanes, lane, device, is_read);
                (key.registration.clone(), false, Some(key.users.clone()))
            }
            _ => {
                let (range, device) = ((buffer.address, length), device.map(Arc::as_ref));
                let access = match is_read {
                    true => self.lane_info[lane].rendezvous_access(),
                    false => access,
                };
                // SAFETY: the caller's promise.
                let own = unsafe { self.register(lanes, lane, range, device, access) };
                (own, true, None)
            }
        };
        if registration.is_none() {
            self.counts.fall_back(Fallback::Register);
        }
        Some(Registered {
            lane,
            registration: registration?,
            is_own,
            _user: user,
        })
    }

    /// Whether an RTS for host memory that lies in `region` takes a registration of its own.
    pub(in crate::protocol) fn rts_registers(&self, region: Option<RegionId>) -> bool {
        region.is_none_or(|region| !self.regions.get(region).is_readable())
    }

    /// # Safety
    /// The range stays valid until it is deregistered. A registration that lets no peer write
    /// outlives it harmlessly, as does one of device memory.
    unsafe fn register(
        &self,
        lanes: &mut Lanes,
        lane: usize,
        (base, length): (u64, u64),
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
            unsafe { lanes[lane].register(&range, access) }
        };
        let label = || self.lane_info[lane].label();
        register()
            .inspect_err(|error| log!(INFO, "{} cannot register a buffer: {error}", label()))
            .ok()
    }

    /// A registration of an acquired region's memory. Each is tried once.
    pub(in crate::protocol) fn region_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        id: RegionId,
        rights: Rights,
    ) -> Option<Registration> {
        let serves = |key: &&RegionKey| {
            let is_wider = (key.rights, rights) == (Rights::Full, Rights::Local);
            key.lane == lane && (key.rights == rights || is_wider && self.regions.is_exposed(id))
        };
        let mut keys = self.registrations.regions.get(&id).into_iter().flatten();
        if let Some(key) = keys.find(serves) {
            return key.registration.clone();
        }
        let region = self.regions.get(id);
        let access = match rights {
            Rights::Local if region.is_readable() => ACCESS_REMOTE_READ | ACCESS_LOCAL_WRITE,
            Rights::Local => ACCESS_LOCAL_WRITE,
            Rights::Full => {
                ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC | ACCESS_LOCAL_WRITE
            }
            Rights::Stream => ACCESS_REMOTE_WRITE,
        };
        let (range, device) = ((region.base, region.length as u64), region.device.as_ref());
        let is_possible = range.1 > 0 && !region.is_on_nic && self.can_register(lane, device);
        // SAFETY: the region is acquired, so its memory is valid now. A key that lets peers write
        // reaches them only while it is exposed, which lasts until `retire_region`.
        let registration = is_possible
            .then(|| unsafe { self.register(lanes, lane, range, device.map(Arc::as_ref), access) })
            .flatten();
        let keys = self.registrations.regions.entry(id).or_default();
        keys.push(RegionKey {
            lane,
            rights,
            registration: registration.clone(),
        });
        registration
    }

    fn device_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        device: &Arc<Resident>,
        is_readable: bool,
    ) -> &DeviceKey {
        let is_same = |key: &DeviceKey| {
            (key.lane, key.is_readable) == (lane, is_readable) && Arc::ptr_eq(&key.resident, device)
        };
        let keys = &mut self.registrations.devices;
        let key = match keys.iter().rposition(is_same) {
            Some(known) => keys.remove(known),
            None => {
                let Range { base, length, .. } = device.region;
                let mut excess = (keys.len() + 1).saturating_sub(MAX_DEVICE_KEYS);
                // Another allocation at these addresses must have been freed.
                self.registrations.evict(lanes, |key| {
                    let old = &key.resident.region;
                    let is_evicted = excess > 0
                        || old.identity != device.region.identity
                            && old.base < base + length
                            && base < old.base + old.length;
                    excess = excess.saturating_sub(1);
                    is_evicted
                });
                let access = match is_readable {
                    true => ACCESS_REMOTE_READ,
                    false => ACCESS_LOCAL_WRITE,
                };
                // SAFETY: it is device memory.
                let registration =
                    unsafe { self.register(lanes, lane, (base, length), Some(device), access) };
                DeviceKey {
                    lane,
                    resident: device.clone(),
                    is_readable,
                    registration,
                    users: Arc::default(),
                    idle_since: None,
                }
            }
        };
        let keys = &mut self.registrations.devices;
        keys.push(DeviceKey {
            idle_since: None,
            ..key
        });
        &keys[keys.len() - 1]
    }

    /// How a peer on this node can map the memory, if it can.
    pub(in crate::protocol) fn share(
        &mut self,
        region: Option<RegionId>,
        device: Option<&Arc<Resident>>,
    ) -> Option<Box<Share>> {
        let Some(device) = device else {
            return self.regions.get(region?).share.clone().map(Box::new);
        };
        // A mapping opens the whole allocation, to reads and writes.
        if self.regions.guards(device) {
            return None;
        }
        let export = self.devices.export(device);
        if export.is_none() && device.sharing.is_some() {
            self.counts.fall_back(Fallback::Export);
        }
        Some(Box::new(export?.share(&device.region)))
    }
}
