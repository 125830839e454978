//! The path of a small host message, from the call to the lane and into the matcher.
//!
//! It passes scalars and writes fields in place. A struct that is built and then moved is read
//! back in wider loads than it was written in, and such a load waits for every earlier store,
//! which includes the last message's cache miss in the peer's ring.

use slotmap::{Key, KeyData};

use super::engine::Engine;
use super::inbound::completion;
use super::peer::{Endpoint, LinkId, PeerId, charge};
use super::receive::label;
use super::requests::{Request, RequestId, State};
use crate::matching::{ANY_SOURCE, Pattern};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::control::Method;
use crate::wire::frame::{Class, Head, MessageFrame};

impl Engine {
    /// Writes a message without a header into its lane. False if it needs the general path.
    ///
    /// # Safety
    /// The bytes are host memory that is valid during the call.
    #[inline(always)]
    pub unsafe fn send_small(
        &mut self,
        to: Endpoint,
        head: Head,
        word: u64,
        source: *const u8,
        length: usize,
        extra: u64,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(to.0) else {
            return false;
        };
        if length >= peer.direct_end
            || peer.credit < charge(length)
            || peer.offload.outward.is_some()
        {
            return false;
        }
        let (lane, prefix) = (peer.lane, head.prefix_length());
        let sent = self.transports[lane].send_in_place(
            peer.connection,
            prefix + length,
            #[inline(always)]
            |frame| {
                // SAFETY: the frame has room for the prefix and the payload, and the caller vouches
                // for that.
                unsafe {
                    copy_bytes(source, frame.as_mut_ptr().add(prefix), length);
                    // Last, since a consumer may be polling the frame's first line.
                    head.write_prefix(word, extra, frame.as_mut_ptr());
                }
            },
        );
        match sent {
            Some(Ok(())) => {
                peer.credit -= charge(length);
                self.tally.sent[Method::Eager as usize].add(length);
                self.tally.lanes[lane].add(length);
                return true;
            }
            Some(Err(error)) => self.send_in_place_failed(to.0, error),
            None => {}
        }
        false
    }

    #[cold]
    pub(super) fn send_in_place_failed(&mut self, peer: PeerId, error: crate::Error) {
        if let Some(link) = self.peers[peer].link {
            self.call_failed(link, error);
        }
    }

    /// Posts a receive into host memory, and calls nothing. `None` if it needs the general path.
    ///
    /// # Safety
    /// The bytes stay valid, and are not otherwise used, until the request completes.
    #[inline(always)]
    pub unsafe fn receive_plainly(
        &mut self,
        pattern: Pattern,
        room: *const u8,
        length: usize,
    ) -> Option<Request> {
        if self.offload.is_on
            || !self.unexpected.is_empty()
            || !self.posted.has_room()
            || self.is_at_request_limit()
        {
            return None;
        }
        let source = match pattern.label.source {
            ANY_SOURCE => None,
            raw => {
                let id = PeerId::from(KeyData::from_ffi(raw));
                // A peer that can be sent to is open, and watched.
                self.peers.get(id).filter(|peer| peer.direct_end != 0)?;
                Some(id)
            }
        };
        let request = self.requests.slots.reuse(
            #[inline(always)]
            || State::Posted {
                buffer: Buffer::new(room, length).in_host_memory(),
                source,
            },
        )?;
        self.posted.insert_in_room(pattern, request);
        Some(Request(request))
    }

    /// Completes the receive that is first in line, if the frame is a small message that fits it.
    /// Runs in a callback. Its only call comes last, so that it saves no registers.
    #[inline(always)]
    pub(super) fn small_arrived(&mut self, link_id: LinkId, bytes: &[u8]) -> Option<()> {
        let link = self.links.get_mut(link_id)?;
        let id = link.direct_from?;
        let frame = MessageFrame::parse_small(bytes, Class::Tagged)?;
        let request = self.posted.first_if_fits(&label(id, &frame))?;
        let slot = self.requests.slots.get_mut(request)?;
        let (source, length) = (frame.body.as_ptr(), frame.body.len());
        let target = match &slot.state {
            State::Posted { buffer, .. } if buffer.is_plain() && length <= buffer.length => {
                buffer.address as *mut u8
            }
            _ => return None,
        };
        let done = State::Done(Ok(completion(id, &frame.envelope, length)));
        // A plain buffer needs no drop.
        std::mem::forget(std::mem::replace(&mut slot.state, done));
        self.posted.remove_first();
        self.tally.received[Method::Eager as usize].add(length);
        link.owed += charge(length);
        // SAFETY: a posted buffer is valid, and this one is host memory with enough room. Nobody
        // can look at the request before the callback returns.
        unsafe {
            if slot.is_polled() && link.owed < self.limits.credit_step() {
                copy_bytes(source, target, length);
            } else {
                self.copy_and_tell(source, target, length, request, link_id.data().as_ffi());
            }
        }
        Some(())
    }

    /// The end of `small_arrived`, where the sender or the application is to be told something.
    ///
    /// # Safety
    /// As for `copy_bytes`.
    #[inline(never)]
    unsafe fn copy_and_tell(
        &mut self,
        source: *const u8,
        target: *mut u8,
        length: usize,
        request: RequestId,
        link: u64,
    ) {
        // SAFETY: the caller's promise.
        unsafe { copy_bytes(source, target, length) };
        if !self.requests.slots[request].is_polled() {
            self.requests.hand_over_done(request);
        }
        let link = &mut self.links[KeyData::from_ffi(link).into()];
        if let Some(peer) = link.peer.filter(|_| link.owed >= self.limits.credit_step()) {
            self.peers[peer].owed += std::mem::take(&mut link.owed);
            self.return_credit(peer);
        }
    }
}
