//! Buffers that the application's callbacks pack and unpack.

use std::ffi::c_void;

use memlane::{Buffer, Packer, Result};

use crate::argument::{growable, input, null};
use crate::status::{MEMLANE_OK, invalid, memlane_status_t};

/// Fills all `length` bytes with those of the message from `offset`. Ranges come in rising order, but
/// may start anywhere, and one that the lane had no room for is asked for again.
pub type memlane_pack_t = Option<
    unsafe extern "C" fn(
        argument: *mut c_void,
        offset: usize,
        bytes: *mut c_void,
        length: usize,
    ) -> memlane_status_t,
>;

/// Takes `length` bytes of the message from `offset`. Each range comes once, in rising order.
pub type memlane_unpack_t = Option<
    unsafe extern "C" fn(
        argument: *mut c_void,
        offset: usize,
        bytes: *const c_void,
        length: usize,
    ) -> memlane_status_t,
>;

/// For MEMLANE_OP_PACKED. A send or put needs `pack`, and a receive or get `unpack`. They run inside any
/// call on the worker until the operation completes, and must not call Memlane. Any status but
/// MEMLANE_OK fails the operation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_packer_t {
    pub size: u64,
    pub pack: memlane_pack_t,
    pub unpack: memlane_unpack_t,
    pub argument: *mut c_void,
}
growable!(memlane_packer_t);

// SAFETY: the application knows on which threads its worker runs.
unsafe impl Send for memlane_packer_t {}

fn check(name: &str, status: memlane_status_t) -> Result<()> {
    match status {
        MEMLANE_OK => Ok(()),
        _ => Err(invalid(format!("the buffer's `{name}` returned {status}"))),
    }
}

impl Packer for memlane_packer_t {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let pack = self.pack.ok_or_else(|| null("buffer->pack"))?;
        // SAFETY: the application's own function and argument.
        check("pack", unsafe {
            pack(
                self.argument,
                offset,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
            )
        })
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let unpack = self.unpack.ok_or_else(|| null("buffer->unpack"))?;
        // SAFETY: the application's own function and argument.
        check("unpack", unsafe {
            unpack(self.argument, offset, bytes.as_ptr().cast(), bytes.len())
        })
    }
}

/// # Safety
/// `packer` is null, or follows the header's rules for structs.
#[inline(never)]
pub unsafe fn packed(packer: *const c_void, length: usize) -> Result<Buffer> {
    if packer.is_null() {
        return Err(null("buffer"));
    }
    // SAFETY: the caller's promise.
    Buffer::packed(length, unsafe {
        input(packer.cast::<memlane_packer_t>(), "buffer")
    }?)
}
