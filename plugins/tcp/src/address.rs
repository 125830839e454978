//! What a worker tells its peers. An address comes from outside, so decoding checks all of it.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use memlane_plugin_api::{Error, Result, Status};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use siphasher::sip::SipHasher13;

use crate::handshake::Secret;

/// The version of addresses, keys, the handshake and frames.
pub const VERSION: u8 = 1;
/// More would not fit in a transport address.
pub const MAX_LISTENERS: usize = 48;

/// Where a process runs. A part that cannot be read is zero, and then matches nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Identity {
    pub boot: u128,
    pub network: u64,
    pub pid_namespace: u64,
    pub pid: u32,
}

impl Identity {
    pub const LENGTH: usize = 36;

    pub fn own() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let inode = |path| fs::metadata(path).map_or(0, |file| file.ino());
        Self {
            boot: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
            network: inode("/proc/thread-self/ns/net"),
            pid_namespace: inode("/proc/self/ns/pid"),
            pid: std::process::id(),
        }
    }

    fn same_node(&self, peer: &Self) -> bool {
        self.boot != 0 && self.boot == peer.boot
    }

    pub fn same_network(&self, peer: &Self) -> bool {
        self.same_node(peer) && self.network != 0 && self.network == peer.network
    }

    /// Whether the peer is known to be behind another loopback interface.
    pub fn other_network(&self, peer: &Self) -> bool {
        let differ = |a: u128, b: u128| a != 0 && b != 0 && a != b;
        differ(self.boot, peer.boot) || differ(self.network.into(), peer.network.into())
    }

    /// A descriptor that becomes readable when the peer's process ends, if this side can see that
    /// process. Its sockets do not tell: a forked child may keep them open.
    pub fn watch(&self, peer: &Self) -> rustix::io::Result<Option<OwnedFd>> {
        let visible = self.same_node(peer)
            && self.pid_namespace != 0
            && self.pid_namespace == peer.pid_namespace
            && self.pid != peer.pid;
        (i32::try_from(peer.pid).ok().and_then(Pid::from_raw))
            .filter(|_| visible)
            .map(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .transpose()
    }

    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.boot.to_le_bytes());
        bytes.extend(self.network.to_le_bytes());
        bytes.extend(self.pid_namespace.to_le_bytes());
        bytes.extend(self.pid.to_le_bytes());
    }

    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self {
            boot: u128::from_le_bytes(take(bytes)?),
            network: u64::from_le_bytes(take(bytes)?),
            pid_namespace: u64::from_le_bytes(take(bytes)?),
            pid: u32::from_le_bytes(take(bytes)?),
        })
    }
}

/// Removes the first `N` bytes.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub secret: Secret,
    pub identity: Identity,
    pub listeners: Vec<SocketAddr>,
}

/// Keeps a damaged address from sending this side to some other host.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    (SipHasher13::new().hash(bytes) as u32).to_le_bytes()
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.secret.0);
        self.identity.encode(&mut bytes);
        for listener in &self.listeners {
            bytes.extend(match listener.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
            bytes.extend(listener.port().to_le_bytes());
        }
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if let Some(version) = bytes.first().filter(|&&version| version != VERSION) {
            return Err(Error::new(
                Status::UNREACHABLE,
                format!(
                    "the peer's tcp address has version {version}, and this side has {VERSION}"
                ),
            ));
        }
        Self::parse(bytes).ok_or_else(|| {
            Error::new(
                Status::INVALID,
                "the peer's tcp address is truncated or corrupt",
            )
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (body, sum) = bytes.split_last_chunk()?;
        let bytes = &mut body.get(1..).filter(|_| checksum(body) == *sum)?;
        let mut address = Self {
            secret: Secret(take(bytes)?),
            identity: Identity::decode(bytes)?,
            listeners: Vec::new(),
        };
        while !bytes.is_empty() {
            let ip = Ipv6Addr::from(take::<16>(bytes)?).to_canonical();
            let port = u16::from_le_bytes(take(bytes)?);
            address.listeners.push(SocketAddr::new(ip, port));
        }
        (address.listeners.len() <= MAX_LISTENERS).then_some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_truncation_and_flipped_byte_is_refused() {
        let address = Address {
            secret: Secret([7; 16]),
            identity: Identity::own(),
            listeners: ["127.0.0.1:1", "[::1]:2"]
                .map(|at| at.parse().unwrap())
                .into(),
        };
        let bytes = address.encode();
        assert_eq!(Address::decode(&bytes).unwrap(), address);
        for at in 0..bytes.len() {
            assert!(Address::decode(&bytes[..at]).is_err());
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            assert!(Address::decode(&damaged).is_err());
        }
    }
}
