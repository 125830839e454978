//! The one way in which calls reach the runtime's worker.
//!
//! A call from a callback must not take the lock again, so a callback leaves word of its thread.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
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
    /// Null for a worker of one thread, which `raw` owns.
    shared: *mut SharedWorker,
    raw: NonNull<c_void>,
    // Only whoever may use the worker touches the cells.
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

    fn shortcut(&self) -> NonNull<c_void> {
        self.raw
    }

    fn stop(&self) {
        // SAFETY: the pointer owns the worker, and this is called once. No callback runs on this thread,
        // and dropping a shared worker waits for its progress thread.
        unsafe {
            if self.shared.is_null() {
                drop(ManuallyDrop::into_inner(Worker::from_raw(self.raw)));
            } else {
                drop(Box::from_raw(self.shared));
            }
        }
    }
}

/// The sole use of a worker, for one call.
pub struct Access<'call> {
    worker: ManuallyDrop<Worker>,
    state: &'call memlane_worker_t,
    _lock: Option<WorkerGuard<'call>>,
}

impl Access<'_> {
    #[inline(always)]
    pub fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    /// The worker must make no progress while the keys are borrowed: a callback could change them.
    #[inline(always)]
    pub fn with_keys(&mut self) -> (&mut Worker, &mut Keys) {
        // SAFETY: the keys go with the use of the worker.
        (&mut self.worker, unsafe { &mut *self.state.keys.get() })
    }

    /// Also the active message whose handler is running, if one is.
    pub fn with_active(&mut self) -> (&mut Worker, Option<&mut ActiveMessage>) {
        // SAFETY: the handler lends the message for as long as the pointer is set.
        (&mut self.worker, unsafe {
            self.state.active.get().as_mut()
        })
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
        let (address, waker, raw) = (worker.address().clone(), worker.waker()?, worker.as_raw());
        let shared = if is_thread_safe || has_thread {
            let shared = SharedWorker::new(worker)?;
            if has_thread {
                shared.start_progress_thread()?;
            }
            Box::into_raw(Box::new(shared))
        } else {
            mem::forget(worker);
            ptr::null_mut()
        };
        Ok(Self {
            shared,
            raw,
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

    fn has_marked_call(&self) -> bool {
        self.calling_back.load(Ordering::Relaxed) == self.caller()
    }

    pub fn is_calling_back(&self) -> bool {
        self.has_marked_call() || !self.is_thread_safe() && self.access().worker.is_in_callback()
    }

    /// The thread-safe worker, unless there is none or this thread holds its lock already.
    #[inline(always)]
    fn lockable(&self) -> Option<&SharedWorker> {
        // SAFETY: it lives as long as `self`.
        unsafe { self.shared.as_ref() }.filter(|_| !self.has_marked_call())
    }

    #[inline(always)]
    fn access(&self) -> Access<'_> {
        let lock = self.lockable().map(SharedWorker::lock);
        Access {
            // SAFETY: it lives as long as `self`. This thread holds the lock, or the header's rules give
            // it the sole use. Any other call on it further up is running a callback.
            worker: unsafe { Worker::from_raw(self.raw) },
            state: self,
            _lock: lock,
        }
    }

    /// Lets other threads use the worker meanwhile.
    #[inline(never)]
    pub fn wait(&self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        match (self.lockable(), timeout) {
            (Some(shared), None) => shared.wait(request),
            (Some(shared), Some(timeout)) => shared.wait_timeout(request, timeout),
            (None, None) => self.access().worker().wait(request),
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
pub fn unshared(worker: *mut memlane_worker_t) -> Option<ManuallyDrop<Worker>> {
    // SAFETY: as in `memlane_worker_t::access`, with no lock to take.
    handle::shortcut(worker.addr(), Kind::Worker).map(|raw| unsafe { Worker::from_raw(raw) })
}

/// Runs an entry point's body on a worker, with its `Caller`. The body is compiled twice. For a worker
/// that needs no lock, with arguments that are `usual`, it then keeps everything in registers.
macro_rules! enter {
    ($handle:ident, usual: $is_usual:expr, |$worker:ident, $caller:pat_param| $body:expr) => {
        match $crate::access::unshared($handle) {
            Some(mut worker) if $is_usual => $crate::status::guard_status(
                #[inline(always)]
                || {
                    let ($worker, $caller) =
                        (&mut *worker, $crate::access::Caller::<false>($handle));
                    $body
                },
            ),
            _ => $crate::access::enter_any($handle, move |$worker, $caller| $body),
        }
    };
}
pub(crate) use enter;

#[cold]
#[inline(never)]
pub fn enter_any(
    worker: *mut memlane_worker_t,
    body: impl FnOnce(&mut Worker, Caller) -> Result<memlane_status_t>,
) -> memlane_status_t {
    guard_status(|| body(access(worker)?.worker(), Caller(worker)))
}

/// The handle of a worker that calls the application back. Its calls need no mark if it has no lock and
/// knows of them itself, as it does of all but conditions.
#[derive(Clone, Copy)]
pub struct Caller<const MARKS: bool = true>(pub *mut memlane_worker_t);

// SAFETY: the handle is a number, and the application knows on which threads callbacks run.
unsafe impl<const MARKS: bool> Send for Caller<MARKS> {}

impl<const MARKS: bool> Caller<MARKS> {
    /// Runs `call` with the worker's handle. This thread has the use of the worker.
    #[inline(always)]
    pub fn run<T>(self, call: impl FnOnce(*mut memlane_worker_t) -> T) -> T {
        // The handle of a worker that is being destroyed is stale, and no call gets to its lock.
        let Some(state) = MARKS.then(|| handle::find(self.0)).flatten() else {
            return call(self.0);
        };
        // A condition may run inside a callback, and callbacks inside a condition.
        let outer = state.calling_back.load(Ordering::Relaxed);
        state.calling_back.store(state.caller(), Ordering::Relaxed);
        let result = call(self.0);
        state.calling_back.store(outer, Ordering::Relaxed);
        result
    }
}

/// Where a handler leaves its message, for the application to hold.
#[derive(Clone, Copy)]
pub struct ActivePlace(&'static Cell<*mut ActiveMessage>);

// SAFETY: only whoever may use the worker runs its handlers.
unsafe impl Send for ActivePlace {}

impl ActivePlace {
    /// It outlives the runtime's worker, and so every handler.
    pub fn of(worker: *mut memlane_worker_t) -> Result<Self> {
        Ok(Self(&handle::get(worker)?.active))
    }

    /// Lends the message while `call` runs, which gets what `describe` has made of it.
    #[inline(always)]
    pub fn lend<T>(
        self,
        message: &mut ActiveMessage,
        describe: impl FnOnce(&ActiveMessage) -> T,
        call: impl FnOnce(&T),
    ) {
        let message = ptr::from_mut(message);
        self.0.set(message);
        // SAFETY: it is the caller's reference, and this borrow ends before the application runs.
        call(&describe(unsafe { &*message }));
        self.0.set(ptr::null_mut());
    }
}
