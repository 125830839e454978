//! The remote keys that C holds by number. They belong to the context, and each worker keeps those that
//! it has used, so that it looks one up without a lock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use memlane::{Error, RemoteKey, Result};
use slotmap::{DefaultKey, Key, KeyData, SecondaryMap, SlotMap};

use crate::handle::stale;

struct Entry {
    key: RemoteKey,
    /// It orders nothing: the entry stays valid for whoever has it.
    is_released: AtomicBool,
}

type Table = SlotMap<DefaultKey, Arc<Entry>>;

pub struct ContextKeys {
    table: Mutex<Table>,
    process: u32,
    /// What serves in a forked child, where a thread that no longer exists may hold the lock.
    successor: OnceLock<Arc<Self>>,
}

impl ContextKeys {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            table: Mutex::default(),
            process: std::process::id(),
            successor: OnceLock::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn release(&self, id: DefaultKey) -> bool {
        let entry = self.lock().remove(id);
        (entry.inspect(|entry| entry.is_released.store(true, Relaxed))).is_some()
    }
}

pub struct Keys {
    context: Arc<ContextKeys>,
    /// Each with whether this worker made it.
    known: SecondaryMap<DefaultKey, (Arc<Entry>, bool)>,
    /// After so many more have become known, those that other workers have released are dropped.
    until_sweep: usize,
}

#[cold]
fn stale_key(key: u64) -> Error {
    stale(key, "remote key")
}

#[inline]
fn id_of(key: u64) -> Result<DefaultKey> {
    let id = KeyData::from_ffi(key);
    (id.as_ffi() == key)
        .then(|| id.into())
        .ok_or_else(|| stale_key(key))
}

impl Keys {
    pub fn new(mut context: &Arc<ContextKeys>) -> Self {
        while context.process != std::process::id() {
            context = context.successor.get_or_init(ContextKeys::new);
        }
        Self {
            context: context.clone(),
            known: SecondaryMap::new(),
            until_sweep: 0,
        }
    }

    pub fn insert(&mut self, key: RemoteKey) -> Result<u64> {
        let mut table = self.context.lock();
        // This may double both tables.
        if table.len() >= table.capacity().max(64) {
            memlane::check_memory(2 * table.len() * 64, "keep a remote key")?;
        }
        let entry = Arc::new(Entry {
            key,
            is_released: AtomicBool::new(false),
        });
        let id = table.insert(entry.clone());
        drop(table);
        self.remember(id, entry, true);
        Ok(id.data().as_ffi())
    }

    fn remember(&mut self, id: DefaultKey, entry: Arc<Entry>, is_own: bool) {
        if self.until_sweep == 0 {
            (self.known).retain(|_, (entry, _)| !entry.is_released.load(Relaxed));
            self.until_sweep = self.known.len() + 1;
        }
        self.until_sweep -= 1;
        self.known.insert(id, (entry, is_own));
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&RemoteKey> {
        let (entry, _) = self.known.get(id_of(key).ok()?)?;
        (!entry.is_released.load(Relaxed)).then_some(&entry.key)
    }

    /// Makes sure that this worker knows the key.
    #[cold]
    fn fetch(&mut self, key: u64) -> Result<()> {
        let id = id_of(key)?;
        let entry = self.context.lock().get(id).cloned();
        entry
            .map(|entry| self.remember(id, entry, false))
            .ok_or_else(|| stale_key(key))
    }

    #[inline]
    pub fn find<const N: usize>(&mut self, keys: [u64; N]) -> Result<[&RemoteKey; N]> {
        for key in keys {
            if self.get(key).is_none() {
                self.fetch(key)?;
            }
        }
        let found = keys.map(|key| self.get(key));
        match found.iter().position(Option::is_none) {
            None => Ok(found.map(Option::unwrap)),
            Some(released) => Err(stale_key(keys[released])),
        }
    }

    pub fn release(&mut self, key: u64) -> Result<()> {
        let id = id_of(key)?;
        self.known.remove(id);
        (self.context.release(id).then_some(())).ok_or_else(|| stale_key(key))
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        for (id, _) in self.known.iter().filter(|(_, (_, is_own))| *is_own) {
            self.context.release(id);
        }
    }
}
