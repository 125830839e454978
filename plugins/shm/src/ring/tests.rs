//! The ring on a model in which every cell is two atomic words. Payload is hostile: it is the
//! header that the consumer will expect in that cell one lap later.

#[cfg(not(loom))]
use std::sync::atomic::AtomicU64;

#[cfg(loom)]
use loom::sync::atomic::AtomicU64;

use super::*;

struct Model<const N: usize> {
    first: [AtomicU64; N],
    second: [AtomicU64; N],
    consumed: AtomicU64,
}

impl<const N: usize> Cells for Model<N> {
    const COUNT: usize = N;

    fn load(&self, cell: usize, order: Ordering) -> u64 {
        self.first[cell].load(order)
    }
    fn store(&self, cell: usize, word: u64, order: Ordering) {
        self.first[cell].store(word, order)
    }
    fn load_consumed(&self, order: Ordering) -> u64 {
        self.consumed.load(order)
    }
    fn store_consumed(&self, cells: u64, order: Ordering) {
        self.consumed.store(cells, order)
    }
}

impl<const N: usize> Model<N> {
    fn new() -> Self {
        let words = || std::array::from_fn(|_| AtomicU64::new(0));
        Self {
            first: words(),
            second: words(),
            consumed: AtomicU64::new(0),
        }
    }

    fn send(&self, producer: &mut Producer, serial: u64, length: usize) -> bool {
        let at_once = producer.reserve_at_once::<Self>(length);
        let Some(cell) = at_once.or_else(|| producer.reserve(self, length)) else {
            return false;
        };
        self.second[cell].store(serial, Relaxed);
        for inner in 1..cells_for(length) {
            self.first[(cell + inner) % N].store(
                header(producer.position() + (inner + N) as u64, 7, 0),
                Relaxed,
            );
        }
        producer.commit(self, 1, length);
        match serial % 7 {
            3 => producer.take_for(self, length),
            5 => producer.take_next(self),
            6 => producer.take_for_burst(self, length),
            _ => {}
        }
        true
    }

    fn receive(&self, consumer: &mut Consumer) -> Option<(u64, usize)> {
        let read = |record: Record| {
            assert_eq!(record.kind, 1, "payload was taken for a header");
            (self.second[record.cell].load(Relaxed), record.length)
        };
        let mut received = None;
        if consumer.take_run(self, 1, 1, |record| received = Some(read(record))) == 0 {
            received = consumer.peek(self).unwrap().map(|record| {
                consumer.advance(record);
                read(record)
            });
        }
        if consumer.should_publish::<Self>() {
            consumer.publish(self);
        }
        received
    }
}

#[cfg(not(loom))]
proptest::proptest! {
    #[test]
    fn records_arrive_once_and_in_order(steps in proptest::collection::vec(proptest::option::of(0..=Model::<32>::MAX_PAYLOAD), 0..600)) {
        let (ring, mut producer, mut consumer) = (Model::<32>::new(), Producer::default(), Consumer::default());
        let mut in_flight = std::collections::VecDeque::new();
        for (serial, step) in (0..).zip(steps) {
            match step {
                Some(length) if ring.send(&mut producer, serial, length) => in_flight.push_back((serial, length)),
                Some(_) => assert!(!in_flight.is_empty(), "an empty ring refused a record"),
                None => assert_eq!(ring.receive(&mut consumer), in_flight.pop_front()),
            }
        }
    }
}

#[cfg(not(loom))]
#[test]
fn a_record_that_is_too_long_is_refused() {
    let ring = Model::<8>::new();
    ring.store(0, header(0, 1, 8 * CELL), Release);
    assert!(Consumer::default().peek(&ring).is_err());
    assert_eq!(Consumer::default().take_run(&ring, 1, 1, drop), 0);
}

#[cfg(loom)]
#[test]
fn loom_records_survive_wrapping_and_reuse() {
    // Two-cell records leave payload behind, the fifth wraps, and the rest reuse cells.
    const LENGTHS: [usize; 7] = [100, 100, 100, 8, 100, 8, 8];
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(|| {
        let ring = loom::sync::Arc::new(Model::<8>::new());
        let theirs = ring.clone();
        let sender = loom::thread::spawn(move || {
            let mut producer = Producer::default();
            for (serial, length) in (1..).zip(LENGTHS) {
                while !theirs.send(&mut producer, serial, length) {
                    loom::thread::yield_now();
                }
            }
        });
        let mut consumer = Consumer::default();
        for expected in (1..).zip(LENGTHS) {
            loop {
                match ring.receive(&mut consumer) {
                    Some(received) => break assert_eq!(received, expected),
                    None => loom::thread::yield_now(),
                }
            }
        }
        sender.join().unwrap();
        assert_eq!(ring.receive(&mut consumer), None);
    });
}
