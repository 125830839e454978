//! The life of one connection, from `connect` or its acceptance until its slot is free again.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, Events, Result, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Tcp;
use crate::dialer::Dialer;
use crate::poller::Poller;
use crate::regions::Regions;
use crate::stream::Stream;

/// How long after a peer's death, and after its last bytes, more of them are waited for.
pub const LAST_WORDS: Duration = Duration::from_millis(20);

/// What all links share.
pub struct Shared {
    pub poller: Poller,
    pub regions: Regions,
    pub scratch: Vec<u8>,
}

pub enum State {
    Dialing(Box<Dialer>),
    Open(Stream),
    /// Nothing more is accepted for sending, but what was accepted still leaves.
    Closing(Stream, Closing),
    /// The host has been told, and has yet to disconnect.
    Failed(Error),
    /// The slot can be freed.
    Closed,
}

pub enum Closing {
    /// The host has shut down, and gets the peer's messages until the peer's end.
    Receiving,
    /// The peer's stream has ended. The host has been told, and has yet to disconnect.
    Reported(Error),
    /// The host has disconnected. Sends that had not completed have until then to leave.
    Disconnected(Instant),
}

pub struct Link {
    pub slot: usize,
    pub cookie: Cookie,
    pub state: State,
    pub loopback: bool,
    /// Readable once the peer's process has ended.
    pub process: Option<OwnedFd>,
    /// When to give up on a peer whose process has ended.
    pub mourning: Option<Instant>,
    /// It is in the transport's list of links to serve.
    pub listed: bool,
}

impl Link {
    #[inline]
    pub fn stream(&mut self) -> Option<&mut Stream> {
        match &mut self.state {
            State::Open(stream) | State::Closing(stream, _) => Some(stream),
            _ => None,
        }
    }

    /// Whether it waits for something that only frequent checks notice.
    pub fn in_transition(&self) -> bool {
        self.mourning.is_some()
            || matches!(
                self.state,
                State::Dialing(_) | State::Closing(_, Closing::Disconnected(_))
            )
    }

    /// Takes what the socket has. True if something happened.
    #[inline]
    pub fn receive(&mut self, shared: &mut Shared, events: &mut Events<'_>) -> Result<bool> {
        if let State::Closing(stream, _) = &mut self.state
            && stream.inbox.takes_transfers()
        {
            stream.fail(&closed(), events);
            return Ok(true);
        }
        match &mut self.state {
            State::Open(stream) | State::Closing(stream, Closing::Receiving) => {
                let any = stream.read(self.cookie, &mut shared.scratch, &shared.regions, events)?;
                if any && self.mourning.is_some() {
                    self.mourning = Some(Instant::now() + LAST_WORDS);
                }
                Ok(any)
            }
            State::Closing(stream, _) => {
                stream.discard(&mut shared.scratch)?;
                if stream.inbox.at_end && stream.delivered() {
                    return Err(closed());
                }
                stream.watch(self.slot, true, &shared.poller);
                Ok(false)
            }
            State::Dialing(dialer) => {
                let Some(socket) = dialer.advance(&shared.poller, Instant::now())? else {
                    return Ok(false);
                };
                dialer.end(&shared.poller);
                self.state = State::Open(Stream::new(
                    socket,
                    self.slot,
                    self.loopback,
                    &shared.poller,
                ));
                Ok(true)
            }
            State::Failed(_) | State::Closed => Ok(false),
        }
    }

    pub fn notice_death(&mut self, poller: &Poller) {
        let ended = |process: &mut OwnedFd| {
            poll(
                &mut [PollFd::new(process, PollFlags::IN)],
                Some(&Timespec::default()),
            ) == Ok(1)
        };
        if let Some(process) = self.process.take_if(ended) {
            poller.remove(&process);
            self.mourning = Some(Instant::now() + LAST_WORDS);
        }
    }

    /// Looks at the clock and at the kernel's view of the connection. True if something happened.
    pub fn check(
        &mut self,
        plugin: &Tcp,
        now: Instant,
        shared: &mut Shared,
        events: &mut Events<'_>,
    ) -> Result<bool> {
        let mut any = self.in_transition() && self.receive(shared, events)?;
        if self.mourning.is_some_and(|until| until <= now) {
            return Err(Error::new(
                Status::PEER_FAILED,
                "the peer's process has ended",
            ));
        }
        if let Some(stream) = self.stream() {
            let writes = stream.check(plugin.settings.peer_timeout, now)?;
            if writes > 0 {
                plugin.writes.add(writes);
            }
            any |= stream.has_work();
        }
        match &self.state {
            State::Closing(stream, Closing::Disconnected(until))
                if stream.can_close(*until, now) =>
            {
                Err(closed())
            }
            _ => Ok(any),
        }
    }

    /// The host sends no more. `next` says whether it still receives.
    pub fn close(&mut self, next: Closing, shared: &Shared) {
        let is_receiving = matches!(next, Closing::Receiving);
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Open(mut stream) => {
                // Finishes at once where it can, in case this side makes no more calls for a while.
                stream.outbox.stop_borrowing();
                stream.outbox.flush(&stream.socket, &shared.regions);
                stream.outbox.shut_down(&stream.socket);
                State::Closing(stream, next)
            }
            State::Dialing(mut dialer) if is_receiving => {
                dialer.end(&shared.poller);
                State::Dialing(dialer)
            }
            state if is_receiving => state,
            State::Closing(stream, Closing::Receiving | Closing::Reported(_)) => {
                State::Closing(stream, next)
            }
            disconnected @ State::Closing(..) => disconnected,
            State::Dialing(mut dialer) => {
                dialer.end(&shared.poller);
                self.forget_process(&shared.poller);
                State::Closed
            }
            State::Failed(_) | State::Closed => State::Closed,
        };
    }

    /// Ends with `error` all that is unfinished. The socket is closed, unless the peer has only
    /// ended its own stream and has yet to get the rest of this side's.
    #[cold]
    pub fn end(&mut self, error: Error, poller: &Poller, events: &mut Events<'_>) {
        if let Some(stream) = self.stream() {
            stream.fail(&error, events);
        }
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Open(mut stream) | State::Closing(mut stream, Closing::Receiving) => {
                events.failed(self.cookie, &error);
                if stream.inbox.at_end && !stream.delivered() {
                    stream.outbox.stop_borrowing();
                    self.state = State::Closing(stream, Closing::Reported(error));
                    return;
                }
                stream.end(poller);
                State::Failed(error)
            }
            State::Closing(stream, closing) => {
                stream.end(poller);
                match closing {
                    Closing::Reported(error) => State::Failed(error),
                    _ => State::Closed,
                }
            }
            State::Dialing(mut dialer) => {
                dialer.end(poller);
                events.failed(self.cookie, &error);
                State::Failed(error)
            }
            state => state,
        };
        self.forget_process(poller);
    }

    fn forget_process(&mut self, poller: &Poller) {
        self.mourning = None;
        if let Some(process) = self.process.take() {
            poller.remove(&process);
        }
    }
}

fn closed() -> Error {
    Error::new(Status::CANCELLED, "this side closed the connection")
}
