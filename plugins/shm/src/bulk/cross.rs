//! Single copies between two processes, by the kernel.

use rustix::io::Errno;

/// Copies between `local` and the same number of bytes in another process.
///
/// # Safety
/// The local range is valid, and writable unless `write` is set. If it is set, the peer expects
/// the remote range to change.
pub unsafe fn copy(
    pid: i32,
    write: bool,
    local: usize,
    remote: u64,
    length: usize,
) -> Result<(), Errno> {
    let local = libc::iovec {
        iov_base: local as *mut _,
        iov_len: length,
    };
    let remote = libc::iovec {
        iov_base: remote as *mut _,
        iov_len: length,
    };
    let call = if write {
        libc::process_vm_writev
    } else {
        libc::process_vm_readv
    };
    // SAFETY: the caller's promise; the kernel checks the remote range.
    match unsafe { call(pid, &local, 1, &remote, 1, 0) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        copied if copied as usize == length => Ok(()),
        _ => Err(Errno::FAULT),
    }
}

/// Why single copies will not work between this process and its peers, if that can be told now.
pub fn denial() -> Option<&'static str> {
    let (source, mut target) = (1u8, 0u8);
    // SAFETY: both bytes are this function's own.
    let probe = unsafe {
        copy(
            std::process::id() as i32,
            false,
            &raw mut target as usize,
            &raw const source as u64,
            1,
        )
    };
    if probe.is_err() {
        return Some("process_vm_readv is denied, as by seccomp");
    }
    let scope = ptrace_scope();
    (scope >= 3 || scope == 2 && !rustix::process::geteuid().is_root())
        .then_some("kernel.yama.ptrace_scope forbids it")
}

/// Whether single copies work only with peers that have called `prctl(PR_SET_PTRACER)`. Memlane
/// does not, since that changes who may debug the application.
pub fn needs_consent() -> bool {
    ptrace_scope() == 1 && !rustix::process::geteuid().is_root()
}

fn ptrace_scope() -> u8 {
    let text = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    text.ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(0)
}
