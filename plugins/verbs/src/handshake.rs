//! The datagrams that make a connection. The dialer repeats its request until it has an answer,
//! and then confirms over the new queue pair. Each datagram carries a keyed hash that only holders
//! of the listener's address can make.

use siphasher::sip128::SipHasher24;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::{Mailbox, VERSION};

pub const REQUEST: u8 = 1;
pub const ACCEPT: u8 = 2;
/// The listener could not make a queue pair.
pub const REFUSE: u8 = 3;
/// Either side has ended the connection, and cannot say farewell over it. It is sent once.
pub const ABORT: u8 = 4;

/// One side's half of a connection.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Terms {
    pub queue_pair: U32,
    pub first_packet: U32,
    pub mtu: u8,
    /// How many reads and atomics it serves at a time.
    pub reads: u8,
    pub credits: U16,
    /// Non-zero if each message to it must start with `label`.
    pub labelled: u8,
    pub label: U64,
    /// If both match tags, the queue pair to send to; the other is the one that it sends from.
    pub receiver: U32,
    /// Non-zero if `queue_pair` is a dynamically connected target, with this key.
    pub dynamic: u8,
    pub target_key: U64,
    /// A word of host memory that the peer may always read.
    pub status_word: U64,
    pub status_key: U32,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Packet {
    pub version: u8,
    pub purpose: u8,
    /// The dialer's name for the connection.
    pub link: U64,
    pub sender: Mailbox,
    pub terms: Terms,
    pub gid_kind: u8,
    pub source: [u8; 16],
    pub destination: [u8; 16],
    pub proof: [u8; 16],
}

impl Packet {
    fn hash(&self, secret: &[u8; 16]) -> [u8; 16] {
        let signed = &self.as_bytes()[..std::mem::offset_of!(Self, proof)];
        SipHasher24::new_with_key(secret).hash(signed).as_bytes()
    }

    pub fn signed(mut self, secret: &[u8; 16]) -> Self {
        self.version = VERSION;
        self.proof = self.hash(secret);
        self
    }

    /// Compares in constant time.
    pub fn is_signed_with(&self, secret: &[u8; 16]) -> bool {
        let difference = u128::from_le_bytes(self.proof) ^ u128::from_le_bytes(self.hash(secret));
        std::hint::black_box(difference) == 0 && self.version == VERSION
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_an_unchanged_packet_with_the_right_secret_is_believed() {
        let packet = Packet::new_zeroed().signed(&[1; 16]);
        assert!(packet.is_signed_with(&[1; 16]) && !packet.is_signed_with(&[2; 16]));
        for at in 0..size_of::<Packet>() {
            let mut changed = packet;
            changed.as_mut_bytes()[at] ^= 1;
            assert!(!changed.is_signed_with(&[1; 16]));
        }
    }
}
