//! Requests. Each completes exactly once, and its result is handed over exactly once.

use std::collections::VecDeque;

use slotmap::{Key, SlotMap};

use super::peer::{Endpoint, PeerId};
use super::send::SendId;
use crate::matching::Ticket;
use crate::memory::buffer::Buffer;
use crate::{Error, Result};

slotmap::new_key_type! {
    pub struct RequestId;
}

crate::handle::handle! {
    /// An operation whose result has not been taken yet.
    Request(RequestId)
}

impl Request {
    /// What an operation returns when it succeeded at once.
    #[inline(always)]
    pub(crate) fn done() -> Self {
        Self(RequestId::null())
    }

    /// Whether the operation succeeded within its call. Such a request holds nothing, so it may be
    /// ignored; it may also be treated like any other.
    #[inline(always)]
    pub fn is_immediate(self) -> bool {
        self.0.is_null()
    }
}

/// What a request yields. A field that does not apply to the operation is zero or `None`; those of
/// sends, puts and flushes all are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The length of the message as it was sent.
    pub length: usize,
    /// The message's whole tag.
    pub tag: u64,
    /// Who sent it.
    pub source: Option<Endpoint>,
    /// The immediate data that it carried.
    pub immediate: Option<u64>,
    /// The old value of an atomic that fetches.
    pub value: u64,
}

pub enum State {
    /// A receive that waits in the matcher.
    Posted {
        buffer: Buffer,
        ticket: Ticket,
        source: Option<PeerId>,
    },
    /// A get, or without a buffer an atomic, that waits for its peer's answer.
    Asked {
        peer: PeerId,
        buffer: Option<Buffer>,
    },
    Sending(SendId),
    /// Something else will complete it.
    Running,
    Done(Result<Completion>),
}

/// Where a result goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Notify {
    /// It stays in the request until that is tested.
    Poll,
    Nobody,
    /// To the completion queue, with the application's number.
    Queue(u64),
    /// To the worker's callback with this index.
    Callback(usize),
}

pub struct Slot {
    pub state: State,
    notify: Notify,
}

#[derive(Default)]
pub struct Requests {
    pub slots: SlotMap<RequestId, Slot>,
    pub queue: VecDeque<(u64, Result<Completion>)>,
    pub callbacks: VecDeque<(usize, Result<Completion>)>,
}

impl Slot {
    #[inline(always)]
    pub fn new(state: State) -> Self {
        Self {
            state,
            notify: Notify::Poll,
        }
    }
}

impl Requests {
    #[inline(always)]
    pub fn start(&mut self, state: State) -> RequestId {
        self.slots.insert(Slot::new(state))
    }

    #[inline(always)]
    pub fn complete(&mut self, id: RequestId, result: Result<Completion>) {
        let slot = &mut self.slots[id];
        debug_assert!(
            !matches!(slot.state, State::Done(_)),
            "a request completed twice"
        );
        if slot.notify == Notify::Poll {
            slot.state = State::Done(result);
        } else {
            let notify = slot.notify;
            self.slots.remove(id);
            self.hand_over(notify, result);
        }
    }

    /// Completes an operation that yields nothing.
    pub fn end(&mut self, id: RequestId, result: Result<()>) {
        self.complete(id, result.map(|()| Completion::default()));
    }

    fn hand_over(&mut self, notify: Notify, result: Result<Completion>) {
        match notify {
            Notify::Poll | Notify::Nobody => {}
            Notify::Queue(context) => self.queue.push_back((context, result)),
            Notify::Callback(index) => self.callbacks.push_back((index, result)),
        }
    }

    /// Whether the operation may still touch its buffer.
    #[inline(always)]
    pub fn is_pending(&self, request: Request) -> bool {
        self.slots
            .get(request.0)
            .is_some_and(|slot| !matches!(slot.state, State::Done(_)))
    }

    /// Takes the result and frees the request, unless it is pending.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Result<Completion>> {
        if request.is_immediate() {
            return Some(Ok(Completion::default()));
        }
        if self.is_pending(request) {
            return None;
        }
        Some(match self.slots.remove(request.0) {
            Some(Slot {
                state: State::Done(result),
                ..
            }) => result,
            _ => Err(unknown_request()),
        })
    }

    /// Sends the result elsewhere, now or when there is one.
    #[inline]
    pub fn redirect(&mut self, request: Request, notify: Notify) -> Result<()> {
        match self.slots.get_mut(request.0) {
            Some(Slot {
                state: State::Done(_),
                ..
            }) => {}
            Some(slot) if slot.notify == Notify::Poll => {
                slot.notify = notify;
                return Ok(());
            }
            None if request.is_immediate() => {}
            _ => return Err(unknown_request()),
        }
        if let Some(result) = self.take(request) {
            self.hand_over(notify, result);
        }
        Ok(())
    }
}

#[cold]
pub fn unknown_request() -> Error {
    Error::invalid("the request is not valid: its result was already taken or promised elsewhere")
}
