//! UCX's status codes, and the guard that keeps panics on this side.

use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use memlane::{Error, ErrorKind};

use crate::sys::*;

/// `ucs_status_t`, which has one byte.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status(pub i8);

pub type Result<T, E = Status> = std::result::Result<T, E>;

/// A status as a whole word. Beside one byte, a larger result's fields are copied in pieces that stall.
#[derive(Clone, Copy)]
pub struct WideStatus(isize);

impl From<Status> for WideStatus {
    #[inline]
    fn from(status: Status) -> Self {
        Self(status.0.into())
    }
}

impl From<WideStatus> for Status {
    #[inline]
    fn from(status: WideStatus) -> Self {
        Self(status.0 as i8)
    }
}

impl Status {
    pub const OK: Self = Self(UCS_OK);
    pub const IN_PROGRESS: Self = Self(UCS_INPROGRESS);
    pub const CANCELLED: Self = Self(UCS_ERR_CANCELED);

    /// The code alone, for an error that is no news.
    pub fn of(error: &Error) -> Self {
        Self(match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::BadSetting => UCS_ERR_INVALID_PARAM,
            ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
            ErrorKind::NoMemory => UCS_ERR_NO_MEMORY,
            ErrorKind::Limit => UCS_ERR_EXCEEDS_LIMIT,
            ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
            ErrorKind::PeerFailed => UCS_ERR_CONNECTION_RESET,
            ErrorKind::Cancelled => UCS_ERR_CANCELED,
            ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
            ErrorKind::Access => UCS_ERR_INVALID_ADDR,
            ErrorKind::TimedOut => UCS_ERR_TIMED_OUT,
            _ => UCS_ERR_IO_ERROR,
        })
    }
}

/// A code has no room for the cause, and clients print nothing else, so this logs it.
impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        let status = Self::of(&error);
        if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Truncated) {
            return status;
        }
        // One dead peer fails many requests. A fork may have left the lock taken.
        static LAST: Mutex<String> = Mutex::new(String::new());
        match LAST.try_lock() {
            Ok(last) if *last == error.message() => return status,
            Ok(mut last) => error.message().clone_into(&mut last),
            Err(_) => {}
        }
        error.log_warning();
        status
    }
}

#[cold]
pub fn invalid(why: &str) -> Status {
    Error::new(ErrorKind::InvalidArgument, why).into()
}

#[cold]
pub fn unsupported(what: &str) -> Status {
    let message = format!("{what} is not supported by Memlane's libucp");
    Error::new(ErrorKind::Unsupported, message).into()
}

/// `ucs_status_ptr_t`: a status, or the address of a request or of data.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct StatusPtr(pub *mut u8);

impl StatusPtr {
    pub const DONE: Self = Self(std::ptr::null_mut());
}

/// What an entry returns.
pub trait Answer {
    fn from_status(status: Status) -> Self;
}

impl Answer for Status {
    fn from_status(status: Status) -> Self {
        status
    }
}

impl Answer for StatusPtr {
    #[inline]
    fn from_status(status: Status) -> Self {
        Self(status.0 as isize as *mut u8)
    }
}

impl Answer for isize {
    fn from_status(status: Status) -> Self {
        status.0.into()
    }
}

/// Counts, message handles and nothing at all have no way to tell a failure.
macro_rules! silent {
    ($($type:ty),*) => {$(
        impl Answer for $type {
            fn from_status(_: Status) -> Self {
                Default::default()
            }
        }
    )*};
}
silent!((), u32, u64);

/// Runs the body of an entry.
#[inline(always)]
pub fn guard<T: Answer>(body: impl FnOnce() -> Result<T>) -> T {
    // A `Result` would leave `catch_unwind` through memory, by a load that is wider than its store.
    // That waits for every earlier store, and so for a send's cache miss in the peer's ring.
    let body = AssertUnwindSafe(
        #[inline(always)]
        || body().unwrap_or_else(T::from_status),
    );
    match catch_unwind(body) {
        Ok(answer) => answer,
        Err(payload) => {
            // Dropping it could panic again.
            std::mem::forget(payload);
            T::from_status(Status(UCS_ERR_IO_ERROR))
        }
    }
}

/// The same for one that returns only a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> Status {
    guard(|| body().map(|()| Status::OK))
}

/// A client that names only `libucp.so.0` finds this function of `libucs` through it.
#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    // SAFETY: it is a look-up, and the function has had this type in every release.
    let real: Option<extern "C" fn(i32) -> *const c_char> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ucs_status_string".as_ptr())) };
    let text: &CStr = match status.0 {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"In progress",
        UCS_ERR_NO_RESOURCE => c"It cannot be done at once",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Unreachable",
        UCS_ERR_INVALID_ADDR => c"Invalid address",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_BUSY => c"Busy",
        UCS_ERR_CANCELED => c"Request canceled",
        UCS_ERR_TIMED_OUT => c"Timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"A limit was reached",
        UCS_ERR_UNSUPPORTED => c"Not supported",
        UCS_ERR_REJECTED => c"Rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"Not connected",
        UCS_ERR_CONNECTION_RESET => c"Connection reset by the peer",
        _ => c"Failure",
    };
    real.map_or(text.as_ptr(), |real| real(status.0.into()))
}
