//! The receives that wait for a message.
//!
//! Most programs receive in the order that they post, so the newest receives stand in a plain
//! queue whose head is tried first. They move to the hash table when a message misses that head.
//! Everything in the table is older than everything in the queue.

use std::hash::BuildHasher;

use super::list::{List, Node};
use super::queue::Queue;
use super::{Class, Label, Pattern};

/// Empty classes are kept up to this many, so that a steady state does not allocate.
const KEPT_CLASSES: usize = 8;

/// What names a posted receive.
pub trait Numbered: Copy + Default {
    /// A small number that no other posted receive has.
    fn number(self) -> usize;
}

#[derive(Clone, Copy)]
struct Hashed<T> {
    key: Label,
    mask: u64,
    /// Its place in the order of posting. Zero while the node is not in use.
    sequence: u64,
    value: T,
}

pub struct Posted<T> {
    queue: Queue<(Pattern, T)>,
    /// By number.
    nodes: Vec<Node<Hashed<T>, 1>>,
    /// Each is in the order of posting. There is a power of two of them, and more than `hashed`.
    buckets: Vec<List>,
    /// With the number of hashed receives in each.
    classes: Vec<(Class, usize)>,
    hashed: usize,
    sequence: u64,
    hasher: foldhash::fast::RandomState,
}

impl<T: Numbered> Default for Posted<T> {
    fn default() -> Self {
        Self {
            queue: Queue::default(),
            nodes: Vec::new(),
            buckets: vec![List::EMPTY; 16],
            classes: Vec::new(),
            hashed: 0,
            sequence: 0,
            hasher: Default::default(),
        }
    }
}

impl<T: Numbered> Posted<T> {
    #[inline(always)]
    pub fn insert(&mut self, pattern: Pattern, value: T) {
        if !self.has_room() {
            self.queue.grow();
        }
        self.insert_in_room(pattern, value);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.hashed == 0 && self.queue.is_empty()
    }

    /// Whether an insertion needs no allocation.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    /// `insert`, after `has_room` has said yes.
    #[inline(always)]
    pub fn insert_in_room(&mut self, pattern: Pattern, value: T) {
        self.queue.push_back((pattern, value));
    }

    /// The oldest receive of all, if `label` fits it and it was never hashed.
    #[inline(always)]
    pub fn first_if_fits(&mut self, label: &Label) -> Option<T> {
        let (pattern, value) = self.queue.front()?;
        (self.hashed == 0 && pattern.fits(label)).then_some(*value)
    }

    /// Removes what `first_if_fits` found.
    #[inline(always)]
    pub fn remove_first(&mut self) {
        self.queue.remove_front();
    }

    /// Removes the oldest receive that `label` fits.
    #[inline]
    pub fn take(&mut self, label: &Label) -> Option<T> {
        if self.hashed > 0
            && let Some(number) = self.find(label)
        {
            return Some(self.unhash(number));
        }
        self.take_queued(|pattern, _| pattern.fits(label))
    }

    pub fn remove(&mut self, value: T) {
        let number = value.number();
        let is_it = |other: T| other.number() == number;
        if self
            .nodes
            .get(number)
            .is_some_and(|node| node.item.sequence != 0)
        {
            self.unhash(number);
        } else if !self.queue.remove_back_if(|&(_, last)| is_it(last)) {
            self.take_queued(|_, other| is_it(other));
        }
    }

    /// Removes the first queued receive that is wanted, and hashes those before it.
    #[inline]
    fn take_queued(&mut self, is_wanted: impl Fn(&Pattern, T) -> bool) -> Option<T> {
        while let Some((pattern, value)) = self.queue.pop_front() {
            if is_wanted(&pattern, value) {
                return Some(value);
            }
            self.hash(pattern, value);
        }
        None
    }

    #[inline(always)]
    fn bucket(&self, key: &Label) -> usize {
        self.hasher.hash_one(key) as usize & (self.buckets.len() - 1)
    }

    /// The number of the oldest hashed receive that `label` fits.
    #[inline(always)]
    fn find(&self, label: &Label) -> Option<usize> {
        let mut oldest = (u64::MAX, None);
        for (class, _) in self.classes.iter().filter(|(_, count)| *count > 0) {
            let key = class.key(label);
            let mut next = self.buckets[self.bucket(&key)].head();
            while let Some(number) = next {
                let node = &self.nodes[number];
                if node.item.key == key && node.item.mask == class.mask {
                    if node.item.sequence < oldest.0 {
                        oldest = (node.item.sequence, next);
                    }
                    break;
                }
                next = node.next(0);
            }
        }
        oldest.1
    }

    #[inline(always)]
    fn hash(&mut self, pattern: Pattern, value: T) {
        (self.sequence, self.hashed) = (self.sequence + 1, self.hashed + 1);
        if 2 * self.hashed > self.buckets.len() {
            self.grow();
        }
        let (number, key, mask) = (value.number(), pattern.key(), pattern.mask);
        let item = |sequence| Hashed {
            key,
            mask,
            sequence,
            value,
        };
        if number >= self.nodes.len() {
            self.nodes.resize_with(number + 1, || Node::new(item(0)));
        }
        self.nodes[number].item = item(self.sequence);
        let (bucket, class) = (self.bucket(&key), self.class_index(pattern.class()));
        self.buckets[bucket].push(&mut self.nodes, 0, number);
        self.classes[class].1 += 1;
    }

    #[inline(always)]
    fn unhash(&mut self, number: usize) -> T {
        let item = &mut self.nodes[number].item;
        let (label, mask, value) = (item.key, item.mask, item.value);
        (item.sequence, self.hashed) = (0, self.hashed - 1);
        let (bucket, class) = (
            self.bucket(&label),
            self.class_index(Pattern { label, mask }.class()),
        );
        self.buckets[bucket].unlink(&mut self.nodes, 0, number);
        self.classes[class].1 -= 1;
        if self.classes.len() > KEPT_CLASSES && self.classes[class].1 == 0 {
            self.classes.swap_remove(class);
        }
        value
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![List::EMPTY; 2 * self.buckets.len()];
        for old in std::mem::replace(&mut self.buckets, larger) {
            let mut next = old.head();
            while let Some(number) = next {
                next = self.nodes[number].next(0);
                let bucket = self.bucket(&self.nodes[number].item.key);
                self.buckets[bucket].push(&mut self.nodes, 0, number);
            }
        }
    }

    #[inline(always)]
    fn class_index(&mut self, class: Class) -> usize {
        let known = self.classes.iter().position(|(known, _)| *known == class);
        known.unwrap_or_else(|| {
            self.classes.push((class, 0));
            self.classes.len() - 1
        })
    }
}
