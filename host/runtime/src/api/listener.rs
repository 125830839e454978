//! Connecting by host and port. A listener only hands out its worker's address, to clients that
//! present its password; the traffic then takes the best lane as usual.
//!
//! The client sends the magic and the password in one fixed-size greeting. The server answers with
//! the address and closes.

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use slotmap::SlotMap;

use super::sleep::Sleep;
use super::worker::Worker;
use crate::protocol::Endpoint;
use crate::wire::address::Address;
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 7] = b"MLlist1";
const MAX_PASSWORD: usize = 120;
const GREETING: usize = MAGIC.len() + 1 + MAX_PASSWORD;
/// Clients that have not finished; beyond this, the oldest is dropped.
const MAX_CLIENTS: usize = 64;
const CLIENT_TIME: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(1);

slotmap::new_key_type! {
    pub struct ListenerId;
}

crate::handle::handle! {
    /// A TCP port on which a worker gives out its address.
    Listener(ListenerId)
}

#[derive(Default)]
pub(super) struct Listeners {
    ports: SlotMap<ListenerId, (TcpListener, [u8; GREETING])>,
    clients: Vec<Client>,
}

struct Client {
    stream: TcpStream,
    expected: [u8; GREETING],
    greeting: Vec<u8>,
    sent: usize,
    deadline: Duration,
}

fn greeting(password: &[u8]) -> Result<[u8; GREETING]> {
    if password.len() > MAX_PASSWORD {
        return Err(Error::new(
            ErrorKind::Limit,
            format!(
                "the password has {} bytes, and at most {MAX_PASSWORD} are allowed",
                password.len()
            ),
        ));
    }
    let mut greeting = [0; GREETING];
    let _ =
        (&mut greeting[..]).write_all(&[&MAGIC[..], &[password.len() as u8], password].concat());
    Ok(greeting)
}

/// Writes what the socket takes of `bytes` from `sent` on. True when all are written.
fn write_some(stream: &TcpStream, bytes: &[u8], sent: &mut usize) -> std::io::Result<bool> {
    if *sent < bytes.len() {
        *sent += rustix::net::send(stream, &bytes[*sent..], SendFlags::NOSIGNAL)?;
    }
    Ok(*sent == bytes.len())
}

impl Client {
    /// True when it is finished, one way or the other.
    fn serve(&mut self, address: &Address) -> std::io::Result<bool> {
        (&self.stream)
            .take((GREETING - self.greeting.len()) as u64)
            .read_to_end(&mut self.greeting)?;
        // Every byte is compared, so that the time tells nothing about the password.
        let difference = self
            .greeting
            .iter()
            .zip(&self.expected)
            .fold(0, |difference, (a, b)| difference | (a ^ b));
        Ok(self.greeting.len() < GREETING
            || difference != 0
            || write_some(&self.stream, address.as_bytes(), &mut self.sent)?)
    }
}

impl Listeners {
    pub(super) fn serve(&mut self, address: &Address, sleep: &Sleep, now: Duration) -> usize {
        let mut served = 0;
        let mut is_finished = |client: &mut Client| {
            let is_finished = client.serve(address).unwrap_or_else(|error| {
                error.kind() != IoKind::WouldBlock || now > client.deadline
            });
            served += usize::from(is_finished);
            is_finished
        };
        self.clients.retain_mut(|client| !is_finished(client));
        for (port, expected) in self.ports.values() {
            for (stream, _) in std::iter::from_fn(|| port.accept().ok()).take(MAX_CLIENTS) {
                let mut client = Client {
                    stream,
                    expected: *expected,
                    greeting: Vec::new(),
                    sent: 0,
                    deadline: now + CLIENT_TIME,
                };
                if client.stream.set_nonblocking(true).is_ok()
                    && !is_finished(&mut client)
                    && sleep.watch(client.stream.as_fd()).is_ok()
                {
                    self.clients.push(client);
                }
            }
        }
        self.clients
            .drain(..self.clients.len().saturating_sub(MAX_CLIENTS));
        served
    }

    pub(super) fn longest_sleep(&self) -> Option<Duration> {
        self.clients
            .iter()
            .map(|client| if client.sent > 0 { RETRY } else { CLIENT_TIME })
            .min()
    }
}

impl Worker {
    /// Listens on a host and port; port 0 picks one. Whoever can reach it and knows `password`,
    /// which may be empty and travels in the clear, can connect. New peers are reported to
    /// [`on_endpoint_event`](Self::on_endpoint_event).
    pub fn listen(&mut self, on: impl ToSocketAddrs, password: &[u8]) -> Result<Listener> {
        let expected = greeting(password)?;
        let port = TcpListener::bind(on)
            .and_then(|port| port.set_nonblocking(true).map(|()| port))
            .map_err(|error| Error::system("listen", error))?;
        self.0.sleep.watch(port.as_fd())?;
        Ok(Listener(self.0.listeners.ports.insert((port, expected))))
    }

    /// The host and port that a listener is bound to.
    pub fn listener_address(&self, listener: Listener) -> Result<SocketAddr> {
        let (port, _) = self
            .0
            .listeners
            .ports
            .get(listener.0)
            .ok_or_else(unknown_listener)?;
        port.local_addr()
            .map_err(|error| Error::system("ask for the listener's address", error))
    }

    /// Stops a listener. Its peers stay connected.
    pub fn close_listener(&mut self, listener: Listener) -> Result<()> {
        self.0
            .listeners
            .ports
            .remove(listener.0)
            .map(drop)
            .ok_or_else(unknown_listener)
    }

    /// Connects to the worker that listens on a host and port. It makes progress while it waits.
    pub fn connect_to(
        &mut self,
        server: impl ToSocketAddrs,
        password: &[u8],
        timeout: Duration,
    ) -> Result<Endpoint> {
        let (greeting, started) = (greeting(password)?, Instant::now());
        let candidates = server.to_socket_addrs().map_err(|error| {
            Error::new(
                ErrorKind::Unreachable,
                format!("cannot find the listener: {error}"),
            )
        })?;
        let candidates: Vec<SocketAddr> = candidates.collect();
        let mut failure = Error::new(
            ErrorKind::Unreachable,
            "cannot find the listener: the host has no address",
        );
        for (tried, &candidate) in candidates.iter().enumerate() {
            let share =
                timeout.saturating_sub(started.elapsed()) / (candidates.len() - tried) as u32;
            match self.ask_listener(candidate, &greeting, share) {
                Ok(answer) if !answer.is_empty() => {
                    let endpoint = self.connect(&Address::from_bytes(&answer)?)?;
                    return self.establish(endpoint).map(|()| endpoint);
                }
                Ok(_) => {
                    failure = Error::new(
                        ErrorKind::Access,
                        format!(
                            "{candidate} gave no address: the password is wrong, or it is not a Memlane listener"
                        ),
                    )
                }
                Err(error) => {
                    let kind = if error.kind() == IoKind::TimedOut {
                        ErrorKind::TimedOut
                    } else {
                        ErrorKind::Unreachable
                    };
                    failure = Error::new(kind, format!("cannot connect to {candidate}: {error}"));
                }
            }
        }
        Err(failure)
    }

    fn ask_listener(
        &mut self,
        server: SocketAddr,
        greeting: &[u8],
        timeout: Duration,
    ) -> std::io::Result<Vec<u8>> {
        let family = if server.is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        let stream = TcpStream::from(rustix::net::socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?);
        rustix::net::connect(&stream, &server).or_else(|error| {
            if error == rustix::io::Errno::INPROGRESS {
                Ok(())
            } else {
                Err(error)
            }
        })?;
        let (started, mut sent, mut answer) = (Instant::now(), 0, Vec::new());
        loop {
            let room = (Address::MAX_LENGTH - answer.len()) as u64;
            let step = write_some(&stream, greeting, &mut sent)
                .and_then(|_| (&stream).take(room).read_to_end(&mut answer));
            match step {
                Err(error) if error.kind() == IoKind::WouldBlock && started.elapsed() < timeout => {
                    self.wait_until(Some(RETRY), |_| false)
                }
                Err(error) if error.kind() == IoKind::WouldBlock => {
                    return Err(IoKind::TimedOut.into());
                }
                step => return step.map(|_| answer),
            };
        }
    }
}

fn unknown_listener() -> Error {
    Error::invalid("the listener is not valid: it was closed, or belongs to another worker")
}
