//! Memory-type detection and its cache, shared by all workers of a context.
//!
//! Every look-up asks the driver for the allocation's identity, so a reused address never finds
//! the old entry. Mappings, pins and registrations keep freed memory alive, and a free raises no
//! event, so the driver is also asked now and then about the idle entries that have any.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dashmap::DashMap;
use memlane_plugin_api::Allocation;

use super::host_ranges::is_certainly_host;
use super::pinned_ranges::PinnedRanges;
use super::process::Process;
use super::resident::{Resident, is_identified};
use super::unserved::Unserved;
use super::windows::{PinBudget, Windows};
use crate::config::Settings;
use crate::counters::Counters;
use crate::discovery::UnservedPlugin;
use crate::log::log;
use crate::plugin::copier::CopierPlugin;
use crate::plugin::instance::Instance;
use crate::plugin::memory::MemoryPlugin;
use crate::plugin::sharing::{Export, SharingPlugin};
use crate::{Error, ErrorKind, Result};

/// An export, import or registration that has failed is forgotten once it has been idle for this long.
pub const RETRY_AGE: Duration = Duration::from_secs(10);
/// Above this, one copy through a mapping beats the two of an eager message.
const MAPPED_EAGER_LIMIT: u64 = 1 << 10;

type Map<V> = DashMap<(usize, u64), V, foldhash::fast::RandomState>;
/// The default would be four for each CPU that the first thread may use, which is often only one.
const SHARDS: usize = 16;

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
    pinned_ranges: PinnedRanges,
    capacity: usize,
    max_age: u64,
    pub free_check_interval: Duration,
    clock: AtomicU64,
    next_sweep: AtomicU64,
    next_free_check: AtomicU64,
    pub pin_budget: PinBudget,
    /// The longest eager message from a buffer that the peer cannot map, and from one that it can.
    eager_limits: [u64; 2],
    process: OnceLock<Option<Process>>,
}

impl Devices {
    pub(crate) fn new(
        instances: &[Arc<Instance>],
        unserved: &[UnservedPlugin],
        settings: &Arc<Settings>,
        counters: &Arc<Counters>,
    ) -> Self {
        let eager_limits = match settings.optional_size("device_eager_limit") {
            Some(limit) => [limit; 2],
            None if settings.optional_size("eager_limit").is_some() => [u64::MAX; 2],
            None => [u64::MAX, MAPPED_EAGER_LIMIT],
        };
        let mut devices = Self {
            memories: Vec::new(),
            copiers: Vec::new(),
            sharings: Vec::new(),
            settings: settings.clone(),
            counters: counters.clone(),
            unserved: Unserved::default(),
            cache: Map::with_hasher_and_shard_amount(Default::default(), SHARDS),
            identities: Map::with_hasher_and_shard_amount(Default::default(), SHARDS),
            pinned_ranges: PinnedRanges::default(),
            capacity: settings.integer("allocation_cache_entries").max(1) as usize,
            max_age: settings.duration("import_cache_age").as_nanos() as u64,
            free_check_interval: settings.duration("free_check_interval"),
            clock: AtomicU64::new(crate::clock::coarse_now().as_nanos() as u64),
            next_sweep: AtomicU64::new(0),
            next_free_check: AtomicU64::new(0),
            pin_budget: PinBudget::new(settings.size("pin_cache_size")),
            eager_limits,
            process: OnceLock::new(),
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

    /// The lane by which peers on the node map host memory.
    pub fn host_sharing(&self) -> Option<&Arc<SharingPlugin>> {
        self.sharings.iter().find(|sharing| sharing.is_for_host())
    }

    /// The first size of device memory that is too long to be eager, where host memory's is `end`.
    pub fn eager_end(&self, end: usize, may_be_mapped: bool) -> usize {
        let limit = self.eager_limits[usize::from(may_be_mapped)];
        limit.saturating_add(1).min(end as u64) as usize
    }

    pub fn own_process(&self) -> Option<Process> {
        *self.process.get_or_init(Process::own)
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

    /// The allocation whose context a stream for host memory belongs to.
    pub fn query_for_stream(&self, address: u64) -> Result<Option<Arc<Resident>>> {
        if let Some(found) = self.query(address, 1)? {
            return Ok(Some(found));
        }
        for plugin in &self.memories {
            if let Some(allocation) = plugin.classify_for_stream(address)? {
                return Ok(Some(Arc::new(self.describe(plugin, &allocation)?)));
            }
        }
        Ok(None)
    }

    /// The pinned allocation that holds a range of host memory, if its GPU can copy to a mapping. The
    /// driver is asked only about memory that was pinned when it was last looked up.
    #[inline(always)]
    pub fn pinned_holding(&self, address: u64, length: usize) -> Option<Arc<Resident>> {
        let old = self.pinned_ranges.last_holding(address, length)?;
        self.confirm_pinned(&old, address, length)
    }

    #[inline(never)]
    fn confirm_pinned(&self, old: &Resident, address: u64, length: usize) -> Option<Arc<Resident>> {
        let found = self.query(address, length).ok()?.filter(|found| {
            found.region.is_host_accessible() && found.region.contains(address, length as u64)
        });
        if found.is_none() {
            self.forget(old);
        }
        found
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
        let cacheable = is_identified(allocation.flags.into());
        if let Some(known) = self.cache.get(&key).filter(|known| {
            cacheable
                && (known.region.base, known.region.length) == (allocation.base, allocation.length)
        }) {
            known.last_use.store(self.clock.load(Relaxed), Relaxed);
            return Ok(known.clone());
        }
        let resident = Arc::new(self.describe(&self.memories[plugin], allocation)?);
        if cacheable {
            if !resident.is_joined()
                && let Some(freed) = (self.identities).insert((plugin, allocation.base), key.1)
            {
                self.cache.remove(&(plugin, freed));
            }
            if resident.region.is_host_accessible()
                && resident.sharing.is_some()
                && !resident.copiers.is_empty()
            {
                self.pinned_ranges.add(&resident);
            }
            if self.cache.len() >= self.capacity {
                self.evict_older_half();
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
            export: OnceLock::new(),
            windows: Windows::default(),
        })
    }

    /// After a device's error, has the next look-up describe the allocation anew: it may have
    /// outlived its context.
    #[cold]
    pub fn forget_after(&self, error: &Error, resident: &Resident) {
        if error.kind() == ErrorKind::Device {
            self.forget(resident);
        }
    }

    pub fn forget(&self, resident: &Resident) {
        let is_its = |plugin| Arc::ptr_eq(plugin, &resident.plugin);
        if let Some(plugin) = self.memories.iter().position(is_its) {
            self.cache.remove(&(plugin, resident.region.identity));
            self.forget_base(plugin, resident);
        }
    }

    fn forget_base(&self, plugin: usize, resident: &Resident) {
        let is_its = |_: &_, &identity: &u64| identity == resident.region.identity;
        (self.identities).remove_if(&(plugin, resident.region.base), is_its);
    }

    /// The entries that `is_wanted` picks, so that no driver is called under the map's locks.
    pub(super) fn residents(
        &self,
        is_wanted: impl Fn(&Arc<Resident>) -> bool,
    ) -> Vec<Arc<Resident>> {
        let wanted = self.cache.iter().filter(|entry| is_wanted(entry.value()));
        wanted.map(|entry| entry.value().clone()).collect()
    }

    /// Drops the entries of allocations that the application has freed, if anything is kept for them.
    pub fn forget_freed(&self) {
        let (now, interval) = (self.now(), self.free_check_interval.as_nanos() as u64);
        // One of the context's workers does it for all.
        if now < self.next_free_check.load(Relaxed) {
            return;
        }
        (self.next_free_check).store(now.saturating_add(interval / 2), Relaxed);
        let idle = self.residents(|resident| {
            Arc::strong_count(resident) == 1
                && now.saturating_sub(resident.last_use.load(Relaxed)) >= interval
                && (Arc::weak_count(resident) > 0 || resident.windows.has_pins())
        });
        for resident in idle {
            let known = &resident.region;
            let is_same = |found: Allocation| found.identity == known.identity;
            let found = resident.plugin.classify(known.base, known.length);
            if found.is_ok_and(|found| !found.is_some_and(is_same)) {
                self.forget(&resident);
            }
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
            self.forget_base(plugin, &resident);
        }
    }

    fn evict_older_half(&self) {
        let ages = self.cache.iter().map(|entry| entry.last_use.load(Relaxed));
        let mut ages: Vec<u64> = ages.collect();
        ages.sort_unstable();
        if let Some(&median) = ages.get(ages.len() / 2) {
            self.evict(|resident| resident.last_use.load(Relaxed) <= median);
        }
    }

    /// The time of the last housekeeping, in nanoseconds.
    pub(super) fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Advances the clock, and now and then drops the entries that nobody has used for a while.
    pub fn sweep(&self, now: Duration) {
        let now = now.as_nanos() as u64;
        if self.memories.is_empty() {
            return;
        }
        let before = self.clock.swap(now, Relaxed);
        if now >= self.next_sweep.load(Relaxed) {
            let retry_age = self.max_age.min(RETRY_AGE.as_nanos() as u64);
            self.next_sweep.store(now + retry_age / 4, Relaxed);
            // What was used since the last tick is recent, however long ago that tick was.
            self.evict(|resident| {
                let age = before.saturating_sub(resident.last_use.load(Relaxed));
                age > self.max_age || age > retry_age && resident.has_failed_export()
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
}
