//! The three records that open a TCP connection, the stream of frames that follows them, and the
//! records of a listener's exchange.

use std::cell::RefCell;

use memlane_plugin_api::abi::ACCESS_REMOTE_WRITE;
use memlane_plugin_api::{Cookie, Events, Region, Token};
use siphasher::sip128::SipHasher24;

use crate::address::Identity;
use crate::events::record;
use crate::frame::{Kind, Span, header};
use crate::guarded::Guarded;
use crate::handshake::{ANSWER, HELLO, Nonce, Secret, Verdict};
use crate::inbox::{Inbox, Sink};
use crate::input::Input;
use crate::outbox::Outbox;
use crate::regions::{Key, Regions};
use crate::wire::password::{self, Greeter};

const SECRET: Secret = Secret([7; 16]);
const OURS: Nonce = [1; 16];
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
        0 => hello(input.0),
        1 => answer(input.0),
        2 => finish(input.0),
        3 => {
            let hash = SipHasher24::new_with_key(&SECRET.0);
            let proof = hash.hash(&[b"finish", &OURS[..], input.0].concat());
            finish(&[input.0, &proof.as_bytes()].concat())
        }
        6 => greeting(input.0),
        7 => challenge(input.0),
        _ => stream(input.0),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let finish = SECRET.finish(&OURS, &Identity::default());
    let frame = |kind, body: &[u8]| [&header(kind, body.len())[..], body].concat();
    let put = Span {
        key: Key { slot: 0, serial: 1 },
        address: u64::from_le_bytes(*b"\xc0\0<base>"),
        length: 8,
    };
    let stream = [
        vec![3],
        frame(Kind::Message, b"hello"),
        frame(Kind::Data, b"12345"),
        frame(Kind::Get, &[1; Span::LENGTH]),
        frame(Kind::Put, put.encode().as_flattened()),
        b"its data".to_vec(),
        frame(Kind::Data, &[9; 100]),
        frame(Kind::Refusal, b""),
    ];
    let (_, greeting) = Greeter::new(b"sesame");
    let (_, challenge) = password::challenge(b"sesame", &greeting).unwrap();
    let seeds: [(u8, &[u8]); 9] = [
        (0, &SECRET.hello(&[2; 16])),
        (1, &SECRET.answer(&OURS, &[2; 16])),
        (1, &Verdict::TryAgain.refusal()),
        (1, &Verdict::OutOfDescriptors.refusal()),
        (2, &finish),
        (3, &finish[..Identity::LENGTH]),
        (4, &stream.concat()),
        (6, &greeting),
        (7, &challenge),
    ];
    (seeds.map(|(parser, bytes)| [&[parser], bytes].concat())).into()
}

// Each record is believed only if it is what a holder of the secret would have sent.

fn hello(bytes: &[u8]) -> bool {
    let nonce = SECRET.check_hello(bytes);
    (nonce.map(|nonce| assert_eq!(SECRET.hello(&nonce), bytes[..HELLO]))).is_some()
}

fn answer(bytes: &[u8]) -> bool {
    let answer = SECRET.check_answer(&OURS, bytes);
    if let Some((Verdict::Welcome, nonce)) = answer {
        assert_eq!(SECRET.answer(&OURS, &nonce), bytes[..ANSWER]);
    }
    answer.is_some()
}

fn finish(bytes: &[u8]) -> bool {
    let identity = SECRET.check_finish(&OURS, bytes);
    if let Some(identity) = identity.filter(|_| bytes.len() == crate::handshake::FINISH) {
        assert_eq!(SECRET.finish(&OURS, &identity), bytes);
    }
    identity.is_some()
}

// Each side's key is new, so no input can be its proof or its verdict.

fn greeting(bytes: &[u8]) -> bool {
    let answer = password::challenge(b"sesame", bytes);
    (answer.map(|(key, _)| assert!(!key.is_proved_by(bytes)))).is_some()
}

fn challenge(bytes: &[u8]) -> bool {
    let key = Greeter::new(b"sesame").0.accept(bytes);
    let verdict = [&[password::tag::ADDRESS], bytes, bytes].concat();
    (key.map(|key| assert_eq!(key.granted(&verdict), None))).is_some()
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
    let (mut inbox, mut buffers) = (Inbox::default(), GETS.map(Guarded::new));
    for ((token, buffer), length) in (1..).zip(&mut buffers).zip(GETS) {
        // SAFETY: nothing is consumed after the buffers are gone.
        unsafe { inbox.expect(buffer.start(), length, Token(token)) };
    }
    let (mut regions, mut stream) = (Regions::new(0), input.0.to_vec());
    let base = TARGET.with_borrow_mut(Guarded::clear) as u64;
    // SAFETY: the buffer lasts as long as the thread.
    unsafe { regions.insert(&Region::host(base, WINDOW as u64), ACCESS_REMOTE_WRITE) };
    for (at, word) in input.0.windows(8).enumerate() {
        if word[2..] == BASE {
            let offset = i16::from_le_bytes([word[0], word[1]]);
            let address = base.wrapping_add_signed(offset.into());
            stream[at..at + 8].copy_from_slice(&address.to_le_bytes());
        }
    }
    let mut sink = Sink {
        cookie: Cookie(0),
        events,
        outbox: &mut Outbox::default(),
        regions: &regions,
    };
    let is_valid = (stream.chunks(size)).all(|piece| inbox.consume(piece, &mut sink).is_ok());
    TARGET.with_borrow(|target| sink.events.message(Cookie(0), target.bytes()));
    for buffer in &buffers {
        sink.events.message(Cookie(0), buffer.bytes());
    }
    is_valid
}
