//! Transfers that were accepted and that the runtime does not have yet.
//!
//! A send waits here while its peer's address is looked up. So does a receive that names such a
//! peer, and with it every later receive of its channel, since the peer's first message must find
//! them in order. A multi-receive buffer stays here for all its life, likewise ahead of later ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use memlane::{Buffer, Endpoint as Peer, Filter, SendOptions};

use crate::cancel::Place;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint};
use crate::error::Result;
use crate::name::Digest;
use crate::operation::Operation;

/// How often receives that are held up by another's look-up search for their messages.
const SEARCH_INTERVAL: Duration = Duration::from_millis(1);
/// Memory is checked once for this many operations, if there are at least as many.
const CHECK_INTERVAL: usize = 256;
/// What the tables may yet need for an operation, if they double.
const OPERATION_BYTES: usize = 256;

pub const CHANNELS: [Channel; 2] = [Channel::Tagged, Channel::Untagged];

/// Each entry has a serial number, which gives the order.
#[derive(Default)]
pub struct Deferred {
    /// Progress has something to do here.
    pub is_due: bool,
    pub sends: BTreeMap<(Digest, u64), Send>,
    /// The descriptor and serial number of each send.
    descriptors: BTreeSet<(usize, u64)>,
    /// For each of [`CHANNELS`].
    pub receives: [BTreeMap<u64, Receive>; 2],
    serial: u64,
    unchecked: usize,
    last_search: Option<Instant>,
}

pub struct Send {
    /// Its operation, which has this one part.
    pub index: usize,
    pub tag: u64,
    pub buffer: Buffer,
    /// That of the region whose handle the buffer may hold, or zero.
    pub descriptor: usize,
    pub options: SendOptions,
}

pub struct Receive {
    pub operation: Operation,
    pub filter: Filter,
    /// The source that the filter still lacks.
    pub sought: Option<Digest>,
    /// Absent for a multi-receive buffer, whose free part is the operation's.
    pub buffer: Option<Buffer>,
}

impl Deferred {
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn take_send(&mut self, key: (Digest, u64)) -> Option<Send> {
        let send = self.sends.remove(&key)?;
        self.descriptors.remove(&(send.descriptor, key.1));
        Some(send)
    }

    pub fn has_send_from(&self, region: usize) -> bool {
        let mut sends = self.descriptors.range((region + 1, 0)..(region + 2, 0));
        sends.next().is_some()
    }
}

impl Endpoint {
    /// `None` while the peer's address is being looked up.
    #[inline]
    pub fn peer(&mut self, resources: &mut Resources, address: u64) -> Result<Option<Peer>> {
        match self.peers.cached(address) {
            None => self.find_peer(resources, address),
            peer => Ok(peer),
        }
    }

    #[cold]
    fn find_peer(&mut self, resources: &mut Resources, address: u64) -> Result<Option<Peer>> {
        // The sends that have waited for the peer go before any other.
        self.end_lookups(resources);
        let peer = self.peers.connect(&mut self.worker, resources, address)?;
        self.deferred.is_due |= peer.is_none();
        Ok(peer)
    }

    /// Before an operation that is accepted ahead of the runtime's own check for memory.
    pub fn check_room(&mut self) -> Result<()> {
        let receives = self.deferred.receives.iter().map(BTreeMap::len);
        let count = self.operations.len() + receives.sum::<usize>();
        self.deferred.unchecked += usize::from(count >= CHECK_INTERVAL);
        if self.deferred.unchecked >= CHECK_INTERVAL {
            memlane::check_memory(count * OPERATION_BYTES, "accept another operation")?;
            self.deferred.unchecked = 0;
        }
        Ok(())
    }

    /// For a one-sided call or an injection, which the application makes again if the peer is not
    /// known yet.
    pub fn target(&mut self, resources: &mut Resources, address: u64) -> Result<Peer> {
        self.check_room()?;
        if let Some(peer) = self.peer(resources, address)? {
            return Ok(peer);
        }
        let digest = self.peers.row(resources, address)?.digest;
        self.peers.polled.insert(digest);
        self.try_again(resources)
    }

    pub fn defer_send(&mut self, digest: Digest, send: Send) {
        let (serial, operation) = (self.deferred.next_serial(), &self.operations[send.index]);
        self.contexts
            .record(operation.context, Place::Send(digest, serial));
        self.deferred.descriptors.insert((send.descriptor, serial));
        self.deferred.sends.insert((digest, serial), send);
    }

    pub fn defer_receive(&mut self, resources: &mut Resources, channel: Channel, receive: Receive) {
        let serial = self.deferred.next_serial();
        self.contexts
            .record(receive.operation.context, Place::Receive(channel, serial));
        self.deferred.receives[channel as usize].insert(serial, receive);
        self.deferred.is_due = true;
        self.post_receives(resources, channel);
    }

    /// Follows the worker's progress. Returns how many things happened.
    #[inline(never)]
    pub fn serve_deferred(&mut self, resources: &mut Resources) -> usize {
        let mut count = 0;
        if self.peers.is_seeking() {
            self.peers.rounds += 1;
            count += self.end_lookups(resources);
        }
        for channel in CHANNELS {
            if !self.deferred.receives[channel as usize].is_empty() {
                count += self.post_receives(resources, channel);
            }
        }
        if self.peers.is_seeking() {
            let last_search = *self.deferred.last_search.get_or_insert_with(Instant::now);
            if last_search.elapsed() >= SEARCH_INTERVAL {
                for channel in CHANNELS {
                    count += self.search(resources, channel).unwrap_or(1);
                }
                self.deferred.last_search = None;
            }
        } else {
            self.deferred.is_due = self.deferred.receives.iter().any(|line| !line.is_empty());
        }
        count
    }

    /// Starts or fails the sends whose look-ups have ended. Returns how many look-ups that were.
    fn end_lookups(&mut self, resources: &mut Resources) -> usize {
        let mut count = 0;
        while let Some((digest, peer)) = self.peers.next_outcome(&mut self.worker) {
            let waiting = (digest, 0)..=(digest, u64::MAX);
            while let Some((&key, _)) = self.deferred.sends.range(waiting.clone()).next()
                && let Some(Send {
                    index,
                    tag,
                    buffer,
                    options,
                    ..
                }) = self.deferred.take_send(key)
            {
                // SAFETY: the application or the operation keeps the memory until the send ends.
                let post = |peer| unsafe { self.worker.post_send(peer, tag, buffer, options) };
                let (request, operation) =
                    (peer.clone().and_then(post), &mut self.operations[index]);
                if let Ok(request) = &request {
                    operation.request = *request;
                    self.contexts
                        .record(operation.context, Place::Posted(index));
                }
                self.follow_part(resources, (index, 0), request);
            }
            count += 1;
        }
        count
    }

    /// A receive's whole filter. `None` while its source is being looked up.
    fn whole_filter(&self, receive: &Receive) -> Option<memlane::Result<Filter>> {
        let Some(digest) = receive.sought else {
            return Some(Ok(receive.filter));
        };
        Some(
            self.peers
                .outcome(digest)?
                .map(|peer| receive.filter.source(peer)),
        )
    }

    /// Posts the receives that nothing is ahead of. Returns how many things happened.
    fn post_receives(&mut self, resources: &mut Resources, channel: Channel) -> usize {
        let mut count = 0;
        while let Some((&serial, first)) =
            self.deferred.receives[channel as usize].first_key_value()
            && let Some(filter) = self.whole_filter(first)
        {
            if first.buffer.is_some() {
                self.post_deferred(resources, (channel, serial), filter);
            } else if !self.take_into_multi(resources, serial) {
                break;
            }
            count += 1;
        }
        count
    }

    fn post_deferred(
        &mut self,
        resources: &mut Resources,
        (channel, serial): (Channel, u64),
        filter: memlane::Result<Filter>,
    ) {
        let Some(Receive {
            operation,
            buffer: Some(buffer),
            ..
        }) = self.deferred.receives[channel as usize].remove(&serial)
        else {
            return;
        };
        // SAFETY: the application keeps the memory until the receive ends.
        match filter.and_then(|filter| unsafe { self.worker.post_receive(filter, buffer) }) {
            Ok(request) => self.follow(resources, request, operation),
            Err(error) => self.report(resources, &operation, Err(error)),
        }
    }

    /// Gives the messages that have come to the receives that wait, so that a peer that does not
    /// answer holds up no other. Returns how many it gave, or `None` if a look-up has ended first.
    pub fn search(&mut self, resources: &mut Resources, channel: Channel) -> Option<usize> {
        let line = &self.deferred.receives[channel as usize];
        let serials = Vec::from_iter(line.keys().copied());
        let filters = Vec::from_iter(line.values().filter_map(|one| self.whole_filter(one)?.ok()));
        if serials.is_empty() {
            return Some(0);
        }
        // A peer's first probe connects, and takes messages in. After these steps none comes in
        // between two receives, and none is from a peer that is still being looked up.
        filters
            .into_iter()
            .for_each(|filter| _ = self.worker.probe(filter));
        self.worker.progress();
        if self.end_lookups(resources) > 0 {
            return None;
        }
        let mut count = 0;
        for serial in serials {
            while let Some(receive) = self.deferred.receives[channel as usize].get(&serial)
                && let Some(filter) = self.whole_filter(receive)
            {
                if receive.buffer.is_none() {
                    if !self.take_into_multi(resources, serial) {
                        break;
                    }
                } else if filter
                    .as_ref()
                    .is_ok_and(|&filter| matches!(self.worker.probe(filter), Ok(None)))
                {
                    break;
                } else {
                    self.post_deferred(resources, (channel, serial), filter);
                }
                count += 1;
            }
        }
        Some(count)
    }
}
