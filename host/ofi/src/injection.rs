//! Injected transfers that could not leave within their call, and go on from a copy.
//!
//! None is refused, since the peer may want a later message first and `-FI_EAGAIN` would leave
//! MPICH in `MPI_Isend`. A sender that outruns its peer is slowed a little in each call instead.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memlane::{Filter, Request};

use crate::deferred::CHANNELS;
use crate::domain::Resources;
use crate::endpoint::Endpoint;
use crate::info::INJECT_SIZE;
use crate::interfaces::setting;

/// A sender is slowed while its message is queued or more than this many wait for one peer,
const BACKLOG: usize = 1024;
/// provided that one of them has left this recently,
const PATIENCE: Duration = Duration::from_millis(5);
/// and by at most this much in one call.
const PAUSE: Duration = Duration::from_micros(50);
/// A close or an exit that has stalled for this long may be waiting for another, which waits for it.
const STALL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Injections {
    pub total: usize,
    /// By the peer's row.
    backlogs: BTreeMap<u64, Backlog>,
}

#[derive(Clone, Copy, Default)]
struct Backlog {
    count: usize,
    /// When it began, or one last left it.
    moved: Option<Instant>,
}

impl Injections {
    pub fn add(&mut self, to: u64) {
        crate::process::watch_exit();
        self.total += 1;
        let backlog = self.backlogs.entry(to).or_default();
        if backlog.count == 0 {
            backlog.moved = Some(Instant::now());
        }
        backlog.count += 1;
    }

    pub fn remove(&mut self, to: u64) {
        let backlog = self.backlogs.entry(to).or_default();
        backlog.moved = Some(Instant::now());
        (self.total, backlog.count) = (self.total - 1, backlog.count - 1);
    }

    fn backlog(&self, to: u64) -> Backlog {
        self.backlogs.get(&to).copied().unwrap_or_default()
    }
}

/// The wait of a close or an exit for injected transfers. It has no time limit: a receiver may be busy
/// for long, and the transfers to a dead one fail.
pub struct Drain {
    left: usize,
    moved: Instant,
    checked: Instant,
    is_discarding: bool,
}

impl Default for Drain {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            left: 0,
            moved: now,
            checked: now,
            is_discarding: false,
        }
    }
}

impl Drain {
    /// Goes between rounds of progress. Returns how many transfers are left.
    pub fn look<'a>(&mut self, endpoints: impl IntoIterator<Item = &'a mut Endpoint>) -> usize {
        let (mut left, now) = (0, Instant::now());
        let is_check_due = now - self.moved.max(self.checked) > STALL;
        for endpoint in endpoints {
            left += endpoint.injections.total;
            if is_check_due {
                self.checked = now;
                self.is_discarding |= endpoint.injections.total > 0 && endpoint.may_await_matches();
            }
            if self.is_discarding {
                endpoint.discard_unexpected();
            }
        }
        if std::mem::replace(&mut self.left, left) != left {
            self.moved = now;
        }
        left
    }

    pub fn stalled_for(&self) -> Duration {
        self.moved.elapsed()
    }
}

impl Endpoint {
    /// Whether an injected message can have gone by rendezvous. If none has, the peers' progress is
    /// enough, and what has come here is kept for an exit handler that may still want it.
    fn may_await_matches(&mut self) -> bool {
        self.worker.counters().get("fallback.window") > Some(&0)
            || setting(self.worker.context(), "eager_limit") != "auto"
    }

    /// Frees the peers whose own close or exit waits for receives that will not be posted here.
    fn discard_unexpected(&mut self) {
        for channel in CHANNELS {
            let any = Filter::ANY.channel(channel as u16);
            while let Ok(Some((message, found))) = self.worker.claim(any) {
                // A longer one is no injection. It stays claimed, and its send fails with the close.
                if found.length <= INJECT_SIZE {
                    let _ = self.worker.release_message(message);
                }
            }
        }
    }

    /// Follows the injection of a message. The application takes it for sent, and may make no other
    /// call for long.
    pub fn push_injected_message(
        &mut self,
        resources: &mut Resources,
        to: u64,
        request: Option<Request>,
    ) {
        if self.injections.backlog(to).count == 1 {
            self.progress(resources);
        }
        // Only once the queue is empty can the next ones leave within their calls again.
        self.slow_down(resources, to, request);
        if self.injections.backlog(to).count > 0 {
            resources.background.request();
        }
    }

    /// Keeps injections from piling up while the application reads no completions.
    pub fn limit_injections(&mut self, resources: &mut Resources, to: u64) {
        self.slow_down(resources, to, None);
    }

    fn slow_down(&mut self, resources: &mut Resources, to: u64, newest: Option<Request>) {
        let mut started = None;
        while self.injections.backlog(to).count > BACKLOG
            || newest.is_some_and(|request| self.worker.is_queued(request))
        {
            let (activity, now) = (self.progress(resources), Instant::now());
            let Backlog { count, moved } = self.injections.backlog(to);
            if moved.is_none_or(|moved| now - moved > PATIENCE)
                || now - *started.get_or_insert(now) > PAUSE
            {
                return;
            }
            if activity == 0 && count > BACKLOG {
                // The peer may be waiting for this core.
                std::thread::yield_now();
            }
        }
    }
}
