//! The three records that open a connection. Each side shows a keyed hash of the other's fresh
//! random number, so both prove that they know the listener's secret and neither reveals it.
//!
//! ```text
//! hello    dialer to listener    magic, dialer's nonce, proof
//! answer   listener to dialer    verdict, listener's nonce, proof
//! confirm  dialer to listener    dialer's identity, proof
//! ```
//! Records have fixed sizes, so nothing that a stranger sends decides an allocation.

use std::os::fd::OwnedFd;

use memlane_plugin_api::{Error, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip128::SipHasher24;

use crate::address::{Identity, VERSION, take};

const MAGIC: [u8; 8] = [b'm', b'e', b'm', b'l', b'a', b'n', b'e', VERSION];
pub const HELLO: usize = 8 + 16 + 16;
pub const ANSWER: usize = 8 + 16 + 16;
pub const CONFIRM: usize = Identity::LENGTH + 16;

pub type Nonce = [u8; 16];

/// What a listener says to a new connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Welcome,
    /// The hello was slow in coming, and others needed the room.
    TryAgain,
    OutOfDescriptors,
    /// The connection came by an interface that is not allowed, and would leave by one too.
    WrongInterface,
}

impl Verdict {
    fn tag(self) -> [u8; 8] {
        match self {
            Self::Welcome => *b"welcome\0",
            Self::TryAgain => *b"again\0\0\0",
            Self::OutOfDescriptors => *b"nofile\0\0",
            Self::WrongInterface => *b"device\0\0",
        }
    }

    /// An answer that turns the dialer away. It proves nothing.
    pub fn refusal(self) -> Vec<u8> {
        [&self.tag()[..], &[0; ANSWER - 8]].concat()
    }
}

pub fn random() -> Result<Nonce> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| Error::system("get random bytes", error))?;
    Ok(bytes)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    fn proof(&self, parts: &[&[u8]]) -> [u8; 16] {
        SipHasher24::new_with_key(&self.0)
            .hash(&parts.concat())
            .as_bytes()
    }

    /// Compares in constant time.
    fn proves(&self, proof: [u8; 16], parts: &[&[u8]]) -> bool {
        let difference = u128::from_le_bytes(proof) ^ u128::from_le_bytes(self.proof(parts));
        std::hint::black_box(difference) == 0
    }

    pub fn hello(&self, dialer: &Nonce) -> Vec<u8> {
        [&MAGIC[..], dialer, &self.proof(&[b"hello", dialer])].concat()
    }

    /// The dialer's nonce, if it knows the secret.
    pub fn check_hello(&self, mut hello: &[u8]) -> Option<Nonce> {
        let (magic, dialer) = (take(&mut hello)?, take(&mut hello)?);
        (magic == MAGIC && self.proves(take(&mut hello)?, &[b"hello", &dialer])).then_some(dialer)
    }

    pub fn answer(&self, dialer: &Nonce, listener: &Nonce) -> Vec<u8> {
        let proof = self.proof(&[b"answer", dialer, listener]);
        [&Verdict::Welcome.tag()[..], listener, &proof].concat()
    }

    /// The verdict and the listener's nonce, unless a stranger answered.
    pub fn check_answer(&self, dialer: &Nonce, mut answer: &[u8]) -> Option<(Verdict, Nonce)> {
        let (tag, listener) = (take(&mut answer)?, take(&mut answer)?);
        let verdict = [
            Verdict::Welcome,
            Verdict::TryAgain,
            Verdict::OutOfDescriptors,
            Verdict::WrongInterface,
        ]
        .into_iter()
        .find(|verdict| verdict.tag() == tag)?;
        let proven = self.proves(take(&mut answer)?, &[b"answer", dialer, &listener]);
        (proven || verdict != Verdict::Welcome).then_some((verdict, listener))
    }

    pub fn confirm(&self, listener: &Nonce, identity: &Identity) -> Vec<u8> {
        let mut record = Vec::new();
        identity.encode(&mut record);
        record.extend(self.proof(&[b"finish", listener, &record]));
        record
    }

    pub fn check_confirm(&self, listener: &Nonce, confirm: &[u8]) -> Option<Identity> {
        let (mut identity, &proof) = confirm.split_last_chunk()?;
        self.proves(proof, &[b"finish", listener, identity])
            .then(|| Identity::decode(&mut identity))?
    }
}

/// Collects one record from a socket, and never reads past it.
pub struct Record {
    bytes: [u8; CONFIRM],
    filled: usize,
}

impl Record {
    pub const EMPTY: Self = Self {
        bytes: [0; CONFIRM],
        filled: 0,
    };

    /// The record once all `length` bytes are there.
    pub fn read(&mut self, socket: &OwnedFd, length: usize) -> rustix::io::Result<Option<&[u8]>> {
        while self.filled < length {
            let room = &mut self.bytes[self.filled..length];
            match rustix::net::recv(socket, room, RecvFlags::empty()) {
                Ok((0, _)) => return Err(Errno::CONNRESET),
                Ok((count, _)) => self.filled += count,
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        self.filled = 0;
        Ok(Some(&self.bytes[..length]))
    }
}

/// Writes a record, for which a new socket always has room.
pub fn write(socket: &OwnedFd, record: &[u8]) -> rustix::io::Result<()> {
    let count = rustix::net::send(socket, record, SendFlags::NOSIGNAL)?;
    if count == record.len() {
        Ok(())
    } else {
        Err(Errno::NOBUFS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_prove_the_secret_for_one_exchange_only_and_never_hold_it() {
        let [secret, other] = [(); 2].map(|()| Secret(random().unwrap()));
        let [dialer, listener, later] = [(); 3].map(|()| random().unwrap());
        let hello = secret.hello(&dialer);
        let answer = secret.answer(&dialer, &listener);
        let confirm = secret.confirm(&listener, &Identity::own());
        assert_eq!(
            [hello.len(), answer.len(), confirm.len()],
            [HELLO, ANSWER, CONFIRM]
        );

        assert_eq!(secret.check_hello(&hello), Some(dialer));
        assert!(secret.check_answer(&dialer, &answer) == Some((Verdict::Welcome, listener)));
        assert_eq!(
            secret.check_confirm(&listener, &confirm),
            Some(Identity::own())
        );

        assert!(other.check_hello(&hello).is_none());
        assert!(other.check_answer(&dialer, &answer).is_none());
        assert!(other.check_confirm(&listener, &confirm).is_none());
        assert!(secret.check_answer(&later, &answer).is_none());
        assert!(secret.check_confirm(&later, &confirm).is_none());

        let wire = [hello, answer, confirm].concat();
        assert!(!wire.windows(16).any(|bytes| bytes == secret.0));
    }
}
