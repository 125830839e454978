//! Fetching a rendezvous payload in parts: by `get` on the rails, or by pulling data frames. A part that
//! fails on a rail is fetched again another way.

use std::ops::Range;

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::{
    Growable, TRANSFER_OPTIONAL, TRANSFER_SINGLE_COPY, TRANSPORT_OPTIONAL_HINT,
    TRANSPORT_REGISTER_LOCAL, TRANSPORT_SINGLE_COPY_HINT, TransferParams,
};

use super::delivery::Delivery;
use super::plan::Next;
use super::{DeliveryId, PartId, Rndv};
use crate::log::log;
use crate::memory::bounce::Bounced;
use crate::memory::copies::Flow;
use crate::memory::permits::Permit;
use crate::memory::staging::Staged;
use crate::protocol::core::{Core, Fallback, Lanes, PeerId, Task, Waiter, violation};
use crate::protocol::wireup;
use crate::route::Path;
use crate::table::Table;
use crate::wire::control::{Control, Fault, WriteFrame};
use crate::{Error, ErrorKind, Result};

pub(super) type Parts = Table<PartId, Part>;

/// One of its delivery's holds.
pub(super) struct Part {
    pub delivery: DeliveryId,
    pub range: Range<usize>,
    /// `None` for a pull or a write.
    pub rail: Option<Path>,
    /// The registration of where it lands, if the rail needs one.
    pub local: u64,
    pub received: usize,
    pub staged: Option<Staged>,
    pub bounced: Option<Bounced>,
    /// Set while the sender may write it.
    pub permit: Option<Permit>,
    /// The peer in whose `staged_parts` it counts.
    staged_for: Option<PeerId>,
}

impl Part {
    fn new(delivery: DeliveryId, range: Range<usize>) -> Self {
        Self {
            delivery,
            range,
            rail: None,
            local: 0,
            received: 0,
            staged: None,
            bounced: None,
            permit: None,
            staged_for: None,
        }
    }

    /// Cuts it to at most `length` bytes.
    pub fn limit(&mut self, length: usize) {
        self.range.end = self.range.start + self.range.len().min(length);
    }

    pub fn count_as_staged(&mut self, core: &mut Core, peer: PeerId) {
        core.peers[peer].rndv.staged_parts += 1;
        self.staged_for = Some(peer);
    }

    #[inline(never)]
    fn give_back(&mut self, core: &mut Core) {
        core.registrations.bounce.give_back(self.bounced.take());
        core.copies.permits.free(self.permit.take());
        core.copies.staging.give_back(self.staged.take());
        if let Some(peer) = self.staged_for {
            core.peers[peer].rndv.staged_parts -= 1;
        }
    }

    /// It has neither a staging or bounce buffer, nor a permit.
    fn borrows_nothing(&self) -> bool {
        debug_assert!(self.staged_for.is_some() || self.staged.is_none() && self.permit.is_none());
        self.staged_for.is_none() && self.bounced.is_none()
    }
}

#[inline]
fn free_part(parts: &mut Parts, core: &mut Core, id: PartId) {
    if let Some(part) = parts.get_mut(id).filter(|part| !part.borrows_nothing()) {
        part.give_back(core);
    }
    parts.delete(id);
}

impl Delivery {
    /// Starts parts until the payload is covered, or the delivery stalls.
    #[inline]
    pub(super) fn issue_parts(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        parts: &mut Parts,
        id: DeliveryId,
    ) -> Result<()> {
        while !self.uncovered.is_empty() {
            let part_id = parts.insert_with(|| Part::new(id, self.uncovered.newest()));
            let part = &mut parts[part_id];
            let started = match self.plan(core, lanes, part) {
                Ok(Next::Rail(rail)) => self.start_on_rail(core, lanes, (part_id, part), rail),
                Ok(Next::Pull) => Ok(self.pull(core, part_id, part)),
                Ok(Next::Write(frame)) => Ok(self.ask_to_write(core, lanes, part_id, frame)),
                Ok(Next::Stall) => Ok(Outcome::Busy),
                unplanned @ (Ok(Next::TryAnotherRail) | Err(_)) => {
                    free_part(parts, core, part_id);
                    unplanned?;
                    continue;
                }
            };
            let (end, length) = (part.range.end, part.range.len());
            match (started, part.rail) {
                (Ok(Outcome::Busy), _) => {
                    free_part(parts, core, part_id);
                    self.stall(core, id);
                    break;
                }
                (Ok(Outcome::Done), Some(rail)) if part.borrows_nothing() => {
                    core.counts.add_to_lane(rail.lane, length);
                    parts.delete(part_id);
                }
                (Ok(Outcome::Pending), _) => self.holds += 1,
                (ended, _) => {
                    (core.tasks).push(Task::Ended(Waiter::Part(part_id), ended.map(drop)));
                    self.holds += 1;
                }
            }
            self.turn += 1;
            self.uncovered.cover(end);
        }
        Ok(())
    }

    /// Stops waiting for the sender once it has failed. False while that is still writing into the buffer.
    #[cold]
    pub(super) fn drop_pulls(&mut self, core: &mut Core, parts: &mut Parts) -> bool {
        for part_id in std::mem::take(&mut self.pulls) {
            let (part, permits) = (&mut parts[part_id], &mut core.copies.permits);
            if let Some(permit) = part.permit.take_if(|permit| !permits.revoke(permit)) {
                let Some(staged) = part.staged.take() else {
                    part.permit = Some(permit);
                    self.pulls.push(part_id);
                    continue;
                };
                permits.orphan(permit, staged);
            }
            free_part(parts, core, part_id);
            self.holds -= 1;
        }
        self.pulls.is_empty()
    }

    #[inline(never)]
    fn stall(&mut self, core: &mut Core, id: DeliveryId) {
        self.is_parked = true;
        core.peers[self.peer].rndv.stalled.push_back(id);
        core.retry_peer(self.peer);
    }

    #[inline(never)]
    fn pull(&mut self, core: &mut Core, id: PartId, part: &Part) -> Outcome {
        self.pulls.push(id);
        let pull = Control::Pull {
            request_id: self.request_id.unwrap_or_default(),
            part: id.to_raw(),
            offset: part.range.start as u64,
            length: part.range.len() as u64,
        };
        core.queue_control(self.peer, pull, Waiter::Nobody);
        Outcome::Pending
    }

    #[inline(never)]
    fn ask_to_write(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: PartId,
        mut frame: Box<WriteFrame>,
    ) -> Outcome {
        self.pulls.push(id);
        frame.part = id.to_raw();
        core.send_control(
            lanes,
            self.peer,
            Control::Write(frame),
            false,
            Waiter::Nobody,
        );
        Outcome::Pending
    }

    /// The address and registration of a part's staging or bounce buffer. A put's bytes are copied there.
    #[inline(never)]
    fn prepare_indirect(
        &self,
        core: &mut Core,
        lanes: &mut Lanes,
        part: &Part,
        lane: usize,
    ) -> Result<(u64, u64)> {
        let own = self.buffer.address + part.range.start as u64;
        match (&part.bounced, &part.staged) {
            (Some(bounced), _) => {
                if self.is_put() {
                    // SAFETY: the delivery keeps its buffer valid, and the piece is as long as the part.
                    unsafe {
                        (bounced.address as *mut u8)
                            .copy_from_nonoverlapping(own as *const u8, part.range.len())
                    };
                }
                Ok((bounced.address, part.local))
            }
            (None, Some(staged)) if core.lane_info[lane].has(TRANSPORT_REGISTER_LOCAL) => {
                let arena = core.copies.staging.arena_of(staged);
                let refused =
                    || Error::new(ErrorKind::Limit, "a staging buffer cannot be registered");
                let key = arena.and_then(|arena| core.own_key(lanes, lane, arena));
                Ok((staged.address, key.ok_or_else(refused)?))
            }
            (None, staged) => Ok((
                staged.as_ref().map_or(own, |staged| staged.address),
                part.local,
            )),
        }
    }

    /// Starts a get, or a put.
    fn start_on_rail(
        &self,
        core: &mut Core,
        lanes: &mut Lanes,
        (id, part): (PartId, &Part),
        rail: Path,
    ) -> Result<Outcome> {
        let offset = part.range.start as u64;
        let (local, registration) = match part.borrows_nothing() {
            true => (self.buffer.address + offset, part.local),
            false => self.prepare_indirect(core, lanes, part, rail.lane)?,
        };
        let connection = wireup::rail_connection(core, lanes, self.peer, rail)?;
        let key = self.remote.keys.get(rail.entry).unwrap_or_default();
        let is_hinted =
            part.staged.is_some() && core.lane_info[rail.lane].has(TRANSPORT_SINGLE_COPY_HINT);
        // A pull would stage device memory.
        let is_optional = self.request_id.is_some()
            && self.buffer.device().is_none()
            && core.lane_info[rail.lane].has(TRANSPORT_OPTIONAL_HINT);
        core.tokens.with(rail.lane, Waiter::Part(id), |token| {
            let params = TransferParams {
                local: local as *mut u8,
                local_registration: registration,
                length: part.range.len() as u64,
                remote: self.remote.address + offset,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token,
                flags: (TRANSFER_SINGLE_COPY * u64::from(is_hinted))
                    | (TRANSFER_OPTIONAL * u64::from(is_optional)),
                ..TransferParams::EMPTY
            };
            // SAFETY: the part holds its delivery and its staging buffer until the completion.
            unsafe { lanes[rail.lane].transfer(connection, self.is_put(), &params) }
        })
    }
}

impl Rndv {
    /// The part that a frame from `peer` names. It is gone if its delivery has failed meanwhile.
    pub(super) fn awaited_part(
        &self,
        peer: PeerId,
        part: u64,
        is_write: bool,
    ) -> Result<Option<PartId>> {
        let id = PartId::from_raw(part);
        let Some(part) = self.parts.get(id) else {
            return Ok(None);
        };
        let delivery = &self.deliveries[part.delivery];
        match delivery.peer == peer
            && delivery.pulls.contains(&id)
            && part.permit.is_some() == is_write
        {
            true => Ok(Some(id)),
            false => Err(violation("it named a part that was not pulled")),
        }
    }

    pub fn data_arrived(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        part: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let Some(id) = self.awaited_part(peer, part, false)? else {
            return Ok(());
        };
        let part = &mut self.parts[id];
        let delivery = &mut self.deliveries[part.delivery];
        if bytes.len() > part.range.len() - part.received {
            return Err(violation("it sent more data than was pulled"));
        }
        let (source, offset) = (bytes.as_ptr(), part.range.start + part.received);
        // SAFETY: the bytes fit in the part, which holds its staging buffer and its delivery. A
        // part is staged if any of the buffer is on a device.
        let unpacked = unsafe {
            match &part.staged {
                _ if delivery.error.is_some() => Ok(()),
                Some(staged) => {
                    let place = (staged.address as *mut u8).add(part.received);
                    place.copy_from_nonoverlapping(source, bytes.len());
                    Ok(())
                }
                None => delivery.buffer.unpack(offset, source, bytes.len()),
            }
        };
        if unpacked.is_err() {
            delivery.note(unpacked);
            core.tasks.push(Task::Deliver(part.delivery));
        }
        part.received += bytes.len();
        core.counts.copied.add(bytes.len());
        if part.received == part.range.len() {
            delivery.pulls.retain(|pull| *pull != id);
            core.tasks.push(Task::Ended(Waiter::Part(id), Ok(())));
        }
        Ok(())
    }

    pub fn part_aborted(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        part: u64,
        fault: Fault,
    ) -> Result<()> {
        if let Some(id) = self.awaited_part(peer, part, false)? {
            let delivery = self.parts[id].delivery;
            self.deliveries[delivery].note(Err(fault.into()));
            core.tasks.push(Task::Deliver(delivery));
        }
        Ok(())
    }

    /// The lane is done with a part.
    pub fn part_arrived(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: PartId,
        result: Result<()>,
    ) {
        let part = &self.parts[id];
        let delivery = &mut self.deliveries[part.delivery];
        let (route, range) = (&core.peers[delivery.peer].route, part.range.clone());
        let result = match (result, part.rail) {
            (Ok(()), rail) => {
                (core.counts).add_to_lane(rail.map_or(route.lane, |rail| rail.lane), range.len());
                return self.unstage(core, lanes, id);
            }
            // A message can always be pulled. A put or get has only the other rails.
            (Err(error), Some(rail))
                if delivery.request_id.is_some()
                    || error.kind() != ErrorKind::Access && route.rails.len() > 1 =>
            {
                let label = core.lane_info[rail.lane].label();
                log!(
                    INFO,
                    "a part failed on {label}, and takes another route: {error}"
                );
                delivery.failed_lanes |= 1 << rail.lane;
                delivery.uncovered.push(range);
                core.counts.fall_back(Fallback::Rail);
                Ok(())
            }
            (failed, _) => failed,
        };
        self.part_ended(core, lanes, id, result);
    }

    /// Takes a part whose bytes are here from its staging or bounce buffer, if it has one.
    pub(super) fn unstage(&mut self, core: &mut Core, lanes: &mut Lanes, id: PartId) {
        let part = &self.parts[id];
        let (delivery, range) = (&self.deliveries[part.delivery], part.range.clone());
        let staged = part.staged.as_ref().map(|staged| staged.address);
        let source = staged.or(part.bounced.as_ref().map(|bounced| bounced.address));
        let result = match source.filter(|_| delivery.error.is_none() && !delivery.is_put()) {
            Some(source) if delivery.buffer.device().is_some() => {
                let side = Flow::FromHost.at(source).for_peer(delivery.peer.to_raw());
                // SAFETY: the part holds both buffers until the copy ends.
                return unsafe { core.copy(&delivery.buffer, range, side, Waiter::Unstage(id)) };
            }
            Some(source) => {
                core.counts.copied.add(range.len());
                // SAFETY: the delivery keeps its buffer valid, and the source holds the part.
                unsafe { (delivery.buffer).unpack(range.start, source as *const u8, range.len()) }
            }
            None => Ok(()),
        };
        self.part_ended(core, lanes, id, result);
    }

    pub fn part_ended(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: PartId,
        result: Result<()>,
    ) {
        let delivery = self.parts[id].delivery;
        free_part(&mut self.parts, core, id);
        self.delivery_hold_ended(core, lanes, delivery, result);
    }
}
