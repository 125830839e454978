//! The machine's RDMA ports as sysfs describes them. Reading them opens no device.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fmt, fs, ptr};

/// How a GID's packets travel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    InfiniBand = 1,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Debug)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub kind: Kind,
    /// The network interface of a RoCE GID.
    pub interface: String,
    /// How many leading bits of `value` name its subnet.
    pub prefix: u32,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub model: String,
    pub active: bool,
    pub ethernet: bool,
    pub gigabits: f64,
    pub pci_address: String,
    pub gids: Vec<Gid>,
    /// Each partition key with its index.
    pub partitions: Vec<(u16, u16)>,
    /// What the site has set up for RoCE on it, or zero.
    pub traffic_class: u8,
}

impl Port {
    /// In a partition key: the port may also talk to limited members.
    pub const FULL_MEMBER: u16 = 0x8000;

    /// The key and index of the `wanted` partition, or else of any, as a full member if it can be.
    /// On shared fabrics the first entry is often a limited key for management.
    pub fn partition(&self, wanted: Option<u16>) -> Option<(u16, u16)> {
        let is_wanted = |key: u16| wanted.is_none_or(|own| (own ^ key) & !Self::FULL_MEMBER == 0);
        let keys = self.partitions.iter().filter(|entry| is_wanted(entry.0));
        (keys.min_by_key(|entry| entry.0 & Self::FULL_MEMBER == 0)).copied()
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = if self.ethernet {
            "Ethernet"
        } else {
            "InfiniBand"
        };
        let state = if self.active { "active" } else { "down" };
        write!(
            formatter,
            "{} {layer}, {} Gb/s, {state}",
            self.name(),
            self.gigabits
        )?;
        match self.pci_address.as_str() {
            "" => Ok(()),
            address => write!(formatter, ", PCI {address}"),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{}] {}", self.index, self.value.to_canonical())?;
        match self.kind {
            Kind::InfiniBand => Ok(()),
            Kind::RoceV1 => write!(formatter, " RoCE v1 on {}", self.interface),
            Kind::RoceV2 => write!(formatter, " RoCE v2 on {}", self.interface),
        }
    }
}

/// An IP address in the form of a GID.
pub fn as_gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// This network namespace's addresses as GIDs, each with the length of its prefix.
pub fn subnets() -> Vec<(Ipv6Addr, u32)> {
    let (mut first, mut found) = (ptr::null_mut(), Vec::new());
    let read = |address: *const libc::sockaddr, family| {
        // SAFETY: the family of an address says which struct it and its mask are.
        unsafe {
            match family {
                libc::AF_INET => Some(as_gid(
                    address
                        .cast::<libc::sockaddr_in>()
                        .read_unaligned()
                        .sin_addr
                        .s_addr
                        .to_ne_bytes()
                        .into(),
                )),
                libc::AF_INET6 => Some(
                    address
                        .cast::<libc::sockaddr_in6>()
                        .read_unaligned()
                        .sin6_addr
                        .s6_addr
                        .into(),
                ),
                _ => None,
            }
        }
    };
    // SAFETY: the list and all that it points to are valid until they are freed.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        let mut next = first;
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            if !entry.ifa_addr.is_null() && !entry.ifa_netmask.is_null() {
                let family = (*entry.ifa_addr).sa_family.into();
                let prefix = read(entry.ifa_netmask, family)
                    .map(|mask| 128 - mask.to_bits().trailing_zeros());
                found.extend(read(entry.ifa_addr, family).zip(prefix));
            }
        }
        libc::freeifaddrs(first);
    }
    found
}

fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The entries of a folder that are named by numbers, in order.
fn numbered<T: std::str::FromStr + Ord>(folder: &Path) -> Vec<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut numbers: Vec<T> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    numbers.sort();
    numbers
}

/// `/sys/class/infiniband`. Like the library, this follows `SYSFS_PATH` unless it is set-user-id.
pub fn class_folder() -> PathBuf {
    let trusted = rustix::process::getuid() == rustix::process::geteuid();
    let root = std::env::var_os("SYSFS_PATH").filter(|_| trusted);
    Path::new(&root.unwrap_or("/sys".into())).join("class/infiniband")
}

/// Every InfiniBand and RoCE port under `class`.
pub fn scan(class: &Path, subnets: &[(Ipv6Addr, u32)]) -> Vec<Port> {
    let mut ports = Vec::new();
    for device in fs::read_dir(class).into_iter().flatten().flatten() {
        // Other types are iWARP and cloud adapters, which connect in other ways.
        if !text(&device.path().join("node_type")).ends_with(" CA") {
            continue;
        }
        let parent = fs::canonicalize(device.path().join("device")).unwrap_or_default();
        let mut ancestors = parent.iter().rev().filter_map(|name| name.to_str());
        let pci_address =
            ancestors.find(|name| name.matches(':').count() == 2 && name.contains('.'));
        for number in numbered::<u8>(&device.path().join("ports")) {
            let folder = device.path().join(format!("ports/{number}"));
            let read = |name: &str| text(&folder.join(name));
            let ethernet = read("link_layer") == "Ethernet";
            let partition = |index: u16| {
                let key =
                    u16::from_str_radix(read(&format!("pkeys/{index}")).strip_prefix("0x")?, 16)
                        .ok()?;
                (key & 0x7fff != 0).then_some((key, index))
            };
            ports.push(Port {
                device: device.file_name().to_string_lossy().into(),
                number,
                model: text(&device.path().join("hca_type")),
                active: read("state").ends_with(" ACTIVE"),
                ethernet,
                gigabits: read("rate")
                    .split(' ')
                    .next()
                    .and_then(|rate| rate.parse().ok())
                    .unwrap_or(10.0),
                pci_address: pci_address.unwrap_or_default().into(),
                traffic_class: (traffic_class(class, &device.path(), number).filter(|_| ethernet))
                    .unwrap_or(0),
                gids: read_gids(&folder, ethernet, subnets),
                partitions: numbered(&folder.join("pkeys"))
                    .into_iter()
                    .filter_map(partition)
                    .collect(),
            });
        }
    }
    ports.sort_by_key(|port| (port.device.len(), port.name()));
    ports
}

/// The class that the driver gives all of a port's traffic, or else the one that `rdma_cm` uses. A
/// fabric is lossless only for that.
fn traffic_class(class: &Path, device: &Path, port: u8) -> Option<u8> {
    let rules = text(&device.join(format!("tc/{port}/traffic_class")));
    let global =
        (rules.lines()).find_map(|line| line.trim().strip_prefix("Global tclass=")?.parse().ok());
    let folder = class.parent()?.parent()?.join("kernel/config/rdma_cm");
    let file = (folder.join(device.file_name()?)).join(format!("ports/{port}/default_roce_tos"));
    global.or_else(|| text(&file).parse().ok())
}

/// The kernel fills a table from the start, so a long hole after a routable GID is taken for its
/// end. Reading all of it would cost milliseconds for each port.
fn read_gids(port: &Path, ethernet: bool, subnets: &[(Ipv6Addr, u32)]) -> Vec<Gid> {
    const LONG_HOLE: u8 = 16;
    let (mut gids, mut routable) = (Vec::<Gid>::new(), false);
    for index in 0..=u8::MAX {
        if let Some(gid) = read_gid(port, index, ethernet, subnets) {
            routable |= !ethernet || !gid.value.is_unicast_link_local();
            gids.push(gid);
        } else if routable
            && gids
                .last()
                .is_some_and(|last| index - last.index > LONG_HOLE)
        {
            break;
        }
    }
    gids
}

/// `None` for a hole in the table, and for a GID of another network namespace.
fn read_gid(port: &Path, index: u8, ethernet: bool, subnets: &[(Ipv6Addr, u32)]) -> Option<Gid> {
    let read = |folder| text(&port.join(format!("{folder}/{index}")));
    let value = read("gids")
        .parse()
        .ok()
        .filter(|value: &Ipv6Addr| value.to_bits() as u64 != 0)?;
    if !ethernet {
        return Some(Gid {
            index,
            value,
            kind: Kind::InfiniBand,
            interface: String::new(),
            prefix: 64,
        });
    }
    let kind = match read("gid_attrs/types").as_str() {
        "RoCE v2" => Kind::RoceV2,
        "IB/RoCE v1" => Kind::RoceV1,
        _ => return None,
    };
    let prefix = match subnets.iter().find(|&&(address, _)| address == value) {
        Some(&(_, prefix)) => prefix,
        None if value.is_unicast_link_local() => 64,
        None => return None,
    };
    Some(Gid {
        index,
        value,
        kind,
        interface: read("gid_attrs/ndevs"),
        prefix,
    })
}
