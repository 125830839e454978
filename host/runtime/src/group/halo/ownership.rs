//! Gets ownership of a send buffer's cache lines back from the neighbours that have read them, before
//! it is packed.
//!
//! Packing stalls on each such line, and a CPU's store queue holds only a few lines of dense stores.
//! With one store to each line, many misses overlap. A prefetch for writing does not do that on
//! every CPU.

use std::time::{Duration, Instant};

const LINE: usize = 64;
/// Below this, the store queue takes most of the buffer anyway.
const SHORTEST: usize = 4 << 10;
/// The clock is read once for this many bytes.
const STEP: usize = 16 << 10;
/// A step that is quicker than this, 2.5 ns a line, found no lines in other caches.
const UNSHARED: Duration = Duration::from_nanos(640);

/// It changes no byte, and stops where it no longer pays.
///
/// # Safety
/// The range is initialised host memory that nothing else uses meanwhile.
#[inline]
pub unsafe fn own_lines(start: *mut u8, length: usize) {
    if length < SHORTEST {
        return;
    }
    let mut before = Instant::now();
    for step in (0..length).step_by(STEP) {
        for offset in (step..length.min(step + STEP)).step_by(LINE) {
            // SAFETY: the caller's promise.
            unsafe {
                start
                    .add(offset)
                    .write_volatile(start.add(offset).read_volatile())
            };
        }
        let now = Instant::now();
        if now - std::mem::replace(&mut before, now) < UNSHARED {
            break;
        }
    }
}
