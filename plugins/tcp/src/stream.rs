//! A connection after its handshake: the socket, its two queues and its place in the epoll set.

use std::time::{Duration, Instant};

use memlane_plugin_api::{Cookie, Error, Events, Result};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use crate::fork::Socket;
use crate::inbox::{self, Inbox, Sink};
use crate::outbox::Outbox;
use crate::poller::{Poller, Source};
use crate::regions::Regions;
use crate::send_queue;
use crate::socket::{self, Silence};

pub struct Stream {
    pub socket: Socket,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// What the epoll set watches for; empty while the socket is not in it.
    interest: EventFlags,
    /// Something was written that the peer may not have acknowledged.
    in_flight: bool,
    silence: Silence,
}

impl Stream {
    /// Takes over a socket that is in the epoll set.
    pub fn new(socket: Socket, slot: usize, loopback: bool, poller: &Poller) -> Self {
        if loopback {
            socket::tune_for_loopback(&socket);
        }
        socket::widen_window(&socket);
        poller.remove(&socket);
        let mut stream = Self {
            socket,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            interest: EventFlags::empty(),
            in_flight: true,
            silence: Silence::default(),
        };
        stream.watch(slot, true, poller);
        stream
    }

    /// Brings the epoll set up to date. A socket that is read on every call is better left out of
    /// it: each arrival would pay for the notice.
    #[inline]
    pub fn watch(&mut self, slot: usize, readable: bool, poller: &Poller) {
        let (mut interest, waiting) = (EventFlags::empty(), self.outbox.is_waiting());
        interest.set(EventFlags::OUT, waiting);
        interest.set(EventFlags::IN, (readable || waiting) && !self.inbox.at_end);
        if interest == self.interest {
            return;
        }
        let result = if interest.is_empty() {
            poller.remove(&self.socket);
            Ok(())
        } else if self.interest.is_empty() {
            poller.add(&self.socket, Source::Link(slot), interest)
        } else {
            poller.change(&self.socket, Source::Link(slot), interest)
        };
        match result {
            Ok(()) => self.interest = interest,
            Err(error) => self.outbox.broken = Some(error),
        }
    }

    /// Whether there is something to write or to report that no epoll event will announce.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.outbox.has_work() || self.outbox.broken.is_some()
    }

    /// Reads once. False if there was nothing. A failed write is reported only when all that had
    /// arrived is delivered.
    #[inline]
    pub fn read(
        &mut self,
        cookie: Cookie,
        scratch: &mut [u8],
        regions: &Regions,
        events: &mut Events<'_>,
    ) -> Result<bool> {
        let sink = &mut Sink {
            cookie,
            events,
            outbox: &mut self.outbox,
            regions,
        };
        let any = self.inbox.read(&self.socket, scratch, sink)?;
        match self.outbox.broken {
            Some(error) if !any => Err(inbox::lost(error)),
            _ => Ok(any),
        }
    }

    /// Ends every pending operation. Sends that have not departed fail, though they may yet arrive.
    pub fn fail(&mut self, error: &Error, events: &mut Events<'_>) {
        self.outbox.fail(&self.socket, error, events);
        self.inbox.fail(error, events);
    }

    /// Throws input away. Closing a socket with unread input resets the connection, which loses
    /// the output that is still on its way.
    pub fn discard(&mut self, scratch: &mut [u8]) -> Result<()> {
        for _ in 0..256 {
            match net::recv(&self.socket, &mut *scratch, RecvFlags::TRUNC) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => return Err(inbox::lost(error)),
                Ok((_, 0)) => {
                    self.inbox.at_end = true;
                    break;
                }
                Ok(_) => {}
            }
        }
        self.outbox
            .broken
            .map_or(Ok(()), |error| Err(inbox::lost(error)))
    }

    /// Whether closing loses nothing: the peer's kernel has everything, or will take no more.
    pub fn delivered(&self) -> bool {
        (!self.outbox.has_output() && send_queue::unacknowledged(&self.socket) == 0)
            || send_queue::acknowledged(&self.socket).is_none()
    }

    /// Whether the socket can be closed. After `deadline`, only completed sends are waited for.
    pub fn can_close(&self, deadline: Instant, now: Instant) -> bool {
        self.delivered() || (deadline <= now && self.outbox.has_delivered_completed(&self.socket))
    }

    /// The periodic check. Returns the number of writes since the last one.
    pub fn check(&mut self, timeout: Duration, now: Instant) -> Result<u64> {
        let writes = std::mem::take(&mut self.outbox.writes);
        if writes > 0 {
            self.in_flight = true;
        } else if !self.outbox.has_output() {
            self.outbox.shrink();
            self.inbox.shrink();
        }
        // Keepalive does not run while the FIN is unacknowledged either.
        if self.in_flight || self.outbox.is_finished() {
            if self.silence.exceeds(&self.socket, timeout, now) {
                return Err(inbox::lost(Errno::TIMEDOUT));
            }
            self.in_flight = !self.delivered();
            // A socket whose buffer stays nearly full does not become writable as sends depart.
            self.outbox.poll(&self.socket);
        }
        Ok(writes)
    }

    /// Ends the connection, even if a forked child has a copy of the socket.
    pub fn end(&self, poller: &Poller) {
        poller.remove(&self.socket);
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }
}
