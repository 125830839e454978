//! The plugin, tested through its C table.

// Every unsafe block in here is a call of the table or of libc with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

mod endings;
mod harness;
mod networks;
mod peers;
mod transfers;

use std::net::{Ipv6Addr, SocketAddr};

use memlane_tcp::LINKED as PLUGIN;

const DEFAULTS: &[(&str, &str)] = &[
    ("net_devices", "lo"),
    ("peer_timeout", "30000000000"),
    ("port_range", ""),
    ("linger", "20000000000"),
];

impl harness::Node {
    /// Where it listens first, from the layout of its address.
    fn listener(&self) -> SocketAddr {
        let entry = &self.address()[53..71];
        let ip = Ipv6Addr::from(*entry.first_chunk::<16>().unwrap()).to_canonical();
        SocketAddr::new(ip, u16::from_le_bytes([entry[16], entry[17]]))
    }
}
