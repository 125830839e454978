//! The loops of the put, get and atomic tests. The server only makes progress, unless it must
//! answer a put or verify; then the sides take turns, and pass the turn with an empty message.

use anyhow::{Result, ensure};
use memlane::{Atomic, AtomicOp, RemoteKey, Request, Worker};

use super::clock::Clock;
use super::plan::Test;
use super::round::Round;
use super::window::Window;

/// A wait for a put polls this often before it shares its core.
const SPINS: u32 = 256;

/// The peer's buffers.
pub struct Keys {
    pub outgoing: RemoteKey,
    pub incoming: RemoteKey,
}

/// The atomic that takes the integer from `number` to `number + 1`.
#[inline]
fn increment(test: Test, size: usize, number: u64) -> Atomic {
    let (op, operand) = match test {
        Test::UcpSwap => (AtomicOp::Swap, number + 1),
        Test::UcpCswap => (AtomicOp::CompareSwap(number), number + 1),
        _ => (AtomicOp::Add, 1),
    };
    if size == 8 {
        Atomic::u64(op, operand)
    } else {
        Atomic::u32(op, operand as u32)
    }
}

impl Round<'_> {
    pub fn access(&mut self, keys: &Keys, clock: &mut Clock) -> Result<()> {
        let (test, size) = (self.plan.test, self.plan.size);
        let (source, target) = (keys.outgoing.address(), keys.incoming.address());
        match test {
            _ if self.plan.verify && test.is_atomic() => {
                self.verified_atomics(&keys.incoming, clock)
            }
            _ if self.plan.verify => self.verified_copies(keys, clock),
            Test::UcpPutLat => self.put_ping_pong(&keys.incoming, clock),
            _ if !self.is_client => Ok(()),
            // SAFETY: a payload outlives its requests.
            Test::UcpPutBw => self.stream(clock, |round, _| unsafe {
                round
                    .worker
                    .post_put(&keys.incoming, target, round.outgoing.buffer(0))
            }),
            // SAFETY: the same, and nothing reads the buffer that the gets share.
            Test::UcpGet => self.stream(clock, |round, _| unsafe {
                round
                    .worker
                    .post_get(&keys.outgoing, source, round.incoming.buffer(0))
            }),
            Test::UcpAdd => self.stream(clock, |round, number| {
                round
                    .worker
                    .post_atomic(&keys.incoming, target, increment(test, size, number))
            }),
            _ => self.stream(clock, |round, number| {
                round.worker.post_fetch_atomic(
                    &keys.incoming,
                    target,
                    increment(test, size, number),
                )
            }),
        }
    }

    #[inline(never)]
    fn stream(
        &mut self,
        clock: &mut Clock,
        mut post: impl FnMut(&mut Self, u64) -> memlane::Result<Request>,
    ) -> Result<()> {
        let mut window = Window::new(self.plan.depth());
        for number in self.numbers.clone() {
            window.make_room(self.worker)?;
            let request = post(self, number)?;
            window.add(request);
            clock.tick();
            // Stores into mapped memory go on succeeding after its owner has died.
            if number % 4096 == 4095 {
                self.worker.progress();
            }
        }
        window.drain(self.worker)?;
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.worker.flush(self.peer)?)
    }

    #[inline(never)]
    fn put_ping_pong(&mut self, key: &RemoteKey, clock: &mut Clock) -> Result<()> {
        let mut window = Window::new(1);
        for number in self.numbers.clone() {
            let mark = (number + 1) as u8;
            if !self.is_client {
                self.await_mark(mark)?;
            }
            window.make_room(self.worker)?;
            self.outgoing.set_last_byte(mark)?;
            // SAFETY: a payload outlives its requests, and the last put from it has completed.
            let put = unsafe {
                self.worker
                    .post_put(key, key.address(), self.outgoing.buffer(0))
            }?;
            window.add(put);
            if self.is_client {
                self.await_mark(mark)?;
            }
            clock.tick();
        }
        window.drain(self.worker)?;
        self.flush()
    }

    /// A store into mapped memory wakes nobody, so this wait never sleeps.
    #[inline]
    fn await_mark(&mut self, mark: u8) -> Result<()> {
        let mut spins = 0;
        while self.incoming.last_byte()? != mark {
            Worker::progress(self.worker);
            if spins < SPINS {
                spins += 1;
            } else {
                self.worker.endpoint_status(self.peer)?;
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    /// A window's worth at a time: the writer fills, the bytes move, and the reader checks.
    fn verified_copies(&mut self, keys: &Keys, clock: &mut Clock) -> Result<()> {
        let (depth, end) = (self.plan.depth(), self.numbers.end);
        for first in self.numbers.clone().step_by(depth) {
            let batch: Vec<u64> = (first..end).take(depth).collect();
            match (self.plan.test, self.is_client) {
                (Test::UcpGet, true) => {
                    self.await_turn()?;
                    self.copy_batch(&keys.outgoing, batch.len(), true)?;
                    self.check_batch(&batch)?;
                    self.pass_turn()?;
                }
                (Test::UcpGet, false) => {
                    self.fill_batch(&batch)?;
                    self.pass_turn()?;
                    self.await_turn()?;
                }
                (test, true) => {
                    self.put_batch(&keys.incoming, &batch)?;
                    self.await_turn()?;
                    if test.is_round_trip() {
                        self.check_batch(&[!first])?;
                    }
                }
                (test, false) => {
                    self.await_turn()?;
                    self.check_batch(&batch)?;
                    if test.is_round_trip() {
                        self.put_batch(&keys.incoming, &[!first])?;
                    } else {
                        self.pass_turn()?;
                    }
                }
            }
            batch.iter().for_each(|_| clock.tick());
        }
        Ok(())
    }

    fn fill_batch(&mut self, batch: &[u64]) -> Result<()> {
        (batch.iter().enumerate()).try_for_each(|(slot, &number)| self.outgoing.fill(slot, number))
    }

    fn check_batch(&mut self, batch: &[u64]) -> Result<()> {
        (batch.iter().enumerate()).try_for_each(|(slot, &number)| self.incoming.check(slot, number))
    }

    fn put_batch(&mut self, key: &RemoteKey, batch: &[u64]) -> Result<()> {
        self.fill_batch(batch)?;
        self.copy_batch(key, batch.len(), false)?;
        self.pass_turn()
    }

    fn copy_batch(&mut self, key: &RemoteKey, slots: usize, is_get: bool) -> Result<()> {
        let mut window = Window::new(slots);
        for slot in 0..slots {
            let address = key.address() + (slot * self.plan.size) as u64;
            // SAFETY: a payload outlives its requests, and each has its own slot.
            let request = unsafe {
                if is_get {
                    self.worker
                        .post_get(key, address, self.incoming.buffer(slot))
                } else {
                    self.worker
                        .post_put(key, address, self.outgoing.buffer(slot))
                }
            }?;
            window.add(request);
        }
        window.drain(self.worker)?;
        self.flush()
    }

    fn verified_atomics(&mut self, key: &RemoteKey, clock: &mut Clock) -> Result<()> {
        let (test, size) = (self.plan.test, self.plan.size);
        let expect = |found: u64, number: u64| {
            let number = if size == 8 {
                number
            } else {
                number as u32 as u64
            };
            ensure!(
                found == number,
                "verification failed: the integer was {found}, not {number}"
            );
            Ok(())
        };
        if !self.is_client {
            self.await_turn()?;
            let found = match *self.incoming.read(0)? {
                [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
                ref bytes => u64::from_ne_bytes(bytes.try_into()?),
            };
            return expect(found, self.numbers.end);
        }
        for number in self.numbers.clone() {
            let atomic = increment(test, size, number);
            if test == Test::UcpAdd {
                let request = self.worker.post_atomic(key, key.address(), atomic)?;
                self.worker.wait(request)?;
            } else {
                let request = self.worker.post_fetch_atomic(key, key.address(), atomic)?;
                expect(self.worker.wait(request)?.value, number)?;
            }
            clock.tick();
        }
        self.flush()?;
        self.pass_turn()
    }
}
