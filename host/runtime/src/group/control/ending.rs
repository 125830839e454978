//! The memory of plans that have ended. Neighbours may still be putting to it or copying from it, so
//! it is kept until each has died or has sent an acknowledgement, which it does when its own side
//! is gone. A put to memory that was freed would fail every later signal between the two ranks.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::{HashMap, HashSet};

use super::{ControlPlane, GroupId, PlanId, Topic};
use crate::{Allocation, MemoryHandle};

/// What a plan keeps beyond its end.
#[derive(Default)]
pub struct Kept {
    handles: Vec<MemoryHandle>,
    /// The device memory behind those.
    registered: Vec<Arc<Allocation>>,
    /// It leaks if the worker ends first, since a neighbour's device may still read it.
    exported: Option<ManuallyDrop<Arc<Allocation>>>,
}

#[derive(Default)]
pub struct Endings {
    /// By plan, the ranks whose acknowledgements have not come.
    awaited: HashMap<PlanId, HashSet<usize>>,
    /// The plans whose own acknowledgements have not been sent, each with its other ranks.
    unsent: HashMap<PlanId, Vec<usize>>,
}

impl Endings {
    pub fn concern(&self, group: GroupId) -> bool {
        self.awaited.keys().any(|plan| plan.group == group)
    }
}

impl ControlPlane {
    pub fn keep(&mut self, plan: PlanId, handle: MemoryHandle) {
        self.kept.entry(plan).or_default().handles.push(handle);
    }

    pub fn keep_registered(&mut self, plan: PlanId, handle: MemoryHandle, memory: Arc<Allocation>) {
        self.keep(plan, handle);
        self.kept.entry(plan).or_default().registered.push(memory);
    }

    pub fn keep_exported(&mut self, plan: PlanId, allocation: Arc<Allocation>) {
        self.kept.entry(plan).or_default().exported = Some(ManuallyDrop::new(allocation));
    }

    pub fn keeps_exported(&self, plan: PlanId) -> bool {
        (self.kept.get(&plan)).is_some_and(|kept| kept.exported.is_some())
    }

    /// Lets go of what the plan has kept, which no neighbour uses any more.
    pub fn release(&mut self, plan: PlanId) {
        let Kept {
            handles,
            registered,
            exported,
        } = self.kept.remove(&plan).unwrap_or_default();
        handles.into_iter().for_each(|handle| self.retire(handle));
        self.released.extend(registered);
        self.released.extend(exported.map(ManuallyDrop::into_inner));
    }

    /// Ends a plan. `is_announced` says whether the others know of it.
    pub fn close(&mut self, plan: PlanId, is_announced: bool) {
        let others = self.plans.remove(&plan).filter(|_| is_announced);
        let others = others.unwrap_or_default();
        (self.endings.awaited).insert(plan, others.iter().copied().collect());
        self.endings.unsent.insert(plan, others);
        self.refile_messages(|other| other == plan);
        self.advance_endings();
    }

    pub(super) fn advance_endings(&mut self) {
        // An acknowledgement must not overtake the plan's last puts.
        if self.orphans == 0 && !self.endings.unsent.is_empty() {
            for (plan, others) in std::mem::take(&mut self.endings.unsent) {
                for rank in others {
                    let sent = self.send(Topic::acknowledgement(plan), rank, Vec::new());
                    if sent.is_err() || self.death(plan.group, rank).is_some() {
                        self.stop_awaiting(plan, rank);
                    }
                }
                self.release_if_ended(plan);
            }
        }
        if self.failures.has_news.load(Ordering::Relaxed) {
            self.failures.has_news.store(false, Ordering::Relaxed);
            let plans = self.endings.awaited.iter();
            let awaited =
                plans.flat_map(|(&plan, ranks)| ranks.iter().map(move |&rank| (plan, rank)));
            let dead = awaited.filter(|&(plan, rank)| self.death(plan.group, rank).is_some());
            for (plan, rank) in Vec::from_iter(dead) {
                self.stop_awaiting(plan, rank);
            }
        }
    }

    /// The rank has sent its acknowledgement, or has died. False if the plan was not waiting for
    /// that.
    pub(super) fn stop_awaiting(&mut self, plan: PlanId, rank: usize) -> bool {
        let ranks = self.endings.awaited.get_mut(&plan);
        let was_awaited = ranks.is_some_and(|ranks| ranks.remove(&rank));
        self.release_if_ended(plan);
        was_awaited
    }

    fn release_if_ended(&mut self, plan: PlanId) {
        let Endings { awaited, unsent } = &mut self.endings;
        if awaited.get(&plan).is_some_and(HashSet::is_empty) && !unsent.contains_key(&plan) {
            awaited.remove(&plan);
            self.release(plan);
        }
    }
}
