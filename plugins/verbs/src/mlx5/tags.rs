//! A tag-matching receive queue. What matches no posted receive arrives one packet at a time, each
//! in a stride of its own, so a short message does not take the room of a long one. An entry of the
//! ring has eight strides, and is posted again when all of them are used.

use std::collections::BTreeMap;
use std::sync::Arc;

use memlane_plugin_api::abi::{Growable, TagCounters};
use memlane_plugin_api::{Error, Result, Status, Token};

use super::completion_ring::Cqe;
use super::receive_ring::ReceiveRing;
use super::send_ring::{Registers, SendRing};
use super::tag_header::TagHeader;
use super::tag_list::TagList;
use crate::buffers::Buffers;
use crate::nic::{Device, TagPair, TagQueue, TagQueueShape};
use crate::sys::mlx5::mlx5dv_srq;
use crate::sys::*;

const STRIDES: usize = 8;
/// The NIC wants more than 32 entries posted.
const FEWEST_ENTRIES: usize = 64;
const MAX_TAGS: usize = 1024;
/// In a completion's length, which is otherwise at most 2^30.
pub const FILLER: u32 = 1 << 31;
/// The strides that the host may hold. Spare ones take their places.
pub const MAX_HELD: usize = 64;
pub const MAX_RENDEZVOUS: usize = 128;
/// The most bytes of a rendezvous request, with the NIC's two headers.
pub const RENDEZVOUS_BYTES: usize = 64;
/// The most completions that the list and the rendezvous can have outstanding.
pub const COMPLETIONS: usize = 4 * MAX_TAGS + 2 * MAX_RENDEZVOUS;

/// A completion's `app_op`. The headers lack these; `libmlx5`'s source has them.
pub mod event {
    pub const CONSUMED: u8 = 1;
    pub const FILLED: u8 = 2;
    pub const UNEXPECTED: u8 = 3;
    pub const UNTAGGED: u8 = 4;
    pub const APPENDED: u8 = 5;
    pub const REMOVED: u8 = 6;
    pub const SYNCED: u8 = 7;
    pub const CONSUMED_BY_HEADERS: u8 = 9;
    pub const CONSUMED_AND_FILLED: u8 = 10;
    pub const CONSUMED_AND_FILLED_BY_HEADERS: u8 = 11;
    pub const ABANDONED: u8 = 12;
}

pub fn suffice(limits: &ibv_tm_caps) -> bool {
    limits.flags & IBV_TM_CAP_RC != 0
        && limits.max_num_tags >= 3
        && limits.max_rndv_hdr_size as usize >= RENDEZVOUS_BYTES
}

/// The message that a link is in the middle of.
#[derive(Default)]
pub enum Partial {
    #[default]
    Nothing,
    /// It is passed on in fragments, with the host's word.
    Eager(TagHeader, u64),
    /// It is put together first.
    Gathered,
}

/// One packet of a message that matched nothing.
pub struct Packet {
    pub buffer: u32,
    pub length: usize,
    pub last: bool,
    entry: u16,
    place: usize,
}

/// Queue pairs come first, so that they are destroyed before the queue and its buffers.
pub struct Tags {
    pub list: TagList,
    pub commander: TagPair,
    ring: ReceiveRing,
    pub queue: Arc<TagQueue>,
    pub buffers: Buffers,
    pub stride_size: usize,
    /// The buffer of each stride of each entry.
    strides: Box<[u32]>,
    /// How many of each entry's strides the NIC still has.
    left: Box<[u8]>,
    /// The entries that an error has named, and that have not come back since.
    doubtful: Vec<u16>,
    spare: Vec<u32>,
    held: Vec<u32>,
    /// Our pending rendezvous by their numbers, each with its link's slot.
    pub rendezvous: BTreeMap<u32, (Token, usize)>,
    pub last_rendezvous: u32,
    pub counters: TagCounters,
}

impl Tags {
    /// It has about `bytes` of buffers. `loopback` joins a queue pair to the port itself.
    pub fn new(
        device: &Arc<Device>,
        completions: u32,
        registers: &mut Registers,
        loopback: ibv_qp_attr,
        bytes: usize,
    ) -> Result<Self> {
        let stride_size = 128 << loopback.path_mtu;
        let shape = TagQueueShape {
            tags: MAX_TAGS.min(1 << (device.tag_limits.max_num_tags + 1).ilog2()),
            entries: (bytes / stride_size / STRIDES)
                .next_power_of_two()
                .clamp(FEWEST_ENTRIES, 4096),
            entry_size: (16 * (1 + STRIDES)).next_power_of_two(),
            strides: STRIDES,
            stride_size,
        };
        let count = shape.entries * STRIDES;
        let buffers = Buffers::new(device, stride_size, count + MAX_HELD)?;
        let queue = TagQueue::new(device, completions, &shape)?;
        let blocks = TagList::blocks(shape.tags);
        let commander = TagPair::new(&queue, blocks)?;
        let attributes = ibv_qp_attr {
            dest_qp_num: commander.number,
            ..loopback
        };
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            commander.modify(state, 0, &attributes)?;
        }
        let (buf, dbrec) = queue.ring();
        let ring = mlx5dv_srq {
            buf,
            dbrec,
            stride: shape.entry_size as u32,
            tail: shape.entries as u32 - 1,
            ..mlx5dv_srq::ZERO
        };
        // SAFETY: the pair and the queue are new, and are kept beside their rings.
        let (commands, ring) = unsafe {
            (
                SendRing::new(commander.expose(), commander.number, blocks, registers)?,
                ReceiveRing::new(ring),
            )
        };
        let mut tags = Self {
            list: TagList::new(commands, shape.tags),
            commander,
            ring,
            queue,
            buffers,
            stride_size,
            strides: (0..count as u32).collect(),
            left: vec![0; shape.entries].into(),
            spare: (count as u32..(count + MAX_HELD) as u32).collect(),
            held: Vec::with_capacity(MAX_HELD),
            doubtful: Vec::new(),
            rendezvous: BTreeMap::new(),
            last_rendezvous: 0,
            counters: TagCounters::EMPTY,
        };
        tags.refill();
        Ok(tags)
    }

    /// The most packets that can wait in a queue of about `bytes`, whatever the MTU.
    pub fn most_packets(bytes: usize) -> usize {
        (bytes / 1024)
            .next_power_of_two()
            .clamp(FEWEST_ENTRIES * STRIDES, 4096 * STRIDES)
    }

    /// How many messages of that length it holds. One entry is unposted and one partly used.
    pub fn capacity(&self, length: usize) -> usize {
        (self.left.len() - 2) * STRIDES / length.div_ceil(self.stride_size)
    }

    fn refill(&mut self) {
        while let Some(entry) = self.ring.vacant() {
            let strides = self.strides[entry * STRIDES..][..STRIDES].iter();
            // SAFETY: an entry has room for its strides, whose buffers outlive the queue.
            unsafe {
                self.ring
                    .fill(strides.map(|&buffer| self.buffers.entry(buffer, self.stride_size)))
            };
            self.left[entry] = STRIDES as u8;
        }
        self.ring.publish();
    }

    /// The packet of a completion that has used a stride, which must go to `recycle`. A filler,
    /// with which the NIC gives up the rest of an entry, has none.
    pub fn packet(&mut self, cqe: &Cqe) -> Result<Option<Packet>> {
        const LAST: u32 = 1 << 30;
        let (entry, stride) = (
            cqe.index(),
            usize::from(u16::from_be(cqe.fields._stride_index)),
        );
        let (flags, length) = (cqe.length(), cqe.length() as u16 as usize);
        let left = self.left.get(usize::from(entry)).copied().unwrap_or(0);
        if left > 0 && flags & FILLER != 0 {
            self.use_strides(entry, ((flags >> 16) as u8).clamp(1, left));
            return Ok(None);
        }
        if left == 0 || stride >= STRIDES || length > self.stride_size {
            return Err(Error::new(
                Status::DEVICE,
                "the NIC completed a stride that it was not given",
            ));
        }
        let place = usize::from(entry) * STRIDES + stride;
        Ok(Some(Packet {
            buffer: self.strides[place],
            length,
            last: flags & LAST != 0,
            entry,
            place,
        }))
    }

    /// An error does not say whether it used a stride, and to post an entry early would corrupt a
    /// message. So its entry may stay unposted, and this fails before the queue starves of that.
    pub fn record_error(&mut self, entry: u16) -> Result<()> {
        if self
            .left
            .get(usize::from(entry))
            .is_some_and(|&left| left > 0)
            && !self.doubtful.contains(&entry)
        {
            self.doubtful.push(entry);
        }
        if self.doubtful.len() > self.left.len() / 2 {
            let cause =
                "half of the tag-matching queue is lost to broken messages; turn `tags` off";
            return Err(Error::new(Status::DEVICE, cause));
        }
        Ok(())
    }

    fn use_strides(&mut self, entry: u16, count: u8) {
        self.left[usize::from(entry)] -= count;
        if self.left[usize::from(entry)] == 0 {
            self.doubtful.retain(|&other| other != entry);
            self.ring.recycle(entry);
            self.refill();
        }
    }

    /// The descriptor under which the host may keep the packet's buffer.
    pub fn descriptor(&self, packet: &Packet) -> Option<u64> {
        (!self.spare.is_empty()).then_some(u64::from(packet.buffer) + 1)
    }

    pub fn recycle(&mut self, packet: Packet, kept: bool) {
        if kept && let Some(spare) = self.spare.pop() {
            self.held
                .push(std::mem::replace(&mut self.strides[packet.place], spare));
        }
        self.use_strides(packet.entry, 1);
    }

    pub fn release(&mut self, descriptor: u64) {
        if let Some(at) = self
            .held
            .iter()
            .position(|&buffer| u64::from(buffer) + 1 == descriptor)
        {
            self.spare.push(self.held.swap_remove(at));
        }
    }
}
