//! libfabric unloads its providers at exit, while exit handlers and plugins still point into this.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
