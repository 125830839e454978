//! Refuses device memory whose plugin is not in use, which would otherwise pass for host memory.
//!
//! Without the plugin, all that tells such memory apart is that the CPU cannot reach it. Asking that
//! costs a system call, so it starts only when the process has loaded the vendor's library.

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memlane_plugin_api::process::{LibraryWatch, is_readable};

use super::host_ranges::is_certainly_host;
use crate::discovery::UnservedPlugin;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Unserved(Vec<Vendor>);

struct Vendor {
    reason: String,
    libraries: Vec<CString>,
    watch: LibraryWatch,
    /// Only saves looking again, so it orders nothing.
    is_loaded: AtomicBool,
}

impl Vendor {
    #[inline]
    fn is_loaded(&self) -> bool {
        if self.is_loaded.load(Relaxed) {
            return true;
        }
        let found = self.watch.find(&self.libraries);
        found
            .inspect(|_| self.is_loaded.store(true, Relaxed))
            .is_some()
    }
}

impl Unserved {
    pub(crate) fn add(&mut self, plugin: &UnservedPlugin) {
        let names = plugin.libraries.iter();
        self.0.push(Vendor {
            reason: plugin.reason.clone(),
            libraries: names.flat_map(|name| CString::new(&**name)).collect(),
            watch: LibraryWatch::new(),
            is_loaded: plugin.libraries.is_empty().into(),
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the process can have such memory by now.
    #[inline(never)]
    pub fn is_possible(&self) -> bool {
        self.0.iter().any(Vendor::is_loaded)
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
        let vendors = self.0.iter().filter(|vendor| vendor.is_loaded());
        let reasons: Vec<_> = vendors.map(|vendor| vendor.reason.as_str()).collect();
        let message = format!(
            "the CPU cannot reach {address:#x}, so it is device memory or a bad pointer, and {}; \
             let that plugin load, or pass host memory",
            reasons.join("; and ")
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}
