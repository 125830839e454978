//! Refuses device memory whose plugin is not in use, which would otherwise pass for host memory.
//!
//! Without the plugin, all that tells such memory apart is that the CPU cannot reach it. Asking that
//! costs a system call, so it starts only when the process has loaded the vendor's library.

use std::ffi::CString;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memlane_plugin_api::process::{LibraryWatch, is_readable};

use super::host_ranges::is_certainly_host;
use crate::discovery::UnservedPlugin;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Unserved {
    /// One for all the vendors, so that a buffer pays for one look.
    watch: LibraryWatch,
    libraries: Vec<CString>,
    /// Only saves looking again, so it orders nothing.
    is_any_loaded: AtomicBool,
    vendors: Vec<Vendor>,
}

struct Vendor {
    reason: String,
    /// Its part of `libraries`. Empty if they are not known.
    libraries: Range<usize>,
}

impl Unserved {
    /// Comes before the first look.
    pub(crate) fn add(&mut self, plugin: &UnservedPlugin) {
        let (first, names) = (self.libraries.len(), plugin.libraries.iter());
        self.libraries
            .extend(names.flat_map(|name| CString::new(&**name)));
        *self.is_any_loaded.get_mut() |= plugin.libraries.is_empty();
        self.vendors.push(Vendor {
            reason: plugin.reason.clone(),
            libraries: first..self.libraries.len(),
        });
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.vendors.is_empty()
    }

    /// Whether the process can have such memory by now.
    #[inline]
    pub fn is_possible(&self) -> bool {
        !self.watch.is_unchanged() && self.look()
    }

    #[cold]
    #[inline(never)]
    fn look(&self) -> bool {
        if !self.is_any_loaded.load(Relaxed) && self.watch.find(&self.libraries).is_some() {
            self.is_any_loaded.store(true, Relaxed);
        }
        self.is_any_loaded.load(Relaxed)
    }

    /// Checks a buffer that no loaded plugin knows.
    #[inline]
    pub fn check(&self, address: u64) -> Result<()> {
        if self.is_empty()
            || !self.is_possible()
            || is_certainly_host(address)
            || is_readable(address)
        {
            return Ok(());
        }
        Err(self.refusal(address))
    }

    #[cold]
    fn refusal(&self, address: u64) -> Error {
        let vendors = self.vendors.iter().filter(|vendor| {
            let names = &self.libraries[vendor.libraries.clone()];
            names.is_empty() || LibraryWatch::new().find(names).is_some()
        });
        let reasons: Vec<_> = vendors.map(|vendor| vendor.reason.as_str()).collect();
        let message = format!(
            "the CPU cannot reach {address:#x}, so it is device memory or a bad pointer, and {}; \
             let that plugin load, or pass host memory",
            reasons.join("; and ")
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}
