//! How connections, lanes and peers end. When a peer fails, every request that names it
//! completes, but only after the messages that had fully arrived were taken in.

use std::time::Duration;

use slotmap::Key;

use super::engine::{Engine, Notice, Task};
use super::peer::{Endpoint, EndpointEvent, Health, LinkId, Peer, PeerId, closed_endpoint};
use super::requests::{Request, State};
use crate::log::log;
use crate::{Error, ErrorKind, Result};

/// How long a dying peer's other connection may stay open and unheard of.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Closed peers whose epoch is remembered.
const MAX_EPOCHS: usize = 1 << 16;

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
            self.fail_peer(peer_id, cause);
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
        let mut buried = 0;
        for id in std::mem::take(&mut self.dying) {
            let Some(peer) = self.peers.get_mut(id) else {
                continue;
            };
            let Health::Dying { cause, since } = &mut peer.health else {
                continue;
            };
            let has_link = peer.links.iter().any(|&link| self.links[link].envelopes);
            if since.is_some_and(|since| !has_link || now - since > LAST_WORDS) {
                let cause = cause.clone();
                self.fail_peer(id, cause);
                buried += 1;
            } else {
                self.wants_housekeeping |= since.is_none();
                since.get_or_insert(now);
                self.dying.push(id);
            }
        }
        buried
    }

    pub(super) fn fail_peer(&mut self, id: PeerId, cause: Error) {
        self.take_last_matches(id);
        let peer = &mut self.peers[id];
        if matches!(peer.health, Health::Failed(_)) {
            return;
        }
        (peer.health, peer.direct_end, peer.link) = (Health::Failed(cause.clone()), 0, None);
        if peer.closing.is_none() {
            self.notices
                .push_back(Notice::Endpoint(EndpointEvent::Failed(
                    Endpoint(id),
                    cause.clone(),
                )));
        }
        // The connections go first: after that, the peer can no longer read what was offered.
        for link in std::mem::take(&mut peer.links)
            .into_iter()
            .filter_map(|link| self.links.remove(link))
        {
            self.transports[link.path.lane].disconnect(link.connection);
        }
        peer.outbox = Default::default();
        let unsent = [&mut peer.control, &mut peer.ordered]
            .into_iter()
            .flat_map(std::mem::take)
            .map(|(_, waiter)| waiter);
        self.tasks
            .extend(unsent.map(|waiter| Task::Ended(waiter, Err(cause.clone()))));
        peer.stalled.clear();
        // A graceful close reports that what it waited for was lost.
        if peer.closing.is_some() && (peer.operations > 0 || !peer.initiator.is_idle()) {
            peer.initiator.failure.get_or_insert_with(|| cause.clone());
        }

        self.drop_serves(id);
        self.fail_sends(id, &cause);
        self.fail_deliveries(id, &cause);
        let unanswered = self.fail_waiting_requests(id, &cause, true);
        self.fail_one_sided(id, unanswered, &cause);
        self.imports.forget_peer(id.data().as_ffi());
        self.wake_peer(id);
    }

    /// Fails the receives that name the peer, and with `asked` what waits for its answer.
    /// Returns how many of those were gets.
    fn fail_waiting_requests(&mut self, id: PeerId, cause: &Error, asked: bool) -> usize {
        self.end_mirrors_of(id, cause, asked);
        let (mut failed, mut gets) = (Vec::new(), 0);
        for (request, slot) in &self.requests.slots {
            match slot.state {
                State::Posted { source, .. } if source == Some(id) => {
                    self.posted.remove(request);
                    failed.push(request);
                }
                State::Asked { peer, ref buffer } if asked && peer == id => {
                    gets += usize::from(buffer.is_some());
                    let region = buffer.as_ref().and_then(|buffer| buffer.region());
                    self.tasks.extend(region.map(Task::Release));
                    failed.push(request);
                }
                _ => {}
            }
        }
        for request in failed {
            self.requests.complete(request, Err(cause.clone()));
        }
        gets
    }

    /// Starts to close an endpoint. A graceful close first finishes what was started.
    pub fn close(&mut self, endpoint: Endpoint, force: bool) -> Result<Request> {
        let id = endpoint.0;
        // Sends to oneself arrive on the connection that is about to go, so they are taken in first.
        let is_self = |peer: &Peer| peer.address.as_bytes() == self.address.as_bytes();
        let has_echo = (self.peers.get(id)).is_some_and(|peer| is_self(peer) && peer.was_linked);
        if has_echo {
            self.poll_lanes(self.busy_lanes, false);
            self.run_tasks();
        }
        let peer = self
            .peers
            .get_mut(id)
            .filter(|peer| force || peer.closing.is_none())
            .ok_or_else(closed_endpoint)?;
        let request = self.requests.start(State::Running);
        let cause = Error::new(
            ErrorKind::Cancelled,
            format!("the endpoint for peer {} was closed", peer.address.name()),
        );
        if let Some(graceful) = peer.closing.replace(request) {
            self.requests.end(
                graceful,
                Err(Error::new(ErrorKind::Cancelled, "a forced close took over")),
            );
        }
        peer.direct_end = 0;
        peer.initiator.unconfirmed |= has_echo;
        if force || !peer.is_open() {
            self.fail_peer(id, cause);
            self.peers[id].initiator.failure = None;
            self.retire(id);
        } else {
            self.fail_waiting_requests(id, &cause, false);
            self.queue_barrier(id, None);
        }
        self.wake_peer(id);
        self.run_tasks();
        Ok(Request(request))
    }

    pub(super) fn operation_ended(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        peer.operations -= 1;
        if peer.closing.is_some() {
            self.wake_peer(id);
        }
    }

    /// Frees a closing peer once nothing is left to do for it.
    pub(super) fn try_finish_close(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let Some(request) = peer
            .closing
            .filter(|_| peer.operations == 0 && !peer.has_frames() && peer.initiator.is_idle())
        else {
            return;
        };
        let failure = peer.initiator.failure.clone();
        if self.card_delays_close(id) {
            return;
        }
        self.fail_peer(id, closed_endpoint());
        self.retire(id);
        self.peers.remove(id);
        self.requests.end(request, failure.map_or(Ok(()), Err));
    }

    /// Makes the next contact with a peer whose connections have ended start a new endpoint.
    fn retire(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let worker = peer.address.contents().worker;
        if self.by_worker.get(&worker) == Some(&id) {
            self.by_worker.remove(&worker);
            if self.epochs.len() >= MAX_EPOCHS {
                self.epochs.clear();
            }
            self.epochs
                .insert(worker, peer.epoch.saturating_add(peer.has_met.into()));
        }
    }
}
