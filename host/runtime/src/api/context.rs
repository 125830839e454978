//! The context: settings, plugins and memory detection, shared by its workers.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::stats::Stats;
use super::worker::{Worker, random_id};
use crate::Result;
use crate::config::{Config, SettingInfo};
use crate::discovery::{Discovery, PluginReport, discover};
use crate::fork::Origin;
use crate::memory::allocation::{Allocation, Allocator, HOST_KIND};
use crate::memory::devices::Devices;
use crate::memory::handles::Handles;
use crate::memory::reserve::check_memory;
use crate::plugin::instance::Instance;
use crate::route::Tuning;
use crate::wire::address::ContextId;

/// The loaded plugins and the settings. Clones are cheap and thread-safe, and each worker keeps
/// its context alive.
///
/// A forked child may go on using it: the first call that needs a plugin opens them all anew.
#[derive(Clone)]
pub struct Context(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) allocator: Arc<Allocator>,
    pub(super) devices: Arc<Devices>,
    pub(super) handles: Arc<Handles>,
    pub(super) id: ContextId,
    /// For workers that have been stopped.
    pub(super) no_devices: Arc<Devices>,
    pub(super) tuning: Tuning,
    pub(super) loopback: Arc<Instance>,
    pub(super) discovery: Discovery,
    /// What its groups share, while it has any.
    groups: Mutex<Weak<dyn Any + Send + Sync>>,
    _stats: Option<Stats>,
    origin: Origin,
    config: Config,
    /// What serves in its place in a forked child.
    successor: OnceLock<Context>,
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.0.origin.is_inherited() {
            std::mem::forget(self.0.clone());
        }
    }
}

/// What a pointer points to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The name of its kind, such as `host` or `cuda`.
    pub kind: String,
    /// Whether the CPU may use it like any other memory.
    pub host_accessible: bool,
    /// Its device. Zero for ordinary memory.
    pub device_uuid: [u8; 16],
}

/// A device that has memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number in [`Context::allocate`].
    pub index: u32,
    /// The model.
    pub name: String,
    /// The same in every process, whatever its visibility mask.
    pub uuid: [u8; 16],
    /// Such as `0000:3b:00.0`.
    pub pci_address: String,
}

impl Context {
    /// Loads the plugins, with the settings of the environment and of the settings file.
    pub fn new() -> Result<Self> {
        Self::with_config(&Config::new())
    }

    /// The same, with settings that take precedence over those.
    pub fn with_config(config: &Config) -> Result<Self> {
        check_memory(0, "make a context")?;
        let discovery = discover(config)?;
        let Discovery {
            instances,
            unserved,
            settings,
            counters,
            ..
        } = &discovery;
        let devices = Arc::new(Devices::new(instances, unserved, settings, counters));
        let loopback = Arc::new(crate::plugin::open_loopback(settings, counters)?);
        let stats = settings.flag("stats").then(|| Stats::new(counters));
        Ok(Self(Arc::new(Shared {
            allocator: Allocator::new(&devices),
            tuning: Tuning::new(settings),
            no_devices: Arc::new(Devices::new(&[], &[], settings, counters)),
            origin: Origin::here(),
            config: config.clone(),
            successor: OnceLock::new(),
            handles: Arc::default(),
            id: random_id()?,
            devices,
            loopback,
            discovery,
            groups: Mutex::new(Weak::<()>::new()),
            _stats: stats,
        })))
    }

    /// Itself, or in a forked child its successor.
    #[inline]
    pub(super) fn own(&self) -> Result<&Self> {
        if !self.0.origin.is_forked() {
            return Ok(self);
        }
        match self.0.successor.get() {
            Some(successor) => successor.own(),
            None => {
                Self::with_config(&self.0.config).map(|new| self.0.successor.get_or_init(|| new))
            }
        }
    }

    /// The one `T` that this context's groups share, which `make` makes if they have none.
    pub(crate) fn shared_by_groups<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut known = (self.own()?.0.groups.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = known.upgrade().and_then(|shared| shared.downcast().ok()) {
            return Ok(shared);
        }
        let shared = Arc::new(make()?);
        *known = Arc::<T>::downgrade(&shared);
        Ok(shared)
    }

    pub(crate) fn detector(&self) -> &Devices {
        &self.0.devices
    }

    /// Makes a worker, with every lane that the settings allow.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self.own()?)
    }

    /// Every plugin that was found, and what became of it.
    pub fn plugins(&self) -> &[PluginReport] {
        &self.0.discovery.reports
    }

    /// What a loaded plugin says about itself, as keys and values. Keys may repeat.
    pub fn plugin_facts(&self, plugin: &str) -> Vec<(String, String)> {
        (self.own().into_iter())
            .flat_map(|own| &own.0.discovery.instances)
            .filter(|instance| instance.name() == plugin)
            .flat_map(|instance| instance.facts())
            .collect()
    }

    /// Every setting, with its value and where that came from.
    pub fn settings(&self) -> Vec<SettingInfo> {
        self.0.discovery.settings.list()
    }

    /// The counters of the plugins and of all workers. A worker adds its counts every few
    /// milliseconds of progress, when it ends, and in [`Worker::counters`].
    pub fn counters(&self) -> BTreeMap<String, u64> {
        match self.0.origin.is_forked() {
            true => self
                .0
                .successor
                .get()
                .map(Self::counters)
                .unwrap_or_default(),
            false => self.0.discovery.counters.snapshot(),
        }
    }

    /// The kinds of memory that the loaded plugins know, `host` first.
    pub fn memory_kinds(&self) -> Vec<String> {
        self.0.allocator.kinds()
    }

    /// The devices on which `kind` can be allocated. This starts their driver.
    pub fn devices(&self, kind: &str) -> Result<Vec<DeviceInfo>> {
        let plugin = self
            .own()?
            .0
            .devices
            .memories
            .iter()
            .find(|plugin| plugin.kinds.iter().any(|known| known.name.as_str() == kind));
        let devices = plugin.map_or(Ok(Vec::new()), |plugin| plugin.devices())?;
        let describe = |(index, device): (u32, memlane_plugin_api::DeviceInfo)| DeviceInfo {
            index,
            name: device.name.as_str().into(),
            uuid: device.uuid,
            pci_address: device.pci_address.as_str().into(),
        };
        Ok((0..).zip(devices).map(describe).collect())
    }

    /// Whether [`query_memory`](Self::query_memory) can say anything but `host` at present. It is
    /// cheap, and can become true when the process loads a vendor's library.
    #[inline]
    pub fn detects_device_memory(&self) -> bool {
        self.0.devices.detects()
    }

    /// Finds out what memory the range lies in. Any pointer is safe to ask about. Device memory
    /// whose plugin is rejected or excluded is an error.
    pub fn query_memory(&self, address: *const u8, length: usize) -> Result<MemoryInfo> {
        let resident = self.own()?.0.devices.query(address as u64, length.max(1))?;
        Ok(match resident.as_ref().map(|resident| &resident.region) {
            Some(region) => MemoryInfo {
                kind: region.kind.as_str().into(),
                host_accessible: region.is_host_accessible(),
                device_uuid: region.device,
            },
            None => MemoryInfo {
                kind: HOST_KIND.into(),
                host_accessible: true,
                device_uuid: [0; 16],
            },
        })
    }

    /// Allocates memory of a kind, on a device or else on the thread's current one.
    pub fn allocate(&self, kind: &str, device: Option<u32>, length: usize) -> Result<Allocation> {
        check_memory(0, "allocate")?;
        self.own()?.0.allocator.allocate(kind, device, length)
    }
}
