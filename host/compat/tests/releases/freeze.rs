//! Makes the copies that stand for the workspace's version. Its programs are written by hand.

use std::fs;
use std::path::Path;

use crate::names::LISTS;
use crate::{PREFIX, files, source};

pub const VERSION: &str = concat!(
    env!("CARGO_PKG_VERSION_MAJOR"),
    ".",
    env!("CARGO_PKG_VERSION_MINOR")
);

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Cargo would build an untouched file again.
    if !fs::read_to_string(path).is_ok_and(|old| old == text) {
        fs::write(path, text).unwrap();
    }
}

pub fn this_release() {
    let release = source("host/compat/releases").join(VERSION);
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    for (name, list) in LISTS {
        let lines = String::from_iter(list().into_iter().map(|line| line + "\n"));
        write(&release.join(format!("names/{name}.txt")), &lines);
    }
    for header in files(&PREFIX.join("include")) {
        write(
            &release.join("include").join(header.file_name().unwrap()),
            &read(&header),
        );
    }

    let suffix = VERSION.replace('.', "_");
    for (original, old_name, new_name, ending) in [
        (
            "host/cli/src/plugin/templates/c/skeleton.c",
            "skeleton",
            "c",
            "c",
        ),
        (
            "host/cli/src/plugin/templates/rust/lib.rs",
            "skeleton",
            "rust",
            "rs",
        ),
        ("examples/plugins/vault.c", "vault", "vault", "c"),
    ] {
        let name = format!("{new_name}_{suffix}");
        let mut text = read(&source(original)).replace(old_name, &name);
        if ending == "rs" {
            text = text.replacen("\n\nuse ", "\n#![allow(warnings, clippy::all)]\n\nuse ", 1);
        }
        write(&release.join(format!("plugins/{name}.{ending}")), &text);
    }

    // The types that `plugin-api/tests/layout.rs` compares.
    for file in files(&source("plugin-api/src/abi")) {
        let text = read(&file);
        let code = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        let mut code = String::from_iter(code.flat_map(|line| [line, "\n"]));
        if file.ends_with("mod.rs") {
            let layout = read(&source("plugin-api/src/layout.rs"));
            let (_, list) = layout.split_once("\n__layouts! {").unwrap();
            let (list, _) = list.split_once('}').unwrap();
            code += &format!("\nmemlane_plugin_api::__layouts! {{{list}}}\n");
        }
        write(
            &release.join("abi").join(file.file_name().unwrap()),
            code.trim_start(),
        );
    }
}
