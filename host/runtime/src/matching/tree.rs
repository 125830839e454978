//! A decision tree over receives of any number of classes. A branch tests one bit of the label, and
//! has a child each for the receives that want it clear, want it set, and ignore it. A message
//! visits two of the three.
//!
//! A leaf is split only when a message has passed over many of its receives, on the bit that would
//! have ruled out most of them. So bits that tell no receives apart are never tested, no bit is tested
//! twice on a path, and a branch goes with its last receive.

use super::list::{Link, List};
use super::{ANY_SOURCE, Label, Pattern, WALK};

/// A label's tag, source and channel, or a set of their bits.
type Words = [u64; 3];

const IGNORED: usize = 2;

pub enum Tree {
    /// In the order of posting.
    Leaf(List),
    Branch(u8, Box<[Tree; 3]>),
}

impl Default for Tree {
    fn default() -> Self {
        Self::Leaf(List::EMPTY)
    }
}

fn words(label: &Label) -> Words {
    [label.tag, label.source, label.channel.into()]
}

fn compared(pattern: &Pattern) -> Words {
    let by_source = pattern.label.source != ANY_SOURCE;
    [pattern.mask, if by_source { u64::MAX } else { 0 }, u64::MAX]
}

fn value(words: Words, bit: u8) -> usize {
    (words[usize::from(bit / 64)] >> (bit % 64)) as usize & 1
}

fn child(pattern: &Pattern, bit: u8) -> usize {
    match value(compared(pattern), bit) {
        0 => IGNORED,
        _ => value(words(&pattern.label), bit),
    }
}

/// The bit in which most of the patterns differ from `label`.
fn best_bit(label: &Label, patterns: impl Iterator<Item = Pattern>) -> u8 {
    let mut counts = [0_u32; 192];
    for pattern in patterns {
        for word in 0..3 {
            let differing = words(&pattern.label)[word] ^ words(label)[word];
            let mut bits = differing & compared(&pattern)[word];
            while bits != 0 {
                counts[64 * word + bits.trailing_zeros() as usize] += 1;
                bits &= bits - 1;
            }
        }
    }
    (0..192)
        .max_by_key(|&bit| counts[usize::from(bit)])
        .unwrap_or(0)
}

impl Tree {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Leaf(list) if list.head().is_none())
    }

    #[inline(never)]
    pub fn insert(&mut self, pattern: &Pattern, links: &mut Vec<Link>, number: usize) {
        match self {
            Self::Leaf(list) => list.push(links, number),
            Self::Branch(bit, children) => {
                children[child(pattern, *bit)].insert(pattern, links, number)
            }
        }
    }

    #[inline(never)]
    pub fn remove(&mut self, pattern: &Pattern, links: &mut [Link], number: usize) {
        match self {
            Self::Leaf(list) => list.unlink(links, number),
            Self::Branch(bit, children) => {
                children[child(pattern, *bit)].remove(pattern, links, number);
                if children.iter().all(Self::is_empty) {
                    *self = Self::default();
                }
            }
        }
    }

    /// Gives `found` the oldest receive that `label` fits in each leaf that has one.
    pub fn search(
        &mut self,
        label: &Label,
        links: &mut Vec<Link>,
        pattern: &impl Fn(usize) -> Pattern,
        found: &mut impl FnMut(usize),
    ) {
        match self {
            Self::Branch(bit, children) => {
                for child in [value(words(label), *bit), IGNORED] {
                    children[child].search(label, links, pattern, found);
                }
            }
            Self::Leaf(list) => {
                let mut steps = 0;
                let fitting = list.iter(links).find(|&number| {
                    steps += 1;
                    pattern(number).fits(label)
                });
                fitting.into_iter().for_each(found);
                if steps > WALK {
                    let bit = best_bit(label, list.iter(links).take(steps).map(pattern));
                    let mut next = list.head();
                    *self = Self::Branch(bit, Box::default());
                    while let Some(number) = next {
                        next = links[number].next();
                        self.insert(&pattern(number), links, number);
                    }
                }
            }
        }
    }
}
