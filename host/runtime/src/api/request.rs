//! Learning that a request has completed: by testing, waiting, a callback or a queue. A request's
//! result is handed over once, and that frees it.

use std::time::Duration;

use super::worker::Worker;
use crate::protocol::{Completion, Notify, Request};
use crate::{Error, ErrorKind, Result};

impl Worker {
    /// The result, or `None` while the request is pending. It makes no progress.
    #[inline]
    pub fn test(&mut self, request: Request) -> Option<Result<Completion>> {
        self.0.engine.requests.take(request)
    }

    /// Whether the request may still use its buffer. It leaves the result where it is.
    #[inline]
    pub fn is_pending(&self, request: Request) -> bool {
        self.0.engine.requests.is_pending(request)
    }

    /// Makes progress until the request completes.
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Completion> {
        self.wait_for(request, None)
    }

    /// The same, but gives [`ErrorKind::TimedOut`] after `timeout` and leaves the request pending.
    pub fn wait_timeout(&mut self, request: Request, timeout: Duration) -> Result<Completion> {
        self.wait_for(request, Some(timeout))
    }

    #[inline(always)]
    fn wait_for(&mut self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        loop {
            if let Some(done) = self.0.engine.requests.take_success(request) {
                return Ok(done);
            }
            if request.is_immediate() {
                return Ok(Completion::default());
            }
            self.wait_while_pending(request, timeout)?;
        }
    }

    /// Fails unless the request has then succeeded.
    #[inline(never)]
    fn wait_while_pending(&mut self, request: Request, timeout: Option<Duration>) -> Result<()> {
        if !self.wait_until(timeout, |worker| !worker.is_pending(request)) {
            return Err(timed_out(timeout));
        }
        let result = self.0.engine.requests.check_success(request);
        result.map_err(|error| self.explain(error))
    }

    /// Hands the result to `callback`, during progress; also if the request has completed already.
    pub fn on_complete(
        &mut self,
        request: Request,
        callback: impl FnOnce(&mut Worker, Result<Completion>) + Send + 'static,
    ) -> Result<()> {
        let inner = &mut **self.0;
        inner
            .engine
            .check_room_for_result(request, inner.callbacks.len())?;
        let entry = inner.callbacks.vacant_entry();
        inner
            .engine
            .requests
            .redirect(request, Notify::Callback(entry.key()))?;
        entry.insert(Box::new(callback));
        Ok(())
    }

    /// Hands the result to the worker's completion queue, together with `context`.
    #[inline]
    pub fn queue_completion(&mut self, request: Request, context: u64) -> Result<()> {
        let engine = &mut self.0.engine;
        engine.check_room_for_result(request, engine.requests.queue.len())?;
        engine.requests.redirect(request, Notify::Queue(context))
    }

    /// The oldest result in the completion queue, with its context. It makes no progress.
    #[inline]
    pub fn next_completion(&mut self) -> Option<(u64, Result<Completion>)> {
        self.0.engine.requests.queue.pop_front()
    }

    /// Lets the request run on and drops its result. Its buffer stays in use until it ends.
    #[inline]
    pub fn detach(&mut self, request: Request) -> Result<()> {
        self.0.engine.requests.redirect(request, Notify::Nobody)
    }

    /// Whether it is a send that its lane has not taken yet, and that later ones would wait behind.
    pub fn is_queued(&self, request: Request) -> bool {
        self.0.engine.is_queued(request)
    }

    /// Withdraws a receive that has not matched, or a send that has not left. If so it returns
    /// true, and the request completes with [`ErrorKind::Cancelled`]. Otherwise the request takes
    /// its normal course.
    pub fn cancel(&mut self, request: Request) -> Result<bool> {
        self.0.engine.cancel(request)
    }
}

#[cold]
pub(super) fn timed_out(timeout: Option<Duration>) -> Error {
    Error::new(
        ErrorKind::TimedOut,
        format!(
            "the request is still pending after {:?}",
            timeout.unwrap_or_default()
        ),
    )
}
