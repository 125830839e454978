//! The connecting side of the exchange. It leaves the waiting to its caller.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind as IoKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use super::RETRY;
use crate::wire::address::Address;
use crate::wire::masked::OVERHEAD;
use crate::wire::password::{CHALLENGE, Greeter, tag};
use crate::{Error, ErrorKind, Result};

/// The longest pause before a crowded listener is asked again.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

enum Verdict {
    Address(Vec<u8>),
    WrongPassword,
    Crowded,
    /// The server does not follow the exchange.
    Foreign,
}

/// The attempts to get the address from one server.
pub struct Client<'a> {
    wait: &'a mut dyn FnMut(Duration),
    /// This side's end of the last connection.
    local: Option<SocketAddr>,
    server: SocketAddr,
    started: Instant,
    timeout: Duration,
}

impl<'a> Client<'a> {
    pub fn new(wait: &'a mut dyn FnMut(Duration), server: SocketAddr, timeout: Duration) -> Self {
        Self {
            wait,
            local: None,
            server,
            started: Instant::now(),
            timeout,
        }
    }

    /// Also returns this side's end of the connection.
    pub fn fetch(mut self, password: &[u8]) -> Result<(Address, SocketAddr)> {
        let (server, mut pause) = (self.server, 2 * RETRY);
        let (kind, why) = loop {
            break match self.ask(password) {
                Ok(Verdict::Address(bytes)) => {
                    return Ok((Address::from_bytes(&bytes)?, self.local.unwrap_or(server)));
                }
                Ok(Verdict::Crowded) if self.started.elapsed() < self.timeout => {
                    // Clients that were turned away together should not come back together.
                    let share = RandomState::new().hash_one(()) as u8;
                    pause = (2 * pause).min(LONGEST_PAUSE);
                    let left = self.timeout.saturating_sub(self.started.elapsed());
                    let pause = left.min(pause * share.into() / 255);
                    (self.wait)(pause);
                    continue;
                }
                Ok(Verdict::Crowded) => (
                    ErrorKind::TimedOut,
                    "it stays crowded with other clients; allow more time".into(),
                ),
                Ok(Verdict::WrongPassword) => (ErrorKind::Access, "the password is wrong".into()),
                Ok(Verdict::Foreign) => (
                    ErrorKind::Access,
                    "it is not a listener of this Memlane release that knows the password".into(),
                ),
                Err(error) if error.kind() == IoKind::TimedOut => {
                    (ErrorKind::TimedOut, error.to_string())
                }
                Err(error) => (ErrorKind::Unreachable, error.to_string()),
            };
        };
        Err(Error::new(
            kind,
            format!("cannot connect to {server}: {why}"),
        ))
    }

    fn ask(&mut self, password: &[u8]) -> io::Result<Verdict> {
        let (stream, (greeter, greeting)) = (self.dial()?, Greeter::new(password));
        self.local = stream.local_addr().ok();
        let challenge = self.exchange(&stream, &greeting, CHALLENGE)?;
        if challenge == [tag::CROWDED] {
            return Ok(Verdict::Crowded);
        }
        let Some(key) = greeter.accept(&challenge) else {
            return Ok(Verdict::Foreign);
        };
        let proof = key.proof()?;
        let verdict = self.exchange(&stream, &proof, 1 + OVERHEAD + Address::MAX_LENGTH)?;
        Ok(match verdict[..] {
            [tag::CROWDED] => Verdict::Crowded,
            [tag::WRONG_PASSWORD] => Verdict::WrongPassword,
            _ => (key.granted(&verdict)).map_or(Verdict::Foreign, Verdict::Address),
        })
    }

    fn dial(&self) -> io::Result<TcpStream> {
        let family = match self.server {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        match net::connect(&socket, &self.server) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends a record, and reads until the answer has `most` bytes or the server hangs up.
    fn exchange(
        &mut self,
        mut stream: &TcpStream,
        record: &[u8],
        most: usize,
    ) -> io::Result<Vec<u8>> {
        let (mut unsent, mut answer) = (record, Vec::new());
        loop {
            if !unsent.is_empty() {
                match net::send(stream, unsent, SendFlags::NOSIGNAL) {
                    Ok(count) => unsent = &unsent[count..],
                    // A refusal may be waiting to be read.
                    Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            let room = (most - answer.len()) as u64;
            match stream.by_ref().take(room).read_to_end(&mut answer) {
                Err(error) if error.kind() == IoKind::WouldBlock => {}
                Err(error) if error.kind() != IoKind::ConnectionReset => return Err(error),
                _ => return Ok(answer),
            }
            if self.started.elapsed() >= self.timeout {
                return Err(IoKind::TimedOut.into());
            }
            (self.wait)(RETRY);
        }
    }
}
