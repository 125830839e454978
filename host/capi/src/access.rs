//! The one way in which calls reach the runtime's worker.
//!
//! A call from a callback must neither take the lock again nor make a second `&mut Worker` beside
//! the one that is making progress. So each callback leaves the reference that it was given in
//! `current`, and calls on that thread use it.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use memlane::{
    ActiveMessage, Address, Completion, Request, Result, SharedWorker, Waker, Worker, WorkerGuard,
};

use crate::handle::{self, Kind, Opaque};
use crate::keys::Keys;
use crate::status::{guard_status, memlane_status_t};

/// Sends and receives. Nothing moves unless it makes progress, which every wait does.
pub struct memlane_worker_t {
    /// Null for a worker of one thread, which `current` owns.
    shared: *mut SharedWorker,
    // Only whoever may use the worker touches the cells.
    current: Cell<*mut Worker>,
    active: Cell<*mut ActiveMessage>,
    keys: UnsafeCell<Keys>,
    /// The `caller` that is in a callback, or zero. A thread only ever acts on finding itself here, so
    /// access is relaxed.
    calling_back: AtomicUsize,
    pub(crate) address: Address,
    pub(crate) waker: Waker,
}

impl Opaque for memlane_worker_t {
    const KINDS: &[Kind] = &[Kind::Worker, Kind::SharedWorker];
    const NAME: &str = "worker";

    fn kind(&self) -> Kind {
        Self::KINDS[usize::from(self.is_thread_safe())]
    }

    fn stop(&self) {
        // SAFETY: the pointer came from a box, and this is called once. No callback runs on this thread,
        // and dropping a shared worker waits for its progress thread.
        unsafe {
            if self.shared.is_null() {
                drop(Box::from_raw(self.current.get()));
            } else {
                drop(Box::from_raw(self.shared));
            }
        }
    }
}

/// The sole use of a worker, for one call.
pub struct Access<'call> {
    worker: *mut Worker,
    state: &'call memlane_worker_t,
    _lock: Option<WorkerGuard<'call>>,
}

impl Access<'_> {
    #[inline(always)]
    pub fn worker(&mut self) -> &mut Worker {
        // SAFETY: see `memlane_worker_t::access`.
        unsafe { &mut *self.worker }
    }

    /// The worker must make no progress while the keys are borrowed: a callback could change them.
    #[inline(always)]
    pub fn with_keys(&mut self) -> (&mut Worker, &mut Keys) {
        // SAFETY: the keys go with the use of the worker.
        unsafe { (&mut *self.worker, &mut *self.state.keys.get()) }
    }

    /// Also the active message whose handler is running, if one is.
    pub fn with_active(&mut self) -> (&mut Worker, Option<&mut ActiveMessage>) {
        // SAFETY: the handler lends the message for as long as the pointer is set.
        unsafe { (&mut *self.worker, self.state.active.get().as_mut()) }
    }
}

impl memlane_worker_t {
    /// A progress thread implies that it is thread-safe.
    pub fn new(
        mut worker: Worker,
        keys: Keys,
        is_thread_safe: bool,
        has_thread: bool,
    ) -> Result<Self> {
        let (address, waker) = (worker.address().clone(), worker.waker()?);
        let (shared, current) = if is_thread_safe || has_thread {
            let shared = SharedWorker::new(worker)?;
            if has_thread {
                shared.start_progress_thread()?;
            }
            (Box::into_raw(Box::new(shared)), ptr::null_mut())
        } else {
            (ptr::null_mut(), Box::into_raw(Box::new(worker)))
        };
        Ok(Self {
            shared,
            current: Cell::new(current),
            active: Cell::new(ptr::null_mut()),
            keys: UnsafeCell::new(keys),
            calling_back: AtomicUsize::new(0),
            address,
            waker,
        })
    }

    /// What tells this thread from the others that may be in a call on the worker.
    #[inline]
    fn caller(&self) -> usize {
        match self.shared.is_null() {
            true => 1,
            // SAFETY: it has no preconditions.
            false => unsafe { libc::pthread_self() as usize },
        }
    }

    pub fn is_thread_safe(&self) -> bool {
        !self.shared.is_null()
    }

    pub fn is_calling_back(&self) -> bool {
        self.calling_back.load(Ordering::Relaxed) == self.caller()
    }

    /// The thread-safe worker, unless there is none or this thread holds its lock already.
    #[inline(always)]
    fn lockable(&self) -> Option<&SharedWorker> {
        // SAFETY: it lives as long as `self`.
        unsafe { self.shared.as_ref() }.filter(|_| !self.is_calling_back())
    }

    /// `current` is the owner's pointer, or else the innermost callback's reference, which is not
    /// used again until the callback returns.
    #[inline(always)]
    fn access(&self) -> Access<'_> {
        let mut lock = self.lockable().map(SharedWorker::lock);
        let worker = lock
            .as_deref_mut()
            .map_or_else(|| self.current.get(), ptr::from_mut);
        Access {
            worker,
            state: self,
            _lock: lock,
        }
    }

    /// Lets other threads use the worker meanwhile.
    #[inline(always)]
    pub fn wait(&self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        match (self.lockable(), timeout) {
            (Some(shared), None) => shared.wait(request),
            (Some(shared), Some(timeout)) => shared.wait_timeout(request, timeout),
            // SAFETY: as in `access`, with no lock to take.
            (None, None) => unsafe { &mut *self.current.get() }.wait(request),
            (None, Some(timeout)) => self.access().worker().wait_timeout(request, timeout),
        }
    }

    /// Lets other threads use the worker meanwhile.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        is_done: impl FnMut(&mut Worker) -> bool,
    ) -> bool {
        match self.lockable() {
            Some(shared) => shared.wait_until(timeout, is_done),
            None => self.access().worker().wait_until(timeout, is_done),
        }
    }
}

#[inline(always)]
pub fn access<'call>(worker: *mut memlane_worker_t) -> Result<Access<'call>> {
    Ok(handle::get(worker)?.access())
}

/// A worker that needs no lock, for the shortest paths. `None` also for a handle that is not valid.
#[inline(always)]
pub fn unshared<'call>(worker: *mut memlane_worker_t) -> Option<&'call mut Worker> {
    let this = handle::find_kind(worker, Kind::Worker)?;
    // SAFETY: as in `memlane_worker_t::access`, with no lock to take. This kind's pointer is never null.
    Some(unsafe { ptr::NonNull::new_unchecked(this.current.get()).as_mut() })
}

/// Runs an entry point on a worker. It is compiled apart for one that needs a lock, so that any other
/// keeps everything in registers.
#[inline(always)]
pub fn enter(
    worker: *mut memlane_worker_t,
    body: impl FnOnce(&mut Worker) -> Result<memlane_status_t>,
) -> memlane_status_t {
    #[inline(never)]
    fn locked<F: FnOnce(&mut Worker) -> Result<memlane_status_t>>(
        worker: *mut memlane_worker_t,
        body: F,
    ) -> memlane_status_t {
        guard_status(|| body(access(worker)?.worker()))
    }
    match unshared(worker) {
        Some(worker) => guard_status(
            #[inline(always)]
            || body(worker),
        ),
        None => locked(worker, body),
    }
}

/// What it takes to call the application back.
pub struct Callback {
    worker: *mut memlane_worker_t,
    /// It outlives the runtime's worker, and so everything that can run this.
    state: &'static memlane_worker_t,
    argument: *mut c_void,
}

// SAFETY: the handle is a number, and the application knows on which threads callbacks run.
unsafe impl Send for Callback {}

impl Callback {
    #[inline(always)]
    pub fn new(worker: *mut memlane_worker_t, argument: *mut c_void) -> Result<Self> {
        Ok(Self {
            worker,
            state: handle::get(worker)?,
            argument,
        })
    }

    /// Runs `call` with the worker's handle and the application's argument.
    #[inline(always)]
    pub fn run<T>(
        &self,
        worker: &mut Worker,
        call: impl FnOnce(*mut memlane_worker_t, *mut c_void) -> T,
    ) -> T {
        let state = self.state;
        // A condition may run inside a callback, and callbacks inside a condition.
        let outer = (
            state.current.replace(worker),
            state.calling_back.load(Ordering::Relaxed),
        );
        state.calling_back.store(state.caller(), Ordering::Relaxed);
        let result = call(self.worker, self.argument);
        state.current.set(outer.0);
        state.calling_back.store(outer.1, Ordering::Relaxed);
        result
    }

    /// The same, and lets the application hold `message`, which `describe` sees first.
    #[inline(always)]
    pub fn run_handler<T>(
        &self,
        worker: &mut Worker,
        message: &mut ActiveMessage,
        describe: impl FnOnce(&ActiveMessage) -> T,
        call: impl FnOnce(*mut memlane_worker_t, &T, *mut c_void),
    ) {
        let message = ptr::from_mut(message);
        self.state.active.set(message);
        // SAFETY: it is the caller's reference, and this borrow ends before the application runs.
        let description = describe(unsafe { &*message });
        self.run(worker, |worker, argument| {
            call(worker, &description, argument)
        });
        self.state.active.set(ptr::null_mut());
    }
}
