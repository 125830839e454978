//! CUDA's copies and fills, where they have no twin.

use super::enter_started as enter;
use crate::boundary::{In, Out};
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

/// `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Attributes {
    access_order: u32,
    hints: [u32; 4],
    flags: u32,
}

/// A batch's copies run in no promised order. Here that is the reverse of the caller's.
fn copy_batch(
    gpu: &mut Gpu,
    [to, from, sizes]: [In<usize>; 3],
    count: usize,
    (attributes, starts, attribute_count): (In<Attributes>, In<usize>, usize),
    stream: Handle,
) -> Result {
    const LEGACY_STREAM: Handle = 1;
    Error::INVALID_VALUE
        .unless(stream > LEGACY_STREAM && (1..=count).contains(&attribute_count))?;
    let starts = starts.array(attribute_count)?;
    let is_sound = |one: &Attributes| (1..=3).contains(&one.access_order) && one.flags <= 1;
    Error::INVALID_VALUE
        .unless(starts[0] == 0 && starts.is_sorted() && starts[attribute_count - 1] < count)?;
    Error::INVALID_VALUE.unless(attributes.array(attribute_count)?.iter().all(is_sound))?;
    let (to, from, sizes) = (to.array(count)?, from.array(count)?, sizes.array(count)?);
    (0..count)
        .rev()
        .try_for_each(|at| gpu.copy(Any.at(to[at]), Any.at(from[at]), sizes[at], 1, Some(stream)))
}

export!(
    fn cuMemcpyBatchAsync(
        gpu: &mut Gpu,
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        attributes: In<Attributes>,
        starts: In<usize>,
        attribute_count: usize,
        failed: Out<usize>,
        stream: Handle,
    ) -> Result {
        let attributes = (attributes, starts, attribute_count);
        copy_batch(gpu, [to, from, sizes], count, attributes, stream)
            .inspect_err(|_| failed.offer(usize::MAX))
    }

    fn cuMemcpyBatchAsync_v2(
        gpu: &mut Gpu,
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        attributes: In<Attributes>,
        starts: In<usize>,
        attribute_count: usize,
        stream: Handle,
    ) -> Result {
        copy_batch(
            gpu,
            [to, from, sizes],
            count,
            (attributes, starts, attribute_count),
            stream,
        )
    }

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
