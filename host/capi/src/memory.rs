//! Registered memory, and the keys that open it to peers.

use std::ffi::{c_char, c_void};
use std::ptr;

use memlane::{Error, ErrorKind, MemoryHandle, RemoteAccess, Result};

use crate::access::{access, memlane_worker_t};
use crate::argument::{Growable, Output, array, growable, input, known_flags, required, text};
use crate::endpoint::{endpoint_of, memlane_endpoint_t};
use crate::handle::numbered;
use crate::request::{memlane_request_t, start};
use crate::status::{guard, invalid, memlane_status_t};

/// A memory handle: registered memory. Every worker of the context can use it, until it is released or
/// the worker that made it is destroyed. Never zero.
pub type memlane_mem_t = u64;
/// A remote key: access to one memory handle of one peer. Every worker of the context can use it, for
/// as long as a memory handle, and goes by its own endpoint for that peer. Never zero.
pub type memlane_key_t = u64;

/// Allocation flag: use `device` instead of the calling thread's current device.
pub const MEMLANE_ALLOC_ON_DEVICE: u64 = 1;

/// Access flag: peers may get.
pub const MEMLANE_ACCESS_READ: u64 = 1;
/// Access flag: peers may put, and use atomics.
pub const MEMLANE_ACCESS_WRITE: u64 = 2;

/// For memlane_mem_alloc() and memlane_allocation_create().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_alloc_params_t {
    pub size: u64,
    /// MEMLANE_ALLOC_* flags.
    pub flags: u64,
    /// Such as "cuda" or "rocm-managed". Null means "host".
    pub kind: *const c_char,
    /// For MEMLANE_ALLOC_ON_DEVICE: an index from memlane_context_devices().
    pub device: u64,
}

/// What a remote key gives access to.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_key_info_t {
    pub size: u64,
    /// The peer that owns the memory.
    pub endpoint: memlane_endpoint_t,
    /// The memory's first address, in the peer's process.
    pub address: u64,
    pub length: u64,
    /// Its first byte in this process, or null if it is not mapped here. Valid while the key is.
    pub local_pointer: *mut c_void,
}
growable!(memlane_alloc_params_t, memlane_key_info_t);

/// The kind and the device that the parameters name.
///
/// # Safety
/// They follow the header's rules for structs.
pub unsafe fn placement<'call>(
    params: *const memlane_alloc_params_t,
) -> Result<(&'call str, Option<u32>)> {
    // SAFETY: the caller's promise.
    let params = unsafe { input(params, "params") }?;
    known_flags(params.flags, MEMLANE_ALLOC_ON_DEVICE)?;
    let device = match (params.flags, u32::try_from(params.device)) {
        (0, Ok(0)) => None,
        (0, _) => return Err(invalid("`params->device` needs MEMLANE_ALLOC_ON_DEVICE")),
        (_, Ok(device)) if device != u32::MAX => Some(device),
        _ => return Err(invalid(format!("there is no device {}", params.device))),
    };
    let kind = if params.kind.is_null() {
        "host"
    } else {
        // SAFETY: the caller's promise.
        unsafe { text(params.kind, "params->kind") }?
    };
    Ok((kind, device))
}

#[inline(always)]
pub fn mem_of(mem: memlane_mem_t) -> Result<MemoryHandle> {
    numbered(mem, MemoryHandle::from_raw, "memory handle")
}

/// Allocates registered memory. Peers on this node map host memory, so that their puts, gets and
/// atomics are plain loads and stores, and a large send from it is one copy. It starts zeroed if
/// it is host memory.
///
/// The kind "nic" is a little zeroed memory on a NIC, for 64-bit atomics. It is no
/// buffer for other calls, and the CPU may only load and store aligned words of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_mem_alloc(
    worker: *mut memlane_worker_t,
    length: usize,
    params: *const memlane_alloc_params_t,
    address: Option<&mut *mut c_void>,
    mem: Option<&mut memlane_mem_t>,
) -> memlane_status_t {
    guard(|| {
        let (address, mem) = (required(address, "address")?, required(mem, "mem")?);
        // SAFETY: the header's rules for structs.
        let (kind, device) = unsafe { placement(params) }?;
        let (handle, first) = access(worker)?.worker().allocate(kind, device, length)?;
        (*address, *mem) = (first.cast(), handle.to_raw());
        Ok(())
    })
}

/// Opens writable memory of any kind to the holders of its key. It must stay valid until its
/// release completes, and peers may change it at any time until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_mem_register(
    worker: *mut memlane_worker_t,
    address: *mut c_void,
    length: usize,
    mem: Option<&mut memlane_mem_t>,
) -> memlane_status_t {
    guard(|| {
        let mem = required(mem, "mem")?;
        // SAFETY: the caller keeps the memory valid, as the header asks.
        *mem = unsafe { access(worker)?.worker().register(address.cast(), length) }?.to_raw();
        Ok(())
    })
}

/// Registers memory that peers may use only as the MEMLANE_ACCESS_* flags say, through
/// memlane_key_from_mem(); it has no packed key. It need be writable only if something writes to
/// it. Only operations that name the handle in their options hold up its release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_mem_register_restricted(
    worker: *mut memlane_worker_t,
    address: *mut c_void,
    length: usize,
    flags: u64,
    mem: Option<&mut memlane_mem_t>,
) -> memlane_status_t {
    guard(|| {
        let mem = required(mem, "mem")?;
        known_flags(flags, MEMLANE_ACCESS_READ | MEMLANE_ACCESS_WRITE)?;
        let allowed = match flags {
            0 => RemoteAccess::None,
            MEMLANE_ACCESS_READ => RemoteAccess::Read,
            MEMLANE_ACCESS_WRITE => RemoteAccess::Write,
            _ => RemoteAccess::ReadWrite,
        };
        let mut access = access(worker)?;
        // SAFETY: the caller keeps the memory valid, as the header asks.
        let handle = unsafe {
            access
                .worker()
                .register_restricted(address.cast(), length, allowed)
        };
        *mem = handle?.to_raw();
        Ok(())
    })
}

/// Ends a memory handle, and frees its memory if memlane_mem_alloc() made it. Later accesses
/// fail. The request completes when no peer can touch the memory any more. It does not wait for a
/// receive that has not matched: cancel those first. It needs the progress of the other workers that
/// have operations which name the handle, or that have packed its key or allocated it on a NIC. It
/// does not wait for their other operations, or for one that another thread is only now starting.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_mem_release(
    worker: *mut memlane_worker_t,
    mem: memlane_mem_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    start(worker, request, |access| {
        access.worker().deregister(mem_of(mem)?)
    })
}

/// Writes the handle's remote key, to be handed to peers. `*length` holds the room in `bytes`, and
/// then the key's length. A null `bytes` only asks for that; too little room gives
/// MEMLANE_ERROR_TRUNCATED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_key_pack(
    worker: *mut memlane_worker_t,
    mem: memlane_mem_t,
    bytes: *mut c_void,
    length: Option<&mut usize>,
) -> memlane_status_t {
    guard(|| {
        let length = required(length, "length")?;
        let packed = access(worker)?.worker().pack_key(mem_of(mem)?)?;
        let room = if bytes.is_null() { None } else { Some(*length) };
        *length = packed.len();
        match room {
            None => {}
            Some(room) if room < packed.len() => {
                let message = format!(
                    "the key has {} bytes, and there is room for {room}",
                    packed.len()
                );
                return Err(Error::new(ErrorKind::Truncated, message));
            }
            // SAFETY: the caller has that much room.
            Some(_) => unsafe { bytes.cast::<u8>().copy_from(packed.as_ptr(), packed.len()) },
        }
        Ok(())
    })
}

/// Checks and opens a key that the endpoint's peer packed, or another worker of that peer's context. In
/// that case, unless the memory is mapped here, every operation needs the peer's progress. Padding
/// after it is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_key_unpack(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    bytes: *const c_void,
    length: usize,
    key: Option<&mut memlane_key_t>,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the caller passes that many bytes.
        let (bytes, key) = (
            unsafe { array(bytes, length, "bytes") }?,
            required(key, "key")?,
        );
        let mut access = access(worker)?;
        let (worker, keys) = access.with_keys();
        *key = keys.insert(worker.unpack_key(endpoint_of(endpoint)?, bytes)?)?;
        Ok(())
    })
}

/// Makes a key from the value of the peer's memlane_mem_t, for interfaces whose keys have 64 bits.
/// Only the peer checks ranges then, and every operation needs its progress.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_key_from_mem(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    peer_mem: memlane_mem_t,
    key: Option<&mut memlane_key_t>,
) -> memlane_status_t {
    guard(|| {
        let (key, endpoint, mut access) = (
            required(key, "key")?,
            endpoint_of(endpoint)?,
            access(worker)?,
        );
        let (worker, keys) = access.with_keys();
        *key = keys.insert(worker.key_for_handle(endpoint, mem_of(peer_mem)?.to_raw())?)?;
        Ok(())
    })
}

/// Describes a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_key_query(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
    info: *mut memlane_key_info_t,
) -> memlane_status_t {
    guard(|| {
        // SAFETY: the header's rules for structs.
        let (output, mut access) = (unsafe { Output::required(info, "info") }?, access(worker)?);
        let (worker, keys) = access.with_keys();
        let [key] = keys.find([key])?;
        let endpoint = worker.key_endpoint(key)?.to_raw();
        output.write(|| memlane_key_info_t {
            endpoint,
            address: key.address(),
            length: key.length(),
            local_pointer: key.local_pointer().map_or(ptr::null_mut(), <*mut u8>::cast),
            ..Growable::EMPTY
        });
        Ok(())
    })
}

/// Ends a key. Operations that were started with it go on.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_key_release(
    worker: *mut memlane_worker_t,
    key: memlane_key_t,
) -> memlane_status_t {
    guard(|| access(worker)?.with_keys().1.release(key))
}
