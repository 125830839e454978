//! A queue that costs a mask for each access, and no branch. `VecDeque` takes twice the instructions.

pub struct Queue<T> {
    /// A power of two of them, and at least one.
    entries: Box<[T]>,
    mask: usize,
    /// These two count from the start, and wrap.
    head: usize,
    tail: usize,
}

impl<T: Copy + Default> Default for Queue<T> {
    fn default() -> Self {
        Self::with_capacity(16)
    }
}

impl<T: Copy + Default> Queue<T> {
    fn with_capacity(capacity: usize) -> Self {
        assert!(capacity.is_power_of_two());
        Self {
            entries: vec![T::default(); capacity].into(),
            mask: capacity - 1,
            head: 0,
            tail: 0,
        }
    }

    #[inline(always)]
    fn entry(&mut self, position: usize) -> &mut T {
        // SAFETY: the mask is one less than the number of entries.
        unsafe { self.entries.get_unchecked_mut(position & self.mask) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() <= self.mask
    }

    #[cold]
    pub fn grow(&mut self) {
        let mut larger = Self::with_capacity(2 * self.entries.len());
        while let Some(value) = self.pop_front() {
            larger.push_back(value);
        }
        *self = larger;
    }

    /// The queue has room.
    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        debug_assert!(self.has_room());
        let tail = self.tail;
        self.tail = tail.wrapping_add(1);
        *self.entry(tail) = value;
    }

    #[inline(always)]
    pub fn front(&mut self) -> Option<&T> {
        (self.head != self.tail).then(|| &*self.entry(self.head))
    }

    /// The queue is not empty.
    #[inline(always)]
    pub fn remove_front(&mut self) {
        debug_assert!(self.head != self.tail);
        self.head = self.head.wrapping_add(1);
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let value = *self.front()?;
        self.remove_front();
        Some(value)
    }

    /// Whether there was a last entry, and it was wanted.
    pub fn remove_back_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> bool {
        let last = self.tail.wrapping_sub(1);
        let is_removed = self.head != self.tail && is_wanted(self.entry(last));
        if is_removed {
            self.tail = last;
        }
        is_removed
    }
}
