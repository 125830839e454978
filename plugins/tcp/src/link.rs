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
    /// The host has disconnected; accepted messages have until then to leave.
    Closing(Stream, Instant),
    /// The host has been told, and has yet to disconnect.
    Failed(Error),
    /// The slot can be freed.
    Closed,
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
        self.mourning.is_some() || matches!(self.state, State::Dialing(_) | State::Closing(..))
    }

    /// Takes what the socket has. True if something happened.
    #[inline]
    pub fn receive(&mut self, shared: &mut Shared, events: &mut Events<'_>) -> Result<bool> {
        match &mut self.state {
            State::Open(stream) => {
                let any = stream.read(self.cookie, &mut shared.scratch, &shared.regions, events)?;
                if any && self.mourning.is_some() {
                    self.mourning = Some(Instant::now() + LAST_WORDS);
                }
                Ok(any)
            }
            State::Closing(stream, _) => {
                cancel_gets(stream, events);
                stream.discard(&mut shared.scratch).map(|()| false)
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
        let any = self.in_transition() && self.receive(shared, events)?;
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
        }
        match &self.state {
            State::Closing(stream, until) if *until <= now || stream.delivered() => {
                Err(Error::new(
                    Status::CANCELLED,
                    "the connection was closed, and the peer did not read within MEMLANE_TCP_LINGER",
                ))
            }
            _ => Ok(any),
        }
    }

    /// The host is done with it.
    pub fn disconnect(&mut self, linger: Duration, poller: &Poller) {
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Open(mut stream) => {
                stream.outbox.stop_borrowing();
                stream.watch(self.slot, true, poller);
                self.state = State::Closing(stream, Instant::now() + linger);
            }
            closing @ State::Closing(..) => self.state = closing,
            State::Dialing(mut dialer) => {
                dialer.end(poller);
                self.forget_process(poller);
            }
            State::Failed(_) | State::Closed => {}
        }
    }

    /// Closes the socket, and ends with `error` all that is unfinished.
    #[cold]
    pub fn end(&mut self, error: Error, poller: &Poller, events: &mut Events<'_>) {
        self.forget_process(poller);
        if let Some(stream) = self.stream() {
            stream.end(poller);
            stream.outbox.fail(&error, events);
            stream.inbox.fail(&error, events);
        }
        if let State::Dialing(dialer) = &mut self.state {
            dialer.end(poller);
        }
        match self.state {
            State::Dialing(_) | State::Open(_) => {
                events.failed(self.cookie, &error);
                self.state = State::Failed(error);
            }
            State::Closing(..) => self.state = State::Closed,
            State::Failed(_) | State::Closed => {}
        }
    }

    fn forget_process(&mut self, poller: &Poller) {
        self.mourning = None;
        if let Some(process) = self.process.take() {
            poller.remove(&process);
        }
    }
}

fn cancel_gets(stream: &mut Stream, events: &mut Events<'_>) {
    if stream.inbox.gets() > 0 {
        let error = Error::new(Status::CANCELLED, "this side closed the connection");
        stream.inbox.fail(&error, events);
    }
}
