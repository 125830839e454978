//! Holds the binding against the real header and library.

use std::ffi::CString;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use memlane_plugin_api::vendor::Library;

use super::*;

#[test]
#[ignore = "rig: xpmem"]
fn the_binding_is_that_of_the_real_header_and_library() {
    let folder = std::env::var("TEST_RIG_XPMEM").expect("run `cargo xtask test`");
    let mut conditions = vec![
        format!("XPMEM_RDWR == {XPMEM_RDWR} && XPMEM_PERMIT_MODE == {XPMEM_PERMIT_MODE}"),
        format!("XPMEM_MAXADDR_SIZE == {}UL", usize::MAX),
        format!("sizeof(struct xpmem_addr) == {}", size_of::<xpmem_addr>()),
        format!(
            "offsetof(struct xpmem_addr, offset) == {}",
            offset_of!(xpmem_addr, offset)
        ),
    ];
    let (int, long) = (("int", 4), ("xpmem_segid_t", 8));
    let (pointer, size, address) = (("void *", 8), ("size_t", 8), ("struct xpmem_addr", 16));
    let types = [
        (long, vec![pointer, size, int, pointer]),
        (int, vec![long]),
        (long, vec![long, int, int, pointer]),
        (int, vec![long]),
        (pointer, vec![address, size, pointer]),
        (int, vec![pointer]),
    ];
    assert_eq!(types.len(), Functions::FUNCTIONS.len());
    for (function, (result, arguments)) in Functions::FUNCTIONS.iter().zip(types) {
        let (names, sizes): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        assert_eq!(
            (function.result, function.arguments),
            (result.1, &sizes[..])
        );
        let (name, result, names) = (function.name, result.0, names.join(", "));
        conditions.push(format!(
            "__builtin_types_compatible_p(__typeof__({name}), {result} ({names}))"
        ));
    }
    let compiles = |conditions: &[String]| {
        let mut cc = Command::new("cc");
        cc.args([
            "-fsyntax-only",
            "-xc",
            "-",
            "-include",
            "stddef.h",
            "-include",
        ]);
        cc.arg(format!("{folder}/include/xpmem.h"));
        let mut cc = cc
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        for condition in conditions {
            writeln!(
                cc.stdin.as_ref().unwrap(),
                "_Static_assert({condition}, \"\");"
            )
            .unwrap();
        }
        cc.wait().unwrap().success()
    };
    assert!(compiles(&conditions), "{conditions:#?}");
    assert!(!compiles(&["XPMEM_RDWR == 1".into()]));
    let path = CString::new(folder + "/lib/libxpmem.so.0").unwrap();
    Functions::look_up(Library::load(&[&path]).unwrap()).unwrap();
}
