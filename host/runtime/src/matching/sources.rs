//! The filed receives that name a source, by that source.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::ANY_SOURCE;
use super::list::{Link, List};

#[derive(Default)]
pub struct Sources {
    /// None is empty.
    lists: HashMap<u64, List>,
    links: Vec<Link>,
}

impl Sources {
    #[inline(never)]
    pub fn insert(&mut self, source: u64, number: usize) {
        if source != ANY_SOURCE {
            let list = self.lists.entry(source).or_insert(List::EMPTY);
            list.push(&mut self.links, number);
        }
    }

    #[inline(never)]
    pub fn remove(&mut self, source: u64, number: usize) {
        if let Entry::Occupied(mut list) = self.lists.entry(source) {
            list.get_mut().unlink(&mut self.links, number);
            if list.get().head().is_none() {
                list.remove();
            }
        }
    }

    pub fn oldest(&self, source: u64) -> Option<usize> {
        self.lists.get(&source)?.head()
    }
}
