//! The kernel's queue of a socket's output. Written bytes are *unsent* until the peer's window has
//! room for them, then *in flight* until its kernel acknowledges them. A reset, which follows when a
//! socket is closed with unread input, discards the whole queue.

use std::os::fd::{AsFd, AsRawFd};

/// Zero if the kernel does not say.
#[inline]
fn count(socket: impl AsFd, request: libc::Ioctl) -> u64 {
    let mut bytes: i32 = 0;
    // SAFETY: both requests that are passed here write one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes as u64
}

#[inline]
pub fn unsent(socket: impl AsFd) -> u64 {
    count(socket, libc::SIOCOUTQNSD as libc::Ioctl)
}

/// The bytes that are unsent or in flight.
pub fn unacknowledged(socket: impl AsFd) -> u64 {
    count(socket, libc::TIOCOUTQ)
}

/// Makes the socket writable only while at most `bytes` are unsent. `None` lifts that.
pub fn limit_unsent(socket: impl AsFd, bytes: Option<u64>) {
    // The kernel reports room when less than half of the mark is unsent.
    let mark = bytes.map_or(0, |bytes| (2 * bytes + 1).min(i32::MAX as u64) as i32);
    // SAFETY: the value is an `int` that outlives the call.
    unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const mark).cast(),
            4,
        );
    }
}

/// How many bytes the peer has ever acknowledged. `None` once the connection is over.
pub fn acknowledged(socket: impl AsFd) -> Option<u64> {
    /// The start of `struct tcp_info`, which some C libraries declare only in part.
    #[repr(C)]
    struct Info {
        state: u8,
        _other: [u8; 119],
        bytes_acked: u64,
    }
    const CLOSE: u8 = 7;
    let mut info = Info {
        state: CLOSE,
        _other: [0; _],
        bytes_acked: 0,
    };
    let mut length = size_of::<Info>() as libc::socklen_t;
    // SAFETY: the struct holds only integers, and the kernel writes at most `length` bytes.
    unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        );
    }
    (info.state != CLOSE).then_some(info.bytes_acked)
}
