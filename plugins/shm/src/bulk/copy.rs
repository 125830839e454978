//! The copies into and out of slots, whose other side is in another core's cache.

/// # Safety
/// Both ranges are valid and do not overlap.
#[inline]
pub unsafe fn copy(source: *const u8, target: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { target.copy_from_nonoverlapping(source, length) }
}
