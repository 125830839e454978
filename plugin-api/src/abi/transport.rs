//! The Transport table: reliable, ordered connections between two workers.

use std::ffi::{c_char, c_void};

use super::{Name, Region, Status, TagMessage};

/// The plugin's name for a connection, valid until `disconnect`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Connection(pub u64);

/// The host's name for a connection, which events carry.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Cookie(pub u64);

/// The host's name for an operation. Tokens may repeat. Zero asks for no completion.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Token(pub u64);

impl Token {
    /// No completion is wanted.
    pub const NONE: Token = Token(0);
}

/// An atomic operation on an unsigned integer.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct AtomicOp(pub u32);

impl AtomicOp {
    /// Wrapping addition.
    pub const ADD: AtomicOp = AtomicOp(0);
    /// Bitwise and.
    pub const AND: AtomicOp = AtomicOp(1);
    /// Bitwise or.
    pub const OR: AtomicOp = AtomicOp(2);
    /// Bitwise exclusive or.
    pub const XOR: AtomicOp = AtomicOp(3);
    /// Replacement.
    pub const SWAP: AtomicOp = AtomicOp(4);
    /// Replacement if the old value equals `compare`.
    pub const COMPARE_SWAP: AtomicOp = AtomicOp(5);
}

/// The longest address that a transport may have.
pub const MAX_TRANSPORT_ADDRESS: usize = 1024;
/// The longest key that `register_memory` may return. Keys are opaque to the host, and those of
/// one transport may differ in length.
pub const MAX_KEY: usize = 64;
/// The smallest `max_message` that a transport may have.
pub const MIN_MESSAGE: usize = 2048;

/// Transport flag: put, get and atomics finish without the target making progress.
pub const TRANSPORT_ONE_SIDED: u64 = 1;
/// Transport flag: the local buffer of a put or get must be registered too.
pub const TRANSPORT_REGISTER_LOCAL: u64 = 2;
/// Transport flag: `register_memory` may accept regions that the CPU cannot touch.
pub const TRANSPORT_DEVICE_MEMORY: u64 = 4;
/// Transport flag: the two sides' CPUs copy everything, and share the work of a get. So a long one
/// between two allocations of this lane's Sharing table beats a copy from a mapping, a short one
/// loses to a message if both sides are busy, and a stream is best cut into short messages.
pub const TRANSPORT_SHARED_COPY: u64 = 8;
/// Transport flag: `put` travels like a message. Its bytes are in place before any later message of
/// the connection is delivered. It ends as a send does, once it is sure to arrive and its buffer is
/// free. The target drops what the key does not cover, or no longer covers, and tells nobody. This
/// excludes `TRANSPORT_ONE_SIDED` and `TRANSPORT_REGISTER_LOCAL`.
pub const TRANSPORT_STREAMED_PUT: u64 = 16;
/// Transport flag: `register_memory` takes `ACCESS_RENDEZVOUS`. Since ABI 1.1.
pub const TRANSPORT_RENDEZVOUS_HINT: u64 = 32;
/// Transport flag: `get` takes `TRANSFER_SINGLE_COPY`. Since ABI 1.1.
pub const TRANSPORT_SINGLE_COPY_HINT: u64 = 64;
/// Transport flag: where it reaches a peer, its `get` also takes the payload of messages whose
/// envelopes go by another lane, if it is faster than that lane's. Since ABI 1.1.
pub const TRANSPORT_PAYLOAD_RAIL: u64 = 128;
/// Transport flag: a put or get of device memory may call that GPU's driver, and so wait for its
/// streams. The host gives it none that a stream waits for. Since ABI 1.1.
pub const TRANSPORT_CALLS_DRIVER: u64 = 256;
/// Transport flag: `get` takes `TRANSFER_OPTIONAL`. Since ABI 1.1.
pub const TRANSPORT_OPTIONAL_HINT: u64 = 512;
/// Transport flag: a registration of host memory pins nothing, and always reaches the pages that are
/// mapped at the time. So the host need not watch what it keeps. Since ABI 1.1.
pub const TRANSPORT_FOLLOWS_MAPPINGS: u64 = 1024;
/// Transport flag: the host may keep a registration of host memory after its operation, and for a while
/// after the memory is unmapped. It lets no peer write by such a key. Since ABI 1.1.
pub const TRANSPORT_KEEP_REGISTERED: u64 = 2048;

/// Transfer flag: a hint that a device goes on with the bytes, so the CPUs should copy them only once.
/// Only under `TRANSPORT_SINGLE_COPY_HINT`. Since ABI 1.1.
pub const TRANSFER_SINGLE_COPY: u64 = 1;
/// Transfer flag: the host can also have the bytes sent as messages, and does so if the call fails with
/// `LIMIT`. Only under `TRANSPORT_OPTIONAL_HINT`. Since ABI 1.1.
pub const TRANSFER_OPTIONAL: u64 = 2;

/// Send flag: the message may wait for the next `progress`, to share its cost with others.
pub const SEND_DEFERRABLE: u32 = 1;

/// Progress flag: also look for new connections, dead peers and time-outs. It is set every few
/// milliseconds and after every sleep, so that other calls need no system call. A transport
/// without connections may get only such calls.
pub const PROGRESS_HOUSEKEEPING: u32 = 1;

/// Access flag: peers may read.
pub const ACCESS_REMOTE_READ: u32 = 1;
/// Access flag: peers may write.
pub const ACCESS_REMOTE_WRITE: u32 = 2;
/// Access flag: peers may use atomics.
pub const ACCESS_REMOTE_ATOMIC: u32 = 4;
/// Access flag: this side's gets may write to it.
pub const ACCESS_LOCAL_WRITE: u32 = 8;
/// Access flag: a hint that grants nothing. The range is the payload of one rendezvous send, which
/// a peer is about to get, and the registration ends with that send. So a transport can tell
/// whether its worker is sending while it receives. Only under `TRANSPORT_RENDEZVOUS_HINT`.
/// Since ABI 1.1.
pub const ACCESS_RENDEZVOUS: u32 = 16;

/// One piece of a message.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct IoVec {
    /// The first byte. Never null.
    pub base: *const u8,
    /// The number of bytes.
    pub length: usize,
}

/// The capabilities and costs of one opened device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransportInfo {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// `TRANSPORT_*` flags.
    pub flags: u64,
    /// The lane, as the manifest names it.
    pub lane: Name,
    /// The device, such as `mlx5_0:1`. May be empty.
    pub device: Name,
    /// The device's PCI address, such as `0000:3b:00.0`. May be empty.
    pub pci_address: Name,
    /// One-way time of a small message.
    pub latency_ns: u64,
    /// CPU time to send a small message.
    pub overhead_ns: u64,
    /// Bytes per second through `send`.
    pub bandwidth: u64,
    /// Bytes per second through `get` and `put`. Zero means the same as `bandwidth`.
    pub transfer_bandwidth: u64,
    /// The time to register and deregister a buffer.
    pub register_ns: u64,
    /// The longest message that `send` and `reserve` take; at least `MIN_MESSAGE`.
    pub max_message: u64,
    /// The longest put or get. Zero means 1 GiB, which the host never exceeds.
    pub max_transfer: u64,
    /// Bit `1 << op` is set for each `AtomicOp` that works on 32 bits.
    pub atomics32: u32,
    /// The same for 64 bits.
    pub atomics64: u32,
    /// What the user should know about this device, such as why a faster method is off.
    pub note: Name,
    /// The device's model, such as `MT4123`. May be empty. An emulator's starts with `Emulated`.
    pub model: Name,
}

/// A put or a get.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransferParams {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// The local buffer. It stays valid until the completion.
    pub local: *mut u8,
    /// Its registration, under `TRANSPORT_REGISTER_LOCAL`.
    pub local_registration: u64,
    /// The number of bytes; never zero.
    pub length: u64,
    /// The address in the peer's process.
    pub remote: u64,
    /// The key from the peer's `register_memory`. It comes from the peer, so check it.
    pub key: *const u8,
    /// The key's length.
    pub key_length: u64,
    /// Names the completion.
    pub token: Token,
    /// `TRANSFER_*` flags. Since ABI 1.1.
    pub flags: u64,
}

/// An atomic operation. Its completion carries the old value.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct AtomicParams {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// What to do.
    pub op: AtomicOp,
    /// 4 or 8 bytes.
    pub width: u32,
    /// The operand.
    pub operand: u64,
    /// What `COMPARE_SWAP` expects.
    pub compare: u64,
    /// The address in the peer's process, aligned to `width`.
    pub remote: u64,
    /// The key from the peer's `register_memory`.
    pub key: *const u8,
    /// The key's length.
    pub key_length: u64,
    /// Names the completion.
    pub token: Token,
}

/// The callbacks of `progress`. They run only inside it, one at a time, and the host makes no
/// call on the transport from inside one. The first four are never null. The others are set by
/// every host that uses the tag-offload table.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct EventTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// A peer that holds this transport's address has connected. It precedes the connection's
    /// other events, which carry the returned cookie.
    pub accepted:
        Option<unsafe extern "C" fn(context: *mut c_void, connection: Connection) -> Cookie>,
    /// One whole message, as it was sent. `data` is borrowed for the call.
    pub message: Option<
        unsafe extern "C" fn(context: *mut c_void, cookie: Cookie, data: *const u8, length: usize),
    >,
    /// An operation that returned `PENDING` has ended, and nothing touches its buffer any more.
    /// It comes exactly once, also after a failure or `disconnect`. `value` is an atomic's old
    /// value. `cause` explains an error, and may be null.
    pub completed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            token: Token,
            status: Status,
            value: u64,
            cause: *const c_char,
        ),
    >,
    /// The peer died or disconnected. It comes at most once, after every message that had fully
    /// arrived. The host answers with `disconnect`.
    pub failed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            cookie: Cookie,
            status: Status,
            cause: *const c_char,
        ),
    >,
    /// A message has taken a posted receive off the list. This comes in the order of matching,
    /// among its kind and among unexpected messages. `tag_completed` or `tag_rendezvous` follows,
    /// also after a failure or `disconnect`.
    pub tag_consumed: Option<unsafe extern "C" fn(context: *mut c_void, receive: Token)>,
    /// A receive has ended, and nothing touches its buffer any more. With `OK` it holds `message`,
    /// and the sender of a rendezvous will hear so without any further call on this side.
    /// `CANCELLED` is only for a receive that was not consumed, and comes before the events of
    /// messages that passed the list after its removal. `cause` may be null.
    pub tag_completed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            receive: Token,
            status: Status,
            message: *const TagMessage,
            cause: *const c_char,
        ),
    >,
    /// An eager message has found no receive. It comes whole, with `TAG_FIRST`, or in fragments,
    /// between which its connection has no other message. Each carries the tag, and the last the
    /// immediate data. `note` is the host's word for the message: zero at first, and then as the
    /// host left it. The host returns 1 to keep the descriptor, and otherwise 0.
    pub tag_eager: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            message: *const TagMessage,
            note: *mut u64,
        ) -> u32,
    >,
    /// A rendezvous is left to the host. If `receive` is zero, it is unexpected. Otherwise it has
    /// consumed and now ends that receive: it came from `send_request`, or is too long for the
    /// buffer. Only an unexpected one offers a descriptor. Returns as `tag_eager` does.
    pub tag_rendezvous: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            receive: Token,
            message: *const TagMessage,
        ) -> u32,
    >,
}

/// Carries bytes between two workers. A transport belongs to one worker, so calls on it never
/// overlap, though they may come from different threads. Only `close` may block.
///
/// A connection works in both directions. Two workers that connect to each other at the same
/// time get two connections. When a call on a connection fails with `PEER_FAILED`, the `failed`
/// event still follows.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransportTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Required. Opens the device numbered `index`, counted from zero; `NOT_FOUND` past the last.
    /// After another error the host goes on with the next index. Thread-safe.
    pub open: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            index: u32,
            transport: *mut *mut c_void,
            info: *mut TransportInfo,
        ) -> Status,
    >,
    /// Required. Frees the transport and its connections. When it returns, nothing touches the
    /// buffers of unfinished operations, which get no completion. Accepted messages still arrive.
    pub close: Option<unsafe extern "C" fn(transport: *mut c_void)>,
    /// Required. Writes the address into a buffer of `MAX_TRANSPORT_ADDRESS` bytes. Only holders
    /// of it may be able to connect.
    pub address: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            address: *mut u8,
            length: *mut usize,
        ) -> Status,
    >,
    /// Required. Says, without any traffic, whether `connect` could work: `OK`, or `UNREACHABLE`
    /// with the reason. The address comes from the peer, so check it.
    pub reach: Option<
        unsafe extern "C" fn(transport: *mut c_void, address: *const u8, length: usize) -> Status,
    >,
    /// Required. Starts a connection. Until it is up, `send` may report `BUSY`.
    pub connect: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            address: *const u8,
            length: usize,
            cookie: Cookie,
            connection: *mut Connection,
        ) -> Status,
    >,
    /// Required. Ends a connection. Accepted messages still arrive, and then the peer gets
    /// `failed`. This side gets no further event for it but the completions that are owed.
    pub disconnect: Option<unsafe extern "C" fn(transport: *mut c_void, connection: Connection)>,
    /// Required. Sends the pieces as one message of at least one byte. They are borrowed for the
    /// call. `OK`: it will arrive without any further call on this side. `PENDING`: it is queued
    /// in order, and `token` completes once that holds. `BUSY`: nothing happened.
    pub send: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            pieces: *const IoVec,
            count: usize,
            flags: u32,
            token: Token,
        ) -> Status,
    >,
    /// Required. Does a bounded amount of work and reports events. Returns how many things
    /// happened, zero if none did, or a negative status if the whole device has failed.
    pub progress: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            flags: u32,
            events: *const EventTable,
            context: *mut c_void,
        ) -> i32,
    >,
    /// Room for a message of `length` bytes, or null, after which the host uses `send`. The host
    /// fills it, and its next call is `commit` with the same length.
    pub reserve: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            length: usize,
        ) -> *mut u8,
    >,
    /// Sends the reserved message, as a `send` that returns `OK`. Comes with `reserve`.
    pub commit: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            length: usize,
        ) -> Status,
    >,
    /// A descriptor that is readable, after `arm`, when `progress` has work. It lives as long as
    /// the transport. Without it, a sleeping worker polls on a timer.
    pub wakeup_fd: Option<unsafe extern "C" fn(transport: *mut c_void) -> i32>,
    /// `OK`: every later event, and the end of every `BUSY`, makes the descriptor readable.
    /// `BUSY`: call `progress` first. Comes with `wakeup_fd`.
    pub arm: Option<unsafe extern "C" fn(transport: *mut c_void) -> Status>,
    /// Opens `region`, from `base` for `length` bytes, to the `ACCESS_*` flags. Writes at most
    /// `MAX_KEY` bytes of key. The memory stays valid until `deregister_memory`. Since ABI 1.1, the
    /// context of device memory is current during the call.
    pub register_memory: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            region: *const Region,
            access: u32,
            registration: *mut u64,
            key: *mut u8,
            key_length: *mut usize,
        ) -> Status,
    >,
    /// Ends a registration. When it returns, this side no longer touches the memory and no peer
    /// can change it, even if that takes failing a connection.
    pub deregister_memory: Option<unsafe extern "C" fn(transport: *mut c_void, registration: u64)>,
    /// Reads the peer's registered memory: `OK`, `PENDING` or `BUSY`. It must not succeed with
    /// bytes that were read after the peer disconnected.
    pub get: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TransferParams,
        ) -> Status,
    >,
    /// Writes the peer's registered memory: `OK`, `PENDING` or `BUSY`. It completes when the
    /// bytes are there, unless the device has `TRANSPORT_STREAMED_PUT`.
    pub put: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TransferParams,
        ) -> Status,
    >,
    /// Changes an integer in the peer's registered memory: `PENDING` or `BUSY`.
    pub atomic: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const AtomicParams,
        ) -> Status,
    >,
    /// Allocates zeroed memory on the device, where its atomics are quickest, and registers it for
    /// every kind of access; `deregister_memory` frees it. The CPU may touch it only with aligned
    /// loads and stores of 4 or 8 bytes. `UNSUPPORTED` with the reason if this device has none, and
    /// `LIMIT` if it is full.
    pub allocate_memory: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            length: u64,
            address: *mut u64,
            registration: *mut u64,
            key: *mut u8,
            key_length: *mut usize,
        ) -> Status,
    >,
    /// Ends a connection as `disconnect` does, except that this side goes on receiving. Every
    /// message whose `send` succeeds at the peer is still delivered, and then `failed` comes. The
    /// only later call on the connection is `disconnect`. Without this entry, a forced close with
    /// operations pending loses the peer's messages that are under way. Since ABI 1.1.
    pub shutdown: Option<unsafe extern "C" fn(transport: *mut c_void, connection: Connection)>,
    /// Returns a message that `progress` would otherwise report, which spares both sides a
    /// callback. The host calls it in place of a `progress` without flags, and borrows the message
    /// until its next call on the transport. `PENDING`: here is one; call again. `OK`: here is the
    /// last of a round, which does bounded work and visits every connection. `NOT_FOUND`: the round
    /// ends without another, and nothing else is due. Any other status: nothing happened, and the
    /// host calls `progress`. Since ABI 1.1.
    pub next_message: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            cookie: *mut Cookie,
            message: *mut IoVec,
        ) -> Status,
    >,
}
