use std::ffi::c_void;

use super::{CopyParams, Growable, Name, Status};

pub const MEMORY_HOST_ACCESSIBLE: u64 = 1;
pub const MEMORY_MANAGED: u64 = 2;
pub const MEMORY_DMABUF: u64 = 4;
pub const MEMORY_COMPOSITE: u64 = 8;

pub const CURRENT_DEVICE: u32 = 0xffff_ffff;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct KindInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u64,
    pub name: Name,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct DeviceInfo {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub name: Name,
    pub uuid: [u8; 16],
    pub pci_address: Name,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct Allocation {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
    pub size: u64,
    pub flags: u32,
    pub kind: u32,
    pub identity: u64,
    pub base: u64,
    pub length: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct Region {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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

impl Region {
    pub const fn host(base: u64, length: u64) -> Self {
        const HOST: Region = Region {
            flags: MEMORY_HOST_ACCESSIBLE,
            kind: Name::new("host"),
            ..Region::EMPTY
        };
        Self {
            base,
            length,
            ..HOST
        }
    }

    pub const fn is_host_accessible(&self) -> bool {
        self.flags & MEMORY_HOST_ACCESSIBLE != 0
    }

    pub const fn contains(&self, address: u64, length: u64) -> bool {
        address >= self.base && length <= self.length && address - self.base <= self.length - length
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi), sabi(kind(Prefix)))]
pub struct MemoryTable {
    #[cfg_attr(feature = "layout", sabi(last_prefix_field))]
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
