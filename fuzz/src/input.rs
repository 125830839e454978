//! Reads a fuzzer's bytes as a script. Past their end, everything is zero or empty.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(count.min(self.0.len()));
        taken
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    /// Below 65,536.
    pub fn length(&mut self) -> usize {
        u16::from_le_bytes(self.array()).into()
    }

    /// A count, then that many bytes.
    pub fn piece(&mut self) -> &'a [u8] {
        let count = self.byte();
        self.take(count.into())
    }

    /// Replaces up to three ranges of something valid. That keeps the random numbers and pointers
    /// in the rest, which a fuzzer could not guess. A zero byte changes nothing.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.byte() % 4 {
            let start = usize::from(self.byte()).min(bytes.len());
            let end = match self.byte() {
                u8::MAX => bytes.len(),
                count => (start + usize::from(count)).min(bytes.len()),
            };
            bytes.splice(start..end, self.piece().iter().copied());
        }
    }
}

/// What [`Input::piece`] reads as `bytes`.
pub fn piece(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len().try_into().unwrap()], bytes].concat()
}

/// A file in memory, and a path that leads to it while it is open.
pub fn file(bytes: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path.into())
}
