//! What the `verbs` and `libfabric` lanes take from their peers, as far as that needs no NIC.

use memlane_libfabric::fuzzing as libfabric;
use memlane_verbs::fuzzing as verbs;

use crate::input::{Input, piece};

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let key = match input.byte() % 5 {
        0 => return verbs::opening(input.0),
        1 => return verbs::datagrams(input.0),
        2 => return libfabric::contact(input.0),
        3 => verbs::key,
        _ => libfabric::key,
    };
    let bytes = input.piece();
    let [address, length] = [(); 2].map(|()| u64::from_le_bytes(input.array()));
    key(bytes, address, length)
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let with_range =
        |key: Vec<u8>| [piece(&key), [4096_u64, 8].map(u64::to_le_bytes).concat()].concat();
    let seeds = [
        verbs::opening_seed(),
        verbs::datagrams_seed(),
        libfabric::contact_seed(),
        with_range(verbs::key_seed()),
        with_range(libfabric::key_seed()),
    ];
    let numbered = (0..).zip(seeds);
    Vec::from_iter(numbered.map(|(parser, bytes)| [vec![parser], bytes].concat()))
}
