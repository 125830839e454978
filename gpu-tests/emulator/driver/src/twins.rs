//! The calls that CUDA and HIP have alike in all but name.

use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::capture::exchange_mode;
use crate::model::copy::Claim::{Device, Host};
use crate::model::flag::{WRITE_32, WRITE_64, operation};
use crate::model::host_function::{Callback, HostFn};
use crate::model::{Gpu, Handle};

/// Exports each function under CUDA's name and under its twin's, each by its vendor's way in.
macro_rules! twins {
    ($(#[twin($hip:ident)] fn $cuda:ident $arguments:tt -> Result $body:block)*) => {
        mod cuda {
            use super::*;
            use crate::cuda::enter_started as enter;
            export!($(fn $cuda $arguments -> Result $body)*);
        }
        mod hip {
            use super::*;
            use crate::hip::enter;
            export!($(fn $hip $arguments -> Result $body)*);
        }
    };
}

twins!(
    #[twin(hipMemcpyHtoD)]
    fn cuMemcpyHtoD_v2(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Result {
        gpu.copy(Device.at(to), Host.at(from), size, 1, None)
    }

    #[twin(hipMemcpyHtoDAsync)]
    fn cuMemcpyHtoDAsync_v2(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Result {
        gpu.copy(Device.at(to), Host.at(from), size, 1, Some(stream))
    }

    #[twin(hipMemcpyDtoH)]
    fn cuMemcpyDtoH_v2(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Result {
        gpu.copy(Host.at(to), Device.at(from), size, 1, None)
    }

    #[twin(hipMemcpyDtoHAsync)]
    fn cuMemcpyDtoHAsync_v2(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Result {
        gpu.copy(Host.at(to), Device.at(from), size, 1, Some(stream))
    }

    #[twin(hipMemcpyDtoD)]
    fn cuMemcpyDtoD_v2(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, None)
    }

    #[twin(hipMemcpyDtoDAsync)]
    fn cuMemcpyDtoDAsync_v2(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Result {
        gpu.copy(Device.at(to), Device.at(from), size, 1, Some(stream))
    }

    #[twin(hipMemsetD32)]
    fn cuMemsetD32_v2(gpu: &mut Gpu, to: usize, value: u32, count: usize) -> Result {
        gpu.fill(to, &value.to_ne_bytes(), count, None)
    }

    #[twin(hipMemsetD32Async)]
    fn cuMemsetD32Async(
        gpu: &mut Gpu,
        to: usize,
        value: u32,
        count: usize,
        stream: Handle,
    ) -> Result {
        gpu.fill(to, &value.to_ne_bytes(), count, Some(stream))
    }

    #[twin(hipStreamCreateWithFlags)]
    fn cuStreamCreate(gpu: &mut Gpu, stream: Out<Handle>, flags: u32) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    #[twin(hipStreamCreateWithPriority)]
    fn cuStreamCreateWithPriority(
        gpu: &mut Gpu,
        stream: Out<Handle>,
        flags: u32,
        _priority: i32,
    ) -> Result {
        stream.set(gpu.create_stream(flags)?)
    }

    #[twin(hipStreamDestroy)]
    fn cuStreamDestroy_v2(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.destroy_stream(stream)
    }

    #[twin(hipStreamQuery)]
    fn cuStreamQuery(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, false)
    }

    #[twin(hipStreamSynchronize)]
    fn cuStreamSynchronize(gpu: &mut Gpu, stream: Handle) -> Result {
        gpu.finish_stream(stream, true)
    }

    #[twin(hipStreamGetFlags)]
    fn cuStreamGetFlags(gpu: &mut Gpu, stream: Handle, flags: Out<u32>) -> Result {
        flags.set(gpu.describe_stream(stream)?.0.flags)
    }

    #[twin(hipStreamIsCapturing)]
    fn cuStreamIsCapturing(gpu: &mut Gpu, stream: Handle, status: Out<u32>) -> Result {
        let is_null = !gpu.describe_stream(stream)?.0.is_explicit();
        Error::CAPTURE_IMPLICIT.unless(!(is_null && gpu.has_blocking_capture()))?;
        status.set(gpu.capture_status(stream))
    }

    #[twin(hipStreamBeginCapture)]
    fn cuStreamBeginCapture_v2(gpu: &mut Gpu, stream: Handle, mode: u32) -> Result {
        gpu.begin_capture(stream, mode)
    }

    #[twin(hipStreamEndCapture)]
    fn cuStreamEndCapture(gpu: &mut Gpu, stream: Handle, graph: Out<Handle>) -> Result {
        graph.set(gpu.end_capture(stream)?)
    }

    #[twin(hipThreadExchangeStreamCaptureMode)]
    fn cuThreadExchangeStreamCaptureMode(_: &mut Gpu, mode: Out<u8>) -> Result {
        mode.set_as(exchange_mode(In::from(mode).get()?)?)
    }

    #[twin(hipStreamWaitEvent)]
    fn cuStreamWaitEvent(gpu: &mut Gpu, stream: Handle, event: Handle, _flags: u32) -> Result {
        gpu.wait_for_event(stream, event)
    }

    #[twin(hipLaunchHostFunc)]
    fn cuLaunchHostFunc(gpu: &mut Gpu, stream: Handle, function: HostFn, data: usize) -> Result {
        gpu.launch_host_function(stream, function, data)
    }

    #[twin(hipStreamAddCallback)]
    fn cuStreamAddCallback(
        gpu: &mut Gpu,
        stream: Handle,
        callback: Callback,
        data: usize,
        _flags: u32,
    ) -> Result {
        gpu.add_callback(stream, callback, data)
    }

    #[twin(hipStreamWriteValue32)]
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

    #[twin(hipStreamWriteValue64)]
    fn cuStreamWriteValue64_v2(
        gpu: &mut Gpu,
        stream: Handle,
        address: usize,
        value: u64,
        flags: u32,
    ) -> Result {
        gpu.enqueue_flags(stream, &[operation(WRITE_64, address, value, flags)?])
    }

    #[twin(hipEventDestroy)]
    fn cuEventDestroy_v2(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.destroy_event(event)
    }

    #[twin(hipEventRecord)]
    fn cuEventRecord(gpu: &mut Gpu, event: Handle, stream: Handle) -> Result {
        gpu.record(event, stream)
    }

    #[twin(hipEventQuery)]
    fn cuEventQuery(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, false)
    }

    #[twin(hipEventSynchronize)]
    fn cuEventSynchronize(gpu: &mut Gpu, event: Handle) -> Result {
        gpu.finish_event(event, true)
    }

    #[twin(hipEventElapsedTime)]
    fn cuEventElapsedTime(gpu: &mut Gpu, time: Out<f32>, start: Handle, end: Handle) -> Result {
        time.set(gpu.milliseconds_between(start, end)?)
    }
);
