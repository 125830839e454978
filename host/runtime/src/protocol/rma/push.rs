//! Puts between host buffers that go one way. The target's range is known, so there is no RTS and
//! nothing is awaited: the bytes take their place in the outbox, and a signal goes right behind.
//!
//! A lane with a streamed put carries them straight between the buffers. Any other gets frames. The
//! target copies those into place as they arrive, so they take nothing of its window.

use std::io::IoSlice;
use std::sync::Arc;

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::{Growable, TransferParams};

use super::issue::is_at_hand;
use super::{RemoteKey, TransferId};
use crate::memory::buffer::Buffer;
use crate::memory::handles::RegionId;
use crate::protocol::core::{Core, Lanes, LinkId, PeerId, Turn, Waiter};
use crate::protocol::outbox;
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::frame::{Class, Envelope, MAX_PREFIX, PUSHED_CHANNEL};
use crate::wire::key::RailKeys;
use crate::{Error, Result};

/// A streamed put goes in pieces of at most this size, between which control frames can pass.
const LONGEST_PIECE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct PushId(u32);

pub(super) struct Push {
    /// The target's region, and the address in it.
    target: (u64, u64),
    keys: Option<Arc<RailKeys>>,
    buffer: Buffer,
    region: Option<RegionId>,
    signal: Option<AtomicFrame>,
    transfer: TransferId,
    /// The bytes that the lane has taken.
    sent: usize,
    /// Whether it took any by its own put, of which the target's worker has seen nothing.
    is_streamed: bool,
    is_queued: bool,
    holds: usize,
    error: Option<Error>,
}

/// The key with which the link's lane can stream a put.
fn stream_key<'a>(core: &Core, keys: Option<&'a RailKeys>, link: LinkId) -> Option<&'a [u8]> {
    let path = core.links[link].path;
    let keys = keys.filter(|_| core.lane_info[path.lane].streams_puts())?;
    keys.get(path.entry)
}

/// A long put is a rendezvous instead where only the lane's get goes straight between the buffers.
pub(super) fn is_best(core: &Core, key: &RemoteKey, buffer: &Buffer) -> bool {
    let route = &core.peers[key.endpoint.0].route;
    let get_is_better = |link| {
        buffer.length >= route.thresholds.whole_end
            && buffer.is_contiguous()
            && core.lane_info[route.lane].can_get
            && stream_key(core, key.streams.as_deref(), link).is_none()
    };
    key.is_host
        && is_at_hand(buffer)
        && (key.always_pushes || !route.link.is_some_and(get_is_better))
}

/// Whoever queued the put keeps its buffer valid until it ends.
pub(super) fn start(
    core: &mut Core,
    (key, address): (&RemoteKey, u64),
    buffer: Buffer,
    signal: Option<AtomicFrame>,
    transfer: TransferId,
) {
    let state = &mut core.peers[key.endpoint.0].rma;
    state.is_unconfirmed = true;
    let id = state.pushes.insert(Push {
        target: (key.region, address),
        keys: key.streams.clone(),
        region: core.regions.acquire(&buffer),
        buffer,
        signal,
        transfer,
        sent: 0,
        is_streamed: false,
        is_queued: true,
        holds: 0,
        error: None,
    });
    outbox::queue_push(core, key.endpoint.0, PushId(id as u32));
}

/// Sends what the lane takes of the put at the head of the outbox.
pub fn push_put(
    core: &mut Core,
    lanes: &mut Lanes,
    peer: PeerId,
    id: PushId,
    link: LinkId,
) -> Turn {
    // They are out of the peer meanwhile, which nothing but a task could notice.
    let mut pushes = std::mem::take(&mut core.peers[peer].rma.pushes);
    let (push, waiter) = (&mut pushes[id.0 as usize], Waiter::Push(peer, id));
    let mut outcome = Outcome::Done;
    while push.is_queued && outcome != Outcome::Busy {
        let has_end = push.is_streamed || push.signal.is_some();
        outcome = if push.sent == push.buffer.length && has_end {
            push.send_end(core, lanes, link, waiter)
        } else {
            (push.stream_piece(core, lanes, (peer, link), waiter))
                .unwrap_or_else(|| push.send_frame(core, lanes, (peer, link), waiter))
        };
    }
    let (length, is_streamed, signal) = (push.buffer.length, push.is_streamed, push.signal);
    core.peers[peer].rma.pushes = pushes;
    if outcome == Outcome::Busy {
        return Turn::Blocked;
    }
    let (counts, width) = (&mut core.counts, signal.map(|signal| signal.width()));
    counts.pushed[usize::from(is_streamed)].add(length);
    width.inspect(|&width| counts.atomics.add(width));
    counts.add_to_lane(core.peers[peer].route.lane, length + width.unwrap_or(0));
    settle(core, peer, id);
    Turn::Sent
}

impl Push {
    /// Hands the next piece to the lane's own put. `None` if it is to go as a frame.
    fn stream_piece(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        (peer, link): (PeerId, LinkId),
        waiter: Waiter,
    ) -> Option<Outcome> {
        let route = &core.peers[peer].route;
        if self.buffer.length < route.thresholds.whole_end || !self.buffer.is_contiguous() {
            return None;
        }
        let key = stream_key(core, self.keys.as_deref(), link)?;
        let left = (self.buffer.length - self.sent).min(LONGEST_PIECE) as u64;
        let length = left.min(core.lane_info[route.lane].info.max_transfer);
        let outcome = core.call_link(lanes, link, waiter, |lane, connection, token| {
            let params = TransferParams {
                local: (self.buffer.address + self.sent as u64) as *mut u8,
                length,
                remote: self.target.1 + self.sent as u64,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token,
                ..TransferParams::EMPTY
            };
            // SAFETY: a pending put is one of the push's holds, which keep its buffer valid.
            unsafe { lane.transfer(connection, true, &params) }
        });
        if outcome != Outcome::Busy {
            (self.sent, self.is_streamed) = (self.sent + length as usize, true);
            self.holds += usize::from(outcome == Outcome::Pending);
        }
        Some(outcome)
    }

    fn send_frame(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        (peer, link): (PeerId, LinkId),
        waiter: Waiter,
    ) -> Outcome {
        let room = core.peers[peer].route.thresholds.piece - MAX_PREFIX;
        let length = room.min(self.buffer.length - self.sent);
        let is_last =
            self.sent + length == self.buffer.length && !self.is_streamed && self.signal.is_none();
        let address = Some(self.target.1 + self.sent as u64);
        let envelope = Envelope::new(Class::Put, PUSHED_CHANNEL, self.target.0, address);
        let (prefix, mut scratch) = (envelope.prefix(0), std::mem::take(&mut core.scratch));
        // SAFETY: the push keeps its buffer valid, and that is host memory.
        let outcome = unsafe { self.buffer.range(self.sent, length, &mut scratch) }.map(|bytes| {
            let pieces =
                [&prefix.as_flattened()[..envelope.prefix_length()], bytes].map(IoSlice::new);
            core.transmit(
                lanes,
                link,
                &pieces,
                true,
                if is_last { waiter } else { Waiter::Nobody },
            )
        });
        core.scratch = scratch;
        match outcome {
            Ok(Outcome::Busy) => return Outcome::Busy,
            Ok(outcome) if is_last => self.note_last(outcome),
            Ok(_) => self.sent += length,
            // It ends here, without its signal.
            Err(error) => (self.error, self.is_queued) = (Some(error), false),
        }
        Outcome::Done
    }

    /// Has the target's worker check the whole range, and then give the signal.
    fn send_end(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        link: LinkId,
        waiter: Waiter,
    ) -> Outcome {
        let end = Control::Pushed {
            region: self.target.0,
            address: self.target.1,
            length: self.buffer.length as u64,
            signal: self.signal.filter(|_| self.error.is_none()),
        };
        let outcome = core.transmit_control(lanes, link, &end, false, waiter);
        self.note_last(outcome);
        outcome
    }

    /// Once the last frame is sure to arrive, so are the others.
    fn note_last(&mut self, outcome: Outcome) {
        self.is_queued = outcome == Outcome::Busy;
        self.holds += usize::from(outcome == Outcome::Pending);
    }
}

pub fn push_hold_ended(core: &mut Core, peer: PeerId, id: PushId, result: Result<()>) {
    let push = &mut core.peers[peer].rma.pushes[id.0 as usize];
    push.holds -= 1;
    push.error = push.error.take().or(result.err());
    settle(core, peer, id);
}

/// Ends the put if nothing is left of it.
fn settle(core: &mut Core, peer: PeerId, id: PushId) {
    let (pushes, index) = (&mut core.peers[peer].rma.pushes, id.0 as usize);
    if !pushes[index].is_queued && pushes[index].holds == 0 {
        let push = pushes.remove(index);
        core.release_region(push.region);
        core.notify(
            Waiter::Transfer(push.transfer),
            push.error.map_or(Ok(()), Err),
        );
    }
}

/// Fails the puts that were in the outbox of a peer that has failed.
pub(super) fn fail(core: &mut Core, peer: PeerId, cause: &Error) {
    let pushes = core.peers[peer].rma.pushes.iter_mut();
    let queued = pushes
        .filter(|(_, push)| push.is_queued)
        .map(|(index, push)| {
            (push.is_queued, push.error) = (false, Some(cause.clone()));
            PushId(index as u32)
        });
    for id in Vec::from_iter(queued) {
        settle(core, peer, id);
    }
}
