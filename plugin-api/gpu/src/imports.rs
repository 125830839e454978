//! The process's mappings of its peers' memory. Each allocation is opened once, however often and for
//! whichever device it is imported.
//!
//! A close may wait for every stream of the device, and a stream may be waiting for the caller's
//! progress. So such a close never runs under the lock, a thread of ours makes those that need not
//! be prompt, and nobody waits for that thread longer than [`PATIENCE`].

use std::collections::{BTreeMap, VecDeque};
use std::process;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};

use super::contexts::{Context, delaying_exit};
use super::virtual_memory::{self, is_joined};
use super::{Driver, Mapping, VIRTUAL, lock, spawn};

/// A close that has taken this long is taken to be held up by a stream.
const PATIENCE: Duration = Duration::from_millis(200);
/// No more is mapped while this many closes are held up.
const MAX_CLOSING: usize = 64;

/// The identities of imports start here, apart from those that drivers give.
static NEXT_IMPORT: AtomicU64 = AtomicU64::new(1 << 63);

/// An allocation, as its owner knows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub process: u64,
    pub identity: u64,
    pub base: u64,
    pub length: u64,
}

impl Origin {
    /// Whether this allocation proves that the owner has freed `older`. Identities only grow,
    /// but for those of joined ranges, which overlap their own chunks.
    pub fn replaces(&self, older: &Self) -> bool {
        self.process == older.process
            && !is_joined(self.identity | older.identity)
            && self.identity > older.identity
            && self.base < older.base + older.length
            && older.base < self.base + self.length
    }

    /// Whether this allocation of our own process is still there.
    pub fn exists<D: Driver>(&self) -> bool {
        matches!(D::classify(self.base, self.length), Ok(Some(now))
            if (now.identity, now.base, now.length) == (self.identity, self.base, self.length))
    }
}

#[derive(Clone, Copy)]
struct Import {
    /// What its regions carry.
    identity: u64,
    origin: Origin,
    context: &'static Context,
    mapping: Mapping,
    users: usize,
}

impl Import {
    /// Nothing uses it any more.
    fn close<D: Driver>(&self) {
        if let Some(driver) = self.context.enter_to_free::<D>() {
            // SAFETY: the mapping is open in this context, and has left the table.
            unsafe {
                match self.mapping.method {
                    VIRTUAL => virtual_memory::close(&*driver, self.mapping),
                    _ => driver.close(self.mapping),
                }
            }
        }
    }
}

struct Closing {
    import: Import,
    since: Instant,
    /// Whether it is left to our thread.
    in_background: bool,
}

struct Table {
    /// By identity.
    open: BTreeMap<u64, Import>,
    /// Oldest first.
    closing: VecDeque<Closing>,
}

type Locked = MutexGuard<'static, Table>;

pub struct Imports {
    table: Mutex<Table>,
    /// Signals each change of `closing`.
    changed: Condvar,
    /// The process in which our thread runs, or zero. It changes under the lock, and orders nothing.
    closer: AtomicU32,
}

pub fn freed() -> Error {
    Error::new(Status::NOT_FOUND, "its owner has freed the GPU memory")
}

fn in_the_way() -> Error {
    let message = "an earlier mapping of the peer's GPU memory is in the way";
    Error::new(Status::LIMIT, message)
}

/// Lets `near` use a range that is mapped in `holder`.
pub fn bridge<D: Driver>(near: &Context, holder: &Context, base: u64, length: u64) -> Result<()> {
    if near.place.device == holder.place.device {
        return Ok(());
    }
    (near.enter::<D>()?).enable_access(near.place, holder.place, base, length)
}

impl Imports {
    pub const fn new() -> Self {
        Self {
            table: Mutex::new(Table {
                open: BTreeMap::new(),
                closing: VecDeque::new(),
            }),
            changed: Condvar::new(),
            closer: AtomicU32::new(0),
        }
    }

    /// Maps another process's allocation, by `open` unless it is mapped already. Gives the import's
    /// identity, its address, and the name of the context that holds it and with which it dies.
    pub fn map<D: Driver>(
        &'static self,
        origin: Origin,
        method: u32,
        near: &'static Context,
        open: impl Fn() -> Result<Option<Mapping>>,
    ) -> Result<[u64; 3]> {
        let (driver, start) = (D::running()?, Instant::now());
        let (aliases, mut was_refused) = (driver.aliases_freed(method), false);
        let mut table = lock(&self.table);
        let mapping = loop {
            let same = |old: &&mut Import| old.origin == origin && old.context.exists(driver);
            if let Some(import) = table.open.values_mut().find(same) {
                let Mapping {
                    address, length, ..
                } = import.mapping;
                bridge::<D>(near, import.context, address, length)?;
                import.users += 1;
                return Ok([import.identity, address, import.context.name]);
            }
            if table
                .open
                .values()
                .any(|import| import.origin.replaces(&origin))
            {
                return Err(freed());
            }
            let evicts = aliases || was_refused;
            if evicts {
                self.evict_freed::<D>(&mut table, origin);
            }
            // Waiting also keeps the host's cap: it has let go of some imports to make room.
            if let Some(left) = table.patience_left(start) {
                table = self.wait(table, left);
                continue;
            }
            let obstructs = |old: Origin| old == origin || evicts && origin.replaces(&old);
            if table.closing.len() >= MAX_CLOSING
                || table.closing.iter().any(|old| obstructs(old.import.origin))
            {
                return Err(in_the_way());
            }
            match open()? {
                Some(mapping) => break mapping,
                None if was_refused => return Err(in_the_way()),
                None => was_refused = true,
            }
        };
        // The counter orders nothing.
        let identity = NEXT_IMPORT.fetch_add(1, Ordering::Relaxed);
        let import = Import {
            identity,
            origin,
            context: near,
            mapping,
            users: 1,
        };
        table.open.insert(identity, import);
        Ok([identity, mapping.address, near.name])
    }

    /// Nothing can rightly use memory that its owner has freed. When the host closes these imports,
    /// it finds them gone.
    fn evict_freed<D: Driver>(&'static self, table: &mut Table, successor: Origin) {
        let stale = table
            .open
            .values()
            .filter(|old| successor.replaces(&old.origin));
        for import in stale.copied().collect::<Vec<_>>() {
            if D::CLOSE_WAITS {
                self.close_in_background::<D>(table, import);
            } else {
                table.open.remove(&import.identity);
                import.close::<D>();
            }
        }
    }

    /// Undoes one `map`. If it `may_linger`, this does not wait for the device.
    pub fn release<D: Driver>(&'static self, identity: u64, may_linger: bool) {
        let mut table = lock(&self.table);
        let Some(import) = table.open.get_mut(&identity) else {
            return;
        };
        import.users -= 1;
        let import = *import;
        if import.users > 0 {
            return;
        }
        if may_linger && D::CLOSE_WAITS {
            return self.close_in_background::<D>(&mut table, import);
        }
        table.start_closing(import, false);
        drop(table);
        import.close::<D>();
        self.closed(identity);
    }

    fn close_in_background<D: Driver>(&'static self, table: &mut Table, import: Import) {
        table.start_closing(import, true);
        self.changed.notify_all();
        // If no thread can start now, the next close tries again.
        if !self.has_closer() && spawn("memlane-close", || self.close_for_ever::<D>()).is_ok() {
            self.closer.store(process::id(), Ordering::Relaxed);
        }
    }

    fn has_closer(&self) -> bool {
        self.closer.load(Ordering::Relaxed) == process::id()
    }

    fn close_for_ever<D: Driver>(&'static self) {
        let next = |table: &Table| Some(table.closing.iter().find(|one| one.in_background)?.import);
        loop {
            let table = self
                .changed
                .wait_while(lock(&self.table), |table| next(table).is_none());
            let import = next(&table.unwrap_or_else(PoisonError::into_inner));
            if let Some(import) = import {
                delaying_exit(|| import.close::<D>());
                self.closed(import.identity);
            }
        }
    }

    fn closed(&self, identity: u64) {
        (lock(&self.table).closing).retain(|one| one.import.identity != identity);
        self.changed.notify_all();
    }

    fn wait(&self, table: Locked, limit: Duration) -> Locked {
        let woken = self.changed.wait_timeout(table, limit);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits for the closes that no stream holds up.
    pub fn settle(&'static self) {
        if !self.has_closer() {
            return;
        }
        let (mut table, start) = (lock(&self.table), Instant::now());
        while let Some(left) = table.patience_left(start) {
            table = self.wait(table, left);
        }
    }
}

impl Table {
    fn start_closing(&mut self, import: Import, in_background: bool) {
        self.open.remove(&import.identity);
        self.closing.push_back(Closing {
            import,
            since: Instant::now(),
            in_background,
        });
    }

    /// How much longer a call that began at `start` waits for closes, if it does.
    fn patience_left(&self, start: Instant) -> Option<Duration> {
        PATIENCE.checked_sub(self.closing.front()?.since.min(start).elapsed())
    }
}
