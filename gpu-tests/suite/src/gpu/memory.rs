//! The application's memory, by each of the vendors' ways to get it.

use std::sync::OnceLock;

use super::Gpu;
use crate::call;

/// A way to get memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Ordinary pages.
    Host,
    /// Page-locked host memory.
    Pinned,
    /// Managed memory.
    Managed,
    /// Plain device memory.
    Device,
    /// From the default pool, which cannot be exported. CUDA only, like the next.
    Pool,
    /// From a pool that was created for export.
    SharedPool,
    /// Virtual memory that cannot be exported.
    Virtual,
    /// Virtual memory that was created for export.
    SharedVirtual,
    /// One virtual range over several allocations.
    Spanning,
}

/// Virtual memory is mapped in multiples of this.
pub const GRANULE: usize = 2 << 20;

impl Gpu {
    /// Allocates on this device, and leaves it current.
    pub fn allocate(&self, kind: Kind, length: usize) -> Memory {
        self.select();
        let (mut address, size, stream) = (0u64, length.max(1), self.stream);
        let out = &raw mut address;
        match kind {
            Kind::Host => return Memory::host(length),
            Kind::Pinned => call!(
                self,
                cuMemHostAlloc(out, size, 3),
                hipHostMalloc(out, size, 3)
            ),
            Kind::Managed => call!(
                self,
                cuMemAllocManaged(out, size, 1),
                hipMallocManaged(out, size, 1)
            ),
            Kind::Device => call!(self, cuMemAlloc_v2(out, size), hipMalloc(out, size)),
            Kind::Pool => call!(self, cuMemAllocAsync(out, size, stream)),
            Kind::SharedPool => call!(
                self,
                cuMemAllocFromPoolAsync(out, size, self.shared_pool(), stream)
            ),
            Kind::Virtual | Kind::SharedVirtual | Kind::Spanning => {
                let size = size.next_multiple_of(GRANULE);
                call!(
                    self,
                    cuMemAddressReserve(out, size, 0usize, 0u64, 0u64),
                    hipMemAddressReserve(out, size, 0usize, 0u64, 0u64)
                );
                for (offset, piece) in pieces(kind, size) {
                    self.map(address + offset, piece, kind != Kind::Virtual);
                }
            }
        }
        self.finish();
        Memory {
            address,
            length,
            kind,
            gpu: Some(*self),
        }
    }

    /// Puts new memory under a reserved range.
    pub fn map(&self, address: u64, length: usize, exportable: bool) {
        // `CUmemAllocationProp` and `CUmemAccessDesc`, or HIP's.
        let properties = [1, i32::from(exportable), 1, self.device, 0, 0, 0, 0];
        let (access, mut handle) = ([1, self.device, 3], 0u64);
        call!(
            self,
            cuMemCreate(&raw mut handle, length, properties.as_ptr(), 0u64),
            hipMemCreate(&raw mut handle, length, properties.as_ptr(), 0u64)
        );
        call!(
            self,
            cuMemMap(address, length, 0usize, handle, 0u64),
            hipMemMap(address, length, 0usize, handle, 0u64)
        );
        call!(self, cuMemRelease(handle), hipMemRelease(handle));
        call!(
            self,
            cuMemSetAccess(address, length, access.as_ptr(), 1usize),
            hipMemSetAccess(address, length, access.as_ptr(), 1usize)
        );
    }

    fn shared_pool(&self) -> usize {
        static POOLS: [OnceLock<usize>; 16] = [const { OnceLock::new() }; 16];
        *POOLS[self.device as usize].get_or_init(|| {
            // `CUmemPoolProps`.
            let (mut properties, mut pool) = ([0i32; 22], 0usize);
            properties[..4].copy_from_slice(&[1, 1, 1, self.device]);
            call!(self, cuMemPoolCreate(&raw mut pool, properties.as_ptr()));
            pool
        })
    }
}

/// The offset and length of each mapping in a virtual range.
fn pieces(kind: Kind, size: usize) -> impl Iterator<Item = (u64, usize)> {
    let step = if kind == Kind::Spanning {
        GRANULE
    } else {
        size
    };
    (0..size as u64)
        .step_by(step)
        .map(move |offset| (offset, step))
}

/// An allocation, which is freed on drop.
pub struct Memory {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub length: usize,
    /// How it was made.
    pub kind: Kind,
    /// Through which it is filled, read and freed, unless it is ordinary memory.
    pub gpu: Option<Gpu>,
}

impl Memory {
    /// Ordinary pages outside the heap, so that only the driver can tell what they are.
    pub fn host(length: usize) -> Self {
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: it maps new pages.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), length.max(1), access, flags, -1, 0) };
        assert_ne!(address, libc::MAP_FAILED);
        Self {
            address: address as u64,
            length,
            kind: Kind::Host,
            gpu: None,
        }
    }

    fn copy(&self, to: u64, from: u64, length: usize) {
        match self.gpu.filter(|_| self.kind != Kind::Pinned && length > 0) {
            Some(gpu) => {
                gpu.select();
                gpu.start_copy(to, from, length);
                gpu.finish();
            }
            // SAFETY: both are host ranges that the callers have checked.
            None => unsafe { (to as *mut u8).copy_from(from as *const u8, length) },
        }
    }

    /// Stores bytes at an offset, and waits until they are there.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.length);
        self.copy(
            self.address + offset as u64,
            bytes.as_ptr() as u64,
            bytes.len(),
        );
    }

    /// The bytes at an offset.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= self.length);
        let mut bytes = vec![0; length];
        self.copy(
            bytes.as_mut_ptr() as u64,
            self.address + offset as u64,
            length,
        );
        bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let address = self.address;
        // A failing case may still have requests on it.
        if std::thread::panicking() {
            return;
        }
        let Some(gpu) = self.gpu else {
            // SAFETY: `host` mapped the range.
            unsafe { libc::munmap(address as _, self.length.max(1)) };
            return;
        };
        gpu.select();
        match self.kind {
            Kind::Pinned => call!(gpu, cuMemFreeHost(address), hipHostFree(address)),
            Kind::Pool | Kind::SharedPool => {
                call!(gpu, cuMemFreeAsync(address, gpu.stream));
                gpu.finish();
            }
            Kind::Virtual | Kind::SharedVirtual | Kind::Spanning => {
                let size = self.length.max(1).next_multiple_of(GRANULE);
                for (offset, piece) in pieces(self.kind, size) {
                    call!(
                        gpu,
                        cuMemUnmap(address + offset, piece),
                        hipMemUnmap(address + offset, piece)
                    );
                }
                call!(
                    gpu,
                    cuMemAddressFree(address, size),
                    hipMemAddressFree(address, size)
                );
            }
            _ => call!(gpu, cuMemFree_v2(address), hipFree(address)),
        }
    }
}
