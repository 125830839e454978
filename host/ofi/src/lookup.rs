//! Fetches addresses from peers' directories. That can take seconds, so threads do it, which last
//! only while there is something to fetch.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use if_addrs::Interface;
use memlane::{Address, Context, Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::directory::{local_name, read_answer};
use crate::interfaces::{Interfaces, bind_to_device, is_on_subnet, setting, socket_for};
use crate::name::Digest;

/// How long each round waits for each route. The first is short, since a port may be on a network
/// that drops what is sent to it.
const ROUNDS: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(25),
];
const MAX_THREADS: usize = 16;
/// How many of this node's addresses are tried as the source for a port that is not on their subnet.
const MAX_SOURCES: usize = 4;

type Report = Box<dyn Fn(Digest, Result<Address>) + Send + Sync>;

pub struct Resolver(Arc<Shared>);

struct Shared {
    devices: String,
    report: Report,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    questions: VecDeque<(Digest, Vec<SocketAddr>)>,
    threads: usize,
}

impl Resolver {
    /// Each answer goes to `report`, on some thread.
    pub fn new(context: &Context, report: Report) -> Self {
        Self(Arc::new(Shared {
            devices: setting(context, "net_devices"),
            report,
            pool: Mutex::default(),
        }))
    }

    pub fn ask(&self, digest: Digest, ports: &[SocketAddr]) -> Result<()> {
        let mut pool = self.0.pool();
        if pool.threads < MAX_THREADS {
            let shared = self.0.clone();
            match memlane_plugin_api::process::thread::spawn("memlane-lookup", move || {
                shared.serve()
            }) {
                Ok(_) => pool.threads += 1,
                Err(_) if pool.threads > 0 => {}
                Err(error) => {
                    let text = format!(
                        "cannot start a thread to fetch a peer's address: {error}; raise RLIMIT_NPROC"
                    );
                    return Err(Error::new(ErrorKind::System, text));
                }
            }
        }
        pool.questions.push_back((digest, ports.into()));
        Ok(())
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.0.pool().questions.clear();
    }
}

impl Shared {
    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        loop {
            let mut pool = self.pool();
            let Some((digest, ports)) = pool.questions.pop_front() else {
                pool.threads -= 1;
                return;
            };
            drop(pool);
            (self.report)(digest, fetch(digest, &ports, &self.devices));
        }
    }
}

/// Each port with the interface to leave from, the likeliest first. Without one, the kernel chooses.
fn routes<'a>(
    interfaces: &'a Interfaces,
    ports: &[SocketAddr],
) -> Vec<(SocketAddr, Option<&'a Interface>)> {
    let (mut near, mut routed, mut by_source) = (Vec::new(), Vec::new(), Vec::new());
    // An address that this side has too, as with `docker0`, would lead back here.
    for &port in ports.iter().filter(|port| !interfaces.has(port.ip())) {
        let sources =
            (interfaces.allowed.iter()).filter(|own| own.ip().is_ipv4() == port.is_ipv4());
        let (on_subnet, others): (Vec<_>, Vec<_>) =
            sources.partition(|own| is_on_subnet(own, port.ip()));
        near.extend(on_subnet.first().map(|&source| (port, Some(source))));
        routed.extend((on_subnet.is_empty() && !interfaces.is_limited).then_some((port, None)));
        by_source.extend(
            others
                .into_iter()
                .take(MAX_SOURCES)
                .map(|source| (port, Some(source))),
        );
    }
    [near, routed, by_source].concat()
}

/// With `is_limited`, it leaves by the source's interface whatever the routing table prefers.
fn connect(
    port: SocketAddr,
    source: Option<&Interface>,
    is_limited: bool,
    limit: Duration,
) -> io::Result<TcpStream> {
    let socket = socket_for(port.ip())?;
    if let (Some(source), true) = (source, is_limited) {
        bind_to_device(&socket, source);
    }
    if let Some(source) = source {
        net::bind(&socket, &SocketAddr::new(source.ip(), 0))?;
    }
    for timeout in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, timeout, Some(limit))?;
    }
    match net::connect(&socket, &port) {
        Ok(()) => Ok(socket.into()),
        Err(Errno::INPROGRESS | Errno::INTR) => Err(io::ErrorKind::TimedOut.into()),
        Err(error) => Err(error.into()),
    }
}

/// Fails for what this process or node has run out of, which says nothing about the peer.
fn check_resources(error: &io::Error) -> Result<()> {
    let remedy = match Errno::from_io_error(error) {
        Some(Errno::MFILE) => "raise RLIMIT_NOFILE",
        Some(Errno::NFILE) => "raise fs.file-max",
        Some(Errno::NOMEM | Errno::NOBUFS) => "free some memory",
        _ => return Ok(()),
    };
    let text = format!("cannot fetch a peer's address: {error}; {remedy}");
    Err(Error::new(ErrorKind::Limit, text))
}

/// Asks a peer's directory for its address.
fn fetch(digest: Digest, ports: &[SocketAddr], devices: &str) -> Result<Address> {
    let nearby = local_name(digest)
        .and_then(|name| UnixStream::connect_addr(&name))
        .and_then(|stream| {
            stream.set_read_timeout(Some(ROUNDS.iter().sum()))?;
            read_answer(digest, stream)
        });
    let mut failures = match nearby {
        Ok(address) => return Ok(address),
        Err(error) => check_resources(&error).map(|()| vec![format!("this node: {error}")])?,
    };
    let interfaces = Interfaces::list(devices).map_err(|error| {
        Error::new(
            ErrorKind::System,
            format!("cannot list the network interfaces: {error}"),
        )
    })?;
    let mut routes = routes(&interfaces, ports);
    for limit in ROUNDS {
        for (port, source) in std::mem::take(&mut routes) {
            let stream = connect(port, source, interfaces.is_limited, limit);
            let is_silence =
                |kind| matches!(kind, io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock);
            match stream.and_then(|stream| read_answer(digest, stream)) {
                Ok(address) => return Ok(address),
                Err(error) if is_silence(error.kind()) => routes.push((port, source)),
                Err(error) => {
                    check_resources(&error)?;
                    failures.push(format!("{port}: {error}"));
                }
            }
        }
    }
    failures.extend(routes.iter().map(|(port, _)| format!("{port}: no answer")));
    failures.dedup();
    let text = format!(
        "cannot fetch a peer's address ({}); if it is still running, name an IP interface that \
         leads to it in MEMLANE_NET_DEVICES",
        failures.join("; ")
    );
    Err(Error::new(ErrorKind::Unreachable, text))
}
