//! Reads and writes of a peer's memory.
//!
//! A write completes when its bytes are there, which a flush tells. One flush, at the next
//! progress, serves all the writes to a peer since the last.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use libc::iovec;
use memlane::{Buffer, Endpoint as Peer, Request, Worker};

use crate::buffer::Memory;
use crate::domain::Resources;
use crate::endpoint::{Endpoint, transfers};
use crate::error::{Result, given, only, require};
use crate::info::TX_FLAGS;
use crate::operation::{Operation, Parts, Then};
use crate::region::remote_key;
use crate::sys::*;

/// The active message that follows a write with CQ data. Its header is the length and the data.
const WRITTEN: u16 = 0;

pub const OPS: &fi_ops_rma = table!(fi_ops_rma {
    read: read,
    readv: readv,
    readmsg: readmsg,
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    writedata: writedata,
    injectdata: injectdata,
});

pub struct Writes {
    /// The operations that no flush covers yet.
    pub unconfirmed: BTreeMap<Peer, Vec<usize>>,
    notices: Arc<Notices>,
}

/// The `WRITTEN` messages that have come. They bypass the worker's queue, which may refuse them.
#[derive(Default)]
struct Notices {
    /// Spares each progress the mutex. The domain's lock orders it.
    has_any: AtomicBool,
    headers: Mutex<Vec<u128>>,
}

impl Notices {
    fn headers(&self) -> MutexGuard<'_, Vec<u128>> {
        self.headers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Writes {
    pub fn new(worker: &mut Worker) -> Self {
        let notices = Arc::<Notices>::default();
        let arrived = notices.clone();
        worker.set_active_handler(WRITTEN, move |_, message| {
            if let Ok(header) = message.header().try_into() {
                arrived.headers().push(u128::from_le_bytes(header));
                arrived.has_any.store(true, Relaxed);
            }
        });
        Self {
            unconfirmed: BTreeMap::new(),
            notices,
        }
    }

    pub fn has_notices(&self) -> bool {
        self.notices.has_any.load(Relaxed)
    }
}

/// Where in which peer's memory.
#[derive(Clone, Copy)]
pub struct Target {
    pub peer: u64,
    pub address: u64,
    pub key: u64,
}

impl Endpoint {
    /// # Safety
    /// The memory is valid until the read completes.
    unsafe fn read(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        target: Target,
        context: usize,
        flags: u64,
    ) -> Result<()> {
        let peer = self.target(resources, target.peer)?;
        let (key, buffer) = (
            remote_key(peer, target.key, FI_REMOTE_READ)?,
            self.buffer(resources, memory)?,
        );
        // SAFETY: the caller's promise.
        let request = unsafe { self.worker.post_get(&key, target.address, buffer) }?;
        let operation = Operation::new(context, FI_RMA | FI_READ | flags & FI_COMPLETION);
        self.follow(resources, request, operation);
        Ok(())
    }

    /// # Safety
    /// The memory is valid until the write completes, or with `FI_INJECT` during the call.
    unsafe fn write(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        target: Target,
        context: usize,
        (data, flags): (Option<u64>, u64),
    ) -> Result<()> {
        let peer = self.target(resources, target.peer)?;
        let key = remote_key(peer, target.key, FI_REMOTE_WRITE)?;
        self.admit_one_sided(resources, flags)?;
        // SAFETY: the caller's promise.
        let (buffer, mut parts) = unsafe { self.outgoing(resources, memory, flags) }?;
        (parts.left, parts.is_injected) = (2, flags & FI_INJECT != 0);
        parts.then = data.map_or(Then::Report, |data| Then::Notify(peer, buffer.len(), data));
        // SAFETY: the caller's promise, and the operation keeps a copy until it ends.
        let request = unsafe { self.worker.post_put(&key, target.address, buffer) }?;
        let index = self.begin(
            Operation::new(context, FI_RMA | FI_WRITE | flags & FI_COMPLETION),
            parts,
        );
        self.follow_part(resources, (index, 0), Ok(request));
        self.writes.unconfirmed.entry(peer).or_default().push(index);
        Ok(())
    }

    #[inline(never)]
    pub fn confirm_writes(&mut self, resources: &mut Resources) {
        while let Some((peer, writes)) = self.writes.unconfirmed.pop_first() {
            let parts = Parts {
                left: 1,
                then: Then::Confirm(writes),
                ..Parts::default()
            };
            let (index, flush) = (
                self.begin(Operation::new(0, 0), parts),
                self.worker.post_flush(peer),
            );
            self.follow_part(resources, (index, 0), flush);
        }
    }

    pub fn notify(&mut self, peer: Peer, length: usize, data: u64) -> memlane::Result<Request> {
        let header = ((length as u128) << 64 | u128::from(data)).to_le_bytes();
        // SAFETY: the buffer is empty.
        unsafe {
            self.worker
                .post_active(peer, WRITTEN, &header, Buffer::new(std::ptr::null(), 0))
        }
    }

    /// Returns how many there were.
    #[cold]
    pub fn report_notices(&mut self, resources: &mut Resources) -> usize {
        self.writes.notices.has_any.store(false, Relaxed);
        let notices = std::mem::take(&mut *self.writes.notices.headers());
        for &notice in &notices {
            let entry = fi_cq_tagged_entry {
                flags: FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                len: (notice >> 64) as usize,
                data: notice as u64,
                ..Default::default()
            };
            self.write_entry(resources, entry, None);
        }
        notices.len()
    }
}

/// The memory on both sides of a call, which must be equally long.
///
/// # Safety
/// The call's arrays are valid.
unsafe fn sides(call: &fi_msg_rma) -> Result<(Memory<'_>, Target)> {
    // SAFETY: the caller's promise.
    let (memory, local, remote) = unsafe {
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        require(call.rma_iov_count == 1, FI_EINVAL)?;
        (
            memory,
            items(call.msg_iov, call.iov_count)?,
            given(call.rma_iov)?,
        )
    };
    let length = local
        .iter()
        .try_fold(0, |sum: usize, piece| sum.checked_add(piece.iov_len));
    require(length == Some(remote.len), FI_EINVAL)?;
    Ok((
        memory,
        Target {
            peer: call.addr,
            address: remote.addr,
            key: remote.key,
        },
    ))
}

transfers! {
    |endpoint, resources|

    fn read(
        room: *mut u8, length: usize, region: usize, peer: u64, address: u64, key: u64, context: usize,
    ) {
        let (memory, flags) = (Memory::One(room, length, region), endpoint.default_flags());
        endpoint.read(resources, memory, Target { peer, address, key }, context, flags)
    }

    fn readv(
        pieces: *const iovec, regions: *const usize, count: usize, peer: u64, address: u64, key: u64,
        context: usize,
    ) {
        let (memory, flags) = (Memory::of(pieces, regions, count)?, endpoint.default_flags());
        endpoint.read(resources, memory, Target { peer, address, key }, context, flags)
    }

    fn readmsg(call: *const fi_msg_rma, flags: u64) {
        only(flags, TX_FLAGS & !FI_INJECT | FI_MORE)?;
        let call = given(call)?;
        let (memory, target) = sides(call)?;
        endpoint.read(resources, memory, target, call.context, flags | endpoint.tx.implied)
    }

    fn write(
        bytes: *const u8, length: usize, region: usize, peer: u64, address: u64, key: u64,
        context: usize,
    ) {
        let (memory, flags) = (Memory::One(bytes, length, region), endpoint.default_flags());
        endpoint.write(resources, memory, Target { peer, address, key }, context, (None, flags))
    }

    fn writedata(
        bytes: *const u8, length: usize, region: usize, data: u64, peer: u64, address: u64, key: u64,
        context: usize,
    ) {
        let (memory, flags) = (Memory::One(bytes, length, region), endpoint.default_flags());
        endpoint.write(resources, memory, Target { peer, address, key }, context, (Some(data), flags))
    }

    fn writev(
        pieces: *const iovec, regions: *const usize, count: usize, peer: u64, address: u64, key: u64,
        context: usize,
    ) {
        let (memory, flags) = (Memory::of(pieces, regions, count)?, endpoint.default_flags());
        endpoint.write(resources, memory, Target { peer, address, key }, context, (None, flags))
    }

    fn writemsg(call: *const fi_msg_rma, flags: u64) {
        let call = given(call)?;
        let (memory, target) = sides(call)?;
        endpoint.write(resources, memory, target, call.context, endpoint.explicit(call.data, flags)?)
    }

    fn inject(bytes: *const u8, length: usize, peer: u64, address: u64, key: u64) {
        let memory = Memory::One(bytes, length, 0);
        endpoint.write(resources, memory, Target { peer, address, key }, endpoint.context, (None, FI_INJECT))
    }

    fn injectdata(bytes: *const u8, length: usize, data: u64, peer: u64, address: u64, key: u64) {
        let memory = Memory::One(bytes, length, 0);
        endpoint.write(resources, memory, Target { peer, address, key }, endpoint.context, (Some(data), FI_INJECT))
    }
}
