//! The Copier table over a [`Driver`]: a stream, and a signal behind each copy or batch. No copy is
//! reported, as ended or as failed, while the stream may still be running it.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use std::{slice, thread};

use memlane_plugin_api::abi::{COPIER_FLAGS, COPIER_ROWS, Growable};
use memlane_plugin_api::{Copier, CopierInfo, CopyParams, CopyQueue, Name, Region, Result};

use super::contexts::Context;
use super::signals::{Signal, Stall};
use super::{Calls, Driver, Gpu, Stream, shield};

/// Between looks at a stream that cannot be waited for.
const DRAIN_POLL: Duration = Duration::from_micros(100);

/// Copies on one stream of one context.
pub struct Queue<D: Driver> {
    context: &'static Context,
    stream: Stream,
    /// In the stream's order, each with the number of copies that it ends.
    signals: VecDeque<(Signal, u64)>,
    /// The copies after the last one, for which the driver refused a signal.
    unsignalled: u64,
    stall: Stall,
    uses_words: bool,
    /// False once the driver's call for a batch has failed.
    uses_batches: bool,
    driver: PhantomData<D>,
}

impl<D: Driver> Copier for Gpu<D> {
    type Queue = Queue<D>;

    const BATCHES: bool = true;

    fn copier_info(&self) -> CopierInfo {
        CopierInfo {
            flags: COPIER_ROWS | COPIER_FLAGS,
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
            signals: VecDeque::new(),
            unsignalled: 0,
            stall: Stall::default(),
            uses_words: self.uses_words,
            uses_batches: true,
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

/// Whether all are contiguous, and none writes what another touches.
fn are_independent(copies: &[CopyParams]) -> bool {
    let writes = |one: &CopyParams, start: u64, width: u64| {
        one.destination < start + width && start < one.destination + one.width
    };
    copies.iter().enumerate().all(|(at, new)| {
        let conflicts = |old: &CopyParams| {
            writes(new, old.destination, old.width)
                || writes(new, old.source, old.width)
                || writes(old, new.source, new.width)
        };
        new.rows <= 1 && !copies[..at].iter().any(conflicts)
    })
}

impl<D: Driver> Queue<D> {
    /// Puts a signal behind the copies that have none. The context is entered for the stream.
    fn signal(&mut self, driver: &D) -> Result<()> {
        // SAFETY: the queue owns the stream.
        let signal = unsafe { Signal::new(driver, self.context, self.stream, self.uses_words) }?;
        let copies = std::mem::take(&mut self.unsignalled);
        self.signals.push_back((signal, copies));
        Ok(())
    }

    fn count_ended(&mut self) -> Result<u64> {
        let (mut ended, stream) = (0, self.stream);
        if self.unsignalled > 0 {
            shield::<D, _>(Calls::Routine, || {
                self.signal(&*self.context.enter_for::<D>(self.stream)?)
            })?;
        }
        // SAFETY: the queue owns the stream, and the poll has entered its context.
        let is_idle = move |driver: &D| unsafe { driver.is_idle(stream) };
        while let Some((signal, copies)) = self.signals.front()
            && signal.poll::<D>(&mut self.stall, is_idle)?
        {
            (ended, self.stall) = (ended + copies, Stall::default());
            self.signals.pop_front();
        }
        Ok(ended)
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
        (self.unsignalled, self.stall) = (0, Stall::default());
        self.signals.clear();
    }

    /// After an error, some of the copies may be in the stream.
    ///
    /// # Safety
    /// The context is entered for the stream, and the buffers stay valid until the copies have ended.
    unsafe fn enqueue_all(&mut self, driver: &D, copies: &[CopyParams]) -> Result<()> {
        let is_batch = self.uses_batches && copies.len() > 1 && are_independent(copies);
        // SAFETY: the caller's promise, which covers the flags too.
        unsafe {
            let is_enqueued = is_batch && {
                let _relaxed = self.context.enter::<D>()?;
                let enqueued = driver.copy_batch(self.stream, copies);
                self.uses_batches = matches!(enqueued, Ok(true));
                enqueued?
            };
            if !is_enqueued {
                (copies.iter()).try_for_each(|copy| enqueue(driver, self.stream, copy))?;
            }
            let mut flagged = copies.iter().filter(|copy| copy.flag != 0);
            flagged.try_for_each(|copy| {
                driver.write_flag(self.stream, copy.flag, copy.flag_value as u32)
            })
        }
    }

    /// # Safety
    /// The buffers stay valid until the copies have ended.
    unsafe fn start(&mut self, copies: &[CopyParams]) -> Result<()> {
        let driver = self.context.enter_for::<D>(self.stream)?;
        // SAFETY: the context is entered, and the caller keeps the buffers valid.
        if let Err(error) = unsafe { self.enqueue_all(&driver, copies) } {
            if !matches!(copies, [only] if only.rows <= 1 && only.flag == 0) {
                self.drain();
            }
            return Err(error);
        }
        self.unsignalled += copies.len() as u64;
        // The copies run either way. The next poll tries again, and reports a failure.
        _ = self.signal(&driver);
        Ok(())
    }

    fn destroy(&mut self) {
        if !self.signals.is_empty() || self.unsignalled > 0 {
            self.abandon();
        }
        if let Some(driver) = self.context.enter_to_free::<D>() {
            // SAFETY: the queue owns the stream, and its context is entered.
            unsafe { driver.destroy_stream(self.stream) };
        }
    }
}

// SAFETY: a copy is counted only once the stream has passed a signal behind it, and an error is
// reported only after the stream has stopped.
unsafe impl<D: Driver> CopyQueue for Queue<D> {
    unsafe fn copy(&mut self, params: &CopyParams) -> Result<bool> {
        // SAFETY: the caller keeps the buffers valid.
        unsafe { self.copy_batch(slice::from_ref(params)) }.map(|()| false)
    }

    unsafe fn copy_batch(&mut self, copies: &[CopyParams]) -> Result<()> {
        // SAFETY: the caller keeps the buffers valid.
        shield::<D, _>(Calls::Routine, || unsafe { self.start(copies) })
    }

    fn poll(&mut self) -> Result<u64> {
        (self.count_ended()).inspect_err(|_| shield::<D, _>(Calls::Routine, || self.abandon()))
    }
}

impl<D: Driver> Drop for Queue<D> {
    fn drop(&mut self) {
        shield::<D, _>(Calls::Routine, || self.destroy());
    }
}
