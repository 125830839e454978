//! The part of libfabric's ABI that the provider uses, under libfabric's names.
//!
//! Each struct is the start of the real one, up to the last field that every supported release
//! has. So none that libfabric or the application owns is ever copied or written whole.
#![allow(non_camel_case_types)]

mod constants;
mod structs;
mod tables;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

pub use constants::*;
pub use structs::*;
pub use tables::*;

/// Declares C structs, and for the tests lists each with its size and its fields' extents.
macro_rules! c_structs {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] $(#[$meta])* pub struct $name { $(pub $field: $type),* })*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$((
            stringify!($name),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}
use c_structs;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The libfabric that has loaded the provider. Linking to it would bind one release.
pub struct Library {
    pub version: u32,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
}

impl Library {
    pub fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::find).as_ref()
    }

    fn find() -> Option<Self> {
        // SAFETY: nothing is loaded, and the two functions have had these types in every release.
        // A null handle searches the global scope, for a libfabric that is part of another library.
        unsafe {
            let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
            let library = libc::dlopen(c"libfabric.so.1".as_ptr(), flags);
            let symbol = |name: &CStr| {
                Some(libc::dlsym(library, name.as_ptr())).filter(|symbol| !symbol.is_null())
            };
            let version: extern "C" fn() -> u32 = std::mem::transmute(symbol(c"fi_version")?);
            Some(Self {
                version: version(),
                dupinfo: std::mem::transmute::<
                    *mut c_void,
                    unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
                >(symbol(c"fi_dupinfo")?),
            })
        }
    }
}

/// The `count` items at `first`, which may be null if there are none.
///
/// # Safety
/// They are valid and unchanged during `'a`.
#[inline]
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> crate::error::Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if first.is_null() => Err(crate::error::Code(FI_EINVAL)),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}
