//! Operations in flight, and how the runtime's completions become libfabric's.
//!
//! Each request goes to its worker's completion queue under its operation's index. An operation is
//! reported once, after the last of its requests.

use memlane::{Completion, Endpoint as Peer, Error, ErrorKind, Request};

use crate::cancel::Place;
use crate::domain::Resources;
use crate::endpoint::{COUNTED, Endpoint, Side};
use crate::entries::{Entry, Failure};
use crate::error::Code;
use crate::sys::*;
use crate::update::Update;

pub struct Operation {
    pub context: usize,
    /// What its entry says, and `FI_COMPLETION` if a success gets one.
    pub flags: u64,
    /// The buffer of a receive.
    pub address: usize,
    pub length: usize,
    /// What `fi_cancel` withdraws.
    pub request: Request,
    /// Absent if one request is all there is to it, which so needs no allocation.
    pub parts: Option<Box<Parts>>,
}

#[derive(Default)]
pub struct Parts {
    /// Its requests and flushes that have not ended.
    pub left: usize,
    pub error: Option<Error>,
    /// Keeps an injected payload.
    pub _bytes: Vec<u8>,
    /// A close and an exit wait for it.
    pub is_injected: bool,
    pub then: Then,
}

/// What follows the last part.
#[derive(Default)]
pub enum Then {
    #[default]
    Report,
    /// Report a message in a multi-receive buffer, after its sender's earlier ones.
    ReportInMulti(crate::multi::Key),
    /// Tell the peer of a write's length and data.
    Notify(Peer, usize, u64),
    /// Copy an atomic's old values to the application's memory.
    Store(Box<Update>),
    /// It is a flush, and these writes have waited for it.
    Confirm(Vec<usize>),
}

impl Operation {
    #[inline]
    pub fn new(context: usize, flags: u64) -> Self {
        Self {
            context,
            flags,
            address: 0,
            length: 0,
            request: Request::done(),
            parts: None,
        }
    }

    /// The entry of a success.
    #[inline]
    pub fn entry(&self, done: &Completion) -> fi_cq_tagged_entry {
        let has_data = if done.immediate.is_some() {
            FI_REMOTE_CQ_DATA
        } else {
            0
        };
        fi_cq_tagged_entry {
            op_context: self.context,
            flags: self.flags & !FI_COMPLETION | has_data,
            len: done.length,
            buf: self.address,
            data: done.immediate.unwrap_or(0),
            tag: done.tag,
        }
    }
}

impl Endpoint {
    #[inline]
    pub fn side(&self, flags: u64) -> &Side {
        if flags & (FI_RECV | FI_REMOTE_WRITE) != 0 {
            &self.rx
        } else {
            &self.tx
        }
    }

    /// Reports `operation` when its one request ends.
    #[inline]
    pub fn follow(&mut self, resources: &mut Resources, request: Request, operation: Operation) {
        let context = operation.context;
        let index = self.operations.insert(Operation {
            request,
            ..operation
        });
        self.contexts.record(context, Place::Posted(index));
        self.follow_part(resources, (index, 0), Ok(request));
    }

    /// Adds an operation that has `parts.left` parts to come, and returns its index.
    pub fn begin(&mut self, operation: Operation, parts: Parts) -> usize {
        if parts.is_injected {
            self.injections.add(operation.flags);
        }
        self.operations.insert(Operation {
            parts: Some(Box::new(parts)),
            ..operation
        })
    }

    /// Follows part `number` of an operation. If it could not start, it ends now.
    pub fn follow_part(
        &mut self,
        resources: &mut Resources,
        (index, number): (usize, usize),
        request: memlane::Result<Request>,
    ) {
        let key = (number as u64) << 32 | index as u64;
        let result = match request {
            Ok(request) => match self.worker.queue_completion(request, key) {
                Ok(()) => return,
                // Short of memory, the queue refuses a request that has completed within its call.
                Err(error) => self.worker.test(request).unwrap_or(Err(error)),
            },
            Err(error) => Err(error),
        };
        self.ended(resources, key, result);
    }

    /// Lets the worker work, and leaves its completions with it. Returns how many things happened.
    #[inline]
    pub fn poll(&mut self, resources: &mut Resources) -> usize {
        if !self.writes.unconfirmed.is_empty() {
            self.confirm_writes(resources);
        }
        let mut count = self.worker.progress();
        if self.writes.has_notices() {
            count += self.report_notices(resources);
        }
        if self.deferred.is_due {
            return count + self.serve_deferred(resources);
        }
        count
    }

    /// Reports what is in the worker's queue, and returns how much that was.
    pub fn report_queued(&mut self, resources: &mut Resources) -> usize {
        let mut count = 0;
        while let Some((key, result)) = self.worker.next_completion() {
            self.ended(resources, key, result);
            count += 1;
        }
        count
    }

    #[inline(never)]
    pub fn ended(
        &mut self,
        resources: &mut Resources,
        key: u64,
        result: memlane::Result<Completion>,
    ) {
        let (index, number) = (key as u32 as usize, (key >> 32) as usize);
        if let Some(parts) = &mut self.operations[index].parts {
            if let (Ok(done), Then::Store(update)) = (&result, &mut parts.then)
                && !update.has_applied(number, done.value)
            {
                let again = update.post(&mut self.worker, number);
                return self.follow_part(resources, (index, number), again);
            }
            parts.error = parts.error.take().or(result.clone().err());
            parts.left -= 1;
            if parts.left > 0 {
                return;
            }
        }
        let mut operation = self.operations.remove(index);
        let Some(mut parts) = operation.parts.take() else {
            return self.report(resources, &operation, result);
        };
        if parts.is_injected {
            self.injections.remove(operation.flags);
            resources.background.put_off();
        }
        let result = parts.error.take().map_or(result, Err);
        match (std::mem::take(&mut parts.then), &result) {
            (Then::ReportInMulti(key), _) => return self.ended_in_multi(resources, key, result),
            (Then::Confirm(writes), _) => {
                let ended = |write| self.ended(resources, write as u64, result.clone());
                return writes.into_iter().for_each(ended);
            }
            (Then::Notify(peer, length, data), Ok(_)) => {
                let request = self.notify(peer, length, data);
                let index = self.begin(operation, Parts { left: 1, ..*parts });
                return self.follow_part(resources, (index, 0), request);
            }
            (Then::Store(update), _) => {
                return self.end_update(resources, &operation, *update, result);
            }
            _ => {}
        }
        self.report(resources, &operation, result);
    }

    pub fn report(
        &mut self,
        resources: &mut Resources,
        operation: &Operation,
        result: memlane::Result<Completion>,
    ) {
        self.count(resources, operation.flags, result.is_ok());
        let error = match result {
            Ok(_) if operation.flags & FI_COMPLETION == 0 => return,
            Ok(done) => return self.write_entry(resources, operation.entry(&done), None),
            Err(error) => error,
        };
        let mut entry = operation.entry(error.completion().unwrap_or(&Completion::default()));
        let is_truncated = error.kind() == ErrorKind::Truncated;
        let overflow = if is_truncated {
            entry.len.saturating_sub(operation.length)
        } else {
            0
        };
        entry.len = if is_truncated {
            entry.len - overflow
        } else {
            0
        };

        let failure = Failure {
            code: Code::from(error.clone()),
            overflow,
            cause: Some(error),
        };
        self.write_entry(resources, entry, Some(failure));
    }

    #[inline]
    pub fn write_entry(
        &self,
        resources: &mut Resources,
        entry: fi_cq_tagged_entry,
        failure: Option<Failure>,
    ) {
        if let Some(queue) = self.side(entry.flags).queue {
            resources.queues[queue]
                .entries
                .push_back(Entry { entry, failure });
        }
    }

    /// The counter of the operations that have these flags.
    #[inline]
    pub fn counter(&self, flags: u64) -> Option<usize> {
        let mut bound = COUNTED.iter().zip(self.counters);
        bound.find(|&(way, _)| flags & way != 0)?.1
    }

    pub fn count(&self, resources: &mut Resources, flags: u64, is_success: bool) {
        if let Some(counter) = self.counter(flags) {
            resources.counters[counter].add(is_success, 1);
        }
    }
}
