//! Work requests in the NIC's format: 16-byte segments of big-endian fields.

use crate::batch::MAX_INLINE;
use crate::sys::mlx5::*;
use crate::sys::*;

pub const SEGMENT: usize = 16;
/// The control segment, a remote address, and inline data behind its length.
pub const LARGEST: usize = (2 * SEGMENT + 4 + MAX_INLINE).next_multiple_of(SEGMENT);
/// The same from an initiator, in whole blocks.
pub const LARGEST_DYNAMIC: usize =
    (LARGEST + size_of::<mlx5_wqe_av>()).next_multiple_of(MLX5_SEND_WQE_BB);

#[inline]
pub fn data_segment(entry: &ibv_sge) -> [u8; SEGMENT] {
    (u128::from(entry.length) << 96 | u128::from(entry.lkey) << 64 | u128::from(entry.addr))
        .to_be_bytes()
}

/// Points a port's address vector at a target.
pub fn aim(vector: mlx5_wqe_av, target: u32, key: u64) -> mlx5_wqe_av {
    mlx5_wqe_av {
        dc_key: key.to_be(),
        dqp_dct: (target | MLX5_EXTENDED_UD_AV).to_be(),
        ..vector
    }
}

/// A change of the tag list.
#[derive(Clone, Copy)]
pub enum ListOperation {
    Sync,
    /// The NIC keeps the index of the entry that it fills next; `next` is the one after this.
    Append {
        next: u16,
        tag: u64,
        mask: u64,
        buffer: ibv_sge,
    },
    Remove(u16),
}

/// One request, put together outside the ring.
#[repr(C, align(64))]
pub struct Wqe {
    pub bytes: [u8; LARGEST_DYNAMIC],
    pub length: usize,
}

impl Wqe {
    pub const EMPTY: Self = Self {
        bytes: [0; LARGEST_DYNAMIC],
        length: 0,
    };

    #[inline]
    fn add(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    #[inline]
    fn add_words(&mut self, first: u64, second: u64) {
        self.add(&(u128::from(first) << 64 | u128::from(second)).to_be_bytes());
    }

    /// Writes the control segment, for which the others have left room.
    #[inline]
    fn seal(&mut self, (pair, index): (u32, u16), opcode: u8, flags: u8, immediate: u32) {
        let words = [
            (u32::from(index) << 8 | u32::from(opcode)).to_be_bytes(),
            (pair << 8 | (self.length / SEGMENT) as u32).to_be_bytes(),
            [0, 0, 0, flags],
            // It is big-endian already.
            immediate.to_ne_bytes(),
        ];
        self.bytes[..SEGMENT].copy_from_slice(words.as_flattened());
    }

    /// `place` is the queue pair's number and the request's first block. The payload is `inline`
    /// and then `entry`, either of which may be empty.
    #[inline]
    pub fn request(
        &mut self,
        place: (u32, u16),
        vector: Option<&mlx5_wqe_av>,
        request: &ibv_send_wr,
        inline: &[u8],
        entry: &ibv_sge,
    ) {
        self.length = SEGMENT;
        if let Some(vector) = vector {
            self.add(&vector.dc_key.to_ne_bytes());
            self.add(&vector.dqp_dct.to_ne_bytes());
            self.add(&vector._path);
        }
        let (opcode, immediate) = match request.opcode {
            IBV_WR_SEND => (MLX5_OPCODE_SEND, 0),
            IBV_WR_SEND_WITH_IMM => (MLX5_OPCODE_SEND_IMM, request.imm_data),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ => {
                // SAFETY: the union holds only integers, and starts out zeroed.
                let Rdma { remote_addr, rkey } = unsafe { request.wr.rdma };
                self.add_words(remote_addr, u64::from(rkey) << 32);
                let writes = request.opcode == IBV_WR_RDMA_WRITE;
                (
                    if writes {
                        MLX5_OPCODE_RDMA_WRITE
                    } else {
                        MLX5_OPCODE_RDMA_READ
                    },
                    0,
                )
            }
            _ => {
                // SAFETY: as above.
                let atomic = unsafe { request.wr.atomic };
                self.add_words(atomic.remote_addr, u64::from(atomic.rkey) << 32);
                if request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
                    self.add_words(atomic.compare_add, 0);
                    (MLX5_OPCODE_ATOMIC_FA, 0)
                } else {
                    self.add_words(atomic.swap, atomic.compare_add);
                    (MLX5_OPCODE_ATOMIC_CS, 0)
                }
            }
        };
        if !inline.is_empty() {
            self.add(&(inline.len() as u32 | MLX5_INLINE_SEG).to_be_bytes());
            self.add(inline);
            self.length = self.length.next_multiple_of(SEGMENT);
        }
        // To the NIC a length of zero means 2 GiB.
        if entry.length > 0 {
            self.add(&data_segment(entry));
        }
        let signalled = request.send_flags & IBV_SEND_SIGNALED != 0;
        self.seal(
            place,
            opcode,
            if signalled {
                MLX5_WQE_CTRL_CQ_UPDATE
            } else {
                0
            },
            immediate,
        );
    }

    /// It asks for a completion, and says how many unexpected messages software has dealt with.
    pub fn list_operation(&mut self, place: (u32, u16), operation: &ListOperation, synced: u16) {
        const COMPLETION_AND_COUNT: u64 = 0xc0;
        let (code, index, tag, mask, buffer) = match *operation {
            ListOperation::Sync => (0, 0, 0, 0, None),
            ListOperation::Append {
                next,
                tag,
                mask,
                buffer,
            } => (1, next, tag, mask, Some(buffer)),
            ListOperation::Remove(index) => (2, index, 0, 0, None),
        };
        self.length = SEGMENT;
        self.add_words(
            code << 60 | COMPLETION_AND_COUNT << 48 | u64::from(index) << 32 | u64::from(synced),
            0,
        );
        self.add_words(tag, mask);
        if let Some(buffer) = buffer {
            self.add(&data_segment(&buffer));
        }
        self.seal(place, MLX5_OPCODE_TAG_MATCHING, 0, 0);
    }
}
