//! Tag matching. A message matches the oldest posted receive that it fits, and a receive matches
//! the oldest unexpected message that fits it, whatever masks and wildcards are mixed in.
//!
//! Receives that share a mask and a use of the source form a class. Neither the number of entries
//! nor that of classes decides what a match costs: see `posted` and `unexpected`.

mod index;
mod list;
mod posted;
mod sources;
#[cfg(test)]
mod tests;
mod tree;
mod unexpected;

pub use posted::{Numbered, Posted};
pub use unexpected::Unexpected;

/// This many entries are cheaper to walk than to sort further.
const WALK: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub tag: u64,
    /// Never [`ANY_SOURCE`] on a message.
    pub source: u64,
    pub channel: u16,
}

impl std::hash::Hash for Label {
    /// One round of the hasher. The channel overlaps bits of the source that rarely vary.
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(
            u128::from(self.source ^ u64::from(self.channel) << 48) << 64 | u128::from(self.tag),
        );
    }
}

/// The source of a pattern that takes messages from everyone.
pub const ANY_SOURCE: u64 = 0;

/// What a receive accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pattern {
    pub label: Label,
    pub mask: u64,
}

impl Pattern {
    /// Whether some message fits both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (one, two) = (&self.label, &other.label);
        (one.tag ^ two.tag) & self.mask & other.mask == 0
            && one.channel == two.channel
            && (one.source == two.source || one.source == ANY_SOURCE || two.source == ANY_SOURCE)
    }

    #[inline]
    pub fn fits(&self, label: &Label) -> bool {
        (self.label.tag ^ label.tag) & self.mask == 0
            && self.label.channel == label.channel
            && (self.label.source == ANY_SOURCE || self.label.source == label.source)
    }

    #[inline]
    fn class(&self) -> Class {
        Class {
            mask: self.mask,
            by_source: self.label.source != ANY_SOURCE,
        }
    }

    #[inline]
    fn key(&self) -> Label {
        self.class().key(&self.label)
    }
}

/// The parts of a label that a pattern looks at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Class {
    mask: u64,
    by_source: bool,
}

impl Class {
    /// Whether it looks at all that `other` does.
    #[inline]
    fn includes(self, other: Self) -> bool {
        self.shared_with(other) == other
    }

    #[inline]
    fn shared_with(self, other: Self) -> Self {
        Self {
            mask: self.mask & other.mask,
            by_source: self.by_source && other.by_source,
        }
    }

    #[inline]
    fn key(self, label: &Label) -> Label {
        Label {
            tag: label.tag & self.mask,
            source: if self.by_source {
                label.source
            } else {
                ANY_SOURCE
            },
            channel: label.channel,
        }
    }
}
