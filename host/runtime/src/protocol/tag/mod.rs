//! Tagged messages: the receives that wait for one, and those that wait for a receive.

mod calls;
mod filter;
pub mod offload;

pub use self::filter::Filter;
use self::offload::Offload;
use super::core::{Arrival, Core, Intake, PeerId, RequestId, Runner, Waiter, charge};
use super::eager::{self, Assembled};
use super::rndv::{Purpose, Rndv};
use super::survey::{Sighting, Visitor};
use crate::inspect::{Kind, Wait};
use crate::matching::{ANY_SOURCE, Label, Posted, Unexpected};
use crate::queue::Near;
use crate::wire::control::{Control, Method};
use crate::wire::frame::{Envelope, MessageFrame, SelfContained};
use crate::{Error, Result};

pub struct Tag {
    posted: Posted<RequestId>,
    unexpected: Unexpected<Arrival>,
    pub(super) offload: Offload,
}

#[inline]
fn label(peer: PeerId, envelope: &Envelope) -> Label {
    Label {
        tag: envelope.word,
        source: peer.to_raw(),
        channel: envelope.channel(),
    }
}

/// Gives a message that was kept to a receive.
fn give(core: &mut Core, rndv: &mut Rndv, request: RequestId, arrival: Arrival) {
    match eager::complete(
        &mut core.requests,
        request,
        (arrival.peer, || arrival.frame()),
        || (),
        |_, _| false,
    ) {
        true => core.discard(arrival),
        false => deliver(core, rndv, request, arrival),
    }
}

#[cold]
fn deliver(core: &mut Core, rndv: &mut Rndv, request: RequestId, arrival: Arrival) {
    let buffer = core.requests.take_buffer(request);
    // SAFETY: a receive's buffer is valid until its request completes.
    unsafe { rndv.deliver(core, arrival, Ok(buffer), Purpose::Receive(request)) };
}

impl Tag {
    pub fn new(offload: Offload) -> Self {
        Self {
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            offload,
        }
    }

    /// Takes a self-contained message, if that needs no search, no memory and no answer. Otherwise nothing
    /// happens. It holds on to what it has looked up, which `arrived` cannot across its calls.
    #[inline(always)]
    pub fn try_arrive(
        &mut self,
        mut intake: Intake<'_>,
        message: SelfContained<'_>,
        runner: &mut impl Runner,
    ) -> bool {
        let (id, length) = (intake.peer, message.contents().len());
        if self.offload.is_on() {
            return false;
        }
        // A loop over more would take the registers that the rest needs.
        match self
            .posted
            .find_near::<2>(label(id, &message.frame().envelope))
        {
            Near::Found(entry) if intake.credits.can_consume_quietly(charge(length)) => {
                eager::complete(
                    intake.requests,
                    entry.get().1,
                    (id, || message.frame()),
                    #[inline(always)]
                    || {
                        intake.credits.consume_quietly(charge(length));
                        intake.counts.received[Method::Eager as usize].add(length);
                        entry.remove();
                    },
                    #[inline(always)]
                    |slot, due| due | intake.backlog.word() == 0 && runner.take_callback(slot),
                )
            }
            Near::Absent => {
                let Some(vacancy) = self.unexpected.vacancy() else {
                    return false;
                };
                let Some(arrival) = intake.keep(message) else {
                    return false;
                };
                intake.counts.unexpected.add(1);
                vacancy.fill((label(id, &arrival.envelope), arrival));
                true
            }
            Near::Found(_) | Near::Unknown => false,
        }
    }

    /// Takes a whole message in one frame.
    pub fn arrived(
        &mut self,
        core: &mut Core,
        rndv: &mut Rndv,
        peer: PeerId,
        frame: &MessageFrame<'_>,
    ) -> Result<()> {
        // Checked first, so that one peer's bad frame cannot cost a receive from any source.
        let length = core.checked_length(peer, frame)?;
        if self.offload.is_on() && self.offload.defers(core, peer, frame.envelope)? {
            let arrival = core.keep(peer, frame, length);
            self.offload.defer(core, arrival);
        } else {
            let request = self.posted.take(label(peer, &frame.envelope));
            self.matched(core, rndv, request, (peer, frame, length));
        }
        Ok(())
    }

    /// Gives a checked frame to the receive that was taken for it, or keeps it as unexpected.
    fn matched(
        &mut self,
        core: &mut Core,
        rndv: &mut Rndv,
        request: Option<RequestId>,
        (peer, frame, length): (PeerId, &MessageFrame<'_>, usize),
    ) {
        match request {
            Some(request)
                if eager::complete(
                    &mut core.requests,
                    request,
                    (peer, || *frame),
                    || (),
                    |_, _| false,
                ) =>
            {
                core.consumed(peer, length)
            }
            Some(request) => {
                let (buffer, purpose) = (
                    core.requests.take_buffer(request),
                    Purpose::Receive(request),
                );
                // SAFETY: a receive's buffer is valid until its request completes.
                unsafe { rndv.deliver_frame(core, (peer, frame, length), Ok(buffer), purpose) }
            }
            None => {
                let arrival = core.keep(peer, frame, length);
                self.keep_unexpected(core, peer, frame.envelope, arrival)
            }
        }
    }

    fn keep_unexpected(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        envelope: Envelope,
        mut arrival: Arrival,
    ) {
        if envelope.wants_fin_on_arrival()
            && let Some(request_id) = arrival.take_request_id()
        {
            let result = Ok(Method::Eager);
            core.queue_control(peer, Control::Fin { request_id, result }, Waiter::Nobody);
        }
        core.counts.unexpected.add(1);
        self.unexpected.push(label(peer, &envelope), arrival);
    }

    pub(super) fn all_unexpected(&mut self) -> impl Iterator<Item = &mut Arrival> {
        self.unexpected.values_mut()
    }

    /// Matches a message that was kept.
    fn match_kept(&mut self, core: &mut Core, rndv: &mut Rndv, arrival: Arrival) {
        let envelope = arrival.envelope;
        match self.posted.take(label(arrival.peer, &envelope)) {
            Some(request) => give(core, rndv, request, arrival),
            None => self.keep_unexpected(core, arrival.peer, envelope, arrival),
        }
    }

    /// The receive for a message of which only the start has come. With tag offload, only whole
    /// messages are matched.
    pub fn match_start(&mut self, peer: PeerId, envelope: &Envelope) -> Option<RequestId> {
        (!self.offload.is_on()).then(|| self.posted.take(label(peer, envelope)))?
    }

    /// Takes a message whose last fragment has come.
    pub fn assembled(&mut self, core: &mut Core, rndv: &mut Rndv, whole: Assembled) -> Result<()> {
        let (arrival, offload) = (whole.arrival, &mut self.offload);
        if let Some(request) = whole.request {
            give(core, rndv, request, arrival);
            core.release_region(whole.region);
            return Ok(());
        }
        match (offload.is_on()).then(|| offload.defers(core, arrival.peer, arrival.envelope)) {
            None | Some(Ok(false)) => self.match_kept(core, rndv, arrival),
            Some(Ok(true)) => offload.defer(core, arrival),
            Some(Err(error)) => {
                core.discard(arrival);
                return Err(error);
            }
        }
        Ok(())
    }

    pub fn visit<'a>(&self, core: &'a Core, visit: Visitor<'a, '_>) {
        for (pattern, request) in self.posted.iter() {
            let source = pattern.label.source;
            visit(Sighting {
                request,
                kind: Kind::Receive,
                peer: (source != ANY_SOURCE).then(|| PeerId::from_raw(source)),
                wait: Wait::Message,
                tag: Some(pattern.label.tag & pattern.mask),
                mask: Some(pattern.mask),
                channel: pattern.label.channel,
                buffer: core.requests.buffer(request),
            });
        }
    }

    /// How many unexpected messages there are, and those, the oldest first.
    pub fn unexpected(&self) -> (usize, impl Iterator<Item = &Arrival>) {
        (self.unexpected.len(), self.unexpected.iter())
    }

    /// Fails the posted receives that name the peer.
    pub fn fail_receives(&mut self, core: &mut Core, peer: PeerId, cause: &Error) {
        for request in self.posted.take_from(peer.to_raw()) {
            core.requests.complete(request, Err(cause.clone()));
        }
    }
}
