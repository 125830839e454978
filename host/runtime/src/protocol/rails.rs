//! Which of a peer's rails a buffer takes: the nearest ones that work. One that has failed carries
//! nothing until a new connection on it is up.

use std::time::Duration;

use memlane_plugin_api::Name;
use smallvec::SmallVec;

use super::engine::Engine;
use super::peer::{Peer, PeerId};
use crate::memory::resident::Resident;
use crate::route::{Distance, Path, Place, nearest_rails};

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
}

fn leave_out(peer: &mut Peer, failed: Path) {
    peer.rails.retain(|rail| *rail != failed);
    // Either device may be the one that failed.
    peer.crossings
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

impl Engine {
    /// The `usable` rails to the peer that are nearest to `device`, or else to this process.
    pub(super) fn rails_near(
        &mut self,
        id: PeerId,
        device: Option<&Resident>,
        usable: impl Fn(&Path) -> bool,
    ) -> SmallVec<[Path; 4]> {
        let (peer, lanes) = (&self.peers[id], &self.lanes);
        if peer.rails.len() + peer.crossings.len() < 2 {
            return peer
                .rails
                .iter()
                .chain(&peer.crossings)
                .copied()
                .filter(usable)
                .collect();
        }
        let known = &mut self.gpu_distances.0;
        let from_gpu = device.map(|device| {
            let address = device.region.pci_address;
            known
                .iter()
                .position(|(known, _)| *known == address)
                .unwrap_or_else(|| {
                    let gpu = Place::of_device(address.as_str());
                    known.push((
                        address,
                        lanes.iter().map(|lane| lane.place.distance(&gpu)).collect(),
                    ));
                    known.len() - 1
                })
        });
        let links = peer.links.iter().map(|&link| &self.links[link]);
        let late =
            links.filter(|link| link.connecting == Connecting::Late && !link.hello.is_empty());
        // It may be the peer's port that is dead, and then no other way to it is better.
        let is_late = |rail: &Path| {
            Some(rail.entry) != peer.link.map(|link| self.links[link].path.entry)
                && late.clone().any(|link| link.path.entry == rail.entry)
                || late.clone().any(|link| link.path == *rail)
        };
        let rails = peer.rails.iter().chain(&peer.crossings).copied();
        nearest_rails(
            lanes,
            rails.filter(|rail| usable(rail) && !is_late(rail)),
            |lane| from_gpu.map_or(lanes[lane].host_distance, |gpu| known[gpu].1[lane]),
        )
    }

    pub(super) fn rest_rail(&mut self, peer: PeerId, rail: Path) {
        leave_out(&mut self.peers[peer], rail);
        if !self
            .resting_rails
            .iter()
            .any(|known| (known.peer, known.rail) == (peer, rail))
        {
            self.resting_rails.push(Resting {
                peer,
                rail,
                rest: FIRST_REST,
                until: None,
            });
        }
    }

    /// Connects the rails that have rested, and gives those that are up back to their peers.
    pub(super) fn revive_rails(&mut self, now: Duration) {
        let (mut resting, mut revived) = (std::mem::take(&mut self.resting_rails), Vec::new());
        resting.retain_mut(|resting| {
            let Some(peer) = self.peers.get(resting.peer).filter(|peer| peer.is_open()) else {
                return false;
            };
            let mut links = peer.links.iter().map(|&link| &self.links[link]);
            match links.find(|link| link.path == resting.rail && !link.broken) {
                Some(link) if link.hello.is_empty() => {
                    revived.push(resting.peer);
                    return false;
                }
                None if peer.link.is_some()
                    && *resting.until.get_or_insert(now + resting.rest) <= now =>
                {
                    (resting.until, resting.rest) = (None, LONGEST_REST.min(2 * resting.rest));
                    // If this fails, it rests again.
                    let _ = self.open_link(resting.peer, resting.rail, false);
                }
                _ => {}
            }
            true
        });
        for id in revived {
            let peer = &mut self.peers[id];
            if let (Some(paths), Some(link)) = (&peer.paths, peer.link) {
                peer.rails = paths.rails(&self.lanes, self.links[link].path);
                peer.crossings = paths.crossings(&self.lanes, &peer.rails);
                let failed = resting.iter().filter(|resting| resting.peer == id);
                failed.for_each(|resting| leave_out(peer, resting.rail));
            }
        }
        self.resting_rails = resting;
    }

    /// Marks the rails that are slow to connect.
    pub(super) fn age_rails(&mut self, now: Duration) {
        for link in self
            .links
            .values_mut()
            .filter(|link| !link.envelopes && link.peer.is_some() && !link.hello.is_empty())
        {
            link.connecting = match link.connecting {
                Connecting::Begun => Connecting::Since(now),
                Connecting::Since(then) if now - then <= PATIENCE => Connecting::Since(then),
                _ => Connecting::Late,
            };
        }
    }
}
