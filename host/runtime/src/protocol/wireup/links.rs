//! One connection: its hello, the choice of it for a peer's frames, and what may come on it.

use std::io::IoSlice;

use memlane_plugin_api::abi::MIN_MESSAGE;
use memlane_plugin_api::{Connection, Cookie, Outcome};

use super::rails::Connecting;
use super::{Contact, Wireup};
use crate::log::log;
use crate::protocol::core::{Core, Lanes, Link, LinkId, PeerId, Task, Turn, Waiter, violation};
use crate::protocol::tag::offload;
use crate::route::{Path, Paths, Thresholds};
use crate::wire::control::Hello;
use crate::wire::frame::{Frame, GOODBYE_FRAME, encode, hello_prefix};
use crate::wire::masked::{Purpose, mask};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct LinkLife {
    /// It may carry frames, and is not only a rail.
    pub(super) has_envelopes: bool,
    /// The peer sends its frames on this one.
    pub(super) is_heard: bool,
    /// This side sends no more on it, and reads it to its end.
    pub(super) is_shut: bool,
    /// Something malformed came on it, so nothing more is read.
    is_distrusted: bool,
    /// What is still to be sent of our hello, or what has come of the peer's.
    pub(super) hello: Vec<u8>,
    pub(super) connecting: Connecting,
}

fn new_link(peer: Option<PeerId>, path: Path, connection: Connection, life: LinkLife) -> Link {
    Link {
        peer,
        source: None,
        path,
        connection,
        is_broken: false,
        life,
    }
}

/// The peer's paths, which are found at their first use.
pub(super) fn paths<'a>(core: &'a mut Core, lanes: &mut Lanes, id: PeerId) -> &'a mut Paths {
    let peer = &mut core.peers[id];
    let find = || Paths::find(&core.lane_info, lanes, &peer.address);
    peer.life.paths.get_or_insert_with(find)
}

pub(super) fn open(
    core: &mut Core,
    lanes: &mut Lanes,
    id: PeerId,
    path: Path,
    has_envelopes: bool,
) -> Result<LinkId> {
    let peer = &mut core.peers[id];
    let (theirs, mut life) = (peer.address.contents(), LinkLife::default());
    life.has_envelopes = has_envelopes;
    if !peer.life.is_self {
        let address = mask(
            Purpose::Hello,
            peer.address.as_bytes(),
            core.address.as_bytes(),
        );
        let hello = Hello {
            to: theirs.worker,
            epoch: peer.life.epoch,
            entry: path.lane as u16,
            envelopes: has_envelopes,
            address: address.map_err(|error| Error::system("get random bytes", error))?,
        };
        encode(&hello, &mut life.hello);
    }
    let link = core.links.try_insert_with_key(|link| {
        let address = peer.address.entries()[path.entry].address;
        let connection = lanes[path.lane].connect(address, Cookie(link.to_raw()))?;
        Ok::<_, Error>(new_link(Some(id), path, connection, life))
    })?;
    let (name, label) = (|| peer.address.name(), || core.lane_info[path.lane].label());
    log!(DEBUG, "connecting to peer {} by {}", name(), label());
    peer.life.links.push(link);
    if peer.life.contact == Contact::None {
        peer.life.contact = Contact::Linked;
    }
    core.ports.add_busy(path.lane);
    (core.tasks.has_connected, core.tasks.wants_housekeeping) = (true, true);
    core.wake_peer(id);
    Ok(link)
}

/// A connection from a lane's device to itself. It belongs to no peer and carries no frames.
pub fn open_loopback(core: &mut Core, lanes: &mut Lanes, path: Path) -> Result<LinkId> {
    let address = core.address.entries()[path.entry].address;
    core.ports.add_busy(path.lane);
    core.links.try_insert_with_key(|link| {
        let connection = lanes[path.lane].connect(address, Cookie(link.to_raw()))?;
        Ok(new_link(None, path, connection, LinkLife::default()))
    })
}

/// Fixes the connection of all frames to the peer. The one on which it sends is preferred, so
/// that on TCP acknowledgements travel with data.
#[inline]
pub fn bind(core: &mut Core, lanes: &mut Lanes, id: PeerId) -> Option<LinkId> {
    (core.peers[id].route.link).or_else(|| choose_route(core, lanes, id))
}

#[cold]
fn choose_route(core: &mut Core, lanes: &mut Lanes, id: PeerId) -> Option<LinkId> {
    let links = core.peers[id].life.links.iter().copied();
    let link = (links.filter(|&link| core.links[link].life.has_envelopes))
        .min_by_key(|&link| !core.links[link].life.is_heard)?;
    let (path, connection) = (core.links[link].path, core.links[link].connection);
    paths(core, lanes, id);
    let (peer, info) = (&mut core.peers[id], &core.lane_info);
    let (route, paths) = (&mut peer.route, peer.life.paths.as_ref()?);
    route.rails = paths.rails(info, path, peer.life.recovered);
    route.crossings = paths.crossings(info, &route.rails);
    route.thresholds = Thresholds::new(&info[path.lane], path, &peer.address, core.limits.eager);
    (route.link, route.lane, route.connection) = (Some(link), path.lane, connection.0);
    route.port = core.ports.of(path.lane).clone();
    offload::ask(core, id);
    core.wake_peer(id);
    Some(link)
}

/// The peer's connection for frames, once it has some to send and that has taken its hello.
pub fn link_for_frames(core: &mut Core, lanes: &mut Lanes, id: PeerId) -> Option<LinkId> {
    let link = match core.peers[id].has_frames() {
        true => bind(core, lanes, id),
        false => core.peers[id].route.link,
    };
    link.filter(|&link| core.links[link].life.hello.is_empty())
}

/// The connection on which the peer sends its frames.
pub fn heard_link(core: &Core, id: PeerId) -> Option<LinkId> {
    let mut links = core.peers[id].life.links.iter().copied();
    links.find(|&link| core.links[link].life.is_heard)
}

/// The lane of the peer's frames.
pub fn lane_of(core: &Core, id: PeerId) -> Option<usize> {
    let peer = &core.peers[id];
    let mut links = peer.route.link.iter().chain(&peer.life.links);
    let link = links.find_map(|&link| core.links.get(link).filter(|it| it.life.has_envelopes))?;
    Some(link.path.lane)
}

/// Whether its connection for frames has taken its hello.
pub fn is_connected(core: &Core, id: PeerId) -> bool {
    let link = core.peers[id].route.link;
    (link.and_then(|link| core.links.get(link))).is_some_and(|link| link.life.hello.is_empty())
}

/// Sends the next piece of each hello that has not left.
pub fn push_hellos(core: &mut Core, lanes: &mut Lanes, id: PeerId) -> Turn {
    let mut turn = Turn::Idle;
    for index in 0..core.peers[id].life.links.len() {
        let link = core.peers[id].life.links[index];
        if core.links[link].life.hello.is_empty() {
            continue;
        }
        let mut hello = std::mem::take(&mut core.links[link].life.hello);
        let length = hello.len().min(MIN_MESSAGE - hello_prefix(true).len());
        let prefix = hello_prefix(length == hello.len());
        let pieces = [&prefix[..], &hello[..length]].map(IoSlice::new);
        if core.transmit(lanes, link, &pieces, false, Waiter::Nobody) != Outcome::Busy {
            hello = hello.split_off(length);
            (core.peers[id].life.contact, turn) = (Contact::Met, Turn::Sent);
        } else if turn == Turn::Idle {
            turn = Turn::Blocked;
        }
        core.links[link].life.hello = hello;
    }
    turn
}

/// What to do with a frame on a connection that has no `source`.
pub enum Heard {
    /// It is ignored, or kept for later.
    Done,
    /// It can only be about the connection itself.
    AboutLink,
    From(PeerId),
    /// From a peer that can no longer be answered.
    Late(PeerId),
}

pub fn hear(core: &mut Core, id: LinkId, bytes: &[u8]) -> Heard {
    let Some(link) = (core.links.get_mut(id)).filter(|link| !link.life.is_distrusted) else {
        return Heard::Done;
    };
    let Some(from) = (link.peer).filter(|_| link.life.has_envelopes && bytes != GOODBYE_FRAME)
    else {
        return Heard::AboutLink;
    };
    link.life.is_heard = true;
    let peer = &mut core.peers[from];
    if let Some(backlog) = &mut peer.life.backlog {
        backlog.keep(bytes);
        Heard::Done
    } else if peer.failure().is_some() {
        Heard::Late(from)
    } else {
        link.source = Some(from);
        Heard::From(from)
    }
}

pub fn is_trusted(core: &Core, id: LinkId) -> bool {
    (core.links.get(id)).is_some_and(|link| !link.life.is_distrusted)
}

/// Ends a connection on which something malformed came, and ignores what follows on it.
#[cold]
pub fn distrust(core: &mut Core, id: LinkId, error: Error) {
    core.break_link(id);
    let link = &mut core.links[id];
    (link.source, link.life.is_distrusted) = (None, true);
    link.life.is_heard |= link.peer.is_some() && link.life.has_envelopes;
    core.tasks.push(Task::LinkFailed(id, error));
}

impl Wireup {
    pub fn accepted(&mut self, core: &mut Core, connection: Connection) -> LinkId {
        let path = Path {
            lane: core.polled_lane,
            entry: 0,
        };
        core.ports.add_busy(path.lane);
        // The lane may have more.
        (self.has_accepted, core.tasks.wants_housekeeping) = (true, true);
        (core.links).insert(new_link(None, path, connection, LinkLife::default()))
    }

    pub fn link_frame_arrived(
        &mut self,
        core: &mut Core,
        id: LinkId,
        frame: Frame<'_>,
    ) -> Result<()> {
        match frame {
            Frame::Hello { last, bytes } => self.hello_arrived(core, id, last, bytes),
            Frame::Goodbye => {
                let cause = Error::new(ErrorKind::PeerFailed, "it has disconnected");
                core.tasks.push(Task::LinkFailed(id, cause));
                Ok(())
            }
            _ => Err(violation("a frame on a connection that may not carry it")),
        }
    }
}
