//! A domain's progress thread, which sends off injected messages while the application is elsewhere.
//!
//! The first message that does not end within its call starts it. It enters the domain as a control
//! call would, after each tick in which the application's own calls have ended none, and is parked
//! while none waits. It takes no turn once the process is exiting.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::domain::State;
use crate::lock::Lock;

const TICK: Duration = Duration::from_millis(1);
/// The naps between turns: the first while things move, doubling up to the second while none does.
const NAPS: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(16)];
/// Bounds how long a turn keeps the application out.
const POLLS_PER_TURN: usize = 8;

#[derive(Default)]
pub struct Background {
    domain: Option<Served>,
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

/// The domain's lock and `unpark` order them.
#[derive(Default)]
struct Flags {
    is_wanted: AtomicBool,
    /// The application has injected since the last tick.
    is_fresh: AtomicBool,
    /// An injection has ended since the last tick or turn.
    is_driven: AtomicBool,
    is_stopping: AtomicBool,
}

#[derive(Clone, Copy)]
struct Served(NonNull<Lock<State>>);

// SAFETY: it acts as a shared reference, and any thread may make a control call.
unsafe impl Send for Served {}

impl Background {
    /// # Safety
    /// `domain` stays where it is until this has been dropped, which is not done under its lock.
    pub unsafe fn new(domain: &Lock<State>) -> Self {
        Self {
            domain: Some(Served(domain.into())),
            flags: Arc::default(),
            thread: None,
        }
    }

    /// Has the domain make progress until no injected transfer is left.
    pub fn request(&mut self) {
        self.flags.is_fresh.store(true, Relaxed);
        self.flags.is_wanted.store(true, Relaxed);
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        } else if let Some(domain) = self.domain {
            let flags = self.flags.clone();
            // Without the thread, the messages leave during the application's next calls.
            let thread = memlane_plugin_api::process::thread::spawn("memlane-inject", move || {
                flags.serve(domain)
            });
            self.thread = thread.ok();
        }
    }

    /// An injection has ended, so the application needs no help yet. A turn would interrupt it.
    pub fn put_off(&self) {
        self.flags.is_driven.store(true, Relaxed);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.flags.is_stopping.store(true, Relaxed);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Flags {
    fn serve(&self, domain: Served) {
        // SAFETY: the domain outlives its `Background`, which joins this thread.
        let (domain, mut nap) = (unsafe { domain.0.as_ref() }, NAPS[0]);
        while !self.is_stopping.load(Relaxed) {
            if self.is_wanted.load(Relaxed) {
                nap = self.step(domain, nap);
            } else {
                thread::park();
            }
        }
    }

    /// Waits, takes a turn, and returns the next nap.
    fn step(&self, domain: &Lock<State>, nap: Duration) -> Duration {
        let is_fresh = self.is_fresh.swap(false, Relaxed);
        if is_fresh {
            // Unlike parking, this spares each injection a system call.
            thread::sleep(TICK);
        } else {
            thread::park_timeout(nap);
        }
        if self.is_driven.swap(false, Relaxed)
            || self.take_turn(&mut domain.for_control())
            || is_fresh
        {
            NAPS[0]
        } else {
            NAPS[1].min(2 * nap)
        }
    }

    /// Whether anything happened.
    fn take_turn(&self, state: &mut State) -> bool {
        let is_due = |state: &State| {
            !crate::process::is_exiting()
                && state
                    .endpoints
                    .iter()
                    .any(|(_, endpoint)| endpoint.injections.total() > 0)
        };
        let polls = (0..POLLS_PER_TURN).take_while(|_| is_due(state) && state.progress() > 0);
        let has_moved = polls.count() > 0;
        self.is_wanted.store(is_due(state), Relaxed);
        self.is_driven.store(false, Relaxed);
        has_moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_injection_does_not_put_the_turn_off() {
        let mut background = Background::default();
        background.request();
        background
            .flags
            .step(&Lock::new(State::default(), true), NAPS[0]);
        // Only a turn finds out that nothing is left.
        assert!(!background.flags.is_wanted.load(Relaxed));
    }

    #[test]
    fn an_application_that_ends_its_injections_is_left_alone_for_a_tick() {
        let (mut background, domain) = (Background::default(), Lock::new(State::default(), true));
        background.request();
        background.put_off();
        for is_wanted in [true, false] {
            background.flags.step(&domain, NAPS[0]);
            assert_eq!(background.flags.is_wanted.load(Relaxed), is_wanted);
        }
    }
}
