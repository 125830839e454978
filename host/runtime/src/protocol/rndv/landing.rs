//! Parts that the sender's GPU writes into this process's memory: into the buffer itself if the sender
//! can map that, and otherwise into a staging buffer that both map.
//!
//! Each is under a permit, so a delivery that fails knows when nothing touches its buffer any more.
//! What the sender does not write takes the next route.

use std::ops::Range;

use super::delivery::Delivery;
use super::parts::Part;
use super::plan::Next;
use super::{PartId, Rndv, STAGED_PARTS, check_staging, chunk_size};
use crate::Result;
use crate::log::log;
use crate::memory::buffer::Shape;
use crate::memory::peer_pins::{HOST_WINDOW, left_in_window};
use crate::memory::process::Process;
use crate::protocol::core::{Core, Fallback, Lanes, PeerId, violation};
use crate::wire::control::WriteFrame;
use crate::wire::key::{Share, Writer};

/// Where the next part is to land.
pub(super) enum Landing {
    /// The sender is not asked to write.
    Lane,
    Staging,
    Direct(Box<Share>),
}

impl Delivery {
    /// What the sender has offered, if its death could be seen from here.
    fn writer(&self, core: &mut Core) -> Option<Writer> {
        let (writer, peer) = (self.remote.writer?, &mut core.peers[self.peer]);
        let known = (peer.rndv.writer).get_or_insert_with(|| {
            let is_seen = peer.same_node && Process(writer.process).is_alive() == Some(true);
            (writer.process, is_seen)
        });
        (*known == (writer.process, true) && core.devices.host_sharing().is_some())
            .then_some(writer)
    }

    /// Has the sender write into the buffer itself, if it can.
    pub(super) fn land_directly(&mut self, core: &mut Core) -> bool {
        let is_possible =
            !self.is_direct_refused && self.buffer.is_contiguous() && self.writer(core).is_some();
        let share = is_possible.then(|| core.share(self.peer, self.region, self.buffer.device()));
        self.landing = share.flatten().map_or(Landing::Lane, Landing::Direct);
        matches!(self.landing, Landing::Direct(_))
    }

    /// For a payload that cannot be copied from a mapping.
    #[inline(never)]
    pub(super) fn choose_landing(&mut self, core: &mut Core) {
        self.landing = Landing::Lane;
        let Some(Writer { is_on_device, .. }) = self.writer(core) else {
            return;
        };
        if is_on_device != self.buffer.device().is_some() && self.land_directly(core) {
            return;
        }
        // A packer takes its ranges in order, and a NIC that can read the device needs no staging.
        let is_packed = (self.buffer.detail.as_ref())
            .is_some_and(|detail| matches!(detail.shape, Shape::Packed(_)));
        if is_on_device && !is_packed && self.remote.keys.is_empty() {
            self.landing = Landing::Staging;
        }
    }

    /// `plan` for a write. `None`, with the part as it was, if this side lacks what a write needs.
    #[inline(never)]
    pub(super) fn plan_write(&mut self, core: &mut Core, part: &mut Part) -> Result<Option<Next>> {
        let range = part.range.clone();
        let device = self.buffer.device().map(|device| &**device);
        let (Some(writer), Some(sharing)) = (self.remote.writer, core.devices.host_sharing())
        else {
            return Ok(None);
        };
        if core.peers[self.peer].rndv.staged_parts >= STAGED_PARTS {
            return Ok(Some(Next::Stall));
        }
        let (mut address, mut staged) = (self.buffer.address + range.start as u64, None);
        let (target, length) = match &self.landing {
            Landing::Direct(share) if device.is_some() => (Some((**share).clone()), range.len()),
            Landing::Direct(share) => {
                let length = range.len().min(left_in_window(address - share.base));
                (Some((**share).clone()), length)
            }
            _ => {
                device.map_or(Ok(()), |device| {
                    check_staging(core, self.peer, device, self.length)
                })?;
                let length = range
                    .len()
                    .min(chunk_size(core, self.length))
                    .min(HOST_WINDOW as usize);
                staged = (core.copies.staging.take_shared(device, sharing, length))
                    .inspect_err(|error| log!(INFO, "cannot share staging buffers: {error}"))
                    .ok();
                address = staged.as_ref().map_or(0, |staged| staged.address);
                (
                    staged
                        .as_ref()
                        .and_then(|staged| core.copies.staging.share_of(staged)),
                    length,
                )
            }
        };
        let is_direct = staged.is_none();
        let granted = target.and_then(|target| {
            Some((
                target,
                core.copies
                    .permits
                    .grant(sharing, Process(writer.process), is_direct)?,
            ))
        });
        let Some((target, (permit, key))) = granted else {
            core.copies.staging.give_back(staged);
            return Ok(None);
        };
        let frame = WriteFrame {
            request_id: self.request_id.unwrap_or_default(),
            part: 0,
            offset: range.start as u64,
            length: length as u64,
            target,
            address,
            is_direct,
            permit: key,
        };
        (part.staged, part.permit) = (staged, Some(permit));
        part.limit(length);
        part.count_as_staged(core, self.peer);
        Ok(Some(Next::Write(Box::new(frame))))
    }

    /// Has what is left come by the lane.
    pub(super) fn stop_writes(&mut self, core: &mut Core) {
        core.counts.fall_back(Fallback::Write);
        (self.remote.writer, self.landing) = (None, Landing::Lane);
        self.method = Some(self.method_of_parts());
    }

    fn write_refused(&mut self, core: &mut Core, range: Range<usize>, was_direct: bool) {
        if was_direct {
            core.counts.fall_back(Fallback::Write);
            self.is_direct_refused = true;
            self.choose_landing(core);
            self.method = Some(self.method_of_parts());
        } else {
            self.stop_writes(core);
        }
        match was_direct && range.len() == self.length {
            // Nothing has moved, so a mapping of the sender's buffer may still serve.
            true => self.method = None,
            false => self.uncovered.push(range),
        }
    }
}

impl Rndv {
    pub fn written(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        (peer, part): (PeerId, u64),
        is_done: bool,
    ) -> Result<()> {
        let Some(id) = self.awaited_part(peer, part, true)? else {
            return Ok(());
        };
        let part = &mut self.parts[id];
        if !(part.permit.as_ref()).is_some_and(|permit| core.copies.permits.revoke(permit)) {
            return Err(violation("it answered for a write that has not ended"));
        }
        core.copies.permits.free(part.permit.take());
        let delivery = &mut self.deliveries[part.delivery];
        delivery.pulls.retain(|pull| *pull != id);
        if is_done {
            self.part_landed(core, lanes, id);
        } else {
            delivery.write_refused(core, part.range.clone(), part.staged.is_none());
            self.part_ended(core, lanes, id, Ok(()));
        }
        // The sender's next copy overlaps with this side's.
        self.retry_stalled(core, lanes, peer);
        Ok(())
    }

    fn part_landed(&mut self, core: &mut Core, lanes: &mut Lanes, id: PartId) {
        let part = &self.parts[id];
        let device = self.deliveries[part.delivery].buffer.device();
        let sharing = match device.filter(|_| part.staged.is_none()) {
            Some(device) => device.sharing.as_ref(),
            None => core.devices.host_sharing(),
        };
        if let Some(sharing) = sharing {
            core.counts
                .add_to_named_lane(sharing.lane(), part.range.len());
        }
        self.unstage(core, lanes, id);
    }
}
