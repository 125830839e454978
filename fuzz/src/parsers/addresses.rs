//! A worker's address, what a worker then does with it, and each plugin's part of it.

use std::net::IpAddr;
use std::sync::LazyLock;

use memlane::Address;
use siphasher::sip::SipHasher13;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{body, is_plain, resealed};
use crate::handshake::Secret;
use crate::input::Input;
use crate::interfaces::Interface;
use crate::pair::Pair;
use crate::routes::{Egress, Routes};
use crate::{address as tcp, candidates, ports, socket as shm, verbs_address as verbs};

static VALID: LazyLock<Vec<u8>> =
    LazyLock::new(|| Pair::new(true).0[1].worker.address().as_bytes().to_vec());

const HERE: tcp::Identity = tcp::Identity {
    boot: 1,
    network: 1,
    pid_namespace: 1,
    pid: 1,
};

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (parser, bytes) = (input.byte() % 8, input.0);
    match parser {
        0 => whole(bytes).is_some(),
        1 => whole(&resealed(&VALID, bytes)).is_some(),
        2 => whole(&resealed(&VALID, bytes)).is_some_and(|address| in_use(&address)),
        3 => tcp_part(bytes) | verbs_part(bytes),
        4 | 5 => tcp_part(&summed(bytes)),
        6 => verbs_part(&summed(bytes)),
        _ => shm_part(bytes),
    }
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let ips = [
        "127.0.0.1",
        "192.0.2.2",
        "192.0.2.3",
        "192.0.2.4",
        "fe80::2",
        "2001:db8::2",
    ];
    let tcp = tcp::Address {
        secret: Secret([7; 16]),
        identity: HERE,
        port: 1,
        is_partial: false,
        ips: ips.map(|at| at.parse().unwrap()).into(),
    }
    .encode();
    let verbs = verbs::Address {
        secret: [7; 16],
        mailbox: verbs::Mailbox::new_zeroed(),
        gids: vec![("fe80::2".parse().unwrap(), ports::Kind::RoceV2)],
    }
    .encode();
    let seeds: [(u8, &[u8]); 8] = [
        (0, &VALID),
        (1, body(&VALID)),
        (2, body(&VALID)),
        (3, &tcp),
        (3, &verbs),
        (4, &tcp[..tcp.len() - 4]),
        (6, &verbs[..verbs.len() - 4]),
        (7, &own_shm_address()),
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

/// Every IPv4 address is behind interface 1.
struct DefaultRoute;

impl Routes for DefaultRoute {
    fn source(&mut self, target: IpAddr) -> Option<IpAddr> {
        target.is_ipv4().then_some([192, 0, 2, 1].into())
    }

    fn egress(&mut self, target: IpAddr, _: IpAddr, _: Option<u32>) -> Option<Egress> {
        target.is_ipv4().then_some(Egress::Device(1))
    }
}

fn tcp_part(bytes: &[u8]) -> bool {
    let Ok(address) = tcp::Address::decode(bytes) else {
        return false;
    };
    assert_eq!(address.encode(), bytes);
    let interfaces = [("127.0.0.1", 8), ("192.0.2.1", 24), ("fe80::1", 64)];
    let interfaces = interfaces.map(|(ip, prefix)| Interface {
        name: "none".into(),
        ip: ip.parse().unwrap(),
        prefix,
        label: "none".into(),
        index: 1,
        speed: 0,
        received: 0,
        up: true,
        allowed: true,
    });
    match candidates::choose(&HERE, &interfaces, &address, &mut DefaultRoute) {
        Ok(chosen) => {
            let known = |ip| address.ips.contains(&ip);
            assert!(!chosen.is_empty() && chosen.iter().all(|way| known(way.target.ip())));
        }
        Err(error) => is_plain(error.message()),
    }
    true
}

fn verbs_part(bytes: &[u8]) -> bool {
    let address = verbs::Address::decode(bytes);
    (address.map(|address| assert_eq!(address.encode(), bytes))).is_ok()
}

fn own_shm_address() -> Vec<u8> {
    let mut bytes = vec![1; size_of::<shm::Address>()];
    bytes[..8].copy_from_slice(crate::layout::VERSION.as_bytes());
    bytes
}

fn shm_part(bytes: &[u8]) -> bool {
    let own = shm::Address::read_from_bytes(&own_shm_address()).unwrap();
    let peer = own.reachable(bytes);
    peer.map(|peer| assert_eq!(peer.as_bytes(), bytes)).is_ok()
}
