//! Learning that a request has completed: by testing, waiting, a callback or a queue. A request's
//! result is handed over once, and that frees it.

use std::time::Duration;

use super::worker::Worker;
use crate::callback::Callback;
use crate::protocol::{Action, Completion, Endpoint, Request};
use crate::{Error, ErrorKind, Result};

impl Worker {
    /// The result, or `None` while the request is pending. It makes no progress.
    #[inline(always)]
    pub fn test(&mut self, request: Request) -> Option<Result<Completion>> {
        self.0.engine.core_mut().requests.take(request)
    }

    /// Whether the request may still use its buffer. It leaves the result where it is.
    #[inline]
    pub fn is_pending(&self, request: Request) -> bool {
        self.0.engine.core().requests.is_pending(request)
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
            match self.test(request) {
                Some(result) => return result.map_err(|error| self.explain(error)),
                None => self.wait_while_pending(request, timeout)?,
            }
        }
    }

    #[inline(never)]
    fn wait_while_pending(&mut self, request: Request, timeout: Option<Duration>) -> Result<()> {
        let has_ended = self.wait_until(timeout, |worker| !worker.is_pending(request));
        has_ended.then_some(()).ok_or_else(|| timed_out(timeout))
    }

    /// Hands the result to `callback`, during progress; also if the request has completed already. A
    /// closure of up to four words needs no allocation.
    #[inline(always)]
    pub fn on_complete(
        &mut self,
        request: Request,
        callback: impl FnOnce(&mut Worker, Result<Completion>) + Send + 'static,
    ) -> Result<()> {
        self.redirect(request, Action::Call(Callback::new(callback)))
    }

    /// Hands the result to the worker's completion queue, together with `context`.
    #[inline]
    pub fn queue_completion(&mut self, request: Request, context: u64) -> Result<()> {
        self.redirect(request, Action::Queue(context))
    }

    #[inline(always)]
    fn redirect(&mut self, request: Request, action: Action) -> Result<()> {
        let core = self.0.engine.core_mut();
        core.check_room_for_result(request.is_immediate(), core.requests.due_results())?;
        core.requests.redirect(request, action)
    }

    /// The oldest result in the completion queue, with its context. It makes no progress.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<(u64, Result<Completion>)> {
        self.0.engine.core_mut().requests.next_queued()
    }

    /// Whether the completion queue has a result.
    #[inline]
    pub fn has_completions(&self) -> bool {
        self.0.engine.core().requests.has_queued()
    }

    /// Lets the request run on and drops its result. Its buffer stays in use until it ends.
    #[inline]
    pub fn detach(&mut self, request: Request) -> Result<()> {
        self.0
            .engine
            .core_mut()
            .requests
            .redirect(request, Action::Discard)
    }

    /// Withdraws a receive that has not matched, or a send that has not left. If so it returns
    /// true, and the request completes with [`ErrorKind::Cancelled`]. Otherwise the request takes
    /// its normal course.
    pub fn cancel(&mut self, request: Request) -> Result<bool> {
        self.0.engine.cancel(request)
    }

    /// Cancels these sends to a peer, and asks the peer for those that have left and wait for their
    /// receive. Once it has made progress they fail, as does a receive that finds the payload gone. The
    /// others take their normal course.
    pub fn recall(&mut self, endpoint: Endpoint, requests: &[Request]) -> Result<()> {
        self.0.engine.recall(endpoint, requests)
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
