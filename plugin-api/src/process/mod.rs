//! What the runtime and the GPU plugins both ask about the application's process. Not part of the
//! stable interface.

mod access;
pub(crate) mod libraries;

pub use access::is_readable;
pub use libraries::LibraryWatch;
