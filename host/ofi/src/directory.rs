//! Hands a worker's address to the holders of its short name, whatever the application is doing.
//!
//! A thread listens on an abstract Unix socket and on a few TCP ports. It reads nothing: whoever
//! connects gets the address, masked by a stream that only the name's digest yields.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use if_addrs::{IfAddr, Interface};
use memlane::{Address, Context, Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags};
use siphasher::sip128::SipHasher24;

use crate::name::{Body, Digest, Name, SHORT};

/// How long each round waits for each port. The first is short, since a port may be on a network
/// that drops what is sent to it.
const ROUNDS: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(25),
];

pub struct Directory {
    pub body: Body,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

fn block(digest: Digest, number: u64) -> [u8; 16] {
    SipHasher24::new_with_key(&digest.0)
        .hash(&number.to_le_bytes())
        .as_bytes()
}

/// Its own inverse.
fn masked(digest: Digest, bytes: &[u8]) -> Vec<u8> {
    let stream = (1..).flat_map(|number| block(digest, number));
    bytes
        .iter()
        .zip(stream)
        .map(|(byte, mask)| byte ^ mask)
        .collect()
}

/// A word that stands for the worker and gives nothing away.
pub fn label(digest: Digest) -> String {
    format!("{:032x}", u128::from_le_bytes(block(digest, 0)))
}

fn local_name(digest: Digest) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("memlane-ofi-{}", label(digest)))
}

/// The addresses to listen on, IPv4 first. `net_devices` limits them if it names any interface.
fn own_addresses(context: &Context) -> io::Result<Vec<IpAddr>> {
    let mut interfaces = if_addrs::get_if_addrs()?;
    let settings = context.settings();
    let devices = settings
        .iter()
        .find(|setting| setting.name == "net_devices");
    let devices: Vec<_> = devices
        .iter()
        .flat_map(|devices| devices.value.split(','))
        .collect();
    let is_named = |name: &str| devices.contains(&name);
    if is_named("lo") || interfaces.iter().any(|interface| is_named(&interface.name)) {
        interfaces.retain(|interface| is_named(&interface.name));
    }
    // The Unix socket reaches as far as loopback does.
    interfaces.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    interfaces.sort_by_key(|interface| (!interface.is_oper_up(), interface.ip().is_ipv6()));
    Ok(interfaces.iter().map(Interface::ip).collect())
}

impl Directory {
    pub fn start(context: &Context, address: &Address) -> Result<Self> {
        Self::listen(context, address).map_err(|error| {
            let text = format!("cannot offer the endpoint's address to its peers: {error}");
            Error::new(ErrorKind::System, text)
        })
    }

    fn listen(context: &Context, address: &Address) -> io::Result<Self> {
        let digest = Digest::of(address);
        let mut listeners = vec![OwnedFd::from(UnixListener::bind_addr(&local_name(
            digest,
        )?)?)];
        let mut ports = Vec::new();
        for listener in own_addresses(context)?
            .into_iter()
            .flat_map(|ip| TcpListener::bind((ip, 0)))
        {
            let more = [&ports[..], &[listener.local_addr()?]].concat();
            let body = Body::Directory(digest, more.clone());
            if (Name {
                body,
                length: SHORT,
            })
            .to_bytes()
            .is_some()
            {
                ports = more;
                listeners.push(listener.into());
            }
        }
        for listener in &listeners {
            rustix::io::ioctl_fionbio(listener, true)?;
            // Every rank of a job may ask at once.
            rustix::net::listen(listener, i32::MAX)?;
        }
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (answer, signal) = (masked(digest, address.as_bytes()), stop.clone());
        let thread = spawn_without_signals(move || serve(&listeners, &signal, &answer))?;
        Ok(Self {
            body: Body::Directory(digest, ports),
            stop,
            thread: Some(thread),
            process: std::process::id(),
        })
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process != std::process::id() {
            // A forked child has no such thread, and must not stop its parent's.
            return std::mem::forget(thread);
        }
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            thread.map(JoinHandle::join);
        }
    }
}

/// The application's handlers and `sigwait` calls see what they would without the thread.
fn spawn_without_signals(body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. A new thread inherits this one's mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new()
            .name("memlane-names".into())
            .spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

fn serve(listeners: &[OwnedFd], stop: &OwnedFd, answer: &[u8]) {
    loop {
        let watched = [stop].into_iter().chain(listeners);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
            return;
        }
        for listener in listeners {
            match rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                // A new socket's buffer takes a whole address.
                Ok(client) => _ = rustix::net::send(&client, answer, SendFlags::NOSIGNAL),
                Err(Errno::AGAIN) => {}
                // Such as no descriptor being free. The client keeps its place meanwhile.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

fn read_answer(digest: Digest, stream: impl Read) -> io::Result<Address> {
    let mut answer = Vec::new();
    stream
        .take(Address::MAX_LENGTH as u64)
        .read_to_end(&mut answer)?;
    let address = Address::from_bytes(&masked(digest, &answer)).ok();
    (address.filter(|address| Digest::of(address) == digest))
        .ok_or_else(|| io::Error::other("something else answers there"))
}

fn is_on_subnet(interface: &Interface, ip: IpAddr) -> bool {
    match (&interface.addr, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
        _ => false,
    }
}

/// Asks a peer's directory for its address.
pub fn fetch(digest: Digest, ports: &[SocketAddr]) -> Result<Address> {
    let nearby = local_name(digest)
        .and_then(|name| UnixStream::connect_addr(&name))
        .and_then(|stream| {
            stream.set_read_timeout(Some(ROUNDS.iter().sum()))?;
            read_answer(digest, stream)
        });
    let mut failures = match nearby {
        Ok(address) => return Ok(address),
        Err(error) => vec![format!("this node: {error}")],
    };
    // An address that this side has too, as with `docker0`, would lead back here.
    let (own, mut ports) = (if_addrs::get_if_addrs().unwrap_or_default(), ports.to_vec());
    ports.retain(|port| own.iter().all(|own| own.ip() != port.ip()));
    ports.sort_by_key(|port| !own.iter().any(|own| is_on_subnet(own, port.ip())));
    for limit in ROUNDS {
        for port in std::mem::take(&mut ports) {
            let answer = TcpStream::connect_timeout(&port, limit).and_then(|stream| {
                stream.set_read_timeout(Some(limit))?;
                read_answer(digest, stream)
            });
            let is_silence =
                |kind| matches!(kind, io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock);
            match answer {
                Ok(address) => return Ok(address),
                Err(error) if is_silence(error.kind()) => ports.push(port),
                Err(error) => failures.push(format!("{port}: {error}")),
            }
        }
    }
    failures.extend(ports.iter().map(|port| format!("{port}: no answer")));
    let text = format!(
        "cannot fetch a peer's address ({}); if it is still running, name an IP interface that \
         leads to it in MEMLANE_NET_DEVICES",
        failures.join("; ")
    );
    Err(Error::new(ErrorKind::Unreachable, text))
}
