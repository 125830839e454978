//! `libamdhip64.so`: HIP as in ROCm 5.2, 6.3 and 7.0. Nearly any call starts the driver. This file
//! has start-up, errors and devices.

mod copy;
mod memory;
mod pointer;
mod stream;

use std::cell::Cell;
use std::ffi::c_char;

use crate::boundary::{In, Out};
use crate::control::rocm_version;
use crate::error::{Error, Result};
use crate::ledger;
use crate::model::{Gpu, context};

thread_local! {
    static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

fn version() -> u32 {
    rocm_version().expect("the library's constructor has run")
}

pub fn enter(name: &'static str, body: impl FnOnce(&mut Gpu) -> Result) -> i32 {
    let code = ledger::code(ledger::call(name, |gpu| {
        if name != "hipRuntimeGetVersion" {
            gpu.start().map_err(|error| match (error, version()) {
                (Error::NO_DEVICE, 5) if name != "hipGetDeviceCount" => Error::INVALID_DEVICE,
                _ => error,
            })?;
        }
        body(gpu)
    }));
    // Before ROCm 7, every result overwrites the application's last error.
    if version() < 7 || ![0, Error::NOT_READY.0].contains(&code) {
        LAST_ERROR.set(code);
    }
    code
}

fn describe(code: i32, index: usize) -> *const c_char {
    let words = Error(code).words().or(Error::UNKNOWN.words());
    words.expect("a known error")[index].as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn emulated_hipGetErrorName(code: i32) -> *const c_char {
    describe(code, 1)
}

#[unsafe(no_mangle)]
extern "C" fn emulated_hipGetErrorString(code: i32) -> *const c_char {
    describe(code, if version() == 5 { 1 } else { 2 })
}

#[unsafe(no_mangle)]
extern "C" fn emulated_hipGetLastError() -> i32 {
    LAST_ERROR.replace(0)
}

#[unsafe(no_mangle)]
extern "C" fn emulated_hipPeekAtLastError() -> i32 {
    LAST_ERROR.get()
}

fn full_version() -> i32 {
    match version() {
        5 => 50_221_153,
        6 => 60_342_134,
        _ => 70_051_831,
    }
}

fn attribute(gpu: &Gpu, attribute: u32, ordinal: i32) -> Result<i32> {
    let device = gpu.device(ordinal)?;
    Ok(match attribute {
        63 => 1,                                    // MultiprocessorCount
        67 => device.pci_bus().into(),              // PciBusId
        87 => 64,                                   // WarpSize
        10013 => gpu.settings.stream_memops.into(), // CanUseStreamWaitValue
        // Mapped host memory, managed memory, unified addressing and pools
        3 | 4 | 9 | 24 | 85 | 88 => 1,
        // Virtual memory and host registration
        89 | 90 if version() > 5 => 1,
        0..=88 | 10000..=10015 => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}

fn set_peer_access(gpu: &mut Gpu, peer: i32, enable: bool) -> Result {
    let peer = gpu.device(peer)?;
    gpu.set_peer_access(peer, enable)
        .map_err(|error| match error {
            Error::NO_PEER_ACCESS => Error::INVALID_DEVICE,
            _ => error,
        })
}

export!(
    fn hipInit(_: &mut Gpu, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)
    }

    fn hipRuntimeGetVersion(_: &mut Gpu, out: Out<i32>) -> Result {
        out.set(full_version())
    }

    fn hipDriverGetVersion(_: &mut Gpu, out: Out<i32>) -> Result {
        out.set(full_version())
    }

    fn hipGetDeviceCount(gpu: &mut Gpu, count: Out<i32>) -> Result {
        count.set(gpu.visible.len() as i32)
    }

    fn hipGetDevice(gpu: &mut Gpu, ordinal: Out<i32>) -> Result {
        ordinal.set(context::top().map_or(0, |top| gpu.ordinal(gpu.context_device(top))))
    }

    fn hipSetDevice(gpu: &mut Gpu, ordinal: i32) -> Result {
        let device = gpu.device(ordinal)?;
        let context = gpu.primary(device);
        gpu.set_current(context)
    }

    fn hipDeviceGet(gpu: &mut Gpu, device: Out<i32>, ordinal: i32) -> Result {
        gpu.device(ordinal)?;
        device.set(ordinal)
    }

    fn hipDeviceGetName(gpu: &mut Gpu, name: Out<u8>, capacity: i32, device: i32) -> Result {
        name.set_text(capacity.max(0) as usize, gpu.device(device)?.name())
    }

    fn hipDeviceGetUuid(gpu: &mut Gpu, uuid: Out<[u8; 16]>, device: i32) -> Result {
        uuid.set(gpu.device(device)?.uuid())
    }

    fn hipDeviceGetPCIBusId(gpu: &mut Gpu, text: Out<u8>, capacity: i32, device: i32) -> Result {
        text.set_text(capacity.max(0) as usize, &gpu.device(device)?.pci_address())
    }

    fn hipDeviceGetByPCIBusId(gpu: &mut Gpu, device: Out<i32>, text: In<c_char>) -> Result {
        device.set(gpu.ordinal_at(&text.text()?)?)
    }

    fn hipDeviceTotalMem(gpu: &mut Gpu, bytes: Out<usize>, device: i32) -> Result {
        gpu.device(device)?;
        bytes.set(gpu.settings.memory)
    }

    fn hipDeviceGetAttribute(gpu: &mut Gpu, value: Out<i32>, which: u32, device: i32) -> Result {
        value.set(attribute(gpu, which, device)?)
    }

    fn hipDeviceCanAccessPeer(gpu: &mut Gpu, can: Out<i32>, device: i32, peer: i32) -> Result {
        can.set(gpu.are_peers(device, peer)?.into())
    }

    fn hipExtGetLinkTypeAndHopCount(
        gpu: &mut Gpu,
        device: i32,
        peer: i32,
        link: Out<u32>,
        hops: Out<u32>,
    ) -> Result {
        const PCIE: u32 = 2;
        const XGMI: u32 = 4;
        Error::INVALID_VALUE.unless(gpu.device(device)? != gpu.device(peer)?)?;
        link.set(if gpu.settings.fast_links { XGMI } else { PCIE })?;
        hops.set(1)
    }

    fn hipDeviceEnablePeerAccess(gpu: &mut Gpu, peer: i32, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)?;
        set_peer_access(gpu, peer, true)
    }

    fn hipDeviceDisablePeerAccess(gpu: &mut Gpu, peer: i32) -> Result {
        set_peer_access(gpu, peer, false)
    }

    fn hipDeviceSynchronize(gpu: &mut Gpu) -> Result {
        let (context, _) = gpu.current()?;
        gpu.synchronize_context(context)
    }

    fn hipDeviceReset(gpu: &mut Gpu) -> Result {
        let first = gpu.device(0)?;
        let context = context::top().unwrap_or_else(|| gpu.primary(first));
        gpu.reset_context(context);
        Ok(())
    }
);
