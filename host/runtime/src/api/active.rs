//! Active messages: they are not matched, but run a handler on arrival, in the order sent.

use super::worker::Worker;
use crate::memory::buffer::Buffer;
use crate::protocol::{Arrival, Endpoint, Message, Notice, Request};
use crate::wire::frame::{Class, Envelope, MAX_HEADER};
use crate::{Error, ErrorKind, Result};

type Handler = Box<dyn FnMut(&mut Worker, &mut ActiveMessage) + Send>;

#[derive(Default)]
pub(super) struct Handlers {
    slots: Vec<Slot>,
    /// For each id up to the largest seen, one more than its place in `slots`, or zero.
    places: Vec<u32>,
}

impl Handlers {
    #[inline(always)]
    fn index(&mut self, id: u16) -> usize {
        match self.places.get(usize::from(id)) {
            Some(&place @ 1..) => place as usize - 1,
            _ => self.add(id.into()) - 1,
        }
    }

    fn slot(&mut self, id: u16) -> &mut Slot {
        let index = self.index(id);
        &mut self.slots[index]
    }

    #[cold]
    fn add(&mut self, id: usize) -> usize {
        self.slots.push(Slot::default());
        self.places.resize(self.places.len().max(id + 1), 0);
        self.places[id] = self.slots.len() as u32;
        self.slots.len()
    }
}

#[derive(Default)]
struct Slot {
    handler: Option<Handler>,
    /// Counts changes of the handler, so that one made by the handler itself is kept.
    version: u32,
    /// What came while there was none.
    backlog: Vec<Arrival>,
}

/// An active message in its handler. Unless the handler holds it, it is released afterwards.
pub struct ActiveMessage {
    /// `None` once it is held.
    arrival: Option<Arrival>,
    source: Endpoint,
    length: usize,
    worker: u64,
}

impl ActiveMessage {
    /// The longest header.
    pub const MAX_HEADER: usize = MAX_HEADER;

    /// Who sent it.
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The length of its payload.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Its header; empty once it is held.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.arrival.as_ref().map_or(&[], Arrival::header)
    }

    /// Its payload, if that came with it and it is not held yet. Otherwise the payload is still
    /// with the sender: hold the message and receive it.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        self.arrival.as_ref()?.payload()
    }
}

#[cold]
fn long_header(length: usize) -> Error {
    let message = format!("the header has {length} bytes, and at most {MAX_HEADER} are allowed");
    Error::new(ErrorKind::Limit, message)
}

impl Worker {
    /// Sets the handler of the active messages with this `id`. Those that arrive before there is
    /// one wait for it.
    pub fn set_active_handler(
        &mut self,
        id: u16,
        handler: impl FnMut(&mut Worker, &mut ActiveMessage) + Send + 'static,
    ) {
        let inner = &mut **self.0;
        let slot = inner.handlers.slot(id);
        slot.handler = Some(Box::new(handler));
        slot.version = slot.version.wrapping_add(1);
        for arrival in std::mem::take(&mut slot.backlog).into_iter().rev() {
            inner
                .engine
                .core_mut()
                .notices
                .push_front(Notice::Active(arrival));
        }
    }

    /// Removes a handler.
    pub fn clear_active_handler(&mut self, id: u16) {
        let inner = &mut **self.0;
        let slot = inner.handlers.slot(id);
        (slot.handler, slot.version) = (None, slot.version.wrapping_add(1));
        let (am, core) = inner.engine.am();
        slot.backlog.extend(am.unqueue(core, id));
    }

    /// Keeps an active message beyond its handler, to receive, read or release it later.
    pub fn hold(&mut self, message: &mut ActiveMessage) -> Result<Message> {
        let arrival = message.arrival.take_if(|_| message.worker == self.0.serial);
        Ok(self.0.engine.core_mut().hold(arrival.ok_or_else(|| {
            Error::invalid("the active message is already held, or came to another worker")
        })?))
    }

    /// Starts to send an active message. The header is copied at once.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    #[inline(always)]
    pub unsafe fn post_active(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Request> {
        if header.len() > MAX_HEADER {
            return Err(long_header(header.len()));
        }
        let (engine, envelope) = (
            &mut self.0.engine,
            Envelope::new(Class::Active, id, 0, None),
        );
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = engine.core_mut().locate(buffer)?;
            engine.send(to, envelope, header, buffer)
        }
    }

    /// Sends an active message from host memory, and waits until that may be reused.
    pub fn send_active(&mut self, to: Endpoint, id: u16, header: &[u8], data: &[u8]) -> Result<()> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_active(
                to,
                id,
                header,
                Buffer::new(data.as_ptr(), data.len()).in_host_memory(),
            )
        })
        .map(drop)
    }

    #[inline(always)]
    pub(super) fn run_handler(&mut self, arrival: Arrival) {
        let index = self.0.handlers.index(arrival.channel());
        let inner = &mut **self.0;
        let (am, core) = inner.engine.am();
        if am.must_wait(&arrival) && inner.handlers.slots[index].handler.is_some() {
            return am.queue(core, arrival);
        }
        self.call_handler(index, arrival);
    }

    #[cold]
    fn drop_handler(&mut self, handler: Handler) {
        self.call(|_| drop(handler));
    }

    /// Runs the handlers of the messages that waited for their headers.
    #[cold]
    pub(super) fn resume_handlers(&mut self, from: Endpoint) {
        while let (am, core) = self.0.engine.am()
            && let Some(arrival) = am.next_ready(core, from)
        {
            let index = self.0.handlers.index(arrival.channel());
            self.call_handler(index, arrival);
        }
    }

    #[inline(always)]
    fn call_handler(&mut self, index: usize, arrival: Arrival) {
        let slot = &mut self.0.handlers.slots[index];
        let (Some(mut handler), version) = (slot.handler.take(), slot.version) else {
            return slot.backlog.push(arrival);
        };
        let (source, length, worker) = (arrival.source(), arrival.length, self.0.serial);
        let mut message = ActiveMessage {
            arrival: Some(arrival),
            source,
            length,
            worker,
        };
        self.call(
            #[inline(always)]
            |worker| handler(worker, &mut message),
        );
        let slot = &mut self.0.handlers.slots[index];
        if slot.version == version {
            slot.handler = Some(handler);
        } else {
            self.drop_handler(handler);
        }
        // A stopped worker's engine is no longer the one that the message came to.
        if let Some(arrival) =
            (message.arrival).filter(|_| message.worker == worker && !self.is_halted())
        {
            self.0.engine.release(arrival);
        }
    }
}
