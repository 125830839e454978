//! Logging: one line on standard error for each message. It never fails, panics or raises a
//! signal, and no text from outside can add a line or move the cursor.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::Write as _;
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::FromRawFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use memlane_plugin_api::LogLevel;
use memlane_plugin_api::loader::printable;

/// The values of the `log` setting; each is at the index of its level.
const NAMES: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

/// One for the process, like standard error. It orders nothing else, so access is relaxed.
static LEVEL: AtomicU32 = AtomicU32::new(LogLevel::WARN.0);

/// `log!(WARN, "format {}", argument)`. The arguments are evaluated only if the line is shown.
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        if ::memlane_plugin_api::LogLevel::$level <= $crate::log::level() {
            $crate::log::write(::memlane_plugin_api::LogLevel::$level, format_args!($($message)+));
        }
    };
}
pub(crate) use log;

/// The least important level that is shown.
#[inline]
pub(crate) fn level() -> LogLevel {
    LogLevel(LEVEL.load(Ordering::Relaxed))
}

/// Takes a value of the `log` setting.
pub(crate) fn set_level(name: &str) {
    if let Some(level) = NAMES.iter().position(|&known| known == name) {
        LEVEL.store(level as u32, Ordering::Relaxed);
    }
}

/// Writes a line whatever the level is set to.
#[cold]
pub(crate) fn write(level: LogLevel, message: fmt::Arguments<'_>) {
    let line = line(level, message);
    // SAFETY: it is only written to, and never closed. `stderr()` has a lock, which a fork can
    // leave taken.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    without_sigpipe(|| stderr.write_all(line.as_bytes()));
}

fn line(level: LogLevel, message: fmt::Arguments<'_>) -> String {
    let mut text = String::new();
    let _ = text.write_fmt(message);
    let level = NAMES[level.0.clamp(1, 5) as usize];
    let (process, text) = (std::process::id(), printable(&text));
    format!("memlane[{process}] {level}: {text}\n")
}

/// A C application would die if the reader of its standard error had gone.
fn without_sigpipe(write: impl FnOnce() -> std::io::Result<()>) {
    // SAFETY: the sets are valid when zeroed, and this thread's mask is put back.
    unsafe {
        let (mut pipe, mut before) = (zeroed(), zeroed());
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        let broken = write().is_err_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
        if broken && libc::sigismember(&before, libc::SIGPIPE) == 0 {
            libc::sigtimedwait(&pipe, ptr::null_mut(), &zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        let line = line(LogLevel::WARN, format_args!("a\nb\x1b[2J\u{9b}é"));
        assert!(
            line.ends_with("] warn: a\\nb\\u{1b}[2J\\u{9b}é\n"),
            "{line}"
        );
    }
}
