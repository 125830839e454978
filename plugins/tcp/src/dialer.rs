//! The connecting side of the handshake. Candidates are started one after another and race; only
//! the first that proves itself is sent the last record, so the peer accepts exactly one.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use crate::address::Identity;
use crate::candidates::{Candidate, abridged};
use crate::fork::Socket;
use crate::handshake::{self, ANSWER, Nonce, Record, Secret, Verdict};
use crate::poller::{Poller, Source};
use crate::socket::{self, Silence};

/// How long each of the `FAVOURITES` has to itself.
const HEAD_START: Duration = Duration::from_millis(250);
/// The candidates after these follow each other after only `PACE`.
const FAVOURITES: usize = 4;
const PACE: Duration = Duration::from_millis(5);
/// With this many attempts, the oldest unanswered one that is no favourite gives way to the next.
const MAX_ATTEMPTS: usize = 64;
/// How often a crowded listener is tried again.
const RETRIES: u32 = 100;
/// How often one is that was reached by the wrong interface, a `HEAD_START` apart. Its kernel takes
/// five seconds to correct this side's neighbour table.
const DETOURS: u32 = 32;

pub struct Dialer {
    secret: Secret,
    own: Identity,
    slot: usize,
    timeout: Duration,
    waiting: VecDeque<Candidate>,
    /// Candidates to try again, and when.
    deferred: VecDeque<(Instant, Candidate)>,
    attempts: Vec<Attempt>,
    next_start: Instant,
    retries: u32,
    detours: u32,
    failures: Vec<String>,
}

struct Attempt {
    candidate: Candidate,
    socket: Socket,
    started: Instant,
    nonce: Nonce,
    greeted: bool,
    record: Record,
    silence: Silence,
}

enum Step {
    Waiting,
    Connected,
    TryAgain,
    WrongInterface,
}

impl Dialer {
    pub fn new(
        secret: Secret,
        own: Identity,
        candidates: Vec<Candidate>,
        slot: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            secret,
            own,
            slot,
            timeout,
            waiting: candidates.into(),
            deferred: VecDeque::new(),
            attempts: Vec::new(),
            next_start: Instant::now(),
            retries: 0,
            detours: 0,
            failures: Vec::new(),
        }
    }

    /// Starts the next candidates that are due. An error is this side's own, such as a limit.
    pub fn start(&mut self, poller: &Poller, now: Instant) -> Result<()> {
        if self.deferred.front().is_some_and(|&(due, _)| due <= now) {
            (self.waiting).extend(self.deferred.pop_front().map(|(_, candidate)| candidate));
        }
        while self.attempts.is_empty() || now >= self.next_start {
            let Some(candidate) = self.waiting.pop_front() else {
                break;
            };
            self.make_room(poller);
            let failed = |error| Error::system("open a tcp connection", error);
            let nonce = handshake::random()?;
            let socket = socket::new(candidate.target).map_err(failed)?;
            socket::configure(&socket, self.timeout).map_err(failed)?;
            if let Err(cause) = connect(&socket, &candidate) {
                self.failures.push(format!("{candidate}: {cause}"));
                continue;
            }
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            poller
                .add(&socket, Source::Link(self.slot), interest)
                .map_err(failed)?;
            // On loopback it is up already. Otherwise `advance` says hello or finds the error.
            let greeted = net::getpeername(&socket).is_ok()
                && handshake::write(&socket, &self.secret.hello(&nonce)).is_ok();
            self.attempts.push(Attempt {
                candidate,
                socket,
                started: now,
                nonce,
                greeted,
                record: Record::EMPTY,
                silence: Silence::default(),
            });
            let is_favourite = self.attempts.len() + self.failures.len() <= FAVOURITES;
            self.next_start = now + if is_favourite { HEAD_START } else { PACE };
        }
        Ok(())
    }

    fn make_room(&mut self, poller: &Poller) {
        if self.attempts.len() >= MAX_ATTEMPTS
            && let Some(index) = (FAVOURITES..MAX_ATTEMPTS).find(|&at| !self.attempts[at].greeted)
        {
            let candidate = self.attempts.remove(index).end(poller);
            self.failures.push(format!("{candidate}: no answer"));
        }
    }

    /// The socket once the handshake is done. It is still in the epoll set.
    pub fn advance(&mut self, poller: &Poller, now: Instant) -> Result<Option<Socket>> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            let step = attempt.advance(&self.secret, &self.own, self.timeout, now);
            match step {
                Ok(Step::Waiting) => {
                    index += 1;
                    continue;
                }
                Ok(Step::Connected) => return Ok(Some(self.attempts.remove(index).socket)),
                _ => {}
            }
            let candidate = self.attempts.remove(index).end(poller);
            match step {
                Ok(Step::TryAgain) if self.retries < RETRIES => {
                    self.retries += 1;
                    self.waiting.push_front(candidate);
                }
                Ok(Step::WrongInterface) if self.detours < DETOURS => {
                    self.detours += 1;
                    self.deferred.push_back((now + HEAD_START, candidate));
                }
                Ok(Step::WrongInterface) => self.failures.push(format!(
                    "{candidate}: the connection would use an interface that the peer's \
                     MEMLANE_NET_DEVICES excludes; check the routes and net.ipv4.conf.all.arp_ignore"
                )),
                Ok(_) => self.failures.push(format!("{candidate}: it stays crowded")),
                Err(cause) => self.failures.push(format!("{candidate}: {cause}")),
            }
            self.next_start = now;
        }
        self.start(poller, now)?;
        if self.attempts.is_empty() && self.deferred.is_empty() {
            let message = match self.failures.as_slice() {
                [] => "this side closed the connection before it was up".into(),
                failures => format!("cannot connect to {}", abridged(failures, "; nor to ")),
            };
            return Err(Error::new(Status::PEER_FAILED, message));
        }
        Ok(None)
    }

    /// Gives up, so that `advance` fails.
    pub fn end(&mut self, poller: &Poller) {
        self.waiting.clear();
        self.deferred.clear();
        self.failures.clear();
        for attempt in self.attempts.drain(..) {
            attempt.end(poller);
        }
    }
}

/// Binds the socket as the candidate asks, and starts to connect.
fn connect(socket: &Socket, candidate: &Candidate) -> std::result::Result<(), String> {
    if let Some(device) = &candidate.device {
        socket::bind_to_device(socket, device).map_err(|error| match error {
            Errno::PERM => "the route leaves by another interface, and binding to this one takes \
                            Linux 5.7 or CAP_NET_RAW; add a routing rule for its address"
                .into(),
            error => error.to_string(),
        })?;
    }
    let bind = |source| socket::bind_to_source(socket, source);
    let bound = candidate.source.map_or(Ok(()), bind);
    match bound.and_then(|()| net::connect(socket, &candidate.target)) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}

impl Attempt {
    fn advance(
        &mut self,
        secret: &Secret,
        own: &Identity,
        timeout: Duration,
        now: Instant,
    ) -> std::result::Result<Step, String> {
        let silent = || format!("no answer within MEMLANE_PEER_TIMEOUT ({timeout:?})");
        if !self.greeted {
            match handshake::write(&self.socket, &secret.hello(&self.nonce)) {
                Err(Errno::AGAIN) if now - self.started < timeout => return Ok(Step::Waiting),
                Err(Errno::AGAIN) => return Err(silent()),
                // A refusal may be waiting to be read.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => self.greeted = true,
                Err(error) => return Err(error.to_string()),
            }
        }
        let answer = match self.record.read(&self.socket, ANSWER) {
            Ok(Some(answer)) => answer,
            // A peer that is merely busy may take as long as it likes.
            Ok(None) if !self.silence.exceeds(&self.socket, timeout, now) => {
                return Ok(Step::Waiting);
            }
            Ok(None) | Err(Errno::TIMEDOUT) => return Err(silent()),
            Err(Errno::CONNRESET) => {
                return Err("it hung up; the worker has ended, or another has its port".into());
            }
            Err(error) => return Err(error.to_string()),
        };
        match secret.check_answer(&self.nonce, answer) {
            Some((Verdict::Welcome, listener)) => {
                handshake::write(&self.socket, &secret.confirm(&listener, own))
                    .map(|()| Step::Connected)
                    .map_err(|error| error.to_string())
            }
            Some((Verdict::TryAgain, _)) => Ok(Step::TryAgain),
            Some((Verdict::WrongInterface, _)) => Ok(Step::WrongInterface),
            Some((Verdict::OutOfDescriptors, _)) => Err(
                "the peer has used up its RLIMIT_NOFILE; raise it there with `ulimit -n`".into(),
            ),
            None => Err("what listens there does not know the address's secret".into()),
        }
    }

    fn end(self, poller: &Poller) -> Candidate {
        poller.remove(&self.socket);
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        self.candidate
    }
}
