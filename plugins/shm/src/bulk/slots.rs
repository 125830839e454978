//! The free slots of one worker.
//!
//! A store is slow while its line is still in the reader's own cache. So all the slots take turns, and
//! short chunks go on where the slot's last one ended: a line is written again as late as possible.

use std::collections::VecDeque;

use crate::layout::{ControlSegment, SLOT_BYTES, SLOTS};
use crate::ring::CELL;

/// Has the page faults of a worker's slots now. That is in a method's first get, which is not timed.
pub fn map_pages(control: &ControlSegment) {
    for page in (0..SLOTS * SLOT_BYTES).step_by(4096) {
        // SAFETY: it lies in the slots, whose bytes are valid whatever is being written to them.
        unsafe { control.slots.as_ptr().add(page).read_volatile() };
    }
}

pub struct FreeSlots {
    /// For each, the place of its next chunk among the bytes of all.
    places: VecDeque<usize>,
    is_touched: bool,
}

impl FreeSlots {
    pub fn new() -> Self {
        Self {
            places: (0..SLOTS).map(|slot| slot * SLOT_BYTES).collect(),
            is_touched: false,
        }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Takes a slot, and returns the place in it for a chunk of at most `SLOT_BYTES`.
    pub fn take(&mut self, length: usize, control: &ControlSegment) -> Option<usize> {
        if !std::mem::replace(&mut self.is_touched, true) {
            map_pages(control);
        }
        let place = self.places.pop_front()?;
        let used = place % SLOT_BYTES;
        Some(if used + length <= SLOT_BYTES {
            place
        } else {
            place - used
        })
    }

    pub fn give_back(&mut self, place: usize, length: usize) {
        let start = place - place % SLOT_BYTES;
        let next = (place + length).next_multiple_of(CELL) % SLOT_BYTES;
        self.places.push_back(start + next);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::segment::Segment;

    #[test]
    fn chunks_keep_to_their_slots_and_use_every_line_before_one_again() {
        let control = Segment::<ControlSegment>::create("slots").unwrap().0;
        let mut slots = FreeSlots::new();
        let mut pass = |length| {
            let place = slots.take(length, &control).unwrap();
            slots.give_back(place, length);
            place
        };
        let mut places = Vec::from_iter((0..4 * SLOTS).map(|_| pass(SLOT_BYTES / 4)));
        places.sort_unstable();
        assert!((places.into_iter()).eq((0..SLOTS * SLOT_BYTES).step_by(SLOT_BYTES / 4)));
        for turn in 0..50 * SLOTS {
            let length = 1 + turn * 7919 % SLOT_BYTES;
            let place = pass(length);
            let slots = [place, place + length - 1].map(|byte| byte / SLOT_BYTES);
            assert_eq!((slots, place % CELL), ([turn % SLOTS; 2], 0));
        }
    }
}
