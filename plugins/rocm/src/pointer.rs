//! What a pointer is. Asking HIP would start the driver, so HSA is asked first, and HIP only about
//! memory that HSA knows.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memlane_plugin_api::abi::Growable;
use memlane_plugin_api::vendor::{Binding, Late, Library};
use memlane_plugin_api::{Allocation, Error, Result, Status, vendor_call as call};
use memlane_plugin_gpu::{Calls, DEVICE, Driver, MANAGED, PINNED, classify_unbound, join, shield};

use crate::driver::Hip;
use crate::sys::*;

pub static HSA: Late<HsaApi> = Late::new();

/// Lengths by address. Where the kernel migrates pages itself, managed memory is ordinary host
/// memory to HSA. That serves for the application's, but what `allocate` returns must be found.
static OUR_MANAGED: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
static ANY_MANAGED: AtomicBool = AtomicBool::new(false);

impl Binding for HsaApi {
    const NAMES: &'static [&'static CStr] = &[c"libhsa-runtime64.so.1"];

    fn bind(library: Library) -> Result<Self> {
        Self::look_up(library)
    }
}

fn our_managed() -> MutexGuard<'static, BTreeMap<u64, u64>> {
    OUR_MANAGED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn remember_managed(address: u64, length: u64) {
    our_managed().insert(address, length);
    // Whoever classifies the address has it from this thread, and so sees the flag.
    ANY_MANAGED.store(true, Ordering::Relaxed);
}

pub fn forget_managed(address: u64) {
    our_managed().remove(&address);
}

fn is_our_managed(address: u64) -> bool {
    let covers = |(base, length): (&u64, &u64)| address - base < *length;
    ANY_MANAGED.load(Ordering::Relaxed)
        && (our_managed().range(..=address).next_back()).is_some_and(covers)
}

#[inline]
pub fn classify(address: u64, length: u64) -> Result<Option<Allocation>> {
    match HSA.resident() {
        Some(Ok(hsa)) => ask(hsa, address, length),
        Some(Err(cause)) => classify_unbound("rocm", address, cause),
        None => Ok(None),
    }
}

#[inline]
fn pointer_info(hsa: &HsaApi, address: u64) -> (c_int, hsa_amd_pointer_info_t) {
    let mut info = hsa_amd_pointer_info_t {
        size: size_of::<hsa_amd_pointer_info_t>() as u32,
        ..Default::default()
    };
    // SAFETY: `info` has the size that it says, and the list of agents is not asked for.
    let status = unsafe { (hsa.hsa_amd_pointer_info)(address, &mut info, 0, 0, 0) };
    (status, info)
}

/// The types after IPC came with ROCm 7, and are reserved addresses and the chunks in them.
fn has_virtual_type(info: &hsa_amd_pointer_info_t) -> bool {
    info.r#type > HSA_EXT_POINTER_TYPE_IPC
}

pub fn is_virtual(hsa: &HsaApi, address: u64) -> bool {
    has_virtual_type(&pointer_info(hsa, address).1)
}

#[inline(never)]
fn ask(hsa: &HsaApi, address: u64, length: u64) -> Result<Option<Allocation>> {
    let (status, info) = pointer_info(hsa, address);
    match status {
        HSA_STATUS_SUCCESS
            if info.r#type != HSA_EXT_POINTER_TYPE_UNKNOWN || is_our_managed(address) => {}
        HSA_STATUS_SUCCESS | HSA_STATUS_ERROR_NOT_INITIALIZED => return Ok(None),
        _ if address == 0 => return Ok(None),
        _ => {
            let message = format!("hsa_amd_pointer_info failed with status {status}");
            return Err(Error::new(Status::DEVICE, message));
        }
    }
    let ask_hip = || {
        let hip = Hip::running()?;
        let found = hip.allocation(address, &info)?;
        if !has_virtual_type(&info) {
            return Ok(found);
        }
        // HIP gives each mapping of a chunk a new identity.
        join(found, address.saturating_add(length), |at| {
            let (_, info) = pointer_info(hsa, at);
            Ok((has_virtual_type(&info).then(|| hip.allocation(at, &info).ok())).flatten())
        })
    };
    match shield::<Hip, _>(Calls::Routine, ask_hip) {
        Err(_) if is_on_host(hsa, &info) => Ok(None),
        found => found.map(Some),
    }
}

fn is_on_host(hsa: &HsaApi, info: &hsa_amd_pointer_info_t) -> bool {
    let mut device: c_int = -1;
    match info.r#type {
        HSA_EXT_POINTER_TYPE_UNKNOWN | HSA_EXT_POINTER_TYPE_LOCKED => return true,
        // SAFETY: the agent is HSA's own answer, and the attribute is an `int`.
        HSA_EXT_POINTER_TYPE_HSA => unsafe {
            (hsa.hsa_agent_get_info)(
                info.agentOwner,
                HSA_AGENT_INFO_DEVICE,
                (&raw mut device).cast(),
            );
        },
        _ => {}
    }
    device == HSA_DEVICE_TYPE_CPU
}

/// What HIP says about a pointer.
pub struct Attributes {
    pub kind: u32,
    pub device: i32,
    identity: u64,
    /// The low half of the allocation's length, which is all that some versions give.
    low_length: u32,
}

impl Hip {
    pub(crate) fn attributes(&self, address: u64) -> Result<Attributes> {
        const NAMES: [c_int; 5] = [
            HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            HIP_POINTER_ATTRIBUTE_MEMORY_TYPE,
            HIP_POINTER_ATTRIBUTE_IS_MANAGED,
            HIP_POINTER_ATTRIBUTE_BUFFER_ID,
            HIP_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let host = self.dialect()?.hipMemoryTypeHost;
        let mut values = [u64::MAX, 0, 0, 0, 0];
        let first = values.as_mut_ptr();
        let mut places: [_; 5] = std::array::from_fn(|index| first.wrapping_add(index).cast());
        let (names, places) = (NAMES.as_ptr(), places.as_mut_ptr());
        // SAFETY: there is a place of eight bytes for each attribute, and none is larger.
        unsafe {
            call!(
                self.api,
                hipDrvPointerGetAttributes(5, names, places, address)
            )
        }?;
        let [device, memory_type, managed, identity, length] = values;
        // The call succeeds on memory that HIP does not know.
        if (device as i32) < 0 {
            let message = "the GPU memory is unknown to HIP: it was freed, or allocated through \
                           HSA alone; allocate it with hipMalloc";
            return Err(Error::new(Status::UNSUPPORTED, message));
        }
        Ok(Attributes {
            kind: match managed {
                0 if memory_type as u32 == host => PINNED,
                0 => DEVICE,
                _ => MANAGED,
            },
            device: device as i32,
            // HIP counts from zero, which is no identity.
            identity: identity + 1,
            low_length: length as u32,
        })
    }

    #[inline(never)]
    fn allocation(&self, address: u64, info: &hsa_amd_pointer_info_t) -> Result<Allocation> {
        let found = self.attributes(address)?;
        let exact = exact_length(info.sizeInBytes, found.low_length);
        let (base, length) = match (info.r#type, exact) {
            (HSA_EXT_POINTER_TYPE_HSA, Some(exact)) => (info.agentBaseAddress, exact),
            (HSA_EXT_POINTER_TYPE_LOCKED, _) => (info.hostBaseAddress, info.sizeInBytes),
            _ => self.range(address)?,
        };
        Ok(Allocation {
            kind: found.kind,
            identity: found.identity,
            base,
            length,
            ..Allocation::EMPTY
        })
    }

    /// Managed memory that HSA does not know, because the kernel migrates its pages.
    pub(crate) fn migrated(&self, address: u64) -> Option<Allocation> {
        // Asked for the type of a pointer that it does not know, HIP would read through it.
        self.range(address).ok()?;
        let found = self.allocation(address, &hsa_amd_pointer_info_t::default());
        found.ok().filter(|found| found.kind == MANAGED)
    }
}

/// The length that has these low bits and that HSA rounded up to `rounded`. `None` if they are too
/// far apart for rounding, as when HIP carves several allocations out of one of HSA's.
fn exact_length(rounded: u64, low: u32) -> Option<u64> {
    let padding = (rounded as u32).wrapping_sub(low);
    (rounded.checked_sub(padding.into())).filter(|_| padding < 4096)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_beyond_four_gibibytes_are_recovered() {
        assert_eq!(exact_length(4096, 1000), Some(1000));
        assert_eq!(
            exact_length((5 << 30) + 4096, (1 << 30) + 1),
            Some((5 << 30) + 1)
        );
        assert_eq!(exact_length(8 << 30, u32::MAX), Some((8 << 30) - 1));
        assert_eq!(exact_length(4096, 8192), None);
        assert_eq!(exact_length(2 << 20, 1000), None);
    }
}
