//! The loops of the tagged and active-message tests.
//!
//! Unless they verify, all receives in flight share one buffer, as in `ucx_perftest`.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use memlane::{Buffer, Endpoint, EndpointEvent, Filter, Message, Request, SendOptions, Worker};

use super::clock::Clock;
use super::round::Round;
use super::window::Window;

const TAG: u64 = 0x1337;
const HANDLER: u16 = 1;

/// One way to pass a message. The buffers are a `Payload`'s, which outlive their requests.
pub trait Messages {
    fn send(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Request>;
    /// `None` if the message needed no buffer.
    fn receive(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Option<Request>>;
}

pub struct Tagged<const SYNCHRONOUS: bool>(pub Endpoint);

impl<const SYNCHRONOUS: bool> Messages for Tagged<SYNCHRONOUS> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Request> {
        let options = if SYNCHRONOUS {
            SendOptions::new().synchronous()
        } else {
            SendOptions::new()
        };
        // SAFETY: a payload outlives its requests.
        unsafe { worker.post_send(self.0, TAG, buffer, options) }
    }

    #[inline(always)]
    fn receive(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Option<Request>> {
        // SAFETY: a payload outlives its requests, and nothing reads it while receives share it.
        unsafe { worker.post_receive(Filter::tag(TAG).source(self.0), buffer) }.map(Some)
    }
}

/// What the callbacks leave for the loop. One thread runs both.
#[derive(Default)]
struct Inbox {
    arrived: AtomicU64,
    held: Mutex<VecDeque<memlane::Result<Message>>>,
    ever_held: AtomicBool,
    peer_failed: AtomicBool,
}

pub struct Active {
    peer: Endpoint,
    inbox: Arc<Inbox>,
    taken: u64,
}

impl Active {
    /// With `in_place`, a payload that reaches the handler is not copied any further.
    pub fn new(worker: &mut Worker, peer: Endpoint, in_place: bool) -> Self {
        let inbox = Arc::new(Inbox::default());
        let (arrivals, failures) = (inbox.clone(), inbox.clone());
        worker.set_active_handler(HANDLER, move |worker, message| {
            if !in_place || message.data().is_none() {
                let mut held = arrivals.held.lock().unwrap_or_else(PoisonError::into_inner);
                held.push_back(worker.hold(message));
                arrivals.ever_held.store(true, Relaxed);
            }
            arrivals
                .arrived
                .store(arrivals.arrived.load(Relaxed) + 1, Relaxed);
        });
        worker.on_endpoint_event(move |_, event| {
            if matches!(event, EndpointEvent::Failed(failed, _) if failed == peer) {
                failures.peer_failed.store(true, Relaxed);
            }
        });
        Self {
            peer,
            inbox,
            taken: 0,
        }
    }
}

impl Messages for Active {
    #[inline]
    fn send(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Request> {
        // SAFETY: a payload outlives its requests.
        unsafe { worker.post_active(self.peer, HANDLER, &[], buffer) }
    }

    #[inline]
    fn receive(&mut self, worker: &mut Worker, buffer: Buffer) -> memlane::Result<Option<Request>> {
        let (inbox, taken) = (&*self.inbox, self.taken);
        let has_arrived = || inbox.arrived.load(Relaxed) > taken;
        worker.wait_until(None, |_| has_arrived() || inbox.peer_failed.load(Relaxed));
        if !has_arrived() {
            worker.endpoint_status(self.peer)?;
        }
        self.taken += 1;
        if !inbox.ever_held.load(Relaxed) {
            return Ok(None);
        }
        let held = inbox
            .held
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop_front();
        // SAFETY: as for tagged receives.
        held.map(|message| unsafe { worker.post_receive_message(message?, buffer) })
            .transpose()
    }
}

impl Round<'_> {
    pub fn pass(&mut self, mut messages: impl Messages, clock: &mut Clock) -> Result<()> {
        match (
            self.plan.test.is_round_trip(),
            self.plan.verify,
            self.is_client,
        ) {
            (true, false, _) => self.ping_pong::<false>(&mut messages, clock),
            (true, true, _) => self.ping_pong::<true>(&mut messages, clock),
            (false, false, true) => self.send_stream(&mut messages, clock),
            (false, false, false) => self.receive_stream(&mut messages, clock),
            (false, true, _) => self.verified_stream(&mut messages, clock),
        }
    }

    #[inline(never)]
    fn ping_pong<const VERIFY: bool>(
        &mut self,
        messages: &mut impl Messages,
        clock: &mut Clock,
    ) -> Result<()> {
        let mut sends = Window::new(self.plan.depth());
        for number in self.numbers.clone() {
            // The server's answers must differ from what it was sent.
            let (sent, expected) = if self.is_client {
                (number, !number)
            } else {
                (!number, number)
            };
            if !self.is_client {
                self.receive_one::<VERIFY>(messages, expected)?;
            }
            sends.make_room(self.worker)?;
            if VERIFY {
                self.outgoing.fill(0, sent)?;
            }
            let request = messages.send(self.worker, self.outgoing.buffer(0))?;
            sends.add(request);
            if self.is_client {
                self.receive_one::<VERIFY>(messages, expected)?;
            }
            clock.tick();
        }
        Ok(sends.drain(self.worker)?)
    }

    #[inline]
    fn receive_one<const VERIFY: bool>(
        &mut self,
        messages: &mut impl Messages,
        number: u64,
    ) -> Result<()> {
        if let Some(request) = messages.receive(self.worker, self.incoming.buffer(0))? {
            let length = self.worker.wait(request)?.length;
            if VERIFY {
                self.check_message(0, number, length)?;
            }
        }
        Ok(())
    }

    fn check_message(&mut self, slot: usize, number: u64, length: usize) -> Result<()> {
        let size = self.plan.size;
        ensure!(
            length == size,
            "verification failed: message {number} has {length} bytes, not {size}"
        );
        self.incoming.check(slot, number)
    }

    #[inline(never)]
    fn send_stream(&mut self, messages: &mut impl Messages, clock: &mut Clock) -> Result<()> {
        let (worker, mut window) = (&mut *self.worker, Window::new(self.plan.depth()));
        for _ in self.numbers.clone() {
            window.make_room(worker)?;
            let request = messages.send(worker, self.outgoing.buffer(0))?;
            window.add(request);
            clock.tick();
        }
        Ok(window.drain(worker)?)
    }

    #[inline(never)]
    fn receive_stream(&mut self, messages: &mut impl Messages, clock: &mut Clock) -> Result<()> {
        let (worker, mut window) = (&mut *self.worker, Window::new(self.plan.depth()));
        for _ in self.numbers.clone() {
            window.make_room(worker)?;
            if let Some(request) = messages.receive(worker, self.incoming.buffer(0))? {
                window.add(request);
            }
            clock.tick();
        }
        Ok(window.drain(worker)?)
    }

    fn verified_stream(&mut self, messages: &mut impl Messages, clock: &mut Clock) -> Result<()> {
        let depth = self.plan.depth();
        let slot = |number: u64| (number % depth as u64) as usize;
        let mut pending = VecDeque::with_capacity(depth);
        for number in self.numbers.clone() {
            let request = if self.is_client {
                self.outgoing.fill(slot(number), number)?;
                Some(messages.send(self.worker, self.outgoing.buffer(slot(number)))?)
            } else {
                messages.receive(self.worker, self.incoming.buffer(slot(number)))?
            };
            pending.extend(request.map(|request| (number, request)));
            let keep = if number + 1 == self.numbers.end {
                0
            } else {
                depth - 1
            };
            for (number, request) in pending.drain(..pending.len().saturating_sub(keep)) {
                let length = self.worker.wait(request)?.length;
                if !self.is_client {
                    self.check_message(slot(number), number, length)?;
                }
            }
            clock.tick();
        }
        Ok(())
    }
}
