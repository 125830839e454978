//! Exclusive access to a domain's state.
//!
//! Under `FI_THREAD_DOMAIN` the application makes one data call at a time, but libfabric lets any
//! thread make a control call, such as `fi_mr_reg`, meanwhile; MPICH does. So a data call only
//! raises a flag, with plain stores, and a control call pays for both with `membarrier`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use rustix::thread::{MembarrierCommand, membarrier};

pub struct Lock<T> {
    /// A data call is inside without the mutex.
    is_busy: AtomicBool,
    /// Data calls must take the mutex.
    is_wanted: AtomicBool,
    /// They always must.
    is_shared: bool,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: a `Guard` is the only way to the value, and there is one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    held: Option<MutexGuard<'a, ()>>,
}

impl<T> Lock<T> {
    /// `is_shared` if several threads may make data calls at once.
    pub fn new(value: T, is_shared: bool) -> Self {
        let is_shared =
            is_shared || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err();
        Self {
            is_busy: AtomicBool::new(false),
            is_wanted: AtomicBool::new(is_shared),
            is_shared,
            mutex: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// # Safety
    /// Unless the lock was made shared, no other thread holds a guard from this function.
    #[inline]
    pub unsafe fn for_data(&self) -> Guard<'_, T> {
        self.is_busy.store(true, Relaxed);
        // With the `membarrier` in `announce`: it sees the flag, or this sees its wish.
        compiler_fence(SeqCst);
        // Pairs with the release in `unlock`.
        let held = self.is_wanted.load(Acquire).then(|| self.give_way());
        Guard { lock: self, held }
    }

    #[inline(never)]
    fn give_way(&self) -> MutexGuard<'_, ()> {
        // Pairs with the acquire in `has_data_call`, for what earlier data calls did.
        self.is_busy.store(false, Release);
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn for_control(&self) -> Guard<'_, T> {
        let guard = self.announce(self.mutex.lock().unwrap_or_else(PoisonError::into_inner));
        while self.has_data_call() {
            std::thread::yield_now();
        }
        guard
    }

    /// The same for a caller that may have interrupted the holder, and so must be able to give up.
    pub fn for_control_within(&self, patience: Duration) -> Option<Guard<'_, T>> {
        let started = Instant::now();
        let guard = self.announce(lock_within(&self.mutex, patience)?);
        while self.has_data_call() {
            if started.elapsed() >= patience {
                return None;
            }
            std::thread::yield_now();
        }
        Some(guard)
    }

    /// Keeps further data calls out. The guard may be used once none is inside.
    fn announce<'a>(&'a self, held: MutexGuard<'a, ()>) -> Guard<'a, T> {
        let guard = Guard {
            lock: self,
            held: Some(held),
        };
        if !self.is_shared {
            self.is_wanted.store(true, Relaxed);
            membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
        }
        guard
    }

    fn has_data_call(&self) -> bool {
        // Pairs with the releases in `drop` and `give_way`.
        !self.is_shared && self.is_busy.load(Acquire)
    }

    #[inline(never)]
    fn unlock(&self, held: MutexGuard<'_, ()>) {
        // Pairs with the acquire in `for_data`.
        self.is_wanted.store(self.is_shared, Release);
        drop(held);
    }
}

pub fn lock_within<T>(mutex: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    let started = Instant::now();
    loop {
        match mutex.try_lock() {
            Ok(held) => return Some(held),
            Err(TryLockError::Poisoned(held)) => return Some(held.into_inner()),
            Err(TryLockError::WouldBlock) if started.elapsed() >= patience => return None,
            Err(TryLockError::WouldBlock) => std::thread::yield_now(),
        }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        match self.held.take() {
            // Pairs with the acquire in `has_data_call`.
            None => self.lock.is_busy.store(false, Release),
            Some(held) => self.lock.unlock(held),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn control_calls_and_data_calls_lose_no_update() {
        // Slow between its load and its store, so that an overlap would lose one.
        fn add(mut guard: Guard<'_, u64>) {
            let old = black_box(*guard);
            (0..50).for_each(|_| std::hint::spin_loop());
            *guard = old + 1;
        }
        for is_shared in [false, true] {
            let (lock, mut data_calls) = (Lock::new(0, is_shared), 0);
            std::thread::scope(|scope| {
                let control = || (0..300).for_each(|_| add(lock.for_control()));
                let threads = [scope.spawn(control), scope.spawn(control)];
                while !threads.iter().all(|thread| thread.is_finished()) {
                    // SAFETY: only this thread makes data calls.
                    add(unsafe { lock.for_data() });
                    data_calls += 1;
                }
            });
            assert_eq!(*lock.for_control(), data_calls + 600);
        }
    }
}
