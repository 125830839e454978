//! The `libfabric` lane: Slingshot, EFA, Omni-Path and iWARP through reliable datagram endpoints.
//! Each domain of one provider is a device.
//!
//! libfabric has no connections, does not say when a message is safe from its sender's exit, and
//! cannot cancel a transfer. `transport` adds these, as far as `providers` says that each needs it.
//! Only `devices` and `endpoint` call the library.

mod devices;
mod endpoint;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod gpus;
mod link;
mod presence;
mod providers;
mod slots;
mod sys;
mod transport;
mod wire;

use std::time::Duration;

use memlane_plugin_api::{Facts, Host, Plugin, Result, export_plugin};

use devices::Device;

/// What the transports of one context share.
pub struct Libfabric {
    host: Host,
    devices: Vec<Device>,
    net_devices: Vec<String>,
    peer_timeout: Duration,
    silence_timeout: Duration,
}

impl Libfabric {
    fn allowed(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| {
            let is_named = self.net_devices.contains(&device.name);
            self.net_devices.is_empty() || is_named || !device.is_network()
        })
    }
}

impl Plugin for Libfabric {
    fn open(host: Host) -> Result<Self> {
        Ok(Self {
            devices: devices::find(&host.text("provider")?)?,
            net_devices: host.list("net_devices")?,
            peer_timeout: host.timeout("peer_timeout")?,
            silence_timeout: host.timeout("silence_timeout")?,
            host,
        })
    }

    /// Some providers crash only when an endpoint is opened. One device that works is enough.
    fn probe(&self) -> Result<()> {
        let mut result = Ok(());
        for device in self.allowed() {
            result = endpoint::Endpoint::open(device).map(drop);
            if result.is_ok() {
                break;
            }
        }
        result
    }

    fn describe(&self, facts: &mut Facts<'_>) {
        if let Ok(library) = sys::library() {
            let (path, version) = (library.library.path(), library.version());
            facts.add("library", path);
            facts.add("version", format!("{}.{}", version >> 16, version & 0xffff));
        }
        for device in &self.devices {
            if device.is_network() {
                facts.add("net_device", &device.name);
            }
            facts.add("domain", device);
        }
    }
}

export_plugin! {
    name: "libfabric",
    manifest: [
        "lane=libfabric",
        "library=libfabric.so.1",
        "network=/sys/class/cxi",
        "needs=/sys/class/cxi",
        "needs=/sys/module/efa",
        "needs=/dev/hfi1_0",
        "needs=/sys/module/erdma",
        "needs=/sys/module/irdma",
        "needs=/sys/module/iw_cxgb4",
        "needs=/sys/module/qedr",
        "needs=/sys/module/siw",
        "needs=provider",
        "variable=FI_HMEM",
        "variable=FI_PROVIDER",
        "variable=FI_PROVIDER_PATH",
        "setting=provider text - The provider to use, such as psm3 or verbs;ofi_rxm; by default, that of a Slingshot, EFA, Omni-Path or iWARP device.",
        "setting=silence_timeout duration 300s How long a peer may make no progress when only its own answer can show that it lives; 0 is for ever.",
    ],
    plugin: Libfabric,
    transport: transport::FabricTransport,
}
