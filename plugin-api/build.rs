//! Tells dependents' build scripts where `memlane_plugin.h` is.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    println!("cargo::metadata=include={folder}/include");
    println!("cargo::rerun-if-changed=build.rs");
}
