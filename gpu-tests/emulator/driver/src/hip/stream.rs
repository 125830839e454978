//! HIP's streams, events and stream memory operations.

use super::enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::flag::{Batched, FlagOperation, WAIT_32, WAIT_64, WRITE_32, WRITE_64, operation};
use crate::model::host_function::{Callback, HostFn};
use crate::model::stream::exchange_capture_mode;
use crate::model::{Gpu, Handle};

export!(
    fn hipStreamCreate(gpu: &mut Gpu, stream: Out<Handle>) -> Result {
        stream.set(gpu.create_stream(0)?)
    }

    fn hipStreamCreateWithFlags(gpu: &mut Gpu, stream: Out<Handle>, flags: u32) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    fn hipStreamCreateWithPriority(
        gpu: &mut Gpu,
        stream: Out<Handle>,
        flags: u32,
        _priority: i32,
    ) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    fn hipDeviceGetStreamPriorityRange(_: &mut Gpu, least: Out<i32>, greatest: Out<i32>) -> Result {
        least.offer(0);
        greatest.offer(0);
        Ok(())
    }

    fn hipStreamDestroy(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.destroy_stream(stream)
    }

    fn hipStreamQuery(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, false)
    }

    fn hipStreamSynchronize(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, true)
    }

    fn hipStreamGetFlags(gpu: &mut Gpu, stream: Handle, flags: Out<u32>) -> Result {
        flags.set(gpu.describe_stream(stream)?.0.flags)
    }

    fn hipStreamGetDevice(gpu: &mut Gpu, stream: Handle, ordinal: Out<i32>) -> Result {
        let (_, device) = gpu.describe_stream(stream)?;
        ordinal.set(gpu.ordinal(device))
    }

    fn hipStreamIsCapturing(gpu: &mut Gpu, stream: Handle, status: Out<u32>) -> Result {
        gpu.describe_stream(stream)?;
        status.set(0)
    }

    fn hipThreadExchangeStreamCaptureMode(_: &mut Gpu, mode: Out<u8>) -> Result {
        mode.set_as(exchange_capture_mode(In::from(mode).get()?)?)
    }

    fn hipStreamWaitEvent(gpu: &mut Gpu, stream: Handle, event: Handle, _flags: u32) -> Result {
        gpu.wait_for_event(stream, event)
    }

    fn hipLaunchHostFunc(gpu: &mut Gpu, stream: Handle, function: HostFn, data: usize) -> Result {
        gpu.launch_host_function(stream, function, data)
    }

    fn hipStreamAddCallback(
        gpu: &mut Gpu,
        stream: Handle,
        callback: Callback,
        data: usize,
        _flags: u32,
    ) -> Result {
        gpu.add_callback(stream, callback, data)
    }

    fn hipStreamWaitValue32(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u32,
        flags: u32,
        mask: u32,
    ) -> Result {
        let (wait, mask) = (
            operation(WAIT_32, address, value.into(), flags)?,
            mask.into(),
        );
        gpu.enqueue_flags(stream, &[FlagOperation { mask, ..wait }])
    }

    fn hipStreamWaitValue64(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u64,
        flags: u32,
        mask: u64,
    ) -> Result {
        let wait = operation(WAIT_64, address, value, flags)?;
        gpu.enqueue_flags(stream, &[FlagOperation { mask, ..wait }])
    }

    fn hipStreamWriteValue32(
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

    fn hipStreamWriteValue64(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u64,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(stream, &[operation(WRITE_64, address, value, flags)?])
    }

    fn hipStreamBatchMemOp(
        gpu: &mut Gpu,
        stream: Handle,
        count: u32,
        batch: In<Batched>,
        flags: u32,
    ) -> Result {
        Error::INVALID_VALUE.unless(count <= 256 && flags == 0)?;
        gpu.enqueue_batch(stream, &batch.array(count as usize)?)
    }

    fn hipEventCreate(gpu: &mut Gpu, event: Out<Handle>) -> Result {
        event.set(gpu.create_event(0)?)
    }

    fn hipEventCreateWithFlags(gpu: &mut Gpu, event: Out<Handle>, flags: u32) -> Result {
        Error::INVALID_VALUE.unless(flags & !0xe000_0007 == 0)?;
        event.set(gpu.create_event(flags)?)
    }

    fn hipEventDestroy(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.destroy_event(event)
    }

    fn hipEventRecord(gpu: &mut Gpu, event: Handle, stream: Handle) -> Result {
        gpu.record(event, stream)
    }

    fn hipEventQuery(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, false)
    }

    fn hipEventSynchronize(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, true)
    }

    fn hipEventElapsedTime(gpu: &mut Gpu, time: Out<f32>, start: Handle, end: Handle) -> Result {
        time.set(gpu.milliseconds_between(start, end)?)
    }
);
