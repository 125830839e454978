//! Cases on the list of receives: cancels, limits, and the race with unexpected messages.

use memlane_plugin_api::abi::*;

use super::device::{Receive, Tags};
use super::message::Kind;
use super::sends::TAG;
use crate::plugin::check::case::{Checked, Stage, require};
use crate::plugin::check::events::record;
use crate::plugin::check::loaded::{refused, succeeded};

/// After a cancel, each kind of message is unexpected and leaves the buffer alone.
pub fn cancel(stage: &Stage, force: bool) -> Checked {
    let mut tags = Tags::connected(stage)?;
    for kind in Kind::ALL {
        let message = tags.message(kind, TAG);
        let receive = (!stage.first)
            .then(|| tags.expect(TAG, u64::MAX, message.length))
            .transpose()?;
        if let Some(receive) = &receive {
            if force {
                tags.force(receive)?;
                tags.catch_up()?;
            } else {
                tags.cancel(receive)?;
            }
            let status = tags.ask_to_cancel(receive, 0);
            require!(
                status == Status::NOT_FOUND,
                "a second cancel returned status {}",
                status.0
            );
        }
        tags.cross(&message, false, None)?;
        receive
            .iter()
            .try_for_each(|receive| receive.holds(&[], 0))?;
    }
    tags.end()
}

/// The message is sent while the receiver cancels, so either may win.
pub fn cancel_race(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    for round in 0..40 {
        let message = tags.message(
            [Kind::Short, Kind::Packed, Kind::Request][round % 3],
            TAG + round as u64,
        );
        if stage.first {
            tags.lane.barrier()?;
            tags.send(0, &message)?;
            tags.lane.flush()?;
            stage.partner.tell(&[])?;
            continue;
        }
        let receive = tags.expect(message.tag, u64::MAX, message.length)?;
        tags.lane.barrier()?;
        for _ in 0..round % 8 {
            std::thread::yield_now();
            tags.lane.progress()?;
        }
        let status = tags.ask_to_cancel(&receive, 0);
        let has_ended = || record().tags.ended.contains_key(&receive.name.0);
        if !has_ended() {
            succeeded("cancel", status)?;
        }
        tags.lane.until("a cancelled receive to end", has_ended)?;
        if matches!(
            record().tags.ended[&receive.name.0],
            Err((Status::CANCELLED, _))
        ) {
            drop(tags.end_of(&receive)?);
            tags.is_unexpected(0, &message)?;
            receive.holds(&[], 0)?;
        } else {
            tags.fills(&receive, &message)?;
        }
        tags.lane.hear()?;
    }
    tags.end()
}

fn is_refused(tags: &mut Tags<'_>, receive: &Receive, expected: Status, what: &str) -> Checked {
    let status = tags.try_post(receive)?;
    require!(
        status == expected,
        "{what} returned status {}, not {}",
        status.0,
        expected.0
    );
    refused(what, status)
}

pub fn limit(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let message = tags.message(Kind::Short, TAG);
    if stage.first {
        tags.send_in_step(&message, true)?;
        return tags.end();
    }
    let mut posted = vec![tags.expect(TAG, u64::MAX, message.length)?];
    while posted.len() < tags.info.max_receives as usize {
        let receive = tags.idle_receive()?;
        tags.post(&receive)?;
        posted.push(receive);
    }
    // A place is freed by a cancel, by a forced one, and by a message.
    for way in 0..3 {
        let extra = tags.idle_receive()?;
        is_refused(&mut tags, &extra, Status::LIMIT, "`post` on a full list")?;
        let last = posted.pop().expect("the list is full");
        match way {
            0 => tags.cancel(&last),
            1 => tags.force(&last),
            _ => tags.cross(&message, true, posted.first()),
        }?;
        tags.post(&extra)?;
        posted.push(extra);
    }
    tags.end()
}

pub fn posted_twice(stage: &Stage) -> Checked {
    const AGAIN: &str = "a second `post` of one receive";
    let mut tags = Tags::connected(stage)?;
    let message = tags.message(Kind::Packed, TAG);
    let mut receive = None;
    if !stage.first {
        let receive = receive.insert(tags.expect(TAG, u64::MAX, message.length)?);
        is_refused(&mut tags, receive, Status::INVALID, AGAIN)?;
        succeeded("cancel", tags.ask_to_cancel(receive, 0))?;
        // Only a `post` that was busy can have let the cancel complete.
        let status = tags.try_post(receive)?;
        let was_over = record().tags.ended.contains_key(&receive.name.0);
        require!(
            status == Status::INVALID || was_over,
            "{AGAIN}, whose cancel had not completed, returned status {}",
            status.0
        );
        drop(tags.end_of(receive)?);
        if status != Status::PENDING {
            tags.post(receive)?;
        }
        tags.force(receive)?;
        tags.post(receive)?;
        tags.catch_up()?;
    }
    tags.cross(&message, true, receive.as_ref())?;
    if let Some(receive) = &receive {
        tags.post(receive)?;
        is_refused(&mut tags, receive, Status::INVALID, AGAIN)?;
        tags.cancel(receive)?;
    }
    tags.end()
}

/// Receives are posted while an unexpected message is not covered, as when the two have raced.
pub fn dormant(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    for kind in Kind::ALL {
        let [early, next, late] = [0, 1, 2].map(|index| tags.message(kind, TAG + index));
        tags.cross(&early, false, None)?;
        let mut receive = None;
        if !stage.first {
            let receive = receive.insert(tags.receive(TAG, !0xff, &[tags.room(next.length)])?);
            tags.post(receive)?;
            tags.catch_up()?;
        }
        tags.cross(&next, false, None)?;
        if !stage.first {
            tags.sync()?;
            tags.catch_up()?;
        }
        tags.cross(&late, true, receive.as_ref())?;
    }
    tags.end()
}
