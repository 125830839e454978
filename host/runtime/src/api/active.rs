//! Active messages: they are not matched, but run a handler on arrival, in the order sent.

use super::worker::Worker;
use crate::memory::buffer::Buffer;
use crate::protocol::{Arrival, Endpoint, Message, Notice, Request};
use crate::wire::frame::{Class, Envelope, Head, MAX_HEADER};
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
            inner.engine.notices.push_front(Notice::Active(arrival));
        }
    }

    /// Removes a handler.
    pub fn clear_active_handler(&mut self, id: u16) {
        let inner = &mut **self.0;
        let slot = inner.handlers.slot(id);
        (slot.handler, slot.version) = (None, slot.version.wrapping_add(1));
        slot.backlog.extend(inner.engine.unqueue_for_header(id));
    }

    /// Keeps an active message beyond its handler, to receive, read or release it later.
    pub fn hold(&mut self, message: &mut ActiveMessage) -> Result<Message> {
        let arrival = message.arrival.take_if(|_| message.worker == self.0.serial);
        Ok(self.0.engine.hold(arrival.ok_or_else(|| {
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
        mut buffer: Buffer,
    ) -> Result<Request> {
        if header.len() > MAX_HEADER {
            return Err(Error::new(
                ErrorKind::Limit,
                format!(
                    "the header has {} bytes, and at most {MAX_HEADER} are allowed",
                    header.len()
                ),
            ));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let (engine, head) = (&mut self.0.engine, Head::new(Class::Active, id, false));
            if engine.regions.is_plain_host(&mut buffer)?
                && header.is_empty()
                && engine.send_small(to, head, 0, buffer.address as *const u8, buffer.length, 0)
            {
                return Ok(Request::done());
            }
            self.post_any_active(to, id, header, buffer.rebuilt())
        }
    }

    /// # Safety
    /// As for `post_active`.
    #[inline(never)]
    unsafe fn post_any_active(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        mut buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            self.0.engine.regions.locate(&mut buffer)?;
            self.0.engine.send(
                to,
                &Envelope {
                    channel: id,
                    ..Envelope::new(Class::Active, 0)
                },
                header,
                buffer,
            )
        }
    }

    /// Sends an active message from host memory, and waits until that may be reused.
    pub fn send_active(&mut self, to: Endpoint, id: u16, header: &[u8], data: &[u8]) -> Result<()> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(
            #[inline(always)]
            |worker| unsafe {
                worker.post_active(
                    to,
                    id,
                    header,
                    Buffer::new(data.as_ptr(), data.len()).in_host_memory(),
                )
            },
        )
        .map(drop)
    }

    #[inline(always)]
    pub(super) fn run_handler(&mut self, arrival: Arrival) {
        let index = self.0.handlers.index(arrival.channel());
        if self.0.engine.waits_for_header(&arrival)
            && self.0.handlers.slots[index].handler.is_some()
        {
            return self.0.engine.queue_for_header(arrival);
        }
        self.call_handler(index, arrival);
    }

    /// Runs the handlers of the messages that waited for their headers.
    #[cold]
    pub(super) fn resume_handlers(&mut self, from: Endpoint) {
        while let Some(arrival) = self.0.engine.next_with_header(from) {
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
        let (source, length, worker) =
            (arrival.source(), arrival.completion().length, self.0.serial);
        let mut message = ActiveMessage {
            arrival: Some(arrival),
            source,
            length,
            worker,
        };
        self.call(|worker| handler(worker, &mut message));
        let slot = &mut self.0.handlers.slots[index];
        if slot.version == version {
            slot.handler = Some(handler);
        } else {
            self.call(|_| drop(handler));
        }
        // A stopped worker's engine is no longer the one that the message came to.
        if let Some(arrival) =
            (message.arrival).filter(|_| message.worker == worker && !self.is_halted())
        {
            self.0.engine.release_handled(arrival);
        }
    }
}
