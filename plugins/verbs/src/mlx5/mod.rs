//! What only ConnectX NICs can do. Each feature is off unless `verbs.mlx5` asks for it, the NIC
//! says that it has it, and it passes the self-test on the port.
//!
//! With `direct`, the plugin writes work requests and reads completions in the NIC's own rings.
//! `dc` and `tags` build on that. Datagrams stay with the library.

mod barrier;
pub mod completion_ring;
pub mod dynamic;
#[cfg(test)]
mod encoding_tests;
pub mod receive_ring;
pub mod send_ring;
pub mod tag_header;
pub mod tag_list;
pub mod tags;
mod wqe;

use std::fmt;
use std::sync::Arc;

use memlane_plugin_api::{Error, Result, Status};

use crate::nic::Device;
use crate::ports::Port;
use crate::sys::commands::{HAS_FEW_STRIDES, HAS_RENDEZVOUS};
use crate::sys::*;
use completion_ring::CompletionRing;
use dynamic::Dynamic;
use receive_ring::ReceiveRing;
use send_ring::Registers;
use tags::Tags;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Features: u8 {
        const DIRECT = 1;
        const TAGS = 2;
        const DC = 4;
        const MEMORY = 8;
    }
}

impl fmt::Display for Features {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .iter_names()
            .map(|(name, _)| name.to_lowercase())
            .collect();
        formatter.write_str(&names.join(","))
    }
}

impl Features {
    pub fn parse(names: &[String]) -> Result<Self> {
        let parse = |name: &String| {
            Self::from_name(&name.trim().to_uppercase()).ok_or_else(|| {
                let message = format!(
                    "MEMLANE_VERBS_MLX5 names `{name}`; choose from {}",
                    Self::all()
                );
                Error::new(Status::BAD_SETTING, message)
            })
        };
        names.iter().map(parse).collect()
    }

    /// These, and what they build on.
    pub fn with_foundation(self) -> Self {
        if self.intersects(Self::DC | Self::TAGS) {
            self | Self::DIRECT
        } else {
            self
        }
    }

    /// Asks the NIC whether it has this one feature.
    pub fn query(self, device: &Arc<Device>, port: &Port) -> Result<()> {
        device.check_connectx()?;
        let lack = match self {
            Self::DC => return device.check_dynamic(),
            Self::MEMORY if device.nic_memory == 0 => "the NIC has no memory of its own",
            Self::MEMORY if device.limits.atomic_cap == IBV_ATOMIC_NONE => "the NIC has no atomics",
            Self::TAGS if port.ethernet => "NICs match tags only on InfiniBand",
            Self::TAGS if !tags::suffice(&device.tag_limits) => "the NIC does not match tags",
            Self::TAGS if device.port(port.number)?.active_mtu < IBV_MTU_1024 => {
                "the port's MTU is below 1024"
            }
            Self::TAGS => match device.capabilities()? {
                answer if answer.get(HAS_RENDEZVOUS) == 0 => {
                    "the NIC does not carry out rendezvous"
                }
                answer if answer.get(HAS_FEW_STRIDES) == 0 => {
                    "the firmware has no multi-packet receives"
                }
                _ => return Ok(()),
            },
            _ => return Ok(()),
        };
        Err(Error::new(Status::UNSUPPORTED, lack))
    }
}

/// What a transport holds once it posts and polls directly. Queue pairs come first, so that they
/// are destroyed before their queues.
pub struct Mlx5 {
    pub dynamic: Option<Dynamic>,
    pub tags: Option<Tags>,
    /// The shared receive queue's. It is not used if tags are matched.
    pub receives: ReceiveRing,
    /// The buffer of each of its entries.
    pub posted: Box<[u32]>,
    pub ring: CompletionRing,
    pub registers: Registers,
}
