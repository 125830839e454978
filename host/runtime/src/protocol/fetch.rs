//! The short cut for a long message between two plain host buffers, on a lane that reads the
//! sender's memory at no cost of registration: one offer, one get and one `Finish`, each straight
//! to the lane. The general path understands the same frames.
//!
//! A fetch handles only success. Whatever else happens turns it into a delivery, at the same stage.

use memlane_plugin_api::abi::{Growable, MAX_KEY, TransferParams};
use memlane_plugin_api::{Outcome, Region as Range, Token};
use slotmap::{Key, KeyData};
use smallvec::smallvec;

use super::delivery::{Delivery, Purpose};
use super::engine::{Engine, Task, Waiter};
use super::inbound::completion;
use super::leases::Lease;
use super::outbox::Turn;
use super::peer::PeerId;
use super::receive::label;
use super::requests::{Completion, Request, RequestId, Requests, State};
use super::send::{Phase, Send, SendId};
use super::tally::{Fallback, Tally};
use crate::Result;
use crate::log::log;
use crate::memory::buffer::Buffer;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{BodyKind, Envelope, MessageFrame, read_frame};
use crate::wire::key::{Offer, PlainOffer, RailKey};

slotmap::new_key_type! {
    pub struct FetchId;
}

/// One of its peer's operations.
#[derive(Clone, Copy)]
pub struct Fetch {
    peer: PeerId,
    request: RequestId,
    ticket: u64,
    completion: Completion,
    local: u64,
    remote: u64,
    entry: u8,
    key: [u8; MAX_KEY],
    key_length: u8,
}

impl Fetch {
    #[inline(always)]
    fn params(&self, token: Token) -> TransferParams {
        TransferParams {
            local: self.local as *mut u8,
            length: self.completion.length as u64,
            remote: self.remote,
            key: self.key.as_ptr(),
            key_length: self.key_length.into(),
            token,
            ..TransferParams::EMPTY
        }
    }

    #[inline(always)]
    fn succeed(&self, lane: usize, tally: &mut Tally, requests: &mut Requests) {
        tally.lanes[lane].add(self.completion.length);
        tally.received[Method::Rails as usize].add(self.completion.length);
        requests.succeed(self.request, &self.completion);
    }
}

impl Engine {
    /// The peer's end of its only rail, if that is of the kind, is the connection of its frames, and
    /// nothing waits for it.
    #[inline(always)]
    fn direct_rail(&self, id: PeerId) -> Option<usize> {
        let peer = self.peers.get(id).filter(|peer| peer.direct_end != 0)?;
        let path = self.links[peer.link?].path;
        (peer.rails == [path] && peer.crossings.is_empty() && self.lanes[path.lane].is_direct)
            .then_some(path.entry)
    }

    /// Whether it is host memory that no handle keeps or shares.
    #[inline(always)]
    pub(super) fn is_ordinary(&self, buffer: &Buffer) -> bool {
        buffer.is_plain()
            && buffer.region().is_none()
            && self
                .regions
                .holding(buffer.address, buffer.length)
                .is_none()
    }

    /// Offers a long message at once. `None` if it needs the general path.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the request completes.
    #[inline(always)]
    pub(super) unsafe fn offer_directly(
        &mut self,
        id: PeerId,
        envelope: &Envelope,
        buffer: &Buffer,
    ) -> Option<Request> {
        self.direct_rail(id)?;
        let (peer, address, length) = (&self.peers[id], buffer.address, buffer.length);
        if length < peer.direct_end
            || peer.offload.outward.is_some()
            || !self.is_ordinary(buffer)
            || self.is_at_request_limit()
        {
            return None;
        }
        let (lane, connection) = (peer.lane, peer.connection);
        let request = self.requests.slots.reuse(|| State::Running)?;
        let (transport, mut room) = (&mut self.transports[lane], [0; MAX_KEY]);
        let range = Range::host(address, length as u64);
        let access = self.lanes[lane].rendezvous_access();
        // SAFETY: it is deregistered below, or by its lease before the send ends.
        let Ok((registration, key)) =
            (unsafe { transport.register_into(&range, access, &mut room) })
        else {
            self.requests.slots.remove(request);
            return None;
        };
        // The frame leaves first, and the books are kept while it crosses.
        let inserted = self.sends.try_insert_with_key(
            #[inline(always)]
            |send| {
                let offered = Envelope {
                    ticket: Some(send.data().as_ffi()),
                    ends_on_arrival: false,
                    ..*envelope
                };
                let offer = PlainOffer {
                    address,
                    length: length as u64,
                    entry: lane as u8,
                    key,
                };
                let prefix = offered.prefix_length();
                let sent = transport.send_in_place(
                    connection,
                    prefix + offer.encoded_length(),
                    #[inline(always)]
                    |frame| {
                        offer.encode(&mut frame[prefix..]);
                        offered.write_prefix(BodyKind::Offer, 0, frame);
                    },
                );
                sent.ok_or(None)?.map_err(Some)?;
                let buffer = Buffer::new(address as *const u8, length).in_host_memory();
                Ok(Send::new(id, *envelope, buffer, Some(request)))
            },
        );
        match inserted {
            Ok(send) => {
                self.requests.slots[request].state = State::Sending(send);
                self.add_send(id, send);
                let send = &mut self.sends[send];
                send.phase = Phase::Offered;
                send.leases.push(Lease::own(lane, registration, key));
                Some(Request(request))
            }
            Err(error) => {
                transport.deregister_id(registration);
                self.requests.slots.remove(request);
                if let Some(error) = error {
                    self.send_in_place_failed(id, error);
                }
                None
            }
        }
    }

    /// Ends a send that the peer has read.
    #[inline(never)]
    pub(super) fn was_read(&mut self, peer: PeerId, ticket: u64) {
        let id = SendId::from(KeyData::from_ffi(ticket));
        let send = self.sends.get(id).filter(|send| send.peer == peer);
        let Some((request, lane, registration, length)) = send.and_then(Send::as_plain_offer)
        else {
            let result = Ok(Method::Rails);
            return self.obey(peer, Control::Finish { ticket, result });
        };
        self.sends.remove(id);
        self.tally.sent[Method::Rails as usize].add(length);
        self.tally.lanes[lane].add(length);
        self.requests.succeed(request, &Completion::default());
        self.operation_ended(peer);
        // Last, since its store misses the cache. Nobody sees the request before this returns.
        self.transports[lane].deregister_id(registration);
    }

    /// Starts to fetch for the receive that is first in line, if the frame is an offer that fits it.
    /// Runs in a callback.
    #[inline(never)]
    pub(super) fn offer_arrived(&mut self, peer: PeerId, bytes: &[u8]) -> Option<()> {
        let frame = MessageFrame::parse_offer(bytes)?;
        let request = self.posted.first_if_fits(&label(peer, &frame))?;
        self.fetch_into_posted(request, peer, &frame)
            .then(|| self.posted.remove_first())
    }

    /// `fetch`, for a receive that leaves the matcher if this returns true.
    #[inline(always)]
    pub(super) fn fetch_into_posted(
        &mut self,
        request: RequestId,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> bool {
        let buffer = match &self.requests.slots[request].state {
            State::Posted { buffer, .. } if self.is_ordinary(buffer) => {
                Buffer::new(buffer.address as *const u8, buffer.length)
            }
            _ => return false,
        };
        // SAFETY: a posted buffer is valid until its request completes.
        unsafe { self.fetch(request, peer, frame, &buffer) }
    }

    /// Starts to fetch an offered message. False if it needs a delivery. Safe in a callback.
    ///
    /// # Safety
    /// The buffer stays valid until the request completes.
    #[inline(always)]
    pub(super) unsafe fn fetch(
        &mut self,
        request: RequestId,
        peer: PeerId,
        frame: &MessageFrame<'_>,
        buffer: &Buffer,
    ) -> bool {
        let (BodyKind::Offer, Some(ticket), Some(offer)) = (
            frame.kind,
            frame.envelope.ticket,
            Offer::decode_plain(frame.body),
        ) else {
            return false;
        };
        let mut key = [0; MAX_KEY];
        let Some(room) = key.get_mut(..offer.key.len()) else {
            return false;
        };
        room.copy_from_slice(offer.key);
        if self.direct_rail(peer) != Some(offer.entry.into())
            || !(1..=buffer.length as u64).contains(&offer.length)
            || offer.length > self.lanes[self.peers[peer].lane].info.max_transfer
            || !self.is_ordinary(buffer)
        {
            return false;
        }
        self.requests.slots[request].state = State::Running;
        self.peers[peer].operations += 1;
        let fetch = Fetch {
            peer,
            request,
            ticket,
            completion: completion(peer, &frame.envelope, offer.length as usize),
            local: buffer.address,
            remote: offer.address,
            entry: offer.entry,
            key,
            key_length: offer.key.len() as u8,
        };
        if self.next_fetch.is_none() {
            self.next_fetch = Some(fetch);
            self.tasks.push_back(Task::NextFetch);
        } else {
            let id = self.fetches.insert(fetch);
            self.tasks.push_back(Task::Fetch(id));
        }
        true
    }

    #[inline(never)]
    pub(super) fn start_next_fetch(&mut self) {
        let Some(fetch) = &self.next_fetch else {
            return;
        };
        let peer = &self.peers[fetch.peer];
        if peer.direct_end == 0 || !peer.fetches.is_empty() {
            let id = self.fetches.insert(*fetch);
            self.next_fetch = None;
            return self.start_fetch(id);
        }
        let (lane, connection) = (peer.lane, peer.connection);
        let pending = self.tokens.try_insert_with_key(
            #[inline(always)]
            |token| {
                let params = fetch.params(Token(token.data().as_ffi()));
                // SAFETY: the request does not complete before the get has.
                match unsafe { self.transports[lane].transfer(connection, false, &params) } {
                    Ok(Outcome::Pending) => Ok((lane, Waiter::Fetch(self.fetches.insert(*fetch)))),
                    other => Err(other),
                }
            },
        );
        let (peer, ticket) = (fetch.peer, fetch.ticket);
        match pending {
            Ok(_) => self.next_fetch = None,
            Err(Ok(Outcome::Done)) if self.finish_directly(peer, ticket) => {
                if let Some(fetch) = &self.next_fetch {
                    fetch.succeed(lane, &mut self.tally, &mut self.requests);
                }
                self.next_fetch = None;
                self.operation_ended(peer);
            }
            Err(outcome) => self.keep_next_fetch(outcome),
        }
    }

    #[inline(never)]
    fn keep_next_fetch(&mut self, outcome: Result<Outcome>) {
        let Some(id) = self.next_fetch.take().map(|next| self.fetches.insert(next)) else {
            return;
        };
        match outcome {
            Ok(Outcome::Busy) => self.queue_fetch(id),
            ended => self.fetch_ended(id, ended.map(drop)),
        }
    }

    pub(super) fn start_fetch(&mut self, id: FetchId) {
        let peer_id = self.fetches[id].peer;
        if !(self.peers[peer_id].fetches.is_empty() && self.try_get(id)) {
            self.queue_fetch(id);
        }
    }

    fn queue_fetch(&mut self, id: FetchId) {
        let peer_id = self.fetches[id].peer;
        let peer = &mut self.peers[peer_id];
        peer.fetches.push_back(id);
        if !std::mem::replace(&mut peer.listed, true) {
            self.blocked.push(peer_id);
        }
    }

    /// Gives the peer's oldest waiting fetch another try.
    pub(super) fn retry_fetch(&mut self, peer: PeerId) -> Turn {
        let Some(&id) = self.peers[peer].fetches.front() else {
            return Turn::Idle;
        };
        if !self.try_get(id) {
            return Turn::Blocked;
        }
        self.peers[peer].fetches.pop_front();
        Turn::Sent
    }

    /// False if the lane is busy.
    fn try_get(&mut self, id: FetchId) -> bool {
        let fetch = &self.fetches[id];
        let peer = &self.peers[fetch.peer];
        if peer.direct_end == 0 {
            self.fall_back_to_delivery(id);
            return true;
        }
        let (lane, connection) = (peer.lane, peer.connection);
        let outcome = self.with_token(lane, Waiter::Fetch(id), |engine, token| {
            let params = engine.fetches[id].params(token);
            // SAFETY: the request does not complete before the get has.
            unsafe { engine.transports[lane].transfer(connection, false, &params) }
        });
        match outcome {
            Ok(Outcome::Busy) => return false,
            Ok(Outcome::Pending) => {}
            ended => self.fetch_ended(id, ended.map(drop)),
        }
        true
    }

    /// The lane is done with the buffer.
    pub(super) fn fetch_ended(&mut self, id: FetchId, result: Result<()>) {
        let Fetch { peer, ticket, .. } = self.fetches[id];
        let lane = self.peers[peer].lane;
        if let Err(error) = result {
            log!(
                INFO,
                "a get failed on {}, and takes another route: {error}",
                self.lanes[lane].label()
            );
            self.tally.fall_back(Fallback::Rail);
            self.fall_back_to_delivery(id).failed_lanes = 1 << lane;
            return;
        }
        if !self.finish_directly(peer, ticket) {
            self.tally.lanes[lane].add(self.fetches[id].completion.length);
            self.fall_back_to_delivery(id).method = Some(Method::Rails);
            return;
        }
        self.fetches[id].succeed(lane, &mut self.tally, &mut self.requests);
        self.fetches.remove(id);
        self.operation_ended(peer);
    }

    /// Whether `Finish` is sure to arrive.
    #[inline(always)]
    fn finish_directly(&mut self, id: PeerId, ticket: u64) -> bool {
        let (peer, read) = (&self.peers[id], read_frame(ticket));
        if peer.direct_end == 0 {
            return false;
        }
        let sent = self.transports[peer.lane].send_in_place(peer.connection, read.len(), |frame| {
            frame.copy_from_slice(&read)
        });
        sent.is_some_and(|sent| {
            sent.map_err(|error| self.send_in_place_failed(id, error))
                .is_ok()
        })
    }

    /// The delivery goes on as a task.
    #[cold]
    fn fall_back_to_delivery(&mut self, id: FetchId) -> &mut Delivery {
        let fetch = self.fetches.remove(id).expect("a fetch ends once");
        let length = fetch.completion.length;
        let offer = Offer {
            address: fetch.remote,
            length: length as u64,
            keys: smallvec![RailKey {
                entry: fetch.entry.into(),
                key: fetch.key[..fetch.key_length.into()].into()
            }],
            share: None,
        };
        let buffer = Buffer::new(fetch.local as *const u8, length).in_host_memory();
        let purpose = Purpose::Receive(fetch.request);
        // SAFETY: the buffer is valid until the request completes, which is now up to the delivery.
        let id = unsafe { self.add_delivery(fetch.peer, buffer, purpose, fetch.completion, offer) };
        self.peers[fetch.peer].operations -= 1;
        let delivery = &mut self.deliveries[id];
        delivery.ticket = Some(fetch.ticket);
        delivery
    }

    /// Makes deliveries of the fetches that wait for a peer which has failed.
    pub(super) fn give_up_fetches(&mut self, peer: PeerId) {
        while let Some(id) = self.peers[peer].fetches.pop_front() {
            self.fall_back_to_delivery(id);
        }
    }
}
