//! Fences, flushes and closes. Besides one-sided operations, a flush waits until the messages that were
//! sent before it have left, as UCX's does.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::endpoint::{Endpoint, State};
use crate::inbound::{Prefix, Purpose};
use crate::peers::DIALLED;
use crate::request::{Handle, Kind, Param};
use crate::status::{Result, Status, StatusPtr, guard, status};
use crate::sys::*;
use crate::worker::{Outcome, Worker};

/// How long a close waits for a peer: to receive a send, which then goes on by itself, or to give one back.
const LINGER: Duration = Duration::from_secs(1);

/// What a flush of one endpoint has to wait for.
#[derive(Default)]
pub struct Backlog {
    /// There was a one-sided operation since the last flush began.
    is_dirty: Cell<bool>,
    sends: Cell<usize>,
    accesses: Cell<usize>,
    flushes: Cell<usize>,
    /// The runtime's requests for the sends, and for some that have ended.
    sent: RefCell<Vec<memlane::Request>>,
    /// Its place in `Flushes`.
    place: Cell<Option<usize>>,
}

/// The endpoints that may have a backlog.
#[derive(Default)]
pub struct Flushes(RefCell<Vec<Rc<Endpoint>>>);

/// Ends a request when it has been dropped by all that the request waits for.
pub struct Join {
    worker: crate::worker::Owner,
    handle: Handle,
    result: Cell<Result<()>>,
}

impl Join {
    pub fn new(worker: &Worker, handle: Handle) -> Rc<Self> {
        Rc::new(Self {
            worker: worker.owner(),
            handle,
            result: Cell::new(Ok(())),
        })
    }

    pub fn note(&self, result: Result<()>) {
        self.result.set(self.result.get().and(result));
    }

    /// One of its parts has ended. The last ends the request; a worker's end drops them without that.
    pub fn leave(self: Rc<Self>, result: Result<()>) {
        self.note(result);
        if let Some(last) = Rc::into_inner(self) {
            last.handle.end(&last.worker, last.result.get());
        }
    }

    /// Adds a request of the runtime as a part, and calls `after` at its end.
    pub fn add(
        self: &Rc<Self>,
        from: &Endpoint,
        started: memlane::Result<memlane::Request>,
        after: fn(&Endpoint),
    ) {
        let (join, endpoint) = (self.clone(), from.share());
        let end = move |outcome: Outcome| {
            after(&endpoint);
            join.leave(outcome.map(drop).map_err(|error| endpoint.status_of(error)))
        };
        from.after_operations(started, end);
    }
}

impl Endpoint {
    fn has_operations(&self) -> bool {
        self.backlog.sends.get() + self.backlog.accesses.get() > 0
    }

    /// Calls `end` with the result, but not before the client has those of operations that ended earlier.
    pub fn after_operations(
        &self,
        started: memlane::Result<memlane::Request>,
        end: impl FnOnce(Outcome) + 'static,
    ) {
        match (!self.has_operations()).then(|| self.worker.test(&started)) {
            Some(Some(outcome)) => end(outcome),
            _ => self.worker.then(started, |_, outcome| end(outcome)),
        }
    }

    pub fn note_send(&self, request: memlane::Request) {
        let mut sent = self.backlog.sent.borrow_mut();
        if sent.len() > 2 * self.backlog.sends.get() + 16 {
            sent.retain(|&it| self.worker.core(|core| core.is_pending(it)));
        }
        sent.push(request);
    }

    /// Ends the operations of an endpoint that has failed, and then leaves `join`.
    pub fn withdraw(&self, join: Option<Rc<Join>>) {
        let sent = self.backlog.sent.take();
        // The peer's failure ends them too.
        (self.peer.get()).inspect(|&peer| _ = self.worker.core(|core| core.recall(peer, &sent)));
        self.share()
            .await_operations(join, (usize::MAX, Duration::ZERO, Instant::now()));
    }

    /// `seen` were pending at the `last` look, and none had ended for the time `idle`.
    fn await_operations(
        self: Rc<Self>,
        join: Option<Rc<Join>>,
        (seen, idle, last): (usize, Duration, Instant),
    ) {
        let left = self.backlog.sends.get() + self.backlog.accesses.get();
        if left == 0 {
            return join.map_or((), |join| join.leave(Ok(())));
        }
        let (worker, now) = (self.worker, Instant::now());
        // This side's own pauses are not the peer's fault.
        let idle = (idle + (now - last).min(LINGER / 10)) * u32::from(left >= seen);
        // Nothing less takes a buffer back from a peer that does not answer.
        if let Some(peer) = self.peer.get().filter(|_| idle > LINGER) {
            worker.cut_off(peer, Status(UCS_ERR_CONNECTION_RESET));
        }
        worker.later(move |_| self.await_operations(join, (left, idle, now)));
    }

    fn counter(&self, is_send: bool) -> &Cell<usize> {
        match is_send {
            true => &self.backlog.sends,
            false => &self.backlog.accesses,
        }
    }

    /// Counts a pending operation, which keeps what this returns.
    pub fn count(&self, is_send: bool) -> Rc<Self> {
        self.counter(is_send).update(|count| count + 1);
        self.list();
        self.share()
    }

    pub fn discount(&self, is_send: bool) {
        self.counter(is_send).update(|count| count - 1);
        self.unlist_if_idle();
    }

    #[inline(always)]
    pub fn mark_dirty(&self) {
        if !self.backlog.is_dirty.replace(true) {
            self.list();
        }
    }

    #[inline(never)]
    fn list(&self) {
        if self.backlog.place.get().is_none() {
            let mut all = self.worker.flushes.0.borrow_mut();
            self.backlog.place.set(Some(all.len()));
            all.push(self.share());
        }
    }

    /// The caller has a reference of its own.
    fn unlist_if_idle(&self) {
        let backlog = &self.backlog;
        let pending = backlog.sends.get() + backlog.accesses.get() + backlog.flushes.get();
        if let Some(place) = backlog
            .place
            .get()
            .filter(|_| pending == 0 && !backlog.is_dirty.get())
        {
            let mut all = self.worker.flushes.0.borrow_mut();
            all.swap_remove(place);
            all.get(place)
                .inspect(|moved| moved.backlog.place.set(Some(place)));
            backlog.place.set(None);
        }
    }

    fn flush(&self, join: &Rc<Join>) {
        let backlog = &self.backlog;
        if backlog.sends.get() > 0 || self.state.get() == State::Connecting {
            let join = join.clone();
            self.notify(Prefix::new(Purpose::Nothing, self), None, |result| {
                join.leave(result)
            });
        }
        if !backlog.is_dirty.replace(false) && backlog.flushes.get() == 0 {
            return;
        }
        match self.connected() {
            Ok(to) => {
                backlog.flushes.update(|count| count + 1);
                join.add(self, self.worker.core(|core| core.post_flush(to)), |this| {
                    this.backlog.flushes.update(|count| count - 1);
                    this.unlist_if_idle();
                });
            }
            Err(status) => {
                join.note(Err(status));
                self.unlist_if_idle();
            }
        }
    }

    /// Waits for the sends that need their receivers, for as long as some keep ending.
    fn linger(self: Rc<Self>, join: Rc<Join>, (seen, since): (usize, Instant)) {
        let sends = self.backlog.sends.get();
        let since = if sends < seen { Instant::now() } else { since };
        if sends == 0 || since.elapsed() > LINGER {
            return self.say_goodbye(join);
        }
        let worker = self.worker;
        worker.later(move |_| self.linger(join, (sends, since)));
    }

    /// The other end of a listener's connection hears of its close.
    fn say_goodbye(&self, join: Rc<Join>) {
        match self.number >= DIALLED {
            // That end may have gone first.
            true => self.notify(Prefix::new(Purpose::Close, self), None, |_| {
                join.leave(Ok(()))
            }),
            false => join.leave(Ok(())),
        }
    }

    fn close(self: Rc<Self>, join: &Rc<Join>, is_forced: bool) {
        let (worker, backlog) = (self.worker, &self.backlog);
        self.is_closed.set(true);
        match self.state.get() {
            State::Failed(_) => self.withdraw(Some(join.clone())),
            state if is_forced => {
                if state != State::Connecting && self.number >= DIALLED {
                    self.notify(Prefix::new(Purpose::Close, &self), None, drop)
                }
                self.fail(Status::CANCELLED);
                self.withdraw(Some(join.clone()));
            }
            _ => {
                self.flush(join);
                let (this, join) = (self.clone(), join.clone());
                match self.has_operations() {
                    // The wait begins when all that was sent has left.
                    true => self.notify(Prefix::new(Purpose::Nothing, &self), None, |_| {
                        this.linger(join, (usize::MAX, Instant::now()))
                    }),
                    false => self.say_goodbye(join),
                }
            }
        }
        backlog.is_dirty.set(false);
        self.unlist_if_idle();
        self.advance_stream();
        worker.forget(&self);
    }
}

/// The request for all that `start` adds to its join.
pub fn joined(worker: &Worker, param: Param, start: impl FnOnce(&Rc<Join>)) -> Result<StatusPtr> {
    let handle = Handle::start(worker, param, Kind::Plain)?;
    let join = Join::new(worker, handle);
    start(&join);
    join.leave(Ok(()));
    Ok(handle.hand_out(worker, param))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: Param) -> StatusPtr {
    guard(|| {
        let _entered = endpoint.worker.enter();
        joined(&endpoint.worker, param, |join| {
            // Without an error handler, a peer's normal end is no failure.
            if let (State::Failed(status), Some(_)) =
                (endpoint.state.get(), endpoint.on_error.get().cb)
            {
                join.note(Err(status));
            }
            endpoint.flush(join)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> StatusPtr {
    guard(|| {
        let _entered = worker.enter();
        joined(worker, param, |join| {
            let all = worker.flushes.0.borrow().clone();
            all.iter().for_each(|endpoint| endpoint.flush(join));
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> Status {
    status(|| {
        let _entered = worker.enter();
        for to in worker
            .flushes
            .0
            .borrow()
            .iter()
            .filter_map(|it| it.target())
        {
            // A peer that has failed takes no later operation that would need the order.
            let _ = worker.core(|core| core.fence(to));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, param: Param) -> StatusPtr {
    guard(|| {
        // SAFETY: it is live until the close, which may free it.
        let worker = unsafe { (*endpoint).worker };
        let _entered = worker.enter();
        // SAFETY: the same.
        let endpoint = unsafe { (*endpoint).share() };
        let is_forced = param.flags().unwrap_or(0) & UCP_EP_CLOSE_FLAG_FORCE != 0;
        joined(&worker, param, |join| endpoint.close(join, is_forced))
    })
}
