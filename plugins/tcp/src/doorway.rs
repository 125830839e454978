//! The listening side of the handshake. Until a visitor has proved that it knows the secret, it
//! holds one of a fixed number of places, and loses it to the next one that comes.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, LogLevel, Result, Status};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};
use slab::Slab;

use crate::address::{Identity, MAX_LISTENERS};
use crate::fork::Socket;
use crate::handshake::{self, FINISH, HELLO, Nonce, Record, Secret, Verdict};
use crate::interfaces::Interface;
use crate::poller::{Poller, Source};
use crate::settings::Settings;
use crate::{Tcp, socket};

const PLACES: usize = 32;
const PATIENCE: Duration = Duration::from_secs(5);
const ACCEPTS_AT_ONCE: usize = 64;

pub struct Doorway {
    plugin: Arc<Tcp>,
    secret: Secret,
    listeners: Vec<Socket>,
    visitors: Slab<Visitor>,
    /// The visitors that have not said hello, oldest first.
    unproven: VecDeque<(usize, Instant)>,
    /// Given up to tell a peer that there is no descriptor for it.
    spare: Option<OwnedFd>,
    warned: bool,
    /// Connections that have finished the handshake. They are still in the epoll set.
    pub admitted: Vec<(Socket, Identity)>,
}

struct Visitor {
    socket: Socket,
    record: Record,
    /// This side's nonce, once the hello is answered.
    nonce: Option<Nonce>,
}

/// Listens at `at` on a port of the configured range.
fn listen(mut at: SocketAddr, settings: &Settings) -> rustix::io::Result<(Socket, u16)> {
    for port in settings.ports.clone() {
        at.set_port(port);
        let socket = socket::new(at)?;
        if at.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        match net::bind(&socket, &at).and_then(|()| net::listen(&socket, i32::MAX)) {
            Err(Errno::ADDRINUSE) => continue,
            result => result?,
        }
        socket::configure(&socket, settings.peer_timeout)?;
        let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        return Ok((socket, port));
    }
    Err(Errno::ADDRINUSE)
}

fn cannot_listen(error: Errno, settings: &Settings) -> Error {
    let (first, last) = (*settings.ports.start(), settings.ports.end());
    if error == Errno::ADDRINUSE && first != 0 {
        let message = format!(
            "every port of MEMLANE_TCP_PORT_RANGE={first}-{last} is in use; each worker needs one"
        );
        return Error::new(Status::LIMIT, message);
    }
    Error::system("listen for tcp connections", error)
}

impl Doorway {
    /// Listens on the given interfaces only, and returns where.
    pub fn open(
        plugin: &Arc<Tcp>,
        secret: Secret,
        interfaces: &[&Interface],
        poller: &Poller,
    ) -> Result<(Self, Vec<SocketAddr>)> {
        let settings = &plugin.settings;
        let failed = |error| cannot_listen(error, settings);
        let interfaces = interfaces.iter().take(MAX_LISTENERS);
        let (mut listeners, mut places) = (Vec::new(), Vec::new());
        if settings.devices.is_empty() {
            let (socket, port) = listen((Ipv6Addr::UNSPECIFIED, 0).into(), settings)
                .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, 0).into(), settings))
                .map_err(failed)?;
            listeners.push(socket);
            places.extend(interfaces.map(|interface| SocketAddr::new(interface.ip, port)));
        } else {
            for interface in interfaces {
                let at = match SocketAddr::new(interface.ip, 0) {
                    SocketAddr::V6(at) => SocketAddrV6::new(*at.ip(), 0, 0, interface.scope).into(),
                    at => at,
                };
                let (socket, port) = match listen(at, settings) {
                    // An IPv6 address that is still being checked for duplicates.
                    Err(Errno::ADDRNOTAVAIL) => continue,
                    result => result.map_err(failed)?,
                };
                listeners.push(socket);
                places.push(SocketAddr::new(interface.ip, port));
            }
        }
        if listeners.is_empty() {
            return Err(failed(Errno::ADDRNOTAVAIL));
        }
        for (index, listener) in listeners.iter().enumerate() {
            let added = poller.add(listener, Source::Listener(index), EventFlags::IN);
            added.map_err(failed)?;
        }
        let doorway = Self {
            plugin: plugin.clone(),
            secret,
            listeners,
            visitors: Slab::new(),
            unproven: VecDeque::new(),
            spare: eventfd(0, EventfdFlags::CLOEXEC).ok(),
            warned: false,
            admitted: Vec::new(),
        };
        Ok((doorway, places))
    }

    pub fn accept(&mut self, listener: usize, poller: &Poller) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let socket = match net::accept_with(&self.listeners[listener], socket::FLAGS) {
                Ok(socket) => Socket::new(socket),
                Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                    if self.evict(poller) || self.turn_away(listener, error) {
                        continue;
                    }
                    return;
                }
                Err(_) => return,
            };
            let slot = self.visitors.vacant_key();
            if poller
                .add(&socket, Source::Visitor(slot), EventFlags::IN)
                .is_err()
            {
                continue;
            }
            self.visitors.insert(Visitor {
                socket,
                record: Record::EMPTY,
                nonce: None,
            });
            self.unproven.push_back((slot, Instant::now()));
            self.hear(slot, poller);
            if self.unproven.len() > PLACES {
                self.evict(poller);
            }
        }
    }

    /// Refuses a waiting connection, which would otherwise hang. False if there was none.
    fn turn_away(&mut self, listener: usize, error: Errno) -> bool {
        self.spare = None;
        let refused = net::accept_with(&self.listeners[listener], socket::FLAGS)
            .map(|socket| handshake::write(&socket, &Verdict::OutOfDescriptors.refusal()))
            .is_ok();
        self.spare = eventfd(0, EventfdFlags::CLOEXEC).ok();
        if refused && !std::mem::replace(&mut self.warned, true) {
            let error = Error::system("accept a tcp connection", error);
            self.plugin.host.log(LogLevel::WARN, error);
        }
        refused
    }

    /// Ends the oldest unproven visit, unless its hello has just come. False if there is none.
    fn evict(&mut self, poller: &Poller) -> bool {
        let Some(&(slot, _)) = self.unproven.front() else {
            return false;
        };
        self.hear(slot, poller);
        if self
            .unproven
            .front()
            .is_some_and(|&(first, _)| first == slot)
        {
            let _ = handshake::write(&self.visitors[slot].socket, &Verdict::TryAgain.refusal());
            self.dismiss(slot, poller);
        }
        true
    }

    fn dismiss(&mut self, slot: usize, poller: &Poller) {
        let visitor = self.visitors.remove(slot);
        poller.remove(&visitor.socket);
        let _ = net::shutdown(&visitor.socket, Shutdown::Both);
        if visitor.nonce.is_none() {
            self.unproven.retain(|&(other, _)| other != slot);
            self.plugin.strangers.add(1);
        }
    }

    /// Takes a visitor's handshake as far as it goes.
    pub fn hear(&mut self, slot: usize, poller: &Poller) {
        if self.visitors.contains(slot) && self.advance(slot).is_none() {
            self.dismiss(slot, poller);
        }
    }

    fn advance(&mut self, slot: usize) -> Option<()> {
        let Visitor {
            socket,
            record,
            nonce,
        } = &mut self.visitors[slot];
        let length = if nonce.is_some() { FINISH } else { HELLO };
        let Some(bytes) = record.read(socket, length).ok()? else {
            return Some(());
        };
        if let Some(nonce) = nonce {
            let identity = self.secret.check_finish(nonce, bytes)?;
            self.admitted
                .push((self.visitors.remove(slot).socket, identity));
        } else {
            let (dialer, own) = (self.secret.check_hello(bytes)?, handshake::random().ok()?);
            handshake::write(socket, &self.secret.answer(&dialer, &own)).ok()?;
            *nonce = Some(own);
            self.unproven.retain(|&(other, _)| other != slot);
        }
        Some(())
    }

    /// When the oldest unproven visitor's time is up.
    pub fn deadline(&self) -> Option<Instant> {
        self.unproven.front().map(|&(_, came)| came + PATIENCE)
    }

    pub fn expire(&mut self, now: Instant, poller: &Poller) {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            self.evict(poller);
        }
    }

    /// Stops listening, even if a forked child has copies of the sockets.
    pub fn shut(&mut self) {
        let visitors = self.visitors.iter().map(|(_, visitor)| &visitor.socket);
        for socket in self.listeners.iter().chain(visitors) {
            let _ = net::shutdown(socket, Shutdown::Both);
        }
    }
}
