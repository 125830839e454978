//! HIP's copies and fills, where they have no twin.

use super::enter;
use crate::error::{Error, Result};
use crate::model::copy::Claim::{self, Any, Device, Host};
use crate::model::{Gpu, Handle};

/// What a `hipMemcpyKind` says of the target and of the source.
fn claims(kind: u32) -> Result<(Claim, Claim)> {
    match kind {
        0 => Ok((Host, Host)),
        1 => Ok((Device, Host)),
        2 => Ok((Host, Device)),
        3 => Ok((Device, Device)),
        4 => Ok((Any, Any)),
        _ => Err(Error::INVALID_VALUE),
    }
}

export!(
    fn hipMemcpy(gpu: &mut Gpu, to: usize, from: usize, size: usize, kind: u32) -> Result {
        let (target, source) = claims(kind)?;
        gpu.copy(target.at(to), source.at(from), size, 1, None)
    }

    fn hipMemcpyAsync(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        kind: u32,
        stream: Handle,
    ) -> Result {
        let (target, source) = claims(kind)?;
        gpu.copy(target.at(to), source.at(from), size, 1, Some(stream))
    }

    fn hipMemcpyPeer(
        gpu: &mut Gpu,
        to: usize,
        _device: i32,
        from: usize,
        _peer: i32,
        size: usize,
    ) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, None)
    }

    fn hipMemcpyPeerAsync(
        gpu: &mut Gpu,
        to: usize,
        _device: i32,
        from: usize,
        _peer: i32,
        size: usize,
        stream: Handle,
    ) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, Some(stream))
    }

    fn hipMemcpy2D(
        gpu: &mut Gpu,
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
    ) -> Result {
        let (target, source) = claims(kind)?;
        gpu.copy(
            target.rows(to, to_pitch),
            source.rows(from, from_pitch),
            width,
            height,
            None,
        )
    }

    fn hipMemcpy2DAsync(
        gpu: &mut Gpu,
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: Handle,
    ) -> Result {
        let (target, source) = claims(kind)?;
        gpu.copy(
            target.rows(to, to_pitch),
            source.rows(from, from_pitch),
            width,
            height,
            Some(stream),
        )
    }

    fn hipMemset(gpu: &mut Gpu, to: usize, value: i32, size: usize) -> Result {
        gpu.fill(to, &[value as u8], size, None)
    }

    fn hipMemsetAsync(gpu: &mut Gpu, to: usize, value: i32, size: usize, stream: Handle) -> Result {
        gpu.fill(to, &[value as u8], size, Some(stream))
    }
);
