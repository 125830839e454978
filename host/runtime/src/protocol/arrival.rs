//! A message that has been copied off its lane, and the pool that such copies are made from.

use std::ops::Deref;

use super::engine::Engine;
use super::inbound::completion;
use super::peer::{Endpoint, PeerId};
use super::requests::Completion;
use crate::memory::buffer::copy_bytes;
use crate::wire::frame::{BodyKind, Class, Envelope, MessageFrame};

/// It is boxed, because it is moved several times on the way to its handler or receive.
pub struct Arrival(Box<Contents>);

pub struct Contents {
    pub(super) peer: PeerId,
    pub(super) envelope: Envelope,
    pub(super) kind: BodyKind,
    /// The length of the payload, wherever that is.
    pub(super) length: usize,
    header_length: usize,
    /// The header, then the body.
    bytes: Vec<u8>,
}

impl Deref for Arrival {
    type Target = Contents;

    #[inline(always)]
    fn deref(&self) -> &Contents {
        &self.0
    }
}

impl Arrival {
    #[cold]
    fn with_capacity(capacity: usize) -> Self {
        Self(Box::new(Contents {
            peer: PeerId::default(),
            envelope: Envelope::new(Class::Tagged, 0),
            kind: BodyKind::Eager,
            length: 0,
            header_length: 0,
            bytes: Vec::with_capacity(capacity),
        }))
    }

    /// The bytes of its header and body.
    #[inline(always)]
    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    fn footprint(&self) -> usize {
        size_of::<Contents>() + self.bytes.capacity()
    }

    /// For one whose sender no longer waits for it.
    pub(super) fn take_ticket(&mut self) -> Option<u64> {
        self.0.envelope.ticket.take()
    }

    pub(super) fn frame(&self) -> MessageFrame<'_> {
        let (header, body) = self.bytes.split_at(self.header_length);
        MessageFrame {
            envelope: self.envelope,
            kind: self.kind,
            header,
            body,
        }
    }

    #[inline]
    pub fn channel(&self) -> u16 {
        self.envelope.channel
    }

    #[inline]
    pub fn source(&self) -> Endpoint {
        Endpoint(self.peer)
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header_length]
    }

    /// The payload, if it came with the envelope.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        (self.kind == BodyKind::Eager).then(|| &self.bytes[self.header_length..])
    }

    #[inline]
    pub fn completion(&self) -> Completion {
        completion(self.peer, &self.envelope, self.length)
    }
}

/// Consumed arrivals, by the logarithm of their capacity, so that a steady state does not allocate.
#[derive(Default)]
pub struct Spares {
    classes: [Vec<Arrival>; 21],
    bytes: usize,
}

impl Spares {
    const SMALLEST: usize = 32;
    const MAX_BYTES: usize = 2 << 20;

    #[inline(always)]
    pub(super) fn give_back(&mut self, spare: Arrival) {
        let class = self
            .classes
            .get_mut(spare.bytes.capacity().ilog2() as usize);
        if let Some(class) = class.filter(|_| self.bytes + spare.footprint() <= Self::MAX_BYTES) {
            self.bytes += spare.footprint();
            class.push(spare);
        }
    }
}

impl Engine {
    /// `length` is that of the payload, wherever it is.
    #[inline(always)]
    pub(super) fn copy_arrival(
        &mut self,
        peer: PeerId,
        frame: &MessageFrame<'_>,
        length: usize,
    ) -> Arrival {
        let (header, body) = (frame.header, frame.body);
        let size = header.len() + body.len();
        let class = (size.max(Spares::SMALLEST) - 1).ilog2() + 1;
        let mut arrival = match self
            .spares
            .classes
            .get_mut(class as usize)
            .and_then(Vec::pop)
        {
            Some(spare) => {
                self.spares.bytes -= spare.footprint();
                spare
            }
            None => self.new_arrival(1 << class),
        };
        let contents = &mut *arrival.0;
        (contents.peer, contents.envelope, contents.kind) = (peer, frame.envelope, frame.kind);
        (contents.length, contents.header_length) = (length, header.len());
        // SAFETY: every vector of the class has room for the header and the body.
        unsafe {
            let bytes = contents.bytes.as_mut_ptr();
            copy_bytes(header.as_ptr(), bytes, header.len());
            copy_bytes(body.as_ptr(), bytes.add(header.len()), body.len());
            contents.bytes.set_len(size);
        }
        arrival
    }

    #[cold]
    fn new_arrival(&mut self, capacity: usize) -> Arrival {
        self.arrivals_grew(capacity);
        Arrival::with_capacity(capacity)
    }
}
