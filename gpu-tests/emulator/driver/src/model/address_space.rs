//! The range of addresses that the driver hands out. The CPU can touch none of it, apart from what
//! is exposed as managed or pinned memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::backing::Backing;
use crate::error::{Error, Result};

/// The size of a GPU page, and the alignment of every allocation.
pub const PAGE: usize = 64 << 10;

/// Every process asks for the same range, so that a peer's address looks like one's own.
const PREFERRED_START: usize = 0x2000_0000_0000;

const INACCESSIBLE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

#[derive(Default)]
pub struct AddressSpace {
    range: Range<usize>,
    /// Ends of the taken parts, by start.
    taken: BTreeMap<usize, usize>,
    last_freed: Option<usize>,
}

impl AddressSpace {
    pub fn claim(&mut self) -> Result {
        let map = |size: usize| {
            let hint = PREFERRED_START as *mut c_void;
            // SAFETY: without `FIXED`, no existing mapping is replaced.
            let start = unsafe { mm::mmap_anonymous(hint, size, ProtFlags::empty(), INACCESSIBLE) };
            start
                .ok()
                .map(|start| start as usize..start as usize + size)
        };
        let mut sizes = (28..=37).rev().map(|bits| 1 << bits);
        self.range = sizes.find_map(map).ok_or(Error::OUT_OF_MEMORY)?;
        Ok(())
    }

    pub fn contains(&self, address: usize) -> bool {
        self.range.contains(&address)
    }

    /// Takes the address that was freed last if there is room, else the lowest.
    pub fn take(&mut self, size: usize, alignment: usize) -> Result<usize> {
        Error::OUT_OF_MEMORY.unless(size <= self.range.len() && alignment <= self.range.len())?;
        let size = size.next_multiple_of(PAGE);
        let is_free = |&start: &usize| {
            let before = self.taken.range(..start + size).next_back();
            start + size <= self.range.end && before.is_none_or(|(_, &end)| end <= start)
        };
        let start = (self.last_freed.into_iter().chain([self.range.start]))
            .chain(self.taken.values().copied())
            .map(|start| start.next_multiple_of(alignment.max(PAGE)))
            .find(is_free)
            .ok_or(Error::OUT_OF_MEMORY)?;
        self.taken.insert(start, start + size);
        Ok(start)
    }

    /// Lets the CPU reach `backing` at a part that was taken for it.
    pub fn expose(&mut self, start: usize, backing: &Backing) -> Result {
        assert_eq!(self.taken[&start] - start, backing.size);
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED | MapFlags::FIXED,
        );
        // SAFETY: the part lies in our own range, and Rust holds no reference into it.
        let mapped = unsafe { mm::mmap(start as _, backing.size, access, flags, &backing.file, 0) };
        mapped.map(drop).map_err(|_| Error::OUT_OF_MEMORY)
    }

    pub fn give_back(&mut self, start: usize) {
        let size = self.taken.remove(&start).expect("a taken part") - start;
        let flags = INACCESSIBLE | MapFlags::FIXED;
        // SAFETY: the part lies in our own range, and Rust holds no reference into it.
        let _ = unsafe { mm::mmap_anonymous(start as _, size, ProtFlags::empty(), flags) };
        self.last_freed = Some(start);
    }
}
