//! The parts of `hip_runtime_api.h` and `hsa_ext_amd.h` that the plugin uses, under the headers' own
//! names. The tests hold every item against the headers of ROCm 5 and 6.

#![allow(missing_docs, non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use memlane_plugin_api::{vendor_constants, vendor_functions};
use memlane_plugin_gpu::{Event, Stream, VendorHandle};

pub type hipError_t = c_int;

vendor_constants! {
    hipSuccess: hipError_t = 0;
    hipErrorInvalidValue: hipError_t = 1;
    hipErrorOutOfMemory: hipError_t = 2;
    hipErrorInvalidPitchValue: hipError_t = 12;
    hipErrorNoDevice: hipError_t = 100;
    hipErrorInvalidDevice: hipError_t = 101;
    hipErrorAlreadyMapped: hipError_t = 208;
    hipErrorECCNotCorrectable: hipError_t = 214;
    hipErrorNotReady: hipError_t = 600;
    hipErrorIllegalAddress: hipError_t = 700;
    hipErrorLaunchTimeOut: hipError_t = 702;
    hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
    hipErrorAssert: hipError_t = 710;
    hipErrorHostMemoryAlreadyRegistered: hipError_t = 712;
    hipErrorLaunchFailure: hipError_t = 719;
    hipErrorNotSupported: hipError_t = 801;
    hipErrorStreamCaptureUnsupported: hipError_t = 900;
    hipErrorStreamCaptureImplicit: hipError_t = 906;

    HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
    HIP_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7;
    HIP_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
    HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
    HIP_POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;

    hipMemcpyDefault: c_int = 4;
    hipStreamDefault: c_uint = 0;
    hipStreamNonBlocking: c_uint = 1;
    hipStreamWaitValueGte: c_uint = 0;
    hipStreamCaptureStatusNone: c_int = 0;
    hipEventDisableTiming: c_uint = 2;
    hipMemAttachGlobal: c_uint = 1;
    hipHostMallocPortable: c_uint = 1;
    hipHostMallocMapped: c_uint = 2;
    hipHostRegisterPortable: c_uint = 1;
    hipHostRegisterMapped: c_uint = 2;
    hipMemHandleTypePosixFileDescriptor: c_int = 1;
    hipMemLocationTypeDevice: c_int = 1;
    hipMemAccessFlagsProtReadWrite: c_int = 3;

    HSA_STATUS_SUCCESS: c_int = 0;
    HSA_STATUS_ERROR_NOT_INITIALIZED: c_int = 0x100b;
    HSA_AGENT_INFO_DEVICE: c_int = 17;
    HSA_DEVICE_TYPE_CPU: c_int = 0;
    HSA_EXT_POINTER_TYPE_UNKNOWN: c_int = 0;
    HSA_EXT_POINTER_TYPE_HSA: c_int = 1;
    HSA_EXT_POINTER_TYPE_LOCKED: c_int = 2;
    HSA_EXT_POINTER_TYPE_IPC: c_int = 4;
    HSA_AMD_LINK_INFO_TYPE_PCIE: u32 = 2;
}

/// The constants that differ between major versions.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub hipMemoryTypeHost: c_uint,
    pub hipIpcMemLazyEnablePeerAccess: c_uint,
}

impl Dialect {
    /// The values of a major version of HIP, if it is a known one.
    pub const fn of(major: c_int) -> Option<Self> {
        let value = match major {
            5 => 0,
            6 | 7 => 1,
            _ => return None,
        };
        Some(Self {
            hipMemoryTypeHost: value,
            hipIpcMemLazyEnablePeerAccess: value,
        })
    }
}

/// The fields that every version has. HSA writes no more than `size` says.
#[repr(C)]
#[derive(Default)]
pub struct hsa_amd_pointer_info_t {
    pub size: u32,
    pub r#type: c_int,
    pub agentBaseAddress: u64,
    pub hostBaseAddress: u64,
    pub sizeInBytes: u64,
    pub userData: u64,
    pub agentOwner: u64,
}

#[repr(C)]
pub struct hipMemLocation {
    pub r#type: c_int,
    pub id: c_int,
}

#[repr(C)]
pub struct hipMemAccessDesc {
    pub location: hipMemLocation,
    pub flags: c_int,
}

const IPC: &str = "IPC";
const VIRTUAL: &str = "sharing virtual memory";
const FLAGS: &str = "ordering on streams by flags";

vendor_functions! {
    /// The functions of `libamdhip64.so`. Nearly all of them start the driver.
    pub struct HipApi {
        required {
            fn hipInit(c_uint) -> hipError_t;
            fn hipRuntimeGetVersion(*mut c_int) -> hipError_t;
            fn hipGetErrorName(hipError_t) -> *const c_char;
            fn hipGetLastError() -> hipError_t;
            fn hipPeekAtLastError() -> hipError_t;
            fn hipGetDeviceCount(*mut c_int) -> hipError_t;
            fn hipGetDevice(*mut c_int) -> hipError_t;
            fn hipSetDevice(c_int) -> hipError_t;
            fn hipDeviceGetName(*mut c_char, c_int, c_int) -> hipError_t;
            fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
            fn hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
            fn hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
            fn hipDrvPointerGetAttributes(c_uint, *const c_int, *mut *mut c_void, u64) -> hipError_t;
            fn hipMemGetAddressRange(*mut u64, *mut usize, u64) -> hipError_t;
            fn hipMalloc(*mut u64, usize) -> hipError_t;
            fn hipMallocManaged(*mut u64, usize, c_uint) -> hipError_t;
            fn hipFree(u64) -> hipError_t;
            fn hipHostMalloc(*mut u64, usize, c_uint) -> hipError_t;
            fn hipHostFree(u64) -> hipError_t;
            fn hipHostRegister(u64, usize, c_uint) -> hipError_t;
            fn hipHostUnregister(u64) -> hipError_t;
            fn hipHostGetDevicePointer(*mut u64, u64, c_uint) -> hipError_t;
            fn hipMemcpyAsync(u64, u64, usize, c_int, Stream) -> hipError_t;
            fn hipStreamCreateWithFlags(*mut Stream, c_uint) -> hipError_t;
            fn hipStreamSynchronize(Stream) -> hipError_t;
            fn hipStreamQuery(Stream) -> hipError_t;
            fn hipStreamIsCapturing(Stream, *mut c_int) -> hipError_t;
            fn hipStreamDestroy(Stream) -> hipError_t;
            fn hipEventCreateWithFlags(*mut Event, c_uint) -> hipError_t;
            fn hipEventRecord(Event, Stream) -> hipError_t;
            fn hipEventQuery(Event) -> hipError_t;
            fn hipEventDestroy(Event) -> hipError_t;
        }
        optional {
            fn hipDeviceGetUuid(*mut [u8; 16], c_int) -> hipError_t, "naming devices by UUID";
            fn hipThreadExchangeStreamCaptureMode(*mut c_int) -> hipError_t, "progress during a graph capture";
            fn hipMemcpy2DAsync(u64, usize, u64, usize, usize, usize, c_int, Stream) -> hipError_t, "copying many rows at once";
            fn hipStreamWriteValue32(Stream, u64, u32, c_uint) -> hipError_t, FLAGS;
            fn hipStreamWaitValue32(Stream, u64, u32, c_uint, u32) -> hipError_t, FLAGS;
            fn hipIpcGetMemHandle(*mut VendorHandle, u64) -> hipError_t, IPC;
            fn hipIpcOpenMemHandle(*mut u64, VendorHandle, c_uint) -> hipError_t, IPC;
            fn hipIpcCloseMemHandle(u64) -> hipError_t, IPC;
            fn hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> hipError_t, "telling PCIe from Infinity Fabric";
            fn hipMemImportFromShareableHandle(*mut u64, usize, c_int) -> hipError_t, VIRTUAL;
            fn hipMemRelease(u64) -> hipError_t, VIRTUAL;
            fn hipMemAddressReserve(*mut u64, usize, usize, u64, u64) -> hipError_t, VIRTUAL;
            fn hipMemAddressFree(u64, usize) -> hipError_t, VIRTUAL;
            fn hipMemMap(u64, usize, usize, u64, u64) -> hipError_t, VIRTUAL;
            fn hipMemUnmap(u64, usize) -> hipError_t, VIRTUAL;
            fn hipMemSetAccess(u64, usize, *const hipMemAccessDesc, usize) -> hipError_t, VIRTUAL;
        }
    }
}

vendor_functions! {
    /// The functions of `libhsa-runtime64.so.1`. None of them starts the driver.
    pub struct HsaApi {
        required {
            fn hsa_amd_pointer_info(u64, *mut hsa_amd_pointer_info_t, usize, usize, usize) -> c_int;
            fn hsa_agent_get_info(u64, c_int, *mut c_void) -> c_int;
        }
        optional {
            fn hsa_amd_portable_export_dmabuf(u64, usize, *mut c_int, *mut u64) -> c_int, "dma-buf export";
            fn hsa_amd_vmem_retain_alloc_handle(*mut u64, u64) -> c_int, VIRTUAL;
            fn hsa_amd_vmem_export_shareable_handle(*mut c_int, u64, u64) -> c_int, VIRTUAL;
            fn hsa_amd_vmem_handle_release(u64) -> c_int, VIRTUAL;
        }
    }
}
