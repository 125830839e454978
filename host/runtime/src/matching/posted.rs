//! The receives that wait for a message.
//!
//! Most programs receive in the order that they post, so the newest receives stand in a plain
//! queue whose first few are tried in turn. They are filed when a message misses those: those of the
//! first few classes in a hash table, which takes one look-up for each class, and all others in a
//! tree. Everything that is filed is older than everything in the queue.

use std::hash::BuildHasher;

use super::list::{Link, List};
use super::sources::Sources;
use super::tree::Tree;
use super::{Class, Label, Pattern, WALK};
use crate::queue::{Entry, Near, Queue, Vacancy};

const HASHED_CLASSES: usize = 8;
/// A queue that is no longer than this is searched for a source, and not filed.
const SHORT_QUEUE: usize = 128;

/// What names a posted receive.
pub trait Numbered: Copy + Default {
    /// A small number that no other posted receive has.
    fn number(self) -> usize;
}

#[derive(Default)]
struct Filed<T> {
    /// The bits that its mask leaves out are zero.
    pattern: Pattern,
    /// See `Posted::place`.
    class: usize,
    /// Its place in the order of posting. Zero while the entry is not in use.
    sequence: u64,
    value: T,
}

pub struct Posted<T> {
    queue: Queue<(Pattern, T)>,
    /// By number.
    filed: Vec<Filed<T>>,
    links: Vec<Link>,
    /// Each is in the order of posting. There is a power of two of them, and more than `count`.
    buckets: Vec<List>,
    /// With the number of hashed receives in each.
    classes: Vec<(Class, usize)>,
    tree: Tree,
    /// Kept from the first time that a source is looked for among filed receives.
    sources: Option<Box<Sources>>,
    /// The filed receives.
    count: usize,
    sequence: u64,
    hasher: foldhash::fast::RandomState,
}

impl<T: Numbered> Default for Posted<T> {
    fn default() -> Self {
        Self {
            queue: Queue::default(),
            filed: Vec::new(),
            links: Vec::new(),
            buckets: vec![List::EMPTY; 16],
            classes: Vec::new(),
            tree: Tree::default(),
            sources: None,
            count: 0,
            sequence: 0,
            hasher: Default::default(),
        }
    }
}

impl<T: Numbered> Posted<T> {
    #[inline]
    pub fn insert(&mut self, pattern: Pattern, value: T) {
        self.queue.push_back((pattern, value));
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (Pattern, T)> {
        let filed = self.filed.iter().filter(|filed| filed.sequence != 0);
        (filed.map(|filed| (filed.pattern, filed.value)))
            .chain(self.queue.as_slice().iter().copied())
    }

    /// Where `insert` would put a receive, if it would make no call.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, (Pattern, T)>> {
        self.queue.vacancy()
    }

    /// What `take` would remove, as far as that needs only a look at the first `MOST` receives.
    #[inline(always)]
    pub fn find_near<const MOST: usize>(
        &mut self,
        label: Label,
    ) -> Near<Entry<'_, (Pattern, T), MOST>> {
        match self.count {
            0 => (self.queue).find_near_front(|(pattern, _)| pattern.fits(&label)),
            _ => Near::Unknown,
        }
    }

    /// Removes the oldest receive that `label` fits.
    pub fn take(&mut self, label: Label) -> Option<T> {
        match self.find_near::<WALK>(label) {
            Near::Found(entry) => Some(entry.remove().1),
            Near::Absent => None,
            Near::Unknown => self.search(&label),
        }
    }

    #[inline]
    fn search(&mut self, label: &Label) -> Option<T> {
        if self.count > 0
            && let Some(number) = self.find(label)
        {
            return Some(self.unfile(number));
        }
        self.take_queued(|pattern, _| pattern.fits(label))
    }

    pub fn remove(&mut self, value: T) {
        let number = value.number();
        let is_it = |other: T| other.number() == number;
        if self
            .filed
            .get(number)
            .is_some_and(|filed| filed.sequence != 0)
        {
            self.unfile(number);
        } else if (self.queue.pop_back_if(|&(_, last)| is_it(last))).is_none() {
            self.take_queued(|_, other| is_it(other));
        }
    }

    /// Removes the receives that name `source`, the oldest first.
    pub fn take_from(&mut self, source: u64) -> Vec<T> {
        if self.queue.len() > SHORT_QUEUE {
            self.take_queued(|_, _| false);
        }
        let mut taken = Vec::new();
        while self.count > 0
            && let Some(number) = self.sources().oldest(source)
        {
            taken.push(self.unfile(number));
        }
        for _ in 0..self.queue.len() {
            match self.queue.pop_front() {
                Some((pattern, value)) if pattern.label.source == source => taken.push(value),
                other => other
                    .into_iter()
                    .for_each(|kept| self.queue.push_back(kept)),
            }
        }
        taken
    }

    fn sources(&mut self) -> &Sources {
        self.sources.get_or_insert_with(|| {
            let in_use = self.filed.iter().filter(|filed| filed.sequence != 0);
            let (mut in_use, mut sources) = (Vec::from_iter(in_use), Box::<Sources>::default());
            in_use.sort_unstable_by_key(|filed| filed.sequence);
            for filed in in_use {
                sources.insert(filed.pattern.label.source, filed.value.number());
            }
            sources
        })
    }

    /// Removes the first queued receive that is wanted, and files those before it.
    #[inline]
    fn take_queued(&mut self, is_wanted: impl Fn(&Pattern, T) -> bool) -> Option<T> {
        while let Some((pattern, value)) = self.queue.pop_front() {
            if is_wanted(&pattern, value) {
                return Some(value);
            }
            self.file(pattern, value);
        }
        None
    }

    /// Classes with equal keys get different buckets, so that none walks another's list.
    #[inline]
    fn bucket(&self, key: &Label, class: usize) -> usize {
        (self.hasher.hash_one(key) as usize ^ class) & (self.buckets.len() - 1)
    }

    /// The number of the oldest filed receive that `label` fits.
    #[inline]
    fn find(&mut self, label: &Label) -> Option<usize> {
        let mut oldest = (u64::MAX, None);
        for (place, (class, count)) in self.classes.iter().enumerate() {
            if *count == 0 {
                continue;
            }
            let key = class.key(label);
            let mut next = self.buckets[self.bucket(&key, place)].head();
            while let Some(number) = next {
                let filed = &self.filed[number];
                if filed.pattern.label == key && filed.pattern.mask == class.mask {
                    if filed.sequence < oldest.0 {
                        oldest = (filed.sequence, next);
                    }
                    break;
                }
                next = self.links[number].next();
            }
        }
        if self.tree.is_empty() {
            return oldest.1;
        }
        self.find_in_tree(label, oldest.1)
    }

    /// The older of `oldest` and the tree's best.
    #[inline(never)]
    fn find_in_tree(&mut self, label: &Label, oldest: Option<usize>) -> Option<usize> {
        let (filed, mut oldest) = (&self.filed, oldest);
        let pattern = |number: usize| filed[number].pattern;
        (self.tree).search(label, &mut self.links, &pattern, &mut |number| {
            if oldest.is_none_or(|oldest| filed[number].sequence < filed[oldest].sequence) {
                oldest = Some(number);
            }
        });
        oldest
    }

    #[inline]
    fn file(&mut self, pattern: Pattern, value: T) {
        (self.sequence, self.count) = (self.sequence + 1, self.count + 1);
        if 2 * self.count > self.buckets.len() {
            self.grow();
        }
        let (number, key, class) = (value.number(), pattern.key(), self.place(pattern.class()));
        if number >= self.filed.len() {
            self.filed.resize_with(number + 1, Filed::default);
        }
        self.filed[number] = Filed {
            pattern: Pattern {
                label: key,
                mask: pattern.mask,
            },
            class,
            sequence: self.sequence,
            value,
        };
        if let Some(sources) = &mut self.sources {
            sources.insert(key.source, number);
        }
        if let Some((_, count)) = self.classes.get_mut(class) {
            *count += 1;
            let bucket = self.bucket(&key, class);
            self.buckets[bucket].push(&mut self.links, number);
        } else {
            (self.tree).insert(&self.filed[number].pattern, &mut self.links, number);
        }
    }

    #[inline]
    fn unfile(&mut self, number: usize) -> T {
        (self.filed[number].sequence, self.count) = (0, self.count - 1);
        let filed = &self.filed[number];
        if let Some(sources) = &mut self.sources {
            sources.remove(filed.pattern.label.source, number);
        }
        if let Some((_, count)) = self.classes.get_mut(filed.class) {
            *count -= 1;
            let bucket = self.bucket(&filed.pattern.label, filed.class);
            self.buckets[bucket].unlink(&mut self.links, number);
        } else {
            self.tree.remove(&filed.pattern, &mut self.links, number);
        }
        filed.value
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![List::EMPTY; 2 * self.buckets.len()];
        for old in std::mem::replace(&mut self.buckets, larger) {
            let mut next = old.head();
            while let Some(number) = next {
                next = self.links[number].next();
                let filed = &self.filed[number];
                let bucket = self.bucket(&filed.pattern.label, filed.class);
                self.buckets[bucket].push(&mut self.links, number);
            }
        }
    }

    /// The class's place in `classes`, or `HASHED_CLASSES` if it can have none.
    #[inline]
    fn place(&mut self, class: Class) -> usize {
        let known = self.classes.iter().position(|(known, _)| *known == class);
        known.unwrap_or_else(|| self.new_place(class))
    }

    #[inline(never)]
    fn new_place(&mut self, class: Class) -> usize {
        if self.classes.len() < HASHED_CLASSES {
            self.classes.push((class, 0));
            return self.classes.len() - 1;
        }
        let vacant = self.classes.iter().position(|&(_, count)| count == 0);
        vacant
            .inspect(|&place| self.classes[place].0 = class)
            .unwrap_or(HASHED_CLASSES)
    }
}
