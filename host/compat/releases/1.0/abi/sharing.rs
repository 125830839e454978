use std::ffi::c_void;

use super::{Name, Region, Status};

pub const MAX_SHARING_HANDLE: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct SharingInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub lane: Name,
    pub bandwidth: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct SharingTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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
