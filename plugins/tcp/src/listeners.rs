//! The listening sockets of a transport, which all have one port.
//!
//! Without `net_devices`, one socket listens everywhere. With it, each allowed address has two. One
//! is bound to the address's device, so that its connections leave by that device whatever the
//! routing table prefers. The other takes what arrives by another device, as under asymmetric routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use memlane_plugin_api::{Error, Result, Status};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::fork::Socket;
use crate::interfaces::{Interface, is_link_local};
use crate::settings::Settings;
use crate::socket;

/// With more allowed addresses than this, each device has one socket, to spare descriptors.
const FEW: usize = 16;
/// How many ports the kernel may pick, if each turns out to be taken on a later address.
const PICKS: usize = 64;

pub struct Listener {
    pub socket: Socket,
    /// Its connections may leave by an interface that is not allowed.
    pub may_stray: bool,
}

pub struct Listeners {
    pub sockets: Vec<Listener>,
    pub ips: Vec<IpAddr>,
    pub port: u16,
}

impl Listeners {
    /// Listens on the given interfaces only, on a port of the configured range.
    pub fn open(interfaces: &[&Interface], settings: &Settings) -> Result<Self> {
        let (first, last) = (*settings.ports.start(), settings.ports.end());
        let picks = std::iter::repeat_n(0, if first == 0 { PICKS } else { 0 });
        let mut error = Errno::ADDRINUSE;
        for port in settings.ports.clone().chain(picks) {
            let mut listeners = Self {
                sockets: Vec::new(),
                ips: Vec::new(),
                port,
            };
            error = match listeners.cover(interfaces, settings) {
                Ok(()) if listeners.sockets.is_empty() => Errno::ADDRNOTAVAIL,
                Ok(()) => return Ok(listeners),
                Err(error) => error,
            };
            if error != Errno::ADDRINUSE {
                break;
            }
        }
        if error == Errno::ADDRINUSE && first != 0 {
            let message = format!(
                "every port of MEMLANE_TCP_PORT_RANGE={first}-{last} is in use; each worker needs one"
            );
            return Err(Error::new(Status::LIMIT, message));
        }
        Err(Error::system("listen for tcp connections", error))
    }

    fn cover(&mut self, interfaces: &[&Interface], settings: &Settings) -> rustix::io::Result<()> {
        if settings.devices.is_empty() {
            self.listen_everywhere(None, settings)?;
        } else if interfaces.len() <= FEW || !self.listen_on_devices(interfaces, settings)? {
            return (interfaces.iter())
                .try_for_each(|interface| self.listen_on(interface, settings));
        }
        self.ips.extend(interfaces.iter().map(|known| known.ip));
        Ok(())
    }

    /// False if this process may not bind sockets to devices.
    fn listen_on_devices(
        &mut self,
        interfaces: &[&Interface],
        settings: &Settings,
    ) -> rustix::io::Result<bool> {
        let mut names: Vec<_> = interfaces.iter().map(|known| &known.name).collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            match self.listen_everywhere(Some(name), settings) {
                Err(Errno::PERM) => return Ok(false),
                result => result?,
            }
        }
        Ok(true)
    }

    fn listen_everywhere(
        &mut self,
        device: Option<&str>,
        settings: &Settings,
    ) -> rustix::io::Result<()> {
        let mut listen = |any: IpAddr| self.listen((any, 0).into(), device, false, settings);
        let socket = listen(Ipv6Addr::UNSPECIFIED.into())
            .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))?;
        self.sockets.push(Listener {
            socket,
            may_stray: false,
        });
        Ok(())
    }

    fn listen_on(&mut self, interface: &Interface, settings: &Settings) -> rustix::io::Result<()> {
        let ip = interface.ip;
        let at = match ip {
            IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, interface.index).into(),
            ip => SocketAddr::new(ip, 0),
        };
        // The scope binds a link-local address to its device. Others may be on several devices.
        let may_stray = !ip.is_loopback() && !is_link_local(ip);
        if may_stray && self.ips.contains(&ip) {
            return Ok(());
        }
        let socket = match self.listen(at, None, false, settings) {
            // An IPv6 address that is still being checked for duplicates.
            Err(Errno::ADDRNOTAVAIL) => return Ok(()),
            result => result?,
        };
        if may_stray {
            // The port is shared only from here on, so it was free, and no other worker can join.
            sockopt::set_socket_reuseport(&socket, true)?;
            match self.listen(at, Some(&interface.name), true, settings) {
                Ok(socket) => self.sockets.push(Listener {
                    socket,
                    may_stray: false,
                }),
                Err(Errno::PERM) => {}
                Err(error) => return Err(error),
            }
            sockopt::set_socket_reuseport(&socket, false)?;
        }
        self.sockets.push(Listener { socket, may_stray });
        self.ips.push(ip);
        Ok(())
    }

    /// The first socket fixes the port, if that was left to the kernel.
    fn listen(
        &mut self,
        mut at: SocketAddr,
        device: Option<&str>,
        shares_port: bool,
        settings: &Settings,
    ) -> rustix::io::Result<Socket> {
        at.set_port(self.port);
        let socket = socket::new(at)?;
        if at.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        if let Some(device) = device {
            socket::bind_to_device(&socket, device)?;
        }
        sockopt::set_socket_reuseaddr(&socket, *settings.ports.start() != 0)?;
        sockopt::set_socket_reuseport(&socket, shares_port)?;
        socket::configure(&socket, settings.peer_timeout)?;
        net::bind(&socket, &at)?;
        net::listen(&socket, i32::MAX)?;
        self.port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok(socket)
    }
}
