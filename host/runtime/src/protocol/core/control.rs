//! Control frames. They overtake messages, so that they never wait for a stream or a copy.

use std::io::IoSlice;

use memlane_plugin_api::{Connection, Outcome};

use super::{Core, Lanes, LinkId, PeerId, Waiter, closed_endpoint};
use crate::Error;
use crate::wire::control::Control;
use crate::wire::frame::{CONTROL_PREFIX, FixedFrame, encode};

/// How a queue's turn on its lane ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// One frame or more went out, and there may be more.
    Sent,
    /// Nothing more can go until something else wakes the peer.
    Idle,
    /// The lane is busy.
    Blocked,
}

impl From<Outcome> for Turn {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Busy => Self::Blocked,
            _ => Self::Sent,
        }
    }
}

impl Core {
    /// `waiter` hears when the frame is sure to arrive.
    pub(in crate::protocol) fn queue_control(
        &mut self,
        id: PeerId,
        frame: Control,
        waiter: Waiter,
    ) {
        let peer = self.peers.get_mut(id).ok_or_else(closed_endpoint);
        match peer.and_then(|peer| peer.check_health().map(|()| peer)) {
            Ok(peer) => peer.control.push_back((frame, waiter)),
            Err(error) => self.notify(waiter, Err(error)),
        }
        self.wake_peer(id);
    }

    /// `queue_control`, but at once if nothing is in its way. True if it is then sure to arrive, and
    /// `waiter` does not hear of it.
    #[inline(always)]
    pub(in crate::protocol) fn send_control(
        &mut self,
        lanes: &mut Lanes,
        id: PeerId,
        frame: Control,
        deferrable: bool,
        waiter: Waiter,
    ) -> bool {
        let peer = (self.peers.get(id)).filter(|peer| peer.is_clear() && peer.control.is_empty());
        let link = peer.and_then(|peer| peer.route.link);
        if let Some((peer, bytes)) = peer.zip(frame.fixed()) {
            let place = (Connection(peer.route.connection), bytes.len());
            // SAFETY: the room holds the frame.
            let fill = |room: *mut u8| unsafe { room.cast::<FixedFrame>().write(bytes) };
            match peer.route.port.send_in_place(lanes, place, fill) {
                Ok(()) => return true,
                Err(Some(status)) => self.write_failed(lanes, id, status),
                Err(None) => {}
            }
        }
        let outcome = match link {
            Some(link) => self.transmit_control(lanes, link, &frame, deferrable, waiter),
            None => Outcome::Busy,
        };
        if outcome == Outcome::Busy {
            self.queue_control(id, frame, waiter);
        }
        outcome == Outcome::Done
    }

    pub(in crate::protocol) fn transmit_control(
        &mut self,
        lanes: &mut Lanes,
        link: LinkId,
        frame: &Control,
        deferrable: bool,
        waiter: Waiter,
    ) -> Outcome {
        if let Some(bytes) = frame.fixed() {
            return self.transmit(lanes, link, &[IoSlice::new(&bytes)], deferrable, waiter);
        }
        let mut body = std::mem::take(&mut self.scratch);
        encode(frame, &mut body);
        let pieces = [&CONTROL_PREFIX[..], &body].map(IoSlice::new);
        let outcome = self.transmit(lanes, link, &pieces, deferrable, waiter);
        self.scratch = body;
        outcome
    }

    /// Sends a frame whose turn has come. Unless the lane is busy, `waiter` hears of it.
    pub(in crate::protocol) fn push_frame(
        &mut self,
        lanes: &mut Lanes,
        link: LinkId,
        frame: &Control,
        waiter: Waiter,
    ) -> Turn {
        let outcome = self.transmit_control(lanes, link, frame, false, waiter);
        if outcome == Outcome::Done {
            self.notify(waiter, Ok(()));
        }
        outcome.into()
    }

    /// Sends the peer's oldest control frame.
    pub(in crate::protocol) fn push_control(
        &mut self,
        lanes: &mut Lanes,
        id: PeerId,
        link: LinkId,
    ) -> Turn {
        let Some((frame, waiter)) = self.peers[id].control.pop_front() else {
            return Turn::Idle;
        };
        let turn = self.push_frame(lanes, link, &frame, waiter);
        if turn == Turn::Blocked {
            self.peers[id].control.push_front((frame, waiter));
        }
        turn
    }

    /// Takes back the queued frames that `is_unwanted` picks. Nobody waits for them.
    pub(in crate::protocol) fn unqueue_control(
        &mut self,
        id: PeerId,
        is_unwanted: fn(&Control) -> bool,
    ) {
        (self.peers[id].control).retain(|(frame, _)| !is_unwanted(frame));
    }

    pub(in crate::protocol) fn fail_control(&mut self, id: PeerId, cause: &Error) {
        for (_, waiter) in std::mem::take(&mut self.peers[id].control) {
            self.notify(waiter, Err(cause.clone()));
        }
    }
}
