//! The tag-offload cases of `memlane plugin check` pass on the software model of a NIC, and each
//! of them fails when the model breaks its rule.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::check::{catches, check};
use crate::site::{Site, json, succeed};

const PREFIX: &str = "transport/tag_offload_";

/// A fault of the model, the case that must catch it, and words from the rule or the detail.
const FAULTS: &[(&str, &str, &str)] = &[
    ("small_request", "info", "`max_request` is 767"),
    ("no_consumed", "short_expected", "without `tag_consumed`"),
    ("zero_immediate", "short_unexpected", "immediate data None"),
    ("no_pack", "packed_expected", "a posted buffer: byte"),
    (
        "no_pack",
        "packed_unexpected",
        "an unexpected message: byte",
    ),
    (
        "reversed_pieces",
        "zero_copy_expected",
        "a posted buffer: byte",
    ),
    (
        "reversed_pieces",
        "zero_copy_unexpected",
        "an unexpected message: byte",
    ),
    (
        "no_finish",
        "rendezvous_expected",
        "in vain for a send to complete",
    ),
    ("wrong_key", "rendezvous_unexpected", "`get` with the key"),
    (
        "short_header",
        "rendezvous_too_long",
        "the header of a rendezvous",
    ),
    ("scribble", "request_expected", "written past its first"),
    ("short_header", "request_unexpected", "a request's header"),
    ("short_tags", "wrong_tag", "took a receive that it must not"),
    ("no_mask", "mask", "came as unexpected"),
    (
        "newest_wins",
        "oldest_first",
        "passed over an older receive",
    ),
    ("one_piece", "scattered", "a posted buffer: byte"),
    ("untagged_first", "untagged", "untagged ones"),
    ("counts_fragments", "counters", "unexpected_eager"),
    ("force_completes", "forced_cancel", "was forced off"),
    (
        "force_ignored",
        "forced_cancel",
        "in vain for an unexpected message",
    ),
    (
        "silent_cancel",
        "unforced_cancel",
        "in vain for a receive to end",
    ),
    (
        "cancel_always_wins",
        "cancel_race",
        "a consumed receive was cancelled",
    ),
    ("no_limit", "list_limit", "on a full list returned status 1"),
    ("loses_places", "list_limit", "the list is full"),
    ("posts_twice", "posted_twice", "a second `post`"),
    (
        "never_dormant",
        "dormant",
        "took a receive that it must not",
    ),
    ("never_busy", "rendezvous_limit", "rendezvous 13 of 12"),
    (
        "cancel_succeeds",
        "rendezvous_limit",
        "a cancelled rendezvous ended",
    ),
    ("leak", "rendezvous_close", "each close leaks"),
    (
        "forgets_the_dead",
        "dead_peer",
        "in vain for a send to complete",
    ),
    (
        "early_immediate",
        "fragments_in_order",
        "before the last fragment",
    ),
    (
        "one_note",
        "fragments_interleaved",
        "another message's note",
    ),
    ("spoils_held", "held_descriptors", "a held descriptor: byte"),
    ("spoils_held", "held_fragments", "a held descriptor: byte"),
];

fn tag_cases(report: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let rows = report["cases"].as_array().unwrap().iter();
    rows.filter_map(|row| Some((row["case"].as_str()?.strip_prefix(PREFIX)?, row)))
}

#[test]
fn the_model_passes_every_case_and_each_has_a_fault_that_fails_it() {
    let site = Site::new(&["tagmodel"]);
    for (seed, receives, packet, prefix) in [("1", "8", "600", ""), ("2", "2", "97", PREFIX)] {
        let mut command = check(&site, "tagmodel");
        command.args(["--case", prefix]);
        command
            .env("MEMLANE_TAGMODEL_SEED", seed)
            .env("MEMLANE_TAGMODEL_RECEIVES", receives)
            .env("MEMLANE_TAGMODEL_PACKET", packet);
        let report = json(&succeed(&mut command));
        let passed = tag_cases(&report).filter(|(_, row)| row["outcome"] == "passed");
        let passed: BTreeSet<_> = passed.map(|(case, _)| case).collect();
        assert_eq!(
            passed,
            FAULTS.iter().map(|fault| fault.1).collect(),
            "{report:#}"
        );
        assert_eq!(report["skipped"], 0, "{report:#}");
    }
}

#[test]
fn every_fault_of_the_model_is_caught() {
    let site = Site::new(&["tagmodel"]);
    let patience = |words: &str| if words.contains("in vain") { 4 } else { 60 };
    catches(&site, "tagmodel", PREFIX, patience, FAULTS);
}

#[test]
fn a_device_that_matches_no_tags_is_skipped_with_its_reason() {
    let site = Site::new(&["tagmodel"]);
    let mut command = check(&site, "tagmodel");
    command
        .args(["--case", PREFIX])
        .env("MEMLANE_TAGMODEL_FAULT", "off");
    let report = json(&succeed(&mut command));
    assert!(tag_cases(&report).count() > 0, "{report:#}");
    for (_, row) in tag_cases(&report) {
        assert!(
            row["outcome"] == "skipped" && row["detail"] == "the model's matching is off",
            "{row}"
        );
    }
}
