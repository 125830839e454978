//! CUDA's ways to allocate: plain, managed, pinned, stream-ordered and virtual memory.

use super::enter_started as enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::memory::Kind;
use crate::model::virtual_memory::{GRANULARITY, Grant, Location, Properties};
use crate::model::{Gpu, Handle};

fn default_pool(gpu: &mut Gpu, pool: Out<Handle>, ordinal: i32) -> Result {
    let device = gpu.device(ordinal)?;
    pool.set(gpu.default_pool(device))
}

export!(
    fn cuMemGetInfo_v2(gpu: &mut Gpu, free: Out<usize>, total: Out<usize>) -> Result {
        let (_, device) = gpu.current()?;
        free.set(gpu.free_bytes(device))?;
        total.set(gpu.settings.memory)
    }

    fn cuMemAlloc_v2(gpu: &mut Gpu, address: Out<usize>, size: usize) -> Result {
        address.set(gpu.allocate(Kind::Device, size)?)
    }

    fn cuMemAllocPitch_v2(
        gpu: &mut Gpu,
        address: Out<usize>,
        pitch: Out<usize>,
        width: usize,
        height: usize,
        _element: u32,
    ) -> Result {
        let row = width
            .checked_next_multiple_of(512)
            .ok_or(Error::OUT_OF_MEMORY)?;
        pitch.set(row)?;
        address.set(gpu.allocate(Kind::Device, row.saturating_mul(height))?)
    }

    fn cuMemAllocManaged(gpu: &mut Gpu, address: Out<usize>, size: usize, flags: u32) -> Result {
        Error::INVALID_VALUE.unless([1, 2].contains(&flags))?;
        address.set(gpu.allocate(Kind::Managed, size)?)
    }

    fn cuMemFree_v2(gpu: &mut Gpu, address: usize) -> Result {
        if address == 0 {
            Ok(())
        } else {
            gpu.free(address)
        }
    }

    fn cuMemAllocHost_v2(gpu: &mut Gpu, address: Out<usize>, size: usize) -> Result {
        address.set(gpu.allocate(Kind::Pinned, size)?)
    }

    fn cuMemHostAlloc(gpu: &mut Gpu, address: Out<usize>, size: usize, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags < 8)?;
        address.set(gpu.allocate(Kind::Pinned, size)?)
    }

    fn cuMemFreeHost(gpu: &mut Gpu, address: usize) -> Result {
        gpu.release_host(address, Kind::Pinned)
    }

    fn cuMemHostRegister_v2(gpu: &mut Gpu, address: usize, size: usize, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags < 16)?;
        gpu.register(address, size)
    }

    fn cuMemHostUnregister(gpu: &mut Gpu, address: usize) -> Result {
        gpu.release_host(address, Kind::Registered)
    }

    fn cuMemHostGetDevicePointer_v2(
        gpu: &mut Gpu,
        out: Out<usize>,
        address: usize,
        flags: u32,
    ) -> Result {
        gpu.current()?;
        Error::INVALID_VALUE.unless(flags == 0 && gpu.region(address)?.is_host())?;
        out.set(address)
    }

    fn cuDeviceGetDefaultMemPool(gpu: &mut Gpu, pool: Out<Handle>, ordinal: i32) -> Result {
        default_pool(gpu, pool, ordinal)
    }

    fn cuDeviceGetMemPool(gpu: &mut Gpu, pool: Out<Handle>, ordinal: i32) -> Result {
        default_pool(gpu, pool, ordinal)
    }

    fn cuMemPoolCreate(gpu: &mut Gpu, pool: Out<Handle>, properties: In<Properties>) -> Result {
        pool.set(gpu.create_pool(properties.get()?)?)
    }

    fn cuMemPoolDestroy(gpu: &mut Gpu, pool: Handle) -> Result {
        gpu.destroy_pool(pool)
    }

    fn cuMemPoolSetAccess(gpu: &mut Gpu, pool: Handle, grants: In<Grant>, count: usize) -> Result {
        gpu.set_pool_access(pool, &grants.array(count)?)
    }

    fn cuMemPoolGetAccess(
        gpu: &mut Gpu,
        flags: Out<u32>,
        pool: Handle,
        location: In<Location>,
    ) -> Result {
        // Open MPI asks this of every device pointer, with the null pool of ordinary memory.
        Error::INVALID_VALUE.unless(pool != 0)?;
        let device = gpu.locate(location.get()?)?;
        flags.set(gpu.pool(pool)?.access.get(&device).copied().unwrap_or(0))
    }

    fn cuMemAllocAsync(gpu: &mut Gpu, address: Out<usize>, size: usize, stream: Handle) -> Result {
        address.set(gpu.allocate_async(size, None, stream)?)
    }

    fn cuMemAllocFromPoolAsync(
        gpu: &mut Gpu,
        address: Out<usize>,
        size: usize,
        pool: Handle,
        stream: Handle,
    ) -> Result {
        address.set(gpu.allocate_async(size, Some(pool), stream)?)
    }

    fn cuMemFreeAsync(gpu: &mut Gpu, address: usize, stream: Handle) -> Result {
        gpu.free_async(address, stream)
    }

    fn cuMemGetAllocationGranularity(
        _: &mut Gpu,
        out: Out<usize>,
        properties: In<Properties>,
        _option: u32,
    ) -> Result {
        properties.get()?;
        out.set(GRANULARITY)
    }

    fn cuMemAddressReserve(
        gpu: &mut Gpu,
        address: Out<usize>,
        size: usize,
        alignment: usize,
        _hint: usize,
        flags: u64,
    ) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)?;
        address.set(gpu.reserve(size, alignment)?)
    }

    fn cuMemAddressFree(gpu: &mut Gpu, address: usize, size: usize) -> Result {
        gpu.unreserve(address, size)
    }

    fn cuMemCreate(
        gpu: &mut Gpu,
        handle: Out<Handle>,
        size: usize,
        properties: In<Properties>,
        flags: u64,
    ) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)?;
        handle.set(gpu.create_physical(size, properties.get()?)?)
    }

    fn cuMemRelease(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.release_physical(handle)
    }

    fn cuMemMap(
        gpu: &mut Gpu,
        address: usize,
        size: usize,
        offset: usize,
        handle: Handle,
        flags: u64,
    ) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)?;
        gpu.map(address, size, offset, handle)
    }

    fn cuMemUnmap(gpu: &mut Gpu, address: usize, size: usize) -> Result {
        gpu.unmap(address, size)
    }

    fn cuMemSetAccess(
        gpu: &mut Gpu,
        address: usize,
        size: usize,
        grants: In<Grant>,
        count: usize,
    ) -> Result {
        gpu.set_access(address, size, &grants.array(count)?)
    }

    fn cuMemGetAccess(
        gpu: &mut Gpu,
        flags: Out<u64>,
        location: In<Location>,
        address: usize,
    ) -> Result {
        flags.set(gpu.access(address, gpu.locate(location.get()?)?)?.into())
    }

    fn cuMemRetainAllocationHandle(gpu: &mut Gpu, handle: Out<Handle>, address: usize) -> Result {
        handle.set(gpu.retain_physical(address)?)
    }

    fn cuMemGetAllocationPropertiesFromHandle(
        gpu: &mut Gpu,
        out: Out<Properties>,
        handle: Handle,
    ) -> Result {
        out.set(gpu.properties(handle)?)
    }
);
