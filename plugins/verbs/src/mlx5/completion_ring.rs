//! A completion queue's ring. An entry is ours when its owner bit equals the parity of the lap, and
//! stays untouched until `release` tells the NIC how far we have read.

use std::mem::offset_of;

use memlane_plugin_api::{Error, Result, Status};

use super::barrier;
use crate::sys::mlx5::*;
use crate::sys::*;

/// The words of the doorbell record.
const CONSUMED: usize = 0;
const ARMED: usize = 1;
const INDEX_MASK: u32 = 0xff_ffff;
const ENTRY: usize = size_of::<mlx5_cqe64>();

pub struct CompletionRing {
    ring: mlx5dv_cq,
    consumed: u32,
    /// The events that were taken. The NIC ignores a request to arm it with an old count.
    pub events: u32,
}

// SAFETY: its pointers lead to memory that only its owner uses, from any one thread at a time.
unsafe impl Send for CompletionRing {}

pub struct Cqe {
    pub fields: mlx5_cqe64,
    place: *const u8,
}

impl CompletionRing {
    /// # Safety
    /// `ring` describes an unused queue, which outlives every use of the result.
    pub unsafe fn new(ring: mlx5dv_cq) -> Result<Self> {
        if !matches!(ring.cqe_size, 64 | 128) || !ring.cqe_cnt.is_power_of_two() {
            let message = format!("the NIC's completion entries have {} bytes", ring.cqe_size);
            return Err(Error::new(Status::UNSUPPORTED, message));
        }
        Ok(Self {
            ring,
            consumed: 0,
            events: 0,
        })
    }

    pub fn number(&self) -> u32 {
        self.ring.cqn
    }

    /// The last 64 bytes of the next entry, if the NIC has written it.
    #[inline]
    fn peek(&self) -> Option<*const u8> {
        let end =
            ((self.consumed & (self.ring.cqe_cnt - 1)) + 1) as usize * self.ring.cqe_size as usize;
        // SAFETY: the entry lies in the ring.
        let (place, last) = unsafe {
            (
                self.ring.buf.add(end - ENTRY),
                self.ring.buf.add(end - 1).read_volatile(),
            )
        };
        let odd_lap = self.consumed & self.ring.cqe_cnt != 0;
        (last >> 4 != MLX5_CQE_INVALID && (last & MLX5_CQE_OWNER_MASK != 0) == odd_lap)
            .then_some(place)
    }

    #[inline]
    pub fn next(&mut self) -> Option<Cqe> {
        let place = self.peek()?;
        barrier::loads();
        self.consumed = self.consumed.wrapping_add(1);
        // SAFETY: the entry is aligned, and ours until `release`.
        let fields = unsafe { place.cast::<mlx5_cqe64>().read() };
        Some(Cqe { fields, place })
    }

    #[inline]
    pub fn release(&mut self) {
        barrier::loads();
        // SAFETY: the record is mapped while the queue lives.
        unsafe {
            self.ring
                .dbrec
                .add(CONSUMED)
                .write_volatile((self.consumed & INDEX_MASK).to_be())
        };
    }

    /// Asks for an event as soon as there is an entry that was not read. False if there is one now.
    pub fn arm(&mut self) -> bool {
        if self.peek().is_some() {
            return false;
        }
        let request = (self.events & 3) << 28 | MLX5_CQ_DB_REQ_NOT | self.consumed & INDEX_MASK;
        // SAFETY: the record and the register are mapped while the queue lives.
        unsafe {
            self.ring.dbrec.add(ARMED).write_volatile(request.to_be());
            barrier::flush();
            let doorbell = u64::from(request) << 32 | u64::from(self.ring.cqn);
            self.ring
                .cq_uar
                .add(MLX5_CQ_DOORBELL)
                .cast::<u64>()
                .write_volatile(doorbell.to_be());
        }
        barrier::flush();
        true
    }
}

impl Cqe {
    /// One of `MLX5_CQE_*`.
    #[inline]
    pub fn kind(&self) -> u8 {
        self.fields.op_own >> 4
    }

    #[inline]
    pub fn pair(&self) -> u32 {
        u32::from_be(self.fields.sop_drop_qpn) & INDEX_MASK
    }

    /// The place in its work queue.
    #[inline]
    pub fn index(&self) -> u16 {
        u16::from_be(self.fields.wqe_counter)
    }

    #[inline]
    pub fn length(&self) -> u32 {
        u32::from_be(self.fields.byte_cnt)
    }

    /// Big-endian, as the library leaves it.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.kind() == MLX5_CQE_RESP_SEND_IMM).then_some(self.fields.imm_inval_pkey)
    }

    /// A short message that the NIC has put in the entry instead of its buffer. It can be read
    /// until `release`.
    #[inline]
    pub fn scattered(&self) -> Option<*const [u8]> {
        let (start, room) =
            match self.fields.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64) {
                0 => return None,
                MLX5_INLINE_SCATTER_32 => (self.place, 32),
                _ => (self.place.wrapping_sub(ENTRY), ENTRY),
            };
        Some(std::ptr::slice_from_raw_parts(
            start,
            room.min(self.length() as usize),
        ))
    }

    /// Its status as the library would give it.
    #[inline]
    pub fn completion(&self) -> ibv_wc {
        if !matches!(self.kind(), MLX5_CQE_REQ_ERR | MLX5_CQE_RESP_ERR) {
            return ibv_wc::ZERO;
        }
        let bytes = self.fields.timestamp.to_ne_bytes();
        let byte = |offset: usize| bytes[offset - offset_of!(mlx5_cqe64, timestamp)];
        let syndrome = byte(offset_of!(mlx5_err_cqe, syndrome));
        ibv_wc {
            status: match syndrome {
                MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
                MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => IBV_WC_LOC_PROT_ERR,
                MLX5_CQE_SYNDROME_WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
                MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
                MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
                MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => IBV_WC_RETRY_EXC_ERR,
                _ => IBV_WC_GENERAL_ERR,
            },
            vendor_err: u32::from_be_bytes([
                0,
                0,
                syndrome,
                byte(offset_of!(mlx5_err_cqe, vendor_err_synd)),
            ]),
            ..ibv_wc::ZERO
        }
    }
}
