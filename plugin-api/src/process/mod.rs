//! What the runtime, the provider and the GPU plugins all need of the application's process. Not
//! part of the stable interface.

mod access;
pub(crate) mod libraries;
mod sentinel;
pub mod thread;

pub use access::is_readable;
pub use libraries::LibraryWatch;
