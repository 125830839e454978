//! Each release's programs and plugins run with today's build. Those in C get that release's headers.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::freeze::VERSION;
use crate::{PREFIX, RELEASES, files, memlane, run, stdout};

/// One of this package's examples, which Cargo builds against today's crates.
fn built(name: &str) -> PathBuf {
    let this = env::current_exe().unwrap();
    this.ancestors().nth(2).unwrap().join("examples").join(name)
}

fn cc(release: &Path, file: &Path, output: &Path) -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-I"]);
    cc.args([&release.join("include"), file])
        .arg("-o")
        .arg(output);
    cc
}

fn works_on_both_lanes(program: &Path) {
    for lane in ["shm", "tcp"] {
        assert_eq!(stdout(run(program).arg(lane)), format!("{lane}\n{lane}\n"));
    }
}

#[test]
fn this_version_is_frozen() {
    assert!(RELEASES.iter().any(|release| release.ends_with(VERSION)));
}

#[test]
fn the_c_programs_run() {
    for release in RELEASES.iter() {
        let (folder, libraries) = (tempfile::tempdir().unwrap(), PREFIX.join("lib"));
        let program = folder.path().join("program");
        let mut cc = cc(release, &release.join("programs/program.c"), &program);
        cc.arg(libraries.join("libmemlane.so.1"));
        stdout(cc.arg(format!("-Wl,-rpath,{}", libraries.display())));
        works_on_both_lanes(&program);
    }
}

#[test]
fn the_rust_programs_run() {
    for release in RELEASES.iter() {
        let version = release.file_name().unwrap().to_str().unwrap();
        works_on_both_lanes(&built(&format!("program_{}", version.replace('.', "_"))));
    }
}

#[test]
fn the_plugins_pass_their_checks_and_carry_messages() {
    for release in RELEASES.iter() {
        for file in files(&release.join("plugins")) {
            let folder = tempfile::tempdir().unwrap();
            let name = file.file_stem().unwrap().to_str().unwrap();
            let library = format!("libmemlane_{name}.so");
            let plugin = folder.path().join(&library);
            if file.extension().unwrap() == "c" {
                stdout(cc(release, &file, &plugin).args(["-shared", "-fPIC"]));
            } else {
                fs::copy(built(&library), &plugin).unwrap();
            }
            let json = |command: &mut Command| -> Value {
                serde_json::from_str(&stdout(command)).unwrap()
            };
            let report = json(memlane("plugin check --json --timeout 60").arg(&plugin));
            assert!(report["passed"].as_u64() > Some(2), "{report:#}");

            let (memory, lanes) = match name.starts_with("vault") {
                true => (name, format!("shm,{name}")),
                false => ("host", name.into()),
            };
            let mut perf = memlane(&format!(
                "perf --pair -t tag_bw -s 300000 -n 4 -m {memory} --verify --json"
            ));
            let row = json(
                perf.env("MEMLANE_PLUGIN_PATH", folder.path())
                    .env("MEMLANE_TRANSPORTS", lanes),
            );
            assert!(row["lanes"].to_string().contains(name), "{row}");
        }
    }
}
