//! Marks the work in the null stream, where synchronous copies run on after they have returned.
//!
//! A signal in that stream would also wait for every blocking stream, and make their later work wait.
//! So signals go to a blocking stream of our own, which waits only for what is in the null stream.

use std::sync::Arc;

use memlane_plugin_api::Result;

use super::contexts::Context;
use super::signals::{Mark, Signal};
use super::{Driver, Stream};

/// The handles that name the null stream end here.
const LEGACY_STREAM: usize = 1;

pub struct NullStream {
    context: &'static Context,
    follower: Stream,
    /// Around the waits for flags that the host has put in the null stream. An operation may be what
    /// releases those, so it waits only for the work ahead of them.
    around_waits: Option<[Arc<Mark>; 2]>,
}

impl NullStream {
    pub fn new<D: Driver>(context: &'static Context) -> Result<Self> {
        Ok(Self {
            context,
            follower: context.enter::<D>()?.create_blocking_stream()?,
            around_waits: None,
        })
    }

    /// Its context is entered.
    pub fn destroy<D: Driver>(self, driver: &D) {
        // SAFETY: the stream is this context's, and nothing else has it.
        unsafe { driver.destroy_stream(self.follower) };
    }

    pub fn is(stream: Stream) -> bool {
        stream.0 as usize <= LEGACY_STREAM
    }

    pub fn mark<D: Driver>(&mut self, uses_words: bool) -> Result<Arc<Mark>> {
        if let Some([before, after]) = &self.around_waits
            && !after.is_reached::<D>()?
        {
            return Ok(before.clone());
        }
        self.around_waits = None;
        let driver = self.context.enter_for::<D>(self.follower)?;
        // SAFETY: the stream is this context's.
        unsafe { Signal::new(&*driver, self.context, self.follower, uses_words) }.map(Mark::new)
    }

    /// Runs `enqueue`, which puts a wait for a flag in `stream`.
    ///
    /// # Safety
    /// `stream` is the null stream, and its context is entered.
    pub unsafe fn hold<D: Driver>(
        &mut self,
        driver: &D,
        (stream, uses_words): (Stream, bool),
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let before = self.mark::<D>(uses_words)?;
        enqueue()?;
        // SAFETY: the caller's promise.
        let after = unsafe { Signal::new(driver, self.context, stream, uses_words) }?;
        self.around_waits = Some([before, Mark::new(after)]);
        Ok(())
    }
}
