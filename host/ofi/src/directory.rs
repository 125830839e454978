//! Hands a worker's address to the holders of its short name, whatever the application is doing.
//!
//! A thread listens on an abstract Unix socket and on a few TCP ports. It reads nothing: whoever
//! connects gets the address, masked by a stream that only the name's digest yields.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use if_addrs::Interface;
use memlane::{Address, Context, Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags, sockopt};
use siphasher::sip128::SipHasher24;

use crate::interfaces::{Interfaces, bind_to_device, setting, socket_for};
use crate::name::{Body, Digest, Name, SHORT};

pub struct Directory {
    pub body: Body,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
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

pub fn local_name(digest: Digest) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("memlane-ofi-{}", label(digest)))
}

/// `tcp.port_range`, in which `0..=0` leaves the choice to the kernel.
fn port_range(text: &str) -> io::Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        _ if matches!(text.trim(), "" | "0") => Ok(0..=0),
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(io::Error::other(format!(
            "MEMLANE_TCP_PORT_RANGE is `{text}`; give one port or a range such as 40000-40999"
        ))),
    }
}

/// `None` if the address cannot be used, as while it is checked for duplicates.
fn listen_on(ip: IpAddr, range: &RangeInclusive<u16>) -> io::Result<Option<TcpListener>> {
    for port in range.clone() {
        match TcpListener::bind((ip, port)) {
            Ok(listener) => return Ok(Some(listener)),
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && port != 0 => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other(format!(
        "every port of MEMLANE_TCP_PORT_RANGE={}-{} is in use; allow two for each endpoint on a node",
        range.start(),
        range.end()
    )))
}

/// A second socket at the listener's address, which takes what arrives by the interface and answers
/// by it too. The first is left with what arrives by another, as under asymmetric routes.
fn twin_on_device(listener: &TcpListener, interface: &Interface) -> io::Result<Option<OwnedFd>> {
    let twin = socket_for(interface.ip())?;
    if !bind_to_device(&twin, interface) {
        return Ok(None);
    }
    sockopt::set_socket_reuseaddr(&twin, true)?;
    // The port is shared only for this moment, so no other directory joins it.
    sockopt::set_socket_reuseport(listener, true)?;
    sockopt::set_socket_reuseport(&twin, true)?;
    rustix::net::bind(&twin, &listener.local_addr()?)?;
    rustix::net::listen(&twin, 1)?;
    sockopt::set_socket_reuseport(listener, false)?;
    Ok(Some(twin))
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
        let (mut ports, range) = (Vec::new(), port_range(&setting(context, "tcp.port_range"))?);
        let interfaces = Interfaces::list(&setting(context, "net_devices"))?;
        for interface in &interfaces.allowed {
            let more = [&ports[..], &[SocketAddr::new(interface.ip(), u16::MAX)]].concat();
            let name = Name {
                body: Body::Directory(digest, more),
                length: SHORT,
            };
            if name.to_bytes().is_some()
                && let Some(listener) = listen_on(interface.ip(), &range)?
            {
                ports.push(listener.local_addr()?);
                if interfaces.is_limited {
                    listeners.extend(twin_on_device(&listener, interface)?);
                }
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
        let thread = memlane_plugin_api::process::thread::spawn("memlane-names", move || {
            serve(&listeners, &signal, &answer)
        })?;
        Ok(Self {
            body: Body::Directory(digest, ports),
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            thread.map(JoinHandle::join);
        }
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

pub fn read_answer(digest: Digest, stream: impl Read) -> io::Result<Address> {
    let mut answer = Vec::new();
    stream
        .take(Address::MAX_LENGTH as u64)
        .read_to_end(&mut answer)?;
    let address = Address::from_bytes(&masked(digest, &answer)).ok();
    (address.filter(|address| Digest::of(address) == digest))
        .ok_or_else(|| io::Error::other("something else answers there"))
}
