//! Making peers and their connections. A peer connects at its first use, on the quickest lane
//! that works, and takes a connection from the other side if there already is one.

use memlane_plugin_api::{Connection, Cookie};
use slotmap::Key;

use super::engine::{Engine, Notice, Task};
use super::peer::{
    Closing, Endpoint, EndpointEvent, Health, Link, LinkId, Peer, PeerId, closed_endpoint,
    violation,
};
use crate::log::log;
use crate::route::{Path, Paths, RouteReport, Thresholds};
use crate::wire::address::Address;
use crate::wire::control::Hello;
use crate::wire::frame::encode;
use crate::wire::masked::{Purpose, mask, unmask};
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// The endpoint for `address`. It makes no traffic, but refuses a peer that no lane reaches.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        if let Some(&known) = self.by_worker.get(&address.contents().worker) {
            if self.peers[known].closing.is_some() {
                return Err(Error::invalid(format!(
                    "the endpoint for peer {} is still closing; wait for that, or force it",
                    address.name()
                )));
            }
            return Ok(Endpoint(known));
        }
        let paths = Paths::find(&self.lanes, &mut self.transports, address.contents());
        if paths.reachable.is_empty() {
            return Err(self.unreachable(address, &paths));
        }
        let id = self.add_peer(
            address.clone(),
            self.epochs.next(&address.contents().worker),
        )?;
        self.peers[id].paths = Some(paths);
        Ok(Endpoint(id))
    }

    fn add_peer(&mut self, address: Address, epoch: u32) -> Result<PeerId> {
        self.check_endpoint_limit()?;
        let worker = address.contents().worker;
        let id = self.insert_peer(address, epoch);
        self.by_worker.insert(worker, id);
        Ok(id)
    }

    fn insert_peer(&mut self, address: Address, epoch: u32) -> PeerId {
        let same_node = address.contents().node == self.address.contents().node;
        self.peers
            .insert(Peer::new(address, epoch, same_node, self.limits.window))
    }

    fn unreachable(&self, address: &Address, paths: &Paths) -> Error {
        let mut reasons = paths.refused.clone();
        let mut lacking: Vec<&str> = address
            .contents()
            .entries
            .iter()
            .map(|entry| entry.lane.as_str())
            .collect();
        lacking.retain(|name| self.lanes.iter().all(|lane| lane.name() != *name));
        lacking.dedup();
        reasons.extend(
            lacking
                .iter()
                .map(|name| format!("{}: this side lacks the lane", name.escape_debug())),
        );
        if reasons.is_empty() {
            reasons.push(
                "neither side has a transport; `memlane info` says which plugins were found".into(),
            );
        }
        let settings = &self.devices.settings;
        if !settings.text("transports").is_empty() {
            reasons.push(format!(
                "lanes are limited by {}",
                settings.describe_transports()
            ));
        }
        Error::new(
            ErrorKind::Unreachable,
            format!(
                "cannot reach peer {}: {}",
                address.name(),
                reasons.join("; ")
            ),
        )
    }

    /// The peer of an endpoint that the application may still use.
    #[inline]
    pub(super) fn peer(&self, endpoint: Endpoint) -> Result<&Peer> {
        self.peers
            .get(endpoint.0)
            .filter(|peer| peer.closing.is_none())
            .ok_or_else(closed_endpoint)
    }

    /// Connects to the peer if nothing has yet, so that its death is noticed.
    #[inline]
    pub fn watch(&mut self, endpoint: Endpoint) -> Result<()> {
        let peer = self.peer(endpoint)?;
        if peer.links.is_empty() && peer.is_open() {
            self.connect_first(endpoint.0);
        }
        Ok(())
    }

    #[cold]
    fn connect_first(&mut self, id: PeerId) {
        // The peer's own connection may be waiting, and then serves both.
        self.poll_all_lanes();
        if self.peers[id].links.is_empty() {
            self.connect_next(id, None);
        }
        self.run_tasks();
    }

    /// Connects on the best path that is left. Without one, the peer is dying.
    pub(super) fn connect_next(&mut self, id: PeerId, mut last: Option<(Path, Error)>) {
        let mut kind = ErrorKind::Unreachable;
        loop {
            let label = last.as_ref().map(|(path, _)| self.lanes[path.lane].label());
            let paths = self.paths(id);
            if let (Some((path, error)), Some(label)) = (last.take(), label) {
                log!(INFO, "cannot connect by {label}: {error}");
                paths.reachable.retain(|&known| known != path);
                paths.refused.push(format!("{label}: {error}"));
                if kind == ErrorKind::Unreachable {
                    kind = error.kind();
                }
            }
            let Some(&path) = paths.reachable.first() else {
                break;
            };
            match self.open_link(id, path, true) {
                Ok(_) => return,
                Err(error) => last = Some((path, error)),
            }
        }
        let peer = &self.peers[id];
        let cause = peer
            .paths
            .as_ref()
            .map(|paths| self.unreachable(&peer.address, paths).message().to_owned());
        self.start_dying(id, Error::new(kind, cause.unwrap_or_default()));
    }

    fn paths(&mut self, id: PeerId) -> &mut Paths {
        let Peer { paths, address, .. } = &mut self.peers[id];
        paths.get_or_insert_with(|| {
            Paths::find(&self.lanes, &mut self.transports, address.contents())
        })
    }

    pub(super) fn open_link(&mut self, id: PeerId, path: Path, envelopes: bool) -> Result<LinkId> {
        let peer = &mut self.peers[id];
        let (theirs, mut hello) = (peer.address.contents(), Vec::new());
        if theirs.worker != self.address.contents().worker {
            let address = mask(
                Purpose::Hello,
                peer.address.as_bytes(),
                self.address.as_bytes(),
            )
            .map_err(|error| Error::system("get random bytes", error))?;
            encode(
                &Hello {
                    to: theirs.worker,
                    epoch: peer.epoch,
                    entry: path.lane as u16,
                    envelopes,
                    address,
                },
                &mut hello,
            );
        }
        let link = self.links.try_insert_with_key(|link| {
            let connection = self.transports[path.lane].connect(
                &theirs.entries[path.entry].address,
                Cookie(link.data().as_ffi()),
            )?;
            Ok::<_, Error>(Link::new(Some(id), path, connection, envelopes, hello))
        })?;
        log!(
            DEBUG,
            "connecting to peer {} by {}",
            peer.address.name(),
            self.lanes[path.lane].label()
        );
        peer.links.push(link);
        peer.was_linked = true;
        self.busy_lanes |= 1 << path.lane;
        self.wake_peer(id);
        Ok(link)
    }

    /// Fixes the connection of all frames to the peer. The one on which it sends is preferred, so
    /// that on TCP acknowledgements travel with data.
    pub(super) fn bind(&mut self, id: PeerId) -> Option<LinkId> {
        let peer = &self.peers[id];
        if peer.link.is_some() {
            return peer.link;
        }
        let link = peer
            .links
            .iter()
            .copied()
            .filter(|&link| self.links[link].envelopes)
            .min_by_key(|&link| !self.links[link].heard)?;
        let Link {
            path, connection, ..
        } = self.links[link];
        self.paths(id);
        let peer = &mut self.peers[id];
        peer.rails = peer.paths.as_ref()?.rails(&self.lanes, path);
        peer.crossings = peer.paths.as_ref()?.crossings(&self.lanes, &peer.rails);
        peer.thresholds = Thresholds::new(
            &self.lanes[path.lane],
            path,
            peer.address.contents(),
            self.limits.eager,
        );
        (peer.link, peer.lane, peer.connection) = (Some(link), path.lane, connection);
        self.ask_for_card(id);
        self.wake_peer(id);
        Some(link)
    }

    /// The connection for payload on one of the peer's rails.
    pub(super) fn rail_connection(&mut self, id: PeerId, rail: Path) -> Result<Connection> {
        let peer = &self.peers[id];
        let known = peer
            .link
            .iter()
            .chain(&peer.links)
            .copied()
            .find(|&link| self.links[link].path == rail);
        let link = known.map_or_else(|| self.open_link(id, rail, false), Ok)?;
        Ok(self.links[link].connection)
    }

    /// Takes the next bytes of an accepted connection's hello. Runs in a callback.
    pub(super) fn hello_arrived(&mut self, id: LinkId, last: bool, bytes: &[u8]) -> Result<()> {
        let link = &mut self.links[id];
        if link.peer.is_some() || link.hello.len() > 2 * Address::MAX_LENGTH {
            return Err(violation("a second or overlong hello"));
        }
        link.hello.extend_from_slice(bytes);
        if !last {
            return Ok(());
        }
        let hello: Hello = postcard::from_bytes(&std::mem::take(&mut link.hello))
            .map_err(|_| violation("a malformed hello"))?;
        let address = unmask(Purpose::Hello, self.address.as_bytes(), &hello.address)
            .ok_or_else(|| violation("a hello that was not made with this worker's address"))?;
        let (address, entry) = (Address::from_bytes(&address)?, usize::from(hello.entry));
        let lane = self.lanes[link.path.lane].name();
        if hello.to != self.address.contents().worker
            || address
                .contents()
                .entries
                .get(entry)
                .is_none_or(|entry| entry.lane != lane)
        {
            return Err(violation("a hello for another worker or lane"));
        }
        let peer = self.greeted_peer(address, &hello)?;
        let (link, known) = (&mut self.links[id], &mut self.peers[peer]);
        (link.peer, link.path.entry, link.envelopes) = (Some(peer), entry, hello.envelopes);
        known.links.push(id);
        (known.was_linked, known.has_met) = (true, true);
        if matches!(known.health, Health::Failed(_)) {
            self.tasks.push_back(Task::TurnAway(id));
        }
        // If a rail came first, frames may be waiting for this connection.
        self.wake_peer(peer);
        Ok(())
    }

    /// The peer that a hello belongs to. One whose endpoint has ended, or that cannot have one, gets a
    /// closed endpoint, since some of its sends may have completed already.
    fn greeted_peer(&mut self, address: Address, hello: &Hello) -> Result<PeerId> {
        let worker = address.contents().worker;
        let known = self.by_worker.get(&worker).copied();
        let is_new = match known.map(|id| (id, &mut self.peers[id])) {
            Some((_, peer)) if peer.address.as_bytes() != address.as_bytes() => {
                return Err(violation("a hello with another worker's name"));
            }
            Some((id, peer))
                if hello.epoch == peer.epoch || hello.epoch > peer.epoch && !peer.was_linked =>
            {
                peer.epoch = hello.epoch;
                return Ok(id);
            }
            Some((_, peer)) => hello.epoch > peer.epoch,
            None => hello.epoch >= self.epochs.next(&worker),
        };
        if is_new {
            if let Some(old) = known {
                let cause = format!("peer {} has closed this endpoint", address.name());
                self.start_dying(old, Error::new(ErrorKind::PeerFailed, cause));
            }
            match self.add_peer(address.clone(), hello.epoch) {
                Ok(id) => {
                    let event = EndpointEvent::Connected(Endpoint(id));
                    self.notices.push_back(Notice::Endpoint(event));
                    return Ok(id);
                }
                Err(error) => log!(WARN, "a peer is turned away: {error}"),
            }
        }
        let id = self.insert_peer(address, hello.epoch);
        let peer = &mut self.peers[id];
        (peer.health, peer.closing) = (Health::Failed(closed_endpoint()), Some(Closing::Done));
        self.closed_peers += 1;
        self.history(id).start_at(hello.epoch.saturating_add(1));
        Ok(id)
    }

    /// Why the endpoint cannot be used, if it cannot.
    pub fn endpoint_status(&self, endpoint: Endpoint) -> Result<()> {
        self.peer(endpoint)?.check_health()
    }

    pub fn endpoint_address(&self, endpoint: Endpoint) -> Result<&Address> {
        Ok(&self.peer(endpoint)?.address)
    }

    pub fn routes(&mut self, endpoint: Endpoint) -> Result<RouteReport> {
        self.watch(endpoint)?;
        self.endpoint_status(endpoint)?;
        let link = self.bind(endpoint.0).ok_or_else(closed_endpoint)?;
        let peer = &self.peers[endpoint.0];
        let mut report = crate::route::report(
            &self.lanes,
            self.links[link].path,
            &peer.rails,
            peer.thresholds,
            peer.same_node,
            &self.devices,
        );
        report
            .notes
            .extend(peer.paths.iter().flat_map(|paths| paths.refused.clone()));
        report.notes.extend(self.offload_notes(endpoint.0));
        Ok(report)
    }
}
