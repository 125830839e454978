//! One installed tree for all tests, and C programs that are built against it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// It is staged with `DESTDIR`, so it does not lie at its prefix, and every test shows that the
/// tree can be moved.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| crate::staging::install(stdout));

/// A path in the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{out}{errors}",
        output.status
    );
    out.into()
}

pub fn pkg_config(words: &str) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command
        .env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"))
        .args(words.split(' '))
        .arg("memlane");
    stdout(&mut command)
        .split_whitespace()
        .map(String::from)
        .collect()
}

/// Compiles `files` into a program called `name`, which no other test uses.
pub fn compile(
    compiler: impl AsRef<Path>,
    name: &str,
    files: &[PathBuf],
    libraries: &[String],
) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut cc = Command::new(compiler.as_ref());
    cc.args(["-O3", "-Wall", "-Wextra", "-Werror", "-pthread"])
        .args(pkg_config("--cflags"));
    stdout(cc.args(files).args(libraries).arg("-o").arg(&program));
    program
}

pub fn shared_library() -> Vec<String> {
    let mut flags = pkg_config("--libs");
    flags.push(format!("-Wl,-rpath,{}", PREFIX.join("lib").display()));
    flags
}

/// The C files of a folder in the repository.
pub fn c_files(folder: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(source(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    files
        .filter(|file| file.extension().is_some_and(|ending| ending == "c"))
        .collect()
}

/// A program under a time limit, on loopback, with no settings but the test's own.
pub fn run(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("MEMLANE_")) {
        command.env_remove(name);
    }
    command
        .args(["--kill-after=5", "120"])
        .arg(program)
        .env("MEMLANE_NET_DEVICES", "lo");
    command.env(
        "MEMLANE_TRIAL_CACHE",
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("trials"),
    );
    command
}
