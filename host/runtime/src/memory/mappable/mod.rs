//! Host memory that peers on the node map, and how its owner learns that they have stopped using it.
//!
//! The allocation ends in a table of hazard slots, on pages that the application is not given. Each
//! worker that maps it holds a slot. The owner closes the table, and waits until no living process
//! has an active slot. So a peer that is idle, or is stopped between accesses, is not waited for.
//!
//! That needs `membarrier`. If the owner lacks it from the start, peers run their own fences. If a
//! filter forbids it later, the owner waits until each peer's housekeeping has seen the close.

mod hazard;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memlane_plugin_api::Region as Range;
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use self::hazard::Accessor;
pub use self::hazard::Hazard;
use super::pages::whole_pages;
use super::process::Process;
use crate::Result;
use crate::fork::Origin;
use crate::plugin::sharing::{Export, Import, SharedAllocation, SharingPlugin};
use crate::wire::key::Share;

/// With its head it has 32 KiB, of which only the pages with slots in use are ever touched.
type Table = hazard::Table<511>;
/// The polls of the slots before the owner leaves them to housekeeping. A short access ends
/// meanwhile.
const CLOSE_POLLS: usize = 64;

/// The table of a mapping, here or in an importer, if it is long enough to have one.
///
/// # Safety
/// `mapping` is whole pages of host memory that stay mapped during `'a`.
unsafe fn table_of<'a>(mapping: &Range) -> Option<&'a Table> {
    let offset = mapping.length.checked_sub(size_of::<Table>() as u64)?;
    // SAFETY: the caller's promise. It is aligned, all atomic, and valid with any contents.
    Some(unsafe { &*((mapping.base + offset) as *const Table) })
}

fn is_dead(process: u64) -> bool {
    Process(process).is_alive() == Some(false)
}

/// The owner's side.
pub struct Mappable {
    pub export: Export,
    pub allocation: SharedAllocation,
    /// What `Table::close` returned. One thread at a time uses it, so access is relaxed.
    is_fenced: AtomicBool,
}

impl Mappable {
    pub fn new(plugin: &Arc<SharingPlugin>, length: usize) -> Result<Self> {
        let length = whole_pages(length)? as u64 + whole_pages(size_of::<Table>())? as u64;
        let allocation = plugin.allocate(length)?;
        let mappable = Self {
            export: plugin.export(&allocation.region)?,
            allocation,
            is_fenced: AtomicBool::new(false),
        };
        let has_barrier = membarrier_query().contains_command(MembarrierCommand::GlobalExpedited);
        if let Some(table) = mappable.table() {
            table.open(Process::own().map_or(0, |own| own.0), has_barrier);
        }
        Ok(mappable)
    }

    /// What a peer needs to map it.
    pub fn share(&self) -> Share {
        self.export.share(&self.allocation.region)
    }

    fn table(&self) -> Option<&Table> {
        // SAFETY: the allocation is mapped while this lives.
        unsafe { table_of(&self.allocation.region) }
    }

    /// From now on no access begins. Returns whether none is under way either.
    pub fn close(&self) -> bool {
        let Some(table) = self.table() else {
            return true;
        };
        let is_fenced = table.close(|| membarrier(MembarrierCommand::GlobalExpedited).is_ok());
        self.is_fenced.store(is_fenced, Relaxed);
        (0..CLOSE_POLLS).any(|_| {
            std::hint::spin_loop();
            table.is_vacant(is_fenced, |_| false)
        })
    }

    /// Whether every access that began before the close has ended, or its process has.
    pub fn is_vacant(&self) -> bool {
        (self.table()).is_none_or(|table| table.is_vacant(self.is_fenced.load(Relaxed), is_dead))
    }
}

impl Drop for Mappable {
    fn drop(&mut self) {
        // What peers still store lands in pages that are theirs alone.
        self.table().inspect(|table| table.abandon());
    }
}

/// Whether the owner of an imported host allocation still has it registered.
pub fn is_open(import: &Import) -> bool {
    // SAFETY: the import keeps the mapping alive during the load.
    unsafe { table_of(&import.region) }.is_some_and(Table::is_open)
}

/// One worker's hazard slot in a peer's allocation.
pub struct HazardSlot {
    /// It points into the import, and is not handed out for longer than this lives.
    accessor: Accessor<'static>,
    origin: Origin,
    import: Arc<Import>,
}

impl HazardSlot {
    /// `None` if the table is full, or if the owner could not tell when this process has died.
    pub fn take(import: &Arc<Import>) -> Option<Self> {
        // SAFETY: the slot keeps the import, and so the mapping.
        let table = unsafe { table_of(&import.region) }?;
        // If the owner goes by the same name here, the two see the same processes.
        let sees_owner = Process(table.owner()).is_alive() == Some(true);
        let own = Process::own().filter(|_| sees_owner)?;
        let register = || membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
        Some(Self {
            accessor: table.acquire(own.0, is_dead, register)?,
            origin: Origin::here(),
            import: import.clone(),
        })
    }

    /// The address of a word in the owner's process, whose mapping starts at `base`, and its value. A
    /// process that has other bytes there is not the owner, whatever its number.
    pub fn owners_mark(&self, base: u64) -> Option<(u64, u64)> {
        // SAFETY: the slot keeps the import, and so the mapping.
        let table = unsafe { table_of(&self.import.region) }?;
        let offset = self.import.region.length - (size_of::<Table>() - Table::OWNER_OFFSET) as u64;
        Some((base.checked_add(offset)?, table.owner()))
    }

    pub fn is_in(&self, import: &Arc<Import>) -> bool {
        Arc::ptr_eq(&self.import, import)
    }

    /// Begins an access, unless the owner has closed the table.
    #[inline]
    pub fn protect(&self) -> Option<Hazard<'_>> {
        self.accessor.protect()
    }

    /// For housekeeping. Returns whether the table is closed, and if so tells the owner.
    pub fn acknowledge_close(&self) -> bool {
        self.accessor.acknowledge_close()
    }
}

impl Drop for HazardSlot {
    fn drop(&mut self) {
        // In a forked child, the slot is still the parent's.
        if !self.origin.is_inherited() {
            self.accessor.release();
        }
    }
}
