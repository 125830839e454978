//! The records in a shared-memory ring, and the words beside it. The input plays the producer,
//! against a real transport that has memory registered and starts gets of its own.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use memlane_plugin_api::{Connection, Error, Events, Plugin, Region, Status, Token, Transport};
use slab::Slab;
use zerocopy::FromZeros;

use crate::bulk::Bulk;
use crate::events::{Event, blank_transfer, host, record};
use crate::guarded::Guarded;
use crate::input::{Input, piece};
use crate::layout::{Channel, Hub, JOBS, Pair, REGISTRATIONS};
use crate::link::{Greeting, Link, MESSAGE, Stage};
use crate::ring::{Cells, Producer};
use crate::segment::Segment;
use crate::transport::ShmTransport;
use crate::{Shm, socket};

/// The length of the registered memory.
const EXPOSED: usize = 64 << 10;
const ASK: u8 = 2;

const WRITE: u8 = 0;
const FORGE: u8 = 1;
const PROGRESS: u8 = 2;
const GET: u8 = 3;
const CLAIM: u8 = 4;
const CONSUME: u8 = 5;
const ATTENTION: u8 = 6;

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let (is_sound, events) = record(play, bytes);
    let mut completed = BTreeSet::new();
    for event in &events {
        if let Event::Completed(token, _) = event {
            assert!(completed.insert(token.0), "a get completed twice");
        }
    }
    is_sound
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let write = |kind, padding: u16, words: &[u64]| {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let head = [&[WRITE, kind][..], &padding.to_le_bytes()].concat();
        [head, piece(&bytes), vec![PROGRESS]].concat()
    };
    let (job, key) = (1 << 32, REGISTRATIONS as u64);
    let get = [&[GET, 100, 0][..], &piece(&key.to_le_bytes())].concat();
    let claim = [&[CLAIM, 0][..], &(1_u64 << 38 | 4).to_le_bytes()].concat();
    let scripts = [
        [
            write(MESSAGE, 0, &[7]),
            write(MESSAGE, 20_000, &[7]).repeat(4),
        ],
        [get.clone(), write(3, 100, &[job, 0, 100, u64::MAX])],
        [get.clone(), write(3, 0, &[job, 0, 100, 1])],
        [get.clone(), write(4, 0, &[job, 0, 100, 0])],
        [get, write(5, 0, &[job])],
        [claim.clone(), write(ASK, 0, &[job, key, 0, 16_000, 0, 0])],
        [claim.clone(), write(ASK, 0, &[job, key, 0, 16_000, 0, 1])],
        [claim, write(ASK, 0, &[job, key, 0, 16_000, 8, 0, 7, 0])],
    ];
    scripts.map(|script| script.concat()).into()
}

/// A transport with one link, and the peer's view of their rings. Memory files stand where
/// sockets would.
fn connected() -> (ShmTransport, Segment<Pair>) {
    let plugin = Arc::new(Shm::open(host()).unwrap());
    let (hub, hub_fd) = Segment::<Hub>::create("hub").unwrap();
    let (pair, pair_fd) = Segment::<Pair>::create("rings").unwrap();
    let inert = || hub_fd.try_clone().unwrap();
    let peer_hub = Segment::create("peer").unwrap().0;
    let mut link = Link::new(pair, inert(), Greeting::Answer, Some(peer_hub), &plugin);
    link.greeting = None;
    link.outgoing().attention.0.store(0, Relaxed);
    let transport = ShmTransport {
        links: Slab::from_iter([(0, link)]),
        polled: vec![0],
        working: Vec::new(),
        hub,
        bulk: Bulk::new(),
        last_parking: Instant::now(),
        sleeps: 0,
        callers: Slab::new(),
        address: socket::Address::new_zeroed(),
        listener: inert(),
        epoll: inert(),
        timer: inert(),
        hub_fd,
        spares: Vec::new(),
        is_starved: false,
        ready: Vec::new(),
        plugin,
    };
    (transport, Segment::open(pair_fd.as_fd()).unwrap())
}

/// Returns whether the transport still trusts its peer.
fn play(bytes: &[u8], events: &mut Events<'_>) -> bool {
    let (mut exposed, mut buffers) = (Guarded::new(EXPOSED), Vec::new());
    let (mut transport, pair) = connected();
    let ([theirs, ours], mut producer) = (&pair.0, Producer::default());
    let region = Region::host(exposed.start() as u64, EXPOSED as u64);
    // SAFETY: the transport ends before the buffer does.
    unsafe { transport.register(&region, ACCESS_REMOTE_READ) }.unwrap();
    let mut input = Input(bytes);
    for _ in 0..64 {
        if input.is_empty() {
            break;
        }
        match input.byte() % 8 {
            WRITE => write(&mut producer, theirs, region.base, &mut input),
            FORGE => {
                let position = producer.position() + u64::from(input.byte());
                let word = position << 32 | u64::from(u32::from_le_bytes(input.array()));
                theirs.store(position as usize % Channel::COUNT, word, Relaxed);
            }
            GET => {
                let mut get = blank_transfer();
                (get.length, get.key) = (input.length().max(1), input.piece());
                let mut buffer = Guarded::new(get.length);
                (get.local, get.token) = (buffer.start(), Token(buffers.len() as u64 + 1));
                buffers.push(buffer);
                // SAFETY: as above.
                _ = unsafe { transport.get(Connection(0), &get) };
            }
            CLAIM => {
                let job = usize::from(input.byte()) % (2 * JOBS);
                let word = &[ours, theirs][job / JOBS].claims[job % JOBS].0;
                word.store(u64::from_le_bytes(input.array()), Relaxed);
            }
            CONSUME => ours.store_consumed(input.length() as u64, Relaxed),
            ATTENTION => (ours.attention.0).store(u32::from_le_bytes(input.array()), Relaxed),
            step => _ = transport.progress(step != PROGRESS, events).unwrap(),
        }
    }
    let link = &transport.links[0];
    let is_sound = link.trouble.is_none() && link.stage == Stage::Open;
    if link.stage == Stage::Open {
        transport.fail(0, Error::new(Status::PEER_FAILED, "it left"), events);
    }
    transport.progress(false, events).unwrap();
    assert!(transport.links[0].gets.is_empty(), "a get never ends");
    assert!(exposed.bytes() == [0; EXPOSED], "readable memory changed");
    is_sound
}

/// A well-formed record of any kind and content. An ask's address counts from `base`.
fn write(producer: &mut Producer, ring: &Channel, base: u64, input: &mut Input<'_>) {
    let (kind, padding) = (input.byte().clamp(1, 254), input.length());
    let mut payload = input.piece().to_vec();
    payload.resize((payload.len() + padding).min(Channel::MAX_PAYLOAD), 0);
    if let Some(address) = payload.get_mut(16..24).filter(|_| kind == ASK) {
        let offset = u64::from_le_bytes(address.try_into().unwrap());
        address.copy_from_slice(&base.wrapping_add(offset).to_le_bytes());
    }
    if let Some(cell) = producer.reserve(ring, payload.len()) {
        let room = ring.payload(cell, payload.len());
        // SAFETY: the room was reserved.
        unsafe { room.copy_from(payload.as_ptr(), payload.len()) };
        producer.commit(ring, kind, payload.len());
    }
}
