//! The part of `xpmem.h` that the plugin uses. A `usize` stands for a pointer. Failure is -1.
#![allow(non_camel_case_types)]

#[cfg(test)]
mod tests;

pub const XPMEM_RDWR: i32 = 2;
pub const XPMEM_PERMIT_MODE: i32 = 1;

#[repr(C)]
pub struct xpmem_addr {
    pub apid: i64,
    pub offset: i64,
}

memlane_plugin_api::vendor_functions! {
    /// The user library.
    pub struct Functions {
        required {
            fn xpmem_make(usize, usize, i32, usize) -> i64;
            fn xpmem_remove(i64) -> i32;
            fn xpmem_get(i64, i32, i32, usize) -> i64;
            fn xpmem_release(i64) -> i32;
            fn xpmem_attach(xpmem_addr, usize, usize) -> usize;
            fn xpmem_detach(usize) -> i32;
        }
        optional {}
    }
}
