//! Learns from the kernel when host memory loses its pages: by `munmap`, `mremap`, `brk`, `madvise` or a
//! mapping that replaces it. It needs no hook in the C library.
//!
//! Memory is registered with a `userfaultfd` for write protection that is never applied, so it has
//! events and no faults. The thread that unmaps waits until its event is read, perhaps inside `malloc`.
//! So a thread of ours reads them, which never allocates, takes no lock and never ends.

mod mappings;

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::fork::{ChildHook, Origin};
use crate::log::log;

/// A reader that is further behind forgets everything.
const EVENTS: usize = 1024;

// From `linux/userfaultfd.h`.
const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
const EVENTS_OF_REMAP_REMOVE_AND_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;
const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_WRITEPROTECT: u64 = 0xc018_aa06;
const EVENT_REMAP: u8 = 0x14;

/// The process's one monitor. All its atomics are sequentially consistent.
pub struct Monitor {
    fd: OwnedFd,
    origin: Origin,
    has_started: AtomicBool,
    /// Set from before an event is read, which lets its thread go on, until it is in `events`.
    is_reading: AtomicBool,
    count: AtomicU64,
    /// The first byte and the end of each.
    events: [[AtomicU64; 2]; EVENTS],
}

/// What is known of the pages around an address.
pub enum Watched {
    /// Their loss will be an event.
    Yes(Range<u64>),
    No(Range<u64>),
}

fn ioctl(fd: &OwnedFd, request: u64, argument: &mut [u64; 4]) -> std::io::Result<()> {
    // SAFETY: each request takes a struct of at most four words, and touches no other memory.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request as _, argument.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Before Linux 5.12 a fork either takes pinned pages from the parent, or leaves holes in the child.
/// Before 5.15, `is_settled` can miss the second of two unmappings that overlap in time.
fn is_kernel_fit() -> bool {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let mut numbers = (release.split(|c: char| !c.is_ascii_digit())).map(|part| part.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(5_u32), Some(15))
}

impl Monitor {
    /// None if the kernel does not allow one, or another thread is just starting it.
    pub fn get() -> Option<&'static Self> {
        static MONITOR: AtomicPtr<Monitor> = AtomicPtr::new(std::ptr::null_mut());
        static TRIED_BY: AtomicU32 = AtomicU32::new(0);
        let process = std::process::id();
        if TRIED_BY.swap(process, SeqCst) != process {
            match Self::start() {
                Ok(monitor) => MONITOR.store(std::ptr::from_ref(monitor).cast_mut(), SeqCst),
                Err(error) => log!(
                    INFO,
                    "host memory cannot stay registered: userfaultfd: {error}"
                ),
            }
        }
        // SAFETY: a monitor is never freed.
        unsafe { MONITOR.load(SeqCst).as_ref() }.filter(|known| !known.origin.is_inherited())
    }

    fn start() -> std::io::Result<&'static Self> {
        if !is_kernel_fit() {
            return Err(std::io::Error::other("this takes Linux 5.15"));
        }
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes only flags, and the descriptor is new.
        let fd = unsafe {
            match libc::syscall(libc::SYS_userfaultfd, flags) {
                -1 => return Err(std::io::Error::last_os_error()),
                fd => OwnedFd::from_raw_fd(fd as i32),
            }
        };
        ioctl(
            &fd,
            UFFDIO_API,
            &mut [API, EVENTS_OF_REMAP_REMOVE_AND_UNMAP, 0, 0],
        )?;
        let monitor: &'static Self = Box::leak(Box::new(Self {
            fd,
            origin: Origin::here(),
            has_started: AtomicBool::new(false),
            is_reading: AtomicBool::new(false),
            count: AtomicU64::new(0),
            events: [const { [const { AtomicU64::new(0) }; 2] }; EVENTS],
        }));
        /// # Safety
        /// It is given a monitor, whose descriptor no child uses.
        unsafe fn in_child(monitor: *mut ()) {
            // SAFETY: the caller's promise. A grandchild finds the flag cleared.
            unsafe {
                let monitor = &*monitor.cast::<Monitor>();
                if monitor.has_started.swap(false, SeqCst) {
                    libc::close(monitor.fd.as_raw_fd());
                }
            }
        }
        // SAFETY: the monitor is never freed, and the hook only closes a descriptor.
        std::mem::forget(unsafe {
            ChildHook::new(std::ptr::from_ref(monitor).cast_mut().cast(), in_child)
        });
        memlane_plugin_api::process::thread::spawn("memlane-unmaps", || monitor.serve())?;
        // A thread allocates while it starts.
        while !monitor.has_started.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
        Ok(monitor)
    }

    fn serve(&self) {
        self.has_started.store(true, SeqCst);
        loop {
            let mut fds = [PollFd::new(&self.fd, PollFlags::IN)];
            // The application has closed the descriptor, and that has ended all events.
            if poll(&mut fds, None).is_ok() && fds[0].revents().contains(PollFlags::NVAL) {
                return;
            }
            self.is_reading.store(true, SeqCst);
            // A `struct uffd_msg`.
            let mut message = [0_u8; 32];
            if rustix::io::read(&self.fd, &mut message) == Ok(32) {
                let words = message.as_chunks::<8>().0;
                let [start, second, length] = [1, 2, 3].map(|at| u64::from_ne_bytes(words[at]));
                let end = match message[0] {
                    EVENT_REMAP => start.saturating_add(length),
                    _ => second,
                };
                let count = self.count.load(SeqCst);
                let event = &self.events[count as usize % EVENTS];
                event[0].store(start, SeqCst);
                event[1].store(end, SeqCst);
                self.count.store(count + 1, SeqCst);
            }
            self.is_reading.store(false, SeqCst);
        }
    }

    /// How many events there have been.
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// Whether `count` will cover every change that this thread can have seen.
    ///
    /// The kernel reports an unmapping only afterwards, when another thread may have the address
    /// again. But from before it until the event is read, it refuses this request with another error.
    pub fn is_settled(&self) -> bool {
        let refusal = ioctl(&self.fd, UFFDIO_WRITEPROTECT, &mut [0; 4]).err();
        refusal.and_then(|error| Errno::from_io_error(&error)) == Some(Errno::INVAL)
            && !self.is_reading.load(SeqCst)
    }

    /// Gives `lost` the ranges of the events from `*seen` on, or one range of everything.
    pub fn catch_up(&self, seen: &mut u64, mut lost: impl FnMut(Range<u64>)) {
        let (first, count) = (*seen, self.count());
        if first == count {
            return;
        }
        for number in (first..count).take(EVENTS) {
            let [start, end] = &self.events[number as usize % EVENTS];
            lost(start.load(SeqCst)..end.load(SeqCst));
        }
        // The oldest may have been overwritten, even while it was read.
        if self.count() - first >= EVENTS as u64 {
            lost(0..u64::MAX);
        }
        *seen = count;
    }

    /// Watches the whole mapping around `address`, since `mremap` refuses one that has been split. It
    /// must be private and anonymous: a file can lose its pages by the act of another process.
    pub fn watch(&self, address: u64) -> Watched {
        let Some(mapping) = mappings::around(address) else {
            return Watched::No(0..u64::MAX);
        };
        let Range { start, end } = mapping.range;
        let mut request = [start, end - start, MODE_WRITE_PROTECT, 0];
        if !mapping.is_plain || ioctl(&self.fd, UFFDIO_REGISTER, &mut request).is_err() {
            return Watched::No(start..end);
        }
        // Another thread may have replaced a part of it meanwhile. What is one mapping now is alike.
        match mappings::around(address) {
            Some(mapping) if mapping.is_plain => Watched::Yes(mapping.range),
            _ => Watched::No(start..end),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

    use super::*;

    /// One thread unmaps, and the other takes the address as soon as it is free.
    #[test]
    fn an_address_that_is_reused_before_its_event_is_read_is_never_taken_for_unchanged() {
        const SIZE: usize = 1 << 16;
        let Some(monitor) = Monitor::get() else {
            return eprintln!("this kernel allows no userfaultfd");
        };
        let map = |at: usize| {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
            // SAFETY: it replaces nothing.
            unsafe { mmap_anonymous(at as _, SIZE, access, flags | MapFlags::FIXED_NOREPLACE) }
        };
        // Far from where the kernel puts the mappings of other tests.
        let at = 0x31_4159_0000;
        map(at).unwrap();
        for _ in 0..300 {
            let mut seen = monitor.count();
            assert!(matches!(monitor.watch(at as u64), Watched::Yes(_)));
            std::thread::scope(|scope| {
                // SAFETY: nothing refers to the mapping.
                scope.spawn(|| unsafe { munmap(at as _, SIZE) }.unwrap());
                while map(at).is_err() {
                    std::thread::yield_now();
                }
                let mut is_known = !monitor.is_settled();
                monitor.catch_up(&mut seen, |lost| is_known |= lost.contains(&(at as u64)));
                assert!(is_known);
            });
        }
    }
}
