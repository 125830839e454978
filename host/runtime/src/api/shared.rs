//! A worker that several threads can use, and the optional thread that makes its progress.
//!
//! Of the threads that wait, one sleeps on the worker's descriptor and the rest on a condition
//! variable. Any use of the worker may consume what they wait for, so it wakes them.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::request::timed_out;
use super::sleep::{Backoff, Next, PAUSE, Waker, sleep_on, yield_core};
use super::worker::Worker;
use crate::fork::{ChildHook, Origin};
use crate::protocol::{Completion, Request};
use crate::{Error, Result};

/// How long the progress thread stays away after another thread has used the worker.
const COURTESY: Duration = Duration::from_micros(500);

/// A thread-safe worker. Share it by reference or in an `Arc`.
pub struct SharedWorker {
    _child_hook: ChildHook,
    origin: Origin,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    state: Lock,
    turn: Condvar,
    /// Only the thread that sleeps on the descriptor reads this.
    alarm: Waker,
    is_stopping: AtomicBool,
}

/// A forked child gets a new one, since the threads that held it or slept on it are gone.
struct Lock(UnsafeCell<Mutex<State>>);

// SAFETY: only `renew` writes the cell, while there is no other thread.
unsafe impl Sync for Lock {}

impl std::panic::RefUnwindSafe for Lock {}

impl Lock {
    /// # Safety
    /// `lock` points to a `Lock`, and the process has one thread.
    unsafe fn renew(lock: *mut ()) {
        // SAFETY: the caller's promise. The old mutex is overwritten, so the worker has one owner.
        unsafe {
            let mutex = (*lock.cast::<Self>()).0.get();
            let old = mutex.read().into_inner();
            mutex.write(State::behind_lock(
                old.unwrap_or_else(PoisonError::into_inner).worker,
            ));
        }
    }
}

struct State {
    worker: Worker,
    has_sleeper: bool,
    sleeper_is_woken: bool,
    followers: usize,
    /// An application's thread has used the worker since the progress thread last looked.
    was_used: bool,
}

impl State {
    fn behind_lock(worker: Worker) -> Mutex<Self> {
        Mutex::new(Self {
            worker,
            has_sleeper: false,
            sleeper_is_woken: false,
            followers: 0,
            was_used: false,
        })
    }
}

/// The worker, locked. Calls that wait keep the lock, so prefer those of [`SharedWorker`].
pub struct WorkerGuard<'a> {
    state: MutexGuard<'a, State>,
    shared: &'a Shared,
}

impl Deref for WorkerGuard<'_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.state.worker
    }
}

impl DerefMut for WorkerGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.state.worker
    }
}

impl Drop for WorkerGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.state.was_used = true;
        self.shared.wake_sleeper(&mut self.state);
    }
}

impl Shared {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        // SAFETY: see `Lock`.
        let mutex = unsafe { &*self.state.0.get() };
        mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The followers wake when the sleeper does.
    #[inline]
    fn wake_sleeper(&self, state: &mut State) {
        if state.has_sleeper && !std::mem::replace(&mut state.sleeper_is_woken, true) {
            self.alarm.wake();
        }
    }

    /// Returns how many things happened on waking.
    fn sleep<'a>(&'a self, mut state: MutexGuard<'a, State>, limit: Option<Duration>) -> usize {
        if state.has_sleeper {
            state.followers += 1;
            state = self
                .turn
                .wait_timeout(state, limit.unwrap_or(Duration::from_secs(3600)))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
            state.followers -= 1;
            return 0;
        }
        if state.worker.0.engine.core().is_paused() {
            drop(state);
            std::thread::sleep(limit.unwrap_or(PAUSE).min(PAUSE));
            state = self.lock();
        } else if state.worker.arm_lanes() {
            let epoll = state.worker.0.sleep.epoll.clone();
            (state.has_sleeper, state.sleeper_is_woken) = (true, false);
            drop(state);
            sleep_on([epoll.as_fd(), self.alarm.fd()], limit);
            state = self.lock();
            state.has_sleeper = false;
            self.alarm.take();
            if state.followers > 0 {
                self.turn.notify_all();
            }
        }
        state.worker.after_sleep()
    }

    fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut is_done: impl FnMut(&mut Worker) -> bool,
    ) -> bool {
        let (mut backoff, mut activity) = (None, 0);
        loop {
            let mut state = self.lock();
            let backoff =
                backoff.get_or_insert_with(|| Backoff::new(state.worker.0.sleep.patience, timeout));
            let mut next = if is_done(&mut state.worker) {
                None
            } else {
                Some(backoff.next(std::mem::take(&mut activity)))
            };
            if state.has_sleeper
                && !state.worker.is_halted()
                && let Some(Next::Sleep(limit)) = next
            {
                // The sleeper makes the progress, and this thread leaves its arming alone.
                self.sleep(state, limit);
                continue;
            }
            if next.is_some() {
                activity = state.worker.progress();
                next = next.filter(|_| !is_done(&mut state.worker));
            }
            state.was_used = true;
            self.wake_sleeper(&mut state);
            match next {
                None => return true,
                Some(Next::GiveUp) => return false,
                Some(Next::Sleep(_)) if state.worker.is_halted() => return false,
                Some(Next::Sleep(limit)) if activity == 0 => activity = self.sleep(state, limit),
                Some(Next::Yield) => {
                    drop(state);
                    yield_core();
                }
                Some(_) => {}
            }
        }
    }

    /// The progress thread. It never spins, and keeps out of the way of threads that are active.
    fn serve(&self) {
        loop {
            let mut state = self.lock();
            if self.is_stopping.load(Ordering::Relaxed) {
                return;
            }
            // A sleeper makes the progress itself. Waking it would count as its next use, for ever.
            if std::mem::take(&mut state.was_used) && !state.has_sleeper {
                let activity = state.worker.progress();
                drop(state);
                if activity == 0 {
                    std::thread::sleep(COURTESY);
                }
            } else if state.has_sleeper || state.worker.progress() == 0 {
                self.sleep(state, None);
            }
        }
    }
}

impl SharedWorker {
    /// Wraps a worker.
    pub fn new(worker: Worker) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Lock(State::behind_lock(worker).into()),
            turn: Condvar::new(),
            alarm: Waker::new()?,
            is_stopping: AtomicBool::new(false),
        });
        let lock = (&raw const shared.state).cast_mut().cast();
        Ok(Self {
            // SAFETY: it is dropped before `shared`, and only moves bytes.
            _child_hook: unsafe { ChildHook::new(lock, Lock::renew) },
            origin: Origin::here(),
            shared,
            thread: Mutex::new(None),
        })
    }

    /// Locks the worker. A callback is given the worker, and must not lock it again.
    #[inline]
    pub fn lock(&self) -> WorkerGuard<'_> {
        WorkerGuard {
            state: self.shared.lock(),
            shared: &self.shared,
        }
    }

    /// Like [`Worker::wait_until`], but other threads can use the worker meanwhile.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        is_done: impl FnMut(&mut Worker) -> bool,
    ) -> bool {
        self.shared.wait_until(timeout, is_done)
    }

    /// Like [`Worker::wait`], but other threads can use the worker meanwhile.
    pub fn wait(&self, request: Request) -> Result<Completion> {
        self.wait_for(request, None)
    }

    /// Like [`Worker::wait_timeout`], but other threads can use the worker meanwhile.
    pub fn wait_timeout(&self, request: Request, timeout: Duration) -> Result<Completion> {
        self.wait_for(request, Some(timeout))
    }

    fn wait_for(&self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        let mut result = None;
        self.wait_until(timeout, |worker| {
            result = worker.test(request);
            result.is_some()
        });
        result.unwrap_or_else(|| Err(timed_out(timeout)))
    }

    /// Starts a thread that makes progress and runs callbacks until this is dropped. It takes
    /// none of the application's signals.
    pub fn start_progress_thread(&self) -> Result<()> {
        self.origin.check("worker")?;
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_none() {
            let shared = self.shared.clone();
            *thread = Some(
                crate::thread::spawn("memlane", move || shared.serve())
                    .map_err(|error| Error::system("start a thread", error))?,
            );
        }
        Ok(())
    }
}

impl Drop for SharedWorker {
    fn drop(&mut self) {
        let Some(thread) = self
            .thread
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        else {
            return;
        };
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        // The lock below orders it before the thread's next look.
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        // A callback held the last reference. Its thread has the lock, and ends after it.
        if thread.thread().id() == std::thread::current().id() {
            return self.shared.alarm.wake();
        }
        drop(self.lock());
        self.shared.turn.notify_all();
        let _ = thread.join();
    }
}
