//! Graph capture, as far as other calls can break it. Captured work is accepted, and never runs.

use std::cell::Cell;

use super::stream::NON_BLOCKING;
use super::{Handle, State};
use crate::control::rocm_version;
use crate::error::{Error, Result};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// The calls that a capture forbids, unless the calling thread's mode is relaxed.
const UNSAFE_CALLS: &[&str] = &[
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAlloc",
    "cuMemAllocManaged",
    "cuMemFree",
    "cuMemFreeHost",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "hipFree",
    "hipHostFree",
    "hipHostMalloc",
    "hipHostRegister",
    "hipHostUnregister",
    "hipMalloc",
    "hipMallocManaged",
    "hipStreamQuery",
    "hipStreamSynchronize",
];

/// Those that ROCm 7 added.
const UNSAFE_IN_ROCM_7: &[&str] = &["hipEventQuery", "hipEventSynchronize"];

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    mode: u32,
    thread: libc::pid_t,
    invalidated: bool,
}

fn this_thread() -> libc::pid_t {
    // SAFETY: it takes no arguments.
    unsafe { libc::gettid() }
}

/// Swaps in this thread's capture mode.
pub fn exchange_mode(mode: u32) -> Result<u32> {
    Error::INVALID_VALUE.unless(mode <= RELAXED)?;
    Ok(MODE.replace(mode))
}

impl State {
    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Result {
        Error::INVALID_VALUE.unless(mode <= RELAXED)?;
        let stream = self.stream(stream)?;
        Error::CAPTURE_UNSUPPORTED.unless(self.streams[&stream].is_explicit())?;
        Error::ILLEGAL_STATE.unless(self.capture_status(stream) == 0)?;
        let capture = Capture {
            mode,
            thread: this_thread(),
            invalidated: false,
        };
        self.captures.insert(stream, capture);
        Ok(())
    }

    /// Returns the graph.
    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let capture = self.captures.remove(&stream).ok_or(Error::ILLEGAL_STATE)?;
        Error::CAPTURE_INVALIDATED.unless(!capture.invalidated)?;
        Ok(self.new_handle())
    }

    /// None, active or invalidated, in the vendors' numbers.
    pub fn capture_status(&self, stream: Handle) -> u32 {
        (self.captures.get(&stream)).map_or(0, |capture| 1 + u32::from(capture.invalidated))
    }

    /// Whether work in the null stream would join a capture.
    pub fn has_blocking_capture(&self) -> bool {
        (self.captures.keys()).any(|stream| self.streams[stream].flags & NON_BLOCKING == 0)
    }

    /// Refuses a call that a capturing stream cannot take, and invalidates its capture.
    pub(super) fn refuse_capturing(&mut self, stream: Handle) -> Result {
        let capture = self.captures.get_mut(&stream);
        Error::CAPTURE_UNSUPPORTED
            .unless(capture.map(|capture| capture.invalidated = true).is_none())
    }

    /// Refuses a call that a capture forbids, and invalidates that capture.
    pub fn check_captures(&mut self, function: &str) -> Result {
        let is_unsafe = || {
            UNSAFE_CALLS.contains(&function)
                || rocm_version() >= Some(7) && UNSAFE_IN_ROCM_7.contains(&function)
        };
        if self.captures.is_empty() || MODE.get() == RELAXED || !is_unsafe() {
            return Ok(());
        }
        let mut result = Ok(());
        for capture in self.captures.values_mut() {
            if capture.mode != RELAXED && capture.thread == this_thread()
                || capture.mode == GLOBAL && MODE.get() == GLOBAL
            {
                capture.invalidated = true;
                result = Err(Error::CAPTURE_UNSUPPORTED);
            }
        }
        result
    }
}
