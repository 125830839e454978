//! Atomics on device memory that no NIC carries out. They run one at a time, as a copy out and a copy
//! back, so they are atomic among the context's but not against kernels.

use super::Rma;
use super::atomic::apply_atomic;
use super::target::atomic_ended;
use crate::Result;
use crate::memory::buffer::Buffer;
use crate::memory::copies::Flow;
use crate::memory::handles::{AtomicTurn, RegionId};
use crate::memory::staging::Staged;
use crate::protocol::core::{Core, Gated, PeerId, Waiter};
use crate::wire::control::AtomicFrame;

/// It is a user of its region.
pub(super) struct DeviceAtomic {
    peer: PeerId,
    frame: AtomicFrame,
    buffer: Buffer,
    region: RegionId,
    turn: Option<AtomicTurn>,
    staged: Option<Staged>,
    /// Known once it is copied out.
    old: Option<u64>,
}

impl DeviceAtomic {
    fn take_turn(&mut self, core: &Core) -> bool {
        self.turn = (self.turn.take()).or_else(|| core.regions.get(self.region).try_begin_atomic());
        self.turn.is_some()
    }

    /// Its next copy, if it needs another.
    fn next_copy(&mut self, core: &mut Core) -> Result<Option<(Flow, u64)>> {
        let width = self.frame.width();
        match (&self.staged, self.buffer.device()) {
            (Some(staged), _) if self.old.is_none() => {
                let integer = staged.address as *mut u8;
                // SAFETY: a staging buffer is aligned host memory, and holds the integer now.
                let is_changed = unsafe {
                    let before = std::slice::from_raw_parts(integer, width).to_vec();
                    self.old = Some(apply_atomic(integer, &self.frame));
                    before != std::slice::from_raw_parts(integer, width)
                };
                // Copying the same value back could undo a kernel's store.
                Ok(is_changed.then_some((Flow::FromHost, staged.address)))
            }
            (None, Some(device)) => {
                let staged = self.staged.insert(core.copies.staging.take(device, width)?);
                Ok(Some((Flow::ToHost, staged.address)))
            }
            _ => Ok(None),
        }
    }
}

impl Rma {
    /// Lets the other workers go on, once this one's copies have stopped for good.
    pub fn end_atomic_turns(&mut self) {
        (self.device_atomics.iter_mut()).for_each(|atomic| atomic.turn = None);
    }

    pub(super) fn add_device_atomic(
        &mut self,
        core: &mut Core,
        (peer, frame): (PeerId, AtomicFrame),
        buffer: Buffer,
        region: RegionId,
    ) {
        self.device_atomics.push_back(DeviceAtomic {
            peer,
            frame,
            buffer,
            region,
            turn: None,
            staged: None,
            old: None,
        });
        if self.device_atomics.len() == 1 {
            self.device_atomic_stepped(core, Ok(()));
        }
    }

    /// Whether the oldest has got its turn.
    pub fn retry_device_atomic(&mut self, core: &mut Core) -> bool {
        let has_turn =
            (self.device_atomics.front_mut()).is_none_or(|atomic| atomic.take_turn(core));
        if has_turn {
            self.device_atomic_stepped(core, Ok(()));
        }
        has_turn
    }

    /// Takes the oldest one step on; `result` is that of its last step.
    pub fn device_atomic_stepped(&mut self, core: &mut Core, mut result: Result<()>) {
        while let Some(atomic) = self.device_atomics.front_mut() {
            if !atomic.take_turn(core) {
                return core.tasks.gate(Gated::DeviceAtomic);
            }
            let step = std::mem::replace(&mut result, Ok(())).and_then(|()| atomic.next_copy(core));
            if let Ok(Some((flow, address))) = step {
                let range = 0..atomic.frame.width();
                // SAFETY: the atomic keeps its region and its staging buffer until the copy ends.
                return unsafe {
                    core.copy(
                        &atomic.buffer,
                        range,
                        flow.at(address),
                        Waiter::DeviceAtomic,
                    )
                };
            }
            core.copies.staging.give_back(atomic.staged.take());
            core.release_region(Some(atomic.region));
            let old = step.map(|_| atomic.old.unwrap_or_default());
            atomic_ended(core, atomic.peer, &atomic.frame, old);
            self.device_atomics.pop_front();
        }
    }
}
