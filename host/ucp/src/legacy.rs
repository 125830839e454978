//! The calls of `ucp_compat.h`, which MPIs still make, in terms of the current ones.

use std::ptr::null_mut;

use crate::active::{Callback, ucp_am_send_nbx};
use crate::endpoint::Endpoint;
use crate::flush::{ucp_ep_close_nbx, ucp_ep_flush_nbx, ucp_worker_flush_nbx};
use crate::memory::Key;
use crate::request::{Handle, Param, ucp_tag_recv_request_test};
use crate::rma::{ucp_atomic_op_nbx, ucp_get_nbx, ucp_put_nbx};
use crate::status::{Status, StatusPtr, guard, status};
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::sys::*;
use crate::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::worker::Worker;

type Then = Option<AnyCallback>;
type Remote<'a> = Option<&'a Key>;
type Parameters = ucp_request_param_t;

const PLAIN: Parameters = Parameters {
    op_attr_mask: 0,
    flags: 0,
    request: null_mut(),
    cb: None,
    datatype: 0,
    user_data: 0,
    reply_buffer: null_mut(),
    memory_type: 0,
    recv_info: null_mut(),
    memh: null_mut(),
    remote_datatype: 0,
    remote: null_mut(),
    remote_count: 0,
};

/// Each of these sets one field, and names it in the mask.
macro_rules! setters {
    ($($name:ident: $type:ty = $bit:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $name: $type) -> Self {
            Self { op_attr_mask: self.op_attr_mask | $bit, $name, ..self }
        }
    )*};
}

impl Parameters {
    setters! {
        cb: Then = UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
        request: *mut u8 = UCP_OP_ATTR_FIELD_REQUEST;
        reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    }

    /// The call returns a request even if it has ended.
    fn with_request(mut self) -> Self {
        self.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        self
    }

    fn of_width(self, bytes: usize) -> Self {
        self.datatype((bytes as u64) << UCP_DATATYPE_SHIFT)
    }

    fn get(&self) -> Param {
        Param::of(self)
    }
}

/// Lets a request run on, and says whether there is one.
fn detach(started: StatusPtr) -> Status {
    guard(|| {
        started.request()?.let_go(false);
        Ok(Status::IN_PROGRESS)
    })
}

fn wait(worker: &Worker, started: StatusPtr) -> Status {
    guard(|| {
        let request = started.request()?;
        worker.progress_until(|| request.status() != Status::IN_PROGRESS);
        let status = request.status();
        request.let_go(false);
        Ok(status)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> i32 {
    (request.status() != Status::IN_PROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
    info.map_or_else(
        || request.status(),
        |info| ucp_tag_recv_request_test(request, info),
    )
}

/// Unlike `ucp_request_free`, it leaves a pending request its callback.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    guard(|| {
        request.let_go(true);
        Ok(())
    })
}

/// UCX has never given one either.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: *const Worker) -> *mut u8 {
    null_mut()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(ep: *const Endpoint, mode: u32) -> StatusPtr {
    let flags = u32::from(mode == UCP_EP_CLOSE_MODE_FORCE) * UCP_EP_CLOSE_FLAG_FORCE;
    ucp_ep_close_nbx(ep, PLAIN.flags(flags).get())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(ep: *const Endpoint) -> StatusPtr {
    ucp_ep_close_nbx(ep, PLAIN.get())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(ep: *const Endpoint) {
    // SAFETY: it is live until the close.
    let worker = unsafe { (*ep).worker };
    wait(&worker, ucp_disconnect_nb(ep));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(ep: &Endpoint, params: Masked<ucp_ep_params_t>) -> StatusPtr {
    guard(|| {
        let _entered = ep.worker.enter();
        ep.configure(&params);
        Ok(StatusPtr::DONE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(ep: &Endpoint, _flags: u32, cb: Then) -> StatusPtr {
    ucp_ep_flush_nbx(ep, PLAIN.cb(cb).get())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(ep: &Endpoint) -> Status {
    wait(&ep.worker, ucp_ep_flush_nbx(ep, PLAIN.get()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, _flags: u32, cb: Then) -> StatusPtr {
    ucp_worker_flush_nbx(worker, PLAIN.cb(cb).get())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Status {
    wait(worker, ucp_worker_flush_nbx(worker, PLAIN.get()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    cb: Option<OldActiveCallback>,
    arg: usize,
    _flags: u32,
) -> Status {
    status(|| {
        let _entered = worker.enter();
        worker.set_handler(id, cb.map(Callback::Old), arg);
        Ok(())
    })
}

/// Declares calls that only pass their arguments on.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $result {
            $body
        }
    )*};
}

forward! {
    ucp_am_send_nb(ep: &Endpoint, id: u16, buffer: *const u8, count: usize, datatype: u64, cb: Then, flags: u32) -> StatusPtr =
        ucp_am_send_nbx(ep, id.into(), null_mut(), 0, buffer, count, PLAIN.datatype(datatype).cb(cb).flags(flags | UCP_AM_SEND_FLAG_EAGER).get());
    ucp_stream_send_nb(ep: &Endpoint, buffer: *const u8, count: usize, datatype: u64, cb: Then, flags: u32) -> StatusPtr =
        ucp_stream_send_nbx(ep, buffer, count, PLAIN.datatype(datatype).cb(cb).flags(flags).get());
    ucp_stream_recv_nb(ep: *const Endpoint, buffer: *mut u8, count: usize, datatype: u64, cb: Then, length: Option<Out<usize>>, flags: u32) -> StatusPtr =
        ucp_stream_recv_nbx(ep, buffer, count, length, PLAIN.datatype(datatype).cb(cb).flags(flags).get());

    ucp_tag_send_nb(ep: &Endpoint, buffer: *const u8, count: usize, datatype: u64, tag: u64, cb: Then) -> StatusPtr =
        ucp_tag_send_nbx(ep, buffer, count, tag, PLAIN.datatype(datatype).cb(cb).get());
    ucp_tag_send_sync_nb(ep: &Endpoint, buffer: *const u8, count: usize, datatype: u64, tag: u64, cb: Then) -> StatusPtr =
        ucp_tag_send_sync_nbx(ep, buffer, count, tag, PLAIN.datatype(datatype).cb(cb).with_request().get());
    ucp_tag_send_nbr(ep: &Endpoint, buffer: *const u8, count: usize, datatype: u64, tag: u64, request: *mut u8) -> Status =
        (ucp_tag_send_nbx(ep, buffer, count, tag, PLAIN.datatype(datatype).request(request).get()).request()).err().unwrap_or(Status::IN_PROGRESS);
    ucp_tag_recv_nb(worker: &Worker, buffer: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, cb: Then) -> StatusPtr =
        ucp_tag_recv_nbx(worker, buffer, count, tag, mask, PLAIN.datatype(datatype).cb(cb).with_request().get());
    ucp_tag_recv_nbr(worker: &Worker, buffer: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, request: *mut u8) -> Status =
        (ucp_tag_recv_nbx(worker, buffer, count, tag, mask, PLAIN.datatype(datatype).request(request).with_request().get()).request()).err().unwrap_or(Status::OK);
    ucp_tag_msg_recv_nb(worker: &Worker, buffer: *mut u8, count: usize, datatype: u64, message: u64, cb: Then) -> StatusPtr =
        ucp_tag_msg_recv_nbx(worker, buffer, count, message, PLAIN.datatype(datatype).cb(cb).with_request().get());

    ucp_put_nb(ep: &Endpoint, buffer: *const u8, length: usize, address: u64, key: Remote, cb: Then) -> StatusPtr =
        ucp_put_nbx(ep, buffer, length, address, key, PLAIN.cb(cb).get());
    ucp_put_nbi(ep: &Endpoint, buffer: *const u8, length: usize, address: u64, key: Remote) -> Status =
        detach(ucp_put_nbx(ep, buffer, length, address, key, PLAIN.get()));
    ucp_put(ep: &Endpoint, buffer: *const u8, length: usize, address: u64, key: Remote) -> Status =
        wait(&ep.worker, ucp_put_nbx(ep, buffer, length, address, key, PLAIN.get()));
    ucp_get_nb(ep: &Endpoint, buffer: *mut u8, length: usize, address: u64, key: Remote, cb: Then) -> StatusPtr =
        ucp_get_nbx(ep, buffer, length, address, key, PLAIN.cb(cb).get());
    ucp_get_nbi(ep: &Endpoint, buffer: *mut u8, length: usize, address: u64, key: Remote) -> Status =
        detach(ucp_get_nbx(ep, buffer, length, address, key, PLAIN.get()));
    ucp_get(ep: &Endpoint, buffer: *mut u8, length: usize, address: u64, key: Remote) -> Status =
        wait(&ep.worker, ucp_get_nbx(ep, buffer, length, address, key, PLAIN.get()));

    ucp_atomic_fetch_nb(ep: &Endpoint, code: u32, value: u64, result: *mut u8, width: usize, address: u64, key: Remote, cb: Then) -> StatusPtr =
        atomic(ep, code, value, (address, key), PLAIN.of_width(width).reply_buffer(result).cb(cb));
    ucp_atomic_add32(ep: &Endpoint, value: u32, address: u64, key: Remote) -> Status =
        wait(&ep.worker, atomic(ep, UCP_ATOMIC_OP_ADD, value.into(), (address, key), PLAIN.of_width(4)));
    ucp_atomic_add64(ep: &Endpoint, value: u64, address: u64, key: Remote) -> Status =
        wait(&ep.worker, atomic(ep, UCP_ATOMIC_OP_ADD, value, (address, key), PLAIN.of_width(8)));
    ucp_atomic_fadd32(ep: &Endpoint, value: u32, address: u64, key: Remote, old: Out<u32>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_ADD, [value; 2], (address, key), old);
    ucp_atomic_fadd64(ep: &Endpoint, value: u64, address: u64, key: Remote, old: Out<u64>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_ADD, [value; 2], (address, key), old);
    ucp_atomic_swap32(ep: &Endpoint, value: u32, address: u64, key: Remote, old: Out<u32>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_SWAP, [value; 2], (address, key), old);
    ucp_atomic_swap64(ep: &Endpoint, value: u64, address: u64, key: Remote, old: Out<u64>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_SWAP, [value; 2], (address, key), old);
    ucp_atomic_cswap32(ep: &Endpoint, compare: u32, value: u32, address: u64, key: Remote, old: Out<u32>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_CSWAP, [compare, value], (address, key), old);
    ucp_atomic_cswap64(ep: &Endpoint, compare: u64, value: u64, address: u64, key: Remote, old: Out<u64>) -> Status =
        fetch(ep, UCP_ATOMIC_OP_CSWAP, [compare, value], (address, key), old);
}

/// Both architectures are little-endian, so the low half of a value comes first.
fn atomic(
    ep: &Endpoint,
    code: u32,
    value: u64,
    (address, key): (u64, Remote),
    param: Parameters,
) -> StatusPtr {
    ucp_atomic_op_nbx(
        ep,
        code,
        (&raw const value).cast(),
        1,
        address,
        key,
        param.get(),
    )
}

/// The second value starts out in the reply buffer, where a compare-and-swap has its new one.
fn fetch<T: Into<u64> + Copy>(
    ep: &Endpoint,
    code: u32,
    values: [T; 2],
    target: (u64, Remote),
    old: Out<T>,
) -> Status {
    let reply = std::ptr::from_mut(old.write(values[1])).cast();
    let param = PLAIN.of_width(size_of::<T>()).reply_buffer(reply);
    wait(
        &ep.worker,
        atomic(ep, code, values[0].into(), target, param),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    ep: &Endpoint,
    code: u32,
    value: u64,
    width: usize,
    address: u64,
    key: Remote,
) -> Status {
    let code = match code {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => u32::MAX,
    };
    match detach(atomic(
        ep,
        code,
        value,
        (address, key),
        PLAIN.of_width(width),
    )) {
        Status::IN_PROGRESS => Status::OK,
        status => status,
    }
}
