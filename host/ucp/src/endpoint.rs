//! An endpoint. A client may have several for one peer, which then share the runtime's.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use memlane::{Buffer, Error, ErrorKind, Request, SendOptions};

use crate::block::Block;
use crate::bypass;
use crate::flush::Backlog;
use crate::inbound::Prefix;
use crate::request::{Handle, Kind, Param};
use crate::status::{Result, Status, StatusPtr, invalid, status};
use crate::stream::Stream;
use crate::sys::*;
use crate::worker::{Owner, Worker, read_address};

/// Where a message goes.
pub enum Outgoing {
    Tagged(u64, SendOptions),
    /// The runtime's id of a handler, and the header.
    Active(u16, Vec<u8>),
}

/// What is started once the endpoint has connected, or failed to.
type Postponed = Box<dyn FnOnce(&Endpoint)>;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Connecting,
    Open(memlane::Endpoint),
    Failed(Status),
}

/// The worker's `Peers` own it until it is closed, and its pending operations until they end.
pub struct Endpoint {
    pub state: Cell<State>,
    pub worker: Owner,
    /// The number that it has among its peer's; see `peers`.
    pub number: u64,
    /// It stays after a failure.
    pub peer: Cell<Option<memlane::Endpoint>>,
    /// The client has made it. Until then it only collects what arrives.
    pub is_claimed: Cell<bool>,
    pub is_closed: Cell<bool>,
    pub backlog: Backlog,
    pub stream: RefCell<Stream>,
    pub on_error: Cell<ucp_err_handler_t>,
    pub user_data: Cell<usize>,
    pub name: Cell<Name>,
    /// This side's and the other's, if a listener has made it.
    pub sockets: Cell<Option<[SocketAddr; 2]>>,
    postponed: RefCell<Vec<Postponed>>,
    this: Weak<Self>,
}

impl Endpoint {
    pub fn new(worker: &Worker, number: u64, peer: Option<memlane::Endpoint>) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            state: Cell::new(peer.map_or(State::Connecting, State::Open)),
            worker: worker.owner(),
            number,
            peer: Cell::new(peer),
            is_claimed: Cell::new(false),
            is_closed: Cell::new(false),
            backlog: Backlog::default(),
            stream: RefCell::default(),
            on_error: Cell::new(ucp_err_handler_t { cb: None, arg: 0 }),
            user_data: Cell::new(0),
            name: Cell::new(entity_name("memlane")),
            sockets: Cell::new(None),
            postponed: RefCell::default(),
            this: this.clone(),
        })
    }

    pub fn share(&self) -> Rc<Self> {
        self.this.upgrade().expect("something owns an endpoint")
    }

    /// The runtime's endpoint, if operations can start now.
    #[inline(always)]
    pub fn target(&self) -> Option<memlane::Endpoint> {
        match self.state.get() {
            State::Open(to) => Some(to),
            _ => None,
        }
    }

    /// The same, or else why they cannot.
    #[inline(always)]
    pub fn connected(&self) -> Result<memlane::Endpoint> {
        match self.state.get() {
            State::Open(to) => Ok(to),
            State::Failed(status) => Err(status),
            State::Connecting => Err(Status(UCS_ERR_NOT_CONNECTED)),
        }
    }

    /// A client that has an error handler expects its peers to go, and needs no warning.
    #[cold]
    #[inline(never)]
    pub fn status_of(&self, error: Error) -> Status {
        let has_handler = self.on_error.get().cb.is_some();
        match self.state.get() {
            State::Failed(status) if has_handler || self.is_closed.get() => status,
            _ if has_handler && error.kind() == ErrorKind::PeerFailed => Status::of(&error),
            _ => error.into(),
        }
    }

    /// Ends the call that started an operation, or failed to.
    #[inline(always)]
    pub fn follow(
        &self,
        param: Param,
        kind: Kind,
        started: memlane::Result<Request>,
    ) -> Result<StatusPtr> {
        let request = started.map_err(|error| self.status_of(error))?;
        match request.is_immediate() && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            true => Ok(StatusPtr::DONE),
            false => self.follow_request(param, kind, request),
        }
    }

    #[inline(never)]
    fn follow_request(&self, param: Param, kind: Kind, request: Request) -> Result<StatusPtr> {
        if kind == Kind::Send {
            self.note_send(request);
        }
        match Handle::start_on(self, param, kind) {
            Ok(handle) => Ok(handle.follow(&self.worker, param, Ok(request))),
            // A failed call must leave the buffer alone, so this one ends as if it blocked.
            Err(status) if kind == Kind::Send || kind == Kind::Access => {
                self.worker
                    .core(|core| core.cancel(request).and_then(|_| core.wait(request)))?;
                (!param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
                    .then_some(StatusPtr::DONE)
                    .ok_or(status)
            }
            Err(status) => {
                self.worker.core(|core| core.detach(request))?;
                Err(status)
            }
        }
    }

    /// # Safety
    /// The buffer stays valid until the request ends.
    unsafe fn post(
        &self,
        to: memlane::Endpoint,
        outgoing: &Outgoing,
        buffer: Buffer,
    ) -> memlane::Result<Request> {
        // SAFETY: the caller's promise.
        self.worker.core(|core| unsafe {
            match outgoing {
                Outgoing::Tagged(tag, options) => core.post_send(to, *tag, buffer, *options),
                Outgoing::Active(id, header) => core.post_active(to, *id, header, buffer),
            }
        })
    }

    /// Runs `start` now, or if the endpoint is connecting, in its turn once that has ended.
    pub fn when_connected(&self, start: impl FnOnce(&Self) + 'static) {
        match self.state.get() {
            State::Connecting => self.postponed.borrow_mut().push(Box::new(start)),
            _ => start(self),
        }
    }

    /// Sends a client's buffer, whatever the endpoint's state.
    pub fn send(&self, param: Param, outgoing: Outgoing, buffer: Buffer) -> Result<StatusPtr> {
        if self.state.get() != State::Connecting {
            // SAFETY: the client keeps the buffer valid until the request ends.
            let started = unsafe { self.post(self.connected()?, &outgoing, buffer) };
            return self.follow(param, Kind::Send, started);
        }
        let handle = Handle::start_on(self, param, Kind::Send)?;
        self.when_connected(move |this| {
            let Some(to) = this.target() else {
                let failure = this.connected().map(drop);
                return this.worker.later(move |worker| handle.end(worker, failure));
            };
            // SAFETY: the same.
            match unsafe { this.post(to, &outgoing, buffer) } {
                Ok(request) => {
                    this.note_send(request);
                    handle.await_end(&this.worker, request)
                }
                Err(error) => this
                    .worker
                    .later(move |worker| handle.complete(worker, Err(error))),
            }
        });
        Ok(handle.hand_out(&self.worker, param))
    }

    /// Sends one of the library's own messages to the paired endpoint, behind all earlier ones.
    pub fn notify(
        &self,
        prefix: Prefix,
        payload: Option<Block>,
        then: impl FnOnce(Result<()>) + 'static,
    ) {
        self.when_connected(move |this| {
            let to = match this.connected() {
                Ok(to) => to,
                Err(status) => return then(Err(status)),
            };
            let empty = || Buffer::new(std::ptr::null(), 0);
            let buffer = (payload.as_ref()).map_or_else(empty, |it| it.buffer(0, it.length));
            // SAFETY: the payload is kept until the request ends.
            let started = unsafe { this.post(to, &prefix.outgoing(&[]), buffer) };
            this.after_operations(started, move |outcome| {
                drop(payload);
                then(outcome.map(drop).map_err(|error| Status::of(&error)))
            });
        });
    }

    /// Leaves `Connecting`, and starts what has waited for that.
    pub fn settle(&self, state: State) {
        self.state.set(state);
        self.postponed
            .take()
            .into_iter()
            .for_each(|start| start(self));
    }

    /// The client hears of it in the next progress, after all that has arrived.
    pub fn fail(&self, status: Status) {
        if matches!(self.state.get(), State::Failed(_)) {
            return;
        }
        self.settle(State::Failed(status));
        let this = self.share();
        self.worker.later(move |_| {
            this.advance_stream();
            let handler = this.on_error.get();
            if let Some(callback) = handler.cb.filter(|_| !this.is_closed.get()) {
                // SAFETY: the client gave it for this endpoint.
                unsafe { callback(handler.arg, Rc::as_ptr(&this), status) }
            }
        });
    }

    /// Takes what may be given at any time.
    pub fn configure(&self, params: &Masked<ucp_ep_params_t>) {
        field!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA)
            .inspect(|&it| self.user_data.set(it));
        let name = field!(params.name, UCP_EP_PARAM_FIELD_NAME).and_then(Text::get);
        name.inspect(|name| self.name.set(entity_name(name)));
        if let Some(handler) = field!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            self.on_error.set(handler);
            // A death is noticed only on a connection. Its failure is reported as an event.
            self.target()
                .inspect(|&to| _ = self.worker.core(|core| core.establish(to)));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Masked<ucp_ep_params_t>,
    handle: Out<*const Endpoint>,
) -> Status {
    status(|| {
        let _entered = worker.enter();
        let flags = field!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let endpoint = if let Some(request) =
            field!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST)
        {
            // SAFETY: the client hands back what its listener gave it.
            worker.accept(*unsafe { Box::from_raw(request) })?
        } else if let Some(server) = field!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            worker.dial(server, flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0)?
        } else if let Some(address) = field!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
            // SAFETY: it is the client's.
            worker.next_endpoint(worker.connect(&unsafe { read_address(address) }?)?)
        } else {
            return Err(invalid(
                "an endpoint needs an address, a socket address or a connection request",
            ));
        };
        endpoint.is_claimed.set(true);
        endpoint.configure(&params);
        bypass::note_endpoint(worker.context.has_tags);
        handle.write(Rc::as_ptr(&endpoint));
        Ok(())
    })
}
