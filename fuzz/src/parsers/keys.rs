//! Remote keys and the operations that use them, a rendezvous's RTS, and the keys of `tcp`.
//! Those of `shm` are in [`ring`](super::ring).

use std::sync::LazyLock;

use memlane::fuzzing as runtime;
use memlane_tcp::fuzzing as tcp;

use super::{body, is_plain, resealed};
use crate::input::{Input, piece};
use crate::pair::Pair;

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| Pair::new(true).0[0].packed_key());

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 6 {
        0 => packed(input.0),
        1 => packed(&resealed(&VALID, input.0)),
        2 => runtime::rts(input.0),
        3 => tcp_key(input),
        parser => in_use(parser == 4, input),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let [packed, rts] = runtime::key_seeds(&VALID);
    let range = [4096_u64, 8].map(u64::to_le_bytes).concat();
    let operations = [0, 5, 8, 0, 5, 0, 32, 6, 0, 32, 7, 0, 0, 8, 0, 0, 9, 0, 0];
    let seeds: [(u8, &[u8]); 6] = [
        (0, &VALID),
        (1, body(&packed)),
        (2, &rts),
        (3, &[piece(&tcp::key_seed()), range].concat()),
        (4, &operations),
        (5, &operations),
    ];
    (seeds.map(|(parser, bytes)| [&[parser], bytes].concat())).into()
}

fn packed(bytes: &[u8]) -> bool {
    let key = runtime::packed_key(bytes);
    key.map_err(|error| is_plain(error.message())).is_ok()
}

fn tcp_key(mut input: Input<'_>) -> bool {
    let key = input.piece();
    let [address, length] = [(); 2].map(|()| u64::from_le_bytes(input.array()));
    tcp::key(key, address, length)
}

/// Damages a real key behind its checksum, and then puts, gets and adds with it.
fn in_use(has_rdma: bool, mut input: Input<'_>) -> bool {
    let mut pair = Pair::new(has_rdma);
    let key = pair.0[1].packed_key();
    let mut damaged = body(&key).to_vec();
    input.damage(&mut damaged);
    for side in &mut pair.0 {
        side.act(0, &mut Input(&[]));
    }
    let side = &mut pair.0[0];
    let key = side.worker.unpack_key(side.peer, &resealed(&key, &damaged));
    side.key = side.check(key);
    for _ in 0..8 {
        if !input.is_empty() {
            side.act(input.byte(), &mut input);
        }
    }
    pair.finish()
}
