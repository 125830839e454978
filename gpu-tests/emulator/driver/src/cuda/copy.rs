//! CUDA's copies and fills, where they have no twin.

use super::enter_started as enter;
use crate::boundary::In;
use crate::error::{Error, Result};
use crate::model::copy::Claim::{Any, Device, Host};
use crate::model::copy::End;
use crate::model::{Gpu, Handle};

/// Half of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2d {
    source: Side,
    target: Side,
    width: usize,
    height: usize,
}

impl Side {
    fn end(self) -> Result<End> {
        let (claim, start) = match self.memory_type {
            1 => (Host, self.host),
            2 => (Device, self.device),
            4 => (Any, self.device),
            _ => return Err(Error::INVALID_VALUE),
        };
        Error::INVALID_VALUE.unless(self.pitch <= i32::MAX as usize)?;
        let address = start
            .wrapping_add(self.y.wrapping_mul(self.pitch))
            .wrapping_add(self.x);
        Ok(End {
            address,
            pitch: self.pitch,
            claim,
        })
    }
}

fn copy_2d(gpu: &mut Gpu, copy: In<Copy2d>, stream: Option<Handle>) -> Result {
    let copy = copy.get()?;
    gpu.copy(
        copy.target.end()?,
        copy.source.end()?,
        copy.width,
        copy.height,
        stream,
    )
}

export!(
    fn cuMemcpy(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Result {
        gpu.copy(Any.at(to), Any.at(from), size, 1, None)
    }

    fn cuMemcpyAsync(gpu: &mut Gpu, to: usize, from: usize, size: usize, stream: Handle) -> Result {
        gpu.copy(Any.at(to), Any.at(from), size, 1, Some(stream))
    }

    fn cuMemcpyPeer(
        gpu: &mut Gpu,
        to: usize,
        _owner: Handle,
        from: usize,
        _peer: Handle,
        size: usize,
    ) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, None)
    }

    fn cuMemcpyPeerAsync(
        gpu: &mut Gpu,
        to: usize,
        _owner: Handle,
        from: usize,
        _peer: Handle,
        size: usize,
        stream: Handle,
    ) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, Some(stream))
    }

    fn cuMemcpy2D_v2(gpu: &mut Gpu, copy: In<Copy2d>) -> Result {
        copy_2d(gpu, copy, None)
    }

    fn cuMemcpy2DUnaligned_v2(gpu: &mut Gpu, copy: In<Copy2d>) -> Result {
        copy_2d(gpu, copy, None)
    }

    fn cuMemcpy2DAsync_v2(gpu: &mut Gpu, copy: In<Copy2d>, stream: Handle) -> Result {
        copy_2d(gpu, copy, Some(stream))
    }

    fn cuMemsetD8_v2(gpu: &mut Gpu, to: usize, value: u8, count: usize) -> Result {
        gpu.fill(to, &value.to_ne_bytes(), count, None)
    }

    fn cuMemsetD8Async(
        gpu: &mut Gpu,
        to: usize,
        value: u8,
        count: usize,
        stream: Handle,
    ) -> Result {
        gpu.fill(to, &value.to_ne_bytes(), count, Some(stream))
    }
);
