//! A worker's cache of its peers' allocations.
//!
//! An import keeps the peer's memory alive. One of device memory is closed when the peer says that it
//! has freed that, or offers another allocation at the same addresses, and is capped in bytes and in
//! age besides. Host allocations say themselves when they are freed.
//!
//! Imports go during progress, which a stream may be waiting for, so their close does not wait for
//! the device. Only a budget of zero, which promises a close before completion, does.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use memlane_plugin_api::Region;

use super::devices::RETRY_AGE;
use super::mappable::{HazardSlot, is_open};
use super::peer_pins::{HOST_WINDOW, PinnedWindow, Unpinner};
use super::resident::{ContextKey, Resident};
use crate::ErrorKind;
use crate::config::Settings;
use crate::log::log;
use crate::plugin::sharing::{Import, SharingPlugin};
use crate::wire::key::Share;

/// Drivers also limit the number of mappings, and each may hold a descriptor.
const MAX_IMPORTS: usize = 512;

/// The peer, and the base and identity in its address space.
type Key = (u64, u64, u64);

fn key_of(peer: u64, share: &Share) -> Key {
    (peer, share.base, share.identity)
}

struct Entry {
    end: u64,
    is_joined: bool,
    /// Those of host memory that a GPU has needed, by number. `None` where pinning failed.
    windows: HashMap<(ContextKey, u64), Option<Arc<PinnedWindow>>>,
    /// One for each context that needed it. `None` where the import failed.
    mappings: Vec<(Option<ContextKey>, Option<Arc<Import>>)>,
    /// The hazard slot in a host allocation, while a remote key has it.
    slot: Weak<HazardSlot>,
    /// What counts against the budget: nothing for host memory.
    bytes: u64,
    /// Its place in the order of use.
    turn: u64,
    /// Set at the first sweep after a use.
    idle_since: Option<Duration>,
}

/// Whether another context than that of `near` holds the mapping. The application may have destroyed
/// that one since, which only the plugin can tell, so each use imports it again.
fn is_borrowed(import: Option<&Import>, near: Option<&Resident>) -> bool {
    (import.zip(near))
        .is_some_and(|(import, near)| ![0, near.region.context].contains(&import.region.context))
}

pub struct Imports {
    entries: BTreeMap<Key, Entry>,
    unpinner: Arc<Unpinner>,
    /// The hazard slots in open tables. A remote key may keep one beyond its entry.
    slots: Vec<Weak<HazardSlot>>,
    bytes: u128,
    turn: u64,
    budget: u128,
    pub max_age: Duration,
}

impl Imports {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (budget, max_age) = (
            settings.size("import_cache_size").into(),
            settings.duration("import_cache_age"),
        );
        Self {
            entries: BTreeMap::new(),
            unpinner: Arc::default(),
            slots: Vec::new(),
            bytes: 0,
            turn: 0,
            budget,
            max_age,
        }
    }

    /// The mapping of `share` for copies into `near`, or into host memory without it. It is at
    /// least as long as `share` says.
    pub fn get(
        &mut self,
        peer: u64,
        share: &Share,
        plugin: &Arc<SharingPlugin>,
        near: Option<&Resident>,
    ) -> Option<Arc<Import>> {
        let (key, end, context) = (
            key_of(peer, share),
            share.base.checked_add(share.length)?,
            near.map(Resident::context),
        );
        if self.entries.get(&key).is_none_or(|entry| entry.end != end) {
            self.remove(key);
            let below = self.entries.range((peer, 0, 0)..(peer, end, 0));
            let is_freed = |old: &Entry| old.end > share.base && !old.is_joined && !share.is_joined;
            let freed = below.filter_map(|(&key, old)| is_freed(old).then_some(key));
            for key in freed.collect::<Vec<_>>() {
                self.remove(key);
            }
            let bytes = if plugin.is_for_host() {
                0
            } else {
                share.length
            };
            self.make_room(bytes.into());
            self.bytes += u128::from(bytes);
            self.entries.insert(
                key,
                Entry {
                    end,
                    is_joined: share.is_joined,
                    windows: HashMap::default(),
                    mappings: Vec::new(),
                    slot: Weak::new(),
                    bytes,
                    turn: 0,
                    idle_since: None,
                },
            );
        }
        let entry = self.entries.get_mut(&key)?;
        self.turn += 1;
        (entry.turn, entry.idle_since) = (self.turn, None);
        let known = (entry.mappings.iter()).position(|(known, _)| *known == context);
        let import = match known.map(|index| &entry.mappings[index].1) {
            Some(import) if !is_borrowed(import.as_deref(), near) => import.clone(),
            _ => {
                let import = plugin.import(
                    &share.handle,
                    &near.map_or(Region::host(0, 0), |near| near.region),
                );
                let import = match import {
                    Ok(import) => Some(import),
                    Err(error) => {
                        log!(
                            INFO,
                            "{} cannot map a peer's buffer: {error}",
                            plugin.lane()
                        );
                        if error.kind() == ErrorKind::Limit {
                            // That may pass, so the next message tries again.
                            self.remove(key);
                            return None;
                        }
                        None
                    }
                };
                let import = import
                    .map(|import| import.lingering(self.budget > 0))
                    .filter(|import| import.region.length >= share.length)
                    .map(Arc::new);
                // The old import goes only now, so a mapping that still exists stays open.
                match known {
                    Some(index) => entry.mappings[index].1.clone_from(&import),
                    None => entry.mappings.push((context, import.clone())),
                }
                import
            }
        };
        // What cannot be kept is closed when its operation ends.
        if self.bytes > self.budget && entry.bytes > 0 {
            self.remove(key);
        }
        import
    }

    /// This worker's hazard slot in a host allocation that `get` has just returned for `share`.
    pub fn hazard_slot(
        &mut self,
        peer: u64,
        share: &Share,
        import: &Arc<Import>,
    ) -> Option<Arc<HazardSlot>> {
        let entry = self.entries.get_mut(&key_of(peer, share))?;
        if let Some(known) = entry.slot.upgrade().filter(|slot| slot.is_in(import)) {
            return Some(known);
        }
        let slot = Arc::new(HazardSlot::take(import)?);
        entry.slot = Arc::downgrade(&slot);
        // Without a sweep in between, dead ones would pile up.
        while self.slots.pop_if(|last| last.strong_count() == 0).is_some() {}
        self.slots.push(entry.slot.clone());
        Some(slot)
    }

    /// The window around `offset` in a host allocation that `get` has just returned for `share` and
    /// `near`, pinned for that.
    pub fn pinned_window(
        &mut self,
        (peer, share): (u64, &Share),
        (import, offset): (&Arc<Import>, u64),
        near: &Resident,
    ) -> Option<Arc<PinnedWindow>> {
        let windows = &mut self.entries.get_mut(&key_of(peer, share))?.windows;
        let pin = || {
            PinnedWindow::new(import, offset, near, &self.unpinner)
                .inspect_err(|error| log!(INFO, "cannot pin a peer's host memory: {error}"))
                .map(Arc::new)
                .ok()
        };
        (windows
            .entry((near.context(), offset / HOST_WINDOW))
            .or_insert_with(pin))
        .clone()
    }

    fn make_room(&mut self, bytes: u128) {
        loop {
            let crowded = self.entries.len() >= MAX_IMPORTS;
            if !crowded && (bytes > self.budget || self.bytes + bytes <= self.budget) {
                return;
            }
            let oldest = self
                .entries
                .iter()
                .filter(|(_, entry)| crowded || entry.bytes > 0)
                .min_by_key(|(_, entry)| entry.turn);
            let Some((&key, _)) = oldest else { return };
            self.remove(key);
        }
    }

    fn remove(&mut self, key: Key) {
        self.bytes -= self
            .entries
            .remove(&key)
            .map_or(0, |entry| u128::from(entry.bytes));
    }

    fn retain(&mut self, mut keep: impl FnMut(u64, &mut Entry) -> bool) {
        self.entries.retain(|&(peer, ..), entry| keep(peer, entry));
        self.bytes = self
            .entries
            .values()
            .map(|entry| u128::from(entry.bytes))
            .sum();
    }

    pub fn forget_freed(&mut self, peer: u64, base: u64, identity: u64) {
        self.remove((peer, base, identity));
    }

    pub fn forget_peer(&mut self, gone: u64) {
        self.retain(|peer, _| peer != gone);
    }

    pub fn sweep(&mut self, now: Duration) {
        self.slots
            .retain(|slot| slot.upgrade().is_some_and(|slot| !slot.acknowledge_close()));
        let max_age = self.max_age;
        self.retain(|_, entry| {
            let age = now - *entry.idle_since.get_or_insert(now);
            let has_failed = entry.mappings.iter().any(|(_, import)| import.is_none());
            let young = age <= max_age && (age <= RETRY_AGE || !has_failed);
            let host = entry
                .mappings
                .iter()
                .filter_map(|(_, import)| import.as_ref())
                .find(|import| import.plugin.is_for_host());
            host.map_or(young, |import| is_open(import))
        });
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether it has host memory, whose owner wakes nobody when it closes that.
    pub fn has_host_memory(&self) -> bool {
        !self.slots.is_empty() || self.entries.values().any(|entry| entry.bytes == 0)
    }
}

impl Drop for Imports {
    fn drop(&mut self) {
        self.unpinner.end();
    }
}
