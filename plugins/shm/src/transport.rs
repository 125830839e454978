//! The Transport table. A small message costs no lock, allocation, fence or system call.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use memlane_plugin_api::abi::{
    ACCESS_REMOTE_READ, ACCESS_RENDEZVOUS, Growable, TRANSPORT_RENDEZVOUS_HINT,
    TRANSPORT_SHARED_COPY, TRANSPORT_SINGLE_COPY_HINT,
};
use memlane_plugin_api::*;
use rustix::event::epoll;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use slab::Slab;
use zerocopy::IntoBytes;

use crate::Shm;
use crate::bulk::{Bulk, MappedKey};
use crate::doorbell::ParkFence;
use crate::layout::{Channel, ControlSegment};
use crate::link::{Stage, peer_gone};
use crate::links::Links;
use crate::ring::Cells;
use crate::segment::Segment;
use crate::socket::Address;
use crate::wireup::{Caller, LISTENER, TIMER};

/// A deferrable message that is longer than this is taken for part of a stream.
const STREAMED: usize = 4 << 10;

pub struct ShmTransport {
    /// Those that are read and not parked are polled.
    pub links: Links,
    /// The links with gets under way, in either direction.
    pub working: Vec<usize>,
    pub control: Segment<ControlSegment>,
    pub bulk: Bulk,
    pub last_quiet_check: Instant,
    pub park_fence: ParkFence,
    pub sleeps: u64,
    pub callers: Slab<Caller>,
    pub address: Address,
    pub control_fd: OwnedFd,
    pub listener: OwnedFd,
    pub epoll: OwnedFd,
    pub timer: OwnedFd,
    /// Given up when descriptors run out.
    pub spares: Vec<OwnedFd>,
    /// The listener or a caller waits for descriptors or memory, and is tried at each housekeeping.
    pub is_starved: bool,
    pub ready: Vec<epoll::Event>,
    pub plugin: Arc<Shm>,
}

// SAFETY: the only field that is not `Send` is the unused pointer variant of the epoll events' data.
unsafe impl Send for ShmTransport {}

impl ShmTransport {
    /// Moves a link on to a later stage.
    pub fn stop(&mut self, index: usize, stage: Stage, cause: Error) {
        let before = std::mem::replace(&mut self.links[index].stage, stage);
        if before.is_read() && !stage.is_read() {
            self.unwatch(&self.links[index]);
            self.links.retain_polled(|polled, _| polled != index);
        }
        if before == Stage::Open {
            let link = &mut self.links[index];
            link.greeting = None;
            if !link.close() {
                link.trouble.get_or_insert_with(|| cause.clone());
            }
            self.stop_bulk(index, cause);
        }
    }

    #[cold]
    fn housekeeping(&mut self, events: &mut Events<'_>) -> u32 {
        self.control.doorbell.announce_awake();
        let count = self.advance_wireup(events) + self.poll_parked(u64::MAX, events);
        self.park_quiet_rings();
        self.bulk.views.close_idle();
        self.plugin.allocations.sweep();
        self.bulk.publish_counts(&self.plugin);
        count
    }
}

impl Transport for ShmTransport {
    type Plugin = Shm;
    const OFFERS: TransportOffers = TransportOffers::RESERVE
        .union(TransportOffers::WAKEUP)
        .union(TransportOffers::GET)
        .union(TransportOffers::SHUTDOWN)
        .union(TransportOffers::NEXT_MESSAGE);

    fn open(plugin: &Arc<Shm>, index: u32) -> Result<Option<Self>> {
        if index > 0 {
            return Ok(None);
        }
        let (address, (control, control_fd)) =
            (Address::new()?, Segment::create("memlane-control")?);
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        );
        let mut transport = Self {
            links: Links::default(),
            working: Vec::new(),
            control,
            bulk: Bulk::new(),
            last_quiet_check: Instant::now(),
            park_fence: ParkFence::default(),
            sleeps: 0,
            callers: Slab::new(),
            listener: address.listen()?,
            address,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| Error::system("make an epoll set", error))?,
            timer: timer.map_err(|error| Error::system("make a timer", error))?,
            spares: Vec::new(),
            is_starved: false,
            control_fd,
            ready: Vec::new(),
            plugin: plugin.clone(),
        };
        transport.keep_spares();
        transport.watch(transport.listener.as_fd(), LISTENER)?;
        transport.watch(transport.timer.as_fd(), TIMER)?;
        Ok(Some(transport))
    }

    fn info(&self) -> TransportInfo {
        TransportInfo {
            lane: Name::new("shm"),
            flags: TRANSPORT_SHARED_COPY | TRANSPORT_RENDEZVOUS_HINT | TRANSPORT_SINGLE_COPY_HINT,
            latency_ns: 100,
            overhead_ns: 10,
            register_ns: 50,
            // One message is copied in and then out, while the two copies of a get overlap.
            bandwidth: 12_000_000_000,
            transfer_bandwidth: 14_000_000_000,
            max_message: Channel::MAX_PAYLOAD as u64,
            note: Name::new(&self.plugin.limitation().unwrap_or_default()),
            ..TransportInfo::EMPTY
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.as_bytes().to_vec()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        self.address.reachable(address).map(drop)
    }

    fn connect(&mut self, address: &[u8], cookie: Cookie) -> Result<Connection> {
        self.dial(self.address.reachable(address)?, cookie)
    }

    fn shutdown(&mut self, connection: Connection) {
        // SAFETY: the host names only connections that it has not disconnected.
        let index = unsafe { self.links.index_of(connection) };
        if self.links[index].stage == Stage::Open {
            let cause = Error::new(Status::CANCELLED, "the connection was closed");
            self.stop(index, Stage::Draining, cause);
        }
    }

    fn disconnect(&mut self, connection: Connection) {
        // SAFETY: the host names only connections that it has not disconnected.
        let index = unsafe { self.links.index_of(connection) };
        self.stop(
            index,
            Stage::Disconnected,
            Error::new(Status::CANCELLED, "the connection was closed"),
        );
        if self.links[index].gets.is_empty() {
            self.working.retain(|&working| working != index);
            self.links.remove(index);
        }
    }

    fn send(
        &mut self,
        connection: Connection,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        _token: Token,
    ) -> Result<Outcome> {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        if length > Channel::MAX_PAYLOAD {
            return Err(Error::new(
                Status::LIMIT,
                format!("a message of {length} bytes is too long for the ring"),
            ));
        }
        // SAFETY: the host names only connections that it has not disconnected.
        let link = unsafe { self.links.link_of(connection) };
        if link.stage != Stage::Open || link.peer_has_closed() {
            return Err(peer_gone());
        }
        if deferrable && length > STREAMED {
            link.forgo_lines(length);
        }
        let mut room = link.reserve(length);
        if room.is_null() {
            return Ok(Outcome::Busy);
        }
        for piece in pieces {
            // SAFETY: the pieces add up to the reserved length.
            unsafe {
                room.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                room = room.add(piece.len());
            }
        }
        self.commit(connection, length).map(|()| Outcome::Done)
    }

    #[inline]
    fn reserve(&mut self, connection: Connection, length: usize) -> Option<&mut [u8]> {
        // SAFETY: the host names only connections that it has not disconnected.
        let link = unsafe { self.links.link_of(connection) };
        let room = std::ptr::slice_from_raw_parts_mut(link.reserve(length), length);
        // SAFETY: room that is not null lies in the ring, and the consumer ignores it until it is
        // committed.
        unsafe { room.as_mut() }
    }

    #[inline]
    fn commit(&mut self, connection: Connection, length: usize) -> Result<()> {
        // SAFETY: the host names only connections that it has not disconnected.
        unsafe { self.links.commit_message(connection, length) };
        Ok(())
    }

    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let mut count = if housekeeping {
            self.housekeeping(events)
        } else {
            0
        };
        count += self.poll(events);
        if self.control.doorbell.bits() != 0 {
            count += self.poll_parked(self.control.doorbell.take(), events);
        }
        if !self.working.is_empty() {
            count += self.advance_bulk(events);
        }
        Ok(count)
    }

    // Inlined into the C entry, it saves a call, and the result's trip through memory.
    #[inline(always)]
    fn next_message(&mut self) -> Polled<'_> {
        if self.working.len() as u64 | self.control.doorbell.bits() != 0 {
            return Polled::NeedsProgress;
        }
        self.links.next_message()
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.prepare_to_sleep())
    }

    unsafe fn register(&mut self, region: &Region, access: u32) -> Result<Registration> {
        if !region.is_host_accessible() {
            return Err(Error::unsupported("device memory"));
        }
        let length = if access & ACCESS_REMOTE_READ != 0 {
            region.length
        } else {
            0
        };
        let is_rendezvous = access & ACCESS_RENDEZVOUS != 0;
        if is_rendezvous {
            self.links.expect_rts();
        }
        let key = (self.bulk.keys).insert(&self.control, region.base, length, is_rendezvous)?;
        Ok(match self.plugin.allocations.holding(region.base, length) {
            Some(window) => Registration::new(key, MappedKey { key, window }.as_bytes()),
            None => Registration::new(key, key.as_bytes()),
        })
    }

    fn deregister(&mut self, registration: u64) {
        self.bulk.keys.remove(&self.control, registration);
    }

    unsafe fn get(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        // SAFETY: the caller's promise, and the host names only connections that it has not
        // disconnected.
        unsafe { self.start_get(self.links.index_of(connection), transfer) }
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        for index in 0..self.links.capacity() {
            if self.links.get(index).is_some() {
                self.stop(
                    index,
                    Stage::Disconnected,
                    Error::new(Status::CANCELLED, "the worker has ended"),
                );
            }
        }
        while self.links.iter().any(|link| link.peer_may_write()) {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        // A forked child may hold the listener; this makes it refuse connections all the same.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.bulk.publish_counts(&self.plugin);
    }
}
