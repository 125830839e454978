//! The connecting side of the handshake. Candidates are started one after another and race; only
//! the first that proves itself is sent the last record, so the peer accepts exactly one.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use crate::address::Identity;
use crate::fork::Socket;
use crate::handshake::{self, ANSWER, Nonce, Record, Secret, Verdict};
use crate::poller::{Poller, Source};
use crate::socket::{self, Silence};

/// How long a candidate has to itself.
const HEAD_START: Duration = Duration::from_millis(250);
/// How often a crowded listener is tried again.
const RETRIES: u32 = 100;

pub struct Dialer {
    secret: Secret,
    own: Identity,
    slot: usize,
    timeout: Duration,
    waiting: VecDeque<SocketAddr>,
    attempts: Vec<Attempt>,
    next_start: Instant,
    retries: u32,
    failures: Vec<String>,
}

struct Attempt {
    target: SocketAddr,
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
}

impl Dialer {
    pub fn new(
        secret: Secret,
        own: Identity,
        candidates: Vec<SocketAddr>,
        slot: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            secret,
            own,
            slot,
            timeout,
            waiting: candidates.into(),
            attempts: Vec::new(),
            next_start: Instant::now(),
            retries: 0,
            failures: Vec::new(),
        }
    }

    /// Starts the next candidates that are due. An error is this side's own, such as a limit.
    pub fn start(&mut self, poller: &Poller, now: Instant) -> Result<()> {
        while self.attempts.is_empty() || now >= self.next_start {
            let Some(target) = self.waiting.pop_front() else {
                break;
            };
            let failed = |error| Error::system("open a tcp connection", error);
            let nonce = handshake::random()?;
            let socket = socket::new(target).map_err(failed)?;
            socket::configure(&socket, self.timeout).map_err(failed)?;
            if let Err(error) = net::connect(&socket, &target)
                && error != Errno::INPROGRESS
            {
                self.failures.push(format!("{target}: {error}"));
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
                target,
                socket,
                started: now,
                nonce,
                greeted,
                record: Record::EMPTY,
                silence: Silence::default(),
            });
            self.next_start = now + HEAD_START;
        }
        Ok(())
    }

    /// The socket once the handshake is done. It is still in the epoll set.
    pub fn advance(&mut self, poller: &Poller, now: Instant) -> Result<Option<Socket>> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            let target = attempt.target;
            match attempt.advance(&self.secret, &self.own, self.timeout, now) {
                Ok(Step::Waiting) => {
                    index += 1;
                    continue;
                }
                Ok(Step::Connected) => return Ok(Some(self.attempts.remove(index).socket)),
                Ok(Step::TryAgain) if self.retries < RETRIES => {
                    self.retries += 1;
                    self.waiting.push_front(target);
                }
                Ok(Step::TryAgain) => self.failures.push(format!("{target}: it stays crowded")),
                Err(cause) => self.failures.push(format!("{target}: {cause}")),
            }
            self.attempts.remove(index).end(poller);
            self.next_start = now;
        }
        self.start(poller, now)?;
        if self.attempts.is_empty() {
            let message = match self.failures.as_slice() {
                [] => "this side closed the connection before it was up".into(),
                failures => format!("cannot connect to {}", failures.join("; nor to ")),
            };
            return Err(Error::new(Status::PEER_FAILED, message));
        }
        Ok(None)
    }

    /// Gives up, so that `advance` fails.
    pub fn end(&mut self, poller: &Poller) {
        self.waiting.clear();
        self.failures.clear();
        self.attempts
            .drain(..)
            .for_each(|attempt| attempt.end(poller));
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
                handshake::write(&self.socket, &secret.finish(&listener, own))
                    .map(|()| Step::Connected)
                    .map_err(|error| error.to_string())
            }
            Some((Verdict::TryAgain, _)) => Ok(Step::TryAgain),
            Some((Verdict::OutOfDescriptors, _)) => Err(
                "the peer has used up its RLIMIT_NOFILE; raise it there with `ulimit -n`".into(),
            ),
            None => Err("what listens there does not know the address's secret".into()),
        }
    }

    fn end(self, poller: &Poller) {
        poller.remove(&self.socket);
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
