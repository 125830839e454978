//! Where the checkout is, and what Cargo knows about it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies inside the workspace")
}

/// A shell whose current folder is the top of the checkout.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

/// `cargo metadata` for the workspace's own packages.
pub fn metadata() -> Result<Value> {
    let sh = shell()?;
    let json = cmd!(sh, "cargo metadata --format-version 1 --no-deps").read()?;
    Ok(serde_json::from_str(&json)?)
}

/// Cargo's build folder, usually `target`.
pub fn target_dir() -> Result<PathBuf> {
    let metadata = metadata()?;
    let folder = metadata["target_directory"].as_str();
    Ok(folder.context("cargo names no target folder")?.into())
}
