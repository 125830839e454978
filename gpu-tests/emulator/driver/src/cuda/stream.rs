//! CUDA's streams, events and stream memory operations.

use super::enter_started as enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::flag::{Batched, WAIT_32, WAIT_64, WRITE_32, WRITE_64, operation};
use crate::model::host_function::{Callback, HostFn};
use crate::model::stream::exchange_capture_mode;
use crate::model::{Gpu, Handle};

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

    fn cuThreadExchangeStreamCaptureMode(_: &mut Gpu, mode: Out<u8>) -> Result {
        mode.set_as(exchange_capture_mode(In::from(mode).get()?)?)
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
        gpu.enqueue_batch(stream, &batch.array(count as usize)?)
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
