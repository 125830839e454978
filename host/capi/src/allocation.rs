//! Memory of any kind, for programs that do not link a GPU's runtime themselves.

use std::ffi::{c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memlane::{Allocation, Result};

use crate::argument::{Growable, Output, array, growable, required};
use crate::context::{context_of, memlane_context_t};
use crate::handle::{self, Kind, Opaque};
use crate::memory::{memlane_alloc_params_t, placement};
use crate::status::{guard, memlane_status_t};

/// Memory of any kind that belongs to no worker, and is not registered.
pub struct memlane_allocation_t(Mutex<Allocation>);

impl Opaque for memlane_allocation_t {
    const KINDS: &[Kind] = &[Kind::Allocation];
    const NAME: &str = "allocation";
}

fn lock<'call>(allocation: *mut memlane_allocation_t) -> Result<MutexGuard<'call, Allocation>> {
    Ok(handle::get(allocation)?
        .0
        .lock()
        .unwrap_or_else(PoisonError::into_inner))
}

/// Pointer flag: the CPU may use the memory like any other.
pub const MEMLANE_POINTER_HOST_ACCESSIBLE: u64 = 1;

/// What a pointer points to.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_pointer_info_t {
    pub size: u64,
    /// MEMLANE_POINTER_* flags.
    pub flags: u64,
    /// The name of its kind, such as "host" or "cuda".
    pub kind: [c_char; 64],
    /// Its device. Zero for ordinary memory.
    pub device_uuid: [u8; 16],
}
growable!(memlane_pointer_info_t);

/// Finds out what memory a range lies in. The pointer is not followed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_pointer_query(
    context: *mut memlane_context_t,
    address: *const c_void,
    length: usize,
    info: *mut memlane_pointer_info_t,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the header's rules for structs.
        let output = unsafe { Output::required(info, "info") }?;
        let found = context_of(context)?.query_memory(address.cast(), length)?;
        let flags = if found.host_accessible {
            MEMLANE_POINTER_HOST_ACCESSIBLE
        } else {
            0
        };
        let mut info = memlane_pointer_info_t {
            flags,
            device_uuid: found.device_uuid,
            ..Growable::EMPTY
        };
        for (place, byte) in info.kind[..63].iter_mut().zip(found.kind.bytes()) {
            *place = byte as c_char;
        }
        output.write(|| info);
        Ok(())
    })
}

/// Allocates memory, whose first byte is `*address`. It starts zeroed if it is host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_allocation_create(
    context: *mut memlane_context_t,
    length: usize,
    params: *const memlane_alloc_params_t,
    address: Option<&mut *mut c_void>,
    allocation: Option<&mut *mut memlane_allocation_t>,
) -> memlane_status_t {
    guard(|| {
        let (address, allocation) = (
            required(address, "address")?,
            required(allocation, "allocation")?,
        );
        // SAFETY: the header's rules for structs.
        let (kind, device) = unsafe { placement(params) }?;
        let made = context_of(context)?.allocate(kind, device, length)?;
        (*address, *allocation) = (
            made.as_ptr().cast(),
            handle::insert(memlane_allocation_t(Mutex::new(made)))?,
        );
        Ok(())
    })
}

/// Copies host memory in at `offset`, and waits until it is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_allocation_write(
    allocation: *mut memlane_allocation_t,
    offset: usize,
    bytes: *const c_void,
    length: usize,
) -> memlane_status_t {
    // SAFETY: the caller passes that many bytes.
    guard(|| lock(allocation)?.write(offset, unsafe { array(bytes, length, "bytes") }?))
}

/// Copies from `offset` into host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_allocation_read(
    allocation: *mut memlane_allocation_t,
    offset: usize,
    bytes: *mut c_void,
    length: usize,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the caller has room for that many bytes, and `array` has refused a null pointer.
        let room = unsafe {
            match array::<u8>(bytes, length, "bytes")? {
                [] => &mut [],
                _ => std::slice::from_raw_parts_mut(bytes.cast(), length),
            }
        };
        lock(allocation)?.read(offset, room)
    })
}

/// Frees the memory, which no operation or memory handle may be using.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_allocation_destroy(
    allocation: *mut memlane_allocation_t,
) -> memlane_status_t {
    guard(|| handle::destroy(allocation))
}
