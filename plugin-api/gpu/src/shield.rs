//! Keeps a plugin's calls from replacing the last error that a driver holds for the application.
//!
//! No driver call puts such an error back. It belongs to a thread, so for as long as one is unread,
//! another thread makes the calls while the caller waits.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::{mem, process};

use super::contexts::is_exiting;
use super::{Driver, Stream, spawn};

/// The stream handle that CUDA and HIP take for the calling thread's own.
const PER_THREAD_STREAM: usize = 2;

/// What may become of some driver calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Calls {
    /// They succeed or say "not ready", unless the device has failed.
    Routine,
    /// The driver may refuse them, and Memlane then takes another route.
    Refusable,
}

type Job = &'static mut (dyn FnMut() + Send);

struct Helper {
    process: u32,
    /// `None` ends the thread.
    jobs: Sender<Option<Job>>,
    ended: Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

thread_local! {
    static HELPER: RefCell<Option<Helper>> = const { RefCell::new(None) };
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, which enters whatever context it needs, and leaves this thread's last error alone.
#[inline(always)]
pub fn shield<D: Driver, T: Send>(calls: Calls, work: impl FnOnce() -> T + Send) -> T {
    if is_exiting() || !D::would_erase_error(calls) {
        return work();
    }
    on_helper(work)
}

/// The same for routine work on one of the application's streams.
pub fn shield_stream<D: Driver, T: Send>(
    stream: Stream,
    work: impl FnOnce(Stream) -> T + Send,
) -> T {
    if stream.0 as usize == PER_THREAD_STREAM {
        return work(stream);
    }
    shield::<D, T>(Calls::Routine, move || work(stream))
}

#[cold]
fn on_helper<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut job = || {
        if let Some(work) = work.take() {
            result = Some(catch_unwind(AssertUnwindSafe(work)));
        }
    };
    if !IS_HELPER.get() {
        _ = HELPER.try_with(|helper| {
            let mut helper = helper.borrow_mut();
            if !helper.as_ref().is_some_and(Helper::is_alive) {
                *helper = Helper::start();
            }
            if let Some(helper) = &*helper {
                helper.run(&mut job);
            }
        });
    }
    // Where no helper could take it, the work matters more than the error.
    job();
    let result = result.expect("the job has run");
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

impl Helper {
    fn start() -> Option<Self> {
        let ((jobs, queue), (report, ended)) = (channel::<Option<Job>>(), channel());
        let serve = move || {
            IS_HELPER.set(true);
            while let Ok(Some(job)) = queue.recv() {
                job();
                _ = report.send(());
            }
        };
        Some(Self {
            process: process::id(),
            jobs,
            ended,
            thread: Some(spawn("memlane-calls", serve).ok()?),
        })
    }

    /// The child of a `fork` has no such thread.
    fn is_alive(&self) -> bool {
        self.process == process::id()
    }

    fn run(&self, job: &mut (dyn FnMut() + Send)) {
        // SAFETY: this returns only once the helper has finished with the job, or has ended.
        let job = unsafe { mem::transmute::<&mut (dyn FnMut() + Send), Job>(job) };
        if self.jobs.send(Some(job)).is_ok() {
            _ = self.ended.recv();
        }
    }
}

impl Drop for Helper {
    /// The driver's own clean-up for the thread must not overlap with the process's exit.
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.is_alive() => {
                _ = self.jobs.send(None);
                _ = thread.join();
            }
            inherited => mem::forget(inherited),
        }
    }
}
