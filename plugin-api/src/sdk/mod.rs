//! Rust traits for the tables, and the shims that turn an implementation into C entries. Every
//! shim stops panics, and trusts the host to keep the contracts in [`crate::abi`].

pub mod copier;
mod export;
mod guard;
pub mod host;
pub mod memory;
pub mod offers;
pub mod plugin;
pub mod sharing;
pub mod tag_shims;
pub mod tags;
pub mod transport;
mod transport_shims;
