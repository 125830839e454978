//! Streams of bytes between paired endpoints. Each send is a message, which goes straight into a receive
//! that has room for it, and otherwise through memory of its own.
//!
//! As in UCX, a send does not wait for a receive: a long one is fetched ahead, up to a limit.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};

use memlane::{Buffer, Filter, Message, Request, SendOptions};

use crate::block::Block;
use crate::datatype::{Data, Way};
use crate::endpoint::{Endpoint, State};
use crate::inbound::{Arrival, Payload, Prefix, Purpose};
use crate::request::{Handle, Kind, Param};
use crate::status::{Answer, Result, Status, StatusPtr, guard};
use crate::sys::*;
use crate::worker::{Outcome, Worker};

/// The most that one endpoint fetches ahead of its receives.
const READ_AHEAD: usize = 256 << 20;
/// The runtime's channel for a worker's copies to itself.
const COPIES: u16 = 1;

enum Chunk {
    Held {
        message: Message,
        length: usize,
        /// Its sender waits for it.
        is_remote: bool,
    },
    /// With the bytes that are left of it.
    Here(Rc<Block>, Range<usize>),
}

struct Receive {
    handle: Handle,
    data: Data,
    filled: usize,
    wants_all: bool,
}

#[derive(Default)]
pub struct Stream {
    chunks: VecDeque<Chunk>,
    receives: VecDeque<Receive>,
    /// How many chunks are remote, and the bytes of those that are here.
    remote: usize,
    bytes_here: usize,
    /// A step is under way, so chunks and receives keep their places.
    is_moving: bool,
    is_announced: bool,
    /// Bytes were lost, so nothing more is delivered.
    failure: Option<Status>,
}

#[derive(Default)]
pub struct Streams {
    /// Endpoints that may have bytes which no receive has asked for.
    ready: RefCell<VecDeque<Weak<Endpoint>>>,
    /// What `ucp_stream_recv_data_nb` has handed out, by address.
    lent: RefCell<HashMap<usize, Rc<Block>>>,
    copies: Cell<u64>,
}

enum Step {
    Wait,
    End(Handle, usize, Result<()>),
    Fetch(usize, Message, usize),
    /// So many bytes are on their way into the first receive.
    Fill(memlane::Result<Request>, usize),
}

impl Worker {
    /// Copies into memory of any kind and shape, by a message to itself.
    ///
    /// # Safety
    /// The buffer stays valid until the request ends.
    pub unsafe fn copy_out(
        &self,
        block: &Rc<Block>,
        range: Range<usize>,
        buffer: Buffer,
    ) -> memlane::Result<Request> {
        let tag = self.streams.copies.replace(self.streams.copies.get() + 1);
        let (source, options) = (
            block.buffer(range.start, range.len()),
            SendOptions::new().channel(COPIES),
        );
        let (sent, received) = self.core(|core| {
            let myself = core.connect(&core.address().clone())?;
            // SAFETY: the caller's promise, and the block is kept until its send ends.
            unsafe {
                let received = core.post_receive(Filter::tag(tag).channel(COPIES), buffer)?;
                let sent = core.post_send(myself, tag, source, options);
                let sent = sent.inspect_err(|_| {
                    _ = core.cancel(received).and_then(|_| core.detach(received))
                })?;
                memlane::Result::Ok((sent, received))
            }
        })?;
        let kept = block.clone();
        self.then(Ok(sent), move |_, _| drop(kept));
        Ok(received)
    }

    pub fn stream_arrived(&self, arrival: Arrival) {
        let endpoint = self.open_endpoint(arrival.source, arrival.prefix.number);
        let (Some(endpoint), &Payload::Held(message, length @ 1..)) = (endpoint, &arrival.payload)
        else {
            return self.discard(arrival.payload);
        };
        let is_remote = !self.core(|core| core.message_data(message).is_ok_and(|it| it.is_some()));
        let mut stream = endpoint.stream.borrow_mut();
        stream.remote += usize::from(is_remote);
        stream.chunks.push_back(Chunk::Held {
            message,
            length,
            is_remote,
        });
        drop(stream);
        endpoint.advance_stream();
    }
}

impl Stream {
    fn take_chunk(&mut self, index: usize) -> Option<Chunk> {
        let chunk = self.chunks.remove(index)?;
        match &chunk {
            Chunk::Held { is_remote, .. } => self.remote -= usize::from(*is_remote),
            Chunk::Here(block, _) => self.bytes_here -= block.length,
        }
        Some(chunk)
    }

    /// `end` is why no more chunks will come.
    fn next_step(&mut self, worker: &Worker, end: Option<Status>) -> Step {
        let Some(receive) = self.receives.front() else {
            return self.read_ahead();
        };
        let (filled, room) = (receive.filled, receive.data.length - receive.filled);
        let is_dry = self.chunks.is_empty() || self.failure.is_some();
        let has_enough =
            filled > 0 && !receive.wants_all && filled.is_multiple_of(receive.data.unit);
        let result = match self.failure.or(end) {
            _ if room == 0 || is_dry && has_enough => Ok(()),
            Some(status) if is_dry => Err(status),
            _ => return self.fill(worker, filled, room),
        };
        let handle = receive.handle;
        self.receives.pop_front();
        Step::End(handle, filled, result)
    }

    fn fill(&mut self, worker: &Worker, filled: usize, room: usize) -> Step {
        let data = &self.receives[0].data;
        match self.chunks.front_mut() {
            None => Step::Wait,
            Some(&mut Chunk::Held {
                message, length, ..
            }) if length > room => Step::Fetch(0, message, length),
            Some(&mut Chunk::Held {
                message, length, ..
            }) => {
                let started = data.part(filled, length).and_then(|buffer| {
                    // SAFETY: the client keeps the buffer valid until the receive ends, after this step.
                    worker.core(|core| unsafe { core.post_receive_message(message, buffer) })
                });
                if started.is_ok() {
                    self.take_chunk(0);
                }
                Step::Fill(started, length)
            }
            Some(Chunk::Here(block, left)) => {
                let range = left.start..left.start + room.min(left.len());
                let buffer = data.part(filled, range.len());
                // SAFETY: the same.
                let started =
                    buffer.and_then(|it| unsafe { worker.copy_out(block, range.clone(), it) });
                if started.is_ok() {
                    left.start = range.end;
                }
                if left.start == left.end {
                    self.take_chunk(0);
                }
                Step::Fill(started, range.len())
            }
        }
    }

    fn read_ahead(&self) -> Step {
        if self.remote == 0 || self.bytes_here >= READ_AHEAD || self.failure.is_some() {
            return Step::Wait;
        }
        // They are fetched as they come, so the newest is the nearest.
        let remote =
            (self.chunks.iter().enumerate().rev()).find_map(|(index, chunk)| match *chunk {
                Chunk::Held {
                    message,
                    length,
                    is_remote: true,
                } => Some(Step::Fetch(index, message, length)),
                _ => None,
            });
        remote.unwrap_or(Step::Wait)
    }
}

impl Endpoint {
    /// Why no more bytes will come.
    fn stream_end(&self) -> Option<Status> {
        match self.state.get() {
            _ if self.is_closed.get() => Some(Status::CANCELLED),
            State::Failed(status) => Some(status),
            _ => None,
        }
    }

    /// The caller has a reference of its own, since a callback may close the endpoint.
    pub fn advance_stream(&self) {
        let worker = &*self.worker;
        while !self.stream.borrow().is_moving {
            if self.is_closed.get() {
                self.drop_chunks();
            }
            let step = self
                .stream
                .borrow_mut()
                .next_step(worker, self.stream_end());
            match step {
                Step::Wait => return self.announce(),
                Step::End(handle, length, result) => {
                    handle.set_length(length);
                    handle.end(worker, result);
                }
                Step::Fetch(index, message, length) => self.fetch_chunk(index, message, length),
                Step::Fill(Err(error), _) => {
                    // The bytes are still there, for a receive with a better buffer.
                    let receive = self.stream.borrow_mut().receives.pop_front();
                    receive.inspect(|it| it.handle.end(worker, Err(error.into())));
                }
                Step::Fill(started, length) => match worker.test(&started) {
                    Some(outcome) => self.filled(outcome, length),
                    None => {
                        self.stream.borrow_mut().is_moving = true;
                        let this = self.share();
                        worker.then(started, move |_, outcome| {
                            this.filled(outcome, length);
                            this.advance_stream();
                        });
                    }
                },
            }
        }
    }

    fn filled(&self, outcome: Outcome, length: usize) {
        let failure = outcome.err().map(|error| self.status_of(error));
        let mut stream = self.stream.borrow_mut();
        (stream.is_moving, stream.failure) = (false, failure);
        stream.receives[0].filled += if failure.is_none() { length } else { 0 };
    }

    fn fetch_chunk(&self, index: usize, message: Message, length: usize) {
        self.stream.borrow_mut().is_moving = true;
        let this = self.share();
        self.worker.fetch(message, length, move |_, block| {
            let mut stream = this.stream.borrow_mut();
            stream.is_moving = false;
            stream.take_chunk(index);
            match block {
                Some(block) => {
                    stream.bytes_here += length;
                    stream
                        .chunks
                        .insert(index, Chunk::Here(Rc::new(block), 0..length));
                }
                // The peer has failed. What came before the gap can still be received.
                None => {
                    while let Some(chunk) = stream.take_chunk(index) {
                        this.drop_chunk(chunk);
                    }
                    drop(stream);
                    this.fail(Status(UCS_ERR_CONNECTION_RESET));
                    return this.advance_stream();
                }
            }
            drop(stream);
            this.advance_stream();
        });
    }

    fn drop_chunk(&self, chunk: Chunk) {
        if let Chunk::Held {
            message, length, ..
        } = chunk
        {
            self.worker.discard(Payload::Held(message, length));
        }
    }

    fn drop_chunks(&self) {
        while let Some(chunk) = { self.stream.borrow_mut().take_chunk(0) } {
            self.drop_chunk(chunk);
        }
    }

    fn announce(&self) {
        let mut stream = self.stream.borrow_mut();
        if !stream.chunks.is_empty() && !std::mem::replace(&mut stream.is_announced, true) {
            let mut ready = self.worker.streams.ready.borrow_mut();
            // A client that never polls would otherwise leave an entry for each endpoint it ever had.
            if ready.len() == ready.capacity() {
                ready.retain(|endpoint| endpoint.strong_count() > 0);
            }
            ready.push_back(Rc::downgrade(&self.share()));
        }
    }

    /// The first chunk, if it is at hand and no receive is waiting for it.
    fn lend_chunk(&self) -> Result<Option<(*mut u8, usize)>> {
        let mut stream = self.stream.borrow_mut();
        if stream.is_moving || !stream.receives.is_empty() {
            return Ok(None);
        }
        let (block, range) = match stream.chunks.front().filter(|_| stream.failure.is_none()) {
            None => return stream.failure.or(self.stream_end()).map_or(Ok(None), Err),
            Some(Chunk::Here(block, left)) => (block.clone(), left.clone()),
            Some(&Chunk::Held {
                message,
                length,
                is_remote: true,
            }) => {
                drop(stream);
                self.fetch_chunk(0, message, length);
                return Ok(None);
            }
            Some(&Chunk::Held {
                message, length, ..
            }) => {
                let copy = |core: &mut memlane::Worker| {
                    Block::copy_of(core.message_data(message)?.unwrap_or_default(), 1)
                };
                (Rc::new(self.worker.core(copy)?), 0..length)
            }
        };
        stream
            .take_chunk(0)
            .into_iter()
            .for_each(|chunk| self.drop_chunk(chunk));
        drop(stream);
        let first = block.first().wrapping_add(range.start);
        self.worker
            .streams
            .lent
            .borrow_mut()
            .insert(first as usize, block);
        self.advance_stream();
        Ok(Some((first, range.len())))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    param: Param,
) -> StatusPtr {
    guard(|| {
        let _entered = endpoint.worker.enter();
        param.allow_waiting()?;
        // SAFETY: they are the client's.
        let buffer = unsafe { param.buffer(buffer, count, Way::Out) }?;
        endpoint.send(
            param,
            Prefix::new(Purpose::Stream, endpoint).outgoing(&[]),
            buffer,
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_recv_nbx(
    endpoint: *const Endpoint,
    buffer: *mut u8,
    count: usize,
    length: Option<Out<usize>>,
    param: Param,
) -> StatusPtr {
    guard(|| {
        // SAFETY: it is live, until a callback closes it.
        let worker = unsafe { (*endpoint).worker };
        let _entered = worker.enter();
        param.allow_waiting()?;
        // SAFETY: they are the client's.
        let (endpoint, data) = unsafe {
            (
                (*endpoint).share(),
                Data::new(param.datatype(), buffer, count, Way::In)?,
            )
        };
        let handle = Handle::start(&worker, param, Kind::Bytes)?;
        endpoint.stream.borrow_mut().receives.push_back(Receive {
            handle,
            data,
            filled: 0,
            wants_all: param.flags().unwrap_or(0) & UCP_STREAM_RECV_FLAG_WAITALL != 0,
        });
        endpoint.advance_stream();
        if let Some(length) = length.filter(|_| handle.status() == Status::OK) {
            length.write(handle.length());
        }
        Ok(handle.hand_out(&worker, param))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, length: Out<usize>) -> StatusPtr {
    guard(|| {
        let _entered = endpoint.worker.enter();
        Ok(endpoint
            .lend_chunk()?
            .map_or(StatusPtr::from_status(Status::OK), |(first, count)| {
                length.write(count);
                StatusPtr(first)
            }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: &Endpoint, data: *const u8) {
    guard(|| {
        let _entered = endpoint.worker.enter_quietly();
        endpoint
            .worker
            .streams
            .lent
            .borrow_mut()
            .remove(&(data as usize));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    list: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: u32,
) -> isize {
    guard(|| {
        let _entered = worker.enter_quietly();
        let (mut ready, mut count, mut unclaimed) =
            (worker.streams.ready.borrow_mut(), 0, Vec::new());
        while count < room
            && let Some(next) = ready.pop_front()
        {
            let Some(endpoint) = next.upgrade().filter(|it| !it.is_closed.get()) else {
                continue;
            };
            if !endpoint.is_claimed.get() {
                unclaimed.push(next);
                continue;
            }
            let mut stream = endpoint.stream.borrow_mut();
            stream.is_announced = false;
            let entry = ucp_stream_poll_ep_t {
                ep: Rc::as_ptr(&endpoint),
                user_data: endpoint.user_data.get(),
                flags: 0,
                reserved: [0; 16],
            };
            if !stream.chunks.is_empty() {
                // SAFETY: the client has room for that many.
                unsafe { list.add(count).write(entry) };
                count += 1;
            }
        }
        ready.extend(unclaimed);
        Ok(count as isize)
    })
}
