//! What the calling thread has used: heap and CPU.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static HEAP: Cell<isize> = const { Cell::new(0) };
    static LARGEST: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(growth: isize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    HEAP.set(HEAP.get() + growth);
    LARGEST.set(LARGEST.get().max(growth));
}

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        HEAP.set(HEAP.get() - layout.size() as isize);
        unsafe { System.dealloc(old, layout) }
    }
}

pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// The bytes that this thread has allocated, less those that it has freed.
pub fn heap() -> isize {
    HEAP.get()
}

/// The most that one allocation of this thread has added since the last call, even if it is freed.
pub fn take_largest_allocation() -> isize {
    LARGEST.take()
}

/// Of all threads of the process. Unlike the time of day, it does not grow with the machine's load.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// How long this thread has been ready to run while others had the cores, if the kernel counts it.
pub fn time_without_a_core() -> Duration {
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let waited = counts
        .split(' ')
        .nth(1)
        .and_then(|count| count.parse().ok());
    Duration::from_nanos(waited.unwrap_or(0))
}
