//! Marks the work in the null stream, where synchronous copies run on after they have returned.
//!
//! An event in that stream would also wait for every blocking stream, and make their later work wait.
//! So events go to a blocking stream of our own, which waits only for what is in the null stream.

use memlane_plugin_api::Result;

use super::contexts::Context;
use super::{Driver, Event, Stream};

/// The handles that name the null stream end here.
const LEGACY_STREAM: usize = 1;

/// Its context is entered in every call.
pub struct NullStream {
    follower: Stream,
    /// Around the waits for flags that the host has put in the null stream. An operation may be what
    /// releases those, so it waits only for the work ahead of them.
    before_waits: Event,
    after_waits: Event,
}

impl NullStream {
    pub fn new<D: Driver>(driver: &D) -> Result<Self> {
        Ok(Self {
            follower: driver.create_blocking_stream()?,
            before_waits: driver.create_event()?,
            after_waits: driver.create_event()?,
        })
    }

    /// No mark is left.
    pub fn destroy<D: Driver>(self, driver: &D) {
        // SAFETY: the handles are this context's, and nothing else has them.
        unsafe {
            driver.destroy_event(self.before_waits);
            driver.destroy_event(self.after_waits);
            driver.destroy_stream(self.follower);
        }
    }

    pub fn is(stream: Stream) -> bool {
        stream.0 as usize <= LEGACY_STREAM
    }

    /// Whether `mark` shares this event among operations, so that none may give it back.
    pub fn owns(&self, event: Event) -> bool {
        event.0 == self.before_waits.0
    }

    pub fn mark<D: Driver>(&self, driver: &D, context: &Context) -> Result<Event> {
        // SAFETY: the handles are this context's.
        unsafe {
            if !driver.reached(self.after_waits)? {
                return Ok(self.before_waits);
            }
            context.mark(driver, self.follower)
        }
    }

    /// Runs `enqueue`, which puts a wait for a flag in `stream`.
    ///
    /// # Safety
    /// `stream` is the null stream.
    pub unsafe fn hold<D: Driver>(
        &self,
        driver: &D,
        stream: Stream,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: as in `mark`, and the caller's promise.
        unsafe {
            if driver.reached(self.after_waits)? {
                driver.record(self.before_waits, self.follower)?;
            }
            enqueue()?;
            driver.record(self.after_waits, stream)
        }
    }
}
