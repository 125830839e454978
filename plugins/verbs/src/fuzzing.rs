//! The fuzz targets' way in to the private parsers.

use memlane_plugin_api::Token;
use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::address::{Address, Mailbox};
use crate::channels::packet::{self, Header, Open};
use crate::channels::stream::{Packet, Stream};
use crate::memory::{Key, remote_key};
use crate::ports::Kind;

/// Whether it is an address. Panics if it is one that would be written otherwise.
pub fn address(bytes: &[u8]) -> bool {
    let address = Address::decode(bytes);
    (address.map(|address| assert_eq!(address.encode(), bytes))).is_ok()
}

/// An input for [`address`].
pub fn address_seed() -> Vec<u8> {
    let address = Address {
        secret: [7; 16],
        mailbox: Mailbox::new_zeroed(),
        gids: vec![("fe80::2".parse().unwrap(), Kind::RoceV2)],
    };
    address.encode()
}

/// Whether the key opens that range to reads.
pub fn key(bytes: &[u8], address: u64, length: u64) -> bool {
    remote_key(bytes, 1, ACCESS_REMOTE_READ, address, length).is_ok()
}

/// An input for [`key`], which opens the second 4 KiB.
pub fn key_seed() -> Vec<u8> {
    Key::readable(1, 2, 4096, 4096).as_bytes().into()
}

const SECRET: [u8; 16] = [7; 16];

/// Whether it is a channel's first datagram. Panics if it is one that the secret's holder did not write.
pub fn opening(bytes: &[u8]) -> bool {
    let open = Open::read_from_bytes(bytes).ok();
    let believed = open.filter(|open| open.is_signed_with(2, &SECRET));
    (believed.map(|_| assert_eq!(bytes, opening_seed()))).is_some()
}

/// The input that [`opening`] accepts.
pub fn opening_seed() -> Vec<u8> {
    Open::new_zeroed().signed(2, &SECRET).as_bytes().into()
}

/// Gives a series of datagrams' headers to a stream that has packets to send. Panics if it takes a
/// packet out of turn, or completes one of its own so. Tells whether all were headers.
pub fn datagrams(bytes: &[u8]) -> bool {
    let (mut stream, mut taken, mut completed) = (Stream::new(), 0, 0);
    for number in 0..40 {
        let (kind, body, token) = (packet::Kind::Message, [].into(), Token(number));
        stream.push(Packet { kind, body, token });
    }
    bytes.chunks(size_of::<Header>()).all(|bytes| {
        let header = Header::read_from_bytes(bytes).ok();
        let Some((header, kind)) = header.and_then(|header| Some((header, header.kind()?))) else {
            return false;
        };
        while let Some(packet) = stream.acknowledge(header.ack.get()) {
            assert!(packet.token.0 == completed && completed < header.ack.get().into());
            completed += 1;
        }
        if kind == packet::Kind::Gap {
            stream.go_back();
        } else if kind < packet::Kind::Ack && stream.receive(header.sequence.get()) {
            assert_eq!(header.sequence, taken);
            taken += 1;
        }
        while let Some((kind, ..)) = stream.next(true) {
            stream.transmitted(kind);
        }
        true
    })
}

/// An input for [`datagrams`].
pub fn datagrams_seed() -> Vec<u8> {
    let header = |(number, kind): (u32, _)| {
        let mut header = Header::new(2, kind, 3 * number);
        header.sequence = number.into();
        header
    };
    let kinds = [packet::Kind::Message, packet::Kind::Part, packet::Kind::Gap];
    Vec::from_iter((0..).zip(kinds).map(header))
        .as_bytes()
        .into()
}
