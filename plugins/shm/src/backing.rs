//! The `memfd`s behind shared allocations. The first few allocations, and large ones, have a file
//! each. The rest are page ranges of a few sparse pools, so that they take hardly any descriptors.
//!
//! A peer maps only the pages of its allocation, and no range is used twice. It holds a read lock on
//! them, which belongs to its open file description and so lasts exactly as long as its mapping. The
//! owner gives a freed range back to the system only under a write lock, so imports stay valid.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Result, Status};
use rustix::fs::{FallocateFlags, Mode, OFlags, SeekFrom, Stat, fallocate, seek};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::segment::{Mapping, sealed_file};

/// While the process has fewer files than this, an allocation of any size gets its own.
const FEW_FILES: u64 = 16;
const LARGE: u64 = 4 << 20;
const POOL_SIZE: u64 = 1 << 44;
/// The kernel walks a list of a file's locks, so a pool has no more allocations than this at once.
const POOL_ALLOCATIONS: usize = 1024;
const SWEEP: Duration = Duration::from_millis(100);

/// Of all contexts. They only steer decisions, so access is relaxed.
static FILES: AtomicU64 = AtomicU64::new(0);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// What a peer needs to map an allocation.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Handle {
    pub pid: u32,
    fd: i32,
    /// They tell the file from whatever else has that number, as in another PID namespace.
    device: u64,
    inode: u64,
    offset: u64,
    pub length: u64,
}

impl Handle {
    pub fn identity(&self) -> u64 {
        self.inode ^ (self.offset >> 12) << 32
    }

    /// Maps the allocation. It goes through `/proc`, which needs nothing from the owner and is
    /// allowed where `ptrace` is not.
    pub fn open(&self) -> Result<Mapping> {
        let page = page_size() as u64;
        let end = self.offset.checked_add(self.length);
        let end =
            end.filter(|_| self.length > 0 && (self.offset | self.length).is_multiple_of(page));
        let end = end.ok_or_else(malformed)?;
        let open = |path: String, flags| {
            rustix::fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty())
                .map_err(|error| Error::system(&format!("open {path}"), error))
        };
        let gone = || {
            let message = "the allocation was freed, or its process is in another PID namespace";
            Error::new(Status::UNREACHABLE, message)
        };
        // It is identified before it is really opened, since opening a device can have effects.
        let found = open(format!("/proc/{}/fd/{}", self.pid, self.fd), OFlags::PATH)?;
        let stat = stat(&found)?;
        if (stat.st_dev, stat.st_ino) != (self.device, self.inode) {
            return Err(gone());
        }
        let fd = open(format!("/proc/self/fd/{}", found.as_raw_fd()), OFlags::RDWR)?;
        let mapping = Mapping::open_part(fd.as_fd(), self.offset, self.length as usize)?;
        // The last page of a pooled allocation is a hole only once it has been given back.
        let is_there = stat.st_size as u64 == self.length
            || lock(fd.as_fd(), libc::F_RDLCK, &(self.offset..end))
                && seek(&fd, SeekFrom::Data(end - page)) == Ok(end - page);
        is_there.then_some(mapping).ok_or_else(gone)
    }
}

pub fn malformed() -> Error {
    Error::new(Status::INVALID, "the handle is malformed")
}

fn stat(fd: &OwnedFd) -> Result<Stat> {
    rustix::fs::fstat(fd).map_err(|error| Error::system("examine shared memory", error))
}

/// Sets a lock of the open file description, if that needs no wait.
fn lock(fd: BorrowedFd<'_>, kind: libc::c_int, range: &Range<u64>) -> bool {
    let lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start as _,
        l_len: (range.end - range.start) as _,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the call only reads `lock`.
    unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_OFD_SETLK, &lock) == 0 }
}

struct File {
    fd: OwnedFd,
    device: u64,
    /// What no allocation has had yet.
    unused: Range<u64>,
    allocations: usize,
}

impl Drop for File {
    fn drop(&mut self) {
        FILES.fetch_sub(1, Relaxed);
        ALLOCATIONS.fetch_sub(self.allocations as u64, Relaxed);
    }
}

/// A file goes with its last allocation.
#[derive(Default)]
pub struct Files {
    /// By inode.
    files: BTreeMap<u64, File>,
    /// Freed ranges that a peer had mapped at the last try, each with its inode.
    mapped: VecDeque<(u64, Range<u64>)>,
    last_sweep: Option<Instant>,
}

impl Files {
    /// Zeroed memory. `length` is whole pages.
    pub fn allocate(&mut self, length: u64) -> Result<(Mapping, Handle)> {
        check_mappings()?;
        self.give_back(4);
        let inode = self.file_for(length)?;
        let file = self.files.get_mut(&inode).expect("it was just found");
        let handle = Handle {
            pid: std::process::id(),
            fd: file.fd.as_raw_fd(),
            device: file.device,
            inode,
            offset: file.unused.start,
            length,
        };
        file.unused.start += length;
        file.allocations += 1;
        ALLOCATIONS.fetch_add(1, Relaxed);
        let mapping = Mapping::open_part(file.fd.as_fd(), handle.offset, length as usize);
        let mapping = mapping.inspect_err(|_| self.free(&handle))?;
        // SAFETY: it is the last byte of the new mapping. See `Handle::open` for why.
        unsafe { ((mapping.address + mapping.length - 1) as *mut u8).write_volatile(0) };
        Ok((mapping, handle))
    }

    pub fn free(&mut self, handle: &Handle) {
        let Some(file) = self.files.get_mut(&handle.inode) else {
            return;
        };
        file.allocations -= 1;
        ALLOCATIONS.fetch_sub(1, Relaxed);
        if file.allocations == 0 {
            self.files.remove(&handle.inode);
            self.mapped.retain(|(inode, _)| *inode != handle.inode);
        } else {
            let range = handle.offset..handle.offset + handle.length;
            self.mapped.push_front((handle.inode, range));
        }
        self.give_back(4);
    }

    /// For housekeeping, since peers let go of ranges without telling.
    pub fn sweep(&mut self) {
        if !self.mapped.is_empty() && self.last_sweep.is_none_or(|last| last.elapsed() > SWEEP) {
            self.last_sweep = Some(Instant::now());
            self.give_back(64);
        }
    }

    /// Tries so many freed ranges: more than a call adds, so that they do not pile up.
    fn give_back(&mut self, most: usize) {
        for _ in 0..self.mapped.len().min(most) {
            let Some((inode, range)) = self.mapped.pop_front() else {
                return;
            };
            let fd = self.files[&inode].fd.as_fd();
            if lock(fd, libc::F_WRLCK, &range) {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(fd, punch, range.start, range.end - range.start);
                lock(fd, libc::F_UNLCK, &range);
            } else {
                self.mapped.push_back((inode, range));
            }
        }
    }

    /// The inode of a file that has room. Files take at most a quarter of the process's descriptors.
    fn file_for(&mut self, length: u64) -> Result<u64> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let files = FILES.load(Relaxed);
        if files < limit / 8 && (files < FEW_FILES || length >= LARGE) {
            return self.add(length);
        }
        let has_room = |file: &File| {
            file.allocations < POOL_ALLOCATIONS && file.unused.end - file.unused.start >= length
        };
        if let Some((&inode, _)) = self.files.iter().find(|(_, file)| has_room(file)) {
            return Ok(inode);
        }
        if files >= limit / 4 {
            let message = format!(
                "shared allocations have a quarter of the {limit} descriptors of RLIMIT_NOFILE; \
                 raise it with `ulimit -n`"
            );
            return Err(Error::new(Status::LIMIT, message));
        }
        let largest = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        self.add(POOL_SIZE.min(largest).max(length))
    }

    fn add(&mut self, size: u64) -> Result<u64> {
        let fd = sealed_file("memlane-allocation", size as usize)?;
        let stat = stat(&fd)?;
        FILES.fetch_add(1, Relaxed);
        let file = File {
            fd,
            device: stat.st_dev,
            unused: 0..size,
            allocations: 0,
        };
        self.files.insert(stat.st_ino, file);
        Ok(stat.st_ino)
    }
}

/// Each allocation is a mapping, and the application keeps half of those that the kernel allows.
fn check_mappings() -> Result<()> {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        text.trim().parse().unwrap_or(65530)
    });
    if ALLOCATIONS.load(Relaxed) < *LIMIT / 2 {
        return Ok(());
    }
    let message = format!(
        "shared allocations have half of the {} mappings of vm.max_map_count; raise that",
        *LIMIT
    );
    Err(Error::new(Status::LIMIT, message))
}
