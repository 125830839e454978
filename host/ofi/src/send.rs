//! Sending messages, with and without tags.

use std::time::{Duration, Instant};

use libc::iovec;
use memlane::{Buffer, Endpoint as Peer, SendOptions};

use crate::buffer::Memory;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint, transfers};
use crate::error::{Result, given, only, require};
use crate::info::{INJECT_SIZE, TX_FLAGS};
use crate::operation::{Operation, Parts, Then};
use crate::sys::*;

/// An injection that cannot leave at once waits if it is the first to its peer, or one in this many.
const INJECTIONS_PER_WAIT: usize = 1024;
/// It waits for as long as some injection leaves this often.
const PATIENCE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
struct Message {
    channel: Channel,
    to: u64,
    tag: u64,
    data: Option<u64>,
    context: usize,
}

impl Message {
    #[inline(always)]
    fn tagged(to: u64, tag: u64, data: Option<u64>, context: usize) -> Self {
        Self {
            channel: Channel::Tagged,
            to,
            tag,
            data,
            context,
        }
    }

    #[inline(always)]
    fn untagged(to: u64, data: Option<u64>, context: usize) -> Self {
        Self {
            channel: Channel::Untagged,
            to,
            tag: 0,
            data,
            context,
        }
    }

    #[inline(always)]
    fn options(self, flags: u64) -> SendOptions {
        let mut options = SendOptions::new().channel(self.channel as u16);
        // A match is all that the runtime confirms, and libfabric allows a stronger level.
        if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) != 0 {
            options = options.synchronous();
        }
        self.data.map_or(options, |data| options.immediate(data))
    }

    #[inline(always)]
    fn operation(self, flags: u64) -> Operation {
        Operation::new(
            self.context,
            self.channel.flag() | FI_SEND | flags & FI_COMPLETION,
        )
    }
}

impl Endpoint {
    /// # Safety
    /// The memory is valid until the send completes, or with `FI_INJECT` during the call.
    #[inline(always)]
    unsafe fn send(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        message: Message,
        flags: u64,
    ) -> Result<()> {
        let peer = self.peers.get(&mut self.worker, resources, message.to)?;
        let (buffer, options) = (self.buffer(resources, memory)?, message.options(flags));
        // SAFETY: the caller's promise.
        unsafe {
            if flags & FI_INJECT != 0 {
                require(buffer.len() <= INJECT_SIZE, FI_EMSGSIZE)?;
                if !self.worker.try_send(peer, message.tag, buffer, options)? {
                    return self.send_copy(resources, memory, peer, message, flags);
                }
            } else {
                let request = self.worker.post_send(peer, message.tag, buffer, options)?;
                if !request.is_immediate() {
                    return self.follow(request, message.operation(flags));
                }
            }
        }
        let entry_flags = message.channel.flag() | FI_SEND;
        if self.has_counters {
            self.count(resources, entry_flags, true);
        }
        if flags & FI_COMPLETION != 0
            && let Some(queue) = self.tx.queue
        {
            resources.queues[queue].add_sent(message.context, entry_flags);
        }
        Ok(())
    }

    /// # Safety
    /// The memory is valid during the call.
    #[inline(never)]
    unsafe fn send_copy(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        peer: Peer,
        message: Message,
        flags: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The operation keeps the copy until the request ends.
        let (bytes, request) = unsafe {
            let bytes = self.gather(memory, INJECT_SIZE)?;
            let buffer = Buffer::new(bytes.as_ptr(), bytes.len()).in_host_memory();
            let request =
                self.worker
                    .post_send(peer, message.tag, buffer, message.options(flags))?;
            (bytes, request)
        };
        if let Some(result) = self.worker.test(request) {
            self.report(resources, &message.operation(flags), result);
            return Ok(());
        }
        let parts = Parts {
            left: 1,
            bytes,
            is_injected: true,
            then: Then::Leave(peer),
            ..Parts::default()
        };
        let ahead = self.injected_to.entry(peer).or_default();
        let is_due = ahead.is_multiple_of(INJECTIONS_PER_WAIT);
        *ahead += 1;
        let index = self.begin(message.operation(flags), parts);
        self.follow_part(resources, (index, 0), Ok(request));
        // The application may make no other call for long, or may be outrunning its peer, so this
        // waits. But the peer may want a later message first, so not for ever: `-FI_EAGAIN` would
        // leave MPICH in `MPI_Isend`.
        if is_due && flags & FI_COMPLETION == 0 {
            self.hold_back(resources, |endpoint| endpoint.worker.is_pending(request));
        }
        Ok(())
    }

    /// Makes progress while `must_wait` holds and injected transfers keep leaving.
    fn hold_back(&mut self, resources: &mut Resources, must_wait: impl Fn(&Self) -> bool) {
        let (mut fewest, mut since) = (self.injected, Instant::now());
        while must_wait(self) && since.elapsed() < PATIENCE {
            if self.progress(resources) == 0 {
                self.worker.wait_for_activity(Some(PATIENCE));
                self.progress(resources);
            }
            if self.injected < fewest {
                (fewest, since) = (self.injected, Instant::now());
            }
        }
    }

    /// Keeps injected writes and atomics from piling up while the application reads no completions.
    pub fn limit_injections(&mut self, resources: &mut Resources, flags: u64) {
        if flags & FI_INJECT != 0 && self.injected.is_multiple_of(INJECTIONS_PER_WAIT) {
            self.hold_back(resources, |endpoint| endpoint.injected > 0);
        }
    }

    /// The data and the flags of a call that takes flags.
    #[inline(always)]
    pub fn explicit(&self, data: u64, flags: u64) -> Result<(Option<u64>, u64)> {
        only(flags, TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE)?;
        Ok((
            (flags & FI_REMOTE_CQ_DATA != 0).then_some(data),
            flags | self.tx.implied,
        ))
    }
}

transfers! {
    |endpoint, resources|

    fn tsend(bytes: *const u8, length: usize, region: usize, to: u64, tag: u64, context: usize) {
        let message = Message::tagged(to, tag, None, context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.send_flags())
    }

    fn tsenddata(
        bytes: *const u8, length: usize, region: usize, data: u64, to: u64, tag: u64, context: usize,
    ) {
        let message = Message::tagged(to, tag, Some(data), context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.send_flags())
    }

    fn tsendv(
        pieces: *const iovec, regions: *const usize, count: usize, to: u64, tag: u64, context: usize,
    ) {
        let message = Message::tagged(to, tag, None, context);
        endpoint.send(resources, Memory::of(pieces, regions, count)?, message, endpoint.send_flags())
    }

    fn tsendmsg(call: *const fi_msg_tagged, flags: u64) {
        let call = given(call)?;
        let (data, flags) = endpoint.explicit(call.data, flags)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.send(resources, memory, Message::tagged(call.addr, call.tag, data, call.context), flags)
    }

    fn tinject(bytes: *const u8, length: usize, to: u64, tag: u64) {
        let message = Message::tagged(to, tag, None, 0);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn tinjectdata(bytes: *const u8, length: usize, data: u64, to: u64, tag: u64) {
        let message = Message::tagged(to, tag, Some(data), 0);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn send(bytes: *const u8, length: usize, region: usize, to: u64, context: usize) {
        let message = Message::untagged(to, None, context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.send_flags())
    }

    fn senddata(bytes: *const u8, length: usize, region: usize, data: u64, to: u64, context: usize) {
        let message = Message::untagged(to, Some(data), context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.send_flags())
    }

    fn sendv(pieces: *const iovec, regions: *const usize, count: usize, to: u64, context: usize) {
        let message = Message::untagged(to, None, context);
        endpoint.send(resources, Memory::of(pieces, regions, count)?, message, endpoint.send_flags())
    }

    fn sendmsg(call: *const fi_msg, flags: u64) {
        let call = given(call)?;
        let (data, flags) = endpoint.explicit(call.data, flags)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.send(resources, memory, Message::untagged(call.addr, data, call.context), flags)
    }

    fn inject(bytes: *const u8, length: usize, to: u64) {
        let message = Message::untagged(to, None, 0);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn injectdata(bytes: *const u8, length: usize, data: u64, to: u64) {
        let message = Message::untagged(to, Some(data), 0);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }
}
