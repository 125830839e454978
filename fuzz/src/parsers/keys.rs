//! Remote keys and the operations that use them, a rendezvous's offer, and the keys of `tcp`.
//! Those of `shm` are in [`ring`](super::ring).

use std::sync::LazyLock;

use memlane_plugin_api::Region;
use memlane_plugin_api::abi::ACCESS_REMOTE_READ;

use super::{body, is_plain, resealed};
use crate::frame::Span;
use crate::input::{Input, piece};
use crate::pair::Pair;
use crate::regions::{Key, Regions};
use crate::wire::key::{Offer, PackedKey, RailKey, Share};

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| Pair::new(true).0[0].packed_key());

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 6 {
        0 => packed(input.0),
        1 => packed(&resealed(&VALID, input.0)),
        2 => offer(input.0),
        3 => tcp(input),
        parser => in_use(parser == 4, input),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let mut key = PackedKey::from_bytes(&VALID).unwrap();
    key.offer.keys.push(RailKey {
        entry: 2,
        key: vec![7; 40].into(),
    });
    key.offer.share = Some(Box::new(Share {
        lane: "shm".into(),
        identity: 1,
        base: 4096,
        length: 8192,
        handle: vec![7; 32],
    }));
    let (packed, mut offer) = (key.to_bytes(), Vec::new());
    key.offer.encode(&mut offer);
    let tcp_key = [
        &[crate::address::VERSION][..],
        &[0; 8],
        &1_u64.to_le_bytes(),
    ]
    .concat();
    let range = [4096_u64, 8].map(u64::to_le_bytes).concat();
    let operations = [0, 5, 8, 0, 5, 0, 32, 6, 0, 32, 7, 0, 0, 8, 0, 0, 9, 0, 0];
    let seeds: [(u8, &[u8]); 6] = [
        (0, &VALID),
        (1, body(&packed)),
        (2, &offer),
        (3, &[piece(&tcp_key), range].concat()),
        (4, &operations),
        (5, &operations),
    ];
    (seeds.map(|(parser, bytes)| [&[parser], bytes].concat())).into()
}

fn packed(bytes: &[u8]) -> bool {
    let key = PackedKey::from_bytes(bytes).map_err(|error| is_plain(error.message()));
    key.is_ok_and(|key| {
        let again = PackedKey::from_bytes(&key.to_bytes()).unwrap();
        assert_eq!(again.to_bytes(), key.to_bytes());
        true
    })
}

fn offer(bytes: &[u8]) -> bool {
    if let Some(plain) = Offer::decode_plain(bytes) {
        let whole = Offer::decode(bytes).expect("a plain offer is an offer");
        let rail = (whole.keys[0].entry as u64, &whole.keys[0].key[..]);
        assert_eq!((whole.address, whole.length), (plain.address, plain.length));
        assert_eq!(rail, (plain.entry.into(), plain.key));
    }
    Offer::decode(bytes).is_some_and(|offer| {
        assert!(offer.address.checked_add(offer.length).is_some());
        let [mut once, mut twice] = [Vec::new(), Vec::new()];
        offer.encode(&mut once);
        Offer::decode(&once).unwrap().encode(&mut twice);
        assert_eq!(once, twice);
        true
    })
}

fn tcp(mut input: Input<'_>) -> bool {
    let Ok(key) = Key::decode(input.piece()) else {
        return false;
    };
    let [address, length] = [(); 2].map(|()| u64::from_le_bytes(input.array()));
    let mut regions = Regions::new(0);
    // SAFETY: nothing here reads a region.
    unsafe { regions.insert(&Region::host(4096, 4096), ACCESS_REMOTE_READ) };
    let is_inside = address >= 4096 && u128::from(address) + u128::from(length) <= 8192;
    let is_allowed = regions.allow(
        &Span {
            key,
            address,
            length,
        },
        ACCESS_REMOTE_READ,
    );
    assert_eq!(is_allowed, is_inside && (key.slot, key.serial) == (0, 1));
    is_allowed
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
