//! Puts, gets and atomics.

use std::ffi::c_void;

use memlane::{Atomic, AtomicOp, Error, ErrorKind, Result, Signal};

use crate::access::{access, memlane_worker_t};
use crate::argument::{growable, input, null};
use crate::endpoint::{endpoint_of, memlane_endpoint_t};
use crate::memory::memlane_key_t;
use crate::options::{buffer_of, memlane_options_t};
use crate::request::{memlane_request_t, start};
use crate::status::{guard, memlane_status_t};

/// Atomic: wrapping addition.
pub const MEMLANE_ATOMIC_ADD: u32 = 0;
/// Atomic: bitwise and.
pub const MEMLANE_ATOMIC_AND: u32 = 1;
/// Atomic: bitwise or.
pub const MEMLANE_ATOMIC_OR: u32 = 2;
/// Atomic: bitwise exclusive or.
pub const MEMLANE_ATOMIC_XOR: u32 = 3;
/// Atomic: replaces the integer.
pub const MEMLANE_ATOMIC_SWAP: u32 = 4;
/// Atomic: replaces the integer if it equals `compare`.
pub const MEMLANE_ATOMIC_COMPARE_SWAP: u32 = 5;

/// An atomic operation on an aligned, unsigned integer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_atomic_t {
    pub size: u64,
    /// One of MEMLANE_ATOMIC_*.
    pub op: u32,
    /// The integer's bytes: 4, or 8, which is the default. With 4, only low halves count.
    pub width: u32,
    pub operand: u64,
    /// For MEMLANE_ATOMIC_COMPARE_SWAP.
    pub compare: u64,
}
growable!(memlane_atomic_t);

/// # Safety
/// The struct follows the header's rules.
#[inline(always)]
unsafe fn atomic_of(atomic: *const memlane_atomic_t) -> Result<Atomic> {
    #[cold]
    fn unknown(field: &str, value: u32) -> Error {
        Error::new(
            ErrorKind::Unsupported,
            format!("no atomic has the {field} {value}"),
        )
    }
    if atomic.is_null() {
        return Err(null("atomic"));
    }
    // SAFETY: the caller's promise.
    let atomic = unsafe { input(atomic, "atomic") }?;
    let op = match atomic.op {
        MEMLANE_ATOMIC_ADD => AtomicOp::Add,
        MEMLANE_ATOMIC_AND => AtomicOp::And,
        MEMLANE_ATOMIC_OR => AtomicOp::Or,
        MEMLANE_ATOMIC_XOR => AtomicOp::Xor,
        MEMLANE_ATOMIC_SWAP => AtomicOp::Swap,
        MEMLANE_ATOMIC_COMPARE_SWAP => AtomicOp::CompareSwap(atomic.compare),
        op => return Err(unknown("op", op)),
    };
    match atomic.width {
        0 | 8 => Ok(Atomic::u64(op, atomic.operand)),
        4 => Ok(Atomic::u32(op, atomic.operand as u32)),
        width => Err(unknown("width", width)),
    }
}

/// Starts to write the buffer at `address` in the peer's process. When it completes, the buffer
/// may be reused; a flush tells that the bytes are there, or that they were refused.
///
/// One-sided operations are unordered until a fence or flush. They need the peer's progress,
/// unless its memory is mapped here or the lane is one-sided.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_put(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    address: u64,
    buffer: *const c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        let (worker, keys) = access.with_keys();
        // SAFETY: the header's rules for structs and buffers.
        unsafe {
            worker.post_put(
                keys.find([key])?[0],
                address,
                buffer_of(buffer, length, options)?,
            )
        }
    })
}

/// A put, then an atomic that the same peer sees only after the put's bytes. Once a put to that
/// peer has failed, signals are skipped until a flush has reported it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_put_signal(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    address: u64,
    buffer: *const c_void,
    length: usize,
    signal_key: memlane_key_t,
    signal_address: u64,
    atomic: *const memlane_atomic_t,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    // SAFETY: the header's rules for structs and buffers.
    start(worker, request, |access| unsafe {
        let (worker, keys) = access.with_keys();
        let [key, signal_key] = keys.find([key, signal_key])?;
        let signal = Signal {
            key: signal_key,
            address: signal_address,
            atomic: atomic_of(atomic)?,
        };
        worker.post_put_signal(key, address, buffer_of(buffer, length, options)?, signal)
    })
}

/// Starts to fill the buffer from `address` in the peer's process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_get(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    address: u64,
    buffer: *mut c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        let (worker, keys) = access.with_keys();
        // SAFETY: the header's rules for structs and buffers.
        unsafe {
            worker.post_get(
                keys.find([key])?[0],
                address,
                buffer_of(buffer, length, options)?,
            )
        }
    })
}

/// Starts an atomic. Like a put, it is known to be applied only after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_atomic(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    address: u64,
    atomic: *const memlane_atomic_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        let (worker, keys) = access.with_keys();
        // SAFETY: the header's rules for structs.
        worker.post_atomic(keys.find([key])?[0], address, unsafe { atomic_of(atomic) }?)
    })
}

/// Starts an atomic whose completion holds the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_fetch_atomic(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    address: u64,
    atomic: *const memlane_atomic_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        let (worker, keys) = access.with_keys();
        // SAFETY: the header's rules for structs.
        worker.post_fetch_atomic(keys.find([key])?[0], address, unsafe { atomic_of(atomic) }?)
    })
}

/// Makes later puts, gets and atomics on this peer take effect after all earlier ones.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_fence(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
) -> memlane_status_t {
    guard(|| access(worker)?.worker().fence(endpoint_of(endpoint)?))
}

/// Completes when all earlier puts, gets and atomics on this peer have taken effect. It fails if a
/// put or atomic since the last flush did.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_flush(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        access.worker().post_flush(endpoint_of(endpoint)?)
    })
}

/// Flushes every endpoint, waits for all of them, and returns the first failure. It keeps other
/// threads out of the worker meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_flush_all(worker: *mut memlane_worker_t) -> memlane_status_t {
    guard(|| access(worker)?.worker().flush_all())
}
