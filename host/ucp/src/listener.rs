//! Connecting by host and port.
//!
//! A client asks the runtime's listener for its worker's address, on a thread so that no call waits.
//! It then sends `Connect` there. The worker on which the server makes its endpoint answers, and so
//! becomes the client's peer.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::Duration;

use memlane::{Address, Error, ErrorKind};
use socket2::{SockAddr, SockAddrStorage};

use crate::endpoint::{Endpoint, State};
use crate::inbound::{Prefix, Purpose};
use crate::peers::{DIALLED, paired};
use crate::status::{Result, Status, guard, invalid, status};
use crate::sys::*;
use crate::worker::{Owner, Worker};

/// How long a server may take to make progress.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Listener {
    worker: Owner,
    core: memlane::Listener,
    socket: SocketAddr,
    on_accept: Option<ucp_listener_accept_handler_t>,
    on_request: Option<ucp_listener_conn_handler_t>,
}

pub struct ConnectionRequest {
    address: Address,
    /// The number that the server's endpoint gets.
    number: u64,
    client_id: u64,
    /// The server's and the client's.
    sockets: [SocketAddr; 2],
}

enum Dial {
    /// For the server's address.
    Asking(
        Receiver<memlane::Result<(Address, SocketAddr)>>,
        SocketAddr,
        u64,
    ),
    /// For the answer to `Connect`, which went to this peer.
    Waiting(memlane::Endpoint),
}

pub struct Listeners {
    client_id: u64,
    open: RefCell<Vec<Rc<Listener>>>,
    dialled: Cell<u64>,
    /// By the endpoints' numbers.
    dials: RefCell<HashMap<u64, (Rc<Endpoint>, Dial)>>,
}

impl Listeners {
    pub fn new(client_id: u64) -> Self {
        Self {
            client_id,
            open: RefCell::default(),
            dialled: Cell::new(0),
            dials: RefCell::default(),
        }
    }
}

fn read_socket(given: ucs_sock_addr_t) -> Result<SocketAddr> {
    let (mut storage, length) = (SockAddrStorage::zeroed(), given.addrlen as usize);
    // SAFETY: the client has that many bytes there, and no more are copied than there is room for.
    let socket = unsafe {
        let bytes = items(given.addr.cast::<u8>(), length.min(size_of_val(&storage)))?;
        (&raw mut storage)
            .cast::<u8>()
            .copy_from(bytes.as_ptr(), bytes.len());
        SockAddr::new(storage, bytes.len() as _).as_socket()
    };
    socket.ok_or_else(|| invalid("a socket address is neither IPv4 nor IPv6"))
}

pub fn socket_storage(socket: SocketAddr) -> libc::sockaddr_storage {
    let mut storage = SockAddr::from(socket).as_storage();
    // SAFETY: it is that type.
    *unsafe { storage.view_as() }
}

impl Worker {
    pub fn dial(&self, server: ucs_sock_addr_t, sends_id: bool) -> Result<Rc<Endpoint>> {
        let (server, (answer, answered), waker) =
            (read_socket(server)?, channel(), self.waker.clone());
        let ask = move || {
            let _ = answer.send(Address::fetch(server, b"", PATIENCE));
            waker.wake();
        };
        memlane_plugin_api::process::thread::spawn("memlane-connect", ask).map_err(|error| {
            Error::new(ErrorKind::Limit, format!("cannot start a thread: {error}"))
        })?;
        let listeners = &self.listeners;
        let number = DIALLED | listeners.dialled.replace(listeners.dialled.get() + 2);
        let endpoint = Endpoint::new(self, number, None);
        let dial = Dial::Asking(answered, server, listeners.client_id * u64::from(sends_id));
        listeners
            .dials
            .borrow_mut()
            .insert(number, (endpoint.clone(), dial));
        self.detach(endpoint.clone());
        self.watch(move |worker| worker.poll_dial(number));
        Ok(endpoint)
    }

    /// Whether the dial no longer waits for its thread.
    fn poll_dial(&self, number: u64) -> bool {
        let mut dials = self.listeners.dials.borrow_mut();
        let Some((endpoint, dial)) = dials.get_mut(&number) else {
            return true;
        };
        let &mut Dial::Asking(ref answered, server, client_id) = dial else {
            return true;
        };
        let answer = match answered.try_recv() {
            Err(TryRecvError::Empty) => return false,
            answer => answer
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::System, "a thread has panicked"))),
        };
        let endpoint = endpoint.clone();
        drop(dials);
        let is_quiet = endpoint.on_error.get().cb.is_some();
        let asked = answer.map_err(|error| match (error.kind(), is_quiet) {
            (ErrorKind::Unreachable, true) => Status(UCS_ERR_NOT_CONNECTED),
            _ => error.into(),
        });
        let asked = asked.and_then(|(address, own)| {
            if let State::Failed(status) = endpoint.state.get() {
                return Err(status);
            }
            endpoint.sockets.set(Some([own, server]));
            let (peer, text) = (
                self.connect(&address)?,
                format!("{client_id} {server} {own}"),
            );
            self.tell(
                peer,
                Prefix::new(Purpose::Connect, &endpoint),
                text.as_bytes(),
            )?;
            Ok(peer)
        });
        match asked {
            Ok(peer) => {
                _ = self
                    .listeners
                    .dials
                    .borrow_mut()
                    .insert(number, (endpoint, Dial::Waiting(peer)))
            }
            Err(status) => self.server_answered(number, Err(status)),
        }
        true
    }

    pub fn server_answered(&self, number: u64, answer: Result<memlane::Endpoint>) {
        let Some((endpoint, _)) = self.listeners.dials.borrow_mut().remove(&number) else {
            return;
        };
        match answer {
            Ok(peer) if endpoint.state.get() == State::Connecting => {
                self.attach(&endpoint, peer);
                endpoint.settle(State::Open(peer));
            }
            // It was closed by force meanwhile.
            Ok(peer) => _ = self.tell(peer, Prefix::new(Purpose::Close, &endpoint), &[]),
            Err(status) => endpoint.fail(status),
        }
    }

    /// Fails the endpoints that wait for an answer from a peer that has failed.
    pub fn fail_dials(&self, peer: memlane::Endpoint, status: Status) {
        let dials = self.listeners.dials.borrow();
        let waiting = dials
            .iter()
            .filter(|(_, (_, dial))| matches!(dial, Dial::Waiting(it) if *it == peer));
        let numbers = Vec::from_iter(waiting.map(|(&number, _)| number));
        drop(dials);
        numbers
            .into_iter()
            .for_each(|number| self.server_answered(number, Err(status)));
    }

    pub fn client_arrived(&self, client: memlane::Endpoint, number: u64, text: &[u8]) {
        let parse = || {
            let mut words = str::from_utf8(text).ok()?.split(' ');
            Some(ConnectionRequest {
                address: self
                    .core(|core| core.endpoint_address(client).cloned())
                    .ok()?,
                number: Some(number).filter(|&number| number >= DIALLED)?,
                client_id: words.next()?.parse().ok()?,
                sockets: [words.next()?.parse().ok()?, words.next()?.parse().ok()?],
            })
        };
        let found = parse().and_then(|request| {
            let (open, server) = (self.listeners.open.borrow(), request.sockets[0]);
            let fit = |it: &&Rc<Listener>| {
                (
                    it.socket.port() == server.port(),
                    it.socket.ip() == server.ip(),
                )
            };
            // A port may have been forwarded, so a lone listener takes every client.
            let best = open
                .iter()
                .max_by_key(fit)
                .filter(|it| open.len() == 1 || fit(it).0)?;
            Some((best.clone(), request))
        });
        let Some((listener, request)) = found else {
            // If that fails, the client has.
            let _ = self.tell(client, Prefix::to(Purpose::Reject, paired(number)), &[]);
            return;
        };
        if let Some(ucp_listener_conn_handler_t {
            cb: Some(callback),
            arg,
        }) = listener.on_request
        {
            // SAFETY: the client gave it for this listener, and hands the request back.
            unsafe { callback(Box::into_raw(Box::new(request)), arg) }
        } else if let Some(ucp_listener_accept_handler_t {
            cb: Some(callback),
            arg,
        }) = listener.on_accept
            && let Ok(endpoint) = self.accept(request)
        {
            endpoint.is_claimed.set(true);
            // SAFETY: the client gave it for this listener.
            unsafe { callback(Rc::as_ptr(&endpoint), arg) }
        }
    }

    pub fn accept(&self, request: ConnectionRequest) -> Result<Rc<Endpoint>> {
        let peer = self.connect(&request.address)?;
        self.tell(
            peer,
            Prefix::to(Purpose::Accept, paired(request.number)),
            &[],
        )?;
        let endpoint = self.endpoint(peer, request.number);
        endpoint.sockets.set(Some(request.sockets));
        Ok(endpoint)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: Masked<ucp_listener_params_t>,
    handle: Out<*const Listener>,
) -> Status {
    status(|| {
        let _entered = worker.enter();
        let socket = field!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let socket =
            read_socket(socket.ok_or_else(|| invalid("a listener needs a socket address"))?)?;
        let on_accept = field!(
            params.accept_handler,
            UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER
        );
        let on_request = field!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        if on_accept.and_then(|it| it.cb).is_some() == on_request.and_then(|it| it.cb).is_some() {
            return Err(invalid(
                "a listener needs either an accept or a connection handler",
            ));
        }
        // Clients try other ports when told that one is busy.
        let is_taken = || {
            std::net::TcpListener::bind(socket)
                .is_err_and(|it| it.kind() == std::io::ErrorKind::AddrInUse)
        };
        let core =
            worker
                .core(|core| core.listen(socket, b""))
                .map_err(|error| match is_taken() {
                    true => Status(UCS_ERR_BUSY),
                    false => error.into(),
                })?;
        let listener = Rc::new(Listener {
            worker: worker.owner(),
            core,
            socket: worker.core(|it| it.listener_address(core))?,
            on_accept,
            on_request,
        });
        worker.is_published.set(true);
        handle.write(Rc::as_ptr(&listener));
        worker.listeners.open.borrow_mut().push(listener);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: *const Listener) {
    guard(|| {
        // SAFETY: it is live until it leaves the list.
        let (worker, core) = unsafe { ((*listener).worker, (*listener).core) };
        let _entered = worker.enter();
        worker
            .listeners
            .open
            .borrow_mut()
            .retain(|it| Rc::as_ptr(it) != listener);
        Ok(worker.core(|it| it.close_listener(core))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: &Listener, attr: Masked<ucp_listener_attr_t>) -> Status {
    answer!(
        attr.sockaddr,
        UCP_LISTENER_ATTR_FIELD_SOCKADDR,
        socket_storage(listener.socket)
    );
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(listener: &Listener, request: Box<ConnectionRequest>) -> Status {
    status(|| {
        let (worker, _entered) = (&listener.worker, listener.worker.enter());
        let prefix = Prefix::to(Purpose::Reject, paired(request.number));
        Ok(worker.tell(worker.connect(&request.address)?, prefix, &[])?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: &ConnectionRequest,
    attr: Masked<ucp_conn_request_attr_t>,
) -> Status {
    answer!(
        attr.client_address,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR,
        socket_storage(request.sockets[1])
    );
    answer!(
        attr.client_id,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
        request.client_id
    );
    Status::OK
}
