//! See `src/parsers/ring.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(ring);
