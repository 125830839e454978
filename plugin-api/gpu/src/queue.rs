//! The Copier table over a [`Driver`]: a stream, and events that tell how far it has run. No copy
//! is reported, as ended or as failed, while the stream may still be running it.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use memlane_plugin_api::abi::{COPIER_ROWS, Growable};
use memlane_plugin_api::{Copier, CopierInfo, CopyParams, CopyQueue, Name, Region, Result};

use super::contexts::Context;
use super::{Calls, Driver, Event, Gpu, Stream, shield};

/// An event costs about as much as a small copy, so copies share one until the next poll, or until
/// they add up to this many bytes, which keeps the stages of a pipeline apart.
const BYTES_PER_EVENT: u64 = 64 << 10;

/// Between looks at a stream that cannot be waited for.
const DRAIN_POLL: Duration = Duration::from_micros(100);

/// Copies on one stream of one context.
pub struct Queue<D: Driver> {
    context: &'static Context,
    stream: Stream,
    /// Events in the order recorded, each with the number of copies that it ends.
    recorded: VecDeque<(Event, u64)>,
    /// The copies after the last event, and their bytes.
    unrecorded: (u64, u64),
    spare: Vec<Event>,
    driver: PhantomData<D>,
}

impl<D: Driver> Copier for Gpu<D> {
    type Queue = Queue<D>;

    fn copier_info(&self) -> CopierInfo {
        CopierInfo {
            flags: COPIER_ROWS,
            lane: Name::new(D::COPY_LANE),
            latency_ns: D::LATENCY_NS,
            bandwidth: D::BANDWIDTH,
            ..CopierInfo::EMPTY
        }
    }

    fn accepts(&self, region: &Region) -> bool {
        D::KINDS.contains(&region.kind.as_str())
    }

    fn open_queue(self: &Arc<Self>, region: &Region) -> Result<Queue<D>> {
        let context = Context::named::<D>(region.context)?;
        Ok(Queue {
            context,
            stream: shield::<D, _>(Calls::Routine, || context.enter::<D>()?.create_stream())?,
            recorded: VecDeque::new(),
            unrecorded: (0, 0),
            spare: Vec::new(),
            driver: PhantomData,
        })
    }
}

/// Enqueues a copy of any shape. After an error, some of its rows may be enqueued.
///
/// # Safety
/// The stream's context is entered, and both buffers stay valid until it has run the copy.
pub unsafe fn enqueue<D: Driver>(driver: &D, stream: Stream, params: &CopyParams) -> Result<()> {
    let (to, from, width) = (params.destination, params.source, params.width);
    let (to_pitch, from_pitch) = (params.destination_pitch, params.source_pitch);
    // SAFETY: the caller's promise; each branch touches the same bytes.
    unsafe {
        if params.rows <= 1 || (to_pitch == width && from_pitch == width) {
            return driver.copy(stream, to, from, width * params.rows.max(1));
        }
        if driver.copy_rows(stream, params)? {
            return Ok(());
        }
        (0..params.rows).try_for_each(|row| {
            driver.copy(stream, to + row * to_pitch, from + row * from_pitch, width)
        })
    }
}

impl<D: Driver> Queue<D> {
    /// Puts an event behind the copies that have none.
    fn record(&mut self, driver: &D) -> Result<()> {
        let event = self.spare.pop().map_or_else(|| driver.create_event(), Ok)?;
        // SAFETY: the queue owns both handles, and its context is entered.
        unsafe { driver.record(event, self.stream) }.inspect_err(|_| self.spare.push(event))?;
        self.recorded.push_back((event, self.unrecorded.0));
        self.unrecorded = (0, 0);
        Ok(())
    }

    fn count_ended(&mut self, ended: &mut u64) -> Result<()> {
        let driver = self.context.enter::<D>()?;
        if self.unrecorded.0 > 0 {
            self.record(&driver)?;
        }
        while let Some(&(event, copies)) = self.recorded.front() {
            // SAFETY: the queue owns the event, and its context is entered.
            if !unsafe { driver.reached(event) }? {
                break;
            }
            self.recorded.pop_front();
            self.spare.push(event);
            *ended += copies;
        }
        Ok(())
    }

    /// Waits until nothing runs on the stream.
    fn drain(&self) {
        let Some(driver) = self.context.driver_if_alive::<D>() else {
            return;
        };
        // A stream carries its context, so the calls work even where that cannot be entered.
        let _entered = self.context.enter::<D>();
        // A wait can fail without having waited. Only a device that has failed, and has dropped
        // its work, also fails the query.
        // SAFETY: the queue owns the stream, and its context exists.
        unsafe {
            if driver.finish_stream(self.stream).is_err() {
                while let Ok(false) = driver.is_idle(self.stream) {
                    thread::sleep(DRAIN_POLL);
                }
            }
        }
    }

    /// Drains the stream, and forgets the pending copies.
    fn abandon(&mut self) {
        self.drain();
        let events = self.recorded.drain(..).map(|(event, _)| event);
        self.spare.extend(events);
        self.unrecorded = (0, 0);
    }

    fn is_idle(&self) -> bool {
        self.recorded.is_empty() && self.unrecorded.0 == 0
    }

    /// # Safety
    /// Both buffers stay valid until the copy has ended.
    unsafe fn start(&mut self, params: &CopyParams) -> Result<()> {
        let driver = self.context.enter::<D>()?;
        // SAFETY: the context is entered, and the caller keeps the buffers valid.
        unsafe { enqueue(&*driver, self.stream, params) }.inspect_err(|_| {
            if params.rows > 1 {
                self.drain();
            }
        })?;
        self.unrecorded.0 += 1;
        self.unrecorded.1 += params.width * params.rows.max(1);
        if self.unrecorded.1 >= BYTES_PER_EVENT {
            // The copy runs either way. The next poll tries again, and reports a failure.
            _ = self.record(&driver);
        }
        Ok(())
    }

    fn destroy(&mut self) {
        if !self.is_idle() {
            self.abandon();
        }
        if let Some(driver) = self.context.enter_to_free::<D>() {
            // SAFETY: the queue owns these handles, and their context is entered.
            unsafe {
                (self.spare.iter()).for_each(|&event| driver.destroy_event(event));
                driver.destroy_stream(self.stream);
            }
        }
    }
}

// SAFETY: a copy is counted only once an event behind it is reached, and an error is reported only
// after the stream has stopped.
unsafe impl<D: Driver> CopyQueue for Queue<D> {
    unsafe fn copy(&mut self, params: &CopyParams) -> Result<bool> {
        // SAFETY: the caller keeps the buffers valid.
        shield::<D, _>(Calls::Routine, || unsafe { self.start(params) }).map(|()| false)
    }

    fn poll(&mut self) -> Result<u64> {
        let mut ended = 0;
        if !self.is_idle() {
            shield::<D, _>(Calls::Routine, || {
                self.count_ended(&mut ended).inspect_err(|_| self.abandon())
            })?;
        }
        Ok(ended)
    }
}

impl<D: Driver> Drop for Queue<D> {
    fn drop(&mut self) {
        shield::<D, _>(Calls::Routine, || self.destroy());
    }
}
