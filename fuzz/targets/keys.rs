//! See `src/parsers/keys.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(keys);
