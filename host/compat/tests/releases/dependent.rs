//! A crate outside the workspace that builds a release's Rust code against today's crates: its
//! program, its plugin template, and its ABI types beside a comparison of their layout.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::{RELEASES, cargo, files, frozen, run, scratch, source, stdout, write};

/// `abi_stable` compares the name and version of a type's package too.
const MANIFEST: &str = r#"
[package]
name = "memlane-plugin-api"
version = "@VERSION@.0-released"
edition = "2024"

[lib]
name = "memlane_skeleton"
crate-type = ["cdylib"]

[features]
default = ["layout"]
layout = []

[dependencies]
abi_stable = { version = "0.11", default-features = false }
memlane = { path = "@TOP@/host/runtime" }
memlane-plugin-api = { path = "@TOP@/plugin-api", features = ["layout"] }
rustix = { version = "1", features = ["event", "net", "process"] }

[profile.dev]
debug = false

[workspace]
"#;

const COMPARISON: &str = r#"
use memlane_plugin_api::layout::{LAYOUTS, compare, target};

mod abi;

fn main() {
    compare(LAYOUTS, abi::LAYOUTS).unwrap();
    for released in abi::LAYOUTS {
        let (name, fields) = target(released);
        let mut now = LAYOUTS.iter().map(|now| target(now));
        let kept = now.any(|now| now.0 == name && now.1.len() >= fields.len());
        assert!(kept && fields.len() > 1, "{name} has lost fields");
    }
    print!("{}", abi::LAYOUTS.len());
}
"#;

/// Builds the target that Cargo's `words` select, and returns the folder of the built files.
pub fn build(release: &Path, words: &str) -> PathBuf {
    static FOLDER: Mutex<()> = Mutex::new(());
    let (_alone, top) = (FOLDER.lock(), scratch(release).join("dependent"));
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let manifest = MANIFEST.replace("@TOP@", source("").to_str().unwrap());
    let version = release.file_name().unwrap().to_str().unwrap();
    write(
        &top.join("Cargo.toml"),
        &manifest.replace("@VERSION@", version),
    );
    write(&top.join("Cargo.lock"), &read(&source("Cargo.lock")));
    let template = release.join("host/cli/src/plugin/templates/rust/lib.rs");
    write(&top.join("src/lib.rs"), &read(&template));
    let program = frozen(release).join("programs/program.rs");
    write(&top.join("src/bin/program.rs"), &read(&program));

    let layout = top.join("src/bin/layout");
    write(&layout.join("main.rs"), COMPARISON);
    for file in files(&release.join("plugin-api/src/abi")) {
        let mut code = read(&file);
        if file.ends_with("mod.rs") {
            let macros = read(&release.join("plugin-api/src/layout.rs"));
            let (_, list) = macros.split_once("\n__layouts! {").unwrap();
            let (list, _) = list.split_once('}').unwrap();
            code += &format!("memlane_plugin_api::__layouts! {{{list}}}\n");
        }
        write(&layout.join("abi").join(file.file_name().unwrap()), &code);
    }
    let mut cargo = cargo(&top, &format!("build --target-dir target {words}"));
    stdout(cargo.env("RUSTFLAGS", "--cap-lints allow"));
    top.join("target/debug")
}

#[test]
#[ignore = "rig: releases"]
fn each_struct_of_the_plugin_abi_starts_as_it_did() {
    for release in RELEASES.iter() {
        let compared = stdout(&mut run(&build(release, "--bin layout").join("layout")));
        assert!(compared.parse::<usize>().unwrap() > 20);
    }
}
