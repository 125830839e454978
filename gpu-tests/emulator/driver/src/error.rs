//! Error codes. CUDA and HIP give these conditions the same numbers.

use std::ffi::CStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub i32);

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! errors {
    ($($code:literal $name:ident $cuda:literal $hip:literal $text:literal,)*) => {
        #[allow(dead_code, reason = "some are only ever injected")]
        impl Error {
            $(pub const $name: Self = Self($code);)*

            /// CUDA's name, HIP's name and a description.
            pub fn words(self) -> Option<[&'static CStr; 3]> {
                match self.0 {
                    $($code => Some([$cuda, $hip, $text]),)*
                    _ => None,
                }
            }
        }
    };
}

errors! {
    0 SUCCESS c"CUDA_SUCCESS" c"hipSuccess" c"no error",
    1 INVALID_VALUE c"CUDA_ERROR_INVALID_VALUE" c"hipErrorInvalidValue" c"invalid argument",
    2 OUT_OF_MEMORY c"CUDA_ERROR_OUT_OF_MEMORY" c"hipErrorOutOfMemory" c"out of memory",
    3 NOT_INITIALIZED c"CUDA_ERROR_NOT_INITIALIZED" c"hipErrorNotInitialized" c"initialization error",
    4 DEINITIALIZED c"CUDA_ERROR_DEINITIALIZED" c"hipErrorDeinitialized" c"driver shutting down",
    100 NO_DEVICE c"CUDA_ERROR_NO_DEVICE" c"hipErrorNoDevice" c"no device is detected",
    101 INVALID_DEVICE c"CUDA_ERROR_INVALID_DEVICE" c"hipErrorInvalidDevice" c"invalid device ordinal",
    201 INVALID_CONTEXT c"CUDA_ERROR_INVALID_CONTEXT" c"hipErrorInvalidContext" c"invalid device context",
    205 MAP_FAILED c"CUDA_ERROR_MAP_FAILED" c"hipErrorMapFailed" c"mapping failed",
    208 ALREADY_MAPPED c"CUDA_ERROR_ALREADY_MAPPED" c"hipErrorAlreadyMapped" c"resource already mapped",
    214 ECC c"CUDA_ERROR_ECC_UNCORRECTABLE" c"hipErrorECCNotCorrectable" c"uncorrectable ECC error",
    217 NO_PEER_ACCESS c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED" c"hipErrorPeerAccessUnsupported" c"peer access is not supported between these two devices",
    226 CONTAINED c"CUDA_ERROR_CONTAINED" c"hipErrorUnknown" c"invalid access of peer GPU memory over NVLink",
    304 OPERATING_SYSTEM c"CUDA_ERROR_OPERATING_SYSTEM" c"hipErrorOperatingSystem" c"OS call failed",
    400 INVALID_HANDLE c"CUDA_ERROR_INVALID_HANDLE" c"hipErrorInvalidHandle" c"invalid resource handle",
    401 ILLEGAL_STATE c"CUDA_ERROR_ILLEGAL_STATE" c"hipErrorIllegalState" c"the operation cannot be performed in the present state",
    500 NOT_FOUND c"CUDA_ERROR_NOT_FOUND" c"hipErrorNotFound" c"named symbol not found",
    600 NOT_READY c"CUDA_ERROR_NOT_READY" c"hipErrorNotReady" c"device not ready",
    700 ILLEGAL_ADDRESS c"CUDA_ERROR_ILLEGAL_ADDRESS" c"hipErrorIllegalAddress" c"an illegal memory access was encountered",
    704 PEER_ENABLED c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED" c"hipErrorPeerAccessAlreadyEnabled" c"peer access is already enabled",
    705 PEER_NOT_ENABLED c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED" c"hipErrorPeerAccessNotEnabled" c"peer access has not been enabled",
    709 CONTEXT_DESTROYED c"CUDA_ERROR_CONTEXT_IS_DESTROYED" c"hipErrorContextIsDestroyed" c"context is destroyed",
    712 ALREADY_REGISTERED c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED" c"hipErrorHostMemoryAlreadyRegistered" c"part of the range is already registered",
    713 NOT_REGISTERED c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED" c"hipErrorHostMemoryNotRegistered" c"the pointer is not registered",
    719 LAUNCH_FAILED c"CUDA_ERROR_LAUNCH_FAILED" c"hipErrorLaunchFailure" c"unspecified launch failure",
    721 TENSOR_MEMORY_LEAK c"CUDA_ERROR_TENSOR_MEMORY_LEAK" c"hipErrorUnknown" c"tensor memory not completely freed",
    800 NOT_PERMITTED c"CUDA_ERROR_NOT_PERMITTED" c"hipErrorUnknown" c"operation not permitted",
    801 NOT_SUPPORTED c"CUDA_ERROR_NOT_SUPPORTED" c"hipErrorNotSupported" c"operation not supported",
    900 CAPTURE_UNSUPPORTED c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" c"hipErrorStreamCaptureUnsupported" c"operation not permitted when stream is capturing",
    901 CAPTURE_INVALIDATED c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED" c"hipErrorStreamCaptureInvalidated" c"operation failed due to a previous error during capture",
    906 CAPTURE_IMPLICIT c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" c"hipErrorStreamCaptureImplicit" c"the legacy stream would depend on a capturing blocking stream",
    999 UNKNOWN c"CUDA_ERROR_UNKNOWN" c"hipErrorUnknown" c"unknown error",
}

impl Error {
    pub fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }
}
