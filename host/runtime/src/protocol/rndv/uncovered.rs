//! The ranges of a payload that no part covers yet.

use std::ops::Range;

/// The newest range goes first.
#[derive(Default)]
pub(super) struct Uncovered {
    /// It is empty only if there are no others.
    newest: Range<usize>,
    others: Vec<Range<usize>>,
}

impl Uncovered {
    pub fn is_empty(&self) -> bool {
        self.newest.is_empty()
    }

    pub fn newest(&self) -> Range<usize> {
        self.newest.clone()
    }

    #[inline]
    pub fn push(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let older = std::mem::replace(&mut self.newest, range);
        if !older.is_empty() {
            self.others.push(older);
        }
    }

    /// A part has covered the newest range up to `end`.
    #[inline]
    pub fn cover(&mut self, end: usize) {
        self.newest.start = end;
        if self.newest.is_empty() {
            self.newest = self.others.pop().unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Uncovered;

    #[test]
    fn every_byte_is_covered_once_when_a_part_comes_back() {
        let (mut ranges, mut parts) = (Uncovered::default(), Vec::new());
        ranges.push(0..10);
        while !ranges.is_empty() {
            let part = ranges.newest.start..ranges.newest.end.min(ranges.newest.start + 4);
            ranges.cover(part.end);
            parts.push(part);
            if parts.len() == 2 {
                ranges.push(0..4);
                ranges.push(4..4);
            }
        }
        assert_eq!(parts, [0..4, 4..8, 0..4, 8..10]);
    }
}
