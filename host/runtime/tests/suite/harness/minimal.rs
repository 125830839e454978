//! A transport with only the required calls and the smallest messages, on Unix packet sockets.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memlane_plugin_api::abi::{Growable, MIN_MESSAGE};
use memlane_plugin_api::*;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags};
use slab::Slab;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Minimal;

impl Plugin for Minimal {
    fn open(_host: Host) -> Result<Self> {
        Ok(Self)
    }
}

pub struct Sockets {
    name: [u8; 16],
    listener: OwnedFd,
    /// The cookie goes when the failure is reported.
    connections: Slab<(OwnedFd, Option<Cookie>)>,
}

fn socket(
    name: &[u8],
    join: fn(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> Result<OwnedFd> {
    let open = || {
        let socket =
            net::socket_with(AddressFamily::UNIX, net::SocketType::SEQPACKET, FLAGS, None)?;
        join(&socket, &SocketAddrUnix::new_abstract_name(name)?).map(|()| socket)
    };
    open().map_err(|error| Error::new(Status::UNREACHABLE, error.to_string()))
}

impl Transport for Sockets {
    type Plugin = Minimal;

    fn open(_plugin: &Arc<Minimal>, index: u32) -> Result<Option<Self>> {
        if index > 0 {
            return Ok(None);
        }
        let mut name = [0; 16];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty()).unwrap();
        let listener = socket(&name, |socket, address| {
            net::bind(socket, address).and_then(|()| net::listen(socket, 128))
        })?;
        Ok(Some(Self {
            name,
            listener,
            connections: Slab::new(),
        }))
    }

    fn info(&self) -> TransportInfo {
        TransportInfo {
            lane: Name::new("minimal"),
            latency_ns: 50_000,
            bandwidth: 500_000_000,
            max_message: MIN_MESSAGE as u64,
            ..TransportInfo::EMPTY
        }
    }

    fn address(&self) -> Vec<u8> {
        self.name.into()
    }

    fn reach(&mut self, _address: &[u8]) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        let socket = socket(address, |socket, address| net::connect(socket, address))?;
        Ok(Connection(
            self.connections.insert((socket, Some(cookie))) as u64
        ))
    }

    fn disconnect(&mut self, connection: Connection) {
        self.connections.remove(connection.0 as usize);
    }

    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        _: bool,
        _: Token,
    ) -> Result<Outcome> {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        assert!(
            (1..=MIN_MESSAGE).contains(&length),
            "a message of {length} bytes"
        );
        let socket = &self.connections[connection.0 as usize].0;
        match net::sendmsg(socket, pieces, &mut Default::default(), SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Outcome::Done),
            Err(Errno::AGAIN) => Ok(Outcome::Busy),
            Err(error) => Err(Error::new(Status::PEER_FAILED, error.to_string())),
        }
    }

    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let (mut count, mut room) = (0, [0; MIN_MESSAGE]);
        while housekeeping && let Ok(socket) = net::accept_with(&self.listener, FLAGS) {
            let entry = self.connections.vacant_entry();
            let cookie = events.accepted(Connection(entry.key() as u64));
            entry.insert((socket, Some(cookie)));
            count += 1;
        }
        for (_, (socket, slot)) in &mut self.connections {
            for _ in 0..64 {
                let Some(cookie) = *slot else { break };
                match net::recv(&*socket, &mut room, RecvFlags::empty()) {
                    Err(Errno::AGAIN) => break,
                    // It is reported ahead of the messages that are still there.
                    Err(Errno::CONNRESET) => {}
                    Ok((length @ 1.., _)) => events.message(cookie, &room[..length]),
                    _ => {
                        events.failed(cookie, &Error::new(Status::PEER_FAILED, "it hung up"));
                        *slot = None;
                    }
                }
                count += 1;
            }
        }
        Ok(count)
    }
}

export_plugin! {
    name: "minimal",
    manifest: ["lane=minimal"],
    plugin: Minimal,
    transport: Sockets,
}
