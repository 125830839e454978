//! What this process holds, as the allocator, the kernel and the emulated driver see it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, fs};

use memlane_emulator::Control;
use serde::{Deserialize, Serialize};

/// A count that orders nothing. The plugins are linked in, so it covers them too.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub descriptors: u64,
    pub heap: u64,
    /// Bytes of shared mappings.
    pub mapped: u64,
    /// Bytes of device memory, its own and imported.
    pub device: u64,
    /// Bytes of host memory that the GPU driver has pinned.
    pub pinned: u64,
}

impl Usage {
    pub const NONE: Self = Self {
        descriptors: 0,
        heap: 0,
        mapped: 0,
        device: 0,
        pinned: 0,
    };

    pub fn now() -> Self {
        let heap = HEAP.load(Relaxed) as u64;
        let driver = Control::current().map(|control| control.report());
        let driver = driver.unwrap_or_default();
        assert!(driver.misuse.is_empty(), "misuse: {:?}", driver.misuse);
        let shared_bytes = |line: &str| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).ok());
            (&rest[3..4] == "s").then_some(end? - start?)
        };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count() as u64,
            heap,
            mapped: maps.lines().filter_map(shared_bytes).sum(),
            device: driver.allocated_bytes + driver.imported_bytes,
            pinned: driver.pinned_bytes,
        }
    }

    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            descriptors: with(self.descriptors, other.descriptors),
            heap: with(self.heap, other.heap),
            mapped: with(self.mapped, other.mapped),
            device: with(self.device, other.device),
            pinned: with(self.pinned, other.pinned),
        }
    }

    fn figures(self) -> [(&'static str, u64); 5] {
        [
            ("descriptors", self.descriptors),
            ("heap bytes", self.heap),
            ("mapped bytes", self.mapped),
            ("device bytes", self.device),
            ("pinned bytes", self.pinned),
        ]
    }

    /// Names each figure that is over its allowance.
    pub fn excess(self, allowed: Self) -> Vec<String> {
        let figures = self.figures().into_iter().zip(allowed.figures());
        let over = figures.filter(|((_, held), (_, allowed))| held > allowed);
        over.map(|((name, held), (_, allowed))| format!("{held} {name} with {allowed} allowed"))
            .collect()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.figures().map(|(name, held)| format!("{held} {name}"));
        formatter.write_str(&figures.join(", "))
    }
}
