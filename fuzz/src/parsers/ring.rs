//! The records in a shared-memory ring, and the words beside it. The input plays the producer,
//! against a real transport that has memory registered and starts gets of its own.

use std::collections::BTreeSet;

use memlane_plugin_api::{Events, Region, Token};
use memlane_shm::fuzzing::{ASK, KEY, MESSAGE, Peer};

use crate::events::{Event, blank_transfer, host, record};
use crate::guarded::Guarded;
use crate::input::{Input, piece};

/// The length of the registered memory.
const EXPOSED: usize = 64 << 10;

const WRITE: u8 = 0;
const FORGE: u8 = 1;
const PROGRESS: u8 = 2;
const GET: u8 = 3;
const STEAL: u8 = 4;
const CONSUME: u8 = 5;
const FLAGS: u8 = 6;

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
    let (job, key) = (1 << 32, KEY);
    let get = [&[GET, 100, 0][..], &piece(&key.to_le_bytes())].concat();
    let steal = [&[STEAL, 0][..], &(1_u64 << 38 | 4).to_le_bytes()].concat();
    let scripts = [
        [
            write(MESSAGE, 0, &[7]),
            write(MESSAGE, 20_000, &[7]).repeat(4),
        ],
        [get.clone(), write(3, 100, &[job, 0, 100, u64::MAX])],
        [get.clone(), write(3, 0, &[job, 0, 100, 1])],
        [get.clone(), write(4, 0, &[job, 0, 100, 0])],
        [get, write(5, 0, &[job])],
        [steal.clone(), write(ASK, 0, &[job, key, 0, 16_000, 0, 0])],
        [steal.clone(), write(ASK, 0, &[job, key, 0, 16_000, 0, 1])],
        [
            steal,
            write(ASK, 0, &[job, key, 0, 16_000, 8, 0, 0, 0, 0, 0, 0, 0]),
        ],
    ];
    scripts.map(|script| script.concat()).into()
}

/// Returns whether the transport still trusts its peer.
fn play(bytes: &[u8], events: &mut Events<'_>) -> bool {
    let (mut exposed, mut buffers) = (Guarded::new(EXPOSED), Vec::new());
    let region = Region::host(exposed.start() as u64, EXPOSED as u64);
    // SAFETY: the peer ends before the buffer does.
    let mut peer = unsafe { Peer::new(host(), &region) };
    let mut input = Input(bytes);
    for _ in 0..64 {
        if input.is_empty() {
            break;
        }
        match input.byte() % 8 {
            WRITE => {
                let (kind, padding) = (input.byte(), input.length());
                peer.write(kind, input.piece(), padding);
            }
            FORGE => peer.forge(input.byte(), u32::from_le_bytes(input.array())),
            GET => {
                let mut get = blank_transfer();
                (get.length, get.key) = (input.length().max(1), input.piece());
                let mut buffer = Guarded::new(get.length);
                (get.local, get.token) = (buffer.start(), Token(buffers.len() as u64 + 1));
                buffers.push(buffer);
                // SAFETY: as above.
                unsafe { peer.get(&get) };
            }
            STEAL => peer.set_work_word(input.byte(), u64::from_le_bytes(input.array())),
            CONSUME => peer.set_consumed(input.length() as u64),
            FLAGS => peer.set_flags(u32::from_le_bytes(input.array())),
            step => peer.progress(step != PROGRESS, events),
        }
    }
    let is_sound = peer.leave(events);
    assert!(exposed.bytes() == [0; EXPOSED], "readable memory changed");
    is_sound
}
