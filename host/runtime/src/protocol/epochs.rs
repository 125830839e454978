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
/// What an epoch starts with at least, so that its first messages do not wait for the receiver.
const LEAST_CREDIT: u64 = 64 << 10;
/// A longer time between two housekeepings was spent outside the worker, and does not count.
const LONGEST_STEP: Duration = Duration::from_millis(10);

/// What outlasts the endpoints for one worker.
#[derive(Default)]
pub struct History {
    /// The epoch of the next endpoint.
    next: u32,
    /// What was left of its window, so that connecting again does not get round the budget.
    pub credit: Option<u64>,
    /// The last epoch whose `Start` is sure to arrive, and whether that is still open for a later one.
    sent: Option<u32>,
    is_starting: bool,
    /// The last epoch of which all frames have been read, and the last that has ended here at all.
    drained: Option<u32>,
    ended: Option<u32>,
    last_use: u64,
}

impl History {
    /// Makes the next endpoint's epoch no earlier than `next`.
    pub fn start_at(&mut self, next: u32) {
        self.next = self.next.max(next);
    }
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
    waiting: HashMap<WorkerId, Vec<PeerId>>,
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
        peer.credit = (peer.credit).min(credit.map_or(u64::MAX, |left| left.max(LEAST_CREDIT)));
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
            let worker = peer.address.contents().worker;
            self.epochs.waiting.entry(worker).or_default().push(id);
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
        self.stop_waiting(worker, |_, backlog| Some(backlog.after) <= drained);
    }

    /// Has the chosen backlogs of a worker taken in.
    fn stop_waiting(&mut self, worker: WorkerId, is_chosen: impl Fn(PeerId, &Backlog) -> bool) {
        let Some(waiting) = self.epochs.waiting.get_mut(&worker) else {
            return;
        };
        let is_due = |id: &mut PeerId| {
            (self.peers[*id].backlog.as_ref()).is_none_or(|backlog| is_chosen(*id, backlog))
        };
        self.tasks
            .extend(waiting.extract_if(.., is_due).map(Task::Replay));
        if waiting.is_empty() {
            self.epochs.waiting.remove(&worker);
        }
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
        if !self.epochs.is_waiting() {
            return;
        }
        let waiting = Vec::from_iter(self.epochs.waiting.values().flatten().copied());
        let mut earliest = HashMap::<WorkerId, u32>::default();
        let linked = self.links.values().filter_map(|link| link.peer);
        for peer in linked
            .chain(waiting.iter().copied())
            .map(|id| &self.peers[id])
        {
            let epoch = earliest
                .entry(peer.address.contents().worker)
                .or_insert(peer.epoch);
            *epoch = peer.epoch.min(*epoch);
        }
        let timeout = self.devices.settings.duration("peer_timeout");
        // An epoch may be on a connection whose hello the network has delayed.
        let patience = match self.links.values().any(|link| link.peer.is_none()) {
            true => timeout,
            false => timeout.min(ACCEPT_TIME),
        };
        for id in waiting {
            let peer = &mut self.peers[id];
            let (worker, Some(backlog)) = (peer.address.contents().worker, &mut peer.backlog)
            else {
                continue;
            };
            let is_coming = earliest[&worker] < peer.epoch;
            backlog.missing = if is_coming {
                Duration::ZERO
            } else {
                backlog.missing + step
            };
            if backlog.missing > patience {
                let after = backlog.after;
                self.report_gap(id, after);
                self.stop_waiting(worker, |other, _| other == id);
            }
        }
    }

    /// Fails a peer whose epoch `lost` never came, ahead of its later messages. There is no need if
    /// that epoch had an endpoint here, or may have had one.
    fn report_gap(&mut self, id: PeerId, lost: u32) {
        let (has_forgotten, ended) = (self.epochs.has_forgotten, self.history(id).ended);
        if ended >= Some(lost) || ended.is_none() && has_forgotten {
            return;
        }
        let cause = format!(
            "peer {} failed: an earlier connection from it never arrived, so messages may be lost",
            self.peers[id].address.name()
        );
        let cause = Error::new(ErrorKind::PeerFailed, cause);
        self.fail_peer(id, cause.clone(), Ending::Drain);
        self.report_failure(id, cause);
    }

    /// Whether the peer's frames take `diverted_frame_arrived`.
    pub(super) fn is_diverted(&self, id: PeerId) -> bool {
        let peer = &self.peers[id];
        peer.backlog.is_some() || matches!(peer.health, Health::Failed(_))
    }
}
