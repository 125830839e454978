//! The [`TagOffload`] trait and its events. The contract of each method is on its entry in
//! [`TagOffloadTable`], and that of each event in [`EventTable`].

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use super::host::c_text;
use super::transport::{Events, Outcome, Transport};
use crate::abi::*;
use crate::{Error, Result};

/// What all tagged sends have.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagSend {
    /// What receives match.
    pub tag: u64,
    /// Only eager sends carry it.
    pub immediate: Option<u64>,
    /// Names the completion.
    pub token: Token,
}

/// A receive for the list.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagReceive<'a> {
    /// Names it in events.
    pub receive: Token,
    /// A message fits if its tag, and `mask`, equals this.
    pub tag: u64,
    /// The bits that are compared.
    pub mask: u64,
    /// The buffer.
    pub pieces: &'a [TagPiece],
}

/// The host's callback that writes the payload of [`TagOffload::send_packed`].
pub struct Packer<'a> {
    pack: unsafe extern "C" fn(context: *mut c_void, room: *mut u8),
    context: *mut c_void,
    length: usize,
    call: PhantomData<&'a mut ()>,
}

impl Packer<'_> {
    /// # Safety
    /// The parameters are those of the running `send_packed`, which the result does not outlive.
    pub(super) unsafe fn new(params: &TagSendParams) -> Option<Self> {
        Some(Self {
            pack: params.pack?,
            context: params.pack_context,
            length: params.length as usize,
            call: PhantomData,
        })
    }

    /// The length of the payload.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Writes the payload to the start of `room`.
    ///
    /// # Panics
    /// If `room` is shorter than the payload.
    pub fn pack(self, room: &mut [u8]) {
        // SAFETY: `new` was promised a live callback, which writes `length` bytes.
        unsafe { (self.pack)(self.context, room[..self.length].as_mut_ptr()) }
    }
}

/// Whether the host may keep the bytes of an unexpected message after its event.
#[derive(Clone, Copy, Debug)]
pub struct Loan(u64);

impl Loan {
    /// It may not.
    pub const NONE: Self = Self(0);

    /// It may, under `descriptor`, which is not zero.
    ///
    /// # Safety
    /// If the event that is given this returns true, its bytes stay where they are, unchanged,
    /// until [`TagOffload::release`] of `descriptor` or the end of the transport.
    pub unsafe fn new(descriptor: u64) -> Self {
        Self(descriptor)
    }
}

/// The message that filled a posted receive.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagReceived {
    /// The connection that it came on.
    pub cookie: Cookie,
    /// The sender's whole tag.
    pub tag: u64,
    /// The sender's immediate data.
    pub immediate: Option<u64>,
    /// The bytes that are now in the buffer.
    pub length: usize,
    /// It came from `send_rendezvous`.
    pub rendezvous: bool,
}

impl TagReceived {
    /// An eager message without immediate data.
    pub const fn new(cookie: Cookie, tag: u64, length: usize) -> Self {
        Self {
            cookie,
            tag,
            immediate: None,
            length,
            rendezvous: false,
        }
    }
}

/// An unexpected eager message, or a fragment of one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagFragment<'a> {
    /// The connection that it came on.
    pub cookie: Cookie,
    /// The sender's whole tag, on every fragment.
    pub tag: u64,
    /// The sender's immediate data, on the last fragment only.
    pub immediate: Option<u64>,
    /// It starts its message.
    pub first: bool,
    /// More fragments follow.
    pub more: bool,
    /// Its bytes.
    pub data: &'a [u8],
}

impl<'a> TagFragment<'a> {
    /// A whole message without immediate data.
    pub const fn new(cookie: Cookie, tag: u64, data: &'a [u8]) -> Self {
        Self {
            cookie,
            tag,
            immediate: None,
            first: true,
            more: false,
            data,
        }
    }
}

/// Where the payload of a `send_rendezvous` lies.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagRemote<'a> {
    /// Its address in the peer's process.
    pub address: u64,
    /// Its length.
    pub length: u64,
    /// A key with which `get` reads it.
    pub key: &'a [u8],
}

impl<'a> TagRemote<'a> {
    /// `length` bytes at `address`, under `key`.
    pub const fn new(address: u64, length: u64, key: &'a [u8]) -> Self {
        Self {
            address,
            length,
            key,
        }
    }
}

/// A rendezvous that is left to the host.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagRendezvous<'a> {
    /// The connection that it came on.
    pub cookie: Cookie,
    /// The sender's whole tag.
    pub tag: u64,
    /// The sender's header.
    pub header: &'a [u8],
    /// `None` if it came from `send_request`.
    pub remote: Option<TagRemote<'a>>,
}

impl<'a> TagRendezvous<'a> {
    /// One that came from `send_rendezvous` if it has `remote`, and else from `send_request`.
    pub const fn new(
        cookie: Cookie,
        tag: u64,
        header: &'a [u8],
        remote: Option<TagRemote<'a>>,
    ) -> Self {
        Self {
            cookie,
            tag,
            header,
            remote,
        }
    }
}

fn flag(flag: u64, is_set: bool) -> u64 {
    if is_set { flag } else { 0 }
}

/// A host that lacks these events has posted nothing and invited no tagged message, so they are
/// dropped.
impl Events<'_> {
    /// A message has taken a receive off the list.
    pub fn tag_consumed(&mut self, receive: Token) {
        let (table, context) = self.known();
        if let Some(consumed) = table.tag_consumed {
            // SAFETY: the entry and its context belong to the running `progress`.
            unsafe { consumed(context, receive) }
        }
    }

    /// A receive has ended: filled, cancelled or failed.
    pub fn tag_completed(
        &mut self,
        receive: Token,
        result: std::result::Result<TagReceived, &Error>,
    ) {
        let (status, message, cause) = match result {
            Ok(received) => {
                let message = TagMessage {
                    flags: flag(TAG_IMMEDIATE, received.immediate.is_some())
                        | flag(TAG_RENDEZVOUS, received.rendezvous),
                    cookie: received.cookie,
                    tag: received.tag,
                    immediate: received.immediate.unwrap_or(0),
                    length: received.length as u64,
                    ..TagMessage::EMPTY
                };
                (Status::OK, message, None)
            }
            Err(error) => (
                error.status(),
                TagMessage::EMPTY,
                Some(c_text(error.message())),
            ),
        };
        let cause = cause.as_ref().map_or(ptr::null(), |cause| cause.as_ptr());
        let (table, context) = self.known();
        if let Some(completed) = table.tag_completed {
            // SAFETY: as in `tag_consumed`; the message and the cause outlive the call.
            unsafe { completed(context, receive, status, &message, cause) }
        }
    }

    /// An eager message, or a fragment of one, has found no receive. `note` is zero at the first
    /// fragment, and then what the host left in it. Returns whether the host keeps the loan.
    pub fn tag_eager(&mut self, fragment: &TagFragment<'_>, note: &mut u64, loan: Loan) -> bool {
        let message = TagMessage {
            flags: flag(TAG_IMMEDIATE, fragment.immediate.is_some())
                | flag(TAG_FIRST, fragment.first)
                | flag(TAG_MORE, fragment.more),
            cookie: fragment.cookie,
            tag: fragment.tag,
            immediate: fragment.immediate.unwrap_or(0),
            data: fragment.data.as_ptr(),
            length: fragment.data.len() as u64,
            descriptor: loan.0,
            ..TagMessage::EMPTY
        };
        let (table, context) = self.known();
        // SAFETY: as in `tag_consumed`; the bytes outlive the call, and a loan vouches for more.
        (table.tag_eager).is_some_and(|eager| unsafe { eager(context, &message, note) } != 0)
    }

    /// A rendezvous is left to the host. It ends `receive`, or is unexpected if that is
    /// [`Token::NONE`]. Returns whether the host keeps the loan of the header.
    pub fn tag_rendezvous(
        &mut self,
        receive: Token,
        rendezvous: &TagRendezvous<'_>,
        loan: Loan,
    ) -> bool {
        let mut message = TagMessage {
            cookie: rendezvous.cookie,
            tag: rendezvous.tag,
            data: rendezvous.header.as_ptr(),
            length: rendezvous.header.len() as u64,
            descriptor: loan.0,
            ..TagMessage::EMPTY
        };
        if let Some(remote) = rendezvous.remote {
            message.flags = TAG_RENDEZVOUS;
            (message.remote, message.remote_length) = (remote.address, remote.length);
            (message.key, message.key_length) = (remote.key.as_ptr(), remote.key.len() as u64);
        }
        let (table, context) = self.known();
        // SAFETY: as in `tag_eager`.
        (table.tag_rendezvous)
            .is_some_and(|event| unsafe { event(context, receive, &message) } != 0)
    }
}

/// A transport whose devices can match tags.
pub trait TagOffload: Transport {
    /// See [`TagOffloadTable::info`].
    fn tag_info(&self) -> Result<TagInfo>;

    /// See [`TagOffloadTable::send_short`].
    fn send_short(
        &mut self,
        connection: Connection,
        send: &TagSend,
        payload: &[u8],
    ) -> Result<Outcome>;

    /// See [`TagOffloadTable::send_packed`].
    fn send_packed(
        &mut self,
        connection: Connection,
        send: &TagSend,
        packer: Packer<'_>,
    ) -> Result<Outcome>;

    /// See [`TagOffloadTable::send_zero_copy`].
    ///
    /// # Safety
    /// The pieces stay readable until the completion or the end of the transport.
    unsafe fn send_zero_copy(
        &mut self,
        connection: Connection,
        send: &TagSend,
        pieces: &[TagPiece],
    ) -> Result<Outcome>;

    /// See [`TagOffloadTable::send_rendezvous`].
    ///
    /// # Safety
    /// The payload stays readable while it is registered.
    unsafe fn send_rendezvous(
        &mut self,
        connection: Connection,
        send: &TagSend,
        header: &[u8],
        payload: &TagPiece,
    ) -> Result<Outcome>;

    /// See [`TagOffloadTable::send_request`].
    fn send_request(
        &mut self,
        connection: Connection,
        send: &TagSend,
        header: &[u8],
    ) -> Result<Outcome>;

    /// See [`TagOffloadTable::cancel_rendezvous`].
    fn cancel_rendezvous(&mut self, token: Token);

    /// See [`TagOffloadTable::post`].
    ///
    /// # Safety
    /// The pieces stay writable until the receive or the transport ends.
    unsafe fn post(&mut self, receive: &TagReceive<'_>) -> Result<Outcome>;

    /// See [`TagOffloadTable::cancel`].
    fn cancel(&mut self, receive: Token, force: bool) -> Result<()>;

    /// See [`TagOffloadTable::sync`].
    fn sync(&mut self) -> Result<()>;

    /// See [`TagOffloadTable::release`].
    fn release(&mut self, descriptor: u64);

    /// See [`TagOffloadTable::counters`].
    fn tag_counters(&self) -> TagCounters;
}
