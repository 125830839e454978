//! Shares the chunks of virtual memory, which HSA tells from other memory since ROCm 7.
//!
//! HSA exports them, because some versions of `hipMemRetainAllocationHandle` take no reference, so
//! that releasing their handle would free the application's memory.

use std::os::fd::{AsRawFd, OwnedFd};

use memlane_plugin_api::{Error, Result, Status, vendor_call as call};
use memlane_plugin_gpu::{Place, adopt};

use crate::driver::Hip;
use crate::sys::*;

/// From this version on, an import takes the descriptor's value and not its address.
const BY_VALUE_SINCE: i32 = 70_100_000;

pub fn export_chunk(hsa: &HsaApi, base: u64) -> Result<OwnedFd> {
    let (Some(retain), Some(export), Some(release)) = (
        hsa.hsa_amd_vmem_retain_alloc_handle,
        hsa.hsa_amd_vmem_export_shareable_handle,
        hsa.hsa_amd_vmem_handle_release,
    ) else {
        return Err(Error::unsupported(
            "with this HSA, exporting virtual memory",
        ));
    };
    let check = |status| match status {
        HSA_STATUS_SUCCESS => Ok(()),
        _ => {
            let message = format!("HSA cannot export virtual memory: status {status}");
            Err(Error::new(Status::DEVICE, message))
        }
    };
    let (mut memory, mut descriptor) = (0, -1);
    // SAFETY: the outputs are locals, and each is used only after it was made.
    unsafe {
        check(retain(&mut memory, base))?;
        let exported = check(export(&mut descriptor, memory, 0));
        release(memory);
        exported.map(|()| adopt(descriptor))
    }
}

impl Hip {
    /// # Safety
    /// The addresses are reserved, and nothing is mapped there.
    pub(crate) unsafe fn map_virtual(
        &self,
        place: Place,
        at: u64,
        length: usize,
        chunk: &OwnedFd,
    ) -> Result<()> {
        let (api, descriptor, mut memory) = (&self.api, chunk.as_raw_fd(), 0);
        let chunk = match self.version() >= BY_VALUE_SINCE {
            true => descriptor as usize,
            false => (&raw const descriptor).expose_provenance(),
        };
        let access = hipMemAccessDesc {
            location: hipMemLocation {
                r#type: hipMemLocationTypeDevice,
                id: place.device,
            },
            flags: hipMemAccessFlagsProtReadWrite,
        };
        let kind = hipMemHandleTypePosixFileDescriptor;
        // SAFETY: the output is a local, and each step uses or undoes only what the ones before it
        // made. The mapping holds the memory once the handle is released.
        unsafe {
            call!(
                api,
                hipMemImportFromShareableHandle?(&mut memory, chunk, kind)
            )?;
            let mapped = call!(api, hipMemMap?(at, length, 0, memory, 0));
            _ = call!(api, hipMemRelease?(memory));
            mapped?;
            call!(api, hipMemSetAccess?(at, length, &access, 1))
                .inspect_err(|_| _ = call!(api, hipMemUnmap?(at, length)))
        }
    }
}
