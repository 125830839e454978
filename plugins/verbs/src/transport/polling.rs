//! Everything that comes out of the completion queue.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use memlane_plugin_api::{Connection, Error, Result, Status, Token};

use super::{BUFFER, VerbsTransport};
use crate::buffers::Class;
use crate::credits::Notice;
use crate::link::{State, Work};
use crate::report::Report;
use crate::sys::*;
use crate::wire::Wire;

pub const AT_ONCE: usize = 32;

impl VerbsTransport {
    #[inline]
    pub(super) fn report_owed(&mut self, events: &mut impl Report) -> u32 {
        let count = self.owed.len();
        for (token, error) in self.owed.drain(..) {
            events.completed(token, Err(&error));
        }
        count as u32
    }

    /// Handles one helping of completions, and returns how many.
    #[inline]
    pub(super) fn poll(&mut self, events: &mut impl Report) -> Result<u32> {
        self.poll_into(Some(events))
    }

    /// Without `events`, the transport is closing and nobody is told anything.
    #[inline]
    pub(super) fn poll_into(&mut self, events: Option<&mut impl Report>) -> Result<u32> {
        match self.mlx5 {
            None => self.poll_library(events),
            Some(_) => self.poll_mlx5(events),
        }
    }

    #[inline]
    pub(super) fn poll_library(&mut self, mut events: Option<&mut impl Report>) -> Result<u32> {
        let count = match std::mem::take(&mut self.polled_count) {
            0 => self.completions.poll(&mut self.polled[..])?,
            count => count,
        };
        if count == 0 {
            return Ok(0);
        }
        let (mut emptied, mut emptied_count) = ([0; AT_ONCE], 0);
        for index in 0..count {
            let completion = self.polled[index];
            match Class::of(completion.wr_id) {
                (Class::Receive, buffer) => {
                    self.received(&completion, buffer as u32, events.as_deref_mut());
                    emptied[emptied_count] = buffer as u32;
                    emptied_count += 1;
                }
                (Class::Send, number) => {
                    if let Some(&slot) = self.by_number.get(&completion.qp_num) {
                        self.sent(slot, &completion, number, events.as_deref_mut());
                    }
                }
                _ => self.datagram(&completion, events.is_some()),
            }
        }
        // The buffers go back before the credits that stand for them.
        self.post_receives(&emptied[..emptied_count])?;
        self.send_notices();
        Ok(count as u32)
    }

    /// The buffers are not the NIC's.
    #[inline]
    pub(super) fn post_receives(&mut self, buffers: &[u32]) -> Result<()> {
        if self.mlx5.is_some() {
            return self.post_to_ring(buffers);
        }
        for buffers in buffers.chunks(AT_ONCE) {
            let mut chain = [const { MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; AT_ONCE];
            let mut next = null_mut();
            for (place, &buffer) in chain.iter_mut().zip(buffers) {
                let wr_id = Class::Receive.identifier(buffer.into());
                let request = ibv_recv_wr {
                    wr_id,
                    next,
                    sg_list: null_mut(),
                    num_sge: 1,
                };
                let (request, entry) =
                    place.write((request, self.receive_buffers.entry(buffer, BUFFER)));
                request.sg_list = entry;
                next = request;
            }
            // SAFETY: the chain was just linked, and the buffers outlive the queue pairs.
            unsafe { self.receive_queue.receive(next) }?;
        }
        Ok(())
    }

    #[inline]
    fn received(&mut self, completion: &ibv_wc, buffer: u32, events: Option<&mut impl Report>) {
        let Some(&slot) = self.by_number.get(&completion.qp_num) else {
            return;
        };
        // A write with immediate data takes a buffer too, but its length is not that buffer's.
        if completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV {
            return self.not_a_message(slot, completion);
        }
        // SAFETY: the completion has returned the buffer, which is posted again only after this.
        let bytes = unsafe {
            &*self
                .receive_buffers
                .start(buffer, completion.byte_len as usize)
        };
        let immediate = (completion.wc_flags & IBV_WC_WITH_IMM != 0).then_some(completion.imm_data);
        self.arrived(slot, bytes, immediate, events);
    }

    #[cold]
    pub(super) fn not_a_message(&mut self, slot: usize, completion: &ibv_wc) {
        if completion.status != IBV_WC_SUCCESS {
            return self.fail_for(slot, completion);
        }
        let cause = "the peer sent something that is not a message";
        self.fail(slot, Error::new(Status::PEER_FAILED, cause));
    }

    /// Tells the host of a link whose first message this is.
    #[inline]
    pub(super) fn greet(&mut self, slot: usize, events: Option<&mut impl Report>) {
        let link = &mut self.links[slot];
        if link.unconfirmed
            && let Some(events) = events
        {
            link.unconfirmed = false;
            link.cookie = Some(events.accepted(Connection(slot as u64)));
            if matches!(link.state, State::Answered(_)) {
                link.state = State::Open;
            }
        }
    }

    /// The peer has used a credit.
    #[inline]
    pub(super) fn take_credit(&mut self, slot: usize) {
        self.links[slot].credits.release(1, &mut self.pool);
        if self.links[slot].credits.due(&self.pool) {
            self.list_for_notice(slot);
        }
    }

    #[inline]
    pub(super) fn list_for_notice(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.links[slot].listed, true) {
            self.listed.push(slot);
        }
    }

    /// Takes a message without its label. An empty one is only a notice.
    #[inline]
    pub(super) fn arrived(
        &mut self,
        slot: usize,
        bytes: &[u8],
        immediate: Option<u32>,
        mut events: Option<&mut impl Report>,
    ) {
        if bytes.len() > super::MAX_MESSAGE {
            return self.not_a_message(slot, &ibv_wc::ZERO);
        }
        self.greet(slot, events.as_deref_mut());
        if !bytes.is_empty() {
            if let (Some(cookie), Some(events)) = (self.links[slot].cookie, events) {
                events.message(cookie, bytes);
            }
            self.take_credit(slot);
        }
        if let Some(notice) = immediate.map(Notice::unpack) {
            let link = &mut self.links[slot];
            link.credits.available = link.credits.available.saturating_add(notice.granted);
            link.credits.release(notice.returned, &mut self.pool);
            if notice.farewell {
                self.take_farewell(slot);
            }
        }
    }

    /// Sends the notices that are due. Those without room stay listed, or wait for an initiator.
    #[inline]
    pub(super) fn send_notices(&mut self) {
        let mut index = 0;
        while let Some(&slot) = self.listed.get(index) {
            if self.admits_notice(slot) {
                let link = &mut self.links[slot];
                if let State::Closing { said_farewell, .. } = &mut link.state {
                    *said_farewell = true;
                    self.send_notice(Notice {
                        farewell: true,
                        ..Notice::default()
                    });
                } else {
                    let granted = link.credits.grant(&mut self.pool);
                    let keepalive = std::mem::take(&mut link.owes_keepalive);
                    if std::mem::take(&mut link.owes_greeting) || granted > 0 {
                        self.send_notice(Notice {
                            granted,
                            ..Notice::default()
                        });
                    } else if keepalive {
                        self.keep_alive(slot);
                    }
                }
            } else if let Wire::Dynamic(route) = &mut self.links[slot].wire
                && route.waiting
            {
                route.owes_notice = true;
            } else if self.links[slot].is_sending() {
                index += 1;
                continue;
            }
            self.links[slot].listed = false;
            self.listed.swap_remove(index);
        }
    }

    /// A completion also stands for the unsignalled requests before it.
    #[inline]
    pub(super) fn sent(
        &mut self,
        slot: usize,
        completion: &ibv_wc,
        number: u64,
        mut events: Option<&mut impl Report>,
    ) {
        let link = &self.links[slot];
        let earlier = usize::from((number as u16).wrapping_sub(link.retired));
        if u64::from(link.serial) != number >> 16 || earlier >= link.work.len() {
            return;
        }
        if completion.status != IBV_WC_SUCCESS {
            self.links[slot]
                .culprit
                .get_or_insert((number as u16, completion.status));
            return self.fail_for(slot, completion);
        }
        for _ in 0..=earlier {
            self.retire(slot, None, events.as_deref_mut());
        }
    }

    /// Ends a link's oldest request, which the NIC has let go of.
    #[inline]
    pub(super) fn retire(
        &mut self,
        slot: usize,
        error: Option<&Error>,
        events: Option<&mut impl Report>,
    ) {
        let link = &mut self.links[slot];
        let Some(work) = link.work.pop_front() else {
            return;
        };
        link.retired = link.retired.wrapping_add(1);
        self.outstanding -= 1;
        let closed = || Error::new(Status::CANCELLED, "the connection was closed");
        let (token, result) = match work {
            Work::Nothing => return,
            Work::Farewell => return self.fail(slot, closed()),
            Work::Message(token, buffer) => {
                self.free_buffers.extend(buffer);
                if token == Token::NONE {
                    return;
                }
                if matches!(link.wire, Wire::Dynamic(_)) || !link.acknowledged.is_empty() {
                    return link.acknowledged.push(token);
                }
                (token, error.cloned().map_or(Ok(0), Err))
            }
            Work::Receipt => {
                let result = (error.cloned()).map_or_else(|| self.peer_is_open(slot, true), Err);
                let tokens = self.links[slot].acknowledged.drain(..);
                if let Some(events) = events {
                    tokens.for_each(|token| events.completed(token, result.as_ref().copied()));
                }
                return;
            }
            Work::Put(token) => (token, error.cloned().map_or(Ok(0), Err)),
            Work::Get(token) => (token, error.or(link.ending()).cloned().map_or(Ok(0), Err)),
            Work::UnconfirmedGet {
                token,
                source,
                long,
            } => {
                link.long_gets -= u32::from(long);
                if error.is_none() && link.is_sending() {
                    return self.confirm_get(slot, token, source);
                }
                (
                    token,
                    Err(error.or(link.ending()).cloned().unwrap_or_else(closed)),
                )
            }
            Work::StatusRead(get) => {
                let known = error.or(link.ending()).cloned();
                (
                    get.unwrap_or(Token::NONE),
                    known.map_or_else(|| self.peer_is_open(slot, false), Err),
                )
            }
            Work::Atomic(update, buffer) => {
                let mut found = [0; 8];
                // SAFETY: the NIC has let go of the buffer.
                found.copy_from_slice(&unsafe { self.send_buffers.bytes(buffer) }[..8]);
                let result = match (
                    error,
                    self.updates[update as usize].finish(u64::from_ne_bytes(found)),
                ) {
                    (Some(error), _) => Err(error.clone()),
                    (None, Some(old)) => Ok(old),
                    (None, None) if link.is_sending() => return self.attempt(slot, update, buffer),
                    (None, None) => Err(closed()),
                };
                self.free_buffers.push(buffer);
                (self.updates.remove(update as usize).token, result)
            }
        };
        if let Some(events) = events {
            events.completed(token, result.as_ref().copied());
        }
    }

    #[cold]
    pub(super) fn fail_for(&mut self, slot: usize, completion: &ibv_wc) {
        if matches!(self.links[slot].state, State::Ending(..)) {
            return;
        }

        let cause = match completion.status {
            // The port's own event may not have been read yet.
            _ if !self.port_is_active() => format!("the port {} is down", self.port.name()),
            IBV_WC_RETRY_EXC_ERR => "the peer's NIC gave no answer within MEMLANE_PEER_TIMEOUT; the peer has ended or the link is cut".into(),
            IBV_WC_REM_ACCESS_ERR => "the peer's NIC refused a key; the memory is no longer registered, or the peer has disconnected".into(),
            IBV_WC_LOC_PROT_ERR => "a local buffer is not registered for this transfer".into(),
            IBV_WC_WR_FLUSH_ERR => "the NIC stopped the connection".into(),
            status => format!("{} (vendor code {:#x})", self.device.status_text(status), completion.vendor_err),
        };
        let error = Error::new(Status::PEER_FAILED, cause);
        if completion.status == IBV_WC_RETRY_EXC_ERR {
            self.fail_siblings(slot, &error);
        }
        self.fail(slot, error);
    }
}
