//! Cases on unexpected messages: their fragments, and descriptors that the host keeps.

use memlane_plugin_api::abi::Status;

use super::device::Tags;
use super::message::{Kind, Message};
use super::sends::TAG;
use crate::plugin::check::case::{Checked, Stage, Stop, require, same_bytes};
use crate::plugin::check::events::record;
use crate::plugin::check::loaded::call;

/// Sends the messages without waiting for each, over `links` in turn. All must be unexpected.
fn stream(tags: &mut Tags<'_>, messages: &[Message], links: usize) -> Checked {
    for (index, message) in messages.iter().enumerate() {
        if tags.is_sender() {
            tags.send(index % links, message)?;
        } else {
            tags.is_unexpected(index % links, message)?;
            tags.sync()?;
        }
    }
    tags.lane.barrier()
}

/// Eager messages of two packets and more.
fn long_messages(tags: &Tags<'_>, count: u64) -> Checked<Vec<Message>> {
    let (packet, longest) = (
        tags.info.max_fragment as usize,
        Kind::Packed.longest(&tags.info),
    );
    if packet == 0 || packet >= longest {
        return Err(Stop::Skip(
            "its unexpected messages always come whole".into(),
        ));
    }
    let message = |index: u64| Message {
        kind: [Kind::Packed, Kind::ZeroCopy][index as usize / 2 % 2],
        tag: TAG + index,
        immediate: (index % 3 != 1).then_some(index << 31),
        length: [
            longest,
            packet + 1,
            2 * packet,
            5 * packet - 1,
            3 * packet + 7,
        ][index as usize % 5]
            .min(longest),
    };
    Ok((0..count).map(message).collect())
}

pub fn fragments(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let messages = long_messages(&tags, 20)?;
    stream(&mut tags, &messages, 1)?;
    tags.end()
}

/// The two senders are two connections from the first process.
pub fn interleaved(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let messages = long_messages(&tags, 120)?;
    let address = stage.partner.exchange(&tags.lane.address()?)?;
    if stage.first {
        tags.lane.connect(&address)?;
        tags.lane.send_all(1, &[vec![1]])?;
    } else {
        tags.lane.until("`accepted`", || record().links.len() > 1)?;
        tags.lane.expect(1, &[vec![1]])?;
    }
    for batch in messages.chunks(6) {
        // While the receiver makes no call, messages pile up on both connections.
        tags.lane.barrier()?;
        stage.partner.barrier()?;
        if !stage.first {
            stage.partner.hear()?;
            stream(&mut tags, batch, 2)?;
            continue;
        }
        let mut sent = 0;
        while let Some(message) = batch.get(sent) {
            let pieces = tags.pieces_for(message)?;
            match tags.try_send(sent % 2, message, &pieces)?.1 {
                Status::OK | Status::PENDING => sent += 1,
                _ => break,
            }
        }
        stage.partner.tell(&[])?;
        for (index, message) in batch.iter().enumerate().skip(sent) {
            tags.send(index % 2, message)?;
        }
        tags.lane.barrier()?;
    }
    tags.end()?;
    if !stage.first && record().tags.interleavings == 0 {
        return Err(Stop::Skip(
            "every message came whole and right, but none between the fragments of another".into(),
        ));
    }
    Ok(())
}

/// Keeps the descriptors of the first messages while the rest pass, twice over.
fn hold(mut tags: Tags<'_>, messages: &[Message], first: Option<Message>) -> Checked {
    let count = tags.info.max_held.min(32) as usize;
    if count == 0 {
        return Err(Stop::Skip("it offers no descriptors".into()));
    }
    for _ in 0..2 {
        record().tags.to_hold = count;
        tags.lane.barrier()?;
        first
            .iter()
            .try_for_each(|message| tags.pass(message, false))?;
        stream(&mut tags, messages, 1)?;
        let held = std::mem::take(&mut record().tags.held);
        require!(
            tags.is_sender() || held.len() == count,
            "{} descriptors were kept",
            held.len()
        );
        // Every other one goes back first, so that releases are out of order.
        for held in held.iter().step_by(2).chain(held.iter().skip(1).step_by(2)) {
            if !held.copy.is_empty() {
                // SAFETY: the plugin has promised these bytes until their release.
                let now = unsafe {
                    std::slice::from_raw_parts(held.address as *const u8, held.copy.len())
                };
                same_bytes(now, &held.copy, "a held descriptor")?;
            }
            call!(tags.table.release, tags.lane.raw, held.descriptor);
        }
    }
    tags.end()
}

pub fn held_descriptors(stage: &Stage) -> Checked {
    let tags = Tags::connected(stage)?;
    let message = |index: u64| {
        let message = tags.message(
            [Kind::Short, Kind::Packed, Kind::Request][index as usize % 3],
            TAG + index,
        );
        Message {
            length: message.length.min(40 + index as usize),
            ..message
        }
    };
    let (messages, first): (Vec<_>, _) = (
        (1..400).map(message).collect(),
        tags.message(Kind::Rendezvous, TAG),
    );
    hold(tags, &messages, Some(first))
}

pub fn held_fragments(stage: &Stage) -> Checked {
    let tags = Tags::connected(stage)?;
    let messages = long_messages(&tags, 60)?;
    hold(tags, &messages, None)
}
