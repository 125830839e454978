use std::fmt;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Status(pub i32);

impl Status {
    pub const OK: Status = Status(0);
    pub const PENDING: Status = Status(1);
    pub const BUSY: Status = Status(2);
    pub const INVALID: Status = Status(-1);
    pub const UNSUPPORTED: Status = Status(-2);
    pub const NO_MEMORY: Status = Status(-3);
    pub const LIMIT: Status = Status(-4);
    pub const NOT_FOUND: Status = Status(-5);
    pub const UNREACHABLE: Status = Status(-6);
    pub const PEER_FAILED: Status = Status(-7);
    pub const CANCELLED: Status = Status(-8);
    pub const ACCESS: Status = Status(-9);
    pub const DEVICE: Status = Status(-10);
    pub const SYSTEM: Status = Status(-11);
    pub const BAD_SETTING: Status = Status(-12);
    pub const BROKEN: Status = Status(-13);
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct LogLevel(pub u32);

impl LogLevel {
    pub const ERROR: LogLevel = LogLevel(1);
    pub const WARN: LogLevel = LogLevel(2);
    pub const INFO: LogLevel = LogLevel(3);
    pub const DEBUG: LogLevel = LogLevel(4);
    pub const TRACE: LogLevel = LogLevel(5);
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Name {
    pub text: [u8; 64],
}

impl Name {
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
