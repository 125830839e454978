//! Compiles every size, offset and constant against UCX's real headers.

use std::fmt::Write as _;
use std::process::Command;

/// A struct's name and size, and the name, offset and size of each field.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize, usize)]);

fn assertions() -> String {
    let mut source = String::from("#include <ucp/api/ucp.h>\n");
    let mut require = |it: String| writeln!(source, "_Static_assert({it}, \"\");").unwrap();
    for (name, size, fields) in super::structs::LAYOUTS {
        require(format!("sizeof({name}) == {size}"));
        for (field, offset, size) in *fields {
            require(format!("offsetof({name}, {field}) == {offset}"));
            require(format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in super::constants::VALUES {
        require(format!("(int64_t){name} == {value}"));
    }
    // The older call hands its code on as it is.
    for (old, new) in ["FADD", "SWAP", "CSWAP", "FAND", "FOR", "FXOR"]
        .iter()
        .zip(0..)
    {
        require(format!("(int)UCP_ATOMIC_FETCH_OP_{old} == {new}"));
    }
    source
}

fn complaints(source: &str) -> String {
    let rig = std::env::var("TEST_RIG_UCX").expect("run `cargo xtask test`");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc")
        .args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc"])
        .args(["-isystem", &format!("{rig}/include")])
        .arg(file.path())
        .output()
        .unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
#[ignore = "rig: ucx"]
fn layouts_and_constants_are_those_of_ucx() {
    let source = assertions();
    assert_eq!(complaints(&source), "");
    let wrong = source.replace("UCS_ERR_BUSY == -15", "UCS_ERR_BUSY == -14");
    assert!(complaints(&wrong).contains("static assertion failed"));
}
