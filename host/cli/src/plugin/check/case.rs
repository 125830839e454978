//! What a conformance case is, and the ways in which it can end.

use std::time::Duration;

use super::loaded::Loaded;
use super::partner::Partner;

/// One rule of the ABI, and the code that holds a plugin to it.
pub struct Case {
    /// `TABLE/WHAT`.
    pub name: &'static str,
    pub rule: &'static str,
    /// Whether it runs in two processes at once.
    pub paired: bool,
    /// Whether the plugin declares what the case is about.
    pub applies: fn(&Loaded) -> bool,
    pub run: fn(&Stage) -> Checked,
}

/// What a case works with, in one of its processes.
pub struct Stage {
    pub plugin: &'static Loaded,
    /// Other plugin files, one of which may supply memory that this plugin copies.
    pub memory_plugins: Vec<std::path::PathBuf>,
    /// The index of the transport's device.
    pub device: u32,
    /// True in exactly one of a paired case's processes.
    pub first: bool,
    pub partner: Partner,
    /// How long anything that must happen may take.
    pub patience: Duration,
}

pub type Checked<T = ()> = Result<T, Stop>;

/// Why a case ended early.
#[derive(Clone, Debug)]
pub enum Stop {
    /// The plugin broke the case's own rule, or else this one.
    Broken(Option<&'static str>, String),
    /// The case cannot be run here.
    Skip(String),
    /// The other process stopped, and knows why.
    PartnerLeft,
}

pub fn broken(detail: impl Into<String>) -> Stop {
    Stop::Broken(None, detail.into())
}

/// Ends the case as failed unless the condition holds.
macro_rules! require {
    ($condition:expr, $($detail:tt)+) => {
        if !$condition {
            return Err($crate::plugin::check::case::broken(format!($($detail)+)));
        }
    };
}
pub(super) use require;

/// Bytes that differ with the seed and with their place.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    // A prime length, so that no shift by a page or a slot goes unnoticed.
    const PERIOD: usize = 4099;
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = |_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    };
    let period: Vec<u8> = (0..length.min(PERIOD)).map(next).collect();
    let mut bytes = period.repeat(length.div_ceil(PERIOD));
    bytes.truncate(length);
    bytes
}

/// Fails at the first byte that differs.
pub fn same_bytes(found: &[u8], expected: &[u8], what: &str) -> Checked {
    if found == expected {
        return Ok(());
    }
    let at = found
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    Err(broken(format!(
        "{what}: byte {at} of {} is wrong",
        expected.len()
    )))
}

/// Lends `bytes` from just before an unmapped page, so that reading past them crashes.
pub fn fenced<T>(bytes: &[u8], call: impl FnOnce(*const u8) -> T) -> T {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
    let page = rustix::param::page_size();
    let room = bytes.len().next_multiple_of(page) + page;
    // SAFETY: the mapping is ours alone, and the copy ends where its last page starts.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let base = mmap_anonymous(std::ptr::null_mut(), room, access, MapFlags::PRIVATE)
            .expect("a few pages of memory");
        let fence = base.byte_add(room - page);
        mprotect(fence, page, MprotectFlags::empty()).expect("our own page");
        let start = fence.cast::<u8>().sub(bytes.len());
        start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        let result = call(start);
        let _ = munmap(base, room);
        result
    }
}
