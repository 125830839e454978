//! The verbs plugin's ConnectX paths, through its C table, and the model's own strictness.
//!
//! With `TEST_MLX5_PORT` set to a real NIC's port, `any_nic` and `rendezvous` run on that.

// Every unsafe block in here is a call of the table with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

mod any_nic;
mod datagrams;
mod endings;
#[path = "../../../../tcp/tests/table/harness.rs"]
#[allow(dead_code, reason = "some of it serves only other plugins")]
mod harness;
mod initiators;
mod lone;
mod rendezvous;
mod strictness;
mod visibility;

use memlane_verbs::LINKED as PLUGIN;

const DEFAULTS: &[(&str, &str)] = &[
    ("peer_timeout", "2000000000"),
    ("gid_index", ""),
    ("service_level", "0"),
    ("traffic_class", ""),
    ("partition_key", ""),
    ("receive_buffers", "256"),
    ("connections", "64"),
    ("on_demand_paging", "auto"),
    ("connect_timeout", "60000000000"),
    ("dc_initiators", "8"),
];
