//! The sender's side of a streamed rendezvous: the ranges that a peer pulls go out as data frames,
//! in the order asked. Device memory is staged a few chunks ahead of the lane.

use std::io::IoSlice;

use memlane_plugin_api::Outcome;

use super::{ChunkId, Rndv, SendId, check_staging, chunk_size};
use crate::Result;
use crate::memory::buffer::host_bytes;
use crate::memory::copies::Flow;
use crate::memory::staging::Staged;
use crate::protocol::core::{Core, Lanes, LinkId, PeerId, Turn, Waiter, violation};
use crate::wire::control::Control;
use crate::wire::frame::{DATA_PREFIX, data_prefix};

/// The chunks that are staged for one peer at a time.
const CHUNKS_AHEAD: usize = 4;

/// A range that is still to be sent. It is one of its send's holds.
#[derive(Clone, Copy)]
pub(super) struct Serve {
    send: SendId,
    part: u64,
    offset: usize,
    length: usize,
}

/// The next piece of a range. It is one of its send's holds too.
pub(super) struct Chunk {
    range: Serve,
    sent: usize,
    staged: Option<Staged>,
    is_copying: bool,
}

impl Rndv {
    pub fn pulled(
        &mut self,
        core: &mut Core,
        (peer, request_id): (PeerId, u64),
        part: u64,
        (offset, length): (u64, u64),
    ) -> Result<()> {
        let (id, send) = self.named_send(peer, request_id)?;
        let end = offset.checked_add(length);
        if length == 0 || end.is_none_or(|end| end > send.message.buffer.length as u64) {
            return Err(violation("it pulled a range outside the message"));
        }
        send.holds += 1;
        core.peers[peer].rndv.serves.push_back(Serve {
            send: id,
            part,
            offset: offset as usize,
            length: length as usize,
        });
        core.wake_peer(peer);
        Ok(())
    }

    /// Cuts chunks from the oldest ranges, and starts their copies.
    fn prepare_chunks(&mut self, core: &mut Core, id: PeerId) {
        while core.peers[id].rndv.chunks.len() < CHUNKS_AHEAD
            && let Some(mut range) = core.peers[id].rndv.serves.pop_front()
        {
            let send = &mut self.sends[range.send];
            let (total, message) = (send.message.buffer.length, &mut send.message);
            let size = chunk_size(core, total);
            let device =
                (message.buffer.device()).filter(|_| send.awaits_fin && message.error.is_none());
            let staged = device.map(|device| {
                check_staging(core, id, device, total)?;
                core.copies.staging.take(device, range.length.min(size))
            });
            let staged = staged.transpose().unwrap_or_else(|error| {
                message.error = Some(error);
                None
            });
            let queue = &mut core.peers[id].rndv;
            if staged.is_some() && range.length > size {
                queue.serves.push_front(Serve {
                    offset: range.offset + size,
                    length: range.length - size,
                    ..range
                });
                (range.length, send.holds) = (size, send.holds + 1);
            }
            let address = staged.as_ref().map(|staged| staged.address);
            let chunk = self.chunks.insert(Chunk {
                range,
                sent: 0,
                staged,
                is_copying: address.is_some(),
            });
            queue.chunks.push_back(chunk);
            if let Some(address) = address {
                let (bytes, waiter) = (
                    range.offset..range.offset + range.length,
                    Waiter::Chunk(chunk),
                );
                let side = Flow::ToHost.at(address).for_peer(id.to_raw());
                // SAFETY: the chunk holds the send and the staging buffer until the copy ends.
                unsafe { core.copy(&message.buffer, bytes, side, waiter) };
            }
        }
    }

    pub fn chunk_staged(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: ChunkId,
        result: Result<()>,
    ) {
        let chunk = &mut self.chunks[id];
        chunk.is_copying = false;
        let message = &mut self.sends[chunk.range.send].message;
        message.note(result);
        if core.peers[message.peer].rndv.chunks.contains(&id) {
            core.wake_peer(message.peer)
        } else {
            self.drop_chunk(core, lanes, id)
        }
    }

    /// Sends one data frame.
    pub fn push_data(
        &mut self,
        core: &mut Core,
        lanes: &mut Lanes,
        id: PeerId,
        link: LinkId,
    ) -> Turn {
        self.prepare_chunks(core, id);
        let peer = &core.peers[id];
        let first = peer.rndv.chunks.front();
        let Some(&chunk_id) = first.filter(|&&chunk| !self.chunks[chunk].is_copying) else {
            return Turn::Idle;
        };
        let chunk = &mut self.chunks[chunk_id];
        let (range, send) = (chunk.range, &mut self.sends[chunk.range.send]);
        let length = (range.length - chunk.sent).min(peer.route.thresholds.piece - DATA_PREFIX);
        if !send.awaits_fin {
            // The receiver has given up.
        } else if let Some(error) = &send.message.error {
            let (part, fault) = (range.part, error.into());
            core.queue_control(id, Control::Abort { part, fault }, Waiter::Nobody);
        } else {
            let (mut scratch, buffer) = (std::mem::take(&mut core.scratch), &send.message.buffer);
            // SAFETY: the chunk holds its send and its staging buffer. It is staged if any of the
            // buffer is on a device, so either way this is host memory.
            let bytes = unsafe {
                match &chunk.staged {
                    Some(staged) => Ok(host_bytes(staged.address + chunk.sent as u64, length)),
                    None => buffer.range(range.offset + chunk.sent, length, &mut scratch),
                }
            };
            let outcome = bytes.map(|bytes| {
                let prefix = data_prefix(range.part);
                let pieces = [&prefix[..], bytes].map(IoSlice::new);
                core.transmit(lanes, link, &pieces, false, Waiter::Nobody)
            });
            core.scratch = scratch;
            match outcome {
                Ok(Outcome::Busy) => return Turn::Blocked,
                Ok(_) => {
                    chunk.sent += length;
                    core.counts.copied.add(length);
                }
                Err(error) => send.message.error = Some(error),
            }
            if chunk.sent < range.length {
                return Turn::Sent;
            }
        }
        core.peers[id].rndv.chunks.pop_front();
        self.drop_chunk(core, lanes, chunk_id);
        Turn::Sent
    }

    fn drop_chunk(&mut self, core: &mut Core, lanes: &mut Lanes, id: ChunkId) {
        if let Some(chunk) = self.chunks.remove(id) {
            core.copies.staging.give_back(chunk.staged);
            self.send_hold_ended(core, lanes, chunk.range.send, Ok(()));
        }
    }

    /// Forgets what a failed peer pulled. A chunk that is being copied goes when that ends.
    pub(super) fn drop_serves(&mut self, core: &mut Core, lanes: &mut Lanes, id: PeerId) {
        for range in std::mem::take(&mut core.peers[id].rndv.serves) {
            self.send_hold_ended(core, lanes, range.send, Ok(()));
        }
        for chunk in std::mem::take(&mut core.peers[id].rndv.chunks) {
            if !self.chunks[chunk].is_copying {
                self.drop_chunk(core, lanes, chunk);
            }
        }
    }
}
