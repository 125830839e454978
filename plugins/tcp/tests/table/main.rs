//! The plugin, tested through its C table.

// Every unsafe block in here is a call of the table or of libc with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

mod endings;
mod harness;
mod networks;
mod peers;
mod routing;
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
    /// The lowest address that it listens on, from the layout of its address.
    fn listener(&self) -> SocketAddr {
        let address = self.address();
        let length = address[56..].iter().position(|&byte| byte < 0x80).unwrap() + 1;
        let groups = address[56..][..length].iter().rev();
        let ip = groups.fold(0, |bits, byte| bits << 7 | u128::from(byte & 0x7f));
        let port = u16::from_le_bytes([address[53], address[54]]);
        SocketAddr::new(Ipv6Addr::from_bits(ip).to_canonical(), port)
    }
}
