//! Tells a peer on this node whether a transport still exists. Its process may outlive it, and many
//! providers say nothing of an endpoint that was closed.
//!
//! Each transport listens on an abstract Unix socket that is named after its tag, and never accepts.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use crate::wire;

pub struct Presence {
    socket: OwnedFd,
    /// Never zero.
    pub tag: u64,
}

fn socket(tag: u64) -> Result<(OwnedFd, SocketAddrUnix)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let name = format!("memlane-libfabric-{tag:016x}");
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

fn is_refused(tag: u64) -> bool {
    socket(tag).and_then(|(socket, name)| net::connect(socket, &name)) == Err(Errno::CONNREFUSED)
}

impl Presence {
    pub fn announce() -> Result<Self> {
        let tag = wire::random() | 1;
        let (socket, name) = socket(tag)?;
        net::bind(&socket, &name)?;
        net::listen(&socket, 0).map(|()| Self { socket, tag })
    }

    /// Whether the transport with that tag, which announced itself in this one's network namespace,
    /// is gone. A thread of another namespace finds neither.
    pub fn misses(&self, tag: u64) -> bool {
        is_refused(tag) && !is_refused(self.tag)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child's copy of the descriptor would keep it listening.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
