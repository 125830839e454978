//! Turns HIP's codes into errors that say whose fault they are. HIP remembers each thread's last
//! code for the application to check, so ours are taken back.

use std::ffi::CStr;

use memlane_plugin_api::vendor::Codes;
use memlane_plugin_api::{Error, Status};

use crate::sys::*;

impl Codes for HipApi {
    fn tolerate(&self, code: hipError_t) {
        // HIP 7 does not remember "not ready", so the last error may be the application's.
        // SAFETY: neither takes arguments.
        unsafe {
            if (self.hipPeekAtLastError)() == code {
                (self.hipGetLastError)();
            }
        }
    }

    #[cold]
    #[allow(non_upper_case_globals, reason = "the names are the header's")]
    fn failure(&self, function: &str, code: hipError_t) -> Error {
        // SAFETY: HIP returns a static string.
        let name = unsafe {
            let name = (self.hipGetErrorName)(code);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let what = format!("{} ({code})", name.as_deref().unwrap_or("a HIP error"));
        if is_sticky(code) {
            let message = format!(
                "the GPU reports {what}, an asynchronous error from earlier work such as one of \
                 the application's kernels; {function} only met it. AMD_SERIALIZE_KERNEL=3 finds \
                 its source"
            );
            return Error::new(Status::DEVICE, message);
        }
        self.tolerate(code);
        let status = match code {
            hipErrorOutOfMemory => Status::NO_MEMORY,
            hipErrorNotSupported => Status::UNSUPPORTED,
            _ => Status::DEVICE,
        };
        Error::new(status, format!("{function} failed with {what}"))
    }
}

/// Whether the code reports earlier device work.
fn is_sticky(code: hipError_t) -> bool {
    [
        hipErrorECCNotCorrectable,
        hipErrorIllegalAddress,
        hipErrorLaunchTimeOut,
        hipErrorAssert,
        hipErrorLaunchFailure,
    ]
    .contains(&code)
}
