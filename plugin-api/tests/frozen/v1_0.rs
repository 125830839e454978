//! The types of plugin ABI 1.0, frozen. Never edit this file: a change that it rejects needs a
//! new major version.
#![allow(dead_code)]

use std::ffi::{c_char, c_void};

use abi_stable::StableAbi;

type Emit = unsafe extern "C" fn(sink: *mut c_void, key: *const c_char, value: *const c_char);

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Status(pub i32);

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct LogLevel(pub u32);

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct Name {
    pub text: [u8; 64],
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct HostTable {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub host: *mut c_void,
    pub log_level: LogLevel,
    pub reserved: u32,
    pub log:
        Option<unsafe extern "C" fn(host: *mut c_void, level: LogLevel, message: *const c_char)>,
    pub set_error: Option<unsafe extern "C" fn(host: *mut c_void, message: *const c_char)>,
    pub setting:
        Option<unsafe extern "C" fn(host: *mut c_void, name: *const c_char) -> *const c_char>,
    pub counter: Option<unsafe extern "C" fn(host: *mut c_void, name: *const c_char) -> *mut u64>,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct PluginTable {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub open:
        Option<unsafe extern "C" fn(host: *const HostTable, instance: *mut *mut c_void) -> Status>,
    pub close: Option<unsafe extern "C" fn(instance: *mut c_void)>,
    pub probe: Option<unsafe extern "C" fn(instance: *mut c_void) -> Status>,
    #[sabi(unsafe_opaque_field)]
    pub describe:
        Option<unsafe extern "C" fn(instance: *mut c_void, sink: *mut c_void, emit: Emit)>,
    pub transport: *const TransportTable,
    pub memory: *const MemoryTable,
    pub copier: *const CopierTable,
    pub sharing: *const SharingTable,
}

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Connection(pub u64);

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Cookie(pub u64);

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Token(pub u64);

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct AtomicOp(pub u32);

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct IoVec {
    pub base: *const u8,
    pub length: usize,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct TransportInfo {
    #[sabi(last_prefix_field)]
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
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct TransferParams {
    #[sabi(last_prefix_field)]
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
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct AtomicParams {
    #[sabi(last_prefix_field)]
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
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct EventTable {
    #[sabi(last_prefix_field)]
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
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct TransportTable {
    #[sabi(last_prefix_field)]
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
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct KindInfo {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub flags: u64,
    pub name: Name,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct DeviceInfo {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub name: Name,
    pub uuid: [u8; 16],
    pub pci_address: Name,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct Allocation {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub flags: u32,
    pub kind: u32,
    pub identity: u64,
    pub base: u64,
    pub length: u64,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct Region {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub flags: u64,
    pub base: u64,
    pub length: u64,
    pub identity: u64,
    pub context: u64,
    pub device: [u8; 16],
    pub kind: Name,
    pub pci_address: Name,
    pub dmabuf_fd: i32,
    pub reserved: u32,
    pub dmabuf_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct MemoryTable {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub kind: Option<
        unsafe extern "C" fn(instance: *mut c_void, index: u32, info: *mut KindInfo) -> Status,
    >,
    pub classify: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            address: u64,
            length: u64,
            allocation: *mut Allocation,
        ) -> Status,
    >,
    pub describe:
        Option<unsafe extern "C" fn(instance: *mut c_void, region: *mut Region) -> Status>,
    pub device: Option<
        unsafe extern "C" fn(instance: *mut c_void, index: u32, info: *mut DeviceInfo) -> Status,
    >,
    pub allocate: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            kind: u32,
            device: u32,
            length: u64,
            address: *mut u64,
        ) -> Status,
    >,
    pub free: Option<unsafe extern "C" fn(instance: *mut c_void, region: *const Region) -> Status>,
    pub pin: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: u64,
            address: u64,
            length: u64,
            device_address: *mut u64,
        ) -> Status,
    >,
    pub unpin:
        Option<unsafe extern "C" fn(instance: *mut c_void, context: u64, address: u64) -> Status>,
    pub enter: Option<unsafe extern "C" fn(instance: *mut c_void, context: u64) -> Status>,
    pub leave: Option<unsafe extern "C" fn(instance: *mut c_void, context: u64) -> Status>,
    pub mark: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: u64,
            stream: *mut c_void,
            mark: *mut u64,
        ) -> Status,
    >,
    pub poll_mark:
        Option<unsafe extern "C" fn(instance: *mut c_void, context: u64, mark: u64) -> Status>,
    pub release_mark: Option<unsafe extern "C" fn(instance: *mut c_void, context: u64, mark: u64)>,
    pub prepare_dma:
        Option<unsafe extern "C" fn(instance: *mut c_void, region: *mut Region) -> Status>,
    pub flush_dma: Option<unsafe extern "C" fn(instance: *mut c_void, context: u64) -> Status>,
    pub stream_copy: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: u64,
            stream: *mut c_void,
            params: *const CopyParams,
        ) -> Status,
    >,
    pub stream_write: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: u64,
            stream: *mut c_void,
            flag: u64,
            value: u32,
        ) -> Status,
    >,
    pub stream_wait: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: u64,
            stream: *mut c_void,
            flag: u64,
            value: u32,
        ) -> Status,
    >,
}

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Direction(pub u32);

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct CopierInfo {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub flags: u64,
    pub lane: Name,
    pub latency_ns: [u64; 3],
    pub bandwidth: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct CopyParams {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub direction: Direction,
    pub reserved: u32,
    pub destination: u64,
    pub source: u64,
    pub width: u64,
    pub rows: u64,
    pub destination_pitch: u64,
    pub source_pitch: u64,
    pub attachment: u64,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct CopierTable {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub info: Option<unsafe extern "C" fn(instance: *mut c_void, info: *mut CopierInfo) -> Status>,
    pub accepts:
        Option<unsafe extern "C" fn(instance: *mut c_void, region: *const Region) -> Status>,
    pub open: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            queue: *mut *mut c_void,
        ) -> Status,
    >,
    pub close: Option<unsafe extern "C" fn(queue: *mut c_void)>,
    pub copy: Option<unsafe extern "C" fn(queue: *mut c_void, params: *const CopyParams) -> Status>,
    pub poll: Option<unsafe extern "C" fn(queue: *mut c_void, completed: *mut u64) -> Status>,
    pub attach: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            attachment: *mut u64,
        ) -> Status,
    >,
    pub detach: Option<unsafe extern "C" fn(instance: *mut c_void, attachment: u64)>,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct SharingInfo {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub flags: u64,
    pub lane: Name,
    pub bandwidth: u64,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix))]
pub struct SharingTable {
    #[sabi(last_prefix_field)]
    pub size: u64,
    pub info: Option<unsafe extern "C" fn(instance: *mut c_void, info: *mut SharingInfo) -> Status>,
    pub export_region: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            exported: *mut u64,
            handle: *mut u8,
            handle_length: *mut usize,
        ) -> Status,
    >,
    pub release_export: Option<unsafe extern "C" fn(instance: *mut c_void, exported: u64)>,
    pub import_region: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            handle: *const u8,
            handle_length: usize,
            near: *const Region,
            mapped: *mut Region,
        ) -> Status,
    >,
    pub close_import: Option<unsafe extern "C" fn(instance: *mut c_void, mapped: *const Region)>,
    pub allocate: Option<
        unsafe extern "C" fn(instance: *mut c_void, length: u64, region: *mut Region) -> Status,
    >,
    pub free: Option<unsafe extern "C" fn(instance: *mut c_void, region: *const Region)>,
}

memlane_plugin_api::__layouts! {
    HostTable HostTable_Prefix, PluginTable PluginTable_Prefix,
    TransportTable TransportTable_Prefix, TransportInfo TransportInfo_Prefix,
    EventTable EventTable_Prefix, TransferParams TransferParams_Prefix,
    AtomicParams AtomicParams_Prefix, MemoryTable MemoryTable_Prefix, KindInfo KindInfo_Prefix,
    DeviceInfo DeviceInfo_Prefix, Allocation Allocation_Prefix, Region Region_Prefix,
    CopierTable CopierTable_Prefix, CopierInfo CopierInfo_Prefix, CopyParams CopyParams_Prefix,
    SharingTable SharingTable_Prefix, SharingInfo SharingInfo_Prefix,
}
