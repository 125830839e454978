//! Cases on each kind of send, and on how messages are matched.

use memlane_plugin_api::abi::*;

use super::device::Tags;
use super::message::{Kind, Message, cut};
use crate::plugin::check::case::{Checked, Stage, Stop, require};
use crate::plugin::check::cases::messages::small_messages;
use crate::plugin::check::events::record;
use crate::plugin::check::lane::Lane;
use crate::plugin::check::loaded::{call, honours_size};

/// A tag with bits in every byte.
pub const TAG: u64 = 0xf1e2_d3c4_b5a6_9700;

pub fn info(stage: &Stage) -> Checked {
    let tags = Tags::new(Lane::open(stage)?)?;
    let TagInfo {
        max_receives,
        max_pieces,
        min_receive,
        max_short,
        max_eager,
        max_rendezvous,
        max_header,
        max_request,
        ..
    } = tags.info;
    for (name, value, least) in [
        ("max_receives", max_receives, 2),
        ("max_pieces", max_pieces, 1),
        ("max_header", max_header, MIN_TAG_HEADER as u64),
        ("max_request", max_request, MIN_TAG_REQUEST as u64),
        ("min_receive", min_receive, max_request),
        ("max_eager", max_eager, max_short),
        ("max_rendezvous", max_rendezvous, min_receive.max(max_eager)),
        (
            "max_pending_rendezvous",
            tags.info.max_pending_rendezvous,
            1,
        ),
    ] {
        require!(
            value >= least,
            "`{name}` is {value}, and must be at least {least}"
        );
    }
    honours_size("info", |info| call!(tags.table.info, tags.lane.raw, info))?;
    honours_size("counters", |counters| {
        call!(tags.table.counters, tags.lane.raw, counters)
    })?;
    tags.lane.close()
}

/// Lengths from the least to the most, with every sort of immediate data.
pub fn lengths(stage: &Stage, kind: Kind, is_expected: bool) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let (longest, packet) = (kind.longest(&tags.info), tags.info.max_fragment as usize);
    let mut lengths = vec![0, 1, 8, 33, 65, packet, packet + 1, longest / 2, longest];
    lengths.retain(|&length| length <= longest && (length > 0 || kind.is_eager()));
    let immediates = [
        None,
        Some(0),
        Some(u64::MAX),
        Some(1 << 32),
        Some(0x0123_4567_89ab_cdef),
    ];
    let immediates = &immediates[..if kind.is_eager() { immediates.len() } else { 1 }];
    let count = lengths.len().max(immediates.len());
    let pairs = lengths.into_iter().cycle().zip(immediates.iter().cycle());
    for (tag, (length, &immediate)) in (TAG..).zip(pairs.take(count)) {
        tags.pass(
            &Message {
                kind,
                tag,
                immediate,
                length,
            },
            is_expected,
        )?;
    }
    tags.end()
}

/// For each kind, a receive lets the messages with the `wrong` tags pass, and takes the `right` one.
fn selects(stage: &Stage, mask: u64, wrong: &[u64], right: u64) -> Checked {
    let mut tags = Tags::connected(stage)?;
    for kind in Kind::ALL {
        let message = tags.message(kind, right);
        let receive = (!stage.first)
            .then(|| tags.expect(TAG, mask, message.length))
            .transpose()?;
        for &tag in wrong {
            tags.cross(&tags.message(kind, tag), false, None)?;
        }
        tags.cross(&message, true, receive.as_ref())?;
    }
    tags.end()
}

pub fn wrong_tag(stage: &Stage) -> Checked {
    selects(stage, u64::MAX, &[TAG ^ 1, TAG ^ 1 << 63], TAG)
}

pub fn mask(stage: &Stage) -> Checked {
    const MASK: u64 = 0x00ff_0000_f000_0f00;
    selects(stage, MASK, &[TAG ^ 1 << 8, TAG ^ 1 << 55], TAG ^ !MASK)
}

pub fn oldest_first(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    // One place stays free for `catch_up`.
    let count = (tags.info.max_receives as usize - 1).min(5);
    let messages: Vec<_> = (TAG..)
        .zip(&Kind::ALL[..count])
        .map(|(tag, &kind)| tags.message(kind, tag))
        .collect();
    let mut receives = Vec::new();
    for (&mask, message) in [0, !0xff, u64::MAX, 0, !0xff].iter().zip(&messages) {
        receives.push(
            (!stage.first)
                .then(|| tags.expect(message.tag, mask, 3000))
                .transpose()?,
        );
    }
    for (message, receive) in messages.iter().zip(&receives) {
        if stage.first {
            tags.send_in_step(message, true)?;
            continue;
        }
        let receive = receive.as_ref().expect("the receiver has them");
        tags.lane.barrier()?;
        tags.lane
            .until("a receive to end", || !record().tags.ended.is_empty())?;
        require!(
            record().tags.ended.contains_key(&receive.name.0),
            "a message passed over an older receive that it fits"
        );
        tags.fills(receive, message)?;
        tags.lane.barrier()?;
    }
    tags.end()
}

pub fn scattered(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    if tags.info.max_pieces < 2 {
        return Err(Stop::Skip("its receives have one piece".into()));
    }
    for kind in Kind::ALL {
        for spare in [0, 2000] {
            let length = kind.longest(&tags.info).min(100_001);
            let message = Message {
                length,
                ..tags.message(kind, TAG + spare as u64)
            };
            let mut receive = None;
            if !stage.first {
                let lengths = cut(tags.room(length + spare), tags.info.max_pieces);
                let receive = receive.insert(tags.receive(message.tag, u64::MAX, &lengths)?);
                tags.post(receive)?;
                tags.catch_up()?;
            }
            tags.cross(&message, true, receive.as_ref())?;
        }
    }
    tags.end()
}

pub fn long_rendezvous(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    for (room, length) in [(0, tags.room(0) + 1), (4000, tags.room(4000) * 3)] {
        let message = Message {
            length,
            ..tags.message(Kind::Rendezvous, TAG)
        };
        let receive = (!stage.first)
            .then(|| tags.expect(TAG, u64::MAX, room))
            .transpose()?;
        tags.cross(&message, false, receive.as_ref())?;
    }
    tags.end()
}

/// Each tagged message is followed by an untagged one. Some of the tagged ones are expected.
pub fn untagged(stage: &Stage) -> Checked {
    const KINDS: [Kind; 4] = [Kind::Short, Kind::Packed, Kind::ZeroCopy, Kind::Request];
    let mut tags = Tags::connected(stage)?;
    let plain = small_messages(1, 60);
    let messages = (0..plain.len()).map(|index| tags.message(KINDS[index % 4], TAG + index as u64));
    let messages: Vec<_> = messages.collect();
    if stage.first {
        tags.lane.barrier()?;
        for (message, plain) in messages.iter().zip(&plain) {
            tags.send(0, message)?;
            let (_, status) = tags
                .lane
                .insist(|lane, token| lane.send(0, plain, 0, token))?;
            require!(status.0 >= 0, "`send` returned status {}", status.0);
        }
        return tags.end();
    }
    let (mut receives, free) = (Vec::new(), tags.info.max_receives as usize - 1);
    for (index, message) in messages.iter().enumerate() {
        let is_expected = index % 9 == 0 && index / 9 < free;
        receives.push(
            is_expected
                .then(|| tags.expect(message.tag, u64::MAX, message.length))
                .transpose()?,
        );
    }
    tags.lane.barrier()?;
    for (index, (message, receive)) in messages.iter().zip(receives).enumerate() {
        let seen = match receive {
            Some(receive) => tags.fills(&receive, message),
            None => tags.is_unexpected(0, message),
        }?;
        require!(
            seen.after == index,
            "tagged message {index} came after {} untagged ones",
            seen.after
        );
    }
    tags.lane.expect(0, &plain)?;
    tags.end()
}

pub fn counters(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let mut expected = TagCounters::EMPTY;
    let is_receiver = u64::from(!stage.first);
    for (round, kind) in (0..).zip(Kind::ALL) {
        let length = kind.longest(&tags.info).min(20_000);
        // Twice as many are unexpected, so that no two counters agree by chance.
        for is_expected in [false, false, true] {
            tags.pass(
                &Message {
                    length,
                    ..tags.message(kind, TAG + round)
                },
                is_expected,
            )?;
            *match (kind.is_eager(), is_expected) {
                (true, true) => &mut expected.expected_eager,
                (true, false) => &mut expected.unexpected_eager,
                (false, true) => &mut expected.expected_rendezvous,
                (false, false) => &mut expected.unexpected_rendezvous,
            } += is_receiver;
        }
        // The posting covered both unexpected messages with one `sync`, and then caught up.
        expected.syncs += is_receiver;
        expected.additions += 2 * is_receiver;
        expected.removals += is_receiver;
        let found = tags.counters()?;
        require!(
            found == expected,
            "after {kind:?} messages they are {found:?}, not {expected:?}"
        );
    }
    // A `sync` with nothing new does not count, and a receive is removed only once.
    tags.sync()?;
    let receives = [tags.idle_receive()?, tags.idle_receive()?];
    receives.iter().try_for_each(|receive| tags.post(receive))?;
    tags.force(&receives[0])?;
    tags.ask_to_cancel(&receives[1], 0);
    tags.cancel(&receives[1])?;
    (expected.additions, expected.removals) = (expected.additions + 2, expected.removals + 2);
    let found = tags.counters()?;
    require!(
        found == expected,
        "after two cancels they are {found:?}, not {expected:?}"
    );
    tags.end()
}
