//! What waits to be written: a bounded buffer of frames, with at most one put and one part of a
//! get's answer spliced in straight from the application's memory.
//!
//! A send or put completes when its last byte has departed: it has left the kernel's unsent queue,
//! so its arrival no longer depends on the peer's reading or on this side's socket staying open.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::slice;
use std::time::{Duration, Instant};

use memlane_plugin_api::abi::ACCESS_REMOTE_READ;
use memlane_plugin_api::{Error, Events, Outcome, Token};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags, Shutdown};
use smallvec::SmallVec;

use crate::frame::{self, Kind, MAX_DATA, MAX_GETS, Span};
use crate::regions::Regions;
use crate::send_queue;

/// Sends are refused while this much is buffered.
const LIMIT: usize = 256 << 10;
/// A burst is written whenever it has grown to this.
const BATCH: usize = 64 << 10;
/// Up to here, copying bytes costs less than handing the kernel one more piece or call.
const COPY_LIMIT: usize = 16 << 10;
/// A message that follows a write more closely than this is part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
const WRITES_AT_ONCE: usize = 4;
/// How often the kernel is asked in vain whether a send has departed, before epoll is left to tell.
const POLLS: u32 = 16;

#[derive(Default)]
pub struct Outbox {
    buffer: Vec<u8>,
    /// How much of `buffer` is written.
    head: usize,
    /// The bytes that have ever left `buffer`.
    written: u64,
    /// The bytes that the kernel has ever taken, spliced ones included.
    taken: u64,
    /// How many of those are known to have departed.
    departed: u64,
    /// Where each pending send or put ends, counted like `taken`.
    tokens: VecDeque<(u64, Token)>,
    /// Polls since the last write or completion.
    polls: u32,
    /// The socket is set to become writable when the oldest pending send has departed.
    parked: bool,
    /// In the order of their positions.
    splices: VecDeque<Splice>,
    asked: VecDeque<Span>,
    /// The round of progress and the time of the last send that was written at once.
    last_write: Option<(u64, Instant)>,
    /// The end of the stream is written. The kernel counts it as one more byte.
    finished: bool,
    /// The kernel took less than it was offered.
    blocked: bool,
    /// Why nothing can be written any more. What the peer sent can still be read.
    pub broken: Option<Errno>,
    /// System calls since this was last taken.
    pub writes: u64,
}

struct Splice {
    /// Counted like `Outbox::written`.
    position: u64,
    address: u64,
    length: usize,
    source: Source,
}

enum Source {
    Registration(u64),
    Put,
    /// The registration or the put ended, so the rest was copied.
    Copy(#[expect(dead_code, reason = "`address` points into it")] Vec<u8>),
}

impl Splice {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the copy, or else in a registration or a put's buffer, which
        // `keep` swaps for a copy if it ends first.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length) }
    }

    fn keep(&mut self) {
        let copy = self.bytes().to_vec();
        self.address = copy.as_ptr() as u64;
        self.source = Source::Copy(copy);
    }

    fn is_put(&self) -> bool {
        matches!(self.source, Source::Put)
    }
}

impl Outbox {
    #[inline]
    fn buffered(&self) -> usize {
        self.buffer.len() - self.head
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.buffered() > 0 || !self.splices.is_empty() || !self.asked.is_empty()
    }

    /// Whether `flush` or `complete` may do something that no epoll event will announce.
    #[inline]
    pub fn has_work(&self) -> bool {
        match self.tokens.front() {
            Some(&(end, _)) if end <= self.departed => true,
            _ if self.blocked || self.broken.is_some() => false,
            oldest => self.has_output() || (oldest.is_some() && !self.parked),
        }
    }

    /// Whether it waits for the socket to become writable.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        (self.blocked || self.parked) && self.broken.is_none()
    }

    /// Ends that wait.
    #[inline]
    pub fn resume(&mut self, socket: &OwnedFd) {
        (self.blocked, self.polls) = (false, 0);
        if std::mem::take(&mut self.parked) {
            send_queue::limit_unsent(socket, None);
        }
    }

    /// Whether the peer's kernel has every byte whose send may have been reported as complete.
    pub fn has_delivered_completed(&self, socket: &OwnedFd) -> bool {
        self.taken_except(send_queue::unacknowledged(socket)) >= self.departed
    }

    /// The bytes that are ahead of the last `queued` in the kernel's queue.
    #[inline]
    fn taken_except(&self, queued: u64) -> u64 {
        (self.taken).saturating_sub(queued.saturating_sub(self.finished.into()))
    }

    /// Once all is written, tells the peer that nothing more comes.
    pub fn shut_down(&mut self, socket: &OwnedFd) {
        if !self.has_output() && !std::mem::replace(&mut self.finished, true) {
            let _ = net::shutdown(socket, Shutdown::Write);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    #[inline]
    fn count_departed(&mut self, socket: &OwnedFd) {
        let departed = self.taken_except(send_queue::unsent(socket));
        self.departed = self.departed.max(departed);
    }

    /// Finds out which pending sends have departed, if any can have.
    #[inline]
    pub fn poll(&mut self, socket: &OwnedFd) {
        let first = self.tokens.front();
        if first.is_some_and(|&(end, _)| self.departed < end && end <= self.taken) {
            self.count_departed(socket);
        }
    }

    /// The outcome of the send or put that was just queued.
    #[inline]
    fn outcome(&mut self, socket: &OwnedFd, token: Token) -> Outcome {
        let spliced: usize = self.splices.iter().map(|splice| splice.length).sum();
        let end = self.taken + (self.buffered() + spliced) as u64;
        if end == self.taken {
            self.count_departed(socket);
        }
        if end == self.departed {
            return Outcome::Done;
        }
        if token != Token::NONE {
            self.tokens.push_back((end, token));
        }
        Outcome::Pending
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
        let idle = self.buffered() == 0 && self.splices.is_empty();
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
                let outcome = self.outcome(socket, token);
                // Last, or a slow system call would pass for a gap between two messages.
                self.last_write = burst.map(|round| (round, Instant::now()));
                return outcome;
            }
        }
        self.outcome(socket, token)
    }

    /// Writes a put's frame, and then its bytes straight from `source`.
    ///
    /// # Safety
    /// `source` holds the span's bytes until the put ends.
    pub unsafe fn put(
        &mut self,
        socket: &OwnedFd,
        span: Span,
        source: u64,
        token: Token,
    ) -> Outcome {
        if self.buffered() >= LIMIT || self.splices.iter().any(Splice::is_put) {
            return Outcome::Busy;
        }
        self.buffer.extend(frame::header(Kind::Put, Span::LENGTH));
        self.buffer.extend_from_slice(span.encode().as_flattened());
        self.splices.push_back(Splice {
            position: self.written + self.buffered() as u64,
            address: source,
            length: span.length as usize,
            source: Source::Put,
        });
        if !self.blocked {
            self.write(socket);
        }
        self.outcome(socket, token)
    }

    /// One system call; returns the bytes that it took.
    #[inline]
    fn transmit(&mut self, socket: &OwnedFd, pieces: &[IoSlice<'_>]) -> usize {
        self.resume(socket);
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
        self.taken += count as u64;
        self.blocked = count < pieces.iter().map(|piece| piece.len()).sum();
        count
    }

    #[inline]
    fn write(&mut self, socket: &OwnedFd) {
        let buffer = std::mem::take(&mut self.buffer);
        let waiting = &buffer[self.head..];
        let count = match self.splices.pop_front() {
            None => self.transmit(socket, &[IoSlice::new(waiting)]),
            Some(mut splice) => {
                let offset = |splice: &Splice| (splice.position - self.written) as usize;
                let end = self.splices.front().map_or(waiting.len(), offset);
                let (before, after) = waiting[..end].split_at(offset(&splice));
                let count =
                    self.transmit(socket, &[before, splice.bytes(), after].map(IoSlice::new));
                let spliced = count.saturating_sub(before.len()).min(splice.length);
                splice.address += spliced as u64;
                splice.length -= spliced;
                if splice.length > 0 {
                    self.splices.push_front(splice);
                }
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
    pub fn ask(&mut self, get: Span) -> bool {
        self.asked.push_back(get);
        self.asked.len() <= MAX_GETS
    }

    /// Turns gets into frames. Each part is checked when its turn comes, since a registration can
    /// end at any time.
    fn answer(&mut self, regions: &Regions) {
        while self.splices.iter().all(Splice::is_put) && self.buffered() < BATCH {
            let Some(get) = self.asked.pop_front() else {
                return;
            };
            if !regions.allow(&get, ACCESS_REMOTE_READ) {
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
                self.splices.push_back(splice);
            }
            if length < get.length {
                let (address, length) = (get.address + length, get.length - length);
                self.asked.push_front(Span {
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
        self.splices.iter().find_map(|splice| match splice.source {
            Source::Registration(slot) => Some(slot),
            Source::Put | Source::Copy(_) => None,
        })
    }

    /// Stops reading registered memory, by copying the rest of the part that has begun.
    pub fn release(&mut self) {
        let answers = self.splices.iter_mut().filter(|splice| !splice.is_put());
        answers.for_each(Splice::keep);
    }

    /// Stops reading any memory but its own, and leaves the peer's gets unanswered.
    pub fn stop_borrowing(&mut self) {
        self.splices.iter_mut().for_each(Splice::keep);
        self.asked.clear();
    }

    /// Reports the sends that have departed.
    #[inline]
    pub fn complete(&mut self, socket: &OwnedFd, events: &mut Events<'_>) -> u32 {
        self.poll(socket);
        let mut count = 0;
        while let Some(&(end, token)) = self.tokens.front() {
            if end > self.departed {
                if count == 0 {
                    self.wait_for(socket, end);
                }
                break;
            }
            self.tokens.pop_front();
            events.completed(token, Ok(0));
            count += 1;
        }
        if count > 0 && !self.blocked {
            self.resume(socket);
        }
        count
    }

    /// Counts a poll that found `end` not departed. After enough of them, epoll takes over.
    fn wait_for(&mut self, socket: &OwnedFd, end: u64) {
        self.polls = self.polls.saturating_add(1);
        if self.polls >= POLLS && !self.parked && !self.has_output() {
            send_queue::limit_unsent(socket, Some(self.taken - end));
            self.parked = true;
        }
    }

    /// Ends with `error` the sends that have not departed. Their bytes stay queued.
    pub fn fail(&mut self, socket: &OwnedFd, error: &Error, events: &mut Events<'_>) {
        self.complete(socket, events);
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
