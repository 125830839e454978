//! `libnvidia-ml.so.1`: as much of NVML as UCX asks for. The devices have no NVLink and no fabric.

use std::ffi::c_char;

use crate::boundary::Out;
use crate::error::{Error, Result};
use crate::ledger;
use crate::model::device::Device;
use crate::model::{Gpu, Handle};

const INVALID_ARGUMENT: Error = Error(2);
const NOT_SUPPORTED: Error = Error(3);

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_text: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    ids: [u32; 2],
    text: [u8; 32],
}

fn enter(name: &'static str, body: impl FnOnce(&mut Gpu) -> Result) -> i32 {
    ledger::code(ledger::call(name, body))
}

/// NVML ignores the visibility mask. A handle is the device's position plus one.
fn device(gpu: &Gpu, handle: Handle) -> Result<Device> {
    let position = handle.wrapping_sub(1) as usize;
    gpu.installed()
        .get(position)
        .copied()
        .ok_or(INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn emulated_nvmlErrorString(code: i32) -> *const c_char {
    let text = match Error(code) {
        Error::SUCCESS => c"Success",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

export!(
    fn nvmlInit_v2(_: &mut Gpu) -> Result {
        Ok(())
    }

    fn nvmlShutdown(_: &mut Gpu) -> Result {
        Ok(())
    }

    fn nvmlDeviceGetCount_v2(gpu: &mut Gpu, count: Out<u32>) -> Result {
        count.set(gpu.settings.devices as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(gpu: &mut Gpu, index: u32, out: Out<Handle>) -> Result {
        let handle = Handle::from(index) + 1;
        device(gpu, handle)?;
        out.set(handle)
    }

    fn nvmlDeviceGetName(gpu: &mut Gpu, handle: Handle, name: Out<u8>, capacity: u32) -> Result {
        name.set_text(capacity as usize, device(gpu, handle)?.name())
    }

    fn nvmlDeviceGetPciInfo_v3(gpu: &mut Gpu, handle: Handle, out: Out<PciInfo>) -> Result {
        let device = device(gpu, handle)?;
        let address = device.pci_address().to_uppercase();
        let mut info = PciInfo {
            bus: device.pci_bus().into(),
            ..PciInfo::default()
        };
        info.legacy_text[..12].copy_from_slice(address.as_bytes());
        info.text[..16].copy_from_slice(format!("0000{address}").as_bytes());
        out.set(info)
    }

    fn nvmlDeviceGetFieldValues(_: &mut Gpu) -> Result {
        Err(NOT_SUPPORTED)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(_: &mut Gpu) -> Result {
        Err(NOT_SUPPORTED)
    }

    fn nvmlDeviceGetGpuFabricInfo(_: &mut Gpu) -> Result {
        Err(NOT_SUPPORTED)
    }

    fn nvmlDeviceGetGpuFabricInfoV(_: &mut Gpu) -> Result {
        Err(NOT_SUPPORTED)
    }
);
