//! The library's own messages: stream data, the steps of a listener's connection, and the client's
//! active messages that need more than an id. All go to one handler of the runtime, with a `Prefix`.
//!
//! A peer's messages take effect in the order sent. While one waits for its payload, the later ones
//! queue behind it.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

use memlane::{ActiveMessage, Message};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::block::Block;
use crate::endpoint::{Endpoint, Outgoing};
use crate::peers::paired;
use crate::status::{Status, invalid};
use crate::sys::*;
use crate::worker::Worker;

/// The runtime's id of that handler.
const HANDLER: u16 = 0;

#[repr(u16)]
#[derive(Clone, Copy, PartialEq, TryFromBytes, IntoBytes, Immutable)]
pub enum Purpose {
    /// It marks a place in the order.
    Nothing,
    Active,
    /// The payload is the header of the next active message, which had no room for it.
    Header,
    Stream,
    Connect,
    Accept,
    Reject,
    Close,
}

#[repr(C)]
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
pub struct Prefix {
    pub purpose: Purpose,
    /// The client's id of an active message, and its flags.
    pub id: u16,
    pub flags: u32,
    /// The number of the endpoint that it is for.
    pub number: u64,
}

impl Prefix {
    /// Among the flags: a `Header` went before it.
    pub const LONG_HEADER: u32 = 1 << 31;

    pub fn new(purpose: Purpose, from: &Endpoint) -> Self {
        Self::to(purpose, paired(from.number))
    }

    pub fn to(purpose: Purpose, number: u64) -> Self {
        Self {
            purpose,
            id: 0,
            flags: 0,
            number,
        }
    }

    pub fn outgoing(self, header: &[u8]) -> Outgoing {
        Outgoing::Active(HANDLER, [self.as_bytes(), header].concat())
    }
}

pub enum Payload {
    /// In the runtime or still with the sender, and its length.
    Held(Message, usize),
    Here(Block),
}

pub struct Arrival {
    pub source: memlane::Endpoint,
    pub prefix: Prefix,
    pub header: Vec<u8>,
    pub payload: Payload,
}

#[derive(Default)]
pub struct Inbound {
    /// Each peer that has a message whose payload is being fetched, and its messages after that one.
    backlogs: RefCell<HashMap<memlane::Endpoint, VecDeque<Arrival>>>,
    /// Whether there are any, which is quicker to ask.
    has_backlogs: Cell<bool>,
    headers: RefCell<HashMap<memlane::Endpoint, Vec<u8>>>,
}

impl Inbound {
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        !self.has_backlogs.get()
    }

    pub fn has_backlog(&self, peer: memlane::Endpoint) -> bool {
        !self.is_clear() && self.backlogs.borrow().contains_key(&peer)
    }
}

impl Worker {
    pub fn serve_inbound(&self) {
        let this = self.owner();
        let handler = move |_: &mut memlane::Worker, message: &mut ActiveMessage| {
            match Prefix::try_read_from_prefix(message.header()) {
                Ok((prefix, _)) => this.take_in(prefix, size_of::<Prefix>(), message),
                Err(_) => _ = invalid("a peer has sent a message that is not one of libucp's"),
            }
        };
        self.core(|core| core.set_active_handler(HANDLER, handler));
    }

    /// Sends a message that has no payload to a peer, and does not wait for it.
    pub fn tell(
        &self,
        peer: memlane::Endpoint,
        prefix: Prefix,
        header: &[u8],
    ) -> memlane::Result<()> {
        let (header, nothing) = (
            [prefix.as_bytes(), header].concat(),
            memlane::Buffer::new(std::ptr::null(), 0),
        );
        self.core(|core| {
            // SAFETY: the buffer is empty.
            unsafe { core.post_active(peer, HANDLER, &header, nothing) }
                .and_then(|sent| core.detach(sent))
        })
    }

    /// Takes a message from its handler. The client's header starts at `skip`.
    #[inline(never)]
    pub fn take_in(&self, prefix: Prefix, skip: usize, message: &mut ActiveMessage) {
        let (source, header) = (message.source(), message.header()[skip..].to_vec());
        let is_kept =
            prefix.purpose == Purpose::Stream || prefix.flags & UCP_AM_SEND_FLAG_RNDV != 0;
        let data = message.data().filter(|_| !is_kept);
        let payload = match data.and_then(|data| Block::copy_of(data, self.active.alignment).ok()) {
            Some(block) => Payload::Here(block),
            None => {
                let length = message.length();
                let held = self.core(|core| core.hold(message));
                Payload::Held(held.expect("the message is in its handler"), length)
            }
        };
        self.queue(Arrival {
            source,
            prefix,
            header,
            payload,
        });
    }

    pub fn queue(&self, arrival: Arrival) {
        match self.inbound.has_backlog(arrival.source) {
            true => (self
                .inbound
                .backlogs
                .borrow_mut()
                .entry(arrival.source)
                .or_default())
            .push_back(arrival),
            false => _ = self.take_turn(arrival),
        }
    }

    /// False if the message has to wait for its payload, and all later ones with it.
    fn take_turn(&self, arrival: Arrival) -> bool {
        let needs_payload = match arrival.prefix.purpose {
            Purpose::Active => self.wants_whole(&arrival.prefix),
            purpose => purpose != Purpose::Stream,
        };
        let (&Payload::Held(message, length), true) = (&arrival.payload, needs_payload) else {
            self.deliver(arrival);
            return true;
        };
        self.inbound
            .backlogs
            .borrow_mut()
            .entry(arrival.source)
            .or_default();
        self.inbound.has_backlogs.set(true);
        self.fetch(message, length, move |worker, block| {
            let source = arrival.source;
            // Without it the peer has failed, and so has its send.
            if let Some(payload) = block.map(Payload::Here) {
                worker.deliver(Arrival { payload, ..arrival });
            }
            worker.resume_backlog(source);
        });
        false
    }

    fn resume_backlog(&self, source: memlane::Endpoint) {
        let next = || {
            self.inbound
                .backlogs
                .borrow_mut()
                .get_mut(&source)?
                .pop_front()
        };
        while let Some(arrival) = next() {
            if !self.take_turn(arrival) {
                return;
            }
        }
        let mut backlogs = self.inbound.backlogs.borrow_mut();
        backlogs.remove(&source);
        self.inbound.has_backlogs.set(!backlogs.is_empty());
    }

    /// Receives a held message into memory of its own. While there is none, it keeps trying.
    pub fn fetch(
        &self,
        message: Message,
        length: usize,
        then: impl FnOnce(&Self, Option<Block>) + 'static,
    ) {
        let Ok(block) = Block::new(length, self.active.alignment) else {
            return self.later(move |worker| worker.fetch(message, length, then));
        };
        // SAFETY: the block is kept until the request ends.
        let started = self
            .core(|core| unsafe { core.post_receive_message(message, block.buffer(0, length)) });
        self.then(started, |worker, outcome| {
            then(worker, outcome.ok().map(|_| block))
        });
    }

    pub fn discard(&self, payload: Payload) {
        if let Payload::Held(message, _) = payload {
            // It is held, so this cannot fail.
            let _ = self.core(|core| core.release_message(message));
        }
    }

    fn deliver(&self, mut arrival: Arrival) {
        let (source, number) = (arrival.source, arrival.prefix.number);
        match (arrival.prefix.purpose, &arrival.payload) {
            (Purpose::Active, _) => {
                if arrival.prefix.flags & Prefix::LONG_HEADER != 0 {
                    arrival.prefix.flags &= !Prefix::LONG_HEADER;
                    let Some(header) = self.inbound.headers.borrow_mut().remove(&source) else {
                        return self.discard(arrival.payload);
                    };
                    arrival.header = header;
                }
                self.run_handler(arrival)
            }
            (Purpose::Header, Payload::Here(block)) => {
                // SAFETY: a payload that is here has filled its block.
                let header = unsafe { std::slice::from_raw_parts(block.first(), block.length) };
                self.inbound
                    .headers
                    .borrow_mut()
                    .insert(source, header.to_vec());
            }
            (Purpose::Stream, _) => self.stream_arrived(arrival),
            (Purpose::Connect, _) => self.client_arrived(source, number, &arrival.header),
            (Purpose::Accept, _) => self.server_answered(number, Ok(source)),
            (Purpose::Reject, _) => self.server_answered(number, Err(Status(UCS_ERR_REJECTED))),
            (Purpose::Close, _) => {
                if let Some(endpoint) = self.open_endpoint(source, number) {
                    endpoint.fail(Status(UCS_ERR_CONNECTION_RESET));
                    endpoint.withdraw(None);
                }
            }
            (Purpose::Nothing | Purpose::Header, _) => {}
        }
    }
}
