//! The host's side of the ABI, which the runtime and `memlane plugin check` share: reading a
//! manifest, normalising settings, checking tables and showing foreign text. Not part of
//! the stable interface.

mod elf;
mod manifest;
mod setting;
mod tables;
mod text;

pub use elf::{is_native_library, read_note, salvage_note};
pub use manifest::Manifest;
pub use setting::{Declaration, SettingType};
pub use tables::{Tables, read_tables};
pub use text::{is_unprintable, printable};

/// Where this crate was built from: the SDK of a `memlane` command that is not installed.
pub const SOURCE_FOLDER: &str = env!("CARGO_MANIFEST_DIR");
