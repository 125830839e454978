//! The bytes of an allocation: a memory file, mapped where only the emulator looks. They live for
//! as long as any process has the file open, which is how imports keep memory alive.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::address_space::PAGE;
use super::device::Device;
use crate::error::{Error, Result};

/// What a new device allocation holds, so that nobody can rely on zeros.
const GARBAGE: u8 = 0xa5;

pub struct Backing {
    pub file: File,
    /// A multiple of the GPU's page size.
    pub size: usize,
    pub device: Device,
    pub inode: u64,
    view: Mapping,
}

/// A shared mapping of part of a backing.
pub struct Mapping {
    pub start: usize,
    pub size: usize,
}

impl Backing {
    /// `purpose` goes into the file's name, where [`Backing::open`] checks it.
    pub fn new(purpose: &str, device: Device, size: usize) -> Result<Arc<Self>> {
        let name = format!("emulated-gpu:{purpose}:{}", device.0);
        let file = memfd_create(name, MemfdFlags::CLOEXEC).map_err(|_| Error::OUT_OF_MEMORY)?;
        let file = File::from(file);
        let sized = file.set_len(size.next_multiple_of(PAGE) as u64);
        sized.map_err(|_| Error::OUT_OF_MEMORY)?;
        let backing = Self::map(file, device).ok_or(Error::OUT_OF_MEMORY)?;
        // SAFETY: the new mapping is at least this long. Only its start is spoilt: pages cost time.
        unsafe { ptr::write_bytes(backing.host() as *mut u8, GARBAGE, size.min(4096)) };
        Ok(backing)
    }

    /// Opens the descriptor `fd` of `process` (a number, or `self`).
    pub fn open(purpose: &str, process: &str, fd: i32) -> Result<Arc<Self>> {
        let open = || {
            let path = format!("/proc/{process}/fd/{fd}");
            let device_of = |path: &str| {
                let name = fs::read_link(Path::new(path)).ok()?;
                let rest = name.to_str()?.strip_prefix("/memfd:emulated-gpu:")?;
                let device = rest.strip_prefix(purpose)?.strip_prefix(':')?;
                device
                    .trim_end_matches(" (deleted)")
                    .parse()
                    .ok()
                    .map(Device)
            };
            // Before, so that nothing else is ever opened; after, because the number may be reused.
            device_of(&path)?;
            let file = File::options().read(true).write(true).open(path).ok()?;
            let device = device_of(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            Self::map(file, device)
        };
        open().ok_or(Error::INVALID_VALUE)
    }

    fn map(file: File, device: Device) -> Option<Arc<Self>> {
        let metadata = file.metadata().ok()?;
        let (size, inode) = (metadata.len() as usize, metadata.ino());
        let view = Mapping::new(&file, 0, size)?;
        Some(Arc::new(Self {
            file,
            size,
            device,
            inode,
            view,
        }))
    }

    /// Where the emulator reaches the bytes.
    pub fn host(&self) -> usize {
        self.view.start
    }

    /// A new descriptor for the caller to own, with its file position at `offset`.
    pub fn descriptor(&self, offset: usize) -> Result<i32> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let reopen = || {
            let mut file = File::options().read(true).write(true).open(path)?;
            file.seek(SeekFrom::Start(offset as u64))
                .map(|_| file.into_raw_fd())
        };
        reopen().map_err(|_| Error::OPERATING_SYSTEM)
    }
}

impl Mapping {
    pub fn new(file: &File, offset: usize, size: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an unused address.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                size,
                access,
                MapFlags::SHARED,
                file,
                offset as u64,
            )
        };
        Some(Self {
            start: start.ok()? as usize,
            size,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever uses it keeps it alive.
        let _ = unsafe { mm::munmap(self.start as _, self.size) };
    }
}

/// Whether the process has something mapped at every address of a range.
pub fn is_mapped(address: usize, size: usize) -> bool {
    let start = address - address % rustix::param::page_size();
    let size = size.saturating_add(address - start);
    // SAFETY: an asynchronous `msync` only looks at the process's mappings.
    unsafe { mm::msync(start as _, size, mm::MsyncFlags::ASYNC) }.is_ok()
}
