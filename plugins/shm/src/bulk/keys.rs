//! The table of registered memory. It lies in the control segment, so that a peer that reads the
//! memory on its own can check, afterwards, that it was registered all along.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use memlane_plugin_api::{Error, Region, Result, Status};
use slab::Slab;
use zerocopy::{Immutable, IntoBytes};

use crate::cpu::prefetch;
use crate::layout::{ControlSegment, REGISTRATIONS};
use crate::sharing::Window;

/// The packed key of a range in a shared allocation. Any other range has only the first field.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct MappedKey {
    pub key: u64,
    pub window: Window,
}

/// The owner's private copy, which no peer can change. A key is a serial number and an index.
#[derive(Default)]
pub struct Keys {
    entries: Slab<Entry>,
    serial: u64,
    /// How many of them are the payloads of rendezvous sends.
    sends: usize,
}

struct Entry {
    key: u64,
    base: u64,
    length: u64,
    /// It was registered with `ACCESS_RENDEZVOUS`.
    is_send: bool,
}

fn index(key: u64) -> usize {
    key as usize % REGISTRATIONS
}

impl Keys {
    #[inline]
    pub fn insert(
        &mut self,
        control: &ControlSegment,
        base: u64,
        length: u64,
        is_send: bool,
    ) -> Result<u64> {
        let entry = self.entries.vacant_entry();
        let shared = control.registrations.get(entry.key()).ok_or_else(|| {
            Error::new(
                Status::LIMIT,
                format!("all {REGISTRATIONS} registrations are in use"),
            )
        })?;
        self.serial += 1;
        let key = self.serial * REGISTRATIONS as u64 + entry.key() as u64;
        entry.insert(Entry {
            key,
            base,
            length,
            is_send,
        });
        self.sends += usize::from(is_send);
        shared.base.store(base, Relaxed);
        shared.length.store(length, Relaxed);
        // Pairs with the first load in `peer_covers`.
        shared.stamp.store(key, Release);
        Ok(key)
    }

    pub fn remove(&mut self, control: &ControlSegment, key: u64) {
        if let Some(entry) = self.entries.try_remove(index(key)) {
            self.sends -= usize::from(entry.is_send);
            control.registrations[index(key)].stamp.store(0, Relaxed);
            // Pairs with the fence in `peer_covers`: this precedes any reuse of the memory.
            fence(Release);
        }
    }

    pub fn covers(&self, key: u64, address: u64, length: u64) -> bool {
        self.entries.get(index(key)).is_some_and(|entry| {
            entry.key == key && Region::host(entry.base, entry.length).contains(address, length)
        })
    }

    pub fn is_sending(&self) -> bool {
        self.sends > 0
    }
}

/// Starts the cache miss of a `peer_covers` that is soon to come.
#[inline]
pub fn prefetch_entry(control: &ControlSegment, key: u64) {
    prefetch(&control.registrations[index(key)]);
}

/// Whether the peer's key covers the range, as seen after everything that this side read before.
pub fn peer_covers(control: &ControlSegment, key: u64, address: u64, length: u64) -> bool {
    let shared = &control.registrations[index(key)];
    let is_current = key != 0 && shared.stamp.load(Acquire) == key;
    let range = Region::host(shared.base.load(Relaxed), shared.length.load(Relaxed));
    fence(Acquire);
    is_current && range.contains(address, length) && shared.stamp.load(Relaxed) == key
}

#[cold]
pub fn not_covered() -> Error {
    Error::new(Status::ACCESS, "the range is not registered under this key")
}
