//! Receiving messages: tagged and untagged receives, and matched probes (`FI_PEEK` and `FI_CLAIM`).

use std::collections::{HashMap, VecDeque};

use libc::iovec;
use memlane::{Completion, Filter, Message};

use crate::buffer::Memory;
use crate::deferred::Receive;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint, transfers};
use crate::entries::Failure;
use crate::error::{Code, Result, given, only, require};
use crate::operation::Operation;
use crate::sys::*;

pub const ANY_UNTAGGED: Filter = Filter::ANY.channel(Channel::Untagged as u16);

#[derive(Default)]
pub struct Receives {
    /// The newest tagged receives. Most end in the order of posting, and testing the head at each
    /// progress costs less than the way through the worker's queue. When the head is found
    /// pending, another may have passed it, so all take that way.
    pub newest: VecDeque<Operation>,
    /// By the context of the peek.
    probed: HashMap<usize, (Message, Completion)>,
}

impl Endpoint {
    /// `None` while the source's address is being looked up.
    #[inline]
    fn filter(
        &mut self,
        resources: &mut Resources,
        any: Filter,
        from: u64,
    ) -> Result<Option<Filter>> {
        if from == FI_ADDR_UNSPEC || self.caps & FI_DIRECTED_RECV == 0 {
            return Ok(Some(any));
        }
        Ok(self.peer(resources, from)?.map(|peer| any.source(peer)))
    }

    #[inline]
    fn has_deferred(&self, channel: Channel) -> bool {
        !self.deferred.receives[channel as usize].is_empty()
    }

    /// Puts a receive in its channel's line. `any` is its filter without the source.
    #[cold]
    fn receive_later(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        (channel, any, from): (Channel, Filter, u64),
        context: usize,
        flags: u64,
    ) -> Result<()> {
        self.check_room()?;
        let (filter, sought) = match self.filter(resources, any, from)? {
            Some(filter) => (filter, None),
            None => (any, Some(self.peers.row(resources, from)?.digest)),
        };
        // It takes no handle, since a region's close does not wait for a receive that has no match.
        let memory = match memory {
            Memory::One(address, length, _) => Memory::One(address, length, 0),
            pieces => pieces,
        };
        let buffer = self.buffer(resources, memory)?;
        let operation = self.reception(channel, (memory.address(), buffer.len()), context, flags);
        let is_multi = channel == Channel::Untagged && flags & FI_MULTI_RECV != 0;
        if is_multi {
            let is_plain = matches!(memory, Memory::One(address, length, _) if !address.is_null() || length == 0);
            require(is_plain, FI_EINVAL)?;
            require(filter == any && sought.is_none(), FI_EOPNOTSUPP)?;
        }
        let buffer = (!is_multi).then_some(buffer);
        self.defer_receive(
            resources,
            channel,
            Receive {
                operation,
                filter,
                sought,
                buffer,
            },
        );
        Ok(())
    }

    #[inline]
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
        resources: &mut Resources,
        memory: Memory<'_>,
        (from, tag, ignore): (u64, u64, u64),
        context: usize,
        flags: u64,
    ) -> Result<()> {
        let any = || Filter::tag(tag).mask(!ignore);
        let (Some(filter), false) = (
            self.filter(resources, any(), from)?,
            self.has_deferred(Channel::Tagged),
        ) else {
            return self.receive_later(
                resources,
                memory,
                (Channel::Tagged, any(), from),
                context,
                flags,
            );
        };
        let buffer = self.buffer(resources, memory)?;
        let room = (memory.address(), buffer.len());
        // SAFETY: the caller's promise.
        let request = unsafe { self.worker.post_receive(filter, buffer) }?;
        let operation = self.reception(Channel::Tagged, room, context, flags);
        self.receives.newest.push_back(Operation {
            request,
            ..operation
        });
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
            self.follow(resources, operation.request, operation);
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
        let must_wait = flags & FI_MULTI_RECV != 0 || self.has_deferred(Channel::Untagged);
        let (Some(filter), false) = (self.filter(resources, ANY_UNTAGGED, from)?, must_wait) else {
            let wanted = (Channel::Untagged, ANY_UNTAGGED, from);
            return self.receive_later(resources, memory, wanted, context, flags);
        };
        let buffer = self.buffer(resources, memory)?;
        let room = (memory.address(), buffer.len());
        // SAFETY: the caller's promise.
        let request = unsafe { self.worker.post_receive(filter, buffer) }?;
        let operation = self.reception(Channel::Untagged, room, context, flags);
        self.follow(resources, request, operation);
        Ok(())
    }

    fn peek(&mut self, resources: &mut Resources, call: &fi_msg_tagged, flags: u64) -> Result<()> {
        require(
            flags & FI_CLAIM == 0 || !self.receives.probed.contains_key(&call.context),
            FI_EINVAL,
        )?;
        let mut filter = self.filter(
            resources,
            Filter::tag(call.tag).mask(!call.ignore),
            call.addr,
        )?;
        if let (Some(known), true) = (filter, self.has_deferred(Channel::Tagged)) {
            // Earlier receives have the first choice. As in the search, no probe may connect after it.
            self.worker.probe(known)?;
            filter = self.search(resources, Channel::Tagged).map(|_| known);
        }
        // No progress here; reading the answer makes some. MPICH looks for a rank's messages to itself
        // before it has polled for them, and MPI_Dist_graph_create goes wrong nearly always if this
        // overtakes them.
        let found = match (filter, flags & (FI_CLAIM | FI_DISCARD)) {
            (None, _) => None,
            (Some(filter), 0) => self.worker.probe(filter)?,
            (Some(filter), _) => match self.worker.claim(filter)? {
                Some((message, found)) if flags & FI_DISCARD != 0 => {
                    self.worker.release_message(message).map(|()| Some(found))?
                }
                Some((message, found)) => {
                    self.receives.probed.insert(call.context, (message, found));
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
    unsafe fn receive_probed(
        &mut self,
        resources: &mut Resources,
        call: &fi_msg_tagged,
        flags: u64,
    ) -> Result<()> {
        let (message, found) = *self
            .receives
            .probed
            .get(&call.context)
            .ok_or(Code(FI_EINVAL))?;
        if flags & FI_DISCARD != 0 {
            self.receives.probed.remove(&call.context);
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
        self.receives.probed.remove(&call.context);
        let operation = self.reception(Channel::Tagged, room, call.context, flags);
        self.follow(resources, request, operation);
        Ok(())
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
            return endpoint.receive_probed(resources, call, flags);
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
