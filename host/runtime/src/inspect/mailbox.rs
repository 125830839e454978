//! A worker's two descriptors for `memlane inspect`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};

use super::{FILE, MAGIC, Report};
use crate::wire::sealed;

const PIPE_SIZE: usize = 4096;

pub(crate) struct Mailbox {
    file: File,
    /// Both ends of a pipe, so that it never hangs up.
    doorbell: File,
    doorbell_inode: u64,
    reports: u64,
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Self> {
        let (end, _) = io::pipe()?;
        let doorbell = (File::options().read(true).write(true))
            .custom_flags(libc::O_NONBLOCK)
            .open(format!("/proc/thread-self/fd/{}", end.as_raw_fd()))?;
        drop(end);
        // A user's pipes share a budget of pages.
        // SAFETY: the command takes a number.
        unsafe { libc::fcntl(doorbell.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_SIZE) };
        Ok(Self {
            file: memfd_create(FILE, MemfdFlags::CLOEXEC)?.into(),
            doorbell_inode: doorbell.metadata()?.ino(),
            doorbell,
            reports: 0,
        })
    }

    /// Readable while a question waits.
    pub(crate) fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Takes the questions that wait.
    pub(crate) fn was_asked(&mut self) -> bool {
        self.doorbell.read(&mut [0; 256]).is_ok()
    }

    /// Replaces the last report. A reader tells by the checksum that it has read parts of two.
    pub(crate) fn write(&mut self, mut report: Report) {
        report.serial = self.reports;
        report.doorbell = (self.doorbell.as_raw_fd(), self.doorbell_inode);
        self.reports += 1;
        let bytes = sealed::seal(MAGIC, &report);
        // Past that limit, the kernel would send a signal.
        if (getrlimit(Resource::Fsize).current).is_none_or(|limit| bytes.len() as u64 <= limit) {
            let _ = self.file.write_all_at(&bytes, 0);
        }
    }
}
