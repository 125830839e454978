//! Active messages.

use std::ffi::c_void;
use std::ptr;

use memlane::ActiveMessage;

use crate::access::{ActivePlace, access, enter, memlane_worker_t};
use crate::argument::{Argument, Growable, array, growable, required};
use crate::endpoint::{endpoint_of, memlane_endpoint_t};
use crate::options::{buffer_of, memlane_options_t};
use crate::request::{memlane_request_t, started};
use crate::status::{MEMLANE_OK, guard, invalid, memlane_status_t};
use crate::tagged::memlane_message_t;

/// The longest header of an active message.
pub const MEMLANE_ACTIVE_MAX_HEADER: usize = 1024;
const _: () = assert!(MEMLANE_ACTIVE_MAX_HEADER <= ActiveMessage::MAX_HEADER);

/// An active message in its handler. Unless the handler holds it, it is released afterwards.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_active_message_t {
    pub size: u64,
    pub source: memlane_endpoint_t,
    pub header: *const c_void,
    pub header_length: usize,
    /// The payload in host memory. Null if it is still with the sender: hold the message and
    /// receive it.
    pub data: *const c_void,
    /// The length of the payload, wherever that is.
    pub length: usize,
}
growable!(memlane_active_message_t);

/// Runs for each active message, in the order in which its sender sent them.
pub type memlane_active_handler_t = Option<
    unsafe extern "C" fn(
        worker: *mut memlane_worker_t,
        message: *const memlane_active_message_t,
        argument: *mut c_void,
    ),
>;

#[inline]
fn describe(message: &ActiveMessage) -> memlane_active_message_t {
    memlane_active_message_t {
        source: message.source().to_raw(),
        header: message.header().as_ptr().cast(),
        header_length: message.header().len(),
        data: message
            .data()
            .map_or(ptr::null(), |data| data.as_ptr().cast()),
        length: message.length(),
        ..Growable::EMPTY
    }
}

/// Sets the handler of the active messages with this `id`; null removes it. Messages that arrive
/// while there is none wait for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_active_set_handler(
    worker: *mut memlane_worker_t,
    id: u16,
    handler: memlane_active_handler_t,
    argument: *mut c_void,
) -> memlane_status_t {
    let (handle, argument) = (worker, Argument(argument));
    enter!(handle, usual: true, |worker, caller| {
        let place = ActivePlace::of(handle)?;
        match handler {
            None => worker.clear_active_handler(id),
            Some(handler) => worker.set_active_handler(id, move |_, message| {
                place.lend(message, describe, |message| {
                    // SAFETY: the application's own function and argument.
                    caller.run(|worker| unsafe { handler(worker, message, argument.get()) })
                })
            }),
        }
        Ok(MEMLANE_OK)
    })
}

/// Starts to send an active message. The header is host memory, and is copied at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memlane_active_send(
    worker: *mut memlane_worker_t,
    endpoint: memlane_endpoint_t,
    id: u16,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    length: usize,
    options: *const memlane_options_t,
    request: Option<&mut memlane_request_t>,
) -> memlane_status_t {
    enter!(worker, usual: options.is_null(), |worker, _| started(
        request,
        #[inline(always)]
        // SAFETY: the header's rules for structs and buffers.
        || unsafe {
            let header = array(header, header_length, "header")?;
            let buffer = buffer_of(buffer, length, options)?;
            worker.post_active(endpoint_of(endpoint)?, id, header, buffer)
        }
    ))
}

/// In a handler: keeps its message, to read, receive or release it now or later. The `header` and
/// `data` that the handler was given are not valid afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn memlane_active_hold(
    worker: *mut memlane_worker_t,
    message: Option<&mut memlane_message_t>,
) -> memlane_status_t {
    guard(|| {
        let (message, mut access) = (required(message, "message")?, access(worker)?);
        let (worker, active) = access.with_active();
        let active =
            active.ok_or_else(|| invalid("only the handler of an active message can hold it"))?;
        *message = worker.hold(active)?.to_raw();
        Ok(())
    })
}
