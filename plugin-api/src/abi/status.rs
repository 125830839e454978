//! Codes and names that every table shares.

use std::fmt;

/// The outcome of a call. Errors are negative.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Status(pub i32);

impl Status {
    /// Done.
    pub const OK: Status = Status(0);
    /// Started; its end is reported later.
    pub const PENDING: Status = Status(1);
    /// Nothing happened; try again after progress.
    pub const BUSY: Status = Status(2);
    /// An argument, address or key is not valid.
    pub const INVALID: Status = Status(-1);
    /// The call, flag or field is not offered.
    pub const UNSUPPORTED: Status = Status(-2);
    /// Memory ran out.
    pub const NO_MEMORY: Status = Status(-3);
    /// Another limit was reached.
    pub const LIMIT: Status = Status(-4);
    /// There is no such device, index or allocation.
    pub const NOT_FOUND: Status = Status(-5);
    /// This lane has no path to the peer.
    pub const UNREACHABLE: Status = Status(-6);
    /// The peer died, closed the connection or broke the protocol.
    pub const PEER_FAILED: Status = Status(-7);
    /// The operation was abandoned at this side's request.
    pub const CANCELLED: Status = Status(-8);
    /// The key does not allow this range or access.
    pub const ACCESS: Status = Status(-9);
    /// A device or its driver failed.
    pub const DEVICE: Status = Status(-10);
    /// A system call failed.
    pub const SYSTEM: Status = Status(-11);
    /// A setting has a value that the plugin cannot use.
    pub const BAD_SETTING: Status = Status(-12);
    /// The plugin's state is lost, as after a panic. The host only closes the object after this.
    pub const BROKEN: Status = Status(-13);
}

/// How much a log message matters.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct LogLevel(pub u32);

impl LogLevel {
    /// Something failed, and no call can return the cause.
    pub const ERROR: LogLevel = LogLevel(1);
    /// The user should act. Shown by default, so never for a device that is merely absent.
    pub const WARN: LogLevel = LogLevel(2);
    /// A choice that affects speed.
    pub const INFO: LogLevel = LogLevel(3);
    /// Connections and other rare events.
    pub const DEBUG: LogLevel = LogLevel(4);
    /// Single operations.
    pub const TRACE: LogLevel = LogLevel(5);
}

/// A short UTF-8 name, padded with at least one NUL.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Name {
    /// The bytes of the name.
    pub text: [u8; 64],
}

impl Name {
    /// `text`, cut to 63 bytes.
    pub const fn new(text: &str) -> Self {
        let mut name = [0; 64];
        let length = if text.len() < name.len() {
            text.len()
        } else {
            name.len() - 1
        };
        name.split_at_mut(length)
            .0
            .copy_from_slice(text.as_bytes().split_at(length).0);
        Self { text: name }
    }

    /// The text up to the first NUL or the first byte that is not UTF-8.
    pub fn as_str(&self) -> &str {
        let end = self
            .text
            .iter()
            .position(|&byte| byte == 0)
            .unwrap_or(self.text.len());
        self.text[..end]
            .utf8_chunks()
            .next()
            .map_or("", |chunk| chunk.valid())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}
