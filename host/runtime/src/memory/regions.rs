//! The memory handles that one worker has met, and its operations' uses of them. After the first use
//! of a handle, nothing here takes a lock.
//!
//! A closed region takes no new users. It is retired here when its last one has ended.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::buffer::{Buffer, Hint};
use super::handles::{
    Handles, MemoryHandle, Region, RegionId, RemoteAccess, lies_in, stale_handle, stale_key,
};
use super::resident::Resident;
use crate::{Error, ErrorKind, Result, Waker};

struct Known {
    region: Arc<Region>,
    /// The operations that touch it now or are queued to, and one more while it is exposed.
    users: usize,
    /// This worker counts in the region's own count.
    has_entered: bool,
    /// This worker's lanes let peers write to it.
    is_exposed: bool,
    /// This worker made it.
    is_own: bool,
}

pub struct Regions {
    known: HashMap<RegionId, Known>,
    /// Those that a buffer finds without naming them: all but the restricted.
    by_base: BTreeSet<(u64, RegionId)>,
    handles: Arc<Handles>,
    /// The closes that are accounted for.
    closes: u64,
    waker: Option<Waker>,
}

impl Regions {
    pub fn new(handles: &Arc<Handles>) -> Self {
        Self {
            known: HashMap::default(),
            by_base: BTreeSet::new(),
            closes: handles.closes(),
            handles: handles.clone(),
            waker: None,
        }
    }

    pub fn len(&self) -> usize {
        self.known.len()
    }

    pub fn insert(&mut self, region: Region) -> RegionId {
        let region = Arc::new(region);
        let id = self.handles.insert(region.clone());
        self.meet(id, region, true);
        id
    }

    fn meet(&mut self, id: RegionId, region: Arc<Region>, is_own: bool) {
        if region.access.is_none() {
            self.by_base.insert((region.base, id));
        }
        let known = Known {
            region,
            users: 0,
            has_entered: false,
            is_exposed: false,
            is_own,
        };
        self.known.insert(id, known);
    }

    /// A region that this worker uses, or has just opened.
    pub fn get(&self, id: RegionId) -> &Arc<Region> {
        &self.known[&id].region
    }

    /// Whether this worker has met that very region, and has not retired it.
    pub fn knows(&self, id: RegionId, region: &Arc<Region>) -> bool {
        (self.known.get(&id)).is_some_and(|known| Arc::ptr_eq(&known.region, region))
    }

    /// Any region of the context that is not closed.
    pub fn open(&mut self, id: RegionId) -> Result<&Arc<Region>> {
        if !self.known.contains_key(&id) {
            let region = self.handles.get(id).ok_or_else(stale_handle)?;
            self.meet(id, region, false);
        }
        (Some(self.get(id)).filter(|region| !region.is_closed())).ok_or_else(stale_handle)
    }

    /// Whether a mapping of the allocation would get round a region's restriction.
    pub fn guards(&self, device: &Resident) -> bool {
        self.handles.guards(device)
    }

    /// The region that holds the range. Where regions overlap, only the nearest is tried.
    #[inline]
    pub fn holding(&self, address: u64, length: usize) -> Option<RegionId> {
        if self.by_base.is_empty() {
            return None;
        }
        self.search(address, length)
    }

    #[inline(never)]
    fn search(&self, address: u64, length: usize) -> Option<RegionId> {
        let below = (self.by_base).range(..=(address, RegionId::from_raw(u64::MAX)));
        let mut below = below.rev().map(|&(_, id)| (id, self.get(id)));
        let (id, region) = below.find(|(_, region)| !region.is_closed())?;
        lies_in(address, length as u64, region.base, region.length as u64).then_some(id)
    }

    /// Counts one more user. A closed region takes one only beside another.
    pub fn add_user(&mut self, id: RegionId) -> Option<RegionId> {
        let known = self.known.get_mut(&id)?;
        if known.users == 0 && (known.has_entered || !known.region.enter()) {
            return None;
        }
        (known.users, known.has_entered) = (known.users + 1, true);
        Some(id)
    }

    /// The region that a located buffer names, or that a contiguous one lies in. It counts as in use
    /// until `release`.
    #[inline]
    pub fn acquire(&mut self, buffer: &Buffer) -> Option<RegionId> {
        let id = match buffer.hint {
            Hint::Handle(id) => id,
            _ if buffer.is_contiguous() => self.holding(buffer.address, buffer.length)?,
            _ => return None,
        };
        self.add_user(id)
    }

    /// `acquire`, for an operation that has to wait. The buffer then names that region or none, and
    /// so finds it even once it is closed.
    pub fn keep_for(&mut self, buffer: &mut Buffer) {
        match self.acquire(buffer) {
            Some(id) => buffer.hint = Hint::Handle(id),
            None if buffer.region().is_some() => buffer.hint = Hint::None,
            None => {}
        }
    }

    /// Ends one use. True if that was the last of a closed region, which must now be retired.
    #[must_use]
    pub fn release(&mut self, id: RegionId) -> bool {
        let known = self.known.get_mut(&id).expect("a region in use is known");
        known.users -= 1;
        let is_last = known.users == 0 && known.region.is_closed();
        if known.users == 0 && !is_last {
            known.has_entered = false;
            known.region.leave();
        }
        is_last
    }

    /// The part of a region that a peer asks to put or get, or for an `atomic`. The buffer names the
    /// region, and is a user of it.
    pub fn acquire_part(
        &mut self,
        (id, address, length): (u64, u64, u64),
        writes: bool,
        atomic: bool,
    ) -> Result<Buffer> {
        let handle = MemoryHandle::from_raw(id).ok_or_else(stale_key)?;
        let region = self.open(handle.0).ok().ok_or_else(stale_key)?;
        region.check(address, length)?;
        let needed = match writes {
            true => RemoteAccess::Write,
            false => RemoteAccess::Read,
        };
        if (region.access).is_some_and(|has| has != needed && has != RemoteAccess::ReadWrite) {
            let message = "the memory is not registered for this kind of access";
            return Err(Error::new(ErrorKind::Access, message));
        }
        if region.is_on_nic && !atomic {
            let message =
                "this put or get does not go through the NIC that holds the memory; use atomics";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut buffer = Buffer::new(address as *const u8, length as usize).with_handle(handle);
        if let Some(device) = region.device.as_ref().filter(|_| length > 0) {
            buffer.detail_mut().resident = Some(device.clone());
        }
        self.add_user(handle.0).ok_or_else(stale_key)?;
        Ok(buffer)
    }

    pub fn is_exposed(&self, id: RegionId) -> bool {
        self.known[&id].is_exposed
    }

    /// Keeps a region that is in use so until it is closed, when `waker` is woken.
    pub fn expose(&mut self, id: RegionId, waker: &Waker) {
        let known = self.known.get_mut(&id).expect("a region in use is known");
        if !std::mem::replace(&mut known.is_exposed, true) {
            known.users += 1;
            known.region.wake_at_close(waker.clone());
            self.waker = Some(waker.clone());
        }
    }

    /// Starts a deregistration. `withdraw` must follow.
    pub fn close(&mut self, id: RegionId) -> Result<Arc<Region>> {
        let region = self.open(id)?.clone();
        if !self.handles.close(id, self.waker.as_ref()) {
            return Err(stale_handle());
        }
        self.closes += 1;
        Ok(region)
    }

    /// Whether another worker has closed a region since `closed_by_others`.
    pub fn has_news(&self) -> bool {
        self.handles.closes() != self.closes
    }

    /// They may be among others that were withdrawn already.
    pub fn closed_by_others(&mut self) -> Vec<RegionId> {
        let closes = self.handles.closes();
        if std::mem::replace(&mut self.closes, closes) == closes {
            return Vec::new();
        }
        let closed = (self.known.iter()).filter(|(_, known)| known.region.is_closed());
        closed.map(|(&id, _)| id).collect()
    }

    /// Ends the exposure of a closed region. True if it has no user left, and must be retired.
    #[must_use]
    pub fn withdraw(&mut self, id: RegionId) -> bool {
        let Some(known) = self.known.get_mut(&id) else {
            return false;
        };
        known.users -= usize::from(std::mem::take(&mut known.is_exposed));
        self.by_base.remove(&(known.region.base, id));
        known.users == 0
    }

    /// Forgets a closed region that no operation and no lane of this worker uses any more.
    pub fn retire(&mut self, id: RegionId) {
        let Some(known) = self.known.remove(&id) else {
            return;
        };
        self.by_base.remove(&(known.region.base, id));
        if known.has_entered {
            known.region.leave();
        }
    }

    /// Ends all uses, once this worker's lanes and copies have stopped. The memory stays.
    pub fn let_go(&mut self) {
        for known in self.known.values_mut() {
            if std::mem::take(&mut known.has_entered) {
                known.region.leave();
            }
        }
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        self.let_go();
        for (&id, known) in self.known.iter().filter(|(_, known)| known.is_own) {
            // Otherwise its memory goes with the last worker that knows it.
            if self.handles.close(id, None) {
                known.region.free_if_unused();
            }
        }
    }
}
