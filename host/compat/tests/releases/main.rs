//! What worked with a release works with today's build. The rig `releases` has each release's source,
//! from git's history.

mod c_names;
mod command_names;
mod dependent;
mod names;
mod programs;
mod rust_api;
#[path = "../../../capi/tests/installed/staging.rs"]
mod staging;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// Where a release has the headers for programs, and the one for plugins.
const HEADERS: [&str; 2] = ["host/capi/include", "plugin-api/include"];

/// Today's build, installed.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| staging::install(stdout));

/// The source of each release, in a folder that is named after its version.
static RELEASES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut folders = files(&rig("RELEASES"));
    folders.retain(|folder| folder.is_dir());
    folders
});

fn rig(name: &str) -> PathBuf {
    let folder = env::var_os(format!("TEST_RIG_{name}"));
    folder.expect("run this with `cargo xtask test`").into()
}

/// What a release's commit holds only for these tests: its `programs`, and its lists of `names`.
fn frozen(release: &Path) -> PathBuf {
    let version = release.file_name().unwrap();
    release.join("host/compat/releases").join(version)
}

/// A folder for what is built from a release.
fn scratch(release: &Path) -> PathBuf {
    let builds = Path::new(env!("CARGO_TARGET_TMPDIR")).join("releases");
    builds.join(release.file_name().unwrap())
}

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

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Cargo would build an untouched file again.
    if !fs::read_to_string(path).is_ok_and(|old| old == text) {
        fs::write(path, text).unwrap();
    }
}

/// Cargo in `folder`, with these words as its arguments.
fn cargo(folder: &Path, words: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch some of what Cargo tells a test about its package.
    let is_cargos =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars().filter(|(name, _)| is_cargos(name)) {
        cargo.env_remove(name);
    }
    cargo.args(words.split(' ')).current_dir(folder);
    cargo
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
