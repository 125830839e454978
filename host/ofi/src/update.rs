//! Carrying out an atomic call. Each item is a fetching atomic of the runtime, so that a completion
//! means that it was applied, and they reach a peer in the order of the calls.
//!
//! The runtime has no minimum, maximum or logical operations, and Open MPI uses them without
//! asking. They are compare-and-swap loops, and later atomics to that peer wait for them.

use std::collections::VecDeque;

use libc::iovec;
use memlane::{Atomic, AtomicOp, Completion, Endpoint as Peer, RemoteKey, Request, Worker};

use crate::domain::Resources;
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Parts, Then};
use crate::sys::*;

pub struct Update {
    pub key: RemoteKey,
    pub address: u64,
    pub op: i32,
    /// Of an item: 4 or 8.
    pub width: usize,
    pub is_signed: bool,
    /// Empty for a read.
    pub operands: Vec<u8>,
    pub expected: Vec<u8>,
    /// What each item was last seen to hold. A loop's first guess is zero.
    pub old: Vec<u8>,
    pub results: Vec<iovec>,
}

// SAFETY: the results are the application's memory, which belongs to no thread.
unsafe impl Send for Update {}

impl Update {
    /// Item `number` of `bytes`, or zero if the call has no such array.
    fn load(&self, bytes: &[u8], number: usize) -> u64 {
        match bytes.get(number * self.width..).unwrap_or_default() {
            item if self.width == 4 => item
                .first_chunk()
                .map_or(0, |&item| u32::from_ne_bytes(item).into()),
            item => item
                .first_chunk()
                .map_or(0, |&item| u64::from_ne_bytes(item)),
        }
    }

    fn is_loop(&self) -> bool {
        [FI_MIN, FI_MAX, FI_LOR, FI_LAND, FI_LXOR].contains(&self.op)
    }

    /// What a loop makes of an old value.
    fn computed(&self, old: u64, number: usize) -> u64 {
        let operand = self.load(&self.operands, number);
        // With their sign bits flipped, signed integers compare like unsigned ones.
        let sign = u64::from(self.is_signed) << (self.width * 8 - 1);
        match self.op {
            FI_MIN => (old ^ sign).min(operand ^ sign) ^ sign,
            FI_MAX => (old ^ sign).max(operand ^ sign) ^ sign,
            FI_LOR => (old != 0 || operand != 0).into(),
            FI_LAND => (old != 0 && operand != 0).into(),
            _ => ((old != 0) != (operand != 0)).into(),
        }
    }

    pub fn post(&self, worker: &mut Worker, number: usize) -> memlane::Result<Request> {
        let operand = self.load(&self.operands, number);
        let (op, operand) = match self.op {
            FI_SUM => (AtomicOp::Add, operand),
            FI_BAND => (AtomicOp::And, operand),
            // The runtime takes an `Or` of zero for a read, which the region may not allow.
            FI_BOR if operand == 0 => (AtomicOp::Xor, 0),
            FI_BOR | FI_ATOMIC_READ => (AtomicOp::Or, operand),
            FI_BXOR => (AtomicOp::Xor, operand),
            FI_ATOMIC_WRITE => (AtomicOp::Swap, operand),
            FI_CSWAP => (
                AtomicOp::CompareSwap(self.load(&self.expected, number)),
                operand,
            ),
            _ => {
                let guess = self.load(&self.old, number);
                (AtomicOp::CompareSwap(guess), self.computed(guess, number))
            }
        };
        let atomic = match self.width {
            4 => Atomic::u32(op, operand as u32),
            _ => Atomic::u64(op, operand),
        };
        let address = self.address.saturating_add((number * self.width) as u64);
        worker.post_fetch_atomic(&self.key, address, atomic)
    }

    /// Takes the old value that came back for an item. False if the item must be posted again.
    pub fn has_applied(&mut self, number: usize, old: u64) -> bool {
        let guess = self.load(&self.old, number);
        match &mut self.old[number * self.width..][..self.width] {
            item if self.width == 4 => item.copy_from_slice(&(old as u32).to_ne_bytes()),
            item => item.copy_from_slice(&old.to_ne_bytes()),
        }
        !self.is_loop() || old == guess || self.computed(old, number) == old
    }
}

impl Endpoint {
    /// Posts the items of the operation `index`, unless it has to wait.
    pub fn start_update(&mut self, resources: &mut Resources, index: usize) {
        let Some(Parts {
            left,
            then: Then::Store(update),
            ..
        }) = self.operations[index].parts.as_deref()
        else {
            return;
        };
        let peer = update.key.endpoint();
        if let Some(held) = self.held_updates.get_mut(&peer) {
            return held.push_back(index);
        }
        if update.is_loop() {
            self.held_updates.insert(peer, VecDeque::new());
        }
        let requests: Vec<_> = (0..*left)
            .map(|number| update.post(&mut self.worker, number))
            .collect();
        for (number, request) in requests.into_iter().enumerate() {
            self.follow_part(resources, (index, number), request);
        }
    }

    pub fn end_update(
        &mut self,
        resources: &mut Resources,
        operation: &Operation,
        update: Update,
        result: memlane::Result<Completion>,
    ) {
        let mut next = update.old.as_ptr();
        let result = result.and_then(|_| {
            for piece in &update.results {
                // SAFETY: the pieces are valid until the report, and together as long as `old`.
                unsafe {
                    self.copy(next, piece.iov_base.cast(), piece.iov_len)?;
                    next = next.add(piece.iov_len);
                }
            }
            Ok(Completion::default())
        });
        self.report(resources, operation, result);
        if update.is_loop() {
            self.start_held(resources, update.key.endpoint());
        }
    }

    /// Starts the atomics that have waited for a loop, up to the next loop that stays under way.
    /// One that fails at once finds none waiting, so this does not recurse.
    fn start_held(&mut self, resources: &mut Resources, peer: Peer) {
        let mut held = self.held_updates.remove(&peer).unwrap_or_default();
        while let Some(index) = held.pop_front() {
            self.start_update(resources, index);
            if let Some(behind) = self.held_updates.get_mut(&peer) {
                *behind = held;
                return;
            }
        }
    }
}
