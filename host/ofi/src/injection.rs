//! Injected transfers that could not leave within their call, and go on from a copy.
//!
//! None is refused, since the peer may want a later message first and `-FI_EAGAIN` would leave
//! MPICH in `MPI_Isend`. A sender that outruns its peer is slowed a little in each call instead.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::domain::Resources;
use crate::endpoint::Endpoint;

/// A sender is slowed while more than this many wait for one peer,
const BACKLOG: usize = 1024;
/// provided that one of them has left this recently,
const PATIENCE: Duration = Duration::from_millis(5);
/// and by at most this much in one call.
const PAUSE: Duration = Duration::from_micros(50);

#[derive(Default)]
pub struct Injections {
    pub total: usize,
    /// By the peer's row.
    backlogs: BTreeMap<u64, Backlog>,
}

#[derive(Clone, Copy, Default)]
struct Backlog {
    count: usize,
    /// When one last left a long backlog.
    moved: Option<Instant>,
}

impl Injections {
    pub fn add(&mut self, to: u64) {
        self.total += 1;
        self.backlogs.entry(to).or_default().count += 1;
    }

    pub fn remove(&mut self, to: u64) {
        let backlog = self.backlogs.entry(to).or_default();
        backlog.moved = (backlog.count > BACKLOG).then(Instant::now);
        (self.total, backlog.count) = (self.total - 1, backlog.count - 1);
    }

    fn backlog(&self, to: u64) -> Backlog {
        self.backlogs.get(&to).copied().unwrap_or_default()
    }
}

impl Endpoint {
    /// Follows the injection of a message. The application takes it for sent, and may make no other
    /// call for long.
    pub fn push_injected_message(&mut self, resources: &mut Resources, to: u64) {
        if self.injections.backlog(to).count == 1 {
            self.progress(resources);
        }
        self.limit_injections(resources, to);
        if self.injections.backlog(to).count > 0 {
            resources.background.request();
        }
    }

    /// Keeps injections from piling up while the application reads no completions.
    pub fn limit_injections(&mut self, resources: &mut Resources, to: u64) {
        let mut started = None;
        while self.injections.backlog(to).count > BACKLOG {
            let (activity, now) = (self.progress(resources), Instant::now());
            let moved = self.injections.backlog(to).moved;
            if moved.is_none_or(|moved| now - moved > PATIENCE)
                || now - *started.get_or_insert(now) > PAUSE
            {
                return;
            }
            if activity == 0 {
                // The peer may be waiting for this core.
                std::thread::yield_now();
            }
        }
    }
}
