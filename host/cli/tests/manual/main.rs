//! The README and the pages of `docs/` are true: their samples run, and what they name exists.
//! `MANUAL_PAGE=docs/mpi.md` keeps to one page.

mod names;
mod node;
mod page;
mod samples;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| staging::install(stdout));

/// A path in the repository.
fn source(path: impl AsRef<Path>) -> PathBuf {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    top.unwrap().join(path)
}

fn read(path: impl AsRef<Path>) -> String {
    let path = source(path);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn rig(name: &str) -> PathBuf {
    let variable = format!("TEST_RIG_{}", name.to_uppercase().replace('-', "_"));
    let folder = std::env::var_os(variable);
    folder.expect("run this with `cargo xtask test`").into()
}

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_none(mistakes: Vec<String>) {
    assert!(mistakes.is_empty(), "\n{}", mistakes.join("\n"));
}
