//! What a context's groups and their plans share, and how they wait: spin, then yield the core, then sleep.
//!
//! A store to mapped memory wakes nobody. So a rank sets a wake-up request before it sleeps, and a
//! neighbour that finds it set after its store sends it a message.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use super::control::{ControlPlane, Topic};
use super::progress::ProgressThread;
use crate::api::sleep::{Backoff, Next, Patience, sleep_on, yield_core};
use crate::fork::Origin;
use crate::{Context, Error, Result};

/// The polls of a flag between two steps of the backoff.
const CLOSE_POLLS: u32 = 32;
/// A sleep for something that wakes nobody lies between these, and adds about 3% to a long wait.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// Bounds every other sleep, since another thread that uses the worker may take its wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// No two living threads have the same. `thread::current` would leave an allocation in a C program's.
fn this_thread() -> usize {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr())
}

/// The groups of a context have one worker, so their connections and descriptors do not add up.
pub struct GroupWorker {
    pub context: Context,
    pub progress_thread: Mutex<Weak<ProgressThread>>,
    control: Mutex<ControlPlane>,
    wakeup: OwnedFd,
    patience: Patience,
    /// Another thread than the one that made it uses it too. It orders nothing, so access is relaxed.
    has_thread: AtomicBool,
    maker: usize,
    /// The threads that are in `wait`. The lock orders it, so access is relaxed.
    waiters: AtomicU32,
    pub origin: Origin,
}

/// What is known about the thing that a wait is for.
#[derive(Clone, Copy, Default)]
pub struct Pace<'a> {
    /// The word that neighbours look at after they have stored a flag.
    pub wakeup_request: Option<&'a AtomicU32>,
    /// It may happen without a wake-up, as when a GPU does it.
    pub is_silent: bool,
    pub limit: Option<Duration>,
}

impl GroupWorker {
    pub fn new(context: &Context) -> Result<Self> {
        let control = ControlPlane::new(context.worker()?);
        let context = control.worker.context().clone();
        let wakeup = control.worker.wakeup_fd().try_clone_to_owned();
        Ok(Self {
            wakeup: wakeup.map_err(|error| Error::system("copy a descriptor", error))?,
            patience: Patience::new(&context.detector().settings),
            context,
            progress_thread: Mutex::default(),
            control: Mutex::new(control),
            waiters: AtomicU32::new(0),
            has_thread: AtomicBool::new(false),
            maker: this_thread(),
            origin: Origin::here(),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, ControlPlane> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether this is a forked child, which must leave its parent's neighbours alone.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub fn note_thread(&self) {
        self.has_thread.store(true, Ordering::Relaxed);
    }

    /// Threads that use different groups can take each other's wake-ups.
    pub fn note_caller(&self) {
        if !self.has_thread.load(Ordering::Relaxed) && this_thread() != self.maker {
            self.note_thread();
        }
    }

    /// Frees the device memory of plans that every neighbour has finished with.
    pub fn free_released(&self) {
        let released = std::mem::take(&mut self.lock().released);
        drop(released);
    }

    /// Makes sure that control messages are sent even if the application makes no further call, as
    /// after a failure. Those that wait behind other data get a thread.
    #[cold]
    pub fn deliver(self: &Arc<Self>, topic: Topic, ranks: &[usize]) {
        let (comm, ranks) = (Arc::downgrade(self), ranks.to_vec());
        let is_due =
            move |control: &ControlPlane| ranks.iter().any(|&rank| control.is_sending(topic, rank));
        if !is_due(&self.lock()) {
            return;
        }
        self.note_thread();
        let carry = move || {
            while let Some(comm) = comm.upgrade().filter(|comm| is_due(&comm.lock())) {
                let activity = comm.lock().progress();
                drop(comm);
                if activity == 0 {
                    thread::sleep(NAPS[1]);
                }
            }
        };
        // Without the thread, they leave during the group's next wait.
        let _ = crate::thread::spawn("memlane-group", carry);
    }

    /// Polls for as long as a wait would spin, without touching the worker.
    #[inline]
    pub fn spin(&self, is_done: impl Fn() -> bool) -> bool {
        if is_done() {
            return true;
        }
        let mut backoff = Backoff::new(self.patience, None);
        while let Next::Poll = backoff.next(0) {
            for _ in 0..CLOSE_POLLS {
                if is_done() {
                    return true;
                }
                std::hint::spin_loop();
            }
        }
        false
    }

    /// Makes progress until `step`, which runs without the lock, returns true. Returns false if the
    /// time ran out first.
    #[inline(never)]
    pub fn wait(&self, pace: Pace<'_>, step: &mut dyn FnMut() -> Result<bool>) -> Result<bool> {
        self.note_caller();
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let result = self.progress_until(pace, step);
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        result
    }

    /// Makes progress, or sleeps for at most `nap`. It leaves the worker to a thread that waits,
    /// whose wake-up it would otherwise take.
    pub fn progress_in_background(&self, nap: Duration) {
        let is_unattended = || self.waiters.load(Ordering::Relaxed) == 0;
        let control = is_unattended().then(|| self.lock());
        let Some(mut control) = control.filter(|_| is_unattended()) else {
            return thread::sleep(nap);
        };
        if control.progress() == 0 && control.worker.arm() {
            drop(control);
            sleep_on([self.wakeup.as_fd()], Some(nap));
        }
    }

    fn progress_until(
        &self,
        pace: Pace<'_>,
        step: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let (mut backoff, mut napped) = (Backoff::new(self.patience, pace.limit), Duration::ZERO);
        loop {
            let activity = self.lock().progress();
            if step()? {
                return Ok(true);
            }
            let left = match backoff.next(activity) {
                Next::Poll => continue,
                Next::Yield => {
                    yield_core();
                    continue;
                }
                Next::GiveUp => return Ok(false),
                Next::Sleep(left) => left.unwrap_or(LONGEST_SLEEP),
            };
            let is_silent = pace.is_silent || self.has_thread.load(Ordering::Relaxed);
            let nap = (napped / 32).clamp(NAPS[0], NAPS[1]);
            napped += nap;
            let longest = if is_silent { nap } else { LONGEST_SLEEP };
            if self.sleep(pace.wakeup_request, left.min(longest), step)? {
                return Ok(true);
            }
        }
    }

    fn sleep(
        &self,
        wakeup_request: Option<&AtomicU32>,
        time: Duration,
        step: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<bool> {
        wakeup_request.inspect(|wakeup_request| wakeup_request.store(1, Ordering::Relaxed));
        // Pairs with the fence in `Communicator::wake`: either `step` sees the flag, or its writer the request.
        fence(Ordering::SeqCst);
        let is_done = step();
        if matches!(is_done, Ok(false)) && self.lock().worker.arm() {
            sleep_on([self.wakeup.as_fd()], Some(time));
        }
        wakeup_request.inspect(|wakeup_request| wakeup_request.store(0, Ordering::Relaxed));
        is_done
    }
}
