//! Which of a peer's rails a buffer takes: the nearest ones that work. One that has failed carries
//! nothing until a new connection on it is up. A NIC that failed to connect for the envelopes is tried
//! again in the same way, and then takes the payload.

use std::sync::Arc;
use std::time::Duration;

use memlane_plugin_api::{Connection, Name};
use smallvec::SmallVec;

use super::{Wireup, links};
use crate::log::log;
use crate::memory::resident::Resident;
use crate::protocol::core::{Core, Lanes, Peer, PeerId};
use crate::route::{Distance, Path, Place, nearest_rails};
use crate::{Error, Result};

/// How long payload waits for a rail to connect, before it takes the others.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long a failed rail is left alone. It doubles with each attempt that fails.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(64);

/// A rail that has failed.
pub struct Resting {
    peer: PeerId,
    rail: Path,
    rest: Duration,
    /// When to connect again; set at the first housekeeping without a connection.
    until: Option<Duration>,
    /// Why it could not take the envelopes, until another lane has.
    cause: Option<Error>,
}

fn leave_out(peer: &mut Peer, failed: Path) {
    peer.route.rails.retain(|rail| *rail != failed);
    // Either device may be the one that failed.
    peer.route
        .crossings
        .retain(|other| other.lane != failed.lane && other.entry != failed.entry);
}

/// The distance of every lane from each GPU, by its PCI address.
#[derive(Default)]
pub struct GpuDistances(Vec<(Name, Vec<Distance>)>);

/// A connection that is only a rail, until its hello has left.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Connecting {
    #[default]
    Begun,
    Since(Duration),
    Late,
}

/// The `usable` rails to the peer that are nearest to `device`, or else to this process.
#[inline]
pub fn rails_near(
    core: &mut Core,
    id: PeerId,
    device: Option<&Arc<Resident>>,
    usable: impl Fn(&Path) -> bool,
) -> SmallVec<[Path; 4]> {
    let route = &core.peers[id].route;
    match (&route.rails[..], &route.crossings[..]) {
        ([only], []) if usable(only) => SmallVec::from_slice(&[*only]),
        _ => choose_rails(core, id, device, &usable),
    }
}

fn choose_rails(
    core: &mut Core,
    id: PeerId,
    device: Option<&Arc<Resident>>,
    usable: &dyn Fn(&Path) -> bool,
) -> SmallVec<[Path; 4]> {
    let (peer, lanes, known) = (&core.peers[id], &core.lane_info, &mut core.gpu_distances.0);
    let rails = peer
        .route
        .rails
        .iter()
        .chain(&peer.route.crossings)
        .copied();
    if rails.clone().count() < 2 {
        return rails.filter(usable).collect();
    }
    let from_gpu = device.map(|device| {
        let address = device.region.pci_address;
        (known.iter().position(|(known, _)| *known == address)).unwrap_or_else(|| {
            let gpu = Place::of_device(address.as_str());
            let distances = lanes.iter().map(|lane| lane.place.distance(&gpu));
            known.push((address, distances.collect()));
            known.len() - 1
        })
    });
    let links = peer.life.links.iter().map(|&link| &core.links[link]);
    let late = links
        .filter(|link| link.life.connecting == Connecting::Late && !link.life.hello.is_empty());
    // It may be the peer's port that is dead, and then no other way to it is better.
    let is_late = |rail: &Path| {
        Some(rail.entry) != peer.route.link.map(|link| core.links[link].path.entry)
            && late.clone().any(|link| link.path.entry == rail.entry)
            || late.clone().any(|link| link.path == *rail)
    };
    nearest_rails(
        lanes,
        rails.filter(|rail| usable(rail) && !is_late(rail)),
        |lane| from_gpu.map_or(lanes[lane].host_distance, |gpu| known[gpu].1[lane]),
    )
}

/// The connection for payload on one of the peer's rails.
#[inline]
pub fn rail_connection(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    rail: Path,
) -> Result<Connection> {
    match core.peers[id].route.link.map(|link| &core.links[link]) {
        Some(link) if link.path == rail => Ok(link.connection),
        _ => other_connection(core, lanes, id, rail),
    }
}

#[inline(never)]
fn other_connection(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    rail: Path,
) -> Result<Connection> {
    let mut known = core.peers[id].life.links.iter().copied();
    let known = known.find(|&link| core.links[link].path == rail);
    let link = known.map_or_else(|| links::open(core, lanes, id, rail, false), Ok)?;
    Ok(core.links[link].connection)
}

/// Marks the rails that are slow to connect.
pub(super) fn age(core: &mut Core, now: Duration) {
    let links = core.links.values_mut().filter(|link| link.peer.is_some());
    let lives = links.map(|link| &mut link.life);
    for life in lives.filter(|life| !life.has_envelopes && !life.hello.is_empty()) {
        life.connecting = match life.connecting {
            Connecting::Begun => Connecting::Since(now),
            Connecting::Since(then) if now - then <= PATIENCE => Connecting::Since(then),
            _ => Connecting::Late,
        };
    }
}

impl Wireup {
    pub(super) fn rest_rail(&mut self, core: &mut Core, peer: PeerId, rail: Path) {
        if !(self.resting_rails.iter()).any(|known| (known.peer, known.rail) == (peer, rail)) {
            self.resting_rails.push(Resting {
                peer,
                rail,
                rest: FIRST_REST,
                until: None,
                cause: None,
            });
        }
        let recovered = &mut core.peers[peer].life.recovered;
        match recovered.take_if(|known| *known == rail) {
            Some(_) => self.choose_again(core, peer),
            None => leave_out(&mut core.peers[peer], rail),
        }
    }

    /// A path has failed before it took the envelopes.
    pub(super) fn note_fall(&mut self, core: &mut Core, peer: PeerId, path: Path, cause: &Error) {
        if core.lane_info[path.lane].is_one_sided() {
            self.rest_rail(core, peer, path);
            let mut resting = self.resting_rails.iter_mut().rev();
            if let Some(resting) = resting.find(|known| (known.peer, known.rail) == (peer, path)) {
                resting.cause = Some(cause.clone());
            }
        }
    }

    /// Either side has connected the rail.
    pub(super) fn rail_is_up(&self, core: &mut Core, id: PeerId, rail: Path) {
        let life = &mut core.peers[id].life;
        if core.lane_info[rail.lane].is_one_sided() {
            life.recovered.get_or_insert(rail);
            if let Some(paths) = (life.paths.as_mut()).filter(|all| !all.reachable.contains(&rail))
            {
                paths.reachable.push(rail);
            }
            self.choose_again(core, id);
        }
    }

    fn choose_again(&self, core: &mut Core, id: PeerId) {
        let peer = &mut core.peers[id];
        if let (Some(paths), Some(link)) = (&peer.life.paths, peer.route.link) {
            let (lanes, envelopes) = (&core.lane_info, core.links[link].path);
            peer.route.rails = paths.rails(lanes, envelopes, peer.life.recovered);
            peer.route.crossings = paths.crossings(lanes, &peer.route.rails);
            let failed = (self.resting_rails.iter()).filter(|resting| resting.peer == id);
            failed.for_each(|resting| leave_out(peer, resting.rail));
        }
    }

    /// Connects the rails that have rested, and gives those that are up back to their peers.
    pub(super) fn revive_rails(&mut self, core: &mut Core, lanes: &mut Lanes, now: Duration) {
        let mut revived = Vec::new();
        self.resting_rails.retain_mut(|resting| {
            let Some(peer) = core.peers.get(resting.peer).filter(|peer| peer.is_open()) else {
                return false;
            };
            let mut links = peer.life.links.iter().map(|&link| &core.links[link]);
            // Until another lane is up, the peer may simply be dead.
            let up = (links.clone()).find(|link| link.life.has_envelopes && link.life.hello.is_empty());
            if let Some(slower) = up.map(|link| &core.lane_info[link.path.lane])
                && let Some(cause) = resting.cause.take()
                && !slower.is_one_sided()
                && !std::mem::replace(&mut self.has_warned, true)
            {
                let (name, nic) = (peer.address.name(), core.lane_info[resting.rail.lane].label());
                log!(
                    WARN,
                    "peer {name} is reached by {}, because {nic} has failed: {cause}. That is tried again; \
                     for other peers, see MEMLANE_LOG=info",
                    slower.label()
                );
            }
            match links.find(|link| link.path == resting.rail && !link.is_broken) {
                Some(link) if link.life.hello.is_empty() => {
                    revived.push((resting.peer, resting.rail));
                    return false;
                }
                None if peer.route.link.is_some()
                    && *resting.until.get_or_insert(now + resting.rest) <= now =>
                {
                    (resting.until, resting.rest) = (None, LONGEST_REST.min(2 * resting.rest));
                    // If this fails, it rests again.
                    let _ = links::open(core, lanes, resting.peer, resting.rail, false);
                }
                _ => {}
            }
            true
        });
        for (id, rail) in revived {
            self.rail_is_up(core, id, rail);
            self.choose_again(core, id);
        }
    }
}
