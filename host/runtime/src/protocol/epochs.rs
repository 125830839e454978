//! Order across reconnects. Each endpoint that two workers have for each other is an epoch. A side's
//! first frame in an epoch names the last one in which it sent, and the receiver keeps the new frames
//! in a backlog until it has read that one to its end. So the sender never waits for its receiver.

use std::time::Duration;

use foldhash::HashMap;
use memlane_plugin_api::Cookie;
use slotmap::Key;

use super::closing::Ending;
use super::engine::{Engine, Task, Waiter};
use super::outbox::Turn;
use super::peer::{Health, LinkId, PeerId, violation};
use crate::plugin::transport::Events;
use crate::wire::address::WorkerId;
use crate::wire::control::Control;
use crate::wire::frame::encode;
use crate::{Error, ErrorKind, Result};

/// Workers without an endpoint that are remembered. Past this, the older half is forgotten.
const MAX_HISTORIES: usize = 1 << 16;
/// How long a lane may take to accept a connection that is older than one which it has accepted.
const ACCEPT_TIME: Duration = Duration::from_secs(1);
/// A longer time between two housekeepings was spent outside the worker, and does not count.
const LONGEST_STEP: Duration = Duration::from_millis(10);

/// What outlasts the endpoints for one worker.
#[derive(Default)]
pub struct History {
    /// The epoch of the next endpoint.
    pub next: u32,
    /// What was left of its window. A sender cannot get a new one by connecting again.
    pub credit: Option<u64>,
    /// The last epoch whose `Start` is sure to arrive, and whether that is still open for a later one.
    sent: Option<u32>,
    is_starting: bool,
    /// The last epoch of which all frames have been read, and the last that has ended here at all.
    drained: Option<u32>,
    ended: Option<u32>,
    last_use: u64,
}

/// Frames that wait for the end of an earlier epoch.
pub struct Backlog {
    after: u32,
    pub frames: Vec<Box<[u8]>>,
    /// For how much of the worker's progress no connection has been known to carry that epoch.
    missing: Duration,
}

#[derive(Default)]
pub struct Epochs {
    histories: HashMap<WorkerId, History>,
    uses: u64,
    has_forgotten: bool,
    last_housekeeping: Duration,
    /// The peers that have a backlog.
    waiting: Vec<PeerId>,
}

impl Epochs {
    pub fn next(&self, worker: &WorkerId) -> u32 {
        self.histories.get(worker).map_or(0, |known| known.next)
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Engine {
    pub(super) fn history(&mut self, id: PeerId) -> &mut History {
        let epochs = &mut self.epochs;
        epochs.uses += 1;
        if epochs.histories.len() > MAX_HISTORIES + 2 * self.peers.len() {
            let oldest = epochs.uses - MAX_HISTORIES as u64 / 2;
            epochs.histories.retain(|worker, known| {
                known.last_use >= oldest || self.by_worker.contains_key(worker)
            });
            epochs.has_forgotten = true;
        }
        let worker = self.peers[id].address.contents().worker;
        let history = epochs.histories.entry(worker).or_default();
        history.last_use = epochs.uses;
        history
    }

    /// Sends the first frame of the peer's epoch.
    pub(super) fn push_start(&mut self, id: PeerId, link: LinkId) -> Turn {
        if self.peers[id].has_started {
            return Turn::Idle;
        }
        let &mut History {
            sent: after,
            is_starting: false,
            credit,
            ..
        } = self.history(id)
        else {
            return Turn::Blocked;
        };
        let peer = &mut self.peers[id];
        peer.credit = peer.credit.min(credit.unwrap_or(u64::MAX));
        let credit = peer.credit;
        encode(&Control::Start { after, credit }, &mut self.scratch);
        let turn = self.transmit_control(link, Waiter::Start(id));
        if turn == Turn::Sent {
            self.history(id).is_starting = true;
            let peer = &mut self.peers[id];
            (peer.has_started, peer.operations) = (true, peer.operations + 1);
        }
        turn
    }

    pub(super) fn start_sent(&mut self, id: PeerId, result: Result<()>) {
        let epoch = self.peers[id].epoch;
        let history = self.history(id);
        history.is_starting = false;
        history.sent = history.sent.max(result.ok().map(|()| epoch));
        self.operation_ended(id);
    }

    /// Runs in a callback.
    pub(super) fn start_arrived(
        &mut self,
        id: PeerId,
        after: Option<u32>,
        credit: u64,
    ) -> Result<()> {
        let drained = self.history(id).drained;
        let peer = &mut self.peers[id];
        if std::mem::replace(&mut peer.was_heard, true) {
            return Err(violation("it started twice"));
        }
        peer.window = peer.window.min(credit);
        if let Some(after) = after.filter(|&after| Some(after) > drained && after < peer.epoch) {
            peer.backlog = Some(Box::new(Backlog {
                after,
                frames: Vec::new(),
                missing: Duration::ZERO,
            }));
            self.epochs.waiting.push(id);
        }
        Ok(())
    }

    /// Nothing more comes from the peer, so the frames of its next epoch may follow.
    pub(super) fn epoch_ended(&mut self, id: PeerId) {
        let peer = &self.peers[id];
        let (worker, epoch, was_heard) =
            (peer.address.contents().worker, peer.epoch, peer.was_heard);
        let history = self.history(id);
        history.ended = history.ended.max(Some(epoch));
        history.drained = history.drained.max(was_heard.then_some(epoch));
        let drained = history.drained;
        self.epochs.waiting.retain(|&other| {
            let peer = &self.peers[other];
            let is_due = peer.address.contents().worker == worker
                && peer.backlog.as_ref().map(|backlog| backlog.after) <= drained;
            self.tasks.extend(is_due.then_some(Task::Replay(other)));
            !is_due
        });
    }

    /// Takes in a peer's backlog.
    pub(super) fn replay(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let frames = peer.backlog.take().map(|backlog| backlog.frames);
        let link = (peer.links.iter().copied()).find(|&link| self.links[link].heard);
        for frame in frames.into_iter().flatten() {
            match link {
                Some(link) => self.message(Cookie(link.data().as_ffi()), &frame),
                None if self.late_frame_arrived(id, &frame).is_err() => break,
                None => {}
            }
        }
        self.settle_failed(id);
    }

    /// Gives up on earlier epochs that never came, which takes a failed network.
    pub(super) fn age_backlogs(&mut self, now: Duration) {
        let last = std::mem::replace(&mut self.epochs.last_housekeeping, now);
        let step = now.saturating_sub(last).min(LONGEST_STEP);
        for id in self.epochs.waiting.clone() {
            let (is_coming, patience) = self.earlier_epoch(id);
            let Some(backlog) = &mut self.peers[id].backlog else {
                continue;
            };
            backlog.missing = if is_coming {
                Duration::ZERO
            } else {
                backlog.missing + step
            };
            if backlog.missing <= patience {
                continue;
            }
            let (after, has_forgotten) = (backlog.after, self.epochs.has_forgotten);
            let ended = self.history(id).ended;
            self.epochs.waiting.retain(|&other| other != id);
            // Otherwise the application has heard that an endpoint ended, or may have.
            if ended < Some(after) && (ended.is_some() || !has_forgotten) {
                let cause = format!(
                    "peer {} failed: an earlier connection from it never arrived, so messages may be lost",
                    self.peers[id].address.name()
                );
                self.fail_peer(id, Error::new(ErrorKind::PeerFailed, cause), Ending::Drain);
            }
            self.tasks.push_back(Task::Replay(id));
        }
    }

    /// Whether an earlier epoch of the peer is being read, and otherwise how long to wait for one.
    fn earlier_epoch(&self, id: PeerId) -> (bool, Duration) {
        let peer = &self.peers[id];
        let is_earlier = |other: PeerId| {
            let other = &self.peers[other];
            other.epoch < peer.epoch
                && other.address.contents().worker == peer.address.contents().worker
        };
        let linked = self.links.values().filter_map(|link| link.peer);
        let is_coming = linked
            .chain(self.epochs.waiting.iter().copied())
            .any(is_earlier);
        let timeout = self.devices.settings.duration("peer_timeout");
        // It may be on a connection whose hello the network has delayed.
        match self.links.values().any(|link| link.peer.is_none()) {
            true => (is_coming, timeout),
            false => (is_coming, timeout.min(ACCEPT_TIME)),
        }
    }

    /// Whether the peer's frames take `diverted_frame_arrived`.
    pub(super) fn is_diverted(&self, id: PeerId) -> bool {
        let peer = &self.peers[id];
        peer.backlog.is_some() || matches!(peer.health, Health::Failed(_))
    }
}
