//! The `verbs` lane: InfiniBand and RoCE through `libibverbs`. Each active port is one device.
//!
//! The host's connections are `channels`, which carry messages as `datagrams` and repeat them. A
//! capped number of them ride on `links`, reliable queue pairs that share one receive queue
//! (`buffers`, `credits`). Only `nic` calls the libraries. `mlx5` has the opt-in paths of ConnectX
//! NICs.

mod address;
mod atomics;
mod batch;
mod buffers;
mod channels;
mod counters;
mod credits;
mod datagrams;
mod fork;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod gids;
mod links;
mod memory;
mod mlx5;
mod nic;
mod paths;
mod poller;
mod ports;
mod presence;
mod report;
mod responder;
mod settings;
mod sys;
mod transport;
mod wire;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use memlane_plugin_api::{Error, Facts, Host, Plugin, Result, Status, export_plugin};
use rustix::rand::{GetRandomFlags, getrandom};

use paths::Paths;
use ports::Port;
use responder::Responder;
use settings::Settings;

/// What the transports of one context share.
pub struct Verbs {
    host: Host,
    settings: Settings,
    ports: Vec<Port>,
    /// For each port, once it has been opened.
    verdicts: Vec<OnceLock<transport::Verdict>>,
    /// With their ports' names.
    responders: Mutex<Vec<(String, Arc<Responder>)>>,
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(|error| Error::system("get random bytes", error))?;
    Ok(bytes)
}

impl Verbs {
    /// The port's, which is started at the first call.
    fn responder(&self, port: &Port, paths: &Paths) -> Result<Arc<Responder>> {
        let mut known = (self.responders.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some((_, responder)) = known.iter().find(|known| known.0 == paths.name) {
            return Ok(responder.clone());
        }
        let responder = Responder::start(&port.device, paths)?;
        known.push((paths.name.clone(), responder.clone()));
        Ok(responder)
    }
}

impl Plugin for Verbs {
    fn open(host: Host) -> Result<Self> {
        let ports = ports::scan(&ports::class_folder(), &ports::subnets());
        if ports.is_empty() {
            return Err(Error::new(
                Status::NOT_FOUND,
                "there is no InfiniBand or RoCE device",
            ));
        }
        Ok(Self {
            settings: Settings::read(&host)?,
            verdicts: vec![OnceLock::new(); ports.len()],
            responders: Mutex::default(),
            ports,
            host,
        })
    }

    fn probe(&self) -> Result<()> {
        nic::DeviceList::new().map(drop)
    }

    fn describe(&self, facts: &mut Facts<'_>) {
        if let Ok(functions) = sys::functions() {
            functions.library.report(sys::Functions::FUNCTIONS, facts);
        }
        for port in &self.ports {
            facts.add("net_device", port.name());
            facts.add("port", port);
            if !port.active {
                let remedy = "check its cable, and on InfiniBand the subnet manager";
                facts.add(
                    "limitation",
                    format_args!("the port {} is down; {remedy}", port.name()),
                );
            }
            let offered = gids::offered(port, &self.settings);
            for gid in &port.gids {
                let role = match offered.iter().position(|other| other.index == gid.index) {
                    Some(0) => ", chosen unless the peer is on another one's subnet",
                    Some(_) => "",
                    None => ", not used",
                };
                facts.add("gid", format_args!("{} {gid}{role}", port.name()));
            }
        }
    }
}

export_plugin! {
    name: "verbs",
    manifest: [
        "lane=verbs",
        "library=libibverbs.so.1",
        "network=/sys/class/infiniband",
        "setting=gid_index text - The GID to use on every port; by default, a RoCE v2 GID on the peer's subnet.",
        "setting=service_level integer 0 The service level, 0 to 15.",
        "setting=traffic_class integer -1 The traffic class, 0 to 255, which on RoCE v2 is four times the DSCP; with -1, the one that is set up for the port.",
        "setting=partition_key text - The partition key, such as 0x8001; by default, the port's first with full membership.",
        "setting=receive_buffers integer 1024 The number of 8 KiB buffers that all peers of a worker share on each port.",
        "setting=connections integer 64 The most reliable connections that a worker keeps on each port. Its other peers get datagrams.",
        "setting=on_demand_paging choice:auto|always|never auto When memory is registered without pinning it; auto is for managed memory and when pinning fails.",
        "setting=connect_timeout duration 300s How long a first contact may get no answer, and a peer on this node without a reliable connection may be stopped. A peer may be busy for any time.",
        "setting=mlx5 list - Features of ConnectX NICs to use, none of which has run on hardware yet: direct, dc, memory, tags.",
        "setting=dc_initiators integer 8 With the feature dc, the number of peers to which a worker can be sending at once on each port.",
    ],
    plugin: Verbs,
    transport: transport::VerbsTransport,
    tag_offload: transport::VerbsTransport,
}
