//! Safe wrappers over the plugins' tables.

pub(crate) mod instance;
