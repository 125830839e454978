//! The way from this port to another: its GIDs, partition, service level and traffic class.

use std::net::Ipv6Addr;

use memlane_plugin_api::{Error, Result, Status};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::Address;
use crate::gids;
use crate::ports::{Gid, Kind, Port};
use crate::settings::Settings;
use crate::sys::*;

/// What the receiver of a first datagram needs in order to answer it.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Origin {
    pub queue_pair: U32,
    lid: U16,
    global: u8,
    gid_kind: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(Clone)]
pub struct Paths {
    pub name: String,
    pub port: u8,
    pub attributes: ibv_port_attr,
    /// The best first; at least one.
    pub gids: Vec<Gid>,
    pub partition: u16,
    pub partition_index: u16,
    /// The user has named the GID.
    is_named: bool,
    service_level: u8,
    traffic_class: u8,
}

impl Paths {
    pub fn new(port: &Port, attributes: ibv_port_attr, settings: &Settings) -> Result<Self> {
        let name = port.name();
        let lacks = |what: &str| {
            let message = format!("{name} has no {what}; see `memlane info`");
            Error::new(Status::BAD_SETTING, message)
        };
        let gids = gids::offered(port, settings);
        if gids.is_empty() {
            return Err(match settings.gid_index {
                Some(_) => lacks("GID at MEMLANE_VERBS_GID_INDEX"),
                None => Error::new(
                    Status::UNREACHABLE,
                    format!("{name} has no GID in this network namespace"),
                ),
            });
        }
        let (partition, partition_index) = (port.partition(settings.partition_key))
            .ok_or_else(|| lacks("partition key that matches MEMLANE_VERBS_PARTITION_KEY"))?;
        Ok(Self {
            name,
            port: port.number,
            attributes,
            gids,
            partition,
            partition_index,
            is_named: settings.gid_index.is_some(),
            service_level: settings.service_level,
            traffic_class: settings.traffic_class.unwrap_or(port.traffic_class),
        })
    }

    /// Non-zero if InfiniBand packets to this port need a global header.
    pub fn global(&self) -> u8 {
        self.attributes.flags & IBV_QPF_GRH_REQUIRED
    }

    pub fn to(&self, peer: &Address) -> Result<ibv_ah_attr> {
        let unreachable = |cause| Error::new(Status::UNREACHABLE, format!("{} {cause}", self.name));
        let (ours, theirs) = (self.partition, peer.mailbox.partition.get());
        if (ours ^ theirs) & !Port::FULL_MEMBER != 0 {
            return Err(unreachable(format!(
                "is in partition {ours:#x}, and the peer in {theirs:#x}; set MEMLANE_VERBS_PARTITION_KEY"
            )));
        }
        if (ours | theirs) & Port::FULL_MEMBER == 0 {
            return Err(unreachable(format!(
                "and the peer are both limited members of partition {ours:#x}, which cannot talk to each other"
            )));
        }
        let chosen = gids::choose(&self.gids, &peer.gids, self.is_named, gids::has_route);
        let (gid, peer_gid) = chosen.ok_or_else(|| {
            let theirs = peer.gids.iter().map(|gid| gid.0.to_canonical().to_string());
            unreachable(format!(
                "has no GID with a subnet or route that leads to {}; if one does, set MEMLANE_VERBS_GID_INDEX",
                Vec::from_iter(theirs).join(" or ")
            ))
        })?;
        Ok(self.path(gid, peer_gid, peer.mailbox.lid.get(), peer.mailbox.global))
    }

    pub fn to_itself(&self) -> ibv_ah_attr {
        self.path(&self.gids[0], self.gids[0].value, self.attributes.lid, 0)
    }

    /// None if the datagram was not meant for one of this port's GIDs.
    pub fn back_to(&self, origin: &Origin) -> Option<ibv_ah_attr> {
        let gid = (self.gids.iter()).find(|gid| {
            gid.value.octets() == origin.destination && gid.kind as u8 == origin.gid_kind
        })?;
        Some(self.path(gid, origin.source.into(), origin.lid.get(), origin.global))
    }

    /// The GID from which a path of this port starts.
    pub fn source(&self, path: &ibv_ah_attr) -> &Gid {
        let mut gids = self.gids.iter();
        (gids.find(|gid| gid.index == path.sgid_index)).unwrap_or(&self.gids[0])
    }

    pub fn origin(&self, path: &ibv_ah_attr, queue_pair: u32) -> Origin {
        let gid = self.source(path);
        Origin {
            queue_pair: queue_pair.into(),
            lid: self.attributes.lid.into(),
            global: self.global(),
            gid_kind: gid.kind as u8,
            source: gid.value.octets(),
            destination: path.dgid,
        }
    }

    fn path(&self, gid: &Gid, peer: Ipv6Addr, dlid: u16, global: u8) -> ibv_ah_attr {
        let global = gid.kind != Kind::InfiniBand || self.is_named || global | self.global() != 0;
        ibv_ah_attr {
            dgid: peer.octets(),
            sgid_index: gid.index,
            hop_limit: 255,
            traffic_class: self.traffic_class,
            dlid,
            sl: self.service_level,
            is_global: global.into(),
            port_num: self.port,
            ..ibv_ah_attr::ZERO
        }
    }
}

/// Tells one port's paths apart.
pub type PathName = ([u8; 16], u16, u8, u8);

pub fn name_of(path: &ibv_ah_attr) -> PathName {
    (path.dgid, path.dlid, path.sgid_index, path.is_global)
}
