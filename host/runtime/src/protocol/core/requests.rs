//! The pool of requests. Each completes exactly once, and its result is handed over exactly once.
//!
//! A request is one slot, which holds its buffer or its result, and where that is to go. So neither a
//! completion nor its hand-over allocates. An id is a slot's index below an odd version. The slot
//! keeps it inverted while the application cannot name the request, so one comparison tells a stale id.

use std::mem;
use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::time::Duration;

use super::{Endpoint, PeerId};
use crate::callback::Callback;
use crate::memory::buffer::Buffer;
use crate::protocol::outbox::QueuedId;
use crate::protocol::rma::TransferId;
use crate::{Error, Result};

const VERSION: u64 = 1 << 32;
const TICK: Duration = Duration::from_millis(10);
const NO_SLOT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(NonZeroU64);

impl RequestId {
    #[inline]
    pub fn from_raw(raw: u64) -> Self {
        NonZeroU64::new(raw).map_or(Self::default(), Self)
    }

    #[inline]
    pub fn to_raw(self) -> u64 {
        self.0.get()
    }
}

impl Default for RequestId {
    /// No slot has it.
    #[inline]
    fn default() -> Self {
        Self(NonZeroU64::MIN)
    }
}

impl crate::matching::Numbered for RequestId {
    #[inline]
    fn number(self) -> usize {
        self.to_raw() as u32 as usize
    }
}

crate::handle::handle! {
    /// An operation whose result has not been taken yet.
    ///
    /// It means something only to the worker that made it.
    Request(RequestId), from_raw: |raw| Some(RequestId(raw))
}

impl Request {
    /// What an operation returns when it succeeded at once. Its number is 1.
    #[inline]
    pub fn done() -> Self {
        Self(RequestId::default())
    }

    /// Whether the operation succeeded within its call. Such a request holds nothing, so it may be
    /// ignored; it may also be treated like any other.
    #[inline]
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
    /// That of an atomic that fetches.
    #[inline]
    pub(crate) fn of_value(value: u64) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }

    /// Field by field. A copy in wider loads than the stores that have just written it would wait for
    /// every earlier store, which includes the last message's cache miss in the peer's ring.
    #[inline(always)]
    fn rebuilt(&self) -> Self {
        Self {
            length: self.length,
            tag: self.tag,
            source: self.source,
            // A plain copy hides from the compiler that this tag cannot be the enclosing `Result`'s.
            immediate: self.immediate.as_ref().copied(),
            value: self.value,
        }
    }
}

/// What a pending request waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// A receive that waits in the matcher, and whether it names its source.
    Posted { is_named: bool },
    /// A get, or without a transfer an atomic, that waits for its peer's answer.
    Asked(PeerId, Option<TransferId>),
    /// A send that is in the outbox, or was.
    Queued(QueuedId),
    /// Something else will complete it.
    Running,
}

/// Where a result goes.
pub enum Action {
    /// It stays in the request until that is tested.
    Poll,
    Discard,
    /// To the completion queue, with the application's number.
    Queue(u64),
    Call(Callback),
}

impl Action {
    #[inline(always)]
    fn rebuilt(self) -> Self {
        match self {
            Self::Poll => Self::Poll,
            Self::Discard => Self::Discard,
            Self::Queue(context) => Self::Queue(context),
            Self::Call(callback) => Self::Call(callback),
        }
    }
}

pub struct Pending {
    pub stage: Stage,
    /// Of a posted receive, or of a get that waits for its answer.
    pub buffer: Buffer,
}

enum State {
    Pending(Pending),
    Succeeded(Completion),
    Failed(Error),
}

/// A free one is polled and has succeeded, so it owns nothing.
pub struct Slot {
    id: u64,
    /// In the free list, or in a list of those that are due.
    next: u32,
    state: State,
    action: Action,
}

// A long queue of receives costs by the pages and cache lines that it takes.
const _: () = assert!(size_of::<Slot>() <= 128);

impl Slot {
    /// For one whose state owns nothing.
    #[inline(always)]
    fn set_state(&mut self, state: State) {
        debug_assert!(match &self.state {
            State::Pending(pending) => pending.buffer.is_plain(),
            State::Succeeded(_) => true,
            State::Failed(_) => false,
        });
        mem::forget(mem::replace(&mut self.state, state));
    }

    /// For one that is polled.
    #[inline(always)]
    pub fn set_action(&mut self, action: Action) {
        if !matches!(action, Action::Poll) {
            // The old one owns nothing.
            mem::forget(mem::replace(&mut self.action, action));
        }
    }

    /// Lets `take` move the closure out of its callback.
    ///
    /// # Safety
    /// It is from `Requests::next_callback`, and this is called once.
    #[inline(always)]
    pub unsafe fn take_callback<F>(
        &mut self,
        take: impl FnOnce(&Callback) -> F,
    ) -> (F, Result<Completion>) {
        // SAFETY: the caller's promise.
        let closure = take(unsafe { self.callback() });
        mem::forget(mem::replace(&mut self.action, Action::Poll));
        let result = match &self.state {
            State::Succeeded(done) => Ok(Completion {
                // SAFETY: it is a field. Read by itself, it keeps its neighbours' loads apart; see `rebuilt`.
                tag: unsafe { (&raw const done.tag).read_volatile() },
                ..done.rebuilt()
            }),
            _ => Err(self.take_error()),
        };
        (closure, result)
    }

    /// # Safety
    /// Its action is a call.
    #[inline(always)]
    pub unsafe fn callback(&self) -> &Callback {
        match &self.action {
            Action::Call(callback) => callback,
            // SAFETY: the caller's promise.
            _ => unsafe { std::hint::unreachable_unchecked() },
        }
    }

    #[inline]
    fn is_done(&self) -> bool {
        !matches!(self.state, State::Pending(_))
    }

    #[inline(always)]
    fn take_result(&mut self) -> Result<Completion> {
        match &self.state {
            State::Succeeded(done) => Ok(done.rebuilt()),
            _ => Err(self.take_error()),
        }
    }

    #[inline]
    fn take_error(&mut self) -> Error {
        match mem::replace(&mut self.state, State::Succeeded(Completion::default())) {
            State::Failed(error) => error,
            _ => unreachable!("only a request that has ended is handed over"),
        }
    }
}

/// Slots whose results wait to be handed over, the oldest first.
#[derive(Default)]
struct Due {
    count: usize,
    /// These two mean nothing while it is empty.
    first: u32,
    last: u32,
}

impl Due {
    #[inline(always)]
    fn push(&mut self, slots: &mut [Slot], index: u32) {
        match self.count {
            0 => self.first = index,
            _ => slots[self.last as usize].next = index,
        }
        (self.last, self.count) = (index, self.count + 1);
    }

    /// Moves the oldest to the free list.
    #[inline(always)]
    fn pop<'a>(&mut self, slots: &'a mut [Slot], first_free: &mut u32) -> Option<&'a mut Slot> {
        self.count = self.count.checked_sub(1)?;
        let index = self.first;
        // SAFETY: `push` was given the index of one of these slots, and none is ever removed.
        let slot = unsafe { slots.get_unchecked_mut(index as usize) };
        self.first = mem::replace(&mut slot.next, mem::replace(first_free, index));
        Some(slot)
    }
}

/// The slot that the next request gets.
pub struct FreeSlot<'a> {
    slot: &'a mut Slot,
    first_free: &'a mut u32,
    named: &'a mut usize,
}

impl<'a> FreeSlot<'a> {
    #[inline(always)]
    pub fn start(self, stage: Stage, buffer: Buffer) -> (RequestId, &'a mut Slot) {
        self.fill(State::Pending(Pending { stage, buffer }))
    }

    #[inline(always)]
    fn fill(self, state: State) -> (RequestId, &'a mut Slot) {
        let slot = self.slot;
        let id = (!slot.id).wrapping_add(2 * VERSION);
        (*self.first_free, *self.named) = (slot.next, *self.named + 1);
        slot.id = id;
        slot.set_state(state);
        // SAFETY: a free slot's version is even, so it is now odd.
        (RequestId(unsafe { NonZeroU64::new_unchecked(id) }), slot)
    }

    /// Starts one that is polled, and has succeeded already.
    #[inline(always)]
    pub fn succeed(self, completion: Completion) -> (RequestId, &'a mut Slot) {
        self.fill(State::Succeeded(completion))
    }
}

pub struct Requests {
    slots: Vec<Slot>,
    /// By slot: the version that `note_ages` last saw in it, and since when, in `TICK`s that wrap.
    sightings: Vec<(u32, u32)>,
    first_free: u32,
    /// The slots that the application can name.
    named: usize,
    queued: Due,
    called: Due,
}

impl Default for Requests {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            sightings: Vec::new(),
            first_free: NO_SLOT,
            named: 0,
            queued: Due::default(),
            called: Due::default(),
        }
    }
}

impl Requests {
    /// How many are pending, or wait to be tested.
    #[inline]
    pub fn len(&self) -> usize {
        self.named
    }

    /// The most that there have been at once.
    pub fn peak(&self) -> usize {
        self.slots.len()
    }

    /// How many results wait in the completion queue or for their callbacks.
    #[inline]
    pub fn due_results(&self) -> usize {
        self.queued.count + self.called.count
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        self.queued.count > 0
    }

    #[inline]
    pub fn due_callbacks(&self) -> usize {
        self.called.count
    }

    #[inline]
    pub(in crate::protocol) fn start(&mut self, stage: Stage) -> RequestId {
        self.next_slot().start(stage, Buffer::none()).0
    }

    /// The request of an atomic that has fetched `value` within its call.
    #[inline(always)]
    pub(in crate::protocol) fn fetched(&mut self, value: u64) -> Request {
        Request(self.next_slot().succeed(Completion::of_value(value)).0)
    }

    #[inline(always)]
    pub(in crate::protocol) fn next_slot(&mut self) -> FreeSlot<'_> {
        while self.first_free as usize >= self.slots.len() {
            self.grow();
        }
        self.free_slot().expect("it has grown")
    }

    /// `None` if the pool would have to grow.
    #[inline(always)]
    pub(in crate::protocol) fn free_slot(&mut self) -> Option<FreeSlot<'_>> {
        Some(FreeSlot {
            slot: self.slots.get_mut(self.first_free as usize)?,
            first_free: &mut self.first_free,
            named: &mut self.named,
        })
    }

    #[cold]
    fn grow(&mut self) {
        self.first_free = self.slots.len() as u32;
        self.sightings.push((0, 0));
        self.slots.push(Slot {
            id: (!self.first_free).into(),
            next: NO_SLOT,
            state: State::Succeeded(Completion::default()),
            action: Action::Poll,
        });
    }

    #[inline]
    fn get_mut(&mut self, id: RequestId) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(id.to_raw() as u32 as usize)?;
        (slot.id == id.to_raw()).then_some(slot)
    }

    #[inline]
    fn state(&self, id: RequestId) -> Option<&State> {
        let slot = self.slots.get(id.to_raw() as u32 as usize)?;
        (slot.id == id.to_raw()).then_some(&slot.state)
    }

    /// For a request that has not completed.
    #[inline]
    pub(in crate::protocol) fn pending(&mut self, id: RequestId) -> &mut Pending {
        match self.get_mut(id).map(|slot| &mut slot.state) {
            Some(State::Pending(pending)) => pending,
            _ => unreachable!("the request has ended"),
        }
    }

    /// `None` unless it is pending.
    #[inline]
    pub(in crate::protocol) fn stage(&self, id: RequestId) -> Option<Stage> {
        match self.state(id)? {
            State::Pending(pending) => Some(pending.stage),
            _ => None,
        }
    }

    /// Whether it is pending, or waits to be tested.
    pub(in crate::protocol) fn is_known(&self, request: Request) -> bool {
        request.is_immediate() || self.state(request.0).is_some()
    }

    /// The buffer of a request that something else is now to complete.
    pub(in crate::protocol) fn take_buffer(&mut self, id: RequestId) -> Buffer {
        let pending = self.pending(id);
        pending.stage = Stage::Running;
        pending.buffer.take()
    }

    /// `complete`, if `result` has a success for its buffer, which must then be plain. If it has a callback,
    /// `is_called_at_once` gets its slot and the number of those that are due. With true, the slot is freed
    /// as by `next_callback`.
    #[inline(always)]
    pub(in crate::protocol) fn succeed_if(
        &mut self,
        id: RequestId,
        result: impl FnOnce(&Buffer) -> Option<Completion>,
        is_called_at_once: impl FnOnce(NonNull<Slot>, usize) -> bool,
    ) -> bool {
        self.hand_over_if(
            id,
            #[inline(always)]
            |slot| {
                let State::Pending(pending) = &slot.state else {
                    unreachable!("a request completes once");
                };
                let Some(completion) = result(&pending.buffer) else {
                    return false;
                };
                slot.set_state(State::Succeeded(completion));
                true
            },
            is_called_at_once,
        )
    }

    pub(in crate::protocol) fn complete(&mut self, id: RequestId, result: Result<Completion>) {
        self.conclude(id, || result.map_or_else(State::Failed, State::Succeeded));
    }

    #[inline]
    pub(in crate::protocol) fn succeed(&mut self, id: RequestId, completion: Completion) {
        self.conclude(id, || State::Succeeded(completion));
    }

    /// The state is made in its place, which saves its copies.
    #[inline(always)]
    fn conclude(&mut self, id: RequestId, state: impl FnOnce() -> State) {
        let slot = self.get_mut(id).filter(|slot| !slot.is_done());
        let slot = slot.expect("a request completes once");
        // All that the old state owns.
        if let State::Pending(pending) = &mut slot.state {
            pending.buffer.detail = None;
        }
        slot.set_state(state());
        if !matches!(slot.action, Action::Poll) {
            self.hand_over_any(id);
        }
    }

    /// Completes an operation that yields nothing.
    #[inline]
    pub(in crate::protocol) fn end(&mut self, id: RequestId, result: Result<()>) {
        match result {
            Ok(()) => self.succeed(id, Completion::default()),
            Err(error) => self.complete(id, Err(error)),
        }
    }

    /// Does what the action of a request that has succeeded says.
    #[inline(always)]
    pub(in crate::protocol) fn hand_over(&mut self, id: RequestId) {
        self.hand_over_if(id, |_| true, |_, _| false);
    }

    /// The same if `end` ends it, with one look-up for both.
    #[inline(always)]
    fn hand_over_if(
        &mut self,
        id: RequestId,
        end: impl FnOnce(&mut Slot) -> bool,
        is_called_at_once: impl FnOnce(NonNull<Slot>, usize) -> bool,
    ) -> bool {
        let index = id.to_raw() as u32;
        let slot = &mut self.slots[index as usize];
        debug_assert_eq!(slot.id, id.to_raw(), "the request has ended");
        if !end(slot) {
            return false;
        }
        if matches!(slot.action, Action::Poll) {
            return true;
        }
        slot.id = !slot.id;
        self.named -= 1;
        match slot.action {
            Action::Call(_) => {
                slot.next = self.first_free;
                match is_called_at_once(slot.into(), self.called.count) {
                    true => self.first_free = index,
                    false => self.called.push(&mut self.slots, index),
                }
            }
            Action::Queue(_) => self.queued.push(&mut self.slots, index),
            _ => {
                // It owns nothing.
                mem::forget(mem::replace(&mut slot.action, Action::Poll));
                slot.next = mem::replace(&mut self.first_free, index);
            }
        }
        true
    }

    /// The oldest result in the completion queue.
    #[inline(always)]
    pub fn next_queued(&mut self) -> Option<(u64, Result<Completion>)> {
        let slot = self.queued.pop(&mut self.slots, &mut self.first_free)?;
        let Action::Queue(context) = slot.action else {
            // SAFETY: its action put it in the list, and no id has named it since.
            unsafe { std::hint::unreachable_unchecked() }
        };
        // It owns nothing.
        mem::forget(mem::replace(&mut slot.action, Action::Poll));
        Some((context, slot.take_result()))
    }

    /// Frees the slot of the oldest callback that is due. The callback must be run at once.
    #[inline(always)]
    pub fn next_callback(&mut self) -> Option<NonNull<Slot>> {
        (self.called.pop(&mut self.slots, &mut self.first_free)).map(NonNull::from)
    }

    /// Whether the operation may still touch its buffer.
    #[inline]
    pub fn is_pending(&self, request: Request) -> bool {
        matches!(self.state(request.0), Some(State::Pending(_)))
    }

    /// Takes the result and frees the request, unless it is pending.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Result<Completion>> {
        let raw = request.to_raw();
        let slot = self.slots.get_mut(raw as u32 as usize);
        let Some(slot) = slot.filter(|slot| slot.id == raw) else {
            let result = request.is_immediate().then(Completion::default);
            return Some(result.ok_or_else(unknown_request));
        };
        let mut free = |slot: &mut Slot| {
            (slot.id, self.named) = (!raw, self.named - 1);
            slot.next = mem::replace(&mut self.first_free, raw as u32);
        };
        // Apart, so that a success is tested for only once.
        if let State::Succeeded(done) = &slot.state {
            let result = Ok(done.rebuilt());
            free(slot);
            return Some(result);
        }
        slot.is_done().then(|| {
            free(slot);
            Err(slot.take_error())
        })
    }

    /// The request, or the immediate one if it has succeeded already and yields nothing.
    #[inline]
    pub(in crate::protocol) fn unless_done(&mut self, id: RequestId) -> Request {
        if !matches!(self.state(id), Some(State::Succeeded(_))) {
            return Request(id);
        }
        self.take(Request(id));
        Request::done()
    }

    /// Sends the result elsewhere, now or when there is one.
    #[inline(always)]
    pub fn redirect(&mut self, request: Request, action: Action) -> Result<()> {
        match self.get_mut(request.0) {
            Some(slot) if matches!(slot.action, Action::Poll) => {
                slot.set_action(action);
                if slot.is_done() {
                    self.hand_over_any(request.0);
                }
                Ok(())
            }
            // Field by field, so that the action need not be in memory until here.
            _ => self.redirect_immediate(request, action.rebuilt()),
        }
    }

    /// `hand_over`, for one that may have failed.
    #[inline(never)]
    fn hand_over_any(&mut self, id: RequestId) {
        let slot = &mut self.slots[id.to_raw() as u32 as usize];
        if matches!(slot.action, Action::Discard) {
            slot.state = State::Succeeded(Completion::default());
        }
        self.hand_over(id);
    }

    #[inline(never)]
    fn redirect_immediate(&mut self, request: Request, action: Action) -> Result<()> {
        if !request.is_immediate() {
            return Err(unknown_request());
        }
        let (id, slot) = self.next_slot().succeed(Completion::default());
        slot.action = action;
        self.hand_over_any(id);
        Ok(())
    }

    /// Notes the requests that are new since the last call. So no operation has to read a clock.
    pub fn note_ages(&mut self, now: Duration) {
        if self.named == 0 {
            return;
        }
        let now = ticks(now);
        for (slot, sighting) in self.slots.iter().zip(&mut self.sightings) {
            let version = (slot.id / VERSION) as u32;
            if sighting.0 != version {
                *sighting = (version, now);
            }
        }
    }

    /// How long ago `note_ages` first saw it.
    pub(in crate::protocol) fn age(&self, id: RequestId, now: Duration) -> Duration {
        let (index, version) = (id.to_raw() as u32, (id.to_raw() / VERSION) as u32);
        let sighting = (self.sightings.get(index as usize)).filter(|seen| seen.0 == version);
        TICK * sighting.map_or(0, |seen| ticks(now).wrapping_sub(seen.1))
    }

    pub(in crate::protocol) fn pending_count(&self) -> usize {
        self.slots.iter().filter(|slot| !slot.is_done()).count()
    }

    /// The buffer of a posted receive.
    pub(in crate::protocol) fn buffer(&self, id: RequestId) -> Option<&Buffer> {
        match self.state(id)? {
            State::Pending(pending) => Some(&pending.buffer),
            _ => None,
        }
    }

    /// The atomics that wait for a peer's answer.
    pub(in crate::protocol) fn asked_atomics(&self) -> impl Iterator<Item = (RequestId, PeerId)> {
        self.slots.iter().filter_map(|slot| match slot.state {
            State::Pending(Pending {
                stage: Stage::Asked(peer, None),
                ..
            }) => Some((RequestId::from_raw(slot.id), peer)),
            _ => None,
        })
    }

    /// Fails every request that is pending.
    pub(in crate::protocol) fn fail_all(&mut self, cause: &Error) {
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            if !slot.is_done() {
                self.complete(RequestId::from_raw(slot.id), Err(cause.clone()));
            }
        }
    }
}

fn ticks(time: Duration) -> u32 {
    (time.as_millis() as u64 / TICK.as_millis() as u64) as u32
}

#[cold]
pub fn unknown_request() -> Error {
    Error::invalid("the request is not valid: its result was already taken or promised elsewhere")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_answers_only_to_its_new_id() {
        let mut requests = Requests::default();
        let [old, kept] = [(); 2].map(|()| Request(requests.start(Stage::Running)));
        requests.redirect(old, Action::Queue(7)).unwrap();
        requests.end(old.0, Ok(()));
        assert!(requests.take(old).unwrap().is_err(), "it is promised");
        assert_eq!(requests.next_queued().unwrap().0, 7);
        let new = Request(requests.start(Stage::Running));
        assert_eq!(
            (new.to_raw() as u32, requests.len()),
            (old.to_raw() as u32, 2)
        );
        assert!(!requests.is_pending(old) && requests.is_pending(new) && requests.is_pending(kept));
        requests.end(new.0, Ok(()));
        assert!(requests.next_queued().is_none() && requests.take(new).unwrap().is_ok());
    }
}
