//! See `src/parsers/fabrics.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(fabrics);
