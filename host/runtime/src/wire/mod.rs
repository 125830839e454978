//! What workers send each other: addresses, remote keys and frames. Parsing checks form only;
//! the protocol checks meaning. Nothing here panics on any input.

pub mod address;
pub mod control;
pub mod frame;
pub mod key;
pub mod masked;
pub mod password;
pub mod sealed;
#[cfg(test)]
mod tests;

/// Two workers talk only if this is the same. Addresses and keys carry it.
pub const VERSION: u8 = 6;
