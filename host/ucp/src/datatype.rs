//! Datatypes, as the runtime's buffers.

use std::sync::Arc;

use memlane::{Buffer, Error, ErrorKind, Packer};

use crate::request::Param;
use crate::status::{Result, Status, WideStatus, invalid, status, unsupported};
use crate::sys::*;

const BYTE: u64 = 1 << UCP_DATATYPE_SHIFT;
/// A client packs whole items, so it is offered this much more room than is needed.
const SLACK: usize = 256;

#[repr(align(8))]
#[derive(Clone, Copy)]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: usize,
}

/// One use of a generic datatype, from the client's start to its finish.
struct Conversion {
    ops: ucp_generic_dt_ops_t,
    state: usize,
    length: usize,
}

impl Drop for Conversion {
    fn drop(&mut self) {
        // SAFETY: it is the state's last use.
        self.ops
            .finish
            .inspect(|finish| unsafe { finish(self.state) });
    }
}

/// A part of a conversion, from `base` on.
struct Part {
    whole: Arc<Conversion>,
    base: usize,
    /// What the client has packed, from `window_start`. The runtime may cut an item in two and may
    /// ask again, while a client can do neither well. For the same reason, what arrives is gathered
    /// here until it has the `expected` length: only the sender knew where its items end.
    window: Vec<u8>,
    window_start: usize,
    expected: usize,
}

fn failure(what: &str) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("a generic datatype {what}"),
    )
}

impl Packer for Part {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) -> memlane::Result<()> {
        let pack = (self.whole.ops.pack).ok_or_else(|| failure("cannot pack"))?;
        let (start, mut slack) = (self.base + offset, SLACK);
        if start < self.window_start {
            (self.window_start, self.window) = (0, Vec::new());
        }
        loop {
            let stale = (start - self.window_start).min(self.window.len());
            self.window.drain(..stale);
            self.window_start += stale;
            let end = self.window_start + self.window.len();
            if end >= start + bytes.len() {
                bytes.copy_from_slice(&self.window[..bytes.len()]);
                return Ok(());
            }
            let left = self.whole.length - end;
            let room = left.min((bytes.len() - self.window.len()).saturating_add(slack));
            (self.window.try_reserve(room)).map_err(|_| failure("has no memory to pack into"))?;
            let place = self.window.spare_capacity_mut().as_mut_ptr().cast();
            // SAFETY: the state is live, and there is that much room.
            match unsafe { pack(self.whole.state, end, place, room) } {
                0 if room < left => slack = slack.saturating_mul(4),
                // SAFETY: the client has filled them.
                count if (1..=room).contains(&count) => unsafe {
                    self.window.set_len(self.window.len() + count)
                },
                _ => return Err(failure("packed more or less than its size")),
            }
        }
    }

    fn expect(&mut self, length: usize) -> memlane::Result<()> {
        self.expected = length;
        Ok(())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> memlane::Result<()> {
        let mut bytes = bytes;
        let unpack = (self.whole.ops.unpack).ok_or_else(|| failure("cannot unpack"))?;
        if bytes.len() < self.expected {
            let room = self.window.try_reserve_exact(self.expected - offset);
            room.map_err(|_| {
                Error::new(
                    ErrorKind::NoMemory,
                    "no memory to gather a generic datatype's bytes in",
                )
            })?;
            self.window.extend_from_slice(bytes);
            if self.window.len() < self.expected {
                return Ok(());
            }
            bytes = &self.window;
        }
        // SAFETY: the state is live, and the bytes outlast the call.
        match unsafe { unpack(self.whole.state, self.base, bytes.as_ptr(), bytes.len()) } {
            Status::OK => Ok(()),
            Status(UCS_ERR_MESSAGE_TRUNCATED) => Err(Error::new(ErrorKind::Truncated, "")),
            Status(code) => Err(failure(&format!("failed to unpack, with status {code}"))),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Out,
    In,
}

/// The memory of one operation, which can be used part by part.
pub struct Data {
    shape: Shape,
    pub length: usize,
    /// The size of an item.
    pub unit: usize,
}

enum Shape {
    Pieces(Vec<ucp_dt_iov_t>),
    Generic(Arc<Conversion>),
}

fn too_long() -> Status {
    invalid("the buffer is longer than the address space")
}

impl Data {
    /// # Safety
    /// They are the arguments of a client's call.
    pub unsafe fn new(
        datatype: Option<u64>,
        buffer: *const u8,
        count: usize,
        way: Way,
    ) -> Result<Self> {
        let (datatype, mut unit) = (datatype.unwrap_or(BYTE), 1);
        let pieces = match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => {
                unit = (datatype >> UCP_DATATYPE_SHIFT) as usize;
                let length = unit.checked_mul(count).ok_or_else(too_long)?;
                vec![ucp_dt_iov_t { buffer, length }]
            }
            // SAFETY: the caller's promise.
            UCP_DATATYPE_IOV => unsafe { items(buffer.cast(), count) }?.to_vec(),
            // SAFETY: the caller's promise.
            UCP_DATATYPE_GENERIC => return unsafe { Self::generic(datatype, buffer, count, way) },
            _ => return Err(unsupported("this class of datatype in this call")),
        };
        let length = (pieces.iter()).try_fold(0usize, |sum, piece| sum.checked_add(piece.length));
        Ok(Self {
            length: length.ok_or_else(too_long)?,
            shape: Shape::Pieces(pieces),
            unit: unit.max(1),
        })
    }

    /// # Safety
    /// As for `new`.
    unsafe fn generic(datatype: u64, buffer: *const u8, count: usize, way: Way) -> Result<Self> {
        // SAFETY: the client has not destroyed it, and its callbacks take what it passed with it.
        unsafe {
            let Generic { ops, context } = *((datatype & !UCP_DATATYPE_CLASS_MASK) as *const _);
            let start = if way == Way::Out {
                ops.start_pack
            } else {
                ops.start_unpack
            };
            let (start, size) =
                (start.zip(ops.packed_size)).ok_or_else(|| failure("lacks a callback"))?;
            let state = start(context, buffer, count);
            let length = size(state);
            Ok(Self {
                shape: Shape::Generic(Arc::new(Conversion { ops, state, length })),
                length,
                unit: 1,
            })
        }
    }

    pub fn part(&self, mut offset: usize, length: usize) -> memlane::Result<Buffer> {
        match &self.shape {
            Shape::Pieces(pieces) => {
                let mut left = length;
                Buffer::iovec(pieces.iter().map(|piece| {
                    let skipped = offset.min(piece.length);
                    let taken = left.min(piece.length - skipped);
                    (offset, left) = (offset - skipped, left - taken);
                    (piece.buffer.wrapping_add(skipped), taken)
                }))
            }
            Shape::Generic(whole) => {
                let part = Part {
                    whole: whole.clone(),
                    base: offset,
                    window: Vec::new(),
                    window_start: 0,
                    expected: 0,
                };
                Buffer::packed(length, part)
            }
        }
    }
}

impl Param {
    /// The buffer's length, if it is contiguous, nothing else is said of it, and the call may wait.
    #[inline(always)]
    pub fn plain_length(self, count: usize) -> Option<usize> {
        const UNUSUAL: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE
            | UCP_OP_ATTR_FIELD_MEMH
            | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        if !self.has(UNUSUAL | UCP_OP_ATTR_FIELD_DATATYPE) {
            return Some(count);
        }
        let is_plain =
            |it: &u64| it & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG && !self.has(UNUSUAL);
        count.checked_mul((self.datatype().filter(is_plain)? >> UCP_DATATYPE_SHIFT) as usize)
    }

    /// # Safety
    /// They are the arguments of a client's call.
    #[inline(always)]
    pub unsafe fn buffer(
        self,
        address: *const u8,
        count: usize,
        way: Way,
    ) -> Result<Buffer, WideStatus> {
        const DESCRIBED: u32 =
            UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH;
        if !self.has(DESCRIBED) {
            return Ok(Buffer::new(address, count));
        }
        let datatype = self.datatype().unwrap_or(BYTE);
        if datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG {
            // SAFETY: the caller's promise.
            return unsafe { self.shaped_buffer(address, count, way) };
        }
        let length = count.checked_mul((datatype >> UCP_DATATYPE_SHIFT) as usize);
        let buffer = Buffer::new(address, length.ok_or_else(too_long)?);
        // SAFETY: the caller's promise.
        let memory = self.memh().and_then(|memory| unsafe { memory.as_ref() });
        Ok(match memory.and_then(|memory| memory.hint()) {
            Some(handle) => buffer.with_handle(handle),
            None if self.memory_type() == Some(UCS_MEMORY_TYPE_HOST) => buffer.in_host_memory(),
            None => buffer,
        })
    }

    /// # Safety
    /// As for `buffer`.
    #[inline(never)]
    unsafe fn shaped_buffer(
        self,
        address: *const u8,
        count: usize,
        way: Way,
    ) -> Result<Buffer, WideStatus> {
        // SAFETY: the caller's promise.
        let data = unsafe { Data::new(self.datatype(), address, count, way) }?;
        Ok(data.part(0, data.length).map_err(Status::from)?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: usize,
    datatype: Out<u64>,
) -> Status {
    status(|| {
        let generic = Box::into_raw(Box::new(Generic { ops: *ops, context }));
        datatype.write(generic as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: it came from `ucp_dt_create_generic`, and operations have their own copies.
        drop(unsafe { Box::from_raw((datatype & !UCP_DATATYPE_CLASS_MASK) as *mut Generic) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attr: Masked<ucp_datatype_attr_t>) -> Status {
    status(|| {
        let buffer = field!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or_default();
        let count = field!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        // SAFETY: they are the client's.
        let size = || unsafe { Data::new(Some(datatype), buffer, count, Way::Out) };
        answer!(
            attr.packed_size,
            UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE,
            size()?.length
        );
        Ok(())
    })
}
