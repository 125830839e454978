//! The Copier table: asynchronous copies between kinds of memory inside one process.

use std::ffi::c_void;

use super::{Name, Region, Status};

/// Copier flag: copies may have more than one row.
pub const COPIER_ROWS: u64 = 1;
/// Copier flag: the CPU does the copies, so host buffers gain nothing from being pinned.
pub const COPIER_BY_CPU: u64 = 2;
/// Copier flag: copies may have a `flag`. Since ABI 1.1.
pub const COPIER_FLAGS: u64 = 4;

/// Which sides of a copy are device memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Direction(pub u32);

impl Direction {
    /// From the host to a device.
    pub const TO_DEVICE: Direction = Direction(0);
    /// From a device to the host.
    pub const FROM_DEVICE: Direction = Direction(1);
    /// Between device buffers, one of which may be imported or on another device.
    pub const ON_DEVICE: Direction = Direction(2);
}

/// A copier's lane and costs. The arrays are indexed by `Direction`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopierInfo {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// `COPIER_*` flags.
    pub flags: u64,
    /// The lane, as the manifest names it.
    pub lane: Name,
    /// The time of a small copy.
    pub latency_ns: [u64; 3],
    /// Bytes per second. Zero where the direction is not offered.
    pub bandwidth: [u64; 3],
}

/// A copy of `rows` rows of `width` bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopyParams {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Which sides are device memory.
    pub direction: Direction,
    /// Zero.
    pub reserved: u32,
    /// The first byte to write.
    pub destination: u64,
    /// The first byte to read.
    pub source: u64,
    /// The bytes in a row; never zero.
    pub width: u64,
    /// Zero and one both mean a single row.
    pub rows: u64,
    /// The distance between the rows that are written; at least `width`.
    pub destination_pitch: u64,
    /// The distance between the rows that are read; at least `width`.
    pub source_pitch: u64,
    /// What `attach` returned for the device side, if the copier has that call.
    pub attachment: u64,
    /// Under `COPIER_FLAGS`, the device address of a 32-bit word in pinned memory, or zero. The
    /// device stores `flag_value` there after this copy and the queue's earlier ones, without any
    /// further call. The copy ends after that store. Since ABI 1.1.
    pub flag: u64,
    /// Below 2^32. Since ABI 1.1.
    pub flag_value: u64,
}

/// Copies to and from device memory. Calls that take the instance are thread-safe. A queue
/// belongs to one worker. Every call leaves the thread's driver context as it was.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopierTable {
    /// The size of this struct.
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    /// Required. Starts no driver.
    pub info: Option<unsafe extern "C" fn(instance: *mut c_void, info: *mut CopierInfo) -> Status>,
    /// Required. `OK` if it can copy memory of this region's kind, otherwise `UNSUPPORTED`, which
    /// needs no message.
    pub accepts:
        Option<unsafe extern "C" fn(instance: *mut c_void, region: *const Region) -> Status>,
    /// Required. Makes a queue for all memory in the region's context.
    pub open: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            queue: *mut *mut c_void,
        ) -> Status,
    >,
    /// Required. Waits for the queue's copies and frees it.
    pub close: Option<unsafe extern "C" fn(queue: *mut c_void)>,
    /// Required. `OK`: the copy is done. `PENDING`: `poll` will count it; its buffers stay valid
    /// until then. An error leaves earlier copies running.
    pub copy: Option<unsafe extern "C" fn(queue: *mut c_void, params: *const CopyParams) -> Status>,
    /// Required. How many pending copies have ended since the last call; they end in order, and
    /// their bytes are then visible to the CPU and to later kernels. An error means that all the
    /// pending ones failed, and that none touches its buffers any more.
    pub poll: Option<unsafe extern "C" fn(queue: *mut c_void, completed: *mut u64) -> Status>,
    /// For copiers that must map an allocation first. The host attaches only allocations that
    /// are reused, inside their context, and keeps the result under their identity. Of a large
    /// one, the region is only a window.
    pub attach: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            region: *const Region,
            attachment: *mut u64,
        ) -> Status,
    >,
    /// Undoes `attach`, possibly after the allocation was freed. Comes with it.
    pub detach: Option<unsafe extern "C" fn(instance: *mut c_void, attachment: u64)>,
    /// Starts `count` copies, whose parameters lie `stride` bytes apart, as if one after another.
    /// `PENDING`: `poll` will count each. After an error none of them runs any more, though some
    /// may have run. Since ABI 1.1.
    pub copy_batch: Option<
        unsafe extern "C" fn(
            queue: *mut c_void,
            params: *const CopyParams,
            count: u64,
            stride: u64,
        ) -> Status,
    >,
}
