//! Turns the driver's codes into errors that say whose fault they are.

use std::ffi::CStr;

use memlane_plugin_api::vendor::Codes;
use memlane_plugin_api::{Error, Status};

use crate::sys::*;

/// Whether the code reports earlier device work, and will be returned by every call from now on.
pub fn is_sticky(code: CUresult) -> bool {
    matches!(
        code,
        CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            ..=CUDA_ERROR_LAUNCH_FAILED | CUDA_ERROR_TENSOR_MEMORY_LEAK
    )
}

impl Codes for Api {
    #[cold]
    fn failure(&self, function: &str, code: CUresult) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver stores a static string, or nothing.
        let name = unsafe {
            (self.cuGetErrorName)(code, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let what = format!("{} ({code})", name.as_deref().unwrap_or("a CUDA error"));
        if is_sticky(code) {
            let message = format!(
                "the GPU reports {what}, an asynchronous error from earlier work such as one of the \
             application's kernels; {function} only met it. CUDA_LAUNCH_BLOCKING=1 or \
             compute-sanitizer finds its source"
            );
            return Error::new(Status::DEVICE, message);
        }
        let status = match code {
            CUDA_ERROR_STUB_LIBRARY => {
                let path = self.library.path();
                let message = format!("{path} is the toolkit's stub, not a driver");
                return Error::new(Status::NOT_FOUND, message);
            }
            CUDA_ERROR_NO_DEVICE => {
                let message =
                    format!("the CUDA driver finds no device: {function} returned {what}");
                return Error::new(Status::NOT_FOUND, message);
            }
            CUDA_ERROR_OUT_OF_MEMORY => Status::NO_MEMORY,
            CUDA_ERROR_NOT_SUPPORTED => Status::UNSUPPORTED,
            _ => Status::DEVICE,
        };
        Error::new(status, format!("{function} failed with {what}"))
    }
}
