//! The initiator's side of puts, gets and atomics. Each takes the first way that it can: loads and
//! stores on a mapping, a one-sided lane, or frames that the target's CPU carries out.
//!
//! A fence or flush is a barrier. What follows one waits in a queue until everything before it is
//! known to be applied.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use slotmap::{Key, KeyData};

use super::atomic::{Atomic, apply_atomic};
use super::delivery::Purpose;
use super::engine::{Engine, Waiter};
use super::keys::RemoteKey;
use super::peer::{Endpoint, PeerId, violation};
use super::requests::{Completion, Request, RequestId, State};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::route::Path;
use crate::wire::control::{AtomicFrame, Control, Fault};
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame};
use crate::wire::key::Offer;
use crate::{Error, Result};

pub enum Operation {
    Put(Buffer),
    Get(Buffer),
    Atomic { frame: AtomicFrame, fetch: bool },
}

enum Queued {
    Operation {
        key: RemoteKey,
        address: u64,
        operation: Operation,
        request: Option<RequestId>,
    },
    /// A fence, or with a request a flush.
    Barrier(Option<RequestId>),
}

#[derive(Default)]
pub struct Initiator {
    queue: VecDeque<Queued>,
    /// Puts and gets that have not ended, and a `Flush` that is not answered.
    pub outstanding: usize,
    /// Frames were sent that the target may not have applied.
    pub unconfirmed: bool,
    is_flushing: bool,
    /// The first failed put or atomic since the last flush.
    pub failure: Option<Error>,
}

impl Initiator {
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.outstanding == 0
    }
}

impl Engine {
    /// Whether an operation on the key may start now.
    #[inline(always)]
    fn is_unfenced(&self, key: &RemoteKey) -> Result<bool> {
        let peer = self.peer(key.endpoint)?;
        peer.check_health()
            .map(|()| peer.initiator.queue.is_empty())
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
        key.check(address, buffer.length)?;
        if self.is_unfenced(key)? && buffer.is_plain() {
            if let Some(mapped) = key.mapped(address) {
                let (local, mapped) = (buffer.address as *mut u8, mapped?);
                // SAFETY: the range lies in the mapping, and the caller vouches for the buffer.
                unsafe {
                    copy_bytes(
                        if is_get { mapped } else { local },
                        if is_get { local } else { mapped },
                        buffer.length,
                    )
                };
                self.tally.mapped.add(buffer.length);
                return Ok(Request::done());
            }
            // SAFETY: the caller's promise.
            if !is_get && let Some(result) = unsafe { self.put_directly(key, address, &buffer) } {
                return result;
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.start(
                key,
                address,
                if is_get {
                    Operation::Get(buffer)
                } else {
                    Operation::Put(buffer)
                },
            )
        }
    }

    /// Sends a small put as one frame, if nothing is in its way.
    ///
    /// # Safety
    /// The buffer is valid during the call.
    #[inline(never)]
    unsafe fn put_directly(
        &mut self,
        key: &RemoteKey,
        address: u64,
        buffer: &Buffer,
    ) -> Option<Result<Request>> {
        let id = key.endpoint.0;
        if self.has_one_sided_rail(key, buffer) {
            return None;
        }
        self.look_for_credit(id, buffer.length);
        // SAFETY: the caller's promise.
        let sent = unsafe { self.send_directly(id, &put_envelope(key, address), &[], buffer) }?;
        self.peers[id].initiator.unconfirmed = true;
        Some(sent)
    }

    #[inline(always)]
    pub fn atomic(
        &mut self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        fetch: bool,
    ) -> Result<Request> {
        let frame = atomic.frame(key, address)?;
        if self.is_unfenced(key)?
            && let Some(mapped) = key.mapped(address)
        {
            // SAFETY: the integer is aligned and lies in the mapping.
            let value = unsafe { apply_atomic(mapped?, &frame) };
            self.tally.mapped.add(frame.width());
            return Ok(if fetch {
                Request(self.requests.start(State::Done(Ok(Completion {
                    value,
                    ..Completion::default()
                }))))
            } else {
                Request::done()
            });
        }
        // SAFETY: an atomic has no buffer.
        unsafe { self.start(key, address, Operation::Atomic { frame, fetch }) }
    }

    /// A put, and an atomic that is applied only after it and only if it succeeded.
    ///
    /// # Safety
    /// The buffer stays valid until the request completes.
    pub unsafe fn put_with_signal(
        &mut self,
        put: (&RemoteKey, u64),
        buffer: Buffer,
        signal: (&RemoteKey, u64),
        atomic: Atomic,
    ) -> Result<Request> {
        let ((key, address), (signal_key, signal_address)) = (put, signal);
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
        self.check_request_limit()?;
        let id = key.endpoint.0;
        let is_plain = self.is_unfenced(key)? && buffer.is_plain();
        // Stores are in order, and so are two frames that the target applies as they arrive.
        let in_frames = key.is_host
            && key.local_pointer().is_none()
            && signal_key.local_pointer().is_none()
            && self.atomic_rail(signal_key).is_none();
        if is_plain && key.local_pointer().is_some() {
            // SAFETY: the caller's promise.
            unsafe { self.put_or_get(key, address, buffer, false) }?;
            fence(Ordering::Release);
        } else if let Some(sent) = (is_plain && in_frames)
            // SAFETY: the caller's promise.
            .then(|| unsafe { self.put_directly(key, address, &buffer) })
            .flatten()
        {
            self.requests.redirect(sent?, super::Notify::Nobody)?;
        } else {
            self.endpoint_status(key.endpoint)?;
            let put = Queued::Operation {
                key: key.clone(),
                address,
                operation: Operation::Put(buffer),
                request: None,
            };
            self.peers[id]
                .initiator
                .queue
                .extend([put, Queued::Barrier(None)]);
        }
        // SAFETY: an atomic has no buffer.
        unsafe {
            self.start(
                signal_key,
                signal_address,
                Operation::Atomic {
                    frame,
                    fetch: false,
                },
            )
        }
    }

    /// # Safety
    /// The operation's buffer stays valid until the request completes.
    #[inline(never)]
    unsafe fn start(
        &mut self,
        key: &RemoteKey,
        address: u64,
        operation: Operation,
    ) -> Result<Request> {
        self.watch(key.endpoint)?;
        self.endpoint_status(key.endpoint)?;
        if !matches!(&operation, Operation::Atomic { frame, .. } if frame.signal) {
            self.check_request_limit()?;
        }
        let request = self.requests.start(State::Running);
        self.peers[key.endpoint.0]
            .initiator
            .queue
            .push_back(Queued::Operation {
                key: key.clone(),
                address,
                operation,
                request: Some(request),
            });
        self.advance_one_sided(key.endpoint.0);
        self.run_tasks();
        Ok(Request(request))
    }

    /// A fence, or with `is_flush` a flush.
    #[inline]
    pub fn barrier(&mut self, endpoint: Endpoint, is_flush: bool) -> Result<Request> {
        self.endpoint_status(endpoint)?;
        // Orders the stores to mappings before whatever follows.
        fence(Ordering::SeqCst);
        let initiator = &self.peers[endpoint.0].initiator;
        if initiator.is_idle() && !initiator.unconfirmed && initiator.failure.is_none() {
            return Ok(Request::done());
        }
        let request = is_flush.then(|| self.requests.start(State::Running));
        self.queue_barrier(endpoint.0, request);
        self.run_tasks();
        Ok(request.map_or(Request::done(), Request))
    }

    /// The endpoints that have something to flush.
    pub fn unflushed_endpoints(&self) -> Vec<Endpoint> {
        let is_due = |initiator: &Initiator| {
            !initiator.is_idle() || initiator.unconfirmed || initiator.failure.is_some()
        };
        self.peers
            .iter()
            .filter(|(_, peer)| peer.closing.is_none() && is_due(&peer.initiator))
            .map(|(id, _)| Endpoint(id))
            .collect()
    }

    pub(super) fn queue_barrier(&mut self, id: PeerId, request: Option<RequestId>) {
        self.peers[id]
            .initiator
            .queue
            .push_back(Queued::Barrier(request));
        self.advance_one_sided(id);
    }

    /// Starts what is queued, up to a barrier that has to wait. A dying peer's queue waits too.
    fn advance_one_sided(&mut self, id: PeerId) {
        while self.peers[id].is_open() {
            let initiator = &mut self.peers[id].initiator;
            if matches!(initiator.queue.front(), Some(Queued::Barrier(_))) {
                if initiator.outstanding > 0 {
                    return;
                }
                if std::mem::take(&mut initiator.unconfirmed) {
                    (initiator.outstanding, initiator.is_flushing) = (1, true);
                    return self.queue_control_in_order(id, Control::Flush, Waiter::Nobody);
                }
                fence(Ordering::SeqCst);
            }
            match initiator.queue.pop_front() {
                Some(Queued::Barrier(Some(request))) => self
                    .requests
                    .end(request, initiator.failure.take().map_or(Ok(()), Err)),
                Some(Queued::Barrier(None)) => {}
                Some(Queued::Operation {
                    key,
                    address,
                    operation,
                    request,
                }) => self.issue(&key, address, operation, request),
                None => break,
            }
        }
        if self.peers[id].closing.is_some() {
            self.wake_peer(id);
        }
    }

    fn issue(
        &mut self,
        key: &RemoteKey,
        address: u64,
        operation: Operation,
        request: Option<RequestId>,
    ) {
        let id = key.endpoint.0;
        let skipped = self.peers[id]
            .initiator
            .failure
            .clone()
            .filter(|_| matches!(operation, Operation::Atomic { frame, .. } if frame.signal));
        if let Some(result) = skipped
            .map(Err)
            .or_else(|| self.apply_mapped(key, address, &operation))
        {
            match request {
                Some(request) => self.requests.complete(request, result),
                None => self.note_failure(id, result.err()),
            }
            return;
        }
        self.bind(id);
        let is_native = match &operation {
            Operation::Put(buffer) | Operation::Get(buffer) => self.has_one_sided_rail(key, buffer),
            Operation::Atomic { .. } => false,
        };
        match (operation, request) {
            (Operation::Put(buffer), _) if is_native => {
                self.issue_on_rails(key, address, buffer, Purpose::Put(request))
            }
            (Operation::Get(buffer), Some(request)) if is_native => {
                self.issue_on_rails(key, address, buffer, Purpose::Get(request))
            }
            (Operation::Put(buffer), _) => {
                let initiator = &mut self.peers[id].initiator;
                (initiator.outstanding, initiator.unconfirmed) = (initiator.outstanding + 1, true);
                // SAFETY: whoever queued the put keeps its buffer valid until it ends.
                unsafe { self.queue_send(id, put_envelope(key, address), &[], buffer, request) };
            }
            (Operation::Get(buffer), Some(request)) => {
                let get = Control::Get {
                    request: request.data().as_ffi(),
                    region: key.region,
                    address,
                    length: buffer.length as u64,
                };
                self.requests.slots[request].state = State::Asked {
                    peer: id,
                    buffer: Some(buffer),
                };
                self.peers[id].initiator.outstanding += 1;
                self.queue_control_in_order(id, get, Waiter::Nobody);
            }
            (Operation::Atomic { mut frame, fetch }, Some(request)) => {
                if let Some(rail) = self.atomic_rail(key) {
                    return self.issue_nic_atomic(key, rail, frame, request, fetch);
                }
                let peer = &mut self.peers[id];
                peer.initiator.unconfirmed = true;
                self.tally.atomics.add(frame.width());
                self.tally.lanes[peer.lane].add(frame.width());
                let waiter = if fetch {
                    frame.request = Some(request.data().as_ffi());
                    self.requests.slots[request].state = State::Asked {
                        peer: id,
                        buffer: None,
                    };
                    Waiter::Nobody
                } else {
                    peer.operations += 1;
                    Waiter::Request(id, request)
                };
                self.queue_control_in_order(id, Control::Atomic(frame), waiter);
            }
            (_, None) => unreachable!("only a signalled put has no request"),
        }
    }

    /// Carries the operation out on the key's mapping, if it has one and the CPU can do that now.
    fn apply_mapped(
        &mut self,
        key: &RemoteKey,
        address: u64,
        operation: &Operation,
    ) -> Option<Result<Completion>> {
        if let Operation::Put(buffer) | Operation::Get(buffer) = operation
            && buffer
                .detail
                .as_ref()
                .is_some_and(|detail| detail.resident.is_some() || detail.mark.is_some())
        {
            return None;
        }
        Some(key.mapped(address)?.map(|mapped| {
            let mut completion = Completion::default();
            // SAFETY: the range was checked against the key, and whoever queued the operation
            // keeps its buffer valid; that is host memory.
            let length = unsafe {
                match operation {
                    Operation::Put(buffer) => {
                        buffer.pack(0, std::slice::from_raw_parts_mut(mapped, buffer.length));
                        buffer.length
                    }
                    Operation::Get(buffer) => {
                        buffer.unpack(0, mapped, buffer.length);
                        buffer.length
                    }
                    Operation::Atomic { frame, fetch } => {
                        completion.value = apply_atomic(mapped, frame) * u64::from(*fetch);
                        frame.width()
                    }
                }
            };
            self.tally.mapped.add(length);
            completion
        }))
    }

    /// Whether a NIC can reach both sides. Host memory that it cannot register is bounced.
    fn has_one_sided_rail(&mut self, key: &RemoteKey, buffer: &Buffer) -> bool {
        let Some(keys) = key
            .rails
            .as_ref()
            .filter(|_| buffer.is_contiguous() && !buffer.is_empty())
        else {
            return false;
        };
        let has_key = |rail: &Path| keys.iter().any(|key| usize::from(key.entry) == rail.entry);
        let rails = self.rails_near(
            key.endpoint.0,
            buffer.device().map(|device| &**device),
            has_key,
        );
        rails
            .iter()
            .any(|rail| self.lanes[rail.lane].is_one_sided() && self.can_reach(rail.lane, buffer))
    }

    fn issue_on_rails(&mut self, key: &RemoteKey, address: u64, buffer: Buffer, purpose: Purpose) {
        let keys = key
            .rails
            .iter()
            .flat_map(|keys| keys.iter().cloned())
            .collect();
        let (completion, offer) = (
            Completion {
                length: buffer.length,
                ..Completion::default()
            },
            Offer {
                address,
                length: buffer.length as u64,
                keys,
                share: None,
            },
        );
        self.peers[key.endpoint.0].initiator.outstanding += 1;
        // SAFETY: whoever queued the operation keeps its buffer valid until it ends.
        unsafe { self.add_delivery(key.endpoint.0, buffer, purpose, completion, offer) };
    }

    fn note_failure(&mut self, id: PeerId, error: Option<Error>) {
        let initiator = &mut self.peers[id].initiator;
        initiator.failure = initiator.failure.take().or(error);
    }

    /// A put or get that counted as outstanding has ended. `result` is what a flush should say.
    pub(super) fn one_sided_ended(&mut self, id: PeerId, result: Result<()>) {
        if self.peers[id].is_open() {
            self.note_failure(id, result.err());
        }
        self.peers[id].initiator.outstanding -= 1;
        if self.peers[id].is_open() {
            self.advance_one_sided(id)
        } else {
            self.drain_one_sided(id)
        }
    }

    /// The buffer of the get, or `None` for the atomic, that an answer from `peer` names.
    fn answered(
        &mut self,
        peer: PeerId,
        request: u64,
        is_get: bool,
    ) -> Result<(RequestId, Option<Buffer>)> {
        let id = RequestId::from(KeyData::from_ffi(request));
        if let Some(slot) = self.requests.slots.get_mut(id)
            && let State::Asked {
                peer: asked,
                buffer,
            } = &mut slot.state
            && *asked == peer
            && buffer.is_some() == is_get
        {
            let buffer = buffer.take();
            slot.state = State::Running;
            return Ok((id, buffer));
        }
        Err(violation("it answered what was not asked"))
    }

    /// Runs in a callback.
    pub(super) fn reply_arrived(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let arrival = self.keep(peer, frame)?;
        let (request, Some(buffer)) = self.answered(peer, frame.envelope.word, true)? else {
            return Ok(());
        };
        let error = (frame.kind != BodyKind::Lost && arrival.length != buffer.length)
            .then(|| violation("an answer of the wrong length"));
        // SAFETY: a get's buffer is valid until its request completes.
        unsafe { self.deliver(arrival, buffer, Purpose::Get(request), error) };
        Ok(())
    }

    pub(super) fn fetched(
        &mut self,
        peer: PeerId,
        request: u64,
        result: std::result::Result<u64, Fault>,
    ) -> Result<()> {
        let (request, _) = self.answered(peer, request, false)?;
        self.requests.complete(
            request,
            result
                .map(|value| Completion {
                    value,
                    ..Completion::default()
                })
                .map_err(Error::from),
        );
        Ok(())
    }

    pub(super) fn flushed(&mut self, id: PeerId, fault: Option<Fault>) -> Result<()> {
        if !std::mem::take(&mut self.peers[id].initiator.is_flushing) {
            return Err(violation("it answered a flush that was not asked for"));
        }
        self.one_sided_ended(id, fault.map_or(Ok(()), |fault| Err(fault.into())));
        Ok(())
    }

    /// Fails what waits for a peer that has failed. `unanswered` gets were failed already.
    pub(super) fn fail_one_sided(&mut self, id: PeerId, unanswered: usize) {
        let initiator = &mut self.peers[id].initiator;
        initiator.outstanding -=
            unanswered + usize::from(std::mem::take(&mut initiator.is_flushing));
        self.drain_one_sided(id);
    }

    /// Fails a failed peer's queue. That waits for the outstanding operations, because a signal's
    /// request also stands for the buffer of its put.
    fn drain_one_sided(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let (super::peer::Health::Failed(cause), 0) = (&peer.health, peer.initiator.outstanding)
        else {
            return;
        };
        for queued in peer.initiator.queue.drain(..) {
            if let Queued::Operation {
                request: Some(request),
                ..
            }
            | Queued::Barrier(Some(request)) = queued
            {
                self.requests.end(request, Err(cause.clone()));
            }
        }
        // A close may have waited for this.
        self.wake_peer(id);
    }
}

fn put_envelope(key: &RemoteKey, address: u64) -> Envelope {
    Envelope {
        extra: Some(address),
        ..Envelope::new(Class::Put, key.region)
    }
}
