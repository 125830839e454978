//! Tagged messages. Those from one sender match in the order sent, whatever their sizes and kinds.

use super::worker::Worker;
use crate::Result;
use crate::callback::Callback;
use crate::memory::buffer::Buffer;
use crate::protocol::{Action, Completion, Endpoint, Filter, Message, Request};
use crate::wire::frame::{Class, Envelope};

/// What a tagged send may have besides its tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendOptions {
    until: Until,
    immediate: Option<u64>,
    channel: u16,
}

/// What a send's completion waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Until {
    #[default]
    Sent,
    Arrived,
    Matched,
}

impl SendOptions {
    /// An ordinary send on channel 0.
    #[inline]
    pub const fn new() -> Self {
        Self {
            until: Until::Sent,
            immediate: None,
            channel: 0,
        }
    }

    /// Completes only after a receive has matched it.
    #[inline]
    #[must_use]
    pub const fn synchronous(self) -> Self {
        Self {
            until: Until::Matched,
            ..self
        }
    }

    /// Completes only after the peer's worker has confirmed that it has the payload: in the buffer of
    /// its receive if that was posted, or else as an unexpected message. A message that is too long
    /// to be eager waits for its receive, as it always does. It adds nothing to a synchronous send.
    #[inline]
    #[must_use]
    pub const fn confirm(self) -> Self {
        match self.until {
            Until::Matched => self,
            _ => Self {
                until: Until::Arrived,
                ..self
            },
        }
    }

    /// Carries 64 bits that are not matched, and that the receiver finds in its completion.
    #[inline]
    #[must_use]
    pub const fn immediate(self, data: u64) -> Self {
        Self {
            immediate: Some(data),
            ..self
        }
    }

    /// Uses another space of tags, which no receive on a different channel can match, not even a
    /// wildcard. Channels from 0xff00 up are Memlane's own.
    #[inline]
    #[must_use]
    pub const fn channel(self, channel: u16) -> Self {
        Self { channel, ..self }
    }

    #[inline]
    fn envelope(self, tag: u64) -> Envelope {
        let envelope = Envelope::new(Class::Tagged, self.channel, tag, self.immediate);
        match self.until {
            Until::Sent => envelope,
            until => envelope.with_fin(until == Until::Arrived),
        }
    }
}

impl Worker {
    /// Starts a send. When it completes, the buffer may be reused, and the message will arrive
    /// without any further call on this side.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the request completes or the worker is dropped.
    /// Its hint and its stream, if it has them, are true.
    #[inline(always)]
    pub unsafe fn post_send(
        &mut self,
        to: Endpoint,
        tag: u64,
        buffer: Buffer,
        options: SendOptions,
    ) -> Result<Request> {
        let engine = &mut self.0.engine;
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = engine.core_mut().locate(buffer)?;
            engine.send(to, options.envelope(tag), &[], buffer)
        }
    }

    /// Sends a message only if that can be done within the call, and says whether it was. Otherwise
    /// nothing has happened, and only [`post_send`](Self::post_send) is sure to ever take it.
    ///
    /// # Safety
    /// The buffer is valid during the call, and its hint is true.
    #[inline(always)]
    pub unsafe fn try_send(
        &mut self,
        to: Endpoint,
        tag: u64,
        buffer: Buffer,
        options: SendOptions,
    ) -> Result<bool> {
        let engine = &mut self.0.engine;
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = engine.core_mut().locate(buffer)?;
            Ok(engine.try_send(to, options.envelope(tag), &[], &buffer))
        }
    }

    /// Starts a receive. A longer message fills the buffer, and completes with
    /// [`ErrorKind::Truncated`](crate::ErrorKind::Truncated).
    ///
    /// # Safety
    /// The buffer stays valid, and nothing else uses it, until the request completes or the worker
    /// is dropped. Its hint and its stream, if it has them, are true.
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, filter: Filter, buffer: Buffer) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe { (self.0.engine).receive::<false>(filter, buffer, None::<fn() -> Action>) }
    }

    /// [`post_receive`](Self::post_receive) and [`on_complete`](Self::on_complete) in one. The request
    /// serves only to cancel the receive. After an error the callback is dropped.
    ///
    /// # Safety
    /// As for `post_receive`.
    #[inline(always)]
    pub unsafe fn post_receive_with_callback(
        &mut self,
        filter: Filter,
        buffer: Buffer,
        callback: impl FnOnce(&mut Worker, Result<Completion>) + Send + 'static,
    ) -> Result<Request> {
        let action = || Action::Call(Callback::new(callback));
        // SAFETY: the caller's promise.
        unsafe { self.0.engine.receive::<false>(filter, buffer, Some(action)) }
    }

    /// [`post_receive`](Self::post_receive), for a caller that will test the request once and then
    /// [queue its completion](Self::queue_completion). With true, it is pending and that is done.
    ///
    /// # Safety
    /// As for `post_receive`.
    #[inline(always)]
    pub unsafe fn post_receive_to_queue(
        &mut self,
        filter: Filter,
        buffer: Buffer,
        context: u64,
    ) -> Result<(Request, bool)> {
        let mut is_queued = false;
        let action = || {
            is_queued = true;
            Action::Queue(context)
        };
        // SAFETY: the caller's promise.
        let request = unsafe { self.0.engine.receive::<true>(filter, buffer, Some(action)) }?;
        Ok((request, is_queued))
    }

    /// Sends host memory, and waits until it may be reused.
    #[inline]
    pub fn send(&mut self, to: Endpoint, tag: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_send(
                to,
                tag,
                Buffer::new(data.as_ptr(), data.len()).in_host_memory(),
                SendOptions::new(),
            )
        })
        .map(drop)
    }

    /// Waits for a message, into host memory.
    #[inline]
    pub fn receive(&mut self, filter: Filter, room: &mut [u8]) -> Result<Completion> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_receive(
                filter,
                Buffer::new(room.as_mut_ptr(), room.len()).in_host_memory(),
            )
        })
    }

    /// Describes the message that a receive would get now, if there is one. It makes no progress.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Completion>> {
        self.0.engine.probe(&filter)
    }

    /// Like [`probe`](Self::probe), but takes the message, so that no receive can match it.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<(Message, Completion)>> {
        self.0.engine.probe_and_hold(&filter)
    }

    /// The payload of a claimed or held message, if it came with its envelope. It stays at this
    /// address until the message is received or released.
    pub fn message_data(&self, message: Message) -> Result<Option<&[u8]>> {
        Ok(self.0.engine.core().held(message)?.payload())
    }

    /// Starts to receive a claimed or held message. After an error the message is still there.
    ///
    /// # Safety
    /// As for [`post_receive`](Self::post_receive).
    pub unsafe fn post_receive_message(
        &mut self,
        message: Message,
        buffer: Buffer,
    ) -> Result<Request> {
        let engine = &mut self.0.engine;
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = engine.core_mut().locate(buffer)?;
            engine.receive_held(message, buffer)
        }
    }

    /// Receives a claimed or held message into host memory, and waits for it.
    pub fn receive_message(&mut self, message: Message, room: &mut [u8]) -> Result<Completion> {
        // SAFETY: the slice is host memory, and `block_on` outlasts every use of it.
        self.block_on(|worker| unsafe {
            worker.post_receive_message(
                message,
                Buffer::new(room.as_mut_ptr(), room.len()).in_host_memory(),
            )
        })
    }

    /// Drops a claimed or held message. Its send completes with success.
    pub fn release_message(&mut self, message: Message) -> Result<()> {
        let arrival = self.0.engine.core_mut().unhold(message)?;
        self.0.engine.release(arrival);
        Ok(())
    }
}
