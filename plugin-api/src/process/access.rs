//! Whether the CPU can reach an address, found without a fault or a signal handler.

use std::io;

/// Whether this thread can read the byte at `address`. It costs one system call.
pub fn is_readable(address: u64) -> bool {
    let unused = 0u32;
    let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // Sandboxes that deny `process_vm_readv` allow this, and it needs no descriptor.
    // SAFETY: with no waiter to wake or requeue, the kernel only reads the word to compare it, and
    // reports a fault as an error.
    let result = unsafe {
        libc::syscall(
            libc::SYS_futex,
            address & !3,
            operation,
            0,
            0usize,
            &raw const unused,
            0,
        )
    };
    result >= 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_page_is_readable_only_once_it_allows_that() {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it maps a new page, which nothing else uses.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0) };
        assert!(!is_readable(page as u64 + 4095));
        // SAFETY: as above.
        unsafe { libc::mprotect(page, 1, libc::PROT_READ) };
        assert!(is_readable(page as u64 + 4095));
        assert!(is_readable(c"not zero".as_ptr() as u64));
    }
}
