//! The plugin, tested through its C table.

// Every unsafe block in here is a call of the table or of libc with the arguments that it asks for.
#![allow(clippy::undocumented_unsafe_blocks)]

mod harness;
mod networks;
mod peers;
mod transfers;
