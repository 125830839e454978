//! The groups that share a worker, and their endpoints by rank.
//!
//! Each rank numbers its own groups, so a message carries its receiver's number. The connections outlast
//! a group, so its end is a message too, which counts as a death in that group alone.

use foldhash::{HashMap, HashSet};

use super::{CONTROL, ControlPlane, OPERANDS, Pending};
use crate::{Address, Buffer, Endpoint, Error, ErrorKind, Filter, Result, SendOptions};

/// The tag of the message by which a group has ended. Its immediate is the sender's number for that.
pub(super) const GONE: u64 = u64::MAX - 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u32);

/// For each rank, `stride` bytes: its address, padding, and its number for the group.
#[derive(Default)]
pub struct Directory {
    pub entries: Vec<u8>,
    pub stride: usize,
}

impl Directory {
    pub fn entry(address: &[u8], longest: usize, group: GroupId) -> Vec<u8> {
        [
            address,
            &vec![0; longest - address.len()],
            &group.0.to_le_bytes(),
        ]
        .concat()
    }

    fn get(&self, rank: usize) -> Option<(&[u8], GroupId)> {
        let entry = self
            .entries
            .get(rank * self.stride..(rank + 1) * self.stride)?;
        let (address, number) = entry.split_last_chunk()?;
        Some((address, GroupId(u32::from_le_bytes(*number))))
    }
}

pub(super) struct Members {
    pub rank: usize,
    pub size: usize,
    directory: Directory,
    endpoints: HashMap<usize, Endpoint>,
    /// The ranks whose group has ended.
    gone: HashSet<usize>,
    /// `None` once it has ended here. It then stays until its plans' memory is released.
    pub next_plan: Option<u32>,
}

impl ControlPlane {
    pub fn open_group(&mut self, rank: usize, size: usize) -> GroupId {
        let group = GroupId(self.next_group);
        self.next_group += 1;
        let members = Members {
            rank,
            size,
            directory: Directory::default(),
            endpoints: HashMap::default(),
            gone: HashSet::default(),
            next_plan: Some(0),
        };
        self.groups.insert(group, members);
        group
    }

    pub fn set_directory(&mut self, group: GroupId, directory: Directory) {
        self.members(group).directory = directory;
    }

    /// Those of a group that is open, or that has plans which have not ended.
    pub(super) fn members(&mut self, group: GroupId) -> &mut Members {
        self.groups
            .get_mut(&group)
            .expect("a group outlasts its plans")
    }

    pub fn endpoint(&mut self, group: GroupId, rank: usize) -> Result<Endpoint> {
        let members = &self.groups[&group];
        if let Some(&known) = members.endpoints.get(&rank) {
            return Ok(known);
        }
        let (address, _) = members.directory.get(rank).unwrap_or((&[], group));
        let endpoint = Address::from_bytes(address)
            .and_then(|address| self.worker.connect(&address))
            .map_err(|error| Error::new(error.kind(), format!("rank {rank}: {error}")))?;
        self.members(group).endpoints.insert(rank, endpoint);
        Ok(endpoint)
    }

    /// What tells `rank` which of its groups a message is for, and from whom.
    pub fn label_for(&self, group: GroupId, rank: usize) -> u64 {
        let members = &self.groups[&group];
        let theirs = members
            .directory
            .get(rank)
            .map_or(group, |(_, theirs)| theirs);
        label(theirs, members.rank)
    }

    /// Why the rank's process or group has gone, if it has.
    pub fn death(&self, group: GroupId, rank: usize) -> Option<Error> {
        let members = self.groups.get(&group)?;
        let endpoint = members.endpoints.get(&rank)?;
        let message = if members.gone.contains(&rank) {
            format!("rank {rank} has gone: it has destroyed the group")
        } else {
            self.worker.endpoint_status(*endpoint).err()?;
            format!(
                "rank {rank} has gone: {}",
                self.failures.lock().get(endpoint)?
            )
        };
        Some(Error::new(ErrorKind::PeerFailed, message))
    }

    /// Ends a group whose plans have all closed.
    pub fn close_group(&mut self, group: GroupId) {
        self.members(group).next_plan = None;
        self.refile_messages(|plan| plan.group == group);
        self.closed.push((group, false));
        self.progress();
    }

    /// Tells the ranks that closed groups know of their end, and forgets those that keep nothing.
    pub(super) fn advance_closed_groups(&mut self) {
        for (group, was_announced) in std::mem::take(&mut self.closed) {
            // Like an acknowledgement, that must not overtake the last puts.
            let is_announced = was_announced || self.orphans == 0;
            if is_announced && !was_announced {
                for endpoint in Vec::from_iter(self.members(group).endpoints.values().copied()) {
                    self.send_gone(group, endpoint);
                }
            }
            match is_announced && !self.endings.concern(group) {
                true => self.forget_group(group),
                false => self.closed.push((group, is_announced)),
            }
        }
    }

    fn forget_group(&mut self, group: GroupId) {
        self.groups.remove(&group);
        let unread = Filter::tag(label(group, 0))
            .mask(u64::MAX << 32)
            .channel(OPERANDS);
        while let Ok(Some((operand, _))) = self.worker.claim(unread) {
            _ = self.worker.release_message(operand);
        }
        let known = self
            .groups
            .values()
            .flat_map(|members| members.endpoints.values());
        let known = HashSet::from_iter(known);
        for (endpoint, _) in self
            .failures
            .lock()
            .extract_if(|endpoint, _| !known.contains(endpoint))
        {
            _ = (self.worker.force_close(endpoint)).and_then(|closed| self.worker.detach(closed));
        }
    }

    pub(super) fn send_gone(&mut self, group: GroupId, to: Endpoint) {
        let options = SendOptions::new()
            .channel(CONTROL)
            .immediate(group.0.into());
        // SAFETY: the buffer is empty.
        if let Ok(request) = unsafe { self.worker.post_send(to, GONE, Buffer::none(), options) } {
            self.follow(request, Pending::Unwatched);
        }
    }

    /// The group that the worker behind `endpoint` calls `theirs` has ended.
    pub(super) fn gone_arrived(&mut self, endpoint: Endpoint, theirs: GroupId) {
        for members in self.groups.values_mut() {
            let is_its = |rank| {
                members
                    .directory
                    .get(rank)
                    .is_some_and(|(_, known)| known == theirs)
            };
            let ranks = members.endpoints.iter();
            let ranks = ranks.filter(|&(&rank, &known)| known == endpoint && is_its(rank));
            members.gone.extend(ranks.map(|(&rank, _)| rank));
        }
        self.failures.note_news();
    }
}

/// Names a rank of one of the receiver's groups.
pub fn label(group: GroupId, rank: usize) -> u64 {
    u64::from(group.0) << 32 | rank as u64
}
