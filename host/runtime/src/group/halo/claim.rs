//! Takes a send buffer's cache lines back from the neighbours that have read them, before it is packed.
//!
//! Packing stalls on each such line, and a CPU's store queue holds only a few lines of dense stores.
//! With one store to each line, many are taken back at once. A prefetch for writing does not do that
//! on every CPU.
//!
//! Intel CPUs overwrite a whole line without fetching it, so those stores only add the fetch. They
//! heed the prefetch, though, and it pays as soon as the neighbours have let go of a buffer, provided
//! that all of it then stays in the first-level cache.

use std::time::{Duration, Instant};

const LINE: usize = 64;
/// Below this, the store queue takes most of the buffer anyway.
const SHORTEST: usize = 4 << 10;
/// The clock is read once for this many bytes.
const STEP: usize = 16 << 10;
/// A step that is quicker than this, 2.5 ns a line, found no lines in other caches.
const UNSHARED: Duration = Duration::from_nanos(640);
/// The buffers that are prefetched.
const FEW_LINES: usize = 4 * LINE;
const FIRST_LEVEL: usize = 40 << 10;

/// How much of a send buffer is claimed in either way.
#[derive(Clone, Copy)]
pub struct Claims {
    stored: usize,
    prefetched: usize,
}

impl Claims {
    pub fn up_to(size: usize) -> Self {
        let (stored, prefetched) = if is_intel() {
            (0, size.min(FIRST_LEVEL))
        } else {
            (size, 0)
        };
        Self { stored, prefetched }
    }

    /// For the next round's buffer, when every neighbour has started this one.
    #[inline]
    pub fn after_wait(self, start: u64, length: usize) {
        if (FEW_LINES..=self.prefetched).contains(&length) {
            (0..length as u64)
                .step_by(LINE)
                .for_each(|offset| prefetch_to_write(start + offset));
        }
    }

    /// # Safety
    /// The range is initialised host memory that nothing else uses meanwhile.
    #[inline]
    pub unsafe fn before_packing(self, start: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe { store_to_lines(start, length.min(self.stored)) }
    }
}

fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 CPU has this leaf.
    return unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[inline(always)]
fn prefetch_to_write(address: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a hint, which those that lack it ignore.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    let _ = address;
}

/// It changes no byte, and stops where it no longer pays.
///
/// # Safety
/// As for `before_packing`.
#[inline]
unsafe fn store_to_lines(start: *mut u8, length: usize) {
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
