//! The memory that peers may read or write. Registering costs no system call, and a key is never
//! valid twice.

use memlane_plugin_api::{Error, Region, Registration, Result, Status};
use slab::Slab;

use crate::address::{VERSION, take};
use crate::frame::Span;

#[derive(Clone, Copy, PartialEq)]
pub struct Key {
    pub slot: u64,
    pub serial: u64,
}

impl Key {
    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        match (take(&mut bytes), take(&mut bytes), take(&mut bytes), bytes) {
            (Some([VERSION]), Some(slot), Some(serial), []) => Ok(Self {
                slot: u64::from_le_bytes(slot),
                serial: u64::from_le_bytes(serial),
            }),
            _ => Err(Error::new(
                Status::INVALID,
                "the tcp key is truncated, corrupt or newer",
            )),
        }
    }
}

struct Entry {
    serial: u64,
    base: u64,
    length: u64,
    access: u32,
}

pub struct Regions {
    entries: Slab<Entry>,
    serial: u64,
}

impl Regions {
    /// Serials start at a random number, so that another worker's keys do not fit.
    pub fn new(serial: u64) -> Self {
        Self {
            entries: Slab::new(),
            serial,
        }
    }

    /// # Safety
    /// The region stays valid for `access` until it is removed.
    pub unsafe fn insert(&mut self, region: &Region, access: u32) -> Registration {
        self.serial = self.serial.wrapping_add(1);
        let slot = self.entries.insert(Entry {
            serial: self.serial,
            base: region.base,
            length: region.length,
            access,
        }) as u64;
        let mut key = [VERSION; 17];
        key[1..9].copy_from_slice(&slot.to_le_bytes());
        key[9..].copy_from_slice(&self.serial.to_le_bytes());
        Registration::new(slot, &key)
    }

    pub fn remove(&mut self, slot: u64) {
        self.entries.try_remove(slot as usize);
    }

    /// Whether the whole span is registered for `access`, which is one `ACCESS_*` flag.
    pub fn allow(&self, span: &Span, access: u32) -> bool {
        self.entries
            .get(span.key.slot as usize)
            .is_some_and(|entry| {
                let end = (span.address.checked_sub(entry.base))
                    .and_then(|at| at.checked_add(span.length));
                entry.serial == span.key.serial
                    && entry.access & access != 0
                    && end.is_some_and(|end| end <= entry.length)
            })
    }
}
