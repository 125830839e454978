//! A plugin file, loaded and opened with a host table of the checker's own. This happens only in
//! the child processes of a check, where a crash is a result like any other.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use memlane_plugin_api::abi::{Entry, Growable, HostTable, LogLevel, Name, Status};
use memlane_plugin_api::loader::{Manifest, Tables, read_note, read_tables};

use super::case::{Checked, Stop, broken, require};
use crate::text::report;

/// Calls an entry that the table is known to have.
macro_rules! call {
    ($entry:expr $(, $argument:expr)* $(,)?) => {{
        let entry = $entry.expect("the case applies only to plugins with this entry");
        // SAFETY: each case keeps the host's side of the entry's contract. Whether the plugin keeps
        // its side is what is being found out, in a process that exists for nothing else.
        unsafe { entry($($argument),*) }
    }};
}
pub(super) use call;

thread_local! {
    static CAUSE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Normalised values by their full names.
pub type Settings = BTreeMap<String, CString>;

pub struct Loaded {
    pub manifest: Manifest,
    pub tables: Tables,
    pub instance: *mut c_void,
    pub settings: Settings,
}

/// Maps the file for the life of the process.
pub fn map(path: &Path) -> Result<(Manifest, &'static Library), String> {
    let manifest = Manifest::parse(&read_note(path)?)?;
    // SAFETY: running the file's code is what the user asked for.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    let library = library.map_err(|error| format!("it cannot be loaded: {error}"))?;
    Ok((manifest, Box::leak(Box::new(library))))
}

impl Loaded {
    /// Skips the case if the plugin has nothing to do on this machine.
    pub fn open(path: &Path, settings: &Settings) -> Checked<&'static Self> {
        let (manifest, library) = map(path).map_err(broken)?;
        // SAFETY: the manifest says that this symbol is the entry point.
        let tables = unsafe {
            let entry = library.get::<Entry>(manifest.entry.as_bytes());
            let lacking = |_| broken(format!("it lacks its entry point `{}`", manifest.entry));
            read_tables(*entry.map_err(lacking)?, &manifest).map_err(broken)?
        };
        let mut visible = settings.clone();
        for declaration in &manifest.settings {
            let given = settings.get(&format!("{}.{}", manifest.name, declaration.name));
            let default = declaration.kind.normalise(&declaration.default);
            let default = CString::new(default.unwrap_or_default()).unwrap_or_default();
            visible.insert(declaration.name.clone(), given.cloned().unwrap_or(default));
        }
        let host: &HostTable = Box::leak(Box::new(HostTable {
            host: Box::into_raw(Box::new(visible)).cast(),
            log_level: LogLevel::WARN,
            log: Some(log),
            set_error: Some(set_error),
            setting: Some(setting),
            counter: Some(counter),
            ..HostTable::EMPTY
        }));
        let mut instance = ptr::null_mut();
        present("open", call!(tables.plugin.open, host, &mut instance))?;
        let settings = settings.clone();
        Ok(Box::leak(Box::new(Self {
            manifest,
            tables,
            instance,
            settings,
        })))
    }

    pub fn probe(&self) -> Checked {
        match self.tables.plugin.probe {
            Some(_) => present("probe", call!(self.tables.plugin.probe, self.instance)),
            None => Ok(()),
        }
    }

    pub fn close(&self) {
        if self.tables.plugin.close.is_some() {
            call!(self.tables.plugin.close, self.instance);
        }
    }

    pub fn declares(&self, lane: &Name) -> Checked {
        let known = self
            .manifest
            .lanes
            .iter()
            .any(|known| known == lane.as_str());
        require!(known, "the lane {lane:?} is not in the manifest");
        Ok(())
    }
}

/// What this thread's last failed call gave as its cause.
pub fn cause() -> Option<String> {
    CAUSE.take()
}

/// The call must have returned `OK`.
pub fn succeeded(call: &str, status: Status) -> Checked {
    let cause = cause().unwrap_or("no cause".into());
    require!(
        status == Status::OK,
        "`{call}` returned status {}: {cause}",
        status.0
    );
    Ok(())
}

/// The call must have returned an error, with a cause.
pub fn refused(call: &str, status: Status) -> Checked {
    require!(
        status.0 < 0,
        "{call} returned status {}, not an error",
        status.0
    );
    let rule = Some("an error comes with its cause, through `set_error`");
    let silent = || {
        Stop::Broken(
            rule,
            format!("{call} returned status {} and no cause", status.0),
        )
    };
    cause().map(drop).ok_or_else(silent)
}

/// Like `succeeded`, but `excuse` skips the case.
pub fn unless(excuse: Status, call: &str, status: Status) -> Checked {
    if status == excuse {
        return Err(Stop::Skip(
            cause().unwrap_or(format!("`{call}` returned status {}", status.0)),
        ));
    }
    succeeded(call, status)
}

fn present(call: &str, status: Status) -> Checked {
    unless(Status::NOT_FOUND, call, status)
}

/// Gives `fill` an output that is as short as an older host's might be.
pub fn honours_size<T: Growable>(call: &str, fill: impl FnOnce(*mut T) -> Status) -> Checked {
    const UNTOUCHED: u64 = 0xa5a5_a5a5_a5a5_a5a5;
    let mut words = vec![UNTOUCHED; size_of::<T>() / 8];
    words[..2].copy_from_slice(&[16, 0]);
    succeeded(call, fill(words.as_mut_ptr().cast()))?;
    if words[0] == 16 && words[2..].iter().all(|&word| word == UNTOUCHED) {
        return Ok(());
    }
    let rule = Some("an output keeps its `size`, and is written no further than that");
    Err(Stop::Broken(
        rule,
        format!("`{call}` overran an output of 16 bytes"),
    ))
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

unsafe extern "C" fn log(_: *mut c_void, level: LogLevel, message: *const c_char) {
    if level <= LogLevel::WARN {
        // SAFETY: the plugin passes a C string.
        let message = unsafe { text(message) };
        report(format_args!("the plugin logs: {}", message.escape_debug()));
    }
}

unsafe extern "C" fn set_error(_: *mut c_void, message: *const c_char) {
    // SAFETY: the plugin passes a C string.
    CAUSE.set(Some(unsafe { text(message) }));
}

unsafe extern "C" fn setting(host: *mut c_void, name: *const c_char) -> *const c_char {
    // SAFETY: `host` is the map that `open` leaked, and the plugin passes a C string.
    let value = unsafe { (*host.cast::<Settings>()).get(&text(name)) };
    value.map_or(ptr::null(), |value| value.as_ptr())
}

unsafe extern "C" fn counter(_: *mut c_void, _: *const c_char) -> *mut u64 {
    Box::into_raw(Box::new(0))
}
