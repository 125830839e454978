//! Puts, gets and atomics.

use memlane::{Atomic, AtomicOp, Buffer, RemoteKey, Request};

use crate::datatype::Way;
use crate::endpoint::Endpoint;
use crate::flush::joined;
use crate::memory::Key;
use crate::request::{Kind, Param};
use crate::status::{Result, StatusPtr, guard, invalid, unsupported};
use crate::sys::*;

/// The runtime's key and address for an operation on an endpoint.
#[inline(always)]
fn aim<'a>(
    endpoint: &Endpoint,
    key: Option<&'a Key>,
    address: u64,
) -> Result<(&'a RemoteKey, u64)> {
    endpoint.connected()?;
    let Some(Key {
        core: Some(core),
        shift,
    }) = key
    else {
        return Err(invalid(
            "the remote key is null, or its memory has no bytes",
        ));
    };
    endpoint.mark_dirty();
    Ok((core, address.wrapping_add(*shift)))
}

/// # Safety
/// The buffer stays valid until the request ends.
#[inline(always)]
unsafe fn post(
    endpoint: &Endpoint,
    buffer: Buffer,
    (key, address): (Option<&Key>, u64),
    way: Way,
) -> Result<memlane::Result<Request>> {
    if buffer.is_empty() {
        return Ok(Ok(Request::done()));
    }
    let (key, address) = aim(endpoint, key, address)?;
    Ok(endpoint.worker.core(
        #[inline(always)]
        // SAFETY: the caller's promise.
        |core| unsafe {
            match way {
                Way::Out => core.post_put(key, address, buffer),
                Way::In => core.post_get(key, address, buffer),
            }
        },
    ))
}

#[inline(always)]
fn transfer(
    endpoint: &Endpoint,
    (buffer, count): (*const u8, usize),
    target: (Option<&Key>, u64),
    param: Param,
    way: Way,
) -> Result<StatusPtr> {
    let _entered = endpoint.worker.enter();
    param.allow_waiting()?;
    if way == Way::Out && param.datatype() == Some(UCP_DATATYPE_SGL) {
        return put_list(endpoint, buffer.cast(), count, param);
    }
    // SAFETY: they are the client's, which keeps the buffer valid until the request ends.
    let started = unsafe { post(endpoint, param.buffer(buffer, count, way)?, target, way) }?;
    endpoint.follow(param, Kind::Access, started)
}

/// A put of many ranges, each with its own key.
#[cold]
fn put_list(
    endpoint: &Endpoint,
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    param: Param,
) -> Result<StatusPtr> {
    const LOCAL: u64 = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const REMOTE: u64 = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    let remote = param
        .remote()
        .filter(|it| !it.is_null() && !local.is_null());
    let remote = remote.filter(|_| param.remote_count().unwrap_or(count) == count);
    let remote = remote.ok_or_else(|| invalid("a list of puts needs as many remote ranges"))?;
    // SAFETY: the client has set each field that the masks name, and each list has `count` items.
    let (buffers, lengths, addresses, keys) = unsafe {
        let masks = ((*local).field_mask, (*remote).field_mask);
        if masks.0 & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES) != 0 {
            return Err(unsupported("a strided list of puts"));
        }
        if masks.0 & LOCAL != LOCAL || masks.1 & REMOTE != REMOTE {
            return Err(invalid(
                "a list of puts needs buffers, lengths, addresses and keys",
            ));
        }
        let lengths = items((*local).lengths, count)?;
        if masks.1 & UCP_DT_REMOTE_SGL_FIELD_LENGTHS != 0
            && items((*remote).lengths, count)? != lengths
        {
            return Err(unsupported(
                "a list of puts whose two sides differ in their lengths",
            ));
        }
        let (addresses, keys) = (
            items((*remote).remote_addrs, count)?,
            items((*remote).rkeys, count)?,
        );
        (items((*local).buffers, count)?, lengths, addresses, keys)
    };
    joined(&endpoint.worker, param, |join| {
        for at in 0..count {
            let buffer = Buffer::new(buffers[at], lengths[at]);
            // SAFETY: they are the client's, which keeps the buffers valid until the request ends.
            match unsafe {
                post(
                    endpoint,
                    buffer,
                    (keys[at].as_ref(), addresses[at]),
                    Way::Out,
                )
            } {
                Ok(started) => {
                    endpoint.count(false);
                    join.add(endpoint, started, |endpoint| endpoint.discount(false))
                }
                Err(status) => return join.note(Err(status)),
            }
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> StatusPtr {
    guard(|| transfer(endpoint, (buffer, count), (key, address), param, Way::Out))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> StatusPtr {
    guard(|| transfer(endpoint, (buffer, count), (key, address), param, Way::In))
}

/// Checks that the CPU can use an atomic's operand or result.
#[inline(always)]
fn check_integer(endpoint: &Endpoint, integer: *const u8) -> Result<()> {
    let context = &endpoint.worker.context.core;
    if integer.is_null() {
        return Err(invalid("an atomic's operand or result is null"));
    }
    match context.detects_device_memory() && !context.query_memory(integer, 4)?.host_accessible {
        true => Err(unsupported(
            "an atomic whose operand or result is in device memory",
        )),
        false => Ok(()),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    code: u32,
    operand: *const u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> StatusPtr {
    guard(|| {
        let _entered = endpoint.worker.enter();
        param.allow_waiting()?;
        let is_wide = match param.datatype().filter(|_| count == 1) {
            Some(datatype) if datatype == 8 << UCP_DATATYPE_SHIFT => true,
            Some(datatype) if datatype == 4 << UCP_DATATYPE_SHIFT => false,
            _ => return Err(invalid("an atomic takes one integer of 4 or 8 bytes")),
        };
        let reply = param.reply_buffer();
        check_integer(endpoint, operand)?;
        reply.map_or(Ok(()), |reply| check_integer(endpoint, reply))?;
        // SAFETY: the client has an integer of that width there, which the CPU can use.
        let read = |integer: *const u8| unsafe {
            match is_wide {
                true => integer.cast::<u64>().read_unaligned(),
                false => integer.cast::<u32>().read_unaligned().into(),
            }
        };
        let (op, value) = match (code, reply) {
            (UCP_ATOMIC_OP_ADD, _) => (AtomicOp::Add, operand),
            (UCP_ATOMIC_OP_AND, _) => (AtomicOp::And, operand),
            (UCP_ATOMIC_OP_OR, _) => (AtomicOp::Or, operand),
            (UCP_ATOMIC_OP_XOR, _) => (AtomicOp::Xor, operand),
            (UCP_ATOMIC_OP_SWAP, _) => (AtomicOp::Swap, operand),
            (UCP_ATOMIC_OP_CSWAP, Some(new)) => {
                (AtomicOp::CompareSwap(read(operand)), new.cast_const())
            }
            _ => return Err(invalid("an atomic is unknown, or lacks its reply buffer")),
        };
        let (atomic, fetch) = match is_wide {
            true => (Atomic::u64(op, read(value)), Kind::Fetch64),
            false => (Atomic::u32(op, read(value) as u32), Kind::Fetch32),
        };
        let (key, address) = aim(endpoint, key, address)?;
        let (kind, started) = endpoint.worker.core(|core| match reply {
            Some(_) => (fetch, core.post_fetch_atomic(key, address, atomic)),
            None => (Kind::Access, core.post_atomic(key, address, atomic)),
        });
        // On mapped memory it has ended already, and so needs no request.
        if let Some(reply) = reply.filter(|_| !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
            && let Some(outcome) = endpoint.worker.test(&started)
        {
            let old = outcome.map_err(|error| endpoint.status_of(error))?.value;
            // SAFETY: the client has an integer of that width there, which the CPU can use.
            unsafe { kind.store(reply, old) };
            return Ok(StatusPtr::DONE);
        }
        endpoint.follow(param, kind, started)
    })
}
