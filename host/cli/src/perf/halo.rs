//! The halo test: each side fills its whole send buffer, exchanges, and checks one byte in every 64
//! that it received, or with `--verify` all of them.

use std::ops::Range;

use anyhow::{Result, ensure};
use memlane::{
    Buffer, Config, Context, Endpoint, ErrorKind, Filter, Group, Halo, HaloOptions, HaloSegment,
    SendOptions, Worker,
};

use super::clock::Clock;
use super::control::{Control, Line, out_of_turn};
use super::payload::{check, fill};
use super::plan::Plan;

const STRIDE: usize = 64;

/// Stands in for the kernels of a device plan, by messages to itself. It has a context of its own,
/// which keeps those out of the counters.
struct Kernels {
    worker: Worker,
    myself: Endpoint,
    room: Vec<u8>,
}

impl Kernels {
    fn new(size: usize) -> Result<Self> {
        let mut config = Config::new();
        config
            .set("transports", "^shm,tcp,verbs")
            .set("stats", "no");
        let mut worker = Context::with_config(config.set("strict_routes", "no"))?.worker()?;
        Ok(Self {
            myself: worker.connect(&worker.address().clone())?,
            worker,
            room: vec![0; size],
        })
    }

    /// # Safety
    /// Both buffers are valid and idle.
    unsafe fn copy(&mut self, to: Buffer, from: Buffer) -> Result<()> {
        // SAFETY: the caller's promise. Both requests end here, or else with the worker, which goes
        // before either buffer does.
        let requests = unsafe {
            let receive = self.worker.post_receive(Filter::ANY, to)?;
            let send = (self.worker).post_send(self.myself, 0, from, SendOptions::new())?;
            [send, receive]
        };
        (requests.into_iter()).try_for_each(|request| Ok(self.worker.wait(request).map(drop)?))
    }
}

pub struct Exchange {
    kernels: Option<Kernels>,
    halo: Halo,
    pub group: Group,
    size: usize,
    verifies: bool,
}

impl Exchange {
    pub fn new(
        control: &mut Control,
        worker: &mut Worker,
        plan: &Plan,
        is_client: bool,
    ) -> Result<Self> {
        let (context, rank) = (worker.context().clone(), usize::from(!is_client));
        let mut swap = |mine: &[u8], all: &mut [u8]| {
            control.send(&Line::Gathered(mine.into()))?;
            let mut parts = match control.receive(worker)? {
                Line::Gathered(theirs) if theirs.len() == mine.len() => [mine.into(), theirs],
                _ => return Err(out_of_turn()),
            };
            parts.rotate_left(rank);
            all.copy_from_slice(&parts.concat());
            Ok(())
        };
        let mut group = Group::new(&context, rank, 2, |mine, all| {
            swap(mine, all).map_err(|why| memlane::Error::new(ErrorKind::System, why.to_string()))
        })?;
        let (memory, other) = (&plan.send_memory, [HaloSegment::new(1 - rank, plan.size)]);
        let options = HaloOptions::new().memory(&memory.kind, memory.device);
        Ok(Self {
            halo: group.halo(&other, &other, &options.item_size(1).in_place())?,
            kernels: (memory.kind != "host")
                .then(|| Kernels::new(plan.size))
                .transpose()?,
            group,
            size: plan.size,
            verifies: plan.verify,
        })
    }

    #[inline(never)]
    pub fn run(&mut self, numbers: Range<u64>, clock: &mut Clock) -> Result<()> {
        let rank = self.group.rank() as u64;
        for number in numbers {
            let first = number.wrapping_mul(2);
            self.pack(first + rank)?;
            self.halo.start(1)?;
            self.halo.wait()?;
            self.unpack(first + (1 - rank))?;
            clock.tick();
        }
        Ok(())
    }

    fn pack(&mut self, number: u64) -> Result<()> {
        let bytes = match &mut self.kernels {
            Some(kernels) => &mut kernels.room,
            None => self.halo.send_slice(1)?,
        };
        match self.verifies {
            true => fill(bytes, number),
            false => bytes.fill(number as u8),
        }
        if let Some(kernels) = &mut self.kernels {
            let buffers = [self.halo.send_buffer(1)?, kernels.room.as_mut_ptr()];
            let [to, from] = buffers.map(|start| Buffer::new(start, self.size));
            // SAFETY: both have that size, and the stream was synchronised in the last round.
            unsafe { kernels.copy(to, from) }?;
        }
        Ok(())
    }

    fn unpack(&mut self, number: u64) -> Result<()> {
        let stride = if self.verifies { 1 } else { STRIDE };
        let (bytes, step) = match &mut self.kernels {
            None => (self.halo.received_slice(0)?, stride),
            Some(kernels) => {
                self.halo.synchronize()?;
                let count = self.size.div_ceil(stride);
                let from = Buffer::strided(self.halo.received(0)?, 1, stride, count)?;
                let to = Buffer::new(kernels.room.as_mut_ptr(), count);
                // SAFETY: both hold that many bytes, and the stream has finished.
                unsafe { kernels.copy(to, from) }?;
                (&kernels.room[..count], 1)
            }
        };
        if self.verifies {
            return check(bytes, number);
        }
        let expected = number as u8;
        let sampled = bytes.iter().step_by(step);
        ensure!(
            sampled.fold(0, |difference, byte| difference | byte ^ expected) == 0,
            "verification failed: the halo of round {} has a wrong byte",
            number / 2
        );
        Ok(())
    }
}
