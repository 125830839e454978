//! A box that may have other pointers to its value. Moving or borrowing a `Box` asserts that there are none.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

pub struct RawBox<T: ?Sized>(NonNull<T>, PhantomData<T>);

// SAFETY: it owns its value as a box would.
unsafe impl<T: ?Sized + Send> Send for RawBox<T> {}

impl<T: ?Sized> Unpin for RawBox<T> {}

impl<T: ?Sized> RawBox<T> {
    pub fn new(value: Box<T>) -> Self {
        Self(Box::leak(value).into(), PhantomData)
    }

    #[inline]
    pub fn as_raw(&self) -> NonNull<T> {
        self.0
    }

    /// # Safety
    /// `raw` is from `as_raw`. Of the boxes that have it, only one is dropped, and none is used after
    /// that, or while another is dereferenced.
    #[inline]
    pub unsafe fn from_raw(raw: NonNull<T>) -> Self {
        Self(raw, PhantomData)
    }
}

impl<T: ?Sized> Deref for RawBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: it owns the value.
        unsafe { self.0.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for RawBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: it owns the value.
        unsafe { self.0.as_mut() }
    }
}

impl<T: ?Sized> Drop for RawBox<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
