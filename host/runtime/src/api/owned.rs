//! Non-blocking operations for safe Rust. The worker owns the buffer while it is in use, so not
//! even forgetting a [`Transfer`] can free it early.

use std::any::Any;
use std::marker::PhantomData;

use slotmap::{DefaultKey, SlotMap};

use super::tagged::SendOptions;
use super::worker::Worker;
use crate::Result;
use crate::memory::allocation::Allocation;
use crate::memory::buffer::Buffer;
use crate::protocol::{Completion, Endpoint, Filter, Message, RemoteKey, Request};

/// Memory that a worker can own during an operation.
///
/// # Safety
/// What `describe` returns is writable and stays valid while the value lives and is not moved or
/// otherwise used.
pub unsafe trait OwnedBuffer: Send + 'static {
    /// The memory to send, or to receive into.
    fn describe(&mut self) -> Buffer;
}

// SAFETY: a vector owns its elements, which are host memory.
unsafe impl OwnedBuffer for Vec<u8> {
    fn describe(&mut self) -> Buffer {
        Buffer::new(self.as_mut_ptr(), self.len()).in_host_memory()
    }
}

// SAFETY: an allocation owns its memory.
unsafe impl OwnedBuffer for Allocation {
    fn describe(&mut self) -> Buffer {
        self.buffer()
    }
}

/// An operation whose buffer the worker owns until [`Worker::finish`].
#[must_use = "the buffer stays with the worker until the transfer is finished"]
pub struct Transfer<B> {
    key: DefaultKey,
    request: Request,
    worker: [u8; 16],
    buffer: PhantomData<fn() -> B>,
}

impl<B> Transfer<B> {
    /// Its request, to cancel it or to see whether it is pending.
    pub fn request(&self) -> Request {
        self.request
    }
}

/// Each buffer, with the error if its operation could not start.
#[derive(Default)]
pub(super) struct Owned(SlotMap<DefaultKey, (Box<dyn Any + Send>, Option<crate::Error>)>);

impl Worker {
    /// `post` starts one operation on the buffer that it is given.
    fn start<B: OwnedBuffer>(
        &mut self,
        buffer: B,
        post: impl FnOnce(&mut Self, Buffer) -> Result<Request>,
    ) -> Transfer<B> {
        let key = self.0.owned.0.insert((Box::new(buffer), None));
        let buffer = self.0.owned.0[key]
            .0
            .downcast_mut::<B>()
            .expect("it was just stored")
            .describe();
        let count = self.0.owned.0.len();
        let has_room = self.0.engine.core_mut().check_room_for_result(true, count);
        let request = has_room
            .and_then(|()| post(self, buffer))
            .unwrap_or_else(|error| {
                self.0.owned.0[key].1 = Some(error);
                Request::done()
            });
        Transfer {
            key,
            request,
            worker: self.address().contents().worker,
            buffer: PhantomData,
        }
    }

    /// Starts to send all of `buffer`. Errors come from [`finish`](Self::finish).
    pub fn start_send<B: OwnedBuffer>(
        &mut self,
        to: Endpoint,
        tag: u64,
        buffer: B,
        options: SendOptions,
    ) -> Transfer<B> {
        // SAFETY: the worker keeps the buffer until the request has ended.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_send(to, tag, buffer, options)
        })
    }

    /// Starts to receive into `buffer`.
    pub fn start_receive<B: OwnedBuffer>(&mut self, filter: Filter, buffer: B) -> Transfer<B> {
        // SAFETY: as in `start_send`.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_receive(filter, buffer)
        })
    }

    /// Starts to receive a claimed or held message into `buffer`.
    pub fn start_receive_message<B: OwnedBuffer>(
        &mut self,
        message: Message,
        buffer: B,
    ) -> Transfer<B> {
        // SAFETY: as in `start_send`.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_receive_message(message, buffer)
        })
    }

    /// Starts to send an active message.
    pub fn start_active<B: OwnedBuffer>(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        buffer: B,
    ) -> Transfer<B> {
        // SAFETY: as in `start_send`.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_active(to, id, header, buffer)
        })
    }

    /// Starts to put all of `buffer`.
    pub fn start_put<B: OwnedBuffer>(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: B,
    ) -> Transfer<B> {
        // SAFETY: as in `start_send`.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_put(key, address, buffer)
        })
    }

    /// Starts to get into all of `buffer`.
    pub fn start_get<B: OwnedBuffer>(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: B,
    ) -> Transfer<B> {
        // SAFETY: as in `start_send`.
        self.start(buffer, |worker, buffer| unsafe {
            worker.post_get(key, address, buffer)
        })
    }

    /// Waits for a transfer, and gives its buffer back whatever the result.
    ///
    /// # Panics
    /// If another worker started it.
    pub fn finish<B: OwnedBuffer>(&mut self, transfer: Transfer<B>) -> (Result<Completion>, B) {
        assert!(
            transfer.worker == self.address().contents().worker,
            "the transfer belongs to another worker"
        );
        let result = self.wait(transfer.request);
        let (buffer, error) = self
            .0
            .owned
            .0
            .remove(transfer.key)
            .expect("a transfer is finished once");
        (
            error.map_or(result, Err),
            *buffer.downcast().expect("a transfer has its buffer's type"),
        )
    }
}
