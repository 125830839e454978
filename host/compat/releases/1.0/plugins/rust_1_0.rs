//! The lane `rust_1_0`: messages between processes on one machine, over Unix sockets that keep message
//! boundaries. A connection's first packet is the secret from the address; every later one is a
//! message. `cargo doc --open -p memlane-plugin-api` has the contract of each call.
#![allow(warnings, clippy::all)]

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memlane_plugin_api::{
    Connection, Cookie, Error, Events, Host, Name, Outcome, Plugin, Result, Status, Token,
    Transport, TransportInfo, TransportOffers, export_plugin,
};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

const MAX_MESSAGE: usize = 32768;
const BATCH: usize = 16;
/// An address is a socket's name and a secret, of this many bytes each, then the place.
const RANDOM: usize = 16;
/// The listener's number in the poller. Connections count from one.
const LISTENER: u64 = 0;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// What the transports of one context share.
pub struct Settings {
    bandwidth: u64,
}

impl Plugin for Settings {
    fn open(host: Host) -> Result<Self> {
        let bandwidth = host.size("bandwidth")?;
        Ok(Self { bandwidth })
    }
}

/// One worker's sockets.
pub struct Sockets {
    bandwidth: u64,
    address: Vec<u8>,
    listener: OwnedFd,
    poller: OwnedFd,
    links: HashMap<u64, Link>,
    last_link: u64,
    inbox: Vec<u8>,
}

struct Link {
    socket: OwnedFd,
    /// `None` until the peer has shown the secret.
    cookie: Option<Cookie>,
}

impl Drop for Link {
    fn drop(&mut self) {
        // A forked child may hold the socket too.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        net::AddressFamily::UNIX,
        SocketType::SEQPACKET,
        FLAGS,
        None,
    )?)
}

/// An abstract name, which leaves nothing on disk.
fn socket_name(address: &[u8]) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(&address[..RANDOM])?)
}

fn check_user(socket: &OwnedFd) -> io::Result<()> {
    let same = net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid();
    same.then_some(()).ok_or(Errno::ACCESS.into())
}

impl Sockets {
    fn listen(bandwidth: u64) -> io::Result<Self> {
        let mut address = vec![0; 2 * RANDOM];
        File::open("/dev/urandom")?.read_exact(&mut address)?;
        address.extend(fs::read("/proc/sys/kernel/random/boot_id")?);
        address.extend(fs::metadata("/proc/self/ns/net")?.ino().to_le_bytes());
        let (listener, poller) = (new_socket()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        net::bind(&listener, &socket_name(&address)?)?;
        net::listen(&listener, 4096)?;
        epoll::add(
            &poller,
            &listener,
            EventData::new_u64(LISTENER),
            EventFlags::IN,
        )?;
        Ok(Self {
            bandwidth,
            address,
            listener,
            poller,
            links: HashMap::new(),
            last_link: LISTENER,
            inbox: vec![0; MAX_MESSAGE],
        })
    }

    fn dial(&mut self, address: &[u8], cookie: Cookie) -> io::Result<Connection> {
        let socket = new_socket()?;
        net::connect(&socket, &socket_name(address)?)?;
        check_user(&socket)?;
        net::send(&socket, &address[RANDOM..2 * RANDOM], SendFlags::NOSIGNAL)?;
        self.add(socket, Some(cookie))
    }

    fn accept(&mut self) -> io::Result<Connection> {
        let socket = net::accept_with(&self.listener, FLAGS)?;
        check_user(&socket)?;
        self.add(socket, None)
    }

    fn add(&mut self, socket: OwnedFd, cookie: Option<Cookie>) -> io::Result<Connection> {
        self.last_link += 1;
        epoll::add(
            &self.poller,
            &socket,
            EventData::new_u64(self.last_link),
            EventFlags::IN,
        )?;
        self.links.insert(self.last_link, Link { socket, cookie });
        Ok(Connection(self.last_link))
    }

    fn watch(&self, id: u64, flags: EventFlags) {
        // This fails only for a link that has failed, and is no longer watched.
        let _ = epoll::modify(
            &self.poller,
            &self.links[&id].socket,
            EventData::new_u64(id),
            flags,
        );
    }

    fn receive(&mut self, id: u64, events: &mut Events<'_>) {
        for _ in 0..BATCH {
            let Some(link) = self.links.get_mut(&id) else {
                return;
            };
            let packet = match net::recv(&link.socket, &mut self.inbox[..], RecvFlags::empty()) {
                // A reset is reported ahead of the packets that are still queued.
                Err(Errno::AGAIN | Errno::CONNRESET) => return,
                result => &self.inbox[..result.map_or(0, |(length, _)| length)],
            };
            match link.cookie {
                None if *packet == self.address[RANDOM..2 * RANDOM] => {
                    link.cookie = Some(events.accepted(Connection(id)));
                }
                None => return self.disconnect(Connection(id)),
                Some(cookie) if packet.is_empty() => {
                    let _ = epoll::delete(&self.poller, &link.socket);
                    let error = Error::new(Status::PEER_FAILED, "the peer closed its socket");
                    return events.failed(cookie, &error);
                }
                Some(cookie) => events.message(cookie, packet),
            }
        }
    }
}

impl Transport for Sockets {
    type Plugin = Settings;
    const OFFERS: TransportOffers = TransportOffers::WAKEUP;

    fn open(settings: &Arc<Settings>, index: u32) -> Result<Option<Self>> {
        let opened = (index == 0).then(|| Self::listen(settings.bandwidth));
        opened
            .transpose()
            .map_err(|error| Error::system("listen", error))
    }

    /// The host picks the lane with the lowest cost.
    fn info(&self) -> TransportInfo {
        TransportInfo {
            lane: Name::new("rust_1_0"),
            latency_ns: 3000,
            overhead_ns: 1000,
            bandwidth: self.bandwidth,
            max_message: MAX_MESSAGE as u64,
            ..Default::default()
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        if address.len() != self.address.len() {
            return Err(Error::new(Status::INVALID, "this is no rust_1_0 address"));
        }
        if address[2 * RANDOM..] != self.address[2 * RANDOM..] {
            let cause = "rust_1_0 needs the same host and network namespace";
            return Err(Error::new(Status::UNREACHABLE, cause));
        }
        Ok(())
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.reach(address)?;
        let failed = |error| Error::new(Status::PEER_FAILED, format!("cannot connect: {error}"));
        self.dial(address, cookie).map_err(failed)
    }

    fn disconnect(&mut self, connection: Connection) {
        if let Some(link) = self.links.remove(&connection.0) {
            let _ = epoll::delete(&self.poller, &link.socket);
        }
    }

    /// The kernel takes a packet whole or not at all, so nothing is ever pending.
    fn send(&mut self, to: Connection, pieces: &[IoSlice], _: bool, _: Token) -> Result<Outcome> {
        let socket = &self.links[&to.0].socket;
        match net::sendmsg(socket, pieces, &mut Default::default(), SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Outcome::Done),
            Err(Errno::AGAIN) => {
                // Wakes the worker when there is room.
                self.watch(to.0, EventFlags::IN | EventFlags::OUT);
                Ok(Outcome::Busy)
            }
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Error::new(
                Status::PEER_FAILED,
                "the peer closed its socket",
            )),
            Err(error) => Err(Error::system("send", error)),
        }
    }

    fn progress(&mut self, _housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let mut room = [MaybeUninit::uninit(); BATCH];
        let Ok((ready, _)) = epoll::wait(&self.poller, &mut room, Some(&Default::default())) else {
            return Ok(0);
        };
        for &epoll::Event { flags, data, .. } in &*ready {
            if data.u64() == LISTENER {
                // A stranger's connection is simply dropped.
                let _ = self.accept();
                continue;
            }
            if flags.contains(EventFlags::OUT) {
                self.watch(data.u64(), EventFlags::IN);
            }
            self.receive(data.u64(), events);
        }
        Ok(ready.len() as u32)
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    /// The poller is readable whenever there is work, so there is nothing to prepare.
    fn arm(&mut self) -> Result<bool> {
        Ok(true)
    }
}

export_plugin! {
    name: "rust_1_0",
    manifest: [
        "lane=rust_1_0",
        "setting=bandwidth size 2GiB The bytes per second that routing assumes for this lane",
    ],
    plugin: Settings,
    transport: Sockets,
}
