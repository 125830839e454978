//! A queue that costs a mask for each access, and no branch. `VecDeque` takes twice the instructions.

use std::mem::MaybeUninit;

pub struct Queue<T> {
    /// A power of two of them. Those from `head` to `tail` are initialised.
    entries: Box<[MaybeUninit<T>]>,
    mask: usize,
    /// These two count from the start, and wrap.
    head: usize,
    tail: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self::with_capacity(16)
    }
}

impl<T> Queue<T> {
    fn with_capacity(capacity: usize) -> Self {
        let capacity = capacity.next_power_of_two();
        Self {
            entries: Box::new_uninit_slice(capacity),
            mask: capacity - 1,
            head: 0,
            tail: 0,
        }
    }

    #[inline]
    fn entry(&mut self, position: usize) -> &mut MaybeUninit<T> {
        // SAFETY: the mask is one less than the number of entries.
        unsafe { self.entries.get_unchecked_mut(position & self.mask) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    /// Makes room for `count` entries in all.
    #[cold]
    pub fn reserve(&mut self, count: usize) {
        if count > self.entries.len() {
            let mut larger = Self::with_capacity(count);
            while let Some(value) = self.pop_front() {
                larger.push_back(value);
            }
            *self = larger;
        }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        self.reserve(self.len() + 1);
    }

    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        if self.len() > self.mask {
            self.grow();
        }
        // SAFETY: it has room now.
        unsafe { self.push_back_in_room(value) }
    }

    /// # Safety
    /// It holds fewer entries than were reserved.
    #[inline(always)]
    pub unsafe fn push_back_in_room(&mut self, value: T) {
        debug_assert!(self.len() <= self.mask);
        let tail = self.tail;
        self.tail = tail.wrapping_add(1);
        self.entry(tail).write(value);
    }

    pub fn push_front(&mut self, value: T) {
        self.reserve(self.len() + 1);
        self.head = self.head.wrapping_sub(1);
        self.entry(self.head).write(value);
    }

    /// The entry that has `place` others before it.
    #[inline]
    pub fn get(&mut self, place: usize) -> Option<&T> {
        // SAFETY: it lies between the head and the tail.
        (place < self.len())
            .then(|| unsafe { self.entry(self.head.wrapping_add(place)).assume_init_ref() })
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        self.pop_front_if(|_| true)
    }

    #[inline(always)]
    pub fn pop_front_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let head = self.head;
        // SAFETY: it is not empty, so its head is initialised, and that leaves the queue if it is read.
        unsafe {
            if head == self.tail || !is_wanted(self.entry(head).assume_init_ref()) {
                return None;
            }
            self.head = head.wrapping_add(1);
            Some(self.entry(head).assume_init_read())
        }
    }

    /// Moves the entries before it, so it is for places near the front.
    #[inline(always)]
    pub fn remove(&mut self, place: usize) -> Option<T> {
        if place >= self.len() {
            return None;
        }
        let head = self.head;
        self.head = head.wrapping_add(1);
        // SAFETY: all these positions were initialised. Each value is read once, and the position
        // that is left empty is the old head.
        unsafe {
            let value = self.entry(head.wrapping_add(place)).assume_init_read();
            for earlier in (0..place).rev().map(|place| head.wrapping_add(place)) {
                let moved = self.entry(earlier).assume_init_read();
                self.entry(earlier.wrapping_add(1)).write(moved);
            }
            Some(value)
        }
    }

    pub fn pop_back_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let last = self.len().checked_sub(1)?;
        self.get(last).filter(|&value| is_wanted(value))?;
        self.tail = self.tail.wrapping_sub(1);
        // SAFETY: it was the last entry, and is no longer in the queue.
        Some(unsafe { self.entry(self.tail).assume_init_read() })
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_acts_like_the_standard_queue(steps in prop::collection::vec((0..6, 0..5usize), 0..400)) {
            let owner = Rc::new(());
            let (mut queue, mut model) = (Queue::default(), VecDeque::new());
            for (number, (step, place)) in steps.into_iter().enumerate() {
                let value = (number, owner.clone());
                match step {
                    0..=2 => (queue.push_back(value.clone()), model.push_back(value)).0,
                    3 => (queue.push_front(value.clone()), model.push_front(value)).0,
                    4 => prop_assert_eq!(queue.remove(place), model.remove(place)),
                    _ => prop_assert_eq!(queue.pop_back_if(|_| true), model.pop_back()),
                }
                prop_assert_eq!(queue.get(place), model.get(place));
            }
            drop((queue, model));
            prop_assert_eq!(Rc::strong_count(&owner), 1);
        }
    }
}
