//! The fuzz targets' way in to the private parsers.

use zerocopy::FromZeros;

use crate::address::{Address, Mailbox};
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
