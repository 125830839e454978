//! `memlane.h` is what cbindgen makes of the sources. `UPDATE=1 cargo test -p memlane-capi --test
//! header` rewrites it.

use std::process::Command;
use std::{env, fs};

const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/memlane.h");
const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs");

fn generate() -> String {
    let source = fs::read_to_string(SOURCE).unwrap();
    let rules = source.lines().map_while(|line| line.strip_prefix("//!"));
    let rules: String = rules.map(|line| format!(" *{line}\n")).collect();
    let version = [
        ("MAJOR", env!("CARGO_PKG_VERSION_MAJOR")),
        ("MINOR", env!("CARGO_PKG_VERSION_MINOR")),
        ("PATCH", env!("CARGO_PKG_VERSION_PATCH")),
    ];
    let version =
        version.map(|(part, number)| format!("\n#define MEMLANE_VERSION_{part} {number}"));
    let config = cbindgen::Config {
        language: cbindgen::Language::C,
        header: Some(format!(
            "/*\n{rules} *\n * This file is generated from the Rust sources by host/capi/tests/header.rs.\n */"
        )),
        include_guard: Some("MEMLANE_H".into()),
        no_includes: true,
        sys_includes: ["stdbool.h", "stddef.h", "stdint.h"]
            .map(String::from)
            .into(),
        after_includes: Some(version.concat()),
        cpp_compat: true,
        usize_is_size_t: true,
        style: cbindgen::Style::Both,
        documentation_style: cbindgen::DocumentationStyle::C99,
        export: cbindgen::ExportConfig {
            include: vec!["memlane_iovec_t".into(), "memlane_packer_t".into()],
            ..Default::default()
        },
        ..Default::default()
    };
    let mut bytes = Vec::new();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(SOURCE);
    builder.generate().unwrap().write(&mut bytes);
    // cbindgen drops the types of constants. C needs them for flags to be 64 bits wide under `~`.
    let mut text = String::from_utf8(bytes).unwrap();
    for file in fs::read_dir(SOURCE.trim_end_matches("lib.rs")).unwrap() {
        let source = fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        for (name, _) in source
            .lines()
            .filter_map(|line| line.strip_prefix("pub const ")?.split_once(": u64 = "))
        {
            let start =
                text.find(&format!("#define {name} ")).unwrap() + "#define  ".len() + name.len();
            let value = text[start..].lines().next().unwrap().to_owned();
            let number: u64 = value.trim_end_matches("ull").parse().unwrap();
            text.replace_range(
                start..start + value.len(),
                &format!("UINT64_C({number:#x})"),
            );
        }
    }
    text.replace("struct memlane_", "memlane_")
        .replace("typedef memlane_", "typedef struct memlane_")
        .replace(
            "typedef struct memlane_status_t (",
            "typedef memlane_status_t (",
        )
}

#[test]
fn the_header_matches_the_sources() {
    let generated = generate();
    if env::var_os("UPDATE").is_some() {
        fs::write(HEADER, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(HEADER).is_ok_and(|committed| committed == generated),
        "memlane.h is stale; run `UPDATE=1 cargo test -p memlane-capi --test header`"
    );

    // No struct has padding, and a program may use both of Memlane's headers.
    let plugin_header = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../plugin-api/include/memlane_plugin.h"
    );
    for (language, standard) in [("c", "-std=c99"), ("c++", "-std=c++11")] {
        let mut cc = Command::new("cc");
        cc.args([
            "-fsyntax-only",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Wpadded",
            "-Werror",
            standard,
        ]);
        cc.args(["-include", plugin_header, "-x", language, HEADER]);
        assert!(cc.status().unwrap().success(), "{cc:?}");
    }
}

/// Whatever orders memory is then compiled by us, and not by the caller's compiler.
#[test]
fn the_header_holds_no_code() {
    let header = fs::read_to_string(HEADER).unwrap();
    let (_, declarations) = header.split_once("*/").unwrap();
    for line in declarations.lines() {
        let code = line.split("//").next().unwrap().trim();
        let mut words = code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let keywords = ["inline", "static", "volatile", "asm", "_Atomic"];
        assert!(!words.any(|word| keywords.contains(&word)), "{line}");
        assert!(!code.contains(") {"), "a function's body: {line}");
        if let Some(definition) = code.strip_prefix("#define ") {
            let name = definition.split(' ').next().unwrap();
            assert!(!name.contains('('), "a macro with parameters: {line}");
        }
    }
}
