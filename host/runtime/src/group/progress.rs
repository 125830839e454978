//! The progress thread of a context's groups, which moves the puts of open rounds while the application is elsewhere.
//!
//! It exists only while a plan needs it. It keeps away from the worker unless a round has been left
//! alone for a whole tick, and a round that finds it awake makes no system call for it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::waiting::GroupWorker;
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

/// `unpark` orders the stores before the thread's loads, and the worker's lock orders the rest.
#[derive(Default)]
struct Demand {
    open_rounds: AtomicU32,
    /// A round has started since the last tick.
    is_fresh: AtomicBool,
    is_stopping: AtomicBool,
}

impl Background {
    /// Has the group's worker make progress until `end`, whatever the application does.
    pub fn begin(&mut self, comm: &Arc<GroupWorker>) -> Result<()> {
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(ProgressThread::of(comm)?),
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
    fn of(comm: &Arc<GroupWorker>) -> Result<Arc<Self>> {
        let mut shared = (comm.progress_thread.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = shared.upgrade() {
            return Ok(thread);
        }
        let demand = Arc::<Demand>::default();
        let (comm, served) = (comm.clone(), demand.clone());
        let handle = crate::thread::spawn("memlane-group", move || served.serve(&comm))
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
    fn serve(&self, comm: &GroupWorker) {
        while !self.is_stopping.load(Ordering::Relaxed) {
            if self.is_fresh.swap(false, Ordering::Relaxed) {
                // Unlike parking, this spares each start a system call.
                thread::sleep(TICK);
            } else if self.open_rounds.load(Ordering::Relaxed) == 0 {
                thread::park();
            } else {
                comm.progress_in_background(TICK);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex, mpsc};

    use super::*;
    use crate::{Config, Context, Group, HaloOptions, HaloSegment};

    /// Ranks 0 and 1 map each other and differ in item size. Each also puts to rank 2.
    #[test]
    fn a_round_that_fails_leaves_the_thread_no_work() {
        static TABLE: Mutex<[Vec<u8>; 3]> = Mutex::new([const { Vec::new() }; 3]);
        static ALL: Barrier = Barrier::new(3);
        let open_rounds = |rank: usize| {
            let mut config = Config::new();
            config.set("transports", if rank < 2 { "shm,tcp" } else { "tcp" });
            let context = Context::with_config(config.set("net_devices", "lo")).unwrap();
            let gather = |mine: &[u8], all: &mut [u8]| {
                TABLE.lock().unwrap()[rank] = mine.into();
                ALL.wait();
                all.copy_from_slice(&TABLE.lock().unwrap().concat());
                ALL.wait();
                Ok(())
            };
            let mut group = Group::new(&context, rank, 3, gather).unwrap();
            let others = [1, 2].map(|step| HaloSegment::new((rank + step) % 3, 1));
            let mut halo = group.halo(&others, &others, &HaloOptions::new()).unwrap();
            halo.send_buffer(8).unwrap();
            halo.start(if rank == 1 { 4 } else { 8 }).unwrap();
            ALL.wait();
            assert!(halo.wait().is_err());
            let thread = group
                .comm
                .progress_thread
                .lock()
                .unwrap()
                .upgrade()
                .unwrap();
            ALL.wait();
            thread.demand.open_rounds.load(Ordering::Relaxed)
        };
        let (sender, results) = mpsc::channel();
        for (rank, sender) in std::iter::repeat_n(sender, 3).enumerate() {
            thread::spawn(move || sender.send(open_rounds(rank)));
        }
        for _ in 0..3 {
            assert_eq!(results.recv_timeout(Duration::from_secs(60)), Ok(0));
        }
    }
}
