//! `memlane_plugin.h` is what cbindgen makes of the Rust types, under C's naming habits, and a C
//! compiler agrees with Rust about it. `UPDATE=1 cargo test -p memlane-plugin-api` rewrites it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use memlane_plugin_api::abi::*;
use memlane_plugin_api::manifest::{NOTE_OWNER, NOTE_SECTION, NOTE_TYPE};

const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/memlane_plugin.h");

/// What replaces the name of a type in the names of its constants.
const FAMILIES: [(&str, &str); 5] = [
    ("Status_", ""),
    ("LogLevel_", "LOG_"),
    ("AtomicOp_", "ATOMIC_"),
    ("Direction_", "COPY_"),
    ("Token_", "TOKEN_"),
];

fn c_type(rust: &str) -> String {
    let mut name = String::from("memlane_plugin");
    for letter in rust
        .trim_start_matches("Plugin")
        .replace("IoVec", "Iovec")
        .chars()
    {
        if letter.is_uppercase() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name + "_t"
}

fn c_constant(rust: &str) -> String {
    let rename = |name: String, (family, prefix): &(&str, &str)| name.replace(family, prefix);
    format!(
        "MEMLANE_PLUGIN_{}",
        FAMILIES.iter().fold(rust.into(), rename)
    )
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Gives types and constants their C names, in code and between the backticks of comments.
fn rename(text: &str, names: &[(String, String)]) -> String {
    let mut renamed = String::new();
    for mut line in text.lines() {
        let comment = line.trim_start().starts_with(['*', '/']);
        // cbindgen aligned parameters with names that are about to get longer.
        if !comment && line.starts_with("    ") {
            renamed += "      ";
            line = line.trim_start();
        }
        let mut quoted = false;
        for piece in line.split_inclusive(|c| !is_word(c)) {
            let word = piece.trim_end_matches(|c| !is_word(c));
            let found = names
                .iter()
                .find(|name| name.0 == word && (quoted || !comment));
            renamed += found.map_or(word, |name| &name.1);
            renamed += &piece[word.len()..];
            quoted ^= piece.ends_with('`');
        }
        renamed.push('\n');
    }
    renamed
}

/// The opening comment of a source file, as C.
fn module_comment(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().map_while(|line| line.strip_prefix("//!"));
    lines.map(|line| format!(" *{line}\n")).collect()
}

fn generate() -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/abi/mod.rs");
    let mut config = cbindgen::Config {
        language: cbindgen::Language::C,
        no_includes: true,
        usize_is_size_t: true,
        line_length: 60,
        ..Default::default()
    };
    config.export.include = vec!["Entry".into()];
    config.export.exclude = vec!["Growable".into()];
    let mut bytes = Vec::new();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(&source);
    builder.generate().unwrap().write(&mut bytes);
    let body = String::from_utf8(bytes).unwrap();

    let mut names = Vec::new();
    for line in body.lines() {
        let mut words = line.split(|c| !is_word(c));
        match words.next() {
            Some("typedef") => names.extend(
                (words.filter(|word| word.starts_with(char::is_uppercase)))
                    .map(|word| (word.to_owned(), c_type(word))),
            ),
            _ if line.starts_with("#define ") => {
                let name = words.nth(1).unwrap();
                names.push((name.into(), c_constant(name)));
            }
            _ => {}
        }
    }
    let body = rename(&body, &names).replace("struct memlane_plugin_", "struct_memlane_plugin_");
    // Only definitions need the keyword.
    let body =
        (body.replace("typedef struct_", "typedef struct ")).replace("struct_memlane", "memlane");
    let rules = module_comment(&source);
    format!(
        r#"/*
{rules} *
 * Comments leave MEMLANE_PLUGIN_ off the names of codes. A plugin links nothing of Memlane's.
 * This file is generated from the Rust types by plugin-api/tests/header.rs.
 */
#ifndef MEMLANE_PLUGIN_H
#define MEMLANE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#define MEMLANE_PLUGIN_LINKAGE_ extern "C"
#else
#define MEMLANE_PLUGIN_LINKAGE_
#endif

{body}
#ifdef __cplusplus
}}
#endif

/**
 * Puts `text`, a string literal of `key=value` lines, in the file's manifest note.
 */
#define MEMLANE_PLUGIN_MANIFEST(text) \
  __attribute__((section("{NOTE_SECTION}"), used, aligned(4))) static const struct {{ \
    uint32_t owner_size, description_size, type; \
    char owner[8], description[(sizeof(text) + 3) / 4 * 4]; \
  }} memlane_plugin_manifest_note_ = {{8, (sizeof(text) + 3) / 4 * 4, {NOTE_TYPE}, "{NOTE_OWNER}", text}}

/**
 * Exports the plugin `name`: its manifest, and an entry point that returns `&table`. `lines` holds
 * the manifest's optional lines. For example:
 *
 *     MEMLANE_PLUGIN_EXPORT(demo, "0.1.0", "lane=demo\n", table);
 */
#define MEMLANE_PLUGIN_EXPORT(name, version, lines, table) MEMLANE_PLUGIN_EXPORT_(name, version, lines, table)
#define MEMLANE_PLUGIN_EXPORT_(name, version, lines, table) \
  MEMLANE_PLUGIN_LINKAGE_ __attribute__((visibility("default"))) \
  const memlane_plugin_table_t *memlane_plugin_##name(void); \
  const memlane_plugin_table_t *memlane_plugin_##name(void) {{ return &(table); }} \
  MEMLANE_PLUGIN_MANIFEST("name=" #name "\nversion=" version "\nabi={ABI_MAJOR}.{ABI_MINOR}\n" \
                          "entry=memlane_plugin_" #name "\n" lines)

#endif
"#
    )
}

#[test]
fn the_committed_header_is_current() {
    let generated = generate();
    if env::var_os("UPDATE").is_some() {
        fs::write(HEADER, &generated).unwrap();
    }
    let current = fs::read_to_string(HEADER).unwrap() == generated;
    assert!(
        current,
        "run `UPDATE=1 cargo test -p memlane-plugin-api --test header`"
    );
}

#[test]
fn c_and_cpp_see_the_sizes_that_rust_does_and_no_padding() {
    macro_rules! sizes {
        ($($name:ident)*) => { [$((stringify!($name), size_of::<$name>(), align_of::<$name>())),*] };
    }
    let sizes = sizes!(Status LogLevel Name Connection Cookie Token AtomicOp Direction IoVec
        HostTable PluginTable TransportTable TransportInfo EventTable TransferParams AtomicParams
        MemoryTable KindInfo DeviceInfo Allocation Region CopierTable CopierInfo CopyParams
        SharingTable SharingInfo TagOffloadTable TagInfo TagCounters TagPiece TagSendParams
        TagReceiveParams TagMessage);
    let mut program = format!("#include <assert.h>\n#include \"{HEADER}\"\n");
    for (name, size, alignment) in sizes {
        let name = c_type(name);
        let same = format!("sizeof({name}) == {size} && __alignof__({name}) == {alignment}");
        program += &format!("static_assert({same}, \"{name}\");\n");
    }
    program += "extern const memlane_plugin_table_t table;\n";
    program += "MEMLANE_PLUGIN_EXPORT(demo, \"1\", \"lane=demo\\n\", table);\n";
    for (compiler, language, standard) in [("cc", "c", "-std=c11"), ("c++", "c++", "-std=c++11")] {
        let mut child = Command::new(compiler)
            .args([
                "-Wall",
                "-Wextra",
                "-Wpedantic",
                "-Wpadded",
                "-Werror",
                standard,
            ])
            .args(["-fsyntax-only", "-x", language, "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(program.as_bytes())
            .unwrap();
        assert!(child.wait().unwrap().success(), "{language}");
    }
}
