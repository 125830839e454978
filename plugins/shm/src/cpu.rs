//! Hints to the CPU's caches, and which kind of CPU it is.

use std::sync::LazyLock;

/// Intel's heed a prefetch for writing, and have large private caches behind a slow shared one.
#[inline(always)]
pub fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        #[allow(unused_unsafe, reason = "older compilers need it")]
        static IS_INTEL: LazyLock<bool> =
            // SAFETY: every x86-64 CPU has this leaf.
            LazyLock::new(|| unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Genu");
        *IS_INTEL
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The bytes in a core's second-level cache, or zero if that is not known.
pub fn second_level() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: it only reads.
        let bytes = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
        bytes.try_into().unwrap_or(0)
    });
    *BYTES
}

/// Starts the cache miss of a load that is soon to come.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a hint, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}
