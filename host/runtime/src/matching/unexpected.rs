//! The messages that wait for a receive, in the order of their arrival.
//!
//! A message does not know which masks will be used on it. So a class gets an index when a search
//! of that class first runs past a few messages, and keeps it until the queue drains.

use super::list::{List, Lists, Node, Nodes};
use super::{Class, Label, Pattern};

/// Way 0 is the order of arrival; each other way serves one index.
const INDEXES: usize = 4;
/// This many messages are cheaper to walk than to hash.
const WALK: usize = 8;

#[derive(Default)]
struct Index {
    class: Option<Class>,
    lists: Lists,
    last_use: u64,
}

pub struct Unexpected<T> {
    nodes: Nodes<(Label, T), { INDEXES + 1 }>,
    arrivals: List,
    indexes: [Index; INDEXES],
    /// Searches through an index since the queue was last empty.
    searches: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            nodes: Nodes::new(),
            arrivals: List::EMPTY,
            indexes: Default::default(),
            searches: 0,
        }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    #[inline]
    pub fn push(&mut self, label: Label, value: T) {
        let node = self.nodes.insert(Node::new((label, value)));
        self.arrivals.push(&mut self.nodes, 0, node);
        if self.searches > 0 {
            for (way, index) in (1..).zip(&mut self.indexes) {
                if let Some(class) = index.class {
                    index
                        .lists
                        .push(class.key(&label), &mut self.nodes, way, node);
                }
            }
        }
    }

    /// The oldest message that fits `pattern`.
    pub fn peek(&mut self, pattern: &Pattern) -> Option<&T> {
        self.find(pattern).map(|node| &self.nodes[node].item.1)
    }

    /// Removes the oldest message that fits `pattern`.
    #[inline]
    pub fn take(&mut self, pattern: &Pattern) -> Option<T> {
        let node = self.find(pattern)?;
        self.arrivals.unlink(&mut self.nodes, 0, node);
        if self.searches > 0 {
            self.unindex(node);
        }
        Some(self.nodes.remove(node).item.1)
    }

    fn unindex(&mut self, node: usize) {
        let label = self.nodes[node].item.0;
        let drained = self.nodes.len() == 1;
        for (way, index) in (1..).zip(&mut self.indexes) {
            if let Some(class) = index.class {
                index
                    .lists
                    .unlink(class.key(&label), &mut self.nodes, way, node);
            }
            if drained {
                (index.class, index.last_use, self.searches) = (None, 0, 0);
            }
        }
    }

    #[inline]
    fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let mut node = self.arrivals.head()?;
        for _ in 0..WALK {
            if pattern.fits(&self.nodes[node].item.0) {
                return Some(node);
            }
            node = self.nodes[node].next(0)?;
        }
        self.index(pattern.class()).head(&pattern.key())
    }

    fn index(&mut self, class: Class) -> &Lists {
        let known = self
            .indexes
            .iter()
            .position(|index| index.class == Some(class));
        let slot = known.unwrap_or_else(|| self.build(class));
        self.searches += 1;
        self.indexes[slot].last_use = self.searches;
        &self.indexes[slot].lists
    }

    /// Replaces the index that was used longest ago.
    fn build(&mut self, class: Class) -> usize {
        let slot = (0..INDEXES)
            .min_by_key(|&slot| self.indexes[slot].last_use)
            .unwrap_or(0);
        let index = &mut self.indexes[slot];
        index.class = Some(class);
        index.lists.clear();
        let mut next = self.arrivals.head();
        while let Some(node) = next {
            index.lists.push(
                class.key(&self.nodes[node].item.0),
                &mut self.nodes,
                slot + 1,
                node,
            );
            next = self.nodes[node].next(0);
        }
        slot
    }
}
