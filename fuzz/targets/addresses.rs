//! See `src/parsers/addresses.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(addresses);
