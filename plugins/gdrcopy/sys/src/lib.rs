//! Bindings to gdrcopy's `gdrapi.h`, under the header's own names. The library is opened at run
//! time, so nothing of gdrcopy is needed to build. Functions return zero or an `errno` value.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_ulong, c_void};

use libloading::Library;

/// The library's versioned name.
pub const LIBRARY: &str = "libgdrapi.so.2";

/// The kernel module's pins start at a multiple of this.
pub const GPU_PAGE_SIZE: u64 = 1 << 16;

/// The attribute that says whether mappings are of dma-bufs, which need no kernel module of gdrcopy's.
pub const GDR_ATTR_USING_DMA_BUF_MMAP: c_int = 3;

/// A connection to the driver. Calls that pin or unpin on one connection must not overlap.
pub type gdr_t = *mut c_void;

/// A pinned range. It is passed by value.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gdr_mh_t {
    /// Opaque.
    pub h: c_ulong,
}

/// Describes a pinned range.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gdr_info_v2_t {
    /// The device address at which the pin starts.
    pub va: u64,
    /// The pin's length.
    pub mapped_size: u64,
    /// The size of the device's pages.
    pub page_size: u32,
    /// Deprecated.
    pub tm_cycles: u64,
    /// Deprecated.
    pub cycles_per_ms: u32,
    /// The bit fields `mapped` and `wc_mapping`, from the lowest bit.
    pub bits: c_uint,
    /// None, write-combining, caching or device: 0 to 3.
    pub mapping_type: c_int,
}

macro_rules! functions {
    ($($(#[$doc:meta])* fn $name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions.
        pub struct Gdrapi {
            $($(#[$doc])* pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
            /// Describes a pin. It came with version 2.4.
            pub gdr_get_info_v2:
                Option<unsafe extern "C" fn(gdr_t, gdr_mh_t, *mut gdr_info_v2_t) -> c_int>,
            /// Gives an attribute of a connection. It came with version 2.5.
            pub gdr_get_attribute: Option<unsafe extern "C" fn(gdr_t, c_int, *mut c_int) -> c_int>,
            _library: Library,
        }

        impl Gdrapi {
            /// Opens [`LIBRARY`]. This does not touch the kernel module.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's constructors only read the CPU's features, each symbol has
                // its type in the header, and the struct keeps the library open.
                unsafe {
                    let library = Library::new(LIBRARY)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        gdr_get_info_v2: library.get(b"gdr_get_info_v2").ok().map(|found| *found),
                        gdr_get_attribute: library.get(b"gdr_get_attribute").ok().map(|found| *found),
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    /// Connects to the kernel module, or from version 2.6 on to CUDA; null if neither serves.
    fn gdr_open() -> gdr_t;
    /// Disconnects, and undoes the connection's pins.
    fn gdr_close(gdr_t) -> c_int;
    /// Pins a length of device memory at an address. The two tokens are zero on current drivers.
    fn gdr_pin_buffer(gdr_t, c_ulong, usize, u64, u32, *mut gdr_mh_t) -> c_int;
    /// Undoes a pin, after `gdr_unmap`.
    fn gdr_unpin_buffer(gdr_t, gdr_mh_t) -> c_int;
    /// Maps a length of a pin for the CPU.
    fn gdr_map(gdr_t, gdr_mh_t, *mut *mut c_void, usize) -> c_int;
    /// Undoes `gdr_map`.
    fn gdr_unmap(gdr_t, gdr_mh_t, *mut c_void, usize) -> c_int;
    /// Copies from host memory, the third argument, into a mapping, and fences.
    fn gdr_copy_to_mapping(gdr_mh_t, *mut c_void, *const c_void, usize) -> c_int;
    /// Copies from a mapping, the third argument, into host memory.
    fn gdr_copy_from_mapping(gdr_mh_t, *mut c_void, *const c_void, usize) -> c_int;
    /// The library's major and minor version.
    fn gdr_runtime_get_version(*mut c_int, *mut c_int);
}
