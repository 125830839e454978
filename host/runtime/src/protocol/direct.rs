//! The path of a small host message, from the call to the lane and into the matcher.
//!
//! It passes scalars and writes fields in place. A struct that is built and then moved is read
//! back in wider loads than it was written in, and such a load waits for every earlier store,
//! which includes the last message's cache miss in the peer's ring.

use super::engine::Engine;
use super::peer::{Endpoint, charge};
use super::requests::{Request, Slot, State};
use crate::matching::{ANY_SOURCE, Label, Pattern};
use crate::memory::buffer::{Buffer, copy_bytes};
use crate::wire::control::Method;
use crate::wire::frame::Head;

impl Engine {
    /// Writes a message without a header into its lane. False if it needs the general path.
    ///
    /// # Safety
    /// The bytes are host memory that is valid during the call.
    #[inline(never)]
    pub unsafe fn send_small(
        &mut self,
        to: u64,
        head: Head,
        word: u64,
        source: *const u8,
        length: usize,
        extra: u64,
    ) -> bool {
        let Some(peer) = Endpoint::from_raw(to).and_then(|to| self.peers.get_mut(to.0)) else {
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
        match (sent, peer.link) {
            (Some(Ok(())), _) => {
                peer.credit -= charge(length);
                self.tally.sent[Method::Eager as usize].add(length);
                self.tally.lanes[lane].add(length);
                return true;
            }
            (Some(Err(error)), Some(link)) => self.call_failed(link, error),
            _ => {}
        }
        false
    }

    /// Posts a receive into host memory. `None` if it needs the general path.
    ///
    /// # Safety
    /// The bytes stay valid, and are not otherwise used, until the request completes.
    #[inline(never)]
    pub unsafe fn receive_plainly(
        &mut self,
        tag: u64,
        mask: u64,
        source: u64,
        room: *const u8,
        length: usize,
        channel: u16,
    ) -> Option<Request> {
        let peer = Endpoint::from_raw(source).map(|source| source.0);
        let is_watched = |peer| {
            self.peers.get(peer).is_some_and(|peer| {
                peer.is_open() && peer.closing.is_none() && !peer.links.is_empty()
            })
        };
        if self.offload.is_on || source != ANY_SOURCE && !peer.is_some_and(is_watched) {
            return None;
        }
        if !self.unexpected.is_empty()
            && let Some(request) = self.take_unexpected(tag, mask, source, room, length, channel)
        {
            return Some(request);
        }
        let request = self.requests.slots.insert_with_key(
            #[inline(always)]
            |_| {
                Slot::new(State::Posted {
                    buffer: Buffer::new(room, length).in_host_memory(),
                    source: peer,
                })
            },
        );
        self.posted.insert(
            Pattern {
                label: Label {
                    tag,
                    source,
                    channel,
                },
                mask,
            },
            request,
        );
        Some(Request(request))
    }

    #[inline(never)]
    fn take_unexpected(
        &mut self,
        tag: u64,
        mask: u64,
        source: u64,
        room: *const u8,
        length: usize,
        channel: u16,
    ) -> Option<Request> {
        let arrival = self.unexpected.take(&Pattern {
            label: Label {
                tag,
                source,
                channel,
            },
            mask,
        })?;
        // SAFETY: only `receive_plainly` calls this, with its caller's buffer.
        Some(unsafe { self.receive_arrival(arrival, Buffer::new(room, length).in_host_memory()) })
    }
}
