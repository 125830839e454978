//! Zeroed, page-aligned host memory.

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::reserve::shortage;
use crate::{Error, Result};

pub struct Pages {
    pub address: u64,
    pub length: usize,
}

impl Pages {
    pub fn new(length: usize) -> Result<Self> {
        let length = whole_pages(length)?;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let address = unsafe {
            mmap_anonymous(
                std::ptr::null_mut(),
                length,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
        };
        let address = address.map_err(|error| {
            let action = format!("allocate {length} bytes");
            match error {
                Errno::NOMEM => shortage(&action, "ask for less"),
                _ => Error::system(&action, error),
            }
        })?;
        Ok(Self {
            address: address as u64,
            length,
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its owner is done with it.
        let _ = unsafe { munmap(self.address as *mut _, self.length) };
    }
}

/// `length` rounded up to at least one page.
pub fn whole_pages(length: usize) -> Result<usize> {
    let pages = length
        .max(1)
        .checked_next_multiple_of(rustix::param::page_size());
    pages
        .filter(|&pages| pages < isize::MAX as usize)
        .ok_or_else(|| Error::invalid(format!("{length} bytes cannot be allocated")))
}
