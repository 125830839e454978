//! Real processes with time limits, joined by a lane and by a line of their own.

#[macro_use]
pub mod cases;
pub mod chosen;
pub mod counting;
pub mod memory;
mod minimal;
pub mod process;
pub mod rank;
pub mod seccomp;
#[cfg(target_arch = "x86_64")]
pub mod stepping;

use std::fmt::Debug;

use memlane::{Error, ErrorKind};

pub use cases::{EVERY_MEMORY, HOST, HOST_AND_ALLOCATED, Lane};
pub use memory::{Block, Memory, pattern, same};
pub use process::Process;
pub use rank::Rank;

/// The error of a result that must have failed in this way.
#[track_caller]
pub fn fails<T: Debug>(result: memlane::Result<T>, kind: ErrorKind) -> Error {
    let error = result.expect_err("it should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    error
}
