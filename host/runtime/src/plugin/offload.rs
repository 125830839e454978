//! A safe face for the tag-offload table of an opened device, and for its events.

use std::ffi::{c_char, c_void};

use memlane_plugin_api::abi::*;
use memlane_plugin_api::{Outcome, TagFragment, TagReceived, TagRemote, TagRendezvous};

use smallvec::SmallVec;

use super::transport::{Events, Sink, Transport, error};
use super::{not_offered, required};
use crate::{Error, ErrorKind, Result};

/// Takes the tag-offload events of [`Transport::progress`]. The runtime keeps no descriptor.
pub trait TagEvents {
    fn tag_consumed(&mut self, receive: Token);
    fn tag_completed(&mut self, receive: Token, result: Result<TagReceived>);
    fn tag_eager(&mut self, fragment: &TagFragment<'_>);
    fn tag_rendezvous(&mut self, receive: Token, rendezvous: &TagRendezvous<'_>);
}

/// What a tagged send carries.
pub enum Payload<'a> {
    Short(&'a [u8]),
    Packed(&'a [u8]),
    ZeroCopy(TagPiece),
    Rendezvous(TagPiece, &'a [u8]),
    Request(&'a [u8]),
}

unsafe extern "C" fn pack(context: *mut c_void, room: *mut u8) {
    // SAFETY: the plugin passes back the context, which is the payload, and room for that.
    unsafe {
        let payload = *context.cast::<&[u8]>();
        room.copy_from_nonoverlapping(payload.as_ptr(), payload.len());
    }
}

impl Transport {
    fn tags(&self) -> Result<(&TagOffloadTable, *mut c_void)> {
        let table = self
            .tag_table
            .as_deref()
            .ok_or_else(|| not_offered("tag offload"))?;
        Ok((table, self.raw()?))
    }

    /// `None` if the plugin has no such table, and otherwise the limits or why it is off.
    pub fn tag_info(&mut self) -> Option<Result<TagInfo>> {
        let ((table, raw), mut info) = (self.tags().ok()?, TagInfo::EMPTY);
        // SAFETY: the handle is open, and the output is writable.
        let status = unsafe { required(table.info)(raw, &mut info) };
        let is_sound = info.max_header >= MIN_TAG_HEADER as u64
            && info.max_request >= MIN_TAG_REQUEST as u64
            && (info.max_request..=1 << 20).contains(&info.min_receive)
            && info.max_rendezvous >= info.min_receive.max(info.max_eager);
        let unsound = || {
            Error::new(
                ErrorKind::Plugin,
                "its limits break the table's rules; `memlane plugin check` says which",
            )
        };
        Some(
            self.instance
                .check(status)
                .and_then(|()| is_sound.then_some(info).ok_or_else(unsound)),
        )
    }

    /// # Safety
    /// The device matches tags, the payload is within its limits, and a piece stays valid and
    /// registered until the completion.
    pub unsafe fn send_tagged(
        &mut self,
        connection: Connection,
        (tag, immediate): (u64, Option<u64>),
        payload: &Payload<'_>,
        token: Token,
    ) -> Result<Outcome> {
        let (table, raw) = self.tags()?;
        let (entry, data, piece) = match payload {
            Payload::Short(data) => (table.send_short, *data, None),
            Payload::Packed(_) => (table.send_packed, &[][..], None),
            Payload::ZeroCopy(piece) => (table.send_zero_copy, &[][..], Some(piece)),
            Payload::Rendezvous(piece, header) => (table.send_rendezvous, *header, Some(piece)),
            Payload::Request(header) => (table.send_request, *header, None),
        };
        let mut params = TagSendParams {
            flags: immediate.map_or(0, |_| TAG_IMMEDIATE),
            tag,
            immediate: immediate.unwrap_or(0),
            token,
            ..TagSendParams::EMPTY
        };
        if !data.is_empty() {
            (params.data, params.length) = (data.as_ptr(), data.len() as u64);
        }
        if let Some(piece) = piece {
            (params.pieces, params.piece_count) = (piece, 1);
        }
        if let Payload::Packed(bytes) = payload {
            (params.pack, params.length) = (Some(pack as _), bytes.len() as u64);
            params.pack_context = std::ptr::from_ref::<&[u8]>(bytes).cast_mut().cast();
        }
        // SAFETY: the handle is open, what is borrowed outlives the call, and the caller vouches
        // for the rest.
        self.outcome(unsafe { required(entry)(raw, connection, &params) })
    }

    pub fn cancel_rendezvous(&mut self, token: Token) {
        if let Ok((table, raw)) = self.tags() {
            // SAFETY: the handle is open, and any token is allowed.
            unsafe { required(table.cancel_rendezvous)(raw, token) }
        }
    }

    /// # Safety
    /// The piece is within the device's limits, and stays valid and registered until the receive
    /// ends.
    pub unsafe fn post_tagged(
        &mut self,
        receive: Token,
        tag: u64,
        mask: u64,
        piece: &TagPiece,
    ) -> Result<Outcome> {
        let (table, raw) = self.tags()?;
        let params = TagReceiveParams {
            receive,
            tag: tag & mask,
            mask,
            pieces: piece,
            piece_count: 1,
            ..TagReceiveParams::EMPTY
        };
        // SAFETY: the handle is open, and the caller vouches for the piece.
        self.outcome(unsafe { required(table.post)(raw, &params) })
    }

    /// A receive that has ended already is no error.
    ///
    /// # Safety
    /// With `force`, no message can take the receive any more.
    pub unsafe fn cancel_tagged(&mut self, receive: Token, force: bool) -> Result<()> {
        let (table, raw) = self.tags()?;
        let flags = if force { TAG_CANCEL_FORCE } else { 0 };
        // SAFETY: the handle is open, and the caller vouches for the force.
        let status = unsafe { required(table.cancel)(raw, receive, flags) };
        self.instance
            .check(status)
            .or_else(|error| (status == Status::NOT_FOUND).then_some(()).ok_or(error))
    }

    /// # Safety
    /// Every receive that an unexpected message was given to has been cancelled.
    pub unsafe fn sync_tags(&mut self) -> Result<()> {
        let (table, raw) = self.tags()?;
        // SAFETY: the handle is open, and the caller vouches for what goes live.
        self.instance.check(unsafe { required(table.sync)(raw) })
    }

    pub fn tag_counters(&mut self) -> Result<TagCounters> {
        let ((table, raw), mut counters) = (self.tags()?, TagCounters::EMPTY);
        // SAFETY: the handle is open, and the output is writable.
        let status = unsafe { required(table.counters)(raw, &mut counters) };
        self.instance.check(status).map(|()| counters)
    }
}

/// # Safety
/// `data` points to `length` bytes that stay unchanged during `'a`, unless there are none.
unsafe fn bytes<'a>(data: *const u8, length: u64) -> &'a [u8] {
    if length == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(data, length as usize) }
}

fn immediate(message: &TagMessage) -> Option<u64> {
    (message.flags & TAG_IMMEDIATE != 0).then_some(message.immediate)
}

impl<E: Events> Sink<E> {
    pub(super) unsafe extern "C" fn tag_consumed(context: *mut c_void, receive: Token) {
        // SAFETY: the plugin passes the context back.
        unsafe { Self::run(context, |events| events.tag_consumed(receive)) }
    }

    pub(super) unsafe extern "C" fn tag_completed(
        context: *mut c_void,
        receive: Token,
        status: Status,
        message: *const TagMessage,
        cause: *const c_char,
    ) {
        // SAFETY: the plugin passes the context back, and lends a message with `OK`, and otherwise
        // a C string or null.
        unsafe {
            Self::run(context, |events| {
                if status != Status::OK {
                    return events.tag_completed(receive, Err(error(status, cause)));
                }
                let message = TagMessage::read_known(message);
                let mut received =
                    TagReceived::new(message.cookie, message.tag, message.length as usize);
                received.immediate = immediate(&message);
                received.rendezvous = message.flags & TAG_RENDEZVOUS != 0;
                events.tag_completed(receive, Ok(received));
            })
        }
    }

    pub(super) unsafe extern "C" fn tag_eager(
        context: *mut c_void,
        message: *const TagMessage,
        _note: *mut u64,
    ) -> u32 {
        // SAFETY: the plugin passes the context back, and lends the message and its bytes.
        unsafe {
            let message = TagMessage::read_known(message);
            let data = bytes(message.data, message.length);
            let mut fragment = TagFragment::new(message.cookie, message.tag, data);
            fragment.immediate = immediate(&message);
            fragment.first = message.flags & TAG_FIRST != 0;
            fragment.more = message.flags & TAG_MORE != 0;
            Self::run(context, |events| events.tag_eager(&fragment));
        }
        0
    }

    pub(super) unsafe extern "C" fn tag_rendezvous(
        context: *mut c_void,
        receive: Token,
        message: *const TagMessage,
    ) -> u32 {
        // SAFETY: the plugin passes the context back, and lends the message, its header and its key.
        unsafe {
            let message = TagMessage::read_known(message);
            // Both may lie in the buffer of `receive`, which the event writes to.
            let header = SmallVec::<[u8; 128]>::from_slice(bytes(message.data, message.length));
            let key = SmallVec::<[u8; MAX_KEY]>::from_slice(bytes(message.key, message.key_length));
            let remote = (message.flags & TAG_RENDEZVOUS != 0)
                .then(|| TagRemote::new(message.remote, message.remote_length, &key));
            let rendezvous = TagRendezvous::new(message.cookie, message.tag, &header, remote);
            Self::run(context, |events| {
                events.tag_rendezvous(receive, &rendezvous)
            });
        }
        0
    }
}
