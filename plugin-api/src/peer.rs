//! Where a peer's process runs, and whether it has ended. A transport puts [`Process::own`] into
//! its address.

use std::fs;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

/// A process, on any node. A part that could not be read is zero, and matches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    boot: u128,
    pid_namespace: u64,
    net_namespace: u64,
    /// Its id, as it sees that itself.
    pub pid: u32,
}

impl Process {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LENGTH: usize = 36;

    /// This process, in the calling thread's network namespace.
    pub fn own() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = |path| fs::metadata(path).map_or(0, |file| file.ino());
        Self {
            boot: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
            pid_namespace: namespace("/proc/self/ns/pid"),
            net_namespace: namespace("/proc/thread-self/ns/net"),
            pid: std::process::id(),
        }
    }

    /// The same on every machine.
    pub fn to_bytes(self) -> [u8; Self::LENGTH] {
        let mut bytes = [0; Self::LENGTH];
        bytes[..16].copy_from_slice(&self.boot.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.pid_namespace.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.net_namespace.to_le_bytes());
        bytes[32..].copy_from_slice(&self.pid.to_le_bytes());
        bytes
    }

    /// The process that `bytes` start with, and the rest of them.
    pub fn from_prefix(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (boot, rest) = bytes.split_first_chunk()?;
        let (pids, rest) = rest.split_first_chunk()?;
        let (network, rest) = rest.split_first_chunk()?;
        let (pid, rest) = rest.split_first_chunk()?;
        let process = Self {
            boot: u128::from_le_bytes(*boot),
            pid_namespace: u64::from_le_bytes(*pids),
            net_namespace: u64::from_le_bytes(*network),
            pid: u32::from_le_bytes(*pid),
        };
        Some((process, rest))
    }

    /// Whether loopback addresses and abstract sockets mean the same to both.
    pub fn shares_network_with(&self, other: &Self) -> bool {
        self.shares(other, |process| process.net_namespace)
    }

    /// Whether process ids mean the same to both.
    pub fn shares_pids_with(&self, other: &Self) -> bool {
        self.shares(other, |process| process.pid_namespace)
    }

    fn shares(&self, other: &Self, part: fn(&Self) -> u64) -> bool {
        self.boot != 0 && part(self) != 0 && (self.boot, part(self)) == (other.boot, part(other))
    }

    /// A descriptor that becomes readable when `peer` ends, reaped or not. `None` if this process
    /// cannot see it, and the error `ESRCH` if it is gone.
    pub fn watch(&self, peer: &Self) -> io::Result<Option<OwnedFd>> {
        if !self.shares_pids_with(peer) {
            return Ok(None);
        }
        // SAFETY: the call takes no pointer, and a descriptor that it returns is new.
        unsafe {
            match libc::syscall(libc::SYS_pidfd_open, libc::c_long::from(peer.pid), 0_usize) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Some(OwnedFd::from_raw_fd(fd as i32))),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_of_this_boot_is_watched() {
        let own = Process::own();
        let mut bytes = own.to_bytes();
        assert_eq!(Process::from_prefix(&bytes), Some((own, &[][..])));
        assert_eq!(Process::from_prefix(&bytes[1..]), None);
        assert!(own.shares_network_with(&own) && own.watch(&own).unwrap().is_some());
        bytes[0] ^= 1;
        let (other, _) = Process::from_prefix(&bytes).unwrap();
        assert!(!own.shares_network_with(&other) && own.watch(&other).unwrap().is_none());
    }
}
