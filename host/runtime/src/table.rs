//! A table whose keys tell a stale entry, for those that every message looks into. A look-up is one
//! bounds check and one comparison, half of what `SlotMap` takes.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Index, IndexMut};

use slotmap::KeyData;

/// The upper half of a key. It is odd in every key.
const VERSION: u64 = 1 << 32;

/// One of `handle::key!`.
pub trait Key: Copy + From<KeyData> + Into<u64> {}

impl<K: Copy + From<KeyData> + Into<u64>> Key for K {}

struct Entry<T> {
    /// While the entry is not in use it is inverted, so no number that leads here equals it.
    key: u64,
    /// Initialised while the entry is in use.
    value: MaybeUninit<T>,
}

pub struct Table<K, T> {
    entries: Vec<Entry<T>>,
    /// The places that are not in use.
    free: Vec<u32>,
    keys: PhantomData<K>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            free: Vec::new(),
            keys: PhantomData,
        }
    }
}

impl<K: Key, T> Table<K, T> {
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    pub fn insert(&mut self, value: T) -> K {
        self.insert_with(|| value)
    }

    /// Lets the compiler build a large value in its place.
    #[inline]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> K {
        let Ok(key) = self.try_insert_with_key(|_| Ok::<T, Infallible>(make()));
        key
    }

    #[inline]
    pub fn try_insert_with_key<E>(&mut self, make: impl FnOnce(K) -> Result<T, E>) -> Result<K, E> {
        let (key, entry) = self.vacancy();
        entry.value.write(make(key)?);
        entry.key = key.into();
        self.free.pop();
        Ok(key)
    }

    /// The last of `free`, and the key that it will have.
    #[inline]
    fn vacancy(&mut self) -> (K, &mut Entry<T>) {
        if self.free.is_empty() {
            self.grow();
        }
        let entry = &mut self.entries[self.free[self.free.len() - 1] as usize];
        let raw = (!entry.key).wrapping_add(2 * VERSION);
        (KeyData::from_ffi(raw).into(), entry)
    }

    #[cold]
    fn grow(&mut self) {
        let place = u32::try_from(self.entries.len()).expect("the limits are lower");
        self.entries.push(Entry {
            key: (!place).into(),
            value: MaybeUninit::uninit(),
        });
        self.free.reserve(self.entries.len());
        self.free.push(place);
    }

    #[inline]
    pub fn get(&self, key: K) -> Option<&T> {
        self.get_raw(key.into())
    }

    /// The entry whose key has this number.
    #[inline]
    pub fn get_raw(&self, raw: u64) -> Option<&T> {
        let entry = self.entries.get(raw as u32 as usize)?;
        // SAFETY: the low half of its key is its place, so it is in use.
        (entry.key == raw).then(|| unsafe { entry.value.assume_init_ref() })
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        let raw: u64 = key.into();
        let entry = self.entries.get_mut(raw as u32 as usize)?;
        // SAFETY: as in `get_raw`.
        (entry.key == raw).then(|| unsafe { entry.value.assume_init_mut() })
    }

    /// # Safety
    /// The entry has not been removed.
    #[inline]
    pub unsafe fn get_unchecked_mut(&mut self, key: K) -> &mut T {
        debug_assert!(self.contains_key(key));
        // SAFETY: the low half of its key is its place, and it is in use.
        unsafe {
            let entry = self.entries.get_unchecked_mut(key.into() as u32 as usize);
            entry.value.assume_init_mut()
        }
    }

    pub fn contains_key(&self, key: K) -> bool {
        self.get(key).is_some()
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        // SAFETY: it was in use, and no longer is.
        (self.vacate(key)).map(|value| unsafe { value.assume_init_read() })
    }

    /// Drops an entry where it lies, if it exists.
    #[inline]
    pub fn delete(&mut self, key: K) {
        if let Some(value) = self.vacate(key) {
            // SAFETY: as in `remove`.
            unsafe { value.assume_init_drop() }
        }
    }

    #[inline]
    fn vacate(&mut self, key: K) -> Option<&mut MaybeUninit<T>> {
        self.get(key)?;
        let place = key.into() as u32;
        self.free.push(place);
        let entry = &mut self.entries[place as usize];
        entry.key = !entry.key;
        Some(&mut entry.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        let used = self.entries.iter().filter(|entry| entry.key & VERSION != 0);
        used.map(|entry| {
            // SAFETY: it is in use.
            let value = unsafe { entry.value.assume_init_ref() };
            (KeyData::from_ffi(entry.key).into(), value)
        })
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let used = (self.entries.iter_mut()).filter(|entry| entry.key & VERSION != 0);
        // SAFETY: it is in use.
        used.map(|entry| unsafe { entry.value.assume_init_mut() })
    }
}

impl<K, T> Drop for Table<K, T> {
    fn drop(&mut self) {
        for entry in (self.entries.iter_mut()).filter(|entry| entry.key & VERSION != 0) {
            // SAFETY: it is in use, and nothing uses it afterwards.
            unsafe { entry.value.assume_init_drop() }
        }
    }
}

impl<K: Key, T> Index<K> for Table<K, T> {
    type Output = T;

    #[inline]
    fn index(&self, key: K) -> &T {
        self.get(key).expect("the entry has not been removed")
    }
}

impl<K: Key, T> IndexMut<K> for Table<K, T> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut T {
        self.get_mut(key).expect("the entry has not been removed")
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    crate::handle::key!(Id);

    #[test]
    fn a_key_finds_only_its_own_entry_and_each_is_dropped_once() {
        let (owner, mut table) = (Rc::new(()), Table::<Id, _>::default());
        let [old, kept] = [0, 1].map(|number| table.insert((number, owner.clone())));
        assert!(table.remove(old).is_some() && table.remove(old).is_none());
        let mut unborn = None;
        let refused = table.try_insert_with_key(|key| Err(unborn.replace(key)));
        assert!(refused.is_err());
        assert!(table.get(unborn.unwrap()).is_none() && table.get(Id::default()).is_none());
        for raw in [0, VERSION, 2 * VERSION, !old.to_raw()] {
            assert!(table.get_raw(raw).is_none());
        }
        let new = table.insert((2, owner.clone()));
        assert_eq!(new.to_raw() as u32, old.to_raw() as u32);
        assert!(table.get(old).is_none() && table.get_mut(old).is_none());
        let entries = Vec::from_iter(table.iter().map(|(key, value)| (key, value.0)));
        assert_eq!((entries, table.len()), (vec![(new, 2), (kept, 1)], 2));
        for key in [old, kept, kept] {
            table.delete(key);
        }
        assert_eq!((table.len(), Rc::strong_count(&owner)), (1, 2));
        drop(table);
        assert_eq!(Rc::strong_count(&owner), 1);
    }
}
