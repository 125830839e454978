//! The C entries of a [`TagOffload`].

use std::ffi::c_void;

use super::guard::input;
use super::plugin::bytes;
use super::tags::{Packer, TagOffload, TagReceive, TagSend};
use super::transport::Outcome;
use super::transport_shims::{call, known_flags};
use crate::abi::*;
use crate::{Error, Result};

/// The table for `O`. Its calls get the handles that `T` opens, so the two must be one type.
pub const fn table<T: Same<O>, O: TagOffload>() -> TagOffloadTable {
    TagOffloadTable {
        info: Some(info::<O>),
        send_short: Some(send_short::<O>),
        send_packed: Some(send_packed::<O>),
        send_zero_copy: Some(send_zero_copy::<O>),
        send_rendezvous: Some(send_rendezvous::<O>),
        send_request: Some(send_request::<O>),
        cancel_rendezvous: Some(cancel_rendezvous::<O>),
        post: Some(post::<O>),
        cancel: Some(cancel::<O>),
        sync: Some(sync::<O>),
        release: Some(release::<O>),
        counters: Some(counters::<O>),
        ..TagOffloadTable::EMPTY
    }
}

/// Holds for `T` itself.
#[diagnostic::on_unimplemented(message = "`tag_offload` must name the same type as `transport`")]
pub trait Same<T> {}

impl<T> Same<T> for T {}

/// # Safety
/// `pieces` points to `count` pieces that stay unchanged during `'a`, or `count` is zero.
unsafe fn pieces<'a>(pieces: *const TagPiece, count: u64) -> &'a [TagPiece] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(pieces, count as usize) }
}

/// Runs a send that knows the flags in `known`.
///
/// # Safety
/// As for [`call`], and `params` is an input struct from the host.
#[inline(always)]
unsafe fn send<T>(
    transport: *mut c_void,
    params: *const TagSendParams,
    known: u64,
    body: impl FnOnce(&mut T, &TagSend, &TagSendParams) -> Result<Outcome>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        call(transport, |this: &mut T| {
            let params = input(params)?;
            if params.flags & !known != 0 {
                return Err(Error::unsupported("this flag on this tagged send"));
            }
            let send = TagSend {
                tag: params.tag,
                immediate: (params.flags & TAG_IMMEDIATE != 0).then_some(params.immediate),
                token: params.token,
            };
            body(this, &send, &params).map(Status::from)
        })
    }
}

unsafe extern "C" fn info<T: TagOffload>(transport: *mut c_void, out: *mut TagInfo) -> Status {
    // SAFETY: the host passes its own transport and a writable output.
    unsafe {
        call(transport, |this: &mut T| {
            this.tag_info()?.write_output(out);
            Ok(Status::OK)
        })
    }
}

unsafe extern "C" fn send_short<T: TagOffload>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TagSendParams,
) -> Status {
    // SAFETY: the host passes its own transport, and parameters with `length` readable bytes.
    unsafe {
        send::<T>(transport, params, TAG_IMMEDIATE, |this, send, params| {
            this.send_short(connection, send, bytes(params.data, params.length as usize))
        })
    }
}

unsafe extern "C" fn send_packed<T: TagOffload>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TagSendParams,
) -> Status {
    // SAFETY: the host passes its own transport, and a callback that lives through this call.
    unsafe {
        send::<T>(transport, params, TAG_IMMEDIATE, |this, send, params| {
            let packer = Packer::new(params)
                .ok_or_else(|| Error::new(Status::INVALID, "a packed send needs `pack`"))?;
            this.send_packed(connection, send, packer)
        })
    }
}

unsafe extern "C" fn send_zero_copy<T: TagOffload>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TagSendParams,
) -> Status {
    // SAFETY: the host passes its own transport, and pieces that last until the completion.
    unsafe {
        send::<T>(transport, params, TAG_IMMEDIATE, |this, send, params| {
            this.send_zero_copy(connection, send, pieces(params.pieces, params.piece_count))
        })
    }
}

unsafe extern "C" fn send_rendezvous<T: TagOffload>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TagSendParams,
) -> Status {
    // SAFETY: the host passes its own transport, a readable header and a registered payload.
    unsafe {
        send::<T>(transport, params, 0, |this, send, params| {
            let [payload] = pieces(params.pieces, params.piece_count) else {
                return Err(Error::new(Status::INVALID, "a rendezvous takes one piece"));
            };
            let header = bytes(params.data, params.length as usize);
            this.send_rendezvous(connection, send, header, payload)
        })
    }
}

unsafe extern "C" fn send_request<T: TagOffload>(
    transport: *mut c_void,
    connection: Connection,
    params: *const TagSendParams,
) -> Status {
    // SAFETY: the host passes its own transport, and parameters with `length` readable bytes.
    unsafe {
        send::<T>(transport, params, 0, |this, send, params| {
            this.send_request(connection, send, bytes(params.data, params.length as usize))
        })
    }
}

unsafe extern "C" fn cancel_rendezvous<T: TagOffload>(transport: *mut c_void, token: Token) {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            this.cancel_rendezvous(token);
            Ok(Status::OK)
        });
    }
}

unsafe extern "C" fn post<T: TagOffload>(
    transport: *mut c_void,
    params: *const TagReceiveParams,
) -> Status {
    // SAFETY: the host passes its own transport, and pieces that last until the receive ends.
    unsafe {
        call(transport, |this: &mut T| {
            let params = input(params)?;
            let receive = TagReceive {
                receive: params.receive,
                tag: params.tag,
                mask: params.mask,
                pieces: pieces(params.pieces, params.piece_count),
            };
            this.post(&receive).map(Status::from)
        })
    }
}

unsafe extern "C" fn cancel<T: TagOffload>(
    transport: *mut c_void,
    receive: Token,
    flags: u32,
) -> Status {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            known_flags(flags, TAG_CANCEL_FORCE)?;
            this.cancel(receive, flags & TAG_CANCEL_FORCE != 0)
                .map(|()| Status::OK)
        })
    }
}

unsafe extern "C" fn sync<T: TagOffload>(transport: *mut c_void) -> Status {
    // SAFETY: the host passes its own transport.
    unsafe { call(transport, |this: &mut T| this.sync().map(|()| Status::OK)) }
}

unsafe extern "C" fn release<T: TagOffload>(transport: *mut c_void, descriptor: u64) {
    // SAFETY: the host passes its own transport.
    unsafe {
        call(transport, |this: &mut T| {
            this.release(descriptor);
            Ok(Status::OK)
        });
    }
}

unsafe extern "C" fn counters<T: TagOffload>(
    transport: *mut c_void,
    out: *mut TagCounters,
) -> Status {
    // SAFETY: the host passes its own transport and a writable output.
    unsafe {
        call(transport, |this: &mut T| {
            this.tag_counters().write_output(out);
            Ok(Status::OK)
        })
    }
}
