//! Tagged messages.

use memlane::{Buffer, Filter, Message, Request, SendOptions};

use crate::datatype::Way;
use crate::endpoint::{Endpoint, Outgoing};
use crate::request::{Handle, Kind, Param};
use crate::status::{Answer, Result, Status, StatusPtr, guard, invalid};
use crate::sys::*;
use crate::worker::Worker;

/// # Safety
/// The worker is entered, and the client keeps the buffer valid until the request ends.
#[inline(always)]
unsafe fn post_send(
    (endpoint, to): (&Endpoint, memlane::Endpoint),
    buffer: Buffer,
    (tag, options): (u64, SendOptions),
    param: Param,
) -> StatusPtr {
    let started = endpoint.worker.core(
        #[inline(always)]
        // SAFETY: the caller's promise.
        |core| unsafe { core.post_send(to, tag, buffer, options) },
    );
    (endpoint.follow(param, Kind::Send, started)).unwrap_or_else(StatusPtr::from_status)
}

/// Takes any worker, endpoint and buffer. It cannot unwind, so an entry jumps to it.
#[inline(never)]
extern "C" fn send(
    endpoint: &Endpoint,
    address: *const u8,
    count: usize,
    tag: u64,
    param: Param,
    is_synchronous: bool,
) -> StatusPtr {
    guard(|| {
        let _entered = endpoint.worker.enter();
        let options = match is_synchronous {
            true => SendOptions::new().synchronous(),
            false => SendOptions::new(),
        };
        // SAFETY: they are the client's.
        let buffer = unsafe { param.buffer(address, count, Way::Out) }?;
        match (endpoint.target()).filter(|_| !param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) {
            // SAFETY: the same.
            Some(to) => Ok(unsafe { post_send((endpoint, to), buffer, (tag, options), param) }),
            None => send_otherwise(endpoint, buffer, (tag, options), param),
        }
    })
}

#[cold]
fn send_otherwise(
    endpoint: &Endpoint,
    buffer: Buffer,
    (tag, options): (u64, SendOptions),
    param: Param,
) -> Result<StatusPtr> {
    let Some(to) = endpoint.target() else {
        param.allow_waiting()?;
        return endpoint.send(param, Outgoing::Tagged(tag, options), buffer);
    };
    // SAFETY: the buffer is valid during the call.
    let try_send = |core: &mut memlane::Worker| unsafe { core.try_send(to, tag, buffer, options) };
    match endpoint.worker.core(try_send)? {
        true => Ok(StatusPtr::DONE),
        false => Err(Status(UCS_ERR_NO_RESOURCE)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    tag: u64,
    param: Param,
) -> StatusPtr {
    if let Some(_held) = endpoint.worker.lock.try_enter()
        && let Some(to) = endpoint.target()
        && let Some(length) = param.plain_length(count)
    {
        let (buffer, message) = (Buffer::new(buffer, length), (tag, SendOptions::new()));
        return guard(
            #[inline(always)]
            // SAFETY: they are the client's.
            || Ok(unsafe { post_send((endpoint, to), buffer, message, param) }),
        );
    }
    send(endpoint, buffer, count, tag, param, false)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    tag: u64,
    param: Param,
) -> StatusPtr {
    send(endpoint, buffer, count, tag, param, true)
}

#[cold]
fn require_message(worker: &Worker, tag: u64, mask: u64) -> Result<()> {
    let found = worker.core(|core| core.probe(Filter::tag(tag).mask(mask)))?;
    found.map(drop).ok_or(Status(UCS_ERR_NO_RESOURCE))
}

/// # Safety
/// As for `post_send`.
#[inline(always)]
unsafe fn post_receive(
    (worker, handle): (&Worker, Handle),
    filter: Filter,
    buffer: Buffer,
    param: Param,
) -> StatusPtr {
    let started = worker.core(
        #[inline(always)]
        // SAFETY: the caller's promise.
        |core| unsafe { core.post_receive_to_queue(filter, buffer, handle.context()) },
    );
    match started {
        Ok((request, true)) => handle.queued(request, param),
        _ => follow_receive((worker, handle), param, started.map(|(request, _)| request)),
    }
}

/// A callback that must be called waits for progress. UCX calls it at once for fewer messages than would
/// end here, and clients mishandle that: MPICH hangs in a receive from any source, and UCXX ends an active
/// message twice.
#[inline(always)]
fn follow_receive(
    (worker, handle): (&Worker, Handle),
    param: Param,
    started: memlane::Result<Request>,
) -> StatusPtr {
    match started {
        Ok(request) if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && param.cb().is_some() => {
            handle.await_end(worker, request);
            handle.queued(request, param)
        }
        _ => handle.follow(worker, param, started),
    }
}

/// Like `send`.
#[inline(never)]
extern "C" fn receive(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> StatusPtr {
    guard(|| {
        let _entered = worker.enter();
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            require_message(worker, tag, mask)?;
        }
        let handle = Handle::start(worker, param, Kind::Tagged)?;
        // SAFETY: they are the client's.
        unsafe {
            let buffer = param.buffer(buffer, count, Way::In);
            let buffer = buffer.inspect_err(|&status| handle.abandon(worker, status.into()))?;
            Ok(post_receive(
                (worker, handle),
                Filter::tag(tag).mask(mask),
                buffer,
                param,
            ))
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> StatusPtr {
    if let Some(_held) = worker.lock.try_enter()
        && let Some(length) = param.plain_length(count)
        && let Some(handle) = Handle::start_at_once(worker, param, Kind::Tagged)
    {
        let (filter, buffer) = (Filter::tag(tag).mask(mask), Buffer::new(buffer, length));
        return guard(
            #[inline(always)]
            // SAFETY: they are the client's.
            || Ok(unsafe { post_receive((worker, handle), filter, buffer, param) }),
        );
    }
    receive(worker, buffer, count, tag, mask, param)
}

/// A message's handle is the runtime's. One that was not removed has only to differ from null.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: i32,
    info: Out<ucp_tag_recv_info_t>,
) -> u64 {
    guard(|| {
        let (_entered, filter) = (worker.enter_quietly(), Filter::tag(tag).mask(mask));
        let found = worker.core(|core| match remove {
            0 => (core.probe(filter)).map(|found| found.map(|it| (1, it))),
            _ => (core.claim(filter)).map(|found| found.map(|(held, it)| (held.to_raw(), it))),
        })?;
        Ok(found.map_or(0, |(handle, message)| {
            let (sender_tag, length) = (message.tag, message.length);
            info.write(ucp_tag_recv_info_t { sender_tag, length });
            handle
        }))
    })
}

/// Receives a message that was probed, or an active message's payload.
pub fn receive_held(
    worker: &Worker,
    message: Message,
    (address, count): (*mut u8, usize),
    param: Param,
    kind: Kind,
) -> Result<StatusPtr> {
    let handle = Handle::start(worker, param, kind)?;
    // SAFETY: they are the client's, which keeps the buffer valid until the request ends.
    let started = unsafe {
        let buffer = param.buffer(address, count, Way::In);
        let buffer = buffer.inspect_err(|&status| handle.abandon(worker, status.into()))?;
        worker.core(|core| core.post_receive_message(message, buffer))
    };
    Ok(follow_receive((worker, handle), param, started))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    message: u64,
    param: Param,
) -> StatusPtr {
    guard(|| {
        let _entered = worker.enter();
        let message = Message::from_raw(message);
        let message = message.ok_or_else(|| invalid("the probe did not remove the message"))?;
        receive_held(worker, message, (buffer, count), param, Kind::Tagged)
    })
}
