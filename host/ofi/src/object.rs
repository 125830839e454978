//! What the application holds of a domain's object: libfabric's struct, and where its state is.

use std::time::Duration;

use crate::domain::{Domain, State};
use crate::error::{Result, given, place, require, status};
use crate::lock::Guard;
use crate::sys::{FI_EDOMAIN, fid};

pub const NAP: Duration = Duration::from_micros(100);

/// `F` starts with a `fid`.
#[repr(C)]
pub struct Object<F> {
    pub fid: F,
    /// A domain cannot be closed while it has objects.
    domain: *const Domain,
    /// Its place in the domain's table of its kind.
    pub index: usize,
}

impl<F> Object<F> {
    /// Hands out a new object. `add` puts its state in the domain, and returns its index.
    ///
    /// # Safety
    /// The pointers are those of a libfabric call that opens an object.
    pub unsafe fn open(
        domain: *const Domain,
        out: *mut *mut Self,
        add: impl FnOnce(&Domain, &mut State) -> Result<(F, usize)>,
    ) -> isize {
        status(|| {
            // SAFETY: the caller's promise.
            let (owner, out) = unsafe { (given(domain)?, place(out)?) };
            let (fid, index) = add(owner, &mut owner.state.for_control())?;
            *out = Box::into_raw(Box::new(Self { fid, domain, index }));
            Ok(())
        })
    }

    /// Frees an object, if `remove` agrees to take its state out of the domain.
    ///
    /// # Safety
    /// It came from `open`, and is not used again after a success.
    pub unsafe fn close(
        this: *mut Self,
        remove: impl FnOnce(&mut State, usize) -> Result<()>,
    ) -> isize {
        // SAFETY: the caller's promise.
        unsafe { Self::close_when(this, |_, _| true, remove) }
    }

    /// The same once `is_ready` holds. Until then the whole domain makes progress, and other threads
    /// can use it. A forked child leaves its parent's objects as they are.
    ///
    /// # Safety
    /// As for `close`.
    pub unsafe fn close_when(
        this: *mut Self,
        mut is_ready: impl FnMut(&mut State, usize) -> bool,
        remove: impl FnOnce(&mut State, usize) -> Result<()>,
    ) -> isize {
        // SAFETY: the caller's promise.
        status(|| unsafe {
            if (*this).domain().is_inherited() {
                return Ok(());
            }
            let (mut state, index) = ((*this).control(), (*this).index);
            while !is_ready(&mut state, index) {
                let is_idle = state.progress() == 0;
                drop(state);
                if is_idle && crate::process::progress_others((*this).domain()) == 0 {
                    std::thread::sleep(NAP);
                }
                state = (*this).control();
            }
            remove(&mut state, index)?;
            drop(state);
            drop(Box::from_raw(this));
            Ok(())
        })
    }

    #[inline]
    pub fn domain(&self) -> &Domain {
        // SAFETY: the domain outlives its objects.
        unsafe { &*self.domain }
    }

    /// The domain's state, for a call that any thread may make at any time.
    pub fn control(&self) -> Guard<'_, State> {
        self.domain().state.for_control()
    }

    /// The domain's state, for a transfer or a look at completions.
    ///
    /// # Safety
    /// The application keeps to the threading model that it asked for.
    #[inline]
    pub unsafe fn data(&self) -> Guard<'_, State> {
        // SAFETY: the caller's promise.
        unsafe { self.domain().state.for_data() }
    }

    /// The index of another object, which must belong to the same domain.
    ///
    /// # Safety
    /// `other` is an open `Object<G>`.
    pub unsafe fn sibling<G>(&self, other: *const fid) -> Result<usize> {
        // SAFETY: the caller's promise.
        let other = unsafe { &*other.cast::<Object<G>>() };
        require(other.domain == self.domain, FI_EDOMAIN).map(|()| other.index)
    }
}
