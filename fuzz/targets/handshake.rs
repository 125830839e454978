//! See `src/parsers/handshake.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(handshake);
