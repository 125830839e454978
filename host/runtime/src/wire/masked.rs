//! Bytes that only holders of a secret can read or forge, although the connection is not encrypted:
//! a fresh nonce, then the bytes under XChaCha20-Poly1305.

use std::io::Result;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};

const NONCE: usize = 24;
/// How much longer masking makes the bytes.
pub const OVERHEAD: usize = NONCE + 16;

/// Keeps what was masked for one use from passing for another.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A dialer's address, under that of the worker that it connects to.
    Hello,
    /// A client's proof that it knows a listener's password.
    Proof,
    /// The address that a listener gives out.
    Listener,
}

fn cipher(purpose: Purpose, secret: &[u8]) -> XChaCha20Poly1305 {
    let hash = Sha256::new_with_prefix(b"memlane mask").chain_update([purpose as u8]);
    XChaCha20Poly1305::new(&hash.chain_update(secret).finalize())
}

/// `secret` must be too hard to guess by trying, which a password is not.
pub fn mask(purpose: Purpose, secret: &[u8], bytes: &[u8]) -> Result<Vec<u8>> {
    let mut nonce = [0; NONCE];
    rustix::io::retry_on_intr(|| getrandom(&mut nonce, GetRandomFlags::empty()))?;
    let body = cipher(purpose, secret).encrypt(&nonce.into(), bytes);
    Ok([&nonce[..], &body.expect("an address is far below 256 GiB")].concat())
}

/// The bytes, if they were masked with this secret and are unchanged.
pub fn unmask(purpose: Purpose, secret: &[u8], masked: &[u8]) -> Option<Vec<u8>> {
    let (nonce, body) = masked.split_first_chunk::<NONCE>()?;
    cipher(purpose, secret).decrypt(nonce.into(), body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_secret_and_purpose_unmask_and_only_unchanged_bytes() {
        let [first, second] = [(); 2].map(|()| mask(Purpose::Hello, b"key", &[7; 32]).unwrap());
        assert_eq!(first.len(), 32 + OVERHEAD);
        assert_eq!(unmask(Purpose::Hello, b"key", &first).unwrap(), [7; 32]);
        assert_ne!(first[NONCE..][..8], second[NONCE..][..8]);
        assert_eq!(unmask(Purpose::Hello, b"kez", &first), None);
        assert_eq!(unmask(Purpose::Listener, b"key", &first), None);
        for at in 0..first.len() {
            let mut changed = first.clone();
            changed[at] ^= 1;
            assert_eq!(unmask(Purpose::Hello, b"key", &changed), None);
            assert_eq!(unmask(Purpose::Hello, b"key", &first[..at]), None);
        }
    }
}
