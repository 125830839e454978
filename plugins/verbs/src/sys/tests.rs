//! Holds the binding against the real header and library.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use super::*;

pub struct Layout {
    pub name: &'static str,
    pub part: &'static str,
    pub size: usize,
    /// The C path, offset and size of each.
    pub fields: &'static [(&'static str, usize, usize)],
}

const UNION_FIELDS: &[(&str, usize)] = &[
    ("rdma.remote_addr", offset_of!(Rdma, remote_addr)),
    ("rdma.rkey", offset_of!(Rdma, rkey)),
    ("atomic.remote_addr", offset_of!(Atomic, remote_addr)),
    ("atomic.compare_add", offset_of!(Atomic, compare_add)),
    ("atomic.swap", offset_of!(Atomic, swap)),
    ("atomic.rkey", offset_of!(Atomic, rkey)),
    ("ud.ah", offset_of!(Datagram, ah)),
    ("ud.remote_qpn", offset_of!(Datagram, remote_qpn)),
    ("ud.remote_qkey", offset_of!(Datagram, remote_qkey)),
];

#[test]
#[ignore = "rig: verbs"]
fn layouts_constants_and_symbols_match_the_real_header_and_library() {
    let rig = std::env::var("TEST_RIG_VERBS").expect("run this with `cargo xtask test`");
    let mut claims = Vec::new();
    for Layout {
        name,
        part,
        size,
        fields,
    } in LAYOUTS
    {
        let whole = format!("sizeof(struct {name})");
        claims.push(format!(
            "{whole} {} {size}",
            if *part == "whole" { "==" } else { ">=" }
        ));
        let skipped = if *part == "end" {
            format!("{whole} - {size}")
        } else {
            "0".into()
        };
        for (path, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            claims.push(format!(
                "offsetof(struct {name}, {path}) == {skipped} + {offset}"
            ));
            claims.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
        }
    }
    for (path, offset) in UNION_FIELDS {
        let offset = offset_of!(ibv_send_wr, wr) + offset;
        claims.push(format!(
            "offsetof(struct ibv_send_wr, wr.{path}) == {offset}"
        ));
    }
    claims.extend(
        CONSTANTS
            .iter()
            .map(|(name, value)| format!("{name} == {value}")),
    );

    let mut source = String::from("#include <infiniband/verbs.h>\n");
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    let names: Vec<_> = Functions::FUNCTIONS
        .iter()
        .map(|function| function.name)
        .collect();
    writeln!(source, "void *symbols[] = {{{}}};", names.join(", ")).unwrap();

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("check.c"), source).unwrap();
    let output = Command::new("cc")
        .current_dir(&folder)
        .args([
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            "-Wl,--no-undefined",
            "check.c",
        ])
        .args([
            format!("-I{rig}/include"),
            format!("-L{rig}/usr/lib/x86_64-linux-gnu"),
            "-libverbs".into(),
        ])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
