//! The SDK's driver primitives in HIP's terms. HIP has a current device where CUDA has a context.

use std::ffi::{CStr, c_int, c_uint};
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::OnceLock;

use memlane_plugin_api::abi::Growable;
use memlane_plugin_api::vendor::{Binding, Late, Library};
use memlane_plugin_api::{
    Allocation, CopyParams, DeviceInfo, Error, Facts, Region, Result, Status, vendor_call as call,
};
use memlane_plugin_gpu::{
    Calls, DEVICE, Driver, Event, MANAGED, Mapping, PINNED, Place, Process, Shared, Stream,
    VIRTUAL, VendorHandle, adopt,
};

use crate::pointer::{self, HSA};
use crate::sys::*;
use crate::virtual_memory::export_chunk;

static HIP: Late<Hip> = Late::new();

/// HIP compares flags as unsigned numbers, so a flag that wraps past a waiter would hold it for
/// ever. Waits stop this far before that.
const LAST_FLAG_VALUE: u32 = 0xffff_0000;

/// The HIP library.
pub struct Hip {
    pub(crate) api: HipApi,
    /// Asking for it starts the driver, so it is not asked for when binding.
    version: OnceLock<c_int>,
}

impl Binding for Hip {
    const NAMES: &'static [&'static CStr] = &[
        c"libamdhip64.so.7",
        c"libamdhip64.so.6",
        c"libamdhip64.so.5",
    ];

    fn bind(library: Library) -> Result<Self> {
        let (api, version) = (HipApi::look_up(library)?, OnceLock::new());
        Ok(Self { api, version })
    }
}

fn major(version: c_int) -> c_int {
    version / 10_000_000
}

impl Hip {
    pub(crate) fn version(&self) -> c_int {
        *self.version.get_or_init(|| {
            let mut version = 0;
            // SAFETY: the output is a local.
            unsafe { (self.api.hipRuntimeGetVersion)(&mut version) };
            version
        })
    }

    pub(crate) fn dialect(&self) -> Result<Dialect> {
        let major = major(self.version());
        Dialect::of(major).ok_or_else(|| {
            let path = self.api.library.path();
            let message = format!("{path} is HIP {major}, and only 5, 6 and 7 are known");
            Error::new(Status::UNSUPPORTED, message)
        })
    }

    /// Whether it is known to be at least this major version.
    fn is_at_least(&self, wanted: c_int) -> bool {
        (self.version.get()).is_some_and(|&version| major(version) >= wanted)
    }

    fn new_stream(&self, flags: c_uint) -> Result<Stream> {
        let mut stream = Stream(ptr::null_mut());
        // SAFETY: the output is a local.
        unsafe { call!(self.api, hipStreamCreateWithFlags(&mut stream, flags)) }.map(|()| stream)
    }

    fn current(&self) -> Result<i32> {
        let mut device = 0;
        // SAFETY: the output is a local.
        unsafe { call!(self.api, hipGetDevice(&mut device)) }.map(|()| device)
    }
}

/// Makes a name that is unique on the node. Some boards have no UUID, and the partitions of one
/// board share theirs, so the PCI address is mixed in.
fn mix_in(uuid: &mut [u8; 16], pci_address: &str) {
    for (index, byte) in pci_address.bytes().enumerate() {
        uuid[index % uuid.len()] ^= byte;
    }
}

// SAFETY: each answer is the driver's own. In the calls below, outputs are locals of the type that
// the header declares, and other arguments are valid by the contract of this trait.
#[allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the comment above covers each"
)]
unsafe impl Driver for Hip {
    const KINDS: [&'static str; 3] = ["rocm", "rocm-managed", "rocm-pinned"];
    const COPY_LANE: &'static str = "rocm_copy";
    const IPC_LANE: &'static str = "rocm_ipc";
    const LATENCY_NS: [u64; 3] = [10_000, 10_000, 8_000];
    const BANDWIDTH: [u64; 3] = [25_000_000_000, 25_000_000_000, 200_000_000_000];
    const CLOSE_WAITS: bool = true;
    // `HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS` is no help: a copy heeds it only after 6.2 and only if both
    // buffers have it, and it makes every fill return early.
    const COPIES_RETURN_EARLY: bool = true;
    const STREAMS_CARRY_DEVICE: bool = true;

    fn process() -> &'static Process {
        static PROCESS: Process = Process::new();
        &PROCESS
    }

    #[inline]
    fn running() -> Result<&'static Self> {
        let absent = || {
            let message = "AMD GPU memory needs HIP, which the application has not loaded";
            Error::new(Status::UNSUPPORTED, message)
        };
        let bound = HIP.resident().ok_or_else(absent)?;
        bound.as_ref().map_err(Error::clone)
    }

    fn start() -> Result<&'static Self> {
        let hip = HIP.load()?;
        HSA.load()?;
        hip.dialect()?;
        // Version 5 calls the lack of a device an invalid one.
        if !unsafe { call!(hip.api, hipInit(0), or hipErrorNoDevice, hipErrorInvalidDevice) }? {
            return Err(Error::new(Status::NOT_FOUND, "HIP finds no device"));
        }
        Ok(hip)
    }

    #[inline]
    fn classify(address: u64, length: u64) -> Result<Option<Allocation>> {
        pointer::classify(address, length)
    }

    fn classify_for_stream(address: u64) -> Result<Option<Allocation>> {
        match HIP.resident() {
            Some(Ok(hip)) => Ok(hip.migrated(address)),
            _ => Ok(None),
        }
    }

    fn facts(facts: &mut Facts<'_>) {
        match (HIP.resident(), HSA.resident()) {
            (Some(Err(error)), _) | (_, Some(Err(error))) => {
                facts.add("limitation", format_args!("ROCm is off: {error}"));
            }
            (Some(Ok(hip)), Some(Ok(hsa))) => {
                if let Some(&version) = hip.version.get() {
                    let minor = version / 100_000 % 100;
                    facts.add("driver", format_args!("HIP {}.{minor}", major(version)));
                }
                hip.api.library.report(HipApi::FUNCTIONS, facts);
                hsa.library.report(HsaApi::FUNCTIONS, facts);
            }
            _ => {}
        }
    }

    /// Before version 7, even a success replaces the last error.
    #[inline]
    fn would_erase_error(calls: Calls) -> bool {
        let Some(Ok(hip)) = HIP.resident() else {
            return false;
        };
        (calls == Calls::Refusable || !hip.is_at_least(7))
            && ![hipSuccess, hipErrorNotReady].contains(&unsafe { (hip.api.hipPeekAtLastError)() })
    }

    fn device_count(&self) -> Result<i32> {
        let mut count = 0;
        unsafe { call!(self.api, hipGetDeviceCount(&mut count), or hipErrorNoDevice) }?;
        Ok(count)
    }

    fn device_info(&self, device: i32) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::EMPTY;
        let room = info.name.text.len() as c_int - 1;
        let name = info.name.text.as_mut_ptr().cast();
        let address = info.pci_address.text.as_mut_ptr().cast();
        unsafe {
            call!(self.api, hipDeviceGetName(name, room, device))?;
            call!(self.api, hipDeviceGetPCIBusId(address, room, device))?;
            _ = call!(self.api, hipDeviceGetUuid?(&mut info.uuid, device));
        }
        info.pci_address.text.make_ascii_lowercase();
        mix_in(&mut info.uuid, info.pci_address.as_str());
        Ok(info)
    }

    fn can_access(&self, device: i32, peer: i32) -> Result<bool> {
        let mut can = 0;
        unsafe { call!(self.api, hipDeviceCanAccessPeer(&mut can, device, peer)) }?;
        Ok(can != 0)
    }

    fn is_behind_pcie(&self, device: i32, peer: i32) -> bool {
        let (mut link, mut hops) = (0, 0);
        let asked = unsafe {
            call!(
                self.api,
                hipExtGetLinkTypeAndHopCount?(device, peer, &mut link, &mut hops)
            )
        };
        asked.is_ok() && link == HSA_AMD_LINK_INFO_TYPE_PCIE
    }

    fn owner(&self, address: u64) -> Result<Place> {
        self.home(Some(self.attributes(address)?.device))
    }

    fn home(&self, device: Option<i32>) -> Result<Place> {
        let device = device.map_or_else(|| self.current(), Ok)?;
        Ok(Place { handle: 0, device })
    }

    fn generation(&self, _place: Place) -> Option<Result<u64>> {
        None
    }

    fn enter(&self, place: Place) -> Result<Option<u64>> {
        let device = self.current()?;
        if device == place.device {
            return Ok(None);
        }
        unsafe { call!(self.api, hipSetDevice(place.device)) }.map(|()| Some(device as u64))
    }

    fn leave(&self, saved: u64) {
        _ = unsafe { call!(self.api, hipSetDevice(saved as c_int)) };
    }

    fn exchange_capture_mode(&self, mut mode: i32) -> Option<i32> {
        self.api.hipThreadExchangeStreamCaptureMode?;
        let exchanged = unsafe { call!(self.api, hipThreadExchangeStreamCaptureMode?(&mut mode)) };
        exchanged.ok().map(|()| mode)
    }

    fn allocate(&self, kind: u32, length: u64) -> Result<u64> {
        let (mut address, size) = (0, length as usize);
        let pinned = hipHostMallocPortable | hipHostMallocMapped;
        unsafe {
            match kind {
                DEVICE => call!(self.api, hipMalloc(&mut address, size)),
                MANAGED => call!(
                    self.api,
                    hipMallocManaged(&mut address, size, hipMemAttachGlobal)
                )
                .map(|()| pointer::remember_managed(address, length)),
                _ => call!(self.api, hipHostMalloc(&mut address, size, pinned)),
            }
        }?;
        Ok(address)
    }

    unsafe fn free(&self, kind: u32, address: u64) -> Result<()> {
        pointer::forget_managed(address);
        match kind {
            PINNED => unsafe { call!(self.api, hipHostFree(address)) },
            _ => unsafe { call!(self.api, hipFree(address)) },
        }
    }

    unsafe fn pin(&self, address: u64, length: u64) -> Result<bool> {
        let flags = hipHostRegisterPortable | hipHostRegisterMapped;
        let (length, pinned) = (length as usize, hipErrorHostMemoryAlreadyRegistered);
        unsafe { call!(self.api, hipHostRegister(address, length, flags), or pinned) }
    }

    fn device_address(&self, address: u64) -> Result<u64> {
        let mut seen_at = 0;
        unsafe { call!(self.api, hipHostGetDevicePointer(&mut seen_at, address, 0)) }?;
        Ok(seen_at)
    }

    unsafe fn unpin(&self, address: u64) -> Result<()> {
        unsafe { call!(self.api, hipHostUnregister(address)) }
    }

    fn enable_access(&self, _near: Place, peer: Place, base: u64, _length: u64) -> Result<()> {
        if pointer::is_virtual(HSA.load()?, base) {
            return Err(Error::unsupported(
                "on HIP, using one mapping of virtual memory from two devices",
            ));
        }
        let enabled = hipErrorPeerAccessAlreadyEnabled;
        unsafe { call!(self.api, hipDeviceEnablePeerAccess(peer.device, 0), or enabled) }.map(drop)
    }

    fn create_stream(&self) -> Result<Stream> {
        self.new_stream(hipStreamNonBlocking)
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        self.new_stream(hipStreamDefault)
    }

    unsafe fn finish_stream(&self, stream: Stream) -> Result<()> {
        unsafe { call!(self.api, hipStreamSynchronize(stream)) }
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let (busy, capturing) = (hipErrorNotReady, hipErrorStreamCaptureUnsupported);
        unsafe { call!(self.api, hipStreamQuery(stream), or busy, capturing) }
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let (mut status, joins) = (0, hipErrorStreamCaptureImplicit);
        let is_known =
            unsafe { call!(self.api, hipStreamIsCapturing(stream, &mut status), or joins) }?;
        Ok(!is_known || status != hipStreamCaptureStatusNone)
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        _ = unsafe { call!(self.api, hipStreamDestroy(stream)) };
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = Event(ptr::null_mut());
        unsafe {
            call!(
                self.api,
                hipEventCreateWithFlags(&mut event, hipEventDisableTiming)
            )
        }?;
        Ok(event)
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        unsafe { call!(self.api, hipEventRecord(event, stream)) }
    }

    unsafe fn reached(&self, event: Event) -> Result<bool> {
        unsafe { call!(self.api, hipEventQuery(event), or hipErrorNotReady) }
    }

    unsafe fn destroy_event(&self, event: Event) {
        _ = unsafe { call!(self.api, hipEventDestroy(event)) };
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, length: u64) -> Result<()> {
        let length = length as usize;
        unsafe {
            call!(
                self.api,
                hipMemcpyAsync(to, from, length, hipMemcpyDefault, stream)
            )
        }
    }

    unsafe fn copy_rows(&self, stream: Stream, params: &CopyParams) -> Result<bool> {
        if self.api.hipMemcpy2DAsync.is_none() {
            return Ok(false);
        }
        let (to, to_pitch) = (params.destination, params.destination_pitch as usize);
        let (from, from_pitch) = (params.source, params.source_pitch as usize);
        let (width, rows, any) = (
            params.width as usize,
            params.rows as usize,
            hipMemcpyDefault,
        );
        unsafe {
            call!(
                self.api,
                hipMemcpy2DAsync?(to, to_pitch, from, from_pitch, width, rows, any, stream),
                or hipErrorInvalidPitchValue, hipErrorInvalidValue
            )
        }
    }

    unsafe fn write_flag(&self, stream: Stream, flag: u64, value: u32) -> Result<()> {
        unsafe { call!(self.api, hipStreamWriteValue32?(stream, flag, value, 0)) }
    }

    unsafe fn wait_flag(&self, stream: Stream, flag: u64, value: u32) -> Result<()> {
        if value > LAST_FLAG_VALUE {
            return Err(Error::unsupported(
                "on HIP, waiting for a flag that may wrap",
            ));
        }
        let at_least = hipStreamWaitValueGte;
        unsafe {
            call!(
                self.api,
                hipStreamWaitValue32?(stream, flag, value, at_least, u32::MAX)
            )
        }
    }

    fn prepare_dma(&self, _place: Place, region: &Region) -> Result<Option<(OwnedFd, u64)>> {
        let Some(export) = HSA.load()?.hsa_amd_portable_export_dmabuf else {
            return Ok(None);
        };
        let (mut descriptor, mut offset) = (-1, 0);
        // Without a dma-buf, the NIC may still register the address.
        let status = unsafe {
            export(
                region.base,
                region.length as usize,
                &mut descriptor,
                &mut offset,
            )
        };
        Ok((status == HSA_STATUS_SUCCESS).then(|| (unsafe { adopt(descriptor) }, offset)))
    }

    /// HIP has no such call: launching a kernel flushes the device's host data path.
    fn flush_dma(&self, _place: Place) -> Result<()> {
        Ok(())
    }

    fn export(&self, base: u64) -> Result<Shared> {
        let (hsa, mut handle) = (HSA.load()?, VendorHandle([0; 64]));
        if pointer::is_virtual(hsa, base) {
            return Ok(Shared {
                method: VIRTUAL,
                handle,
                descriptor: Some(export_chunk(hsa, base)?),
            });
        }
        unsafe { call!(self.api, hipIpcGetMemHandle?(&mut handle, base)) }?;
        Ok(Shared {
            method: 0,
            handle,
            descriptor: None,
        })
    }

    fn open(&self, _place: Place, shared: Shared, length: u64) -> Result<Option<Mapping>> {
        if shared.method != 0 {
            return Err(Error::unsupported("the peer's way of sharing ROCm memory"));
        }
        let (mut address, flags) = (0, self.dialect()?.hipIpcMemLazyEnablePeerAccess);
        let (handle, blocked) = (shared.handle, hipErrorAlreadyMapped);
        let opened = unsafe {
            call!(self.api, hipIpcOpenMemHandle?(&mut address, handle, flags), or blocked)
        };
        Ok(opened?.then_some(Mapping {
            method: 0,
            address,
            length,
            owner: 0,
        }))
    }

    /// Version 7 finds an open mapping by the bytes of its handle, which a new allocation at a
    /// reused address can share.
    fn aliases_freed(&self, method: u32) -> bool {
        method != VIRTUAL && self.is_at_least(7)
    }

    fn range(&self, address: u64) -> Result<(u64, u64)> {
        let (mut base, mut length) = (0, 0);
        unsafe {
            call!(
                self.api,
                hipMemGetAddressRange(&mut base, &mut length, address)
            )
        }?;
        Ok((base, length as u64))
    }

    unsafe fn close(&self, mapping: Mapping) {
        _ = unsafe { call!(self.api, hipIpcCloseMemHandle?(mapping.address)) };
    }

    fn reserve(&self, length: u64) -> Result<u64> {
        let (mut address, length) = (0, length as usize);
        unsafe {
            call!(
                self.api,
                hipMemAddressReserve?(&mut address, length, 0, 0, 0)
            )
        }?;
        Ok(address)
    }

    unsafe fn unreserve(&self, address: u64, length: u64) {
        _ = unsafe { call!(self.api, hipMemAddressFree?(address, length as usize)) };
    }

    unsafe fn map_chunk(&self, place: Place, at: u64, length: u64, chunk: &OwnedFd) -> Result<()> {
        unsafe { self.map_virtual(place, at, length as usize, chunk) }
    }

    unsafe fn unmap_chunk(&self, at: u64, length: u64) {
        _ = unsafe { call!(self.api, hipMemUnmap?(at, length as usize)) };
    }
}
