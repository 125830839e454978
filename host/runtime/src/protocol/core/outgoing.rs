//! A message that could not leave within its call. The outbox has it until its envelope has left, and
//! the rendezvous after that.

use super::{Core, PeerId, Waiter};
use crate::Error;
use crate::inspect::{Kind, Wait};
use crate::memory::buffer::Buffer;
use crate::memory::handles::RegionId;
use crate::protocol::survey::Sighting;
use crate::wire::frame::{Class, Envelope};

/// One of its peer's operations. It must end in `Core::end_outgoing`.
pub struct Outgoing {
    pub peer: PeerId,
    pub envelope: Envelope,
    pub header: Box<[u8]>,
    pub buffer: Buffer,
    pub region: Option<RegionId>,
    pub error: Option<Error>,
    waiter: Waiter,
}

impl Outgoing {
    /// The application's request, if one waits for it.
    pub fn request(&self) -> Option<super::RequestId> {
        match self.waiter {
            Waiter::Request(id) => Some(id),
            _ => None,
        }
    }

    /// `None` unless it is one of the application's sends.
    pub fn sighting(&self, wait: Wait) -> Option<Sighting<'_>> {
        let (kind, tag) = match self.envelope.class() {
            Class::Tagged => (Kind::Send, Some(self.envelope.word)),
            Class::Active => (Kind::ActiveMessage, None),
            Class::Put | Class::Reply => return None,
        };
        Some(Sighting {
            tag,
            channel: self.envelope.channel(),
            buffer: Some(&self.buffer),
            ..Sighting::new(self.request()?, kind, self.peer, wait)
        })
    }

    /// Keeps the first error.
    pub fn note(&mut self, result: crate::Result<()>) {
        if let Err(error) = result {
            self.error.get_or_insert(error);
        }
    }

    /// Leaves in its place one that owns nothing, and is not to be ended.
    pub fn take(&mut self) -> Self {
        Self {
            header: std::mem::take(&mut self.header),
            buffer: self.buffer.take(),
            region: self.region.take(),
            error: self.error.take(),
            ..*self
        }
    }
}

impl Core {
    #[inline]
    pub(in crate::protocol) fn start_outgoing(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        header: &[u8],
        buffer: Buffer,
        waiter: Waiter,
    ) -> Outgoing {
        self.peers[peer].start_operation();
        self.headroom.outgoing += 1;
        Outgoing {
            peer,
            envelope,
            header: match header {
                [] => Box::default(),
                _ => header.into(),
            },
            region: self.regions.acquire(&buffer),
            buffer,
            error: None,
            waiter,
        }
    }

    /// Nothing touches its buffer any more.
    #[inline]
    pub(in crate::protocol) fn end_outgoing(&mut self, message: &mut Outgoing) {
        self.headroom.outgoing -= 1;
        self.release_region(message.region.take());
        self.notify(message.waiter, message.error.take().map_or(Ok(()), Err));
        self.operation_ended(message.peer);
    }
}
