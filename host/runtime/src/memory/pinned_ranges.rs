//! Where pinned host memory has been seen, so that other host buffers cost no second query.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use super::resident::Resident;

#[derive(Default)]
pub struct PinnedRanges {
    by_base: RwLock<BTreeMap<u64, Weak<Resident>>>,
    /// Spares programs that pin nothing the lock. It orders nothing.
    was_used: AtomicBool,
}

impl PinnedRanges {
    pub fn add(&self, pinned: &Arc<Resident>) {
        let range = pinned.region.base..pinned.region.base + pinned.region.length;
        let mut known = self.by_base.write().unwrap_or_else(PoisonError::into_inner);
        known.retain(|base, old| old.strong_count() > 0 && !range.contains(base));
        known.insert(range.start, Arc::downgrade(pinned));
        self.was_used.store(true, Relaxed);
    }

    /// The allocation that pinned the range when it was last seen. Only the driver knows whether it
    /// still does.
    #[inline]
    pub fn last_holding(&self, address: u64, length: usize) -> Option<Arc<Resident>> {
        let nearest = self.was_used.load(Relaxed).then(|| self.nearest(address))?;
        nearest.filter(|old| old.region.contains(address, length as u64))
    }

    #[inline(never)]
    fn nearest(&self, address: u64) -> Option<Arc<Resident>> {
        let known = self.by_base.read().unwrap_or_else(PoisonError::into_inner);
        known.range(..=address).next_back()?.1.upgrade()
    }
}
