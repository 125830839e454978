//! See `src/parsers/manifests.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(manifests);
