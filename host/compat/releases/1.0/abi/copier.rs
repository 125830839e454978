use std::ffi::c_void;

use super::{Name, Region, Status};

pub const COPIER_ROWS: u64 = 1;
pub const COPIER_BY_CPU: u64 = 2;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Direction(pub u32);

impl Direction {
    pub const TO_DEVICE: Direction = Direction(0);
    pub const FROM_DEVICE: Direction = Direction(1);
    pub const ON_DEVICE: Direction = Direction(2);
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopierInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub lane: Name,
    pub latency_ns: [u64; 3],
    pub bandwidth: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopyParams {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct CopierTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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
