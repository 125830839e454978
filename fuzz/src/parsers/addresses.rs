//! A worker's address, what a worker then does with it, and each plugin's part of it.

use std::sync::LazyLock;

use memlane::Address;
use memlane_shm::fuzzing as shm;
use memlane_tcp::fuzzing as tcp;
use memlane_verbs::fuzzing as verbs;
use siphasher::sip::SipHasher13;

use super::{body, is_plain, resealed};
use crate::input::Input;
use crate::pair::Pair;

static VALID: LazyLock<Vec<u8>> =
    LazyLock::new(|| Pair::new(true).0[1].worker.address().as_bytes().to_vec());

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (parser, bytes) = (input.byte() % 8, input.0);
    match parser {
        0 => whole(bytes).is_some(),
        1 => whole(&resealed(&VALID, bytes)).is_some(),
        2 => whole(&resealed(&VALID, bytes)).is_some_and(|address| in_use(&address)),
        3 => tcp_part(bytes) | verbs::address(bytes),
        4 | 5 => tcp_part(&summed(bytes)),
        6 => verbs::address(&summed(bytes)),
        _ => shm::address(bytes),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let (tcp, verbs) = (tcp::address_seed(), verbs::address_seed());
    let seeds: [(u8, &[u8]); 8] = [
        (0, &VALID),
        (1, body(&VALID)),
        (2, body(&VALID)),
        (3, &tcp),
        (3, &verbs),
        (4, &tcp[..tcp.len() - 4]),
        (6, &verbs[..verbs.len() - 4]),
        (7, &shm::address_seed()),
    ];
    (seeds.map(|(parser, bytes)| [&[parser], bytes].concat())).into()
}

fn whole(bytes: &[u8]) -> Option<Address> {
    let address = Address::from_bytes(bytes).map_err(|error| is_plain(error.message()));
    let address = address.ok()?;
    assert!(bytes.starts_with(address.as_bytes()));
    assert!(address.as_bytes().len() <= Address::MAX_LENGTH);
    Address::from_bytes(address.as_bytes()).unwrap();
    Some(address)
}

fn in_use(address: &Address) -> bool {
    let mut pair = Pair::new(true);
    let side = &mut pair.0[0];
    let peer = side.worker.connect(address);
    let Some(peer) = side.check(peer) else {
        return false;
    };
    (side.peer, side.key) = (peer, None);
    side.act(0, &mut Input(&[]));
    for length in [8_u16, 2000, 9000] {
        side.act(1, &mut Input(&length.to_le_bytes()));
    }
    pair.finish();
    true
}

/// With the checksum that ends the parts of `tcp` and `verbs`.
fn summed(bytes: &[u8]) -> Vec<u8> {
    let sum = SipHasher13::new().hash(bytes) as u32;
    [bytes, &sum.to_le_bytes()].concat()
}

fn tcp_part(bytes: &[u8]) -> bool {
    tcp::address(bytes, |error| is_plain(error.message()))
}
