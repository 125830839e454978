//! Host memory that peers on the node map, and how its owner learns that they have let go of it.
//!
//! The allocation ends in a roster, on pages that the application is not given. Each worker that
//! maps it takes a seat there, and marks the seat for the length of each access. The owner closes
//! the roster, and waits until no living process has a marked seat. So a peer that is idle, or is
//! stopped between accesses, is never waited for.
//!
//! A visitor stores its mark and then loads the open flag; the owner does the reverse. One must see
//! the other's store, which takes a fence on both sides. The owner has the kernel run the visitors'
//! (`membarrier`), so that an access costs two plain stores more than its copy.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
use std::time::Duration;

use memlane_plugin_api::Region as Range;
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use super::pages::whole_pages;
use super::process::Process;
use crate::Result;
use crate::fork::Origin;
use crate::plugin::sharing::{Export, Import, SharedAllocation, SharingPlugin};

/// With its head, a roster has 32 KiB, of which only the pages with seats in use are ever touched.
const SEATS: usize = 511;
/// Looks at the seats before the owner leaves them to housekeeping. A short access ends meanwhile.
const CLOSE_POLLS: usize = 64;

#[repr(C, align(64))]
struct Place {
    /// A [`Process`], or zero if the seat is free.
    holder: AtomicU64,
    is_marked: AtomicU32,
}

/// Peers write all of it, so nothing in it is trusted with more than the time that a close takes.
#[repr(C)]
struct Roster {
    places: [Place; SEATS],
    owner: AtomicU64,
    /// No place from this one on was ever taken.
    used: AtomicU32,
    /// The owner runs its visitors' fences for them.
    has_barrier: AtomicU32,
    is_open: AtomicU32,
}

impl Roster {
    /// The roster of a mapping, here or in an importer, if it is long enough to have one.
    ///
    /// # Safety
    /// `mapping` is whole pages of host memory that stay mapped during `'a`.
    unsafe fn of<'a>(mapping: &Range) -> Option<&'a Self> {
        let offset = mapping.length.checked_sub(size_of::<Self>() as u64)?;
        // SAFETY: the caller's promise. It is aligned, all atomic, and valid with any contents.
        Some(unsafe { &*((mapping.base + offset) as *const Self) })
    }

    fn used(&self) -> &[Place] {
        &self.places[..SEATS.min(self.used.load(SeqCst) as usize)]
    }
}

/// The owner's side.
pub struct Mappable {
    pub export: Export,
    pub allocation: SharedAllocation,
}

impl Mappable {
    pub fn new(plugin: &Arc<SharingPlugin>, length: usize) -> Result<Self> {
        let length = whole_pages(length)? as u64 + whole_pages(size_of::<Roster>())? as u64;
        let allocation = plugin.allocate(length)?;
        let mappable = Self {
            export: plugin.export(&allocation.region)?,
            allocation,
        };
        let has_barrier = membarrier_query().contains_command(MembarrierCommand::GlobalExpedited);
        if let Some(roster) = mappable.roster() {
            // Peers learn of the allocation through a key, which orders these.
            let owner = Process::own().map_or(0, |own| own.0);
            roster.owner.store(owner, Relaxed);
            roster.has_barrier.store(has_barrier.into(), Relaxed);
            roster.is_open.store(1, Relaxed);
        }
        Ok(mappable)
    }

    fn roster(&self) -> Option<&Roster> {
        // SAFETY: the allocation is mapped while this lives.
        unsafe { Roster::of(&self.allocation.region) }
    }

    /// From now on no access begins. Returns whether none is under way either.
    pub fn close(&self) -> bool {
        let Some(roster) = self.roster() else {
            return true;
        };
        roster.is_open.store(0, SeqCst);
        // Pairs with the fences in `Seat::take` and `Seat::visit`.
        fence(SeqCst);
        let places = roster.used();
        if places.iter().all(|place| place.holder.load(Acquire) == 0) {
            return true;
        }
        if roster.has_barrier.load(Relaxed) != 0
            && membarrier(MembarrierCommand::GlobalExpedited).is_err()
        {
            // A filter has forbidden the call since. No core holds a store back for this long.
            std::thread::sleep(Duration::from_millis(10));
        }
        (0..CLOSE_POLLS).any(|_| {
            std::hint::spin_loop();
            places
                .iter()
                .all(|place| place.is_marked.load(Acquire) == 0)
        })
    }

    /// Whether every access that began before the close has ended, or its process has.
    pub fn is_vacant(&self) -> bool {
        let mut places = self.roster().into_iter().flat_map(Roster::used);
        // The load pairs with the store that ends a `Visit`.
        places.all(|place| {
            place.is_marked.load(Acquire) == 0
                || Process(place.holder.load(Relaxed)).is_alive() == Some(false)
        })
    }
}

impl Drop for Mappable {
    fn drop(&mut self) {
        // It only lets peers notice: what they still store lands in pages that are theirs alone.
        if let Some(roster) = self.roster() {
            roster.is_open.store(0, Relaxed);
        }
    }
}

/// Whether the owner of an imported host allocation still has it registered.
pub fn is_open(import: &Import) -> bool {
    // SAFETY: the import keeps the mapping alive during the load.
    unsafe { Roster::of(&import.region) }.is_some_and(|roster| roster.is_open.load(Relaxed) != 0)
}

/// One worker's place in the roster of a peer's allocation.
pub struct Seat {
    // Both lie in the import, and are not handed out for longer than this lives.
    is_open: &'static AtomicU32,
    place: &'static Place,
    needs_fence: bool,
    origin: Origin,
    import: Arc<Import>,
}

/// An access to a peer's allocation, for whose end its deregistration waits.
pub struct Visit<'a>(&'a Place);

impl Seat {
    /// `None` if the roster is full, or if the owner could not tell when this process has died.
    pub fn take(import: &Arc<Import>) -> Option<Self> {
        // SAFETY: the seat keeps the import, and so the mapping.
        let roster = unsafe { Roster::of(&import.region) }?;
        // If the owner goes by the same name here, the two see the same processes.
        let sees_owner = Process(roster.owner.load(Relaxed)).is_alive() == Some(true);
        let own = Process::own().filter(|_| sees_owner)?;
        let claim = |is_free: fn(u64) -> bool| {
            roster.places.iter().position(|Place { holder, .. }| {
                let old = holder.load(Relaxed);
                is_free(old) && holder.compare_exchange(old, own.0, SeqCst, Relaxed).is_ok()
            })
        };
        let index = claim(|holder| holder == 0)
            .or_else(|| claim(|holder| Process(holder).is_alive() == Some(false)))?;
        roster.places[index].is_marked.store(0, Relaxed);
        roster.used.fetch_max(index as u32 + 1, SeqCst);
        // Pairs with the fence in `Mappable::close`: that sees the seat, or every visit the close.
        fence(SeqCst);
        let is_spared = roster.has_barrier.load(Relaxed) != 0
            && membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
        Some(Self {
            is_open: &roster.is_open,
            place: &roster.places[index],
            needs_fence: !is_spared,
            origin: Origin::here(),
            import: import.clone(),
        })
    }

    pub fn is_in(&self, import: &Arc<Import>) -> bool {
        Arc::ptr_eq(&self.import, import)
    }

    /// Begins an access, unless the owner has closed the roster.
    #[inline(always)]
    pub fn visit(&self) -> Option<Visit<'_>> {
        // Without this first look, a peer that keeps trying could keep its seat marked.
        if self.is_open.load(Relaxed) == 0 {
            return None;
        }
        self.place.is_marked.store(1, Relaxed);
        let visit = Visit(self.place);
        // Pairs with the fence in `Mappable::close`, or is made one by its `membarrier`.
        if self.needs_fence {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        (self.is_open.load(Relaxed) != 0).then_some(visit)
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the owner's loads, which so come after the access.
        self.0.is_marked.store(0, Release);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // In a forked child, the seat is still the parent's.
        if !self.origin.is_inherited() {
            // Pairs with the load in `Mappable::close`.
            self.place.holder.store(0, Release);
        }
    }
}
