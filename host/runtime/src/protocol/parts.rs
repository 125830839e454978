//! Fetching a rendezvous payload in parts: by `get` on the rails, or by pulling data frames.
//!
//! A part lands in the buffer itself where the lane can reach that, and otherwise in a staging
//! or bounce buffer from which it is copied on. A part that fails on a rail is fetched again
//! another way.

use std::ops::Range;

use memlane_plugin_api::Outcome;
use memlane_plugin_api::abi::{
    ACCESS_LOCAL_WRITE, Growable, TRANSPORT_REGISTER_LOCAL, TransferParams,
};
use slotmap::{Key, KeyData};
use smallvec::SmallVec;

use super::delivery::{DeliveryId, Purpose};
use super::engine::{Engine, Task, Waiter};

use super::peer::{PeerId, violation};
use super::tally::Fallback;
use crate::log::log;
use crate::memory::bounce::{Bounced, MAX_PIECE};
use crate::memory::copies::Flow;
use crate::memory::staging::Staged;
use crate::route::Path;
use crate::wire::control::{Control, Fault, Method};
use crate::{Error, ErrorKind, Result};

/// The staged parts that one peer may have under way. The bound is for each peer, so that one
/// that makes no progress cannot starve the others.
const STAGED_PARTS: usize = 8;
/// Shorter messages are not striped.
const SMALLEST_STRIPE: usize = 64 << 10;

slotmap::new_key_type! {
    pub struct PartId;
}

/// One of its delivery's holds.
pub struct Part {
    delivery: DeliveryId,
    range: Range<usize>,
    /// The rail's lane; `None` for a pull.
    lane: Option<usize>,
    received: usize,
    staged: Option<Staged>,
    bounced: Option<Bounced>,
}

impl Engine {
    /// Starts parts until the payload is covered, or the delivery stalls.
    pub(super) fn issue_parts(&mut self, id: DeliveryId) -> Result<()> {
        while let Some(range) = self.deliveries[id].todo.last().cloned() {
            let peer = self.deliveries[id].peer;
            self.peers[peer].check_health()?;
            let rail = self.next_rail(id)?;
            let mut registration = rail.and_then(|(rail, _)| self.reach_buffer(id, rail.lane));
            let is_bounced =
                registration.is_none() && self.deliveries[id].buffer.device().is_none();
            if is_bounced {
                registration = rail.and_then(|(rail, _)| self.bounce_key(rail.lane));
            }
            let delivery = &self.deliveries[id];
            let device = delivery
                .buffer
                .device()
                .filter(|_| registration.is_none())
                .cloned();
            if let (Some((rail, _)), None) = (rail, registration)
                && (device.is_none() || matches!(delivery.purpose, Purpose::Put(_)))
            {
                self.deliveries[id].failed_lanes |= 1 << rail.lane;
                continue;
            }
            let (total, mut length) = (
                delivery.length,
                range.len().min(rail.map_or(usize::MAX, |(_, share)| share)),
            );
            let mut staged = None;
            if let Some(device) = device {
                self.check_staging(peer, &device, total)?;
                if self.peers[peer].staged_parts >= STAGED_PARTS {
                    self.stall(id);
                    return Ok(());
                }
                length = length.min(self.chunk_size(total));
                staged = Some(self.copies.staging.take(&device, length)?);
                self.peers[peer].staged_parts += 1;
            }
            let mut bounced = None;
            if is_bounced && rail.is_some() {
                length = length.min(MAX_PIECE);
                bounced = self.bounce.take(length);
                if bounced.is_none() {
                    self.stall(id);
                    return Ok(());
                }
            }
            let lane = rail.map(|(rail, _)| rail.lane);
            let part = self.parts.insert(Part {
                delivery: id,
                range: range.start..range.start + length,
                lane,
                received: 0,
                staged,
                bounced,
            });
            let started = match rail {
                Some((rail, _)) => self.transfer(part, rail, registration),
                None => self.pull(part),
            };
            match started {
                Ok(Outcome::Busy) => {
                    self.free_part(part);
                    self.stall(id);
                    return Ok(());
                }
                Ok(Outcome::Pending) => {}
                ended => self
                    .tasks
                    .push_back(Task::Ended(Waiter::Part(part), ended.map(drop))),
            }
            let delivery = &mut self.deliveries[id];
            (delivery.holds, delivery.turn) = (delivery.holds + 1, delivery.turn + 1);
            delivery.todo.pop();
            delivery
                .todo
                .extend((length < range.len()).then(|| range.start + length..range.end));
        }
        Ok(())
    }

    fn stall(&mut self, id: DeliveryId) {
        let delivery = &mut self.deliveries[id];
        delivery.is_parked = true;
        let peer = &mut self.peers[delivery.peer];
        peer.stalled.push_back(id);
        if !std::mem::replace(&mut peer.listed, true) {
            self.blocked.push(delivery.peer);
        }
    }

    /// The rail for the next part and the most that it should carry, or `None` to pull it.
    fn next_rail(&mut self, id: DeliveryId) -> Result<Option<(Path, usize)>> {
        let delivery = &mut self.deliveries[id];
        if delivery.method != Some(Method::Rails) && delivery.ticket.is_some() {
            return Ok(None);
        }
        let (peer, device, failed) = (
            delivery.peer,
            delivery.buffer.device().cloned(),
            delivery.failed_lanes,
        );
        let entries: SmallVec<[usize; 8]> = delivery
            .offer
            .keys
            .iter()
            .map(|key| key.entry.into())
            .collect();
        let is_usable = |rail: &Path| failed >> rail.lane & 1 == 0 && entries.contains(&rail.entry);
        let rails = self.rails_near(peer, device.as_deref(), is_usable);
        let delivery = &mut self.deliveries[id];
        if rails.is_empty() {
            delivery.method = Some(Method::Stream);
            let lost = || {
                Error::new(
                    ErrorKind::Unreachable,
                    "no lane is left that can reach both buffers",
                )
            };
            return delivery.ticket.map(|_| None).ok_or_else(lost);
        }
        let is_striped = delivery.length >= SMALLEST_STRIPE * rails.len();
        let rail = rails[if is_striped {
            delivery.turn % rails.len()
        } else {
            0
        }];
        let bandwidth = |rail: &Path| u128::from(self.lanes[rail.lane].info.transfer_bandwidth);
        let share = if is_striped {
            (delivery.length as u128 * bandwidth(&rail)).div_ceil(rails.iter().map(bandwidth).sum())
                as usize
        } else {
            usize::MAX
        };
        Ok(Some((
            rail,
            share.min(self.lanes[rail.lane].info.max_transfer as usize),
        )))
    }

    /// The registration under which `lane` can use the delivery's buffer itself, if it can.
    fn reach_buffer(&mut self, id: DeliveryId, lane: usize) -> Option<u64> {
        let delivery = &self.deliveries[id];
        let device = delivery.buffer.device().cloned();
        if !delivery.buffer.is_contiguous() || delivery.indirect_lanes >> lane & 1 != 0 {
            return None;
        }
        if device.is_none() && !self.lanes[lane].has(TRANSPORT_REGISTER_LOCAL) {
            return Some(0);
        }
        if device.is_none()
            && delivery.region.is_none()
            && !self.lanes[lane].registering_pays(delivery.length as u64)
        {
            return None;
        }
        if let Some(lease) = delivery.leases.iter().find(|lease| lease.lane == lane) {
            return Some(lease.registration.id);
        }
        let access = if matches!(delivery.purpose, Purpose::Put(_)) {
            0
        } else {
            ACCESS_LOCAL_WRITE
        };
        let (address, length, region) = (
            delivery.buffer.address,
            delivery.length as u64,
            delivery.region,
        );
        // SAFETY: the delivery ends its leases before it lets go of its buffer and its region.
        let lease = unsafe { self.lease(lane, address, length, region, device.as_ref(), access) };
        let (delivery, registration) = (
            &mut self.deliveries[id],
            lease.as_ref().map(|lease| lease.registration.id),
        );
        delivery.indirect_lanes |= u64::from(lease.is_none()) << lane;
        delivery.leases.extend(lease);
        registration
    }

    fn pull(&mut self, id: PartId) -> Result<Outcome> {
        let part = &self.parts[id];
        let delivery = &mut self.deliveries[part.delivery];
        delivery.pulls.push(id);
        let (peer, ticket) = (delivery.peer, delivery.ticket.unwrap_or_default());
        let pull = Control::Pull {
            ticket,
            part: id.data().as_ffi(),
            offset: part.range.start as u64,
            length: part.range.len() as u64,
        };
        self.queue_control(peer, pull, Waiter::Nobody);
        Ok(Outcome::Pending)
    }

    /// Starts a get, or a put. Without `registration`, the part is staged.
    fn transfer(
        &mut self,
        id: PartId,
        rail: Path,
        mut registration: Option<u64>,
    ) -> Result<Outcome> {
        let part = &self.parts[id];
        let (delivery_id, offset, length) = (
            part.delivery,
            part.range.start as u64,
            part.range.len() as u64,
        );
        let delivery = &self.deliveries[delivery_id];
        let mut local = delivery.buffer.address + offset;
        if let Some(bounced) = &part.bounced {
            if matches!(delivery.purpose, Purpose::Put(_)) {
                // SAFETY: the delivery keeps its buffer valid, and the piece is as long as the part.
                unsafe {
                    (bounced.address as *mut u8)
                        .copy_from_nonoverlapping(local as *const u8, part.range.len())
                };
            }
            local = bounced.address;
        } else if let Some(staged) = &part.staged {
            local = staged.address;
            if self.lanes[rail.lane].has(TRANSPORT_REGISTER_LOCAL) {
                let key = self
                    .copies
                    .staging
                    .arena_of(staged)
                    .and_then(|arena| self.own_key(rail.lane, arena));
                registration = Some(key.ok_or_else(|| {
                    Error::new(ErrorKind::Limit, "a staging buffer cannot be registered")
                })?);
            }
        }
        let connection = self.rail_connection(self.deliveries[delivery_id].peer, rail)?;
        self.with_token(rail.lane, Waiter::Part(id), |engine, token| {
            let delivery = &engine.deliveries[delivery_id];
            let key = delivery
                .offer
                .keys
                .iter()
                .find(|key| usize::from(key.entry) == rail.entry)
                .map_or(&[][..], |key| &key.key);
            let params = TransferParams {
                local: local as *mut u8,
                local_registration: registration.unwrap_or(0),
                length,
                remote: delivery.offer.address + offset,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token,
                ..TransferParams::EMPTY
            };
            // SAFETY: the part holds its delivery and its staging buffer until the completion.
            unsafe {
                engine.transports[rail.lane].transfer(
                    connection,
                    matches!(delivery.purpose, Purpose::Put(_)),
                    &params,
                )
            }
        })
    }

    /// The part that a frame from `peer` names. It is gone if its delivery has failed meanwhile.
    fn pulled_part(&self, peer: PeerId, part: u64) -> Result<Option<PartId>> {
        let id = PartId::from(KeyData::from_ffi(part));
        let Some(part) = self.parts.get(id) else {
            return Ok(None);
        };
        let delivery = &self.deliveries[part.delivery];
        if delivery.peer == peer && delivery.pulls.contains(&id) {
            Ok(Some(id))
        } else {
            Err(violation("it named a part that was not pulled"))
        }
    }

    /// Runs in a callback.
    pub(super) fn data_arrived(&mut self, peer: PeerId, part: u64, bytes: &[u8]) -> Result<()> {
        let Some(id) = self.pulled_part(peer, part)? else {
            return Ok(());
        };
        let part = &mut self.parts[id];
        let delivery = &mut self.deliveries[part.delivery];
        if bytes.len() > part.range.len() - part.received {
            return Err(violation("it sent more data than was pulled"));
        }
        // SAFETY: the bytes fit in the part, which holds its staging buffer and its delivery. A
        // part is staged if any of the buffer is on a device.
        unsafe {
            match &part.staged {
                Some(staged) => (staged.address as *mut u8)
                    .add(part.received)
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
                None => delivery.buffer.unpack(
                    part.range.start + part.received,
                    bytes.as_ptr(),
                    bytes.len(),
                ),
            }
        }
        part.received += bytes.len();
        if part.received == part.range.len() {
            delivery.pulls.retain(|pull| *pull != id);
            self.tasks.push_back(Task::Ended(Waiter::Part(id), Ok(())));
        }
        Ok(())
    }

    pub(super) fn part_aborted(&mut self, peer: PeerId, part: u64, fault: Fault) -> Result<()> {
        if let Some(id) = self.pulled_part(peer, part)? {
            let delivery = self.parts[id].delivery;
            self.deliveries[delivery].error.get_or_insert(fault.into());
            self.advance_delivery(delivery);
        }
        Ok(())
    }

    /// The lane is done with a part.
    pub(super) fn part_arrived(&mut self, id: PartId, result: Result<()>) {
        let part = &self.parts[id];
        let delivery = &mut self.deliveries[part.delivery];
        let peer = &self.peers[delivery.peer];
        match (result, part.lane, &part.staged) {
            (Ok(()), lane, staged) => {
                self.tally.lanes[lane.unwrap_or(peer.lane)].add(part.range.len());
                if let Some(bounced) = part
                    .bounced
                    .as_ref()
                    .filter(|_| !matches!(delivery.purpose, Purpose::Put(_)))
                {
                    // SAFETY: the delivery keeps its buffer valid, and the piece holds the part.
                    unsafe {
                        delivery.buffer.unpack(
                            part.range.start,
                            bounced.address as *const u8,
                            part.range.len(),
                        )
                    };
                }
                if let Some(staged) = staged.as_ref().filter(|_| delivery.error.is_none()) {
                    // SAFETY: the part holds both buffers until the copy ends.
                    unsafe {
                        self.copies.start(
                            &delivery.buffer,
                            part.range.start,
                            part.range.len(),
                            Flow::FromHost,
                            staged.address,
                            Waiter::Unstage(id),
                        )
                    };
                    return;
                }
            }
            // An offer can always be pulled. A put or get has only the other rails.
            (Err(error), Some(lane), _)
                if delivery.ticket.is_some()
                    || error.kind() != ErrorKind::Access && peer.rails.len() > 1 =>
            {
                log!(
                    INFO,
                    "a part failed on {}, and takes another route: {error}",
                    self.lanes[lane].label()
                );
                delivery.failed_lanes |= 1 << lane;
                delivery.todo.push(part.range.clone());
                self.tally.fall_back(Fallback::Rail);
            }
            (Err(error), ..) => _ = delivery.error.get_or_insert(error),
        }
        self.part_ended(id, Ok(()));
    }

    pub(super) fn part_ended(&mut self, id: PartId, result: Result<()>) {
        let delivery = self.parts[id].delivery;
        self.free_part(id);
        self.delivery_hold_ended(delivery, result);
    }

    fn free_part(&mut self, id: PartId) {
        let Some(part) = self.parts.remove(id) else {
            return;
        };
        self.bounce.give_back(part.bounced);
        self.peers[self.deliveries[part.delivery].peer].staged_parts -=
            usize::from(part.staged.is_some());
        self.copies.staging.give_back(part.staged);
    }

    /// Stops waiting for the data frames of a delivery that has failed.
    pub(super) fn drop_pulls(&mut self, id: DeliveryId) {
        for part in std::mem::take(&mut self.deliveries[id].pulls) {
            self.free_part(part);
            self.deliveries[id].holds -= 1;
        }
    }
}
