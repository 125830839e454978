//! The memory of plans that have ended. Neighbours may still be putting to it or copying from it, so
//! it is kept until each has died or has sent a receipt, which it does when its own side is gone. A
//! put to memory that was freed would fail every later signal between the two ranks.

use std::mem::ManuallyDrop;

use super::{Office, Topic};
use crate::{Allocation, MemoryHandle};

/// What a plan keeps beyond its end.
#[derive(Default)]
pub struct Kept {
    handles: Vec<MemoryHandle>,
    /// It leaks if the group ends first, since a neighbour's device may still read it.
    exported: Option<ManuallyDrop<Allocation>>,
}

pub struct Ending {
    pub plan: u32,
    pub others: Vec<usize>,
    has_sent_receipts: bool,
}

impl Office {
    pub fn keep(&mut self, plan: u32, handle: MemoryHandle) {
        self.kept.entry(plan).or_default().handles.push(handle);
    }

    pub fn keep_exported(&mut self, plan: u32, allocation: Allocation) {
        self.kept.entry(plan).or_default().exported = Some(ManuallyDrop::new(allocation));
    }

    pub fn keeps_exported(&self, plan: u32) -> bool {
        (self.kept.get(&plan)).is_some_and(|kept| kept.exported.is_some())
    }

    /// Lets go of what the plan has kept, which no neighbour uses any more.
    pub fn release(&mut self, plan: u32) {
        let Kept { handles, exported } = self.kept.remove(&plan).unwrap_or_default();
        handles.into_iter().for_each(|handle| self.retire(handle));
        self.released.extend(exported.map(ManuallyDrop::into_inner));
    }

    /// Ends a plan. `has_spoken` says whether the others know of it.
    pub fn close(&mut self, plan: u32, has_spoken: bool) {
        let others = self.plans.remove(&plan).filter(|_| has_spoken);
        self.endings.push(Ending {
            plan,
            others: others.unwrap_or_default(),
            has_sent_receipts: false,
        });
        self.refuse_strays();
        self.advance_endings();
    }

    pub(super) fn advance_endings(&mut self) {
        for mut ending in std::mem::take(&mut self.endings) {
            let receipt = Topic::receipt(ending.plan);
            // A receipt must not overtake the plan's last puts.
            if self.orphans.is_empty() && !std::mem::replace(&mut ending.has_sent_receipts, true) {
                (ending.others).retain(|&rank| self.send(receipt, rank, Vec::new()).is_ok());
            }
            if ending.has_sent_receipts {
                ending.others.retain(|&rank| {
                    self.take_note(receipt, rank).is_none() && self.death(rank).is_none()
                });
            }
            if ending.has_sent_receipts && ending.others.is_empty() {
                self.release(ending.plan);
            } else {
                self.endings.push(ending);
            }
        }
    }
}
