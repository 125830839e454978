//! Checks a buffer from the application, and finds out what memory it is.

use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::{Buffer, Detail, Hint, Shape, check_range};
use super::copies::no_lane;
use super::devices::Devices;
use super::regions::Regions;
use super::resident::Resident;
use crate::{Error, Result};

pub struct Locator {
    /// A buffer without a hint is host memory if it is shorter than this. It is zero unless that holds
    /// for all, whatever the application loads.
    host_end: usize,
    devices: Arc<Devices>,
}

impl Locator {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self {
            host_end: usize::from(!devices.may_detect()) * isize::MAX as usize,
            devices: devices.clone(),
        }
    }

    /// Whether it is a valid range of host memory, as far as that needs no question.
    #[inline(always)]
    pub fn is_plain_host(&self, buffer: &Buffer) -> bool {
        let end = match buffer.hint {
            Hint::None => self.host_end,
            Hint::Host => isize::MAX as usize,
            Hint::Handle(_) => 0,
        };
        buffer.is_plain() && buffer.address as i64 > 0 && buffer.length < end
    }

    /// # Safety
    /// The buffer's stream, if it has one, is live.
    #[inline(always)]
    pub unsafe fn locate(&self, regions: &mut Regions, buffer: Buffer) -> Result<Buffer> {
        let is_host = self.is_plain_host(&buffer);
        let Buffer {
            mut address,
            length,
            hint,
            mut detail,
        } = buffer;
        if !is_host {
            // SAFETY: the caller's promise.
            detail = unsafe { self.find_detail(regions, address, length, hint, detail) }?;
            // Only a buffer without memory is at null, and any other address serves for that.
            address = address.max(1);
        }
        // SAFETY: see above.
        unsafe { std::hint::assert_unchecked(address != 0) };
        Ok(Buffer {
            address,
            length,
            hint,
            detail,
        })
    }

    /// It takes the buffer's fields, so that its caller can keep them in registers.
    ///
    /// # Safety
    /// As for `locate`.
    #[inline(never)]
    unsafe fn find_detail(
        &self,
        regions: &mut Regions,
        address: u64,
        length: usize,
        hint: Hint,
        detail: Option<Box<Detail>>,
    ) -> Result<Option<Box<Detail>>> {
        let mut detail = match detail {
            Some(detail) => detail,
            None => {
                check_range(address, length)?;
                match self.device_of(regions, hint, address, length)? {
                    Some(device) => Detail::on(device),
                    None => return Ok(None),
                }
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.complete_detail(regions, (address, length), hint, &mut detail) }?;
        Ok(Some(detail))
    }

    fn check_movable(&self, device: &Resident) -> Result<()> {
        match device.can_stage || device.sharing.is_some() {
            true => Ok(()),
            false => Err(no_lane(&self.devices, device)),
        }
    }

    /// # Safety
    /// As for `locate`.
    #[inline(never)]
    unsafe fn complete_detail(
        &self,
        regions: &mut Regions,
        (address, length): (u64, usize),
        hint: Hint,
        detail: &mut Detail,
    ) -> Result<()> {
        let Detail {
            shape,
            resident,
            stream,
            marks,
        } = detail;
        if matches!(shape, Shape::Packed(_)) {
            let refusal =
                "a buffer that callbacks pack can have neither a memory handle nor a stream";
            let is_bare = stream.is_none() && !matches!(hint, Hint::Handle(_));
            return is_bare.then_some(()).ok_or_else(|| Error::invalid(refusal));
        }
        let extent = shape.extent(length);
        check_range(address, extent)?;
        let is_ours = |device: &Arc<Resident>| {
            (self.devices.memories.iter()).any(|plugin| Arc::ptr_eq(plugin, &device.plugin))
        };
        if let Shape::Pieces(pieces) = shape {
            for piece in pieces.iter_mut() {
                piece.resident = self.device_of(regions, hint, piece.address, piece.length)?;
                (piece.resident.as_deref()).map_or(Ok(()), |device| self.check_movable(device))?;
            }
            *resident = pieces.iter().find_map(|piece| piece.resident.clone());
        } else if extent == 0 || resident.is_none() {
            *resident = self.device_of(regions, hint, address, extent)?;
        } else if !resident.as_ref().is_some_and(is_ours) {
            return Err(Error::invalid(
                "the allocation belongs to another context than this worker",
            ));
        } else if let Hint::Handle(id) = hint {
            regions.open(id)?.check(address, extent as u64)?;
        }
        (resident.as_deref()).map_or(Ok(()), |device| self.check_movable(device))?;
        let mut mark = |owner: &Resident, stream: usize| {
            // SAFETY: the caller's promise, or it is the plugin's own stream.
            let marked = unsafe { owner.plugin.mark(owner.region.context, stream as *mut _) };
            marks.push(marked.inspect_err(|error| self.devices.forget_after(error, owner))?);
            Ok(())
        };
        if let Some(stream) = stream.filter(|_| extent > 0) {
            let owner = resident.clone().map_or_else(
                || self.devices.query_for_stream(address),
                |device| Ok(Some(device)),
            )?;
            let owner = owner.ok_or_else(|| Error::invalid("a stream was given for ordinary host memory; only device, managed and pinned memory can wait for one"))?;
            return mark(&owner, stream);
        }
        // Each device that holds a part of it has an implicit stream of its own.
        let pieces = match shape {
            Shape::Pieces(pieces) => &pieces[..],
            _ => &[],
        };
        let others = pieces.iter().flat_map(|piece| &piece.resident);
        let mut marked = SmallVec::<[_; 2]>::new();
        for owner in resident.iter().chain(others) {
            if let Some(stream) = owner.implicit_stream()
                && !marked.contains(&owner.context())
            {
                marked.push(owner.context());
                mark(owner, stream)?;
            }
        }
        Ok(())
    }

    /// The device allocation that holds a range, or `None` if the CPU can use it.
    #[inline]
    pub fn device_of(
        &self,
        regions: &mut Regions,
        hint: Hint,
        address: u64,
        length: usize,
    ) -> Result<Option<Arc<Resident>>> {
        match hint {
            _ if length == 0 => Ok(None),
            Hint::Handle(id) => {
                let region = regions.open(id)?;
                (region.check(address, length as u64))
                    .map_err(|error| Error::invalid(error.message()))?;
                Ok(region.device.clone())
            }
            Hint::None if self.devices.detects() => match regions.holding(address, length) {
                Some(id) => Ok(regions.get(id).device.clone()),
                None => self.devices.device_holding(address, length),
            },
            _ => Ok(None),
        }
    }
}
