//! Status codes, the thread's last message, and the guard around every entry point.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use memlane::{Error, ErrorKind, Result};

use crate::argument::c_string;

/// Zero for success, negative for an error, and positive for an outcome that is neither.
pub type memlane_status_t = i32;

/// Success.
pub const MEMLANE_OK: memlane_status_t = 0;
/// The request has not completed, or the worker has work to do.
pub const MEMLANE_PENDING: memlane_status_t = 1;
/// There is no such message or completion now.
pub const MEMLANE_EMPTY: memlane_status_t = 2;
/// An argument, handle, address or key is not valid.
pub const MEMLANE_ERROR_INVALID_ARGUMENT: memlane_status_t = -1;
/// A setting has a name or value that cannot be used.
pub const MEMLANE_ERROR_BAD_SETTING: memlane_status_t = -2;
/// This version, these lanes or this memory cannot do it.
pub const MEMLANE_ERROR_UNSUPPORTED: memlane_status_t = -3;
/// Memory ran out.
pub const MEMLANE_ERROR_NO_MEMORY: memlane_status_t = -4;
/// Another limit was reached.
pub const MEMLANE_ERROR_LIMIT: memlane_status_t = -5;
/// No lane reaches the peer.
pub const MEMLANE_ERROR_UNREACHABLE: memlane_status_t = -6;
/// The peer died, closed the connection, broke the protocol or could not do its part.
pub const MEMLANE_ERROR_PEER_FAILED: memlane_status_t = -7;
/// The request was cancelled, or its endpoint was closed.
pub const MEMLANE_ERROR_CANCELLED: memlane_status_t = -8;
/// The buffer was too short.
pub const MEMLANE_ERROR_TRUNCATED: memlane_status_t = -9;
/// A key does not allow this range, its memory was released, or a password is wrong.
pub const MEMLANE_ERROR_ACCESS: memlane_status_t = -10;
/// A device or its driver failed.
pub const MEMLANE_ERROR_DEVICE: memlane_status_t = -11;
/// A system call failed.
pub const MEMLANE_ERROR_SYSTEM: memlane_status_t = -12;
/// A wait ran out of time. What it waited for is still pending.
pub const MEMLANE_ERROR_TIMED_OUT: memlane_status_t = -13;
/// A plugin broke its contract.
pub const MEMLANE_ERROR_PLUGIN: memlane_status_t = -14;
/// A bug in Memlane. Destroy the worker.
pub const MEMLANE_ERROR_INTERNAL: memlane_status_t = -15;

const ERRORS: [(ErrorKind, memlane_status_t, &CStr); 14] = [
    (
        ErrorKind::InvalidArgument,
        MEMLANE_ERROR_INVALID_ARGUMENT,
        c"invalid argument",
    ),
    (
        ErrorKind::BadSetting,
        MEMLANE_ERROR_BAD_SETTING,
        c"bad setting",
    ),
    (
        ErrorKind::Unsupported,
        MEMLANE_ERROR_UNSUPPORTED,
        c"unsupported",
    ),
    (
        ErrorKind::NoMemory,
        MEMLANE_ERROR_NO_MEMORY,
        c"out of memory",
    ),
    (ErrorKind::Limit, MEMLANE_ERROR_LIMIT, c"limit reached"),
    (
        ErrorKind::Unreachable,
        MEMLANE_ERROR_UNREACHABLE,
        c"unreachable",
    ),
    (
        ErrorKind::PeerFailed,
        MEMLANE_ERROR_PEER_FAILED,
        c"peer failed",
    ),
    (ErrorKind::Cancelled, MEMLANE_ERROR_CANCELLED, c"cancelled"),
    (ErrorKind::Truncated, MEMLANE_ERROR_TRUNCATED, c"truncated"),
    (ErrorKind::Access, MEMLANE_ERROR_ACCESS, c"access denied"),
    (ErrorKind::Device, MEMLANE_ERROR_DEVICE, c"device error"),
    (ErrorKind::System, MEMLANE_ERROR_SYSTEM, c"system error"),
    (ErrorKind::TimedOut, MEMLANE_ERROR_TIMED_OUT, c"timed out"),
    (ErrorKind::Plugin, MEMLANE_ERROR_PLUGIN, c"plugin error"),
];

/// The room for a message that needs no allocation, with its terminator.
const SHORT: usize = 512;

thread_local! {
    /// Unlike the long one it has no destructor, whose registration would abort without memory.
    static SHORT_ERROR: Cell<[u8; SHORT]> = const { Cell::new([0; SHORT]) };
    static LONG_ERROR: RefCell<CString> = RefCell::default();
    static IS_LONG: Cell<bool> = const { Cell::new(false) };
}

/// The version of the library, such as "1.0.0".
#[unsafe(no_mangle)]
pub extern "C" fn memlane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// A few words for a status. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_status_name(status: memlane_status_t) -> *const c_char {
    let error = ERRORS.iter().find(|error| error.1 == status);
    let name = match status {
        MEMLANE_OK => c"success",
        MEMLANE_PENDING => c"pending",
        MEMLANE_EMPTY => c"empty",
        MEMLANE_ERROR_INTERNAL => c"internal error",
        _ => error.map_or(c"unknown status", |error| error.2),
    };
    name.as_ptr()
}

/// The cause of the last error that this thread was given, by a call or in a callback. It is
/// valid until the next such error, and never null.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_last_error() -> *const c_char {
    let long = || LONG_ERROR.try_with(|long| long.borrow().as_ptr()).ok();
    let long = IS_LONG.get().then(long).flatten();
    long.unwrap_or_else(|| SHORT_ERROR.with(Cell::as_ptr).cast())
}

fn remember(message: &str) {
    let (message, mut short) = (c_string(message), [0; SHORT]);
    let length = message.count_bytes().min(SHORT - 1);
    short[..length].copy_from_slice(&message.as_bytes()[..length]);
    SHORT_ERROR.set(short);
    // A thread that is ending keeps only the start.
    let keep = |long: &RefCell<CString>| long.replace(message.clone());
    IS_LONG.set(length < message.count_bytes() && LONG_ERROR.try_with(keep).is_ok());
}

/// The error's code. Its message becomes the thread's last.
#[cold]
pub fn report(error: &Error) -> memlane_status_t {
    remember(error.message());
    let known = ERRORS.iter().find(|known| known.0 == error.kind());
    known.map_or(MEMLANE_ERROR_INTERNAL, |known| known.1)
}

#[cold]
fn report_owned(error: Error) -> memlane_status_t {
    report(&error)
}

#[cold]
fn report_panic(panic: Box<dyn Any + Send>) -> memlane_status_t {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    remember(&format!("a bug in Memlane: {}", text.unwrap_or("a panic")));
    MEMLANE_ERROR_INTERNAL
}

/// Runs an entry point that has more than one way to succeed.
#[inline(always)]
pub fn guard_status(body: impl FnOnce() -> Result<memlane_status_t>) -> memlane_status_t {
    let body = AssertUnwindSafe(
        #[inline(always)]
        || body().unwrap_or_else(report_owned),
    );
    catch_unwind(body).unwrap_or_else(report_panic)
}

/// Runs an entry point. Neither an error nor a panic gets past this.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result<()>) -> memlane_status_t {
    guard_status(
        #[inline(always)]
        || body().map(|()| MEMLANE_OK),
    )
}

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
