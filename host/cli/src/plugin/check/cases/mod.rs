//! The conformance suite, a file for each part of the ABI.

mod copier;
mod memory;
mod messages;
mod one_sided;
mod peers;
mod sharing;
mod tag_offload;

use super::case::Case;

pub fn all() -> impl Iterator<Item = &'static Case> {
    let parts = [
        messages::CASES,
        peers::CASES,
        one_sided::CASES,
        tag_offload::CASES,
        memory::CASES,
        copier::CASES,
        sharing::CASES,
    ];
    parts.into_iter().flatten()
}
