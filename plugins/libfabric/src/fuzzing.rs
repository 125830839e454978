//! The fuzz targets' way in to the private parsers. Each function panics at a fault, and otherwise
//! tells whether its input was accepted.

use memlane_plugin_api::peer::Process;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::wire::{Contact, Key};

/// The part of an address, or of a connection's first frame, that names a peer.
pub fn contact(bytes: &[u8]) -> bool {
    let contact = Contact::parse(bytes);
    (contact.map(|contact| assert_eq!(contact.to_bytes(), bytes))).is_some()
}

/// An input for [`contact`].
pub fn contact_seed() -> Vec<u8> {
    let (process, tag, name) = (Process::own(), 7.into(), &[9; 16][..]);
    Contact { process, tag, name }.to_bytes()
}

/// Whether the key opens that range.
pub fn key(bytes: &[u8], address: u64, length: u64) -> bool {
    let key = Key::read_from_bytes(bytes).ok();
    let opened = key.filter(|key| key.locate(address, length, 1).is_some());
    let check = |key: Key| {
        let end = u128::from(key.base.get()) + u128::from(key.length.get());
        assert!(key.base <= address && u128::from(address) + u128::from(length) <= end);
    };
    opened.map(check).is_some()
}

/// An input for [`key`], which opens the second 4 KiB.
pub fn key_seed() -> Vec<u8> {
    let mut key = Key::new_zeroed();
    (key.base, key.length, key.access) = (4096.into(), 4096.into(), 1.into());
    key.as_bytes().into()
}
