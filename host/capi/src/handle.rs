//! Handles. Those that C sees as pointers are really numbers: a slot in one table, the kind of
//! object and a serial number. So a null, stale or mistyped one is caught with one comparison, and
//! is never followed. The header's rule that nothing is destroyed while a call uses it does the rest.
//!
//! In a forked child, the slots of inherited objects are marked so that the same comparison fails.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use memlane::{Error, ErrorKind, Result};

use crate::status::invalid;

const SLOT_BITS: u32 = 18;
const SLOTS: usize = 1 << SLOT_BITS;
const KIND_BITS: u32 = 4;
/// Flipped in the slot of an inherited object, which then holds a handle of another slot.
const INHERITED: usize = 1;

struct Slot {
    handle: AtomicUsize,
    object: AtomicPtr<()>,
}

/// Only the pages in use take memory.
static TABLE: [Slot; SLOTS] = [const {
    Slot {
        handle: AtomicUsize::new(0),
        object: AtomicPtr::new(ptr::null_mut()),
    }
}; SLOTS];
static VACANCIES: Mutex<Vacancies> = Mutex::new(Vacancies {
    freed: Vec::new(),
    untouched: 0,
    serial: 0,
});

struct Vacancies {
    freed: Vec<usize>,
    untouched: usize,
    serial: usize,
}

thread_local! {
    /// The thread that forks holds the lock meanwhile.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Vacancies>>>> = const { Cell::new(None) };
}

fn vacancies() -> MutexGuard<'static, Vacancies> {
    VACANCIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(vacancies())));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        let held = HELD.take().map(ManuallyDrop::into_inner);
        let used = held.map_or(0, |vacancies| vacancies.untouched);
        for (index, slot) in TABLE.iter().enumerate().take(used) {
            let handle = slot.handle.load(Ordering::Relaxed);
            // A context serves the child too.
            if handle != 0 && handle % SLOTS == index && kind(handle) != Kind::Context as usize {
                slot.handle.store(handle ^ INHERITED, Ordering::Relaxed);
            }
        }
    }
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers cannot panic, and the C library removes them with this library.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

#[inline(always)]
fn kind(handle: usize) -> usize {
    (handle >> SLOT_BITS) % (1 << KIND_BITS)
}

/// Each type of object has its own.
#[derive(Clone, Copy)]
pub enum Kind {
    Context = 1,
    Worker,
    Allocation,
    Group,
    Halo,
}

/// One of the header's opaque types.
pub trait Opaque: Sized {
    const KIND: Kind;
    const NAME: &str;
}

pub fn insert<T: Opaque>(object: T) -> Result<*mut T> {
    watch_forks();
    let mut vacancies = vacancies();
    let index = vacancies.freed.pop().unwrap_or(vacancies.untouched);
    let slot = TABLE.get(index).ok_or_else(|| {
        Error::new(
            ErrorKind::Limit,
            format!("a process can hold at most {SLOTS} of Memlane's objects"),
        )
    })?;
    vacancies.untouched = vacancies.untouched.max(index + 1);
    vacancies.serial += 1;
    let handle = (vacancies.serial << KIND_BITS | T::KIND as usize) << SLOT_BITS | index;
    slot.object
        .store(Box::into_raw(Box::new(object)).cast(), Ordering::Relaxed);
    // Pairs with the load in `slot`.
    slot.handle.store(handle, Ordering::Release);
    Ok(ptr::without_provenance_mut(handle))
}

#[inline(always)]
fn slot<T: Opaque>(handle: *const T) -> Option<&'static Slot> {
    let (handle, slot) = (handle.addr(), &TABLE[handle.addr() % SLOTS]);
    // Pairs with the store in `insert`.
    (slot.handle.load(Ordering::Acquire) == handle && kind(handle) == T::KIND as usize)
        .then_some(slot)
}

fn inherited_slot<T: Opaque>(handle: *const T) -> Option<&'static Slot> {
    let (handle, slot) = (handle.addr(), &TABLE[handle.addr() % SLOTS]);
    let is_marked = slot.handle.load(Ordering::Relaxed) == handle ^ INHERITED;
    (is_marked && kind(handle) == T::KIND as usize).then_some(slot)
}

#[cold]
fn refusal<T: Opaque>(handle: *const T) -> Error {
    match inherited_slot(handle) {
        Some(_) => invalid(format!(
            "the {} belongs to the process that this one was forked from; make a new one",
            T::NAME
        )),
        None => stale(handle.addr() as u64, T::NAME),
    }
}

/// The object, for the length of one call from C.
#[inline(always)]
pub fn get<'call, T: Opaque>(handle: *const T) -> Result<&'call T> {
    find(handle).ok_or_else(|| refusal(handle))
}

/// The same, without the words for a failure.
#[inline(always)]
pub fn find<'call, T: Opaque>(handle: *const T) -> Option<&'call T> {
    // SAFETY: the slot holds a live `T`, and the caller of the C API does not destroy it meanwhile.
    Some(unsafe { &*slot(handle)?.object.load(Ordering::Relaxed).cast() })
}

/// Makes the handle stale, and then drops the object unless it is the parent process's.
pub fn destroy<T: Opaque>(handle: *const T) -> Result<()> {
    let (mut vacancies, inherited) = (vacancies(), inherited_slot(handle));
    let slot = inherited.or(slot(handle)).ok_or_else(|| refusal(handle))?;
    slot.handle.store(0, Ordering::Relaxed);
    let object = slot.object.swap(ptr::null_mut(), Ordering::Relaxed);
    vacancies.freed.push(handle.addr() % SLOTS);
    drop(vacancies);
    if inherited.is_none() {
        // SAFETY: it came from `insert`, only one caller gets here under the lock, and no call uses it.
        drop(unsafe { Box::from_raw(object.cast::<T>()) });
    }
    Ok(())
}

/// One of the runtime's handles, from the integer that C holds.
#[inline(always)]
pub fn numbered<T>(raw: u64, from_raw: impl FnOnce(u64) -> Option<T>, name: &str) -> Result<T> {
    from_raw(raw).ok_or_else(|| stale(raw, name))
}

#[cold]
pub fn stale(raw: u64, name: &str) -> Error {
    invalid(match raw {
        0 => format!("the {name} is null"),
        _ => format!("the {name} is not valid: it has ended, or never was one"),
    })
}
