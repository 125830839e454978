//! The C boundary: the export macro, and pointer arguments with safe faces.
//!
//! Only a C caller can make an [`In`] or an [`Out`], and the vendors' contracts oblige it to pass
//! null or a pointer that is valid for the call.

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result};

/// Exports each function, without its first argument, through the `enter` that is in scope.
macro_rules! export {
    ($(
        $(#[$meta:meta])*
        fn $name:ident($gpu:tt: &mut Gpu $(, $arg:ident: $type:ty)* $(,)?) -> Result $body:block
    )*) => {$(
        $(#[$meta])*
        #[unsafe(export_name = concat!("emulated_", stringify!($name)))]
        extern "C" fn $name($($arg: $type),*) -> i32 {
            enter(stringify!($name), |$gpu: &mut Gpu| -> Result { $body })
        }
    )*};
}

/// A pointer that the caller wants read.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> Result<T> {
        self.at(0)
    }

    /// The elements of an array whose length the caller gave.
    pub fn array(self, length: usize) -> Result<Vec<T>> {
        (0..length).map(|index| self.at(index)).collect()
    }

    fn at(self, index: usize) -> Result<T> {
        Error::INVALID_VALUE.unless(!self.0.is_null())?;
        // SAFETY: not null, so valid by the module's invariant.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<c_char> {
    pub fn text(self) -> Result<String> {
        Error::INVALID_VALUE.unless(!self.0.is_null())?;
        // SAFETY: not null, so a C string by the module's invariant.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// A pointer that the caller wants written.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        Error::INVALID_VALUE.unless(!self.0.is_null())?;
        // SAFETY: not null, so valid by the module's invariant.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For results that the caller may decline by passing null.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

impl Out<u8> {
    /// Writes through a `void *` whose real type follows from another argument.
    pub fn set_as<T>(self, value: T) -> Result {
        Out(self.0.cast()).set(value)
    }

    pub fn set_bytes(self, bytes: &[u8]) -> Result {
        Error::INVALID_VALUE.unless(!self.0.is_null())?;
        // SAFETY: not null, so valid by the module's invariant.
        unsafe { self.0.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Writes as much of `text` as fits, and a terminator.
    pub fn set_text(self, capacity: usize, text: &str) -> Result {
        let room = capacity.checked_sub(1).ok_or(Error::INVALID_VALUE)?;
        self.set_bytes(&[&text.as_bytes()[..text.len().min(room)], &[0]].concat())
    }
}

/// For a structure that the caller has partly filled in.
impl<T> From<Out<u8>> for In<T> {
    fn from(out: Out<u8>) -> Self {
        Self(out.0.cast())
    }
}
