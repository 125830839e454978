//! The tables and parameter structs as C sees them, with the contract of every call.
//!
//! Rules that hold throughout:
//! - A struct that starts with `size` grows only at its end and has no implicit padding. Zero
//!   means default, and a null entry means not offered.
//! - Input that is longer than the callee knows must be zero past that point, and unknown flags
//!   must be clear. Otherwise the call returns `UNSUPPORTED`.
//! - The caller zeroes an output and sets its `size`. The callee writes no further than that.
//! - Pointer arguments are valid for the call only, unless its contract says otherwise.
//! - Before a plugin returns an error, it passes the cause to the host's `set_error`.
//! - Nothing unwinds across a call, and each side frees only what it allocated.

mod copier;
mod growth;
mod memory;
mod plugin;
mod sharing;
mod status;
mod tags;
mod transport;

pub use copier::*;
pub use growth::Growable;
pub use memory::*;
pub use plugin::*;
pub use sharing::*;
pub use status::*;
pub use tags::*;
pub use transport::*;

/// Hosts load plugins of their own major version only.
pub const ABI_MAJOR: u32 = 1;
/// Grows when a table or struct does. Older and newer minor versions load.
pub const ABI_MINOR: u32 = 1;
