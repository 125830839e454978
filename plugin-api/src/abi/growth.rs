//! Reading and writing structs whose other side may be older or newer.

use std::ptr;

/// A struct that starts with its size in bytes and grows only at its end.
///
/// # Safety
/// The type is `#[repr(C)]`, starts with a `u64` size, has no padding, and is valid when zeroed.
pub unsafe trait Growable: Copy {
    /// All defaults, with this version's size.
    const EMPTY: Self = {
        // SAFETY: the trait promises that zeroes are valid and that a `u64` comes first.
        unsafe {
            let mut value: Self = std::mem::zeroed();
            (&raw mut value)
                .cast::<u64>()
                .write(size_of::<Self>() as u64);
            value
        }
    };

    /// Copies the fields that both sides know, and leaves the rest at their defaults.
    ///
    /// # Safety
    /// `source` points to as many readable bytes as its `size` says.
    #[inline]
    unsafe fn read_known(source: *const Self) -> Self {
        // SAFETY: the caller vouches for `size` bytes; no more than that, or than `Self`, is read.
        unsafe {
            let size = source.cast::<u64>().read() as usize;
            if size == size_of::<Self>() {
                return source.read();
            }
            let mut value = Self::EMPTY;
            copy_fields(
                source.cast(),
                (&raw mut value).cast(),
                size.min(size_of::<Self>()),
            );
            value
        }
    }

    /// Like [`read_known`](Self::read_known), but `None` if a field that this side does not know
    /// is set.
    ///
    /// # Safety
    /// `source` points to as many readable bytes as its `size` says.
    #[inline]
    unsafe fn read_input(source: *const Self) -> Option<Self> {
        // SAFETY: the caller vouches for `size` bytes.
        unsafe {
            let size = source.cast::<u64>().read() as usize;
            let unknown_is_zero =
                (size_of::<Self>()..size).all(|at| source.cast::<u8>().add(at).read() == 0);
            unknown_is_zero.then(|| Self::read_known(source))
        }
    }

    /// Writes the fields that fit in the caller's struct, and leaves its `size` alone.
    ///
    /// # Safety
    /// `target` points to as many writable bytes as its `size` says.
    #[inline]
    unsafe fn write_output(&self, target: *mut Self) {
        // SAFETY: the caller vouches for `size` bytes; no more than that, or than `Self`, is used.
        unsafe {
            let size = (target.cast::<u64>().read() as usize).min(size_of::<Self>());
            copy_fields(ptr::from_ref(self).cast(), target.cast(), size);
        }
    }
}

/// Copies what follows the size field, up to byte `end`.
unsafe fn copy_fields(source: *const u8, target: *mut u8, end: usize) {
    const START: usize = size_of::<u64>();
    if end > START {
        // SAFETY: both callers pass distinct structs of at least `end` bytes.
        unsafe { ptr::copy_nonoverlapping(source.add(START), target.add(START), end - START) }
    }
}

macro_rules! growable {
    ($($name:ident),*) => {$(
        // SAFETY: each is `repr(C)`, starts with `size: u64`, and holds only integers, raw
        // pointers and optional function pointers, ordered so that there is no padding.
        unsafe impl Growable for super::$name {}

        impl Default for super::$name {
            fn default() -> Self {
                Self::EMPTY
            }
        }
    )*};
}

growable!(
    HostTable,
    PluginTable,
    TransportTable,
    TransportInfo,
    EventTable,
    TransferParams
);
growable!(
    AtomicParams,
    MemoryTable,
    KindInfo,
    DeviceInfo,
    Allocation,
    Region
);
growable!(
    CopierTable,
    CopierInfo,
    CopyParams,
    SharingTable,
    SharingInfo
);
growable!(
    TagOffloadTable,
    TagInfo,
    TagCounters,
    TagSendParams,
    TagReceiveParams,
    TagMessage
);
