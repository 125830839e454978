//! Warns, once for each peer, of a send that flow control or a connection has held for long. A long message
//! that waits for its receive is not held. Nor does the time count in which this side made no progress.

use std::time::Duration;

use super::core::{PeerId, RequestId};
use super::engine::Engine;
use super::wireup;
use crate::inspect::Wait;
use crate::log::log;

pub struct Stalls {
    /// Zero turns the warning off.
    patience: Duration,
    /// One send is watched at a time, with how long it has been held.
    watched: Option<(RequestId, Duration)>,
    last_review: Duration,
}

impl Stalls {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            watched: None,
            last_review: Duration::ZERO,
        }
    }

    /// Whether a send may be held.
    pub fn needs_reviews(&self, engine: &Engine) -> bool {
        let view = &engine.view;
        !self.patience.is_zero()
            && view.outbox.len() + view.rndv.held_by_windows() + view.core.tokens.len() > 0
    }

    /// It is called about once in each `interval` of progress.
    pub fn review(&mut self, engine: &mut Engine, now: Duration, interval: Duration) {
        let passed = now.saturating_sub(std::mem::replace(&mut self.last_review, now));
        let watched = self.watched.take();
        if !self.needs_reviews(engine) {
            return;
        }
        let core = engine.core();
        let mut best: Option<((bool, Duration), RequestId, PeerId, Wait)> = None;
        engine.visit_sends(&mut |send| {
            let is_held = matches!(
                send.wait,
                Wait::Window | Wait::Credit | Wait::Connection | Wait::Lane
            );
            let is_news = |&id: &PeerId| core.peers.get(id).is_some_and(|it| !it.has_stalled);
            if let Some(peer) = send.peer.filter(|id| is_held && is_news(id)) {
                let is_watched = watched.is_some_and(|watched| watched.0 == send.request);
                let rank = (is_watched, core.requests.age(send.request, now));
                if best.is_none_or(|(known, ..)| rank > known) {
                    best = Some((rank, send.request, peer, send.wait));
                }
            }
        });
        let Some(((is_watched, _), request, peer, wait)) = best else {
            return;
        };
        let held = (watched.filter(|_| is_watched))
            .map_or(Duration::ZERO, |(_, held)| held + passed.min(4 * interval));
        match held < self.patience {
            true => self.watched = Some((request, held)),
            false => warn(engine, peer, wait, held),
        }
    }
}

fn warn(engine: &mut Engine, id: PeerId, wait: Wait, held: Duration) {
    let core = &mut engine.view.core;
    core.peers[id].has_stalled = true;
    let lane = wireup::lane_of(core, id).map_or("any lane".into(), |it| core.lane_info[it].label());
    let peer = &core.peers[id];
    let limit = match peer.address.contents().lends {
        true => "MEMLANE_UNEXPECTED_BUDGET",
        false => "MEMLANE_UNEXPECTED_LIMIT",
    };
    let network = if peer.same_node {
        ""
    } else {
        ", or the network to it is down"
    };
    let why = match wait {
        Wait::Window => format!(
            "it holds all the unreceived messages that it may; have it post its receives earlier, or raise its {limit}"
        ),
        Wait::Credit => format!(
            "its window is full and it gives no more credit, so it is outside Memlane, stopped or out of memory{network}; \
             have it make progress"
        ),
        Wait::Connection => format!(
            "the connection on {lane} is not made, so it is outside Memlane or stopped{network}; have it make progress, \
             and check MEMLANE_NET_DEVICES and the firewall"
        ),
        _ => format!(
            "the connection on {lane} takes nothing more, so it is outside Memlane or stopped{network}; have it make progress"
        ),
    };
    log!(
        WARN,
        "a send to peer {} has been held for {} s: {why}. `memlane inspect {}` on its host tells more",
        peer.address.name(),
        held.as_secs(),
        peer.address.contents().process.pid()
    );
}
