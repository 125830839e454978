//! CUDA's ways to hand memory to another process or a NIC.

use super::enter_started as enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::ipc::IpcHandle;
use crate::model::{Gpu, Handle};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
const DMA_BUF: u32 = 1;

export!(
    fn cuIpcGetMemHandle(gpu: &mut Gpu, handle: Out<IpcHandle>, address: usize) -> Result {
        handle.set(gpu.export(address)?)
    }

    fn cuIpcOpenMemHandle_v2(
        gpu: &mut Gpu,
        address: Out<usize>,
        handle: IpcHandle,
        flags: u32,
    ) -> Result {
        Error::INVALID_VALUE.unless(flags <= LAZY_ENABLE_PEER_ACCESS)?;
        address.set(gpu.import(handle, flags == LAZY_ENABLE_PEER_ACCESS)?)
    }

    fn cuIpcCloseMemHandle(gpu: &mut Gpu, address: usize) -> Result {
        gpu.close_import(address)
    }

    fn cuMemExportToShareableHandle(
        gpu: &mut Gpu,
        fd: Out<i32>,
        handle: Handle,
        handle_type: u32,
        _flags: u64,
    ) -> Result {
        fd.set(gpu.export_physical(handle, handle_type)?)
    }

    fn cuMemImportFromShareableHandle(
        gpu: &mut Gpu,
        handle: Out<Handle>,
        fd: usize,
        handle_type: u32,
    ) -> Result {
        handle.set(gpu.import_physical(fd as i32, handle_type)?)
    }

    fn cuMemPoolExportToShareableHandle(
        gpu: &mut Gpu,
        fd: Out<i32>,
        pool: Handle,
        handle_type: u32,
        _flags: u64,
    ) -> Result {
        fd.set(gpu.export_pool(pool, handle_type)?)
    }

    fn cuMemPoolImportFromShareableHandle(
        gpu: &mut Gpu,
        pool: Out<Handle>,
        fd: usize,
        handle_type: u32,
        _flags: u64,
    ) -> Result {
        pool.set(gpu.import_pool(fd as i32, handle_type)?)
    }

    fn cuMemPoolExportPointer(gpu: &mut Gpu, data: Out<IpcHandle>, address: usize) -> Result {
        data.set(gpu.export_pointer(address)?)
    }

    fn cuMemPoolImportPointer(
        gpu: &mut Gpu,
        address: Out<usize>,
        pool: Handle,
        data: In<IpcHandle>,
    ) -> Result {
        address.set(gpu.import_pointer(pool, data.get()?)?)
    }

    fn cuMemGetHandleForAddressRange(
        gpu: &mut Gpu,
        fd: Out<i32>,
        address: usize,
        size: usize,
        handle_type: u32,
        _flags: u64,
    ) -> Result {
        gpu.current()?;
        let aligned = (address | size).is_multiple_of(rustix::param::page_size());
        Error::INVALID_VALUE.unless(handle_type == DMA_BUF && aligned)?;
        fd.set(gpu.dma_buf(address, size)?)
    }
);
