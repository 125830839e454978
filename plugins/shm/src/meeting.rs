//! How connections come and go, all of it during housekeeping and through one epoll set.
//!
//! The side that connects makes the rings, sends them with the address's secret, and may write at
//! once: a message that is in the ring arrives even if its sender exits before the peer accepts.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use memlane_plugin_api::{Connection, Cookie, Error, Events, LogLevel, Result, Status};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::layout::HELD;
use crate::link::{Greeting, Link, Stage};
use crate::segment::Segment;
use crate::socket::{self, Address, Process, Received};
use crate::transport::ShmTransport;

/// What a descriptor in the epoll set is, in the high half of its data. The low half is an index.
pub const LISTENER: u64 = 0;
pub const TIMER: u64 = 1 << 32;
const CALLER: u64 = 2 << 32;
const SOCKET: u64 = 3 << 32;
const PIDFD: u64 = 4 << 32;

/// An accepted socket of the same user, whose greeting has not come yet.
pub struct Caller(OwnedFd, Process);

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
        self.polled.push(index);
        Ok(Connection(index as u64))
    }

    /// Pairs a link with the last other one to the same process.
    fn find_twin(&mut self, index: usize) {
        let (pid, mut known) = (self.links[index].process.pid, self.links.iter());
        if let Some((twin, _)) = known.rfind(|&(at, link)| at != index && link.process.pid == pid) {
            (self.links[index].twin, self.links[twin].twin) = (twin, index);
        }
    }

    /// Takes a link's greeting as far as it goes now.
    fn greet(&mut self, index: usize) -> Result<()> {
        let link = &mut self.links[index];
        if let Some(Greeting::Dial(address, _)) = &link.greeting
            && address.connect(link.socket.as_fd())?
            && let Some(Greeting::Dial(address, pair)) = link.greeting.take()
        {
            link.process = Process::behind(link.socket.as_fd())?;
            link.greeting = Some(Greeting::Introduce(address, pair));
            self.find_twin(index);
            self.watch_link(index)?;
        }
        let link = &mut self.links[index];
        let is_sent = match &link.greeting {
            Some(Greeting::Introduce(address, pair)) => socket::send_greeting(
                link.socket.as_fd(),
                &address.secret,
                &[pair.as_fd(), self.hub_fd.as_fd()],
            )?,
            Some(Greeting::Answer) => {
                socket::send_greeting(link.socket.as_fd(), &[0; 16], &[self.hub_fd.as_fd()])?
            }
            _ => false,
        };
        if is_sent {
            link.greeting = None;
            link.outgoing().attention.0.fetch_and(!HELD, Relaxed);
        }
        Ok(())
    }

    fn accept(&mut self, events: &mut Events<'_>) {
        loop {
            match rustix::net::accept_with(&self.listener, socket::FLAGS) {
                Ok(socket) => {
                    let caller = Process::behind(socket.as_fd()).and_then(|process| {
                        self.watch(socket.as_fd(), CALLER | self.callers.vacant_key() as u64)?;
                        Ok(self.callers.insert(Caller(socket, process)))
                    });
                    match caller {
                        Ok(caller) => self.admit(caller, events),
                        Err(error) => self.turned_away(&error),
                    }
                }
                // The caller is turned away with the spare descriptor, so that it fails and does
                // not wait for ever.
                Err(error @ (Errno::MFILE | Errno::NFILE)) if self.spare.take().is_some() => {
                    let was_waiting =
                        rustix::net::accept_with(&self.listener, socket::FLAGS).is_ok();
                    self.spare = self.hub_fd.try_clone().ok();
                    if !was_waiting {
                        return;
                    }
                    self.turned_away(&Error::system("accept a peer", error));
                }
                Err(_) => return,
            }
        }
    }

    fn turned_away(&self, error: &Error) {
        let level = if [Status::LIMIT, Status::NO_MEMORY].contains(&error.status()) {
            LogLevel::WARN
        } else {
            LogLevel::DEBUG
        };
        self.plugin
            .host
            .log(level, format_args!("a connection was refused: {error}"));
    }

    /// Makes a link of a caller, if its greeting has come and is right.
    fn admit(&mut self, caller: usize, events: &mut Events<'_>) {
        let Some(Caller(socket, _)) = self.callers.get(caller) else {
            return;
        };
        let received = socket::receive(socket.as_fd());
        if matches!(received, Ok(Received::Nothing)) {
            return;
        }
        let Caller(socket, process) = self.callers.remove(caller);
        let _ = epoll::delete(&self.epoll, &socket);
        let link = received.and_then(|received| match received {
            Received::Greeting(secret, fds)
                if u128::from_ne_bytes(secret) == u128::from_ne_bytes(self.address.secret)
                    && fds.len() == 2 =>
            {
                let (pair, hub) = (
                    Segment::open(fds[0].as_fd())?,
                    Segment::open(fds[1].as_fd())?,
                );
                Ok(Link {
                    process,
                    ..Link::new(pair, socket, Greeting::Answer, Some(hub), &self.plugin)
                })
            }
            _ => Err(Error::new(
                Status::ACCESS,
                "it does not know this worker's address",
            )),
        });
        match link {
            Ok(link) => {
                let index = self.links.insert(link);
                self.find_twin(index);
                self.polled.push(index);
                self.links[index].trouble = self
                    .watch_link(index)
                    .and_then(|()| self.greet(index))
                    .err();
                self.links[index].cookie = events.accepted(Connection(index as u64));
            }
            Err(error) => self.turned_away(&error),
        }
    }

    /// Handles every descriptor that is ready, and fails the links that are in trouble. Returns
    /// how many things happened.
    pub fn meet(&mut self, events: &mut Events<'_>) -> u32 {
        let mut ready = std::mem::take(&mut self.ready);
        ready.clear();
        ready.reserve(2 * self.links.len() + self.callers.len() + 2);
        let _ = epoll::wait(
            &self.epoll,
            rustix::buffer::spare_capacity(&mut ready),
            Some(&Timespec::default()),
        );
        let known = self.links.len();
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
                .filter(|link| link.stage == Stage::Open)
            else {
                continue;
            };
            let died = link
                .process
                .is_gone
                .then(|| Error::new(Status::PEER_FAILED, "its process has ended"));
            if let Some(cause) = died.or(link.trouble.take()) {
                count += self.fail(index, cause, events);
            }
        }
        count
    }
}
