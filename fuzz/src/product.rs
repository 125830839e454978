//! Private modules of the runtime and the plugins, compiled here a second time so that none has to
//! be made public, and stand-ins for the little that they need from their crates.

#![allow(dead_code, unused_imports, reason = "their crates use the rest")]

use memlane_plugin_api::{Counter, Host, Plugin};

pub use memlane::{Error, ErrorKind, Result};

#[path = "../../host/runtime/src/config/mod.rs"]
pub mod config;
#[path = "../../host/runtime/src/log.rs"]
pub mod log;
#[path = "../../host/runtime/src/wire/mod.rs"]
pub mod wire;

#[path = "../../plugins/tcp/src/address.rs"]
pub mod address;
#[path = "../../plugins/tcp/src/candidates.rs"]
pub mod candidates;
#[path = "../../plugins/tcp/src/frame.rs"]
pub mod frame;
#[path = "../../plugins/tcp/src/handshake.rs"]
pub mod handshake;
#[path = "../../plugins/tcp/src/inbox.rs"]
pub mod inbox;
#[path = "../../plugins/tcp/src/interfaces.rs"]
pub mod interfaces;
#[path = "../../plugins/tcp/src/netlink.rs"]
pub mod netlink;
#[path = "../../plugins/tcp/src/outbox.rs"]
pub mod outbox;
#[path = "../../plugins/tcp/src/regions.rs"]
pub mod regions;
#[path = "../../plugins/tcp/src/routes.rs"]
pub mod routes;
#[path = "../../plugins/tcp/src/send_queue.rs"]
pub mod send_queue;
#[path = "../../plugins/tcp/src/settings.rs"]
pub mod settings;

#[path = "../../plugins/verbs/src/ports.rs"]
pub mod ports;
#[path = "../../plugins/verbs/src/address.rs"]
pub mod verbs_address;

#[path = "../../plugins/shm/src/bulk/mod.rs"]
pub mod bulk;
#[path = "../../plugins/shm/src/clock.rs"]
pub mod clock;
#[path = "../../plugins/shm/src/cpu.rs"]
pub mod cpu;
#[path = "../../plugins/shm/src/layout.rs"]
pub mod layout;
#[path = "../../plugins/shm/src/link.rs"]
pub mod link;
#[path = "../../plugins/shm/src/meeting.rs"]
pub mod meeting;
#[path = "../../plugins/shm/src/parking.rs"]
pub mod parking;
#[path = "../../plugins/shm/src/ring/mod.rs"]
pub mod ring;
#[path = "../../plugins/shm/src/segment.rs"]
pub mod segment;
#[path = "../../plugins/shm/src/socket.rs"]
pub mod socket;
#[path = "../../plugins/shm/src/transport.rs"]
pub mod transport;

/// The `shm` plugin, with kernel copies off: a record must not choose what another process reads.
pub struct Shm {
    pub host: Host,
    pub single_copy_denied: Option<&'static str>,
    pub method: Option<bulk::method::Method>,
    pub mapped_bytes: Counter,
    pub pipelined_bytes: Counter,
    pub single_copy_bytes: Counter,
    pub allocations: sharing::Allocations,
}

impl Plugin for Shm {
    fn open(host: Host) -> memlane_plugin_api::Result<Self> {
        Ok(Self {
            single_copy_denied: Some("it is off"),
            method: bulk::method::Method::from_setting("pipeline"),
            mapped_bytes: host.counter("mapped"),
            pipelined_bytes: host.counter("pipelined"),
            single_copy_bytes: host.counter("single_copy"),
            allocations: sharing::Allocations,
            host,
        })
    }
}

impl Shm {
    pub fn limitation(&self) -> Option<String> {
        None
    }
}

pub use sharing as backing;

/// A real handle names a file of another process. This one names new memory of 1 to 16 pages.
pub mod sharing {
    use zerocopy::{FromBytes, Immutable, IntoBytes};

    use super::segment::Mapping;

    #[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Handle(u64);

    #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Window {
        pub handle: Handle,
        pub base: u64,
    }

    impl Handle {
        pub fn open(&self) -> memlane_plugin_api::Result<Mapping> {
            let length = (self.0 as usize % 16 + 1) * rustix::param::page_size();
            Ok(Mapping::create("window", length)?.0)
        }
    }

    pub struct Allocations;

    impl Allocations {
        pub fn sweep(&self) {}

        pub fn holding(&self, _address: u64, _length: u64) -> Option<Window> {
            None
        }
    }
}
