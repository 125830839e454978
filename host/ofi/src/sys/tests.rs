//! Compiles every offset, field size and constant against real headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

/// A struct's name, and the name, offset and size of each field.
pub type Layout = (&'static str, &'static [(&'static str, usize, usize)]);

/// What the oldest headers lack.
const NEWER: [&str; 3] = [
    "fi_provider",
    "FI_OPT_CUDA_API_PERMITTED",
    "fi_cq_err_entry, src_addr",
];

fn assertions(major: u32) -> String {
    let mut source = String::new();
    for header in "fabric fi_atomic fi_cm fi_collective fi_errno fi_rma fi_tagged".split(' ') {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    if major >= 2 {
        source += "#include <rdma/providers/fi_prov.h>\n";
    }
    let mut require = |condition: String| {
        if major >= 2 || !NEWER.iter().any(|name| condition.contains(name)) {
            writeln!(source, "_Static_assert({condition}, \"\");").unwrap();
        }
    };
    require(format!("FI_MAJOR_VERSION == {major}"));
    for (name, fields) in super::structs::LAYOUTS.iter().chain(super::tables::LAYOUTS) {
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            require(format!("offsetof(struct {name}, {field}) == {offset}"));
            require(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in super::constants::VALUES {
        require(format!("(uint64_t){name} == {value}ULL"));
    }
    // These come in arrays, or are part of other structs, so their whole sizes count.
    for (name, size) in [
        ("fid", size_of::<super::fid>()),
        ("fi_ioc", size_of::<super::fi_ioc>()),
        ("fi_provider", size_of::<super::fi_provider>()),
    ] {
        require(format!("sizeof(struct {name}) == {size}"));
    }
    let end = size_of::<super::fi_cq_err_entry>();
    require(format!(
        "offsetof(struct fi_cq_err_entry, src_addr) == {end}"
    ));
    for (format, name) in (1..).zip(["", "msg_", "data_", "tagged_"]) {
        let size = crate::entries::entry_size(format).unwrap();
        require(format!("sizeof(struct fi_cq_{name}entry) == {size}"));
    }
    source
}

fn complaints(rig: &str, source: &str) -> String {
    let folder = std::env::var(format!("TEST_RIG_{rig}")).expect("run `cargo xtask test`");
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc", "-"])
        .args(["-isystem", &format!("{folder}/include")])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = compiler.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    let output = compiler.wait_with_output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
#[ignore = "rig: libfabric1, libfabric2-headers"]
fn layouts_and_constants_are_those_of_libfabric_1_and_2() {
    for (rig, major) in [("LIBFABRIC1", 1), ("LIBFABRIC2_HEADERS", 2)] {
        let source = assertions(major);
        assert_eq!(complaints(rig, &source), "");
        let wrong = source.replace("FI_ETRUNC == 265", "FI_ETRUNC == 264");
        assert!(complaints(rig, &wrong).contains("static assertion failed"));
    }
}
