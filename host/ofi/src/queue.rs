//! Completion queues. One grows as needed, keeps its entries and errors in order, and drives all
//! the endpoints of its domain when it is read.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char};

use memlane::Error;

use crate::buffer::give_text;
use crate::domain::{Domain, State};
use crate::error::{Code, Result, count, only, place, require, status};
use crate::info::MAX_ERR_DATA;
use crate::object::Object;
use crate::sys::*;
use crate::wait;

type Handle = Object<fid_cq>;

/// A read that finds entries waiting makes progress only once in this many.
const READS_PER_PROGRESS: u32 = 16;

#[derive(Default)]
pub struct Queue {
    pub entries: VecDeque<Entry>,
    /// Every format is the start of the tagged one.
    entry_size: usize,
    reads: u32,
    is_signalled: bool,
    /// The words of the last error that was read.
    cause: Vec<c_char>,
}

pub struct Entry {
    pub entry: fi_cq_tagged_entry,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub code: Code,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

pub fn entry_size(format: i32) -> Result<usize> {
    match format {
        FI_CQ_FORMAT_CONTEXT => Ok(8),
        FI_CQ_FORMAT_MSG => Ok(24),
        FI_CQ_FORMAT_DATA => Ok(40),
        FI_CQ_FORMAT_TAGGED => Ok(48),
        _ => Err(Code(FI_ENOSYS)),
    }
}

/// The application's array of entries.
struct Room {
    next: *mut fi_cq_tagged_entry,
    left: usize,
}

impl Room {
    /// # Safety
    /// It has room for another entry of this size.
    #[inline(always)]
    unsafe fn put(&mut self, entry: &fi_cq_tagged_entry, size: usize) {
        let next = self.next;
        // SAFETY: the caller's promise; only the fields of that size are written.
        unsafe {
            (*next).op_context = entry.op_context;
            if size >= 24 {
                ((*next).flags, (*next).len) = (entry.flags, entry.len);
            }
            if size >= 40 {
                ((*next).buf, (*next).data) = (entry.buf, entry.data);
            }
            if size >= 48 {
                (*next).tag = entry.tag;
            }
            (self.next, self.left) = (next.byte_add(size), self.left - 1);
        }
    }
}

impl State {
    /// Makes progress. What is plain and next in line for queue `index` goes straight to `room`.
    ///
    /// # Safety
    /// `room` is valid.
    #[inline(always)]
    unsafe fn progress_into(&mut self, index: usize, room: &mut Room) -> usize {
        let mut activity = 0;
        for (_, endpoint) in &mut self.endpoints {
            activity += endpoint.poll(&mut self.resources);
            while let Some((key, result)) = endpoint.worker.next_completion() {
                let queue = &self.resources.queues[index];
                if let (Ok(done), Some(operation)) =
                    (&result, endpoint.operations.get(key as usize))
                    && operation.parts.is_none()
                    && operation.flags & FI_COMPLETION != 0
                    && endpoint.side(operation.flags).queue == Some(index)
                    && !(endpoint.has_counters && endpoint.counter(operation.flags).is_some())
                    && queue.entries.is_empty()
                    && room.left > 0
                {
                    // SAFETY: the caller's promise, and there is room.
                    unsafe { room.put(&operation.entry(done), queue.entry_size) };
                    // Without parts, it owns nothing.
                    std::mem::forget(endpoint.operations.try_remove(key as usize));
                } else {
                    endpoint.ended(&mut self.resources, key, result);
                }
            }
        }
        activity
    }

    /// Returns how many entries it gave, and whether anything happened.
    ///
    /// # Safety
    /// `first` has room for `wanted` entries of the queue's format.
    #[inline(always)]
    unsafe fn read(
        &mut self,
        index: usize,
        first: *mut fi_cq_tagged_entry,
        wanted: usize,
    ) -> (Result<usize>, bool) {
        let (queue, mut room) = (
            &mut self.resources.queues[index],
            Room {
                next: first,
                left: wanted,
            },
        );
        queue.reads = queue.reads.wrapping_add(1);
        let can_skip = !queue.entries.is_empty() && !queue.reads.is_multiple_of(READS_PER_PROGRESS);
        // SAFETY: the caller's promise.
        let is_active = !can_skip && unsafe { self.progress_into(index, &mut room) } > 0;
        let queue = &mut self.resources.queues[index];
        while room.left > 0
            && let Some(Entry {
                entry,
                failure: None,
            }) = queue.entries.front()
        {
            // SAFETY: the caller's promise, and there is room.
            unsafe { room.put(entry, queue.entry_size) };
            // Without a failure, it owns nothing.
            std::mem::forget(queue.entries.pop_front());
        }
        if room.left < wanted {
            return (Ok(wanted - room.left), true);
        }
        let result = match queue.entries.front() {
            None => Err(Code(FI_EAGAIN)),
            Some(Entry { failure: None, .. }) => Ok(0),
            Some(_) => Err(Code(FI_EAVAIL)),
        };
        (result, is_active)
    }
}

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
            let entry_size = entry_size(attr.format)?;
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
            Ok((
                queue,
                state.resources.queues.insert(Queue {
                    entry_size,
                    ..Queue::default()
                }),
            ))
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
    count(
        #[inline(always)]
        || {
            require(!first.is_null() || wanted == 0, FI_EINVAL)?;
            // SAFETY: libfabric's contract.
            let mut state = unsafe { queue.data() };
            // SAFETY: libfabric's contract.
            let (result, is_active) = unsafe { state.read(queue.index, first, wanted) };
            wait::after_poll(state, is_active);
            result
        },
    )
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
        let outcome = wait::until(queue, timeout, |state| {
            match state.read(queue.index, first, wanted) {
                (Err(Code(FI_EAGAIN)), is_active) => {
                    let is_signalled =
                        std::mem::take(&mut state.resources.queues[queue.index].is_signalled);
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
        queue.control().resources.queues[queue.index].is_signalled = true;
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
        let words = failure.cause.as_ref().map_or("", Error::message);
        // This room never moves, since an entry that is used again brings it back as its own.
        if out.err_data_size == 0
            || out.err_data.is_null()
            || out.err_data == queue.cause.as_mut_ptr()
        {
            queue.cause.resize(MAX_ERR_DATA, 0);
            (out.err_data, out.err_data_size) = (queue.cause.as_mut_ptr(), MAX_ERR_DATA);
        }
        out.err_data_size = give_text(words, out.err_data, out.err_data_size);
        Ok(1)
    })
}

unsafe extern "C" fn describe(
    _: &Handle,
    _: i32,
    words: *const c_char,
    room: *mut c_char,
    length: usize,
) -> *const c_char {
    let words = if words.is_null() {
        c"no details".as_ptr()
    } else {
        words
    };
    // SAFETY: the words came from `read_error`, which ends them with a zero.
    match unsafe { give_text(&CStr::from_ptr(words).to_string_lossy(), room, length) } {
        0 => words,
        _ => room,
    }
}
