use std::ffi::{c_char, c_void};

use super::{
    CopierTable, LogLevel, MemoryTable, SharingTable, Status, TagOffloadTable, TransportTable,
};

pub type Entry = unsafe extern "C" fn() -> *const PluginTable;

pub type Emit = unsafe extern "C" fn(sink: *mut c_void, key: *const c_char, value: *const c_char);

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct HostTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct PluginTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub open:
        Option<unsafe extern "C" fn(host: *const HostTable, instance: *mut *mut c_void) -> Status>,
    pub close: Option<unsafe extern "C" fn(instance: *mut c_void)>,
    pub probe: Option<unsafe extern "C" fn(instance: *mut c_void) -> Status>,
    #[cfg_attr(feature = "layout", sabi(unsafe_opaque_field))]
    pub describe:
        Option<unsafe extern "C" fn(instance: *mut c_void, sink: *mut c_void, emit: Emit)>,
    pub transport: *const TransportTable,
    pub memory: *const MemoryTable,
    pub copier: *const CopierTable,
    pub sharing: *const SharingTable,
    pub tag_offload: *const TagOffloadTable,
}

unsafe impl Sync for PluginTable {}
unsafe impl Send for PluginTable {}
