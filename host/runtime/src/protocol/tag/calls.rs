//! The application's receives and probes.

use super::{Filter, give};
use crate::memory::buffer::Buffer;
use crate::protocol::core::{Arrival, Completion, Message, Request, RequestId, Stage};
use crate::protocol::engine::Engine;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Posts a receive into a located buffer.
    ///
    /// # Safety
    /// The buffer stays valid, and is not otherwise used, until the request completes.
    #[inline(always)]
    pub unsafe fn receive(&mut self, filter: Filter, buffer: Buffer) -> Result<Request> {
        let (core, source) = (&self.view.core, filter.endpoint());
        let is_unusual = |source| core.peer(source).map_or(true, |peer| !peer.is_watched());
        if core.is_at_request_limit() || source.is_some_and(is_unusual) {
            self.admit_receive(filter.rebuilt())?;
        }
        let (view, pattern) = (&mut self.view, filter.pattern());
        let is_named = source.is_some();
        let (request, slot) = view.core.requests.start_slot(Stage::Posted { is_named });
        slot.set_buffer(buffer);
        if let Some(arrival) = view.tag.unexpected.take(pattern) {
            self.give_now(request, arrival);
        } else {
            view.tag.posted.insert(pattern, request);
            if view.tag.offload.is_on() {
                self.mirror_posted(filter.pattern(), request);
            }
        }
        Ok(Request(request))
    }

    /// Connects to the receive's source. Refuses it if that is silent or there is no room, unless its
    /// message has come: it then frees more memory than it takes.
    #[cold]
    fn admit_receive(&mut self, filter: Filter) -> Result<()> {
        match self.view.core.check_request_limit() {
            Err(error) if error.kind() == ErrorKind::NoMemory => {
                self.probe(&filter)?.map(drop).ok_or(error)
            }
            Ok(()) if filter.endpoint().is_some() => self.probe(&filter).map(drop),
            result => result,
        }
    }

    #[inline(always)]
    fn give_now(&mut self, request: RequestId, arrival: Arrival) {
        give(&mut self.view.core, &mut self.view.rndv, request, arrival);
        self.run_due_tasks();
    }

    /// Receives a message that the application holds.
    ///
    /// # Safety
    /// As for `receive`.
    pub unsafe fn receive_held(&mut self, message: Message, buffer: Buffer) -> Result<Request> {
        let arrival = self.view.core.unhold(message)?;
        let (request, slot) = self.view.core.requests.start_slot(Stage::Running);
        slot.set_buffer(buffer);
        self.give_now(request, arrival);
        Ok(Request(request))
    }

    /// Fails if there is no such message, and the filter names a peer from which nothing more can come.
    pub fn probe(&mut self, filter: &Filter) -> Result<Option<Completion>> {
        let source = filter.endpoint();
        source.map_or(Ok(()), |source| self.watch(source))?;
        if let Some(arrival) = self.view.tag.unexpected.peek(&filter.pattern()) {
            return Ok(Some(arrival.completion()));
        }
        let silence = source.and_then(|source| self.view.core.peers[source.0].silence());
        silence.map_or(Ok(None), |cause| Err(cause.clone()))
    }

    /// A matched probe.
    pub fn probe_and_hold(&mut self, filter: &Filter) -> Result<Option<(Message, Completion)>> {
        let Some(completion) = self.probe(filter)? else {
            return Ok(None);
        };
        let arrival = self.view.tag.unexpected.take(filter.pattern());
        Ok(arrival.map(|arrival| (self.view.core.hold(arrival), completion)))
    }

    /// Whether the request was a receive that has not matched, and is now cancelled.
    pub(in crate::protocol) fn cancel_receive(&mut self, request: RequestId) -> bool {
        let cause = || Error::new(ErrorKind::Cancelled, "the receive was cancelled");
        if let Some(is_cancelled) = self.cancel_mirror(request, cause) {
            return is_cancelled;
        }
        let is_posted = matches!(
            self.view.core.requests.stage(request),
            Some(Stage::Posted { .. })
        );
        if is_posted {
            self.view.tag.posted.remove(request);
            self.view.core.requests.complete(request, Err(cause()));
        }
        is_posted
    }
}
