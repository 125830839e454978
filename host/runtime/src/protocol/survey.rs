//! What a worker waits for, put together from the state that the protocols keep anyway.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashSet;

use super::core::{Core, PeerId, RequestId};
use super::engine::Engine;
use super::wireup;
use crate::inspect::{self, Kind, State, Wait};
use crate::memory::allocation::HOST_KIND;
use crate::memory::buffer::Buffer;
use crate::wire::frame::BodyKind;

const MOST_ROWS: usize = 256;
const MOST_PEERS: usize = 1024;

/// A pending operation, as the protocol that has it sees it.
#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub request: RequestId,
    pub kind: Kind,
    pub peer: Option<PeerId>,
    pub wait: Wait,
    pub tag: Option<u64>,
    pub mask: Option<u64>,
    pub channel: u16,
    pub buffer: Option<&'a Buffer>,
}

pub type Visitor<'a, 'b> = &'b mut dyn FnMut(Sighting<'a>);

impl Sighting<'_> {
    pub fn new(request: RequestId, kind: Kind, peer: PeerId, wait: Wait) -> Self {
        Self {
            request,
            kind,
            peer: Some(peer),
            wait,
            tag: None,
            mask: None,
            channel: 0,
            buffer: None,
        }
    }

    fn describe(&self, core: &Core, age: Duration) -> inspect::Operation {
        let memory = |buffer: &Buffer| buffer.device().map_or(HOST_KIND, |it| it.kind()).into();
        inspect::Operation {
            kind: self.kind,
            age_ms: age.as_millis() as u64,
            peer: self.peer.and_then(|peer| name(core, peer)),
            tag: self.tag,
            mask: self.mask,
            channel: self.channel,
            size: self.buffer.map(Buffer::len),
            memory: self.buffer.map(memory),
            waits_for: self.wait,
        }
    }
}

fn name(core: &Core, peer: PeerId) -> Option<String> {
    Some(core.peers.get(peer)?.address.worker_name())
}

impl Engine {
    pub(super) fn visit_sends<'a>(&'a self, visit: Visitor<'a, '_>) {
        let view = &self.view;
        view.outbox.visit(&view.core, visit);
        view.rndv.visit_sends(visit);
        view.core.tokens.visit(visit);
    }

    fn visit<'a>(&'a self, visit: Visitor<'a, '_>) {
        let view = &self.view;
        self.visit_sends(visit);
        view.tag.visit(&view.core, visit);
        view.rndv.visit_receives(visit);
        view.rma.visit(&view.core, visit);
        for (id, peer) in view.core.peers.iter() {
            let receive = (peer.eager.receive()).map(|it| (it, Kind::Receive, Wait::Payload));
            let close = peer.close_request().map(|it| (it, Kind::Close, Wait::Turn));
            for (request, kind, wait) in receive.into_iter().chain(close) {
                visit(Sighting::new(request, kind, id, wait));
            }
        }
    }

    /// The memory that it takes is bounded, however much the worker holds.
    pub fn survey(&self, now: Duration) -> State {
        let (core, mut oldest, mut order) = (self.core(), BTreeMap::new(), 0_usize);
        self.visit(&mut |sighting| {
            let age = core.requests.age(sighting.request, now);
            // What holds the others up is not to be crowded out by them.
            let key = (sighting.wait == Wait::Turn, std::cmp::Reverse(age), order);
            order += 1;
            if oldest.len() < MOST_ROWS || oldest.last_key_value().is_some_and(|it| key < *it.0) {
                oldest.insert(key, sighting);
            }
            if oldest.len() > MOST_ROWS {
                oldest.pop_last();
            }
        });
        let (count, unexpected) = self.view.tag.unexpected();
        let unexpected = Vec::from_iter(unexpected.take(MOST_ROWS));
        let named = (oldest.values().filter_map(|sighting| sighting.peer))
            .chain(unexpected.iter().map(|arrival| arrival.peer));
        let (all, mut listed) = (core.peers.iter().map(|(id, _)| id), HashSet::default());
        let peers = named.chain(all).filter(|&id| listed.insert(id));
        State {
            operations: Vec::from_iter(oldest.iter().map(|(key, it)| it.describe(core, key.1.0))),
            operation_count: core.requests.pending_count(),
            unexpected: Vec::from_iter(unexpected.iter().map(|arrival| inspect::Unexpected {
                peer: name(core, arrival.peer),
                tag: arrival.envelope.word,
                channel: arrival.channel(),
                size: arrival.length,
                has_payload: arrival.envelope.kind() == BodyKind::Eager,
            })),
            unexpected_count: count,
            held_bytes: core.held_bytes(),
            peers: (peers
                .filter_map(|id| describe_peer(core, id))
                .take(MOST_PEERS))
            .collect(),
            peer_count: core.peers.len(),
        }
    }
}

fn describe_peer(core: &Core, id: PeerId) -> Option<inspect::Peer> {
    let peer = core.peers.get(id)?;
    let main = wireup::lane_of(core, id);
    let rails = (peer.route.rails.iter().map(|rail| rail.lane)).filter(|&it| Some(it) != main);
    let [sent_bytes, received_bytes] = peer.credits.traffic();
    Some(inspect::Peer {
        worker: peer.address.worker_name(),
        process: peer.address.contents().process.clone(),
        same_node: peer.same_node,
        state: match peer.check_health() {
            _ if peer.is_closing() => "closing".into(),
            Err(cause) => cause.message().into(),
            Ok(()) => if main.is_some() { "open" } else { "unused" }.into(),
        },
        lanes: (main.into_iter().chain(rails))
            .map(|lane| core.lane_info[lane].label())
            .collect(),
        refused: peer.refused_lanes().to_vec(),
        sent_bytes,
        received_bytes,
        credit_bytes: peer.credits.left(),
        window_bytes: peer.credits.window(),
        held_bytes: peer.credits.held(),
    })
}
