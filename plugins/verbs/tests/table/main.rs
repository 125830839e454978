//! The plugin, tested through its C table on the guest's soft-RoCE devices.

// Every unsafe block in here is a call of the table or of libc with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

mod counts;
#[path = "../../../tcp/tests/table/harness.rs"]
#[allow(dead_code, reason = "some of it serves only the TCP plugin")]
mod harness;
mod peers;
mod transfers;

use memlane_plugin_api::abi::*;
use memlane_verbs::LINKED as PLUGIN;

use harness::{Node, join, table};

const DEFAULTS: &[(&str, &str)] = &[
    ("net_devices", "rxe0:1"),
    ("peer_timeout", "4000000000"),
    ("gid_index", ""),
    ("service_level", "0"),
    ("traffic_class", ""),
    ("partition_key", ""),
    ("receive_buffers", "256"),
    ("connections", "64"),
    ("on_demand_paging", "auto"),
    ("connect_timeout", "60000000000"),
    ("mlx5", ""),
    ("dc_initiators", "8"),
];

fn far_node() -> Node {
    Node::open(None, &[("net_devices", "rxe1:1")]).unwrap()
}

/// Two nodes at the ends of a veth pair, and their names for the connection between them.
fn connected() -> (Node, Node, Connection, Connection) {
    let (mut a, mut b) = (Node::new(), far_node());
    let (out, back) = join(&mut a, &mut b);
    (a, b, out, back)
}

/// Runs a command of the guest.
fn guest(line: &str) {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(host.trim(), "rdma-vm", "run this with `cargo xtask test`");
    let words: Vec<_> = line.split(' ').collect();
    assert!(
        std::process::Command::new(words[0])
            .args(&words[1..])
            .status()
            .unwrap()
            .success(),
        "{line}"
    );
}

impl Node {
    /// A put or a get with all of `local`, whose registration is `id`.
    fn transfer(
        &self,
        put: bool,
        connection: Connection,
        (local, id): (&mut [u8], u64),
        remote: *const u8,
        key: &[u8],
    ) -> Status {
        let params = TransferParams {
            local: local.as_mut_ptr(),
            local_registration: id,
            length: local.len() as u64,
            remote: remote as u64,
            key: key.as_ptr(),
            key_length: key.len() as u64,
            token: Token(1),
            ..TransferParams::EMPTY
        };
        unsafe {
            if put { table().put } else { table().get }.unwrap()(self.handle(), connection, &params)
        }
    }

    /// Waits for one completion, without any progress of the peer.
    fn completion(&mut self) -> Status {
        self.sleep_until(|seen| !seen.completed.is_empty());
        self.seen.completed.remove(0).1
    }
}
