//! The short cut for a long message between two plain host buffers, on a lane that reads the
//! sender's memory at no cost of registration: one offer, one get and one `Finish`, each straight
//! to the lane. The frames are those of the general path.
//!
//! A fetch handles only success. Whatever else happens turns it into a delivery, at the same stage.

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, Growable, TransferParams};
use slotmap::Key;
use smallvec::smallvec;

use super::delivery::{Delivery, Purpose};
use super::engine::{Engine, Task, Waiter};
use super::inbound::completion;
use super::outbox::Turn;
use super::peer::PeerId;
use super::requests::{Completion, Request, RequestId, State};
use super::send::{Phase, Send};
use super::tally::Fallback;
use crate::Result;
use crate::log::log;
use crate::memory::buffer::Buffer;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{BodyKind, CONTROL_PREFIX, Envelope, MessageFrame};
use crate::wire::key::{Offer, PlainOffer, RailKey};

/// Longer keys take the general path.
const KEY: usize = 8;

slotmap::new_key_type! {
    pub struct FetchId;
}

/// One of its peer's operations.
pub struct Fetch {
    peer: PeerId,
    request: RequestId,
    ticket: u64,
    completion: Completion,
    local: u64,
    remote: u64,
    entry: u8,
    key: [u8; KEY],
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
        // SAFETY: the lease is returned before the send ends.
        let lease = unsafe { self.own_lease(lane, address, length as u64, ACCESS_REMOTE_READ) };
        let buffer = Buffer::new(address as *const u8, length).in_host_memory();
        let send = self
            .sends
            .insert(Send::new(id, *envelope, buffer, Some(request)));
        let sent = lease.as_ref().and_then(|lease| {
            let envelope = Envelope {
                ticket: Some(send.data().as_ffi()),
                ..*envelope
            };
            let (entry, key) = (lane as u8, &lease.registration.key[..]);
            let offer = PlainOffer {
                address,
                length: length as u64,
                entry,
                key,
            };
            let prefix = envelope.prefix_length();
            self.transports[lane].send_in_place(
                connection,
                prefix + offer.encoded_length(),
                |frame| {
                    envelope.write_prefix(BodyKind::Offer, 0, frame);
                    offer.encode(&mut frame[prefix..]);
                },
            )
        });
        if let Some(Ok(())) = sent {
            self.requests.slots[request].state = State::Sending(send);
            self.peers[id].operations += 1;
            let send = &mut self.sends[send];
            send.phase = Phase::Offered;
            lease.into_iter().for_each(|lease| send.leases.push(lease));
            return Some(Request(request));
        }
        self.sends.remove(send);
        self.requests.slots.remove(request);
        lease.into_iter().for_each(|lease| self.end_lease(lease));
        if let Some(Err(error)) = sent {
            self.send_in_place_failed(id, error);
        }
        None
    }

    /// `fetch`, for a receive that was taken from the matcher.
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
        let Ok(key) = offer.key.try_into() else {
            return false;
        };
        if self.direct_rail(peer) != Some(offer.entry.into())
            || !(1..=buffer.length as u64).contains(&offer.length)
            || offer.length > self.lanes[self.peers[peer].lane].info.max_transfer
            || !self.is_ordinary(buffer)
        {
            return false;
        }
        self.requests.slots[request].state = State::Running;
        self.peers[peer].operations += 1;
        let id = self.fetches.insert(Fetch {
            peer,
            request,
            ticket,
            completion: completion(peer, &frame.envelope, offer.length as usize),
            local: buffer.address,
            remote: offer.address,
            entry: offer.entry,
            key,
        });
        self.tasks.push_back(Task::Fetch(id));
        true
    }

    pub(super) fn start_fetch(&mut self, id: FetchId) {
        let peer_id = self.fetches[id].peer;
        if self.peers[peer_id].fetches.is_empty() && self.try_get(id) {
            return;
        }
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
            let fetch = &engine.fetches[id];
            let params = TransferParams {
                local: fetch.local as *mut u8,
                length: fetch.completion.length as u64,
                remote: fetch.remote,
                key: fetch.key.as_ptr(),
                key_length: KEY as u64,
                token,
                ..TransferParams::EMPTY
            };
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
        let Fetch {
            peer,
            request,
            ticket,
            completion,
            ..
        } = self.fetches[id];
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
        self.tally.lanes[lane].add(completion.length);
        if !self.finish_directly(peer, ticket) {
            self.fall_back_to_delivery(id).method = Some(Method::Rails);
            return;
        }
        self.fetches.remove(id);
        self.tally.received[Method::Rails as usize].add(completion.length);
        self.requests.complete(request, Ok(completion));
        self.operation_ended(peer);
    }

    /// Whether `Finish` is sure to arrive.
    fn finish_directly(&mut self, id: PeerId, ticket: u64) -> bool {
        let (peer, result) = (&self.peers[id], Ok(Method::Rails));
        let mut room = [0; 16];
        let body = postcard::to_slice(&Control::Finish { ticket, result }, &mut room);
        let Some(body) = body.ok().filter(|_| peer.direct_end != 0) else {
            return false;
        };
        let length = CONTROL_PREFIX.len() + body.len();
        let sent = self.transports[peer.lane].send_in_place(peer.connection, length, |frame| {
            let (prefix, rest) = frame.split_at_mut(CONTROL_PREFIX.len());
            prefix.copy_from_slice(&CONTROL_PREFIX);
            rest.copy_from_slice(body);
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
                key: fetch.key[..].into()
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
