//! The entry point, and the two tables that host and plugin exchange there.

use std::ffi::{c_char, c_void};

use super::{
    CopierTable, LogLevel, MemoryTable, SharingTable, Status, TagOffloadTable, TransportTable,
};

/// The function that the manifest names. It only returns a table that lives for ever.
pub type Entry = unsafe extern "C" fn() -> *const PluginTable;

/// Takes one fact from `describe`.
pub type Emit = unsafe extern "C" fn(sink: *mut c_void, key: *const c_char, value: *const c_char);

/// What the host offers a plugin. It stays valid until the plugin's `close` returns, and its calls
/// are thread-safe.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct HostTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// The first argument of every call below.
    pub host: *mut c_void,
    /// Messages less important than this are dropped, so they need not be formatted.
    pub log_level: LogLevel,
    /// Zero.
    pub reserved: u32,
    /// Logs one line.
    pub log:
        Option<unsafe extern "C" fn(host: *mut c_void, level: LogLevel, message: *const c_char)>,
    /// Gives the cause of the error that this thread's current call is about to return.
    pub set_error: Option<unsafe extern "C" fn(host: *mut c_void, message: *const c_char)>,
    /// The value of one of the plugin's settings, or else of one of the runtime's, such as
    /// `net_devices` and `peer_timeout`. Null if there is no such setting. The text lives as long
    /// as this table and is normalised: `true` or `false`, a decimal integer, a size in bytes, a
    /// duration in nanoseconds, or a list joined by commas.
    pub setting:
        Option<unsafe extern "C" fn(host: *mut c_void, name: *const c_char) -> *const c_char>,
    /// The counter `PLUGIN.name`, made on first use. Add to it atomically. It lives as long as
    /// this table.
    pub counter: Option<unsafe extern "C" fn(host: *mut c_void, name: *const c_char) -> *mut u64>,
}

/// What a plugin offers. Each context of the application opens its own instance.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct PluginTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Required. Makes an instance. It must not start a GPU driver. `NOT_FOUND` means that there
    /// is nothing for the plugin to do on this machine, and skips it.
    pub open:
        Option<unsafe extern "C" fn(host: *const HostTable, instance: *mut *mut c_void) -> Status>,
    /// Frees the instance, after everything that was made from it.
    pub close: Option<unsafe extern "C" fn(instance: *mut c_void)>,
    /// Starts the vendor library and looks for a device; `NOT_FOUND` if there is none. It is
    /// called only in a helper process, where a crash or a hang does no harm.
    pub probe: Option<unsafe extern "C" fn(instance: *mut c_void) -> Status>,
    /// Reports facts for people to read, without starting a GPU driver. The key `net_device` lists
    /// a name that `MEMLANE_NET_DEVICES` may hold, and `limitation` names a capability that is
    /// off, with the reason. Thread-safe.
    #[cfg_attr(feature = "layout", sabi(unsafe_opaque_field))]
    pub describe:
        Option<unsafe extern "C" fn(instance: *mut c_void, sink: *mut c_void, emit: Emit)>,
    /// Carries bytes between workers.
    pub transport: *const TransportTable,
    /// Knows a kind of memory.
    pub memory: *const MemoryTable,
    /// Copies between kinds of memory.
    pub copier: *const CopierTable,
    /// Maps allocations in other processes.
    pub sharing: *const SharingTable,
    /// Matches tags in the devices of `transport`.
    pub tag_offload: *const TagOffloadTable,
}

// SAFETY: the pointers lead to immutable tables that live for ever.
unsafe impl Sync for PluginTable {}
// SAFETY: as above.
unsafe impl Send for PluginTable {}
