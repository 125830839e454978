//! The lane `tagmodel`: a software model of a NIC that matches tags, for tests only.
//!
//! Like a NIC, it has three queues that run apart: list operations, packets, and events for the
//! host. A seeded generator picks which one moves next, so the host meets every race between them.
//! It panics when the host breaks the table's contract. The setting `fault` makes it break one
//! rule itself, to show that the conformance suite notices, or play a bad peer for the runtime.

mod list;
mod nic;
mod reads;
mod report;
mod tags;
mod transport;
mod wire;

use memlane_plugin_api::{Host, Plugin, Result, export_plugin};

/// The plugin's settings.
pub struct Settings {
    seed: u64,
    receives: usize,
    packet: usize,
    /// Longer ranges cannot be registered.
    register_limit: u64,
    fault: String,
}

impl Settings {
    fn has(&self, fault: &str) -> bool {
        self.fault == fault
    }
}

impl Plugin for Settings {
    fn open(host: Host) -> Result<Self> {
        Ok(Self {
            seed: host.integer("seed")? as u64,
            receives: host.integer("receives")?.max(2) as usize,
            packet: host.size("packet")?.max(1) as usize,
            register_limit: host.size("register_limit")?,
            fault: host.text("fault")?,
        })
    }
}

export_plugin! {
    name: "tagmodel",
    manifest: [
        "lane=tagmodel",
        "setting=seed integer 1 Decides the order in which the NIC's queues move",
        "setting=receives integer 8 How many receives the list holds",
        "setting=packet size 600 The payload of one packet",
        "setting=register_limit size 64GiB The longest range that can be registered",
        "setting=fault text none The rule to break",
    ],
    plugin: Settings,
    transport: nic::Nic,
    tag_offload: nic::Nic,
}
