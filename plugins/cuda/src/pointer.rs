//! What a pointer is, from one query. The query works on any address and starts nothing.

use std::ffi::c_int;

use memlane_plugin_api::abi::{Growable, MEMORY_COMPOSITE};
use memlane_plugin_api::vendor::Codes;
use memlane_plugin_api::{Allocation, Result};
use memlane_plugin_gpu::{DEVICE, MANAGED, PINNED, join};

use crate::driver::Cuda;
use crate::error::is_sticky;
use crate::sys::*;

/// The attributes of a mapping came with this version, and go last in the query.
const MAPPINGS_SINCE: c_int = 12000;

impl Cuda {
    /// The first `count` of the attributes, or zeroes if the driver is not running. The driver
    /// writes as little as a byte of each, which is the low end on every machine that it serves.
    #[inline]
    pub(crate) fn attributes<const N: usize>(
        &self,
        names: &[c_int; N],
        count: usize,
        address: u64,
    ) -> Result<[u64; N]> {
        let mut values = [0u64; N];
        let first = values.as_mut_ptr();
        let mut places: [_; N] = std::array::from_fn(|index| first.wrapping_add(index).cast());
        let (count, places) = (count.min(N) as u32, places.as_mut_ptr());
        // SAFETY: there is a place of eight bytes for each attribute, and none is larger.
        match unsafe { (self.api.cuPointerGetAttributes)(count, names.as_ptr(), places, address) } {
            CUDA_SUCCESS => Ok(values),
            CUDA_ERROR_NOT_INITIALIZED => Ok([0; N]),
            code => self.explain(code).map(|()| [0; N]),
        }
    }

    /// A driver that could not start or has shut down has no memory. Any other failure leaves the
    /// pointer unknown, and taking it for a host pointer would be a guess.
    #[cold]
    fn explain(&self, code: CUresult) -> Result<()> {
        // SAFETY: the output is a local.
        if is_sticky(code) || unsafe { (self.api.cuDeviceGetCount)(&mut 0) } == CUDA_SUCCESS {
            return Err(self.api.failure("cuPointerGetAttributes", code));
        }
        Ok(())
    }

    /// The allocation at `address`, and the end of the address range that it is mapped into.
    #[inline]
    fn allocation(&self, address: u64) -> Result<Option<(Allocation, u64)>> {
        const NAMES: [c_int; 9] = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        let count = NAMES.len() - if self.version < MAPPINGS_SINCE { 2 } else { 0 };
        let [
            memory_type,
            managed,
            identity,
            base,
            length,
            context,
            pool,
            mapped,
            mapped_length,
        ] = self.attributes(&NAMES, count, address)?;
        if memory_type == 0 {
            return Ok(None);
        }
        let is_virtual = context == 0 && pool == 0 && managed == 0;
        let mut allocation = Allocation {
            kind: match (managed, memory_type as u32) {
                (1.., _) => MANAGED,
                // Virtual memory on the host is not mapped for the CPU unless its owner asks.
                (_, CU_MEMORYTYPE_HOST) if !is_virtual => PINNED,
                _ => DEVICE,
            },
            identity,
            base,
            length,
            ..Allocation::EMPTY
        };
        // For virtual memory, the range is the whole reservation.
        if is_virtual && mapped_length == 0 {
            allocation.flags = MEMORY_COMPOSITE as u32;
            (allocation.base, allocation.length) = (address, base + length - address);
        } else if is_virtual {
            allocation.base = base.max(mapped);
            allocation.length = (base + length).min(mapped + mapped_length) - allocation.base;
        }
        Ok(Some((allocation, base + length)))
    }

    /// The allocation that holds the range, or as much of it as is mapped.
    #[inline(never)]
    pub(crate) fn extent(&self, address: u64, length: u64) -> Result<Option<Allocation>> {
        let Some((found, limit)) = self.allocation(address)? else {
            return Ok(None);
        };
        let chunk_at = |at| Ok(self.allocation(at)?.map(|(chunk, _)| chunk));
        join(found, limit.min(address.saturating_add(length)), chunk_at).map(Some)
    }
}
