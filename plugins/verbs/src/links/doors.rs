//! How a get on a shared link learns that the peer has closed its channel. The queue pair cannot
//! refuse it without breaking, which would end the other channel too. So each link's status word
//! has a byte for each seat, its door, and the get counts only if that is still open afterwards.

use memlane_plugin_api::{Error, Result, Status, Token};

use super::Links;
use super::link::{Seat, Work};
use crate::sys::*;

/// The doors, and at `LANDING` the last that was read of the peer's.
pub(super) const WORD: usize = 4;
const LANDING: usize = 2;
/// A page of them.
pub(super) const WORDS_AT_ONCE: usize = 1024;

impl Links {
    /// Gives a new link its status word, with both doors open.
    pub(super) fn open_doors(&mut self, slot: usize) -> Result<Rdma> {
        while slot >= self.status_words.count() {
            self.status_words.grow(&self.device, WORDS_AT_ONCE)?;
        }
        // SAFETY: the queue pair of the slot's last link is destroyed, and no peer knows of this one.
        unsafe { self.status_words.bytes(slot as u32) }.fill(0);
        Ok(Rdma {
            remote_addr: self.status_words.entry(slot as u32, WORD).addr,
            rkey: self.status_words.remote_key(slot as u32),
        })
    }

    fn door(&self, slot: usize, offset: usize) -> *mut u8 {
        (self.status_words.entry(slot as u32, WORD).addr as usize + offset) as *mut u8
    }

    /// Closes the seat's door, and returns whether the other's is still open.
    pub(super) fn shut_door(&mut self, seat: Seat) -> bool {
        // SAFETY: both lie in the link's status word, where the NIC only reads them.
        unsafe {
            self.door(seat.link(), seat.index()).write_volatile(1);
            self.door(seat.link(), 1 - seat.index()).read_volatile() == 0
        }
    }

    /// Posts the batch, which is the link's and has room, with a read of the peer's doors.
    pub(super) fn read_doors(&mut self, seat: Seat, token: Token, is_behind: bool) {
        let mut entry = self.status_words.entry(seat.link() as u32, WORD - LANDING);
        entry.addr += LANDING as u64;
        let doors = self.links[seat.link()].peer_status;
        let work = Work::DoorRead {
            token,
            seat,
            is_behind,
        };
        self.push(IBV_WR_RDMA_READ, entry, IBV_SEND_SIGNALED, work)
            .wr
            .rdma = doors;
        self.flush();
    }

    /// The result of a get whose read of the doors has completed. A later read may have landed since,
    /// but no door opens again.
    pub(super) fn door_is_open(&self, seat: Seat) -> Result<u64> {
        // SAFETY: it lies in the link's status word, and the NIC writes a byte whole.
        match unsafe { (self.door(seat.link(), LANDING + seat.index())).read_volatile() } {
            0 => Ok(0),
            _ => Err(Error::new(
                Status::PEER_FAILED,
                "the peer closed the connection",
            )),
        }
    }
}
