//! The operations of one kind that name one peer, so that its end need not search all of them.

/// An id is not removed when its operation ends, but when the list has doubled, so that each
/// operation costs a constant time on average.
pub struct Pending<Id> {
    ids: Vec<Id>,
    /// The length at which the ended ones are dropped.
    limit: usize,
}

impl<Id> Default for Pending<Id> {
    fn default() -> Self {
        Self {
            ids: Vec::new(),
            limit: 0,
        }
    }
}

impl<Id: Copy> Pending<Id> {
    #[inline]
    pub fn push(&mut self, id: Id, is_pending: impl Fn(Id) -> bool) {
        if self.ids.len() >= self.limit {
            self.ids.retain(|&id| is_pending(id));
            self.limit = 2 * self.ids.len() + 8;
        }
        self.ids.push(id);
    }

    /// The oldest come first. Some may have ended.
    pub fn take(&mut self) -> Vec<Id> {
        std::mem::take(self).ids
    }
}
