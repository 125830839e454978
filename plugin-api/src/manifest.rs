//! The manifest: what the host learns about a plugin file without running or mapping it.
//!
//! It is the description of an ELF note whose owner is [`NOTE_OWNER`] and whose type is
//! [`NOTE_TYPE`]: UTF-8 lines of `key=value`, padded with NULs. Unknown keys are ignored.
//!
//! | Key | Times | Value |
//! |---|---|---|
//! | `name` | once | `NAME` in `libmemlane_NAME.so` |
//! | `version` | once | The plugin's own version |
//! | `abi` | once | `MAJOR.MINOR` of the ABI that it was built against |
//! | `entry` | once | The symbol of its [`Entry`](crate::abi::Entry) function |
//! | `lane` | any | A lane that it offers |
//! | `table` | any | `memory` if it has a Memory table, which is needed even when its lanes are excluded |
//! | `cpu` | any | A CPU feature that it needs, as `/proc/cpuinfo` spells it |
//! | `library` | any | A vendor library, by its versioned name |
//! | `device` | any | A device file |
//! | `needs` | any | An absolute path, or the name of one of its settings |
//! | `variable` | any | An environment variable on whose value the verdict of its trial depends |
//! | `network` | any | A folder whose entries are the fast network devices that it is for |
//! | `setting` | any | `NAME TYPE DEFAULT HELP…`; a default of `-` is empty |
//!
//! A plugin that names libraries or devices is skipped when none of them is present. While a plugin
//! with a Memory table is rejected or excluded, and the process has one of its libraries, buffers
//! that the CPU cannot reach are refused in its name.
//!
//! A library that many machines have says nothing about their hardware. So a plugin that has `needs`
//! is also skipped, without a trial, unless one of those paths exists or one of those settings is
//! neither empty nor off.
//!
//! Setting types are `bool`, `integer`, `size`, `duration`, `text`, `list` and
//! `choice:A|B|C`. The setting `port_range` of the plugin `tcp` is `MEMLANE_TCP_PORT_RANGE` in the
//! environment and `tcp.port_range` elsewhere. Settings are declared here, not in a table, so that
//! one settings file is valid on nodes that skip the plugin.

/// With the plugin's name after it, the optional symbol that gives the layout of its ABI types.
#[doc(hidden)]
pub const LAYOUT_SYMBOL_PREFIX: &str = "memlane_layout_0_11_";
/// The section that holds the note.
pub const NOTE_SECTION: &str = ".note.memlane";
/// The note's owner.
pub const NOTE_OWNER: &str = "Memlane";
/// The note's type.
pub const NOTE_TYPE: u32 = 1;

/// An ELF note with `N` bytes of description.
#[doc(hidden)]
#[repr(C)]
pub struct Note<const N: usize> {
    owner_size: u32,
    description_size: u32,
    kind: u32,
    owner: [u8; 8],
    description: [u8; N],
}

/// The size of the description that holds `text`, with at least one NUL after it.
#[doc(hidden)]
pub const fn padded_length(text: &str) -> usize {
    (text.len() + 1).next_multiple_of(4)
}

impl<const N: usize> Note<N> {
    /// The note for a manifest. `N` is [`padded_length`] of `text`.
    pub const fn new(text: &str) -> Self {
        let mut description = [0; N];
        description
            .split_at_mut(text.len())
            .0
            .copy_from_slice(text.as_bytes());
        Self {
            owner_size: 8,
            description_size: N as u32,
            kind: NOTE_TYPE,
            owner: *b"Memlane\0",
            description,
        }
    }
}

/// A plugin that is linked into the program instead of loaded from a file.
#[derive(Clone, Copy)]
pub struct Linked {
    manifest: &'static str,
    entry: crate::abi::Entry,
}

impl Linked {
    /// For a plugin that does not use `export_plugin!`, such as one written in C.
    ///
    /// # Safety
    /// `entry` and its tables keep the ABI's contract for the life of the process.
    pub const unsafe fn new(manifest: &'static str, entry: crate::abi::Entry) -> Self {
        Self { manifest, entry }
    }

    /// The text of its manifest.
    pub const fn manifest(&self) -> &'static str {
        self.manifest
    }

    /// Its entry point.
    pub const fn entry(&self) -> crate::abi::Entry {
        self.entry
    }
}
