//! Keeps a forked child from holding the sockets open, which would hide its parent's death from
//! other nodes. The child could not have used them anyway.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// A bit for each of the first million descriptors. Each stands alone, so none needs an ordering.
static WITHHELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of those words have been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

/// A socket that children do not inherit.
pub struct Socket(OwnedFd);

impl Socket {
    pub fn new(fd: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: plugins are never unloaded, and the handler makes only plain system calls.
        HANDLER.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = WITHHELD.get(number / 64) {
            WORDS.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self(fd)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = WITHHELD.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
    }
}

impl Deref for Socket {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        &self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The descriptors of this process's sockets.
pub fn sockets() -> impl Iterator<Item = RawFd> {
    let words = WITHHELD[..WORDS.load(Relaxed)].iter().enumerate();
    words.flat_map(|(index, word)| numbers(index, word.load(Relaxed)))
}

fn numbers(index: usize, bits: u64) -> impl Iterator<Item = RawFd> {
    (0..64)
        .filter(move |bit| bits >> bit & 1 != 0)
        .map(move |bit| (index * 64 + bit) as RawFd)
}

/// Puts an inert descriptor under each socket's number, which its owner can still close.
extern "C" fn in_child() {
    let Ok(inert) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else {
        return;
    };
    for (index, word) in WITHHELD[..WORDS.load(Relaxed)].iter().enumerate() {
        for number in numbers(index, word.swap(0, Relaxed)) {
            // SAFETY: the kernel copies descriptors before memory, so a bit may be newer than the
            // descriptor under it. Only a socket is replaced, and a `Socket` owns that number.
            unsafe {
                let mut status: libc::stat = std::mem::zeroed();
                if libc::fstat(number, &mut status) == 0
                    && status.st_mode & libc::S_IFMT == libc::S_IFSOCK
                {
                    libc::dup3(inert.as_raw_fd(), number, libc::O_CLOEXEC);
                }
            }
        }
    }
}
