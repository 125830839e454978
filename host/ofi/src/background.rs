//! A domain's progress thread, which sends off injected messages while the application is elsewhere.
//!
//! The first message that cannot leave within its call starts it. It enters the domain as a control
//! call would, a tick after the last such message, and is parked while none waits.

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
    /// With the process that has it.
    thread: Option<(JoinHandle<()>, u32)>,
}

/// The domain's lock and `unpark` order them.
#[derive(Default)]
struct Flags {
    is_wanted: AtomicBool,
    /// The application has injected since the last tick.
    is_fresh: AtomicBool,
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
        if let Some((thread, _)) = &self.thread {
            thread.thread().unpark();
        } else if let Some(domain) = self.domain {
            let flags = self.flags.clone();
            // Without the thread, the messages leave during the application's next calls.
            let thread = crate::thread::spawn("memlane-inject", move || flags.serve(domain));
            self.thread = thread.ok().map(|thread| (thread, std::process::id()));
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process == std::process::id() => {
                self.flags.is_stopping.store(true, Relaxed);
                thread.thread().unpark();
                let _ = thread.join();
            }
            // A forked child has no such thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Flags {
    fn serve(&self, domain: Served) {
        // SAFETY: the domain outlives its `Background`, which joins this thread.
        let (domain, mut nap) = (unsafe { domain.0.as_ref() }, NAPS[0]);
        while !self.is_stopping.load(Relaxed) {
            if self.is_fresh.swap(false, Relaxed) {
                // Unlike parking, this spares each injection a system call.
                thread::sleep(TICK);
                nap = NAPS[0];
            } else if self.is_wanted.load(Relaxed) {
                let has_moved = self.take_turn(&mut domain.for_control());
                nap = if has_moved {
                    NAPS[0]
                } else {
                    NAPS[1].min(2 * nap)
                };
                thread::park_timeout(nap);
            } else {
                thread::park();
            }
        }
    }

    /// Whether anything happened.
    fn take_turn(&self, state: &mut State) -> bool {
        let is_due = |state: &State| {
            state
                .endpoints
                .iter()
                .any(|(_, endpoint)| endpoint.injections.total > 0)
        };
        let polls = (0..POLLS_PER_TURN).take_while(|_| is_due(state) && state.progress() > 0);
        let has_moved = polls.count() > 0;
        self.is_wanted.store(is_due(state), Relaxed);
        has_moved
    }
}
