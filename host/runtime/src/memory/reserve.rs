//! Keeps an allocation from failing, which would abort the process. Before a worker takes on more, it
//! makes sure of the memory that all its work may yet need, and refuses if that is not there.
//!
//! The memory is held as untouched mappings, so it counts against the process's limits and takes no
//! RAM. [`ReserveAllocator`] gives them up when an allocation fails, so the application cannot take
//! what was promised. A Rust program that has another allocator gets only the check.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use memlane_plugin_api::fallback::Fallback;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::limit::MemoryLimit;
use crate::{Error, ErrorKind, Result};

/// What the process needs between two checks. As much again is left to the application.
const MARGIN: usize = 8 << 20;
const CHUNK: usize = 2 << 20;

// No lock, since an allocator and a forked child use them. Nothing is read through the pointers, so
// access is relaxed.
static CHUNKS: [AtomicPtr<c_void>; 1 << 14] = [const { AtomicPtr::new(null_mut()) }; 1 << 14];
static HELD: AtomicUsize = AtomicUsize::new(0);
/// No chunk from this one on was ever in use.
static END: AtomicUsize = AtomicUsize::new(0);
/// The bytes of all reservations.
static RESERVED: AtomicUsize = AtomicUsize::new(0);
static HAS_ALLOCATOR: AtomicBool = AtomicBool::new(false);

/// Added to the address of a block that comes from `malloc`.
const FROM_HEAP: usize = 1;

/// Untouched memory: a mapping, or else a block of what `malloc` has kept of freed memory. In the
/// other order, freeing it would change when `malloc` maps and trims for the application.
fn map(length: usize) -> Option<*mut c_void> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: a new anonymous mapping overlaps nothing, and `malloc` has no preconditions.
    unsafe {
        mmap_anonymous(null_mut(), length, access, flags)
            .ok()
            .or_else(|| {
                // The compiler would otherwise assume that it succeeds.
                let block = std::hint::black_box(libc::malloc(length));
                (!block.is_null()).then(|| block.byte_add(FROM_HEAP))
            })
    }
}

/// # Safety
/// `map` made it, and it has no other owner.
unsafe fn unmap(start: *mut c_void, length: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match start.addr() & FROM_HEAP {
            0 => _ = munmap(start, length),
            _ => libc::free(start.byte_sub(FROM_HEAP)),
        }
    }
}

/// Whether an allocation can fail for want of memory. Otherwise probing would only cost time, and
/// after `mlockall` a great deal.
fn is_limited() -> bool {
    static IS_STRICT: LazyLock<bool> = LazyLock::new(|| {
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
    });
    let is_set = |resource| getrlimit(resource).current.is_some();
    *IS_STRICT || is_set(Resource::As) || is_set(Resource::Data)
}

pub fn is_available(length: usize) -> bool {
    // SAFETY: it was just made.
    !is_limited()
        || map(length)
            .map(|start| unsafe { unmap(start, length) })
            .is_some()
}

fn hold_chunk() -> bool {
    let Some(chunk) = map(CHUNK) else {
        return false;
    };
    let keep = |place: &AtomicPtr<c_void>| {
        place.load(Relaxed).is_null()
            && place
                .compare_exchange(null_mut(), chunk, Relaxed, Relaxed)
                .is_ok()
    };
    // It is counted first, so that a release never takes the count below zero.
    HELD.fetch_add(1, Relaxed);
    match CHUNKS.iter().position(keep) {
        Some(place) => _ = END.fetch_max(place + 1, Relaxed),
        None => {
            HELD.fetch_sub(1, Relaxed);
            // SAFETY: it was just made, and was not kept.
            unsafe { unmap(chunk, CHUNK) }
        }
    }
    true
}

fn release_chunk() -> bool {
    let places = CHUNKS[..END.load(Relaxed)].iter().rev();
    let used = places.filter(|place| !place.load(Relaxed).is_null());
    let Some(chunk) = used
        .map(|place| place.swap(null_mut(), Relaxed))
        .find(|chunk| !chunk.is_null())
    else {
        return false;
    };
    HELD.fetch_sub(1, Relaxed);
    // SAFETY: the swap made this its only owner.
    unsafe { unmap(chunk, CHUNK) };
    true
}

fn wanted_chunks() -> usize {
    match RESERVED.load(Relaxed) {
        0 => 0,
        reserved if HAS_ALLOCATOR.load(Relaxed) => {
            (MARGIN + reserved).div_ceil(CHUNK).min(CHUNKS.len())
        }
        _ => MARGIN / CHUNK,
    }
}

fn release_down_to(chunks: usize) {
    while HELD.load(Relaxed) > chunks && release_chunk() {}
}

/// The part of the reservations that the reserve does not hold.
fn unheld() -> usize {
    match HAS_ALLOCATOR.load(Relaxed) {
        true => 0,
        false => RESERVED.load(Relaxed),
    }
}

/// Whether no more than half a margin is left, of free memory and of the reserve.
pub fn is_exhausted() -> bool {
    HELD.load(Relaxed) + MARGIN / 2 / CHUNK <= wanted_chunks()
        && !is_available(unheld() + MARGIN / 2)
}

/// Whether the reservations are covered, and `extra` bytes and the margin are left.
fn has_room(extra: usize) -> bool {
    if !is_limited() {
        // The application may yet set a limit.
        while HELD.load(Relaxed) < wanted_chunks().min(MARGIN / CHUNK) && hold_chunk() {}
        return true;
    }
    let missing = wanted_chunks().saturating_sub(HELD.load(Relaxed));
    let has_room = is_available(extra.saturating_add(missing * CHUNK + unheld() + MARGIN))
        && (0..missing).all(|_| hold_chunk());
    if !has_room && !HAS_ALLOCATOR.load(Relaxed) {
        // Nothing else would release it, and the error and the work under way need it now.
        release_down_to(0);
    }
    has_room
}

/// The error for memory that has run out.
#[cold]
pub fn shortage(action: &str, remedy: &str) -> Error {
    let limit = MemoryLimit::now();
    let message = format!(
        "cannot {action}: the process is out of memory, and its lowest limit is {limit}; \
         {remedy}, or raise the limit"
    );
    Error::new(ErrorKind::NoMemory, message)
}

/// Fails unless the process can allocate `bytes`, and go on.
pub fn check_memory(bytes: usize, action: &str) -> Result<()> {
    match has_room(bytes) {
        true => Ok(()),
        false => Err(shortage(action, "free some memory")),
    }
}

/// The memory that one worker may yet need for what it has taken on.
#[derive(Default)]
pub struct Reservation(usize);

impl Reservation {
    /// Whether there is room for a reservation of `bytes`. If not, it does not grow.
    pub fn change_to(&mut self, bytes: usize) -> bool {
        let old = self.0;
        self.set(bytes);
        // One stays, or a reservation that goes up and down would map and unmap it each time.
        release_down_to(wanted_chunks() + 1);
        let has_room = has_room(0);
        if !has_room {
            self.set(old.min(bytes));
        }
        has_room
    }

    fn set(&mut self, bytes: usize) {
        RESERVED.fetch_add(bytes.wrapping_sub(self.0), Relaxed);
        self.0 = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
        release_down_to(wanted_chunks());
    }
}

/// The system's allocator, which falls back on the memory that workers hold in reserve. With it,
/// Memlane goes on even when the rest of the process has used up its memory. The C library and the
/// libfabric provider have it; a Rust program may choose it:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: memlane::ReserveAllocator = memlane::ReserveAllocator;
/// # fn main() {}
/// ```
pub struct ReserveAllocator;

const FALLBACK: Fallback = Fallback {
    release: release_chunk,
};

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for ReserveAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !HAS_ALLOCATOR.load(Relaxed) {
            HAS_ALLOCATOR.store(true, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { FALLBACK.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { FALLBACK.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { FALLBACK.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { FALLBACK.realloc(old, layout, size) }
    }
}
