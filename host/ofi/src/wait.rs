//! Giving the core away: in calls that block, and when the application polls in vain.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::domain::State;
use crate::error::{Result, require};
use crate::lock::Guard;
use crate::object::Object;
use crate::sys::*;

/// MPIs spin. Where two ranks share a core, each message would then cost a time slice.
const POLLS_PER_YIELD: u32 = 1024;
/// How long a blocking call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// What another thread does to the domain wakes no sleeper, so a sleep is no longer than this.
const NAP_MS: i32 = 2;

/// Refuses the wait objects that the application would wait on by itself.
pub fn check_kind(wait_obj: i32) -> Result<()> {
    require(
        [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&wait_obj),
        FI_ENOSYS,
    )
}

/// A negative time means no limit.
pub fn limit(milliseconds: i32) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// Lets go of the domain after a poll.
#[inline]
pub fn after_poll(mut state: Guard<'_, State>, is_active: bool) {
    let idle = &mut state.resources.idle_polls;
    *idle = if is_active { 0 } else { *idle + 1 };
    if *idle == POLLS_PER_YIELD {
        *idle = 0;
        drop(state);
        std::thread::yield_now();
    } else if !is_active {
        // Without a pause, polls run ahead and are thrown away when the ring's line changes. With only one,
        // they often take that line back from a peer that is about to write it.
        std::hint::spin_loop();
        std::hint::spin_loop();
    }
}

/// Calls `poll` until it has an outcome, or the time is up. It also says whether anything happened.
/// Other threads can use the domain in between.
///
/// # Safety
/// The application keeps to the threading model that it asked for.
pub unsafe fn until<F, T>(
    object: &Object<F>,
    milliseconds: i32,
    mut poll: impl FnMut(&mut State) -> (Option<T>, bool),
) -> Option<T> {
    let started = Instant::now();
    let mut last_activity = started;
    loop {
        // SAFETY: the caller's promise.
        let mut state = unsafe { object.data() };
        let ((outcome, is_active), now) = (poll(&mut state), Instant::now());
        if outcome.is_some() || limit(milliseconds).is_some_and(|limit| now - started >= limit) {
            return outcome;
        }
        if is_active {
            last_activity = now;
        }
        if now - last_activity < SPIN {
            continue;
        }
        let workers = state
            .endpoints
            .iter_mut()
            .map(|(_, endpoint)| &mut endpoint.worker);
        let armed = workers.map(|worker| worker.arm().then(|| worker.wakeup_fd().as_raw_fd()));
        let watch = |fd: Option<i32>| {
            fd.map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            })
        };
        let watched: Option<Vec<_>> = armed.map(watch).collect();
        drop(state);
        if let Some(mut watched) = watched {
            // SAFETY: the array has this length. A descriptor that is closed meanwhile is harmless.
            unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, NAP_MS) };
        }
    }
}
