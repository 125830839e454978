//! The Sharing table: an allocation of one process, mapped in another on the same node.

use std::ffi::c_void;

use super::{IoVec, Name, Region, Status};

/// The longest handle that `export_region` may return.
pub const MAX_SHARING_HANDLE: usize = 256;

/// A sharing lane and its costs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct SharingInfo {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// `MEMORY_HOST_ACCESSIBLE` if it shares the host memory that its `allocate` returns.
    /// Otherwise it shares the memory of its own plugin's Memory table.
    pub flags: u64,
    /// The lane, as the manifest names it.
    pub lane: Name,
    /// Bytes per second of a copy from an import.
    pub bandwidth: u64,
}

/// Exports and imports whole allocations. Every call is thread-safe and leaves the thread's driver
/// context as it was. The host caches exports and imports, and falls back when either fails.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct SharingTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Required. Starts no driver.
    pub info: Option<unsafe extern "C" fn(instance: *mut c_void, info: *mut SharingInfo) -> Status>,
    /// Required. Writes at most `MAX_SHARING_HANDLE` bytes that let other processes map the whole
    /// region, and a name for whatever the export holds.
    pub export_region: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            exported: *mut u64,
            handle: *mut u8,
            handle_length: *mut usize,
        ) -> Status,
    >,
    /// Frees what an export holds, possibly after the allocation was freed. Imports stay valid.
    pub release_export: Option<unsafe extern "C" fn(instance: *mut c_void, exported: u64)>,
    /// Required. Maps a peer's region so that copies in the context of `near` can reach it, and
    /// describes the mapping. The handle comes from the peer, so check it. It may come from this
    /// very process, and may be imported again while it is open.
    pub import_region: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            handle: *const u8,
            handle_length: usize,
            near: *const Region,
            mapped: *mut Region,
        ) -> Status,
    >,
    /// Required. Undoes one `import_region`.
    pub close_import: Option<unsafe extern "C" fn(instance: *mut c_void, mapped: *const Region)>,
    /// Allocates zeroed, page-aligned host memory that `export_region` accepts.
    pub allocate: Option<
        unsafe extern "C" fn(instance: *mut c_void, length: u64, region: *mut Region) -> Status,
    >,
    /// Frees what `allocate` returned. Imports stay valid. Comes with it.
    pub free: Option<unsafe extern "C" fn(instance: *mut c_void, region: *const Region)>,
    /// Like `close_import`, for drivers whose close waits for the device: it returns at once, and
    /// the mapping goes later. Until then, `import_region` may answer `LIMIT`, which the host does
    /// not remember. Since ABI 1.1.
    pub retire_import: Option<unsafe extern "C" fn(instance: *mut c_void, mapped: *const Region)>,
    /// Copies one or more ranges of host memory from the process that exported `handle`, or to it if
    /// `write` is not zero, without that process's help. Each range of `local` is as long as its
    /// fellow in `remote`, which may lie anywhere in that process. After an error, any part may have
    /// been copied. Since ABI 1.1.
    pub copy_process: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            handle: *const u8,
            handle_length: usize,
            local: *const IoVec,
            remote: *const IoVec,
            count: usize,
            write: u32,
        ) -> Status,
    >,
}
