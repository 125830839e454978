//! Sending messages, with and without tags.

use libc::iovec;
use memlane::{Buffer, Endpoint as Peer, SendOptions};

use crate::buffer::Memory;
use crate::deferred::Send;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint, transfers};
use crate::error::{Result, given, only, require};
use crate::info::{INJECT_SIZE, TX_FLAGS};
use crate::operation::{Operation, Parts};
use crate::sys::*;

#[derive(Clone, Copy)]
struct Message {
    channel: Channel,
    to: u64,
    tag: u64,
    data: Option<u64>,
    context: usize,
}

impl Message {
    #[inline]
    fn tagged(to: u64, tag: u64, data: Option<u64>, context: usize) -> Self {
        Self {
            channel: Channel::Tagged,
            to,
            tag,
            data,
            context,
        }
    }

    #[inline]
    fn untagged(to: u64, data: Option<u64>, context: usize) -> Self {
        Self {
            channel: Channel::Untagged,
            to,
            tag: 0,
            data,
            context,
        }
    }

    #[inline]
    fn options(self, flags: u64) -> SendOptions {
        let mut options = SendOptions::new().channel(self.channel as u16);
        if flags & FI_MATCH_COMPLETE != 0 {
            options = options.synchronous();
        } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 {
            // Only the peer's worker can tell that a message has reached it, and by then it has
            // also processed it.
            options = options.confirm();
        }
        self.data.map_or(options, |data| options.immediate(data))
    }

    #[inline]
    fn operation(self, flags: u64) -> Operation {
        Operation::new(
            self.context,
            self.channel.flag() | FI_SEND | flags & FI_COMPLETION,
        )
    }
}

/// Whether the call's return is all that the application will know of the send's success.
fn is_injection(flags: u64) -> bool {
    flags & (FI_INJECT | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
        == FI_INJECT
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
        let peer = match self.peer(resources, message.to)? {
            Some(peer) => peer,
            None if is_injection(flags) => self.target(resources, message.to)?,
            // SAFETY: the caller's promise.
            None => return unsafe { self.send_later(resources, memory, message, flags) },
        };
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
                    self.follow(resources, request, message.operation(flags));
                    return Ok(());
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
        let (request, parts) = unsafe {
            let (buffer, parts) = self.outgoing(resources, memory, flags)?;
            (
                self.worker
                    .post_send(peer, message.tag, buffer, message.options(flags))?,
                parts,
            )
        };
        if let Some(result) = self.worker.test(request) {
            self.report(resources, &message.operation(flags), result);
            return Ok(());
        }
        let is_injected = is_injection(flags);
        if is_injected && self.worker.cancel(request).unwrap_or(false) {
            // It had not left, and so has ended already.
            let _ = self.worker.wait(request);
            return self.try_again(resources);
        }
        let parts = Parts {
            left: 1,
            is_injected,
            ..parts
        };
        let index = self.begin(message.operation(flags), parts);
        self.follow_part(resources, (index, 0), Ok(request));
        if is_injected {
            self.push_injected_message(resources);
        }
        Ok(())
    }

    /// Accepts a message to a peer whose address is being looked up.
    ///
    /// # Safety
    /// As for `send`.
    #[cold]
    unsafe fn send_later(
        &mut self,
        resources: &mut Resources,
        memory: Memory<'_>,
        message: Message,
        flags: u64,
    ) -> Result<()> {
        self.check_room()?;
        let digest = self.peers.row(resources, message.to)?.digest;
        // SAFETY: the caller's promise.
        let (buffer, parts) = unsafe { self.outgoing(resources, memory, flags) }?;
        let index = self.begin(message.operation(flags), Parts { left: 1, ..parts });
        let (tag, options) = (message.tag, message.options(flags));
        self.defer_send(
            digest,
            Send {
                index,
                tag,
                buffer,
                descriptor: match memory {
                    Memory::One(.., descriptor) if flags & FI_INJECT == 0 => descriptor,
                    _ => 0,
                },
                options,
            },
        );
        Ok(())
    }

    /// The buffer of a transfer that outlasts its call. With `FI_INJECT` it is a copy, which the
    /// parts keep.
    ///
    /// # Safety
    /// The memory is valid during the call.
    pub unsafe fn outgoing(
        &mut self,
        resources: &Resources,
        memory: Memory<'_>,
        flags: u64,
    ) -> Result<(Buffer, Parts)> {
        if flags & FI_INJECT == 0 {
            return Ok((self.buffer(resources, memory)?, Parts::default()));
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.gather(memory, INJECT_SIZE) }?;
        let buffer = Buffer::new(bytes.as_ptr(), bytes.len()).in_host_memory();
        Ok((
            buffer,
            Parts {
                _bytes: bytes,
                ..Parts::default()
            },
        ))
    }

    /// The data and the flags of a call that takes flags.
    #[inline]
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
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.default_flags())
    }

    fn tsenddata(
        bytes: *const u8, length: usize, region: usize, data: u64, to: u64, tag: u64, context: usize,
    ) {
        let message = Message::tagged(to, tag, Some(data), context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.default_flags())
    }

    fn tsendv(
        pieces: *const iovec, regions: *const usize, count: usize, to: u64, tag: u64, context: usize,
    ) {
        let message = Message::tagged(to, tag, None, context);
        endpoint.send(resources, Memory::of(pieces, regions, count)?, message, endpoint.default_flags())
    }

    fn tsendmsg(call: *const fi_msg_tagged, flags: u64) {
        let call = given(call)?;
        let (data, flags) = endpoint.explicit(call.data, flags)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.send(resources, memory, Message::tagged(call.addr, call.tag, data, call.context), flags)
    }

    fn tinject(bytes: *const u8, length: usize, to: u64, tag: u64) {
        let message = Message::tagged(to, tag, None, endpoint.context);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn tinjectdata(bytes: *const u8, length: usize, data: u64, to: u64, tag: u64) {
        let message = Message::tagged(to, tag, Some(data), endpoint.context);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn send(bytes: *const u8, length: usize, region: usize, to: u64, context: usize) {
        let message = Message::untagged(to, None, context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.default_flags())
    }

    fn senddata(bytes: *const u8, length: usize, region: usize, data: u64, to: u64, context: usize) {
        let message = Message::untagged(to, Some(data), context);
        endpoint.send(resources, Memory::One(bytes, length, region), message, endpoint.default_flags())
    }

    fn sendv(pieces: *const iovec, regions: *const usize, count: usize, to: u64, context: usize) {
        let message = Message::untagged(to, None, context);
        endpoint.send(resources, Memory::of(pieces, regions, count)?, message, endpoint.default_flags())
    }

    fn sendmsg(call: *const fi_msg, flags: u64) {
        let call = given(call)?;
        let (data, flags) = endpoint.explicit(call.data, flags)?;
        let memory = Memory::of(call.msg_iov, call.desc, call.iov_count)?;
        endpoint.send(resources, memory, Message::untagged(call.addr, data, call.context), flags)
    }

    fn inject(bytes: *const u8, length: usize, to: u64) {
        let message = Message::untagged(to, None, endpoint.context);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }

    fn injectdata(bytes: *const u8, length: usize, data: u64, to: u64) {
        let message = Message::untagged(to, Some(data), endpoint.context);
        endpoint.send(resources, Memory::One(bytes, length, 0), message, FI_INJECT)
    }
}
