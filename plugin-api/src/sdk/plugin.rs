//! The [`Plugin`] trait and its table.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::guard::{guard_unit, guard_void};
use super::host::c_text;
use crate::abi::{Growable, HostTable, PluginTable, Status};
use crate::{Host, Result};

/// The state that a plugin keeps for one context of the application.
pub trait Plugin: Sized + Send + Sync + 'static {
    /// See [`PluginTable::open`].
    fn open(host: Host) -> Result<Self>;

    /// See [`PluginTable::probe`].
    fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// See [`PluginTable::describe`].
    fn describe(&self, _facts: &mut Facts<'_>) {}
}

/// Collects what [`Plugin::describe`] reports.
pub struct Facts<'a>(&'a mut dyn FnMut(&str, &str));

impl Facts<'_> {
    /// Reports one fact. Keys may repeat.
    pub fn add(&mut self, key: &str, value: impl std::fmt::Display) {
        (self.0)(key, &value.to_string());
    }
}

/// What an `instance` pointer points to.
pub struct Instance<P> {
    pub host: Host,
    pub plugin: Arc<P>,
}

impl<P> Instance<P> {
    /// # Safety
    /// `instance` came from this plugin's `open` and stays open during `'a`.
    #[inline(always)]
    pub unsafe fn from_raw<'a>(instance: *mut c_void) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*instance.cast() }
    }
}

/// The table for `P`, with none of the optional tables.
pub const fn table<P: Plugin>() -> PluginTable {
    PluginTable {
        open: Some(open::<P>),
        close: Some(close::<P>),
        probe: Some(probe::<P>),
        describe: Some(describe::<P>),
        ..PluginTable::EMPTY
    }
}

unsafe extern "C" fn open<P: Plugin>(
    table: *const HostTable,
    instance: *mut *mut c_void,
) -> Status {
    // SAFETY: the table is valid until `close` or a failure here, and both detach it.
    let host = unsafe { Host::from_raw(table) };
    let status = guard_unit(&host, || {
        let opened = Box::new(Instance {
            plugin: Arc::new(P::open(host.clone())?),
            host: host.clone(),
        });
        // SAFETY: the host passes a writable place.
        unsafe { instance.write(Box::into_raw(opened).cast()) };
        Ok(())
    });
    if status != Status::OK {
        host.detach();
    }
    status
}

unsafe extern "C" fn close<P: Plugin>(instance: *mut c_void) {
    // SAFETY: `open` made this box, and the host closes it once.
    let Instance { host, plugin } = *unsafe { Box::from_raw(instance.cast::<Instance<P>>()) };
    guard_void(&host, || drop(plugin));
    host.detach();
}

unsafe extern "C" fn probe<P: Plugin>(instance: *mut c_void) -> Status {
    // SAFETY: the host passes an open instance.
    let this = unsafe { Instance::<P>::from_raw(instance) };
    guard_unit(&this.host, || this.plugin.probe())
}

unsafe extern "C" fn describe<P: Plugin>(
    instance: *mut c_void,
    sink: *mut c_void,
    emit: unsafe extern "C" fn(sink: *mut c_void, key: *const c_char, value: *const c_char),
) {
    // SAFETY: the host passes an open instance.
    let this = unsafe { Instance::<P>::from_raw(instance) };
    // SAFETY: `emit` goes with `sink` during this call, and the strings outlive each use.
    let mut add = |key: &str, value: &str| unsafe {
        emit(sink, c_text(key).as_ptr(), c_text(value).as_ptr())
    };
    guard_void(&this.host, || this.plugin.describe(&mut Facts(&mut add)));
}

/// `entry` if it is offered.
pub const fn offered<F: Copy>(offered: bool, entry: F) -> Option<F> {
    if offered { Some(entry) } else { None }
}

/// The bytes at `data`, which may be null when there are none.
///
/// # Safety
/// `data` points to `length` bytes that stay unchanged during `'a`.
#[inline(always)]
pub unsafe fn bytes<'a>(data: *const u8, length: usize) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(data, length) }
}
