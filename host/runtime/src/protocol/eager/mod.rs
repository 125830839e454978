//! Eager messages: the payload goes with its envelope, in one frame or in fragments. Every message
//! frame leaves through `write` or `gather`, and every payload that needs only a copy arrives through
//! `complete`.

mod fragments;

use std::io::IoSlice;
use std::ptr::NonNull;

use memlane_plugin_api::{Connection, Outcome, Status};

pub use self::fragments::{
    Assembled, PeerState, detach, fail, fragment_arrived, send_fragments, start,
};
use super::core::{
    Core, Lanes, Peer, PeerId, Request, RequestId, Requests, Slot, Stage, Waiter, charge,
    tagged_completion,
};
use super::tag::offload;
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::frame::{Class, MessageFrame, PREFIX};

/// Writes a frame straight into the peer's lane, as `send_in_place` does.
#[inline(always)]
fn write(lanes: &mut Lanes, peer: &Peer, frame: MessageFrame<'_>) -> Result<(), Option<Status>> {
    let (header, body, start) = (frame.header, frame.body, frame.envelope.prefix_length());
    let [first, word, extra, request_id] = frame.envelope.prefix(header.len());
    peer.route.port.send_in_place(
        lanes,
        (Connection(peer.route.connection), start + frame.size()),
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

/// Has the lane gather a frame from its pieces.
#[inline(always)]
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
    match is_possible.then(|| write(lanes, peer, *frame)) {
        Some(Ok(())) => return Outcome::Done,
        Some(Err(Some(status))) => core.write_failed(lanes, id, status),
        _ => {}
    }
    gather(core, lanes, id, frame, waiter)
}

/// Counts an eager message that the lane has taken.
pub fn count_sent(core: &mut Core, id: PeerId, header: usize, length: usize) {
    let peer = &mut core.peers[id];
    peer.credits.spend(charge(header + length));
    core.counts.add_eager(peer.route.lane, [1, length]);
}

/// Sends a self-contained message within the call, if nothing is in its way and that needs no request.
#[inline(always)]
pub fn write_now(core: &mut Core, lanes: &mut Lanes, id: PeerId, frame: MessageFrame<'_>) -> bool {
    let Some(peer) = core.peers.get_mut(id) else {
        return false;
    };
    let size = frame.size();
    if !peer.is_clear_for(size) || charge(size) > peer.credits.left() {
        return false;
    }
    // Before the calls, so that less has to outlast them.
    peer.credits.spend(charge(size));
    let port = &*peer.route.port;
    let Err(status) = write(lanes, peer, frame) else {
        port.count(frame.body.len());
        return true;
    };
    not_written(core, lanes, id, size, status);
    false
}

#[cold]
#[inline(never)]
fn not_written(core: &mut Core, lanes: &Lanes, id: PeerId, size: usize, status: Option<Status>) {
    core.peers[id].credits.refund(charge(size));
    if let Some(status) = status {
        core.write_failed(lanes, id, status);
    }
}

/// The same for a lane that `write_now` could not write into. It may complete the send later.
#[inline(always)]
pub fn gather_now(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    frame: &MessageFrame<'_>,
) -> Option<Request> {
    let peer = core.peers.get(id)?;
    if !peer.is_clear()
        || frame.size() >= peer.route.thresholds.frame_end
        || charge(frame.size()) > peer.credits.left()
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
/// The frame is read where it is needed, and `settle` runs before the copy, so that few values live long.
/// For the last argument, see `Requests::succeed_if`.
#[inline(always)]
pub fn complete<'a>(
    requests: &mut Requests,
    request: RequestId,
    (id, frame): (PeerId, impl Fn() -> MessageFrame<'a>),
    settle: impl FnOnce(),
    is_called_at_once: impl FnOnce(NonNull<Slot>, usize) -> bool,
) -> bool {
    let (payload, mut room) = (frame().body, std::ptr::null_mut());
    let has_succeeded = requests.succeed_if(
        request,
        #[inline(always)]
        |buffer| {
            if !frame().envelope.is_self_contained() || !fits(buffer, payload.len()) {
                return None;
            }
            settle();
            room = buffer.address as *mut u8;
            Some(tagged_completion(id, &frame().envelope, payload.len()))
        },
        is_called_at_once,
    );
    if !has_succeeded {
        return false;
    }
    // SAFETY: nobody can have seen the result yet, so the buffer is valid. It is host memory with enough
    // room.
    unsafe { copy_bytes(payload.as_ptr(), room, payload.len()) };
    true
}
