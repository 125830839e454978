//! The five kinds of tagged message: how each is sent, and what must come of it.

use std::cell::Cell;
use std::ffi::c_void;

use memlane_plugin_api::abi::*;

use super::device::{Receive, Tags};
use crate::plugin::check::case::{Checked, Stop, broken, pattern, require, same_bytes};
use crate::plugin::check::events::record;
use crate::plugin::check::loaded::{call, succeeded};
use crate::plugin::check::tag_events::{Seen, Way};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Short,
    Packed,
    ZeroCopy,
    Rendezvous,
    Request,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::Short,
        Self::Packed,
        Self::ZeroCopy,
        Self::Rendezvous,
        Self::Request,
    ];

    pub fn is_eager(self) -> bool {
        !matches!(self, Self::Rendezvous | Self::Request)
    }

    /// The longest payload, or a request's longest header, that the cases try.
    pub fn longest(self, info: &TagInfo) -> usize {
        let limit = match self {
            Self::Short => info.max_short,
            Self::Packed | Self::ZeroCopy => info.max_eager,
            Self::Rendezvous => info.max_rendezvous,
            Self::Request => info.max_request,
        };
        limit.min(1 << 20) as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub kind: Kind,
    pub tag: u64,
    pub immediate: Option<u64>,
    pub length: usize,
}

impl Message {
    pub fn payload(&self) -> Vec<u8> {
        pattern((self.tag % 1_000_003) as usize + self.length, self.length)
    }

    /// That of a rendezvous.
    pub fn header(&self, info: &TagInfo) -> Vec<u8> {
        let longest = info.max_header.min(4096) as usize;
        pattern(
            self.length + 1,
            [longest, MIN_TAG_HEADER, 0][self.length % 3],
        )
    }
}

struct Packing<'a> {
    payload: &'a [u8],
    calls: Cell<usize>,
}

unsafe extern "C" fn pack(context: *mut c_void, room: *mut u8) {
    // SAFETY: the plugin passes back the context of this very send, and room for its payload.
    unsafe {
        let packing = &*context.cast::<Packing<'_>>();
        packing.calls.set(packing.calls.get() + 1);
        if !packing.payload.is_empty() {
            room.copy_from_nonoverlapping(packing.payload.as_ptr(), packing.payload.len());
        }
    }
}

/// `length` cut into up to `count` unequal parts, none of them empty.
pub fn cut(length: usize, count: u64) -> Vec<usize> {
    let mut parts = match count {
        1 => vec![length],
        2 => vec![length / 3, length - length / 3],
        _ => vec![
            length.min(1),
            length / 3,
            length - length.min(1) - length / 3,
        ],
    };
    parts.retain(|&part| part > 0);
    parts
}

impl Tags<'_> {
    /// A message of a middling length, with immediate data if it can carry that.
    pub fn message(&self, kind: Kind, tag: u64) -> Message {
        let (immediate, length) = (
            kind.is_eager().then_some(!tag),
            kind.longest(&self.info).min(3000),
        );
        Message {
            kind,
            tag,
            immediate,
            length,
        }
    }

    /// The registered payload that a message needs.
    pub fn pieces_for(&self, message: &Message) -> Checked<Vec<TagPiece>> {
        let lengths = match message.kind {
            Kind::ZeroCopy => cut(message.length, self.info.max_pieces),
            Kind::Rendezvous => vec![message.length],
            _ => Vec::new(),
        };
        let mut payload = message.payload();
        let piece = |length| self.piece(payload.drain(..length).as_slice());
        lengths.into_iter().map(piece).collect()
    }

    /// One call, with borrowed bytes that are overwritten as soon as it returns.
    pub fn try_send(
        &mut self,
        link: usize,
        message: &Message,
        pieces: &[TagPiece],
    ) -> Checked<(u64, Status)> {
        let (table, payload) = (self.table, message.payload());
        let packing = Packing {
            payload: &payload,
            calls: Cell::new(0),
        };
        let (entry, mut data) = match message.kind {
            Kind::Short => (table.send_short, payload.clone()),
            Kind::Packed => (table.send_packed, Vec::new()),
            Kind::ZeroCopy => (table.send_zero_copy, Vec::new()),
            Kind::Rendezvous => (table.send_rendezvous, message.header(&self.info)),
            Kind::Request => (table.send_request, payload.clone()),
        };
        let mut params = TagSendParams {
            flags: message.immediate.map_or(0, |_| TAG_IMMEDIATE),
            tag: message.tag,
            immediate: message.immediate.unwrap_or(0),
            data: data.as_ptr(),
            length: data.len() as u64,
            pieces: pieces.as_ptr(),
            piece_count: pieces.len() as u64,
            ..TagSendParams::EMPTY
        };
        if message.kind == Kind::Packed {
            (params.pack, params.length) = (Some(pack as _), message.length as u64);
            params.pack_context = (&raw const packing).cast_mut().cast();
        }
        let started = self.lane.start(|lane, token| {
            call!(
                entry,
                lane.raw,
                lane.connection(link),
                &TagSendParams { token, ..params }
            )
        });
        data.fill(0xdd);
        std::hint::black_box(data);
        require!(
            packing.calls.get() <= 1,
            "one send called `pack` {} times",
            packing.calls.get()
        );
        Ok(started)
    }

    /// Tries until the message is accepted, and returns its token.
    pub fn send_from(
        &mut self,
        link: usize,
        message: &Message,
        pieces: &[TagPiece],
    ) -> Checked<u64> {
        let (patience, start) = (self.lane.stage.patience, std::time::Instant::now());
        loop {
            match self.try_send(link, message, pieces)? {
                (token, Status::PENDING) => return Ok(token),
                (_, Status::BUSY) => {
                    require!(
                        start.elapsed() < patience,
                        "a tagged send stayed `BUSY` for {patience:?}"
                    );
                    self.lane.progress()?;
                    std::thread::yield_now();
                }
                (token, status) => {
                    succeeded("a tagged send", status)?;
                    require!(
                        message.kind != Kind::Rendezvous,
                        "`send_rendezvous` returned `OK`"
                    );
                    return Ok(token);
                }
            }
        }
    }

    pub fn send(&mut self, link: usize, message: &Message) -> Checked<u64> {
        let pieces = self.pieces_for(message)?;
        self.send_from(link, message, &pieces)
    }

    /// Waits for the status of a pending send.
    pub fn outcome(&mut self, token: u64) -> Checked<Status> {
        self.lane
            .until("a send to complete", || !record().pending.contains(&token))?;
        Ok(record()
            .completed
            .remove(&token)
            .map_or(Status::OK, |end| end.0))
    }

    /// Ends a rendezvous that the peer's device has not read.
    pub fn withdraw(&mut self, token: u64) -> Checked {
        require!(
            record().pending.contains(&token),
            "a rendezvous completed that no device had read"
        );
        call!(self.table.cancel_rendezvous, self.lane.raw, Token(token));
        let status = self.outcome(token)?;
        require!(
            status == Status::CANCELLED,
            "a cancelled rendezvous ended with status {}",
            status.0
        );
        Ok(())
    }

    /// The sender's side of one message, which the peer's device takes itself or not. The receiver
    /// has a barrier with it before and after.
    pub fn send_in_step(&mut self, message: &Message, is_placed: bool) -> Checked {
        self.lane.barrier()?;
        let token = self.send(0, message)?;
        if message.kind == Kind::Rendezvous && !is_placed {
            self.lane.barrier()?;
            return self.withdraw(token);
        }
        let status = self.outcome(token)?;
        require!(
            status == Status::OK,
            "{message:?} ended with status {}",
            status.0
        );
        self.lane.barrier()
    }

    /// Both sides call it. The message must take `receive`, or without one be unexpected.
    pub fn cross(
        &mut self,
        message: &Message,
        is_expected: bool,
        receive: Option<&Receive>,
    ) -> Checked {
        if self.is_sender() {
            return self.send_in_step(message, is_expected);
        }
        self.lane.barrier()?;
        match receive {
            Some(receive) => self.fills(receive, message),
            None => self.is_unexpected(0, message),
        }?;
        self.lane.barrier()
    }

    /// Both sides call it, and the message crosses into a receive of its own or as unexpected.
    pub fn pass(&mut self, message: &Message, is_expected: bool) -> Checked {
        let is_posted = is_expected && !self.is_sender();
        let receive = is_posted.then(|| {
            self.expect(
                message.tag,
                u64::MAX,
                message.length + message.length % 2 * 2000,
            )
        });
        self.cross(message, is_expected, receive.transpose()?.as_ref())
    }

    /// The receive must end with this message.
    pub fn fills(&mut self, receive: &Receive, message: &Message) -> Checked<Seen> {
        let has_ended = || record().tags.ended.contains_key(&receive.name.0);
        let is_missed = || {
            record()
                .tags
                .unexpected
                .iter()
                .any(|seen| seen.tag == message.tag)
        };
        self.lane
            .until("an expected message", || has_ended() || is_missed())?;
        require!(
            has_ended(),
            "{message:?} fits a live receive, but came as unexpected"
        );
        let failed = |(status, cause): (Status, String)| {
            broken(format!("a receive ended with status {}: {cause}", status.0))
        };
        let seen = self.end_of(receive)?.map_err(failed)?;
        let room: u64 = receive.pieces.iter().map(|piece| piece.length).sum();
        if message.kind == Kind::Request || message.length as u64 > room {
            self.is_left_to_host(&seen, 0, message)?;
            receive.holds(&[], self.room(0))?;
            return Ok(seen);
        }
        same_envelope(&seen, 0, message)?;
        let way = Way::Placed {
            length: message.length,
            rendezvous: message.kind == Kind::Rendezvous,
        };
        require!(seen.way == way, "{message:?} came as {:?}", seen.way);
        receive
            .holds(&message.payload(), message.length)
            .map(|()| seen)
    }

    /// The next unexpected message on the link must be this one.
    pub fn is_unexpected(&mut self, link: usize, message: &Message) -> Checked<Seen> {
        let place = || {
            record()
                .tags
                .unexpected
                .iter()
                .position(|seen| seen.link == link)
        };
        let is_taken = || {
            record()
                .tags
                .ended
                .values()
                .flatten()
                .any(|seen| seen.tag == message.tag)
        };
        self.lane
            .until("an unexpected message", || place().is_some() || is_taken())?;
        let Some(seen) = place().and_then(|place| record().tags.unexpected.remove(place)) else {
            return Err(broken(format!(
                "{message:?} took a receive that it must not"
            )));
        };
        if !message.kind.is_eager() {
            return self.is_left_to_host(&seen, link, message).map(|()| seen);
        }
        same_envelope(&seen, link, message)?;
        let Way::Fragments(lengths) = &seen.way else {
            return Err(broken(format!("{message:?} came as {:?}", seen.way)));
        };
        let is_allowed = match self.info.max_fragment as usize {
            0 => lengths.len() == 1,
            longest => lengths.iter().all(|&length| length <= longest),
        };
        require!(
            is_allowed,
            "`max_fragment` does not allow fragments of {lengths:?} bytes"
        );
        same_bytes(&seen.data, &message.payload(), "an unexpected message").map(|()| seen)
    }

    /// The host must have got the header, and be able to fetch the payload of a rendezvous.
    fn is_left_to_host(&mut self, seen: &Seen, link: usize, message: &Message) -> Checked {
        same_envelope(seen, link, message)?;
        let (address, key) = match (&seen.way, message.kind) {
            (Way::Requested, Kind::Request) => {
                return same_bytes(&seen.data, &message.payload(), "a request's header");
            }
            (
                Way::Rts {
                    address,
                    length,
                    key,
                },
                Kind::Rendezvous,
            ) if *length == message.length as u64 => (*address, key),
            (way, _) => return Err(broken(format!("{message:?} came as {way:?}"))),
        };
        same_bytes(
            &seen.data,
            &message.header(&self.info),
            "the header of a rendezvous",
        )?;
        let length = match self.lane.info.max_transfer {
            0 => message.length,
            longest => message.length.min(longest as usize),
        };
        let room = self.receive(0, 0, &[length])?;
        let (status, _, cause) = self.lane.finish(|lane, token| {
            let params = TransferParams {
                local: room.pieces[0].base,
                local_registration: room.pieces[0].registration,
                length: length as u64,
                remote: address,
                key: key.as_ptr(),
                key_length: key.len() as u64,
                token,
                ..TransferParams::EMPTY
            };
            call!(lane.table.get, lane.raw, lane.connection(link), &params)
        })?;
        require!(
            status == Status::OK,
            "`get` with the key of a rendezvous ended with status {}: {cause}",
            status.0
        );
        room.holds(&message.payload()[..length], length)
    }
}

fn same_envelope(seen: &Seen, link: usize, message: &Message) -> Checked {
    if (seen.link, seen.tag, seen.immediate) == (link, message.tag, message.immediate) {
        return Ok(());
    }
    let Seen {
        link: found,
        tag,
        immediate,
        ..
    } = seen;
    Err(Stop::Broken(
        Some("tagged messages arrive in order, each with its connection, tag and immediate data"),
        format!(
            "{message:?} on link {link} came on link {found} with tag {tag} and immediate data {immediate:?}"
        ),
    ))
}
