//! The copies into and out of slots.

/// Copies `length` bytes. With `past_cache`, the target goes to memory and not into this core's
/// cache; that is faster when the reader shares no cache with this core, or when the target is
/// too large to stay there.
///
/// # Safety
/// Both ranges are valid and do not overlap.
#[inline]
pub unsafe fn copy(source: *const u8, target: *mut u8, length: usize, past_cache: bool) {
    // SAFETY: the caller's promise, and the CPU has the feature that the routine needs.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if past_cache && is_x86_feature_detected!("avx") {
            return stream_avx(source, target, length);
        }
        let _ = past_cache;
        target.copy_from_nonoverlapping(source, length);
    }
}

/// # Safety
/// As for `copy`, on a CPU that has AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_avx(source: *const u8, target: *mut u8, length: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const BLOCK: usize = 128;
    let head = target.align_offset(64).min(length);
    let tail = length - (length - head) % BLOCK;
    // SAFETY: the three parts cover the range once, and the middle one is aligned in the target.
    unsafe {
        target.copy_from_nonoverlapping(source, head);
        for at in (head..tail).step_by(BLOCK) {
            let vectors =
                [0, 32, 64, 96].map(|offset| _mm256_loadu_si256(source.add(at + offset).cast()));
            for (index, vector) in vectors.into_iter().enumerate() {
                _mm256_stream_si256(target.add(at + 32 * index).cast(), vector);
            }
        }
        target
            .add(tail)
            .copy_from_nonoverlapping(source.add(tail), length - tail);
    }
    // Streaming stores are not ordered by the release that publishes them.
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (0..700u32).map(|at| (at % 251 + 1) as u8).collect();
        for (start, length) in
            (0..70).flat_map(|start| [0, 1, 63, 127, 128, 129, 600].map(|length| (start, length)))
        {
            let mut target = vec![0; 700];
            // SAFETY: both ranges lie in their vectors.
            unsafe {
                super::copy(
                    source[3..].as_ptr(),
                    target[start..].as_mut_ptr(),
                    length,
                    true,
                )
            };
            assert_eq!(
                target,
                [
                    &[0; 70][..start],
                    &source[3..3 + length],
                    &[0; 700][start + length..]
                ]
                .concat()
            );
        }
    }
}
