//! The application's memory: as Memlane buffers, and copied where a call must be done with it.

use std::ffi::c_char;

use libc::iovec;
use memlane::{Buffer, Filter, SendOptions};

use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint};
use crate::error::{Code, Result, require};
use crate::info::IOV_LIMIT;
use crate::sys::*;

/// The local memory of a transfer, and the descriptor of its region or zero.
#[derive(Clone, Copy)]
pub enum Memory<'a> {
    One(*const u8, usize, usize),
    Pieces(&'a [iovec]),
}

impl<'a> Memory<'a> {
    /// # Safety
    /// There are `count` pieces, and as many descriptors unless that pointer is null.
    #[inline]
    pub unsafe fn of(
        pieces: *const iovec,
        descriptors: *const usize,
        count: usize,
    ) -> Result<Self> {
        require(count <= IOV_LIMIT, FI_EINVAL)?;
        // SAFETY: the caller's promise.
        Ok(match unsafe { items(pieces, count) }? {
            [] => Self::One(std::ptr::null(), 0, 0),
            [piece] => {
                // SAFETY: the caller's promise.
                let descriptor = unsafe { descriptors.as_ref() }.copied().unwrap_or(0);
                Self::One(piece.iov_base.cast(), piece.iov_len, descriptor)
            }
            pieces => Self::Pieces(pieces),
        })
    }

    /// Its first byte.
    #[inline]
    pub fn address(self) -> usize {
        match self {
            Self::One(address, ..) => address as usize,
            Self::Pieces(pieces) => pieces.first().map_or(0, |piece| piece.iov_base as usize),
        }
    }
}

fn extent(piece: &iovec) -> (*const u8, usize) {
    (piece.iov_base.cast_const().cast(), piece.iov_len)
}

impl Endpoint {
    #[inline(always)]
    pub fn buffer(&mut self, resources: &Resources, memory: Memory<'_>) -> Result<Buffer> {
        Ok(match memory {
            Memory::One(address, length, 0) => Buffer::new(address, length),
            Memory::One(address, length, descriptor) => {
                let buffer = Buffer::new(address, length);
                match self.handle_around(resources, descriptor, address as usize, length)? {
                    Some(handle) => buffer.with_handle(handle),
                    None => buffer,
                }
            }
            Memory::Pieces(pieces) => Buffer::iovec(pieces.iter().map(extent))?,
        })
    }

    /// A copy in host memory, of at most `limit` bytes of any kind.
    ///
    /// # Safety
    /// The memory is valid.
    pub unsafe fn gather(&mut self, memory: Memory<'_>, limit: usize) -> Result<Vec<u8>> {
        let mut copy = Vec::new();
        let mut append = |(address, length): (*const u8, usize)| {
            require(length <= limit - copy.len(), FI_EMSGSIZE)?;
            let start = copy.len();
            copy.resize(start + length, 0);
            // SAFETY: the caller's promise, and the copy has room.
            unsafe { self.copy(address, copy[start..].as_mut_ptr(), length) }.map_err(Code::from)
        };
        match memory {
            Memory::One(address, length, _) => append((address, length))?,
            Memory::Pieces(pieces) => pieces.iter().map(extent).try_for_each(append)?,
        }
        Ok(copy)
    }

    /// Copies now. The CPU may not touch device memory, so that goes as a message to this worker.
    ///
    /// # Safety
    /// Both ranges are valid, and do not overlap.
    pub unsafe fn copy(
        &mut self,
        source: *const u8,
        target: *mut u8,
        length: usize,
    ) -> memlane::Result<()> {
        let worker = &mut self.worker;
        let is_host = |address: *const u8| -> memlane::Result<bool> {
            // The runtime words the refusal of a null pointer.
            Ok(!address.is_null()
                && (!worker.context().detects_device_memory()
                    || worker
                        .context()
                        .query_memory(address, length)?
                        .host_accessible))
        };
        if length == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise. Both requests have ended when this returns.
        unsafe {
            if is_host(source)? && is_host(target)? {
                std::ptr::copy_nonoverlapping(source, target, length);
                return Ok(());
            }
            let (myself, channel) = (
                worker.connect(&worker.address().clone())?,
                Channel::Copies as u16,
            );
            let filter = Filter::ANY.channel(channel).source(myself);
            let receive = worker.post_receive(filter, Buffer::new(target, length))?;
            let options = SendOptions::new().channel(channel);
            let sent = (worker.post_send(myself, 0, Buffer::new(source, length), options))
                .and_then(|send| worker.wait(send));
            if sent.is_err() {
                let _ = worker.cancel(receive);
            }
            sent.and(worker.wait(receive)).map(drop)
        }
    }
}

/// Copies as much as fits in `*length` bytes, and leaves the whole length there.
///
/// # Safety
/// `room` is null, or has `*length` bytes.
pub unsafe fn give_bytes(bytes: &[u8], room: *mut u8, length: &mut usize) {
    if !room.is_null() {
        // SAFETY: the caller's promise.
        unsafe { room.copy_from(bytes.as_ptr(), bytes.len().min(*length)) };
    }
    *length = bytes.len();
}

/// Copies as much as fits before a final zero. Returns how many bytes it wrote.
///
/// # Safety
/// `room` is null, or has `length` bytes.
pub unsafe fn give_text(text: &str, room: *mut c_char, length: usize) -> usize {
    if room.is_null() || length == 0 {
        return 0;
    }
    let kept = text.len().min(length - 1);
    // SAFETY: the caller's promise.
    unsafe {
        room.copy_from(text.as_ptr().cast(), kept);
        room.add(kept).write(0);
    }
    kept + 1
}
