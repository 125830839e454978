//! One opened plugin, and the services that the host gives it. The host table and everything it
//! points to outlive the plugin's `close`.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::Arc;

use memlane_plugin_api::abi::{Entry, Growable, HostTable, LogLevel, PluginTable, Status};
use memlane_plugin_api::loader::{Manifest, read_tables};

use crate::config::Settings;
use crate::counters::Counters;
use crate::{Error, log};

thread_local! {
    /// What a plugin last passed to `set_error` on this thread.
    static CAUSE: Cell<Option<String>> = const { Cell::new(None) };
}

/// A plugin's state for one context. Every required entry of its tables is set, and so is the
/// partner of every optional one.
pub(crate) struct Instance {
    raw: *mut c_void,
    table: PluginTable,
    services: Arc<Services>,
    /// What the plugin reported in its trial, where its vendor library was running.
    pub(crate) limitations: Vec<String>,
}

/// What `HostTable::host` points to.
struct Services {
    table: HostTable,
    name: String,
    settings: Arc<Settings>,
    counters: Arc<Counters>,
}

// SAFETY: the ABI makes every call that takes an instance thread-safe.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}
// SAFETY: the table's only data pointer leads back to this immutable struct.
unsafe impl Send for Services {}
// SAFETY: as above.
unsafe impl Sync for Services {}

impl Instance {
    /// Checks the plugin's tables and opens it. The error keeps the plugin's own status.
    ///
    /// # Safety
    /// `entry` and its tables keep the ABI's contract for the life of the process.
    pub(crate) unsafe fn open(
        entry: Entry,
        manifest: &Manifest,
        settings: &Arc<Settings>,
        counters: &Arc<Counters>,
    ) -> memlane_plugin_api::Result<Self> {
        use memlane_plugin_api::Error;
        // SAFETY: the caller's promise.
        let tables = unsafe { read_tables(entry, manifest) };
        let table = (tables.map_err(|why| Error::new(Status::BROKEN, why))?).plugin;
        let services = Arc::new_cyclic(|this| Services {
            table: HostTable {
                host: this.as_ptr() as *mut c_void,
                log_level: log::wanted(),
                log: Some(host_log),
                set_error: Some(host_set_error),
                setting: Some(host_setting),
                counter: Some(host_counter),
                ..HostTable::EMPTY
            },
            name: manifest.name.clone(),
            settings: settings.clone(),
            counters: counters.clone(),
        });
        let mut raw = ptr::null_mut();
        take_cause();
        // SAFETY: `read_tables` found `open`, and `services` is kept until after `close`.
        match unsafe { table.open.unwrap_unchecked()(&services.table, &mut raw) } {
            Status::OK => Ok(Self {
                raw,
                table,
                services,
                limitations: Vec::new(),
            }),
            status => Err(Error::new(status, cause(&manifest.name, status))),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.services.name
    }

    /// The `instance` argument of the plugin's calls.
    #[inline]
    pub(crate) fn raw(&self) -> *mut c_void {
        self.raw
    }

    /// The plugin table at this version's size. The four tables that it points to still have the
    /// plugin's size, so copy them with `read_known`.
    pub(crate) fn table(&self) -> &PluginTable {
        &self.table
    }

    /// What the plugin says about itself. Keys may repeat.
    pub(crate) fn facts(&self) -> Vec<(String, String)> {
        unsafe extern "C" fn emit(sink: *mut c_void, key: *const c_char, value: *const c_char) {
            // SAFETY: `sink` is the vector below, and the plugin passes C strings.
            unsafe { (*sink.cast::<Vec<(String, String)>>()).push((text(key), text(value))) }
        }
        let mut facts = Vec::new();
        if let Some(describe) = self.table.describe {
            // SAFETY: the instance is open, and `emit` goes with this sink.
            unsafe { describe(self.raw, (&raw mut facts).cast(), emit) };
        }
        for limitation in &self.limitations {
            let fact = ("limitation".to_owned(), limitation.clone());
            if !facts.contains(&fact) {
                facts.push(fact);
            }
        }
        facts
    }

    /// The error behind the status that a call on this thread has just returned.
    #[cold]
    pub(crate) fn error(&self, status: Status) -> Error {
        Error::from_status(status, cause(self.name(), status))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            // SAFETY: it is open, and whatever was made from it kept it alive until now.
            unsafe { close(self.raw) }
        }
    }
}

fn take_cause() -> Option<String> {
    CAUSE.try_with(Cell::take).ok().flatten()
}

fn cause(plugin: &str, status: Status) -> String {
    take_cause().unwrap_or_else(|| match status {
        Status::NOT_FOUND => format!("the plugin {plugin} found no such device"),
        _ => format!(
            "the plugin {plugin} returned status {} and no cause",
            status.0
        ),
    })
}

/// # Safety
/// `text` is null or a C string.
unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

unsafe extern "C" fn host_log(host: *mut c_void, level: LogLevel, message: *const c_char) {
    // SAFETY: the plugin passes its table's `host` and a C string.
    let (this, message) = unsafe { (&*host.cast::<Services>(), text(message)) };
    if level <= log::wanted() {
        log::record(level, format_args!("{}: {message}", this.name));
    }
}

unsafe extern "C" fn host_set_error(_host: *mut c_void, message: *const c_char) {
    // SAFETY: the plugin passes a C string.
    let message = unsafe { text(message) };
    let _ = CAUSE.try_with(|cause| cause.set(Some(message)));
}

unsafe extern "C" fn host_setting(host: *mut c_void, name: *const c_char) -> *const c_char {
    // SAFETY: the plugin passes its table's `host` and a C string.
    let (this, name) = unsafe { (&*host.cast::<Services>(), text(name)) };
    let value = this.settings.for_plugin(&this.name, &name);
    value.map_or(ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn host_counter(host: *mut c_void, name: *const c_char) -> *mut u64 {
    // SAFETY: the plugin passes its table's `host` and a C string.
    let (this, name) = unsafe { (&*host.cast::<Services>(), text(name)) };
    this.counters.get(&format!("{}.{name}", this.name)).as_ptr()
}
