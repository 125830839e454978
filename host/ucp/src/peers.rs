//! Which endpoint of a peer is paired with which of this worker, for streams and replies.
//!
//! As in UCX, the n-th endpoint that a worker makes from a peer's address is paired with the n-th that
//! the peer makes from its. Both have the number n. A client of a listener picks an even number from
//! `DIALLED` on, and its server's endpoint has the next.
//!
//! The runtime's endpoint stays open after the last of these is closed, since the peer may go on sending.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use memlane::{Address, EndpointEvent, Error};

use crate::endpoint::Endpoint;
use crate::status::{Result, Status};
use crate::worker::Worker;

pub const DIALLED: u64 = 1 << 63;

/// The number of the endpoint that one with this number is paired with.
pub fn paired(number: u64) -> u64 {
    number ^ u64::from(number >= DIALLED)
}

#[derive(Default)]
struct Peer {
    /// The client has made so many endpoints from its address.
    made: u64,
    /// Some may have been made for an arrival, before the client's call.
    endpoints: HashMap<u64, Rc<Endpoint>>,
}

#[derive(Default)]
pub struct Peers {
    live: RefCell<HashMap<memlane::Endpoint, Peer>>,
    /// Endpoints that have no peer yet or any more, by their addresses.
    detached: RefCell<HashMap<usize, Rc<Endpoint>>>,
}

impl Worker {
    pub fn watch_peers(&self) {
        let this = self.owner();
        self.core(|core| {
            core.on_endpoint_event(move |_, event| {
                // What the peer has sent may still be waiting for its callback.
                if let EndpointEvent::Failed(peer, error) = event {
                    this.later(move |worker| worker.peer_failed(peer, error));
                }
            })
        });
    }

    fn peer_failed(&self, peer: memlane::Endpoint, error: Error) {
        if self.inbound.has_backlog(peer) {
            return self.later(move |worker| worker.peer_failed(peer, error));
        }
        self.cut_off(peer, Status::of(&error));
    }

    /// Fails all endpoints of a peer, and has the runtime end their operations.
    pub fn cut_off(&self, peer: memlane::Endpoint, status: Status) {
        let known = self
            .peers
            .live
            .borrow_mut()
            .remove(&peer)
            .unwrap_or_default();
        for endpoint in known.endpoints.into_values() {
            endpoint.fail(status);
            self.detach(endpoint);
        }
        self.fail_dials(peer, status);
        // It fails only if the endpoint is closed already.
        let _ = self.core(|core| {
            core.force_close(peer)
                .and_then(|closed| core.detach(closed))
        });
    }

    /// The runtime's endpoint for a worker. One that has failed is replaced.
    pub fn connect(&self, address: &Address) -> Result<memlane::Endpoint> {
        // Peers learn this worker's address from its connections.
        self.is_published.set(true);
        let peer = self.core(|core| core.connect(address))?;
        match self.core(|core| core.endpoint_status(peer)) {
            Ok(()) => Ok(peer),
            Err(error) => {
                self.cut_off(peer, Status::of(&error));
                Ok(self.core(|core| core.connect(address))?)
            }
        }
    }

    /// The next endpoint that the client makes from the peer's address.
    pub fn next_endpoint(&self, peer: memlane::Endpoint) -> Rc<Endpoint> {
        let mut live = self.peers.live.borrow_mut();
        let made = &mut live.entry(peer).or_default().made;
        let number = std::mem::replace(made, *made + 1);
        drop(live);
        self.endpoint(peer, number)
    }

    /// The endpoint of that number, which is made if there is none.
    pub fn endpoint(&self, peer: memlane::Endpoint, number: u64) -> Rc<Endpoint> {
        let mut live = self.peers.live.borrow_mut();
        let endpoints = &mut live.entry(peer).or_default().endpoints;
        let make = || Endpoint::new(self, number, Some(peer));
        endpoints.entry(number).or_insert_with(make).clone()
    }

    /// The same, unless the client has closed it.
    pub fn open_endpoint(&self, peer: memlane::Endpoint, number: u64) -> Option<Rc<Endpoint>> {
        let live = self.peers.live.borrow();
        let known = live.get(&peer);
        let is_to_come = (known.map_or(0, |it| it.made)..DIALLED).contains(&number);
        let found = known.and_then(|it| it.endpoints.get(&number)).cloned();
        drop(live);
        found.or_else(|| is_to_come.then(|| self.endpoint(peer, number)))
    }

    /// Keeps an endpoint that has no peer.
    pub fn detach(&self, endpoint: Rc<Endpoint>) {
        let key = Rc::as_ptr(&endpoint) as usize;
        self.peers.detached.borrow_mut().insert(key, endpoint);
    }

    /// Gives a detached endpoint its peer.
    pub fn attach(&self, endpoint: &Rc<Endpoint>, peer: memlane::Endpoint) {
        endpoint.peer.set(Some(peer));
        if let Some(open) = self
            .peers
            .detached
            .borrow_mut()
            .remove(&(Rc::as_ptr(endpoint) as usize))
        {
            let mut live = self.peers.live.borrow_mut();
            (live.entry(peer).or_default().endpoints).insert(open.number, open);
        }
    }

    /// Lets go of an endpoint that the client has closed.
    pub fn forget(&self, endpoint: &Rc<Endpoint>) {
        self.peers
            .detached
            .borrow_mut()
            .remove(&(Rc::as_ptr(endpoint) as usize));
        let mut live = self.peers.live.borrow_mut();
        if let Some(known) = endpoint.peer.get().and_then(|peer| live.get_mut(&peer))
            && (known.endpoints.get(&endpoint.number)).is_some_and(|it| Rc::ptr_eq(it, endpoint))
        {
            known.endpoints.remove(&endpoint.number);
        }
    }
}
