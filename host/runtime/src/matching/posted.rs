//! The receives that wait for a message.
//!
//! Most programs receive in the order that they post, so the oldest receives stand in a plain
//! queue whose head is tried first. They move to the hash tables when a message misses that head.
//! Everything in the tables is older than everything in the queue.

use super::list::{List, Lists, Node, Nodes};
use super::{Class, Label, Pattern};

/// Empty classes are kept up to this many, so that a steady state does not allocate.
const KEPT_CLASSES: usize = 8;

/// Names a posted receive until it is matched or removed.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(usize);

struct Receive<T> {
    pattern: Pattern,
    /// Its place in the order of posting, once it is hashed.
    sequence: Option<u64>,
    value: T,
}

pub struct Posted<T> {
    nodes: Nodes<Receive<T>, 1>,
    /// Nodes that are in no list. They stay in the slab, so that they can be refilled in place.
    free: List,
    queue: List,
    classes: Vec<(Class, Lists)>,
    hashed: usize,
    sequence: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            nodes: Nodes::new(),
            free: List::EMPTY,
            queue: List::EMPTY,
            classes: Vec::new(),
            hashed: 0,
            sequence: 0,
        }
    }
}

impl<T: Copy> Posted<T> {
    #[inline(always)]
    pub fn insert(&mut self, pattern: Pattern, value: T) -> Ticket {
        let index = self
            .free
            .pop(&self.nodes, 0)
            .unwrap_or_else(|| self.grow(value));
        let receive = &mut self.nodes[index].item;
        (receive.pattern.label.tag, receive.pattern.label.source) =
            (pattern.label.tag, pattern.label.source);
        (receive.pattern.label.channel, receive.pattern.mask) =
            (pattern.label.channel, pattern.mask);
        (receive.sequence, receive.value) = (None, value);
        self.queue.push(&mut self.nodes, 0, index);
        Ticket(index)
    }

    #[cold]
    fn grow(&mut self, value: T) -> usize {
        self.nodes.insert(Node::new(Receive {
            pattern: Pattern::default(),
            sequence: None,
            value,
        }))
    }

    #[inline(always)]
    fn release(&mut self, index: usize) -> T {
        self.free.stack(&mut self.nodes, 0, index);
        self.nodes[index].item.value
    }

    /// The oldest receive of all, if `label` fits it and it was never hashed.
    #[inline(always)]
    pub fn first_if_fits(&self, label: &Label) -> Option<T> {
        let first = &self.nodes[self.queue.head().filter(|_| self.hashed == 0)?].item;
        first.pattern.fits(label).then_some(first.value)
    }

    /// Removes what `first_if_fits` found.
    #[inline(always)]
    pub fn remove_first(&mut self) {
        if let Some(index) = self.queue.head() {
            self.queue.unlink(&mut self.nodes, 0, index);
            self.release(index);
        }
    }

    /// Removes the oldest receive that `label` fits.
    #[inline]
    pub fn take(&mut self, label: &Label) -> Option<T> {
        if self.hashed > 0
            && let Some(value) = self.take_hashed(label)
        {
            return Some(value);
        }
        while let Some(index) = self.queue.head() {
            self.queue.unlink(&mut self.nodes, 0, index);
            if self.nodes[index].item.pattern.fits(label) {
                return Some(self.release(index));
            }
            self.hash(index);
        }
        None
    }

    pub fn remove(&mut self, Ticket(index): Ticket) -> T {
        let Receive {
            pattern, sequence, ..
        } = self.nodes[index].item;
        if sequence.is_some() {
            let class = self.class_index(pattern.class());
            self.classes[class]
                .1
                .unlink(pattern.key(), &mut self.nodes, 0, index);
            self.hashed -= 1;
            if self.classes.len() > KEPT_CLASSES && self.classes[class].1.is_empty() {
                self.classes.swap_remove(class);
            }
        } else {
            self.queue.unlink(&mut self.nodes, 0, index);
        }
        self.release(index)
    }

    fn take_hashed(&mut self, label: &Label) -> Option<T> {
        if let [(class, lists)] = &mut self.classes[..] {
            let index = lists.pop(class.key(label), &mut self.nodes, 0)?;
            self.hashed -= 1;
            return Some(self.release(index));
        }
        let heads = self
            .classes
            .iter()
            .filter_map(|(class, lists)| lists.head(&class.key(label)));
        let oldest = heads.min_by_key(|&index| self.nodes[index].item.sequence)?;
        Some(self.remove(Ticket(oldest)))
    }

    fn hash(&mut self, index: usize) {
        self.sequence += 1;
        self.hashed += 1;
        let receive = &mut self.nodes[index].item;
        receive.sequence = Some(self.sequence);
        let pattern = receive.pattern;
        let class = self.class_index(pattern.class());
        self.classes[class]
            .1
            .push(pattern.key(), &mut self.nodes, 0, index);
    }

    #[inline]
    fn class_index(&mut self, class: Class) -> usize {
        self.classes
            .iter()
            .position(|(known, _)| *known == class)
            .unwrap_or_else(|| {
                self.classes.push((class, Lists::default()));
                self.classes.len() - 1
            })
    }
}
