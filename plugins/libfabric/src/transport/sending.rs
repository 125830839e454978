//! Hands frames and transfers to the provider, in the order of their connection's queue.
//!
//! A send completes when the peer has acknowledged it, or when the provider's own completion says
//! as much. A TCP socket says so only of what fits the peer's window, and only after a time in which
//! an active peer would have answered. One that was away for that long reads before it writes, since
//! a write to a sender that has exited makes its provider drop what is unread.

use std::io::IoSlice;

use memlane_plugin_api::{Error, Result, Status, Token};
use zerocopy::IntoBytes;

use super::{FabricTransport, find, index};
use crate::endpoint::{Local, Operation};
use crate::link::{Fate, Sent, WINDOW};
use crate::providers::{Carried, SOCKET_GRACE, SOCKET_WINDOW};
use crate::slots::{Stage, Work};
use crate::sys::{FI_TRANSMIT_COMPLETE, fi_rma_iov};
use crate::wire::{self, ACK_NOW, ACK_SOON, Header};

/// How many idle polls an acknowledgement waits for a frame to ride on.
const ACK_PATIENCE: u32 = 8;

impl FabricTransport {
    /// Copies a frame into a slot at the end of a link's queue.
    #[inline]
    pub(super) fn enqueue(
        &mut self,
        id: u64,
        kind: u8,
        mut flags: u8,
        pieces: &[IoSlice<'_>],
        token: Token,
    ) -> Result<()> {
        let payload: usize = pieces.iter().map(|piece| piece.len()).sum();
        if payload as u64 > self.info.max_message {
            return Err(Error::new(Status::INVALID, "the message is too long"));
        }
        let (link, length) = (&mut self.links[index(id)], size_of::<Header>() + payload);
        let number = (kind >= wire::ACCEPT).then(|| link.next_number());
        let slot = (self.slots).take(&mut self.endpoint, id, Work::Frame(length, number))?;
        if number.is_some() {
            link.sent_bytes += length;
            let (is_trusted, wish) = match self.profile.carried {
                Carried::ToPeer => (true, 0),
                Carried::ToSocket if link.sent_bytes <= SOCKET_WINDOW => (true, ACK_SOON),
                _ => (false, ACK_NOW),
            };
            flags |= if kind == wire::DATA { wish } else { 0 };
            link.sent.push_back(Sent {
                token,
                length,
                is_trusted,
                sure_at: None,
            });
        }
        let header = Header {
            number: number.unwrap_or(0).into(),
            ack: link.delivered.into(),
            kind,
            flags,
            ..Header::default()
        };
        if link.held == 0 {
            (link.wishes, link.idle_polls) = (0, 0);
        }
        link.acknowledged = link.delivered;
        let Local(mut place, ..) = self.slots.buffer(slot, length);
        for bytes in [header.as_bytes()]
            .into_iter()
            .chain(pieces.iter().map(|piece| &**piece))
        {
            // SAFETY: the slot is this frame's alone, and holds a header and `max_message` bytes.
            unsafe {
                place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                place = place.add(bytes.len());
            }
        }
        link.queue.push_back(slot);
        self.activate(id);
        Ok(())
    }

    /// Queues a frame without which the connection cannot go on.
    pub(super) fn control(&mut self, id: u64, kind: u8, flags: u8, body: &[u8]) {
        if let Err(cause) = self.enqueue(id, kind, flags, &[IoSlice::new(body)], Token::NONE) {
            self.doom(id, Fate::Silent, cause);
        }
    }

    /// Posts a link's queue until the provider is busy.
    #[inline]
    pub(super) fn flush(&mut self, id: u64) {
        let link = &mut self.links[index(id)];
        while let Some(&slot) = link.queue.front().filter(|_| link.doom.is_none()) {
            let remote = link.remote.unwrap_or_default();
            let word = Operation::Read(fi_rma_iov {
                addr: remote.word.get(),
                len: 8,
                key: remote.key.get(),
            });
            let (operation, local) = match self.slots.work[slot].1 {
                // Until the peer has answered, only the call can go.
                Work::Frame(_, Some(_)) if link.remote.is_none() => return,
                Work::Frame(length, _) => {
                    let local = self.slots.buffer(slot, length);
                    // SAFETY: the slot is not posted, and its frame starts with this field.
                    unsafe { local.0.cast::<[u8; 8]>().write(remote.link.to_bytes()) };
                    let is_acknowledged = self.profile.carried == Carried::ToPeer;
                    let flags = u64::from(is_acknowledged) * FI_TRANSMIT_COMPLETE;
                    (Operation::Send { flags }, local)
                }
                Work::Transfer(transfer) if transfer.stage == Stage::Queued => {
                    match transfer.is_put {
                        true => (Operation::Write(transfer.remote), transfer.local),
                        false => (Operation::Read(transfer.remote), transfer.local),
                    }
                }
                _ => (word, self.slots.buffer(slot, 8)),
            };
            let context = self.slots.context(slot);
            // SAFETY: the slot stays taken until its completion. So does the buffer of a transfer,
            // unless the process on the other side has ended.
            match unsafe { self.endpoint.post(context, operation, local, link.peer) } {
                Ok(true) => _ = link.queue.pop_front(),
                Ok(false) => return,
                Err(cause) => return self.doom(id, Fate::Broken, cause),
            }
            match &mut self.slots.work[slot].1 {
                Work::Frame(..) => link.unfinished += 1,
                Work::Transfer(transfer) if transfer.stage == Stage::Queued => {
                    transfer.stage = Stage::Posted
                }
                _ => {}
            }
        }
    }

    /// The provider has completed a frame.
    #[inline]
    pub(super) fn carried(&mut self, id: u64, number: Option<u16>) {
        let link = &mut self.links[index(id)];
        let place = number.map(|number| usize::from(number.wrapping_sub(link.first)));
        let sent = place.and_then(|place| link.sent.get_mut(place));
        if let Some(sent) = sent.filter(|sent| sent.is_trusted) {
            sent.sure_at = Some(match self.profile.carried {
                Carried::ToSocket => self.now + SOCKET_GRACE,
                _ => self.now,
            });
        }
    }

    /// Does what each active link has waiting, and keeps those that have more.
    pub(super) fn attend(&mut self, is_idle: bool) {
        let mut place = 0;
        while let Some(&id) = self.active.get(place) {
            if find(&mut self.links, id).is_some() && self.attend_to(id, is_idle) {
                place += 1;
            } else {
                self.active.swap_remove(place);
            }
        }
    }

    #[inline]
    fn attend_to(&mut self, id: u64, is_idle: bool) -> bool {
        let link = &mut self.links[index(id)];
        link.settle_sure(self.now, &mut self.ended);
        let owed = usize::from(link.delivered.wrapping_sub(link.acknowledged));
        let may_owe = owed > 0 && link.doom.is_none();
        link.idle_polls += u32::from(is_idle && may_owe && link.wishes != 0);
        let is_due = link.wishes & ACK_NOW != 0 || link.idle_polls >= ACK_PATIENCE;
        if may_owe && (is_due || owed >= WINDOW / 2) {
            self.control(id, wire::ACK, 0, &[]);
        }
        self.flush(id);
        if !self.links[index(id)].is_open() && self.attend_to_ending(id) {
            return false;
        }
        let link = &mut self.links[index(id)];
        let next = link.sent.get(link.settled);
        link.is_active = !link.queue.is_empty()
            || may_owe && link.wishes != 0
            || next.is_some_and(|sent| sent.sure_at.is_some())
            || !link.is_reported && link.fin_deadline.is_some();
        link.is_active
    }
}
