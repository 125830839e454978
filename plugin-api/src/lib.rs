//! The C ABI between Memlane and its plugins, and a safe Rust SDK over it.
//!
//! [`abi`] holds the tables as C sees them, with the contract of every call. A plugin written in
//! Rust implements [`Plugin`] and any of [`Transport`], [`TagOffload`], [`Memory`], [`Copier`] and
//! [`Sharing`], then names them in [`export_plugin!`], which builds the tables and the manifest note.
//!
//! Later releases add fields to the structs that start with `size`, so end each literal of one with
//! `..Default::default()`.

pub mod abi;
mod error;
#[doc(hidden)]
pub mod fallback;
#[cfg(feature = "layout")]
#[doc(hidden)]
pub mod layout;
#[cfg(feature = "loader")]
#[doc(hidden)]
pub mod loader;
pub mod manifest;
#[cfg(feature = "unstable")]
pub mod peer;
#[cfg(any(feature = "loader", feature = "unstable"))]
#[doc(hidden)]
pub mod process;
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod routes;
mod sdk;
#[cfg(feature = "unstable")]
pub mod vendor;

pub use abi::{
    Allocation, AtomicOp, Connection, Cookie, CopierInfo, CopyParams, DeviceInfo, KindInfo,
    LogLevel, Name, Region, SharingInfo, Status, TagCounters, TagInfo, TagPiece, Token,
    TransportInfo,
};
pub use error::{Error, Result};
pub use sdk::copier::{Copier, CopyQueue};
pub use sdk::host::{Counter, Host};
pub use sdk::memory::Memory;
pub use sdk::offers::MemoryOffers;
pub use sdk::plugin::{Facts, Plugin};
pub use sdk::sharing::{Export, Sharing};
pub use sdk::tags::{
    Loan, Packer, TagFragment, TagOffload, TagReceive, TagReceived, TagRemote, TagRendezvous,
    TagSend,
};
pub use sdk::transport::{
    Atomic, Events, Outcome, Polled, Registration, Transfer, Transport, TransportOffers,
};

/// What [`export_plugin!`] expands to. Not part of the stable interface.
#[doc(hidden)]
pub mod __private {
    pub use crate::sdk::copier::table as copier_table;
    pub use crate::sdk::memory::table as memory_table;
    pub use crate::sdk::plugin::table as plugin_table;
    pub use crate::sdk::sharing::table as sharing_table;
    pub use crate::sdk::tag_shims::table as tag_offload_table;
    pub use crate::sdk::transport::table as transport_table;
}
