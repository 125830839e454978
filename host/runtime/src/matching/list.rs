//! First-in, first-out lists threaded through a table of nodes, alone or hashed by label. A node can be in
//! several at once: each uses its own `way` of the node's links.

use std::collections::hash_map::Entry;
use std::ops::IndexMut;

use foldhash::HashMap;
use slab::Slab;

use super::Label;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Link {
    previous: u32,
    next: u32,
}

pub struct Node<T, const WAYS: usize> {
    pub item: T,
    links: [Link; WAYS],
}

pub type Nodes<T, const WAYS: usize> = Slab<Node<T, WAYS>>;

impl<T, const WAYS: usize> Node<T, WAYS> {
    #[inline]
    pub fn new(item: T) -> Self {
        Self {
            item,
            links: [Link {
                previous: NONE,
                next: NONE,
            }; WAYS],
        }
    }

    #[inline]
    pub fn next(&self, way: usize) -> Option<usize> {
        present(self.links[way].next)
    }
}

#[inline]
fn present(index: u32) -> Option<usize> {
    (index != NONE).then_some(index as usize)
}

#[derive(Clone, Copy)]
pub struct List {
    head: u32,
    tail: u32,
}

impl List {
    pub const EMPTY: Self = Self {
        head: NONE,
        tail: NONE,
    };

    #[inline]
    pub fn head(&self) -> Option<usize> {
        present(self.head)
    }

    #[inline]
    pub fn push<T, const WAYS: usize>(
        &mut self,
        nodes: &mut impl IndexMut<usize, Output = Node<T, WAYS>>,
        way: usize,
        index: usize,
    ) {
        nodes[index].links[way] = Link {
            previous: self.tail,
            next: NONE,
        };
        match present(self.tail) {
            Some(tail) => nodes[tail].links[way].next = index as u32,
            None => self.head = index as u32,
        }
        self.tail = index as u32;
    }

    #[inline]
    pub fn unlink<T, const WAYS: usize>(
        &mut self,
        nodes: &mut impl IndexMut<usize, Output = Node<T, WAYS>>,
        way: usize,
        index: usize,
    ) {
        let Link { previous, next } = nodes[index].links[way];
        match present(previous) {
            Some(previous) => nodes[previous].links[way].next = next,
            None => self.head = next,
        }
        match present(next) {
            Some(next) => nodes[next].links[way].previous = previous,
            None => self.tail = previous,
        }
    }
}

/// A list for each key that has nodes.
#[derive(Default)]
pub struct Lists(HashMap<Label, List>);

impl Lists {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub fn head(&self, key: &Label) -> Option<usize> {
        self.0.get(key)?.head()
    }

    #[inline]
    pub fn push<T, const WAYS: usize>(
        &mut self,
        key: Label,
        nodes: &mut Nodes<T, WAYS>,
        way: usize,
        index: usize,
    ) {
        self.0
            .entry(key)
            .or_insert(List::EMPTY)
            .push(nodes, way, index);
    }

    #[inline]
    pub fn unlink<T, const WAYS: usize>(
        &mut self,
        key: Label,
        nodes: &mut Nodes<T, WAYS>,
        way: usize,
        index: usize,
    ) {
        if let Entry::Occupied(mut list) = self.0.entry(key) {
            list.get_mut().unlink(nodes, way, index);
            if list.get().head == NONE {
                list.remove();
            }
        }
    }
}
