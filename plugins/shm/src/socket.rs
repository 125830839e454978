//! The abstract Unix socket over which two workers connect. It carries one greeting with
//! descriptors in each direction, and after that only wake-ups.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use memlane_plugin_api::{Error, Result, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, *};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::layout::VERSION;

/// `SO_PEERPIDFD`, since Linux 6.5. Unlike a process id, it works across PID namespaces.
const SO_PEERPIDFD: libc::c_int = 77;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    version: u64,
    /// The running kernel and the network namespace, which an abstract socket does not leave.
    boot: [u8; 40],
    network: u64,
    /// Anyone can list the name, but not the secret.
    name: [u8; 16],
    pub secret: [u8; 16],
}

impl Address {
    pub fn new() -> Result<Self> {
        let mut address = Self {
            version: VERSION,
            ..Self::new_zeroed()
        };
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        address
            .boot
            .iter_mut()
            .zip(boot)
            .for_each(|(place, byte)| *place = byte);
        address.network =
            rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |stat| stat.st_ino);
        for field in [&mut address.name, &mut address.secret] {
            rustix::rand::getrandom(field, rustix::rand::GetRandomFlags::empty())
                .map_err(|error| Error::system("get random bytes", error))?;
        }
        Ok(address)
    }

    /// A peer's address, if a connection to it could work.
    pub fn reachable(&self, bytes: &[u8]) -> Result<Self> {
        let peer = Self::read_from_bytes(bytes)
            .ok()
            .filter(|peer| peer.version == VERSION);
        let why = match peer {
            None => "the peer's address is malformed or of another version",
            Some(peer) if peer.boot != self.boot => "the peer is on another host",
            Some(peer) if peer.network != self.network => {
                "the peer is in another network namespace"
            }
            Some(peer) => return Ok(peer),
        };
        Err(Error::new(Status::UNREACHABLE, why))
    }

    fn socket_address(&self) -> rustix::io::Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(
            format!("memlane-{:032x}", u128::from_le_bytes(self.name)).as_bytes(),
        )
    }

    pub fn listen(&self) -> Result<OwnedFd> {
        let socket = new_socket()?;
        let listening = self
            .socket_address()
            .and_then(|address| bind(&socket, &address))
            .and_then(|()| listen(&socket, i32::MAX));
        listening
            .map(|()| socket)
            .map_err(|error| Error::system("listen on a Unix socket", error))
    }

    /// False if the peer's backlog is full for now.
    pub fn connect(&self, socket: BorrowedFd<'_>) -> Result<bool> {
        match self
            .socket_address()
            .and_then(|address| connect(socket, &address))
        {
            Ok(()) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(Errno::CONNREFUSED) => Err(Error::new(
                Status::PEER_FAILED,
                "its worker no longer exists",
            )),
            Err(error) => Err(Error::system("connect a Unix socket", error)),
        }
    }
}

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub fn new_socket() -> Result<OwnedFd> {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(|error| Error::system("make a Unix socket", error))
}

/// The process at the other end of a socket.
#[derive(Default)]
pub struct Process {
    /// Zero if it cannot be seen from this PID namespace.
    pub pid: i32,
    /// Readable once it has died, even while a child of it keeps the socket open.
    pub pidfd: Option<OwnedFd>,
    pub is_gone: bool,
}

/// # Safety
/// `T` is what the kernel returns for the option.
unsafe fn socket_option<T>(socket: BorrowedFd<'_>, option: libc::c_int) -> std::io::Result<T> {
    let (mut value, mut length) = (
        MaybeUninit::<T>::zeroed(),
        size_of::<T>() as libc::socklen_t,
    );
    // SAFETY: the value has room for `length` bytes, and the caller vouches for its type.
    unsafe {
        let failed = libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            value.as_mut_ptr().cast(),
            &mut length,
        ) != 0;
        if failed {
            Err(std::io::Error::last_os_error())
        } else {
            Ok(value.assume_init())
        }
    }
}

impl Process {
    /// Refuses another user's process. Without `watch` it takes no descriptor.
    pub fn behind(socket: BorrowedFd<'_>, watch: bool) -> Result<Self> {
        // SAFETY: the option is a `ucred`.
        let credentials: libc::ucred = unsafe { socket_option(socket, libc::SO_PEERCRED) }
            .map_err(|error| Error::system("identify the peer", error))?;
        if credentials.uid != geteuid().as_raw() {
            return Err(Error::new(
                Status::UNREACHABLE,
                "the peer belongs to another user",
            ));
        }
        if !watch {
            return Ok(Self::default());
        }
        // SAFETY: the option is a new descriptor, which nothing else owns.
        let pidfd =
            unsafe { socket_option(socket, SO_PEERPIDFD).map(|fd| OwnedFd::from_raw_fd(fd)) };
        let pidfd = pidfd.or_else(|_| {
            pidfd_open(
                Pid::from_raw(credentials.pid).ok_or(Errno::NOSYS)?,
                PidfdFlags::empty(),
            )
        });
        if let Err(error @ Errno::MFILE) = pidfd {
            return Err(Error::system("watch the peer", error));
        }
        Ok(Self {
            pid: credentials.pid,
            is_gone: matches!(pidfd, Err(Errno::SRCH)),
            pidfd: pidfd.ok(),
        })
    }
}

/// False if too many descriptors are in flight for now; the limit on that is for the whole user.
pub fn send_greeting(
    socket: BorrowedFd<'_>,
    secret: &[u8; 16],
    fds: &[BorrowedFd<'_>],
) -> Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    match sendmsg(
        socket,
        &[IoSlice::new(secret)],
        &mut control,
        SendFlags::NOSIGNAL,
    ) {
        // A peer that is gone is noticed on the socket, after its messages.
        Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
        Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::INTR) => Ok(false),
        Err(error) => Err(Error::system("greet the peer", error)),
    }
}

pub enum Received {
    Nothing,
    Wakeup,
    Greeting([u8; 16], Vec<OwnedFd>),
    Closed,
}

pub fn receive(socket: BorrowedFd<'_>) -> Result<Received> {
    match receive_with(socket, RecvFlags::empty()) {
        (_, true) => Err(no_descriptors()),
        (received, false) => Ok(received),
    }
}

/// Leaves the packet where it is, so that nothing is lost if it cannot be used yet. A greeting has
/// only the descriptors for which there was room; the flag says that some are missing.
pub fn peek(socket: BorrowedFd<'_>) -> (Received, bool) {
    receive_with(socket, RecvFlags::PEEK)
}

/// Drops the next packet and its descriptors.
pub fn skip(socket: BorrowedFd<'_>) {
    let _ = recv(socket, &mut [0; 16], RecvFlags::empty());
}

pub fn no_descriptors() -> Error {
    Error::system("take the peer's shared memory", Errno::MFILE)
}

fn receive_with(socket: BorrowedFd<'_>, flags: RecvFlags) -> (Received, bool) {
    let (mut secret, mut space) = (
        [0; 16],
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))],
    );
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = match recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut secret)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC | flags,
    ) {
        Ok(message) => message,
        Err(Errno::AGAIN | Errno::INTR) => return (Received::Nothing, false),
        Err(_) => return (Received::Closed, false),
    };
    let fds = control.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(fds) = message {
            Some(fds)
        } else {
            None
        }
    });
    let fds = fds.flatten().collect();
    let received = match message.bytes {
        0 => Received::Closed,
        16 => Received::Greeting(secret, fds),
        _ => Received::Wakeup,
    };
    (received, message.flags.contains(ReturnFlags::CTRUNC))
}

/// If the socket is full, earlier wake-ups are waiting in it.
pub fn send_wakeup(socket: BorrowedFd<'_>) {
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

/// Whether the peer has ended its side.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
    poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}
