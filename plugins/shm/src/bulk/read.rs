//! The getter's own copy of a range. It counts only if the range was registered both before and
//! after, and the owner's process was still the same.

use std::ops::Range;

use memlane_plugin_api::Result;
use rustix::io::Errno;

use super::get::UNCACHED;
use super::keys::{not_covered, peer_covers};
use super::{Bulk, copy, cross};
use crate::clock::{self, Nanos};
use crate::cpu::prefetch;
use crate::layout::Channel;
use crate::link::{Link, peer_gone};
use crate::sharing::Window;

/// The whole of a get, in the owner's memory.
#[derive(Clone, Copy)]
pub struct Source {
    pub key: u64,
    pub address: u64,
    pub length: usize,
}

impl Link {
    /// Copies a range of `source` to the same range from `local`, through a view of `window` or by
    /// the kernel. Returns when it ended, or `None` if only the owner can do it.
    ///
    /// # Safety
    /// That range from `local` is writable.
    #[inline(always)]
    pub(super) unsafe fn read(
        &mut self,
        source: Source,
        window: Option<&Window>,
        local: usize,
        range: Range<usize>,
        bulk: &mut Bulk,
    ) -> Result<Option<Nanos>> {
        let is_covered = |link: &mut Self| {
            let control = link.peer_control()?;
            Some(peer_covers(
                control,
                source.key,
                source.address,
                source.length as u64,
            ))
        };
        match is_covered(self) {
            Some(true) => {}
            Some(false) => return Err(not_covered()),
            None => return Ok(None),
        }
        let (local, remote) = (local + range.start, source.address + range.start as u64);
        let view = window.and_then(|window| bulk.views.find(window, remote, range.len()));
        if view.is_none() && (self.process.pid == 0 || !self.gets.single_copy) {
            return Ok(None);
        }
        // SAFETY: the caller's promise, and the view covers the range.
        let read = unsafe {
            match view {
                Some(view) => {
                    let past_cache = source.length as u64 >= UNCACHED;
                    copy::copy(view as *const u8, local as *mut u8, range.len(), past_cache);
                    Ok(())
                }
                None => cross::copy(self.process.pid, false, local, remote, range.len()),
            }
        };
        // The owner has probably sent something meanwhile, and the checks hide that miss.
        prefetch(self.incoming().at(self.consumer.offset::<Channel>()));
        let now = clock::now();
        match read {
            _ if !self.peer_was_just_there(now) => Err(peer_gone()),
            Ok(()) if is_covered(self) != Some(true) => Err(not_covered()),
            Ok(()) => {
                bulk.count_single_copy(range.len() as u64, window.is_some());
                Ok(Some(now))
            }
            Err(error) => {
                if error != Errno::FAULT {
                    (self.gets.single_copy, bulk.denial) = (false, Some((self.process.pid, error)));
                }
                Ok(None)
            }
        }
    }
}
