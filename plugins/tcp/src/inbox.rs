//! Turns the bytes of a socket into events. Reads go to a buffer that all connections share; a
//! connection keeps only an unfinished frame. A put, and the answer to a get, go straight to their
//! destinations.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::slice;

use memlane_plugin_api::abi::ACCESS_REMOTE_WRITE;
use memlane_plugin_api::{Cookie, Error, Events, Result, Status, Token};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::frame::{self, HEADER, Kind, Span};
use crate::outbox::Outbox;
use crate::regions::Regions;

/// The size of the shared buffer.
pub const SCRATCH: usize = 128 << 10;
/// How much is read into the shared buffer when the bytes are likely to be a large answer's.
const LOOKAHEAD: usize = 4 << 10;

struct Destination {
    address: usize,
    remaining: usize,
    token: Token,
}

/// What is still to come of a put.
struct Landing {
    span: Span,
    is_refused: bool,
}

impl Landing {
    /// Where the next bytes go, unless they are to be dropped. It is checked anew for each read,
    /// since a registration can end at any time.
    fn room(&mut self, regions: &Regions) -> Option<*mut u8> {
        self.is_refused |= !regions.allow(&self.span, ACCESS_REMOTE_WRITE);
        (!self.is_refused).then_some(self.span.address as *mut u8)
    }
}

#[derive(Default)]
pub struct Inbox {
    /// The start of a frame other than data.
    partial: Vec<u8>,
    /// What the current data frame still lacks. Never more than the oldest get, if any, does.
    data_left: usize,
    gets: VecDeque<Destination>,
    put: Option<Landing>,
    /// Only messages are taken any more. Gets, puts and answers are skipped.
    messages_only: bool,
    /// The peer's stream has ended. The peer may still be reading.
    pub at_end: bool,
}

/// Where frames go.
pub struct Sink<'a, 'b> {
    pub cookie: Cookie,
    pub events: &'a mut Events<'b>,
    pub outbox: &'a mut Outbox,
    pub regions: &'a Regions,
}

fn violation() -> Error {
    Error::new(Status::PEER_FAILED, "the peer broke the tcp protocol")
}

pub fn lost(error: Errno) -> Error {
    let message = match error {
        Errno::TIMEDOUT => "the peer's node gave no answer within MEMLANE_PEER_TIMEOUT".into(),
        Errno::FAULT => "a buffer of a tcp transfer is not mapped".into(),
        _ => format!("the tcp connection to the peer was lost: {error}"),
    };
    Error::new(Status::PEER_FAILED, message)
}

impl Inbox {
    pub fn takes_transfers(&self) -> bool {
        !self.messages_only
    }

    pub fn gets(&self) -> usize {
        self.gets.len()
    }

    /// # Safety
    /// The range stays writable until `token` completes or this is dropped.
    pub unsafe fn expect(&mut self, address: *mut u8, length: usize, token: Token) {
        self.gets.push_back(Destination {
            address: address as usize,
            remaining: length,
            token,
        });
    }

    /// Reads once. False if there was nothing.
    #[inline]
    pub fn read(
        &mut self,
        socket: &OwnedFd,
        scratch: &mut [u8],
        sink: &mut Sink<'_, '_>,
    ) -> Result<bool> {
        let destination = match (&mut self.put, self.gets.front()) {
            (Some(put), _) => (put.room(sink.regions)).map(|room| (room, put.span.length as usize)),
            (None, Some(get)) if self.data_left > 0 => {
                Some((get.address as *mut u8, self.data_left))
            }
            _ => None,
        };
        let result = match (destination, self.gets.front()) {
            (Some((address, length)), _) => {
                // SAFETY: the range is registered for writing, or `expect` was promised it. Only the
                // kernel looks at it.
                let direct = unsafe { slice::from_raw_parts_mut(address, length) };
                let pieces = &mut [direct, &mut scratch[..LOOKAHEAD]].map(IoSliceMut::new);
                rustix::io::readv(socket, pieces)
            }
            (None, oldest) => {
                let large = self.partial.len() < HEADER
                    && oldest.is_some_and(|get| get.remaining > SCRATCH / 4);
                let room = if large { LOOKAHEAD } else { SCRATCH };
                net::recv(socket, &mut scratch[..room], RecvFlags::empty()).map(|(count, _)| count)
            }
        };
        let count = match result {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(error) => return Err(lost(error)),
            Ok(0) => {
                self.at_end = true;
                return Err(Error::new(
                    Status::PEER_FAILED,
                    "the peer closed the connection or ended",
                ));
            }
            Ok(count) => count,
        };
        let direct = destination.map_or(0, |(_, length)| count.min(length));
        if direct > 0 {
            self.arrived(direct, sink.events);
        }
        self.consume(&scratch[..count - direct], sink)?;
        Ok(true)
    }

    fn arrived(&mut self, count: usize, events: &mut Events<'_>) {
        if let Some(put) = &mut self.put {
            put.span.advance(count as u64);
            self.put.take_if(|put| put.span.length == 0);
            return;
        }
        self.data_left -= count;
        let Some(get) = self.gets.front_mut() else {
            return;
        };
        get.address += count;
        get.remaining -= count;
        if get.remaining == 0 {
            events.completed(get.token, Ok(0));
            self.gets.pop_front();
        }
    }

    #[inline]
    pub fn consume(&mut self, mut bytes: &[u8], sink: &mut Sink<'_, '_>) -> Result<()> {
        while !bytes.is_empty() {
            let used = if self.data_left > 0 {
                let count = bytes.len().min(self.data_left);
                if let Some(get) = self.gets.front() {
                    // SAFETY: `expect` was promised this range, and `data_left` lies within it.
                    unsafe { (get.address as *mut u8).copy_from(bytes.as_ptr(), count) };
                }
                self.arrived(count, sink.events);
                count
            } else if let Some(put) = &mut self.put {
                let count = bytes.len().min(put.span.length as usize);
                if let Some(room) = put.room(sink.regions) {
                    // SAFETY: the span is registered for writing, and `count` lies within it.
                    unsafe { room.copy_from(bytes.as_ptr(), count) };
                }
                self.arrived(count, sink.events);
                count
            } else if self.partial.is_empty() {
                let needed = Self::needed(bytes)?;
                match bytes.get(..needed) {
                    Some(frame) => self.deliver(frame, sink)?,
                    None => self.partial.extend_from_slice(bytes),
                }
                needed.min(bytes.len())
            } else {
                let mut frame = std::mem::take(&mut self.partial);
                let count = bytes.len().min(Self::needed(&frame)? - frame.len());
                frame.extend_from_slice(&bytes[..count]);
                if frame.len() == Self::needed(&frame)? {
                    self.deliver(&frame, sink)?;
                    frame.clear();
                }
                self.partial = frame;
                count
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    /// How many bytes must be together before a frame that starts like this can be delivered.
    #[inline]
    fn needed(start: &[u8]) -> Result<usize> {
        let Some(&header) = start.first_chunk() else {
            return Ok(HEADER);
        };
        match frame::parse(header).ok_or_else(violation)? {
            (Kind::Data, _) => Ok(HEADER),
            (_, length) => Ok(HEADER + length),
        }
    }

    #[inline]
    fn deliver(&mut self, frame: &[u8], sink: &mut Sink<'_, '_>) -> Result<()> {
        let (&header, body) = frame.split_first_chunk().ok_or_else(violation)?;
        match frame::parse(header).ok_or_else(violation)? {
            (Kind::Message, _) => sink.events.message(sink.cookie, body),
            (Kind::Get | Kind::Refusal, _) if self.messages_only => {}
            (Kind::Get, _) if Span::decode(body).is_some_and(|get| sink.outbox.ask(get)) => {}
            (Kind::Data, length)
                if self.messages_only
                    || self.gets.front().is_some_and(|get| length <= get.remaining) =>
            {
                self.data_left = length;
            }
            (Kind::Put, _) => {
                self.put = Some(Landing {
                    span: Span::decode(body).ok_or_else(violation)?,
                    is_refused: self.messages_only,
                });
            }
            (Kind::Refusal, _) => {
                let get = self.gets.pop_front().ok_or_else(violation)?;
                let cause =
                    "the peer refused the get: the key is stale, or does not cover the range";
                sink.events
                    .completed(get.token, Err(&Error::new(Status::ACCESS, cause)));
            }
            _ => return Err(violation()),
        }
        Ok(())
    }

    /// Ends the gets, and touches none of the application's memory from now on.
    pub fn fail(&mut self, error: &Error, events: &mut Events<'_>) {
        self.messages_only = true;
        if let Some(put) = &mut self.put {
            put.is_refused = true;
        }
        for get in self.gets.drain(..) {
            events.completed(get.token, Err(error));
        }
    }

    pub fn shrink(&mut self) {
        self.partial.shrink_to_fit();
        self.gets.shrink_to_fit();
    }
}
