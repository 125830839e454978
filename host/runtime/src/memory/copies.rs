//! Asynchronous copies between a buffer of any shape and kind, and consecutive bytes.
//!
//! Every job ends exactly once, in `finished`, and only when none of its copies is still running.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memlane_plugin_api::CopyParams;
use memlane_plugin_api::abi::{COPIER_ROWS, Direction, Growable};
use slab::Slab;

use super::buffer::{Buffer, Run};
use super::devices::Devices;
use super::resident::{ContextKey, Resident};
use super::staging::Staging;
use crate::plugin::copier::CopyQueue;
use crate::{Error, ErrorKind, Result};

/// Which way a job copies, and what lies at the address of its consecutive side.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    ToHost,
    FromHost,
    /// From a device import into a buffer that is wholly on a device.
    FromImport,
}

struct Job<W> {
    waiter: W,
    running: usize,
    error: Option<Error>,
}

struct Queue {
    key: (usize, ContextKey, Direction),
    queue: CopyQueue,
    /// The job of each pending copy, oldest first.
    pending: VecDeque<usize>,
    bytes: Arc<AtomicU64>,
}

pub struct Copies<W> {
    /// Before `staging`, so that their copies end before that memory goes.
    queues: Vec<Queue>,
    pub staging: Staging,
    jobs: Slab<Job<W>>,
    pub finished: VecDeque<(W, Result<()>)>,
    devices: Arc<Devices>,
    /// Whether it carries messages, and so keeps to the lanes that the settings allow.
    restricted: bool,
}

impl<W> Copies<W> {
    pub fn new(devices: Arc<Devices>, restricted: bool) -> Self {
        Self {
            queues: Vec::new(),
            staging: Staging::default(),
            jobs: Slab::new(),
            finished: VecDeque::new(),
            devices,
            restricted,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Copies `length` bytes of the message, from `offset`, to or from the bytes at `packed`.
    ///
    /// # Safety
    /// Both sides stay valid until the job is in `finished` or this is dropped.
    pub unsafe fn start(
        &mut self,
        buffer: &Buffer,
        offset: usize,
        length: usize,
        flow: Flow,
        mut packed: u64,
        waiter: W,
    ) {
        let job = self.jobs.insert(Job {
            waiter,
            running: 1,
            error: None,
        });
        let mut result = Ok(());
        buffer.runs(offset, length, |run| {
            match run.resident {
                _ if result.is_err() => {}
                Some(resident) => {
                    // SAFETY: the caller's promise.
                    result = unsafe { self.start_run(job, &run, resident, flow, packed) };
                    if let Err(error) = &result {
                        self.devices.forget_after(error, resident);
                    }
                }
                None => {
                    // SAFETY: the caller's promise; a run without a device is host memory.
                    unsafe { run.copy_on_host(packed as *mut u8, flow != Flow::ToHost) };
                }
            }
            packed += (run.width * run.rows) as u64;
        });
        self.copy_ended(job, result);
    }

    /// # Safety
    /// As for `start`.
    unsafe fn start_run(
        &mut self,
        job: usize,
        run: &Run<'_>,
        resident: &Resident,
        flow: Flow,
        packed: u64,
    ) -> Result<()> {
        let direction = match flow {
            Flow::ToHost => Direction::FROM_DEVICE,
            Flow::FromHost => Direction::TO_DEVICE,
            Flow::FromImport => Direction::ON_DEVICE,
        };
        let (copier, attachment) = self.choose(resident, direction, run)?;
        let has_rows = self.devices.copiers[copier].plugin.info.flags & COPIER_ROWS != 0;
        let queue = self.queue(copier, resident, direction)?;
        let queue = &mut self.queues[queue];
        let (calls, rows) = if has_rows {
            (1, run.rows as u64)
        } else {
            (run.rows as u64, 1)
        };
        let (width, pitch) = (run.width as u64, run.pitch as u64);
        for call in 0..calls {
            let sides = (
                (run.address + call * pitch, pitch),
                (packed + call * width, width),
            );
            let ((source, source_pitch), (destination, destination_pitch)) = if flow == Flow::ToHost
            {
                sides
            } else {
                (sides.1, sides.0)
            };
            let params = CopyParams {
                direction,
                destination,
                source,
                width,
                rows,
                destination_pitch,
                source_pitch,
                attachment,
                ..CopyParams::EMPTY
            };
            // SAFETY: the caller's promise.
            if !unsafe { queue.queue.copy(&params) }? {
                queue.pending.push_back(job);
                self.jobs[job].running += 1;
            }
        }
        if self.restricted && flow != Flow::FromImport {
            queue
                .bytes
                .fetch_add(width * run.rows as u64, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The quickest copier for the run, and its attachment.
    fn choose(
        &self,
        resident: &Resident,
        direction: Direction,
        run: &Run<'_>,
    ) -> Result<(usize, u64)> {
        let at = direction.0 as usize;
        let best = |with_attachment: bool| {
            let usable = resident.copiers.iter().filter_map(|&index| {
                let copier = &self.devices.copiers[index];
                let (info, attaches) = (&copier.plugin.info, copier.plugin.needs_attachment());
                let allowed = copier.allowed
                    || !attaches && (!self.restricted || direction == Direction::ON_DEVICE);
                let calls = if info.flags & COPIER_ROWS != 0 {
                    1
                } else {
                    run.rows as u128
                };
                let moving = ((run.width * run.rows) as u128 * 1_000_000_000)
                    .checked_div(info.bandwidth[at].into())?;
                (allowed && (with_attachment || !attaches))
                    .then_some((calls * u128::from(info.latency_ns[at]) + moving, index))
            });
            usable.min().map(|(_, index)| index)
        };
        let chosen = best(self.restricted).and_then(|index| {
            if !self.devices.copiers[index].plugin.needs_attachment() {
                return Some((index, 0));
            }
            self.devices
                .attachment(resident, index)
                .map(|attachment| (index, attachment))
                .or_else(|| Some((best(false)?, 0)))
        });
        chosen.ok_or_else(|| no_lane(&self.devices, resident))
    }

    fn queue(&mut self, copier: usize, resident: &Resident, direction: Direction) -> Result<usize> {
        let key = (copier, resident.context(), direction);
        if let Some(index) = self.queues.iter().position(|queue| queue.key == key) {
            return Ok(index);
        }
        let plugin = &self.devices.copiers[copier].plugin;
        let bytes = self
            .devices
            .counters
            .get(&format!("lane.{}.bytes", plugin.info.lane.as_str()));
        self.queues.push(Queue {
            key,
            queue: plugin.open(&resident.region)?,
            pending: VecDeque::new(),
            bytes,
        });
        Ok(self.queues.len() - 1)
    }

    pub fn poll(&mut self) {
        for index in 0..self.queues.len() {
            let queue = &mut self.queues[index];
            if queue.pending.is_empty() {
                continue;
            }
            let polled = queue.queue.poll();
            for _ in 0..*polled.as_ref().unwrap_or(&u64::MAX) {
                let Some(job) = self.queues[index].pending.pop_front() else {
                    break;
                };
                self.copy_ended(job, polled.clone().map(drop));
            }
        }
    }

    fn copy_ended(&mut self, index: usize, result: Result<()>) {
        let job = &mut self.jobs[index];
        job.running -= 1;
        job.error = job.error.take().or(result.err());
        if job.running == 0 {
            let Job { waiter, error, .. } = self.jobs.remove(index);
            self.finished.push_back((waiter, error.map_or(Ok(()), Err)));
        }
    }
}

/// The error for device memory that no lane may copy.
#[cold]
pub fn no_lane(devices: &Devices, resident: &Resident) -> Error {
    let kind = resident.kind();
    let excluded = resident
        .copiers
        .iter()
        .map(|&index| &devices.copiers[index])
        .filter(|copier| !copier.allowed);
    let excluded: Vec<_> = excluded
        .map(|copier| copier.plugin.info.lane.as_str())
        .collect();
    let message = if excluded.is_empty() {
        format!("cannot move {kind} memory: no loaded plugin can copy it")
    } else {
        format!(
            "cannot move {kind} memory: {} is excluded by {}",
            excluded.join(" and "),
            devices.settings.describe_transports()
        )
    };
    Error::new(ErrorKind::Unsupported, message)
}
