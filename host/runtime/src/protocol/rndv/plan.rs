//! The way of a delivery's next part, and where it lands: in the buffer itself where the lane can reach
//! that, and otherwise in a staging or bounce buffer from which it is copied on.

use memlane_plugin_api::abi::{ACCESS_LOCAL_WRITE, TRANSPORT_REGISTER_LOCAL};

use super::delivery::Delivery;
use super::landing::Landing;
use super::parts::Part;
use super::{STAGED_PARTS, check_staging, chunk_size};
use crate::memory::bounce::MAX_PIECE;
use crate::protocol::core::{Core, Lanes};
use crate::protocol::wireup;
use crate::route::Path;
use crate::wire::control::{Method, WriteFrame};
use crate::{Error, ErrorKind, Result};

/// Shorter messages are not striped.
pub(super) const SMALLEST_STRIPE: usize = 64 << 10;
/// Host memory whose registration cannot be kept is pinned in pieces, each while the last is moved.
const PINNED_PIECE: usize = 2 << 20;

/// A registration of a part of a buffer.
pub(super) struct Piece {
    /// Its lane, first byte and length.
    place: (usize, (u64, u64)),
    registration: u64,
}

/// What to do about a part that has been planned.
pub(super) enum Next {
    /// A get or a put.
    Rail(Path),
    Pull,
    Write(Box<WriteFrame>),
    /// It waits for a staging or bounce buffer.
    Stall,
    /// The rail cannot reach this side's buffer.
    TryAnotherRail,
}

impl Delivery {
    /// Chooses the way of a new part, and may shorten it.
    #[inline]
    pub(super) fn plan(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        part: &mut Part,
    ) -> Result<Next> {
        core.peers[self.peer].check_health()?;
        if !matches!(self.landing, Landing::Lane) {
            match self.plan_write(core, part)? {
                Some(next) => return Ok(next),
                None => self.stop_writes(core),
            }
        }
        part.rail = self.next_rail(core, part)?;
        let Some(rail) = part.rail else {
            return self.plan_indirect(core, lanes, part);
        };
        part.limit(core.lane_info[rail.lane].info.max_transfer as usize);
        match self.reach_buffer(core, lanes, rail.lane, part) {
            Some(local) => part.local = local,
            None => return self.plan_indirect(core, lanes, part),
        }
        Ok(Next::Rail(rail))
    }

    /// The rail for a part, which is cut to that rail's share. `None` to pull it.
    #[inline]
    fn next_rail(&mut self, core: &mut Core, part: &mut Part) -> Result<Option<Path>> {
        if self.method != Some(Method::Rails) && self.request_id.is_some() {
            return Ok(None);
        }
        let is_usable = |rail: &Path| {
            self.failed_lanes >> rail.lane & 1 == 0 && self.remote.keys.get(rail.entry).is_some()
        };
        let rails = wireup::rails_near(core, self.peer, self.buffer.device(), is_usable);
        match rails[..] {
            [] => {
                self.method = Some(Method::Stream);
                let lost = "no lane is left that can reach both buffers";
                (self.request_id.map(|_| None))
                    .ok_or_else(|| Error::new(ErrorKind::Unreachable, lost))
            }
            [_, _, ..] if self.length >= SMALLEST_STRIPE * rails.len() => {
                Ok(Some(self.stripe(core, &rails, part)))
            }
            [first, ..] => Ok(Some(first)),
        }
    }

    #[inline(never)]
    fn stripe(&self, core: &Core, rails: &[Path], part: &mut Part) -> Path {
        let rail = rails[self.turn % rails.len()];
        let bandwidth = |rail: &Path| u128::from(core.lane_info[rail.lane].info.transfer_bandwidth);
        let total = rails.iter().map(bandwidth).sum();
        part.limit((self.length as u128 * bandwidth(&rail)).div_ceil(total) as usize);
        rail
    }

    /// The registration under which `lane` can use the buffer itself for a part, if it can. That may
    /// shorten the part.
    #[inline]
    fn reach_buffer(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        lane: usize,
        part: &mut Part,
    ) -> Option<u64> {
        if !self.buffer.is_contiguous() || self.indirect_lanes >> lane & 1 != 0 {
            return None;
        }
        match self.buffer.device().is_some() || core.lane_info[lane].has(TRANSPORT_REGISTER_LOCAL) {
            true => self.register_buffer(core, lanes, lane, part),
            false => Some(0),
        }
    }

    #[inline(never)]
    fn register_buffer(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        lane: usize,
        part: &mut Part,
    ) -> Option<u64> {
        let (info, is_host) = (&core.lane_info[lane], self.buffer.device().is_none());
        let is_in_pieces = self.pieced_lanes >> lane & 1 != 0;
        let known = self.registered.iter().find(|known| known.lane == lane);
        if let Some(known) = known.filter(|_| !is_in_pieces) {
            return Some(known.registration.id);
        }
        let access = if self.is_put() { 0 } else { ACCESS_LOCAL_WRITE };
        let (whole, pays) = (
            (&self.buffer, self.length as u64),
            info.registering_pays(self.length as u64),
        );
        // SAFETY: the delivery ends it before it lets go of its buffer and its region.
        let made = unsafe {
            match (!is_in_pieces)
                .then(|| core.kept_host_key(lanes, lane, whole, self.region, access))
            {
                Some(Some(kept)) => Some(kept),
                _ if !is_host || self.region.is_some() => {
                    core.register_unkept(lanes, lane, whole, self.region, access)
                }
                _ if !pays => None,
                _ => {
                    self.pieced_lanes |= 1 << lane;
                    part.limit(PINNED_PIECE);
                    let start = self.buffer.address + part.range.start as u64;
                    let piece = (start, part.range.len() as u64);
                    // A part that found its lane busy comes again.
                    if let Some(last) = self
                        .last_piece
                        .as_ref()
                        .filter(|last| last.place == (lane, piece))
                    {
                        return Some(last.registration);
                    }
                    let made = core.register_piece(lanes, lane, piece, access);
                    self.last_piece = (made.as_ref()).map(|made| {
                        Box::new(Piece {
                            place: (lane, piece),
                            registration: made.registration.id,
                        })
                    });
                    made
                }
            }
        };
        let registration = made.as_ref().map(|made| made.registration.id);
        self.indirect_lanes |= u64::from(made.is_none()) << lane;
        self.registered.extend(made);
        registration
    }

    /// For a part that is pulled, or whose rail cannot use the buffer itself.
    #[inline(never)]
    fn plan_indirect(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        part: &mut Part,
    ) -> Result<Next> {
        match (part.rail, self.buffer.device()) {
            (Some(rail), Some(_)) if self.is_put() => return Ok(self.give_up(rail)),
            (_, Some(device)) => {
                check_staging(core, self.peer, device, self.length)?;
                if core.peers[self.peer].rndv.staged_parts >= STAGED_PARTS {
                    return Ok(Next::Stall);
                }
                part.limit(chunk_size(core, self.length));
                part.staged = Some(core.copies.staging.take(device, part.range.len())?);
                part.count_as_staged(core, self.peer);
            }
            (Some(rail), None) => {
                let Some(local) = core.bounce_key(lanes, rail.lane) else {
                    return Ok(self.give_up(rail));
                };
                part.limit(MAX_PIECE);
                (part.local, part.bounced) =
                    (local, core.registrations.bounce.take(part.range.len()));
                if part.bounced.is_none() {
                    return Ok(Next::Stall);
                }
            }
            (None, None) => {}
        }
        Ok(part.rail.map_or(Next::Pull, Next::Rail))
    }

    fn give_up(&mut self, rail: Path) -> Next {
        self.failed_lanes |= 1 << rail.lane;
        Next::TryAnotherRail
    }
}
