//! What a worker tells its peers about one port. An address comes from outside, so decoding checks
//! all of it.

use std::fs;
use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use memlane_plugin_api::{Error, Result, Status};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use siphasher::sip::SipHasher13;
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ports::Kind;

/// The version of addresses, keys, datagrams and notices.
pub const VERSION: u8 = 4;

/// Where a process runs. A part that cannot be read is zero, and then matches nothing.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Process {
    boot: U128,
    namespace: U64,
    pid: U32,
    /// The network namespace of the transport's `Presence`.
    network: U64,
}

impl Process {
    pub fn own(network: u64) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            boot: u128::from_str_radix(&boot.trim().replace('-', ""), 16)
                .unwrap_or(0)
                .into(),
            namespace: fs::metadata("/proc/self/ns/pid")
                .map_or(0, |file| file.ino())
                .into(),
            pid: std::process::id().into(),
            network: network.into(),
        }
    }

    pub fn shares_network_with(&self, peer: &Self) -> bool {
        self.boot != 0
            && self.network != 0
            && (self.boot, self.network) == (peer.boot, peer.network)
    }

    /// A descriptor that becomes readable when the peer ends, if this side can see its process.
    pub fn watch(&self, peer: &Self) -> rustix::io::Result<Option<OwnedFd>> {
        let visible = self.boot != 0
            && self.namespace != 0
            && (self.boot, self.namespace) == (peer.boot, peer.namespace)
            && self.pid != peer.pid;
        (i32::try_from(peer.pid.get()).ok().and_then(Pid::from_raw))
            .filter(|_| visible)
            .map(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .transpose()
    }
}

/// Where a transport takes datagrams.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Mailbox {
    /// A random number that names the transport.
    pub tag: U64,
    pub queue_pair: U32,
    /// The queue pair of its `Responder`.
    pub responder: U32,
    pub lid: U16,
    pub partition: U16,
    /// Non-zero if InfiniBand packets to it need a global header.
    pub global: u8,
    /// Its `mlx5::Features`, and the port's MTU.
    pub features: u8,
    pub mtu: u8,
    pub process: Process,
}

#[derive(Clone)]
pub struct Address {
    pub secret: [u8; 16],
    pub mailbox: Mailbox,
    pub gids: Vec<(Ipv6Addr, Kind)>,
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (SipHasher13::new().hash(bytes) as u32).to_le_bytes()
}

impl Address {
    /// What its responder knows the transport by. It shows that the asker has the address.
    pub fn name(&self) -> u64 {
        SipHasher13::new_with_key(&self.secret).hash(b"responder")
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&[VERSION], &self.secret[..], self.mailbox.as_bytes()].concat();
        for &(gid, kind) in &self.gids {
            bytes.push(kind as u8);
            bytes.extend(gid.octets());
        }
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if let Some(version) = bytes.first().filter(|&&version| version != VERSION) {
            let message = format!(
                "the peer's verbs address has version {version}, and this side has {VERSION}"
            );
            return Err(Error::new(Status::UNREACHABLE, message));
        }
        Self::parse(bytes).ok_or_else(|| {
            Error::new(
                Status::INVALID,
                "the peer's verbs address is truncated or corrupt",
            )
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (body, sum) = bytes.split_last_chunk()?;
        let (&secret, rest) = body
            .get(1..)
            .filter(|_| checksum(body) == *sum)?
            .split_first_chunk()?;
        let (mailbox, rest) = Mailbox::read_from_prefix(rest).ok()?;
        let gid = |entry: &[u8]| {
            let mut kinds = [Kind::InfiniBand, Kind::RoceV1, Kind::RoceV2].into_iter();
            let value: [u8; 16] = entry[1..].try_into().ok()?;
            Some((value.into(), kinds.find(|&kind| kind as u8 == entry[0])?))
        };
        Some(Self {
            secret,
            mailbox,
            gids: rest.chunks(17).map(gid).collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn every_truncation_and_flipped_byte_is_refused() {
        let gids = vec![(Ipv6Addr::LOCALHOST, Kind::RoceV2)];
        let bytes = Address {
            secret: [7; 16],
            mailbox: Mailbox::new_zeroed(),
            gids,
        }
        .encode();
        assert_eq!(Address::decode(&bytes).unwrap().encode(), bytes);
        for at in 0..bytes.len() {
            assert!(Address::decode(&bytes[..at]).is_err());
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            assert!(Address::decode(&damaged).is_err());
        }
    }
}
