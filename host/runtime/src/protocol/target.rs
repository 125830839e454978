//! The target's side of puts, gets and atomics that come as frames. Every range is checked against
//! its region here, whatever the initiator checked.

use memlane_plugin_api::AtomicOp;

use super::atomic::{apply_atomic, is_load};
use super::delivery::Purpose;
use super::engine::{Engine, Waiter};
use super::peer::{PeerId, violation};
use super::receive::fits_plainly;
use super::requests::Request;
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::memory::copies::Flow;
use crate::memory::regions::{MemoryHandle, RegionId};
use crate::memory::staging::Staged;
use crate::wire::control::{AtomicFrame, Control};
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame, PUSHED_CHANNEL};
use crate::{Error, Result};

#[derive(Default)]
pub struct Target {
    /// The peer's puts and atomics that have arrived and are not applied yet.
    applying: usize,
    flush_is_asked: bool,
    /// The first that failed since its last flush.
    failure: Option<Error>,
}

/// An atomic on device memory. They run one at a time, as a copy out and a copy back, so they are
/// atomic among this worker's but not against kernels.
pub struct DeviceAtomic {
    peer: PeerId,
    frame: AtomicFrame,
    buffer: Buffer,
    region: Option<RegionId>,
    staged: Option<Staged>,
    /// Known once it is copied out.
    old: Option<u64>,
}

fn nowhere() -> Buffer {
    Buffer::new(std::ptr::null(), 0)
}

impl Engine {
    /// Runs in a callback.
    pub(super) fn put_arrived(&mut self, peer: PeerId, frame: &MessageFrame<'_>) -> Result<()> {
        let (region, address) = (
            frame.envelope.word,
            frame
                .envelope
                .extra
                .ok_or_else(|| violation("a put without an address"))?,
        );
        if frame.envelope.channel == PUSHED_CHANNEL {
            return self.pushed_frame_arrived(peer, region, address, frame);
        }
        if frame.kind == BodyKind::Eager && frame.envelope.ticket.is_none() {
            let length = frame.body.len();
            let buffer = self.regions.slice(region, address, length as u64, true);
            if buffer
                .as_ref()
                .map_or(true, |buffer| fits_plainly(frame, buffer))
            {
                // SAFETY: the range lies in a registered region of host memory.
                let failure = buffer
                    .map(|_| unsafe { copy_bytes(frame.body.as_ptr(), address as *mut u8, length) })
                    .err();
                let target = &mut self.peers[peer].target;
                target.failure = target.failure.take().or(failure);
                self.consumed(peer, frame.header.len(), length);
                return Ok(());
            }
        }
        let arrival = self.keep(peer, frame)?;
        let (buffer, error) = match self
            .regions
            .slice(region, address, arrival.length as u64, true)
        {
            Ok(buffer) => (buffer, None),
            Err(error) => (nowhere(), Some(error)),
        };
        self.peers[peer].target.applying += 1;
        // SAFETY: the delivery acquires the region, which keeps its memory valid.
        unsafe { self.deliver(arrival, buffer, Purpose::Apply, error) };
        Ok(())
    }

    /// Runs in a callback.
    fn pushed_frame_arrived(
        &mut self,
        peer: PeerId,
        region: u64,
        address: u64,
        frame: &MessageFrame<'_>,
    ) -> Result<()> {
        let bytes = frame.body;
        let buffer = self
            .regions
            .slice(region, address, bytes.len() as u64, true);
        let is_on_device = buffer.as_ref().is_ok_and(|buffer| !buffer.is_plain());
        if is_on_device || frame.kind != BodyKind::Eager || frame.envelope.ticket.is_some() {
            return Err(violation("it pushed what has to be offered"));
        }
        match buffer {
            // SAFETY: the range lies in a registered region of host memory.
            Ok(_) => unsafe { copy_bytes(bytes.as_ptr(), address as *mut u8, bytes.len()) },
            Err(error) => _ = self.peers[peer].target.failure.get_or_insert(error),
        }
        Ok(())
    }

    /// A lane drops a streamed put that it refuses, without a word. Its registration lasts as long
    /// as the region, so if the region still admits the range, every byte has landed.
    pub(super) fn push_ended(
        &mut self,
        peer: PeerId,
        (region, address, length): (u64, u64, u64),
        signal: Option<AtomicFrame>,
    ) -> Result<()> {
        if let Err(error) = self.regions.slice(region, address, length, true) {
            self.peers[peer].target.failure.get_or_insert(error);
        }
        signal.map_or(Ok(()), |signal| self.atomic_asked(peer, signal))
    }

    pub(super) fn get_asked(
        &mut self,
        peer: PeerId,
        request: u64,
        region: u64,
        address: u64,
        length: u64,
    ) -> Result<()> {
        if !self.peers[peer].is_open() {
            return Ok(());
        }
        let envelope = Envelope::new(Class::Reply, request);
        let (buffer, error) = match self.regions.slice(region, address, length, false) {
            Ok(buffer) => (buffer, None),
            Err(error) => (nowhere(), Some(error)),
        };
        // SAFETY: the region is registered now, and a queued send acquires it.
        unsafe {
            match error
                .is_none()
                .then(|| self.send_directly(peer, &envelope, &[], &buffer))
                .flatten()
            {
                Some(sent) => self
                    .requests
                    .redirect(sent.unwrap_or(Request::done()), super::Notify::Nobody)?,
                None => {
                    let send = self.queue_send(peer, envelope, &[], buffer, None);
                    self.sends[send].error = self.sends[send].error.take().or(error);
                }
            }
        }
        Ok(())
    }

    pub(super) fn atomic_asked(&mut self, peer: PeerId, frame: AtomicFrame) -> Result<()> {
        if frame.op > AtomicOp::COMPARE_SWAP.0
            || !frame.address.is_multiple_of(frame.width() as u64)
        {
            return Err(violation("an unknown or misaligned atomic"));
        }
        let target = &mut self.peers[peer].target;
        if frame.signal && target.failure.is_some() {
            return Ok(());
        }
        target.applying += 1;
        match self.regions.part(
            frame.region,
            frame.address,
            frame.width() as u64,
            !is_load(&frame),
            true,
        ) {
            Ok(_)
                if MemoryHandle::from_raw(frame.region)
                    .is_some_and(|handle| self.relay_atomic(peer, frame, handle.0)) => {}
            Ok(buffer) if buffer.device().is_some() => {
                let region = self.regions.acquire(&buffer);
                self.device_atomics.push_back(DeviceAtomic {
                    peer,
                    frame,
                    buffer,
                    region,
                    staged: None,
                    old: None,
                });
                if self.device_atomics.len() == 1 {
                    self.device_atomic_stepped(Ok(()));
                }
            }
            // SAFETY: the integer is aligned and lies in a registered region of host memory.
            buffer => self.atomic_ended(
                peer,
                &frame,
                buffer.map(|_| unsafe { apply_atomic(frame.address as *mut u8, &frame) }),
            ),
        }
        Ok(())
    }

    pub(super) fn atomic_ended(&mut self, peer: PeerId, frame: &AtomicFrame, result: Result<u64>) {
        let Some(request) = frame.request else {
            return self.applied(peer, result.err());
        };
        self.queue_control(
            peer,
            Control::Fetched {
                request,
                result: result.map_err(|error| (&error).into()),
            },
            Waiter::Nobody,
        );
        self.applied(peer, None);
    }

    /// Takes the oldest device atomic one step on; `result` is that of its last step.
    pub(super) fn device_atomic_stepped(&mut self, mut result: Result<()>) {
        while let Some(atomic) = self.device_atomics.front_mut() {
            let width = atomic.frame.width();
            let copy = match (&atomic.staged, atomic.buffer.device()) {
                _ if result.is_err() || atomic.old.is_some() => None,
                (Some(staged), _) => {
                    let integer = staged.address as *mut u8;
                    // SAFETY: a staging buffer is aligned host memory, and holds the integer now.
                    let is_changed = unsafe {
                        let before = std::slice::from_raw_parts(integer, width).to_vec();
                        atomic.old = Some(apply_atomic(integer, &atomic.frame));
                        before != std::slice::from_raw_parts(integer, width)
                    };
                    // Copying the same value back could undo a kernel's store.
                    is_changed.then_some((Flow::FromHost, staged.address))
                }
                (None, device) => {
                    result = device
                        .map(|device| self.copies.staging.take(device, width))
                        .transpose()
                        .map(|staged| atomic.staged = staged);
                    atomic
                        .staged
                        .as_ref()
                        .map(|staged| (Flow::ToHost, staged.address))
                }
            };
            if let Some((flow, address)) = copy {
                // SAFETY: the atomic keeps its region and its staging buffer until the copy ends.
                return unsafe {
                    self.copies.start(
                        &atomic.buffer,
                        0,
                        width,
                        flow,
                        address,
                        Waiter::DeviceAtomic,
                    )
                };
            }
            let Some(DeviceAtomic {
                peer,
                frame,
                region,
                staged,
                old,
                ..
            }) = self.device_atomics.pop_front()
            else {
                return;
            };
            self.copies.staging.give_back(staged);
            self.release_region(region);
            self.atomic_ended(
                peer,
                &frame,
                std::mem::replace(&mut result, Ok(())).map(|()| old.unwrap_or_default()),
            );
        }
    }

    pub(super) fn applied(&mut self, id: PeerId, failure: Option<Error>) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        peer.target.applying -= 1;
        peer.target.failure = peer.target.failure.take().or(failure);
        self.answer_flush(id);
    }

    pub(super) fn flush_asked(&mut self, id: PeerId) -> Result<()> {
        if std::mem::replace(&mut self.peers[id].target.flush_is_asked, true) {
            return Err(violation("a second flush before the first was answered"));
        }
        self.answer_flush(id);
        Ok(())
    }

    fn answer_flush(&mut self, id: PeerId) {
        let target = &mut self.peers[id].target;
        if target.applying == 0 && std::mem::take(&mut target.flush_is_asked) {
            let fault = target.failure.take().map(|error| (&error).into());
            self.queue_control(id, Control::Flushed(fault), Waiter::Nobody);
        }
    }
}
