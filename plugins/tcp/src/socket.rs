//! Socket options, and what the kernel knows about a connection's health.
//!
//! Only silence of the peer's kernel counts as death. `TCP_USER_TIMEOUT` is not used, because it
//! also ends connections to a live peer that is not reading.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::fork::Socket;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub fn new(address: SocketAddr) -> rustix::io::Result<Socket> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None).map(Socket::new)
}

/// Makes the socket send by this device only, and receive by no other. Before Linux 5.7, that takes
/// `CAP_NET_RAW`.
pub fn bind_to_device(socket: impl AsFd, name: &str) -> rustix::io::Result<()> {
    // SAFETY: the kernel reads only the name's bytes.
    let result = unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_BINDTODEVICE,
            name.as_ptr().cast(),
            name.len() as libc::socklen_t,
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NODEV)),
    }
}

/// Fixes the source address, and leaves the port to `connect`, which can use one for many peers.
pub fn bind_to_source(socket: &OwnedFd, source: IpAddr) -> rustix::io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
    rustix::net::bind(socket, &SocketAddr::new(source, 0))
}

/// Sets the options of every connection. Accepted sockets inherit them from their listener.
pub fn configure(socket: &OwnedFd, timeout: Duration) -> rustix::io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;

    // Keepalive guards an idle connection. The kernel counts it in whole seconds, up to 32767.
    let seconds = timeout.as_millis().div_ceil(1000).clamp(2, 60_000) as u64;
    let interval = (seconds / 10).max(1);
    let probes = (seconds / 2 / interval).max(1);
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(seconds - probes * interval))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(socket, probes as u32)?;
    sockopt::set_socket_keepalive(socket, true)?;

    // Keeps probes of a full window frequent. Before Linux 6.15 they back off to two minutes.
    const TCP_RTO_MAX_MS: i32 = 44;
    let longest = (seconds * 250).clamp(1000, 120_000) as i32;
    set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, longest);
    Ok(())
}

/// Sets an option that a connection can do without.
fn set_option(socket: &OwnedFd, level: i32, name: i32, value: i32) {
    // SAFETY: the value is an `int` that outlives the call.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            4,
        )
    };
}

/// Lets the kernel take a few MiB while this side is busy, since the peer's sends complete only as
/// they enter the window. A low-water mark grows the receive buffer and, unlike `SO_RCVBUF`, leaves
/// it free to grow further. Memory is used only for bytes that wait.
pub fn widen_window(socket: &OwnedFd) {
    for mark in [2 << 20, 1] {
        set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark);
    }
}

/// Loopback has no congestion, and the pacing of BBR only slows it down.
pub fn tune_for_loopback(socket: &OwnedFd) {
    let _ = sockopt::set_tcp_congestion(socket, "reno");
}

/// The states `FIN_WAIT1`, `LAST_ACK` and `CLOSING`.
const SENDING_FIN: [u8; 3] = [4, 9, 11];

/// Notices a network that was cut while data was on its way, when keepalive does not run.
#[derive(Default)]
pub struct Silence {
    /// Since when an acknowledgement has been due at every look.
    waiting: Option<Instant>,
    suspected: bool,
}

impl Silence {
    /// Whether the peer's kernel has left repeated packets unanswered for `timeout`.
    pub fn exceeds(&mut self, socket: &OwnedFd, timeout: Duration, now: Instant) -> bool {
        // SAFETY: the struct holds only integers, and the kernel writes at most `length` bytes.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut length = size_of_val(&info) as libc::socklen_t;
            let place = (&raw mut info).cast();
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place,
                &mut length,
            );
            info
        };
        if info.tcpi_unacked == 0 && info.tcpi_probes == 0 {
            *self = Self::default();
            return false;
        }
        let waited = now - *self.waiting.get_or_insert(now);
        let silent = waited.min(Duration::from_millis(info.tcpi_last_ack_recv.into()));
        // A live peer answers every retransmission, and most probes of its full window.
        // A bare FIN does not count as data sent.
        let is_unanswered = info.tcpi_last_data_sent < info.tcpi_last_ack_recv
            || SENDING_FIN.contains(&info.tcpi_state)
                && crate::send_queue::unacknowledged(socket) == 1;
        let ignored = info.tcpi_probes >= 3 || (info.tcpi_retransmits > 0 && is_unanswered);
        // The second look rules out an answer that was just on its way.
        std::mem::replace(&mut self.suspected, ignored) && ignored && silent >= timeout
    }
}
