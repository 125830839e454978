//! The exchange by which a listener gives its address to a client that knows the password.
//!
//! ```text
//! greeting    client to listener    magic, client's share
//! challenge   listener to client    tag, listener's share
//! proof       client to listener    nothing, masked by the key
//! verdict     listener to client    tag, and perhaps the address masked by the key
//! ```
//! The shares are those of SPAKE2, which gives both sides one fresh key if their passwords agree. A
//! recording is of no use for trying passwords, so each guess takes a verdict from the listener.

use std::io::Result;

use spake2::{Ed25519Group, Identity, Password, Spake2};

use super::masked::{self, Purpose};

const MAGIC: &[u8; 7] = b"MLlist2";
const SHARE: usize = 33;
pub const GREETING: usize = MAGIC.len() + SHARE;
pub const CHALLENGE: usize = 1 + SHARE;
pub const PROOF: usize = masked::OVERHEAD;

/// The tags of the listener's records.
pub mod tag {
    pub const CHALLENGE: u8 = 1;
    pub const ADDRESS: u8 = 2;
    pub const WRONG_PASSWORD: u8 = 3;
    /// In place of either record: others needed the room, so the client should try again.
    pub const CROWDED: u8 = 4;
}

fn identities() -> [Identity; 2] {
    [&b"memlane client"[..], b"memlane listener"].map(Identity::new)
}

/// A client that waits for its challenge.
pub struct Greeter(Spake2<Ed25519Group>);

impl Greeter {
    /// Also returns the greeting.
    pub fn new(password: &[u8]) -> (Self, Vec<u8>) {
        let [client, listener] = identities();
        let (state, share) = Spake2::start_a(&Password::new(password), &client, &listener);
        (Self(state), [MAGIC, &share[..]].concat())
    }

    pub fn accept(self, challenge: &[u8]) -> Option<Key> {
        let share = challenge.strip_prefix(&[tag::CHALLENGE])?;
        self.0.finish(share).ok().map(Key)
    }
}

/// The listener's key and its challenge, unless the greeting is malformed.
pub fn challenge(password: &[u8], greeting: &[u8]) -> Option<(Key, Vec<u8>)> {
    let (theirs, [client, listener]) = (greeting.strip_prefix(MAGIC)?, identities());
    let (state, share) =
        Spake2::<Ed25519Group>::start_b(&Password::new(password), &client, &listener);
    let key = Key(state.finish(theirs).ok()?);
    Some((key, [&[tag::CHALLENGE], &share[..]].concat()))
}

/// One side's key for one exchange.
#[derive(Clone)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn proof(&self) -> Result<Vec<u8>> {
        masked::mask(Purpose::Proof, &self.0, &[])
    }

    pub fn is_proved_by(&self, proof: &[u8]) -> bool {
        masked::unmask(Purpose::Proof, &self.0, proof).is_some()
    }

    /// The verdict for a client that has given its proof.
    pub fn grant(&self, address: &[u8]) -> Result<Vec<u8>> {
        let masked = masked::mask(Purpose::Listener, &self.0, address)?;
        Ok([&[tag::ADDRESS], &masked[..]].concat())
    }

    /// The address in a verdict, if a holder of the password gave one.
    pub fn granted(&self, verdict: &[u8]) -> Option<Vec<u8>> {
        let masked = verdict.strip_prefix(&[tag::ADDRESS])?;
        masked::unmask(Purpose::Listener, &self.0, masked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_the_right_password_and_for_one_exchange() {
        for (password, is_right) in [(&b"sesame"[..], true), (b"sesamf", false), (b"", false)] {
            let (greeter, greeting) = Greeter::new(password);
            let [(listener, record), (later, _)] =
                [(); 2].map(|()| challenge(b"sesame", &greeting).unwrap());
            let client = greeter.accept(&record).unwrap();
            let proof = client.proof().unwrap();
            assert_eq!(
                [greeting.len(), record.len(), proof.len()],
                [GREETING, CHALLENGE, PROOF]
            );
            assert_eq!(listener.is_proved_by(&proof), is_right);
            assert!(!later.is_proved_by(&proof));
            let address = client.granted(&listener.grant(b"address").unwrap());
            assert_eq!(address, is_right.then(|| b"address".to_vec()));
        }
    }
}
