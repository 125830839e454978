use std::ffi::c_void;

use super::{Connection, Cookie, Status, Token};

pub const MIN_TAG_HEADER: usize = 16;
pub const MIN_TAG_REQUEST: usize = 768;

pub const TAG_IMMEDIATE: u64 = 1;
pub const TAG_FIRST: u64 = 2;
pub const TAG_MORE: u64 = 4;
pub const TAG_RENDEZVOUS: u64 = 8;

pub const TAG_CANCEL_FORCE: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct TagPiece {
    pub base: *mut u8,
    pub length: u64,
    pub registration: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub max_receives: u64,
    pub max_pieces: u64,
    pub min_receive: u64,
    pub max_short: u64,
    pub max_eager: u64,
    pub max_fragment: u64,
    pub max_rendezvous: u64,
    pub max_header: u64,
    pub max_request: u64,
    pub max_pending_rendezvous: u64,
    pub max_held: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagCounters {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub expected_eager: u64,
    pub unexpected_eager: u64,
    pub expected_rendezvous: u64,
    pub unexpected_rendezvous: u64,
    pub additions: u64,
    pub removals: u64,
    pub syncs: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagSendParams {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub tag: u64,
    pub immediate: u64,
    pub token: Token,
    pub data: *const u8,
    pub length: u64,
    pub pieces: *const TagPiece,
    pub piece_count: u64,
    pub pack: Option<unsafe extern "C" fn(context: *mut c_void, room: *mut u8)>,
    pub pack_context: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagReceiveParams {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub receive: Token,
    pub tag: u64,
    pub mask: u64,
    pub pieces: *const TagPiece,
    pub piece_count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagMessage {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub cookie: Cookie,
    pub tag: u64,
    pub immediate: u64,
    pub data: *const u8,
    pub length: u64,
    pub descriptor: u64,
    pub remote: u64,
    pub remote_length: u64,
    pub key: *const u8,
    pub key_length: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct TagOffloadTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub info: Option<unsafe extern "C" fn(transport: *mut c_void, info: *mut TagInfo) -> Status>,
    pub send_short: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    pub send_packed: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    pub send_zero_copy: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    pub send_rendezvous: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    pub send_request: Option<
        unsafe extern "C" fn(
            transport: *mut c_void,
            connection: Connection,
            params: *const TagSendParams,
        ) -> Status,
    >,
    pub cancel_rendezvous: Option<unsafe extern "C" fn(transport: *mut c_void, token: Token)>,
    pub post: Option<
        unsafe extern "C" fn(transport: *mut c_void, params: *const TagReceiveParams) -> Status,
    >,
    pub cancel:
        Option<unsafe extern "C" fn(transport: *mut c_void, receive: Token, flags: u32) -> Status>,
    pub sync: Option<unsafe extern "C" fn(transport: *mut c_void) -> Status>,
    pub release: Option<unsafe extern "C" fn(transport: *mut c_void, descriptor: u64)>,
    pub counters:
        Option<unsafe extern "C" fn(transport: *mut c_void, counters: *mut TagCounters) -> Status>,
}
