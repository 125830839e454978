//! The addresses of this network namespace.

use std::ffi::CStr;
use std::net::IpAddr;
use std::{fmt, fs, io, ptr};

use memlane_plugin_api::{Error, Result};

use crate::settings::Settings;

/// One address of one interface.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix: u32,
    /// The interface's index for a link-local address, and otherwise zero.
    pub scope: u32,
    pub up: bool,
    pub allowed: bool,
}

impl Interface {
    pub fn usable(&self) -> bool {
        self.up && self.allowed
    }

    pub fn on_subnet(&self, ip: IpAddr) -> bool {
        let shared = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix
    }

    /// Megabits per second of a physical link. Bridges and other virtual links claim speeds that
    /// say nothing about the way to another node, so they count as zero.
    pub fn speed(&self) -> u32 {
        let folder = format!("/sys/class/net/{}", self.name);
        let has = |entry| fs::exists(format!("{folder}/{entry}")).unwrap_or(false);
        if !has("device") && !has("bonding") {
            return 0;
        }
        let speed = fs::read_to_string(format!("{folder}/speed")).unwrap_or_default();
        speed.trim().parse().unwrap_or(1)
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match (self.up, self.allowed) {
            (true, true) => "",
            (false, _) => " (down)",
            (true, false) => " (not in MEMLANE_NET_DEVICES)",
        };
        write!(
            formatter,
            "{} {}/{}{state}",
            self.name, self.ip, self.prefix
        )
    }
}

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Every address, usable or not.
pub fn list(settings: &Settings) -> Result<Vec<Interface>> {
    let mut first = ptr::null_mut();
    // SAFETY: `first` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        let error = io::Error::last_os_error();
        return Err(Error::system("list the network interfaces", error));
    }
    let mut interfaces = Vec::new();
    // SAFETY: the list and all that it points to are valid until they are freed at the end. The
    // family of an address says which struct it is, and its mask is of the same kind.
    unsafe {
        let mut next = first;
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            if entry.ifa_addr.is_null() || entry.ifa_netmask.is_null() {
                continue;
            }
            let (ip, prefix, scope) = match i32::from((*entry.ifa_addr).sa_family) {
                libc::AF_INET => {
                    let [ip, mask] = [entry.ifa_addr, entry.ifa_netmask]
                        .map(|at| at.cast::<libc::sockaddr_in>().read_unaligned().sin_addr);
                    (ip.s_addr.to_ne_bytes().into(), mask.s_addr.count_ones(), 0)
                }
                libc::AF_INET6 => {
                    let [ip, mask] = [entry.ifa_addr, entry.ifa_netmask]
                        .map(|at| at.cast::<libc::sockaddr_in6>().read_unaligned());
                    let prefix = u128::from_ne_bytes(mask.sin6_addr.s6_addr).count_ones();
                    (ip.sin6_addr.s6_addr.into(), prefix, ip.sin6_scope_id)
                }
                _ => continue,
            };
            let name = CStr::from_ptr(entry.ifa_name)
                .to_string_lossy()
                .into_owned();
            let up = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
            interfaces.push(Interface {
                allowed: settings.devices.is_empty() || settings.devices.contains(&name),
                up: entry.ifa_flags & up == up,
                name,
                ip,
                prefix,
                scope,
            });
        }
        libc::freeifaddrs(first);
    }
    Ok(interfaces)
}

/// The addresses worth giving to peers: one for loopback, and link-local ones only for interfaces
/// that have no other.
pub fn advertised(interfaces: &[Interface]) -> Vec<&Interface> {
    let mut chosen: Vec<&Interface> = Vec::new();
    for interface in interfaces.iter().filter(|interface| interface.usable()) {
        let redundant = if interface.ip.is_loopback() {
            chosen.iter().any(|other| other.ip.is_loopback())
        } else {
            is_link_local(interface.ip)
                && (interfaces.iter())
                    .any(|other| other.name == interface.name && !is_link_local(other.ip))
        };
        if !redundant {
            chosen.push(interface);
        }
    }
    chosen.sort_by_key(|interface| is_link_local(interface.ip));
    chosen
}
