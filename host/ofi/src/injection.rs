//! Injected transfers, which the application takes for done when their call returns.
//!
//! A message is accepted only if its lane takes it within the call. Otherwise the call returns
//! `-FI_EAGAIN` and has done nothing, so none waits here for room that only its peer can make. A
//! close and an exit wait for what is left: the network's acknowledgements, and the match of a
//! message that went by rendezvous. That one is not refused, since the peer may want a later
//! message first and MPICH would stay in `MPI_Isend`.

use std::time::{Duration, Instant};

use memlane::{Error, ErrorKind, Filter};

use crate::deferred::CHANNELS;
use crate::domain::Resources;
use crate::endpoint::Endpoint;
use crate::error::{Code, Result};
use crate::info::INJECT_SIZE;
use crate::interfaces::setting;
use crate::sys::*;

/// The most injected writes and atomics that an endpoint has under way.
const ONE_SIDED_LIMIT: usize = 1024;
/// A close or an exit that has stalled for this long may be waiting for another, which waits for it.
const STALL: Duration = Duration::from_millis(500);
/// How long it waits for targets that confirm nothing. Unlike a message, a write or an atomic counts
/// as complete only with that confirmation, and fi_close(3) may discard it before.
const TARGET_PATIENCE: Duration = Duration::from_secs(30);

/// How many have not ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Injections {
    messages: usize,
    one_sided: usize,
}

impl Injections {
    /// `flags` are those of the operation's entry.
    pub fn add(&mut self, flags: u64) {
        crate::process::watch_exit();
        *self.counter(flags) += 1;
    }

    pub fn remove(&mut self, flags: u64) {
        *self.counter(flags) -= 1;
    }

    fn counter(&mut self, flags: u64) -> &mut usize {
        match flags & FI_SEND {
            0 => &mut self.one_sided,
            _ => &mut self.messages,
        }
    }

    pub fn total(self) -> usize {
        self.messages + self.one_sided
    }
}

/// The wait of a close or an exit for injected transfers. For messages it has no time limit, and
/// those to a dead peer fail.
pub struct Drain {
    left: Injections,
    moved: Instant,
    checked: Instant,
    is_discarding: bool,
}

impl Default for Drain {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            left: Injections::default(),
            moved: now,
            checked: now,
            is_discarding: false,
        }
    }
}

impl Drain {
    /// Goes between rounds of progress. Returns whether the wait is over.
    pub fn is_over<'a>(&mut self, endpoints: impl IntoIterator<Item = &'a mut Endpoint>) -> bool {
        let (mut left, now) = (Injections::default(), Instant::now());
        let is_check_due = now - self.moved.max(self.checked) > STALL;
        for endpoint in endpoints {
            let own = endpoint.injections;
            left.messages += own.messages;
            left.one_sided += own.one_sided;
            if is_check_due {
                self.checked = now;
                self.is_discarding |= own.messages > 0 && endpoint.may_await_matches();
            }
            if self.is_discarding {
                endpoint.discard_unexpected();
            }
        }
        if std::mem::replace(&mut self.left, left) != left {
            self.moved = now;
        }
        left.total() == 0 || left.messages == 0 && self.gives_up_after(TARGET_PATIENCE)
    }

    /// Whether nothing has ended for this long. If so it warns.
    pub fn gives_up_after(&self, patience: Duration) -> bool {
        let gives_up = self.moved.elapsed() > patience;
        if gives_up {
            let left = self.left.total();
            let text = format!(
                "{left} injected transfers may be lost, because no peer has taken one in {patience:?}"
            );
            Error::new(ErrorKind::TimedOut, text).log_warning();
        }
        gives_up
    }
}

impl Endpoint {
    /// Whether an injected message can have gone by rendezvous. If none has, what has come here is
    /// kept for an exit handler that may still want it.
    fn may_await_matches(&mut self) -> bool {
        self.worker.counters().get("fallback.window") > Some(&0)
            || setting(self.worker.context(), "eager_limit") != "auto"
    }

    /// Frees the peers whose own close or exit waits for receives that will not be posted here.
    fn discard_unexpected(&mut self) {
        for channel in CHANNELS {
            let any = Filter::ANY.channel(channel as u16);
            while let Ok(Some((message, found))) = self.worker.claim(any) {
                // A longer one is no injection. It stays matched, and its send fails with the close.
                if found.length <= INJECT_SIZE {
                    let _ = self.worker.release_message(message);
                }
            }
        }
    }

    /// Has the application make its call again. Not every one makes progress in between.
    pub fn try_again<T>(&mut self, resources: &mut Resources) -> Result<T> {
        self.progress(resources);
        Err(Code(FI_EAGAIN))
    }

    /// Keeps injected writes and atomics from piling up while the application reads no completions.
    pub fn admit_one_sided(&mut self, resources: &mut Resources, flags: u64) -> Result<()> {
        if flags & FI_INJECT != 0 && self.injections.one_sided >= ONE_SIDED_LIMIT {
            return self.try_again(resources);
        }
        Ok(())
    }

    /// Follows the injection of a message, after which the application may make no call for long.
    pub fn push_injected_message(&mut self, resources: &mut Resources) {
        self.progress(resources);
        if self.injections.messages > 0 {
            resources.background.request();
        }
    }
}
