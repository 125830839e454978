//! Runs queued operations, each after a random delay of its own, so that streams are late and out of
//! step. A thread does that without any further call; callers that poll or wait lend a hand, so that
//! a crowded machine does not slow them. The thread sleeps while nothing is queued.

use std::cell::Cell;
use std::sync::{Arc, Condvar, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::copy::Transfer;
use super::flag::Flag;
use super::stream::Mark;
use super::{Gpu, Handle, State};
use crate::error::Error;

static WORK: Condvar = Condvar::new();
static PROGRESS: Condvar = Condvar::new();

/// A flag is looked at less often the longer it has been waited for, within these bounds.
const POLL: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(10));
const IDLE: Duration = Duration::from_secs(3600);

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

pub type HostFunction = Arc<dyn Fn() + Send + Sync>;

#[derive(Clone)]
pub enum Action {
    Nothing,
    Stamp(Arc<OnceLock<Instant>>),
    Transfer(Arc<Transfer>),
    Write(Flag),
    /// Holds the stream until the flag passes this comparison.
    Wait(Flag, u32),
    /// The stream-ordered end of this region.
    Free(u64),
    Call(HostFunction),
}

impl Action {
    pub(super) fn uses(&self, region: u64) -> bool {
        match self {
            Self::Transfer(transfer) => transfer.uses(region),
            Self::Write(flag) | Self::Wait(flag, _) => flag.uses(region),
            _ => false,
        }
    }

    /// False if the application has unmapped registered memory that this needs.
    fn is_mapped(&self) -> bool {
        match self {
            Self::Transfer(transfer) => transfer.is_mapped(),
            Self::Write(flag) | Self::Wait(flag, _) => flag.is_mapped(),
            _ => true,
        }
    }
}

pub struct Operation {
    pub sequence: u64,
    pub action: Action,
    after: Vec<Mark>,
    due: Instant,
    /// The call that queued it.
    function: &'static str,
}

#[derive(Default)]
pub struct Engine {
    pub streams_created: u64,
    sequence: u64,
    /// Leads to the thread that runs host functions. Both threads start with the first operation.
    host_functions: Option<mpsc::Sender<(Handle, HostFunction)>>,
}

/// What keeps the first operation of a stream from running.
enum Obstacle {
    Until(Instant),
    Mark(Mark),
    /// Another thread will signal when this changes.
    Other,
}

impl State {
    pub fn wake(&self) {
        WORK.notify_one();
        PROGRESS.notify_all();
    }

    pub(super) fn schedule(&mut self, action: Action, after: Vec<Mark>) -> Operation {
        self.engine.host_functions.get_or_insert_with(start_threads);
        self.engine.sequence += 1;
        let sequence = self.engine.sequence;
        let mixed =
            (sequence ^ self.settings.seed.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let quarters = match action {
            Action::Nothing | Action::Stamp(_) | Action::Wait(..) => 0,
            _ => 1 + (mixed >> 62) as u32,
        };
        WORK.notify_one();
        let due = Instant::now() + self.settings.delay * quarters / 4;
        Operation {
            sequence,
            action,
            after,
            due,
            function: self.ledger.function,
        }
    }

    /// A wait also holds up what was queued later in the streams that share its hardware queue.
    fn wait_ahead(&self, handle: Handle, sequence: u64) -> Option<Mark> {
        let this = &self.streams[&handle];
        let queue = this.number.checked_rem(self.settings.queues)?;
        self.streams.iter().find_map(|(&stream, other)| {
            let shared =
                other.context == this.context && other.number % self.settings.queues == queue;
            let mut earlier = other
                .queue
                .iter()
                .take_while(|op| shared && op.sequence < sequence);
            let wait = earlier.find(|op| matches!(op.action, Action::Wait(..)))?;
            Some(Mark {
                stream,
                sequence: wait.sequence,
            })
        })
    }
}

impl Gpu {
    /// Runs the first operation of a stream. A caller in a `hurry` is waiting, so time is no obstacle.
    fn step(&mut self, handle: Handle, hurry: bool) -> Result<(), Obstacle> {
        let stream = self.streams.get(&handle).filter(|stream| !stream.running);
        let first = stream
            .and_then(|s| s.queue.front())
            .ok_or(Obstacle::Other)?;
        let unreached = first
            .after
            .iter()
            .copied()
            .find(|&mark| !self.has_reached(mark));
        if let Some(mark) = unreached.or_else(|| self.wait_ahead(handle, first.sequence)) {
            return Err(Obstacle::Mark(mark));
        }
        let (action, due, function) = (first.action.clone(), first.due, first.function);
        let now = Instant::now();
        if !hurry && self.settings.paused {
            return Err(Obstacle::Other);
        } else if !hurry && now < due {
            return Err(Obstacle::Until(due));
        }
        let mut misuse = None;
        match action {
            _ if !action.is_mapped() => misuse = Some("its registered memory was unmapped"),
            Action::Wait(flag, comparison) if !flag.passes(comparison) => {
                return Err(Obstacle::Until(
                    now + ((now - due) / 8).clamp(POLL.0, POLL.1),
                ));
            }
            Action::Nothing | Action::Wait(..) => {}
            Action::Stamp(time) => _ = time.set(now),
            Action::Write(flag) => flag.write(),
            Action::Free(id) => {
                misuse = self
                    .is_in_use(id)
                    .then_some("another stream still uses the memory")
            }
            Action::Transfer(transfer) => {
                self.set_running(handle);
                self.unlocked(|| transfer.run());
            }
            Action::Call(function) => {
                self.set_running(handle);
                let thread = self.engine.host_functions.as_ref().expect("started");
                thread.send((handle, function)).expect("it never ends");
                return Err(Obstacle::Other);
            }
        }
        if let Some(what) = misuse {
            let caller = std::mem::replace(&mut self.ledger.function, function);
            self.misuse(Error::ILLEGAL_ADDRESS, what);
            self.ledger.function = caller;
        }
        self.retire(handle);
        Ok(())
    }

    fn set_running(&mut self, handle: Handle) {
        self.streams.get_mut(&handle).expect("just seen").running = true;
    }

    fn retire(&mut self, handle: Handle) {
        if let Some(stream) = self.streams.get_mut(&handle) {
            stream.queue.pop_front();
            stream.running = false;
            if stream.destroyed && stream.queue.is_empty() {
                self.streams.remove(&handle);
            }
        }
        self.wake();
    }

    /// Runs what it can of the work up to `mark`, and says whether that was all.
    fn advance(&mut self, mark: Mark, hurry: bool) -> bool {
        while !self.has_reached(mark) {
            match self.step(mark.stream, hurry) {
                Ok(()) => {}
                Err(Obstacle::Mark(earlier)) if self.advance(earlier, hurry) => {}
                Err(_) => return self.has_reached(mark),
            }
        }
        true
    }

    pub(super) fn poll(&mut self, marks: &[Mark]) -> bool {
        marks.iter().all(|&mark| self.advance(mark, false))
    }

    pub(super) fn wait_for(&mut self, marks: &[Mark]) -> bool {
        self.ledger.add("blocking_calls", 1);
        for &mark in marks {
            while !self.advance(mark, true) {
                self.sleep(&PROGRESS, POLL.1);
            }
        }
        true
    }
}

fn start_threads() -> mpsc::Sender<(Handle, HostFunction)> {
    let (sender, calls) = mpsc::channel::<(Handle, HostFunction)>();
    let named = |name: &str| thread::Builder::new().name(name.into());
    named("emulated-gpu").spawn(run_streams).expect("a thread");
    let run_calls = move || {
        IN_HOST_FUNCTION.set(true);
        for (stream, function) in calls {
            function();
            Gpu::lock().retire(stream);
        }
    };
    named("emulated-calls").spawn(run_calls).expect("a thread");
    sender
}

fn run_streams() {
    let mut gpu = Gpu::lock();
    loop {
        let busy = gpu.streams.iter().filter(|(_, s)| !s.queue.is_empty());
        let mut pause = IDLE;
        for handle in busy.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            pause = match gpu.step(handle, false) {
                // The lock may have been let go, so look at every stream again.
                Ok(()) => Duration::ZERO,
                Err(Obstacle::Until(time)) => pause.min(time - Instant::now()),
                Err(_) => pause,
            };
        }
        if !pause.is_zero() {
            gpu.sleep(&WORK, pause);
        }
    }
}
