//! Keeps a worker to one thread at a time, where the client's thread mode does not.
//!
//! A client that serialises its threads leaves out its calls on the context, which visit workers. Those
//! are rare, so the visitor pays for both sides with a `membarrier`, and entering takes no atomic update.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use memlane::{Error, ErrorKind};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};

/// How long a visitor waits for a worker that another thread is in.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Lock {
    /// Any thread may enter at any time.
    Mutual(ReentrantMutex<()>),
    /// Only visitors come unannounced.
    Biased(Biased),
}

#[derive(Default)]
pub struct Biased {
    /// The thread that is inside, or zero. A visitor leaves it alone.
    holder: AtomicUsize,
    is_wanted: AtomicBool,
    /// Held for as long as `is_wanted` is set.
    visitor: Mutex<()>,
}

pub enum Guard<'a> {
    Mutual { _held: ReentrantMutexGuard<'a, ()> },
    Biased { _held: Holding<'a> },
}

pub struct Holding<'a> {
    holder: &'a AtomicUsize,
    before: usize,
}

impl Drop for Holding<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the load in `visit`.
        self.holder.store(self.before, Release);
    }
}

#[inline]
fn this_thread() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() as usize }
}

impl Lock {
    pub fn new(is_serialised: bool) -> Self {
        match is_serialised && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
            true => Self::Biased(Biased::default()),
            false => Self::Mutual(ReentrantMutex::default()),
        }
    }

    /// A thread that is inside may enter again.
    #[inline]
    pub fn enter(&self) -> Guard<'_> {
        match self {
            Self::Mutual(mutex) => Guard::Mutual { _held: take(mutex) },
            Self::Biased(lock) => Guard::Biased {
                _held: lock.enter(),
            },
        }
    }

    /// Runs `visit` with nobody else inside, if that can be done in time. It must not enter.
    pub fn visit(&self, visit: impl FnOnce()) {
        match self {
            Self::Mutual(mutex) => _ = mutex.try_lock_for(PATIENCE).map(|_held| visit()),
            Self::Biased(lock) => lock.visit(visit),
        }
    }
}

#[inline(never)]
fn take(mutex: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
    mutex.lock()
}

impl Biased {
    #[inline]
    fn enter(&self) -> Holding<'_> {
        let (holder, me) = (&self.holder, this_thread());
        let before = holder.load(Relaxed);
        holder.store(me, Relaxed);
        // The visitor's `membarrier` makes it a full fence: it sees the store, or this sees its flag.
        compiler_fence(SeqCst);
        // Pairs with the store that ends a visit.
        if self.is_wanted.load(Acquire) && before == 0 {
            self.give_way(me);
        }
        Holding { holder, before }
    }

    #[cold]
    #[inline(never)]
    fn give_way(&self, me: usize) {
        self.holder.store(0, Release);
        let _nobody_visits = self.visitor.lock();
        self.holder.store(me, Relaxed);
    }

    fn visit(&self, visit: impl FnOnce()) {
        struct Wish<'a>(&'a AtomicBool);
        impl Drop for Wish<'_> {
            fn drop(&mut self) {
                // Pairs with the load in `enter`.
                self.0.store(false, Release);
            }
        }
        // It has come from one of the worker's callbacks.
        if self.holder.load(Relaxed) == this_thread() {
            return visit();
        }
        let deadline = Instant::now() + PATIENCE;
        let Some(_only_visitor) = self.visitor.try_lock_until(deadline) else {
            return;
        };
        self.is_wanted.store(true, SeqCst);
        let _wish = Wish(&self.is_wanted);
        if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            let message = format!(
                "membarrier is no longer allowed ({error}), so new remote keys do without the NICs of serialised \
                 workers; allow it, or forbid it before the workers are made"
            );
            return Error::new(ErrorKind::Unsupported, message).log_warning();
        }
        // Pairs with the store that ends a `Holding`.
        while self.holder.load(Acquire) != 0 {
            if Instant::now() > deadline {
                return;
            }
            std::thread::yield_now();
        }
        visit();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn visitors_and_the_owner_lose_none_of_each_others_updates() {
        const VISITS: u64 = 2000;
        for is_serialised in [true, false] {
            let (lock, count) = (&Lock::new(is_serialised), &AtomicU64::new(0));
            let add = || {
                let seen = count.load(Relaxed);
                std::hint::spin_loop();
                count.store(seen + 1, Relaxed);
            };
            let entries = std::thread::scope(|scope| {
                let visitor = || (0..VISITS).for_each(|_| lock.visit(add));
                let (visitors, mut entries) = ([scope.spawn(visitor), scope.spawn(visitor)], 0);
                while !visitors.iter().all(|visitor| visitor.is_finished()) {
                    let _outer = lock.enter();
                    drop(lock.enter());
                    add();
                    lock.visit(add);
                    entries += 2;
                }
                entries
            });
            assert_eq!(count.load(Relaxed), entries + 2 * VISITS);
        }
    }

    #[test]
    fn a_visitor_gives_up_on_an_owner_that_stays() {
        for is_serialised in [true, false] {
            let lock = Lock::new(is_serialised);
            let _entered = lock.enter();
            let visitor = || lock.visit(|| panic!("two threads are inside"));
            std::thread::scope(|scope| _ = scope.spawn(visitor));
        }
    }
}
