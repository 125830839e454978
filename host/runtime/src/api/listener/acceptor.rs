//! The listening side of the exchange. It never waits, and its clients hold a fixed number of
//! places, which the host that has most of them gives up first.

use std::io::{ErrorKind as IoKind, Read};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::SendFlags;
use slotmap::SlotMap;

use super::throttle::Throttle;
use super::watched::Watched;
use super::{ListenerId, RETRY};
use crate::api::sleep::Sleep;
use crate::wire::address::Address;
use crate::wire::password::{self, GREETING, Key, PROOF, tag};

/// Places for clients that owe a record.
const MAX_UNHEARD: usize = 64;
/// Places for clients whose proof the throttle holds back. This bounds how long one waits.
const MAX_HELD: usize = 16;
/// Each costs a key exchange, which takes some hundred microseconds of the application's time.
const ACCEPTS_AT_ONCE: usize = 16;
/// How long a client has for each step.
const CLIENT_TIME: Duration = Duration::from_secs(10);
const THROTTLE_POLL: Duration = Duration::from_millis(20);

pub struct Port {
    pub socket: Watched<TcpListener>,
    pub password: Vec<u8>,
}

#[derive(Default)]
pub struct Listeners {
    pub(super) ports: SlotMap<ListenerId, Port>,
    /// Oldest first.
    clients: Vec<Client>,
    throttle: Throttle,
}

struct Client {
    listener: ListenerId,
    stream: Watched<TcpStream>,
    host: IpAddr,
    stage: Stage,
    /// The record that is being read, or what is left to write of the verdict.
    record: Vec<u8>,
    deadline: Duration,
}

enum Stage {
    Greeting,
    Proof(Key),
    /// The proof is here. Right or wrong, it waits for the throttle, or the wait would tell which.
    Held(Key),
    Verdict,
}

impl Client {
    fn send(&self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(rustix::net::send(
            &*self.stream,
            bytes,
            SendFlags::NOSIGNAL,
        )?)
    }

    /// Reads until the record has `length` bytes.
    fn fill(&mut self, length: usize) -> std::io::Result<()> {
        let mut rest = (&*self.stream).take((length - self.record.len()) as u64);
        rest.read_to_end(&mut self.record)?;
        if self.record.len() < length {
            return Err(IoKind::UnexpectedEof.into());
        }
        Ok(())
    }

    /// Goes on to the end of the exchange, or to an error such as `WouldBlock`.
    fn advance(
        &mut self,
        password: &[u8],
        address: &Address,
        throttle: &mut Throttle,
        now: Duration,
    ) -> std::io::Result<()> {
        loop {
            match &self.stage {
                Stage::Greeting => {
                    self.fill(GREETING)?;
                    let (key, challenge) =
                        password::challenge(password, &self.record).ok_or(IoKind::InvalidData)?;
                    // A new socket always has room for it.
                    self.send(&challenge)?;
                    self.record.clear();
                    self.stage = Stage::Proof(key);
                }
                Stage::Proof(key) => {
                    let key = key.clone();
                    self.fill(PROOF)?;
                    self.stage = Stage::Held(key);
                }
                Stage::Held(_) if !throttle.allows(self.host, now) => {
                    // A client that has hung up, or says more, loses its place.
                    self.deadline = now + CLIENT_TIME;
                    return self.fill(PROOF + 1);
                }
                Stage::Held(key) => {
                    self.record = if key.is_proved_by(&self.record) {
                        key.grant(address.as_bytes())?
                    } else {
                        throttle.charge(self.host, now);
                        vec![tag::WRONG_PASSWORD]
                    };
                    self.stage = Stage::Verdict;
                }
                Stage::Verdict if self.record.is_empty() => return Ok(()),
                Stage::Verdict => {
                    let sent = self.send(&self.record)?;
                    self.record.drain(..sent);
                }
            }
            self.deadline = now + CLIENT_TIME;
        }
    }

    fn is_held(&self) -> bool {
        matches!(self.stage, Stage::Held(_))
    }
}

impl Listeners {
    /// Returns how many clients have finished, one way or the other.
    pub fn serve(&mut self, address: &Address, sleep: &Sleep, now: Duration) -> usize {
        let mut served = 0;
        let mut goes_on = |client: &mut Client| {
            let goes_on = self.ports.get(client.listener).is_some_and(|port| {
                let end = client.advance(&port.password, address, &mut self.throttle, now);
                end.is_err_and(|error| error.kind() == IoKind::WouldBlock && now <= client.deadline)
            });
            served += usize::from(!goes_on);
            goes_on
        };
        self.clients.retain_mut(&mut goes_on);
        for (listener, port) in &self.ports {
            let arrivals = std::iter::from_fn(|| port.socket.accept().ok());
            for (stream, from) in arrivals.take(ACCEPTS_AT_ONCE) {
                let Ok(stream) = Watched::new(stream, sleep) else {
                    continue;
                };
                let mut client = Client {
                    listener,
                    stream,
                    host: from.ip().to_canonical(),
                    stage: Stage::Greeting,
                    record: Vec::new(),
                    deadline: now + CLIENT_TIME,
                };
                if client.stream.set_nonblocking(true).is_ok() && goes_on(&mut client) {
                    self.clients.push(client);
                }
            }
        }
        while let Some(index) = self.surplus() {
            let _ = self.clients.remove(index).send(&[tag::CROWDED]);
        }
        served
    }

    /// A client that must give up its place. Of the host with the most, that is the oldest one
    /// that owes a record, or the newest one that is held.
    fn surplus(&self) -> Option<usize> {
        let of = |is_held| {
            let clients = self.clients.iter().enumerate();
            clients.filter(move |(_, client)| client.is_held() == is_held)
        };
        let share = |is_held, host| of(is_held).filter(|(_, other)| other.host == host).count();
        // Among equals, `max_by_key` takes the last.
        let surplus = if of(true).count() > MAX_HELD {
            of(true).max_by_key(|(_, client)| share(true, client.host))
        } else if of(false).count() > MAX_UNHEARD {
            (of(false).rev()).max_by_key(|(_, client)| share(false, client.host))
        } else {
            None
        };
        surplus.map(|(index, _)| index)
    }

    pub fn longest_sleep(&self) -> Option<Duration> {
        let longest = |client: &Client| match client.stage {
            Stage::Greeting | Stage::Proof(_) => CLIENT_TIME,
            Stage::Held(_) => THROTTLE_POLL,
            Stage::Verdict => RETRY,
        };
        self.clients.iter().map(longest).min()
    }
}
