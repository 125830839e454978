//! The ring on a model in which every cell is two atomic words. Most payload is hostile: it is the
//! header that the consumer will expect in that cell one lap later. The rest is that of two laps later.

use super::*;

pub struct Model<const N: usize> {
    first: [AtomicU64; N],
    second: [AtomicU64; N],
    consumed: AtomicU64,
}

impl<const N: usize> Cells for Model<N> {
    const BYTES: usize = N * CELL;

    fn word(&self, position: u64, ahead: u64) -> &AtomicU64 {
        &self.first[offset_of::<Self>(position + ahead) / CELL]
    }
    fn consumed(&self) -> &AtomicU64 {
        &self.consumed
    }
}

impl<const N: usize> Default for Model<N> {
    fn default() -> Self {
        let words = || std::array::from_fn(|_| AtomicU64::new(0));
        Self {
            first: words(),
            second: words(),
            consumed: AtomicU64::new(0),
        }
    }
}

impl<const N: usize> Model<N> {
    fn send(&self, producer: &mut Producer, serial: u64, length: usize) -> bool {
        let at_once = producer.reserve_at_once::<Self>(length);
        let Some(payload) = at_once.or_else(|| producer.reserve(self, length)) else {
            return false;
        };
        self.second[payload / CELL % N].store(serial, Relaxed);
        let start = producer.position();
        for inner in (start + STEP..start + size_for(length)).step_by(CELL) {
            let laps = 1 + u64::from(serial % 3 == 2);
            (self.word(inner, 0)).store(header(inner + laps * Self::BYTES as u64, 7, 0), Relaxed);
        }
        match size_for(length) / STEP {
            1 => producer.commit::<1, _>(self, 1, length),
            2 => producer.commit::<2, _>(self, 1, length),
            _ => producer.commit::<ANY, _>(self, 1, length),
        };
        match serial % 7 {
            0 | 2 if size_for(length) == 2 * STEP => producer.own_second_line(self, start),
            1 => producer.forgo_lines(self, length),
            3 => producer.own_lines(self, length),
            6 => producer.own_lines_ahead(self),
            4 => producer.prefetch_lines(self, length),
            _ => {}
        }
        true
    }

    fn receive(&self, consumer: &mut Consumer) -> Option<(u64, usize)> {
        let read = |record: Record| {
            assert_eq!(record.kind, 1, "payload was taken for a header");
            (
                self.second[record.payload / CELL % N].load(Relaxed),
                record.length,
            )
        };
        // Both ways of taking a record get their turn.
        let turn = consumer.position() / STEP % 5;
        let record = match (turn < 3).then(|| consumer.take(self, 1)) {
            Some(Next::Taken(record)) => {
                assert!(!consumer.should_publish());
                Some(record)
            }
            Some(Next::Nothing) => None,
            Some(Next::Due) if consumer.publish_early(self, || turn == 0) => {
                let Next::Taken(record) = consumer.take(self, 1) else {
                    panic!("it was published in vain");
                };
                Some(record)
            }
            _ => {
                let record = consumer.peek(self).unwrap();
                record.inspect(|&record| consumer.advance(record))
            }
        };
        let received = record.map(read);
        if consumer.should_publish() {
            consumer.publish(self);
        }
        received
    }
}

#[cfg(not(loom))]
proptest::proptest! {
    #[test]
    fn records_arrive_once_and_in_order(longest in proptest::sample::select(&[SHORT, Model::<32>::MAX_PAYLOAD][..]), steps in proptest::collection::vec(proptest::option::of(0..=Model::<32>::MAX_PAYLOAD), 0..600)) {
        let (ring, mut producer, mut consumer) = (Model::<32>::default(), Producer::default(), Consumer::default());
        let mut in_flight = std::collections::VecDeque::new();
        for (serial, step) in (0..).zip(steps) {
            match step.map(|length| length % (longest + 1)) {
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
    let ring = Model::<8>::default();
    (ring.word(START, 0)).store(header(START, 1, 8 * CELL), Release);
    assert!(Consumer::default().peek(&ring).is_err());
    assert_eq!(Consumer::default().take(&ring, 1), Next::Other);
}

#[cfg(not(loom))]
#[test]
fn a_publish_stays_due_while_the_producer_has_to_be_woken() {
    let (ring, mut consumer) = (Model::<32>::default(), Consumer::default());
    assert!(ring.send(&mut Producer::default(), 0, 8));
    assert_eq!(consumer.take(&ring, 1), Next::Due);
    assert!(!consumer.publish_early(&ring, || true));
    assert_eq!(consumer.take(&ring, 1), Next::Due);
    assert!(consumer.publish_early(&ring, || false));
    assert!(matches!(consumer.take(&ring, 1), Next::Taken(_)));
    assert_eq!(ring.consumed.load(Relaxed), START, "the record is lent");
}

#[cfg(not(loom))]
#[test]
fn clearing_touches_exactly_its_cells_even_across_the_end_of_the_ring() {
    use crate::layout::{Channel, Pair};

    let pair = crate::segment::Segment::<Pair>::create("rings").unwrap().0;
    let (ring, first) = (&pair.0[0], Channel::BYTES as u64 - 20 * STEP);
    let word = |cell| ring.word(first + cell * STEP, 0);
    for count in 1..50 {
        (0..52).for_each(|cell| word(cell).store(1, Relaxed));
        clear(ring, first + STEP, count * STEP);
        let is_clear = |&cell: &u64| word(cell).load(Relaxed) == 0;
        assert!((0..52).filter(is_clear).eq(1..=count), "{count}");
    }
}

#[cfg(not(loom))]
#[test]
fn each_ring_of_a_pair_is_mirrored_and_shares_nothing_else() {
    use std::os::fd::AsFd;

    use crate::layout::{Channel, Pair};
    use crate::segment::Segment;

    let (own, fd) = Segment::<Pair>::create("rings").unwrap();
    let peers = Segment::<Pair>::open(fd.as_fd()).unwrap();
    let (lap, cells) = (
        Channel::BYTES as u64,
        (0..Channel::BYTES as u64).step_by(CELL),
    );
    for (side, ring) in (1..).zip(&own.0) {
        (cells.clone()).for_each(|at| ring.word(0, at).store(at + side, Relaxed));
        ring.consumed().store(side, Relaxed);
    }
    for (side, ring) in (1..).zip(&peers.0) {
        for at in cells.clone() {
            assert_eq!(ring.word(0, at).load(Relaxed), at + side);
            assert_eq!(ring.word(0, lap + at).load(Relaxed), at + side);
        }
        assert_eq!(ring.consumed().load(Relaxed), side);
    }
}

#[cfg(loom)]
#[test]
fn loom_records_survive_wrapping_and_reuse() {
    // Two-cell records leave payload behind, the fifth wraps, and the rest reuse cells.
    const LENGTHS: [usize; 7] = [100, 100, 100, 8, 100, 8, 8];
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(|| {
        let ring = loom::sync::Arc::new(Model::<8>::default());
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
