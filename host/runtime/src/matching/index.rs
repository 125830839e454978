//! A hash table over the unexpected messages, by the bits of one class. It serves every pattern
//! that looks at those bits, whatever others it looks at too.

use std::hash::BuildHasher;

use super::list::{Link, List};
use super::{Class, Label};

#[derive(Default)]
pub struct Index {
    pub class: Class,
    /// On the clock of its queue.
    pub last_use: usize,
    /// A power of two of them, each in the order of arrival and with its length.
    buckets: Vec<(List, u32)>,
    links: Vec<Link>,
    hasher: foldhash::fast::RandomState,
}

impl Index {
    /// Empties it, and gives it room for at least `count` messages.
    pub fn reset(&mut self, class: Class, count: usize) {
        self.class = class;
        self.buckets.clear();
        (self.buckets).resize(count.next_power_of_two(), (List::EMPTY, 0));
    }

    #[inline]
    pub fn has_room_for(&self, count: usize) -> bool {
        count <= self.buckets.len()
    }

    #[inline]
    fn bucket(&self, label: &Label) -> usize {
        self.hasher.hash_one(self.class.key(label)) as usize & (self.buckets.len() - 1)
    }

    /// A list that has every message with these bits, its links, and its length.
    #[inline]
    pub fn candidates(&self, label: &Label) -> (List, &[Link], usize) {
        let (list, length) = self.buckets[self.bucket(label)];
        (list, &self.links, length as usize)
    }

    #[inline]
    pub fn push(&mut self, label: &Label, number: usize) {
        let bucket = self.bucket(label);
        let (list, length) = &mut self.buckets[bucket];
        list.push(&mut self.links, number);
        *length += 1;
    }

    #[inline]
    pub fn unlink(&mut self, label: &Label, number: usize) {
        let bucket = self.bucket(label);
        let (list, length) = &mut self.buckets[bucket];
        list.unlink(&mut self.links, number);
        *length -= 1;
    }
}
