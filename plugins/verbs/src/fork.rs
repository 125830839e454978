//! Keeps a forked child from holding the devices open. The NIC answers for a process as long as
//! anyone has its device's descriptor or a mapping of it, so a child would hide its parent's death
//! from other nodes. The child could not have used them anyway.

use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Each cell stands alone, so no access needs an ordering. A device that finds no free cell is
/// merely inherited.
static DESCRIPTORS: [AtomicI32; 1024] = [const { AtomicI32::new(-1) }; 1024];

fn replace(old: i32, new: i32) {
    let swap = |cell: &AtomicI32| {
        cell.compare_exchange(old, new, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    };
    DESCRIPTORS.iter().any(swap);
}

pub fn withhold(fd: i32) {
    static HANDLER: Once = Once::new();
    // SAFETY: plugins are never unloaded, and the handler makes only plain system calls.
    HANDLER.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
    replace(-1, fd);
}

pub fn forget(fd: i32) {
    replace(fd, -1);
}

extern "C" fn in_child() {
    let mut any = false;
    for fd in DESCRIPTORS
        .iter()
        .map(|cell| cell.swap(-1, Ordering::Relaxed))
    {
        if fd >= 0 {
            // SAFETY: it is open, and a child never frees the context that holds it.
            unsafe { libc::close(fd) };
            any = true;
        }
    }
    if any {
        blank_mappings();
    }
}

/// Puts zeroes in place of the devices' pages. It must not allocate.
fn blank_mappings() -> Option<()> {
    let maps = rustix::fs::open(c"/proc/self/maps", OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (mut block, mut line, mut length) = ([0; 4096], [0; 160], 0);
    loop {
        let count = rustix::io::read(&maps, &mut block)
            .ok()
            .filter(|&count| count > 0)?;
        for &byte in &block[..count] {
            if byte != b'\n' {
                line[length] = byte;
                length = (length + 1).min(line.len() - 1);
            } else if let Some((start, end)) = device_range(&line[..std::mem::take(&mut length)]) {
                let (protection, flags) = (
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::PRIVATE | MapFlags::FIXED,
                );
                // SAFETY: the range holds only the parent's queues and doorbells.
                let _ = unsafe { mmap_anonymous(start as _, end - start, protection, flags) };
            }
        }
    }
}

fn device_range(line: &[u8]) -> Option<(usize, usize)> {
    let line = str::from_utf8(line)
        .ok()
        .filter(|line| line.contains(" /dev/infiniband/uverbs"))?;
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some((
        usize::from_str_radix(start, 16).ok()?,
        usize::from_str_radix(end, 16).ok()?,
    ))
}
