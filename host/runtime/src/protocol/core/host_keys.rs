//! Registrations of the application's host memory, kept for as long as the kernel promises to report
//! that it has lost its pages, or the NIC follows the process's mappings.
//!
//! Each covers exactly one buffer. It lets the NIC write, which also makes the kernel give the
//! process pages of its own: a pin of a shared page would go stale at the next store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, geteuid, getrlimit};

use super::Lanes;
use crate::config::Settings;
use crate::memory::limit::MemoryLimit;
use crate::memory::unmaps::{Monitor, Watched};
use crate::plugin::transport::Registration;

/// Shorter buffers are copied in less time than it takes to ask the kernel for news.
pub const SMALLEST: u64 = 4 << 10;
const MOST_KEYS: usize = 4096;
/// After so many new buffers in a row, only one in `SAMPLE` is kept, until one is used again.
const COLD: u32 = 64;
const SAMPLE: u32 = 16;
/// How long memory that could not be watched or registered is not tried again.
const REFUSAL_AGE: Duration = Duration::from_secs(1);

/// A lane, and whether peers may read.
type Class = (usize, bool);

pub struct HostKey {
    pub registration: Registration,
    pub users: Arc<()>,
    end: u64,
    last_use: u64,
}

pub struct HostKeys {
    /// By their first byte. None lies within another of its class, so their ends are in order too.
    classes: Vec<(Class, BTreeMap<u64, HostKey>)>,
    /// Those that operations still use, with their lanes.
    dropped: Vec<(usize, HostKey)>,
    bytes: u64,
    budget: u64,
    uses: u64,
    misses: u32,

    monitor: Option<&'static Monitor>,
    seen: u64,
    watched: Vec<Range<u64>>,
    refused: Vec<Range<u64>>,
    refusals_since: Duration,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl HostKeys {
    pub fn new(settings: &Settings) -> Self {
        let locked = (getrlimit(Resource::Memlock).current).filter(|_| !geteuid().is_root());
        let automatic = || {
            let most = (MemoryLimit::now().bytes / 8).min(2 << 30);
            locked.map_or(most, |bytes| most.min(bytes / 4))
        };
        Self {
            classes: Vec::new(),
            dropped: Vec::new(),
            bytes: 0,
            budget: (settings.optional_size("registration_cache_size")).unwrap_or_else(automatic),
            uses: 0,
            misses: 0,
            monitor: None,
            seen: 0,
            watched: Vec::new(),
            refused: Vec::new(),
            refusals_since: Duration::ZERO,
        }
    }

    pub fn can_keep(&self, follows: bool) -> bool {
        self.budget > 0 && (follows || Monitor::get().is_some())
    }

    /// Whether it may hold pages that the application has freed.
    pub fn is_used(&self) -> bool {
        self.bytes > 0 || !self.dropped.is_empty()
    }

    /// Drops the keys of memory that has changed. False if that cannot be known, now or at all.
    pub fn refresh(&mut self) -> bool {
        if self.monitor.is_none() && self.budget > 0 {
            self.monitor = Monitor::get();
            self.seen = self.monitor.map_or(0, Monitor::count);
        }
        // The monitor's thread may need this core to finish with an event.
        let is_settled = |monitor: &Monitor| {
            (0..3).any(|_| monitor.is_settled() || (std::thread::yield_now(), false).1)
        };
        let is_sure = self.monitor.is_some_and(is_settled);
        self.catch_up();
        is_sure
    }

    fn catch_up(&mut self) {
        let (Some(monitor), mut seen) = (self.monitor, self.seen) else {
            return;
        };
        monitor.catch_up(&mut seen, |lost| {
            self.watched.retain(|range| !overlap(range, &lost));
            for class in 0..self.classes.len() {
                while let Some((&base, key)) = self.classes[class].1.range(..lost.end).next_back()
                    && key.end > lost.start
                {
                    self.drop_key(class, base);
                }
            }
        });
        self.seen = seen;
    }

    fn drop_key(&mut self, class: usize, base: u64) {
        let ((lane, _), keys) = &mut self.classes[class];
        if let Some(key) = keys.remove(&base) {
            self.bytes -= key.end - base;
            self.dropped.push((*lane, key));
        }
    }

    /// Deregisters what was dropped and is no longer in use.
    pub fn release(&mut self, lanes: &mut Lanes) {
        let is_idle = |(_, key): &mut (usize, HostKey)| Arc::strong_count(&key.users) == 1;
        for (lane, key) in self.dropped.extract_if(.., is_idle) {
            lanes[lane].deregister(key.registration.id);
        }
    }

    pub fn sweep(&mut self, lanes: &mut Lanes, now: Duration) {
        self.catch_up();
        self.release(lanes);
        if now > self.refusals_since + REFUSAL_AGE {
            self.refusals_since = now;
            self.refused.clear();
        }
    }

    /// A key that peers may read by also serves this side.
    pub fn find(&mut self, (lane, is_read): Class, range: &Range<u64>) -> Option<&HostKey> {
        let classes = self.classes.iter_mut();
        let key = (classes.filter(|(class, _)| class.0 == lane && class.1 >= is_read))
            .filter_map(|(_, keys)| Some(keys.range_mut(..=range.start).next_back()?.1))
            .find(|key| key.end >= range.end)?;
        self.uses += 1;
        (key.last_use, self.misses) = (self.uses, 0);
        Some(key)
    }

    /// Whether a new buffer is to be registered and kept. It makes room for it, and unless the lane
    /// `follows` the mappings, has the kernel watch it.
    pub fn admit(&mut self, range: &Range<u64>, follows: bool) -> bool {
        let length = range.end - range.start;
        if length > self.budget || self.refused.iter().any(|known| overlap(known, range)) {
            return false;
        }
        self.misses = self.misses.wrapping_add(1);
        if self.misses > COLD && !self.misses.is_multiple_of(SAMPLE) {
            return false;
        }
        if !follows && !self.watch(range) {
            return false;
        }
        let count = |this: &Self| {
            this.classes
                .iter()
                .map(|class| class.1.len())
                .sum::<usize>()
        };
        if self.bytes + length > self.budget || count(self) >= MOST_KEYS {
            // An eighth more, so that the next buffers need no search.
            let (bytes, keys) = ((self.budget - length) / 8 * 7, MOST_KEYS / 8 * 7);
            self.evict_until(|this| this.bytes <= bytes && count(this) <= keys);
        }
        true
    }

    fn watch(&mut self, range: &Range<u64>) -> bool {
        let (Some(monitor), mut next) = (self.monitor, range.start) else {
            return false;
        };
        while next < range.end {
            if let Some(known) = self.watched.iter().find(|known| known.contains(&next)) {
                next = known.end;
                continue;
            }
            match monitor.watch(next) {
                Watched::Yes(more) => {
                    self.watched.retain(|known| !overlap(known, &more));
                    next = more.end;
                    self.watched.push(more);
                }
                Watched::No(other) => {
                    self.refuse(other);
                    return false;
                }
            }
        }
        true
    }

    pub fn refuse(&mut self, range: Range<u64>) {
        self.refused.push(range);
    }

    /// Drops the least recently used keys.
    fn evict_until(&mut self, is_enough: impl Fn(&Self) -> bool) {
        let classes = self.classes.iter().enumerate();
        let mut keys = Vec::from_iter(classes.flat_map(|(class, (_, keys))| {
            (keys.iter()).map(move |(&base, key)| (key.last_use, class, base))
        }));
        keys.sort_unstable();
        for (_, class, base) in keys {
            if is_enough(self) {
                break;
            }
            self.drop_key(class, base);
        }
    }

    /// Gives up all that it holds, for a registration that has failed. False if that is nothing.
    pub fn clear(&mut self, lanes: &mut Lanes) -> bool {
        self.evict_until(|_| false);
        let before = self.dropped.len();
        self.release(lanes);
        self.dropped.len() < before
    }

    /// `find` has not found the range.
    pub fn insert(&mut self, class: Class, range: Range<u64>, made: Registration) -> &HostKey {
        let known = self.classes.iter().position(|known| known.0 == class);
        let own = known.unwrap_or_else(|| {
            self.classes.push((class, BTreeMap::new()));
            self.classes.len() - 1
        });
        for at in 0..self.classes.len() {
            let (lane, is_read) = self.classes[at].0;
            while lane == class.0
                && is_read <= class.1
                && let Some((&base, key)) = self.classes[at].1.range(range.start..).next()
                && key.end <= range.end
            {
                self.drop_key(at, base);
            }
        }
        (self.bytes, self.uses) = (self.bytes + (range.end - range.start), self.uses + 1);
        self.classes[own].1.entry(range.start).or_insert(HostKey {
            registration: made,
            users: Arc::default(),
            end: range.end,
            last_use: self.uses,
        })
    }
}
