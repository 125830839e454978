//! Cases on rendezvous that stay pending: their limit, a close, and a peer's death.

use memlane_plugin_api::abi::*;

use super::device::Tags;
use super::message::{Kind, Message};
use super::sends::TAG;
use crate::plugin::check::case::{Checked, Stage, Stop, require};
use crate::plugin::check::child::die;
use crate::plugin::check::events::{Record, record};

/// Sends `count` rendezvous that nothing matches, and returns when the peer has seen them all.
fn send_rts(tags: &mut Tags<'_>, count: usize, payload: &[TagPiece]) -> Checked<Vec<u64>> {
    let (message, mut tokens) = (tags.message(Kind::Rendezvous, TAG), Vec::new());
    if tags.is_sender() {
        for _ in 0..count {
            tokens.push(tags.send_from(0, &message, payload)?);
        }
    } else {
        tags.lane.until("unexpected rendezvous", || {
            record().tags.unexpected.len() >= count
        })?;
        record().tags.unexpected.drain(..count);
        tags.sync()?;
    }
    tags.lane.barrier().map(|()| tokens)
}

pub fn limit(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let (limit, message) = (
        tags.info.max_pending_rendezvous as usize,
        tags.message(Kind::Rendezvous, TAG),
    );
    if limit > 1 << 17 {
        return Err(Stop::Skip(format!(
            "{limit} rendezvous are too many to try"
        )));
    }
    let payload = tags.pieces_for(&message)?;
    // The second round shows that cancels gave every place back.
    for _ in 0..2 {
        let tokens = send_rts(&mut tags, limit, &payload)?;
        if stage.first {
            tags.lane.linger()?;
            let (_, status) = tags.try_send(0, &message, &payload)?;
            require!(
                status == Status::BUSY,
                "rendezvous {} of {limit} returned status {}",
                limit + 1,
                status.0
            );
        }
        // Other messages still pass.
        tags.pass(&tags.message(Kind::Request, TAG + 1), false)?;
        tokens
            .into_iter()
            .rev()
            .try_for_each(|token| tags.withdraw(token))?;
    }
    tags.pass(&message, true)?;
    tags.end()
}

/// The process's open descriptors, and the bytes that it has from `malloc`.
fn in_use() -> [i64; 2] {
    let descriptors = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no arguments, and only reads the allocator's state.
    let bytes = unsafe { libc::mallinfo() };
    #[cfg(target_env = "gnu")]
    let bytes = i64::from(bytes.uordblks) + i64::from(bytes.hblkhd);
    #[cfg(not(target_env = "gnu"))]
    let bytes = 0;
    [descriptors as i64, bytes]
}

/// A leak grows in every round. The caches of an allocator or a library fill up after some.
pub fn close(stage: &Stage) -> Checked {
    const ROUNDS: usize = 24;
    let (mut payload, mut growth, mut before) = (vec![0; 3000], [i64::MAX; 2], in_use());
    let mut is_clean = false;
    for _ in 0..ROUNDS {
        let mut tags = Tags::connected(stage)?;
        let count = tags.info.max_pending_rendezvous.min(64) as usize;
        let piece = tags.register(
            payload.as_mut_ptr(),
            tags.message(Kind::Rendezvous, TAG).length,
        )?;
        send_rts(&mut tags, count, &[piece])?;
        tags.lane.close()?;
        *record() = Record::new();
        let now = in_use();
        growth = [0, 1].map(|what| growth[what].min(now[what] - before[what]));
        (before, is_clean) = (now, growth[0] <= 0 && growth[1] < 8 * count as i64);
        if stage.partner.exchange(&[is_clean.into()])? == [1] && is_clean {
            break;
        }
    }
    let [descriptors, bytes] = growth;
    require!(
        is_clean,
        "each close leaks at least {descriptors} descriptors and {bytes} bytes"
    );
    Ok(())
}

/// The second process dies while it has a rendezvous to read, and one to be read.
pub fn dead_peer(stage: &Stage) -> Checked {
    let mut tags = Tags::connected(stage)?;
    let message = Message {
        length: Kind::Rendezvous.longest(&tags.info),
        ..tags.message(Kind::Rendezvous, TAG)
    };
    if !stage.first {
        tags.lane.barrier()?;
        tags.send(0, &message)?;
        // A message that follows is sure to arrive only when the rendezvous is.
        let token = tags.send(0, &tags.message(Kind::Short, TAG + 1))?;
        tags.outcome(token)?;
        die();
    }
    let receive = tags.expect(TAG, u64::MAX, message.length)?;
    let bystander = tags.idle_receive()?;
    tags.post(&bystander)?;
    let token = tags.send(0, &message)?;
    tags.lane.barrier()?;
    tags.lane
        .until("`failed`", || record().links[0].failure.is_some())?;
    tags.lane.disconnect(0);
    let status = tags.outcome(token)?;
    require!(
        status.0 < 0,
        "a rendezvous to a dead peer ended with status {}",
        status.0
    );
    // The request may have died with its sender, or the device may have read the payload in time.
    if record().tags.posted.get(&receive.name.0) == Some(&None) {
        tags.cancel(&receive)?;
    } else if tags.end_of(&receive)?.is_ok() {
        receive.holds(&message.payload(), message.length)?;
    }
    tags.cancel(&bystander)?;
    tags.lane.close()
}
