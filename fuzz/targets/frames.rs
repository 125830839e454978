//! See `src/parsers/frames.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(frames);
