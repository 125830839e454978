//! Memory-type detection and its cache, shared by all workers of a context.
//!
//! Every look-up asks the driver for the allocation's identity, so a reused address never finds
//! the old entry. The cache is bounded in entries and in age, because exports and pins can keep
//! freed memory alive.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dashmap::DashMap;
use memlane_plugin_api::Allocation;
use memlane_plugin_api::abi::MEMORY_COMPOSITE;

use super::host_ranges::is_certainly_host;
use super::resident::{Pin, Resident};
use super::unserved::Unserved;
use crate::config::Settings;
use crate::counters::Counters;
use crate::discovery::UnservedPlugin;
use crate::log::log;
use crate::plugin::copier::CopierPlugin;
use crate::plugin::instance::Instance;
use crate::plugin::memory::MemoryPlugin;
use crate::plugin::sharing::{Export, SharingPlugin};
use crate::{Error, ErrorKind, Result};

/// A pin costs as much as hundreds of small copies, so only buffers that are reused get one.
const USES_BEFORE_PIN: u32 = 4;

type Map<V> = DashMap<(usize, u64), V, foldhash::fast::RandomState>;

pub struct Copier {
    pub plugin: Arc<CopierPlugin>,
    /// Whether the settings let messages take this lane. Copies from imports and local copies
    /// may use it in any case.
    pub allowed: bool,
}

pub struct Devices {
    pub memories: Vec<Arc<MemoryPlugin>>,
    pub copiers: Vec<Copier>,
    /// Those that the settings allow.
    pub sharings: Vec<Arc<SharingPlugin>>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) counters: Arc<Counters>,
    unserved: Unserved,
    /// By plugin and identity.
    cache: Map<Arc<Resident>>,
    /// The identity last seen at each base, so that an entry goes as soon as its address is reused.
    identities: Map<u64>,
    capacity: usize,
    max_age: u64,
    /// The time of the last housekeeping, in nanoseconds.
    clock: AtomicU64,
    next_sweep: AtomicU64,
    pinned: Arc<AtomicU64>,
    pin_budget: u64,
}

impl Devices {
    pub(crate) fn new(
        instances: &[Arc<Instance>],
        unserved: &[UnservedPlugin],
        settings: &Arc<Settings>,
        counters: &Arc<Counters>,
    ) -> Self {
        let mut devices = Self {
            memories: Vec::new(),
            copiers: Vec::new(),
            sharings: Vec::new(),
            settings: settings.clone(),
            counters: counters.clone(),
            unserved: Unserved::default(),
            cache: Map::default(),
            identities: Map::default(),
            capacity: settings.integer("allocation_cache_entries").max(1) as usize,
            max_age: settings.duration("import_cache_age").as_nanos() as u64,
            clock: AtomicU64::new(crate::clock::coarse_now().as_nanos() as u64),
            next_sweep: AtomicU64::new(0),
            pinned: Arc::default(),
            pin_budget: settings.size("pin_cache_size"),
        };
        for plugin in unserved {
            devices.unserved.add(plugin);
        }
        for instance in instances {
            let known = devices.memories.len();
            if let Err(error) = devices.add(instance) {
                let reason = format!("the plugin {} is not fully used: {error}", instance.name());
                log!(WARN, "{reason}");
                if !instance.table().memory.is_null() && devices.memories.len() == known {
                    let libraries = Vec::new();
                    devices.unserved.add(&UnservedPlugin { reason, libraries });
                }
            }
        }
        devices
    }

    fn add(&mut self, instance: &Arc<Instance>) -> Result<()> {
        let allows = |lane: &str| self.settings.allows_lane(instance.name(), lane);
        self.memories
            .extend(MemoryPlugin::new(instance)?.map(Arc::new));
        if let Some(plugin) = CopierPlugin::new(instance)? {
            self.copiers.push(Copier {
                allowed: allows(plugin.info.lane.as_str()),
                plugin: Arc::new(plugin),
            });
        }
        self.sharings.extend(
            SharingPlugin::new(instance)?
                .filter(|plugin| allows(plugin.lane()))
                .map(Arc::new),
        );
        Ok(())
    }

    /// Whether `detects` can ever be true.
    pub fn may_detect(&self) -> bool {
        !self.memories.is_empty() || !self.unserved.is_empty()
    }

    /// Whether a buffer can be anything but host memory now.
    #[inline]
    pub fn detects(&self) -> bool {
        !self.memories.is_empty() || !self.unserved.is_empty() && self.unserved.is_possible()
    }

    /// The device allocation that holds the range, or `None` if the CPU can use it.
    #[inline]
    pub fn device_holding(&self, address: u64, length: usize) -> Result<Option<Arc<Resident>>> {
        if length == 0 || is_certainly_host(address) {
            return Ok(None);
        }
        Ok(self
            .query(address, length)?
            .filter(|resident| !resident.region.is_host_accessible()))
    }

    /// Asks each memory plugin, so it also finds pinned host memory.
    #[inline]
    pub fn query(&self, address: u64, length: usize) -> Result<Option<Arc<Resident>>> {
        for (index, plugin) in self.memories.iter().enumerate() {
            if let Some(allocation) = plugin.classify(address, length as u64)? {
                return self
                    .checked_resident(index, &allocation, address, length)
                    .map(Some);
            }
        }
        self.unserved.check(address).map(|()| None)
    }

    #[inline(never)]
    fn checked_resident(
        &self,
        plugin: usize,
        allocation: &Allocation,
        address: u64,
        length: usize,
    ) -> Result<Arc<Resident>> {
        let resident = self.resident(plugin, allocation)?;
        // A host range may run on from pinned pages into ordinary ones.
        if !resident.region.contains(address, length as u64)
            && !resident.region.is_host_accessible()
        {
            let (kind, base, size) = (resident.kind(), allocation.base, allocation.length);
            return Err(Error::invalid(format!(
                "{length} bytes at {address:#x} run past their {kind} allocation of {size} bytes at {base:#x}"
            )));
        }
        Ok(resident)
    }

    fn resident(&self, plugin: usize, allocation: &Allocation) -> Result<Arc<Resident>> {
        let key = (plugin, allocation.identity);
        let cacheable = u64::from(allocation.flags) & MEMORY_COMPOSITE == 0;
        if let Some(known) = self.cache.get(&key).filter(|known| {
            cacheable
                && (known.region.base, known.region.length) == (allocation.base, allocation.length)
        }) {
            known.last_use.store(self.clock.load(Relaxed), Relaxed);
            return Ok(known.clone());
        }
        let resident = Arc::new(self.describe(&self.memories[plugin], allocation)?);
        if cacheable {
            if let Some(freed) = self
                .identities
                .insert((plugin, allocation.base), allocation.identity)
            {
                self.cache.remove(&(plugin, freed));
            }
            if self.cache.len() >= self.capacity {
                self.evict_older_half(|_| true);
            }
            self.cache.insert(key, resident.clone());
        }
        Ok(resident)
    }

    fn describe(&self, plugin: &Arc<MemoryPlugin>, allocation: &Allocation) -> Result<Resident> {
        let region = plugin.describe(allocation)?;
        let copiers: Vec<_> = (0..self.copiers.len())
            .filter(|&index| self.copiers[index].plugin.accepts(&region))
            .collect();
        let stages = |copier: &Copier| copier.allowed && !copier.plugin.needs_attachment();
        let shares = |sharing: &&Arc<SharingPlugin>| {
            !sharing.is_for_host() && sharing.plugin_name() == plugin.name()
        };
        Ok(Resident {
            region,
            plugin: plugin.clone(),
            can_stage: copiers.iter().any(|&index| stages(&self.copiers[index])),
            copiers,
            sharing: self.sharings.iter().find(shares).cloned(),
            last_use: AtomicU64::new(self.clock.load(Relaxed)),
            wanted_attached: AtomicU32::new(0),
            export: OnceLock::new(),
            pin: OnceLock::new(),
        })
    }

    /// After a device's error, has the next look-up describe the allocation anew: it may have
    /// outlived its context.
    #[cold]
    pub fn forget_after(&self, error: &Error, resident: &Resident) {
        if error.kind() != ErrorKind::Device {
            return;
        }
        let is_its = |plugin| Arc::ptr_eq(plugin, &resident.plugin);
        if let Some(plugin) = self.memories.iter().position(is_its) {
            self.cache.remove(&(plugin, resident.region.identity));
            self.identities.remove(&(plugin, resident.region.base));
        }
    }

    /// Drops the idle entries that `evicted` picks.
    fn evict(&self, mut evicted: impl FnMut(&Resident) -> bool) {
        let mut gone = Vec::new();
        self.cache.retain(|&(plugin, _), resident| {
            let keep = Arc::strong_count(resident) > 1 || !evicted(resident);
            // They are dropped below, so that no driver is called under the map's locks.
            gone.extend((!keep).then(|| (plugin, resident.clone())));
            keep
        });
        for (plugin, resident) in gone {
            self.identities
                .remove_if(&(plugin, resident.region.base), |_, &identity| {
                    identity == resident.region.identity
                });
        }
    }

    fn evict_older_half(&self, among: impl Fn(&Resident) -> bool) {
        let mut ages: Vec<u64> = self
            .cache
            .iter()
            .filter(|entry| among(entry))
            .map(|entry| entry.last_use.load(Relaxed))
            .collect();
        ages.sort_unstable();
        if let Some(&median) = ages.get(ages.len() / 2) {
            self.evict(|resident| among(resident) && resident.last_use.load(Relaxed) <= median);
        }
    }

    /// Advances the clock, and now and then drops the entries that nobody has used for a while.
    pub fn sweep(&self, now: Duration) {
        let now = now.as_nanos() as u64;
        if self.memories.is_empty() {
            return;
        }
        let before = self.clock.swap(now, Relaxed);
        if now >= self.next_sweep.load(Relaxed) {
            self.next_sweep
                .store(now.saturating_add(self.max_age / 4), Relaxed);
            // What was used since the last tick is recent, however long ago that tick was.
            self.evict(|resident| {
                before.saturating_sub(resident.last_use.load(Relaxed)) > self.max_age
            });
        }
    }

    /// Whether anything is waiting to age out.
    pub fn has_entries(&self) -> bool {
        !self.memories.is_empty() && !self.cache.is_empty()
    }

    /// The allocation's export, which is made once.
    pub fn export<'a>(&self, resident: &'a Resident) -> Option<&'a Export> {
        let sharing = resident.sharing.as_ref().filter(|_| resident.is_fixed())?;
        let export = || {
            sharing
                .export(&resident.region)
                .inspect_err(|error| {
                    log!(INFO, "{} cannot export a buffer: {error}", sharing.lane())
                })
                .ok()
        };
        resident.export.get_or_init(export).as_ref()
    }

    /// What `copier` needs to copy the allocation, once it has been wanted often enough.
    pub fn attachment(&self, resident: &Resident, copier: usize) -> Option<u64> {
        let pin = match resident.pin.get() {
            Some(pin) => pin,
            None if resident.wanted_attached.fetch_add(1, Relaxed) + 1 < USES_BEFORE_PIN => {
                return None;
            }
            None => resident.pin.get_or_init(|| self.pin(resident, copier)),
        };
        pin.as_ref()
            .filter(|pin| pin.copier == copier)
            .map(|pin| pin.attachment.id)
    }

    fn pin(&self, resident: &Resident, copier: usize) -> Option<Pin> {
        let bytes = resident.region.length;
        if !resident.is_fixed() || bytes > self.pin_budget {
            return None;
        }
        let reserve = || {
            self.pinned
                .fetch_update(Relaxed, Relaxed, |pinned| {
                    (pinned + bytes <= self.pin_budget).then_some(pinned + bytes)
                })
                .is_ok()
        };
        let reserved = reserve() || {
            self.evict_older_half(|other| other.pin.get().is_some_and(Option::is_some));
            reserve()
        };
        if reserved {
            let plugin = &self.copiers[copier].plugin;
            match resident
                .plugin
                .inside(resident.region.context, || plugin.attach(&resident.region))
            {
                Ok(attachment) => {
                    return Some(Pin {
                        copier,
                        attachment,
                        bytes,
                        pinned: self.pinned.clone(),
                    });
                }
                Err(error) => log!(
                    INFO,
                    "{} cannot pin a buffer: {error}",
                    plugin.plugin_name()
                ),
            }
            self.pinned.fetch_sub(bytes, Relaxed);
        }
        self.counters.get("fallback.pin").fetch_add(1, Relaxed);
        None
    }
}
