//! Holds the plugins against the vendors' real headers and libraries, on a machine without a GPU.

mod headers;
mod libraries;

use std::env;
use std::path::PathBuf;

/// The folder of a rig.
fn rig(name: &str) -> PathBuf {
    let variable = format!("TEST_RIG_{}", name.to_uppercase().replace('-', "_"));
    let folder = env::var_os(&variable);
    folder
        .unwrap_or_else(|| panic!("set {variable}, or use `cargo xtask test`"))
        .into()
}
