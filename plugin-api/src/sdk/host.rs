//! The host's services, as a Rust plugin sees them: logging, settings and counters.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use crate::abi::{Growable, HostTable, LogLevel, Status};
use crate::{Error, Result};

/// The host of one plugin instance. Clones are cheap, and do nothing once the instance is closed.
#[derive(Clone)]
pub struct Host(Arc<RwLock<Table>>);

struct Table(HostTable);

// SAFETY: the ABI makes the host's calls thread-safe.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Host {
    /// Wraps the table that the host passed to `open`.
    ///
    /// # Safety
    /// `table` keeps the contract of [`HostTable`] for as long as the result is used.
    pub unsafe fn from_raw(table: *const HostTable) -> Self {
        // SAFETY: the caller's promise.
        Self(Arc::new(RwLock::new(Table(unsafe {
            HostTable::read_known(table)
        }))))
    }

    /// Forgets the table, which is about to become invalid.
    pub(crate) fn detach(&self) {
        self.0
            .write()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
            .0 = HostTable::EMPTY;
    }

    /// Runs `call` while the table is certain to stay valid.
    fn with<T>(&self, call: impl FnOnce(&HostTable) -> T) -> T {
        call(
            &self
                .0
                .read()
                .unwrap_or_else(|poisoned| poisoned.into_inner())
                .0,
        )
    }

    /// Logs one line. `message` is formatted only if it will be shown.
    pub fn log(&self, level: LogLevel, message: impl Display) {
        self.with(|table| {
            if let Some(log) = table.log.filter(|_| level <= table.log_level) {
                // SAFETY: the table is valid inside `with`, and the string outlives the call.
                unsafe { log(table.host, level, c_text(&message.to_string()).as_ptr()) }
            }
        });
    }

    pub(crate) fn set_error(&self, message: &str) {
        self.with(|table| {
            if let Some(set_error) = table.set_error {
                // SAFETY: the table is valid inside `with`, and the string outlives the call.
                unsafe { set_error(table.host, c_text(message).as_ptr()) }
            }
        });
    }

    /// The value of a `text` or `choice` setting.
    pub fn text(&self, name: &str) -> Result<String> {
        self.with(|table| {
            // SAFETY: the table is valid inside `with`, and so is the C string that it returns.
            unsafe {
                let value = table.setting?(table.host, c_text(name).as_ptr());
                (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
            }
        })
        .ok_or_else(|| {
            Error::new(
                Status::BAD_SETTING,
                format!("the setting `{name}` is not declared"),
            )
        })
    }

    fn parsed<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.parse().map_err(|_| {
            Error::new(
                Status::BAD_SETTING,
                format!("the setting `{name}` is read as another type than its value `{text}` has"),
            )
        })
    }

    /// The value of a `bool` setting.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.parsed(name)
    }

    /// The value of an `integer` setting.
    pub fn integer(&self, name: &str) -> Result<i64> {
        self.parsed(name)
    }

    /// The value of a `size` setting, in bytes.
    pub fn size(&self, name: &str) -> Result<u64> {
        self.parsed(name)
    }

    /// The value of a `duration` setting.
    pub fn duration(&self, name: &str) -> Result<Duration> {
        self.parsed(name).map(Duration::from_nanos)
    }

    /// The value of a `duration` setting for which zero means no limit, such as `peer_timeout`. That,
    /// and anything longer, is a year, so the result can be added to an `Instant`.
    pub fn timeout(&self, name: &str) -> Result<Duration> {
        const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
        Ok(match self.duration(name)? {
            Duration::ZERO => A_YEAR,
            time => time.min(A_YEAR),
        })
    }

    /// The items of a `list` setting.
    pub fn list(&self, name: &str) -> Result<Vec<String>> {
        Ok(self
            .text(name)?
            .split(',')
            .filter(|item| !item.is_empty())
            .map(str::to_owned)
            .collect())
    }

    /// The counter `PLUGIN.name`.
    pub fn counter(&self, name: &str) -> Counter {
        let cell = self.with(|table| {
            // SAFETY: the table is valid inside `with`, and the string outlives the call.
            table
                .counter
                .map_or(std::ptr::null_mut(), |counter| unsafe {
                    counter(table.host, c_text(name).as_ptr())
                })
        });
        Counter {
            host: self.clone(),
            cell: cell as usize,
        }
    }
}

/// A number that the host reports with its own. Adding costs a few atomic operations, so on the
/// small-message path count locally and add the sum during housekeeping.
#[derive(Clone)]
pub struct Counter {
    host: Host,
    cell: usize,
}

impl Counter {
    /// Adds to the counter.
    pub fn add(&self, amount: u64) {
        self.host.with(|table| {
            if table.counter.is_some() && self.cell != 0 {
                // SAFETY: the cell lives as long as the table, which is still attached, and is
                // only used atomically.
                unsafe { AtomicU64::from_ptr(self.cell as *mut u64) }
                    .fetch_add(amount, Ordering::Relaxed);
            }
        });
    }
}

/// `text` as a C string, with any NULs replaced.
pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}
