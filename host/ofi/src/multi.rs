//! Multi-receive buffers. A message gets its part of the buffer as soon as its length is known, so
//! the next need not wait for its payload. Each sender's messages are reported in order.

use std::collections::{BTreeMap, HashMap};

use memlane::{Buffer, Completion, Endpoint as Peer, Error};

use crate::deferred::Receive;
use crate::domain::Resources;
use crate::endpoint::{Channel, Endpoint};
use crate::operation::{Operation, Parts, Then};
use crate::receive::ANY_UNTAGGED;
use crate::sys::*;

/// A message's sender and serial number.
pub type Key = (Option<Peer>, u64);

#[derive(Default)]
pub struct MultiReceives {
    /// A buffer takes no more messages when it has less room than this, or none.
    pub minimum: usize,
    unreported: BTreeMap<Key, Message>,
    /// How many of those each buffer has, by its serial number.
    counts: HashMap<u64, usize>,
}

struct Message {
    operation: Operation,
    buffer: u64,
    result: Option<memlane::Result<Completion>>,
}

impl Endpoint {
    fn untagged_line(&mut self) -> &mut BTreeMap<u64, Receive> {
        &mut self.deferred.receives[Channel::Untagged as usize]
    }

    /// Receives the next untagged message into the buffer with this number. False if there is none.
    #[inline]
    pub fn take_into_multi(&mut self, resources: &mut Resources, buffer: u64) -> bool {
        let Ok(Some(found)) = self.worker.probe(ANY_UNTAGGED) else {
            return false;
        };
        self.receive_into_multi(resources, buffer, &found)
    }

    #[inline(never)]
    fn receive_into_multi(
        &mut self,
        resources: &mut Resources,
        buffer: u64,
        found: &Completion,
    ) -> bool {
        let minimum = self.multi.minimum.max(1);
        let Some(Receive {
            operation: free, ..
        }) = self.untagged_line().get_mut(&buffer)
        else {
            return false;
        };
        let (address, length) = (free.address, free.length.min(found.length));
        let operation = Operation {
            address,
            length,
            ..Operation::new(free.context, free.flags)
        };
        (free.address, free.length) = (address + length, free.length - length);
        let is_full = free.length < minimum;
        // SAFETY: the application keeps the buffer until it hears of its release.
        let request = unsafe {
            self.worker
                .post_receive(ANY_UNTAGGED, Buffer::new(address as *const u8, length))
        };
        if is_full || request.is_err() {
            self.untagged_line().remove(&buffer);
        }
        let earlier = (found.source, 0)..(found.source, u64::MAX);
        if let (Ok(request), None) = (&request, self.multi.unreported.range(earlier).next())
            && let Some(result) = self.worker.test(*request)
        {
            self.report_in_multi(resources, buffer, operation, result);
            return true;
        }
        let key = (found.source, self.deferred.next_serial());
        *self.multi.counts.entry(buffer).or_default() += 1;
        self.multi.unreported.insert(
            key,
            Message {
                operation,
                buffer,
                result: None,
            },
        );
        let parts = Parts {
            left: 1,
            then: Then::ReportInMulti(key),
            ..Parts::default()
        };
        let index = self.begin(Operation::new(0, 0), parts);
        self.follow_part(resources, (index, 0), request);
        true
    }

    pub fn ended_in_multi(
        &mut self,
        resources: &mut Resources,
        key: Key,
        result: memlane::Result<Completion>,
    ) {
        (self.multi.unreported.entry(key)).and_modify(|message| message.result = Some(result));
        while let Some((
            &first,
            Message {
                result: Some(_), ..
            },
        )) = self
            .multi
            .unreported
            .range((key.0, 0)..(key.0, u64::MAX))
            .next()
            && let Some(Message {
                operation,
                buffer,
                result: Some(result),
            }) = self.multi.unreported.remove(&first)
        {
            if let Some(count @ 2..) = self.multi.counts.remove(&buffer) {
                self.multi.counts.insert(buffer, count - 1);
            }
            self.report_in_multi(resources, buffer, operation, result);
        }
    }

    /// Ends a buffer that has left the line early. If it holds messages still, the last releases it.
    pub fn cancel_multi(
        &mut self,
        resources: &mut Resources,
        buffer: u64,
        operation: Operation,
        cause: Error,
    ) {
        if !self.multi.counts.contains_key(&buffer) {
            self.report_in_multi(resources, buffer, operation, Err(cause));
        }
    }

    fn report_in_multi(
        &mut self,
        resources: &mut Resources,
        buffer: u64,
        mut operation: Operation,
        result: memlane::Result<Completion>,
    ) {
        if !self.untagged_line().contains_key(&buffer) && !self.multi.counts.contains_key(&buffer) {
            // The application must hear of the release, even if it wants no other completions.
            operation.flags |= FI_MULTI_RECV | FI_COMPLETION;
        }
        self.report(resources, &operation, result);
    }
}
