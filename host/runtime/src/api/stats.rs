//! The `stats` setting: a context's counters are printed once, when it ends or the process does.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use crate::counters::Counters;

/// The counters that are still to be printed, each with the process that they belong to.
static DUE: Mutex<Vec<(u32, Weak<Counters>)>> = Mutex::new(Vec::new());

pub(super) struct Stats(Arc<Counters>);

impl Stats {
    pub(super) fn new(counters: &Arc<Counters>) -> Self {
        static AT_EXIT: Once = Once::new();
        extern "C" fn at_exit() {
            // In a forked child, a thread that no longer exists may hold the lock.
            if let Ok(mut due) = DUE.try_lock() {
                due.drain(..).for_each(print);
            }
        }
        // SAFETY: the function only prints, and cannot panic.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        DUE.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((std::process::id(), Arc::downgrade(counters)));
        Self(counters.clone())
    }
}

impl Drop for Stats {
    fn drop(&mut self) {
        let mut due = DUE.lock().unwrap_or_else(PoisonError::into_inner);
        due.extract_if(.., |(_, counters)| {
            counters.as_ptr() == Arc::as_ptr(&self.0)
        })
        .for_each(print);
    }
}

fn print((process, counters): (u32, Weak<Counters>)) {
    let Some(counters) = counters.upgrade().filter(|_| process == std::process::id()) else {
        return;
    };
    let counts = counters
        .snapshot()
        .into_iter()
        .filter(|&(_, value)| value != 0);
    let counts = Vec::from_iter(counts.map(|(name, value)| format!("{name}={value}")));
    crate::log::write("stats", &counts.join(" "));
}
