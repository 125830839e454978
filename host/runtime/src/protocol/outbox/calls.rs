//! The application's sends.

use crate::Result;
use crate::memory::buffer::Buffer;
use crate::protocol::core::{Core, Endpoint, PeerId, Request, Stage, Waiter, charge};
use crate::protocol::eager;
use crate::protocol::engine::Engine;
use crate::wire::frame::{Envelope, MessageFrame};

/// A busy lane is tried again whenever this many more sends have queued for it.
const SENDS_PER_RETRY: usize = 32;

/// The message as one frame, if it can be that as it lies.
///
/// # Safety
/// The buffer is located, and valid during `'a`.
#[inline(always)]
unsafe fn as_frame<'a>(
    envelope: Envelope,
    header: &'a [u8],
    buffer: &Buffer,
) -> Option<MessageFrame<'a>> {
    if !buffer.is_plain() || !envelope.is_self_contained() {
        return None;
    }
    Some(MessageFrame {
        envelope,
        header,
        // SAFETY: the caller's promise, and it is host memory.
        body: unsafe { buffer.bytes() },
    })
}

impl Engine {
    /// Sends a located buffer within the call, or else does nothing.
    ///
    /// # Safety
    /// The buffer is valid during the call.
    #[inline(always)]
    pub unsafe fn try_send(
        &mut self,
        to: Endpoint,
        envelope: Envelope,
        header: &[u8],
        buffer: &Buffer,
    ) -> bool {
        // SAFETY: the caller's promise.
        match unsafe { as_frame(envelope, header, buffer) } {
            Some(frame) => eager::write_now(&mut self.view.core, &mut self.lanes, to.0, frame),
            None => false,
        }
    }

    /// Sends a located buffer.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the request completes.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        to: Endpoint,
        envelope: Envelope,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.try_send(to, envelope, header, &buffer) {
                // It is plain, and so owns nothing.
                std::mem::forget(buffer);
                return Ok(Request::done());
            }
            self.send_with_request(to, envelope.rebuilt(), header, buffer.rebuilt())
        }
    }

    /// # Safety
    /// As for `send`.
    #[cold]
    #[inline(never)]
    unsafe fn send_with_request(
        &mut self,
        to: Endpoint,
        envelope: Envelope,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        if let Some(frame) = unsafe { as_frame(envelope, header, &buffer) }
            && let Some(request) =
                eager::gather_now(&mut self.view.core, &mut self.lanes, to.0, &frame)
        {
            return Ok(request);
        }
        self.watch(to)?;
        self.look_for_credit(to.0, header.len() + buffer.length);
        let view = &mut self.view;
        view.core.endpoint_status(to)?;
        view.core.check_request_limit()?;
        let request = view.core.requests.start(Stage::Running);
        let message = |core: &mut Core| {
            core.start_outgoing(to.0, envelope, header, buffer, Waiter::Request(request))
        };
        let id = (view.outbox).send(&mut view.core, &mut self.lanes, &mut view.rndv, message);
        if view.outbox.is_waiting(id) {
            view.core.requests.pending(request).stage = Stage::Queued(id);
            // A sender that never waits would queue all the rest of a burst, while its receiver idles.
            if (view.core.peers[to.0].outbox.entries.len()).is_multiple_of(SENDS_PER_RETRY) {
                view.core.tasks.retry_blocked();
            }
        }
        self.run_due_tasks();
        Ok(self.view.core.requests.unless_done(request))
    }

    /// A sender that never waits has not seen the credit that came back.
    pub(in crate::protocol) fn look_for_credit(&mut self, id: PeerId, size: usize) {
        let peer = &self.view.core.peers[id];
        if peer.is_clear()
            && size < peer.route.thresholds.eager_end
            && peer.credits.left() < charge(size)
        {
            self.poll_busy_lanes();
            self.run_tasks();
        }
    }
}
