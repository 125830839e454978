//! The three records that open a TCP connection, the stream of frames that follows them, and the
//! records of a listener's exchange.

use std::cell::RefCell;

use memlane::fuzzing as runtime;
use memlane_plugin_api::{Cookie, Events, Region};
use memlane_tcp::fuzzing as tcp;

use crate::events::record;
use crate::guarded::Guarded;
use crate::input::Input;

/// The lengths of the gets that wait for the stream's answers.
const GETS: [usize; 3] = [5, 300, 1];
/// Stands in the stream for the address of the memory that puts may write, with a 16-bit offset
/// before it.
const BASE: [u8; 6] = *b"<base>";
const WINDOW: usize = 200;

thread_local! {
    /// One for every run, since its address becomes part of the stream.
    static TARGET: RefCell<Guarded> = RefCell::new(Guarded::new(WINDOW));
}

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 8 {
        kind @ 0..4 => tcp::handshake(kind, input.0),
        6 => runtime::greeting(input.0),
        7 => runtime::challenge(input.0),
        _ => stream(input.0),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let stream = [
        vec![3],
        tcp::stream_seed(u64::from_le_bytes(*b"\xc0\0<base>")),
    ]
    .concat();
    let [greeting, challenge] = runtime::listener_seeds();
    let others = [(4, stream), (6, greeting), (7, challenge)];
    (tcp::handshake_seeds().into_iter().chain(others))
        .map(|(parser, bytes)| [vec![parser], bytes].concat())
        .collect()
}

/// Where the kernel happens to cut the stream must change nothing.
fn stream(bytes: &[u8]) -> bool {
    let in_pieces = record(consume, bytes);
    let at_once = [&[0], bytes.get(1..).unwrap_or_default()].concat();
    assert_eq!(in_pieces, record(consume, &at_once));
    in_pieces.0
}

/// The first byte is the length of the pieces, or zero for one piece.
fn consume(bytes: &[u8], events: &mut Events<'_>) -> bool {
    let mut input = Input(bytes);
    let size = match input.byte() {
        0 => usize::MAX,
        size => size.into(),
    };
    let (mut buffers, mut stream) = (GETS.map(Guarded::new), input.0.to_vec());
    let base = TARGET.with_borrow_mut(Guarded::clear) as u64;
    for (at, word) in input.0.windows(8).enumerate() {
        if word[2..] == BASE {
            let offset = i16::from_le_bytes([word[0], word[1]]);
            let address = base.wrapping_add_signed(offset.into());
            stream[at..at + 8].copy_from_slice(&address.to_le_bytes());
        }
    }
    let gets = buffers.iter_mut().map(Guarded::start).zip(GETS);
    let target = Region::host(base, WINDOW as u64);
    // SAFETY: the buffers have those lengths, and outlive the call.
    let is_valid = unsafe { tcp::stream(stream.chunks(size), gets, &target, events) };
    TARGET.with_borrow(|target| events.message(Cookie(0), target.bytes()));
    for buffer in &buffers {
        events.message(Cookie(0), buffer.bytes());
    }
    is_valid
}
