//! Lets one device reach another's memory. Peer access covers only ordinary allocations: a pool, or
//! a range of virtual memory, needs a grant for each device.

use memlane_plugin_api::{Error, Result, vendor_call as call};
use memlane_plugin_gpu::Place;

use crate::driver::Cuda;
use crate::sys::*;

pub(crate) fn full_access(place: Place) -> CUmemAccessDesc {
    CUmemAccessDesc {
        location: CUmemLocation {
            r#type: CU_MEM_LOCATION_TYPE_DEVICE,
            id: place.device,
        },
        flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

/// An import may be written to, and a grant that the application has limited is not ours to widen.
fn is_missing(granted: u64) -> Result<bool> {
    if granted != 0 && granted != CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64 {
        return Err(Error::unsupported(
            "mapping memory that this device may only read",
        ));
    }
    Ok(granted == 0)
}

impl Cuda {
    /// A grant that exists is kept: it may be the application's, and making one is slow.
    pub(crate) fn grant(&self, near: Place, holder: Place, base: u64, length: u64) -> Result<()> {
        let names = [
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let [context, pool] = self.attributes(&names, names.len(), base)?;
        let (api, mut access) = (&self.api, full_access(near));
        // SAFETY: the outputs are locals, and the driver checks the handles and the range.
        unsafe {
            if pool != 0 {
                let mut granted = 0;
                call!(
                    api,
                    cuMemPoolGetAccess?(&mut granted, pool, &mut access.location)
                )?;
                if is_missing(granted as u64)? {
                    call!(api, cuMemPoolSetAccess?(pool, &access, 1))?;
                }
            } else if context == 0 {
                let mut at = base;
                while at < base + length {
                    let chunk = self.extent(at, 1)?.map_or(length, |chunk| chunk.length);
                    let (mut granted, chunk) = (0, chunk.clamp(1, base + length - at));
                    call!(api, cuMemGetAccess?(&mut granted, &access.location, at))?;
                    if is_missing(granted)? {
                        call!(api, cuMemSetAccess?(at, chunk as usize, &access, 1))?;
                    }
                    at += chunk;
                }
            } else {
                let enabled = CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
                call!(api, cuCtxEnablePeerAccess(holder.handle, 0), or enabled)?;
            }
        }
        Ok(())
    }
}
