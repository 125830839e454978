//! `libgdrapi.so.2`: CPU mappings of device memory. A pin holds the bytes that were there when it
//! was made; copying through it after they were freed is misuse.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use crate::boundary::Out;
use crate::error::{Error, Result};
use crate::ledger;
use crate::model::backing::{Backing, Mapping};
use crate::model::memory::PAGE;
use crate::model::{Gpu, Handle};

const EINVAL: Error = Error(libc::EINVAL);
const VERSION: (i32, i32) = (2, 6);

#[derive(Default)]
pub struct Pins {
    sessions: Vec<Handle>,
    pins: BTreeMap<Handle, Pin>,
}

impl Pins {
    pub fn count(&self) -> usize {
        self.pins.len()
    }
}

struct Pin {
    session: Handle,
    /// The base and id of the region.
    region: (usize, u64),
    backing: Arc<Backing>,
    address: usize,
    /// Whole pages.
    size: usize,
    mapping: Option<Mapping>,
}

/// `gdr_info_v2_t`.
#[repr(C)]
struct Info {
    address: usize,
    mapped_size: usize,
    page_size: u32,
    cycles: u64,
    cycles_per_ms: u32,
    /// Bit 0: mapped. Bit 1: write-combining.
    bits: u32,
    mapping_type: u32,
}

fn enter(name: &'static str, body: impl FnOnce(&mut Gpu) -> Result) -> i32 {
    ledger::code(ledger::call(name, body).map_err(|error| match error {
        Error::INVALID_VALUE => EINVAL,
        _ => error,
    }))
}

/// Without its kernel module, it maps dma-bufs where the driver allows that.
fn uses_dma_buf(gpu: &Gpu) -> bool {
    !gpu.settings.gdrdrv && gpu.settings.gdrcopy_dma_buf
}

fn page(gpu: &Gpu) -> usize {
    match uses_dma_buf(gpu) {
        true => rustix::param::page_size(),
        false => PAGE,
    }
}

fn expect_open(gpu: &mut Gpu, session: Handle) -> Result {
    let open = gpu.gdrcopy.sessions.contains(&session);
    if open {
        Ok(())
    } else {
        Err(gpu.misuse(EINVAL, "the library is not open"))
    }
}

fn pin(gpu: &mut Gpu, handle: Handle) -> Result<&mut Pin> {
    if !gpu.gdrcopy.pins.contains_key(&handle) {
        return Err(gpu.misuse(EINVAL, "no such pin"));
    }
    Ok(gpu.gdrcopy.pins.get_mut(&handle).expect("just seen"))
}

fn is_freed(gpu: &mut Gpu, handle: Handle) -> Result<bool> {
    let (base, id) = pin(gpu, handle)?.region;
    Ok(!gpu.region(base).is_ok_and(|region| region.id == id))
}

/// `mapped` is whichever of `to` and `from` must lie in the pin's mapping.
fn copy(
    gpu: &mut Gpu,
    handle: Handle,
    mapped: usize,
    to: usize,
    from: usize,
    size: usize,
) -> Result {
    let covers = |m: &Mapping| mapped >= m.start && mapped.saturating_add(size) <= m.start + m.size;
    if !pin(gpu, handle)?.mapping.as_ref().is_some_and(covers) {
        return Err(gpu.misuse(EINVAL, "the range is not in the pin's mapping"));
    }
    if is_freed(gpu, handle)? {
        gpu.misuse(EINVAL, "the pinned memory has been freed");
    }
    // SAFETY: one end lies in the mapping, and the caller vouches for the other.
    unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn emulated_gdr_open() -> Handle {
    let session = ledger::call("gdr_open", |gpu| {
        Error::NO_DEVICE.unless(gpu.settings.gdrdrv || uses_dma_buf(gpu))?;
        let session = gpu.new_handle();
        gpu.gdrcopy.sessions.push(session);
        Ok(session)
    });
    session.unwrap_or(0)
}

export!(
    fn gdr_close(gpu: &mut Gpu, session: Handle) -> Result {
        expect_open(gpu, session)?;
        gpu.gdrcopy.sessions.retain(|&other| other != session);
        gpu.gdrcopy.pins.retain(|_, pin| pin.session != session);
        Ok(())
    }

    fn gdr_runtime_get_version(_: &mut Gpu, major: Out<i32>, minor: Out<i32>) -> Result {
        major.set(VERSION.0)?;
        minor.set(VERSION.1)
    }

    fn gdr_driver_get_version(
        gpu: &mut Gpu,
        session: Handle,
        major: Out<i32>,
        minor: Out<i32>,
    ) -> Result {
        expect_open(gpu, session)?;
        major.set(VERSION.0)?;
        minor.set(VERSION.1)
    }

    fn gdr_get_attribute(
        gpu: &mut Gpu,
        session: Handle,
        attribute: u32,
        value: Out<i32>,
    ) -> Result {
        const USING_DMA_BUF_MMAP: u32 = 3;
        expect_open(gpu, session)?;
        EINVAL.unless((1..=USING_DMA_BUF_MMAP).contains(&attribute))?;
        value.set((attribute == USING_DMA_BUF_MMAP && uses_dma_buf(gpu)).into())
    }

    fn gdr_pin_buffer(
        gpu: &mut Gpu,
        session: Handle,
        address: usize,
        size: usize,
        _token: u64,
        _space: u32,
        out: Out<Handle>,
    ) -> Result {
        expect_open(gpu, session)?;
        let region = gpu.region(address)?;
        let backing = region.device_backing()?.clone();
        let page = page(gpu);
        EINVAL.unless(size > 0 && size <= region.end().next_multiple_of(page) - address)?;
        let pin = Pin {
            session,
            region: (region.base, region.id),
            backing,
            address,
            size: (address % page + size).next_multiple_of(page),
            mapping: None,
        };
        let handle = gpu.new_handle();
        gpu.gdrcopy.pins.insert(handle, pin);
        out.set(handle)
    }

    fn gdr_unpin_buffer(gpu: &mut Gpu, session: Handle, handle: Handle) -> Result {
        expect_open(gpu, session)?;
        if pin(gpu, handle)?.mapping.is_some() {
            gpu.misuse(EINVAL, "the pin is still mapped");
        }
        gpu.gdrcopy.pins.remove(&handle);
        Ok(())
    }

    fn gdr_get_callback_flag(
        gpu: &mut Gpu,
        session: Handle,
        handle: Handle,
        flag: Out<i32>,
    ) -> Result {
        expect_open(gpu, session)?;
        flag.set(is_freed(gpu, handle)?.into())
    }

    fn gdr_get_info_v2(gpu: &mut Gpu, session: Handle, handle: Handle, out: Out<Info>) -> Result {
        expect_open(gpu, session)?;
        let page = page(gpu);
        let pin = pin(gpu, handle)?;
        let mapped = u32::from(pin.mapping.is_some());
        out.set(Info {
            address: pin.address - pin.address % page,
            mapped_size: pin.size,
            page_size: page as u32,
            cycles: 0,
            cycles_per_ms: 0,
            bits: mapped * 0b11,
            mapping_type: mapped,
        })
    }

    fn gdr_map(
        gpu: &mut Gpu,
        session: Handle,
        handle: Handle,
        out: Out<usize>,
        size: usize,
    ) -> Result {
        expect_open(gpu, session)?;
        EINVAL.unless(!is_freed(gpu, handle)?)?;
        let page = page(gpu);
        let pin = pin(gpu, handle)?;
        Error(libc::EAGAIN).unless(pin.mapping.is_none())?;
        EINVAL.unless(pin.address.is_multiple_of(page) && (1..=pin.size).contains(&size))?;
        let size = size.next_multiple_of(rustix::param::page_size());
        let mapping = Mapping::new(&pin.backing.file, pin.address - pin.region.0, size);
        out.set(
            pin.mapping
                .insert(mapping.ok_or(Error(libc::ENOMEM))?)
                .start,
        )
    }

    fn gdr_unmap(
        gpu: &mut Gpu,
        session: Handle,
        handle: Handle,
        address: usize,
        _size: usize,
    ) -> Result {
        expect_open(gpu, session)?;
        match pin(gpu, handle)?
            .mapping
            .take_if(|mapping| mapping.start == address)
        {
            Some(_) => Ok(()),
            None => Err(gpu.misuse(EINVAL, "not the pin's mapping")),
        }
    }

    fn gdr_copy_to_mapping(
        gpu: &mut Gpu,
        handle: Handle,
        to: usize,
        from: usize,
        size: usize,
    ) -> Result {
        copy(gpu, handle, to, to, from, size)
    }

    fn gdr_copy_from_mapping(
        gpu: &mut Gpu,
        handle: Handle,
        to: usize,
        from: usize,
        size: usize,
    ) -> Result {
        copy(gpu, handle, from, to, from, size)
    }
);
