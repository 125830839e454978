//! A shared receive queue's ring. Its entries complete in any order, so each names the next. The
//! NIC reads ahead, so one entry at the end of the list is never posted.

use super::{barrier, wqe};
use crate::sys::ibv_sge;
use crate::sys::mlx5::*;

pub struct ReceiveRing {
    /// `head` and `tail` are the ends of the list of free entries.
    ring: mlx5dv_srq,
    count: usize,
    posted: u16,
}

// SAFETY: its pointers lead to memory that only its owner uses, from any one thread at a time.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// # Safety
    /// `ring` describes an unused queue with the entries 0 to `tail`, which outlives every use of
    /// the result.
    pub unsafe fn new(ring: mlx5dv_srq) -> Self {
        let this = Self {
            ring,
            count: ring.tail as usize + 1,
            posted: 0,
        };
        for index in 0..ring.tail {
            // SAFETY: the entry lies in the ring, and is not the NIC's.
            unsafe { (*this.entry(index)).next_wqe_index = (index as u16 + 1).to_be() };
        }
        this
    }

    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    fn entry(&self, index: u32) -> *mut mlx5_wqe_srq_next_seg {
        self.ring
            .buf
            .wrapping_add(index as usize * self.ring.stride as usize)
            .cast()
    }

    /// The entry that `fill` takes next, if one is free.
    #[inline]
    pub fn vacant(&self) -> Option<usize> {
        (self.ring.head != self.ring.tail).then_some(self.ring.head as usize)
    }

    /// Fills the `vacant` entry, which the NIC sees after `publish`.
    ///
    /// # Safety
    /// There is one. It has room for the buffers, which are the NIC's until they complete.
    #[inline]
    pub unsafe fn fill(&mut self, buffers: impl IntoIterator<Item = ibv_sge>) {
        let entry = self.entry(self.ring.head);
        // SAFETY: the caller's promise; the segments follow the link.
        unsafe {
            for (at, buffer) in buffers.into_iter().enumerate() {
                entry
                    .add(1 + at)
                    .cast::<[u8; wqe::SEGMENT]>()
                    .write(wqe::data_segment(&buffer));
            }
            self.ring.head = u16::from_be((*entry).next_wqe_index).into();
        }
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    pub fn publish(&mut self) {
        barrier::stores();
        // SAFETY: the record is mapped while the queue lives.
        unsafe {
            self.ring
                .dbrec
                .write_volatile(u32::from(self.posted).to_be())
        };
    }

    /// Takes back an entry that the NIC is done with.
    #[inline]
    pub fn recycle(&mut self, index: u16) {
        assert!(usize::from(index) < self.count);
        // SAFETY: the tail lies in the ring, and is not the NIC's.
        unsafe { (*self.entry(self.ring.tail)).next_wqe_index = index.to_be() };
        self.ring.tail = index.into();
    }
}
