//! A group's progress thread, which moves the puts of open rounds while the application is elsewhere.
//!
//! It exists only while a plan needs it. It keeps away from the worker unless a round has been left
//! alone for a whole tick, and a round that finds it awake makes no system call for it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::hub::Hub;
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(1);

/// One plan's share of the thread.
#[derive(Default)]
pub struct Background {
    thread: Option<Arc<ProgressThread>>,
    is_wanted: bool,
}

pub struct ProgressThread {
    demand: Arc<Demand>,
    handle: Option<JoinHandle<()>>,
}

/// `unpark` orders the stores before the thread's loads, and the hub's lock orders the rest.
#[derive(Default)]
struct Demand {
    open_rounds: AtomicU32,
    /// A round has started since the last tick.
    is_fresh: AtomicBool,
    is_stopping: AtomicBool,
}

impl Background {
    /// Has the group's worker make progress until `end`, whatever the application does.
    pub fn begin(&mut self, hub: &Arc<Hub>) -> Result<()> {
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(ProgressThread::of(hub)?),
        };
        thread.demand.is_fresh.store(true, Ordering::Relaxed);
        if !std::mem::replace(&mut self.is_wanted, true) {
            thread.demand.open_rounds.fetch_add(1, Ordering::Relaxed);
        }
        thread.unpark();
        Ok(())
    }

    pub fn end(&mut self) {
        if let (Some(thread), true) = (&self.thread, std::mem::take(&mut self.is_wanted)) {
            thread.demand.open_rounds.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.end();
    }
}

impl ProgressThread {
    #[cold]
    fn of(hub: &Arc<Hub>) -> Result<Arc<Self>> {
        let mut shared = (hub.progress_thread.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = shared.upgrade() {
            return Ok(thread);
        }
        let demand = Arc::<Demand>::default();
        let (hub, served) = (hub.clone(), demand.clone());
        let handle = crate::thread::spawn("memlane-group", move || served.serve(&hub))
            .map_err(|error| Error::system("start a thread", error))?;
        let thread = Arc::new(Self {
            demand,
            handle: Some(handle),
        });
        *shared = Arc::downgrade(&thread);
        Ok(thread)
    }

    fn unpark(&self) {
        (self.handle.iter()).for_each(|handle| handle.thread().unpark());
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.demand.is_stopping.store(true, Ordering::Relaxed);
        self.unpark();
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

impl Demand {
    fn serve(&self, hub: &Hub) {
        while !self.is_stopping.load(Ordering::Relaxed) {
            if self.is_fresh.swap(false, Ordering::Relaxed) {
                // Unlike parking, this spares each start a system call.
                thread::sleep(TICK);
            } else if self.open_rounds.load(Ordering::Relaxed) == 0 {
                thread::park();
            } else {
                hub.stand_in(TICK);
            }
        }
    }
}
