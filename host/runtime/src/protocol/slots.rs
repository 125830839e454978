//! The table of requests. An id is a slot's index below the number of times that the slot was
//! taken or freed, which is odd while it is in use. So one comparison tells a stale id.

use std::mem;
use std::ops::{Index, IndexMut};

use super::requests::{Notify, RequestId, State};

const VERSION: u64 = 1 << 32;
const NO_SLOT: u32 = u32::MAX;

/// A free one is polled, and its state needs no drop.
pub struct Slot {
    id: u64,
    next_free: u32,
    pub state: State,
    pub(super) notify: Notify,
}

impl Slot {
    #[inline(always)]
    pub fn is_polled(&self) -> bool {
        matches!(self.notify, Notify::Poll)
    }
}

pub struct Slots {
    slots: Vec<Slot>,
    first_free: u32,
    used: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            first_free: NO_SLOT,
            used: 0,
        }
    }
}

impl Slots {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.used
    }

    /// The most that there have been at once.
    pub fn peak(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn insert(&mut self, state: State) -> RequestId {
        if self.first_free == NO_SLOT {
            self.grow();
        }
        self.reuse(|| state).expect("a slot is free")
    }

    #[cold]
    fn grow(&mut self) {
        self.first_free = self.slots.len() as u32;
        self.slots.push(Slot {
            id: self.first_free.into(),
            next_free: NO_SLOT,
            state: State::Running,
            notify: Notify::Poll,
        });
    }

    /// Inserts only if the table need not grow. The state is built in its place.
    #[inline(always)]
    pub fn reuse(&mut self, state: impl FnOnce() -> State) -> Option<RequestId> {
        let slot = self.slots.get_mut(self.first_free as usize)?;
        (self.first_free, self.used) = (slot.next_free, self.used + 1);
        slot.id = slot.id.wrapping_add(VERSION);
        mem::forget(mem::replace(&mut slot.state, state()));
        Some(RequestId(slot.id))
    }

    #[inline(always)]
    pub fn get(&self, id: RequestId) -> Option<&Slot> {
        let slot = self.slots.get(id.0 as u32 as usize)?;
        (slot.id == id.0).then_some(slot)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(id.0 as u32 as usize)?;
        (slot.id == id.0).then_some(slot)
    }

    #[inline]
    pub fn remove(&mut self, id: RequestId) -> Option<State> {
        self.remove_if(id, |slot| {
            slot.notify = Notify::Poll;
            Some(mem::replace(&mut slot.state, State::Running))
        })
    }

    /// Frees the slot if `take` yields something, having left it as a free one must be.
    #[inline(always)]
    pub fn remove_if<T>(
        &mut self,
        id: RequestId,
        take: impl FnOnce(&mut Slot) -> Option<T>,
    ) -> Option<T> {
        let slot = self.slots.get_mut(id.0 as u32 as usize)?;
        if slot.id != id.0 {
            return None;
        }
        let taken = take(slot)?;
        slot.id = slot.id.wrapping_add(VERSION);
        slot.next_free = mem::replace(&mut self.first_free, id.0 as u32);
        self.used -= 1;
        Some(taken)
    }
}

impl<'a> IntoIterator for &'a Slots {
    type Item = (RequestId, &'a Slot);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        let used = self.slots.iter().filter(|slot| slot.id & VERSION != 0);
        Box::new(used.map(|slot| (RequestId(slot.id), slot)))
    }
}

impl Index<RequestId> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Slot {
        self.get(id).expect("the request has not ended")
    }
}

impl IndexMut<RequestId> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Slot {
        self.get_mut(id).expect("the request has not ended")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_answers_only_to_its_new_id() {
        let mut slots = Slots::default();
        assert!(slots.reuse(|| State::Running).is_none());
        let [old, kept] = [(); 2].map(|()| slots.insert(State::Running));
        slots[old].notify = Notify::Nobody;
        assert!(slots.remove(old).is_some() && slots.remove(old).is_none());
        assert_eq!(Vec::from_iter(slots.into_iter().map(|(id, _)| id)), [kept]);
        let new = slots.reuse(|| State::Running).unwrap();
        assert_eq!((new.0 as u32, slots.len()), (old.0 as u32, 2));
        assert!(slots.get(old).is_none() && slots[new].is_polled());
        assert!(slots.get(RequestId::default()).is_none());
    }
}
