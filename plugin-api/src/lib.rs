//! The C ABI between Memlane and its plugins, and a safe Rust SDK over it.
