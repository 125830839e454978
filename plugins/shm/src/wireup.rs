//! Connects, accepts and fails links. All but the start of a connect runs during housekeeping,
//! through one epoll set.
//!
//! The side that connects makes the rings, sends them with the address's secret, and may write at
//! once: a message that is in the ring arrives even if its sender exits before the peer accepts. So a
//! caller that knows the secret is never dropped. Without the descriptors or the memory for a link it
//! is refused, which stops its sends, and its ring is still read, at once or as soon as possible.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memlane_plugin_api::{Connection, Cookie, Error, Events, LogLevel, Result, Status};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::layout::{ControlSegment, Pair};
use crate::link::{Greeting, Link, Stage, peer_gone, violation};
use crate::segment::Segment;
use crate::socket::{self, Address, Process, Received};
use crate::transport::ShmTransport;

/// What a descriptor in the epoll set is, in the high half of its data. The low half is an index.
pub const LISTENER: u64 = 0;
pub const TIMER: u64 = 1 << 32;
const CALLER: u64 = 2 << 32;
const SOCKET: u64 = 3 << 32;
const PIDFD: u64 = 4 << 32;

/// A refused caller's socket and ring take this many descriptors.
const SPARES: usize = 2;
/// One housekeeping accepts no more after this many connections that have already ended, so that a
/// long backlog of them needs few descriptors and mappings at a time.
const MAX_ENDED: usize = 16;

/// An accepted socket that is not a link yet.
pub struct Caller {
    socket: OwnedFd,
    is_refused: bool,
}

/// A caller's rings, and unless it is refused, its control segment and its process.
type Greeted = (Segment<Pair>, Option<Segment<ControlSegment>>, Process);

fn is_shortage(error: &Error) -> bool {
    [Status::LIMIT, Status::NO_MEMORY].contains(&error.status())
}

impl ShmTransport {
    pub fn watch(&self, fd: BorrowedFd<'_>, data: u64) -> Result<()> {
        epoll::add(
            &self.epoll,
            fd,
            epoll::EventData::new_u64(data),
            epoll::EventFlags::IN,
        )
        .map_err(|error| Error::system("watch a descriptor", error))
    }

    /// Closing a descriptor is not enough while a forked child holds it.
    pub fn unwatch(&self, link: &Link) {
        for fd in [Some(&link.socket), link.process.pidfd.as_ref()]
            .into_iter()
            .flatten()
        {
            let _ = epoll::delete(&self.epoll, fd);
        }
    }

    fn watch_link(&self, index: usize) -> Result<()> {
        let link = &self.links[index];
        if link.process.pid == 0 {
            let message = "a peer is in another PID namespace, so its large messages are copied twice; \
                           run all ranks of a node in one";
            self.plugin.host.log(LogLevel::INFO, message);
        }
        self.watch(link.socket.as_fd(), SOCKET | index as u64)?;
        link.process.pidfd.as_ref().map_or(Ok(()), |pidfd| {
            self.watch(pidfd.as_fd(), PIDFD | index as u64)
        })
    }

    pub fn dial(&mut self, address: Address, cookie: Cookie) -> Result<Connection> {
        let (pair, fd) = Segment::create("memlane-rings")?;
        let link = Link::new(
            pair,
            socket::new_socket()?,
            Greeting::Dial(address, fd),
            None,
            &self.plugin,
        );
        let index = self.links.insert(Link { cookie, ..link });
        if let Err(error) = self.greet(index) {
            let link = self.links.remove(index);
            self.unwatch(&link);
            return Err(error);
        }
        self.links.start_polling(index);
        Ok(self.links.connection(index))
    }

    /// Takes a link's greeting as far as it goes now.
    fn greet(&mut self, index: usize) -> Result<()> {
        let link = &mut self.links[index];
        if let Some(Greeting::Dial(address, _)) = &link.greeting
            && address.connect(link.socket.as_fd())?
            && let Some(Greeting::Dial(address, pair)) = link.greeting.take()
        {
            link.process = Process::behind(link.socket.as_fd(), true)?;
            link.greeting = Some(Greeting::Introduce(address, pair));
            self.watch_link(index)?;
        }
        let link = &mut self.links[index];
        let is_sent = match &link.greeting {
            Some(Greeting::Introduce(address, pair)) => socket::send_greeting(
                link.socket.as_fd(),
                &address.secret,
                &[pair.as_fd(), self.control_fd.as_fd()],
            )?,
            Some(Greeting::Answer) => {
                socket::send_greeting(link.socket.as_fd(), &[0; 16], &[self.control_fd.as_fd()])?
            }
            _ => false,
        };
        if is_sent {
            link.greeting = None;
            link.outgoing().flags.release_hold();
        }
        Ok(())
    }

    pub fn keep_spares(&mut self) {
        while self.spares.len() < SPARES
            && let Ok(spare) = self.control_fd.try_clone()
        {
            self.spares.push(spare);
        }
    }

    /// Takes callers from the listener, in the order in which they came.
    fn accept(&mut self, events: &mut Events<'_>) {
        let mut ended = 0;
        while !self.is_starved && ended < MAX_ENDED {
            let socket = match rustix::net::accept_with(&self.listener, socket::FLAGS) {
                Ok(socket) => socket,
                Err(Errno::MFILE | Errno::NFILE) if self.spares.pop().is_some() => continue,
                Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                    return self.starve();
                }
                Err(_) => return,
            };
            ended += usize::from(socket::has_hung_up(socket.as_fd()));
            let is_refused = false;
            let caller = self.callers.insert(Caller { socket, is_refused });
            self.admit(caller, events);
        }
    }

    /// Leaves the listener to the timer, since it stays readable.
    fn starve(&mut self) {
        self.is_starved = true;
        let _ = epoll::delete(&self.epoll, &self.listener);
    }

    fn retry_starved(&mut self, events: &mut Events<'_>) {
        self.is_starved = false;
        for caller in Vec::from_iter(self.callers.iter().map(|(caller, _)| caller)) {
            self.admit(caller, events);
        }
        self.accept(events);
        if !self.is_starved {
            self.is_starved = self.watch(self.listener.as_fd(), LISTENER).is_err();
        }
    }

    /// Makes a link of a caller, if its greeting has come and is right.
    fn admit(&mut self, index: usize, events: &mut Events<'_>) {
        let Some(caller) = self.callers.get(index) else {
            return;
        };
        let _ = epoll::delete(&self.epoll, &caller.socket);
        let was_refused = caller.is_refused;
        if was_refused {
            self.spares.clear();
        }
        let (pair, control, process) = match self.read_greeting(index) {
            Ok(Some(parts)) => parts,
            Ok(None) => return,
            Err(error) if is_shortage(&error) && was_refused => return self.starve(),
            Err(error) => {
                let level = if is_shortage(&error) {
                    LogLevel::WARN
                } else {
                    LogLevel::DEBUG
                };
                let host = &self.plugin.host;
                host.log(level, format_args!("a connection was refused: {error}"));
                if !is_shortage(&error) {
                    return drop(self.callers.remove(index));
                }
                let caller = &mut self.callers[index];
                let _ = rustix::net::shutdown(&caller.socket, rustix::net::Shutdown::Write);
                caller.is_refused = true;
                return self.admit(index, events);
            }
        };
        let socket = self.callers.remove(index).socket;
        socket::skip(socket.as_fd());
        let link = Link::new(pair, socket, Greeting::Answer, control, &self.plugin);
        let index = self.links.insert(Link { process, ..link });
        self.links.start_polling(index);
        self.links[index].trouble = self.watch_link(index).err();
        if was_refused || self.links[index].trouble.is_some() || self.greet(index).is_err() {
            self.stop(index, Stage::Draining, peer_gone());
        }
        // The ring of a caller that has gone is read in this housekeeping.
        self.links[index].read_socket();
        self.links[index].cookie = events.accepted(self.links.connection(index));
    }

    /// `None` if the caller's greeting has not come; it is then watched for that.
    fn read_greeting(&self, index: usize) -> Result<Option<Greeted>> {
        let Caller { socket, is_refused } = &self.callers[index];
        let process = Process::behind(socket.as_fd(), !is_refused)?;
        let (fds, is_cut) = match socket::peek(socket.as_fd()) {
            (Received::Nothing, _) => {
                return self
                    .watch(socket.as_fd(), CALLER | index as u64)
                    .map(|()| None);
            }
            (Received::Greeting(secret, fds), is_cut)
                if u128::from_ne_bytes(secret) == u128::from_ne_bytes(self.address.secret) =>
            {
                (fds, is_cut)
            }
            _ => {
                return Err(Error::new(
                    Status::ACCESS,
                    "it does not know this worker's address",
                ));
            }
        };
        match &fds[..] {
            [pair, ..] if *is_refused => Ok(Some((Segment::open(pair.as_fd())?, None, process))),
            [pair, control] if self.spares.len() == SPARES => {
                let (pair, control) = (
                    Segment::open(pair.as_fd())?,
                    Segment::open(control.as_fd())?,
                );
                Ok(Some((pair, Some(control), process)))
            }
            _ if is_cut || fds.len() == 2 => Err(socket::no_descriptors()),
            _ => Err(violation("a greeting without its memory")),
        }
    }

    /// Handles every descriptor that is ready, and fails the links that are in trouble. Returns
    /// how many things happened.
    pub fn advance_wireup(&mut self, events: &mut Events<'_>) -> u32 {
        let mut ready = std::mem::take(&mut self.ready);
        ready.clear();
        ready.reserve(2 * self.links.len() + self.callers.len() + 2);
        let _ = epoll::wait(
            &self.epoll,
            rustix::buffer::spare_capacity(&mut ready),
            Some(&Timespec::default()),
        );
        let known = self.links.len();
        self.keep_spares();
        if self.is_starved {
            self.retry_starved(events);
        }
        for data in ready.iter().map(|event| event.data.u64()) {
            let index = data as u32 as usize;
            match (data & !0 << 32, self.links.get_mut(index)) {
                (LISTENER, _) => self.accept(events),
                (TIMER, _) => _ = rustix::io::read(&self.timer, &mut [0; 8]),
                (CALLER, _) => self.admit(index, events),
                (SOCKET, Some(link)) => link.read_socket(),
                (_, Some(link)) => link.process.is_gone = true,
                (_, None) => {}
            }
        }
        self.ready = ready;
        self.keep_spares();
        let mut count = (self.links.len() - known) as u32;
        for index in 0..self.links.capacity() {
            if self
                .links
                .get(index)
                .is_some_and(|link| link.stage == Stage::Open && link.greeting.is_some())
            {
                let trouble = self.greet(index).err();
                let link = &mut self.links[index];
                link.trouble = link.trouble.take().or(trouble);
                count += u32::from(link.greeting.is_none());
            }
            let Some(link) = self
                .links
                .get_mut(index)
                .filter(|link| link.stage.is_read())
            else {
                continue;
            };
            let died = link
                .process
                .is_gone
                .then(|| Error::new(Status::PEER_FAILED, "its process has ended"));
            let Some(cause) = died.or(link.trouble.take()) else {
                continue;
            };
            if link.stage == Stage::Open && link.greeting.is_none() && is_shortage(&cause) {
                // The peer may be writing at this moment, so the failure waits for its end.
                link.shortage = Some(cause.clone());
                self.stop(index, Stage::Draining, cause);
            } else {
                let cause = link.shortage.take().unwrap_or(cause);
                count += self.fail(index, cause, events);
            }
        }
        count
    }
}
