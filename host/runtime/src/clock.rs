//! The clock of housekeeping. The protocol is told the time.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Monotonic, good to a few milliseconds, and read without a system call.
#[inline]
pub(crate) fn coarse_now() -> Duration {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
