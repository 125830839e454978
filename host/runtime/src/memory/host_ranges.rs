//! Ranges that are certainly host memory, so that no driver need be asked about them.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::OnceLock;

/// Whether `address` lies in the live part of this thread's stack or in the `brk` heap.
#[inline]
pub fn is_certainly_host(address: u64) -> bool {
    thread_local! {
        static STACK: OnceCell<Range<u64>> = const { OnceCell::new() };
    }
    static HEAP_START: OnceLock<u64> = OnceLock::new();

    // SAFETY: with an increment of zero, `sbrk` only reads the C library's record of the break.
    let heap_end = unsafe { libc::sbrk(0) } as isize;
    if heap_end > 0
        && (*HEAP_START.get_or_init(|| heap_start().unwrap_or(u64::MAX))..heap_end as u64)
            .contains(&address)
    {
        return true;
    }
    // The unused part of a stack may not be mapped yet, and a coroutine runs on another stack, so
    // only the part between this frame and the top is certain.
    let frame = &raw const address as u64;
    STACK.with(|stack| {
        let stack = stack.get_or_init(|| stack_bounds().unwrap_or(0..0));
        stack.contains(&frame) && (frame..stack.end).contains(&address)
    })
}

fn heap_start() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    // `start_brk` is field 47, and the fields after the command's name start at 3.
    stat.rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(47 - 3)?
        .parse()
        .ok()
        .filter(|&start| start != 0)
}

fn stack_bounds() -> Option<Range<u64>> {
    // Without a limit, the first thread's reported stack reaches down to the next mapping, and
    // later mappings land inside it.
    rustix::process::getrlimit(rustix::process::Resource::Stack).current?;
    let mut attributes = std::mem::MaybeUninit::uninit();
    let (mut base, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only after they were initialised, and destroyed once.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut base, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(base as u64..base as u64 + size as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::pages::Pages;

    #[test]
    fn only_the_stack_and_the_heap_are_certain() {
        let local = std::hint::black_box([0u8; 8]);
        assert_eq!(
            is_certainly_host(local.as_ptr() as u64),
            stack_bounds().is_some()
        );
        assert!(is_certainly_host(heap_start().unwrap()));
        assert!(!is_certainly_host(Pages::new(1).unwrap().address));
    }
}
