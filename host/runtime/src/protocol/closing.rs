//! How connections, lanes and peers end. A send that has completed at the peer must still arrive,
//! so an endpoint ends in two steps. First nothing more can be sent, and the operations that need the
//! peer fail. Its connections are then read to their end, and only after that do the receives that
//! name it fail. A closed endpoint stays in the table, unseen, until then.

use std::io::IoSlice;
use std::time::Duration;

use memlane_plugin_api::Outcome;
use slotmap::Key;

use super::engine::{Engine, Notice, Task, Waiter};
use super::peer::{
    Closing, Endpoint, EndpointEvent, Health, LinkId, Peer, PeerId, closed_endpoint,
};
use super::requests::{Request, State};
use crate::log::log;
use crate::wire::frame::GOODBYE_FRAME;
use crate::{Error, ErrorKind, Result};

/// How long a dying peer's other connection may stay open and unheard of.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// The most polls before a connection that cannot be drained is closed.
const LAST_POLLS: usize = 64;

/// What becomes of the connections of a peer that fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// They are read until the peer has ended its side.
    Drain,
    /// All its frames have come, or it is not to be trusted.
    Disconnect,
}

impl Engine {
    /// Handles the error of a call on a connection.
    #[cold]
    pub(super) fn call_failed(&mut self, id: LinkId, error: Error) {
        let link = &mut self.links[id];
        link.broken = true;
        if let Some(peer) = link.peer {
            self.peers[peer].direct_end = 0;
        }
        // A lane reports a failed peer itself, after the peer's last messages. A broken plugin
        // reports that in its next progress.
        self.wants_housekeeping = true;
        if error.kind() != ErrorKind::PeerFailed {
            self.tasks.push_back(Task::LinkFailed(id, error));
        }
    }

    pub(super) fn link_failed(&mut self, id: LinkId, error: Error) {
        let Some(link) = self.links.remove(id) else {
            return;
        };
        self.transports[link.path.lane].disconnect(link.connection);
        let label = self.lanes[link.path.lane].label();
        log!(DEBUG, "a connection on {label} has ended: {error}");
        let Some(peer_id) = link.peer else { return };
        let peer = &mut self.peers[peer_id];
        peer.links.retain(|known| *known != id);
        if let Health::Failed(cause) = &peer.health {
            let (cause, is_last) = (cause.clone(), link.heard);
            return match is_last {
                true => self.fail_peer(peer_id, cause, Ending::Disconnect),
                false => self.settle_failed(peer_id),
            };
        }
        let has_other = peer.links.iter().any(|&other| self.links[other].envelopes);
        if !link.envelopes {
            self.rest_rail(peer_id, link.path);
            // A rail can come before the connection for envelopes, and that may now never come.
            if !has_other && self.peers[peer_id].is_open() {
                self.connect_next(peer_id, None);
            }
            return;
        }
        let was_bound = peer.link.take_if(|bound| *bound == id).is_some();
        if was_bound {
            peer.direct_end = 0;
        }
        let kind = if error.kind() == ErrorKind::Cancelled {
            ErrorKind::PeerFailed
        } else {
            error.kind()
        };
        let cause = Error::new(
            kind,
            format!("peer {} failed on {label}: {error}", peer.address.name()),
        );
        // No frame is sent before the hello, so nothing was lost with a connection that never took it.
        let was_used = link.hello.is_empty();
        if link.heard {
            self.fail_peer(peer_id, cause, Ending::Disconnect);
        } else if was_used && (was_bound || !has_other) {
            self.start_dying(peer_id, cause);
        } else if has_other || !peer.is_open() {
            self.wake_peer(peer_id);
        } else {
            self.connect_next(peer_id, Some((link.path, error)));
        }
    }

    pub(super) fn lane_failed(&mut self, lane: usize, error: Error) {
        if !self.transports[lane].is_open() {
            return;
        }
        log!(
            WARN,
            "the lane {} has failed: {error}",
            self.lanes[lane].label()
        );
        self.transports[lane].close(error.clone());
        self.card_closed(lane, &error);
        let links = self.links.iter().filter(|(_, link)| link.path.lane == lane);
        self.tasks
            .extend(links.map(|(id, _)| Task::LinkFailed(id, error.clone())));
        self.tokens.retain(|_, &mut (owner, waiter)| {
            self.tasks
                .extend((owner == lane).then(|| Task::Ended(waiter, Err(error.clone()))));
            owner != lane
        });
    }

    pub(super) fn start_dying(&mut self, id: PeerId, cause: Error) {
        let peer = &mut self.peers[id];
        if peer.is_open() {
            (peer.health, peer.direct_end) = (Health::Dying { cause, since: None }, 0);
            self.dying.push(id);
            self.wants_housekeeping = true;
        }
    }

    /// Fails the dying peers that had a whole round of housekeeping in which to be heard.
    pub(super) fn bury_the_dying(&mut self, now: Duration) -> usize {
        // A lane that has just accepted connections may have more, and theirs among them.
        let may_be_heard = std::mem::take(&mut self.has_accepted);
        let mut buried = 0;
        for id in std::mem::take(&mut self.dying) {
            let Some(peer) = self.peers.get_mut(id) else {
                continue;
            };
            let Health::Dying { cause, since } = &mut peer.health else {
                continue;
            };
            let has_link = peer.links.iter().any(|&link| self.links[link].envelopes);
            if since.is_some_and(|since| !(has_link || may_be_heard) || now - since > LAST_WORDS) {
                let cause = cause.clone();
                self.fail_peer(id, cause, Ending::Drain);
                buried += 1;
            } else {
                self.wants_housekeeping |= since.is_none();
                since.get_or_insert(now);
                self.dying.push(id);
            }
        }
        buried
    }

    /// The first step of an endpoint's end.
    pub(super) fn fail_peer(&mut self, id: PeerId, cause: Error, ending: Ending) {
        self.take_last_matches(id);
        // The connections go first: after that, the peer can no longer read what was offered.
        for link in self.peers[id].links.clone() {
            self.end_link(link, ending);
        }
        if !matches!(self.peers[id].health, Health::Failed(_)) {
            self.fail_operations(id, &cause);
        }
        self.settle_failed(id);
    }

    pub(super) fn turn_away(&mut self, link: LinkId) {
        if let Some(id) = self.links.get(link).and_then(|link| link.peer) {
            self.end_link(link, Ending::Drain);
            self.settle_failed(id);
        }
    }

    /// Stops sending on a connection, and keeps it if messages may still come on it.
    fn end_link(&mut self, id: LinkId, ending: Ending) {
        let Some((link, peer)) =
            (self.links.get_mut(id)).and_then(|link| link.peer.map(|peer| (link, peer)))
        else {
            return;
        };
        let (peer, transport) = (&mut self.peers[peer], &mut self.transports[link.path.lane]);
        let may_bring_messages = ending == Ending::Drain
            && link.envelopes
            && link.hello.is_empty()
            && peer.address.as_bytes() != self.address.as_bytes();
        if may_bring_messages && std::mem::replace(&mut link.is_shut, true) {
            return;
        }
        link.direct_from = None;
        if may_bring_messages && transport.can_shut_down() {
            transport.shutdown(link.connection);
        } else if may_bring_messages && peer.is_idle() {
            // No buffer is lent, so the lane need not stop the peer, and a frame can tell it.
            self.say_goodbye(id);
        } else {
            transport.disconnect(link.connection);
            peer.links.retain(|known| *known != id);
            self.links.remove(id);
        }
    }

    /// Housekeeping tries again if the lane is busy.
    pub(super) fn say_goodbye(&mut self, id: LinkId) {
        if self.links.get(id).is_some_and(|link| !link.broken)
            && self.transmit(id, &[IoSlice::new(&GOODBYE_FRAME)], false, Waiter::Nobody)
                == Outcome::Busy
        {
            self.goodbyes.push(id);
        }
    }

    fn fail_operations(&mut self, id: PeerId, cause: &Error) {
        let peer = &mut self.peers[id];
        (peer.health, peer.direct_end, peer.link) = (Health::Failed(cause.clone()), 0, None);
        peer.outbox = Default::default();
        let unsent = [&mut peer.control, &mut peer.ordered]
            .into_iter()
            .flat_map(std::mem::take)
            .map(|(_, waiter)| waiter);
        self.tasks
            .extend(unsent.map(|waiter| Task::Ended(waiter, Err(cause.clone()))));
        peer.stalled.clear();
        // A graceful close reports that what it waited for was lost.
        if peer.closing.is_some() && !peer.is_idle() {
            peer.initiator.failure.get_or_insert_with(|| cause.clone());
        }
        if peer.has_started && peer.address.contents().lends {
            let credit = peer.credit;
            self.history(id).credit = Some(credit);
        }

        self.drop_serves(id);
        self.fail_sends(id, cause);
        self.fail_deliveries(id, cause);
        self.end_mirrors_of(id, cause, false);
        let unanswered = self.fail_questions(id, cause);
        self.fail_one_sided(id, unanswered, cause);
        self.give_up_headers(id);
        self.imports.forget_peer(id.data().as_ffi());
        self.wake_peer(id);
    }

    /// The second step, if nothing more can come from a failed peer.
    pub(super) fn settle_failed(&mut self, id: PeerId) {
        let Some(cause) = self.peers[id].silence().cloned() else {
            return;
        };
        self.epoch_ended(id);
        self.end_mirrors_of(id, &cause, true);
        self.report_failure(id, cause);
        self.wake_peer(id);
    }

    pub(super) fn report_failure(&mut self, id: PeerId, cause: Error) {
        self.fail_receives(id, &cause);
        let peer = &mut self.peers[id];
        if peer.closing.is_none() && !std::mem::replace(&mut peer.is_reported, true) {
            let event = EndpointEvent::Failed(Endpoint(id), cause);
            self.notices.push_back(Notice::Endpoint(event));
        }
    }

    /// Fails the receives that name the peer.
    fn fail_receives(&mut self, id: PeerId, cause: &Error) {
        for request in self.posted.take_from(Endpoint(id).to_raw()) {
            self.requests.complete(request, Err(cause.clone()));
        }
    }

    /// Fails the gets and atomics that wait for the peer's answer. Returns how many were gets.
    fn fail_questions(&mut self, id: PeerId, cause: &Error) -> usize {
        let mut gets = 0;
        for request in self.peers[id].questions.take() {
            if let Some(State::Asked { buffer, .. }) =
                self.requests.slots.get(request).map(|slot| &slot.state)
            {
                gets += usize::from(buffer.is_some());
                let region = buffer.as_ref().and_then(|buffer| buffer.region());
                self.tasks.extend(region.map(Task::Release));
                self.requests.complete(request, Err(cause.clone()));
            }
        }
        gets
    }

    /// Starts to close an endpoint. A graceful close first finishes what was started.
    pub fn close(&mut self, endpoint: Endpoint, force: bool) -> Result<Request> {
        let id = endpoint.0;
        let can_drain = self.peers.get(id).is_none_or(|peer| self.can_drain(peer));
        if !can_drain {
            for _ in 0..LAST_POLLS {
                if self.poll_lanes(self.busy_lanes, false).0 + self.run_tasks() == 0 {
                    break;
                }
            }
        }
        let peer = self.peers.get_mut(id).ok_or_else(closed_endpoint)?;
        match peer.closing {
            None => {}
            Some(Closing::Requested(graceful)) if force => self.requests.end(
                graceful,
                Err(Error::new(ErrorKind::Cancelled, "a forced close took over")),
            ),
            Some(_) => return Err(closed_endpoint()),
        }
        let request = self.requests.start(State::Running);
        let cause = Error::new(
            ErrorKind::Cancelled,
            format!("the endpoint for peer {} was closed", peer.address.name()),
        );
        (peer.closing, peer.direct_end) = (Some(Closing::Requested(request)), 0);
        // Sends to oneself arrive on the connection that is about to go, so a flush follows them.
        peer.initiator.unconfirmed |=
            peer.was_linked && peer.address.as_bytes() == self.address.as_bytes();
        let is_abrupt = match peer.health {
            Health::Open => force,
            // Its last messages would be cut off, and it fails by itself when they have come.
            Health::Dying { .. } if !can_drain && !peer.is_idle() => force,
            _ => true,
        };
        if is_abrupt {
            self.fail_peer(id, cause.clone(), Ending::Drain);
            self.peers[id].initiator.failure = None;
            self.retire(id);
        } else {
            self.end_mirrors_of(id, &cause, false);
            self.queue_barrier(id, None);
        }
        self.fail_receives(id, &cause);
        self.wake_peer(id);
        self.run_tasks();
        Ok(Request(request))
    }

    /// Whether the peer's messages are sure to be read after its endpoint is closed.
    fn can_drain(&self, peer: &Peer) -> bool {
        let mut lanes = peer.links.iter().map(|&link| self.links[link].path.lane);
        lanes.all(|lane| self.transports[lane].can_shut_down())
    }

    pub(super) fn operation_ended(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        peer.operations -= 1;
        if peer.closing.is_some() {
            self.wake_peer(id);
        }
    }

    /// Completes a close once nothing is left to do for the peer, and frees the peer once nothing
    /// more comes from it.
    pub(super) fn try_finish_close(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let Some(closing) = peer
            .closing
            .filter(|_| peer.is_idle() && !peer.has_frames())
        else {
            return;
        };
        if let Closing::Requested(request) = closing {
            let failure = peer.initiator.failure.clone();
            if self.card_delays_close(id) {
                return;
            }
            self.fail_peer(id, closed_endpoint(), Ending::Drain);
            self.retire(id);
            self.peers[id].closing = Some(Closing::Done);
            self.closed_peers += 1;
            self.requests.end(request, failure.map_or(Ok(()), Err));
        }
        let peer = &self.peers[id];
        if peer.silence().is_some() && peer.operations == 0 {
            self.peers.remove(id);
            self.closed_peers -= 1;
        }
    }

    /// Makes the next contact with a peer whose connections have ended start a new endpoint.
    fn retire(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let worker = peer.address.contents().worker;
        if self.by_worker.get(&worker) == Some(&id) {
            let next = peer.epoch.saturating_add(peer.has_met.into());
            self.history(id).start_at(next);
            self.by_worker.remove(&worker);
        }
    }
}
