//! See `src/parsers/settings.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(settings);
