//! Everything that goes into a send queue. It all passes through the batch, which keeps the order.

use std::io::IoSlice;

use memlane_plugin_api::abi::{ACCESS_REMOTE_ATOMIC, ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE};
use memlane_plugin_api::{Atomic, Error, Outcome, Result, Status, Token, Transfer};

use super::{MAX_MESSAGE, NOTICE_BUDGET, SINK, VerbsTransport, WORK_BUDGET};
use crate::atomics::Update;
use crate::batch::BATCH;
use crate::buffers::Class;
use crate::counters::Count;
use crate::credits::Notice;
use crate::link::{DEPTH, State, Work};
use crate::memory::remote_key;
use crate::sys::*;

/// One request in this many asks for a completion, which stands for those before it.
const SIGNAL_EVERY: u32 = 16;
/// This many messages to a peer between two calls of progress go at once; more make a burst.
const PROMPT: u32 = 4;
/// The entries of a send queue that are kept for notices.
const KEPT: usize = 8;

#[inline]
fn gather(mut room: &mut [u8], pieces: &[IoSlice<'_>]) {
    for piece in pieces {
        let (filled, rest) = room.split_at_mut(piece.len());
        filled.copy_from_slice(piece);
        room = rest;
    }
}

impl VerbsTransport {
    /// Whether the host's next request can be queued now.
    #[inline]
    fn admits(&mut self, slot: usize) -> Result<bool> {
        self.switch_to(slot);
        let unknown = || Error::new(Status::INVALID, "there is no such verbs connection");
        let link = self
            .links
            .get(slot)
            .filter(|link| link.cookie.is_some())
            .ok_or_else(unknown)?;
        match &link.state {
            State::Open => Ok(link.work.len() < DEPTH - KEPT && self.outstanding < WORK_BUDGET),
            State::Failed(error) => Err(error.clone()),
            _ => Ok(false),
        }
    }

    #[inline]
    fn switch_to(&mut self, slot: usize) {
        if self.batch.link != slot {
            self.flush();
            self.batch.link = slot;
        }
    }

    /// Adds a request for the batch's link.
    #[inline]
    fn push(
        &mut self,
        opcode: u32,
        entry: ibv_sge,
        mut flags: u32,
        work: Work,
    ) -> &mut ibv_send_wr {
        let link = &mut self.links[self.batch.link];
        let number = link.retired.wrapping_add(link.work.len() as u16);
        link.work.push_back(work);
        link.unsignalled += 1;
        self.outstanding += 1;
        // Idle links may sit on unsignalled requests, so the last quarter of what all links share
        // is always signalled, and comes back.
        let scarce = self.outstanding > WORK_BUDGET / 4 * 3
            || self.free_buffers.len() < self.send_buffers.count() / 4;
        if flags & IBV_SEND_SIGNALED != 0 || link.unsignalled == SIGNAL_EVERY || scarce {
            flags |= IBV_SEND_SIGNALED;
            link.unsignalled = 0;
            self.counters.add(Count::Signalled, 1);
        }
        let wr_id = Class::Send.identifier(u64::from(link.serial) << 16 | u64::from(number));
        let request = self.batch.push(entry);
        (request.wr_id, request.opcode, request.send_flags) = (wr_id, opcode, flags);
        request
    }

    /// Posts the batch. A failure ends its link, and is also returned.
    #[inline]
    pub(super) fn flush(&mut self) -> Option<Error> {
        if self.batch.count == 0 {
            return None;
        }
        self.counters.add(Count::WorkRequests, self.batch.count);
        self.counters.add(Count::Posts, 1);
        let slot = self.batch.link;
        // SAFETY: each request's `Work` keeps its buffer from reuse until it is retired, which
        // takes its completion or the end of the queue pair.
        let error = unsafe { self.batch.post(self.links[slot].pair.as_ref()?) }.err();
        let error = error.map(|error| Error::new(Status::PEER_FAILED, error.message()));
        self.owed
            .extend(self.deferred.drain(..).map(|token| (token, error.clone())));
        if let Some(error) = &error {
            self.fail(slot, error.clone());
        }
        error
    }

    #[inline]
    pub(super) fn send_message(
        &mut self,
        slot: usize,
        pieces: &[IoSlice<'_>],
        deferrable: bool,
        token: Token,
    ) -> Result<Outcome> {
        let length = pieces.iter().map(|piece| piece.len()).sum();
        if !(1..=MAX_MESSAGE).contains(&length) {
            let message = format!("a verbs message has 1 to {MAX_MESSAGE} bytes, not {length}");
            return Err(Error::new(Status::INVALID, message));
        }
        if !self.admits(slot)? || self.links[slot].credits.available == 0 {
            return Ok(Outcome::Busy);
        }
        let (entry, mut flags, buffer) = if length <= self.max_inline {
            let room = self.batch.inline();
            gather(room, pieces);
            (
                ibv_sge {
                    addr: room.as_ptr() as u64,
                    length: length as u32,
                    lkey: 0,
                },
                IBV_SEND_INLINE,
                None,
            )
        } else {
            let Some(buffer) = self.free_buffers.pop() else {
                return Ok(Outcome::Busy);
            };
            // SAFETY: a free buffer is not the NIC's.
            gather(unsafe { self.send_buffers.bytes(buffer) }, pieces);
            (self.send_buffers.entry(buffer, length), 0, Some(buffer))
        };
        let link = &mut self.links[slot];
        // It may wait long behind a transfer, and is lost if the queue pair fails meanwhile, as it
        // does when it refuses a read after `disconnect`. So only its completion vouches for it.
        let held = link.transfers > 0;
        let work = if held {
            flags |= IBV_SEND_SIGNALED;
            Work::Message(token, buffer)
        } else {
            buffer.map_or(Work::Nothing, Work::Buffer)
        };
        link.credits.available -= 1;
        link.busy = true;
        link.burst = (
            self.round,
            if link.burst.0 == self.round {
                link.burst.1.saturating_add(1)
            } else {
                1
            },
        );
        let wait = deferrable && link.burst.1 > PROMPT;
        let granted = link.credits.grant(&mut self.pool);
        let opcode = if granted > 0 {
            IBV_WR_SEND_WITH_IMM
        } else {
            IBV_WR_SEND
        };
        self.push(opcode, entry, flags, work).imm_data = Notice {
            granted,
            ..Notice::default()
        }
        .pack();
        self.counters.add(Count::Messages, 1);
        self.counters.add(Count::CopiedBytes, length);
        if wait && self.batch.count < BATCH {
            if !held {
                self.deferred.push(token);
            }
            return Ok(Outcome::Pending);
        }
        match self.flush() {
            _ if held => Ok(Outcome::Pending),
            error => error.map_or(Ok(Outcome::Done), Err),
        }
    }

    /// Whether a notice or a keepalive can be queued now. If not, a completion is on its way.
    pub(super) fn admits_notice(&mut self, slot: usize) -> bool {
        self.switch_to(slot);
        let link = &self.links[slot];
        link.is_sending()
            && link.work.len() < DEPTH
            && self.outstanding < WORK_BUDGET + NOTICE_BUDGET
    }

    /// Sends an empty message, which needs no credit. Call `admits_notice` first.
    pub(super) fn send_notice(&mut self, notice: Notice) {
        let (flags, work) = if notice.farewell {
            (IBV_SEND_SIGNALED, Work::Farewell)
        } else {
            (0, Work::Nothing)
        };
        self.push(IBV_WR_SEND_WITH_IMM, ibv_sge::ZERO, flags, work)
            .imm_data = notice.pack();
        self.flush();
    }

    /// An empty write: the peer's NIC acknowledges it even while the peer is busy or stopped.
    pub(super) fn send_keepalive(&mut self) {
        self.push(
            IBV_WR_RDMA_WRITE,
            ibv_sge::ZERO,
            IBV_SEND_SIGNALED,
            Work::Nothing,
        )
        .wr
        .rdma = Rdma {
            remote_addr: 0,
            rkey: 0,
        };
        self.flush();
    }

    /// # Safety
    /// The local buffer stays valid until the completion.
    #[inline]
    pub(super) unsafe fn transfer(
        &mut self,
        slot: usize,
        opcode: u32,
        transfer: &Transfer<'_>,
    ) -> Result<Outcome> {
        if !self.admits(slot)? {
            return Ok(Outcome::Busy);
        }
        let length = u32::try_from(transfer.length)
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
        let rkey = remote_key(
            transfer.key,
            self.links[slot].peer_tag,
            access,
            transfer.remote,
            length.into(),
        )?;
        let (lkey, ordinary) = self.registrations.local_key(transfer.local_registration)?;
        let inline = opcode == IBV_WR_RDMA_WRITE && ordinary && transfer.length <= self.max_inline;
        let flags = IBV_SEND_SIGNALED | if inline { IBV_SEND_INLINE } else { 0 };
        let entry = ibv_sge {
            addr: transfer.local as u64,
            length,
            lkey,
        };
        let (link, token) = (&mut self.links[slot], transfer.token);
        let long = length > link.packet_size;
        link.transfers += 1;
        let work = if opcode == IBV_WR_RDMA_WRITE {
            Work::Put(token)
        } else if long || link.long_gets > 0 {
            link.long_gets += u32::from(long);
            Work::UnconfirmedGet {
                token,
                remote: transfer.remote,
                rkey,
                long,
            }
        } else {
            Work::Get(token)
        };
        self.push(opcode, entry, flags, work).wr.rdma = Rdma {
            remote_addr: transfer.remote,
            rkey,
        };
        self.counters.add(Count::RdmaBytes, transfer.length);
        self.flush();
        Ok(Outcome::Pending)
    }

    /// Reads one byte more, which a peer that has disconnected refuses. The link has room, as it has
    /// just retired the get.
    pub(super) fn confirm_get(&mut self, slot: usize, token: Token, source: Rdma) {
        self.switch_to(slot);
        self.links[slot].transfers += 1;
        let entry = self.send_buffers.entry(SINK, 1);
        self.push(IBV_WR_RDMA_READ, entry, IBV_SEND_SIGNALED, Work::Get(token))
            .wr
            .rdma = source;
        self.flush();
    }

    pub(super) fn start_atomic(&mut self, slot: usize, atomic: &Atomic<'_>) -> Result<Outcome> {
        if !self.admits(slot)? {
            return Ok(Outcome::Busy);
        }
        let owner = self.links[slot].peer_tag;
        let update = Update::new(atomic, |word| {
            remote_key(atomic.key, owner, ACCESS_REMOTE_ATOMIC, word, 8)
        })?;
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
