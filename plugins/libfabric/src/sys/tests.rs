//! Compiles every offset, field size and constant against real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::*;

fn assertions() -> String {
    let mut conditions = Vec::new();
    for (name, fields) in LAYOUTS {
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            conditions.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            conditions.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in CONSTANTS {
        conditions.push(format!("(uint64_t){name} == {}ULL", *value as u64));
    }
    // The library reads or writes the whole of these.
    for (name, size) in [
        ("fi_av_attr", size_of::<Padded<fi_av_attr>>()),
        ("fi_cq_attr", size_of::<Padded<fi_cq_attr>>()),
        ("fi_mr_attr", size_of::<Padded<fi_mr_attr>>()),
        ("fi_cq_err_entry", size_of::<Padded<fi_cq_err_entry>>()),
        ("fi_cq_msg_entry", size_of::<fi_cq_msg_entry>()),
        ("fi_context2", size_of::<fi_context2>()),
        ("fi_msg", size_of::<fi_msg>()),
        ("fi_msg_rma", size_of::<fi_msg_rma>()),
    ] {
        conditions.push(format!("sizeof(struct {name}) <= {size}"));
    }
    let headers = ["fabric", "fi_cm", "fi_errno", "fi_rma"];
    let headers = headers.map(|name| format!("#include <rdma/{name}.h>\n"));
    let checks = (conditions.iter()).map(|text| format!("_Static_assert({text}, \"\");\n"));
    headers.into_iter().chain(checks).collect()
}

fn complaints(rig: &str, source: &str) -> String {
    let folder = std::env::var(format!("TEST_RIG_{rig}")).expect("run `cargo xtask test`");
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-Wall", "-Werror", "-xc", "-"])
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
    for rig in ["LIBFABRIC1", "LIBFABRIC2_HEADERS"] {
        assert_eq!(complaints(rig, &assertions()), "");
        let wrong = assertions().replace("FI_EAVAIL == 259", "FI_EAVAIL == 258");
        assert!(complaints(rig, &wrong).contains("static assertion failed"));
    }
}
