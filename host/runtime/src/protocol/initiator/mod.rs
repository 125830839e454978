//! The initiator's side of puts, gets and atomics. This module checks each call, and carries it out
//! at once where that is only loads and stores, or one small frame.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | The order that fences and flushes impose, and the end of a peer |
//! | `issue` | The way that an operation takes: a mapping, a one-sided lane, or the target's CPU |
//! | `push` | Puts that go one way, without an offer |
//! | `signals` | Keeping a signal behind its put |
//! | `answers` | What the target sends back |

mod answers;
mod issue;
mod push;
mod queue;
mod signals;

use std::sync::atomic::{Ordering, fence};

pub use self::push::PushId;
pub use self::queue::Initiator;
use self::queue::Queued;
use self::signals::Signal;
use super::atomic::{Atomic, apply_atomic};
use super::engine::Engine;
use super::keys::RemoteKey;
use super::requests::{Completion, Notify, Request, State};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::control::AtomicFrame;
use crate::wire::frame::{Class, Envelope};
use crate::{Error, Result};

enum Operation {
    Put(Buffer),
    Get(Buffer),
    Atomic { frame: AtomicFrame, fetch: bool },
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
                let (local, (mapped, _visit)) = (buffer.address as *mut u8, mapped?);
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
            let (integer, visit) = mapped?;
            // SAFETY: the integer is aligned and lies in the mapping.
            let value = unsafe { apply_atomic(integer, &frame) };
            drop(visit);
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
        let is_next = self.is_unfenced(key)?
            && buffer.is_plain()
            && self.peers[key.endpoint.0].initiator.signals.is_empty();
        if is_next && key.is_mapped() {
            // SAFETY: the caller's promise.
            unsafe { self.put_or_get(key, address, buffer, false) }?;
            fence(Ordering::Release);
        } else if let Some(sent) = (is_next && self.follows_in_frames(key, signal_key))
            // SAFETY: the caller's promise.
            .then(|| unsafe { self.put_directly(key, address, &buffer) })
            .flatten()
        {
            self.requests.redirect(sent?, Notify::Nobody)?;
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
        // SAFETY: an atomic has no buffer.
        unsafe {
            self.start(
                signal_key,
                signal_address,
                Operation::Atomic { frame, fetch },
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
        if !matches!(&operation, Operation::Atomic { frame, .. } if frame.signal) {
            self.check_request_limit()?;
        }
        self.enqueue(key.endpoint, |request| Queued::Operation {
            key: key.clone(),
            address,
            operation,
            request,
        })
    }
}

fn put_envelope(key: &RemoteKey, address: u64) -> Envelope {
    Envelope {
        extra: Some(address),
        ..Envelope::new(Class::Put, key.region)
    }
}
