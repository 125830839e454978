//! What worked with a release works with today's build. `releases/VERSION` holds programs that were
//! written against it, and copies of its headers, its sample plugins and its public names.
//!
//! `FREEZE=1 cargo xtask test -p memlane-compat` makes those copies for the workspace's version.

mod c_names;
mod command_names;
mod freeze;
mod names;
mod programs;
mod rust_names;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// Today's build, installed.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| staging::install(stdout));

/// The folder of each release.
static RELEASES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    if env::var_os("FREEZE").is_some() {
        freeze::this_release();
    }
    files(&source("host/compat/releases"))
});

/// A path in the repository.
fn source(path: &str) -> PathBuf {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    top.unwrap().join(path)
}

/// What a folder holds, which must be something.
fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty(), "{} is empty", folder.display());
    paths.sort();
    paths
}

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [text, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}{errors}",
        output.status
    );
    text.into()
}

/// A program under a time limit, on loopback, with no other settings.
fn run(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "240"]).arg(program);
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("MEMLANE_")) {
        command.env_remove(name);
    }
    let trials = Path::new(env!("CARGO_TARGET_TMPDIR")).join("trials");
    command
        .env("MEMLANE_NET_DEVICES", "lo")
        .env("MEMLANE_TRIAL_CACHE", trials);
    command
}

/// The installed command, with these words as its arguments.
fn memlane(words: &str) -> Command {
    let mut command = run(&PREFIX.join("bin/memlane"));
    command.args(words.split_whitespace());
    command
}
