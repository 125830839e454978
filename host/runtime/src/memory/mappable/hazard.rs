//! Hazard slots: how the owner of shared memory learns that no peer is still accessing it.
//!
//! Each accessor holds a slot, and marks it active for the length of each access. It stores that mark
//! and then loads the open flag; the owner does the reverse. One must see the other's store, which
//! takes a fence on both sides. The owner can have the kernel run the accessors' fences, so that an
//! access costs only two plain stores more than its copy.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

#[cfg(all(test, loom))]
use self::models::{AtomicU32, AtomicU64, compiler_fence, fence};

#[repr(C, align(64))]
struct Slot {
    /// Names a process. Zero if the slot is free.
    holder: AtomicU64,
    is_active: AtomicU32,
    /// Its holder has seen the table closed, and has no access under way.
    saw_close: AtomicU32,
}

/// It starts zeroed. Peers write all of it, so nothing in it is trusted with more than the time that
/// a close takes.
#[repr(C)]
pub struct Table<const SLOTS: usize> {
    slots: [Slot; SLOTS],
    owner: AtomicU64,
    /// No slot from this one on was ever held.
    used: AtomicU32,
    /// The owner runs the accessors' fences for them.
    runs_fences: AtomicU32,
    is_open: AtomicU32,
}

impl<const SLOTS: usize> Table<SLOTS> {
    /// Peers learn of the table through a key, which orders these stores.
    pub fn open(&self, owner: u64, runs_fences: bool) {
        self.owner.store(owner, Relaxed);
        self.runs_fences.store(runs_fences.into(), Relaxed);
        self.is_open.store(1, Relaxed);
    }

    pub fn owner(&self) -> u64 {
        self.owner.load(Relaxed)
    }

    /// Where `owner` lies in the table.
    pub const OWNER_OFFSET: usize = std::mem::offset_of!(Self, owner);

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed) != 0
    }

    /// Lets peers notice the end, without learning when their accesses have.
    pub fn abandon(&self) {
        self.is_open.store(0, Relaxed);
    }

    fn used(&self) -> &[Slot] {
        &self.slots[..SLOTS.min(self.used.load(Relaxed) as usize)]
    }

    /// From now on no access begins. `run_fences` runs a fence on every registered accessor's core,
    /// or returns false. Returns whether the slots' marks can be trusted: see `is_vacant`.
    pub fn close(&self, run_fences: impl FnOnce() -> bool) -> bool {
        self.is_open.store(0, Relaxed);
        // Pairs with the fences in `acquire` and `Accessor::protect`.
        fence(SeqCst);
        self.runs_fences.load(Relaxed) == 0 || self.used().iter().all(Slot::is_free) || run_fences()
    }

    /// After `close`, whether every access has ended, or its process has. If `is_fenced`, the result
    /// of `close`, is false, a mark may not be visible yet, and each holder has to acknowledge.
    pub fn is_vacant(&self, is_fenced: bool, is_dead: impl Fn(u64) -> bool) -> bool {
        self.used().iter().all(|slot| {
            // These pair with the stores in `Hazard::drop` and `Accessor::acknowledge_close`.
            let is_idle = match is_fenced {
                true => slot.is_active.load(Acquire) == 0,
                false => slot.saw_close.load(Acquire) != 0,
            };
            is_idle || slot.is_free() || is_dead(slot.holder.load(Relaxed))
        })
    }

    /// Takes a slot that is free, or else one whose holder is dead. `register` makes the owner's
    /// fences reach this process, or returns false.
    pub fn acquire(
        &self,
        holder: u64,
        is_dead: impl Fn(u64) -> bool,
        register: impl FnOnce() -> bool,
    ) -> Option<Accessor<'_>> {
        let take = |is_available: &dyn Fn(u64) -> bool| {
            self.slots.iter().position(|slot| {
                let old = slot.holder.load(Relaxed);
                // Pairs with the store in `Accessor::release`.
                is_available(old)
                    && (slot.holder.compare_exchange(old, holder, Acquire, Relaxed)).is_ok()
            })
        };
        let index = take(&|old| old == 0).or_else(|| take(&is_dead))?;
        let slot = &self.slots[index];
        // A dead holder may have left its mark.
        drop(Hazard(slot));
        self.used.fetch_max(index as u32 + 1, Relaxed);
        // Pairs with the fence in `close`: that sees the slot held, or every access sees the close.
        fence(SeqCst);
        Some(Accessor {
            is_open: &self.is_open,
            slot,
            needs_fence: self.runs_fences.load(Relaxed) == 0 || !register(),
        })
    }
}

impl Slot {
    fn is_free(&self) -> bool {
        // Pairs with the store in `Accessor::release`.
        self.holder.load(Acquire) == 0
    }
}

/// The holder's side of a slot. One thread at a time uses it, for one access at a time.
pub struct Accessor<'a> {
    is_open: &'a AtomicU32,
    slot: &'a Slot,
    needs_fence: bool,
}

/// An access under way, for whose end the owner waits.
pub struct Hazard<'a>(&'a Slot);

impl Accessor<'_> {
    /// Begins an access, unless the owner has closed the table.
    #[inline]
    pub fn protect(&self) -> Option<Hazard<'_>> {
        // Without this first look, a peer that keeps trying could keep its slot active.
        if self.is_open.load(Relaxed) == 0 {
            return None;
        }
        self.slot.is_active.store(1, Relaxed);
        let hazard = Hazard(self.slot);
        // Pairs with the fence in `Table::close`, or is made a fence by its `run_fences`.
        if self.needs_fence {
            fence(SeqCst);
        } else {
            compiler_fence(SeqCst);
        }
        (self.is_open.load(Relaxed) != 0).then_some(hazard)
    }

    /// For between accesses. Returns whether the table is closed, and if so tells the owner.
    pub fn acknowledge_close(&self) -> bool {
        let is_closed = self.is_open.load(Relaxed) == 0;
        if is_closed {
            // Pairs with the load in `Table::is_vacant`.
            self.slot.saw_close.store(1, Release);
        }
        is_closed
    }

    /// Frees the slot. No other call follows.
    pub fn release(&self) {
        // Pairs with the loads in `Slot::is_free` and `Table::acquire`.
        self.slot.holder.store(0, Release);
    }
}

impl Drop for Hazard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the load in `Table::is_vacant`, which so comes after the access.
        self.0.is_active.store(0, Release);
    }
}

/// The memory is a cell, so loom reports any access that is not ordered before the owner's reuse.
#[cfg(all(test, loom))]
mod models {
    use std::sync::atomic::Ordering::{self, AcqRel};

    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
    use loom::thread;

    use super::{Slot, Table};

    loom::lazy_static! {
        static ref CORE: AtomicU32 = AtomicU32::new(0);
    }

    /// A compiler fence and a `membarrier` are ordered with each other, and with no other fence. So
    /// are two updates of a word that nothing else uses.
    pub fn compiler_fence(_: Ordering) {
        membarrier();
    }

    fn membarrier() -> bool {
        CORE.fetch_add(1, AcqRel);
        true
    }

    struct Shared {
        table: Table<1>,
        memory: UnsafeCell<()>,
    }

    impl Shared {
        /// Takes the slot and makes one access.
        fn access(&self, is_registered: bool, then: fn(&super::Accessor<'_>)) {
            if let Some(accessor) = self.table.acquire(7, |_| false, || is_registered) {
                if let Some(_hazard) = accessor.protect() {
                    self.memory.with(|_| ());
                }
                then(&accessor);
            }
        }
    }

    /// Runs `peers` beside an owner that closes, and reuses the memory if it finds that vacant.
    fn model(runs_fences: bool, run_fences: fn() -> bool, peers: &[fn(&Shared)]) {
        let peers = peers.to_vec();
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(if peers.len() == 1 { 5 } else { 2 });
        builder.check(move || {
            let slot = Slot {
                holder: AtomicU64::new(0),
                is_active: AtomicU32::new(0),
                saw_close: AtomicU32::new(0),
            };
            let table = Table {
                slots: [slot],
                owner: AtomicU64::new(0),
                used: AtomicU32::new(0),
                runs_fences: AtomicU32::new(0),
                is_open: AtomicU32::new(0),
            };
            table.open(1, runs_fences);
            // The first use of a static orders threads, so it comes before there are any.
            membarrier();
            let memory = UnsafeCell::new(());
            let shared = Arc::new(Shared { table, memory });
            let threads = Vec::from_iter(peers.iter().map(|&peer| {
                let shared = shared.clone();
                thread::spawn(move || peer(&shared))
            }));
            let is_fenced = shared.table.close(run_fences);
            if shared.table.is_vacant(is_fenced, |_| false) {
                shared.memory.with_mut(|_| ());
            }
            threads.into_iter().for_each(|peer| peer.join().unwrap());
            assert!(!is_fenced || shared.table.is_vacant(true, |_| false));
        });
    }

    #[test]
    fn loom_no_access_outlasts_a_close_that_runs_the_fences() {
        model(true, membarrier, &[|shared| shared.access(true, |_| {})]);
    }

    #[test]
    fn loom_no_access_outlasts_a_close_if_the_accessor_runs_its_own_fence() {
        model(true, membarrier, &[|shared| shared.access(false, |_| {})]);
        model(false, || false, &[|shared| shared.access(true, |_| {})]);
    }

    #[test]
    fn loom_a_close_whose_fences_are_refused_waits_for_the_holder() {
        let acknowledges = |shared: &Shared| shared.access(true, |it| _ = it.acknowledge_close());
        model(true, || false, &[acknowledges]);
        model(
            true,
            || false,
            &[|shared| shared.access(true, |it| it.release())],
        );
    }

    #[test]
    fn loom_a_slot_that_changes_hands_hides_no_earlier_access() {
        let takes_over = |shared: &Shared| _ = shared.table.acquire(8, |_| false, || true);
        let leaves = |shared: &Shared| shared.access(true, |it| it.release());
        model(true, membarrier, &[leaves, takes_over]);
    }
}
