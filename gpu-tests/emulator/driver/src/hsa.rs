//! `libhsa-runtime64.so.1`: agents and pointer queries. Only `hsa_init` starts the driver.

use std::ffi::c_char;
use std::os::fd::{FromRawFd, OwnedFd};

use zerocopy::{Immutable, IntoBytes};

use crate::boundary::{In, Out};
use crate::control::rocm_version;
use crate::error::{Error, Result};
use crate::ledger;
use crate::model::device::Device;
use crate::model::memory::Kind;
use crate::model::{Gpu, Handle};

const FAILED: Error = Error(0x1000);
const INVALID_ARGUMENT: Error = Error(0x1001);
const INVALID_ALLOCATION: Error = Error(0x1003);
const INVALID_AGENT: Error = Error(0x1004);
const OUT_OF_RESOURCES: Error = Error(0x1008);
const NOT_INITIALIZED: Error = Error(0x100b);

/// The CPU's agent. The devices' agents follow it.
const CPU: Handle = 0x5e_a000;

/// `hsa_amd_pointer_info_t`.
#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
struct PointerInfo {
    size: u32,
    kind: u32,
    agent_base: usize,
    host_base: usize,
    bytes: usize,
    user_data: usize,
    owner: Handle,
    global_flags: u32,
    padding: u32,
}

type Visitor = Option<extern "C" fn(Handle, usize) -> i32>;

fn enter(name: &'static str, body: impl FnOnce(&mut Gpu) -> Result) -> i32 {
    let result = ledger::call(name, |gpu| {
        if name != "hsa_init" && name != "hsa_status_string" {
            gpu.started()?;
        }
        body(gpu)
    });
    // A visitor's "stop" has the number of the model's "invalid value".
    ledger::code(result.map_err(|error| match error {
        Error::INVALID_VALUE if name != "hsa_iterate_agents" => INVALID_ARGUMENT,
        Error::NOT_INITIALIZED | Error::DEINITIALIZED => NOT_INITIALIZED,
        Error::NO_DEVICE | Error::OUT_OF_MEMORY | Error::OPERATING_SYSTEM => OUT_OF_RESOURCES,
        Error::NOT_SUPPORTED => FAILED,
        _ => error,
    }))
}

fn agent(device: Device) -> Handle {
    CPU + 1 + Handle::from(device.0)
}

fn pointer_info(gpu: &Gpu, address: usize) -> PointerInfo {
    // Managed memory is ordinary memory under HMM, and otherwise fine-grained system memory.
    let region = gpu.region(address).ok();
    let Some(region) = region.filter(|region| !(gpu.settings.hmm && region.kind == Kind::Managed))
    else {
        return PointerInfo::default();
    };
    let system = region.is_host() || region.kind == Kind::Managed;
    PointerInfo {
        kind: match region.kind {
            Kind::Registered => 2,
            Kind::Mapped(_) if rocm_version() >= Some(7) => 6,
            _ if region.imports > 0 => 4,
            _ => 1,
        },
        agent_base: region.base,
        host_base: if system { region.base } else { 0 },
        bytes: region.size,
        owner: if system { CPU } else { agent(region.device) },
        global_flags: if system { 2 } else { 4 },
        ..PointerInfo::default()
    }
}

export!(
    fn hsa_init(gpu: &mut Gpu) -> Result {
        gpu.start()
    }

    fn hsa_shut_down(_: &mut Gpu) -> Result {
        Ok(())
    }

    fn hsa_status_string(_: &mut Gpu, code: i32, out: Out<*const c_char>) -> Result {
        let text = match Error(code) {
            Error::SUCCESS => c"HSA_STATUS_SUCCESS",
            FAILED => c"HSA_STATUS_ERROR",
            INVALID_ARGUMENT => c"HSA_STATUS_ERROR_INVALID_ARGUMENT",
            INVALID_ALLOCATION => c"HSA_STATUS_ERROR_INVALID_ALLOCATION",
            INVALID_AGENT => c"HSA_STATUS_ERROR_INVALID_AGENT",
            OUT_OF_RESOURCES => c"HSA_STATUS_ERROR_OUT_OF_RESOURCES",
            NOT_INITIALIZED => c"HSA_STATUS_ERROR_NOT_INITIALIZED",
            _ => return Err(INVALID_ARGUMENT),
        };
        out.set(text.as_ptr())
    }

    fn hsa_iterate_agents(gpu: &mut Gpu, visit: Visitor, data: usize) -> Result {
        let visit = visit.ok_or(INVALID_ARGUMENT)?;
        let agents = [CPU].into_iter().chain(gpu.agents().into_iter().map(agent));
        let stop = gpu.unlocked(|| {
            agents
                .map(|agent| visit(agent, data))
                .find(|&code| code != 0)
        });
        stop.map_or(Ok(()), |code| Err(Error(code)))
    }

    fn hsa_agent_get_info(gpu: &mut Gpu, handle: Handle, attribute: u32, out: Out<u8>) -> Result {
        let device = gpu.installed().into_iter().find(|&d| agent(d) == handle);
        INVALID_AGENT.unless(device.is_some() || handle == CPU)?;
        match attribute {
            // NAME and PRODUCT_NAME
            0 | 0xa009 => out.set_text(64, device.map_or("Emulated CPU", Device::name)),
            16 => out.set_as((handle - CPU) as u32), // NODE
            17 => out.set_as(u32::from(device.is_some())), // DEVICE
            0xa006 => out.set_as(device.map_or(0, |d| u32::from(d.pci_bus()) << 8)), // BDFID
            0xa00f => out.set_as(0_u32),             // DOMAIN
            0xa011 => out.set_text(21, &device.map_or("CPU-XX".into(), Device::uuid_text)),
            _ => Err(INVALID_ARGUMENT),
        }
    }

    /// The caller's structure starts with its size, and no more than that is written.
    fn hsa_amd_pointer_info(
        gpu: &mut Gpu,
        address: usize,
        out: Out<u8>,
        allocate: usize,
        count: Out<u32>,
    ) -> Result {
        let capacity = In::<u32>::from(out).get()? as usize;
        INVALID_ARGUMENT.unless(address != 0 && capacity != 0)?;
        // The list of agents that can reach the memory is not modelled.
        Error::NOT_SUPPORTED.unless(allocate == 0)?;
        count.offer(0);
        let size = capacity.min(size_of::<PointerInfo>());
        let info = PointerInfo {
            size: size as u32,
            ..pointer_info(gpu, address)
        };
        out.set_bytes(&info.as_bytes()[..size])
    }

    fn hsa_amd_portable_export_dmabuf(
        gpu: &mut Gpu,
        address: usize,
        size: usize,
        fd: Out<i32>,
        offset: Out<u64>,
    ) -> Result {
        let base = gpu.region(address).map_err(|_| INVALID_ALLOCATION)?.base;
        offset.set((address - base) as u64)?;
        fd.set(gpu.dma_buf(base, size.saturating_add(address - base))?)
    }

    fn hsa_amd_vmem_retain_alloc_handle(
        gpu: &mut Gpu,
        handle: Out<Handle>,
        address: usize,
    ) -> Result {
        handle.set(
            gpu.retain_physical(address)
                .map_err(|_| INVALID_ALLOCATION)?,
        )
    }

    /// HSA has no kinds of handle, so it exports any allocation.
    fn hsa_amd_vmem_export_shareable_handle(
        gpu: &mut Gpu,
        fd: Out<i32>,
        handle: Handle,
        _flags: u64,
    ) -> Result {
        fd.set(gpu.held(handle)?.backing.descriptor(0)?)
    }

    fn hsa_amd_vmem_handle_release(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.release_physical(handle)
    }

    fn hsa_amd_portable_close_dmabuf(_: &mut Gpu, fd: i32) -> Result {
        INVALID_ARGUMENT.unless(fd >= 0)?;
        // SAFETY: the caller hands over a descriptor that it got from the export.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
        Ok(())
    }
);
