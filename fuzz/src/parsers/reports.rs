//! The report that `memlane inspect` reads from another process.

use memlane::fuzzing as runtime;
use memlane::inspect::Report;

use super::{body, is_plain, resealed};
use crate::input::Input;

/// See [`parsers`](super).
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let report = match input.byte() % 2 {
        0 => Report::from_bytes(input.0),
        _ => Report::from_bytes(&resealed(&runtime::report_seed(), input.0)),
    };
    report.map_err(|error| is_plain(error.message())).is_ok()
}

/// See [`parsers`](super).
pub fn seeds() -> Vec<Vec<u8>> {
    let valid = runtime::report_seed();
    vec![[&[0], &valid[..]].concat(), [&[1], body(&valid)].concat()]
}
