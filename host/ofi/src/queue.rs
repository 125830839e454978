//! The calls on completion queues.

use std::ffi::{CStr, c_char};

use crate::buffer::give_text;
use crate::domain::Domain;
use crate::entries::{Entry, Queue};
use crate::error::{Code, count, only, place, require, status};
use crate::info::MAX_ERR_DATA;
use crate::object::Object;
use crate::sys::*;
use crate::wait;

type Handle = Object<fid_cq>;

pub unsafe extern "C" fn open(
    domain: *const Domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::open(domain, out, |_, state| {
            let attr = place(attr)?;
            only(attr.flags, FI_AFFINITY)?;
            wait::check_kind(attr.wait_obj)?;
            if attr.format == FI_CQ_FORMAT_UNSPEC {
                attr.format = FI_CQ_FORMAT_CONTEXT;
            }
            let contents = Queue::new(attr.format)?;
            let ops = table!(fi_ops { close: close });
            let queue = fid_cq {
                fid: fid {
                    fclass: FI_CLASS_CQ,
                    context,
                    ops,
                },
                ops: table!(fi_ops_cq {
                    read: read,
                    readfrom: read_from,
                    readerr: read_error,
                    sread: wait_and_read,
                    sreadfrom: wait_and_read_from,
                    signal: signal,
                    strerror: describe,
                }),
            };
            Ok((queue, state.resources.queues.insert(contents)))
        })
    }
}

unsafe extern "C" fn close(queue: *mut Handle) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        Object::close(queue, |state, index| {
            state.check_unused(|endpoint| {
                [endpoint.tx.queue, endpoint.rx.queue].contains(&Some(index))
            })?;
            state.resources.queues.remove(index);
            Ok(())
        })
    }
}

unsafe extern "C" fn read(queue: &Handle, first: *mut fi_cq_tagged_entry, wanted: usize) -> isize {
    count(|| {
        require(!first.is_null() || wanted == 0, FI_EINVAL)?;
        // SAFETY: libfabric's contract.
        let mut state = unsafe { queue.data() };
        // SAFETY: libfabric's contract.
        let (result, is_active) = unsafe { state.read(queue.index, first, wanted) };
        wait::after_poll(state, is_active);
        result
    })
}

unsafe extern "C" fn wait_and_read(
    queue: &Handle,
    first: *mut fi_cq_tagged_entry,
    wanted: usize,
    _: usize,
    timeout: i32,
) -> isize {
    // SAFETY: libfabric's contract.
    count(|| unsafe {
        require(!first.is_null() || wanted == 0, FI_EINVAL)?;
        let mut signals_before = None;
        let outcome = wait::until(queue, timeout, |state| {
            match state.read(queue.index, first, wanted) {
                (Err(Code(FI_EAGAIN)), is_active) => {
                    let contents = &mut state.resources.queues[queue.index];
                    let is_signalled = std::mem::take(&mut contents.is_signalled)
                        || *signals_before.get_or_insert(contents.signals) != contents.signals;
                    (is_signalled.then_some(Err(Code(FI_EAGAIN))), is_active)
                }
                (result, _) => (Some(result), true),
            }
        });
        outcome.unwrap_or(Err(Code(FI_EAGAIN)))
    })
}

/// `FI_SOURCE` is not offered, so no entry has a known source.
///
/// # Safety
/// `sources` is null, or has room for `read` addresses.
unsafe fn without_sources(read: isize, sources: *mut u64) -> isize {
    if read > 0 && !sources.is_null() {
        // SAFETY: the caller's promise.
        (0..read).for_each(|index| unsafe { sources.offset(index).write(FI_ADDR_NOTAVAIL) });
    }
    read
}

unsafe extern "C" fn read_from(
    queue: &Handle,
    first: *mut fi_cq_tagged_entry,
    wanted: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe { without_sources(read(queue, first, wanted), sources) }
}

unsafe extern "C" fn wait_and_read_from(
    queue: &Handle,
    first: *mut fi_cq_tagged_entry,
    wanted: usize,
    sources: *mut u64,
    condition: usize,
    timeout: i32,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        without_sources(
            wait_and_read(queue, first, wanted, condition, timeout),
            sources,
        )
    }
}

extern "C" fn signal(queue: &Handle) -> isize {
    status(|| {
        let contents = &mut queue.control().resources.queues[queue.index];
        (contents.is_signalled, contents.signals) = (true, contents.signals + 1);
        Ok(())
    })
}

unsafe extern "C" fn read_error(handle: &Handle, out: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: libfabric's contract. From release 1.20 on, the entry ends with an address.
    count(|| unsafe {
        if handle.domain().api_version >= version(1, 20) && !out.is_null() {
            out.add(1).cast::<u64>().write(FI_ADDR_NOTAVAIL);
        }
        let (mut state, out) = (handle.data(), place(out)?);
        let queue = &mut state.resources.queues[handle.index];
        require(
            queue
                .entries
                .front()
                .is_some_and(|entry| entry.failure.is_some()),
            FI_EAGAIN,
        )?;
        let Some(Entry {
            entry,
            failure: Some(failure),
        }) = queue.entries.pop_front()
        else {
            return Err(Code(FI_EAGAIN));
        };
        (out.op_context, out.flags, out.len) = (entry.op_context, entry.flags, entry.len);
        (out.buf, out.data, out.tag) = (entry.buf, entry.data, entry.tag);
        (out.olen, out.err, out.prov_errno) = (failure.overflow, failure.code.0, failure.code.0);
        // Programs that expect only these errors leave the rest of the entry uninitialised.
        let Some(cause) = failure.cause.filter(|_| routine(out.err).is_none()) else {
            out.err_data_size = 0;
            return Ok(1);
        };
        // This room never moves, since an entry that is used again brings it back as its own.
        if out.err_data_size == 0
            || out.err_data.is_null()
            || out.err_data == queue.cause.as_mut_ptr()
        {
            queue.cause.resize(MAX_ERR_DATA, 0);
            (out.err_data, out.err_data_size) = (queue.cause.as_mut_ptr(), MAX_ERR_DATA);
        }
        out.err_data_size = give_text(cause.message(), out.err_data, out.err_data_size);
        Ok(1)
    })
}

/// The errors whose code says it all.
fn routine(code: i32) -> Option<&'static CStr> {
    match code {
        FI_ENOMSG => Some(c"no message matches"),
        FI_ETRUNC => Some(c"the message is longer than the buffer"),
        FI_ECANCELED => Some(c"the operation was cancelled"),
        _ => None,
    }
}

unsafe extern "C" fn describe(
    _: &Handle,
    code: i32,
    words: *const c_char,
    room: *mut c_char,
    length: usize,
) -> *const c_char {
    let fixed = routine(code).or(words.is_null().then_some(c"no details"));
    let words = fixed.map_or(words, CStr::as_ptr);
    // SAFETY: the words came from `read_error`, which ends them with a zero.
    match unsafe { give_text(&CStr::from_ptr(words).to_string_lossy(), room, length) } {
        0 => words,
        _ => room,
    }
}
