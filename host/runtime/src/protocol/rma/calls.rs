//! The application's puts, gets, atomics and flushes.

use std::sync::atomic::{Ordering, fence};

use super::atomic::{Atomic, apply_atomic};
use super::issue::put_envelope;
use super::queue::Queued;
use super::signals::Signal;
use super::{Operation, RemoteKey};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::protocol::core::{Action, Endpoint, Request, RequestId, Stage};
use crate::protocol::eager;
use crate::protocol::engine::Engine;
use crate::wire::control::AtomicFrame;
use crate::wire::frame::MessageFrame;
use crate::{Error, Result};

impl Engine {
    /// Whether an operation on one of this worker's keys may start now.
    #[inline]
    fn is_unfenced(&self, key: &RemoteKey) -> Result<bool> {
        let peer = self.view.core.peer(key.endpoint)?;
        peer.check_health().map(|()| peer.rma.queue.is_empty())
    }

    /// A put, or with `is_get` a get, of a located buffer.
    ///
    /// # Safety
    /// The buffer stays valid until the request completes.
    #[inline(always)]
    pub unsafe fn put_or_get(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        is_get: bool,
    ) -> Result<Request> {
        let foreign = self.translate(key)?;
        let key = foreign.as_deref().unwrap_or(key);
        key.check(address, buffer.length)?;
        if self.is_unfenced(key)? && buffer.is_plain() && key.process.is_none() {
            if let Some(mapped) = key.mapped(address) {
                let (local, (mapped, _visit)) = (buffer.address as *mut u8, mapped?);
                let (source, target) = if is_get {
                    (mapped, local)
                } else {
                    (local, mapped)
                };
                // SAFETY: the range lies in the mapping, and the caller vouches for the buffer.
                unsafe { copy_bytes(source, target, buffer.length) };
                self.view.core.counts.mapped.add(buffer.length);
                return Ok(Request::done());
            }
            // SAFETY: the caller's promise, and it is plain.
            if !is_get && let Some(request) = self.put_now(key, address, unsafe { buffer.bytes() })
            {
                return Ok(request);
            }
        }
        let operation = match is_get {
            true => Operation::Get(buffer),
            false => Operation::Put(buffer),
        };
        self.start(key, address, operation)
    }

    /// Sends a small put as one frame, if nothing is in its way.
    #[inline(never)]
    fn put_now(&mut self, key: &RemoteKey, address: u64, body: &[u8]) -> Option<Request> {
        let (id, buffer) = (key.endpoint.0, Buffer::new(body.as_ptr(), body.len()));
        if self.one_sided().has_one_sided_rail(key, &buffer) {
            return None;
        }
        self.look_for_credit(id, body.len());
        let frame = MessageFrame {
            envelope: put_envelope(key, address),
            header: &[],
            body,
        };
        let request = eager::send_now(&mut self.view.core, &mut self.lanes, id, &frame)?;
        self.view.core.peers[id].rma.is_unconfirmed = true;
        Some(request)
    }

    #[inline(always)]
    pub fn atomic(
        &mut self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        fetch: bool,
    ) -> Result<Request> {
        let foreign = self.translate(key)?;
        let key = foreign.as_deref().unwrap_or(key);
        let frame = atomic.frame(key, address)?;
        if self.is_unfenced(key)?
            && let Some(mapped) = key.mapped(address)
        {
            let (integer, hazard) = mapped?;
            // SAFETY: the integer is aligned and lies in the mapping.
            let value = unsafe { apply_atomic(integer, &frame) };
            drop(hazard);
            let core = &mut self.view.core;
            core.counts.mapped.add(frame.width());
            if !fetch {
                return Ok(Request::done());
            }
            return Ok(core.requests.fetched(value));
        }
        self.start(key, address, Operation::Atomic { frame, fetch })
    }

    /// A put, and an atomic that is applied only after it and only if it succeeded.
    ///
    /// # Safety
    /// The buffer stays valid until the request completes.
    pub unsafe fn put_with_signal(
        &mut self,
        (key, address): (&RemoteKey, u64),
        buffer: Buffer,
        (signal_key, signal_address): (&RemoteKey, u64),
        atomic: Atomic,
    ) -> Result<Request> {
        let foreign = (self.translate(key)?, self.translate(signal_key)?);
        let key = foreign.0.as_deref().unwrap_or(key);
        let signal_key = foreign.1.as_deref().unwrap_or(signal_key);
        let frame = AtomicFrame {
            signal: true,
            ..atomic.frame(signal_key, signal_address)?
        };
        key.check(address, buffer.length)?;
        if key.endpoint != signal_key.endpoint {
            return Err(Error::invalid(
                "the keys of a put and of its signal belong to different peers",
            ));
        }
        self.watch(key.endpoint)?;
        // A refusal must come before the put has started.
        self.view.core.check_request_limit()?;
        let is_next = self.is_unfenced(key)?
            && buffer.is_plain()
            && self.view.core.peers[key.endpoint.0].rma.signals.is_empty();
        if is_next && key.is_mapped() {
            // SAFETY: the caller's promise.
            unsafe { self.put_or_get(key, address, buffer, false) }?;
            fence(Ordering::Release);
        } else if is_next
            && self.one_sided().follows_in_frames(key, signal_key)
            // SAFETY: the caller's promise, and it is plain.
            && let Some(sent) = self.put_now(key, address, unsafe { buffer.bytes() })
        {
            self.view.core.requests.redirect(sent, Action::Discard)?;
        } else {
            return self.enqueue(key.endpoint, |request| Queued::Signalled {
                key: key.clone(),
                address,
                buffer,
                signal: Signal {
                    key: signal_key.clone(),
                    frame,
                    request,
                },
            });
        }
        let fetch = false;
        self.start(
            signal_key,
            signal_address,
            Operation::Atomic { frame, fetch },
        )
    }

    /// Whoever calls it keeps the operation's buffer valid until the request completes.
    #[inline(never)]
    fn start(&mut self, key: &RemoteKey, address: u64, operation: Operation) -> Result<Request> {
        self.watch(key.endpoint)?;
        if !matches!(&operation, Operation::Atomic { frame, .. } if frame.signal) {
            self.view.core.check_request_limit()?;
        }
        self.enqueue(key.endpoint, |request| Queued::Operation {
            key: key.clone(),
            address,
            operation,
            request,
        })
    }

    /// Queues what `queued` makes of a new request, and starts it if it can.
    #[inline]
    fn enqueue(
        &mut self,
        endpoint: Endpoint,
        queued: impl FnOnce(RequestId) -> Queued,
    ) -> Result<Request> {
        self.view.core.endpoint_status(endpoint)?;
        let request = self.view.core.requests.start(Stage::Running);
        self.one_sided().queue(endpoint.0, queued(request));
        self.run_due_tasks();
        Ok(Request(request))
    }

    /// A fence, or with `is_flush` a flush.
    #[inline]
    pub fn barrier(&mut self, endpoint: Endpoint, is_flush: bool) -> Result<Request> {
        let core = &mut self.view.core;
        core.endpoint_status(endpoint)?;
        // Orders the stores to mappings before whatever follows.
        fence(Ordering::SeqCst);
        if !core.peers[endpoint.0].rma.needs_flush() {
            return Ok(Request::done());
        }
        let request = is_flush.then(|| core.requests.start(Stage::Running));
        self.one_sided().queue_barrier(endpoint.0, request);
        self.run_due_tasks();
        Ok(request.map_or(Request::done(), Request))
    }

    /// The endpoints that have something to flush.
    pub fn unflushed_endpoints(&self) -> Vec<Endpoint> {
        (self.view.core.peers.iter())
            .filter(|(_, peer)| !peer.is_closing() && peer.rma.needs_flush())
            .map(|(id, _)| Endpoint(id))
            .collect()
    }
}
