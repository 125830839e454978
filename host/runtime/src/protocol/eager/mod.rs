//! Eager messages: the payload goes with its envelope, in one frame or in fragments. Every message
//! frame leaves through `write` or `gather`, and every payload that needs only a copy arrives through
//! `complete`.

mod fragments;

use std::io::IoSlice;

use memlane_plugin_api::{Connection, Outcome};

pub use self::fragments::{
    Assembled, PeerState, detach, fail, fragment_arrived, send_fragments, start,
};
use super::core::{
    Core, Lanes, LinkId, Peer, PeerId, Request, RequestId, Stage, Waiter, charge, completion,
};
use super::tag::offload;
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::frame::{Class, MessageFrame, PREFIX};
use crate::{Error, Result};

/// Writes a frame straight into the peer's lane. `None` if that takes none now, or never does.
#[inline(always)]
fn write(lanes: &mut Lanes, peer: &Peer, frame: MessageFrame<'_>) -> Option<Result<()>> {
    let (header, body, start) = (frame.header, frame.body, frame.envelope.prefix_length());
    let [first, word, extra, request_id] = frame.envelope.prefix(header.len());
    lanes[peer.route.lane].send_in_place(
        Connection(peer.route.connection),
        start + frame.size(),
        #[inline(always)]
        // SAFETY: the room holds the prefix, the header and the body.
        move |room| unsafe {
            if !header.is_empty() {
                copy_bytes(header.as_ptr(), room.add(start), header.len());
            }
            copy_bytes(body.as_ptr(), room.add(start + header.len()), body.len());
            // Last, since the receiver may be polling the frame's first line.
            room.cast::<[[u8; 8]; 3]>().write([first, word, extra]);
            if start > PREFIX {
                room.add(PREFIX).cast::<[u8; 8]>().write(request_id);
            }
        },
    )
}

#[cold]
fn write_failed(core: &mut Core, link: Option<LinkId>, error: Error) {
    link.inspect(|&link| core.call_failed(link, error));
}

/// Has the lane gather a frame from its pieces.
fn gather(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    frame: &MessageFrame<'_>,
    waiter: Waiter,
) -> Outcome {
    let (peer, envelope) = (&core.peers[id], &frame.envelope);
    let Some(link) = peer.route.link else {
        return Outcome::Busy;
    };
    if let Some(invitation) = peer.offload.invitation_for(envelope) {
        return offload::transmit(core, lanes, link, invitation, frame, waiter);
    }
    let prefix = envelope.prefix(frame.header.len());
    let prefix = &prefix.as_flattened()[..envelope.prefix_length()];
    let pieces = [prefix, frame.header, frame.body].map(IoSlice::new);
    // The application does not wait for an answer to its peer's get, so nothing would push it.
    core.transmit(
        lanes,
        link,
        &pieces,
        envelope.class() != Class::Reply,
        waiter,
    )
}

/// Sends a message frame whose turn has come. `waiter` is resumed only if that is pending.
pub fn send(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    frame: &MessageFrame<'_>,
    waiter: Waiter,
) -> Outcome {
    let peer = &core.peers[id];
    let is_possible = peer.route.thresholds.in_place_end > 0;
    match is_possible.then(|| write(lanes, peer, *frame)).flatten() {
        Some(Ok(())) => return Outcome::Done,
        Some(Err(error)) => write_failed(core, peer.route.link, error),
        None => {}
    }
    gather(core, lanes, id, frame, waiter)
}

/// Whether a message of `size` bytes may pass the outbox by, on a way that ends at `end`.
#[inline(always)]
fn is_next(peer: &Peer, size: usize, end: usize) -> bool {
    peer.is_clear && size < end && charge(size) <= peer.credits.left()
}

/// Counts an eager message that the lane has taken.
pub fn count_sent(core: &mut Core, id: PeerId, header: usize, length: usize) {
    let peer = &mut core.peers[id];
    peer.credits.spend(charge(header + length));
    core.counts.add_eager(peer.route.lane, length);
}

/// Sends a self-contained message within the call, if nothing is in its way and that needs no request.
#[inline(always)]
pub fn write_now(core: &mut Core, lanes: &mut Lanes, id: PeerId, frame: MessageFrame<'_>) -> bool {
    let Some(peer) = core.peers.get_mut(id) else {
        return false;
    };
    let size = frame.size();
    if !is_next(peer, size, peer.route.thresholds.in_place_end) {
        return false;
    }
    match write(lanes, peer, frame) {
        Some(Ok(())) => {
            peer.credits.spend(charge(size));
            core.counts.add_eager(peer.route.lane, frame.body.len());
            return true;
        }
        Some(Err(error)) => {
            let link = peer.route.link;
            write_failed(core, link, error)
        }
        None => {}
    }
    false
}

/// The same for a lane that `write_now` could not write into. It may complete the send later.
pub fn gather_now(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    frame: &MessageFrame<'_>,
) -> Option<Request> {
    let peer = core.peers.get(id)?;
    if !is_next(peer, frame.size(), peer.route.thresholds.frame_end)
        || offload::would_read(core, id, frame)
        || !core.has_room_for_request()
    {
        return None;
    }
    let request = core.requests.start(Stage::Running);
    let outcome = gather(core, lanes, id, frame, Waiter::Frame(id, request));
    if outcome == Outcome::Pending {
        core.peers[id].start_operation();
    } else {
        core.requests.end(request, Ok(()));
    }
    let request = core.requests.unless_done(request);
    (outcome != Outcome::Busy).then(|| {
        count_sent(core, id, frame.header.len(), frame.body.len());
        request
    })
}

/// `write_now`, or else `gather_now`.
pub fn send_now(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    frame: &MessageFrame<'_>,
) -> Option<Request> {
    match write_now(core, lanes, id, *frame) {
        true => Some(Request::done()),
        false => gather_now(core, lanes, id, frame),
    }
}

/// Whether a payload of `length` bytes needs only a copy to be in `buffer`.
#[inline(always)]
pub fn fits(buffer: &Buffer, length: usize) -> bool {
    buffer.is_plain() && length <= buffer.length
}

/// Completes a receive with a tagged message, if that needs only a copy. Otherwise nothing happens.
#[inline(always)]
pub fn complete(core: &mut Core, request: RequestId, id: PeerId, frame: MessageFrame<'_>) -> bool {
    let (envelope, payload, slot) = (frame.envelope, frame.body, core.requests.slot(request));
    if !envelope.is_self_contained() || !fits(&slot.buffer, payload.len()) {
        return false;
    }
    let room = slot.buffer.address as *mut u8;
    core.requests
        .succeed(request, completion(id, &envelope, payload.len()));
    // SAFETY: nobody can have seen the result yet, so the buffer is valid. It is host memory with enough
    // room.
    unsafe { copy_bytes(payload.as_ptr(), room, payload.len()) };
    true
}
