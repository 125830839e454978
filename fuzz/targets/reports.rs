//! See `src/parsers/reports.rs`.
#![cfg_attr(fuzzing, no_main)]
memlane_fuzz::target!(reports);
