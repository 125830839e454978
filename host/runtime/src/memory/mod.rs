//! What a buffer is, and how to copy to and from it inside this process.
//!
//! An address is never an identity: everything cached here is keyed by the identity that the
//! driver gives an allocation, and that is asked for anew with every operation.

pub mod allocation;
pub mod bounce;
pub mod buffer;
pub mod copies;
pub mod devices;
pub mod handles;
mod host_ranges;
pub mod imports;
pub mod limit;
pub mod locate;
pub mod mappable;
pub mod packed;
pub mod pages;
pub mod peer_pins;
pub mod permits;
mod pinned_ranges;
pub mod process;
pub mod regions;
pub mod reserve;
pub mod resident;
pub mod staging;
pub mod unmaps;
mod unserved;
pub mod windows;
