//! The buffers of one direction, and the pattern that `--verify` writes and expects. The pattern
//! depends on the message's number and on the offset, so stale and misplaced bytes both show.

use anyhow::{Context, Result, bail, ensure};
use memlane::{Allocation, Buffer, MemoryHandle, Worker};

use super::plan::{Buffers, Memory};

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn first_word(number: u64) -> u64 {
    number.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

pub fn fill(bytes: &mut [u8], number: u64) {
    let (mut word, (words, rest)) = (first_word(number), bytes.as_chunks_mut());
    for place in words {
        (*place, word) = (word.to_le_bytes(), word.wrapping_add(STEP));
    }
    rest.copy_from_slice(&word.to_le_bytes()[..rest.len()]);
}

pub fn check(bytes: &[u8], number: u64) -> Result<()> {
    let (mut word, mut difference, (words, rest)) = (first_word(number), 0, bytes.as_chunks());
    for &place in words {
        (difference, word) = (
            difference | (u64::from_le_bytes(place) ^ word),
            word.wrapping_add(STEP),
        );
    }
    if difference == 0 && rest == &word.to_le_bytes()[..rest.len()] {
        return Ok(());
    }
    let mut expected = vec![0; bytes.len()];
    fill(&mut expected, number);
    let offset = bytes
        .iter()
        .zip(&expected)
        .position(|(a, b)| a != b)
        .unwrap_or(0);
    bail!(
        "verification failed: byte {offset} of {} in message {number} is {:#04x}, not {:#04x}",
        bytes.len(),
        bytes[offset],
        expected[offset]
    )
}

enum Backing {
    /// With what `malloc` returned.
    Malloc(*mut u8),
    /// It goes with the handle.
    Worker,
    /// With room on the host for one message.
    Device(Allocation, Vec<u8>),
}

/// Equal buffers in a row. Only [`free`](Self::free) gives them back: after a failure, requests
/// may still be using them.
pub struct Payload {
    address: *mut u8,
    size: usize,
    length: usize,
    backing: std::mem::ManuallyDrop<Backing>,
    handle: Option<MemoryHandle>,
}

impl Payload {
    pub fn new(
        worker: &mut Worker,
        memory: &Memory,
        buffers: Buffers,
        size: usize,
        slots: usize,
    ) -> Result<Self> {
        let length = size
            .checked_mul(slots)
            .context("the buffers are too large")?
            .max(1);
        let (address, backing, handle) = match (memory.kind.as_str(), buffers) {
            ("host", Buffers::Malloc) => {
                // They start on a page, as `ucx_perftest`'s do: some CPUs copy a fifth slower between
                // buffers that lie differently in their cache lines.
                let page = rustix::param::page_size();
                // SAFETY: any length may be asked for.
                let block = unsafe { libc::malloc(length.saturating_add(page)) }.cast::<u8>();
                ensure!(!block.is_null(), "cannot allocate {length} bytes");
                let address = block.map_addr(|address| address.next_multiple_of(page));
                (address, Backing::Malloc(block), None)
            }
            ("host", Buffers::Memlane) => {
                let (handle, address) = worker.allocate("host", None, length)?;
                (address, Backing::Worker, Some(handle))
            }
            (kind, _) => {
                let allocation = worker.context().allocate(kind, memory.device, length)?;
                (
                    allocation.as_ptr(),
                    Backing::Device(allocation, vec![0; size]),
                    None,
                )
            }
        };
        if !matches!(backing, Backing::Device(..)) {
            // SAFETY: it is host memory of this length. Untouched pages would all be one page of
            // zeros, which is too easy to copy.
            unsafe { address.write_bytes(0x5a, length) };
        }
        let backing = std::mem::ManuallyDrop::new(backing);
        let mut payload = Self {
            address,
            size,
            length,
            backing,
            handle,
        };
        if buffers == Buffers::Memlane {
            payload.handle(worker)?;
        }
        Ok(payload)
    }

    pub fn handle(&mut self, worker: &mut Worker) -> Result<MemoryHandle> {
        let handle = match self.handle {
            Some(handle) => handle,
            // SAFETY: the memory stays until `free` has deregistered it.
            None => unsafe { worker.register(self.address, self.length) }?,
        };
        Ok(*self.handle.insert(handle))
    }

    /// No request may be using it.
    pub fn free(self, worker: &mut Worker) -> Result<()> {
        if let Some(handle) = self.handle {
            let request = worker.deregister(handle)?;
            worker.wait(request)?;
        }
        if let Backing::Malloc(block) = std::mem::ManuallyDrop::into_inner(self.backing) {
            // SAFETY: it came from `malloc`, and nothing uses it any more.
            unsafe { libc::free(block.cast()) };
        }
        Ok(())
    }

    pub fn is_on_host(&self) -> bool {
        !matches!(*self.backing, Backing::Device(..))
    }

    /// One buffer, with no hint: the runtime must find out what it is.
    #[inline]
    pub fn buffer(&self, slot: usize) -> Buffer {
        Buffer::new(self.address.wrapping_add(slot * self.size), self.size)
    }

    /// Lets `write` produce the buffer's bytes. No operation may be using them.
    pub fn write_with(&mut self, slot: usize, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let offset = slot * self.size;
        assert!(offset + self.size <= self.length);
        match &mut *self.backing {
            Backing::Device(allocation, room) => {
                write(room);
                allocation.write(offset, room)?;
            }
            // SAFETY: the range is initialised host memory of this payload's, and is idle.
            _ => write(unsafe {
                std::slice::from_raw_parts_mut(self.address.add(offset), self.size)
            }),
        }
        Ok(())
    }

    /// The buffer's bytes. No operation may be writing them.
    pub fn read(&mut self, slot: usize) -> Result<&[u8]> {
        let offset = slot * self.size;
        assert!(offset + self.size <= self.length);
        Ok(match &mut *self.backing {
            Backing::Device(allocation, room) => allocation.read(offset, room).map(|()| room)?,
            // SAFETY: as in `write_with`.
            _ => unsafe { std::slice::from_raw_parts(self.address.add(offset), self.size) },
        })
    }

    pub fn fill(&mut self, slot: usize, number: u64) -> Result<()> {
        self.write_with(slot, |bytes| fill(bytes, number))
    }

    pub fn check(&mut self, slot: usize, number: u64) -> Result<()> {
        check(self.read(slot)?, number)
    }

    #[inline]
    pub fn last_byte(&self) -> Result<u8> {
        let mut byte = [0];
        match &*self.backing {
            Backing::Device(allocation, _) => allocation.read(self.length - 1, &mut byte)?,
            // SAFETY: the byte lies in the allocation, where a peer may be writing.
            _ => byte[0] = unsafe { self.address.add(self.length - 1).read_volatile() },
        }
        Ok(byte[0])
    }

    #[inline]
    pub fn set_last_byte(&mut self, byte: u8) -> Result<()> {
        match &mut *self.backing {
            Backing::Device(allocation, _) => allocation.write(self.length - 1, &[byte])?,
            // SAFETY: the byte lies in the allocation.
            _ => unsafe { self.address.add(self.length - 1).write_volatile(byte) },
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_found_and_so_is_the_previous_message() {
        for length in [1, 7, 8, 9, 100] {
            let mut bytes = vec![0; length];
            fill(&mut bytes, 5);
            check(&bytes, 5).unwrap();
            assert!(check(&bytes, 6).is_err());
            for offset in 0..length {
                bytes[offset] ^= 1;
                let error = check(&bytes, 5).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {offset} of")), "{error}");
                bytes[offset] ^= 1;
            }
        }
    }
}
