//! Installs the tree that the tests of the C library, the provider and the drop-in share.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn staging() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("installed")
}

pub fn prefix() -> PathBuf {
    staging().join("opt/memlane")
}

/// Returns the top of the tree. `run` must fail the test unless the command succeeds.
pub fn install<T>(run: impl FnOnce(&mut Command) -> T) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("xtask install --profile dev --prefix /opt/memlane".split(' '));
    // Build scripts watch some of what Cargo tells a test about its package.
    let is_cargos =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars().filter(|(name, _)| is_cargos(name)) {
        cargo.env_remove(name);
    }
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    run(cargo.env("DESTDIR", staging()).env_remove("OUT_DIR"));
    prefix()
}
