//! Lets a peer's GPU write into this process's memory, and takes that back without the peer's help.
//!
//! A permit is a word in a page that both map: a serial number and a state. The writer changes it from
//! open to writing before it starts its copy, and the owner revokes it by changing it from open to zero,
//! so only one of them succeeds. A write that has begun is over when the word says so, or its process
//! has died.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use memlane_plugin_api::Region;
use slab::Slab;

use super::mappable::Mappable;
use super::peer_pins::PinnedWindow;
use super::process::Process;
use super::staging::{Staged, Staging};
use crate::log::log;
use crate::plugin::sharing::{Import, SharingPlugin};
use crate::wire::control::PermitKey;

const SLOTS: usize = 1024;
/// The states lie below the serial number.
const OPEN: u32 = 1;
const WRITING: u32 = 2;
const ENDED: u32 = 3;
const SERIAL_STEP: u32 = 4;
/// A GPU that has failed ends no write, so the end of a worker waits only this long for one.
const PATIENCE: Duration = Duration::from_secs(10);

/// # Safety
/// `page` is whole pages of host memory that stay mapped during `'a`.
unsafe fn word_in<'a>(page: &Region, slot: usize) -> Option<&'a AtomicU32> {
    let address = page.base + (slot * size_of::<u32>()) as u64;
    // SAFETY: the caller's promise. It lies in the pages, is aligned, and is valid with any contents.
    (slot < SLOTS && page.contains(address, 4)).then(|| unsafe { &*(address as *const AtomicU32) })
}

/// One that is out. It must end in `Permits::free` or `Permits::orphan`.
pub struct Permit(usize);

struct Granted {
    serial: u32,
    writer: Process,
    /// It is for the application's memory.
    is_direct: bool,
}

/// The owner's side.
#[derive(Default)]
pub struct Permits {
    page: Option<Mappable>,
    granted: Slab<Granted>,
    serial: u32,
    /// Staging buffers that nobody wants, but that a peer is still writing.
    orphans: Vec<(Permit, Staged)>,
}

impl Permits {
    /// `None` if there is no room for another.
    pub fn grant(
        &mut self,
        sharing: &Arc<SharingPlugin>,
        writer: Process,
        is_direct: bool,
    ) -> Option<(Permit, PermitKey)> {
        if self.page.is_none() {
            self.page = Mappable::new(sharing, SLOTS * size_of::<u32>()).ok();
        }
        self.serial = self.serial.wrapping_add(SERIAL_STEP);
        let (slot, serial) = (self.granted.vacant_key(), self.serial);
        // Pairs with the exchange in `Writing::begin`, which so follows the last use of the target.
        self.word(slot)?.store(serial | OPEN, Release);
        let key = PermitKey {
            page: self.page.as_ref()?.share(),
            slot: slot as u16,
            serial,
        };
        let granted = Granted {
            serial,
            writer,
            is_direct,
        };
        Some((Permit(self.granted.insert(granted)), key))
    }

    fn word(&self, slot: usize) -> Option<&AtomicU32> {
        // SAFETY: the page is mapped while this lives.
        unsafe { word_in(&self.page.as_ref()?.allocation.region, slot) }
    }

    /// From now on no write begins. Returns whether none is under way either.
    pub fn revoke(&self, permit: &Permit) -> bool {
        let Granted { serial, writer, .. } = self.granted[permit.0];
        // Pairs with the store that ends the write.
        let revoke = |word: &AtomicU32| word.compare_exchange(serial | OPEN, 0, AcqRel, Acquire);
        self.word(permit.0).map(revoke) != Some(Err(serial | WRITING))
            || writer.is_alive() == Some(false)
    }

    /// Ends one under which nothing is written any more.
    pub fn free(&mut self, permit: Option<Permit>) {
        if let Some(permit) = permit {
            self.granted.remove(permit.0);
        }
    }

    /// Keeps a staging buffer out of its pool until the write into it is over.
    pub fn orphan(&mut self, permit: Permit, staged: Staged) {
        self.orphans.push((permit, staged));
    }

    pub fn sweep(&mut self, staging: &mut Staging) {
        while let Some(at) = (self.orphans.iter()).position(|(permit, _)| self.revoke(permit)) {
            let (permit, staged) = self.orphans.swap_remove(at);
            self.free(Some(permit));
            staging.give_back(Some(staged));
        }
    }
}

impl Drop for Permits {
    /// What peers still write to staging buffers lands in pages that are theirs alone.
    fn drop(&mut self) {
        let start = Instant::now();
        let is_busy =
            |(slot, granted): (_, &Granted)| !self.revoke(&Permit(slot)) && granted.is_direct;
        while self.granted.iter().filter(|&one| is_busy(one)).count() > 0 {
            if start.elapsed() > PATIENCE {
                return log!(
                    WARN,
                    "a peer's GPU has not finished writing into a receive buffer"
                );
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// The writer's side. Dropping it ends the write, so it must outlive the copy.
pub struct Writing {
    /// It points into the page, and is not handed out.
    word: &'static AtomicU32,
    serial: u32,
    pinned: Option<Arc<PinnedWindow>>,
    _page: Arc<Import>,
}

impl Writing {
    /// `None` if the permit was revoked. With the page `pinned`, the GPU itself ends the write, so that
    /// the owner never waits for this process's progress.
    pub fn begin(
        key: &PermitKey,
        page: Arc<Import>,
        pinned: Option<Arc<PinnedWindow>>,
    ) -> Option<Self> {
        // SAFETY: the result keeps the import, which is host memory.
        let word = unsafe { word_in(&page.region, key.slot.into()) }?;
        let serial = key.serial;
        // Pairs with the store in `Permits::grant`.
        (word.compare_exchange(serial | OPEN, serial | WRITING, AcqRel, Relaxed)).ok()?;
        Some(Self {
            word,
            serial,
            pinned,
            _page: page,
        })
    }

    /// Where the GPU is to store what, behind the last copy.
    pub fn flag(&self) -> Option<(u64, u32)> {
        Some((
            self.pinned.as_ref()?.on_device(self.word),
            self.serial | ENDED,
        ))
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        // Pairs with the exchange in `Permits::revoke`. If the GPU was first, the word may be another's.
        let (writing, ended) = (self.serial | WRITING, self.serial | ENDED);
        _ = (self.word).compare_exchange(writing, ended, Release, Relaxed);
    }
}
