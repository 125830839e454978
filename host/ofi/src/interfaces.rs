//! The IP addresses that a directory may listen on, and that a look-up may leave from.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use if_addrs::{IfAddr, Interface};
use memlane::Context;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

pub struct Interfaces {
    /// IPv4 first, and without loopback, since the Unix socket reaches as far as that does.
    pub allowed: Vec<Interface>,
    /// `net_devices` names some interface. If it names only RDMA devices, all are allowed.
    pub is_limited: bool,
    own: Vec<IpAddr>,
}

/// The value of a setting. Empty if there is none of that name.
pub fn setting(context: &Context, name: &str) -> String {
    let mut settings = context.settings().into_iter();
    (settings.find(|setting| setting.name == name)).map_or(String::new(), |setting| setting.value)
}

/// The interface itself, for an alias label such as `eth0:1`.
fn device_name(interface: &Interface) -> &str {
    interface.name.split(':').next().unwrap_or_default()
}

/// A TCP socket for addresses of this one's family.
pub fn socket_for(ip: IpAddr) -> io::Result<OwnedFd> {
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    Ok(socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Makes a socket use only this interface, whatever the routing table prefers. False if that is not
/// allowed: before Linux 5.7 it takes a privilege, and only the socket's address steers.
pub fn bind_to_device(socket: &OwnedFd, interface: &Interface) -> bool {
    let (name, option) = (device_name(interface), libc::SO_BINDTODEVICE);
    // SAFETY: the name has this length.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            name.as_ptr().cast(),
            name.len() as _,
        ) == 0
    }
}

pub fn is_on_subnet(interface: &Interface, ip: IpAddr) -> bool {
    match (&interface.addr, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
        _ => false,
    }
}

impl Interfaces {
    /// `devices` is the value of `net_devices`.
    pub fn list(devices: &str) -> io::Result<Self> {
        let mut allowed = if_addrs::get_if_addrs()?;
        let own = allowed.iter().map(Interface::ip).collect();
        let is_listed = |name: &str| devices.split(',').any(|device| device == name);
        let is_named = |one: &Interface| is_listed(&one.name) || is_listed(device_name(one));
        let is_limited = is_listed("lo") || allowed.iter().any(is_named);
        allowed.retain(|one| {
            (!is_limited || is_named(one)) && !one.is_loopback() && !one.is_link_local()
        });
        allowed.sort_by_key(|one| (!one.is_oper_up(), one.ip().is_ipv6()));
        Ok(Self {
            allowed,
            is_limited,
            own,
        })
    }

    /// Whether any interface has this address, allowed or not.
    pub fn has(&self, ip: IpAddr) -> bool {
        self.own.contains(&ip)
    }
}
