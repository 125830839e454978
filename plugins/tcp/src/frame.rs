//! The frames of an open connection: a 32-bit header with the kind and the body's length, then the
//! body. Gets are answered in the order asked, so answers need no names. A put's bytes follow its
//! frame, and get no answer.

use crate::address::take;
use crate::regions::Key;

pub const HEADER: usize = 4;
pub const MAX_MESSAGE: usize = 64 << 10;
/// An answer goes in parts of at most this size, between which messages can pass.
pub const MAX_DATA: usize = 1 << 20;
/// The most gets that one side may have unanswered.
pub const MAX_GETS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Message = 1,
    Get,
    /// The next bytes of the oldest get.
    Data,
    /// Ends the oldest get with an error.
    Refusal,
    /// The bytes of its span come next.
    Put,
}

#[inline]
pub fn header(kind: Kind, length: usize) -> [u8; HEADER] {
    ((kind as u32) << 24 | length as u32).to_le_bytes()
}

/// The kind and length, if a correct peer could have sent them.
#[inline]
pub fn parse(header: [u8; HEADER]) -> Option<(Kind, usize)> {
    let header = u32::from_le_bytes(header);
    let length = header as usize & 0xff_ffff;
    let kind = match (header >> 24, length) {
        (1, 1..=MAX_MESSAGE) => Kind::Message,
        (2, Span::LENGTH) => Kind::Get,
        (3, 1..=MAX_DATA) => Kind::Data,
        (4, 0) => Kind::Refusal,
        (5, Span::LENGTH) => Kind::Put,
        _ => return None,
    };
    Some((kind, length))
}

/// The registered memory that a get reads or a put writes.
#[derive(Clone, Copy)]
pub struct Span {
    pub key: Key,
    pub address: u64,
    pub length: u64,
}

impl Span {
    pub const LENGTH: usize = 32;

    pub fn encode(&self) -> [[u8; 8]; 4] {
        [self.key.slot, self.key.serial, self.address, self.length].map(u64::to_le_bytes)
    }

    pub fn decode(mut body: &[u8]) -> Option<Self> {
        let mut next = || take(&mut body).map(u64::from_le_bytes);
        let span = Self {
            key: Key {
                slot: next()?,
                serial: next()?,
            },
            address: next()?,
            length: next()?,
        };
        (span.length > 0).then_some(span)
    }

    /// Drops `count` of its bytes from the front. A peer may have named addresses that wrap.
    pub fn advance(&mut self, count: u64) {
        (self.address, self.length) = (self.address.wrapping_add(count), self.length - count);
    }
}
