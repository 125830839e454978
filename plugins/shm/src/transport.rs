//! The Transport table. A small message costs no lock, allocation, fence or system call.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use memlane_plugin_api::abi::{
    ACCESS_REMOTE_READ, ACCESS_RENDEZVOUS, Growable, TRANSPORT_RENDEZVOUS_HINT,
    TRANSPORT_SHARED_COPY,
};
use memlane_plugin_api::*;
use rustix::event::epoll;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use slab::Slab;
use zerocopy::IntoBytes;

use crate::Shm;
use crate::bulk::{Bulk, MappedKey};
use crate::layout::{Channel, Hub};
use crate::link::{Link, MESSAGE, Stage, peer_gone, violation};
use crate::meeting::{Caller, LISTENER, TIMER};
use crate::ring::Cells;
use crate::segment::Segment;
use crate::socket::Address;

/// The most records that one progress takes from one ring. More would overrun the receives that
/// an application typically has posted, and make unexpected messages of the rest.
const BATCH: u32 = 16;

pub struct ShmTransport {
    pub links: Slab<Link>,
    /// The open links that are not parked.
    pub polled: Vec<usize>,
    /// The links with gets under way, in either direction.
    pub working: Vec<usize>,
    pub hub: Segment<Hub>,
    pub bulk: Bulk,
    pub last_parking: Instant,
    pub sleeps: u64,
    pub callers: Slab<Caller>,
    pub address: Address,
    pub hub_fd: OwnedFd,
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

// SAFETY: the only pointer in it is the unused variant of the epoll events' data.
unsafe impl Send for ShmTransport {}

impl ShmTransport {
    /// Takes a batch of records from one ring, and returns how many.
    #[inline(always)]
    pub fn drain(&mut self, index: usize, events: &mut Events<'_>) -> u32 {
        let Link { burst, twin, .. } = self.links[index];
        let (outward, burst) = match self.links.get(twin) {
            Some(link) if burst == 0 => (twin, link.burst),
            _ => (index, burst),
        };
        let mut link = &mut self.links[index];
        let mut count = 0;
        // An answer is probably alone, and looking for another could be a cache miss that delays the
        // next send.
        let batch = if burst == 1 { 1 } else { BATCH };
        while count < batch {
            let taken = link.take_messages(batch - count, events);
            count += taken;
            if taken == 0 {
                match link.peek() {
                    Ok(Some(record)) if record.kind == MESSAGE => continue,
                    Ok(Some(record)) => {
                        count += 1;
                        if let Err(error) = self.bulk_record(index, record, events) {
                            return self.corrupted(index, error);
                        }
                        link = &mut self.links[index];
                    }
                    Ok(None) => break,
                    Err(_) => {
                        return self.corrupted(index, violation("a record is too long"));
                    }
                }
            }
            if link.consumer.should_publish::<Channel>() {
                link.publish();
            }
        }
        link.parking.was_active = true;
        let link = &mut self.links[outward];
        if std::mem::take(&mut link.burst) == 1 {
            // Another send is likely, and its cache miss can overlap with the work before it.
            link.producer.take_next(link.outgoing());
        }
        count
    }

    /// Notes why a ring cannot be read. Housekeeping then fails its link.
    #[cold]
    fn corrupted(&mut self, index: usize, error: Error) -> u32 {
        self.links[index].trouble.get_or_insert(error);
        0
    }

    /// Delivers what had arrived, and then reports the failure.
    pub fn fail(&mut self, index: usize, cause: Error, events: &mut Events<'_>) -> u32 {
        // A batch may be a single record.
        let batches = Channel::COUNT as u32;
        let count: u32 = (0..batches)
            .map(|_| self.drain(index, events))
            .take_while(|&count| count > 0)
            .sum();
        self.stop(index, Stage::Failed, cause.clone());
        events.failed(self.links[index].cookie, &cause);
        count + 1
    }

    /// Moves a link on to a later stage.
    pub fn stop(&mut self, index: usize, stage: Stage, cause: Error) {
        let before = std::mem::replace(&mut self.links[index].stage, stage);
        if before.is_read() && !stage.is_read() {
            self.unwatch(&self.links[index]);
            self.polled.retain(|&polled| polled != index);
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
        if self.hub.sleeping.0.load(Relaxed) != 0 {
            self.hub.sleeping.0.store(0, Relaxed);
        }
        let count = self.meet(events) + self.poll_parked(u64::MAX, events);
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
        .union(TransportOffers::SHUTDOWN);

    fn open(plugin: &Arc<Shm>, index: u32) -> Result<Option<Self>> {
        if index > 0 {
            return Ok(None);
        }
        let (address, (hub, hub_fd)) = (Address::new()?, Segment::create("memlane-hub")?);
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        );
        let mut transport = Self {
            links: Slab::new(),
            polled: Vec::new(),
            working: Vec::new(),
            hub,
            bulk: Bulk::new(),
            last_parking: Instant::now(),
            sleeps: 0,
            callers: Slab::new(),
            listener: address.listen()?,
            address,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| Error::system("make an epoll set", error))?,
            timer: timer.map_err(|error| Error::system("make a timer", error))?,
            spares: Vec::new(),
            is_starved: false,
            hub_fd,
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
            flags: TRANSPORT_SHARED_COPY | TRANSPORT_RENDEZVOUS_HINT,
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
        let index = connection.0 as usize;
        if self.links[index].stage == Stage::Open {
            let cause = Error::new(Status::CANCELLED, "the connection was closed");
            self.stop(index, Stage::Draining, cause);
        }
    }

    fn disconnect(&mut self, connection: Connection) {
        let index = connection.0 as usize;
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
        _deferrable: bool,
        _token: Token,
    ) -> Result<Outcome> {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        if length > Channel::MAX_PAYLOAD {
            return Err(Error::new(
                Status::LIMIT,
                format!("a message of {length} bytes is too long for the ring"),
            ));
        }
        let link = &mut self.links[connection.0 as usize];
        if link.stage != Stage::Open || link.peer_has_closed() {
            return Err(peer_gone());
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
        link.commit(MESSAGE, length);
        Ok(Outcome::Done)
    }

    #[inline(always)]
    fn reserve(&mut self, connection: Connection, length: usize) -> Option<&mut [u8]> {
        let link = self
            .links
            .get_mut(connection.0 as usize)
            .filter(|link| length <= Channel::MAX_PAYLOAD && link.stage == Stage::Open)?;
        let room = std::ptr::slice_from_raw_parts_mut(link.reserve(length), length);
        // SAFETY: room that is not null lies in the ring, and the consumer ignores it until it is
        // committed.
        unsafe { room.as_mut() }
    }

    #[inline(always)]
    fn commit(&mut self, connection: Connection, length: usize) -> Result<()> {
        self.links[connection.0 as usize].commit(MESSAGE, length);
        Ok(())
    }

    #[inline(always)]
    fn progress(&mut self, housekeeping: bool, events: &mut Events<'_>) -> Result<u32> {
        let mut count = if housekeeping {
            self.housekeeping(events)
        } else {
            0
        };
        let mut at = 0;
        while let Some(&index) = self.polled.get(at) {
            if self.links[index].has_record() {
                count += self.drain(index, events);
            }
            at += 1;
        }
        if self.hub.bell.0.load(Relaxed) != 0 {
            // Pairs with the `fetch_or` in `Link::ring_bell`, which follows the record.
            let bits = self.hub.bell.0.swap(0, SeqCst);
            count += self.poll_parked(bits, events);
        }
        if !self.working.is_empty() {
            count += self.advance_bulk(events);
        }
        Ok(count)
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
        let key = (self.bulk.keys).insert(&self.hub, region.base, length, is_rendezvous)?;
        Ok(match self.plugin.allocations.holding(region.base, length) {
            Some(window) => Registration::new(key, MappedKey { key, window }.as_bytes()),
            None => Registration::new(key, key.as_bytes()),
        })
    }

    fn deregister(&mut self, registration: u64) {
        self.bulk.keys.remove(&self.hub, registration);
    }

    unsafe fn get(&mut self, connection: Connection, transfer: &Transfer<'_>) -> Result<Outcome> {
        // SAFETY: the caller's promise.
        unsafe { self.start_get(connection.0 as usize, transfer) }
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        for index in 0..self.links.capacity() {
            if self.links.contains(index) {
                self.stop(
                    index,
                    Stage::Disconnected,
                    Error::new(Status::CANCELLED, "the worker has ended"),
                );
            }
        }
        while self.links.iter().any(|(_, link)| link.peer_may_write()) {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        // A forked child may hold the listener; this makes it refuse connections all the same.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.bulk.publish_counts(&self.plugin);
    }
}
