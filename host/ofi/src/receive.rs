//! Receiving messages: plain and multi-receive buffers, peeks, claims and cancellation.
//!
//! A multi-receive buffer is one receive at a time, into the room that is left. It accepts every
//! untagged message, so untagged receives that come after it wait their turn here.

use std::collections::{HashMap, VecDeque};

use libc::iovec;
use memlane::{Buffer, Completion, Error, ErrorKind, Filter, Message};

use crate::buffer::Memory;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint, transfers};
use crate::entries::Failure;
use crate::error::{Code, Result, given, only, require};
use crate::operation::{Operation, Parts, Then};
use crate::sys::*;

const ANY_UNTAGGED: Filter = Filter::ANY.channel(Channel::Untagged as u16);

#[derive(Default)]
pub struct Receives {
    /// The newest tagged receives. Most end in the order of posting, and testing the head at each
    /// progress costs less than the way through the worker's queue. When the head is found
    /// pending, another may have passed it, so all take that way.
    pub newest: VecDeque<Operation>,
    /// A tagged receive was posted since a read last lingered for one.
    pub is_answer_due: bool,
    /// A multi-receive buffer is released when it has less room than this, or none.
    pub minimum: usize,
    has_multi: bool,
    /// Without a buffer, a multi-receive.
    waiting: VecDeque<(Operation, Option<(Filter, Buffer)>)>,
    /// By the context of the peek.
    claimed: HashMap<usize, (Message, Completion)>,
}

impl Endpoint {
    #[inline(always)]
    fn filter(&mut self, resources: &Resources, any: Filter, from: u64) -> Result<Filter> {
        if from == FI_ADDR_UNSPEC || self.caps & FI_DIRECTED_RECV == 0 {
            return Ok(any);
        }
        Ok(any.source(self.peers.get(&mut self.worker, resources, from)?))
    }

    #[inline(always)]
    fn reception(
        &self,
        channel: Channel,
        (address, length): (usize, usize),
        context: usize,
        flags: u64,
    ) -> Operation {
        let flags = channel.flag() | FI_RECV | flags & FI_COMPLETION | self.rx.implied;
        Operation {
            address,
            length,
            ..Operation::new(context, flags)
        }
    }

    /// # Safety
    /// The memory is valid until the receive completes.
    #[inline(always)]
    unsafe fn receive_tagged(
        &mut self,
        resources: &Resources,
        memory: Memory<'_>,
        (from, tag, ignore): (u64, u64, u64),
        context: usize,
        flags: u64,
    ) -> Result<()> {
        let filter = self.filter(resources, Filter::tag(tag).mask(!ignore), from)?;
        let buffer = self.buffer(resources, memory)?;
        let room = (memory.address(), buffer.len());
        // SAFETY: the caller's promise.
        let request = unsafe { self.worker.post_receive(filter, buffer) }?;
        let operation = self.reception(Channel::Tagged, room, context, flags);
        self.receives.newest.push_back(Operation {
            request,
            ..operation
        });
        self.receives.is_answer_due = true;
        Ok(())
    }

    #[inline(never)]
    pub fn head_ended(&mut self, resources: &mut Resources, result: memlane::Result<Completion>) {
        if let Some(operation) = self.receives.newest.pop_front() {
            self.report(resources, &operation, result);
        }
    }

    /// Sends the newest receives through the worker's queue, and reports those that have ended.
    /// Returns how many things that were.
    #[inline(never)]
    pub fn queue_newest(&mut self, resources: &mut Resources) -> usize {
        while let Some(operation) = self.receives.newest.pop_front() {
            let request = operation.request;
            let index = self.operations.insert(operation);
            self.follow_part(resources, (index, 0), Ok(request));
        }
        self.report_queued(resources)
    }

    /// # Safety
    /// The memory is valid until the receive completes, or the buffer is released.
    unsafe fn receive_untagged(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        from: u64,
        context: usize,
        flags: u64,
    ) -> Result<()> {
        let (filter, buffer) = (
            self.filter(resources, ANY_UNTAGGED, from)?,
            self.buffer(resources, memory)?,
        );
        let operation = self.reception(
            Channel::Untagged,
            (memory.address(), buffer.len()),
            context,
            flags,
        );
        let is_multi = flags & FI_MULTI_RECV != 0;
        if is_multi {
            require(matches!(memory, Memory::One(..)), FI_EINVAL)?;
            require(filter == ANY_UNTAGGED, FI_EOPNOTSUPP)?;
        } else if !self.receives.has_multi {
            // SAFETY: the caller's promise.
            let request = unsafe { self.worker.post_receive(filter, buffer) }?;
            return self.follow(request, operation);
        }
        self.receives
            .waiting
            .push_back((operation, (!is_multi).then_some((filter, buffer))));
        self.post_waiting(resources);
        Ok(())
    }

    /// Posts the receives that no multi-receive buffer is ahead of.
    fn post_waiting(&mut self, resources: &mut Resources) {
        while !self.receives.has_multi
            && let Some((mut operation, plain)) = self.receives.waiting.pop_front()
        {
            let is_multi = plain.is_none();
            let rest = || {
                (
                    ANY_UNTAGGED,
                    Buffer::new(operation.address as *const u8, operation.length),
                )
            };
            let (filter, buffer) = plain.unwrap_or_else(rest);
            // SAFETY: whoever queued the receive keeps its memory valid.
            match unsafe { self.worker.post_receive(filter, buffer) } {
                Ok(request) => {
                    let then = if is_multi {
                        Then::ReceiveMore
                    } else {
                        Then::Report
                    };
                    let parts = Parts {
                        left: 1,
                        then,
                        ..Parts::default()
                    };
                    let index = self.begin(
                        Operation {
                            request,
                            ..operation
                        },
                        parts,
                    );
                    self.receives.has_multi = is_multi;
                    self.follow_part(resources, (index, 0), Ok(request));
                }
                Err(error) => {
                    operation.flags |= if is_multi { FI_MULTI_RECV } else { 0 };
                    self.report(resources, &operation, Err(error));
                }
            }
        }
    }

    /// The receive into a multi-receive buffer has ended. Any failure releases the buffer.
    pub fn receive_more(
        &mut self,
        resources: &mut Resources,
        mut operation: Operation,
        result: memlane::Result<Completion>,
    ) {
        let used = result.as_ref().map_or(operation.length, |done| done.length);
        let (address, length) = (operation.address + used, operation.length - used);
        if length < self.receives.minimum.max(1) || operation.flags & FI_MULTI_RECV != 0 {
            // The application must hear of the release, even if it wants no other completions.
            operation.flags |= FI_MULTI_RECV | FI_COMPLETION;
        } else {
            let rest = Operation {
                address,
                length,
                ..Operation::new(operation.context, operation.flags)
            };
            self.receives.waiting.push_front((rest, None));
        }
        self.report(resources, &operation, result);
        self.receives.has_multi = false;
        self.post_waiting(resources);
    }

    fn peek(&mut self, resources: &mut Resources, call: &fi_msg_tagged, flags: u64) -> Result<()> {
        require(
            flags & FI_CLAIM == 0 || !self.receives.claimed.contains_key(&call.context),
            FI_EINVAL,
        )?;
        let filter = self.filter(
            resources,
            Filter::tag(call.tag).mask(!call.ignore),
            call.addr,
        )?;
        // No progress here; reading the answer makes some. MPICH looks for a rank's messages to itself
        // before it has polled for them, and MPI_Dist_graph_create goes wrong nearly always if this
        // overtakes them.
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => self.worker.probe(filter)?,
            _ => match self.worker.claim(filter)? {
                Some((message, found)) if flags & FI_DISCARD != 0 => {
                    self.worker.release_message(message).map(|()| Some(found))?
                }
                Some((message, found)) => {
                    self.receives.claimed.insert(call.context, (message, found));
                    Some(found)
                }
                None => None,
            },
        };
        let entry = self
            .reception(Channel::Tagged, (0, 0), call.context, flags)
            .entry(&found.unwrap_or_default());
        match found {
            Some(_) => self.write_entry(resources, entry, None),
            None => {
                let failure = Failure {
                    code: Code(FI_ENOMSG),
                    overflow: 0,
                    cause: None,
                };
                self.write_entry(
                    resources,
                    fi_cq_tagged_entry {
                        tag: call.tag,
                        ..entry
                    },
                    Some(failure),
                );
            }
        }
        Ok(())
    }

    /// # Safety
    /// The call's memory is valid until the receive completes.
    unsafe fn receive_claimed(
        &mut self,
        resources: &mut Resources,
        call: &fi_msg_tagged,
        flags: u64,
    ) -> Result<()> {
        let (message, found) = *self
            .receives
            .claimed
            .get(&call.context)
            .ok_or(Code(FI_EINVAL))?;
        if flags & FI_DISCARD != 0 {
            self.receives.claimed.remove(&call.context);
            let result = self.worker.release_message(message).map(|()| found);
            let operation = self.reception(Channel::Tagged, (0, 0), call.context, flags);
            self.report(resources, &operation, result);
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (request, room) = unsafe {
            let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
            let buffer = self.buffer(resources, memory)?;
            let room = (memory.address(), buffer.len());
            (self.worker.post_receive_message(message, buffer)?, room)
        };
        self.receives.claimed.remove(&call.context);
        self.follow(
            request,
            self.reception(Channel::Tagged, room, call.context, flags),
        )
    }

    /// Withdraws one receive that has not matched, or one send that has not left.
    fn cancel(&mut self, resources: &mut Resources, context: usize) {
        let others = self.operations.iter_mut().map(|(_, operation)| operation);
        let operations = others.chain(&mut self.receives.newest);
        for operation in operations.filter(|operation| operation.context == context) {
            if matches!(
                operation.parts.as_deref(),
                Some(Parts {
                    then: Then::ReceiveMore,
                    ..
                })
            ) {
                // If a message has matched, it is the buffer's last.
                operation.flags |= FI_MULTI_RECV;
                let _ = self.worker.cancel(operation.request);
                return;
            }
            if self.worker.cancel(operation.request).unwrap_or(false) {
                return;
            }
        }
        let waiting = &mut self.receives.waiting;
        let place = waiting
            .iter()
            .position(|(operation, _)| operation.context == context);
        if let Some((mut operation, plain)) = place.and_then(|place| waiting.remove(place)) {
            operation.flags |= if plain.is_none() { FI_MULTI_RECV } else { 0 };
            let error = Error::new(ErrorKind::Cancelled, "the receive was cancelled");
            self.report(resources, &operation, Err(error));
        }
    }
}

transfers! {
    |endpoint, resources|

    fn trecv(
        room: *mut u8, length: usize, region: usize, from: u64, tag: u64, ignore: u64, context: usize,
    ) {
        let (memory, flags) = (Memory::One(room, length, region), endpoint.rx.op_flags);
        endpoint.receive_tagged(resources, memory, (from, tag, ignore), context, flags)
    }

    fn trecvv(
        pieces: *const iovec, regions: *const usize, count: usize, from: u64, tag: u64, ignore: u64,
        context: usize,
    ) {
        let (memory, flags) = (Memory::of(pieces, regions, count)?, endpoint.rx.op_flags);
        endpoint.receive_tagged(resources, memory, (from, tag, ignore), context, flags)
    }

    fn trecvmsg(call: *const fi_msg_tagged, flags: u64) {
        // `FI_REMOTE_CQ_DATA` means nothing here, but MPICH 3 passes it.
        only(flags, FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | FI_PEEK | FI_CLAIM | FI_DISCARD)?;
        let call = given(call)?;
        if flags & FI_PEEK != 0 {
            return endpoint.peek(resources, call, flags);
        }
        if flags & FI_CLAIM != 0 {
            return endpoint.receive_claimed(resources, call, flags);
        }
        require(flags & FI_DISCARD == 0, FI_EBADFLAGS)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.receive_tagged(resources, memory, (call.addr, call.tag, call.ignore), call.context, flags)
    }

    fn recv(room: *mut u8, length: usize, region: usize, from: u64, context: usize) {
        let (memory, flags) = (Memory::One(room, length, region), endpoint.rx.op_flags);
        endpoint.receive_untagged(resources, memory, from, context, flags)
    }

    fn recvv(pieces: *const iovec, regions: *const usize, count: usize, from: u64, context: usize) {
        let (memory, flags) = (Memory::of(pieces, regions, count)?, endpoint.rx.op_flags);
        endpoint.receive_untagged(resources, memory, from, context, flags)
    }

    fn recvmsg(call: *const fi_msg, flags: u64) {
        only(flags, FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | FI_MULTI_RECV)?;
        let call = given(call)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.receive_untagged(resources, memory, call.addr, call.context, flags)
    }

    fn cancel(context: usize) {
        endpoint.cancel(resources, context);
        Ok(())
    }
}
