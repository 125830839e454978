//! Tagged receives, probes and claimed messages.

use slotmap::Key;

use super::arrival::Arrival;
use super::delivery::Purpose;
use super::engine::{Engine, Waiter};
use super::inbound::completion;
use super::peer::{Endpoint, PeerId};
use super::requests::{Completion, Request, RequestId, State, unknown_request};
use crate::matching::{ANY_SOURCE, Label, Pattern};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::control::{Control, Method};
use crate::wire::frame::{BodyKind, MessageFrame};
use crate::{Error, ErrorKind, Result};

slotmap::new_key_type! {
    pub struct MessageId;
}

crate::handle::handle! {
    /// A message that the application has claimed or held. It stays, and counts against its
    /// sender's window, until it is received or released.
    Message(MessageId)
}

/// Which tagged messages a receive or probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    tag: u64,
    mask: u64,
    source: Option<Endpoint>,
    channel: u16,
}

impl Filter {
    /// Any tag from anyone, on channel 0.
    pub const ANY: Self = Self::tag(0).mask(0);

    /// Exactly this tag from anyone, on channel 0.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self {
            tag,
            mask: u64::MAX,
            source: None,
            channel: 0,
        }
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[inline]
    #[must_use]
    pub const fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// Accepts only this peer's messages. Such a receive fails when the peer does.
    #[inline]
    #[must_use]
    pub const fn source(self, source: Endpoint) -> Self {
        Self {
            source: Some(source),
            ..self
        }
    }

    /// Looks at another channel. See [`SendOptions::channel`](crate::SendOptions::channel).
    #[inline]
    #[must_use]
    pub const fn channel(self, channel: u16) -> Self {
        Self { channel, ..self }
    }

    /// The same filter, moved field by field, so that the original can stay in registers.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        Self {
            tag: self.tag,
            mask: self.mask,
            source: self.source,
            channel: self.channel,
        }
    }

    #[inline(always)]
    pub(crate) fn pattern(&self) -> Pattern {
        let source = self.source.map_or(ANY_SOURCE, Endpoint::to_raw);
        Pattern {
            label: Label {
                tag: self.tag,
                source,
                channel: self.channel,
            },
            mask: self.mask,
        }
    }
}

#[inline(always)]
pub(super) fn label(peer: PeerId, frame: &MessageFrame<'_>) -> Label {
    Label {
        tag: frame.envelope.word,
        source: peer.data().as_ffi(),
        channel: frame.envelope.channel,
    }
}

/// Whether a payload can simply be copied into `buffer` now.
#[inline(always)]
pub(super) fn fits_plainly(frame: &MessageFrame<'_>, buffer: &Buffer) -> bool {
    frame.kind == BodyKind::Eager
        && frame.envelope.ticket.is_none()
        && buffer.is_plain()
        && frame.body.len() <= buffer.length
}

impl Engine {
    #[inline(always)]
    fn complete_plainly(
        &mut self,
        request: RequestId,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> bool {
        let slot = &mut self.requests.slots[request];
        let State::Posted { buffer, .. } = &slot.state else {
            return false;
        };
        if !fits_plainly(frame, buffer) {
            return false;
        }
        let length = frame.body.len();
        // SAFETY: a posted buffer is valid, and this one is host memory with enough room. Being
        // plain, it needs no drop.
        unsafe {
            copy_bytes(frame.body.as_ptr(), buffer.address as *mut u8, length);
            std::ptr::write(
                &mut slot.state,
                State::Done(Ok(completion(peer, &frame.envelope, length))),
            );
        }
        if !slot.is_polled() {
            self.requests.hand_over_done(request);
        }
        self.consumed(peer, frame.header.len(), length);
        true
    }

    /// Runs in a callback.
    #[inline(always)]
    pub(super) fn tagged_arrived(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        // Checked first, so that one peer's bad frame cannot cost a receive from any source.
        let length = self.checked_length(peer, frame)?;
        let request = self.posted.take(&label(peer, frame));
        self.frame_matched(request, peer, frame, length);
        Ok(())
    }

    /// Gives a checked frame to the receive that was taken for it, or keeps it as unexpected.
    #[inline(always)]
    pub(super) fn frame_matched(
        &mut self,
        request: Option<RequestId>,
        peer: PeerId,
        frame: &MessageFrame<'_>,
        length: usize,
    ) {
        if request.is_some_and(|request| self.complete_plainly(request, peer, frame)) {
            return;
        }
        self.keep_or_deliver(request, peer, frame, length);
    }

    #[inline(never)]
    fn keep_or_deliver(
        &mut self,
        request: Option<RequestId>,
        peer: PeerId,
        frame: &MessageFrame<'_>,
        length: usize,
    ) {
        if request.is_some_and(|request| self.fetch_into_posted(request, peer, frame)) {
            return;
        }
        let arrival = self.keep_checked(peer, frame, length);
        let Some(request) = request else {
            return self.keep_unexpected(label(peer, frame), arrival);
        };
        let State::Posted { buffer, .. } =
            std::mem::replace(&mut self.requests.slots[request].state, State::Running)
        else {
            unreachable!("only posted receives are in the matcher")
        };

        // SAFETY: a posted buffer is valid until its request completes.
        unsafe { self.deliver(arrival, buffer, Purpose::Receive(request), None) };
    }

    /// Safe in a callback.
    #[inline(always)]
    pub(super) fn keep_unexpected(&mut self, label: Label, mut arrival: Arrival) {
        if arrival.envelope.ends_on_arrival
            && let Some(ticket) = arrival.take_ticket()
        {
            let result = Ok(Method::Eager);
            self.queue_control(
                arrival.peer,
                Control::Finish { ticket, result },
                Waiter::Nobody,
            );
        }
        self.tally.unexpected.add(1);
        self.unexpected.push(label, arrival);
    }

    /// Posts a receive into a located buffer.
    ///
    /// # Safety
    /// The buffer stays valid, and is not otherwise used, until the request completes.
    #[inline(always)]
    pub unsafe fn receive(&mut self, filter: &Filter, buffer: Buffer) -> Result<Request> {
        if self.is_at_request_limit() {
            self.admit_receive(filter)?;
        }
        if let Some(source) = filter.source {
            self.watch(source)?;
        }
        let pattern = filter.pattern();
        if !self.unexpected.is_empty()
            && let Some(arrival) = self.unexpected.take(&pattern)
        {
            // SAFETY: the caller's promise.
            return Ok(unsafe { self.receive_arrival(arrival, buffer) });
        }
        self.check_source(filter)?;
        let source = filter.source.map(|source| source.0);
        let request = self.requests.start(State::Posted { buffer, source });
        self.posted.insert(pattern, request);
        if self.offload.is_on {
            self.mirror_posted(pattern, request);
        }
        Ok(Request(request))
    }

    /// One whose message has come frees more memory than it takes.
    #[cold]
    fn admit_receive(&mut self, filter: &Filter) -> Result<()> {
        match self.check_request_limit() {
            Err(error)
                if error.kind() == ErrorKind::NoMemory
                    && self.unexpected.peek(&filter.pattern()).is_some() =>
            {
                Ok(())
            }
            result => result,
        }
    }

    /// Fails if the filter names a peer from which nothing more can come.
    #[inline(always)]
    fn check_source(&self, filter: &Filter) -> Result<()> {
        let silence = filter
            .source
            .and_then(|source| self.peers[source.0].silence());
        silence.map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// # Safety
    /// As for `receive`.
    #[inline(never)]
    pub unsafe fn receive_arrival(&mut self, arrival: Arrival, buffer: Buffer) -> Request {
        let frame = arrival.frame();
        let request = if fits_plainly(&frame, &buffer) {
            // SAFETY: the caller's promise; the buffer is host memory with enough room.
            unsafe {
                copy_bytes(
                    frame.body.as_ptr(),
                    buffer.address as *mut u8,
                    frame.body.len(),
                )
            };
            let request = self.requests.start(State::Done(Ok(arrival.completion())));
            self.discard(arrival);
            request
        } else {
            let request = self.requests.start(State::Running);
            // SAFETY: the caller's promise.
            unsafe {
                if self.fetch(request, arrival.peer, &frame, &buffer) {
                    self.discard(arrival);
                } else {
                    self.deliver(arrival, buffer, Purpose::Receive(request), None);
                }
            }
            request
        };
        self.run_due_tasks();
        Request(request)
    }

    #[inline(always)]
    fn run_due_tasks(&mut self) {
        if !self.tasks.is_empty() || !self.unflushed.is_empty() {
            self.run_tasks();
        }
    }

    pub fn probe(&mut self, filter: &Filter) -> Result<Option<Completion>> {
        filter.source.map_or(Ok(()), |source| self.watch(source))?;
        match self.unexpected.peek(&filter.pattern()) {
            Some(arrival) => Ok(Some(arrival.completion())),
            None => self.check_source(filter).map(|()| None),
        }
    }

    pub fn claim(&mut self, filter: &Filter) -> Result<Option<(Message, Completion)>> {
        let Some(completion) = self.probe(filter)? else {
            return Ok(None);
        };
        Ok(self
            .unexpected
            .take(&filter.pattern())
            .map(|arrival| (self.hold(arrival), completion)))
    }

    pub fn hold(&mut self, arrival: Arrival) -> Message {
        let arrival = self.without_fetched_header(arrival);
        Message(self.claimed.insert(arrival))
    }

    pub fn held(&self, message: Message) -> Result<&Arrival> {
        self.claimed.get(message.0).ok_or_else(unknown_message)
    }

    pub fn unhold(&mut self, message: Message) -> Result<Arrival> {
        self.claimed.remove(message.0).ok_or_else(unknown_message)
    }

    /// Drops a message, and lets its send complete.
    #[inline(always)]
    pub fn release(&mut self, arrival: Arrival) {
        if arrival.envelope.ticket.is_none() {
            self.discard(arrival);
        } else {
            // SAFETY: the buffer is empty.
            unsafe {
                self.deliver(
                    arrival,
                    Buffer::new(std::ptr::null(), 0),
                    Purpose::Release,
                    None,
                )
            };
        }
        self.run_due_tasks();
    }

    /// Whether the request will complete as cancelled. Otherwise it takes its normal course.
    pub fn cancel(&mut self, request: Request) -> Result<bool> {
        let cause = || Error::new(ErrorKind::Cancelled, "the receive was cancelled");
        if let Some(cancelled) = self.cancel_mirror(request.0, cause) {
            self.run_due_tasks();
            return Ok(cancelled);
        }
        let cancelled = match self.requests.slots.get(request.0).map(|slot| &slot.state) {
            Some(State::Posted { .. }) => {
                self.posted.remove(request.0);
                self.requests.complete(request.0, Err(cause()));
                true
            }
            Some(&State::Sending(send)) => self.cancel_send(send),
            None if !request.is_immediate() => return Err(unknown_request()),
            _ => false,
        };
        self.run_due_tasks();
        Ok(cancelled)
    }
}

#[cold]
fn unknown_message() -> Error {
    Error::invalid("the message is not valid: it was already received or released")
}
