//! The target's side of puts, gets and atomics that come as frames. Every range is checked against
//! its region here, whatever the initiator checked.

use memlane_plugin_api::AtomicOp;

use super::OneSided;
use super::atomic::{apply_atomic, is_load};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::memory::handles::Applier;
use crate::protocol::core::{Action, Core, PeerId, Waiter, violation};
use crate::protocol::eager;
use crate::protocol::rndv::{Purpose, Rndv};
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::frame::{Class, Envelope, MessageFrame, PUSHED_CHANNEL};
use crate::{Error, Result};

/// A region, an address in it and a length.
type Range = (u64, u64, u64);

#[derive(Default)]
pub(super) struct Target {
    /// The peer's puts and atomics that have arrived and are not applied yet.
    applying: usize,
    flush_is_asked: bool,
    /// The first that failed since its last flush.
    failure: Option<Error>,
}

fn note_failure(core: &mut Core, peer: PeerId, failure: Option<Error>) {
    let target = &mut core.peers[peer].rma.target;
    target.failure = target.failure.take().or(failure);
}

pub fn put_arrived(
    core: &mut Core,
    rndv: &mut Rndv,
    peer: PeerId,
    frame: &MessageFrame<'_>,
) -> Result<()> {
    let envelope = &frame.envelope;
    let address = (envelope.extra()).ok_or_else(|| violation("a put without an address"))?;
    let is_pushed = envelope.channel() == PUSHED_CHANNEL;
    let length = match is_pushed {
        true => frame.body.len(),
        false => core.checked_length(peer, frame)?,
    };
    let buffer = (core.regions).acquire_part((envelope.word, address, length as u64), true, false);
    let (region, mut result) = (buffer.as_ref().ok().and_then(Buffer::region), Ok(()));
    if envelope.is_self_contained() && buffer.as_ref().map_or(true, Buffer::is_plain) {
        // SAFETY: the range lies in a region of host memory that is acquired.
        let copied =
            buffer.map(|_| unsafe { copy_bytes(frame.body.as_ptr(), address as *mut u8, length) });
        note_failure(core, peer, copied.err());
        if !is_pushed {
            core.consumed(peer, length);
        }
    } else if is_pushed {
        result = Err(violation("it pushed what needs a rendezvous"));
    } else {
        core.peers[peer].rma.target.applying += 1;
        // SAFETY: the delivery acquires the region, which keeps its memory valid.
        unsafe { rndv.deliver_frame(core, (peer, frame, length), buffer, Purpose::Apply) };
    }
    core.release_region(region);
    result
}

impl OneSided<'_> {
    /// A lane drops a streamed put that it refuses, without a word. Its registration lasts as long
    /// as the region, so if the region still admits the range, every byte has landed.
    pub fn push_ended(
        &mut self,
        peer: PeerId,
        range: Range,
        signal: Option<AtomicFrame>,
    ) -> Result<()> {
        match self.core.regions.acquire_part(range, true, false) {
            Ok(buffer) => self.core.release_region(buffer.region()),
            Err(error) => note_failure(self.core, peer, Some(error)),
        }
        signal.map_or(Ok(()), |signal| self.atomic_asked(peer, signal))
    }

    pub fn get_asked(&mut self, peer: PeerId, request: u64, range: Range) -> Result<()> {
        let core = &mut *self.core;
        if !core.peers[peer].is_open() {
            return Ok(());
        }
        let envelope = Envelope::new(Class::Reply, 0, request, None);
        let (buffer, error) = match core.regions.acquire_part(range, false, false) {
            Ok(buffer) => (buffer, None),
            Err(error) => (Buffer::none(), Some(error)),
        };
        let frame = (error.is_none() && buffer.is_plain()).then(|| MessageFrame {
            envelope,
            header: &[],
            // SAFETY: the range lies in a region of host memory that is acquired.
            body: unsafe { buffer.bytes() },
        });
        let (region, mut result) = (buffer.region(), Ok(()));
        match frame.and_then(|frame| eager::send_now(core, self.lanes, peer, &frame)) {
            Some(sent) => result = core.requests.redirect(sent, Action::Discard),
            None => {
                self.outbox.send(core, self.lanes, self.rndv, |core| {
                    let mut message =
                        core.start_outgoing(peer, envelope, &[], buffer, Waiter::Nobody);
                    message.error = error;
                    message
                });
            }
        }
        core.release_region(region);
        result
    }

    pub fn atomic_asked(&mut self, peer: PeerId, frame: AtomicFrame) -> Result<()> {
        let width = frame.width() as u64;
        if frame.op > AtomicOp::COMPARE_SWAP.0 || !frame.address.is_multiple_of(width) {
            return Err(violation("an unknown or misaligned atomic"));
        }
        let target = &mut self.core.peers[peer].rma.target;
        if frame.signal && target.failure.is_some() {
            return Ok(());
        }
        target.applying += 1;
        let (range, regions) = ((frame.region, frame.address, width), &mut self.core.regions);
        let buffer = match regions.acquire_part(range, !is_load(&frame), true) {
            Ok(buffer) => buffer,
            Err(error) => {
                atomic_ended(self.core, peer, &frame, Err(error));
                return Ok(());
            }
        };
        let id = buffer.region().expect("a part names its region");
        match regions.get(id).applier.get_or_init(|| Applier::Cpu) {
            Applier::Nic(_) => self.relay_atomic(peer, frame, id),
            Applier::Cpu if buffer.device().is_some() => {
                self.rma
                    .add_device_atomic(self.core, (peer, frame), buffer, id)
            }
            Applier::Cpu => {
                // SAFETY: the integer is aligned, and lies in a region of host memory that is acquired.
                let old = unsafe { apply_atomic(frame.address as *mut u8, &frame) };
                self.core.release_region(Some(id));
                atomic_ended(self.core, peer, &frame, Ok(old));
            }
        }
        Ok(())
    }
}

pub(super) fn atomic_ended(
    core: &mut Core,
    peer: PeerId,
    frame: &AtomicFrame,
    result: Result<u64>,
) {
    let Some(request) = frame.request else {
        return applied(core, peer, result.err());
    };
    let result = result.map_err(|error| (&error).into());
    core.queue_control(peer, Control::Fetched { request, result }, Waiter::Nobody);
    applied(core, peer, None);
}

pub fn applied(core: &mut Core, id: PeerId, failure: Option<Error>) {
    if let Some(peer) = core.peers.get_mut(id) {
        peer.rma.target.applying -= 1;
        note_failure(core, id, failure);
        answer_flush(core, id);
    }
}

pub fn flush_asked(core: &mut Core, id: PeerId) -> Result<()> {
    if std::mem::replace(&mut core.peers[id].rma.target.flush_is_asked, true) {
        return Err(violation("a second flush before the first was answered"));
    }
    answer_flush(core, id);
    Ok(())
}

fn answer_flush(core: &mut Core, id: PeerId) {
    let target = &mut core.peers[id].rma.target;
    if target.applying == 0 && std::mem::take(&mut target.flush_is_asked) {
        let fault = target.failure.take().map(|error| (&error).into());
        core.queue_control(id, Control::Flushed(fault), Waiter::Nobody);
    }
}
