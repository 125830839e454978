//! The tag-offload table: a transport's device matches tagged messages against posted receives.

use std::ffi::c_void;

use super::{Connection, Cookie, Status, Token};

/// The smallest `max_header` that a device may have.
pub const MIN_TAG_HEADER: usize = 16;
/// The smallest `max_request` that a device may have.
pub const MIN_TAG_REQUEST: usize = 768;

/// Tag flag: `immediate` is set.
pub const TAG_IMMEDIATE: u64 = 1;
/// Tag flag: this fragment starts its message.
pub const TAG_FIRST: u64 = 2;
/// Tag flag: more fragments of this message follow.
pub const TAG_MORE: u64 = 4;
/// Tag flag: the message came from `send_rendezvous`.
pub const TAG_RENDEZVOUS: u64 = 8;

/// Cancel flag: forget the receive at once, with no further event.
pub const TAG_CANCEL_FORCE: u32 = 1;

/// A range of registered memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct TagPiece {
    /// The first byte.
    pub base: *mut u8,
    /// The number of bytes; never zero.
    pub length: u64,
    /// What `register_memory` returned for a region that holds it.
    pub registration: u64,
}

/// The limits of one device's tag matching. The host stays within them.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagInfo {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// How many receives the list holds; at least 2.
    pub max_receives: u64,
    /// The most pieces of a receive or of `send_zero_copy`; at least 1.
    pub max_pieces: u64,
    /// The shortest receive; at least `max_request`. A receive that ends with `tag_rendezvous`
    /// may have had this many of its first bytes overwritten.
    pub min_receive: u64,
    /// The longest payload of `send_short`.
    pub max_short: u64,
    /// The longest payload of `send_packed` and `send_zero_copy`; at least `max_short`.
    pub max_eager: u64,
    /// The longest fragment of an unexpected message. Zero if messages always come whole.
    pub max_fragment: u64,
    /// The longest payload of `send_rendezvous`, and the longest receive; at least `max_eager` and
    /// `min_receive`.
    pub max_rendezvous: u64,
    /// The longest header of `send_rendezvous`; at least `MIN_TAG_HEADER`.
    pub max_header: u64,
    /// The longest header of `send_request`; at least `MIN_TAG_REQUEST`.
    pub max_request: u64,
    /// How many of `send_rendezvous` may be pending at once, over all connections; at least 1.
    pub max_pending_rendezvous: u64,
    /// While the host holds fewer descriptors than this, each unexpected message offers one.
    pub max_held: u64,
}

/// What one device has done since it was opened.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagCounters {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Eager messages that were reported as received into a posted buffer.
    pub expected_eager: u64,
    /// Eager messages that were reported as unexpected. One in fragments counts once.
    pub unexpected_eager: u64,
    /// Messages of `send_rendezvous` and `send_request` that were reported as ending a receive.
    pub expected_rendezvous: u64,
    /// Those that were reported as unexpected.
    pub unexpected_rendezvous: u64,
    /// Calls of `post` that returned `PENDING`.
    pub additions: u64,
    /// Calls of `cancel` for a receive that was neither reported as consumed nor cancelled before.
    pub removals: u64,
    /// Calls of `sync` that covered a message which no earlier call had.
    pub syncs: u64,
}

/// A tagged send. Each entry says which fields it reads; the others are zero.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagSendParams {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// `TAG_IMMEDIATE`, on the three eager sends only.
    pub flags: u64,
    /// What receives match.
    pub tag: u64,
    /// Any value, zero included.
    pub immediate: u64,
    /// Names the completion.
    pub token: Token,
    /// A payload or a header, borrowed for the call. It may be null if `length` is zero.
    pub data: *const u8,
    /// The length of `data`, or of what `pack` writes.
    pub length: u64,
    /// Registered payload. The array is borrowed for the call, and the bytes until the completion.
    pub pieces: *const TagPiece,
    /// The number of pieces.
    pub piece_count: u64,
    /// Writes `length` bytes of payload to `room`. It makes no call on the transport.
    pub pack: Option<unsafe extern "C" fn(context: *mut c_void, room: *mut u8)>,
    /// The first argument of `pack`.
    pub pack_context: *mut c_void,
}

/// A receive for the list.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagReceiveParams {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Names the receive in events and in `cancel`; never zero.
    pub receive: Token,
    /// A message fits if its tag, and `mask`, equals this. Bits outside `mask` are clear.
    pub tag: u64,
    /// The bits that are compared.
    pub mask: u64,
    /// The buffer, registered with `ACCESS_LOCAL_WRITE`, and filled in this order. The array is
    /// borrowed for the call, and the bytes until the receive ends.
    pub pieces: *const TagPiece,
    /// The number of pieces.
    pub piece_count: u64,
}

/// A tagged message, or a fragment of one, as an event reports it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagMessage {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// `TAG_*` flags.
    pub flags: u64,
    /// The connection that it came on.
    pub cookie: Cookie,
    /// The sender's whole tag.
    pub tag: u64,
    /// The sender's immediate data.
    pub immediate: u64,
    /// The fragment of `tag_eager`, or the header of `tag_rendezvous`. It is borrowed for the call
    /// unless the host keeps `descriptor`.
    pub data: *const u8,
    /// The length of `data`. In `tag_completed`, the bytes that are now in the buffer.
    pub length: u64,
    /// If this is not zero, the host may keep `data` until it passes this to `release`.
    pub descriptor: u64,
    /// In `tag_rendezvous` with `TAG_RENDEZVOUS`: the payload's address in the peer's process.
    pub remote: u64,
    /// The payload's length.
    pub remote_length: u64,
    /// A key with which `get` reads the payload from the sender's device, borrowed for the call.
    pub key: *const u8,
    /// The key's length; at most `MAX_KEY`.
    pub key_length: u64,
}

/// Matches tags in a device. Its calls take a transport of the same plugin, under that table's
/// rules, and its events come in that transport's `progress`. The transport must offer `get`.
///
/// Tagged messages and those of `send` share a connection and its order. The host sends tagged
/// messages only to a peer whose device matches tags too. A message takes the oldest live receive
/// that it fits, from whichever connection it came. If there is none, it is unexpected.
///
/// An unexpected message may still be on its way to the host when the host posts the receive that
/// should have had it. So a receive starts dormant, and goes live at the first moment when `sync` has
/// covered every unexpected message that the device has taken. From then on it stays live.
///
/// The device carries out `post`, `cancel` and `sync` in the order of the calls, possibly later,
/// and in a bounded time whatever peers do. Every entry is required.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagOffloadTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// The limits of this device, or `UNSUPPORTED` with the reason why it matches no tags. After
    /// that the host makes no other call of this table on it.
    pub info: Option<unsafe extern "C" fn(transport: *mut c_void, info: *mut TagInfo) -> Status>,
    /// Sends `data`, which may be empty, as an eager message. Returns as `send` does.
    pub send_short: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    /// Sends what `pack` writes as an eager message. It calls `pack` within this call, and at
    /// most once. Returns as `send` does.
    pub send_packed: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    /// Sends `pieces` as an eager message. Returns as `send` does, but after `PENDING` the bytes
    /// stay valid and unchanged until the completion.
    pub send_zero_copy: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    /// Sends an RTS for one piece, registered with `ACCESS_REMOTE_READ`, with `data` as its header.
    /// `PENDING`: `token`, which is not zero and names no other pending rendezvous, completes
    /// when the peer's device has read the payload into a posted receive. If the peer's host gets
    /// the message instead, only `cancel_rendezvous` or the connection's end completes it. `BUSY`:
    /// nothing happened, as when `max_pending_rendezvous` are pending.
    pub send_rendezvous: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    /// Sends `data`, of at least one byte, as the header of a rendezvous that the two hosts carry
    /// out themselves. It is matched like any other message. Returns as `send` does.
    pub send_request: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    /// Stops waiting for a rendezvous, whose token then completes as `CANCELLED`. One that has
    /// ended already keeps its result. The peer can read the payload until it is deregistered.
    pub cancel_rendezvous: Option<unsafe extern "C" fn(transport: *mut c_void, token: Token)>,
    /// Adds a receive to the end of the list: `PENDING`, or `BUSY` until the device has caught up.
    /// `LIMIT` if `max_receives` have not ended, and `INVALID` if one of those has the same name.
    /// The host posts no buffer that is shorter than an eager message which could fit it: such a
    /// message fails the receive, and may fail its connection.
    pub post: Option<
        unsafe extern "C" fn(transport: *mut c_void, params: *const TagReceiveParams) -> Status,
    >,
    /// Takes a receive off the list: `OK`, never `BUSY`, or `NOT_FOUND` if it has ended. It
    /// completes as `CANCELLED`, unless a message consumes it first. With `TAG_CANCEL_FORCE` it
    /// ends at once, without an event. The host forces only a receive that no message can take
    /// before the device removes it, such as a dormant one before the next `sync`.
    pub cancel:
        Option<unsafe extern "C" fn(transport: *mut c_void, receive: Token, flags: u32) -> Status>,
    /// Covers the unexpected messages that were reported so far, each from its first fragment:
    /// the host has cancelled the receives that it gave them. Nothing else covers a message. The
    /// host calls this before the next `progress` once 256 are not covered. `OK`, never `BUSY`.
    pub sync: Option<unsafe extern "C" fn(transport: *mut c_void) -> Status>,
    /// Gives back a descriptor that the host kept. It outlasts its connection, and the transport's
    /// `close` frees those that are left.
    pub release: Option<unsafe extern "C" fn(transport: *mut c_void, descriptor: u64)>,
    /// Reads the counters.
    pub counters:
        Option<unsafe extern "C" fn(transport: *mut c_void, counters: *mut TagCounters) -> Status>,
}
