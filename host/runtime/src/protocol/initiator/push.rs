//! Puts between host buffers that go one way. The target's range is known, so nothing is offered
//! and nothing is awaited: the bytes take their place in the outbox, and a signal goes right behind.
//!
//! A lane with a streamed put carries them straight between the buffers. Any other gets frames. The
//! target copies those into place as they arrive, so they take nothing of its window.

use std::io::IoSlice;
use std::sync::Arc;

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::{Growable, TransferParams};

use super::issue::is_at_hand;
use crate::memory::buffer::Buffer;
use crate::memory::regions::RegionId;
use crate::protocol::engine::{Engine, Waiter};
use crate::protocol::keys::RemoteKey;
use crate::protocol::outbox::Turn;
use crate::protocol::peer::{LinkId, Outgoing, PeerId};
use crate::protocol::requests::RequestId;
use crate::protocol::send::host_bytes;
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::frame::{
    BodyKind, CONTROL_PREFIX, Class, Envelope, MAX_PREFIX, PUSHED_CHANNEL, encode,
};
use crate::wire::key::RailKey;
use crate::{Error, Result};

/// A streamed put goes in pieces of at most this size, between which control frames can pass.
const LONGEST_PIECE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct PushId(u32);

impl PushId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

pub(super) struct Push {
    /// The target's region, and the address in it.
    target: (u64, u64),
    keys: Option<Arc<[RailKey]>>,
    buffer: Buffer,
    region: Option<RegionId>,
    signal: Option<AtomicFrame>,
    request: Option<RequestId>,
    /// The bytes that the lane has taken.
    sent: usize,
    /// Whether it took any by its own put, of which the target's worker has seen nothing.
    is_streamed: bool,
    is_queued: bool,
    holds: usize,
    error: Option<Error>,
}

impl Engine {
    /// The key with which the link's lane can stream a put.
    fn stream_key<'a>(&self, keys: Option<&'a [RailKey]>, link: LinkId) -> Option<&'a RailKey> {
        let path = self.links[link].path;
        let keys = keys.filter(|_| self.lanes[path.lane].streams_puts())?;
        keys.iter().find(|key| usize::from(key.entry) == path.entry)
    }

    /// A long put is offered instead where only the lane's get goes straight between the buffers.
    pub(super) fn should_push(&self, key: &RemoteKey, buffer: &Buffer) -> bool {
        let peer = &self.peers[key.endpoint.0];
        let get_is_better = |link| {
            buffer.length >= peer.thresholds.eager_end
                && buffer.is_contiguous()
                && self.lanes[peer.lane].can_get
                && self.stream_key(key.streams.as_deref(), link).is_none()
        };
        key.is_host
            && is_at_hand(buffer)
            && (key.never_offers || !peer.link.is_some_and(get_is_better))
    }

    /// Whoever queued the put keeps its buffer valid until it ends.
    pub(super) fn start_push(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        signal: Option<AtomicFrame>,
        request: Option<RequestId>,
    ) -> PushId {
        let peer = key.endpoint.0;
        let initiator = &mut self.peers[peer].initiator;
        (initiator.outstanding, initiator.unconfirmed) = (initiator.outstanding + 1, true);
        let id = PushId(initiator.pushes.insert(Push {
            target: (key.region, address),
            keys: key.streams.clone(),
            region: self.regions.acquire(&buffer),
            buffer,
            signal,
            request,
            sent: 0,
            is_streamed: false,
            is_queued: true,
            holds: 0,
            error: None,
        }) as u32);
        self.queue_in_order(peer, Outgoing::Push(id));
        id
    }

    fn push(&mut self, peer: PeerId, id: PushId) -> &mut Push {
        &mut self.peers[peer].initiator.pushes[id.index()]
    }

    /// Sends what the lane takes of the put at the head of the outbox.
    pub(in crate::protocol) fn push_put(&mut self, peer: PeerId, id: PushId, link: LinkId) -> Turn {
        while self.push(peer, id).is_queued {
            let push = self.push(peer, id);
            let has_end = push.is_streamed || push.signal.is_some();
            let outcome = if push.sent == push.buffer.length && has_end {
                self.push_end(peer, id, link)
            } else {
                (self.stream_piece(peer, id, link))
                    .unwrap_or_else(|| self.push_frame(peer, id, link))
            };
            if outcome == Outcome::Busy {
                return Turn::Blocked;
            }
        }
        let push = self.push(peer, id);
        let (length, is_streamed, signal) = (push.buffer.length, push.is_streamed, push.signal);
        self.tally.pushed[usize::from(is_streamed)].add(length);
        let width = signal.map(|signal| signal.width());
        width.inspect(|&width| self.tally.atomics.add(width));
        self.tally.lanes[self.peers[peer].lane].add(length + width.unwrap_or(0));
        self.settle_push(peer, id);
        Turn::Sent
    }

    /// Hands the next piece to the lane's own put. `None` if it is to go as a frame.
    fn stream_piece(&mut self, peer: PeerId, id: PushId, link: LinkId) -> Option<Outcome> {
        let eager_end = self.peers[peer].thresholds.eager_end;
        let push = self.push(peer, id);
        if push.buffer.length < eager_end || !push.buffer.is_contiguous() {
            return None;
        }
        let (keys, left) = (push.keys.clone(), push.buffer.length - push.sent);
        let [local, remote] = [push.buffer.address, push.target.1].map(|at| at + push.sent as u64);
        let key = &self.stream_key(keys.as_deref(), link)?.key;
        if self.links[link].broken {
            return Some(Outcome::Busy);
        }
        let (lane, connection) = (self.links[link].path.lane, self.links[link].connection);
        let length = (left.min(LONGEST_PIECE) as u64).min(self.lanes[lane].info.max_transfer);
        let outcome = self.with_token(lane, Waiter::Push(peer, id), |engine, token| {
            let params = TransferParams {
                local: local as *mut u8,
                length,
                remote,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token,
                ..TransferParams::EMPTY
            };
            // SAFETY: a pending put is one of the push's holds, which keep its buffer valid.
            unsafe { engine.transports[lane].transfer(connection, true, &params) }
        });
        let outcome = outcome.unwrap_or_else(|error| {
            self.call_failed(link, error);
            Outcome::Busy
        });
        if outcome != Outcome::Busy {
            let push = self.push(peer, id);
            (push.sent, push.is_streamed) = (push.sent + length as usize, true);
            push.holds += usize::from(outcome == Outcome::Pending);
        }
        Some(outcome)
    }

    fn push_frame(&mut self, peer: PeerId, id: PushId, link: LinkId) -> Outcome {
        let room = self.peers[peer].thresholds.piece - MAX_PREFIX;
        let mut packed = std::mem::take(&mut self.scratch);
        let push = self.push(peer, id);
        let (buffer, sent) = (&push.buffer, push.sent);
        let length = room.min(buffer.length - sent);
        let is_last = sent + length == buffer.length && !push.is_streamed && push.signal.is_none();
        let envelope = Envelope {
            channel: PUSHED_CHANNEL,
            extra: Some(push.target.1 + sent as u64),
            ..Envelope::new(Class::Put, push.target.0)
        };
        let mut prefix = [0; MAX_PREFIX];
        envelope.write_prefix(BodyKind::Eager, 0, &mut prefix);
        // SAFETY: the push keeps its buffer valid, and that is host memory.
        let bytes = unsafe {
            if buffer.is_contiguous() {
                host_bytes(buffer.address + sent as u64, length)
            } else {
                packed.resize(length, 0);
                buffer.pack(sent, &mut packed);
                &packed
            }
        };
        let pieces = [&prefix[..envelope.prefix_length()], bytes].map(IoSlice::new);
        let outcome = if is_last {
            self.transmit_last(peer, id, link, &pieces, true)
        } else {
            self.transmit(link, &pieces, true, Waiter::Nobody)
        };
        self.scratch = packed;
        if outcome != Outcome::Busy {
            self.push(peer, id).sent += length;
        }
        outcome
    }

    /// Has the target's worker check the whole range, and then give the signal.
    fn push_end(&mut self, peer: PeerId, id: PushId, link: LinkId) -> Outcome {
        let mut body = std::mem::take(&mut self.scratch);
        let push = self.push(peer, id);
        let end = Control::Pushed {
            region: push.target.0,
            address: push.target.1,
            length: push.buffer.length as u64,
            signal: push.signal.filter(|_| push.error.is_none()),
        };
        encode(&end, &mut body);
        let pieces = [&CONTROL_PREFIX[..], &body].map(IoSlice::new);
        let outcome = self.transmit_last(peer, id, link, &pieces, false);
        self.scratch = body;
        outcome
    }

    /// Once the last frame is sure to arrive, so are the others.
    fn transmit_last(
        &mut self,
        peer: PeerId,
        id: PushId,
        link: LinkId,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
    ) -> Outcome {
        let outcome = self.transmit(link, pieces, deferrable, Waiter::Push(peer, id));
        let push = self.push(peer, id);
        push.is_queued = outcome == Outcome::Busy;
        push.holds += usize::from(outcome == Outcome::Pending);
        outcome
    }

    pub(in crate::protocol) fn push_hold_ended(
        &mut self,
        peer: PeerId,
        id: PushId,
        result: Result<()>,
    ) {
        let push = self.push(peer, id);
        push.holds -= 1;
        push.error = push.error.take().or(result.err());
        self.settle_push(peer, id);
    }

    /// Completes the put if nothing is left of it.
    fn settle_push(&mut self, peer: PeerId, id: PushId) {
        let push = self.push(peer, id);
        if push.is_queued || push.holds > 0 {
            return;
        }
        let push = self.peers[peer].initiator.pushes.remove(id.index());
        let result = push.error.map_or(Ok(()), Err);
        self.release_region(push.region);
        if let Some(request) = push.request {
            self.requests.end(request, result.clone());
        }
        self.one_sided_ended(peer, result);
    }

    /// Fails the puts that were in the outbox of a peer that has failed.
    pub(super) fn fail_pushes(&mut self, peer: PeerId, cause: &Error) {
        let pushes = self.peers[peer].initiator.pushes.iter();
        let queued = pushes.filter(|(_, push)| push.is_queued);
        for id in Vec::from_iter(queued.map(|(index, _)| PushId(index as u32))) {
            let push = self.push(peer, id);
            (push.is_queued, push.error) = (false, Some(cause.clone()));
            self.settle_push(peer, id);
        }
    }
}
