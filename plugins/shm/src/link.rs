//! One connection: its two rings, its peer, and how that is told of news.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{compiler_fence, fence};

use memlane_plugin_api::{Cookie, Error, Events, Result, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Shm;
use crate::bulk::get::Gets;
use crate::bulk::serve::Serving;
use crate::clock::{MICROSECOND, Nanos};
use crate::layout::{BELL_SHIFT, CLOSED, Channel, HELD, Hub, PARKED, Pair};
use crate::parking::Parking;
use crate::ring::{Consumer, Producer};
use crate::segment::Segment;
use crate::socket::{self, Address, Process, Received};

/// The kind of record that holds a message of the host. `bulk` has the others.
pub const MESSAGE: u8 = 1;

/// More records than this in a row make a burst.
const BURST: u64 = 4;
/// The lines of a record this long are not taken early: two do not fit the ring, and its copy
/// overlaps its own misses.
const LONG: usize = 30 << 10;

/// What is still to be done before the peer can see this side's ring.
pub enum Greeting {
    /// Connect, then send the pair and the hub.
    Dial(Address, OwnedFd),
    Introduce(Address, OwnedFd),
    /// Send the hub to the side that connected.
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Open,
    /// Nothing more is sent, and the peer's messages are read until it has ended its side.
    Draining,
    /// The host was told that the peer has failed.
    Failed,
    /// The host has let go. The link stays until its gets have ended.
    Disconnected,
}

impl Stage {
    #[inline(always)]
    pub fn is_read(self) -> bool {
        matches!(self, Self::Open | Self::Draining)
    }
}

/// The two directions of a pair, as one side sees them.
pub struct Channels {
    outgoing: usize,
    incoming: usize,
    _pair: Segment<Pair>,
}

impl Channels {
    fn new(pair: Segment<Pair>, has_accepted: bool) -> Self {
        let [outgoing, incoming] =
            [has_accepted, !has_accepted].map(|side| &raw const pair.0[usize::from(side)] as usize);
        Self {
            outgoing,
            incoming,
            _pair: pair,
        }
    }

    #[inline(always)]
    pub fn outgoing(&self) -> &Channel {
        // SAFETY: it lies in the mapping that `self` holds.
        unsafe { &*(self.outgoing as *const Channel) }
    }

    #[inline(always)]
    fn incoming(&self) -> &Channel {
        // SAFETY: as in `outgoing`.
        unsafe { &*(self.incoming as *const Channel) }
    }
}

pub struct Link {
    pub channels: Channels,
    pub producer: Producer,
    pub consumer: Consumer,
    pub cookie: Cookie,
    pub stage: Stage,
    pub parking: Parking,
    /// How far the peer had consumed when something first had to wait for it to go on.
    pub waiting_at: Option<u64>,
    /// The last sleep of the peer that this link ended.
    pub woken: u64,
    /// The records sent since one was last received.
    pub burst: u64,
    /// Two workers that connect at once may each send on a different link. On either, this
    /// is the other. It only guides guesses, so it may be stale.
    pub twin: usize,
    pub greeting: Option<Greeting>,
    pub socket: OwnedFd,
    pub process: Process,
    /// A moment after the peer was last seen to be there.
    pub trusted_until: Option<Nanos>,
    /// Known once the peer's greeting is read.
    pub peer_hub: Option<Segment<Hub>>,
    /// Why the link must fail at the next chance.
    pub trouble: Option<Error>,
    /// Why this side is draining it, if the host did not ask for that.
    pub shortage: Option<Error>,
    pub gets: Gets,
    pub serving: Serving,
}

impl Link {
    pub fn new(
        pair: Segment<Pair>,
        socket: OwnedFd,
        greeting: Greeting,
        peer_hub: Option<Segment<Hub>>,
        plugin: &Shm,
    ) -> Self {
        let single_copy = plugin.single_copy_denied.is_none();
        let link = Self {
            channels: Channels::new(pair, matches!(greeting, Greeting::Answer)),
            producer: Producer::default(),
            consumer: Consumer::default(),
            cookie: Cookie(0),
            stage: Stage::Open,
            parking: Parking::default(),
            waiting_at: None,
            woken: 0,
            burst: 0,
            twin: usize::MAX,
            greeting: Some(greeting),
            socket,
            process: Process::default(),
            trusted_until: None,
            peer_hub,
            trouble: None,
            shortage: None,
            gets: Gets::new(single_copy, plugin.method),
            serving: Serving::new(single_copy),
        };
        link.outgoing().attention.0.fetch_or(HELD, Relaxed);
        if matches!(link.greeting, Some(Greeting::Dial(..))) {
            link.incoming().attention.0.fetch_or(HELD, Relaxed);
        }
        link
    }

    #[inline(always)]
    pub fn outgoing(&self) -> &Channel {
        self.channels.outgoing()
    }

    #[inline(always)]
    pub fn incoming(&self) -> &Channel {
        self.channels.incoming()
    }

    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.consumer.is_ready(self.incoming())
    }

    #[inline(always)]
    pub fn peek(&self) -> std::result::Result<Option<crate::ring::Record>, crate::ring::Corrupt> {
        self.consumer.peek(self.channels.incoming())
    }

    /// Whether the peer has disconnected, as seen after everything that this side read before.
    pub fn peer_has_closed(&self) -> bool {
        // Pairs with the `fetch_or` in `close`, which precedes the peer's reuse of its buffers.
        fence(std::sync::atomic::Ordering::Acquire);
        self.outgoing().attention.0.load(Relaxed) & CLOSED != 0
    }

    /// Room for the payload of a record; null if the ring is full or nobody would read it. Its only
    /// call comes last, so that it saves no registers.
    #[inline(always)]
    pub fn reserve(&mut self, length: usize) -> *mut u8 {
        let channel = self.channels.outgoing();
        if channel.attention.0.load(Relaxed) & (CLOSED | HELD) != 0 {
            return std::ptr::null_mut();
        }
        match self.producer.reserve_at_once::<Channel>(length) {
            Some(cell) => channel.payload(cell, length),
            None => self.make_room(length),
        }
    }

    #[inline(never)]
    fn make_room(&mut self, length: usize) -> *mut u8 {
        let channel = self.channels.outgoing();
        let Some(cell) = self.producer.reserve(channel, length) else {
            self.waiting_at.get_or_insert(self.producer.consumed());
            return std::ptr::null_mut();
        };
        if length < LONG {
            self.producer.take_for(channel, length);
        }
        channel.payload(cell, length)
    }

    #[inline(always)]
    pub fn commit(&mut self, kind: u8, length: usize) {
        let channel = self.channels.outgoing();
        self.producer.commit(channel, kind, length);
        self.burst += 1;
        // No fence here: it would halve the message rate. See `parking` for what makes up for it.
        compiler_fence(SeqCst);
        if channel.attention.0.load(Relaxed) & PARKED != 0 {
            self.ring_bell();
        } else if !self.producer.has_taken(length) && length < LONG {
            self.take_lines(length);
        }
    }

    /// The next record is likely to be like the last. In an exchange its first line is left alone,
    /// since the consumer is about to poll that.
    #[inline(never)]
    fn take_lines(&mut self, length: usize) {
        let channel = self.channels.outgoing();
        if self.burst > BURST {
            self.producer.take_for_burst(channel, length);
        } else {
            self.producer.take_for(channel, length);
        }
    }

    /// Hands on up to `most` messages that follow one another in the ring, and returns how many.
    #[inline(always)]
    pub fn take_messages(&mut self, most: u32, events: &mut Events<'_>) -> u32 {
        let (channel, cookie) = (self.channels.incoming(), self.cookie);
        self.consumer.take_run(channel, MESSAGE, most, |record| {
            // SAFETY: the record is not published as consumed before this returns.
            events.message(cookie, unsafe { channel.bytes(record) })
        })
    }

    /// Reads how far the peer has consumed.
    pub fn refresh(&mut self) {
        self.producer.refresh(self.channels.outgoing());
    }

    /// Tells the peer how far this side has consumed.
    #[inline(never)]
    pub fn publish(&mut self) {
        let channel = self.channels.incoming();
        self.consumer.publish(channel);
        // Pairs with the fence in `arm`: either the peer sees the room, or this side its wish.
        fence(SeqCst);
        if channel.wants_room.0.load(Relaxed) != 0 {
            channel.wants_room.0.store(0, Relaxed);
            self.ring_bell();
        }
    }

    #[cold]
    fn ring_bell(&mut self) {
        let bit = (self.outgoing().attention.0.load(Relaxed) >> BELL_SHIFT) % u64::BITS;
        // Pairs with the fence in `arm`: either the peer sees the bell, or this side its sleep.
        let sleep = self.peer_hub().map(|hub| {
            hub.bell.0.fetch_or(1 << bit, SeqCst);
            hub.sleeping.0.load(SeqCst)
        });
        // Each link wakes for itself: the peer may no longer watch another's socket.
        if sleep
            .is_none_or(|sleep| sleep != 0 && std::mem::replace(&mut self.woken, sleep) != sleep)
        {
            socket::send_wakeup(self.socket.as_fd());
        }
    }

    /// The peer sends it before any record, so it is there whenever a record needs it.
    #[inline(always)]
    pub fn peer_hub(&mut self) -> Option<&Hub> {
        if self.peer_hub.is_none() {
            self.read_socket();
        }
        self.peer_hub.as_deref()
    }

    /// Takes what is on the socket, and notes if the peer has closed it.
    pub fn read_socket(&mut self) {
        let mut read = || -> Result<bool> {
            match socket::receive(self.socket.as_fd())? {
                Received::Nothing => return Ok(false),
                Received::Closed => return Err(peer_gone()),
                Received::Greeting(_, fds) if self.peer_hub.is_none() && fds.len() == 1 => {
                    self.peer_hub = Some(Segment::open(fds[0].as_fd())?)
                }
                Received::Greeting(..) | Received::Wakeup => {}
            }
            Ok(true)
        };
        // Bounded, because a peer could write for ever; what is left keeps the socket readable.
        if let Some(Err(error)) = (0..64)
            .map(|_| read())
            .find(|more| !matches!(more, Ok(true)))
        {
            self.trouble.get_or_insert(error);
        }
    }

    /// Whether the peer's process id still means the peer: it has not died, closed or run `exec`.
    pub fn peer_is_there(&self) -> bool {
        let pidfd = self.process.pidfd.as_ref().map(AsFd::as_fd);
        let mut fds = [
            PollFd::new(&self.socket, PollFlags::RDHUP),
            PollFd::from_borrowed_fd(
                pidfd.unwrap_or(self.socket.as_fd()),
                if pidfd.is_some() {
                    PollFlags::IN
                } else {
                    PollFlags::RDHUP
                },
            ),
        ];
        !self.process.is_gone
            && rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(0)
    }

    /// The same, but without a system call if it was so a moment ago: too short a moment for the
    /// process id to come round again.
    #[inline(always)]
    pub fn peer_was_just_there(&mut self, now: Nanos) -> bool {
        if self.trusted_until.is_none_or(|until| now > until) {
            self.renew_trust(now);
        }
        self.trusted_until.is_some()
    }

    pub fn renew_trust(&mut self, now: Nanos) {
        const MOMENT: Nanos = 250 * MICROSECOND;
        self.trusted_until = self.peer_is_there().then_some(now + MOMENT);
    }

    /// Tells the peer to write nothing more, and that what it read since is void. Returns whether it
    /// may have written anything: it cannot before it has greeted, and then sees the mark.
    pub fn close(&mut self) -> bool {
        // Pairs with the fence in `peer_has_closed`.
        let before = self.incoming().attention.0.fetch_or(CLOSED, SeqCst);
        // Unlike closing it, this also works while a forked child holds the socket. The reading
        // half stays, so that the peer's end is still noticed.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        before & HELD == 0
    }
}

#[cold]
pub fn peer_gone() -> Error {
    Error::new(Status::PEER_FAILED, "it has disconnected or exited")
}

#[cold]
pub fn violation(what: &str) -> Error {
    Error::new(
        Status::PEER_FAILED,
        format!("it broke the protocol of the shared-memory lane: {what}"),
    )
}
