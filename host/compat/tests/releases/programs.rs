//! Each release's programs and plugins run with today's build. Those in C get that release's headers.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{HEADERS, PREFIX, RELEASES, dependent, frozen, memlane, run, stdout};

/// Each plugin's name, and its source if that is in C.
const PLUGINS: [(&str, Option<&str>); 3] = [
    (
        "skeleton",
        Some("host/cli/src/plugin/templates/c/skeleton.c"),
    ),
    ("skeleton", None),
    ("vault", Some("examples/plugins/vault.c")),
];

fn cc(release: &Path, file: &Path, output: &Path) -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Wextra", "-Werror"]);
    for folder in HEADERS {
        cc.arg("-I").arg(release.join(folder));
    }
    cc.arg(file).arg("-o").arg(output);
    cc
}

fn works_on_both_lanes(program: &Path) {
    for lane in ["shm", "tcp"] {
        assert_eq!(stdout(run(program).arg(lane)), format!("{lane}\n{lane}\n"));
    }
}

#[test]
#[ignore = "rig: releases"]
fn the_c_programs_run() {
    for release in RELEASES.iter() {
        let (folder, libraries) = (tempfile::tempdir().unwrap(), PREFIX.join("lib"));
        let program = folder.path().join("program");
        let mut cc = cc(
            release,
            &frozen(release).join("programs/program.c"),
            &program,
        );
        cc.arg(libraries.join("libmemlane.so.1"));
        stdout(cc.arg(format!("-Wl,-rpath,{}", libraries.display())));
        works_on_both_lanes(&program);
    }
}

#[test]
#[ignore = "rig: releases"]
fn the_rust_programs_run() {
    for release in RELEASES.iter() {
        works_on_both_lanes(&dependent::build(release, "--bin program").join("program"));
    }
}

#[test]
#[ignore = "rig: releases"]
fn the_plugins_pass_their_checks_and_carry_messages() {
    for release in RELEASES.iter() {
        for (name, c_source) in PLUGINS {
            let folder = tempfile::tempdir().unwrap();
            let library = format!("libmemlane_{name}.so");
            let plugin = folder.path().join(&library);
            if let Some(file) = c_source {
                stdout(cc(release, &release.join(file), &plugin).args(["-shared", "-fPIC"]));
            } else {
                fs::copy(dependent::build(release, "--lib").join(&library), &plugin).unwrap();
            }
            let json = |command: &mut Command| -> Value {
                serde_json::from_str(&stdout(command)).unwrap()
            };
            let report = json(memlane("plugin check --json --timeout 60").arg(&plugin));
            assert!(report["passed"].as_u64() > Some(2), "{report:#}");

            let (memory, lanes) = match name == "vault" {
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
