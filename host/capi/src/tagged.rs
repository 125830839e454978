//! Tagged messages, and messages that the application has claimed or held.

use std::ffi::c_void;
use std::ptr;

use memlane::{Buffer, Filter, Message, Result};

use crate::access::{access, enter, memlane_worker_t};
use crate::argument::{Output, required};
use crate::endpoint::{endpoint_of, memlane_endpoint_t};
use crate::handle::numbered;
use crate::options::{
    BUFFER_FLAGS, MEMLANE_OP_IMMEDIATE, MEMLANE_OP_SYNCHRONOUS, buffer_of, memlane_options_t,
};
use crate::request::{
    calling_back, memlane_completion_callback_t, memlane_completion_t, memlane_request_t, start,
    started,
};
use crate::status::{MEMLANE_EMPTY, MEMLANE_OK, guard, guard_status, memlane_status_t};

/// A message that was claimed or held. It stays, and counts against its sender's window, until it
/// is received or released. Never zero.
pub type memlane_message_t = u64;

/// The source that accepts every peer. Such a receive stays posted when a peer fails.
pub const MEMLANE_ANY_SOURCE: memlane_endpoint_t = 0;
/// The mask that compares the whole tag.
#[allow(dead_code, reason = "it is for C")]
pub const MEMLANE_EXACT_TAG: u64 = 0xffff_ffff_ffff_ffff;
/// The mask that accepts every tag.
#[allow(dead_code, reason = "it is for C")]
pub const MEMLANE_ANY_TAG: u64 = 0;

#[inline(always)]
fn filter(source: memlane_endpoint_t, tag: u64, mask: u64, channel: u16) -> Result<Filter> {
    let filter = Filter::tag(tag).mask(mask).channel(channel);
    Ok(match source {
        MEMLANE_ANY_SOURCE => filter,
        _ => filter.source(endpoint_of(source)?),
    })
}

fn message_of(message: memlane_message_t) -> Result<Message> {
    numbered(message, Message::from_raw, "message")
}

/// Starts a send from memory of any kind. When it completes, the buffer may be reused, and the
/// message will arrive without any further call on this side. Messages from one sender match in
/// the order sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_send(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    tag: u64,
    buffer: *const c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    const FLAGS: u64 = BUFFER_FLAGS | MEMLANE_OP_SYNCHRONOUS | MEMLANE_OP_IMMEDIATE;
    enter!(worker, usual: options.is_null(), |worker, _| started(
        request,
        #[inline(always)]
        // SAFETY: the header's rules for structs and buffers.
        || unsafe {
            let (to, options) = (endpoint_of(endpoint)?, memlane_options_t::read(options, FLAGS)?);
            worker.post_send(to, tag, options.buffer(buffer, length)?, options.for_send()?)
        }
    ))
}

/// What a receive accepts, and where that goes.
///
/// # Safety
/// The header's rules for structs and buffers.
#[inline(always)]
unsafe fn receive_of(
    (source, tag, mask): (memlane_endpoint_t, u64, u64),
    (buffer, length): (*mut c_void, usize),
    options: *const memlane_options_t,
) -> Result<(Filter, Buffer)> {
    // SAFETY: the caller's promise.
    unsafe {
        let options = memlane_options_t::read(options, BUFFER_FLAGS)?;
        let filter = filter(source, tag, mask, options.channel()?)?;
        Ok((filter, options.buffer(buffer, length)?))
    }
}

/// Starts to receive a message from `source` whose tag equals `tag` in the bits of `mask`. A longer
/// message fills the buffer, and completes with MEMLANE_ERROR_TRUNCATED and its real length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_receive(
    worker: *mut memlane_worker_t,
    source: memlane_endpoint_t,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    enter!(worker, usual: options.is_null(), |worker, _| started(
        request,
        #[inline(always)]
        // SAFETY: the header's rules for structs and buffers.
        || unsafe {
            let (filter, buffer) = receive_of((source, tag, mask), (buffer, length), options)?;
            worker.post_receive(filter, buffer)
        }
    ))
}

/// memlane_receive() and memlane_request_on_complete() in one. `request` may be null; it serves only
/// to cancel the receive. Since 1.1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_receive_with_callback(
    worker: *mut memlane_worker_t,
    source: memlane_endpoint_t,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    length: usize,
    options: *const memlane_options_t,
    callback: memlane_completion_callback_t,
    argument: *mut c_void,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    enter!(worker, usual: options.is_null(), |worker, caller| {
        let callback = calling_back(caller, callback, argument)?;
        // SAFETY: the header's rules for structs and buffers.
        let posted = unsafe {
            let (filter, buffer) = receive_of((source, tag, mask), (buffer, length), options)?;
            worker.post_receive_with_callback(filter, buffer, callback)?
        };
        if let Some(request) = request {
            *request = posted.to_raw();
        }
        Ok(MEMLANE_OK)
    })
}

/// Describes the message that such a receive would get now, or returns MEMLANE_EMPTY. Only the
/// channel of `options` counts, and `completion` may be null. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_probe(
    worker: *mut memlane_worker_t,
    source: memlane_endpoint_t,
    tag: u64,
    mask: u64,
    options: *const memlane_options_t,
    completion: *mut memlane_completion_t,
) -> memlane_status_t {
    guard_status(|| {
        // SAFETY: the header's rules for structs.
        let (options, output) = unsafe {
            (
                memlane_options_t::read(options, BUFFER_FLAGS)?,
                Output::optional(completion, "completion")?,
            )
        };
        let Some(found) =
            access(worker)?
                .worker()
                .probe(filter(source, tag, mask, options.channel()?)?)?
        else {
            return Ok(MEMLANE_EMPTY);
        };
        output.write(|| memlane_completion_t::new(&found));
        Ok(MEMLANE_OK)
    })
}

/// Like memlane_probe(), but takes the message, so that no receive can match it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_claim(
    worker: *mut memlane_worker_t,
    source: memlane_endpoint_t,
    tag: u64,
    mask: u64,
    options: *const memlane_options_t,
    completion: *mut memlane_completion_t,
    message: Option<&mut memlane_message_t>,
) -> memlane_status_t {
    guard_status(|| {
        let message = required(message, "message")?;
        // SAFETY: the header's rules for structs.
        let (options, output) = unsafe {
            (
                memlane_options_t::read(options, BUFFER_FLAGS)?,
                Output::optional(completion, "completion")?,
            )
        };
        let Some((claimed, found)) =
            access(worker)?
                .worker()
                .claim(filter(source, tag, mask, options.channel()?)?)?
        else {
            return Ok(MEMLANE_EMPTY);
        };
        output.write(|| memlane_completion_t::new(&found));
        *message = claimed.to_raw();
        Ok(MEMLANE_OK)
    })
}

/// The payload in host memory, valid until the message is received or released. If that is still
/// with the sender, it returns MEMLANE_EMPTY and a null pointer.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_message_data(
    worker: *mut memlane_worker_t,
    message: memlane_message_t,
    data: Option<&mut *const c_void>,
    length: Option<&mut usize>,
) -> memlane_status_t {
    guard_status(|| {
        let (data, length, mut access) = (
            required(data, "data")?,
            required(length, "length")?,
            access(worker)?,
        );
        let payload = access.worker().message_data(message_of(message)?)?;
        (*data, *length) = payload.map_or((ptr::null(), 0), |bytes| {
            (bytes.as_ptr().cast(), bytes.len())
        });
        Ok(if payload.is_some() {
            MEMLANE_OK
        } else {
            MEMLANE_EMPTY
        })
    })
}

/// Starts to receive a claimed or held message. If the call fails, the message is still there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_message_receive(
    worker: *mut memlane_worker_t,
    message: memlane_message_t,
    buffer: *mut c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    // SAFETY: the header's rules for structs and buffers.
    start(worker, request, |access| unsafe {
        access
            .worker()
            .post_receive_message(message_of(message)?, buffer_of(buffer, length, options)?)
    })
}

/// Drops a claimed or held message. Its send completes with success.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_message_release(
    worker: *mut memlane_worker_t,
    message: memlane_message_t,
) -> memlane_status_t {
    guard(|| {
        access(worker)?
            .worker()
            .release_message(message_of(message)?)
    })
}
