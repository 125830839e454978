//! Atomics that a NIC carries out.
//!
//! A NIC's atomics are atomic only among themselves, so the owner of a region names one NIC for it,
//! or none, once. Peers with a rail to that NIC use it directly. The others send frames as usual,
//! and the owner passes those to the same NIC, over a connection to itself.
//!
//! A NIC without 32-bit atomics could only rewrite the whole word around one, and the CPU cannot do
//! them beside it. So it is named only for memory that is to have none.

use std::collections::VecDeque;

use memlane_plugin_api::abi::{AtomicParams, Growable};
use memlane_plugin_api::{AtomicOp, Connection, Outcome};
use slotmap::SlotMap;

use super::target::atomic_ended;
use super::{NicAtomicId, OneSided, RemoteKey};
use crate::memory::handles::{Applier, Region, RegionId};
use crate::protocol::core::{Completion, LinkId, PeerId, RequestId, Rights, Task, Waiter};
use crate::protocol::wireup;
use crate::route::{Lane, Path};
use crate::wire::control::AtomicFrame;
use crate::wire::key::RailKeys;
use crate::{Error, ErrorKind, Result};

enum Origin {
    /// This side's request, and whether it wants the old value.
    Request(RequestId, bool),
    /// The peer's frame. It is one of the region's users.
    Frame(RegionId),
}

struct NicAtomic {
    peer: PeerId,
    origin: Origin,
    frame: AtomicFrame,
    path: Path,
    key: smallvec::SmallVec<[u8; 16]>,
}

#[derive(Default)]
pub(super) struct NicAtomics {
    all: SlotMap<NicAtomicId, NicAtomic>,
    /// Those that their lane was too busy to take.
    waiting: VecDeque<NicAtomicId>,
    loopbacks: Vec<LinkId>,
}

impl NicAtomics {
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

fn unreachable_nic() -> Error {
    let message = "the NIC that does this key's atomics cannot be reached";
    Error::new(ErrorKind::Unreachable, message)
}

impl OneSided<'_> {
    /// Which of the lanes that have `keys` does the region's atomics, if one does. The first call by any
    /// worker decides.
    pub(super) fn choose_applier(&self, region: &Region, keys: &RailKeys) -> Option<u16> {
        let (settings, info) = (&self.core.devices.settings, &self.core.lane_info);
        let lanes = || {
            keys.iter()
                .map(|(entry, _)| (entry, &info[usize::from(entry)]))
        };
        let is_able = |lane: &&Lane| {
            lane.has_atomics(true) && (lane.has_atomics(false) || !settings.flag("atomics32"))
        };
        let choose = || {
            let able = lanes().map(|(_, lane)| lane).filter(is_able);
            // Peers that map the memory use their CPUs.
            let is_wanted = region.share.is_none() && settings.flag("nic_atomics");
            let nearest = able
                .min_by_key(|lane| lane.host_distance)
                .filter(|_| is_wanted);
            nearest.map_or(Applier::Cpu, |lane| Applier::Nic(lane.label()))
        };
        match region.applier.get_or_init(choose) {
            Applier::Nic(label) => Some(lanes().find(|(_, lane)| lane.label() == *label)?.0),
            Applier::Cpu => None,
        }
    }

    /// The rail that leads to the NIC that does the key's atomics, if there is one.
    pub(super) fn atomic_rail(&self, key: &RemoteKey) -> Option<Path> {
        let (entry, peer) = (
            usize::from(key.atomic_entry?),
            &self.core.peers[key.endpoint.0],
        );
        let mut rails = peer
            .route
            .rails
            .iter()
            .chain(&peer.route.crossings)
            .copied();
        rails.find(|rail| rail.entry == entry && self.core.lane_info[rail.lane].has_atomics(true))
    }

    /// Starts this side's atomic on the rail from `atomic_rail`.
    pub(super) fn issue_nic_atomic(
        &mut self,
        key: &RemoteKey,
        path: Path,
        frame: AtomicFrame,
        request: RequestId,
        fetch: bool,
    ) {
        let peer = key.endpoint.0;
        let key = key.rails.as_ref().and_then(|keys| keys.get(path.entry));
        let key = key.map(smallvec::SmallVec::from_slice);
        self.core.peers[peer].rma.outstanding += 1;
        let origin = Origin::Request(request, fetch);
        self.add_nic_atomic(NicAtomic {
            peer,
            origin,
            frame,
            path,
            key: key.unwrap_or_default(),
        });
    }

    /// Passes a peer's checked frame on to the NIC of a region that it has acquired.
    pub(super) fn relay_atomic(&mut self, peer: PeerId, frame: AtomicFrame, id: RegionId) {
        let (core, lanes) = (&mut *self.core, &mut *self.lanes);
        let applier = core.regions.get(id).applier.get();
        let is_it =
            |lane: &Lane| matches!(applier, Some(Applier::Nic(label)) if lane.label() == *label);
        let lane = core.lane_info.iter().position(is_it);
        let key = lane.and_then(|lane| core.region_key(lanes, lane, id, Rights::Full));
        let Some((lane, registration)) = lane.zip(key) else {
            core.release_region(Some(id));
            return atomic_ended(core, peer, &frame, Err(unreachable_nic()));
        };
        self.add_nic_atomic(NicAtomic {
            peer,
            origin: Origin::Frame(id),
            frame,
            path: Path { lane, entry: lane },
            key: registration.key,
        });
    }

    fn add_nic_atomic(&mut self, atomic: NicAtomic) {
        let id = self.rma.nic_atomics.all.insert(atomic);
        self.post_or_keep(id);
    }

    /// Tries again those that wait.
    pub fn retry_nic_atomics(&mut self) {
        for id in std::mem::take(&mut self.rma.nic_atomics.waiting) {
            self.post_or_keep(id);
        }
    }

    /// False if it has to wait.
    fn post_or_keep(&mut self, id: NicAtomicId) -> bool {
        match self.post_nic_atomic(id) {
            Ok(Outcome::Pending) => {}
            Ok(Outcome::Busy) => {
                self.rma.nic_atomics.waiting.push_back(id);
                return false;
            }
            ended => self
                .core
                .tasks
                .push(Task::Ended(Waiter::NicAtomic(id, 0), ended.map(drop))),
        }
        true
    }

    fn post_nic_atomic(&mut self, id: NicAtomicId) -> Result<Outcome> {
        let NicAtomic {
            peer,
            ref origin,
            path,
            frame,
            ..
        } = self.rma.nic_atomics.all[id];
        if !self.core.lane_info[path.lane].has_atomics(frame.wide) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the NIC that does this key's atomics has none of 32 bits; use 64 bits, or memory \
                 that is not of the kind `nic` at an owner with MEMLANE_ATOMICS32=on",
            ));
        }
        let connection = match origin {
            Origin::Request(..) => {
                self.core.peers[peer].check_health()?;
                wireup::rail_connection(self.core, self.lanes, peer, path)?
            }
            Origin::Frame(_) => self.loopback(path)?,
        };
        self.core
            .tokens
            .with(path.lane, Waiter::NicAtomic(id, 0), |token| {
                let key = &self.rma.nic_atomics.all[id].key;
                let params = AtomicParams {
                    op: AtomicOp(frame.op),
                    width: frame.width() as u32,
                    operand: frame.operand,
                    compare: frame.compare,
                    remote: frame.address,
                    key: key.as_ptr(),
                    key_length: key.len() as u64,
                    token,
                    ..AtomicParams::EMPTY
                };
                // SAFETY: the key outlives the call.
                unsafe { self.lanes[path.lane].atomic(connection, &params) }
            })
    }

    /// The connection from a lane's device to itself.
    fn loopback(&mut self, path: Path) -> Result<Connection> {
        let (loopbacks, links) = (&mut self.rma.nic_atomics.loopbacks, &self.core.links);
        if let Some(lost) = loopbacks.iter().position(|&link| !links.contains_key(link)) {
            loopbacks.remove(lost);
            // Otherwise an atomic would wait for ever on a NIC that cannot reach itself.
            return Err(unreachable_nic());
        }
        if let Some(&link) = loopbacks.iter().find(|&&link| links[link].path == path) {
            return Ok(links[link].connection);
        }
        let link = wireup::open_loopback(self.core, self.lanes, path)?;
        loopbacks.push(link);
        Ok(self.core.links[link].connection)
    }

    pub fn nic_atomic_ended(&mut self, id: NicAtomicId, result: Result<u64>) {
        let Some(atomic) = self.rma.nic_atomics.all.remove(id) else {
            return;
        };
        while let Some(next) = self.rma.nic_atomics.waiting.pop_front() {
            if !self.post_or_keep(next) {
                self.rma.nic_atomics.waiting.rotate_right(1);
                break;
            }
        }
        match atomic.origin {
            Origin::Request(request, fetch) => {
                (self.core.counts).add_to_lane(atomic.path.lane, atomic.frame.width());
                let done = result
                    .clone()
                    .map(|old| Completion::of_value(old * u64::from(fetch)));
                self.core.requests.complete(request, done);
                self.ended(atomic.peer, result.err().filter(|_| !fetch));
            }
            Origin::Frame(region) => {
                self.core.release_region(Some(region));
                atomic_ended(self.core, atomic.peer, &atomic.frame, result);
            }
        }
    }
}
