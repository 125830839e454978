//! The runtime's frames: alone, and in a conversation of two workers, where the input starts
//! operations and damages, repeats, drops or invents the frames between them.

use super::is_plain;
use crate::input::Input;
use crate::lane::NETWORK;
use crate::pair::Pair;

const ONE: u8 = 0;
const OTHER: u8 = 1;
const DELIVER: u8 = 2;
const REPEAT: u8 = 3;
const DROP: u8 = 4;
const INVENT: u8 = 5;
const SETTLE: u8 = 6;

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 3 {
        0 => alone(input.0),
        parser => {
            let mut pair = Pair::new(parser == 1);
            converse(&mut pair, input, |frame| _ = alone(frame));
            pair.finish()
        }
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let conversations: [&[(u8, u8)]; 9] = [
        &[(ONE, 1), (OTHER, 3)],
        &[(OTHER, 3), (ONE, 1), (ONE, 3), (OTHER, 1)],
        &[(ONE, 2), (OTHER, 3)],
        &[(ONE, 4)],
        &[(ONE, 5), (ONE, 9)],
        &[(ONE, 6)],
        &[(ONE, 7), (ONE, 8), (ONE, 9)],
        &[(ONE, 1), (OTHER, 3), (ONE, 11)],
        &[(OTHER, 10)],
    ];
    let (mut seeds, mut frames) = (Vec::new(), Vec::new());
    for (parser, length) in [(1, 8_u16), (1, 9000), (2, 8), (2, 9000)] {
        let [low, high] = length.to_le_bytes();
        for operations in conversations {
            let mut script = Vec::new();
            for &(side, operation) in [(ONE, 0), (OTHER, 0)].iter().chain(operations) {
                script.extend([side, operation, low, high, DELIVER, 0, DELIVER, 0]);
            }
            script.extend([DELIVER, 0].repeat(4));
            let keep = |frame: &[u8]| frames.push([&[0], &frame[..frame.len().min(200)]].concat());
            converse(&mut Pair::new(parser == 1), Input(&script), keep);
            seeds.push([&[parser], &script[..]].concat());
        }
    }
    frames.sort();
    frames.dedup_by_key(|frame| (frame[1], frame.get(2).copied()));
    [seeds, frames].concat()
}

fn alone(bytes: &[u8]) -> bool {
    memlane::fuzzing::frame(bytes, |error| is_plain(error.message()))
}

/// `watch` sees each frame that the script delivers.
fn converse(pair: &mut Pair, mut input: Input<'_>, mut watch: impl FnMut(&[u8])) {
    for _ in 0..48 {
        if input.is_empty() {
            return;
        }
        match input.byte() % (SETTLE + 2) {
            side @ (ONE | OTHER) => pair.0[usize::from(side)].act(input.byte(), &mut input),
            step @ (REPEAT | DROP | INVENT) => NETWORK.with_borrow_mut(|network| {
                let (waiting, ends) = (&mut network.in_flight, network.ends.len());
                if step == INVENT && ends > 0 {
                    let end = usize::from(input.byte()) % ends;
                    waiting.push_front((end, Some(input.piece().to_vec())));
                } else if let Some(frame) = waiting.pop_front().filter(|_| step == REPEAT) {
                    waiting.push_front(frame.clone());
                    waiting.push_front(frame);
                }
            }),
            SETTLE => pair.settle(),
            _ => {
                let mut damage = Some(&mut input);
                pair.deliver(|frame| {
                    damage.take().unwrap().damage(frame);
                    watch(frame);
                });
                // The script reads the same whether or not a frame was waiting.
                if let Some(input) = damage {
                    input.damage(&mut Vec::new());
                }
            }
        }
    }
}
