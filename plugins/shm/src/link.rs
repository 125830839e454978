//! One connection: its two rings, its peer, and the waking of that peer.

use std::os::fd::{AsFd, OwnedFd};

use memlane_plugin_api::{Cookie, Error, Result, Status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Shm;
use crate::bulk::get::Gets;
use crate::bulk::serve::Serving;
use crate::clock::{MICROSECOND, Nanos};
use crate::cpu::prefetch_for_store;
use crate::layout::{Channel, ControlSegment, Pair};
use crate::parking::Parking;
use crate::ring::{ANY, CELL, Cells, Consumer, ONE_CELL, Producer, SHORT};
use crate::segment::Segment;
use crate::socket::{self, Address, Process, Received};

/// The kind of record that holds a message of the host. `bulk` has the others.
pub const MESSAGE: u8 = 0;

/// More messages than this in a row make a burst.
const BURST: u64 = 4;
/// Too short for the kernel to hand out every process id and come back to the peer's.
const TRUST_TIME: Nanos = 250 * MICROSECOND;

/// What is still to be done before the peer can see this side's ring.
pub enum Greeting {
    /// Connect, then send the pair and the control segment.
    Dial(Address, OwnedFd),
    Introduce(Address, OwnedFd),
    /// Send the control segment to the side that connected.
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
    #[inline]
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

    #[inline]
    pub fn outgoing(&self) -> &Channel {
        // SAFETY: it lies in the mapping that `self` holds.
        unsafe { &*(self.outgoing as *const Channel) }
    }

    #[inline]
    pub fn incoming(&self) -> &Channel {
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
    pub greeting: Option<Greeting>,
    pub socket: OwnedFd,
    pub process: Process,
    /// `TRUST_TIME` after the peer was last seen to be there.
    pub trusted_until: Option<Nanos>,
    /// Known once the peer's greeting is read.
    pub peer_control: Option<Segment<ControlSegment>>,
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
        peer_control: Option<Segment<ControlSegment>>,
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
            greeting: Some(greeting),
            socket,
            process: Process::default(),
            trusted_until: None,
            peer_control,
            trouble: None,
            shortage: None,
            gets: Gets::new(single_copy, plugin.method),
            serving: Serving::new(single_copy),
        };
        link.outgoing().flags.hold();
        if !plugin.is_registered {
            link.outgoing().flags.mark_unregistered();
        }
        if matches!(link.greeting, Some(Greeting::Dial(..))) {
            link.incoming().flags.hold();
        }
        link
    }

    #[inline]
    pub fn outgoing(&self) -> &Channel {
        self.channels.outgoing()
    }

    #[inline]
    pub fn incoming(&self) -> &Channel {
        self.channels.incoming()
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.consumer.is_ready(self.incoming())
    }

    /// Whether the peer has disconnected, as seen after everything that this side read before.
    pub fn peer_has_closed(&self) -> bool {
        self.outgoing().flags.is_closed()
    }

    /// Room for the payload of a record; null if it is too long, the ring is full, or either side
    /// has closed.
    #[inline]
    pub fn reserve(&mut self, length: usize) -> *mut u8 {
        let channel = self.channels.outgoing();
        if !channel.flags.accepts_records() {
            return std::ptr::null_mut();
        }
        match self.producer.reserve_at_once::<Channel>(length) {
            Some(offset) => channel.at(offset),
            None => self.make_room(length),
        }
    }

    #[cold]
    #[inline(never)]
    fn make_room(&mut self, length: usize) -> *mut u8 {
        let channel = self.channels.outgoing();
        if length > Channel::MAX_PAYLOAD {
            return std::ptr::null_mut();
        }
        let Some(offset) = self.producer.reserve(channel, length) else {
            self.waiting_at.get_or_insert(self.producer.consumed());
            return std::ptr::null_mut();
        };
        channel.at(offset)
    }

    /// Publishes the reserved record, and prepares for another like it. It is the last of `in_a_row`.
    #[inline(always)]
    pub fn commit(&mut self, kind: u8, length: usize, in_a_row: u64) {
        if length <= ONE_CELL {
            self.commit_cells::<1>(kind, length, in_a_row);
        } else if length <= SHORT {
            self.commit_cells::<2>(kind, length, in_a_row);
        } else {
            self.commit_long(kind, length, in_a_row);
        }
    }

    /// Apart, since it takes more registers than the others.
    #[inline(never)]
    fn commit_long(&mut self, kind: u8, length: usize, in_a_row: u64) {
        self.commit_cells::<ANY>(kind, length, in_a_row);
    }

    /// `CELLS` is `ANY` for a record that is not short.
    #[inline(always)]
    fn commit_cells<const CELLS: u64>(&mut self, kind: u8, length: usize, in_a_row: u64) {
        let channel = self.channels.outgoing();
        let start = self.producer.commit::<CELLS, _>(channel, kind, length);
        if channel.flags.needs_doorbell() {
            self.ring_doorbell();
        } else if in_a_row > BURST && (CELLS == ANY || self.producer.lacks_lines()) {
            self.prepare_burst(length);
        } else if CELLS == 2 {
            self.producer.own_second_line(channel, start);
        } else if CELLS == ANY {
            self.producer.own_lines(channel, length);
        }
    }

    #[cold]
    #[inline(never)]
    fn prepare_burst(&mut self, length: usize) {
        let channel = self.channels.outgoing();
        match length {
            ..=SHORT => self.producer.own_lines_ahead(channel),
            _ => self.producer.prefetch_lines(channel, length),
        }
    }

    /// Asks for the next cell's line, which the consumer polls, for a record of `length` that follows at
    /// once. Its prefetcher has taken back the lines after that, so up to eight are asked for again.
    ///
    /// A store would hold up all that the caller stores on its way to that record, until the line is there.
    #[inline(always)]
    pub fn own_next_lines(&self, length: usize) {
        let cell = std::ptr::from_ref(self.outgoing().word(self.producer.position(), 0)).addr();
        macro_rules! own {
            ($($line:literal),*) => { $(prefetch_for_store::<{ $line * CELL }>(cell);)* };
        }
        prefetch_for_store::<0>(cell);
        if length > ONE_CELL {
            prefetch_for_store::<CELL>(cell);
            if length > SHORT {
                own!(2, 3);
                if length > SHORT + 2 * CELL {
                    own!(4, 5, 6, 7);
                }
            }
        }
    }

    pub fn forgo_lines(&mut self, length: usize) {
        self.producer.forgo_lines(self.channels.outgoing(), length);
    }

    /// Reads how far the peer has consumed.
    pub fn refresh(&mut self) {
        self.producer.refresh(self.channels.outgoing());
    }

    #[inline]
    pub fn publish_if_due(&mut self) {
        if self.consumer.should_publish() {
            self.publish();
        }
    }

    /// Tells the peer how far this side has consumed.
    #[cold]
    #[inline(never)]
    pub fn publish(&mut self) {
        let channel = self.channels.incoming();
        self.consumer.publish(channel);
        if channel.room_request.take() {
            self.ring_doorbell();
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&mut self) {
        let bit = self.outgoing().flags.doorbell_bit();
        let must_wake = match self.peer_control().map(|peer| peer.doorbell.ring(bit)) {
            // Each link wakes for itself: the peer may no longer watch another's socket.
            Some(Some(sleep)) => std::mem::replace(&mut self.woken, sleep) != sleep,
            Some(None) => false,
            None => true,
        };
        if must_wake {
            socket::send_wakeup(self.socket.as_fd());
        }
    }

    /// The peer sends it before any record, so it is there whenever a record needs it.
    #[inline]
    pub fn peer_control(&mut self) -> Option<&ControlSegment> {
        if self.peer_control.is_none() {
            self.read_socket();
        }
        self.peer_control.as_deref()
    }

    /// Takes what is on the socket, and notes if the peer has closed it.
    pub fn read_socket(&mut self) {
        let mut read = || -> Result<bool> {
            match socket::receive(self.socket.as_fd())? {
                Received::Nothing => return Ok(false),
                Received::Closed => return Err(peer_gone()),
                Received::Greeting(_, fds) if self.peer_control.is_none() && fds.len() == 1 => {
                    self.peer_control = Some(Segment::open(fds[0].as_fd())?)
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

    /// The same, but without a system call if it was so in the last `TRUST_TIME`.
    #[inline]
    pub fn peer_was_just_there(&mut self, now: Nanos) -> bool {
        if self.trusted_until.is_none_or(|until| now > until) {
            self.trusted_until = self.peer_is_there().then_some(now + TRUST_TIME);
        }
        self.trusted_until.is_some()
    }

    /// Makes the system call that `peer_was_just_there` would soon need, while nothing waits for it.
    #[inline]
    pub fn renew_trust(&mut self, now: Nanos) {
        if (self.trusted_until).is_some_and(|until| now + TRUST_TIME / 8 > until) {
            self.trusted_until = None;
            self.peer_was_just_there(now);
        }
    }

    /// Tells the peer to write nothing more, and to discard what it reads from this side's memory
    /// from now on. Returns whether it may have written anything.
    pub fn close(&mut self) -> bool {
        self.outgoing().flags.end();
        let may_have_written = self.incoming().flags.close();
        // Unlike closing it, this also works while a forked child holds the socket. The reading
        // half stays, so that the peer's end is still noticed.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        may_have_written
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
