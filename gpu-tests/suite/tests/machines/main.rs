//! Runs the suite on emulated GPUs, and holds the plugins against the vendors' real headers and
//! libraries on a machine without a GPU.

mod cust;
mod emulated;
mod headers;
mod libraries;

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

/// The folder of a rig.
fn rig(name: &str) -> PathBuf {
    let variable = format!("TEST_RIG_{}", name.to_uppercase().replace('-', "_"));
    let folder = env::var_os(&variable);
    folder
        .unwrap_or_else(|| panic!("set {variable}, or use `cargo xtask test`"))
        .into()
}

const PLUGINS: [&str; 5] = ["cuda", "gdrcopy", "rocm", "shm", "tcp"];

/// Runs the suite through the plugins' files, and returns its report. It must pass.
fn run_suite(
    arguments: &[&str],
    environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
) -> String {
    let plugins = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for name in PLUGINS {
        let file = format!("libmemlane_{name}.so");
        let built = env::current_exe().unwrap().with_file_name(&file);
        assert!(built.exists(), "{built:?} was not built");
        symlink(built, plugins.path().join(file)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_gpu-suite"))
        .args(arguments)
        .envs(environment)
        .env("MEMLANE_PLUGIN_PATH", plugins.path())
        .env("MEMLANE_TRIAL_CACHE", plugins.path().join("trials"))
        .env("MEMLANE_NET_DEVICES", "lo")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{report}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the suite failed");
    report
}
