//! CUDA's device queries. A `CUdevice` is its ordinal.

use std::ffi::c_char;

use super::enter_started as enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::Gpu;

fn attribute(gpu: &Gpu, attribute: u32, ordinal: i32) -> Result<i32> {
    let device = gpu.device(ordinal)?;
    Ok(match attribute {
        10 => 32,                                           // WARP_SIZE
        11 => i32::MAX,                                     // MAX_PITCH
        16 => 1,                                            // MULTIPROCESSOR_COUNT
        33 => device.pci_bus().into(),                      // PCI_BUS_ID
        40 => 2,                                            // ASYNC_ENGINE_COUNT
        75 => 8,                                            // COMPUTE_CAPABILITY_MAJOR
        118 => 100 * i32::from(gpu.settings.rdma_ordering), // GPU_DIRECT_RDMA_WRITES_ORDERING
        122 | 123 => gpu.settings.stream_memops.into(),     // 64-bit and NOR stream operations
        124 => gpu.settings.dma_buf.into(),                 // DMA_BUF_SUPPORTED
        134 => -1,                                          // HOST_NUMA_ID
        // Mapped host memory, unified addressing, managed memory and host registration
        19 | 41 | 83 | 89 | 91 | 99 => 1,
        // Virtual memory and pools, both with descriptors
        102 | 103 | 115 | 119 => 1,
        // GPUDirect RDMA, whose writes the host can flush
        110 | 116 | 117 => 1,
        1..=147 => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}

export!(
    fn cuDeviceGetCount(gpu: &mut Gpu, count: Out<i32>) -> Result {
        count.set(gpu.visible.len() as i32)
    }

    fn cuDeviceGet(gpu: &mut Gpu, device: Out<i32>, ordinal: i32) -> Result {
        gpu.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(gpu: &mut Gpu, name: Out<u8>, capacity: i32, device: i32) -> Result {
        name.set_text(capacity.max(0) as usize, gpu.device(device)?.name())
    }

    fn cuDeviceGetUuid(gpu: &mut Gpu, uuid: Out<[u8; 16]>, device: i32) -> Result {
        uuid.set(gpu.device(device)?.uuid())
    }

    fn cuDeviceGetUuid_v2(gpu: &mut Gpu, uuid: Out<[u8; 16]>, device: i32) -> Result {
        uuid.set(gpu.device(device)?.uuid())
    }

    fn cuDeviceGetPCIBusId(gpu: &mut Gpu, text: Out<u8>, capacity: i32, device: i32) -> Result {
        let address = gpu.device(device)?.pci_address();
        text.set_text(capacity.max(0) as usize, &address.to_uppercase())
    }

    fn cuDeviceGetByPCIBusId(gpu: &mut Gpu, device: Out<i32>, text: In<c_char>) -> Result {
        device.set(gpu.ordinal_at(&text.text()?)?)
    }

    fn cuDeviceTotalMem_v2(gpu: &mut Gpu, bytes: Out<usize>, device: i32) -> Result {
        gpu.device(device)?;
        bytes.set(gpu.settings.memory)
    }

    fn cuDeviceGetAttribute(gpu: &mut Gpu, value: Out<i32>, which: u32, device: i32) -> Result {
        value.set(attribute(gpu, which, device)?)
    }

    fn cuDeviceCanAccessPeer(gpu: &mut Gpu, can: Out<i32>, device: i32, peer: i32) -> Result {
        can.set(gpu.are_peers(device, peer)?.into())
    }

    fn cuDeviceGetP2PAttribute(
        gpu: &mut Gpu,
        value: Out<i32>,
        which: u32,
        from: i32,
        to: i32,
    ) -> Result {
        const ACCESS_SUPPORTED: u32 = 2;
        const NATIVE_ATOMIC_SUPPORTED: u32 = 3;
        Error::INVALID_DEVICE.unless(from != to)?;
        let has_it = which == ACCESS_SUPPORTED
            || which == NATIVE_ATOMIC_SUPPORTED && gpu.settings.fast_links;
        value.set((gpu.are_peers(from, to)? && has_it).into())
    }

    fn cuFlushGPUDirectRDMAWrites(gpu: &mut Gpu, target: u32, scope: u32) -> Result {
        gpu.current()?;
        Error::INVALID_VALUE.unless(target == 0 && [100, 200].contains(&scope))
    }
);
