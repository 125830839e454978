//! The random things that a scenario's workers do.

use memlane::{Atomic, AtomicOp, Buffer, Endpoint, Filter, RemoteKey, SendOptions, Signal};

use super::ledger::{Area, Kind, Memory, READABLE};
use super::scenario::{ACTIVE, NODES, Scenario};
use crate::harness::pattern;

const ADD_ONE: Atomic = Atomic::u64(AtomicOp::Add, 1);

impl Scenario {
    /// Lengths on both sides of each limit: a frame, a transfer, and two stripes.
    fn length(&mut self) -> usize {
        let longest = self.dice.pick(&[
            1, 40, 40, 900, 900, 2200, 2200, 9000, 9000, 40_000, READABLE,
        ]);
        self.dice.below(longest)
    }

    fn buffer(&mut self, memory: &mut Memory) -> Buffer {
        memory.buffer(self.dice.one_in(4).then(|| self.dice.below(3000)))
    }

    /// `None` if no lane is left, or the last one is still closing.
    fn endpoint(&mut self, node: usize, to: usize) -> Option<Endpoint> {
        let address = self.workers[to].address().clone();
        let endpoint = self.workers[node].connect(&address).ok()?;
        self.endpoints.insert((node, endpoint));
        Some(endpoint)
    }

    pub fn act(&mut self) {
        let node = self.dice.below(NODES);
        let to = (node + self.dice.pick(&[0, 1, 1, 1, 2, 2])) % NODES;
        let Some(endpoint) = self.endpoint(node, to) else {
            return;
        };
        match self.dice.below(40) {
            0..12 => self.send(node, to, endpoint),
            12..20 => self.receive(node, endpoint),
            20..22 => _ = self.claim(node),
            22..33 => self.one_sided(node, to, endpoint),
            33..35 => self.flush(node, endpoint),
            35 => _ = self.workers[node].fence(endpoint),
            36..38 if self.mix.cancels => self.cancel(),
            38 if self.mix.deregisters => {
                let area = self.dice.below(self.ledger.areas.len());
                self.deregister(area);
                self.register(node);
            }
            39 if self.mix.closes => {
                let force = self.dice.one_in(2);
                self.has_closed[node][to] |= force;
                self.close(node, endpoint, force);
                // There is a new endpoint at once, even if a lane still works for the old one.
                if force && let Some(next) = self.endpoint(node, to) {
                    assert_ne!(next, endpoint);
                }
            }
            _ => {}
        }
    }

    fn send(&mut self, node: usize, to: usize, endpoint: Endpoint) {
        let (number, length, class) = (self.next(), self.length(), self.dice.below(4) as u64);
        let mut areas = self.ledger.areas.iter().rev();
        let area = areas.find(|area| area.node == node && !area.is_closing);
        let area = area
            .filter(|_| self.dice.one_in(5))
            .map(|area| area.memory.range().start);
        let source = area.map(|_| self.dice.below(READABLE - length));
        let mut memory = Memory::new(&pattern(
            number as u64,
            if area.is_some() { 0 } else { length },
        ));
        let buffer = match area.zip(source) {
            Some((start, offset)) => Buffer::new((start + 8 + offset) as *const u8, length),
            None => self.buffer(&mut memory),
        };
        let options = SendOptions::new();
        let options = self.dice.pick(&[
            options,
            options,
            options.synchronous(),
            options.immediate(1),
            options.confirm(),
        ]);
        let worker = &mut self.workers[node];
        let request = match class {
            ACTIVE => unsafe { worker.post_active(endpoint, 0, &number.to_ne_bytes(), buffer) },
            _ => unsafe {
                worker.post_send(endpoint, (number as u64) << 8 | class, buffer, options)
            },
        };
        self.record(
            node,
            Some(endpoint),
            Kind::Send {
                to,
                class,
                length,
                source,
            },
            memory,
            request,
        );
    }

    fn receive(&mut self, node: usize, endpoint: Endpoint) {
        let class = Filter::tag(self.dice.below(3) as u64).mask(0xff);
        let filter = self.dice.pick(&[
            class,
            class.source(endpoint),
            Filter::ANY,
            Filter::ANY.source(endpoint),
        ]);
        let mut memory = Memory::blank(self.length().max(self.length()));
        let buffer = self.buffer(&mut memory);
        let request = unsafe { self.workers[node].post_receive(filter, buffer) };
        self.record(node, None, Kind::Receive { of: None }, memory, request);
    }

    /// False if there was no message.
    pub fn claim(&mut self, node: usize) -> bool {
        let claimed = self.workers[node].claim(Filter::ANY).unwrap();
        claimed
            .map(|(message, seen)| self.take(node, message, seen.tag as usize >> 8, seen.length))
            .is_some()
    }

    /// Receives or releases a message that is claimed or held.
    pub fn take(&mut self, node: usize, message: memlane::Message, send: usize, length: usize) {
        if !self.ledger.is_garbled {
            // It ranks after the receives so far, which are numbered like all operations.
            self.ledger.witness(send, node, self.next());
        }
        if self.dice.one_in(5) {
            return self.workers[node].release_message(message).unwrap();
        }
        let mut memory = Memory::blank(length.min(READABLE));
        let buffer = self.buffer(&mut memory);
        let request = unsafe { self.workers[node].post_receive_message(message, buffer) };
        self.record(
            node,
            None,
            Kind::Receive { of: Some(send) },
            memory,
            request,
        );
    }

    fn one_sided(&mut self, node: usize, to: usize, endpoint: Endpoint) {
        let owned = self
            .ledger
            .areas
            .iter()
            .enumerate()
            .filter(|(_, area)| area.node == to);
        let owned: Vec<usize> = owned.map(|(index, _)| index).collect();
        let area = self.dice.pick(&owned[owned.len().saturating_sub(2)..]);
        let Area {
            handle,
            key,
            memory,
            ..
        } = &self.ledger.areas[area];
        let start = memory.range().start as u64;
        let key = match self.dice.one_in(4) {
            true => Ok(RemoteKey::from_handle(endpoint, handle.to_raw())),
            false => self.workers[node].unpack_key(endpoint, key),
        };
        let (Ok(key), number, length) = (key, self.next(), self.length()) else {
            return;
        };
        let (mut memory, choice) = (Memory::blank(0), self.dice.below(6));
        let (kind, request) = if choice < 2 {
            let (worker, fetches) = (&mut self.workers[node], choice == 0);
            self.ledger.areas[area].additions += 1;
            let request = match fetches {
                true => worker.post_fetch_atomic(&key, start, ADD_ONE),
                false => worker.post_atomic(&key, start, ADD_ONE),
            };
            (Kind::Add { area, fetches }, request)
        } else if choice < 5
            && let Some(offset) = self.ledger.areas[area].room(length)
        {
            self.ledger.areas[area].puts.push(number);
            memory = Memory::new(&pattern(number as u64, length));
            let (buffer, address, signals) =
                (self.buffer(&mut memory), start + offset as u64, choice == 2);
            let signal = Signal {
                key: &key,
                address: address - 8,
                atomic: ADD_ONE,
            };
            let request = match signals {
                true => unsafe {
                    self.workers[node].post_put_signal(&key, address, buffer, signal)
                },
                false => unsafe { self.workers[node].post_put(&key, address, buffer) },
            };
            (
                Kind::Put {
                    area,
                    offset,
                    length,
                    signals,
                },
                request,
            )
        } else {
            memory = Memory::blank(length);
            let (buffer, offset) = (self.buffer(&mut memory), self.dice.below(READABLE - length));
            let request =
                unsafe { self.workers[node].post_get(&key, start + 8 + offset as u64, buffer) };
            (Kind::Get { offset }, request)
        };
        self.unflushed
            .entry((node, endpoint))
            .or_default()
            .push(number);
        self.record(node, Some(endpoint), kind, memory, request);
    }

    pub fn flush(&mut self, node: usize, endpoint: Endpoint) {
        let of = self.unflushed.remove(&(node, endpoint)).unwrap_or_default();
        let request = self.workers[node].post_flush(endpoint);
        self.record(
            node,
            Some(endpoint),
            Kind::Flush { of },
            Memory::blank(0),
            request,
        );
    }

    fn cancel(&mut self) {
        if !self.pending.is_empty() {
            let back = self.dice.pick(&[2, 100]).min(self.pending.len());
            let number = self.pending[self.pending.len() - 1 - self.dice.below(back)];
            self.try_cancel(number);
        }
    }

    pub fn try_cancel(&mut self, number: usize) {
        let operation = &mut self.ledger.operations[number];
        // A result that is on its way to a callback or the queue has freed its request.
        let cancelled = self.workers[operation.node].cancel(operation.request.unwrap());
        operation.is_cancelled |= cancelled.unwrap_or(false);
    }

    pub fn register(&mut self, node: usize) {
        let (memory, worker) = (Area::contents(), &mut self.workers[node]);
        let handle =
            unsafe { worker.register(memory.range().start as *mut u8, memory.bytes().len()) }
                .unwrap();
        self.ledger.areas.push(Area {
            node,
            memory,
            handle,
            key: worker.pack_key(handle).unwrap(),
            used: 8 + READABLE,
            is_closing: false,
            is_gone: false,
            puts: Vec::new(),
            additions: 0,
            fetched: Default::default(),
        });
    }

    pub fn deregister(&mut self, area: usize) {
        let Area {
            node,
            handle,
            is_closing,
            ..
        } = &mut self.ledger.areas[area];
        if !std::mem::replace(is_closing, true) {
            let (node, request) = (*node, self.workers[*node].deregister(*handle));
            self.record(
                node,
                None,
                Kind::Deregister { area },
                Memory::blank(0),
                request,
            );
        }
    }

    pub fn close(&mut self, node: usize, endpoint: Endpoint, force: bool) {
        let worker = &mut self.workers[node];
        // It may be closed already.
        if let Ok(request) = if force {
            worker.force_close(endpoint)
        } else {
            worker.close(endpoint)
        } {
            self.record(
                node,
                Some(endpoint),
                Kind::Close,
                Memory::blank(0),
                Ok(request),
            );
        }
    }
}
