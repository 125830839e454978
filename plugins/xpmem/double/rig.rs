//! The environment in which tests run on the stand-in for xpmem. The tests of the runtime and of the
//! command both include this file.

use std::path::Path;
use std::process::Command;

pub fn folder() -> String {
    std::env::var("TEST_RIG_XPMEM").expect("run `cargo xtask test`")
}

/// Builds the stand-in in `place`. Where there is a kernel module, the real library is used instead.
pub fn environment(place: &Path) -> Vec<(&'static str, String)> {
    let mut libraries = folder() + "/lib";
    if !Path::new("/dev/xpmem").exists() {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"])
            .args([
                "-Wl,-soname,libxpmem.so.0",
                "-isystem",
                &(folder() + "/include"),
            ])
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/../../plugins/xpmem/double/xpmem.c"
            ))
            .arg("-o")
            .arg(place.join("libxpmem.so.0"));
        assert!(cc.status().unwrap().success(), "{cc:?}");
        libraries = place.display().to_string();
    }
    vec![
        ("LD_LIBRARY_PATH", libraries),
        ("MEMLANE_XPMEM_CATCH_FAULTS", "on".into()),
    ]
}
