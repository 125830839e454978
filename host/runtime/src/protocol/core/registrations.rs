//! Memory that is registered with a lane.
//!
//! Registrations are kept for memory handles, for the worker's own buffers, for windows of
//! device allocations while those live, and in `host_keys`. Other host memory is registered for one
//! operation, or copied if that is cheaper.
//!
//! One that peers may read opens only its own range if a handle keeps them from the rest.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use memlane_plugin_api::Region as Range;
use memlane_plugin_api::abi::*;

use super::host_keys::{self, HostKeys};
use super::{Core, Fallback, Lanes, PeerId};
use crate::config::Settings;
use crate::log::log;
use crate::memory::bounce::Bounce;
use crate::memory::buffer::Buffer;
use crate::memory::devices::RETRY_AGE;
use crate::memory::handles::{Backing, Region, RegionId, lies_in};
use crate::memory::resident::Resident;
use crate::memory::windows::window_around;
use crate::plugin::transport::{Registration, Transport};
use crate::wire::key::Share;
use crate::{Error, ErrorKind, Result};

const MAX_DEVICE_KEYS: usize = 256;
/// A pool may be larger than what a GPU can open to the bus, so it is registered in windows of this size.
const DEVICE_WINDOW: u64 = 64 << 20;

/// The use of a registration by one operation. It must end in `end`.
pub struct Registered {
    pub lane: usize,
    pub registration: Registration,
    /// Whether it was made for this operation alone.
    is_own: bool,
    /// Keeps a cache's entry from being deregistered.
    _user: Option<Arc<()>>,
}

impl Core {
    /// For after a send that has failed, whose receiver may yet try the key of its RTS.
    #[cold]
    pub(in crate::protocol) fn forget_host_keys(&mut self, lanes: &mut Lanes) {
        self.registrations.host.clear(lanes);
    }
}

impl Registered {
    pub fn end(self, lanes: &mut Lanes) {
        if self.is_own {
            lanes[self.lane].deregister(self.registration.id);
        }
    }
}

/// # Safety
/// As for `Core::register`.
#[inline(never)]
unsafe fn register_on_device(
    lane: &mut Transport,
    (base, length): (u64, u64),
    device: &Resident,
    access: u32,
) -> Result<Registration> {
    let (range, _dmabuf) = device.plugin.prepare_dma(&Range {
        base,
        length,
        ..device.region
    })?;
    // A vendor library behind the lane may call the GPU's driver.
    // SAFETY: the caller's promise.
    (device.plugin).inside(range.context, || unsafe { lane.register(&range, access) })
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

impl Rights {
    fn access(self, is_readable: bool) -> u32 {
        match self {
            Self::Local if is_readable => ACCESS_REMOTE_READ | ACCESS_LOCAL_WRITE,
            Self::Local => ACCESS_LOCAL_WRITE,
            Self::Full => {
                ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC | ACCESS_LOCAL_WRITE
            }
            Self::Stream => ACCESS_REMOTE_WRITE,
        }
    }
}

struct RegionKey {
    lane: usize,
    rights: Rights,
    /// `None` where the lane refused.
    registration: Option<Registration>,
}

struct DeviceKey {
    lane: usize,
    resident: Weak<Resident>,
    /// Its first byte and its length.
    window: (u64, u64),
    /// Peers may read by it. Otherwise it is for local use.
    is_readable: bool,
    /// `None` where the lane refused.
    registration: Option<Registration>,
    users: Arc<()>,
    idle_since: Option<Duration>,
}

pub struct Registrations {
    regions: HashMap<RegionId, Vec<RegionKey>>,
    /// The least recently used first.
    devices: Vec<DeviceKey>,
    host: HostKeys,
    /// Those of the worker's staging and bounce memory, by lane and first byte. That memory outlives
    /// the lanes.
    own: Vec<(usize, u64, Option<u64>)>,
    pub bounce: Bounce,
}

impl Registrations {
    pub fn new(settings: &Settings) -> Self {
        Self {
            regions: HashMap::default(),
            devices: Vec::new(),
            host: HostKeys::new(settings),
            own: Vec::new(),
            bounce: Bounce::default(),
        }
    }

    pub fn has_host_keys(&self) -> bool {
        self.host.is_used()
    }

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
        self.host.sweep(lanes, now);
        self.evict(lanes, |key| {
            let age = now - *key.idle_since.get_or_insert(now);
            key.resident.strong_count() == 0
                || age > max_age
                || age > RETRY_AGE && key.registration.is_none()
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
            let range = (buffer.address, buffer.length as u64);
            return (self
                .device_key(lanes, lane, (device, range), false)
                .registration)
                .is_some();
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
        let range = (buffer, length);
        // SAFETY: the caller's promise.
        unsafe {
            (self.kept_host_key(lanes, lane, range, region, access))
                .or_else(|| self.register_unkept(lanes, lane, range, region, access))
        }
    }

    /// The length from which host memory stays registered with the lane.
    pub(in crate::protocol) fn smallest_kept(&self, lane: usize) -> u64 {
        let info = &self.lane_info[lane];
        let follows = info.has(TRANSPORT_FOLLOWS_MAPPINGS);
        match info.has(TRANSPORT_KEEP_REGISTERED) && self.registrations.host.can_keep(follows) {
            true => host_keys::SMALLEST,
            false => u64::MAX,
        }
    }

    /// `register_for_operation` for host memory outside the handles, if its registration can be kept.
    ///
    /// # Safety
    /// The buffer stays valid until the result is ended.
    #[inline(always)]
    pub(in crate::protocol) unsafe fn kept_host_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (buffer, length): (&Buffer, u64),
        region: Option<RegionId>,
        access: u32,
    ) -> Option<Registered> {
        if !self.lane_info[lane].has(TRANSPORT_KEEP_REGISTERED)
            || length < host_keys::SMALLEST
            || region.is_some()
            || buffer.device().is_some()
        {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { self.find_or_keep(lanes, lane, buffer.address..buffer.address + length, access) }
    }

    /// # Safety
    /// As for `kept_host_key`.
    unsafe fn find_or_keep(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        range: std::ops::Range<u64>,
        access: u32,
    ) -> Option<Registered> {
        let (keys, length) = (&mut self.registrations.host, range.end - range.start);
        let follows = self.lane_info[lane].has(TRANSPORT_FOLLOWS_MAPPINGS);
        if !follows && !keys.refresh() {
            return None;
        }
        let class = (lane, access & ACCESS_REMOTE_READ != 0);
        let used = |key: &host_keys::HostKey| Registered {
            lane,
            registration: key.registration.clone(),
            is_own: false,
            _user: Some(key.users.clone()),
        };
        if let Some(key) = keys.find(class, &range) {
            return Some(used(key));
        }
        if !keys.admit(&range, follows) {
            return None;
        }
        keys.release(lanes);
        let access = access & ACCESS_REMOTE_READ | ACCESS_LOCAL_WRITE;
        // SAFETY: the buffer is valid now. No peer may write by the key, and this side uses it only
        // for buffers that are valid and still have these pages.
        let made = unsafe { self.register(lanes, lane, (range.start, length), None, access) };
        let keys = &mut self.registrations.host;
        if made.is_none() {
            keys.refuse(range.clone());
        }
        Some(used(keys.insert(class, range, made?)))
    }

    /// Registers a range of host memory for one part of an operation.
    ///
    /// # Safety
    /// The range stays valid until the result is ended.
    pub(in crate::protocol) unsafe fn register_piece(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        range: (u64, u64),
        access: u32,
    ) -> Option<Registered> {
        // SAFETY: the caller's promise.
        let registration = unsafe { self.register(lanes, lane, range, None, access) };
        if registration.is_none() {
            self.counts.fall_back(Fallback::Register);
        }
        Some(Registered {
            lane,
            registration: registration?,
            is_own: true,
            _user: None,
        })
    }

    /// `register_for_operation`, for a buffer for which `kept_host_key` has nothing.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(in crate::protocol) unsafe fn register_unkept(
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
                let key = self.device_key(lanes, lane, (device, (buffer.address, length)), is_read);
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
    #[inline(always)]
    unsafe fn register(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (base, length): (u64, u64),
        device: Option<&Resident>,
        access: u32,
    ) -> Option<Registration> {
        loop {
            // SAFETY: the caller's promise.
            let made = unsafe {
                match device {
                    Some(device) => {
                        register_on_device(&mut lanes[lane], (base, length), device, access)
                    }
                    None => lanes[lane].register(&Range::host(base, length), access),
                }
            };
            match made {
                Ok(registration) => return Some(registration),
                Err(error) => self
                    .make_room(lanes, lane, error, device.is_none())
                    .then_some(())?,
            }
        }
    }

    /// Whether a registration that has failed is worth another try. Host memory that is kept may have used up
    /// what the process can lock.
    #[cold]
    fn make_room(&mut self, lanes: &mut Lanes, lane: usize, error: Error, is_host: bool) -> bool {
        let has_helped =
            error.kind() == ErrorKind::Limit && is_host && self.registrations.host.clear(lanes);
        if !has_helped {
            self.note_refusal(lane, &error);
        }
        has_helped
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
        let access = rights.access(region.is_readable());
        let (range, device) = ((region.base, region.length as u64), region.device.clone());
        let is_possible =
            range.1 > 0 && !region.is_on_nic && self.can_register(lane, device.as_ref());
        // SAFETY: the region is acquired, so its memory is valid now. A key that lets peers write
        // reaches them only while it is exposed, which lasts until `retire_region`.
        let registration = is_possible
            .then(|| unsafe { self.register(lanes, lane, range, device.as_deref(), access) })
            .flatten();
        let keys = self.registrations.regions.entry(id).or_default();
        keys.push(RegionKey {
            lane,
            rights,
            registration: registration.clone(),
        });
        registration
    }

    /// Makes a handle of device memory with all the registrations that `rights` will need. `prepared` is
    /// what its plugin's `prepare_dma` gave, and its context is entered, so this calls no driver.
    pub(in crate::protocol) fn register_prepared(
        &mut self,
        lanes: &mut Lanes,
        (device, prepared): (Arc<Resident>, &Range),
        rights: Rights,
    ) -> RegionId {
        let capable = (0..lanes.len()).filter(|&lane| self.can_register(lane, Some(&device)));
        let keys = Vec::from_iter(capable.map(|lane| {
            RegionKey {
                lane,
                rights,
                // SAFETY: it is device memory.
                registration: unsafe { lanes[lane].register(prepared, rights.access(true)) }
                    .inspect_err(|error| self.note_refusal(lane, error))
                    .ok(),
            }
        }));
        let range = (prepared.base, prepared.length as usize);
        let id =
            (self.regions).insert(Region::new(range, Some(device), None, Backing::Application));
        self.registrations.regions.insert(id, keys);
        id
    }

    fn note_refusal(&self, lane: usize, error: &Error) {
        let label = self.lane_info[lane].label();
        log!(INFO, "{label} cannot register a buffer: {error}");
    }

    fn device_key(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (device, range): (&Arc<Resident>, (u64, u64)),
        is_readable: bool,
    ) -> &DeviceKey {
        let serves = |key: &DeviceKey| {
            (key.lane, key.is_readable, key.resident.as_ptr())
                == (lane, is_readable, Arc::as_ptr(device))
                && lies_in(range.0, range.1, key.window.0, key.window.1)
        };
        let keys = &mut self.registrations.devices;
        let key = match keys.iter().rposition(serves) {
            Some(known) => keys.remove(known),
            None => {
                let window = window_around(&device.region, range, DEVICE_WINDOW);
                DeviceKey {
                    lane,
                    resident: Arc::downgrade(device),
                    window,
                    is_readable,
                    registration: self.register_window(lanes, lane, (device, window), is_readable),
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

    fn register_window(
        &mut self,
        lanes: &mut Lanes,
        lane: usize,
        (device, window): (&Resident, (u64, u64)),
        is_readable: bool,
    ) -> Option<Registration> {
        let mut excess = (self.registrations.devices.len() + 1).saturating_sub(MAX_DEVICE_KEYS);
        let is_replaced = |old: Arc<Resident>| {
            let (new, old, may_overlap) = (&device.region, old.region, old.is_joined());
            !(may_overlap || device.is_joined() || old.identity == new.identity)
                && old.base < new.base + new.length
                && new.base < old.base + old.length
        };
        self.registrations.evict(lanes, |key| {
            let is_evicted = excess > 0 || key.resident.upgrade().is_none_or(is_replaced);
            excess = excess.saturating_sub(1);
            is_evicted
        });
        let access = match is_readable {
            true => ACCESS_REMOTE_READ,
            false => ACCESS_LOCAL_WRITE,
        };
        // SAFETY: it is device memory.
        let register = |core: &mut Self, lanes: &mut Lanes| unsafe {
            core.register(lanes, lane, window, Some(device), access)
        };
        register(self, lanes).or_else(|| {
            // The idle ones may have filled what the GPU can open.
            let known = self.registrations.devices.len();
            (self.registrations).evict(lanes, |key| {
                key.idle_since.is_some() && key.registration.is_some()
            });
            (self.registrations.devices.len() < known).then(|| register(self, lanes))?
        })
    }

    /// How a peer on this node can map the memory, if it can.
    #[inline(always)]
    pub(in crate::protocol) fn share(
        &mut self,
        peer: PeerId,
        region: Option<RegionId>,
        device: Option<&Arc<Resident>>,
    ) -> Option<Box<Share>> {
        match device {
            Some(device) => self.share_device(peer, device),
            None => self.regions.get(region?).share.clone().map(Box::new),
        }
    }

    #[inline(never)]
    fn share_device(&mut self, peer: PeerId, device: &Arc<Resident>) -> Option<Box<Share>> {
        // A mapping opens the whole allocation, to reads and writes.
        if self.regions.guards(device) {
            return None;
        }
        let export = self.devices.export(device);
        if export.is_none() && device.sharing.is_some() {
            self.counts.fall_back(Fallback::Export);
        }
        let share = export?.share(&device.region);
        self.exports.add(peer, device);
        Some(Box::new(share))
    }
}
