//! Checks on what C passes in. `name` is always the parameter's name in the header.

use std::ffi::{CStr, CString, c_char, c_void};
use std::time::Duration;

use memlane::{Error, ErrorKind, Result};
pub use memlane_plugin_api::abi::Growable;

use crate::status::invalid;

/// A time-out that never ends.
#[allow(dead_code, reason = "it is for C")]
pub const MEMLANE_FOREVER: i64 = -1;

/// Declares that structs follow the header's rules for growth.
macro_rules! growable {
    ($($name:ty),+) => {$(
        // SAFETY: it is `repr(C)`, starts with its size and holds only integers and pointers. The
        // header's test compiles with `-Wpadded`.
        unsafe impl $crate::argument::Growable for $name {}
    )+};
}
pub(crate) use growable;

#[cold]
pub fn null(name: &str) -> Error {
    invalid(format!("`{name}` is null"))
}

#[cold]
fn too_long(name: &str) -> Error {
    invalid(format!("`{name}` is longer than the address space"))
}

#[inline(always)]
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

#[inline(always)]
pub fn timeout(nanoseconds: i64) -> Option<Duration> {
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos)
}

#[inline(always)]
pub fn known_flags(flags: u64, known: u64) -> Result<()> {
    #[cold]
    fn unknown(flags: u64) -> Error {
        Error::new(
            ErrorKind::Unsupported,
            format!("this call does not take the flags {flags:#x}"),
        )
    }
    if flags & !known == 0 {
        Ok(())
    } else {
        Err(unknown(flags & !known))
    }
}

/// Far more than any struct will grow to, so a larger size was never set.
const MAX_STRUCT: u64 = 4096;

/// # Safety
/// `pointer` points to a struct that starts with its size.
#[inline(always)]
unsafe fn check_size<T>(pointer: *const T, name: &str) -> Result<()> {
    #[cold]
    fn unset(name: &str, size: u64) -> Error {
        invalid(format!(
            "`{name}->size` is {size}; set it to the struct's sizeof"
        ))
    }
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<u64>().read() };
    if (8..=MAX_STRUCT).contains(&size) && size.is_multiple_of(8) {
        Ok(())
    } else {
        Err(unset(name, size))
    }
}

/// A struct of parameters; all defaults if the pointer is null.
///
/// # Safety
/// `pointer` is null, or points to as many bytes as its `size` says.
#[inline(always)]
pub unsafe fn input<T: Growable>(pointer: *const T, name: &str) -> Result<T> {
    #[cold]
    fn newer(name: &str) -> Error {
        Error::new(
            ErrorKind::Unsupported,
            format!("`{name}` sets a field that this version of Memlane does not have"),
        )
    }
    if pointer.is_null() {
        return Ok(T::EMPTY);
    }
    // SAFETY: the caller's promise.
    unsafe {
        check_size(pointer, name)?;
        T::read_input(pointer).ok_or_else(|| newer(name))
    }
}

/// The application's argument for a callback.
#[derive(Clone, Copy)]
pub struct Argument(pub *mut c_void);

// SAFETY: the application knows on which threads callbacks run.
unsafe impl Send for Argument {}

impl Argument {
    #[inline]
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

/// Where a struct of results goes. It is checked before anything is consumed to fill it.
pub struct Output<T>(*mut T);

impl<T: Growable> Output<T> {
    /// # Safety
    /// `pointer` is null, or as many bytes as its `size` says stay writable while this lives.
    #[inline(always)]
    pub unsafe fn optional(pointer: *mut T, name: &str) -> Result<Self> {
        if !pointer.is_null() {
            // SAFETY: the caller's promise.
            unsafe { check_size(pointer, name) }?;
        }
        Ok(Self(pointer))
    }

    /// # Safety
    /// As for `optional`.
    #[inline(always)]
    pub unsafe fn required(pointer: *mut T, name: &str) -> Result<Self> {
        if pointer.is_null() {
            Err(null(name))
        } else {
            // SAFETY: the caller's promise.
            unsafe { Self::optional(pointer, name) }
        }
    }

    #[inline(always)]
    pub fn write(self, value: impl FnOnce() -> T) {
        if self.0.is_null() {
            return;
        }
        // SAFETY: the promise made to the constructor.
        unsafe {
            if self.0.cast::<u64>().read() == size_of::<T>() as u64 {
                self.0.write(value());
            } else {
                value().write_output(self.0);
            }
        }
    }
}

/// # Safety
/// `pointer` is null, or points to `length` elements that stay unchanged for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(pointer: *const c_void, length: usize, name: &str) -> Result<&'a [T]> {
    match length {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null(name)),
        _ if length > isize::MAX as usize / size_of::<T>() => Err(too_long(name)),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer.cast(), length) }),
    }
}

/// # Safety
/// `pointer` is null, or a C string that stays unchanged for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// Text for C, which cannot hold a zero byte.
pub fn c_string(text: impl AsRef<[u8]>) -> CString {
    let bytes = text
        .as_ref()
        .iter()
        .map(|&byte| if byte == 0 { b'?' } else { byte });
    CString::new(Vec::from_iter(bytes)).unwrap_or_default()
}
