//! What is written can be read, and nothing else is mistaken for it.

use proptest::prelude::*;

use super::address::{Address, Contents, Entry};
use super::control::{Control, Method};
use super::frame::*;
use super::key::{PackedKey, RemoteBuffer, Share};

fn address() -> Address {
    with_part(40).unwrap()
}

fn with_part(length: usize) -> crate::Result<Address> {
    let entry = Entry {
        lane: "shm",
        max_message: 4096,
        address: &vec![7; length],
    };
    let contents = Contents {
        worker: [1; 16],
        context: [3; 8],
        node: [2; 16],
        process: Default::default(),
        window: 1 << 20,
        lends: true,
    };
    Address::new(contents, &[entry])
}

#[test]
fn every_truncation_and_bit_flip_of_an_address_or_key_is_an_error() {
    let key = PackedKey {
        hazards: None,
        atomic_entry: Some(1),
        worker: [1; 16],
        context: [3; 8],
        region: 5,
        host: true,
        buffer: RemoteBuffer::default(),
    }
    .to_bytes();
    type Parser = fn(&[u8]) -> crate::Result<()>;
    let parsers: [(Vec<u8>, Parser); 2] = [
        (address().as_bytes().to_vec(), |bytes| {
            Address::from_bytes(bytes).map(drop)
        }),
        (key, |bytes| PackedKey::best_for([0; 16], bytes).map(drop)),
    ];
    for (bytes, parse) in parsers {
        parse(&bytes).unwrap();
        for length in 0..bytes.len() {
            assert!(
                parse(&bytes[..length])
                    .unwrap_err()
                    .message()
                    .contains("truncated")
            );
        }
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(parse(&flipped).is_err(), "bit {bit}");
        }
    }
}

#[test]
fn a_newer_address_is_refused_with_both_versions() {
    let mut bytes = address().as_bytes().to_vec();
    bytes[4] = 9;
    assert!(
        Address::from_bytes(&bytes)
            .unwrap_err()
            .message()
            .contains("wire version 9, and this library has 6")
    );
}

#[test]
fn a_worker_makes_no_address_that_its_peers_would_refuse() {
    let most = 20_000 + Address::MAX_LENGTH - with_part(20_000).unwrap().as_bytes().len();
    let longest = with_part(most).unwrap();
    assert_eq!(longest.as_bytes().len(), Address::MAX_LENGTH);
    Address::from_bytes(longest.as_bytes()).unwrap();
    let error = with_part(most + 1).unwrap_err();
    assert!(error.message().contains("at most 65536"), "{error}");
}

#[test]
fn padding_after_an_address_is_ignored() {
    let padded = [address().as_bytes(), &[0xee; 30]].concat();
    assert_eq!(
        Address::from_bytes(&padded).unwrap().as_bytes(),
        address().as_bytes()
    );
}

proptest! {
    #[test]
    fn message_frames_survive_the_wire(channel: u16, word: u64, extra: Option<u64>, request_id: Option<u64>, confirms: bool, header: Vec<u8>, body: Vec<u8>) {
        let envelope = Envelope::new(Class::Active, channel, word, extra).with_fin(confirms).with_request_id(request_id);
        let mut bytes = envelope.prefix(header.len()).as_flattened()[..envelope.prefix_length()].to_vec();
        bytes.extend(header.iter().chain(&body));
        let frame = MessageFrame::parse(&bytes).unwrap();
        prop_assert_eq!((frame.envelope, frame.header, frame.body), (envelope, &header[..], &body[..]));
    }

    #[test]
    fn a_fin_survives_the_wire_and_no_other_length_or_method_passes_for_one(id: u64, method in prop::sample::select(&[Method::Eager, Method::Mapped, Method::Rails, Method::Stream][..]), unknown in 4u8..) {
        let mut bytes = Control::Fin { request_id: id, result: Ok(method) }.fixed().unwrap();
        let Some(Frame::Control(Control::Fin { request_id, result: Ok(found) })) = Frame::parse(&bytes) else {
            panic!("{:?}", Frame::parse(&bytes));
        };
        prop_assert_eq!((request_id, found), (id, method));
        let longer = [&bytes[..], &[0]].concat();
        for end in (0..=longer.len()).filter(|&end| end != bytes.len()) {
            prop_assert!(Frame::parse(&longer[..end]).is_none());
        }
        bytes[1] = unknown;
        prop_assert!(Frame::parse(&bytes).is_none());
    }

    #[test]
    fn remote_buffers_survive_the_wire_and_no_part_of_one_passes_for_it(address: u32, length in prop_oneof![0..1u64 << 32, (1u64 << 32) - 2..(1 << 32) + 2, 0..1u64 << 63], keys in prop::collection::vec((0..64u16, prop::collection::vec(any::<u8>(), 0..=64)), 0..4), handle: Option<Vec<u8>>, writer: Option<(u64, bool)>) {
        let buffer = RemoteBuffer {
            address: address.into(),
            length,
            keys: keys.iter().map(|(entry, key)| (*entry, &key[..])).collect(),
            share: handle.map(|handle| Box::new(Share { lane: "lane".into(), identity: 1, base: 2, length: 3, is_joined: true, handle })),
            writer: writer.map(|(process, is_on_device)| super::key::Writer { process, is_on_device }),
        };
        for (entry, _) in &keys {
            prop_assert_eq!(buffer.keys.get((*entry).into()), keys.iter().find(|key| key.0 == *entry).map(|key| &key.1[..]));
        }
        let mut bytes = Vec::new();
        buffer.encode(&mut bytes);
        prop_assert_eq!(format!("{:?}", RemoteBuffer::decode(&bytes).unwrap()), format!("{buffer:?}"));
        for end in 0..bytes.len() {
            prop_assert!(RemoteBuffer::decode(&bytes[..end]).is_none_or(|part| (buffer.share.is_some() || buffer.writer.is_some()) && part.share.is_none() && part.writer.is_none()));
        }
    }

    #[test]
    fn no_frame_is_read_as_two_kinds(kind in 0..11u8, class in 0..5u8, flags in 0..5u8, rest: Vec<u8>) {
        let bytes = [&[kind, class, flags, 0, 0, 0, 0, 0], &rest[..]].concat();
        let message = MessageFrame::parse(&bytes);
        if let Some(message) = &message {
            prop_assert!(RemoteBuffer::decode(message.body).is_none_or(|buffer| buffer.address.checked_add(buffer.length).is_some()));
            message.fault();
        }
        prop_assert!(message.is_none() || Frame::parse(&bytes).is_none());
    }
}
