//! What waits to be written: a bounded buffer of frames, with at most one part of a get's answer
//! spliced in straight from registered memory.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::slice;
use std::time::{Duration, Instant};

use memlane_plugin_api::{Error, Events, Outcome, Token};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use smallvec::SmallVec;

use crate::frame::{self, Get, Kind, MAX_DATA, MAX_GETS};
use crate::regions::Regions;

/// Sends are refused while this much is buffered.
const LIMIT: usize = 256 << 10;
/// A burst is written whenever it has grown to this.
const BATCH: usize = 64 << 10;
/// Up to here, copying bytes costs less than handing the kernel one more piece or call.
const COPY_LIMIT: usize = 16 << 10;
/// A message that follows a write more closely than this is part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
const WRITES_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Outbox {
    buffer: Vec<u8>,
    /// How much of `buffer` is written.
    head: usize,
    /// The bytes that have ever left `buffer`. Positions below count the same way.
    written: u64,
    /// Where each pending send ends.
    tokens: VecDeque<(u64, Token)>,
    splice: Option<Splice>,
    asked: VecDeque<Get>,
    /// The round of progress and the time of the last send that was written at once.
    last_write: Option<(u64, Instant)>,
    /// The kernel took less than it was offered.
    pub blocked: bool,
    /// Why nothing can be written any more. What the peer sent can still be read.
    pub broken: Option<Errno>,
    /// System calls since this was last taken.
    pub writes: u64,
}

struct Splice {
    position: u64,
    address: u64,
    length: usize,
    source: Source,
}

enum Source {
    Registration(u64),
    /// The registration ended, so the rest was copied.
    Copy(#[expect(dead_code, reason = "`address` points into it")] Vec<u8>),
}

impl Splice {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the copy or in a registration, which `Outbox::release` swaps
        // for a copy before it ends.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

impl Outbox {
    #[inline]
    fn buffered(&self) -> usize {
        self.buffer.len() - self.head
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.buffered() > 0 || self.splice.is_some() || !self.asked.is_empty()
    }

    /// Whether `flush` or `complete` would do something.
    #[inline]
    pub fn has_work(&self) -> bool {
        (self.has_output() && !self.blocked && self.broken.is_none())
            || self
                .tokens
                .front()
                .is_some_and(|&(end, _)| end <= self.written)
    }

    /// Writes one frame, or buffers it. `burst` is the round of progress, if the frame may wait.
    #[inline]
    pub fn send(
        &mut self,
        socket: &OwnedFd,
        header: [u8; frame::HEADER],
        pieces: &[IoSlice<'_>],
        length: usize,
        burst: Option<u64>,
        token: Token,
    ) -> Outcome {
        if self.buffered() >= LIMIT {
            return Outcome::Busy;
        }
        let idle = self.buffered() == 0 && self.splice.is_none();
        let wait = self.blocked
            || burst.is_some_and(|round| {
                let follows =
                    |(then, time): (u64, Instant)| then == round && time.elapsed() < BURST_GAP;
                length <= COPY_LIMIT
                    && self.buffered() < BATCH
                    && (!idle || self.last_write.is_some_and(follows))
            });
        if length > COPY_LIMIT && idle && !wait {
            let mut all = SmallVec::<[_; 8]>::from_slice(&[IoSlice::new(&header)]);
            all.extend_from_slice(pieces);
            let mut skip = self.transmit(socket, &all);
            for piece in all {
                let done = skip.min(piece.len());
                self.buffer.extend_from_slice(&piece[done..]);
                skip -= done;
            }
        } else {
            self.buffer.extend_from_slice(&header);
            for piece in pieces {
                self.buffer.extend_from_slice(piece);
            }
            if !wait {
                self.write(socket);
                self.last_write = burst.map(|round| (round, Instant::now()));
            }
        }
        if self.buffered() == 0 {
            return Outcome::Done;
        }
        if token != Token::NONE {
            self.tokens
                .push_back((self.written + self.buffered() as u64, token));
        }
        Outcome::Pending
    }

    /// One system call; returns the bytes that it took.
    #[inline]
    fn transmit(&mut self, socket: &OwnedFd, pieces: &[IoSlice<'_>]) -> usize {
        self.writes += 1;
        let flags = SendFlags::NOSIGNAL;
        let result = match pieces {
            [piece] => net::send(socket, piece, flags),
            _ => {
                let pieces = &pieces[..pieces.len().min(libc::UIO_MAXIOV as usize)];
                net::sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), flags)
            }
        };
        let count = result.unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS) {
                self.broken = Some(error);
            }
            0
        });
        self.blocked = count < pieces.iter().map(|piece| piece.len()).sum();
        count
    }

    #[inline]
    fn write(&mut self, socket: &OwnedFd) {
        let buffer = std::mem::take(&mut self.buffer);
        let waiting = &buffer[self.head..];
        let count = match self.splice.take() {
            None => self.transmit(socket, &[IoSlice::new(waiting)]),
            Some(mut splice) => {
                let (before, after) = waiting.split_at((splice.position - self.written) as usize);
                let count =
                    self.transmit(socket, &[before, splice.bytes(), after].map(IoSlice::new));
                let spliced = count.saturating_sub(before.len()).min(splice.length);
                splice.address += spliced as u64;
                splice.length -= spliced;
                self.splice = (splice.length > 0).then_some(splice);
                count - spliced
            }
        };
        self.buffer = buffer;
        self.head += count;
        self.written += count as u64;
        if self.head >= self.buffered() {
            self.buffer.drain(..self.head);
            self.head = 0;
        }
    }

    /// Queues the peer's get. False if it has more outstanding than the protocol allows.
    pub fn ask(&mut self, get: Get) -> bool {
        self.asked.push_back(get);
        self.asked.len() <= MAX_GETS
    }

    /// Turns gets into frames. Each part is checked when its turn comes, since a registration can
    /// end at any time.
    fn answer(&mut self, regions: &Regions) {
        while self.splice.is_none() && self.buffered() < BATCH {
            let Some(get) = self.asked.pop_front() else {
                return;
            };
            if !regions.allow(&get) {
                self.buffer.extend(frame::header(Kind::Refusal, 0));
                continue;
            }
            let length = get.length.min(MAX_DATA as u64);
            self.buffer
                .extend(frame::header(Kind::Data, length as usize));
            let splice = Splice {
                position: self.written + self.buffered() as u64,
                address: get.address,
                length: length as usize,
                source: Source::Registration(get.key.slot),
            };
            if splice.length <= COPY_LIMIT {
                self.buffer.extend_from_slice(splice.bytes());
            } else {
                self.splice = Some(splice);
            }
            if length < get.length {
                let (address, length) = (get.address + length, get.length - length);
                self.asked.push_front(Get {
                    address,
                    length,
                    ..get
                });
            }
        }
    }

    /// Writes a bounded amount, and returns the number of system calls.
    pub fn flush(&mut self, socket: &OwnedFd, regions: &Regions) -> u32 {
        let mut calls = 0;
        while calls < WRITES_AT_ONCE && self.has_output() && !self.blocked && self.broken.is_none()
        {
            self.answer(regions);
            self.write(socket);
            calls += 1;
        }
        calls as u32
    }

    /// The registration that is being written from.
    pub fn borrowed(&self) -> Option<u64> {
        match self.splice.as_ref()?.source {
            Source::Registration(slot) => Some(slot),
            Source::Copy(_) => None,
        }
    }

    /// Stops reading registered memory, by copying the rest of the part that has begun.
    pub fn release(&mut self) {
        if let Some(splice) = &mut self.splice {
            let copy = splice.bytes().to_vec();
            splice.address = copy.as_ptr() as u64;
            splice.source = Source::Copy(copy);
        }
    }

    /// Leaves the peer's gets unanswered.
    pub fn stop_answering(&mut self) {
        self.release();
        self.asked.clear();
    }

    /// Reports the sends that the kernel now has.
    #[inline]
    pub fn complete(&mut self, events: &mut Events<'_>) -> u32 {
        let mut count = 0;
        while let Some(&(end, token)) = self.tokens.front()
            && end <= self.written
        {
            self.tokens.pop_front();
            events.completed(token, Ok(0));
            count += 1;
        }
        count
    }

    pub fn fail(&mut self, error: &Error, events: &mut Events<'_>) {
        self.complete(events);
        for (_, token) in self.tokens.drain(..) {
            events.completed(token, Err(error));
        }
    }

    /// Gives back the memory of empty queues.
    pub fn shrink(&mut self) {
        self.buffer.shrink_to_fit();
        self.tokens.shrink_to_fit();
        self.asked.shrink_to_fit();
    }
}
