//! The target's answers to gets, atomics and flushes. Each must name something that was asked of it.

use slotmap::KeyData;

use crate::memory::buffer::Buffer;
use crate::protocol::delivery::Purpose;
use crate::protocol::engine::Engine;
use crate::protocol::peer::{PeerId, violation};
use crate::protocol::requests::{Completion, RequestId, State};
use crate::wire::control::Fault;
use crate::wire::frame::{BodyKind, MessageFrame};
use crate::{Error, Result};

impl Engine {
    /// Leaves a get, or without a buffer an atomic, to the peer's answer.
    pub(super) fn await_answer(
        &mut self,
        peer: PeerId,
        request: RequestId,
        buffer: Option<Buffer>,
    ) {
        self.requests.slots[request].state = State::Asked { peer, buffer };
        let is_asked = |request| {
            (self.requests.slots.get(request))
                .is_some_and(|slot| matches!(slot.state, State::Asked { .. }))
        };
        self.peers[peer].questions.push(request, is_asked);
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
    pub(in crate::protocol) fn reply_arrived(
        &mut self,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> Result<()> {
        let length = self.checked_length(peer, frame)?;
        let (request, Some(buffer)) = self.answered(peer, frame.envelope.word, true)? else {
            return Ok(());
        };
        let arrival = self.keep_checked(peer, frame, length);
        let error = (frame.kind != BodyKind::Lost && arrival.length != buffer.length)
            .then(|| violation("an answer of the wrong length"));
        self.release_region_later(buffer.region());
        // SAFETY: a get's buffer is valid until its request completes.
        unsafe { self.deliver(arrival, buffer, Purpose::Get(request), error) };
        Ok(())
    }

    pub(in crate::protocol) fn fetched(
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

    pub(in crate::protocol) fn flushed(&mut self, id: PeerId, fault: Option<Fault>) -> Result<()> {
        if !std::mem::take(&mut self.peers[id].initiator.is_flushing) {
            return Err(violation("it answered a flush that was not asked for"));
        }
        self.one_sided_ended(id, fault.map_or(Ok(()), |fault| Err(fault.into())));
        Ok(())
    }
}
