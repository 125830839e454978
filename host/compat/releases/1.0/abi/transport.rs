use std::ffi::{c_char, c_void};

use super::{Name, Region, Status, TagMessage};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Connection(pub u64);

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Cookie(pub u64);

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Token(pub u64);

impl Token {
    pub const NONE: Token = Token(0);
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct AtomicOp(pub u32);

impl AtomicOp {
    pub const ADD: AtomicOp = AtomicOp(0);
    pub const AND: AtomicOp = AtomicOp(1);
    pub const OR: AtomicOp = AtomicOp(2);
    pub const XOR: AtomicOp = AtomicOp(3);
    pub const SWAP: AtomicOp = AtomicOp(4);
    pub const COMPARE_SWAP: AtomicOp = AtomicOp(5);
}

pub const MAX_TRANSPORT_ADDRESS: usize = 1024;
pub const MAX_KEY: usize = 64;
pub const MIN_MESSAGE: usize = 2048;

pub const TRANSPORT_ONE_SIDED: u64 = 1;
pub const TRANSPORT_REGISTER_LOCAL: u64 = 2;
pub const TRANSPORT_DEVICE_MEMORY: u64 = 4;
pub const TRANSPORT_SHARED_COPY: u64 = 8;
pub const TRANSPORT_STREAMED_PUT: u64 = 16;

pub const SEND_DEFERRABLE: u32 = 1;

pub const PROGRESS_HOUSEKEEPING: u32 = 1;

pub const ACCESS_REMOTE_READ: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 2;
pub const ACCESS_REMOTE_ATOMIC: u32 = 4;
pub const ACCESS_LOCAL_WRITE: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct IoVec {
    pub base: *const u8,
    pub length: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransportInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub lane: Name,
    pub device: Name,
    pub pci_address: Name,
    pub latency_ns: u64,
    pub overhead_ns: u64,
    pub bandwidth: u64,
    pub transfer_bandwidth: u64,
    pub register_ns: u64,
    pub max_message: u64,
    pub max_transfer: u64,
    pub atomics32: u32,
    pub atomics64: u32,
    pub note: Name,
    pub model: Name,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransferParams {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub local: *mut u8,
    pub local_registration: u64,
    pub length: u64,
    pub remote: u64,
    pub key: *const u8,
    pub key_length: u64,
    pub token: Token,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct AtomicParams {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub op: AtomicOp,
    pub width: u32,
    pub operand: u64,
    pub compare: u64,
    pub remote: u64,
    pub key: *const u8,
    pub key_length: u64,
    pub token: Token,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct EventTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub accepted:
        Option<unsafe extern "C" fn(context: *mut c_void, connection: Connection) -> Cookie>,
    pub message: Option<
        unsafe extern "C" fn(context: *mut c_void, cookie: Cookie, data: *const u8, length: usize),
    >,
    pub completed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            token: Token,
            status: Status,
            value: u64,
            cause: *const c_char,
        ),
    >,
    pub failed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            cookie: Cookie,
            status: Status,
            cause: *const c_char,
        ),
    >,
    pub tag_consumed: Option<unsafe extern "C" fn(context: *mut c_void, receive: Token)>,
    pub tag_completed: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            receive: Token,
            status: Status,
            message: *const TagMessage,
            cause: *const c_char,
        ),
    >,
    pub tag_eager: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            message: *const TagMessage,
            note: *mut u64,
        ) -> u32,
    >,
    pub tag_rendezvous: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            receive: Token,
            message: *const TagMessage,
        ) -> u32,
    >,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TransportTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub open: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            index: u32,
            transport: *mut *mut c_void,
            info: *mut TransportInfo,
        ) -> Status,
    >,
    pub close: Option<unsafe extern "C" fn(transport: *mut c_void)>,
    pub address: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            address: *mut u8,
            length: *mut usize,
        ) -> Status,
    >,
    pub reach: Option<
        unsafe extern "C" fn(transport: *mut c_void, address: *const u8, length: usize) -> Status,
    >,
    pub connect: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            address: *const u8,
            length: usize,
            cookie: Cookie,
            connection: *mut Connection,
        ) -> Status,
    >,
    pub disconnect: Option<unsafe extern "C" fn(transport: *mut c_void, connection: Connection)>,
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
    pub progress: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            flags: u32,
            events: *const EventTable,
            context: *mut c_void,
        ) -> i32,
    >,
    pub reserve: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            length: usize,
        ) -> *mut u8,
    >,
    pub commit: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            length: usize,
        ) -> Status,
    >,
    pub wakeup_fd: Option<unsafe extern "C" fn(transport: *mut c_void) -> i32>,
    pub arm: Option<unsafe extern "C" fn(transport: *mut c_void) -> Status>,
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
    pub deregister_memory: Option<unsafe extern "C" fn(transport: *mut c_void, registration: u64)>,
    pub get: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TransferParams,
        ) -> Status,
    >,
    pub put: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TransferParams,
        ) -> Status,
    >,
    pub atomic: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const AtomicParams,
        ) -> Status,
    >,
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
}
