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
use memlane_plugin_api::{AtomicOp, Connection, Cookie, Outcome};
use slotmap::{Key, SlotMap};

use super::engine::{Engine, Task, Waiter};
use super::keys::RemoteKey;
use super::peer::{Link, LinkId, PeerId};
use super::requests::{Completion, RequestId};
use crate::memory::regions::{Applier, Backing, MemoryHandle, RegionId};
use crate::route::{Lane, Path};
use crate::wire::control::AtomicFrame;
use crate::{Error, ErrorKind, Result};

/// The name of memory that lies on a NIC.
pub const NIC_KIND: &str = "nic";

slotmap::new_key_type! {
    pub struct NicAtomicId;
}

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
    old: u64,
}

#[derive(Default)]
pub struct NicAtomics {
    all: SlotMap<NicAtomicId, NicAtomic>,
    /// Those that their lane was too busy to take.
    waiting: VecDeque<NicAtomicId>,
    loopbacks: Vec<LinkId>,
}

impl NicAtomics {
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn set_old_value(&mut self, id: NicAtomicId, old: u64) {
        self.all[id].old = old;
    }
}

impl Engine {
    /// Allocates on the NIC of that number among those with atomics, or else on the nearest that can.
    pub(super) fn allocate_on_nic(
        &mut self,
        device: Option<u32>,
        length: usize,
    ) -> Result<(MemoryHandle, u64)> {
        let mut lanes: Vec<_> = (0..self.lanes.len())
            .filter(|&lane| self.lanes[lane].has_atomics(true))
            .collect();
        match device {
            Some(index) => lanes = lanes.get(index as usize).copied().into_iter().collect(),
            None => lanes.sort_by_key(|&lane| self.lanes[lane].host_distance),
        }
        let mut refusal = None;
        for lane in lanes {
            match self.transports[lane].allocate(length as u64) {
                Some(Ok((base, registration))) => {
                    let id = self.regions.insert(base, length, None, Backing::Nic);
                    let (region, mut registration) =
                        (&mut self.regions.table[id], Some(registration));
                    region.applier = Applier::Nic(lane);
                    region.registrations = (0..self.lanes.len())
                        .map(|other| (other, registration.take_if(|_| other == lane)))
                        .collect();
                    return Ok((MemoryHandle(id), base));
                }
                Some(Err(error)) => refusal = refusal.or(Some(error)),
                None => {}
            }
        }
        let none =
            "this worker has no such NIC with memory of its own; `memlane info` lists its lanes";
        Err(refusal.unwrap_or_else(|| Error::new(ErrorKind::Unsupported, none)))
    }

    /// The lane whose NIC does the region's atomics. The first call decides.
    pub(super) fn choose_applier(&mut self, id: RegionId) -> Option<usize> {
        let region = &self.regions.table[id];
        if region.applier == Applier::Undecided {
            // Peers that map the memory use their CPUs, and a copied-out atomic may be under way.
            let is_free =
                !matches!(region.backing, Backing::Mappable(_)) && self.device_atomics.is_empty();
            let settings = &self.devices.settings;
            let is_able = |lane: &Lane| {
                lane.has_atomics(true) && (lane.has_atomics(false) || !settings.flag("atomics32"))
            };
            let registered = region
                .registrations
                .iter()
                .filter(|(_, registration)| registration.is_some());
            let lanes = registered
                .map(|&(lane, _)| lane)
                .filter(|&lane| is_able(&self.lanes[lane]));
            let lane = lanes.min_by_key(|&lane| self.lanes[lane].host_distance);
            let lane = lane.filter(|_| is_free && settings.flag("nic_atomics"));
            self.regions.table[id].applier = lane.map_or(Applier::Cpu, Applier::Nic);
        }
        match self.regions.table[id].applier {
            Applier::Nic(lane) => Some(lane),
            _ => None,
        }
    }

    /// The rail that leads to the NIC that does the key's atomics, if there is one.
    pub(super) fn atomic_rail(&self, key: &RemoteKey) -> Option<Path> {
        let (entry, peer) = (usize::from(key.atomic_entry?), &self.peers[key.endpoint.0]);
        let mut rails = peer.rails.iter().chain(&peer.crossings).copied();
        rails.find(|rail| rail.entry == entry && self.lanes[rail.lane].has_atomics(true))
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
        let mut keys = key.rails.iter().flat_map(|keys| keys.iter());
        let key = keys
            .find(|key| usize::from(key.entry) == path.entry)
            .map(|key| key.key.clone());
        self.peers[peer].initiator.outstanding += 1;
        let origin = Origin::Request(request, fetch);
        self.add_nic_atomic(NicAtomic {
            peer,
            origin,
            frame,
            path,
            key: key.unwrap_or_default(),
            old: 0,
        });
    }

    /// Passes a peer's checked frame on to the region's NIC. False if the CPU does its atomics.
    pub(super) fn relay_atomic(&mut self, peer: PeerId, frame: AtomicFrame, id: RegionId) -> bool {
        let Applier::Nic(lane) = self.regions.table[id].applier else {
            return false;
        };
        let key = self
            .region_key(lane, id)
            .map(|registration| registration.key)
            .unwrap_or_default();
        self.regions.table[id].users += 1;
        let path = Path { lane, entry: lane };
        self.add_nic_atomic(NicAtomic {
            peer,
            origin: Origin::Frame(id),
            frame,
            path,
            key,
            old: 0,
        });
        true
    }

    fn add_nic_atomic(&mut self, atomic: NicAtomic) {
        let id = self.nic_atomics.all.insert(atomic);
        self.post_or_keep(id);
    }

    /// Tries again those that wait.
    pub(super) fn retry_nic_atomics(&mut self) {
        for id in std::mem::take(&mut self.nic_atomics.waiting) {
            self.post_or_keep(id);
        }
    }

    /// False if it has to wait.
    fn post_or_keep(&mut self, id: NicAtomicId) -> bool {
        match self.post_nic_atomic(id) {
            Ok(Outcome::Pending) => {}
            Ok(Outcome::Busy) => {
                self.nic_atomics.waiting.push_back(id);
                return false;
            }
            ended => self
                .tasks
                .push_back(Task::Ended(Waiter::NicAtomic(id), ended.map(drop))),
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
        } = self.nic_atomics.all[id];
        if !self.lanes[path.lane].has_atomics(frame.wide) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the NIC that does this key's atomics has none of 32 bits; use 64 bits, or memory \
                 that is not of the kind `nic` at an owner with MEMLANE_ATOMICS32=on",
            ));
        }
        let connection = match origin {
            Origin::Request(..) => {
                self.peers[peer].check_health()?;
                self.rail_connection(peer, path)?
            }
            Origin::Frame(_) => self.loopback(path)?,
        };
        self.with_token(path.lane, Waiter::NicAtomic(id), |engine, token| {
            let key = &engine.nic_atomics.all[id].key;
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
            unsafe { engine.transports[path.lane].atomic(connection, &params) }
        })
    }

    /// The connection from a lane's device to itself. It belongs to no peer and carries no frames.
    fn loopback(&mut self, path: Path) -> Result<Connection> {
        let loopbacks = &mut self.nic_atomics.loopbacks;
        if let Some(lost) = loopbacks
            .iter()
            .position(|&link| !self.links.contains_key(link))
        {
            loopbacks.remove(lost);
            // Otherwise an atomic would wait for ever on a NIC that cannot reach itself.
            return Err(crate::Error::new(
                crate::ErrorKind::Unreachable,
                "the NIC that does this key's atomics cannot be reached",
            ));
        }
        if let Some(link) = loopbacks
            .iter()
            .map(|&link| &self.links[link])
            .find(|link| link.path == path)
        {
            return Ok(link.connection);
        }
        let address = &self.address.contents().entries[path.entry].address;
        let link = self.links.try_insert_with_key(|link| {
            let connection =
                self.transports[path.lane].connect(address, Cookie(link.data().as_ffi()))?;
            Ok::<_, crate::Error>(Link::new(None, path, connection, false, Vec::new()))
        })?;
        loopbacks.push(link);
        self.busy_lanes |= 1 << path.lane;
        Ok(self.links[link].connection)
    }

    pub(super) fn nic_atomic_ended(&mut self, id: NicAtomicId, result: Result<()>) {
        let Some(NicAtomic {
            peer,
            origin,
            frame,
            path,
            old,
            ..
        }) = self.nic_atomics.all.remove(id)
        else {
            return;
        };
        while let Some(next) = self.nic_atomics.waiting.pop_front() {
            if !self.post_or_keep(next) {
                self.nic_atomics.waiting.rotate_right(1);
                break;
            }
        }
        match origin {
            Origin::Request(request, fetch) => {
                self.tally.lanes[path.lane].add(frame.width());
                let completion = Completion {
                    value: old * u64::from(fetch),
                    ..Completion::default()
                };
                self.requests
                    .complete(request, result.clone().map(|()| completion));
                self.one_sided_ended(peer, if fetch { Ok(()) } else { result });
            }
            Origin::Frame(region) => {
                self.release_region(Some(region));
                self.atomic_ended(peer, &frame, result.map(|()| old));
            }
        }
    }
}
