//! Getting a peer's frames onto its lane: hellos, `Start`, control frames, then the outbox in order,
//! then pulled data. What the lane has no room for waits for the next progress.

use std::collections::VecDeque;
use std::io::IoSlice;

use memlane_plugin_api::abi::{MIN_MESSAGE, SEND_DEFERRABLE};
use memlane_plugin_api::{Outcome, Token};
use slotmap::Key;

use super::engine::{Engine, Task, Waiter};
use super::peer::{LinkId, Outgoing, Peer, PeerId};
use crate::Result;
use crate::wire::control::Control;
use crate::wire::frame::{CONTROL_PREFIX, encode, hello_prefix};

/// How a queue's turn ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// One frame or more went out, and there may be more.
    Sent,
    /// Nothing more can go until something else wakes the peer.
    Idle,
    /// The lane is busy.
    Blocked,
}

impl Engine {
    /// Has the peer flushed once the current task is done.
    #[inline]
    pub(super) fn wake_peer(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| !peer.listed) {
            peer.listed = true;
            self.unflushed.push_back(id);
        }
    }

    /// Queues a frame that overtakes messages. `waiter` hears when it is sure to arrive.
    pub(super) fn queue_control(&mut self, id: PeerId, control: Control, waiter: Waiter) {
        match self.peers.get_mut(id).map_or_else(
            || Err(super::peer::closed_endpoint()),
            |peer| peer.check_health().map(|()| peer),
        ) {
            Ok(peer) => peer.control.push_back((control, waiter)),
            Err(error) => self.tasks.push_back(Task::Ended(waiter, Err(error))),
        }
        self.wake_peer(id);
    }

    /// Queues behind everything that was sent to the peer before. The peer has not failed.
    pub(super) fn queue_in_order(&mut self, id: PeerId, item: Outgoing) {
        let peer = &mut self.peers[id];
        peer.direct_end = 0;
        peer.outbox.push_back(item);
        self.wake_peer(id);
    }

    pub(super) fn queue_control_in_order(&mut self, id: PeerId, control: Control, waiter: Waiter) {
        self.peers[id].ordered.push_back((control, waiter));
        self.queue_in_order(id, Outgoing::Control);
    }

    /// Returns how many frames went out.
    pub(super) fn flush_peer(&mut self, id: PeerId) -> usize {
        let Some(peer) = self.peers.get_mut(id) else {
            return 0;
        };
        peer.listed = false;
        let (mut count, mut blocked) = (0, false);
        if peer.is_open() {
            let mut drain = |engine: &mut Self, turn: &dyn Fn(&mut Self) -> Turn| loop {
                match turn(engine) {
                    Turn::Sent => count += 1,
                    end => {
                        blocked |= end == Turn::Blocked;
                        return end == Turn::Idle;
                    }
                }
            };
            drain(self, &|engine| engine.push_hellos(id));
            let link = if self.peers[id].has_frames() {
                self.bind(id)
            } else {
                self.peers[id].link
            };
            if let Some(link) = link.filter(|&link| self.links[link].hello.is_empty()) {
                let _ = drain(self, &|engine| engine.push_start(id, link))
                    && drain(self, &|engine| {
                        engine.push_control(id, link, |peer| &mut peer.control)
                    })
                    && drain(self, &|engine| engine.push_outbox(id, link))
                    && drain(self, &|engine| engine.push_data(id, link));
                let peer = &mut self.peers[id];
                if peer.has_started
                    && peer.withheld == 0
                    && peer.control.is_empty()
                    && peer.outbox.is_empty()
                    && peer.closing.is_none()
                    && !self.links[link].broken
                {
                    peer.direct_end = peer.thresholds.eager_end;
                }
            }
            drain(self, &|engine| engine.retry_stalled(id));
            drain(self, &|engine| engine.retry_fetch(id));
        }
        let peer = &mut self.peers[id];
        if blocked && !peer.listed {
            peer.listed = true;
            self.blocked.push(id);
        }
        self.try_finish_close(id);
        count
    }

    fn push_hellos(&mut self, id: PeerId) -> Turn {
        let mut turn = Turn::Idle;
        for index in 0..self.peers[id].links.len() {
            let link = self.peers[id].links[index];
            if self.links[link].hello.is_empty() {
                continue;
            }
            let mut hello = std::mem::take(&mut self.links[link].hello);
            let length = hello.len().min(MIN_MESSAGE - hello_prefix(true).len());
            let prefix = hello_prefix(length == hello.len());
            if self.transmit(
                link,
                &[IoSlice::new(&prefix), IoSlice::new(&hello[..length])],
                false,
                Waiter::Nobody,
            ) == Outcome::Busy
            {
                turn = if turn == Turn::Idle {
                    Turn::Blocked
                } else {
                    turn
                };
            } else {
                hello = hello.split_off(length);
                self.peers[id].has_met = true;
                turn = Turn::Sent;
            }
            self.links[link].hello = hello;
        }
        turn
    }

    /// Sends the first frame of one of the peer's two queues of them.
    fn push_control(
        &mut self,
        id: PeerId,
        link: LinkId,
        queue: fn(&mut Peer) -> &mut VecDeque<(Control, Waiter)>,
    ) -> Turn {
        let Some((control, waiter)) = queue(&mut self.peers[id]).front() else {
            return Turn::Idle;
        };
        let waiter = *waiter;
        encode(control, &mut self.scratch);
        let turn = self.transmit_control(link, waiter);
        if turn == Turn::Sent {
            queue(&mut self.peers[id]).pop_front();
        }
        turn
    }

    fn push_outbox(&mut self, id: PeerId, link: LinkId) -> Turn {
        let turn = match self.peers[id].outbox.front() {
            None => Turn::Idle,
            Some(item) if self.is_cancelled(item) => {
                self.peers[id].cancelled -= 1;
                Turn::Sent
            }
            Some(&Outgoing::Message(send)) => self.push_message(send, link),
            Some(&Outgoing::Push(push)) => self.push_put(id, push, link),
            Some(Outgoing::Control) => self.push_control(id, link, |peer| &mut peer.ordered),
        };
        if turn == Turn::Sent {
            self.peers[id].outbox.pop_front();
            self.stage_ahead(id);
        }
        turn
    }

    /// Sends the control frame that is in `scratch`.
    pub(super) fn transmit_control(&mut self, link: LinkId, waiter: Waiter) -> Turn {
        let body = std::mem::take(&mut self.scratch);
        let outcome = self.transmit(
            link,
            &[IoSlice::new(&CONTROL_PREFIX), IoSlice::new(&body)],
            false,
            waiter,
        );
        self.scratch = body;
        if outcome == Outcome::Done && !matches!(waiter, Waiter::Nobody) {
            self.tasks.push_back(Task::Ended(waiter, Ok(())));
        }
        if outcome == Outcome::Busy {
            Turn::Blocked
        } else {
            Turn::Sent
        }
    }

    /// Hands one frame to the lane. `waiter` is resumed only if that is pending. A failed
    /// connection counts as busy; its failure then ends whatever is queued.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        id: LinkId,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        waiter: Waiter,
    ) -> Outcome {
        let link = &self.links[id];
        if link.broken {
            return Outcome::Busy;
        }
        let (lane, connection, flags) = (
            link.path.lane,
            link.connection,
            if deferrable { SEND_DEFERRABLE } else { 0 },
        );
        let outcome = self.with_token(lane, waiter, |engine, token| {
            engine.transports[lane].send(connection, pieces, flags, token)
        });
        outcome.unwrap_or_else(|error| {
            self.call_failed(id, error);
            Outcome::Busy
        })
    }

    /// Runs a lane's operation with a token that resumes `waiter` if it is pending.
    #[inline(always)]
    pub(super) fn with_token(
        &mut self,
        lane: usize,
        waiter: Waiter,
        call: impl FnOnce(&mut Self, Token) -> Result<Outcome>,
    ) -> Result<Outcome> {
        if matches!(waiter, Waiter::Nobody) {
            return call(self, Token::NONE);
        }
        let token = self.tokens.insert((lane, waiter));
        let outcome = call(self, Token(token.data().as_ffi()));
        if !matches!(outcome, Ok(Outcome::Pending)) {
            self.tokens.remove(token);
        }
        outcome
    }
}
