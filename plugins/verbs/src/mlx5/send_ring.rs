//! A queue pair's send ring. The NIC must see a request, then the record that counts it, then the
//! doorbell. A lone request is written to the doorbell whole, which spares the NIC its fetch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memlane_plugin_api::{Error, Result, Status};

use super::barrier;
pub use super::wqe::ListOperation;
use super::wqe::{self, Wqe};
use crate::batch::Batch;
use crate::links::link::DEPTH;
use crate::sys::mlx5::*;

const BLOCK: usize = MLX5_SEND_WQE_BB;
/// The blocks that a link's requests can take on a reliable pair, and on an initiator.
pub const LINK_BLOCKS: usize = DEPTH * wqe::LARGEST.div_ceil(BLOCK);
pub const INITIATOR_BLOCKS: usize = DEPTH * wqe::LARGEST_DYNAMIC / BLOCK;

/// A doorbell register has two halves that take turns, and several pairs may share it. This has
/// each one's address and the offset of its next half, which only one thread uses at a time.
#[derive(Default)]
pub struct Registers(Vec<(usize, Arc<AtomicUsize>)>);

impl Registers {
    fn turn(&mut self, register: *mut u8) -> Arc<AtomicUsize> {
        self.0.retain(|(_, turn)| Arc::strong_count(turn) > 1);
        if let Some((_, turn)) = self.0.iter().find(|known| known.0 == register as usize) {
            return turn.clone();
        }
        let turn = Arc::<AtomicUsize>::default();
        self.0.push((register as usize, turn.clone()));
        turn
    }
}

pub struct SendRing {
    ring: mlx5dv_qp,
    turn: Arc<AtomicUsize>,
    number: u32,
    /// The blocks that were filled, and those that the NIC is known to be done with.
    filled: u16,
    freed: u16,
    /// By a request's first block: its identifier and the block after its last.
    requests: Box<[(u64, u16)]>,
    last: Box<Wqe>,
}

// SAFETY: its pointers lead to memory that only its owner uses, from any one thread at a time.
unsafe impl Send for SendRing {}

impl SendRing {
    /// # Safety
    /// `ring` describes the unused queue pair `number`, which outlives every use of the result.
    pub unsafe fn new(
        ring: mlx5dv_qp,
        number: u32,
        blocks: usize,
        registers: &mut Registers,
    ) -> Result<Box<Self>> {
        let count = ring.wqe_cnt as usize;
        if ring.stride as usize != BLOCK
            || !count.is_power_of_two()
            || !(blocks..=1 << 15).contains(&count)
        {
            let message = format!(
                "the NIC's send ring has {count} blocks of {} bytes, which does not suit",
                ring.stride
            );
            return Err(Error::new(Status::UNSUPPORTED, message));
        }
        Ok(Box::new(Self {
            ring,
            turn: registers.turn(ring.reg),
            number,
            filled: 0,
            freed: 0,
            requests: vec![(0, 0); count].into(),
            last: Box::new(Wqe::EMPTY),
        }))
    }

    /// Follows a reset of the queue pair, for which the library has cleared the record.
    pub fn reset(&mut self) {
        (self.filled, self.freed) = (0, 0);
    }

    #[inline]
    fn place_of(&self, index: u16) -> usize {
        usize::from(index) & (self.requests.len() - 1)
    }

    /// Copies `last` into the ring.
    #[inline]
    fn append(&mut self, identifier: u64) -> Result<()> {
        let blocks = self.last.length.div_ceil(BLOCK);
        if usize::from(self.filled.wrapping_sub(self.freed)) + blocks > self.requests.len() {
            return Err(Error::new(Status::DEVICE, "the send ring is full"));
        }
        let first = self.place_of(self.filled);
        for block in self.last.bytes.chunks_exact(BLOCK).take(blocks) {
            // SAFETY: the place lies in the ring, and the NIC is done with it.
            unsafe {
                let place = self.ring.buf.add(self.place_of(self.filled) * BLOCK);
                place.copy_from_nonoverlapping(block.as_ptr(), BLOCK);
            }
            self.filled = self.filled.wrapping_add(1);
        }
        self.requests[first] = (identifier, self.filled);
        Ok(())
    }

    #[inline]
    fn ring_doorbell(&mut self, lone: bool) {
        let whole = self.last.length.next_multiple_of(BLOCK);
        let length = if lone && whole <= self.ring.size as usize {
            whole
        } else {
            8
        };
        let half = self.turn.load(Relaxed);
        barrier::stores();
        // SAFETY: the record and both halves of the register are mapped while the pair lives, and
        // `length` bytes fit in a half.
        unsafe {
            self.ring
                .dbrec
                .add(MLX5_SND_DBR)
                .write_volatile(u32::from(self.filled).to_be());
            barrier::flush();
            let (register, words) = (
                self.ring.reg.add(half).cast::<u64>(),
                self.last.bytes.as_ptr().cast::<u64>(),
            );
            for at in 0..length / 8 {
                register.add(at).write_volatile(words.add(at).read());
            }
        }
        barrier::flush();
        self.turn.store(half ^ self.ring.size as usize, Relaxed);
    }

    /// Posts a batch that is not empty. An initiator takes the `vector` of its target.
    ///
    /// # Safety
    /// The requests' buffers are the NIC's until they complete or the pair is reset or dropped.
    #[inline]
    pub unsafe fn post(&mut self, batch: &mut Batch, vector: Option<&mlx5_wqe_av>) -> Result<()> {
        let lone = batch.count == 1;
        // SAFETY: the caller vouches for the buffers.
        for (request, inline, entry) in unsafe { batch.drain() } {
            self.last
                .request((self.number, self.filled), vector, request, inline, entry);
            self.append(request.wr_id)?;
        }
        self.ring_doorbell(lone);
        Ok(())
    }

    /// # Safety
    /// An appended buffer is the NIC's until it has left the list.
    pub unsafe fn change_list(&mut self, operation: &ListOperation, synced: u16) -> Result<()> {
        self.last
            .list_operation((self.number, self.filled), operation, synced);
        self.append(0)?;
        self.ring_doorbell(true);
        Ok(())
    }

    /// Frees the ring up to the end of the request at `index`, and returns its identifier.
    #[inline]
    pub fn complete(&mut self, index: u16) -> Option<u64> {
        let (identifier, end) = self.requests[self.place_of(index)];
        let outstanding = index.wrapping_sub(self.freed) < self.filled.wrapping_sub(self.freed);
        outstanding.then(|| {
            self.freed = end;
            identifier
        })
    }

    pub fn complete_oldest(&mut self) {
        self.complete(self.freed);
    }
}
