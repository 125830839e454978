//! The part of UCX's ABI that the library uses, under UCX's names.
//!
//! A client that was built for an older release passes a shorter struct, and leaves the fields that
//! its mask does not name unset. So no struct of a client is ever borrowed, read or written whole.
#![allow(non_camel_case_types)]

mod constants;
mod structs;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_char};

pub use constants::*;
pub use structs::*;

use crate::status::{Result, invalid};

/// A client's pointer to a struct that starts with a mask of its fields, or null. Only C makes one.
#[repr(transparent)]
pub struct Masked<T>(*mut T);

impl<T> Masked<T> {
    pub fn has(&self, field: u64) -> bool {
        // SAFETY: the struct is valid, and starts with its mask.
        !self.0.is_null() && unsafe { self.0.cast::<u64>().read() } & field != 0
    }

    pub fn pointer(&self) -> *mut T {
        self.0
    }
}

/// A field of a `Masked`, if the mask names it.
macro_rules! field {
    ($masked:ident . $($name:ident).+, $bit:expr) => {
        // SAFETY: the client has set each field that its mask names.
        ($masked.has($bit)).then(|| unsafe { (*$masked.pointer()).$($name).+ })
    };
}
pub(crate) use field;

/// Sets a field of a `Masked`, if the mask asks for it.
macro_rules! answer {
    ($masked:ident . $($name:ident).+, $bit:expr, $value:expr) => {
        if $masked.has($bit) {
            let value = $value;
            // SAFETY: the client's struct has each field that its mask names.
            unsafe { (*$masked.pointer()).$($name).+ = value }
        }
    };
}
pub(crate) use answer;

/// Where a client wants a result. It need hold no value yet.
pub type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

/// A client's text, or null. Only C makes one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(self) -> Option<String> {
        // SAFETY: it ends in a zero byte, and is valid during the client's call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// As much of `text` as fits in the name of a context, worker or endpoint.
pub fn entity_name(text: &str) -> Name {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    let length = text.len().min(name.len() - 1);
    name[..length].copy_from_slice(&text.as_bytes()[..length]);
    name
}

/// The `count` items at `first`, which may be null if there are none.
///
/// # Safety
/// They are valid and unchanged during `'a`.
#[inline]
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if first.is_null() => Err(invalid("a pointer is null, and its length is not zero")),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}
