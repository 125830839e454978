//! Counts every call, injects failures and records misuse. A process that ends with misuse which
//! no test has taken exits with [`MISUSE_EXIT_CODE`].

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, process};

use crate::error::{Error, Result};
use crate::model::{Gpu, Phase, State, engine};

pub const MISUSE_EXIT_CODE: i32 = 86;

/// Set in the child of a `fork` that came after the driver started. It guards no other data.
static FORKED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Ledger {
    calls: BTreeMap<&'static str, u64>,
    totals: BTreeMap<&'static str, u64>,
    pub misuse: Vec<String>,
    /// The function that holds the lock.
    pub function: &'static str,
}

impl Ledger {
    pub fn add(&mut self, total: &'static str, amount: usize) {
        *self.totals.entry(total).or_default() += amount as u64;
    }

    pub fn raise(&mut self, total: &'static str, level: usize) {
        let peak = self.totals.entry(total).or_default();
        *peak = (level as u64).max(*peak);
    }
}

/// A function's name without its `_v2`.
pub fn plain_name(name: &str) -> &str {
    match name.as_bytes() {
        [.., b'_', b'v', b'2'..=b'9'] => &name[..name.len() - 3],
        _ => name,
    }
}

/// Runs the body of a vendor function with the lock held, unless a failure is due.
pub fn call<T>(name: &'static str, body: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
    Error::NOT_INITIALIZED.unless(!FORKED.load(Relaxed))?;
    let name = plain_name(name);
    let mut gpu = Gpu::lock();
    gpu.ledger.function = name;
    *gpu.ledger.calls.entry(name).or_default() += 1;
    if engine::in_host_function() {
        return Err(gpu.misuse(Error::NOT_PERMITTED, "called from a stream's host function"));
    }
    if let Some(code) = gpu.injected_failure(name) {
        gpu.ledger.add("injected_failures", 1);
        return Err(Error(code));
    }
    gpu.check_captures(name)?;
    body(&mut gpu)
}

/// A result as C sees it.
pub fn code(result: Result) -> i32 {
    result.err().map_or(0, |error| error.0)
}

impl State {
    fn injected_failure(&mut self, name: &str) -> Option<i32> {
        for failure in &mut self.settings.failures {
            let matches = match failure.function.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix) && !name.contains("GetError"),
                None => name == failure.function,
            };
            if matches && failure.skip > 0 {
                failure.skip -= 1;
            } else if matches && failure.times > 0 {
                failure.times -= 1;
                return Some(failure.code);
            }
        }
        None
    }

    /// Records misuse by the current call, and hands back the error for it to return.
    pub fn misuse(&mut self, error: Error, what: impl Display) -> Error {
        let line = format!("{}: {what}", self.ledger.function);
        eprintln!("GPU emulator: misuse: {line}");
        self.ledger.misuse.push(line);
        // Now, because the process may never reach its exit handlers.
        self.save_report();
        error
    }

    /// Lines of `calls FUNCTION N`, `total NAME N` and `misuse TEXT`.
    pub fn report(&self) -> String {
        let mut text = String::new();
        for (name, count) in &self.ledger.calls {
            let _ = writeln!(text, "calls {name} {count}");
        }
        let levels = self.levels().map(|(name, level)| (name, level as u64));
        for (name, value) in self.ledger.totals.clone().into_iter().chain(levels) {
            let _ = writeln!(text, "total {name} {value}");
        }
        for line in &self.ledger.misuse {
            let _ = writeln!(text, "misuse {line}");
        }
        text
    }

    pub fn save_report(&self) {
        if let Some(folder) = &self.settings.reports {
            let _ = fs::write(folder.join(process::id().to_string()), self.report());
        }
    }
}

/// Arranges the verdict at exit.
pub fn watch_exit() {
    extern "C" fn judge() {
        if FORKED.load(Relaxed) {
            return;
        }
        let gpu = Gpu::lock();
        gpu.save_report();
        if !gpu.ledger.misuse.is_empty() {
            eprintln!("GPU emulator: failing the process for the misuse above");
            // SAFETY: flushing every stream and leaving have no preconditions.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(MISUSE_EXIT_CODE);
            }
        }
    }
    // SAFETY: the library is never unloaded, so the handler stays valid.
    unsafe { libc::atexit(judge) };
}

/// A started driver is of no use after `fork`, or in exit handlers older than its start.
pub fn watch_started_driver() {
    extern "C" fn forked() {
        FORKED.store(true, Relaxed);
    }
    extern "C" fn shut_down() {
        if !FORKED.load(Relaxed) {
            Gpu::lock().phase = Phase::ShutDown;
        }
    }
    // SAFETY: the library is never unloaded, so the handlers stay valid.
    unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        libc::atexit(shut_down);
    }
}
