//! What a worker tells its peers. An address comes from outside, so decoding checks all of it.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use memlane_plugin_api::abi::MAX_TRANSPORT_ADDRESS;
use memlane_plugin_api::{Error, Result, Status};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use siphasher::sip::SipHasher13;

use crate::handshake::Secret;

/// The version of addresses, keys, the handshake and frames.
pub const VERSION: u8 = 2;
/// The most IP addresses in an address, however well they pack.
const MAX_IPS: usize = 4096;
/// What the version, secret, identity, port, flag and checksum leave for them.
const ROOM: usize = MAX_TRANSPORT_ADDRESS - (1 + 16 + Identity::LENGTH + 2 + 1 + 4);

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
    pub port: u16,
    /// The worker has IP addresses for which there was no room.
    pub is_partial: bool,
    pub ips: Vec<IpAddr>,
}

fn push_varint(bytes: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn take_varint(bytes: &mut &[u8]) -> Option<u128> {
    let mut number = 0;
    for shift in (0..128).step_by(7) {
        let [byte] = take(bytes)?;
        number |= u128::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

/// Writes a set of IP addresses in ascending order, each as its distance from the one before. A
/// zero and a count repeat the last distance, so a regular numbering takes a few bytes in all.
fn pack(ips: &[IpAddr]) -> Vec<u8> {
    let bits = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let numbers: BTreeSet<_> = ips.iter().map(bits).chain([0]).collect();
    let pairs = numbers.iter().zip(numbers.iter().skip(1));
    let distances: Vec<_> = pairs.map(|(low, high)| high - low).collect();
    let mut bytes = Vec::new();
    for run in distances.chunk_by(u128::eq) {
        push_varint(&mut bytes, run[0]);
        if run.len() > 1 {
            bytes.push(0);
            push_varint(&mut bytes, run.len() as u128 - 1);
        }
    }
    bytes
}

fn unpack(packed: &[u8]) -> Option<Vec<IpAddr>> {
    let (mut ips, mut bytes, mut number, mut distance) = (Vec::new(), packed, 0_u128, 0);
    while !bytes.is_empty() {
        let count;
        (distance, count) = match take_varint(&mut bytes)? {
            0 => (distance, take_varint(&mut bytes)?),
            distance => (distance, 1),
        };
        if count > (MAX_IPS - ips.len()) as u128 {
            return None;
        }
        for _ in 0..count {
            number = number.checked_add(distance)?;
            ips.push(Ipv6Addr::from_bits(number).to_canonical());
        }
    }
    (pack(&ips) == packed).then_some(ips)
}

/// How many of these, counted from the first, an address has room for.
pub fn how_many_fit(ips: &[IpAddr]) -> usize {
    let (mut fitting, mut too_many) = (0, ips.len().min(MAX_IPS) + 1);
    // A whole regular numbering can pack better than a part of it, so all are tried first.
    let mut count = too_many - 1;
    while count > fitting {
        if pack(&ips[..count]).len() <= ROOM {
            fitting = count;
        } else {
            too_many = count;
        }
        count = fitting.midpoint(too_many);
    }
    fitting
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
        bytes.extend(self.port.to_le_bytes());
        bytes.push(self.is_partial.into());
        bytes.extend(pack(&self.ips));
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
        Some(Self {
            secret: Secret(take(bytes)?),
            identity: Identity::decode(bytes)?,
            port: u16::from_le_bytes(take(bytes)?),
            is_partial: take(bytes).filter(|&[flag]| flag < 2)? == [1],
            ips: unpack(bytes)?,
        })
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
            port: 1,
            is_partial: true,
            ips: ["::1", "10.0.0.1", "10.0.1.1", "10.0.2.1", "127.0.0.1"]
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

    #[test]
    fn hundreds_of_scattered_addresses_fit_and_thousands_of_regular_ones() {
        let scatter = |index: u32| SipHasher13::new().hash(&index.to_le_bytes());
        let v4 = |host: u32| IpAddr::from((10 << 24 | host & 0xff_ffff).to_be_bytes());
        let v6 = |host: u128| IpAddr::from((0xfd00 << 112 | host).to_be_bytes());
        let kinds: [(&dyn Fn(u32) -> IpAddr, usize); 4] = [
            (&|index| v4(index << 8 | 1), MAX_IPS),
            (&|index| v6(u128::from(index) << 64 | 1), MAX_IPS),
            (&|index| v4(scatter(index) as u32), 300),
            (&|index| v6(scatter(index).into()), 100),
        ];
        for (ip, least) in kinds {
            let mut ips: Vec<_> = (0..5000).map(ip).collect();
            ips.truncate(how_many_fit(&ips));
            assert!(ips.len() >= least, "{} of {least}", ips.len());
            ips.sort();
            let address = Address {
                secret: Secret([7; 16]),
                identity: Identity::default(),
                port: 1,
                is_partial: false,
                ips,
            };
            assert!(address.encode().len() <= MAX_TRANSPORT_ADDRESS);
            assert_eq!(Address::decode(&address.encode()).unwrap(), address);
        }
    }
}
