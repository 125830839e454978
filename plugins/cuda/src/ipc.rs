//! The three ways in which CUDA shares an allocation: a legacy handle, a descriptor of virtual
//! memory, and a descriptor of a pool. Whatever a failed import has made is undone.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};

use memlane_plugin_api::{Error, Result, Status, vendor_call as call};
use memlane_plugin_gpu::{Mapping, Place, Shared, VIRTUAL, VendorHandle, adopt};

use crate::access::full_access;
use crate::driver::Cuda;
use crate::sys::*;

const LEGACY: u32 = 0;
pub(crate) const POOL: u32 = 2;

const DESCRIPTOR: c_int = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

impl Cuda {
    pub(crate) fn export_allocation(&self, base: u64) -> Result<Shared> {
        let names = [
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let [legacy, allowed, pool] = self.attributes(&names, names.len(), base)?;
        if legacy == 0 && allowed & DESCRIPTOR as u64 == 0 {
            let message = "the allocation cannot be exported; create it, or its pool, with \
                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR";
            return Err(Error::new(Status::UNSUPPORTED, message));
        }
        let (api, mut handle, mut raw) = (&self.api, VendorHandle([0; 64]), -1);
        let out = (&raw mut raw).cast();
        // SAFETY: the outputs are locals, and a descriptor is adopted only after it was made.
        let (method, descriptor) = unsafe {
            if legacy != 0 {
                call!(api, cuIpcGetMemHandle?(&mut handle, base))?;
                (LEGACY, None)
            } else if pool != 0 {
                call!(
                    api,
                    cuMemPoolExportToShareableHandle?(out, pool, DESCRIPTOR, 0)
                )?;
                let descriptor = adopt(raw);
                call!(api, cuMemPoolExportPointer?(&mut handle, base))?;
                (POOL, Some(descriptor))
            } else {
                let mut memory = 0;
                call!(api, cuMemRetainAllocationHandle?(&mut memory, base))?;
                let made = call!(
                    api,
                    cuMemExportToShareableHandle?(out, memory, DESCRIPTOR, 0)
                );
                _ = call!(api, cuMemRelease?(memory));
                (VIRTUAL, Some(made.map(|()| adopt(raw))?))
            }
        };
        Ok(Shared {
            method,
            handle,
            descriptor,
        })
    }

    pub(crate) fn open_allocation(
        &self,
        place: Place,
        shared: Shared,
        length: u64,
    ) -> Result<Option<Mapping>> {
        let (address, owner) = match (shared.method, &shared.descriptor) {
            (LEGACY, None) => match self.open_legacy(shared.handle)? {
                Some(address) => (address, 0),
                None => return Ok(None),
            },
            (POOL, Some(descriptor)) => self.open_pooled(place, descriptor, shared.handle)?,
            _ => return Err(Error::unsupported("the peer's way of sharing CUDA memory")),
        };
        Ok(Some(Mapping {
            method: shared.method,
            address,
            length,
            owner,
        }))
    }

    fn open_legacy(&self, handle: VendorHandle) -> Result<Option<u64>> {
        let (mut address, flags) = (0, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        let blocked = CUDA_ERROR_ALREADY_MAPPED;
        // SAFETY: the output is a local, and the driver checks the handle.
        let opened = unsafe {
            call!(self.api, cuIpcOpenMemHandle_v2?(&mut address, handle, flags), or blocked)
        };
        Ok(opened?.then_some(address))
    }

    /// # Safety
    /// The addresses are reserved, and nothing is mapped there.
    pub(crate) unsafe fn map_virtual(
        &self,
        place: Place,
        at: u64,
        length: usize,
        chunk: &OwnedFd,
    ) -> Result<()> {
        let (api, chunk, mut memory) = (&self.api, chunk.as_raw_fd() as usize, 0);
        // SAFETY: the output is a local, and each step uses or undoes only what the ones before it
        // made. The mapping holds the memory once the handle is released.
        unsafe {
            call!(
                api,
                cuMemImportFromShareableHandle?(&mut memory, chunk, DESCRIPTOR)
            )?;
            let mapped = call!(api, cuMemMap?(at, length, 0, memory, 0));
            _ = call!(api, cuMemRelease?(memory));
            mapped?;
            call!(api, cuMemSetAccess?(at, length, &full_access(place), 1))
                .inspect_err(|_| _ = call!(api, cuMemUnmap?(at, length)))
        }
    }

    fn open_pooled(
        &self,
        place: Place,
        descriptor: &OwnedFd,
        mut handle: VendorHandle,
    ) -> Result<(u64, CUmemoryPool)> {
        let (api, descriptor) = (&self.api, descriptor.as_raw_fd() as usize);
        let (mut pool, mut address) = (0, 0);
        // SAFETY: the outputs are locals, and the pool is used only after it was made.
        unsafe {
            call!(
                api,
                cuMemPoolImportFromShareableHandle?(&mut pool, descriptor, DESCRIPTOR, 0)
            )?;
            call!(api, cuMemPoolSetAccess?(pool, &full_access(place), 1))
                .and_then(|()| {
                    call!(
                        api,
                        cuMemPoolImportPointer?(&mut address, pool, &mut handle)
                    )
                })
                .inspect_err(|_| _ = call!(api, cuMemPoolDestroy?(pool)))?;
        }
        Ok((address, pool))
    }

    /// # Safety
    /// `open_allocation` made the mapping in the current context, and nothing uses it.
    pub(crate) unsafe fn close_allocation(&self, mapping: Mapping) {
        // SAFETY: the caller's promise. Only a failed context refuses, and it frees everything.
        unsafe {
            match mapping.method {
                LEGACY => _ = call!(self.api, cuIpcCloseMemHandle?(mapping.address)),
                _ => {
                    _ = call!(self.api, cuMemFree_v2(mapping.address));
                    _ = call!(self.api, cuMemPoolDestroy?(mapping.owner));
                }
            }
        }
    }
}
