//! CUDA's contexts. Asking whether there is a current one is not misuse; needing one is.

use super::enter_started as enter;
use crate::boundary::Out;
use crate::error::{Error, Result};
use crate::model::context::{self, Context};
use crate::model::{Gpu, Handle};

/// The context `handle`, or the current one for 0.
fn asked_about(gpu: &mut Gpu, handle: Handle) -> Result<&mut Context> {
    let handle = Some(handle)
        .filter(|&handle| handle != 0)
        .or_else(context::top);
    let context = gpu.context(handle.ok_or(Error::INVALID_CONTEXT)?)?;
    Error::CONTEXT_DESTROYED.unless(context.is_live())?;
    Ok(context)
}

fn primary(gpu: &mut Gpu, ordinal: i32) -> Result<Handle> {
    let device = gpu.device(ordinal)?;
    Ok(gpu.primary(device))
}

fn create(gpu: &mut Gpu, out: Out<Handle>, flags: u32, ordinal: i32) -> Result {
    let device = gpu.device(ordinal)?;
    let handle = gpu.create_context(device, flags);
    gpu.push(handle)?;
    out.set(handle)
}

export!(
    fn cuDevicePrimaryCtxRetain(gpu: &mut Gpu, out: Out<Handle>, ordinal: i32) -> Result {
        let device = gpu.device(ordinal)?;
        out.set(gpu.retain_primary(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(gpu: &mut Gpu, ordinal: i32) -> Result {
        let device = gpu.device(ordinal)?;
        gpu.release_primary(device)
    }

    fn cuDevicePrimaryCtxReset_v2(gpu: &mut Gpu, ordinal: i32) -> Result {
        primary(gpu, ordinal).map(|handle| gpu.reset_context(handle))
    }

    fn cuDevicePrimaryCtxGetState(
        gpu: &mut Gpu,
        ordinal: i32,
        flags: Out<u32>,
        active: Out<i32>,
    ) -> Result {
        let handle = primary(gpu, ordinal)?;
        let context = gpu.context(handle)?;
        flags.set(context.flags)?;
        active.set(context.is_live().into())
    }

    fn cuDevicePrimaryCtxSetFlags_v2(gpu: &mut Gpu, ordinal: i32, flags: u32) -> Result {
        let handle = primary(gpu, ordinal)?;
        gpu.context(handle).map(|context| context.flags = flags)
    }

    fn cuCtxCreate_v2(gpu: &mut Gpu, out: Out<Handle>, flags: u32, ordinal: i32) -> Result {
        create(gpu, out, flags, ordinal)
    }

    fn cuCtxCreate_v4(
        gpu: &mut Gpu,
        out: Out<Handle>,
        _limits: usize,
        flags: u32,
        ordinal: i32,
    ) -> Result {
        create(gpu, out, flags, ordinal)
    }

    fn cuCtxDestroy_v2(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.destroy_context(handle)
    }

    fn cuCtxPushCurrent_v2(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.push(handle)
    }

    fn cuCtxPopCurrent_v2(gpu: &mut Gpu, out: Out<Handle>) -> Result {
        let popped = context::pop();
        out.offer(popped.ok_or_else(|| gpu.misuse(Error::INVALID_CONTEXT, "nothing to pop"))?);
        Ok(())
    }

    fn cuCtxSetCurrent(gpu: &mut Gpu, handle: Handle) -> Result {
        gpu.set_current(handle)
    }

    fn cuCtxGetCurrent(_: &mut Gpu, out: Out<Handle>) -> Result {
        out.set(context::top().unwrap_or(0))
    }

    fn cuCtxGetDevice(gpu: &mut Gpu, ordinal: Out<i32>) -> Result {
        let device = asked_about(gpu, 0)?.device;
        ordinal.set(gpu.ordinal(device))
    }

    fn cuCtxGetId(gpu: &mut Gpu, handle: Handle, id: Out<u64>) -> Result {
        id.set(asked_about(gpu, handle)?.id)
    }

    fn cuCtxGetApiVersion(gpu: &mut Gpu, handle: Handle, version: Out<u32>) -> Result {
        asked_about(gpu, handle)?;
        version.set(3020)
    }

    fn cuCtxGetFlags(gpu: &mut Gpu, flags: Out<u32>) -> Result {
        flags.set(asked_about(gpu, 0)?.flags)
    }

    fn cuCtxSetFlags(gpu: &mut Gpu, flags: u32) -> Result {
        asked_about(gpu, 0).map(|context| context.flags = flags)
    }

    fn cuCtxGetStreamPriorityRange(gpu: &mut Gpu, least: Out<i32>, greatest: Out<i32>) -> Result {
        gpu.current()?;
        least.offer(0);
        greatest.offer(0);
        Ok(())
    }

    fn cuCtxSynchronize(gpu: &mut Gpu) -> Result {
        let (context, _) = gpu.current()?;
        gpu.synchronize_context(context)
    }

    fn cuCtxEnablePeerAccess(gpu: &mut Gpu, peer: Handle, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags == 0)?;
        let peer = gpu.context(peer)?.device;
        gpu.set_peer_access(peer, true)
    }

    fn cuCtxDisablePeerAccess(gpu: &mut Gpu, peer: Handle) -> Result {
        let peer = gpu.context(peer)?.device;
        gpu.set_peer_access(peer, false)
    }
);
