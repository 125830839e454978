//! Drives one device's tag-offload table as a host does: its memory and its list.

use memlane_plugin_api::abi::*;

use crate::plugin::check::case::{Checked, Stage, broken, require, same_bytes};
use crate::plugin::check::events::record;
use crate::plugin::check::lane::Lane;
use crate::plugin::check::loaded::{call, succeeded, unless};
use crate::plugin::check::tag_events::Seen;

/// The unregistered bytes on each side of a piece.
const MARGIN: usize = 64;
const BLANK: u8 = 0x5a;

pub struct Tags<'a> {
    pub lane: Lane<'a>,
    pub table: TagOffloadTable,
    pub info: TagInfo,
    next_receive: u64,
    /// The buffer of the receives that no message is meant to take.
    spare: Option<TagPiece>,
}

#[derive(Clone)]
pub struct Receive {
    pub name: Token,
    tag: u64,
    mask: u64,
    pub pieces: Vec<TagPiece>,
}

impl Receive {
    /// Its buffer starts with `bytes`, and from `blank_from` on it is untouched, as are its margins.
    pub fn holds(&self, bytes: &[u8], blank_from: usize) -> Checked {
        let mut found = Vec::new();
        for piece in &self.pieces {
            let length = piece.length as usize;
            // SAFETY: `Tags::piece` leaked it with these margins, and the receive has ended.
            let whole =
                unsafe { std::slice::from_raw_parts(piece.base.sub(MARGIN), length + 2 * MARGIN) };
            let mut margins = whole[..MARGIN].iter().chain(&whole[MARGIN + length..]);
            require!(
                margins.all(|&byte| byte == BLANK),
                "bytes outside the buffer were written"
            );
            found.extend_from_slice(&whole[MARGIN..MARGIN + length]);
        }
        same_bytes(&found[..bytes.len()], bytes, "a posted buffer")?;
        require!(
            found[blank_from..].iter().all(|&byte| byte == BLANK),
            "a posted buffer was written past its first {blank_from} bytes"
        );
        Ok(())
    }
}

impl<'a> Tags<'a> {
    /// Skips the case on a device that matches no tags.
    pub fn new(lane: Lane<'a>) -> Checked<Self> {
        let table = lane
            .stage
            .plugin
            .tables
            .tag_offload
            .expect("the case applies");
        let mut info = TagInfo::EMPTY;
        unless(
            Status::UNSUPPORTED,
            "info",
            call!(table.info, lane.raw, &mut info),
        )?;
        Ok(Self {
            lane,
            table,
            info,
            next_receive: 3 << 40,
            spare: None,
        })
    }

    /// Link 0 joins the two processes. The first sends, and the second receives.
    pub fn connected(stage: &'a Stage) -> Checked<Self> {
        Self::new(Lane::connected(stage)?)
    }

    pub fn is_sender(&self) -> bool {
        self.lane.stage.first
    }

    /// A registered copy of `bytes`. It is never freed, since a faulty plugin may still use it.
    pub fn piece(&self, bytes: &[u8]) -> Checked<TagPiece> {
        let whole = [&[BLANK; MARGIN], bytes, &[BLANK; MARGIN]].concat();
        let base = whole.leak().as_mut_ptr().wrapping_add(MARGIN);
        self.register(base, bytes.len())
    }

    pub fn register(&self, base: *mut u8, length: usize) -> Checked<TagPiece> {
        let (region, access) = (
            Region::host(base as u64, length as u64),
            ACCESS_LOCAL_WRITE | ACCESS_REMOTE_READ,
        );
        let (mut registration, mut key, mut key_length) = (0, [0; MAX_KEY], 0);
        let (table, raw) = (self.lane.table, self.lane.raw);
        let status = call!(
            table.register_memory,
            raw,
            &region,
            access,
            &mut registration,
            key.as_mut_ptr(),
            &mut key_length
        );
        succeeded("register_memory", status)?;
        Ok(TagPiece {
            base,
            length: region.length,
            registration,
        })
    }

    /// `length` bytes, or as many as the shortest receive has.
    pub fn room(&self, length: usize) -> usize {
        length.max(self.info.min_receive as usize)
    }

    /// A receive that is not posted yet, with blank pieces of these lengths.
    pub fn receive(&mut self, tag: u64, mask: u64, lengths: &[usize]) -> Checked<Receive> {
        let pieces = lengths
            .iter()
            .map(|&length| self.piece(&vec![BLANK; length]));
        let pieces = pieces.collect::<Checked<_>>()?;
        self.next_receive += 1;
        Ok(Receive {
            name: Token(self.next_receive),
            tag: tag & mask,
            mask,
            pieces,
        })
    }

    /// A receive that no case sends to.
    pub fn idle_receive(&mut self) -> Checked<Receive> {
        if self.spare.is_none() {
            self.spare = Some(self.piece(&vec![BLANK; self.room(1)])?);
        }
        let receive = self.receive(0x1d1e << 48 | self.next_receive, u64::MAX, &[])?;
        Ok(Receive {
            pieces: self.spare.into_iter().collect(),
            ..receive
        })
    }

    /// Calls `post` until it is not busy.
    pub fn try_post(&mut self, receive: &Receive) -> Checked<Status> {
        let params = TagReceiveParams {
            receive: receive.name,
            tag: receive.tag,
            mask: receive.mask,
            pieces: receive.pieces.as_ptr(),
            piece_count: receive.pieces.len() as u64,
            ..TagReceiveParams::EMPTY
        };
        let (table, mut status, patience) = (self.table, Status::BUSY, self.lane.stage.patience);
        let answered = self.lane.wait(patience, |lane| {
            status = call!(table.post, lane.raw, &params);
            Ok(status != Status::BUSY)
        })?;
        require!(answered, "`post` stayed `BUSY` for {patience:?}");
        if status == Status::PENDING {
            record().tags.posted.insert(receive.name.0, None);
        }
        Ok(status)
    }

    pub fn post(&mut self, receive: &Receive) -> Checked {
        match self.try_post(receive)? {
            Status::PENDING => Ok(()),
            Status::OK => Err(broken("`post` returned `OK`, not `PENDING`")),
            status => succeeded("post", status),
        }
    }

    /// Posts a receive of one piece, and returns once it is live.
    pub fn expect(&mut self, tag: u64, mask: u64, length: usize) -> Checked<Receive> {
        let receive = self.receive(tag, mask, &[self.room(length)])?;
        self.post(&receive)?;
        self.sync()?;
        self.catch_up().map(|()| receive)
    }

    pub fn sync(&mut self) -> Checked {
        succeeded("sync", call!(self.table.sync, self.lane.raw))
    }

    /// Returns once the device has carried out every list operation so far. It does them in order,
    /// so the end of one more tells. That takes a free place, an addition and a removal.
    pub fn catch_up(&mut self) -> Checked {
        let receive = self.idle_receive()?;
        self.post(&receive)?;
        self.cancel(&receive)
    }

    pub fn ask_to_cancel(&mut self, receive: &Receive, flags: u32) -> Status {
        let status = call!(self.table.cancel, self.lane.raw, receive.name, flags);
        if flags == TAG_CANCEL_FORCE {
            record().tags.posted.remove(&receive.name.0);
        }
        status
    }

    pub fn force(&mut self, receive: &Receive) -> Checked {
        succeeded("cancel", self.ask_to_cancel(receive, TAG_CANCEL_FORCE))
    }

    /// Cancels a receive that no message can have taken, and waits for its end.
    pub fn cancel(&mut self, receive: &Receive) -> Checked {
        require!(
            record().tags.posted.get(&receive.name.0) == Some(&None),
            "a message took a receive that it must not"
        );
        succeeded("cancel", self.ask_to_cancel(receive, 0))?;
        let end = self.end_of(receive)?;
        require!(
            matches!(end, Err((Status::CANCELLED, _))),
            "a cancelled receive ended with {end:?}"
        );
        Ok(())
    }

    pub fn end_of(&mut self, receive: &Receive) -> Checked<Result<Seen, (Status, String)>> {
        let name = receive.name.0;
        self.lane.until("a receive to end", || {
            record().tags.ended.contains_key(&name)
        })?;
        Ok(record().tags.ended.remove(&name).expect("it is there"))
    }

    pub fn counters(&self) -> Checked<TagCounters> {
        let mut counters = TagCounters::EMPTY;
        succeeded(
            "counters",
            call!(self.table.counters, self.lane.raw, &mut counters),
        )?;
        Ok(counters)
    }

    /// Ends the case in step with the partner. Every message must be accounted for.
    pub fn end(mut self) -> Checked {
        self.lane.flush()?;
        self.lane.end()?;
        let tags = &record().tags;
        let extra = tags.unexpected.len() + tags.ended.len();
        require!(
            extra == 0,
            "{extra} more tagged messages arrived than were sent"
        );
        Ok(())
    }
}
