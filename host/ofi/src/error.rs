//! libfabric's error codes, and the guard that keeps panics on this side.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use memlane::{Error, ErrorKind};

use crate::sys::*;

/// A positive `FI_E…` value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Code(pub i32);

pub type Result<T> = std::result::Result<T, Code>;

/// A code has no room for the cause, and MPIs print nothing else, so this logs it.
impl From<Error> for Code {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Cancelled => return Self(FI_ECANCELED),
            ErrorKind::Truncated => return Self(FI_ETRUNC),
            ErrorKind::InvalidArgument | ErrorKind::BadSetting => FI_EINVAL,
            ErrorKind::Unsupported => FI_EOPNOTSUPP,
            ErrorKind::NoMemory => FI_ENOMEM,
            ErrorKind::Limit => FI_ENOSPC,
            ErrorKind::Unreachable => FI_EHOSTUNREACH,
            ErrorKind::PeerFailed => FI_ECONNRESET,
            ErrorKind::Access => FI_EACCES,
            ErrorKind::TimedOut => FI_ETIMEDOUT,
            _ => FI_EIO,
        };
        // One dead peer fails many requests.
        static LAST: Mutex<Option<Error>> = Mutex::new(None);
        let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
        if last.as_ref().map(Error::message) != Some(error.message()) {
            last.insert(error).log_warning();
        }
        Self(code)
    }
}

#[inline]
pub fn require(condition: bool, code: i32) -> Result<()> {
    if condition { Ok(()) } else { Err(Code(code)) }
}

/// Refuses any flag that is not in `known`.
#[inline]
pub fn only(flags: u64, known: u64) -> Result<()> {
    require(flags & !known == 0, FI_EBADFLAGS)
}

/// What a pointer from the application points to, unless it is null.
///
/// # Safety
/// It is null, or valid during `'a`.
#[inline]
pub unsafe fn given<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(Code(FI_EINVAL))
}

/// The same for a place that the call fills in.
///
/// # Safety
/// It is null, or valid and not otherwise used during `'a`.
pub unsafe fn place<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or(Code(FI_EINVAL))
}

/// Runs the body of an entry that returns a count or a negative code.
#[inline]
pub fn count(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(Code(code))) => -code as isize,
        Err(payload) => {
            // Dropping it could panic again.
            let _ = std::mem::ManuallyDrop::new(payload);
            -FI_EOTHER as isize
        }
    }
}

/// Runs the body of an entry that returns zero or a negative code, as an `int` or an `ssize_t`.
#[inline]
pub fn status(body: impl FnOnce() -> Result<()>) -> isize {
    count(|| body().map(|()| 0))
}
