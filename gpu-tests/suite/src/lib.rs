//! GPU tests that use Memlane as an application does: through its public API, in processes of their
//! own, with memory from the vendor's API. They cannot tell an emulator from a driver, except to
//! count calls and to inject failures. This is test support: it panics on failure.

pub mod gpu;
pub mod runner;

mod cases;
mod link;
mod pattern;
mod rank;
