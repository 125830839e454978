//! Sends one of `cust`'s device buffers to another. Memlane needs only their addresses.

use cust::prelude::{CopyDestination, CudaFlags, Device, DeviceBuffer};
use memlane::{Buffer, Context, Filter, SendOptions};

const TAG: u64 = 7;

fn buffer(memory: &DeviceBuffer<u32>) -> Buffer {
    let address = memory.as_device_ptr().as_raw() as *const u8;
    Buffer::new(address, memory.len() * size_of::<u32>())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    cust::init(CudaFlags::empty())?;
    let _gpu = cust::context::Context::new(Device::get_device(0)?)?;
    let (numbers, mut back) = (Vec::from_iter(0..1 << 18), vec![0; 1 << 18]);
    let source = DeviceBuffer::from_slice(&numbers)?;
    let target = DeviceBuffer::from_slice(&back)?;

    // The worker sends to itself here. Another process's address would do as well.
    let mut worker = Context::new()?.worker()?;
    let address = worker.address().clone();
    let peer = worker.connect(&address)?;
    // SAFETY: both buffers outlive the worker, and nothing else uses them until the requests end.
    let requests = unsafe {
        [
            worker.post_receive(Filter::tag(TAG), buffer(&target))?,
            worker.post_send(peer, TAG, buffer(&source), SendOptions::new())?,
        ]
    };
    for request in requests {
        worker.wait(request)?;
    }

    target.copy_to(&mut back)?;
    assert!(back == numbers);
    println!("{} numbers arrived", back.len());
    Ok(())
}
