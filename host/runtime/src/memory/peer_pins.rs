//! A peer's host memory, pinned here so that this process's GPU can copy to and from it.
//!
//! Drivers refuse pins that overlap, and copies that span two. So a mapping is pinned in fixed windows,
//! and each copy lies in one. Unpinning may wait for the device, whose streams may be waiting for
//! progress, so while the worker lives a thread does it.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use memlane_plugin_api::process::thread::spawn;

use super::resident::Resident;
use super::windows::window_around;
use crate::Result;
use crate::plugin::memory::Pinned;
use crate::plugin::sharing::Import;

pub const HOST_WINDOW: u64 = 16 << 20;

/// The bytes from `offset` in an allocation to the end of its window.
pub fn left_in_window(offset: u64) -> usize {
    (HOST_WINDOW - offset % HOST_WINDOW) as usize
}

/// The pin goes before the mapping.
type Pages = (Pinned, Arc<Import>);

/// Whoever copies to or from it keeps it until the copy has ended.
pub struct PinnedWindow {
    /// `None` only while it is dropped.
    pages: Option<Pages>,
    unpinner: Arc<Unpinner>,
}

impl PinnedWindow {
    /// Pins the window that holds `offset`, which lies in the import.
    pub fn new(
        import: &Arc<Import>,
        offset: u64,
        near: &Resident,
        unpinner: &Arc<Unpinner>,
    ) -> Result<Self> {
        let byte = (import.region.base + offset, 1);
        let (base, length) = window_around(&import.region, byte, HOST_WINDOW);
        // SAFETY: the import is kept beside the pin, and copies keep both.
        let pinned = unsafe { Pinned::new(&near.plugin, near.region.context, base, length) }?;
        Ok(Self {
            pages: Some((pinned, import.clone())),
            unpinner: unpinner.clone(),
        })
    }

    /// The address under which the device sees a word in it.
    pub fn on_device<T>(&self, word: &T) -> u64 {
        (self.pages.as_ref()).map_or(0, |(pinned, _)| pinned.on_device(word))
    }
}

impl Drop for PinnedWindow {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take() {
            self.unpinner.take(pages);
        }
    }
}

#[derive(Default)]
pub struct Unpinner(Mutex<Thread>);

#[derive(Default)]
enum Thread {
    #[default]
    NotStarted,
    Running(Sender<Pages>, JoinHandle<()>),
    Ended,
}

impl Unpinner {
    /// Without a thread, it unpins them at once.
    fn take(&self, pages: Pages) {
        let mut thread = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Thread::NotStarted = *thread {
            let (sender, queue) = channel();
            if let Ok(handle) = spawn("memlane-unpin", move || queue.iter().for_each(drop)) {
                *thread = Thread::Running(sender, handle);
            }
        }
        if let Thread::Running(sender, _) = &*thread {
            _ = sender.send(pages);
        }
    }

    /// Waits for what the thread has taken.
    pub fn end(&self) {
        let mut thread = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Thread::Running(sender, handle) = std::mem::replace(&mut *thread, Thread::Ended) {
            drop(sender);
            _ = handle.join();
        }
    }
}
