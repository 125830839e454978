//! Lets go of what a worker keeps for memory that has been freed or has long been idle, and tells the
//! peers that may have mapped it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;

use super::{Core, Lanes, PeerId, Waiter};
use crate::memory::resident::Resident;
use crate::wire::control::Control;

/// How long a worker may sleep while others may close memory that it uses, since that wakes nobody.
const CLOSE_POLL: Duration = Duration::from_millis(500);

/// The device allocations that were shared with peers, by peer, base and identity.
#[derive(Default)]
pub struct Exports {
    shared: HashMap<(PeerId, u64, u64), Weak<Resident>>,
    next_check: Duration,
}

impl Exports {
    pub fn add(&mut self, peer: PeerId, device: &Arc<Resident>) {
        let key = (peer, device.region.base, device.region.identity);
        self.shared.insert(key, Arc::downgrade(device));
    }
}

impl Core {
    /// Whether it keeps anything that would keep freed device memory alive. Only then does its
    /// housekeeping call a driver.
    fn watches_for_frees(&self) -> bool {
        !self.exports.shared.is_empty()
            || self.registrations.has_device_keys()
            || self.copies.has_attached && self.devices.pin_budget.is_used()
    }

    pub(in crate::protocol) fn age_caches(&mut self, lanes: &mut Lanes, now: Duration) {
        self.devices.sweep(now);
        if now >= self.exports.next_check && self.watches_for_frees() {
            self.exports.next_check = now.saturating_add(self.devices.free_check_interval);
            self.devices.forget_freed();
            self.announce_frees();
        }
        self.imports.sweep(now);
        self.registrations.sweep(lanes, now, self.imports.max_age);
        self.copies.permits.sweep(&mut self.copies.staging);
    }

    fn announce_frees(&mut self) {
        let mut freed = Vec::new();
        self.exports.shared.retain(|&key, device| {
            let is_open =
                (self.peers.get(key.0)).is_some_and(|peer| peer.is_open() && !peer.is_closing());
            let is_freed = device.strong_count() == 0;
            freed.extend((is_open && is_freed).then_some(key));
            is_open && !is_freed
        });
        for (peer, base, identity) in freed {
            self.queue_control(peer, Control::Freed { base, identity }, Waiter::Nobody);
        }
    }

    /// How long the caches let the worker sleep. With `uses_handles`, it must also see others' closes.
    pub(in crate::protocol) fn ageing_poll(&self, uses_handles: bool) -> Option<Duration> {
        let half_age = self.imports.max_age / 2;
        let polls = [
            (uses_handles || self.imports.has_host_memory() || self.registrations.has_host_keys())
                .then_some(CLOSE_POLL),
            (self.watches_for_frees()).then_some(self.devices.free_check_interval),
            (!self.imports.is_empty() || self.devices.has_entries()).then_some(half_age),
        ];
        Some(polls.into_iter().flatten().min()?.min(half_age))
    }
}
