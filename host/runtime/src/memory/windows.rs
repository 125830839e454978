//! The parts of device allocations that a copier has mapped. A pool may be far larger than what can be
//! pinned, so only the windows that are reused are, within one budget for the context.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use memlane_plugin_api::Region;

use super::devices::Devices;
use super::resident::Resident;
use crate::log::log;
use crate::plugin::copier::Attachment;

const WINDOW: u64 = 2 << 20;
/// A pin costs as much as hundreds of small copies, so only windows that are reused get one.
const USES_BEFORE_PIN: u32 = 4;
/// After this many nanoseconds, an unused pin gives way to another, and a window that found no room
/// tries again.
const TURN: u64 = 1_000_000_000;

/// The first byte and the length of the windows of `size` that hold a range of an allocation.
pub fn window_around(region: &Region, (address, length): (u64, u64), size: u64) -> (u64, u64) {
    let offset = address - region.base;
    let start = offset - offset % size;
    let end = (offset + length).next_multiple_of(size).min(region.length);
    (region.base + start, end - start)
}

/// The bytes from an address in an allocation to the end of its window.
pub fn left_in_window(region: &Region, address: u64) -> usize {
    (WINDOW - (address - region.base) % WINDOW) as usize
}

/// An attachment that counts against the budget while it lives.
pub struct Pin {
    pub attachment: Attachment,
    copier: usize,
    _charge: Charge,
}

struct Charge {
    bytes: u64,
    pinned: Arc<AtomicU64>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.pinned.fetch_sub(self.bytes, Relaxed);
    }
}

/// Its counts order nothing.
pub struct PinBudget {
    limit: u64,
    pinned: Arc<AtomicU64>,
}

impl PinBudget {
    pub fn new(limit: u64) -> Self {
        let pinned = Arc::default();
        Self { limit, pinned }
    }

    pub fn is_used(&self) -> bool {
        self.pinned.load(Relaxed) > 0
    }

    fn charge(&self, bytes: u64) -> Option<Charge> {
        let add = |pinned: u64| Some(pinned + bytes).filter(|&sum| sum <= self.limit);
        self.pinned.fetch_update(Relaxed, Relaxed, add).ok()?;
        let pinned = self.pinned.clone();
        Some(Charge { bytes, pinned })
    }
}

/// Times are on the clock of `Devices`.
enum State {
    Wanted { times: u32 },
    Pinned { pin: Arc<Pin>, last_use: u64 },
    Refused { until: u64 },
}

/// Those of one allocation, by first byte and length.
#[derive(Default)]
pub struct Windows(Mutex<HashMap<(u64, u64), State>>);

impl Windows {
    fn lock(&self) -> MutexGuard<'_, HashMap<(u64, u64), State>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_pins(&self) -> bool {
        (self.lock().values()).any(|state| matches!(state, State::Pinned { .. }))
    }

    fn unpin_idle(&self, now: u64) {
        let is_idle = |state: &State| matches!(*state, State::Pinned { last_use, .. } if now.saturating_sub(last_use) > TURN);
        self.lock().retain(|_, state| !is_idle(state));
    }
}

impl Devices {
    /// What `copier` needs to copy a range of the allocation, once that has been wanted often enough.
    pub fn attachment(
        &self,
        resident: &Resident,
        copier: usize,
        range: (u64, u64),
    ) -> Option<Arc<Pin>> {
        if !resident.is_fixed() {
            return None;
        }
        let (window, now) = (window_around(&resident.region, range, WINDOW), self.now());
        let mut windows = resident.windows.lock();
        match windows.entry(window).or_insert(State::Wanted { times: 0 }) {
            State::Pinned { pin, last_use } => {
                *last_use = now;
                return (pin.copier == copier).then(|| pin.clone());
            }
            State::Wanted { times } if *times + 1 < USES_BEFORE_PIN => {
                *times += 1;
                return None;
            }
            State::Refused { until } if now < *until => return None,
            // Other workers go without it meanwhile.
            due => *due = State::Refused { until: now + TURN },
        }
        drop(windows);
        let pin = self.pin(resident, copier, window);
        if pin.is_none() {
            self.counters.get("fallback.pin").fetch_add(1, Relaxed);
        }
        pin
    }

    fn pin(&self, resident: &Resident, copier: usize, window: (u64, u64)) -> Option<Arc<Pin>> {
        let ((base, length), now) = (window, self.now());
        let charge = self.pin_budget.charge(length).or_else(|| {
            let pinned = self.residents(|other| other.windows.has_pins());
            pinned
                .iter()
                .for_each(|other| other.windows.unpin_idle(now));
            self.pin_budget.charge(length)
        })?;
        let plugin = &self.copiers[copier].plugin;
        let region = Region {
            base,
            length,
            ..resident.region
        };
        let attached = (resident.plugin).inside(region.context, || plugin.attach(&region));
        let name = plugin.plugin_name();
        let attached =
            attached.inspect_err(|error| log!(INFO, "{name} cannot pin a buffer: {error}"));
        let pin = attached.ok().map(|attachment| {
            Arc::new(Pin {
                attachment,
                copier,
                _charge: charge,
            })
        });
        let state = match pin.clone() {
            Some(pin) => State::Pinned { pin, last_use: now },
            None => State::Refused { until: u64::MAX },
        };
        resident.windows.lock().insert(window, state);
        pin
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_its_range_and_stays_in_its_allocation() {
        let around = |range| window_around(&Region::host(1005, 250), range, 100);
        assert_eq!(around((1005, 100)), (1005, 100));
        assert_eq!(around((1104, 2)), (1005, 200));
        assert_eq!(around((1205, 1)), (1205, 50));
    }
}
