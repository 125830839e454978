//! The cable: Unix sockets that keep message boundaries. A message crosses whole, and the NIC that
//! takes it cuts it into packets.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

/// The longest body of a message.
pub const MAX_BODY: usize = 32 << 10;
pub const ADDRESS: usize = 16;
/// The listener's number in the poller. Connections count from one.
pub const LISTENER: u64 = 0;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// A range of a peer's registered memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Remote {
    pub key: u64,
    pub address: u64,
    pub length: u64,
}

/// What comes before a message's body.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Head {
    Untagged,
    Eager {
        tag: u64,
        immediate: Option<u64>,
    },
    Rendezvous {
        tag: u64,
        id: u64,
        remote: Remote,
    },
    Request {
        tag: u64,
    },
    /// The NIC has read a rendezvous.
    Fin {
        id: u64,
    },
    Read {
        id: u64,
        remote: Remote,
    },
    /// The next bytes of a read.
    Data {
        id: u64,
    },
    Refused {
        id: u64,
    },
}

pub enum Incoming {
    Message(Head, Vec<u8>),
    Nothing,
    End,
}

pub struct Port {
    pub address: [u8; ADDRESS],
    listener: OwnedFd,
    poller: OwnedFd,
    inbox: Vec<u8>,
}

pub struct Cable(OwnedFd);

impl Cable {
    /// Neither side can send any more. Each still reads what was sent, and then the end.
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // A forked child may hold the socket too.
        self.shut_down();
    }
}

fn socket() -> io::Result<OwnedFd> {
    let family = net::AddressFamily::UNIX;
    Ok(net::socket_with(
        family,
        SocketType::SEQPACKET,
        FLAGS,
        None,
    )?)
}

impl Port {
    pub fn open() -> io::Result<Self> {
        let mut address = [0; ADDRESS];
        rustix::rand::getrandom(&mut address, rustix::rand::GetRandomFlags::empty())?;
        let (listener, poller) = (socket()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(&address)?)?;
        net::listen(&listener, 4096)?;
        epoll::add(
            &poller,
            &listener,
            EventData::new_u64(LISTENER),
            EventFlags::IN,
        )?;
        Ok(Self {
            address,
            listener,
            poller,
            inbox: vec![0; 2 * MAX_BODY],
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    pub fn dial(&self, address: &[u8], id: u64) -> io::Result<Cable> {
        let socket = socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(address)?)?;
        self.plug(socket, id)
    }

    pub fn accept(&self, id: u64) -> io::Result<Cable> {
        self.plug(net::accept_with(&self.listener, FLAGS)?, id)
    }

    fn plug(&self, socket: OwnedFd, id: u64) -> io::Result<Cable> {
        epoll::add(
            &self.poller,
            &socket,
            EventData::new_u64(id),
            EventFlags::IN,
        )?;
        Ok(Cable(socket))
    }

    pub fn unplug(&self, cable: Cable) {
        let _ = epoll::delete(&self.poller, &cable.0);
    }

    fn watch(&self, cable: &Cable, id: u64, flags: EventFlags) {
        epoll::modify(&self.poller, &cable.0, EventData::new_u64(id), flags)
            .expect("it is watched");
    }

    /// The numbers of the sockets that have news, each with whether that is room to send.
    pub fn ready(&self) -> Vec<(u64, bool)> {
        let mut room = [MaybeUninit::uninit(); 16];
        let ready = epoll::wait(&self.poller, &mut room, Some(&Default::default()));
        let news =
            |&epoll::Event { flags, data, .. }| (data.u64(), flags.contains(EventFlags::OUT));
        ready.map_or(Vec::new(), |(ready, _)| ready.iter().map(news).collect())
    }

    pub fn has_room_again(&self, cable: &Cable, id: u64) {
        self.watch(cable, id, EventFlags::IN);
    }

    /// False if the socket is full; the poller then tells when it has room.
    pub fn send(
        &self,
        cable: &Cable,
        id: u64,
        head: &Head,
        body: &[IoSlice<'_>],
    ) -> io::Result<bool> {
        let mut room = [0; 64];
        let head = postcard::to_slice(head, &mut room).expect("a head is short");
        let pieces = [&[IoSlice::new(head)], body].concat();
        match net::sendmsg(
            &cable.0,
            &pieces,
            &mut Default::default(),
            SendFlags::NOSIGNAL,
        ) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => {
                self.watch(cable, id, EventFlags::IN | EventFlags::OUT);
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn receive(&mut self, cable: &Cable) -> Incoming {
        match net::recv(&cable.0, &mut self.inbox[..], RecvFlags::empty()) {
            // A reset is reported ahead of the messages that are still queued.
            Err(Errno::AGAIN | Errno::CONNRESET) => Incoming::Nothing,
            Err(_) => Incoming::End,
            Ok((length, _)) => postcard::take_from_bytes(&self.inbox[..length])
                .map_or(Incoming::End, |(head, body)| {
                    Incoming::Message(head, body.into())
                }),
        }
    }
}
