//! What HIP says about a pointer, which changed between ROCm 5 and 6.

use super::{enter, version};
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::Gpu;
use crate::model::memory::{Kind, Region};

const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;

/// `hipMemoryTypeManaged`, from ROCm 6 on.
const MANAGED: u32 = 3;

/// `hipPointerAttribute_t`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    ordinal: i32,
    device_pointer: usize,
    host_pointer: usize,
    managed: i32,
    allocation_flags: u32,
}

fn cpu_reaches(region: &Region) -> bool {
    region.is_host() || region.kind == Kind::Managed
}

/// Host or device. ROCm 6 put "unregistered" in front of them.
fn memory_type(region: &Region) -> u32 {
    u32::from(!cpu_reaches(region)) + u32::from(version() > 5)
}

/// Writes an attribute at HIP's width for it, which is often narrower than CUDA's. An unknown
/// pointer gets a default and an error.
fn answer(gpu: &mut Gpu, out: Out<u8>, attribute: u32, address: usize) -> Result {
    if attribute == MEMORY_TYPE && gpu.region(address).is_err() {
        let what = "HIP reads through a pointer that it does not know, taking it for an array";
        return Err(gpu.misuse(Error::INVALID_VALUE, what));
    }
    let region = gpu.region(address).ok();
    let on_host = region.filter(|region| cpu_reaches(region));
    match attribute {
        MEMORY_TYPE => out.set_as(region.map_or(0, memory_type)),
        DEVICE_POINTER => out.set_as(region.map_or(0, |_| address)),
        HOST_POINTER => out.set_as(on_host.map_or(0, |_| address)),
        SYNC_MEMOPS => out.set_as(true),
        BUFFER_ID => out.set_as(region.map_or(0, |region| region.id as u32)),
        IS_MANAGED => out.set_as(region.is_some_and(|region| region.kind == Kind::Managed)),
        DEVICE_ORDINAL => out.set_as(region.map_or(-2, |region| gpu.ordinal(region.device))),
        RANGE_START => out.set_as(region.map_or(0, |region| region.base)),
        RANGE_SIZE => out.set_as(region.map_or(0, |region| region.size as u32)),
        MAPPED => out.set_as(region.is_some()),
        1 | 5 | 10 | 14..=17 => Err(Error::NOT_SUPPORTED),
        _ => Err(Error::INVALID_VALUE),
    }?;
    let subject = if attribute == HOST_POINTER {
        on_host
    } else {
        region
    };
    Error::INVALID_VALUE.unless(subject.is_some())
}

export!(
    fn hipPointerGetAttributes(gpu: &mut Gpu, out: Out<Attributes>, address: usize) -> Result {
        let Ok(region) = gpu.region(address) else {
            out.set(Attributes {
                ordinal: -2,
                ..Attributes::default()
            })?;
            return Error::INVALID_VALUE.unless(version() > 5);
        };
        let managed = region.kind == Kind::Managed;
        out.set(Attributes {
            memory_type: if managed && version() > 5 {
                MANAGED
            } else {
                memory_type(region)
            },
            ordinal: gpu.ordinal(region.device),
            device_pointer: address,
            host_pointer: if cpu_reaches(region) { address } else { 0 },
            managed: managed.into(),
            allocation_flags: 0,
        })
    }

    fn hipPointerGetAttribute(
        gpu: &mut Gpu,
        out: Out<u8>,
        attribute: u32,
        address: usize,
    ) -> Result {
        answer(gpu, out, attribute, address)
    }

    fn hipDrvPointerGetAttributes(
        gpu: &mut Gpu,
        count: u32,
        attributes: In<u32>,
        outs: In<Out<u8>>,
        address: usize,
    ) -> Result {
        let outs = outs.array(count as usize)?;
        for (attribute, out) in attributes.array(count as usize)?.into_iter().zip(outs) {
            // HIP drops each answer's error.
            let _ = answer(gpu, out, attribute, address);
        }
        Error::INVALID_VALUE.unless(count > 0 && address != 0)
    }

    fn hipPointerSetAttribute(
        gpu: &mut Gpu,
        value: In<u8>,
        attribute: u32,
        address: usize,
    ) -> Result {
        Error::INVALID_VALUE.unless(attribute == SYNC_MEMOPS)?;
        gpu.region_mut(address)?.sync_memops = value.get()? != 0;
        Ok(())
    }

    fn hipMemGetAddressRange(
        gpu: &mut Gpu,
        base: Out<usize>,
        size: Out<usize>,
        address: usize,
    ) -> Result {
        let region = gpu.region(address).map_err(|_| Error::NOT_FOUND)?;
        base.set(region.base)?;
        size.set(region.size)
    }

    fn hipMemPtrGetInfo(gpu: &mut Gpu, address: usize, size: Out<usize>) -> Result {
        size.set(gpu.region(address)?.size)
    }
);
