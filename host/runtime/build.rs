//! Compiles the helper that tries plugins. The library carries it, so that it works the same from
//! an installed tree, a static library and a Rust dependency.

use std::path::PathBuf;
use std::{env, fs};

const SOURCE: &str = "src/discovery/trial/helper.c";

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets it");
    let include = variable("DEP_MEMLANE_PLUGIN_API_INCLUDE");
    let helper = PathBuf::from(variable("OUT_DIR")).join("trial-helper");
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed={include}/memlane_plugin.h");
    let mut build = cc::Build::new();
    build
        .include(include)
        .warnings(true)
        .debug(false)
        .opt_level(1);
    let built = build.try_get_compiler().is_ok_and(|compiler| {
        let mut command = compiler.to_command();
        command.args([SOURCE, "-s", "-ldl", "-o"]).arg(&helper);
        command.status().is_ok_and(|status| status.success())
    });
    if !built {
        // Checking another target's code needs no C compiler for it.
        assert_ne!(
            variable("HOST"),
            variable("TARGET"),
            "cannot compile {SOURCE}"
        );
        println!("cargo::warning=no C compiler for the target: plugins will load without a trial");
        fs::write(helper, []).expect("OUT_DIR is writable");
    }
}
