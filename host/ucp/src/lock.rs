//! Keeps a worker to one thread at a time, where the client's thread mode does not.
//!
//! A client that serialises its threads leaves out its calls on the context, which visit workers. Those
//! are rare, so the visitor pays for both sides with a `membarrier`, and entering takes no atomic update.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use memlane::{Error, ErrorKind};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};

/// How long a visitor waits for a worker that another thread is in.
const PATIENCE: Duration = Duration::from_secs(1);

// The reasons why entering takes more than a store.
/// The mode is `Multiple`.
const MUTUAL: u8 = 1;
/// A visitor waits, or is inside.
const WANTED: u8 = 2;
/// A thread may sleep on the worker.
const ARMED: u8 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The client keeps visitors out too.
    Single,
    /// Only visitors come unannounced.
    Serialised,
    /// Any thread may enter at any time.
    Multiple,
}

pub struct Lock {
    mode: Mode,
    /// The calls that are inside, and the last thread that entered. A visitor leaves these alone, and they
    /// count only if `Serialised`.
    depth: AtomicUsize,
    holder: AtomicUsize,
    obstacles: AtomicU8,
    mutual: ReentrantMutex<()>,
    /// Held for as long as `WANTED` is set.
    visitor: Mutex<()>,
}

pub struct Entered<'a> {
    _held: Holding<'a>,
    _locked: Option<ReentrantMutexGuard<'a, ()>>,
}

/// One step of the depth.
pub struct Holding<'a>(&'a AtomicUsize);

impl<'a> From<Holding<'a>> for Entered<'a> {
    #[inline]
    fn from(_held: Holding<'a>) -> Self {
        Self {
            _held,
            _locked: None,
        }
    }
}

impl Drop for Holding<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the loads in `interrupt`.
        self.0.store(self.0.load(Relaxed).wrapping_sub(1), Release);
    }
}

/// The thread pointer, which unlike `pthread_self` takes no call.
#[inline]
fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: none of these has conditions. The ELF ABI for thread-local storage says where it is.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            pointer = libc::pthread_self() as usize;
        }
    }
    pointer
}

impl Lock {
    pub fn new(mut mode: Mode) -> Self {
        if mode == Mode::Serialised
            && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err()
        {
            mode = Mode::Multiple;
        }
        Self {
            mode,
            depth: AtomicUsize::new(0),
            holder: AtomicUsize::new(0),
            obstacles: AtomicU8::new(if mode == Mode::Multiple { MUTUAL } else { 0 }),
            mutual: ReentrantMutex::default(),
            visitor: Mutex::default(),
        }
    }

    /// Also returns the obstacles.
    #[inline(always)]
    fn hold(&self) -> (Holding<'_>, u8) {
        let depth = &self.depth;
        self.holder.store(this_thread(), Relaxed);
        // Pairs with the first load in `interrupt`, so that an earlier holder cannot take it for its own.
        depth.store(depth.load(Relaxed).wrapping_add(1), Release);
        // The visitor's `membarrier` makes it a full fence: it sees the store, or this sees its flag.
        compiler_fence(SeqCst);
        // Pairs with the update that ends a visit.
        (Holding(depth), self.obstacles.load(Acquire))
    }

    /// `enter`, if that takes only a store and the worker is not armed.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Holding<'_>> {
        let (held, obstacles) = self.hold();
        (obstacles == 0).then_some(held)
    }

    /// A thread that is inside may enter again.
    pub fn enter(&self) -> Entered<'_> {
        let _locked = (self.mode == Mode::Multiple).then(|| self.mutual.lock());
        let (_held, obstacles) = self.hold();
        if obstacles & WANTED != 0 && self.depth.load(Relaxed) == 1 {
            self.depth.store(0, Release);
            let _nobody_visits = self.visitor.lock();
            self.depth.store(1, Release);
        }
        Entered { _held, _locked }
    }

    /// For whoever is inside.
    pub fn arm(&self) {
        self.obstacles.fetch_or(ARMED, Relaxed);
    }

    /// The same. Returns whether it was armed.
    pub fn disarm(&self) -> bool {
        self.obstacles.load(Relaxed) & ARMED != 0
            && self.obstacles.fetch_and(!ARMED, Relaxed) & ARMED != 0
    }

    /// Runs `visit` with nobody else inside, if that can be done in time. It must not enter.
    pub fn visit(&self, visit: impl FnOnce()) {
        match self.mode {
            Mode::Single => visit(),
            Mode::Serialised => self.interrupt(visit),
            Mode::Multiple => _ = self.mutual.try_lock_for(PATIENCE).map(|_locked| visit()),
        }
    }

    fn interrupt(&self, visit: impl FnOnce()) {
        struct Wish<'a>(&'a AtomicU8);
        impl Drop for Wish<'_> {
            fn drop(&mut self) {
                // Pairs with the load in `hold`.
                self.0.fetch_and(!WANTED, Release);
            }
        }
        // It has come from one of the worker's callbacks.
        if self.depth.load(Acquire) != 0 && self.holder.load(Relaxed) == this_thread() {
            return visit();
        }
        let deadline = Instant::now() + PATIENCE;
        let Some(_only_visitor) = self.visitor.try_lock_until(deadline) else {
            return;
        };
        self.obstacles.fetch_or(WANTED, SeqCst);
        let _wish = Wish(&self.obstacles);
        if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            let message = format!(
                "membarrier is no longer allowed ({error}), so new remote keys do without the NICs of serialised \
                 workers; allow it, or forbid it before the workers are made"
            );
            return Error::new(ErrorKind::Unsupported, message).log_warning();
        }
        // Pairs with the store that ends a `Holding`.
        while self.depth.load(Acquire) != 0 {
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
        for mode in [Mode::Serialised, Mode::Multiple] {
            let (lock, count) = (&Lock::new(mode), &AtomicU64::new(0));
            let add = || {
                let seen = count.load(Relaxed);
                std::hint::spin_loop();
                count.store(seen + 1, Relaxed);
            };
            let entries = std::thread::scope(|scope| {
                let visitor = || (0..VISITS).for_each(|_| lock.visit(add));
                let (visitors, mut entries) = ([scope.spawn(visitor), scope.spawn(visitor)], 0);
                while !visitors.iter().all(|visitor| visitor.is_finished()) {
                    let _outer = (lock.try_enter()).map_or_else(|| lock.enter(), Entered::from);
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
        for mode in [Mode::Serialised, Mode::Multiple] {
            let lock = Lock::new(mode);
            let _entered = lock.enter();
            let visitor = || lock.visit(|| panic!("two threads are inside"));
            std::thread::scope(|scope| _ = scope.spawn(visitor));
        }
    }
}
