//! Work requests that are posted with one call. All of them are for one queue pair.

use std::ptr::null_mut;

use memlane_plugin_api::Result;

use crate::nic::QueuePair;
use crate::sys::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, ibv_send_wr, ibv_sge};

pub const BATCH: usize = 16;
/// A full batch still has room for a receipt.
const ROOM: usize = BATCH + 1;
/// The most bytes that travel inside a work request. More would slow down the NIC's fetch of each.
pub const MAX_INLINE: usize = 220;

pub struct Batch {
    requests: [ibv_send_wr; ROOM],
    entries: [ibv_sge; ROOM],
    inline: [[u8; MAX_INLINE]; ROOM],
    /// How much of `inline` goes before a request's entry. Only a ring can post that.
    preceding: [u8; ROOM],
    pub count: usize,
    /// The host waits for the completion of a message in it.
    pub is_awaited: bool,
    /// The slot of the link that they are for.
    pub link: usize,
}

// SAFETY: its pointers are set just before a post, and lead only into itself.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            requests: [ibv_send_wr::ZERO; ROOM],
            entries: [ibv_sge::ZERO; ROOM],
            inline: [[0; MAX_INLINE]; ROOM],
            preceding: [0; ROOM],
            count: 0,
            is_awaited: false,
            link: 0,
        })
    }

    /// Room for the next request's inline data.
    #[inline]
    pub fn inline(&mut self) -> &mut [u8] {
        &mut self.inline[self.count]
    }

    /// Puts a header before the next request's entry.
    pub fn precede(&mut self, header: &[u8]) {
        self.inline()[..header.len()].copy_from_slice(header);
        self.preceding[self.count] = header.len() as u8;
    }

    /// Makes the last request ask for a completion. False if it did already.
    pub fn signal_last(&mut self) -> bool {
        let flags = &mut self.requests[self.count - 1].send_flags;
        std::mem::replace(flags, *flags | IBV_SEND_SIGNALED) & IBV_SEND_SIGNALED == 0
    }

    /// Takes the requests out, each with its inline bytes and the entry that follows them.
    ///
    /// # Safety
    /// The buffers of inline requests can be read while the result is used.
    #[inline]
    pub unsafe fn drain(&mut self) -> impl Iterator<Item = (&ibv_send_wr, &[u8], &ibv_sge)> {
        let (count, preceding) = (
            std::mem::take(&mut self.count),
            std::mem::take(&mut self.preceding),
        );
        let this = &*self;
        (0..count).map(move |at| {
            let (request, entry) = (&this.requests[at], &this.entries[at]);
            if request.send_flags & IBV_SEND_INLINE == 0 {
                return (request, &this.inline[at][..preceding[at].into()], entry);
            }
            // SAFETY: the caller's promise.
            let bytes = unsafe {
                std::slice::from_raw_parts(entry.addr as *const u8, entry.length as usize)
            };
            (request, bytes, &ibv_sge::ZERO)
        })
    }

    /// Adds a request for the caller to fill in.
    #[inline]
    pub fn push(&mut self, entry: ibv_sge) -> &mut ibv_send_wr {
        self.entries[self.count] = entry;
        self.count += 1;
        &mut self.requests[self.count - 1]
    }

    /// # Safety
    /// The requests' buffers are the NIC's until they complete or `pair` is dropped.
    #[inline]
    pub unsafe fn post(&mut self, pair: &QueuePair) -> Result<()> {
        let mut next = null_mut();
        let count = std::mem::take(&mut self.count);
        for (request, entry) in self.requests[..count]
            .iter_mut()
            .zip(&mut self.entries)
            .rev()
        {
            // To some NICs a length of zero means 2 GiB, so an empty request has no entry.
            request.num_sge = (entry.length > 0).into();
            request.sg_list = entry;
            request.next = next;
            next = request;
        }
        // SAFETY: the chain was just linked, and the caller vouches for the buffers.
        unsafe { pair.send(next) }
    }
}
