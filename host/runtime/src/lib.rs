//! Memlane moves bytes between processes, wherever the bytes live.

mod error;

pub use error::{Error, ErrorKind, Result};
