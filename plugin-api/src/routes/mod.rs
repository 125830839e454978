//! Where the kernel would send a packet. Asking sends none.

pub mod netlink;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use self::netlink::{Netlink, attribute, octets, push_attribute, word};
use crate::{Error, Result};

/// How a route leaves this node.
#[derive(Clone, Copy, PartialEq)]
pub enum Egress {
    /// By the interface with this index.
    Device(u32),
    /// By one of several, which the kernel picks for each connection.
    Multipath,
    /// It does not.
    Local,
}

pub trait Routes {
    /// The address that an unbound socket would send from, if it has a route.
    fn source(&mut self, target: IpAddr) -> Option<IpAddr>;

    /// The route of a socket that is bound to `source`, and perhaps to a device.
    fn egress(&mut self, target: IpAddr, source: IpAddr, device: Option<u32>) -> Option<Egress>;
}

/// The routes and rules of the calling thread's network namespace.
#[derive(Default)]
pub struct Kernel(Option<rustix::io::Result<Netlink>>);

impl Kernel {
    /// Fails if routes were missed because the kernel could not be asked.
    pub fn check(&self) -> Result<()> {
        match self.0 {
            Some(Err(error)) => Err(Error::system("look up a route", error)),
            _ => Ok(()),
        }
    }

    fn look_up(
        &mut self,
        target: IpAddr,
        source: Option<IpAddr>,
        device: Option<u32>,
    ) -> Option<Egress> {
        /// Asks for the table's entry. Otherwise IPv4 takes any target to be on a given device's link.
        const RTM_F_FIB_MATCH: u32 = 0x2000;
        let (family, bits) = match target {
            IpAddr::V4(_) => (libc::AF_INET, 32),
            IpAddr::V6(_) => (libc::AF_INET6, 128),
        };
        // A `struct rtmsg`.
        let mut request = vec![
            family as u8,
            bits,
            source.map_or(0, |_| bits),
            0,
            0,
            0,
            0,
            0,
        ];
        request.extend(RTM_F_FIB_MATCH.to_ne_bytes());
        let fixed = request.len();
        push_attribute(&mut request, libc::RTA_DST, &octets(target));
        if let Some(source) = source {
            push_attribute(&mut request, libc::RTA_SRC, &octets(source));
        }
        if let Some(device) = device {
            push_attribute(&mut request, libc::RTA_OIF, &device.to_ne_bytes());
        }
        let mut egress = None;
        let netlink = self.0.get_or_insert_with(Netlink::open).as_mut().ok()?;
        let answered = netlink.get(libc::RTM_GETROUTE, &request, |route| {
            let device = (route.get(fixed..)).and_then(|rest| attribute(rest, libc::RTA_OIF));
            egress = match (route.get(7), device) {
                (Some(&libc::RTN_LOCAL), _) => Some(Egress::Local),
                (Some(&libc::RTN_UNICAST), Some(index)) => Some(Egress::Device(word(index, 0))),
                (Some(&libc::RTN_UNICAST), None) => Some(Egress::Multipath),
                _ => None,
            };
        });
        answered.ok().and(egress)
    }
}

impl Routes for Kernel {
    fn source(&mut self, target: IpAddr) -> Option<IpAddr> {
        let any: IpAddr = match target {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(SocketAddr::new(target, 1)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    }

    fn egress(&mut self, target: IpAddr, source: IpAddr, device: Option<u32>) -> Option<Egress> {
        let egress = self.look_up(target, Some(source), device);
        match (egress, device) {
            // An IPv6 look-up keeps to the device, as a bound socket does, only without a source.
            (Some(Egress::Device(found)), Some(wanted)) if found != wanted => {
                self.look_up(target, None, device)
            }
            _ => egress,
        }
    }
}
