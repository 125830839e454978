//! Cases on the tag-offload table. The first process sends, and the second receives.

mod device;
mod list;
mod message;
mod rendezvous;
mod sends;
mod unexpected;

use self::message::Kind;
use super::super::case::{Case, Checked, Stage};

const fn case(name: &'static str, rule: &'static str, run: fn(&Stage) -> Checked) -> Case {
    Case {
        name,
        rule,
        paired: true,
        applies: |plugin| plugin.tables.tag_offload.is_some(),
        run,
    }
}

pub const CASES: &[Case] = &[
    Case {
        paired: false,
        ..case(
            "transport/tag_offload_info",
            "a device that matches tags has the least that the table demands",
            sends::info,
        )
    },
    case(
        "transport/tag_offload_short_expected",
        "a message of `send_short` fills the receive that it fits",
        |stage| sends::lengths(stage, Kind::Short, true),
    ),
    case(
        "transport/tag_offload_short_unexpected",
        "without a receive, a message of `send_short` goes to `tag_eager`",
        |stage| sends::lengths(stage, Kind::Short, false),
    ),
    case(
        "transport/tag_offload_packed_expected",
        "a message of `send_packed` fills the receive that it fits",
        |stage| sends::lengths(stage, Kind::Packed, true),
    ),
    case(
        "transport/tag_offload_packed_unexpected",
        "without a receive, a message of `send_packed` goes to `tag_eager`",
        |stage| sends::lengths(stage, Kind::Packed, false),
    ),
    case(
        "transport/tag_offload_zero_copy_expected",
        "a message of `send_zero_copy` fills the receive that it fits",
        |stage| sends::lengths(stage, Kind::ZeroCopy, true),
    ),
    case(
        "transport/tag_offload_zero_copy_unexpected",
        "without a receive, a message of `send_zero_copy` goes to `tag_eager`",
        |stage| sends::lengths(stage, Kind::ZeroCopy, false),
    ),
    case(
        "transport/tag_offload_rendezvous_expected",
        "the device reads an expected rendezvous, and its send completes",
        |stage| sends::lengths(stage, Kind::Rendezvous, true),
    ),
    case(
        "transport/tag_offload_rendezvous_unexpected",
        "an unexpected rendezvous gives the host its header and a key for `get`",
        |stage| sends::lengths(stage, Kind::Rendezvous, false),
    ),
    case(
        "transport/tag_offload_rendezvous_too_long",
        "a rendezvous that is longer than its receive consumes it, and is left to the host",
        sends::long_rendezvous,
    ),
    case(
        "transport/tag_offload_request_expected",
        "a software rendezvous consumes its receive, and gives the host its header",
        |stage| sends::lengths(stage, Kind::Request, true),
    ),
    case(
        "transport/tag_offload_request_unexpected",
        "without a receive, a software rendezvous goes to `tag_rendezvous`",
        |stage| sends::lengths(stage, Kind::Request, false),
    ),
    case(
        "transport/tag_offload_wrong_tag",
        "a message whose tag differs in any bit leaves a receive on the list",
        sends::wrong_tag,
    ),
    case(
        "transport/tag_offload_mask",
        "a receive compares the bits of its mask, and no others",
        sends::mask,
    ),
    case(
        "transport/tag_offload_oldest_first",
        "a message takes the oldest receive that it fits",
        sends::oldest_first,
    ),
    case(
        "transport/tag_offload_scattered",
        "a message fills the pieces of its receive in order",
        sends::scattered,
    ),
    case(
        "transport/tag_offload_untagged",
        "tagged and untagged messages share a connection and its order",
        sends::untagged,
    ),
    case(
        "transport/tag_offload_counters",
        "the counters are exact",
        sends::counters,
    ),
    case(
        "transport/tag_offload_forced_cancel",
        "after a forced cancel there is no event, and the message is unexpected",
        |stage| list::cancel(stage, true),
    ),
    case(
        "transport/tag_offload_unforced_cancel",
        "a cancelled receive completes as `CANCELLED`, and the message is unexpected",
        |stage| list::cancel(stage, false),
    ),
    case(
        "transport/tag_offload_cancel_race",
        "a message that races a cancel fills the receive or is unexpected, once",
        list::cancel_race,
    ),
    case(
        "transport/tag_offload_list_limit",
        "a full list gives `LIMIT`, until a receive ends",
        list::limit,
    ),
    case(
        "transport/tag_offload_posted_twice",
        "a receive cannot be posted again until it has ended",
        list::posted_twice,
    ),
    case(
        "transport/tag_offload_dormant",
        "a receive matches nothing until `sync` has covered every unexpected message",
        list::dormant,
    ),
    case(
        "transport/tag_offload_rendezvous_limit",
        "too many pending rendezvous give `BUSY`, and each can be cancelled",
        rendezvous::limit,
    ),
    case(
        "transport/tag_offload_rendezvous_close",
        "a close with pending rendezvous leaks nothing",
        rendezvous::close,
    ),
    case(
        "transport/tag_offload_dead_peer",
        "a peer's death ends its rendezvous in both directions, and leaves other receives posted",
        rendezvous::dead_peer,
    ),
    case(
        "transport/tag_offload_fragments_in_order",
        "an unexpected message that is longer than a packet arrives in fragments",
        unexpected::fragments,
    ),
    case(
        "transport/tag_offload_fragments_interleaved",
        "fragments from two senders may interleave, and each keeps its message",
        unexpected::interleaved,
    ),
    case(
        "transport/tag_offload_held_descriptors",
        "a descriptor keeps its bytes until `release`, while other messages pass",
        unexpected::held_descriptors,
    ),
    case(
        "transport/tag_offload_held_fragments",
        "the descriptors of fragments can be held too",
        unexpected::held_fragments,
    ),
];
