//! HIP's streams, events and stream memory operations, where they have no twin.

use super::enter;
use crate::boundary::{In, Out};
use crate::error::{Error, Result};
use crate::model::flag::{Batched, FlagOperation, WAIT_32, WAIT_64, operation};
use crate::model::{Gpu, Handle};

export!(
    fn hipStreamCreate(gpu: &mut Gpu, stream: Out<Handle>) -> Result {
        stream.set(gpu.create_stream(0)?)
    }

    fn hipDeviceGetStreamPriorityRange(_: &mut Gpu, least: Out<i32>, greatest: Out<i32>) -> Result {
        least.offer(0);
        greatest.offer(0);
        Ok(())
    }

    fn hipStreamGetDevice(gpu: &mut Gpu, stream: Handle, ordinal: Out<i32>) -> Result {
        let (_, device) = gpu.describe_stream(stream)?;
        ordinal.set(gpu.ordinal(device))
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
);
