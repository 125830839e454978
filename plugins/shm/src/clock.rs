//! The clock of the large-message path, where the standard library's checked arithmetic shows.

use rustix::time::{ClockId, clock_gettime};

/// A moment on the monotonic clock, or a span of it.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1000;

#[inline]
pub fn now() -> Nanos {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
