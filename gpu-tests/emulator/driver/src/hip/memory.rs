//! HIP's ways to allocate and to share memory.

use super::{enter, version};
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::ipc::IpcHandle;
use crate::model::memory::Kind;
use crate::model::virtual_memory::{GRANULARITY, Grant, Properties};
use crate::model::{Gpu, Handle};

const SIGNAL_MEMORY: u32 = 2;

/// Unlike CUDA, HIP answers a request for no bytes with a null pointer.
fn allocate(gpu: &mut Gpu, address: Out<usize>, kind: Kind, size: usize) -> Result {
    address.set(if size == 0 {
        0
    } else {
        gpu.allocate(kind, size)?
    })
}

/// Either of HIP's calls frees either kind of memory.
fn free(gpu: &mut Gpu, address: usize) -> Result {
    match gpu.region(address).map(|region| region.kind) {
        _ if address == 0 => Ok(()),
        Ok(Kind::Pinned) => gpu.release_host(address, Kind::Pinned),
        _ => gpu.free(address),
    }
}

/// ROCm 5.2 exports these symbols without implementing them.
fn virtual_memory() -> Result {
    Error::NOT_SUPPORTED.unless(version() > 5)
}

export!(
    fn hipMemGetInfo(gpu: &mut Gpu, free: Out<usize>, total: Out<usize>) -> Result {
        let (_, device) = gpu.current()?;
        free.set(gpu.free_bytes(device))?;
        total.set(gpu.settings.memory)
    }

    fn hipMalloc(gpu: &mut Gpu, address: Out<usize>, size: usize) -> Result {
        allocate(gpu, address, Kind::Device, size)
    }

    fn hipExtMallocWithFlags(
        gpu: &mut Gpu,
        address: Out<usize>,
        size: usize,
        flags: u32,
    ) -> Result {
        match flags {
            SIGNAL_MEMORY if size == 8 => allocate(gpu, address, Kind::Pinned, size),
            0 | 1 | 3 => allocate(gpu, address, Kind::Device, size),
            _ => Err(Error::INVALID_VALUE),
        }
    }

    fn hipMallocManaged(gpu: &mut Gpu, address: Out<usize>, size: usize, flags: u32) -> Result {
        Error::INVALID_VALUE.unless([1, 2].contains(&flags))?;
        address.set(gpu.allocate(Kind::Managed, size)?)
    }

    fn hipHostMalloc(gpu: &mut Gpu, address: Out<usize>, size: usize, _flags: u32) -> Result {
        allocate(gpu, address, Kind::Pinned, size)
    }

    fn hipFree(gpu: &mut Gpu, address: usize) -> Result {
        free(gpu, address)
    }

    fn hipHostFree(gpu: &mut Gpu, address: usize) -> Result {
        free(gpu, address)
    }

    fn hipHostRegister(gpu: &mut Gpu, address: usize, size: usize, _flags: u32) -> Result {
        gpu.register(address, size)
    }

    fn hipHostUnregister(gpu: &mut Gpu, address: usize) -> Result {
        gpu.release_host(address, Kind::Registered)
    }

    fn hipHostGetDevicePointer(
        gpu: &mut Gpu,
        out: Out<usize>,
        address: usize,
        flags: u32,
    ) -> Result {
        Error::INVALID_VALUE.unless(flags == 0 && gpu.region(address)?.is_host())?;
        out.set(address)
    }

    fn hipIpcGetMemHandle(gpu: &mut Gpu, handle: Out<IpcHandle>, address: usize) -> Result {
        handle.set(gpu.export(address)?)
    }

    fn hipIpcOpenMemHandle(
        gpu: &mut Gpu,
        address: Out<usize>,
        handle: IpcHandle,
        flags: u32,
    ) -> Result {
        let lazy_enable_peer_access = u32::from(version() > 5);
        Error::INVALID_VALUE.unless(flags == lazy_enable_peer_access)?;
        address.set(gpu.import(handle, true)?)
    }

    fn hipIpcCloseMemHandle(gpu: &mut Gpu, address: usize) -> Result {
        gpu.close_import(address)
    }

    fn hipMemGetHandleForAddressRange(
        gpu: &mut Gpu,
        fd: Out<i32>,
        address: usize,
        size: usize,
        handle_type: u32,
        _flags: u64,
    ) -> Result {
        Error::INVALID_VALUE.unless(handle_type == 1)?;
        fd.set(gpu.dma_buf(address, size)?)
    }

    fn hipDeviceGetDefaultMemPool(gpu: &mut Gpu, pool: Out<Handle>, ordinal: i32) -> Result {
        let device = gpu.device(ordinal)?;
        pool.set(gpu.default_pool(device))
    }

    fn hipMemPoolCreate(gpu: &mut Gpu, pool: Out<Handle>, properties: In<Properties>) -> Result {
        pool.set(gpu.create_pool(properties.get()?)?)
    }

    fn hipMemPoolDestroy(gpu: &mut Gpu, pool: Handle) -> Result {
        gpu.destroy_pool(pool)
    }

    fn hipMallocAsync(gpu: &mut Gpu, address: Out<usize>, size: usize, stream: Handle) -> Result {
        address.set(gpu.allocate_async(size, None, stream)?)
    }

    fn hipMallocFromPoolAsync(
        gpu: &mut Gpu,
        address: Out<usize>,
        size: usize,
        pool: Handle,
        stream: Handle,
    ) -> Result {
        address.set(gpu.allocate_async(size, Some(pool), stream)?)
    }

    fn hipFreeAsync(gpu: &mut Gpu, address: usize, stream: Handle) -> Result {
        gpu.free_async(address, stream)
    }

    fn hipMemGetAllocationGranularity(
        _: &mut Gpu,
        out: Out<usize>,
        _properties: usize,
        _option: u32,
    ) -> Result {
        virtual_memory()?;
        out.set(GRANULARITY)
    }

    fn hipMemAddressReserve(
        gpu: &mut Gpu,
        address: Out<usize>,
        size: usize,
        alignment: usize,
    ) -> Result {
        virtual_memory()?;
        address.set(gpu.reserve(size, alignment)?)
    }

    fn hipMemAddressFree(gpu: &mut Gpu, address: usize, size: usize) -> Result {
        gpu.unreserve(address, size)
    }

    fn hipMemCreate(
        gpu: &mut Gpu,
        handle: Out<Handle>,
        size: usize,
        properties: In<Properties>,
    ) -> Result {
        virtual_memory()?;
        handle.set(gpu.create_physical(size, properties.get()?)?)
    }

    fn hipMemRelease(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.release_physical(handle)
    }

    fn hipMemMap(
        gpu: &mut Gpu,
        address: usize,
        size: usize,
        offset: usize,
        handle: Handle,
    ) -> Result {
        gpu.map(address, size, offset, handle)
    }

    fn hipMemUnmap(gpu: &mut Gpu, address: usize, size: usize) -> Result {
        gpu.unmap(address, size)
    }

    fn hipMemSetAccess(
        gpu: &mut Gpu,
        address: usize,
        size: usize,
        grants: In<Grant>,
        count: usize,
    ) -> Result {
        gpu.set_access(address, size, &grants.array(count)?)
    }

    fn hipMemRetainAllocationHandle(gpu: &mut Gpu, handle: Out<Handle>, address: usize) -> Result {
        handle.set(gpu.retain_physical(address)?)
    }

    fn hipMemExportToShareableHandle(
        gpu: &mut Gpu,
        fd: Out<i32>,
        handle: Handle,
        handle_type: u32,
    ) -> Result {
        fd.set(gpu.export_physical(handle, handle_type)?)
    }

    /// Up to ROCm 7.0 this takes the descriptor's address, where CUDA takes its value.
    fn hipMemImportFromShareableHandle(
        gpu: &mut Gpu,
        handle: Out<Handle>,
        fd: In<i32>,
        handle_type: u32,
    ) -> Result {
        virtual_memory()?;
        handle.set(gpu.import_physical(fd.get()?, handle_type)?)
    }
);
