//! Tells a forked child from its parent. What the child inherits shares rings, sockets and GPU state
//! with the parent, and its threads and the holders of its locks are gone. So the child never uses or
//! frees it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::{Error, Result};

type Hooks = BTreeMap<usize, unsafe fn(*mut ())>;

/// The forks that lie behind this process. It changes only while there is one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// By the address of their objects.
static HOOKS: Mutex<Hooks> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The thread that forks holds the lock meanwhile.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Hooks>>>> = const { Cell::new(None) };
}

fn hooks() -> MutexGuard<'static, Hooks> {
    HOOKS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(hooks())));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        if let Some(hooks) = HELD.take().map(ManuallyDrop::into_inner) {
            for (&object, hook) in &*hooks {
                // SAFETY: the promise of `ChildHook::new`.
                unsafe { hook(object as *mut ()) }
            }
        }
    }
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers cannot panic, and the C library removes them with this library.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

/// The process in which an object was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    forks: u32,
    process: u32,
}

impl Origin {
    pub(crate) fn here() -> Self {
        watch_forks();
        Self {
            forks: FORKS.load(Ordering::Relaxed),
            process: std::process::id(),
        }
    }

    /// Whether this process was forked since. It makes no system call.
    #[inline(always)]
    pub(crate) fn is_forked(self) -> bool {
        self.forks != FORKS.load(Ordering::Relaxed)
    }

    /// Refuses the use of an inherited object.
    #[inline(always)]
    pub(crate) fn check(self, what: &str) -> Result<()> {
        match self.is_forked() {
            true => Err(inherited(what)),
            false => Ok(()),
        }
    }

    /// Unlike `is_forked`, it also knows the child of a bare `clone`, which runs no handlers.
    pub(crate) fn is_inherited(self) -> bool {
        self.is_forked() || self.process != std::process::id()
    }
}

#[cold]
pub(crate) fn inherited(what: &str) -> Error {
    Error::invalid(format!(
        "the {what} belongs to the process that this one was forked from; make a new one"
    ))
}

/// Changes an object in the child of every fork, so that its fast paths need no check.
pub(crate) struct ChildHook(usize);

impl ChildHook {
    /// # Safety
    /// `object` stays at its address until this is dropped, and has no other hook. `hook` neither
    /// allocates, locks nor panics, and expects that another thread was changing the object.
    pub(crate) unsafe fn new(object: *mut (), hook: unsafe fn(*mut ())) -> Self {
        watch_forks();
        hooks().insert(object as usize, hook);
        Self(object as usize)
    }
}

impl Drop for ChildHook {
    fn drop(&mut self) {
        hooks().remove(&self.0);
    }
}
