//! Making workers, and making them progress, wait and wake.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;

use memlane::{Error, ErrorKind, Worker};

use crate::access::{Caller, access, enter_any, memlane_worker_t, unshared};
use crate::argument::{growable, input, known_flags, required, timeout};
use crate::context::memlane_context_t;
use crate::handle;
use crate::keys::Keys;
use crate::status::{MEMLANE_OK, MEMLANE_PENDING, guard, guard_status, invalid, memlane_status_t};

/// Worker flag: any number of threads may use it at once.
pub const MEMLANE_WORKER_THREAD_SAFE: u64 = 1;
/// Worker flag: a thread makes progress and runs callbacks. It implies MEMLANE_WORKER_THREAD_SAFE.
pub const MEMLANE_WORKER_PROGRESS_THREAD: u64 = 2;

/// For memlane_worker_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_worker_params_t {
    pub size: u64,
    /// MEMLANE_WORKER_* flags.
    pub flags: u64,
}
growable!(memlane_worker_params_t);

/// Whether a wait is over. It runs like a callback, many times.
pub type memlane_condition_t =
    Option<unsafe extern "C" fn(worker: *mut memlane_worker_t, argument: *mut c_void) -> bool>;

/// Makes a worker, with every lane that the settings allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_worker_create(
    context: *mut memlane_context_t,
    params: *const memlane_worker_params_t,
    worker: Option<&mut *mut memlane_worker_t>,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the header's rules for structs.
        let (flags, out) = (
            unsafe { input(params, "params") }?.flags,
            required(worker, "worker")?,
        );
        known_flags(
            flags,
            MEMLANE_WORKER_THREAD_SAFE | MEMLANE_WORKER_PROGRESS_THREAD,
        )?;
        let context = handle::get(context)?;
        *out = handle::insert(memlane_worker_t::new(
            context.context.worker()?,
            Keys::new(&context.keys),
            flags & MEMLANE_WORKER_THREAD_SAFE != 0,
            flags & MEMLANE_WORKER_PROGRESS_THREAD != 0,
        )?)?;
        Ok(())
    })
}

/// Ends a worker and everything that it made. Pending requests are abandoned without their
/// callbacks, and nothing touches their buffers afterwards. Sends that had completed still arrive.
/// If other workers use one of its memory handles, release that first, or keep the memory valid until
/// they are destroyed too.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_destroy(worker: *mut memlane_worker_t) -> memlane_status_t {
    guard(
        || match handle::find(worker).is_some_and(memlane_worker_t::is_calling_back) {
            true => Err(invalid("a worker cannot be destroyed in its own callback")),
            false => handle::destroy(worker),
        },
    )
}

/// The bytes that peers need to reach the worker, valid while it lives. Whoever has them can
/// connect, so treat them as a secret.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_address(
    worker: *mut memlane_worker_t,
    address: Option<&mut *const c_void>,
    length: Option<&mut usize>,
) -> memlane_status_t {
    guard(|| {
        let (address, length) = (required(address, "address")?, required(length, "length")?);
        let bytes = handle::get(worker)?.address.as_bytes();
        (*address, *length) = (bytes.as_ptr().cast(), bytes.len());
        Ok(())
    })
}

/// Does the work that is due, without blocking, and runs callbacks. Returns how many things
/// happened, or a negative status.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_progress(worker: *mut memlane_worker_t) -> c_int {
    let status = |count| Ok(count as c_int & c_int::MAX);
    match unshared(worker) {
        Some(mut worker) => guard_status(
            #[inline(always)]
            || status(worker.progress_inline()),
        ),
        None => enter_any(worker, move |worker, _| status(worker.progress())),
    }
}

/// Makes progress until `condition` holds. The wait spins, yields and then sleeps, so the
/// condition must depend only on the worker and its callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_worker_wait_until(
    worker: *mut memlane_worker_t,
    condition: memlane_condition_t,
    argument: *mut c_void,
    timeout_ns: i64,
) -> memlane_status_t {
    guard(|| {
        let (condition, caller) = (required(condition, "condition")?, Caller::<true>(worker));
        // SAFETY: the application's own function and argument.
        let holds = |_: &mut Worker| caller.run(|worker| unsafe { condition(worker, argument) });
        let held = handle::get(worker)?.wait_until(timeout(timeout_ns), holds);
        held.then_some(())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, "the condition did not hold in time"))
    })
}

/// Makes progress until something happens or memlane_worker_wake() is called. Thread-safe workers
/// refuse it, since another thread may see the event first; use memlane_worker_wait_until().
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_wait(
    worker: *mut memlane_worker_t,
    timeout_ns: i64,
) -> memlane_status_t {
    guard(|| {
        if handle::get(worker)?.is_thread_safe() {
            let message =
                "a thread-safe worker cannot wait for just anything; use memlane_worker_wait_until";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let happened = access(worker)?
            .worker()
            .wait_for_activity(timeout(timeout_ns));
        happened
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, "nothing happened in time"))
    })
}

/// Ends the present or next memlane_worker_wait(), and makes the wake-up descriptor readable. Any
/// thread may call it on any live worker, even in a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_wake(worker: *mut memlane_worker_t) -> memlane_status_t {
    guard(|| handle::get(worker).map(|worker| worker.waker.wake()))
}

/// A descriptor for poll() or epoll. After memlane_worker_arm() has succeeded, it becomes readable
/// when there is work; it may also do so when there is none. Never read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_wakeup_fd(
    worker: *mut memlane_worker_t,
    fd: Option<&mut c_int>,
) -> memlane_status_t {
    guard(|| {
        *required(fd, "fd")? = access(worker)?.worker().wakeup_fd().as_raw_fd();
        Ok(())
    })
}

/// Prepares to sleep on the wake-up descriptor. On MEMLANE_PENDING there is work: make progress,
/// look at your requests, and try again. Any other call on the worker undoes it.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_worker_arm(worker: *mut memlane_worker_t) -> memlane_status_t {
    guard_status(|| {
        Ok(if access(worker)?.worker().arm() {
            MEMLANE_OK
        } else {
            MEMLANE_PENDING
        })
    })
}
