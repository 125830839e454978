//! Passes descriptors to other processes of the same user, over an abstract socket. A descriptor is
//! made only when a grant's holder asks, so an export keeps no memory alive. The thread that
//! answers starts with the first export.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use memlane_plugin_api::{Error, Result};

use super::{lock, spawn};

/// How long either side waits for the other, which may be stopped.
const PATIENCE: Duration = Duration::from_secs(2);

/// Makes the descriptor of what lies at an offset in an export, and gives the length of that.
type Maker = Arc<dyn Fn(u64) -> Option<(OwnedFd, u64)> + Send + Sync>;

/// Lets its holder fetch a descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Names the socket. Never zero in a real grant.
    pub socket: u64,
    /// Names the export, and is known only to those who were told.
    pub secret: u64,
}

/// The descriptors that this process exports.
pub struct Exports {
    socket: Mutex<Option<u64>>,
    makers: Mutex<BTreeMap<u64, Maker>>,
}

/// Takes over a descriptor that a driver made, and closes it on `exec`.
///
/// # Safety
/// It is open, and nothing else owns it.
pub unsafe fn adopt(descriptor: RawFd) -> OwnedFd {
    // SAFETY: the caller's promise.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(descriptor)
    }
}

/// A random number that is not zero.
pub fn random() -> Result<u64> {
    let mut number = 0u64;
    // SAFETY: the buffer has the eight bytes, and so small a request is never cut short.
    if unsafe { libc::getrandom((&raw mut number).cast(), 8, 0) } != 8 {
        let error = io::Error::last_os_error();
        return Err(Error::system("get random bytes", error));
    }
    Ok(number.max(1))
}

impl Exports {
    pub const fn new() -> Self {
        Self {
            socket: Mutex::new(None),
            makers: Mutex::new(BTreeMap::new()),
        }
    }

    /// Exports what `make` returns until the grant is withdrawn.
    pub fn export(
        &'static self,
        make: impl Fn(u64) -> Option<(OwnedFd, u64)> + Send + Sync + 'static,
    ) -> Result<Grant> {
        let mut listening = lock(&self.socket);
        let socket = match *listening {
            Some(socket) => socket,
            None => *listening.insert(self.listen()?),
        };
        let secret = random()?;
        lock(&self.makers).insert(secret, Arc::new(make));
        Ok(Grant { socket, secret })
    }

    pub fn withdraw(&self, secret: u64) {
        lock(&self.makers).remove(&secret);
    }

    fn listen(&'static self) -> Result<u64> {
        let socket = random()?;
        let listener = address(socket)
            .and_then(|address| UnixListener::bind_addr(&address))
            .map_err(|error| Error::system("listen for importers of GPU memory", error))?;
        let serve = move || {
            for client in listener.incoming() {
                match client {
                    Ok(client) => _ = self.answer(client),
                    // Descriptors may have run out for a while.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        };
        spawn("memlane-export", serve)
            .map_err(|error| Error::system("start the thread that exports GPU memory", error))?;
        Ok(socket)
    }

    fn answer(&self, mut client: UnixStream) -> io::Result<()> {
        prepare(&client)?;
        let mut question = [[0; 8]; 2];
        client.read_exact(question.as_flattened_mut())?;
        let [secret, offset] = question.map(u64::from_ne_bytes);
        let make = lock(&self.makers).get(&secret).cloned();
        match make.and_then(|make| make(offset)) {
            Some((descriptor, length)) => send(&client, descriptor.as_fd(), length),
            None => Ok(()),
        }
    }
}

impl Grant {
    /// Fetches from the exporter the descriptor of what lies at `offset`, and the length of that.
    pub fn fetch(self, offset: u64) -> Result<(OwnedFd, u64)> {
        let fetch = || {
            let server = UnixStream::connect_addr(&address(self.socket)?)?;
            prepare(&server)?;
            ask(&server, [self.secret, offset])?;
            receive(&server)
        };
        fetch().map_err(|error| Error::system("fetch the exporter's descriptor", error))
    }
}

fn address(socket: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("memlane-export-{socket:016x}"))
}

/// Checks the other end's user, and bounds the wait for it.
fn prepare(stream: &UnixStream) -> io::Result<()> {
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` has the room that `length` says.
    let same_user = unsafe {
        let mut peer: libc::ucred = mem::zeroed();
        let (socket, out) = (stream.as_raw_fd(), (&raw mut peer).cast());
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            out,
            &mut length,
        ) == 0
            && peer.uid == libc::geteuid()
    };
    if !same_user {
        return Err(io::Error::other("it belongs to another user"));
    }
    stream.set_read_timeout(Some(PATIENCE))
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: libc::c_int,
}

const RIGHTS_LENGTH: usize = mem::offset_of!(Rights, descriptor) + size_of::<libc::c_int>();

/// Repeats `call` while signals interrupt it, but for no longer than [`PATIENCE`] in all, and gives
/// the number of bytes moved.
fn patiently(stream: &UnixStream, mut call: impl FnMut() -> isize) -> io::Result<usize> {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let (deadline, mut left) = (Instant::now() + PATIENCE, PATIENCE);
    while !left.is_zero() {
        stream.set_read_timeout(Some(left))?;
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => {}
            moved => return moved,
        }
        left = deadline.saturating_duration_since(Instant::now());
    }
    Err(io::Error::new(TimedOut, "its process does not answer"))
}

/// Sends a secret and an offset, which a new socket takes whole and at once. A dead exporter raises no
/// signal.
fn ask(stream: &UnixStream, question: [u64; 2]) -> io::Result<()> {
    let (socket, bytes) = (stream.as_raw_fd(), (&raw const question).cast());
    // SAFETY: the question has these sixteen bytes.
    let call = || unsafe { libc::send(socket, bytes, 16, libc::MSG_NOSIGNAL) };
    patiently(stream, call).map(drop)
}

/// Runs `call` on a message of `length` and `rights`, and gives the number of bytes moved.
fn transfer(
    stream: &UnixStream,
    (length, rights): (&mut u64, &mut Rights),
    call: impl Fn(*mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut data = libc::iovec {
        iov_base: ptr::from_mut(length).cast(),
        iov_len: size_of::<u64>(),
    };
    // SAFETY: zeroes are a valid empty message.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&mut data, 1);
    message.msg_control = ptr::from_mut(rights).cast();
    message.msg_controllen = RIGHTS_LENGTH as _;
    patiently(stream, || call(&mut message))
}

fn send(stream: &UnixStream, descriptor: BorrowedFd<'_>, mut length: u64) -> io::Result<()> {
    // SAFETY: zeroes are valid for these plain structs.
    let mut rights: Rights = unsafe { mem::zeroed() };
    rights.header.cmsg_len = RIGHTS_LENGTH as _;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.descriptor = descriptor.as_raw_fd();
    // SAFETY: `transfer` passes a complete message.
    let call = |message| unsafe { libc::sendmsg(stream.as_raw_fd(), message, libc::MSG_NOSIGNAL) };
    transfer(stream, (&mut length, &mut rights), |message| {
        call(message.cast_const())
    })
    .map(drop)
}

fn receive(stream: &UnixStream) -> io::Result<(OwnedFd, u64)> {
    // SAFETY: zeroes are valid for these plain structs.
    let mut rights: Rights = unsafe { mem::zeroed() };
    let (flags, mut length) = (libc::MSG_CMSG_CLOEXEC, 0);
    // SAFETY: `transfer` passes a complete message.
    let call = |message| unsafe { libc::recvmsg(stream.as_raw_fd(), message, flags) };
    if transfer(stream, (&mut length, &mut rights), call)? == 0 {
        return Err(io::Error::other("the exporter has withdrawn it"));
    }
    if rights.header.cmsg_type != libc::SCM_RIGHTS {
        // The kernel drops a descriptor for which there is no room.
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    // SAFETY: the kernel has just made this descriptor for us.
    Ok((unsafe { OwnedFd::from_raw_fd(rights.descriptor) }, length))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::thread::JoinHandleExt;

    use super::*;

    #[test]
    fn signals_do_not_prolong_the_wait_for_a_stopped_exporter() {
        extern "C" fn tick(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGALRM, tick as *const () as libc::sighandler_t) };
        let socket = random().unwrap();
        let _silent = UnixListener::bind_addr(&address(socket).unwrap()).unwrap();
        let importer = thread::spawn(move || Grant { socket, secret: 1 }.fetch(0));
        let start = Instant::now();
        while !importer.is_finished() {
            assert!(start.elapsed() < 20 * PATIENCE, "the importer still waits");
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(importer.as_pthread_t(), libc::SIGALRM) };
            thread::sleep(Duration::from_millis(10));
        }
        let error = importer.join().unwrap().unwrap_err();
        assert!(error.message().contains("does not answer"), "{error}");
    }

    #[test]
    fn asking_a_dead_exporter_raises_no_signal() {
        let (near, _) = UnixStream::pair().unwrap();
        // A blocked signal stays pending, even one that the process ignores.
        let importer = move || {
            let error = ask(&near, [1, 0]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
            // SAFETY: the set is a valid place.
            unsafe {
                let mut pending = mem::zeroed();
                libc::sigpending(&mut pending);
                assert_eq!(libc::sigismember(&pending, libc::SIGPIPE), 0);
            }
        };
        spawn("importer", importer).unwrap().join().unwrap();
    }

    #[test]
    fn a_ticket_yields_the_descriptor_until_it_is_withdrawn() {
        static EXPORTS: Exports = Exports::new();
        let (mut near, far) = UnixStream::pair().unwrap();
        let make = move |offset| Some((far.try_clone().ok()?.into(), 2 * offset));
        let grant = EXPORTS.export(make).unwrap();

        let (fetched, length) = grant.fetch(21).unwrap();
        assert_eq!(length, 42);
        let mut fetched = UnixStream::from(fetched);
        fetched.write_all(b"x").unwrap();
        let mut byte = [0];
        near.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");

        let secret = !grant.secret;
        assert!(Grant { secret, ..grant }.fetch(0).is_err());
        EXPORTS.withdraw(grant.secret);
        let error = grant.fetch(0).unwrap_err();
        assert!(error.message().contains("has withdrawn"), "{error}");
    }
}
