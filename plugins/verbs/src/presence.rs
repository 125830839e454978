//! Tells a peer on this node whether a transport still exists. Datagrams to a destroyed queue pair
//! vanish, so otherwise a first contact could not tell a closed transport from a busy one.
//!
//! Each transport holds an abstract Unix socket that is named after its tag. It carries no data.

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use crate::fork;

pub struct Presence {
    socket: ManuallyDrop<OwnedFd>,
    owner: u32,
    /// The network namespace in which the name is known.
    pub namespace: u64,
}

fn name(tag: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("memlane-verbs-{tag:016x}").as_bytes())
}

impl Presence {
    /// None if the system refuses. First contacts with this transport then rely on their time-out.
    pub fn announce(tag: u64) -> Option<Self> {
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).ok()?;
        net::bind(&socket, &name(tag).ok()?).ok()?;
        // Anyone could otherwise queue datagrams on it.
        let _ = net::shutdown(&socket, Shutdown::Read);
        fork::withhold(socket.as_raw_fd());
        Some(Self {
            socket: ManuallyDrop::new(socket),
            owner: std::process::id(),
            namespace,
        })
    }

    /// Whether the transport with that tag, which announced itself in this namespace, is gone.
    pub fn misses(&self, tag: u64) -> bool {
        name(tag).and_then(|name| net::connect(&*self.socket, &name)) == Err(Errno::CONNREFUSED)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child has closed it already.
        if self.owner == std::process::id() {
            fork::forget(self.socket.as_raw_fd());
            // SAFETY: it is not used after this.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}
