//! A worker's pools of host buffers, through which device memory is staged. They are pinned for the
//! GPU that uses them here, and shared if a peer's GPU is to write into them.
//!
//! Pinning is slow, so buffers are cut from large arenas, in powers of two, and kept for reuse.
//! The protocol bounds how many are out for each peer.

use std::sync::Arc;

use super::mappable::Mappable;
use super::pages::Pages;
use super::resident::{ContextKey, Resident};
use crate::Result;
use crate::log::log;
use crate::plugin::memory::Pinned;
use crate::plugin::sharing::SharingPlugin;
use crate::wire::key::Share;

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
    /// Where it is pinned, and whether it is shared.
    key: (Option<ContextKey>, bool),
    /// Free buffers by the logarithm of their size.
    free: Vec<Vec<u64>>,
    arenas: Vec<Arena>,
    /// The bytes that are cut from the last arena.
    used: usize,
}

/// The pin goes before the memory.
struct Arena {
    base: u64,
    length: usize,
    _pinned: Option<Pinned>,
    memory: Memory,
}

enum Memory {
    Private { _pages: Pages },
    Shared(Box<Mappable>),
}

impl Arena {
    fn new(
        near: Option<&Resident>,
        sharing: Option<&Arc<SharingPlugin>>,
        length: usize,
    ) -> Result<Self> {
        let (base, memory) = match sharing {
            Some(sharing) => {
                let shared = Box::new(Mappable::new(sharing, length)?);
                (shared.allocation.region.base, Memory::Shared(shared))
            }
            None => {
                Pages::new(length).map(|_pages| (_pages.address, Memory::Private { _pages }))?
            }
        };
        let pinned = near.and_then(|near| {
            // SAFETY: the memory outlives the pin, and the copy queues are closed before the pool goes.
            unsafe { Pinned::new(&near.plugin, near.region.context, base, length as u64) }
                .inspect_err(|error| {
                    log!(
                        INFO,
                        "staging buffers are not pinned, so copies are slower: {error}"
                    )
                })
                .ok()
        });
        Ok(Self {
            base,
            length,
            _pinned: pinned,
            memory,
        })
    }
}

impl Staging {
    /// At least `length` bytes, for copies to and from `resident`.
    pub fn take(&mut self, resident: &Resident, length: usize) -> Result<Staged> {
        self.take_from(Some(resident), None, length)
    }

    /// The same that peers can map, for copies to `near` or else by the CPU.
    pub fn take_shared(
        &mut self,
        near: Option<&Resident>,
        sharing: &Arc<SharingPlugin>,
        length: usize,
    ) -> Result<Staged> {
        self.take_from(near, Some(sharing), length)
    }

    fn take_from(
        &mut self,
        near: Option<&Resident>,
        sharing: Option<&Arc<SharingPlugin>>,
        length: usize,
    ) -> Result<Staged> {
        let key = (near.map(Resident::context), sharing.is_some());
        let index = (self.pools.iter().position(|pool| pool.key == key)).unwrap_or_else(|| {
            self.pools.push(Pool {
                key,
                free: vec![Vec::new(); usize::BITS as usize],
                arenas: Vec::new(),
                used: 0,
            });
            self.pools.len() - 1
        });
        let pool = &mut self.pools[index];
        let size = length.max(SMALLEST).next_power_of_two();
        let class = size.ilog2() as usize;
        let staged = |address| Staged {
            address,
            pool: index,
            class,
        };
        if let Some(address) = pool.free[class].pop() {
            return Ok(staged(address));
        }
        if (pool.arenas.last()).is_none_or(|arena| pool.used + size > arena.length) {
            pool.arenas
                .push(Arena::new(near, sharing, size.max(ARENA))?);
            pool.used = 0;
        }
        let address = pool.arenas[pool.arenas.len() - 1].base + pool.used as u64;
        pool.used += size;
        Ok(staged(address))
    }

    fn arena(&self, staged: &Staged) -> Option<&Arena> {
        let holds = |arena: &&Arena| staged.address.wrapping_sub(arena.base) < arena.length as u64;
        self.pools[staged.pool].arenas.iter().find(holds)
    }

    /// The first byte and the length of the arena that a buffer was cut from.
    pub fn arena_of(&self, staged: &Staged) -> Option<(u64, u64)> {
        (self.arena(staged)).map(|arena| (arena.base, arena.length as u64))
    }

    /// How a peer maps that arena, if it is shared.
    pub fn share_of(&self, staged: &Staged) -> Option<Share> {
        match &self.arena(staged)?.memory {
            Memory::Shared(shared) => Some(shared.share()),
            Memory::Private { .. } => None,
        }
    }

    /// Takes back a buffer that nothing uses any more.
    pub fn give_back(&mut self, staged: Option<Staged>) {
        if let Some(staged) = staged {
            self.pools[staged.pool].free[staged.class].push(staged.address);
        }
    }
}
