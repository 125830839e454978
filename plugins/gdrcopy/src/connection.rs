//! The connection to gdrcopy, and the windows that it opens onto device memory.
//! Both undo themselves when dropped.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, ptr};

use gdrcopy_sys::{GDR_ATTR_USING_DMA_BUF_MMAP, GPU_PAGE_SIZE, Gdrapi, gdr_mh_t, gdr_t};
use memlane_plugin_api::{Error, Result, Status};

pub struct Connection {
    api: Gdrapi,
    /// The library keeps a list of pins without a lock of its own.
    handle: Mutex<gdr_t>,
    /// It works without its kernel module.
    uses_dma_buf: bool,
}

// SAFETY: the handle works on any thread, one at a time, which the mutex ensures.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

fn check(function: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let cause = io::Error::from_raw_os_error(code);
    Err(Error::new(
        Status::DEVICE,
        format!("{function} failed: {cause}"),
    ))
}

impl Connection {
    pub fn open() -> Result<Self> {
        let absent = |cause: String| Error::new(Status::NOT_FOUND, cause);
        let api = Gdrapi::load().map_err(|error| absent(error.to_string()))?;
        // SAFETY: it takes no arguments.
        let handle = unsafe { (api.gdr_open)() };
        if handle.is_null() {
            return Err(absent(
                "cannot open /dev/gdrdrv; load the kernel module gdrdrv, or use gdrcopy 2.6 with CUDA 13.3 or later".into(),
            ));
        }
        let mut uses_dma_buf = 0;
        if let Some(get) = api.gdr_get_attribute {
            // SAFETY: the handle is open, and the output is a local. An older library leaves it zero.
            unsafe { get(handle, GDR_ATTR_USING_DMA_BUF_MMAP, &mut uses_dma_buf) };
        }
        Ok(Self {
            api,
            handle: Mutex::new(handle),
            uses_dma_buf: uses_dma_buf != 0,
        })
    }

    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { (self.api.gdr_runtime_get_version)(&mut major, &mut minor) };
        let way = if self.uses_dma_buf {
            ", by dma-buf"
        } else {
            ""
        };
        format!("gdrcopy {major}.{minor}{way}")
    }

    fn with<T>(&self, call: impl FnOnce(&Gdrapi, gdr_t) -> T) -> T {
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        call(&self.api, *handle)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and each window holds the connection, so none is left.
        self.with(|api, handle| unsafe { (api.gdr_close)(handle) });
    }
}

/// Whole pages, pinned and mapped for the CPU.
pub struct Window {
    connection: Arc<Connection>,
    pin: gdr_mh_t,
    mapping: *mut c_void,
    /// The device address of the mapping's first byte.
    start: u64,
    length: u64,
}

impl Window {
    /// Opens a window that covers a range of device memory in the current context.
    pub fn open(connection: &Arc<Connection>, base: u64, length: u64) -> Result<Self> {
        // A dma-buf has the host's pages, and must not reach as far beyond its allocation.
        let page = match connection.uses_dma_buf {
            true => rustix::param::page_size() as u64,
            false => GPU_PAGE_SIZE,
        };
        let start = base - base % page;
        let length = (base + length - start).next_multiple_of(page);
        let (mut pin, mut mapping, size) = (gdr_mh_t::default(), ptr::null_mut(), length as usize);
        // SAFETY: the outputs are locals, and the pin is used only after it was made.
        connection.with(|api, handle| unsafe {
            let pinned = (api.gdr_pin_buffer)(handle, start, size, 0, 0, &mut pin);
            check("gdr_pin_buffer", pinned)?;
            check("gdr_map", (api.gdr_map)(handle, pin, &mut mapping, size))
                .inspect_err(|_| _ = (api.gdr_unpin_buffer)(handle, pin))
        })?;
        Ok(Self {
            connection: connection.clone(),
            pin,
            mapping,
            start,
            length,
        })
    }

    /// Where the CPU sees `length` bytes at a device address.
    fn locate(&self, address: u64, length: u64) -> Result<*mut c_void> {
        let offset = address.wrapping_sub(self.start);
        if offset > self.length || length > self.length - offset {
            return Err(Error::new(
                Status::INVALID,
                "the copy lies outside its attachment",
            ));
        }
        Ok(self.mapping.wrapping_byte_add(offset as usize))
    }

    /// # Safety
    /// `from` has `length` readable bytes, and the device memory has not been freed.
    pub unsafe fn write(&self, to: u64, from: *const c_void, length: u64) -> Result<()> {
        let (copy, to) = (
            self.connection.api.gdr_copy_to_mapping,
            self.locate(to, length)?,
        );
        // SAFETY: the caller's promise, and `to` lies in the mapping.
        let code = unsafe { copy(self.pin, to, from, length as usize) };
        check("gdr_copy_to_mapping", code)
    }

    /// # Safety
    /// `to` has `length` writable bytes, and the device memory has not been freed.
    pub unsafe fn read(&self, to: *mut c_void, from: u64, length: u64) -> Result<()> {
        let (copy, from) = (
            self.connection.api.gdr_copy_from_mapping,
            self.locate(from, length)?,
        );
        // SAFETY: the caller's promise, and `from` lies in the mapping.
        let code = unsafe { copy(self.pin, to, from, length as usize) };
        check("gdr_copy_from_mapping", code)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: `open` made both. They stay valid after the memory is freed.
        self.connection.with(|api, handle| unsafe {
            (api.gdr_unmap)(handle, self.pin, self.mapping, self.length as usize);
            (api.gdr_unpin_buffer)(handle, self.pin);
        });
    }
}
