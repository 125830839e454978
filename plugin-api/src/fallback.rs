//! A global allocator for shared libraries, which must not abort because their application has used
//! up its memory. It is the system's, until that fails: then it serves from a static arena, and asks
//! its owner to give memory back. A library that other Rust crates link never installs it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::{Mutex, PoisonError};

const ARENA_SIZE: usize = 2 << 20;
/// The largest alignment that the arena serves.
const PAGE: usize = 4096;
/// Blocks up to this size may take half of the arena before any memory is released, which the
/// application might take. The rest of the arena comes last.
const SMALL: usize = 4096;

#[repr(align(4096))]
struct Arena(UnsafeCell<[u8; ARENA_SIZE]>);

// SAFETY: `BLOCKS` gives each byte to one owner at a time.
unsafe impl Sync for Arena {}

/// Only the pages in use take memory.
static ARENA: Arena = Arena(UnsafeCell::new([0; ARENA_SIZE]));
static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks {
    used: 0,
    freed: [0; usize::BITS as usize],
});

/// The arena's blocks, whose sizes are powers of two.
struct Blocks {
    used: usize,
    /// By the logarithm of the size: one more than the offset of a block, or zero. Each such block
    /// starts with the next.
    freed: [usize; usize::BITS as usize],
}

fn arena() -> *mut u8 {
    ARENA.0.get().cast()
}

#[inline(always)]
fn is_in_arena(block: *mut u8) -> bool {
    block.addr().wrapping_sub(arena().addr()) < ARENA_SIZE
}

fn block_size(layout: Layout) -> usize {
    (layout.size().max(layout.align()).max(16)).next_power_of_two()
}

/// A block that ends within the arena's first `room` bytes or was freed, or else null.
fn take_block(layout: Layout, room: usize) -> *mut u8 {
    if layout.size() > ARENA_SIZE || layout.align() > PAGE {
        return ptr::null_mut();
    }
    let size = block_size(layout);
    let mut blocks = BLOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    let freed = &mut blocks.freed[size.ilog2() as usize];
    if let Some(offset) = freed.checked_sub(1) {
        let block = arena().wrapping_add(offset);
        // SAFETY: `give_block` wrote it, and nothing has used the block since.
        *freed = unsafe { block.cast::<usize>().read() };
        return block;
    }
    let offset = blocks.used.next_multiple_of(size.min(PAGE));
    if offset + size > room {
        return ptr::null_mut();
    }
    blocks.used = offset + size;
    arena().wrapping_add(offset)
}

/// # Safety
/// `take_block` returned the block for this layout, and nothing uses it any more.
#[cold]
unsafe fn give_block(block: *mut u8, layout: Layout) {
    let mut blocks = BLOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    let freed = &mut blocks.freed[block_size(layout).ilog2() as usize];
    // SAFETY: the caller's promise; a block has room and alignment for a word.
    unsafe { block.cast::<usize>().write(*freed) };
    *freed = block.addr() - arena().addr() + 1;
}

/// The allocator.
pub struct Fallback {
    /// Gives some memory back to the system, and says whether it had any. It does not allocate.
    pub release: fn() -> bool,
}

impl Fallback {
    /// With nothing to fall back on but the arena.
    pub const ALONE: Self = Self { release: || false };

    /// A block of the arena, or what `retry` yields after a release, or null.
    #[cold]
    fn recover(&self, layout: Layout, retry: impl Fn() -> *mut u8) -> *mut u8 {
        let mut block = match layout.size() <= SMALL {
            true => take_block(layout, ARENA_SIZE / 2),
            false => ptr::null_mut(),
        };
        while block.is_null() && (self.release)() {
            block = retry();
        }
        match block.is_null() {
            true => take_block(layout, ARENA_SIZE),
            false => block,
        }
    }
}

// SAFETY: a block comes from the system or from the arena, and its address tells where to return it.
unsafe impl GlobalAlloc for Fallback {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let system = || unsafe { System.alloc(layout) };
        match system() {
            block if block.is_null() => self.recover(layout, system),
            block => block,
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let system = || unsafe { System.alloc_zeroed(layout) };
        let mut block = system();
        if block.is_null() {
            block = self.recover(layout, system);
            if is_in_arena(block) {
                // SAFETY: the block is that long.
                unsafe { block.write_bytes(0, layout.size()) };
            }
        }
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and the block goes back to where it came from.
        unsafe {
            match is_in_arena(block) {
                true => give_block(block, layout),
                false => System.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise. The system moves only its own blocks to others of its own,
        // and leaves a block as it is when it fails.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            let system = || System.realloc(old, layout, size);
            let new = match is_in_arena(old) {
                true => self.alloc(wanted),
                false => match system() {
                    new if new.is_null() => self.recover(wanted, system),
                    new => return new,
                },
            };
            if !new.is_null() && (is_in_arena(old) || is_in_arena(new)) {
                new.copy_from_nonoverlapping(old, layout.size().min(size));
                self.dealloc(old, layout);
            }
            new
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_apart_and_reused_and_move_out_with_their_bytes() {
        let layouts = [(1, 1), (24, 8), (100, 64), (8, 4096), (5000, 16), (24, 8)];
        let layouts = layouts.map(|(size, align)| Layout::from_size_align(size, align).unwrap());
        let take_block = |layout| take_block(layout, ARENA_SIZE);
        let blocks = layouts.map(take_block);
        // SAFETY: each block is used within its layout, and given back once.
        unsafe {
            for (fill, (block, layout)) in (1..).zip(blocks.into_iter().zip(layouts)) {
                assert!(is_in_arena(block) && block.addr().is_multiple_of(layout.align()));
                block.write_bytes(fill, layout.size());
            }
            for (fill, (block, layout)) in (1..).zip(blocks.into_iter().zip(layouts)) {
                let moved = Fallback::ALONE.realloc(block, layout, layout.size() + 1);
                let bytes = std::slice::from_raw_parts(moved, layout.size());
                assert!(!is_in_arena(moved) && bytes.iter().all(|&byte| byte == fill));
            }
        }
        assert_eq!(
            [0; 2].map(|_| take_block(layouts[1])),
            [blocks[5], blocks[1]]
        );
        assert!(take_block(Layout::new::<[u8; ARENA_SIZE]>()).is_null());
    }
}
