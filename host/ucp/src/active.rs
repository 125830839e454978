//! Active messages. One without flags goes straight to a handler of the runtime, whose id is one more
//! than the client's. The others go through `inbound`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use memlane::{ActiveMessage, Buffer};

use crate::block::Block;
use crate::datatype::Way;
use crate::endpoint::Endpoint;
use crate::inbound::{Arrival, Payload, Prefix, Purpose};
use crate::request::{Handle, Kind, Param};
use crate::status::{Result, Status, StatusPtr, guard, invalid, status};
use crate::sys::*;
use crate::tag::receive_held;
use crate::worker::Worker;

pub const MAX_HEADER: usize = 32 << 10;
/// A longer header travels as a message of its own.
const SHORT_HEADER: usize = ActiveMessage::MAX_HEADER - size_of::<Prefix>();
/// The flags that the receiver has to know of.
const FLAGS: u32 = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;

#[derive(Clone, Copy)]
pub enum Callback {
    /// Whether it may keep every payload.
    New(ActiveCallback, bool),
    Old(OldActiveCallback),
}

/// What the client was given as a message's `data`, and may keep.
enum Descriptor {
    /// The block lends it an address.
    Held(memlane::Message, Rc<Block>),
    Here(Rc<Block>),
}

pub struct Active {
    /// Of the payloads that handlers see.
    pub alignment: usize,
    handlers: RefCell<HashMap<u16, (Callback, usize)>>,
    /// Those from `inbound` that have no handler yet.
    unhandled: RefCell<Vec<Arrival>>,
    descriptors: RefCell<HashMap<usize, Descriptor>>,
}

impl Active {
    pub fn new(alignment: usize) -> Self {
        Self {
            alignment,
            handlers: RefCell::default(),
            unhandled: RefCell::default(),
            descriptors: RefCell::default(),
        }
    }
}

fn checked_id(id: u32) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid("an active message's id is over 65535"))
}

impl Worker {
    pub fn set_handler(&self, id: u16, callback: Option<Callback>, argument: usize) {
        let Some(callback) = callback else {
            self.active.handlers.borrow_mut().remove(&id);
            id.checked_add(1)
                .inspect(|&own| self.core(|core| core.clear_active_handler(own)));
            return;
        };
        self.active
            .handlers
            .borrow_mut()
            .insert(id, (callback, argument));
        if !self.active.unhandled.borrow().is_empty() {
            self.later(|worker| {
                worker
                    .active
                    .unhandled
                    .take()
                    .into_iter()
                    .for_each(|it| worker.queue(it))
            });
        }
        let this = self.owner();
        let in_place = match callback {
            Callback::New(callback, false) if self.active.alignment == 1 => Some(callback),
            _ => None,
        };
        let handler = move |_: &mut memlane::Worker, message: &mut ActiveMessage| {
            match (in_place, message.data()) {
                (Some(callback), Some(data)) if this.inbound.is_clear() => {
                    const PLAIN: ucp_am_recv_param_t = ucp_am_recv_param_t {
                        recv_attr: 0,
                        reply_ep: std::ptr::null(),
                    };
                    let (header, first) = (message.header(), data.as_ptr());
                    // SAFETY: the client gave it for this id, and the bytes outlast the call.
                    unsafe {
                        callback(
                            argument,
                            header.as_ptr(),
                            header.len(),
                            first,
                            data.len(),
                            &PLAIN,
                        )
                    };
                }
                _ => this.take_in(
                    Prefix {
                        id,
                        ..Prefix::to(Purpose::Active, 0)
                    },
                    0,
                    message,
                ),
            }
        };
        id.checked_add(1)
            .inspect(|&own| self.core(|core| core.set_active_handler(own, handler)));
    }

    /// Whether the handler must be given the payload, and no descriptor to receive it by.
    pub fn wants_whole(&self, prefix: &Prefix) -> bool {
        let handler = self.active.handlers.borrow().get(&prefix.id).copied();
        matches!(handler, Some((Callback::Old(_), _)))
            || prefix.flags & UCP_AM_SEND_FLAG_EAGER != 0
            || self.context.forbids_rendezvous && prefix.flags & UCP_AM_SEND_FLAG_RNDV == 0
    }

    pub fn run_handler(&self, arrival: Arrival) {
        let handler = self
            .active
            .handlers
            .borrow()
            .get(&arrival.prefix.id)
            .copied();
        let Some((callback, argument)) = handler else {
            return self.active.unhandled.borrow_mut().push(arrival);
        };
        let (descriptor, length, mut recv_attr) = match arrival.payload {
            Payload::Held(message, length) => match Block::new(0, 1) {
                Ok(name) => (
                    Descriptor::Held(message, name.into()),
                    length,
                    UCP_AM_RECV_ATTR_FLAG_RNDV,
                ),
                Err(_) => return self.later(|worker| worker.run_handler(arrival)),
            },
            Payload::Here(block) => {
                let length = block.length;
                (
                    Descriptor::Here(block.into()),
                    length,
                    UCP_AM_RECV_ATTR_FLAG_DATA,
                )
            }
        };
        let (Descriptor::Held(_, block) | Descriptor::Here(block)) = &descriptor;
        // Whatever the handler does with it, no other descriptor gets that address meanwhile.
        let (data, _kept) = (block.first(), block.clone());
        self.active
            .descriptors
            .borrow_mut()
            .insert(data as usize, descriptor);
        let wants_reply = arrival.prefix.flags & UCP_AM_SEND_FLAG_REPLY != 0;
        let reply = wants_reply.then(|| self.endpoint(arrival.source, arrival.prefix.number));
        let reply_ep = reply.as_ref().map_or(std::ptr::null(), Rc::as_ptr);
        recv_attr |= u64::from(wants_reply) * UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        let (header, param) = (
            &arrival.header,
            ucp_am_recv_param_t {
                recv_attr,
                reply_ep,
            },
        );
        // SAFETY: the client gave it for this id, and the bytes outlast the call.
        let verdict = unsafe {
            match callback {
                Callback::New(call, _) => call(
                    argument,
                    header.as_ptr(),
                    header.len(),
                    data,
                    length,
                    &param,
                ),
                Callback::Old(call) => {
                    call(argument, data, length, reply_ep, UCP_CB_PARAM_FLAG_DATA)
                }
            }
        };
        if verdict != Status::IN_PROGRESS {
            self.release_data(data);
        }
    }

    fn release_data(&self, data: *const u8) {
        let descriptor = self
            .active
            .descriptors
            .borrow_mut()
            .remove(&(data as usize));
        if let Some(Descriptor::Held(message, _)) = descriptor {
            // It is held, so this cannot fail.
            let _ = self.core(|core| core.release_message(message));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    param: Masked<ucp_am_handler_param_t>,
) -> Status {
    status(|| {
        let _entered = worker.enter();
        let given = field!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID)
            .zip(field!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB));
        let (id, callback) =
            given.ok_or_else(|| invalid("a handler needs an id and a callback"))?;
        let flags = field!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let callback =
            callback.map(|it| Callback::New(it, flags & UCP_AM_FLAG_PERSISTENT_DATA != 0));
        let argument = field!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or(0);
        worker.set_handler(checked_id(id)?, callback, argument);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: u32,
    header: *const u8,
    header_length: usize,
    buffer: *const u8,
    count: usize,
    param: Param,
) -> StatusPtr {
    guard(
        #[inline(always)]
        || {
            let worker = &*endpoint.worker;
            let _entered = worker.enter();
            param.allow_waiting()?;
            // SAFETY: they are the client's.
            let (header, buffer) = unsafe {
                (
                    items(header, header_length)?,
                    param.buffer(buffer, count, Way::Out)?,
                )
            };
            let flags = param.flags().unwrap_or(0) & FLAGS;
            let is_plain = flags == 0 && id < u16::MAX.into() && header.len() <= SHORT_HEADER;
            let Some(to) = endpoint.target().filter(|_| is_plain) else {
                return send_with_prefix(endpoint, (id, flags), header, buffer, param);
            };
            // SAFETY: the client keeps the buffer valid until the request ends.
            let started =
                worker.core(|core| unsafe { core.post_active(to, id as u16 + 1, header, buffer) });
            endpoint.follow(param, Kind::Send, started)
        },
    )
}

#[inline(never)]
fn send_with_prefix(
    endpoint: &Endpoint,
    (id, flags): (u32, u32),
    mut header: &[u8],
    buffer: Buffer,
    param: Param,
) -> Result<StatusPtr> {
    let mut prefix = Prefix {
        id: checked_id(id)?,
        flags,
        ..Prefix::new(Purpose::Active, endpoint)
    };
    if header.len() > MAX_HEADER {
        return Err(invalid(&format!(
            "an active message's header has over {MAX_HEADER} bytes"
        )));
    }
    if header.len() > SHORT_HEADER {
        let payload = Block::copy_of(std::mem::take(&mut header), 1)?;
        endpoint.notify(Prefix::new(Purpose::Header, endpoint), Some(payload), drop);
        prefix.flags |= Prefix::LONG_HEADER;
    }
    endpoint.send(param, prefix.outgoing(header), buffer)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    data: *const u8,
    buffer: *mut u8,
    count: usize,
    param: Param,
) -> StatusPtr {
    guard(|| {
        let _entered = worker.enter();
        let descriptor = worker
            .active
            .descriptors
            .borrow_mut()
            .remove(&(data as usize));
        let unknown = || invalid("the active message was received or released already");
        match descriptor.ok_or_else(unknown)? {
            Descriptor::Held(message, _) => {
                let started = receive_held(worker, message, (buffer, count), param, Kind::Bytes);
                // A refused receive leaves it held, and nobody could name it again.
                let _ = worker.core(|core| core.release_message(message));
                started
            }
            Descriptor::Here(block) => {
                // SAFETY: they are the client's, which keeps the buffer valid until the request ends.
                let buffer = unsafe { param.buffer(buffer, count, Way::In) }?;
                let handle = Handle::start(worker, param, Kind::Bytes)?;
                // SAFETY: the same.
                let started = unsafe { worker.copy_out(&block, 0..block.length, buffer) };
                Ok(handle.follow(worker, param, started))
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &Worker, data: *const u8) {
    guard(|| {
        let _entered = worker.enter();
        worker.release_data(data);
        Ok(())
    })
}
