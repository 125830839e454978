//! The listening side of the handshake. Until a visitor has proved that it knows the secret, it
//! holds one of a fixed number of places, and loses it to the next one that comes.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memlane_plugin_api::routes::{Kernel, Routes};
use memlane_plugin_api::{Error, LogLevel, Result};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use slab::Slab;

use crate::address::Identity;
use crate::fork::Socket;
use crate::handshake::{self, CONFIRM, HELLO, Nonce, Record, Secret, Verdict};
use crate::interfaces::{self, Interface};
use crate::listeners::Listener;
use crate::poller::{Poller, Source};
use crate::{Tcp, socket};

const PLACES: usize = 32;
const PATIENCE: Duration = Duration::from_secs(5);
const ACCEPTS_AT_ONCE: usize = 64;

pub struct Acceptor {
    plugin: Arc<Tcp>,
    secret: Secret,
    interfaces: Arc<[Interface]>,
    listeners: Vec<Listener>,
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
    may_stray: bool,
    record: Record,
    /// This side's nonce, once the hello is answered.
    nonce: Option<Nonce>,
}

/// Whether the connection leaves by an interface that is not allowed.
///
/// With two NICs on one subnet, either may answer the peer's ARP request, so the peer can be sending
/// to the wrong one. A datagram through the right one makes the kernel probe the peer from there
/// within a few seconds, which corrects the peer's table.
fn strays(socket: &Socket, interfaces: &[Interface]) -> Option<bool> {
    let local = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
    let peer = SocketAddr::try_from(net::getpeername(socket).ok()??).ok()?;
    let egress = Kernel::default().egress(peer.ip(), local.ip(), None)?;
    if interfaces::permits(interfaces, egress) {
        return Some(false);
    }
    let is_right = |ours: &&Interface| ours.usable() && ours.ip == local.ip();
    if let Some(ours) = interfaces.iter().find(is_right)
        && let Ok(probe) = UdpSocket::bind((ours.ip, 0))
        && socket::bind_to_device(&probe, &ours.name).is_ok()
    {
        let _ = probe.send_to(&[], peer);
    }
    Some(true)
}

impl Acceptor {
    pub fn open(
        plugin: &Arc<Tcp>,
        secret: Secret,
        interfaces: &Arc<[Interface]>,
        listeners: Vec<Listener>,
        poller: &Poller,
    ) -> Result<Self> {
        for (index, listener) in listeners.iter().enumerate() {
            let added = poller.add(&listener.socket, Source::Listener(index), EventFlags::IN);
            added.map_err(|error| Error::system("listen for tcp connections", error))?;
        }
        Ok(Self {
            interfaces: interfaces.clone(),
            plugin: plugin.clone(),
            secret,
            listeners,
            visitors: Slab::new(),
            unproven: VecDeque::new(),
            spare: eventfd(0, EventfdFlags::CLOEXEC).ok(),
            warned: false,
            admitted: Vec::new(),
        })
    }

    pub fn accept(&mut self, listener: usize, poller: &Poller) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let socket = match net::accept_with(&self.listeners[listener].socket, socket::FLAGS) {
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
                may_stray: self.listeners[listener].may_stray,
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
        let refused = net::accept_with(&self.listeners[listener].socket, socket::FLAGS)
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
            may_stray,
            record,
            nonce,
        } = &mut self.visitors[slot];
        let length = if nonce.is_some() { CONFIRM } else { HELLO };
        let Some(bytes) = record.read(socket, length).ok()? else {
            return Some(());
        };
        if let Some(nonce) = nonce {
            let identity = self.secret.check_confirm(nonce, bytes)?;
            self.admitted
                .push((self.visitors.remove(slot).socket, identity));
        } else {
            let (dialer, own) = (self.secret.check_hello(bytes)?, handshake::random().ok()?);
            if *may_stray && strays(socket, &self.interfaces) == Some(true) {
                let _ = handshake::write(socket, &Verdict::WrongInterface.refusal());
                return None;
            }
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
        let listeners = self.listeners.iter().map(|listener| &listener.socket);
        for socket in listeners.chain(visitors) {
            let _ = net::shutdown(socket, Shutdown::Both);
        }
    }
}
