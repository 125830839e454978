//! Names a region's kind of memory and its device as libfabric does.

use std::ffi::{CStr, c_void};

use memlane_plugin_api::vendor::{Binding, Late, Library};
use memlane_plugin_api::{Error, Region, Result};

use crate::sys::{FI_HMEM_CUDA, FI_HMEM_ROCR, FI_HMEM_SYSTEM};

const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: i32 = 9;

/// `cuPointerGetAttributes`.
struct Cuda(unsafe extern "C" fn(u32, *const i32, *const *mut c_void, u64) -> i32);

impl Binding for Cuda {
    const NAMES: &'static [&'static CStr] = &[c"libcuda.so.1"];

    fn bind(library: Library) -> Result<Self> {
        // SAFETY: that is its type in `cuda.h`.
        unsafe { library.required("cuPointerGetAttributes") }.map(Self)
    }
}

/// The interface and the device's ordinal, which libfabric needs only for CUDA.
pub fn interface(region: &Region) -> Result<(i32, u64)> {
    static CUDA: Late<Cuda> = Late::new();
    match region.kind.as_str() {
        "host" => Ok((FI_HMEM_SYSTEM, 0)),
        "rocm" => Ok((FI_HMEM_ROCR, 0)),
        "cuda" => {
            let (mut ordinal, wanted) = (-1_i32, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
            // SAFETY: this one attribute is an `int`.
            unsafe { CUDA.load()?.0(1, &wanted, &(&raw mut ordinal).cast(), region.base) };
            let ordinal = u64::try_from(ordinal).map_err(|_| Error::unsupported("a freed buffer"));
            Ok((FI_HMEM_CUDA, ordinal?))
        }
        kind => Err(Error::unsupported(&format!("memory of the kind {kind}"))),
    }
}
