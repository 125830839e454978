//! A worker's pool of pinned host buffers, through which device memory is staged.
//!
//! Pinning is slow, so buffers are cut from large arenas, in powers of two, and kept for reuse.
//! The protocol bounds how many are out for each peer.

use std::sync::Arc;

use super::pages::Pages;
use super::resident::{ContextKey, Resident};
use crate::Result;
use crate::log::log;
use crate::plugin::memory::MemoryPlugin;

const SMALLEST: usize = 256;
const ARENA: usize = 4 << 20;

/// A buffer that is out of the pool. It stays valid for as long as the pool lives.
pub struct Staged {
    pub address: u64,
    pool: usize,
    class: usize,
}

#[derive(Default)]
pub struct Staging {
    pools: Vec<Pool>,
}

struct Pool {
    context: ContextKey,
    /// Free buffers by the logarithm of their size.
    free: Vec<Vec<u64>>,
    arenas: Vec<Arena>,
    /// The bytes that are cut from the last arena.
    used: usize,
}

struct Arena {
    pages: Pages,
    pinned_in: Option<(Arc<MemoryPlugin>, u64)>,
}

impl Arena {
    fn new(resident: &Resident, length: usize) -> Result<Self> {
        let (pages, context) = (Pages::new(length)?, resident.region.context);
        // SAFETY: the pages are unpinned on drop, before they are unmapped.
        let pinned = unsafe {
            resident
                .plugin
                .pin(context, pages.address, pages.length as u64)
        };
        let pinned = pinned.inspect_err(|error| {
            log!(
                INFO,
                "staging buffers are not pinned, so copies are slower: {error}"
            )
        });
        Ok(Self {
            pages,
            pinned_in: pinned.ok().map(|_| (resident.plugin.clone(), context)),
        })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if let Some((plugin, context)) = &self.pinned_in {
            // SAFETY: `new` pinned it, and the copy queues are closed before the pool is dropped.
            unsafe { plugin.unpin(*context, self.pages.address) }
        }
    }
}

impl Staging {
    /// At least `length` bytes, for copies to and from `resident`.
    pub fn take(&mut self, resident: &Resident, length: usize) -> Result<Staged> {
        let context = resident.context();
        let index = self
            .pools
            .iter()
            .position(|pool| pool.context == context)
            .unwrap_or_else(|| {
                self.pools.push(Pool {
                    context,
                    free: vec![Vec::new(); usize::BITS as usize],
                    arenas: Vec::new(),
                    used: 0,
                });
                self.pools.len() - 1
            });
        let pool = &mut self.pools[index];
        let size = length.max(SMALLEST).next_power_of_two();
        let class = size.ilog2() as usize;
        if let Some(address) = pool.free[class].pop() {
            return Ok(Staged {
                address,
                pool: index,
                class,
            });
        }
        if pool
            .arenas
            .last()
            .is_none_or(|arena| pool.used + size > arena.pages.length)
        {
            pool.arenas.push(Arena::new(resident, size.max(ARENA))?);
            pool.used = 0;
        }
        let address = pool.arenas[pool.arenas.len() - 1].pages.address + pool.used as u64;
        pool.used += size;
        Ok(Staged {
            address,
            pool: index,
            class,
        })
    }

    /// The first byte and the length of the arena that a buffer was cut from.
    pub fn arena_of(&self, staged: &Staged) -> Option<(u64, u64)> {
        let arenas = self.pools[staged.pool].arenas.iter();
        let mut ranges = arenas.map(|arena| (arena.pages.address, arena.pages.length as u64));
        ranges.find(|&(base, length)| (base..base + length).contains(&staged.address))
    }

    /// Takes back a buffer that nothing uses any more.
    pub fn give_back(&mut self, staged: Option<Staged>) {
        if let Some(staged) = staged {
            self.pools[staged.pool].free[staged.class].push(staged.address);
        }
    }
}
