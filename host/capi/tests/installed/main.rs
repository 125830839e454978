//! The C API as its users get it: from an installed tree.

mod halo;
mod memory_errors;
mod staging;
mod tree;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use memlane_emulator::Emulator;
use tree::{PREFIX, c_files, compile, run, shared_library, stdout};

const SUITE: &str = "host/capi/tests/c";
static WITH_GCC: LazyLock<PathBuf> =
    LazyLock::new(|| compile("gcc", "suite-gcc", &c_files(SUITE), &shared_library()));

fn passes(suite: &mut Command, lane: &str, kind: &str) {
    assert_eq!(stdout(suite.args([lane, kind])), "passed\n");
}

#[test]
fn every_function_works_on_host_memory() {
    for lane in ["shm", "tcp"] {
        passes(&mut run(&WITH_GCC), lane, "host");
    }
}

#[test]
fn every_function_works_on_emulated_device_memory() {
    for (emulator, kind) in [(Emulator::cuda(), "cuda"), (Emulator::rocm(6), "rocm")] {
        for lane in ["shm", "tcp"] {
            passes(run(&WITH_GCC).envs(emulator.environment()), lane, kind);
        }
    }
}

#[test]
fn an_application_that_has_used_up_its_memory_is_refused_and_loses_nothing() {
    let files = c_files("host/capi/tests/exhausted");
    let program = compile("gcc", "exhausted", &files, &shared_library());
    for lane in ["shm", "tcp"] {
        assert_eq!(stdout(run(&program).arg(lane)), "passed\n");
    }
}

#[test]
fn a_library_that_is_reached_through_a_link_finds_the_plugins_beside_its_real_path() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("libmemlane.so.1");
    std::os::unix::fs::symlink(PREFIX.join("lib/libmemlane.so.1"), &link).unwrap();
    // Unlike a search path, this overrides the program's own whatever the linker has made of that.
    passes(run(&WITH_GCC).env("LD_PRELOAD", link), "shm", "host");
}

#[test]
#[ignore = "rig: clang"]
fn clang_builds_the_same_suite() {
    let clang = Path::new(&env::var_os("TEST_RIG_CLANG").unwrap()).join("bin/clang");
    let suite = compile(clang, "suite-clang", &c_files(SUITE), &shared_library());
    passes(&mut run(&suite), "tcp", "host");
    passes(
        run(&suite).envs(Emulator::cuda().environment()),
        "shm",
        "cuda",
    );
}

#[test]
fn the_library_exports_the_header_under_a_version_and_the_suite_calls_all_of_it() {
    let symbols = |which: &str, file: &Path| -> BTreeSet<String> {
        let list = stdout(Command::new("nm").args(["--dynamic", which]).arg(file));
        let names = list.lines().filter_map(|line| line.split(' ').next_back());
        names
            .map(|name| name.replace("@@", "@"))
            .filter(|name| !name.starts_with("MEMLANE_"))
            .collect()
    };
    let header = fs::read_to_string(PREFIX.join("include/memlane.h")).unwrap();
    let words = header.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let declared = words.filter_map(|word| word.strip_prefix("memlane_")?.strip_suffix('('));
    let version = |name| match name {
        "receive_with_callback" => "1.1",
        _ => "1.0",
    };
    let declared: BTreeSet<_> = declared
        .map(|name| format!("memlane_{name}@MEMLANE_{}", version(name)))
        .collect();
    assert_eq!(
        symbols("--defined-only", &PREFIX.join("lib/libmemlane.so")),
        declared
    );
    let called = symbols("--undefined-only", &WITH_GCC);
    assert_eq!(Vec::from_iter(declared.difference(&called)), [""; 0]);
    assert!(
        stdout(Command::new("readelf").arg("-d").arg(&*WITH_GCC)).contains("[libmemlane.so.1]")
    );
}

#[test]
fn the_installed_command_loads_its_plugins_from_files() {
    let info = stdout(run(&PREFIX.join("bin/memlane")).arg("info"));
    assert!(
        info.contains("lib/memlane/libmemlane_shm.so") && !info.contains("linked in"),
        "{info}"
    );
}
