//! Completion queues. One grows as needed, keeps its entries and errors in order, and drives all
//! the endpoints of its domain when it is read.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char};

use memlane::Error;

use crate::buffer::give_text;
use crate::domain::{Domain, Resources, State};
use crate::endpoint::Endpoint;
use crate::error::{Code, Result, count, only, place, require, status};
use crate::info::MAX_ERR_DATA;
use crate::object::Object;
use crate::operation::Operation;
use crate::sys::*;
use crate::wait;

type Handle = Object<fid_cq>;

/// A read that finds sends waiting makes progress only once in this many.
const READS_PER_PROGRESS: u32 = 16;

#[derive(Default)]
pub struct Queue {
    /// The context and flags of sends, which are all older than `entries`. Moving a whole entry just
    /// after a send would wait for the message's cache miss in the peer's ring.
    sent: VecDeque<(usize, u64)>,
    pub entries: VecDeque<Entry>,
    /// Every format is the start of the tagged one.
    entry_size: usize,
    lazy_reads: u32,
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

/// The application's array of entries. It is valid for `left` more.
struct Room {
    next: *mut fi_cq_tagged_entry,
    left: usize,
    entry_size: usize,
}

impl Room {
    /// False if it is full.
    #[inline(always)]
    fn put(&mut self, entry: &fi_cq_tagged_entry) -> bool {
        let (next, size) = (self.next, self.entry_size);
        if self.left == 0 {
            return false;
        }
        // SAFETY: there is room, and only the fields within the format's size are written.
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
        true
    }
}

impl Queue {
    /// Adds the entry of a send that completed within its call.
    #[inline(always)]
    pub fn add_sent(&mut self, op_context: usize, flags: u64) {
        if self.entries.is_empty() {
            self.sent.push_back((op_context, flags));
        } else {
            self.add_late(op_context, flags);
        }
    }

    #[inline(never)]
    fn add_late(&mut self, op_context: usize, flags: u64) {
        let entry = fi_cq_tagged_entry {
            op_context,
            flags,
            ..Default::default()
        };
        self.entries.push_back(Entry {
            entry,
            failure: None,
        });
    }

    /// Gives the entries that come before the first error.
    #[inline(never)]
    fn give_entries(&mut self, room: &mut Room) {
        while let Some(Entry {
            entry,
            failure: None,
        }) = self.entries.front()
            && room.put(entry)
        {
            self.entries.pop_front();
        }
    }
}

impl Endpoint {
    /// Whether a success is only an entry in queue `index`, and would be the next one there.
    #[inline(always)]
    fn is_next_in(&self, resources: &Resources, index: usize, operation: &Operation) -> bool {
        operation.flags & FI_COMPLETION != 0
            && self.side(operation.flags).queue == Some(index)
            && !(self.has_counters && self.counter(operation.flags).is_some())
            && resources.queues[index].entries.is_empty()
    }

    /// Like `progress`, but what can go straight to the reader of queue `index` does.
    #[inline(always)]
    fn progress_into(&mut self, resources: &mut Resources, index: usize, room: &mut Room) -> usize {
        let activity = self.poll(resources);
        if let Some(operation) = &self.receives.first
            && let Some(result) = self.worker.test(operation.request)
        {
            match result {
                Ok(done)
                    if self.is_next_in(resources, index, operation)
                        && room.put(&operation.entry(&done)) =>
                {
                    self.receives.first = None;
                }
                result => self.first_ended(resources, result),
            }
        }
        while let Some((key, result)) = self.worker.next_completion() {
            if let (Ok(done), Some(operation)) = (&result, self.operations.get(key as usize))
                && operation.parts.is_none()
                && self.is_next_in(resources, index, operation)
                && room.put(&operation.entry(done))
            {
                // Without parts, it owns nothing.
                std::mem::forget(self.operations.try_remove(key as usize));
            } else {
                self.ended(resources, key, result);
            }
        }
        activity
    }
}

impl State {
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
        let queue = &mut self.resources.queues[index];
        let mut room = Room {
            next: first,
            left: wanted,
            entry_size: queue.entry_size,
        };
        while room.left > 0
            && let Some((op_context, flags)) = queue.sent.pop_front()
        {
            room.put(&fi_cq_tagged_entry {
                op_context,
                flags,
                ..Default::default()
            });
        }
        if room.left < wanted {
            queue.lazy_reads += 1;
            if queue.lazy_reads < READS_PER_PROGRESS {
                return (Ok(wanted - room.left), true);
            }
            queue.lazy_reads = 0;
        }
        let mut activity = 0;
        for (_, endpoint) in &mut self.endpoints {
            activity += endpoint.progress_into(&mut self.resources, index, &mut room);
        }
        let queue = &mut self.resources.queues[index];
        if !queue.entries.is_empty() {
            let mut rest = Room { ..room };
            queue.give_entries(&mut rest);
            room.left = rest.left;
        }
        if room.left < wanted {
            return (Ok(wanted - room.left), true);
        }
        let result = match queue.entries.front() {
            _ if !queue.sent.is_empty() => Ok(0),
            None => Err(Code(FI_EAGAIN)),
            Some(Entry { failure: None, .. }) => Ok(0),
            Some(_) => Err(Code(FI_EAVAIL)),
        };
        (result, activity > 0)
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
