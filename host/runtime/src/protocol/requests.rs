//! Requests. Each completes exactly once, and its result is handed over exactly once.

use std::collections::VecDeque;

use slotmap::{Key, KeyData};

use super::peer::{Endpoint, PeerId};
use super::send::SendId;
use super::slots::Slots;
use crate::matching::Numbered;
use crate::memory::buffer::Buffer;
use crate::{Error, Result};

/// One word, unlike the usual key, so that a request is stored and loaded in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

impl From<KeyData> for RequestId {
    #[inline(always)]
    fn from(key: KeyData) -> Self {
        Self(key.as_ffi())
    }
}

impl Numbered for RequestId {
    /// Its slot, which is the low half of a key.
    #[inline(always)]
    fn number(self) -> usize {
        self.0 as u32 as usize
    }
}

impl Default for RequestId {
    #[inline(always)]
    fn default() -> Self {
        KeyData::default().into()
    }
}

// SAFETY: `from_ffi` gives back exactly the key that `as_ffi` was given, so every method acts as
// it would on that key.
unsafe impl Key for RequestId {
    #[inline(always)]
    fn data(&self) -> KeyData {
        KeyData::from_ffi(self.0)
    }
}

crate::handle::handle! {
    /// An operation whose result has not been taken yet.
    Request(RequestId)
}

impl Request {
    /// What an operation returns when it succeeded at once.
    #[inline(always)]
    pub fn done() -> Self {
        Self(RequestId::null())
    }

    /// Whether the operation succeeded within its call. Such a request holds nothing, so it may be
    /// ignored; it may also be treated like any other.
    #[inline(always)]
    pub fn is_immediate(self) -> bool {
        self == Self::done()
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

impl Completion {
    /// A copy that is made field by field: see `direct` for why.
    #[inline(always)]
    fn rebuilt(&self) -> Self {
        Self {
            length: self.length,
            tag: self.tag,
            source: self.source,
            immediate: self.immediate,
            value: self.value,
        }
    }
}

pub enum State {
    /// A receive that waits in the matcher.
    Posted {
        buffer: Buffer,
        source: Option<PeerId>,
    },
    /// A get, or without a buffer an atomic, that waits for its peer's answer. If the buffer names a
    /// handle, it is a user of that region.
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

#[derive(Default)]
pub struct Requests {
    pub slots: Slots,
    pub queue: VecDeque<(u64, Result<Completion>)>,
    pub callbacks: VecDeque<(usize, Result<Completion>)>,
}

impl Requests {
    #[inline(always)]
    pub fn start(&mut self, state: State) -> RequestId {
        self.slots.insert(state)
    }

    pub fn complete(&mut self, id: RequestId, result: Result<Completion>) {
        let slot = &mut self.slots[id];
        debug_assert!(
            !matches!(slot.state, State::Done(_)),
            "a request completed twice"
        );
        slot.state = State::Done(result);
        if !slot.is_polled() {
            self.hand_over_done(id);
        }
    }

    /// `complete`, for a success of a running request. It is written in place.
    #[inline(always)]
    pub fn succeed(&mut self, id: RequestId, done: &Completion) {
        let slot = &mut self.slots[id];
        debug_assert!(matches!(slot.state, State::Running | State::Sending(_)));
        let done = State::Done(Ok(done.rebuilt()));
        std::mem::forget(std::mem::replace(&mut slot.state, done));
        if !slot.is_polled() {
            self.hand_over_done(id);
        }
    }

    /// Frees a request that is done, and sends its result where it was promised.
    #[inline(never)]
    pub fn hand_over_done(&mut self, id: RequestId) {
        let notify = self.slots[id].notify;
        if let Notify::Queue(context) = notify {
            // Field by field, and so without waiting for stores: see `direct`.
            self.slots[id].notify = Notify::Poll;
            if let Some(done) = self.take_success(Request(id)) {
                return self.queue.push_back((context, Ok(done)));
            }
        }
        if let Some(State::Done(result)) = self.slots.remove(id) {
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

    pub fn is_posted(&self, id: RequestId) -> bool {
        self.slots
            .get(id)
            .is_some_and(|slot| matches!(slot.state, State::Posted { .. }))
    }

    /// Whether the operation may still touch its buffer.
    #[inline(always)]
    pub fn is_pending(&self, request: Request) -> bool {
        self.slots
            .get(request.0)
            .is_some_and(|slot| !matches!(slot.state, State::Done(_)))
    }

    /// Frees a request that has succeeded, and returns what it yields.
    #[inline(always)]
    pub fn take_success(&mut self, request: Request) -> Option<Completion> {
        // A success needs no drop, and is not moved out.
        self.slots.remove_if(request.0, |slot| match &slot.state {
            State::Done(Ok(done)) => Some(done.rebuilt()),
            _ => None,
        })
    }

    /// Takes the result and frees the request, unless it is pending.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Result<Completion>> {
        if let Some(done) = self.take_success(request) {
            Some(Ok(done))
        } else if request.is_immediate() {
            Some(Ok(Completion::default()))
        } else {
            (!self.is_pending(request)).then(|| Err(self.take_error(request)))
        }
    }

    /// Leaves a request that has succeeded as it is, and frees one that has failed.
    #[inline(always)]
    pub fn check_success(&mut self, request: Request) -> Result<()> {
        match self.slots.get(request.0).map(|slot| &slot.state) {
            Some(State::Done(Ok(_))) => Ok(()),
            _ => Err(self.take_error(request)),
        }
    }

    #[cold]
    fn take_error(&mut self, request: Request) -> Error {
        match self.slots.remove(request.0) {
            Some(State::Done(Err(error))) => error,
            _ => unknown_request(),
        }
    }

    /// Sends the result elsewhere, now or when there is one.
    #[inline]
    pub fn redirect(&mut self, request: Request, notify: Notify) -> Result<()> {
        match self.slots.get_mut(request.0) {
            Some(slot) if matches!(slot.state, State::Done(_)) => {}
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
