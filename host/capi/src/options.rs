//! What an operation may have besides a pointer and a length.

use std::ffi::c_void;

use memlane::{Buffer, Result, SendOptions};

use crate::argument::{array, growable, input, known_flags};
use crate::memory::{mem_of, memlane_mem_t};
use crate::packer::packed;
use crate::status::invalid;

/// Operation flag: the CPU can use the buffer, so no driver need be asked about it.
pub const MEMLANE_OP_HOST_MEMORY: u64 = 1;
/// Operation flag: `buffer` is an array of `length` memlane_iovec_t, which is copied at once.
pub const MEMLANE_OP_IOVEC: u64 = 2;
/// Operation flag: the buffer is `count` items of `length` bytes, whose starts are `stride` apart.
pub const MEMLANE_OP_STRIDED: u64 = 4;
/// Operation flag: wait for the work that is now in `stream`. The stream never waits in turn.
pub const MEMLANE_OP_AFTER_STREAM: u64 = 8;
/// Flag of tagged sends: complete only after a receive has matched.
pub const MEMLANE_OP_SYNCHRONOUS: u64 = 16;
/// Flag of tagged sends: carry `immediate` to the receiver's completion.
pub const MEMLANE_OP_IMMEDIATE: u64 = 32;
/// Operation flag: `buffer` is a memlane_packer_t, which is copied at once, for `length` packed bytes.
pub const MEMLANE_OP_PACKED: u64 = 64;

/// The flags that give a buffer's shape.
const SHAPE_FLAGS: u64 = MEMLANE_OP_IOVEC | MEMLANE_OP_STRIDED | MEMLANE_OP_PACKED;
/// The flags that describe a buffer.
pub(crate) const BUFFER_FLAGS: u64 = MEMLANE_OP_HOST_MEMORY | SHAPE_FLAGS | MEMLANE_OP_AFTER_STREAM;

/// One piece of a buffer, laid out like struct iovec. Pieces may be of different kinds of memory.
#[repr(C)]
pub struct memlane_iovec_t {
    pub address: *mut c_void,
    pub length: usize,
}

/// The options of one operation. The two sides of a message may differ in shape and in kind of
/// memory. A field that needs a flag is refused without it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct memlane_options_t {
    pub size: u64,
    /// MEMLANE_OP_* flags.
    pub flags: u64,
    /// A memory handle that holds the buffer, so that no driver need be asked. It is checked.
    pub mem: memlane_mem_t,
    /// For tagged messages: a space of tags that nothing on another channel matches, not even a
    /// wildcard. Those from 0xff00 up are Memlane's own.
    pub channel: u64,
    /// For MEMLANE_OP_IMMEDIATE.
    pub immediate: u64,
    /// For MEMLANE_OP_AFTER_STREAM: a CUstream or hipStream_t; null is the default stream.
    pub stream: *mut c_void,
    /// For MEMLANE_OP_STRIDED.
    pub count: usize,
    /// For MEMLANE_OP_STRIDED, in bytes.
    pub stride: usize,
}
growable!(memlane_options_t);

impl memlane_options_t {
    /// # Safety
    /// As for [`input`].
    #[inline(always)]
    pub unsafe fn read(options: *const Self, flags: u64) -> Result<Self> {
        // SAFETY: the caller's promise.
        let options = unsafe { input(options, "options") }?;
        known_flags(options.flags, flags)?;
        let lacks = |flag| options.flags & flag == 0;
        if options.immediate != 0 && lacks(MEMLANE_OP_IMMEDIATE) {
            return Err(invalid("`options->immediate` needs MEMLANE_OP_IMMEDIATE"));
        }
        if !options.stream.is_null() && lacks(MEMLANE_OP_AFTER_STREAM) {
            return Err(invalid("`options->stream` needs MEMLANE_OP_AFTER_STREAM"));
        }
        if options.count | options.stride != 0 && lacks(MEMLANE_OP_STRIDED) {
            return Err(invalid(
                "`options->count` and `options->stride` need MEMLANE_OP_STRIDED",
            ));
        }
        Ok(options)
    }

    #[inline(always)]
    pub fn channel(&self) -> Result<u16> {
        u16::try_from(self.channel).map_err(|_| invalid("`options->channel` is over 65535"))
    }

    #[inline(always)]
    pub fn for_send(&self) -> Result<SendOptions> {
        let mut options = SendOptions::new().channel(self.channel()?);
        if self.flags & MEMLANE_OP_SYNCHRONOUS != 0 {
            options = options.synchronous();
        }
        if self.flags & MEMLANE_OP_IMMEDIATE != 0 {
            options = options.immediate(self.immediate);
        }
        Ok(options)
    }

    /// # Safety
    /// With `MEMLANE_OP_IOVEC`, `address` points to `length` pieces, and with `MEMLANE_OP_PACKED` to a
    /// packer.
    #[inline(always)]
    pub unsafe fn buffer(&self, address: *const c_void, length: usize) -> Result<Buffer> {
        let mut buffer = match self.flags & SHAPE_FLAGS {
            0 => Buffer::new(address.cast(), length),
            MEMLANE_OP_STRIDED => Buffer::strided(address.cast(), length, self.stride, self.count)?,
            // SAFETY: the caller's promise.
            MEMLANE_OP_IOVEC => unsafe { pieces(address, length) }?,
            // SAFETY: the caller's promise.
            MEMLANE_OP_PACKED => unsafe { packed(address, length) }?,
            _ => {
                return Err(invalid(
                    "a buffer can be only one of MEMLANE_OP_IOVEC, MEMLANE_OP_STRIDED and MEMLANE_OP_PACKED",
                ));
            }
        };
        if self.mem != 0 {
            buffer = buffer.with_handle(mem_of(self.mem)?);
        } else if self.flags & MEMLANE_OP_HOST_MEMORY != 0 {
            buffer = buffer.in_host_memory();
        }
        if self.flags & MEMLANE_OP_AFTER_STREAM != 0 {
            buffer = buffer.after_stream(self.stream);
        }
        Ok(buffer)
    }
}

/// # Safety
/// `list` points to `count` pieces.
#[inline(never)]
unsafe fn pieces(list: *const c_void, count: usize) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    let pieces = unsafe { array::<memlane_iovec_t>(list, count, "buffer") }?.iter();
    Buffer::iovec(pieces.map(|piece| (piece.address.cast_const().cast(), piece.length)))
}

/// The buffer of an operation that has no tag.
///
/// # Safety
/// As for [`memlane_options_t::read`] and [`memlane_options_t::buffer`].
#[inline(always)]
pub unsafe fn buffer_of(
    address: *const c_void,
    length: usize,
    options: *const memlane_options_t,
) -> Result<Buffer> {
    if options.is_null() {
        return Ok(Buffer::new(address.cast(), length));
    }
    // SAFETY: the caller's promise.
    unsafe { memlane_options_t::read(options, BUFFER_FLAGS)?.buffer(address, length) }
}
