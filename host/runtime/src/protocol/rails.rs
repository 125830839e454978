//! Which of a peer's rails a buffer takes: the nearest ones that work.

use std::time::Duration;

use memlane_plugin_api::Name;
use smallvec::SmallVec;

use super::engine::Engine;
use super::peer::PeerId;
use crate::memory::resident::Resident;
use crate::route::{Distance, Path, Place, nearest_rails};

/// How long payload waits for a rail to connect, before it takes the others.
const PATIENCE: Duration = Duration::from_secs(2);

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
