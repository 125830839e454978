//! Requests, and the four ways to take their results.

use std::ffi::c_void;

use memlane::{Completion, Endpoint, Error, ErrorKind, Request, Result, Worker};

use crate::access::{Access, Caller, access, enter, memlane_worker_t, unshared};
use crate::argument::{Argument, Growable, Output, growable, required, timeout};
use crate::endpoint::memlane_endpoint_t;
use crate::handle::{self, numbered};
use crate::status::{
    MEMLANE_EMPTY, MEMLANE_OK, MEMLANE_PENDING, guard, guard_status, memlane_status_t, report,
};

/// An operation whose result has not been taken yet. Never zero.
pub type memlane_request_t = u64;

/// The request of an operation that succeeded within its call and has nothing to tell. It may be
/// ignored, or treated like any other.
#[allow(
    dead_code,
    reason = "it is for C, and is the number of `Request::done`"
)]
pub const MEMLANE_REQUEST_DONE: memlane_request_t = 1;

/// Completion flag: the message carried `immediate`.
pub const MEMLANE_COMPLETION_IMMEDIATE: u32 = 1;

/// The result of a request, or the description of a message. Fields that do not apply are zero.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_completion_t {
    pub size: u64,
    /// The operation's own status.
    pub status: memlane_status_t,
    /// MEMLANE_COMPLETION_* flags.
    pub flags: u32,
    /// The length of the message as it was sent, also if it was truncated.
    pub length: usize,
    /// The message's whole tag.
    pub tag: u64,
    /// Who sent it.
    pub source: memlane_endpoint_t,
    /// The immediate data that it carried.
    pub immediate: u64,
    /// The old value of an atomic that fetches.
    pub value: u64,
    /// What was given to memlane_request_enqueue() or memlane_request_on_complete().
    pub argument: *mut c_void,
}
growable!(memlane_completion_t);

/// Takes a request's result.
pub type memlane_completion_callback_t = Option<
    unsafe extern "C" fn(
        worker: *mut memlane_worker_t,
        completion: *const memlane_completion_t,
        argument: *mut c_void,
    ),
>;

impl memlane_completion_t {
    #[inline(always)]
    pub fn new(completion: &Completion) -> Self {
        Self {
            flags: if completion.immediate.is_some() {
                MEMLANE_COMPLETION_IMMEDIATE
            } else {
                0
            },
            length: completion.length,
            tag: completion.tag,
            source: completion.source.map_or(0, Endpoint::to_raw),
            immediate: completion.immediate.unwrap_or(0),
            value: completion.value,
            ..Self::EMPTY
        }
    }

    /// An error's message becomes the thread's last.
    #[inline(always)]
    fn of(result: Result<Completion>) -> Self {
        match result {
            Ok(completion) => Self::new(&completion),
            Err(error) => Self::failed(error),
        }
    }

    #[cold]
    fn failed(error: Error) -> Self {
        Self {
            status: report(&error),
            ..error.completion().map_or(Self::EMPTY, Self::new)
        }
    }
}

#[inline(always)]
fn request_of(request: memlane_request_t) -> Result<Request> {
    numbered(request, Request::from_raw, "request")
}

/// Runs an entry point that starts an operation.
#[inline(always)]
pub fn start(
    worker: *mut memlane_worker_t,
    request: Option<&mut memlane_request_t>,
    operation: impl FnOnce(&mut Access<'_>) -> Result<Request>,
) -> memlane_status_t {
    guard(|| {
        // It is written under the lock, so that no callback runs before the caller has it.
        let (out, mut access) = (required(request, "request")?, access(worker)?);
        operation(&mut access).map(|request| *out = request.to_raw())
    })
}

/// The same as a body for `enter!`, which holds the lock.
#[inline(always)]
pub fn started(
    request: Option<&mut memlane_request_t>,
    operation: impl FnOnce() -> Result<Request>,
) -> Result<memlane_status_t> {
    let out = required(request, "request")?;
    *out = operation()?.to_raw();
    Ok(MEMLANE_OK)
}

/// What hands a result to the application's callback.
#[inline(always)]
pub fn calling_back<const MARKS: bool>(
    caller: Caller<MARKS>,
    callback: memlane_completion_callback_t,
    argument: *mut c_void,
) -> Result<impl FnOnce(&mut Worker, Result<Completion>) + Send + 'static> {
    type Function =
        unsafe extern "C" fn(*mut memlane_worker_t, *const memlane_completion_t, *mut c_void);
    let (callback, argument) = (required(callback, "callback")?, Argument(argument));
    /// It takes scalars and cannot unwind, so that the closure needs no registers saved for it.
    #[cold]
    #[inline(never)]
    #[allow(improper_ctypes_definitions, reason = "only Rust calls it")]
    extern "C" fn fail<const MARKS: bool>(
        caller: Caller<MARKS>,
        to: Function,
        argument: Argument,
        error: Error,
    ) {
        let mut completion = memlane_completion_t::EMPTY;
        completion.status = guard_status(|| {
            completion = memlane_completion_t::failed(error);
            Ok(completion.status)
        });
        call(caller, to, argument, completion);
    }
    #[inline(always)]
    fn call<const MARKS: bool>(
        caller: Caller<MARKS>,
        to: Function,
        Argument(argument): Argument,
        completion: memlane_completion_t,
    ) {
        let completion = memlane_completion_t {
            argument,
            ..completion
        };
        // SAFETY: the application's own function and argument.
        caller.run(|worker| unsafe { to(worker, &completion, argument) });
    }
    Ok(
        #[inline(always)]
        move |_: &mut Worker, result: Result<Completion>| match result {
            Ok(done) => call(caller, callback, argument, memlane_completion_t::new(&done)),
            Err(error) => fail(caller, callback, argument, error),
        },
    )
}

#[inline(always)]
fn hand_over(
    result: Result<Completion>,
    output: Output<memlane_completion_t>,
) -> Result<memlane_status_t> {
    match result {
        Ok(done) => output.write(|| memlane_completion_t::new(&done)),
        Err(error) => return Ok(hand_over_error(error, output)),
    }
    Ok(MEMLANE_OK)
}

#[cold]
fn hand_over_error(error: Error, output: Output<memlane_completion_t>) -> memlane_status_t {
    let completion = memlane_completion_t::failed(error);
    output.write(|| completion);
    completion.status
}

/// Returns MEMLANE_PENDING, or else the operation's status, which ends the request. `completion`
/// may be null. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_request_test(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    if completion.is_null()
        && let Some(mut worker) = unshared(worker)
        && let Some(request) = Request::from_raw(request)
    {
        return match worker.test(request) {
            Some(Ok(_)) => MEMLANE_OK,
            Some(Err(error)) => guard_error(error),
            None => MEMLANE_PENDING,
        };
    }
    // SAFETY: the caller's promise.
    unsafe { test_in_general(worker, request, completion) }
}

/// `extern "C"` cannot unwind, so its caller jumps here and needs no stack frame.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn guard_error(error: Error) -> memlane_status_t {
    guard(|| Err(error))
}

/// # Safety
/// The header's rules for structs.
#[inline(never)]
unsafe extern "C" fn test_in_general(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    enter!(worker, usual: true, |worker, _| {
        // SAFETY: the caller's promise.
        let output = unsafe { Output::optional(completion, "completion") }?;
        match worker.test(request_of(request)?) {
            Some(result) => hand_over(result, output),
            None => Ok(MEMLANE_PENDING),
        }
    })
}

/// Makes progress until the request completes, and returns the operation's status. That ends the
/// request, unless it is MEMLANE_ERROR_TIMED_OUT. `completion` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_request_wait(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    timeout_ns: i64,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    guard_status(|| {
        // SAFETY: the header's rules for structs.
        let output = unsafe { Output::optional(completion, "completion") }?;
        let result = match (unshared(worker), timeout(timeout_ns)) {
            (Some(mut worker), None) => worker.wait(request_of(request)?),
            (_, timeout) => handle::get(worker)?.wait(request_of(request)?, timeout),
        };
        hand_over(result, output)
    })
}

/// Whether the operation may still use its buffer. It leaves the result where it is.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_request_is_pending(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    is_pending: Option<&mut bool>,
) -> memlane_status_t {
    guard(|| {
        *required(is_pending, "is_pending")? =
            access(worker)?.worker().is_pending(request_of(request)?);
        Ok(())
    })
}

/// Hands the result to `callback` during progress, also if the request has completed already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_request_on_complete(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    callback: memlane_completion_callback_t,
    argument: *mut c_void,
) -> memlane_status_t {
    enter!(worker, usual: true, |worker, caller| {
        let callback = calling_back(caller, callback, argument)?;
        worker.on_complete(request_of(request)?, callback)?;
        Ok(MEMLANE_OK)
    })
}

/// Hands the result to the worker's completion queue, together with `argument`.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_request_enqueue(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    argument: *mut c_void,
) -> memlane_status_t {
    guard(|| {
        access(worker)?
            .worker()
            .queue_completion(request_of(request)?, argument as u64)
    })
}

/// Lets the operation run on, and drops its result. Its buffer stays in use until it ends.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_request_detach(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
) -> memlane_status_t {
    guard(|| access(worker)?.worker().detach(request_of(request)?))
}

/// Withdraws a receive that has not matched or a send that has not left; it then completes with
/// MEMLANE_ERROR_CANCELLED. Anything else takes its normal course. Either way, the result is still
/// to be taken. `cancelled` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_request_cancel(
    worker: *mut memlane_worker_t,
    request: memlane_request_t,
    cancelled: Option<&mut bool>,
) -> memlane_status_t {
    guard(|| {
        *cancelled.unwrap_or(&mut false) = access(worker)?.worker().cancel(request_of(request)?)?;
        Ok(())
    })
}

fn write_queued(
    (argument, result): (u64, Result<Completion>),
    output: Output<memlane_completion_t>,
) -> memlane_status_t {
    output.write(|| memlane_completion_t {
        argument: argument as *mut c_void,
        ..memlane_completion_t::of(result)
    });
    MEMLANE_OK
}

/// Takes the oldest result in the completion queue, or returns MEMLANE_EMPTY. The operation's
/// status is in `completion`. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_queue_poll(
    worker: *mut memlane_worker_t,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    guard_status(|| {
        // SAFETY: the header's rules for structs.
        let output = unsafe { Output::required(completion, "completion") }?;
        let queued = access(worker)?.worker().next_completion();
        Ok(queued.map_or(MEMLANE_EMPTY, |queued| write_queued(queued, output)))
    })
}

/// Like memlane_queue_poll(), but makes progress until there is a result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_queue_wait(
    worker: *mut memlane_worker_t,
    timeout_ns: i64,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    guard_status(|| {
        // SAFETY: the header's rules for structs.
        let (output, mut queued) = (unsafe { Output::required(completion, "completion") }?, None);
        handle::get(worker)?.wait_until(timeout(timeout_ns), |worker: &mut Worker| {
            queued = worker.next_completion();
            queued.is_some()
        });
        let queued = queued
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, "the completion queue stayed empty"))?;
        Ok(write_queued(queued, output))
    })
}
