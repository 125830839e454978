//! The work requests of puts, gets and atomics.

use memlane_plugin_api::abi::{ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE};
use memlane_plugin_api::{Error, Outcome, Result, Status, Token};

use super::{SINK, VerbsTransport};
use crate::atomics::Update;
use crate::counters::Count;
use crate::link::Work;
use crate::memory::remote_key;
use crate::sys::*;
use crate::wire::Wire;

/// A place in the peer's memory. The key is unchecked.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub address: u64,
    pub key: &'a [u8],
}

impl VerbsTransport {
    /// The local buffer is given by its address and its registration.
    ///
    /// # Safety
    /// The local buffer stays valid until the completion.
    #[inline]
    pub(super) unsafe fn transfer(
        &mut self,
        slot: usize,
        opcode: u32,
        (local, registration): (u64, u64),
        bytes: usize,
        remote: Remote<'_>,
        token: Token,
    ) -> Result<Outcome> {
        if !self.admits(slot, false)? {
            return Ok(Outcome::Busy);
        }
        let length = u32::try_from(bytes)
            .ok()
            .filter(|&length| length <= self.port_attributes.max_msg_sz);
        let length = length.ok_or_else(|| {
            Error::new(
                Status::INVALID,
                "the transfer exceeds the port's largest message",
            )
        })?;
        let access = if opcode == IBV_WR_RDMA_READ {
            ACCESS_REMOTE_READ
        } else {
            ACCESS_REMOTE_WRITE
        };
        let owner = self.links[slot].peer_tag;
        let source = remote_key(remote.key, owner, access, remote.address, length.into())?;
        let (entry, ordinary) = self.registrations.local(registration, local, length)?;
        let inline = opcode == IBV_WR_RDMA_WRITE && ordinary && bytes <= self.max_inline;
        let flags = IBV_SEND_SIGNALED | if inline { IBV_SEND_INLINE } else { 0 };
        let link = &mut self.links[slot];
        let long = length > link.packet_size;
        link.transfers += 1;
        let work = if opcode == IBV_WR_RDMA_WRITE {
            Work::Put(token)
        } else if long || link.long_gets > 0 || matches!(link.wire, Wire::Dynamic(_)) {
            link.long_gets += u32::from(long);
            Work::UnconfirmedGet {
                token,
                source,
                long,
            }
        } else {
            Work::Get(token)
        };
        self.push(opcode, entry, flags, work).wr.rdma = source;
        self.counters.add(Count::RdmaBytes, bytes);
        self.flush();
        Ok(Outcome::Pending)
    }

    /// Reads one byte more, which a peer that has disconnected refuses. The link has room, as it has
    /// just retired the get.
    pub(super) fn confirm_get(&mut self, slot: usize, token: Token, source: Rdma) {
        self.switch_to(slot);
        self.links[slot].transfers += 1;
        if self.knock(slot, Some(token)) {
            return;
        }
        let entry = self.send_buffers.entry(SINK, 1);
        self.push(IBV_WR_RDMA_READ, entry, IBV_SEND_SIGNALED, Work::Get(token))
            .wr
            .rdma = source;
        self.flush();
    }

    /// `update` is given the peer's tag.
    pub(super) fn start_update(
        &mut self,
        slot: usize,
        update: impl FnOnce(u64) -> Result<Update>,
    ) -> Result<Outcome> {
        if !self.admits(slot, false)? {
            return Ok(Outcome::Busy);
        }
        let update = update(self.links[slot].peer_tag)?;
        let Some(buffer) = self.free_buffers.pop() else {
            return Ok(Outcome::Busy);
        };
        let update = self.updates.insert(update) as u32;
        self.counters.add(Count::Atomics, 1);
        self.attempt(slot, update, buffer);
        Ok(Outcome::Pending)
    }

    /// The link has room: it was just admitted, or has just retired the previous attempt.
    pub(super) fn attempt(&mut self, slot: usize, update: u32, buffer: u32) {
        self.switch_to(slot);
        let (opcode, arguments) = self.updates[update as usize].request();
        let entry = self.send_buffers.entry(buffer, 8);
        self.push(
            opcode,
            entry,
            IBV_SEND_SIGNALED,
            Work::Atomic(update, buffer),
        )
        .wr
        .atomic = arguments;
        self.flush();
    }
}
