//! Holds the bindings against the real headers and libraries.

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
    let mut conditions = Vec::new();
    for Layout {
        name,
        part,
        size,
        fields,
    } in LAYOUTS.iter().chain(mlx5::LAYOUTS)
    {
        let whole = format!("sizeof(struct {name})");
        conditions.push(format!(
            "{whole} {} {size}",
            if *part == "whole" { "==" } else { ">=" }
        ));
        let skipped = if *part == "end" {
            format!("{whole} - {size}")
        } else {
            "0".into()
        };
        for (path, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            conditions.push(format!(
                "offsetof(struct {name}, {path}) == {skipped} + {offset}"
            ));
            conditions.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
        }
    }
    for (path, offset) in UNION_FIELDS {
        let offset = offset_of!(ibv_send_wr, wr) + offset;
        conditions.push(format!(
            "offsetof(struct ibv_send_wr, wr.{path}) == {offset}"
        ));
    }
    conditions.extend(
        CONSTANTS
            .iter()
            .chain(mlx5::CONSTANTS)
            .map(|(name, value)| format!("{name} == {value}")),
    );

    let functions = Functions::FUNCTIONS
        .iter()
        .chain(mlx5::Functions::FUNCTIONS);
    let names: Vec<_> = functions.map(|function| function.name).collect();
    let symbols = format!("void *symbols[] = {{{}}};", names.join(", "));
    let source = format!(
        "#include <infiniband/mlx5dv.h>\n{}{symbols}",
        assertions(&conditions)
    );
    let libraries = format!("-L{}/usr/lib/x86_64-linux-gnu", rig("VERBS"));
    compile(
        "VERBS",
        &source,
        &[
            "-shared",
            "-fPIC",
            "-Wl,--no-undefined",
            &libraries,
            "-libverbs",
            "-lmlx5",
        ],
    );
}

#[test]
#[ignore = "rig: mlx5-commands"]
fn firmware_commands_match_the_kernels_description() {
    use commands::*;
    let mut conditions: Vec<_> = commands::CONSTANTS
        .iter()
        .map(|(name, value)| format!("{name} == {value}"))
        .collect();
    for (command, path, offset, width) in FIELDS {
        let name = format!("struct mlx5_ifc_{command}_bits");
        conditions.push(format!("offsetof({name}, {path}) == {offset}"));
        conditions.push(format!("sizeof((({name} *)0)->{path}) == {width}"));
    }
    for (name, opcode) in [
        ("query_hca_cap", MLX5_CMD_OP_QUERY_HCA_CAP),
        ("create_xrq", MLX5_CMD_OP_CREATE_XRQ),
        ("create_qp", MLX5_CMD_OP_CREATE_QP),
        ("rst2init_qp", MLX5_CMD_OP_RST2INIT_QP),
        ("init2rtr_qp", MLX5_CMD_OP_INIT2RTR_QP),
        ("rtr2rts_qp", MLX5_CMD_OP_RTR2RTS_QP),
        ("rts2rts_qp", MLX5_CMD_OP_RTS2RTS_QP),
        ("qp_2err", MLX5_CMD_OP_2ERR_QP),
    ] {
        let (command, answer) = sizes(opcode);
        conditions.push(format!(
            "sizeof(struct mlx5_ifc_{name}_in_bits) == 8 * {command}"
        ));
        conditions.push(format!(
            "sizeof(struct mlx5_ifc_{name}_out_bits) == 8 * {answer}"
        ));
    }
    let start = "#include <stddef.h>\ntypedef unsigned char u8;\n#define BIT(n) (1ul << (n))\n\
        #define BIT_ULL BIT\n#define DECLARE_FLEX_ARRAY(type, name) type name[0]\n";
    let source = format!(
        "{start}#include <linux/mlx5/mlx5_ifc.h>\n{}",
        assertions(&conditions)
    );
    compile("MLX5_COMMANDS", &source, &["-c"]);
}

fn rig(name: &str) -> String {
    std::env::var(format!("TEST_RIG_{name}")).expect("run this with `cargo xtask test`")
}

fn assertions(conditions: &[String]) -> String {
    conditions
        .iter()
        .fold(String::new(), |mut source, condition| {
            writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();
            source
        })
}

/// Compiles with a rig's headers, to `output` in the folder that it returns.
#[track_caller]
pub fn compile(headers: &str, source: &str, arguments: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("check.c"), source).unwrap();
    let output = Command::new("cc")
        .current_dir(&folder)
        .args(["-Wall", "-Wextra", "-Werror", "check.c", "-o", "output"])
        .args(["-isystem", &format!("{}/include", rig(headers))])
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    folder
}
