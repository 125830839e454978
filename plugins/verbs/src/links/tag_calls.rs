//! What the tag-offload table asks of the links. A tagged message is a send that starts with the NIC's
//! header, and takes a credit like any other.

use memlane_plugin_api::abi::Growable;
use memlane_plugin_api::{
    Error, Outcome, Result, Status, TagCounters, TagInfo, TagPiece, TagSend, Token,
};
use zerocopy::IntoBytes;

use super::link::Work;
use super::posting::Frame;
use super::{Links, MAX_MESSAGE};
use crate::batch::MAX_INLINE;
use crate::counters::Count;
use crate::mlx5::Mlx5;
use crate::mlx5::tag_header::{REQUEST, RendezvousHeader, TagHeader};
use crate::mlx5::tags::{MAX_HELD, MAX_RENDEZVOUS, RENDEZVOUS_BYTES, Tags};
use crate::sys::mlx5::{IBV_TMH_EAGER, IBV_TMH_RNDV};
use crate::sys::*;
use crate::wire::Wire;

const HEADER: usize = size_of::<TagHeader>();
const MAX_HEADER: usize = RENDEZVOUS_BYTES - HEADER - size_of::<RendezvousHeader>();
/// A request fits in one packet of the smallest MTU.
const MAX_REQUEST: usize = 1024 - HEADER;

#[inline]
pub fn tags(mlx5: &mut Option<Box<Mlx5>>) -> Result<&mut Tags> {
    let tags = mlx5.as_deref_mut().and_then(|mlx5| mlx5.tags.as_mut());
    tags.ok_or_else(|| Error::unsupported("tag matching on this port"))
}

fn within(length: usize, limit: usize, what: &str) -> Result<()> {
    if length <= limit {
        return Ok(());
    }
    Err(Error::new(
        Status::INVALID,
        format!("{what} has at most {limit} bytes, not {length}"),
    ))
}

fn only(pieces: &[TagPiece]) -> Result<&TagPiece> {
    match pieces {
        [piece] => Ok(piece),
        _ => Err(Error::new(
            Status::INVALID,
            "the NIC takes a buffer of one piece",
        )),
    }
}

impl Links {
    /// Fails for a connection whose peer would not understand the header.
    fn check_tagged(&self, slot: usize) -> Result<()> {
        match self.links.get(slot).map(|link| &link.wire) {
            Some(Wire::Matched(pairs)) if pairs.receiver.is_some() => Ok(()),
            _ => Err(Error::unsupported(
                "a tagged message to a port that matches no tags",
            )),
        }
    }

    pub fn send_tagged(
        &mut self,
        slot: usize,
        (header, immediate): (TagHeader, Option<u32>),
        (length, fill): (usize, impl FnOnce(&mut [u8])),
        token: Token,
    ) -> Result<Outcome> {
        self.check_tagged(slot)?;
        within(length, MAX_MESSAGE, "an eager message")?;
        let frame = Frame::Tagged(header, immediate);
        Ok(self.queue_message(slot, frame, length, fill, false, token))
    }

    /// The piece for the NIC, its remote key, and whether the CPU can read it.
    fn piece(&self, piece: &TagPiece, limit: usize) -> Result<(ibv_sge, u32, bool)> {
        within(piece.length as usize, limit, "this buffer")?;
        let (entry, ordinary) =
            self.registrations
                .local(piece.registration, piece.base as u64, piece.length as u32)?;
        Ok((
            entry,
            self.registrations.remote_key(piece.registration),
            ordinary,
        ))
    }

    /// # Safety
    /// As for `TagOffload::send_rendezvous`.
    pub unsafe fn send_rts(
        &mut self,
        slot: usize,
        (tag, token): (u64, Token),
        header: &[u8],
        payload: &TagPiece,
    ) -> Result<Outcome> {
        within(header.len(), MAX_HEADER, "a rendezvous header")?;
        let (entry, rkey, _) = self.piece(payload, self.max_transfer())?;
        let state = tags(&mut self.mlx5)?;
        if state.rendezvous.len() >= MAX_RENDEZVOUS {
            return Ok(Outcome::Busy);
        }
        // Numbers come round only after billions, so a late answer finds no other rendezvous.
        let mut number = state.last_rendezvous % (REQUEST - 1) + 1;
        while state.rendezvous.contains_key(&number) {
            number = number % (REQUEST - 1) + 1;
        }
        let source = RendezvousHeader {
            address: entry.addr.into(),
            rkey: rkey.into(),
            length: entry.length.into(),
        };
        let fill = |room: &mut [u8]| {
            let (first, rest) = room.split_at_mut(size_of_val(&source));
            first.copy_from_slice(source.as_bytes());
            rest.copy_from_slice(header);
        };
        let start = (TagHeader::new(IBV_TMH_RNDV, number, tag), None);
        if self.send_tagged(
            slot,
            start,
            (size_of_val(&source) + header.len(), fill),
            Token::NONE,
        )? == Outcome::Busy
        {
            return Ok(Outcome::Busy);
        }
        let state = tags(&mut self.mlx5)?;
        state.last_rendezvous = number;
        state.rendezvous.insert(number, (token, slot));
        Ok(Outcome::Pending)
    }

    /// # Safety
    /// As for `TagOffload::post`.
    pub unsafe fn list(
        &mut self,
        receive: Token,
        filter: (u64, u64),
        pieces: &[TagPiece],
    ) -> Result<Outcome> {
        let piece = only(pieces)?;
        let (entry, _, ordinary) = self.piece(piece, self.max_transfer())?;
        if !ordinary {
            return Err(Error::unsupported(
                "matching into memory where the CPU could not read a header",
            ));
        }
        let state = tags(&mut self.mlx5)?;
        // SAFETY: the caller's promise.
        let outcome = unsafe { state.list.post(receive, filter, piece.base as u64, entry) }?;
        state.counters.additions += u64::from(outcome == Outcome::Pending);
        Ok(outcome)
    }

    pub fn tags(&mut self) -> Result<&mut Tags> {
        tags(&mut self.mlx5)
    }

    pub fn tag_info(&self) -> Option<TagInfo> {
        let tags = self.mlx5.as_ref()?.tags.as_ref()?;
        Some(TagInfo {
            max_receives: tags.list.capacity() as u64,
            max_pieces: 1,
            min_receive: MAX_REQUEST as u64,
            max_short: (MAX_INLINE - HEADER) as u64,
            max_eager: MAX_MESSAGE as u64,
            max_fragment: tags.stride_size as u64,
            max_rendezvous: self.max_transfer() as u64,
            max_header: MAX_HEADER as u64,
            max_request: MAX_REQUEST as u64,
            max_pending_rendezvous: MAX_RENDEZVOUS as u64,
            max_held: MAX_HELD as u64,
            ..TagInfo::EMPTY
        })
    }

    /// # Safety
    /// As for `TagOffload::send_zero_copy`.
    pub unsafe fn send_zero_copy(
        &mut self,
        slot: usize,
        send: &TagSend,
        pieces: &[TagPiece],
    ) -> Result<Outcome> {
        self.check_tagged(slot)?;
        let (entry, ..) = self.piece(only(pieces)?, MAX_MESSAGE)?;
        if !self.admits(slot, true) {
            return Ok(Outcome::Busy);
        }
        let (header, immediate) = TagHeader::eager(send.tag, send.immediate);
        self.links[slot].credits.available -= 1;
        self.links[slot].busy = true;
        self.batch.precede(header.as_bytes());
        let opcode = immediate.map_or(IBV_WR_SEND, |_| IBV_WR_SEND_WITH_IMM);
        self.push(
            opcode,
            entry,
            IBV_SEND_SIGNALED,
            Work::Message(send.token, None),
        )
        .imm_data = immediate.unwrap_or(0);
        self.counters.add(Count::Messages, 1);
        self.flush();
        Ok(Outcome::Pending)
    }

    pub fn send_request(&mut self, slot: usize, send: &TagSend, header: &[u8]) -> Result<Outcome> {
        within(header.len(), MAX_REQUEST, "a request")?;
        let fill = |room: &mut [u8]| room.copy_from_slice(header);
        let start = (TagHeader::new(IBV_TMH_EAGER, REQUEST, send.tag), None);
        self.send_tagged(slot, start, (header.len(), fill), send.token)
    }

    pub fn cancel_rendezvous(&mut self, token: Token) {
        if let Ok(state) = tags(&mut self.mlx5)
            && let Some((&number, _)) = state
                .rendezvous
                .iter()
                .find(|(_, pending)| pending.0 == token)
        {
            state.rendezvous.remove(&number);
            self.owed.push((
                token,
                Error::new(Status::CANCELLED, "the rendezvous was cancelled"),
            ));
        }
    }

    pub fn tag_counters(&self) -> TagCounters {
        let tags = self.mlx5.as_ref().and_then(|mlx5| mlx5.tags.as_ref());
        tags.map_or(TagCounters::EMPTY, |tags| tags.counters)
    }
}
