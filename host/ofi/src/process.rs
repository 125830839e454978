//! The open domains of the process, and its exit, which must not lose their injected transfers.
//!
//! The exit handler is registered when a transfer first outlasts its call. Handlers run newest first,
//! so it precedes those of the lanes and drivers that are open by then.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::domain::{Domain, State};
use crate::error::status;
use crate::injection::Drain;
use crate::lock::{Guard, lock_within};
use crate::object::NAP;

/// How long an exit waits for a lock. A signal handler may exit from within the call that holds it.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// How long an exit that reports a failure waits while nothing leaves. Peers may be waiting for
/// something else from this process, until its end makes the launcher stop the job.
const FAILURE_PATIENCE: Duration = Duration::from_secs(2);

static DOMAINS: Mutex<Vec<Open>> = Mutex::new(Vec::new());
/// It guards no data.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// The thread that runs the exit handlers, or zero. The domains' locks order it.
static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

struct Open(NonNull<Domain>);

// SAFETY: it acts as a shared reference, and any thread may make a control call.
unsafe impl Send for Open {}

impl Open {
    /// `None` if it is a parent's, or stays in use for longer than `patience`.
    fn enter(&self, patience: Duration) -> Option<Guard<'_, State>> {
        // SAFETY: a domain leaves the list before it is freed.
        let domain = unsafe { self.0.as_ref() };
        (!domain.is_inherited()).then(|| domain.state.for_control_within(patience))?
    }
}

fn domains() -> MutexGuard<'static, Vec<Open>> {
    DOMAINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// The domain stays where it is until `remove`.
pub unsafe fn add(domain: &Domain) {
    domains().push(Open(domain.into()));
}

pub fn remove(domain: &Domain) {
    domains().retain(|open| open.0 != domain.into());
}

/// Drives the domains that nobody is in. A close may wait for a peer that its own thread drives.
pub fn progress_others(own: &Domain) -> usize {
    let Some(domains) = lock_within(&DOMAINS, Duration::ZERO) else {
        return 0;
    };
    let others = domains.iter().filter(|open| open.0 != own.into());
    others
        .filter_map(|open| Some(open.enter(Duration::ZERO)?.progress()))
        .sum()
}

pub fn is_exiting() -> bool {
    EXITING_THREAD.load(Relaxed) != 0
}

fn this_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Has the exit wait for injected transfers.
#[inline]
pub fn watch_exit() {
    // A later exit handler's injections get another turn. Another thread's might never end.
    if !IS_WATCHING.load(Relaxed)
        && [0, this_thread()].contains(&EXITING_THREAD.load(Relaxed))
        && !IS_WATCHING.swap(true, Relaxed)
        // SAFETY: this library is never unloaded, and no panic leaves the handler.
        && unsafe { on_exit(at_exit, std::ptr::null_mut()) } != 0
    {
        IS_WATCHING.store(false, Relaxed);
    }
}

extern "C" fn at_exit(code: c_int, _: *mut c_void) {
    status(|| {
        EXITING_THREAD.store(this_thread(), Relaxed);
        if let Some(domains) = lock_within(&DOMAINS, LOCK_PATIENCE) {
            // Holding them all ends the progress threads' turns, and lets no injection be added.
            let states = domains.iter().filter_map(|open| open.enter(LOCK_PATIENCE));
            drain(&mut states.collect::<Vec<_>>(), code != 0);
        }
        IS_WATCHING.store(false, Relaxed);
        Ok(())
    });
}

fn drain(states: &mut [Guard<'_, State>], is_failure: bool) {
    let mut drain = Drain::default();
    loop {
        let endpoints = states.iter_mut().flat_map(|state| &mut state.endpoints);
        if drain.is_over(endpoints.map(|(_, endpoint)| &mut **endpoint))
            || is_failure && drain.gives_up_after(FAILURE_PATIENCE)
        {
            return;
        }
        if states
            .iter_mut()
            .map(|state| state.progress())
            .sum::<usize>()
            == 0
        {
            std::thread::sleep(NAP);
        }
    }
}
