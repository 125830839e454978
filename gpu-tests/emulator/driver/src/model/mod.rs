//! The model that every vendor's face shares. All of it is one [`State`] under one lock, which is
//! let go only to wait or to move bytes.

mod address_space;
pub mod backing;
pub mod capture;
pub mod context;
pub mod copy;
pub mod device;
pub mod engine;
pub mod flag;
pub mod host_function;
pub mod ipc;
pub mod memory;
pub mod pool;
pub mod stream;
pub mod virtual_memory;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;
use std::{env, process};

use crate::ledger::{self, Ledger};
use crate::settings::{PREFIX, Settings};
use device::Device;
use memory::Kind;

/// Names a context, stream, event, pool or allocation. No value is used twice.
pub type Handle = u64;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Loaded,
    Started,
    ShutDown,
}

#[derive(Default)]
pub struct State {
    pub settings: Settings,
    pub ledger: Ledger,
    pub phase: Phase,
    /// The devices that the visibility masks leave, by ordinal.
    pub visible: Vec<Device>,
    last_handle: Handle,
    contexts: BTreeMap<Handle, context::Context>,
    space: address_space::AddressSpace,
    /// By base address.
    regions: BTreeMap<usize, memory::Region>,
    /// Sizes of the ranges reserved for virtual memory management, by base address.
    reservations: BTreeMap<usize, usize>,
    physical: BTreeMap<Handle, virtual_memory::Physical>,
    pools: BTreeMap<Handle, pool::Pool>,
    streams: BTreeMap<Handle, stream::Stream>,
    events: BTreeMap<Handle, stream::Event>,
    /// By stream.
    captures: BTreeMap<Handle, capture::Capture>,
    /// The ends of the synchronous copies and fills that returned early.
    unfinished: Vec<stream::Mark>,
    engine: engine::Engine,
    pub gdrcopy: crate::gdrcopy::Pins,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    let mut state = State::default();
    for (variable, value) in env::vars_os() {
        let (variable, value) = (variable.to_string_lossy(), value.to_string_lossy());
        if let Some(name) = variable.strip_prefix(PREFIX)
            && state.settings.set(name, &value).is_none()
        {
            eprintln!("GPU emulator: {variable}={value} is not a valid setting");
            process::exit(2);
        }
    }
    ledger::watch_exit();
    Mutex::new(state)
});

impl State {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        // Not a valid address, so that a caller who follows a handle faults.
        0x5e_0000_0000_0000 + self.last_handle
    }

    /// What is alive now.
    pub fn levels(&self) -> [(&'static str, usize); 9] {
        let contexts = self.contexts.values().filter(|context| context.is_live());
        let streams = self.streams.values().filter(|stream| stream.is_explicit());
        let pinned =
            |region: &memory::Region| matches!(region.kind, Kind::Pinned | Kind::Registered);
        [
            ("started", (self.phase != Phase::Loaded).into()),
            ("live_contexts", contexts.count()),
            ("live_streams", streams.count()),
            ("live_events", self.events.len()),
            ("pending_operations", self.pending_operations()),
            (
                "allocated_bytes",
                self.device_bytes(|_, imported| !imported),
            ),
            ("imported_bytes", self.imported_bytes()),
            ("gdrcopy_pins", self.gdrcopy.count()),
            ("pinned_bytes", self.region_bytes(pinned)),
        ]
    }
}

/// The locked state.
pub struct Gpu(Option<MutexGuard<'static, State>>);

impl Gpu {
    pub fn lock() -> Self {
        Self(Some(STATE.lock().expect("the emulator panicked")))
    }

    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let function = self.ledger.function;
        self.0 = None;
        let result = work();
        *self = Self::lock();
        self.ledger.function = function;
        result
    }

    fn sleep(&mut self, signal: &Condvar, limit: Duration) {
        let function = self.ledger.function;
        let woken = signal.wait_timeout(self.0.take().expect("locked"), limit);
        self.0 = Some(woken.expect("the emulator panicked").0);
        self.ledger.function = function;
    }
}

impl Deref for Gpu {
    type Target = State;
    fn deref(&self) -> &State {
        self.0.as_ref().expect("locked")
    }
}

impl DerefMut for Gpu {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("locked")
    }
}
