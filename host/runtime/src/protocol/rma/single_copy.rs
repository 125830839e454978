//! Puts and gets on a peer's ordinary memory on this node, which need nothing of the peer. Those that
//! follow one another are copied together, at the next progress, fence or flush.
//!
//! The peer's hazard slots keep its deregistration from completing during a copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memlane_plugin_api::abi::IoVec;

use super::{OneSided, RemoteKey, Rma, TransferId};
use crate::clock::coarse_now;
use crate::log::log;
use crate::memory::buffer::Buffer;
use crate::memory::handles::{RegionId, stale_key};
use crate::memory::mappable::HazardSlot;
use crate::plugin::sharing::SharingPlugin;
use crate::protocol::core::{Core, Endpoint, Fallback, Gated, RequestId, Waiter};
use crate::wire::key::Share;
use crate::{Error, ErrorKind, Result};

/// A batch ends at so many operations or bytes, past which a system call costs next to nothing.
const MOST_OPERATIONS: usize = 256;
const MOST_BYTES: usize = 4 << 20;

/// One worker's way into one registered range of a peer's process.
pub(super) struct PeerProcess {
    plugin: Arc<SharingPlugin>,
    handle: Vec<u8>,
    slot: Arc<HazardSlot>,
    /// See `HazardSlot::owners_mark`.
    mark: (u64, u64),
    /// When the mark was last seen. Only the key's worker uses it.
    seen_ns: AtomicU64,
}

fn range(base: u64, length: usize) -> IoVec {
    let base = base as *const u8;
    IoVec { base, length }
}

impl PeerProcess {
    /// `None` where the kernel or the settings forbid single copies.
    pub fn open(core: &mut Core, peer: Endpoint, hazards: &Share) -> Option<Self> {
        let mut plugins = core.devices.sharings.iter();
        let plugin =
            plugins.find(|it| it.copies_between_processes() && it.lane() == hazards.lane)?;
        let import = core.imports.get(peer.to_raw(), hazards, plugin, None);
        let slot = import.and_then(|it| core.imports.hazard_slot(peer.to_raw(), hazards, &it));
        let opened = slot.and_then(|slot| {
            let process = Self {
                plugin: plugin.clone(),
                handle: hazards.handle.clone(),
                mark: slot.owners_mark(hazards.base)?,
                seen_ns: AtomicU64::new(0),
                slot,
            };
            let check = process.check_identity();
            let check = check.inspect_err(|why| log!(INFO, "puts and gets go as frames: {why}"));
            check.ok().map(|()| process)
        });
        if opened.is_none() {
            core.counts.fall_back(Fallback::Import);
        }
        opened
    }

    /// A process's number passes to another when it ends, but not within one tick of the clock.
    fn check_identity(&self) -> Result<()> {
        let now = coarse_now().as_nanos() as u64;
        if self.seen_ns.load(Relaxed) == now {
            return Ok(());
        }
        let mut found = 0u64;
        let [local, remote] = [&raw mut found as u64, self.mark.0].map(|at| [range(at, 8)]);
        // SAFETY: it reads into `found`.
        match unsafe { (self.plugin).copy_process(&self.handle, [&local, &remote], false) } {
            Ok(()) if found == self.mark.1 => {
                self.seen_ns.store(now, Relaxed);
                Ok(())
            }
            Err(error) if error.kind() != ErrorKind::Access => Err(error),
            _ => Err(Error::new(
                ErrorKind::PeerFailed,
                "the process that registered the memory has ended",
            )),
        }
    }

    /// # Safety
    /// The local ranges are valid, and the remote ones lie in the registered range.
    unsafe fn copy(&self, ranges: [&[IoVec]; 2], is_put: bool) -> Result<()> {
        let _hazard = self.slot.protect().ok_or_else(stale_key)?;
        self.check_identity()?;
        // SAFETY: the caller's promise, and the hazard keeps the range registered.
        unsafe { self.plugin.copy_process(&self.handle, ranges, is_put) }
    }
}

impl RemoteKey {
    /// Whether a put or get of the buffer is a single copy.
    pub(super) fn copies(&self, buffer: &Buffer) -> bool {
        self.process.is_some() && buffer.is_plain()
    }
}

/// Operations in one direction on one key. Whoever queued one keeps its buffer valid until it ends.
#[derive(Default)]
pub(super) struct Batch {
    /// The peer, and whether they are puts. `None` while there are none.
    target: Option<(Arc<PeerProcess>, bool)>,
    local: Vec<IoVec>,
    remote: Vec<IoVec>,
    transfers: Vec<(TransferId, Option<RegionId>)>,
    bytes: usize,
    is_gated: bool,
}

// SAFETY: the ranges stand for buffers, which go with their worker from thread to thread.
unsafe impl Send for Batch {}
// SAFETY: a shared reference gives no way to them.
unsafe impl Sync for Batch {}

impl OneSided<'_> {
    /// The key `copies` the buffer, and has admitted the range.
    pub(super) fn add_to_batch(
        &mut self,
        (key, address): (&RemoteKey, u64),
        buffer: Buffer,
        request: RequestId,
        is_put: bool,
    ) {
        let process = key.process.as_ref().expect("the key copies");
        let batch = &self.rma.batch;
        let joins = |(known, way): &(_, bool)| Arc::ptr_eq(known, process) && *way == is_put;
        let is_full = batch.transfers.len() >= MOST_OPERATIONS || batch.bytes >= MOST_BYTES;
        if is_full || !batch.target.as_ref().is_some_and(joins) {
            self.rma.copy_batch(self.core);
            self.rma.batch.target = Some((process.clone(), is_put));
        }
        let transfer = self.start_transfer(key.endpoint.0, Some(request), is_put);
        let batch = &mut self.rma.batch;
        batch.local.push(range(buffer.address, buffer.length));
        batch.remote.push(range(address, buffer.length));
        (batch.transfers).push((transfer, self.core.regions.acquire(&buffer)));
        batch.bytes += buffer.length;
        if !std::mem::replace(&mut batch.is_gated, true) {
            self.core.tasks.gate(Gated::Batch);
        }
    }
}

impl Rma {
    pub fn has_batch(&self) -> bool {
        self.batch.target.is_some()
    }

    /// For progress. It is always through.
    pub fn poll_batch(&mut self, core: &mut Core) -> bool {
        self.batch.is_gated = false;
        self.copy_batch(core);
        true
    }

    pub(super) fn copy_batch(&mut self, core: &mut Core) {
        let batch = &mut self.batch;
        let Some((process, is_put)) = batch.target.take() else {
            return;
        };
        let (local, remote) = (&batch.local, &batch.remote);
        // SAFETY: the operations have not ended, and the key has admitted their ranges.
        let copy = |part: std::ops::Range<usize>| unsafe {
            process.copy([&local[part.clone()], &remote[part]], is_put)
        };
        let are_all_done = copy(0..local.len()).is_ok();
        let mut bytes = 0;
        for (index, (transfer, region)) in batch.transfers.drain(..).enumerate() {
            // One bad range must not fail the others.
            let result = match are_all_done {
                true => Ok(()),
                false => copy(index..index + 1),
            };
            if result.is_ok() {
                core.counts.single_copy.add(local[index].length);
                bytes += local[index].length;
            }
            core.release_region(region);
            core.notify(Waiter::Transfer(transfer), result);
        }
        core.counts.batches.add(1);
        core.counts.add_to_named_lane(process.plugin.lane(), bytes);
        batch.local.clear();
        batch.remote.clear();
        batch.bytes = 0;
    }
}
