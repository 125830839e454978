//! The fuzz targets' way in to the private parsers. Each function panics at a fault, and otherwise
//! tells whether its input was accepted. None opens a socket.

use std::net::IpAddr;

use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE};
use memlane_plugin_api::routes::{Egress, Routes};
use memlane_plugin_api::{Cookie, Error, Events, Region, Token};
use siphasher::sip128::SipHasher24;

use crate::address::{self, Address, Identity};
use crate::candidates;
use crate::frame::{Kind, Span, header};
use crate::handshake::{ANSWER, CONFIRM, HELLO, Nonce, Secret, Verdict};
use crate::inbox::{Inbox, Sink};
use crate::interfaces::Interface;
use crate::outbox::Outbox;
use crate::regions::{Key, Regions};

const SECRET: Secret = Secret([7; 16]);
const OURS: Nonce = [1; 16];
const HERE: Identity = Identity {
    boot: 1,
    network: 1,
    pid_namespace: 1,
    pid: 1,
};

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

/// An address, and the choice of routes to it. `inspect` gets the error if there is no route.
pub fn address(bytes: &[u8], inspect: impl FnOnce(Error)) -> bool {
    let Ok(address) = Address::decode(bytes) else {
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
        Err(error) => inspect(error),
    }
    true
}

/// An input for [`address()`].
pub fn address_seed() -> Vec<u8> {
    let ips = [
        "127.0.0.1",
        "192.0.2.2",
        "192.0.2.3",
        "192.0.2.4",
        "fe80::2",
        "2001:db8::2",
    ];
    let address = Address {
        secret: SECRET,
        identity: HERE,
        port: 1,
        is_partial: false,
        ips: ips.map(|at| at.parse().unwrap()).into(),
    };
    address.encode()
}

/// One of four kinds of handshake record. Each is believed only if it is what a holder of the secret
/// would have sent. The last kind is the third record without its proof, which is added here.
pub fn handshake(kind: u8, bytes: &[u8]) -> bool {
    match kind {
        0 => {
            let nonce = SECRET.check_hello(bytes);
            (nonce.map(|nonce| assert_eq!(SECRET.hello(&nonce), bytes[..HELLO]))).is_some()
        }
        1 => {
            let answer = SECRET.check_answer(&OURS, bytes);
            if let Some((Verdict::Welcome, nonce)) = answer {
                assert_eq!(SECRET.answer(&OURS, &nonce), bytes[..ANSWER]);
            }
            answer.is_some()
        }
        2 => {
            let identity = SECRET.check_confirm(&OURS, bytes);
            if let Some(identity) = identity.filter(|_| bytes.len() == CONFIRM) {
                assert_eq!(SECRET.confirm(&OURS, &identity), bytes);
            }
            identity.is_some()
        }
        _ => {
            let hash = SipHasher24::new_with_key(&SECRET.0);
            let proof = hash.hash(&[b"finish", &OURS[..], bytes].concat());
            handshake(2, &[bytes, &proof.as_bytes()].concat())
        }
    }
}

/// Inputs for [`handshake`].
pub fn handshake_seeds() -> [(u8, Vec<u8>); 6] {
    let confirm = SECRET.confirm(&OURS, &Identity::default());
    [
        (0, SECRET.hello(&[2; 16])),
        (1, SECRET.answer(&OURS, &[2; 16])),
        (1, Verdict::TryAgain.refusal()),
        (1, Verdict::OutOfDescriptors.refusal()),
        (2, confirm.clone()),
        (3, confirm[..Identity::LENGTH].into()),
    ]
}

/// A stream of frames, cut into `pieces`. `gets` wait for its answers, and its puts may write `target`.
///
/// # Safety
/// Those ranges may be written.
pub unsafe fn stream<'a>(
    mut pieces: impl Iterator<Item = &'a [u8]>,
    gets: impl Iterator<Item = (*mut u8, usize)>,
    target: &Region,
    events: &mut Events<'_>,
) -> bool {
    let (mut inbox, mut regions) = (Inbox::default(), Regions::new(0));
    for (token, (buffer, length)) in (1..).zip(gets) {
        // SAFETY: the caller's promise, and the inbox ends with this call.
        unsafe { inbox.expect(buffer, length, Token(token)) };
    }
    // SAFETY: likewise.
    unsafe { regions.insert(target, ACCESS_REMOTE_WRITE) };
    let mut sink = Sink {
        cookie: Cookie(0),
        events,
        outbox: &mut Outbox::default(),
        regions: &regions,
    };
    pieces.all(|piece| inbox.consume(piece, &mut sink).is_ok())
}

/// An input for [`stream`] that answers a get of 5 bytes, starts on a longer one and refuses the rest,
/// and puts 8 bytes at `address`.
pub fn stream_seed(address: u64) -> Vec<u8> {
    let frame = |kind, body: &[u8]| [&header(kind, body.len())[..], body].concat();
    let put = Span {
        key: Key { slot: 0, serial: 1 },
        address,
        length: 8,
    };
    [
        frame(Kind::Message, b"hello"),
        frame(Kind::Data, b"12345"),
        frame(Kind::Get, &[1; Span::LENGTH]),
        frame(Kind::Put, put.encode().as_flattened()),
        b"its data".to_vec(),
        frame(Kind::Data, &[9; 100]),
        frame(Kind::Refusal, b""),
    ]
    .concat()
}

/// A key, and a range to read with it. Only the second page of memory is registered.
pub fn key(bytes: &[u8], address: u64, length: u64) -> bool {
    let Ok(key) = Key::decode(bytes) else {
        return false;
    };
    let mut regions = Regions::new(0);
    // SAFETY: nothing here reads a region.
    unsafe { regions.insert(&Region::host(4096, 4096), ACCESS_REMOTE_READ) };
    let is_inside = address >= 4096 && u128::from(address) + u128::from(length) <= 8192;
    let span = Span {
        key,
        address,
        length,
    };
    let is_allowed = regions.allow(&span, ACCESS_REMOTE_READ);
    assert_eq!(is_allowed, is_inside && (key.slot, key.serial) == (0, 1));
    is_allowed
}

/// The key that [`key`] accepts.
pub fn key_seed() -> Vec<u8> {
    [&[address::VERSION][..], &[0; 8], &1_u64.to_le_bytes()].concat()
}
