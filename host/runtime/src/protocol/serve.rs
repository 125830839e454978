//! The sender's side of a streamed rendezvous: the ranges that a peer pulls go out as data frames,
//! in the order asked. Device memory is staged a few chunks ahead of the lane.

use std::io::IoSlice;

use memlane_plugin_api::Outcome;

use super::engine::{Engine, Waiter};
use super::outbox::Turn;
use super::peer::{LinkId, PeerId, violation};
use super::send::{Phase, SendId, host_bytes};
use crate::memory::copies::Flow;
use crate::memory::resident::Resident;
use crate::memory::staging::Staged;
use crate::wire::control::Control;
use crate::wire::frame::{DATA_PREFIX, data_prefix};
use crate::{Error, ErrorKind, Result};

/// The chunks that are staged for one peer at a time.
const CHUNKS_AHEAD: usize = 4;
/// A staged message is cut into at least this many chunks, so that its copies overlap...
const PIPELINE_DEPTH: usize = 4;
/// ...unless they would be so small that starting each costs more than that gains.
const SMALLEST_CHUNK: usize = 64 << 10;

slotmap::new_key_type! {
    pub struct ChunkId;
}

/// A range that is still to be sent. It is one of its send's holds.
#[derive(Clone, Copy)]
pub struct Serve {
    send: SendId,
    part: u64,
    offset: usize,
    length: usize,
}

/// The next piece of a range. It is one of its send's holds too.
pub struct Chunk {
    range: Serve,
    sent: usize,
    staged: Option<Staged>,
    is_copying: bool,
}

impl Engine {
    /// The size of the pieces in which a message of `length` bytes is staged.
    pub(super) fn chunk_size(&self, length: usize) -> usize {
        length
            .div_ceil(PIPELINE_DEPTH)
            .max(SMALLEST_CHUNK)
            .min(self.limits.staging)
    }

    /// Refuses to stage a large message if the settings are strict.
    pub(super) fn check_staging(
        &self,
        peer: PeerId,
        device: &Resident,
        length: usize,
    ) -> Result<()> {
        if self.limits.strict && length >= self.peers[peer].thresholds.eager_end {
            let message = format!(
                "{length} bytes of {} memory have no direct route, and MEMLANE_STRICT_ROUTES forbids staging them through the host",
                device.kind()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    pub(super) fn pulled(
        &mut self,
        peer: PeerId,
        ticket: u64,
        part: u64,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let (id, send) = self.offered(peer, ticket)?;
        if length == 0
            || offset
                .checked_add(length)
                .is_none_or(|end| end > send.buffer.length as u64)
        {
            return Err(violation("it pulled a range outside the message"));
        }
        send.holds += 1;
        self.peers[peer].serves.push_back(Serve {
            send: id,
            part,
            offset: offset as usize,
            length: length as usize,
        });
        self.wake_peer(peer);
        Ok(())
    }

    /// Cuts chunks from the oldest ranges, and starts their copies.
    fn prepare_chunks(&mut self, id: PeerId) {
        while self.peers[id].chunks.len() < CHUNKS_AHEAD {
            let Some(mut range) = self.peers[id].serves.pop_front() else {
                return;
            };
            let send = &self.sends[range.send];
            let device = send
                .buffer
                .device()
                .filter(|_| send.phase == Phase::Offered && send.error.is_none())
                .cloned();
            let (total, chunk_size) = (send.buffer.length, self.chunk_size(send.buffer.length));
            let staged = device.map(|device| {
                self.check_staging(id, &device, total)?;
                self.copies
                    .staging
                    .take(&device, range.length.min(chunk_size))
            });
            let send = &mut self.sends[range.send];
            let staged = staged.transpose().unwrap_or_else(|error| {
                send.error = Some(error);
                None
            });
            if staged.is_some() && range.length > chunk_size {
                self.peers[id].serves.push_front(Serve {
                    offset: range.offset + chunk_size,
                    length: range.length - chunk_size,
                    ..range
                });
                (range.length, send.holds) = (chunk_size, send.holds + 1);
            }
            let address = staged.as_ref().map(|staged| staged.address);
            let chunk = self.chunks.insert(Chunk {
                range,
                sent: 0,
                staged,
                is_copying: address.is_some(),
            });
            self.peers[id].chunks.push_back(chunk);
            if let Some(address) = address {
                // SAFETY: the chunk holds the send and the staging buffer until the copy ends.
                unsafe {
                    self.copies.start(
                        &send.buffer,
                        range.offset,
                        range.length,
                        Flow::ToHost,
                        address,
                        Waiter::Chunk(chunk),
                    )
                };
            }
        }
    }

    pub(super) fn chunk_staged(&mut self, id: ChunkId, result: Result<()>) {
        let chunk = &mut self.chunks[id];
        chunk.is_copying = false;
        let send = &mut self.sends[chunk.range.send];
        send.error = send.error.take().or(result.err());
        let peer = send.peer;
        if self.peers[peer].chunks.contains(&id) {
            self.wake_peer(peer)
        } else {
            self.drop_chunk(id)
        }
    }

    /// Sends one data frame.
    pub(super) fn push_data(&mut self, id: PeerId, link: LinkId) -> Turn {
        self.prepare_chunks(id);
        let peer = &self.peers[id];
        let Some(&chunk_id) = peer
            .chunks
            .front()
            .filter(|&&chunk| !self.chunks[chunk].is_copying)
        else {
            return Turn::Idle;
        };
        let Chunk {
            range,
            sent,
            ref staged,
            ..
        } = self.chunks[chunk_id];
        let send = &self.sends[range.send];
        let length = (range.length - sent).min(peer.thresholds.piece - DATA_PREFIX);
        if send.phase != Phase::Offered {
            // The receiver has given up.
        } else if let Some(error) = &send.error {
            self.queue_control(
                id,
                Control::Abort {
                    part: range.part,
                    fault: error.into(),
                },
                Waiter::Nobody,
            );
        } else {
            let mut packed = std::mem::take(&mut self.scratch);
            let start = staged.as_ref().map(|staged| staged.address).or(send
                .buffer
                .is_contiguous()
                .then(|| send.buffer.address + range.offset as u64));
            // SAFETY: the chunk holds its send and its staging buffer. It is staged if any of the
            // buffer is on a device, so either way this is host memory.
            let bytes = unsafe {
                match start {
                    Some(start) => host_bytes(start + sent as u64, length),
                    None => {
                        packed.resize(length, 0);
                        send.buffer.pack(range.offset + sent, &mut packed);
                        &packed
                    }
                }
            };
            let outcome = self.transmit(
                link,
                &[IoSlice::new(&data_prefix(range.part)), IoSlice::new(bytes)],
                false,
                Waiter::Nobody,
            );
            self.scratch = packed;
            if outcome == Outcome::Busy {
                return Turn::Blocked;
            }
            self.chunks[chunk_id].sent += length;
            if sent + length < range.length {
                return Turn::Sent;
            }
        }
        self.peers[id].chunks.pop_front();
        self.drop_chunk(chunk_id);
        Turn::Sent
    }

    fn drop_chunk(&mut self, id: ChunkId) {
        if let Some(chunk) = self.chunks.remove(id) {
            self.copies.staging.give_back(chunk.staged);
            self.send_hold_ended(chunk.range.send, Ok(()));
        }
    }

    /// Forgets what a failed peer pulled. A chunk that is being copied goes when that ends.
    pub(super) fn drop_serves(&mut self, id: PeerId) {
        for range in std::mem::take(&mut self.peers[id].serves) {
            self.send_hold_ended(range.send, Ok(()));
        }
        for chunk in std::mem::take(&mut self.peers[id].chunks) {
            if !self.chunks[chunk].is_copying {
                self.drop_chunk(chunk);
            }
        }
    }
}
