//! CUDA's streams, events and stream memory operations.

use super::enter_started as enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::copy::FlagOperation;
use crate::model::host_function::{Callback, HostFn};
use crate::model::{Gpu, Handle};

const WAIT_32: u32 = 1;
const WRITE_32: u32 = 2;
const WAIT_64: u32 = 4;
const WRITE_64: u32 = 5;
const BARRIER: u32 = 6;
const FLUSH_REMOTE_WRITES: u32 = 3;
const WAIT_FLUSH: u32 = 1 << 30;

/// `CUstreamBatchMemOpParams`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Batched {
    operation: u32,
    address: usize,
    value: u64,
    flags: u32,
    rest: [u64; 2],
}

fn operation(kind: u32, address: usize, value: u64, flags: u32) -> Result<FlagOperation> {
    // The devices do not claim `CAN_FLUSH_REMOTE_WRITES`.
    Error::NOT_SUPPORTED.unless(kind != FLUSH_REMOTE_WRITES && flags & WAIT_FLUSH == 0)?;
    let wait = match kind {
        WAIT_32 | WAIT_64 => Some(flags),
        WRITE_32 | WRITE_64 if flags <= 1 => None,
        _ => return Err(Error::INVALID_VALUE),
    };
    let wide = matches!(kind, WAIT_64 | WRITE_64);
    Ok(FlagOperation {
        address,
        wide,
        value,
        mask: u64::MAX,
        wait,
    })
}

export!(
    fn cuStreamCreate(gpu: &mut Gpu, stream: Out<Handle>, flags: u32) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    fn cuStreamCreateWithPriority(
        gpu: &mut Gpu,
        stream: Out<Handle>,
        flags: u32,
        _priority: i32,
    ) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    fn cuStreamDestroy_v2(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.destroy_stream(stream)
    }

    fn cuStreamQuery(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, false)
    }

    fn cuStreamSynchronize(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, true)
    }

    fn cuStreamGetCtx(gpu: &mut Gpu, stream: Handle, context: Out<Handle>) -> Result {
        context.set(gpu.describe_stream(stream)?.0.context)
    }

    fn cuStreamGetFlags(gpu: &mut Gpu, stream: Handle, flags: Out<u32>) -> Result {
        flags.set(gpu.describe_stream(stream)?.0.flags)
    }

    fn cuStreamIsCapturing(gpu: &mut Gpu, stream: Handle, status: Out<u32>) -> Result {
        gpu.describe_stream(stream)?;
        status.set(0)
    }

    fn cuStreamWaitEvent(gpu: &mut Gpu, stream: Handle, event: Handle, _flags: u32) -> Result {
        gpu.wait_for_event(stream, event)
    }

    fn cuLaunchHostFunc(gpu: &mut Gpu, stream: Handle, function: HostFn, data: usize) -> Result {
        gpu.launch_host_function(stream, function, data)
    }

    fn cuStreamAddCallback(
        gpu: &mut Gpu,
        stream: Handle,
        callback: Callback,
        data: usize,
        _flags: u32,
    ) -> Result {
        gpu.add_callback(stream, callback, data)
    }

    fn cuStreamWaitValue32_v2(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u32,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(stream, &[operation(WAIT_32, address, value.into(), flags)?])
    }

    fn cuStreamWaitValue64_v2(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u64,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(stream, &[operation(WAIT_64, address, value, flags)?])
    }

    fn cuStreamWriteValue32_v2(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u32,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(
            stream,
            &[operation(WRITE_32, address, value.into(), flags)?],
        )
    }

    fn cuStreamWriteValue64_v2(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u64,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(stream, &[operation(WRITE_64, address, value, flags)?])
    }

    fn cuStreamBatchMemOp_v2(
        gpu: &mut Gpu,
        stream: Handle,
        count: u32,
        batch: In<Batched>,
        flags: u32,
    ) -> Result {
        Error::INVALID_VALUE.unless(count < 256 && flags == 0)?;
        let operations = (batch.array(count as usize)?.into_iter())
            .filter(|entry| entry.operation != BARRIER)
            .map(|entry| operation(entry.operation, entry.address, entry.value, entry.flags));
        gpu.enqueue_flags(stream, &operations.collect::<Result<Vec<_>>>()?)
    }

    fn cuEventCreate(gpu: &mut Gpu, event: Out<Handle>, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags < 8)?;
        event.set(gpu.create_event(flags)?)
    }

    fn cuEventDestroy_v2(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.destroy_event(event)
    }

    fn cuEventRecord(gpu: &mut Gpu, event: Handle, stream: Handle) -> Result {
        gpu.record(event, stream)
    }

    fn cuEventQuery(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, false)
    }

    fn cuEventSynchronize(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, true)
    }

    fn cuEventElapsedTime(gpu: &mut Gpu, time: Out<f32>, start: Handle, end: Handle) -> Result {
        time.set(gpu.milliseconds_between(start, end)?)
    }

    fn cuEventElapsedTime_v2(gpu: &mut Gpu, time: Out<f32>, start: Handle, end: Handle) -> Result {
        time.set(gpu.milliseconds_between(start, end)?)
    }
);
