//! `fi_cancel`. It names an operation by its context, so it needs an index of them. That is made
//! by a cancel, and dropped once it has grown stale, so that other programs pay nothing for it.

use std::collections::{HashMap, VecDeque};

use memlane::{Error, ErrorKind};

use crate::deferred::CHANNELS;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint};
use crate::name::Digest;

/// Where an operation was when it was recorded. It may have ended or moved on since.
#[derive(Clone, Copy)]
pub enum Place {
    Posted(usize),
    Send(Digest, u64),
    Receive(Channel, u64),
}

#[derive(Default)]
pub struct Contexts {
    places: HashMap<usize, VecDeque<Place>>,
    /// How many more operations are recorded before the index is dropped. Zero if there is none.
    room: usize,
}

impl Contexts {
    #[inline]
    pub fn record(&mut self, context: usize, place: Place) {
        if self.room > 0 {
            self.add(context, place);
        }
    }

    #[cold]
    fn add(&mut self, context: usize, place: Place) {
        self.places.entry(context).or_default().push_back(place);
        self.room -= 1;
        if self.room == 0 {
            self.places = HashMap::new();
        }
    }

    fn take(&mut self, context: usize) -> Option<Place> {
        self.places.get_mut(&context)?.pop_front()
    }
}

impl Endpoint {
    fn index_contexts(&mut self) {
        let Self {
            contexts,
            operations,
            deferred,
            ..
        } = self;
        let waiting =
            deferred.sends.len() + deferred.receives[0].len() + deferred.receives[1].len();
        // As many more must follow as were walked, which pays for the next walk.
        contexts.room = 2 * (operations.capacity() + waiting) + 64;
        for (index, operation) in &*operations {
            if !operation.request.is_immediate() {
                contexts.record(operation.context, Place::Posted(index));
            }
        }
        for (&(digest, serial), send) in &deferred.sends {
            contexts.record(operations[send.index].context, Place::Send(digest, serial));
        }
        for (channel, line) in CHANNELS.into_iter().zip(&deferred.receives) {
            for (&serial, receive) in line {
                contexts.record(receive.operation.context, Place::Receive(channel, serial));
            }
        }
    }

    /// Withdraws one receive that has not matched, or one send that has not left.
    pub fn cancel(&mut self, resources: &mut Resources, context: usize) {
        self.queue_newest(resources);
        if self.contexts.room == 0 {
            self.index_contexts();
        }
        // What cannot be withdrawn now never can, so each place is tried once.
        while let Some(place) = self.contexts.take(context)
            && !self.withdraw(resources, context, place)
        {}
    }

    fn withdraw(&mut self, resources: &mut Resources, context: usize, place: Place) -> bool {
        let cause = || Error::new(ErrorKind::Cancelled, "the operation was cancelled");
        match place {
            Place::Posted(index) => (self.operations.get(index))
                .filter(|operation| operation.context == context)
                .is_some_and(|operation| self.worker.cancel(operation.request).unwrap_or(false)),
            Place::Send(digest, serial) => {
                let Some(send) = self.deferred.take_send((digest, serial)) else {
                    return false;
                };
                self.ended(resources, send.index as u64, Err(cause()));
                true
            }
            Place::Receive(channel, serial) => {
                let Some(receive) = self.deferred.receives[channel as usize].remove(&serial) else {
                    return false;
                };
                match receive.buffer {
                    Some(_) => self.report(resources, &receive.operation, Err(cause())),
                    None => self.cancel_multi(resources, serial, receive.operation, cause()),
                }
                true
            }
        }
    }
}
