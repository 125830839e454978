//! An endpoint's name, as `fi_getname` gives it. Applications expect all names to have one length,
//! and MPICH leaves 64 bytes, which no Memlane address fits in. So there are two lengths, and a name
//! holds either the address or the way to fetch it.
//!
//! The form: two bytes of magic, the version, whether it is long, a CRC-32 of the rest, the body,
//! and zeros.

use std::net::SocketAddr;

use memlane::{Address, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher24;

pub const SHORT: usize = crate::sys::FI_NAME_MAX;
pub const LONG: usize = 1024;
pub const HEAD: usize = 8;
const MAGIC: [u8; 3] = [b'M', b'L', 1];

/// A hash of an address. It identifies the worker, and is as secret as the address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    pub fn of(address: &Address) -> Self {
        Self(SipHasher24::new().hash(address.as_bytes()).as_bytes())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Body {
    Address(Vec<u8>),
    /// The ports of the worker's [`Directory`](crate::directory::Directory).
    Directory(Digest, Vec<SocketAddr>),
}

#[derive(Clone)]
pub struct Name {
    pub body: Body,
    /// `SHORT` or `LONG`.
    pub length: usize,
}

fn not_a_name() -> Error {
    let text = "the endpoint name is damaged, or comes from another provider or release";
    Error::new(ErrorKind::InvalidArgument, text)
}

impl Name {
    /// `None` if the body does not fit.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        postcard::to_slice(&self.body, &mut bytes[HEAD..]).ok()?;
        let sum = crc32fast::hash(&bytes[HEAD..]).to_le_bytes();
        bytes[..HEAD]
            .copy_from_slice(&[&MAGIC[..], &[(self.length == LONG).into()], &sum].concat());
        Some(bytes)
    }

    /// The length of the name that starts so.
    pub fn length(head: &[u8]) -> Result<usize> {
        match head.strip_prefix(&MAGIC) {
            Some([0, ..]) => Ok(SHORT),
            Some([1, ..]) => Ok(LONG),
            _ => Err(not_a_name()),
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let length = Self::length(bytes)?;
        let body = (bytes.get(HEAD..length))
            .filter(|body| crc32fast::hash(body).to_le_bytes() == bytes[4..HEAD])
            .and_then(|body| postcard::from_bytes(body).ok());
        Ok(Self {
            body: body.ok_or_else(not_a_name)?,
            length,
        })
    }

    pub fn digest(&self) -> Result<Digest> {
        match &self.body {
            Body::Address(bytes) => Ok(Digest::of(&Address::from_bytes(bytes)?)),
            Body::Directory(digest, _) => Ok(*digest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_truncation_and_flipped_bit_is_refused() {
        let ports = vec!["192.0.2.1:65535".parse().unwrap(); 4];
        let body = Body::Directory(Digest([7; 16]), ports);
        let bytes = Name {
            body,
            length: SHORT,
        }
        .to_bytes()
        .unwrap();
        assert_eq!(Name::from_bytes(&bytes).unwrap().to_bytes().unwrap(), bytes);
        for bit in 0..bytes.len() * 8 {
            assert!(Name::from_bytes(&bytes[..bit / 8]).is_err());
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Name::from_bytes(&damaged).is_err());
        }
    }
}
