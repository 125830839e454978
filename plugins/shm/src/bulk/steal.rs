//! Work stealing between the two sides of a get, so that each byte is copied by exactly one of them.
//! One shared word holds the job's serial number, and the first and the last untaken grain.
//!
//! A word that still holds the previous job means that nothing is taken yet. So a get starts without
//! a store, and the word stays in the owner's cache for as long as only the owner takes pieces.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, AtomicU64};

pub const GRAIN: usize = 4096;
/// The longest get.
pub const MAX_LENGTH: usize = 1 << 30;
const BITS: u32 = 19;
const FIELD: u64 = (1 << BITS) - 1;
/// A word's serial numbers follow one another, modulo this.
pub const SERIALS: u32 = 1 << (u64::BITS - 2 * BITS);

#[derive(Default)]
#[repr(C, align(128))]
pub struct StealWord(pub AtomicU64);

/// Set while the owner may be writing into the getter's own memory.
#[derive(Default)]
#[repr(C, align(128))]
pub struct WritingFlag(AtomicU32);

impl WritingFlag {
    /// For the getter, after `Work::close`. Once this is false, the owner no longer touches the
    /// buffer.
    pub fn is_set(&self) -> bool {
        // Pairs with the store that ends a `Writing`.
        self.0.load(Acquire) != 0
    }
}

/// Keeps a [`WritingFlag`] set.
pub struct Writing<'a>(&'a WritingFlag);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        // Pairs with the load in `is_set`: the copy precedes it.
        self.0.0.store(0, Release);
    }
}

/// One side's view of the pieces of one get.
pub struct Work<'a> {
    pub word: &'a StealWord,
    pub serial: u32,
    /// Of the whole get.
    pub length: usize,
    /// The grains that the getter left when it started.
    pub left: usize,
}

/// How many grains are left if the getter starts with about `bytes` from the back.
pub fn left_by(bytes: usize, length: usize) -> usize {
    length.div_ceil(GRAIN).saturating_sub(bytes.div_ceil(GRAIN))
}

#[derive(Debug, PartialEq)]
pub struct Taken {
    pub bytes: Range<usize>,
    /// It left nothing. A getter that gives a piece back asks anew.
    pub is_last: bool,
}

impl Work<'_> {
    fn pack(&self, grains: Range<usize>) -> u64 {
        u64::from(self.serial) << (2 * BITS) | (grains.start as u64) << BITS | grains.end as u64
    }

    fn bytes(&self, grains: Range<usize>) -> Range<usize> {
        self.length.min(grains.start * GRAIN)..self.length.min(grains.end * GRAIN)
    }

    /// The getter's first piece. Every job leaves its serial number in the word, so one that has
    /// nothing to take does that here.
    pub fn open(&self) -> Range<usize> {
        if self.left == 0 {
            self.close();
        }
        self.bytes(self.left..self.length.div_ceil(GRAIN))
    }

    /// Changes nothing, but fetches the line for writing. A load would cost a second miss later.
    fn fetch(&self) -> u64 {
        let (Ok(word) | Err(word)) = self.word.0.compare_exchange(0, 0, Relaxed, Relaxed);
        word
    }

    /// The grains that `word` leaves of this get, unless it belongs to a later one.
    fn untaken(&self, word: u64) -> Option<Range<usize>> {
        let grains = match self.serial.wrapping_sub((word >> (2 * BITS)) as u32) % SERIALS {
            0 => (word >> BITS & FIELD) as usize..(word & FIELD) as usize,
            1 => 0..self.left,
            _ => return None,
        };
        (grains.end <= self.length.div_ceil(GRAIN)).then_some(grains)
    }

    /// Applies `cut` to the untaken grains; it returns those that are left and those taken.
    fn take(&self, cut: impl Fn(Range<usize>) -> (Range<usize>, Range<usize>)) -> Option<Taken> {
        let mut word = self.fetch();
        loop {
            let grains = self.untaken(word).filter(|grains| !grains.is_empty())?;
            let (left, taken) = cut(grains);
            let is_last = left.is_empty();
            // Releases the writing flag to `close`, and acquires the piece from `give_back`.
            match self
                .word
                .0
                .compare_exchange(word, self.pack(left), AcqRel, Relaxed)
            {
                Ok(_) => {
                    let bytes = self.bytes(taken);
                    return Some(Taken { bytes, is_last });
                }
                Err(changed) => word = changed,
            }
        }
    }

    /// The owner takes up to `bytes`, rounded up to grains.
    pub fn take_front(&self, bytes: usize) -> Option<Taken> {
        self.take(|grains| {
            let cut = grains.start + bytes.div_ceil(GRAIN).min(grains.len());
            (cut..grains.end, grains.start..cut)
        })
    }

    /// `take_front`, for a piece that the owner writes into the getter's buffer. It may do so until
    /// it drops the guard.
    pub fn take_to_write<'a>(
        &self,
        bytes: usize,
        flag: &'a WritingFlag,
    ) -> Option<(Taken, Writing<'a>)> {
        // The update in `take` publishes it.
        flag.0.store(1, Relaxed);
        let writing = Writing(flag);
        self.take_front(bytes).map(|taken| (taken, writing))
    }

    /// The getter takes up to `bytes`, rounded up to grains.
    pub fn take_back(&self, bytes: usize) -> Option<Range<usize>> {
        let taken = self.take(|grains| {
            let cut = grains.end - bytes.div_ceil(GRAIN).min(grains.len());
            (grains.start..cut, cut..grains.end)
        });
        taken.map(|taken| taken.bytes)
    }

    /// The getter returns what it last took.
    pub fn give_back(&self, range: Range<usize>) {
        // Pairs with the update in `take`: the getter's failed copy precedes the owner's.
        _ = self.word.0.fetch_update(Release, Relaxed, |word| {
            Some(self.pack(self.untaken(word)?.start..range.end.div_ceil(GRAIN)))
        });
    }

    /// The getter leaves nothing to take.
    pub fn close(&self) {
        // Pairs with the update in `take`: that finds nothing, or else its writing flag shows here.
        self.word.0.swap(self.pack(0..0), Acquire);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_two_ends_cover_every_byte_once() {
        for length in [1, GRAIN, 10 * GRAIN + 1, MAX_LENGTH] {
            let word = StealWord(AtomicU64::new(u64::from(SERIALS - 1) << (2 * BITS)));
            let work = Work {
                word: &word,
                serial: 0,
                length,
                left: left_by(GRAIN, length),
            };
            assert_eq!(Work { serial: 1, ..work }.take_front(1), None);
            work.give_back(work.open());
            let stale = Work {
                serial: SERIALS - 1,
                ..work
            };
            assert_eq!(stale.take_front(1), None);
            work.give_back(work.take_back(3 * GRAIN).unwrap());
            let (mut front, mut back) = (0, length);
            while let Some(piece) = work.take_back(length / 7 + 1) {
                assert_eq!(std::mem::replace(&mut back, piece.start), piece.end);
                if let Some(Taken { bytes, is_last }) = work.take_front(length / 5 + 1) {
                    assert_eq!(std::mem::replace(&mut front, bytes.end), bytes.start);
                    assert_eq!(is_last, front == back);
                }
            }
            assert_eq!(front, back);
        }
    }

    #[test]
    fn a_job_finds_its_grains_however_the_last_one_ended() {
        let word = StealWord(AtomicU64::new(0));
        let job = |serial, left| Work {
            word: &word,
            serial,
            length: 4 * GRAIN,
            left,
        };
        assert_eq!(job(1, 0).open(), 0..4 * GRAIN);
        assert_eq!(job(2, 3).open(), 3 * GRAIN..4 * GRAIN);
        assert_eq!(job(2, 3).take_front(GRAIN).unwrap().bytes, 0..GRAIN);
        job(2, 3).close();
        assert_eq!(job(2, 3).take_front(GRAIN), None);
        assert_eq!(job(3, 2).take_back(9 * GRAIN), Some(0..2 * GRAIN));
        assert_eq!(job(3, 2).take_front(GRAIN), None);
    }
}

/// The buffer has a cell for each grain, so loom reports any two copies that are not ordered.
#[cfg(all(test, loom))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    const GRAINS: usize = 3;

    #[derive(Default)]
    struct Get {
        word: StealWord,
        writing: WritingFlag,
        copies: [UnsafeCell<u32>; GRAINS],
    }

    impl Get {
        fn work(&self) -> Work<'_> {
            Work {
                word: &self.word,
                serial: 1,
                length: GRAINS * GRAIN,
                left: GRAINS - 1,
            }
        }

        /// Applies `change` to the count of each grain in `bytes`.
        fn touch(&self, bytes: Range<usize>, change: impl Fn(u32) -> u32) {
            for grain in &self.copies[bytes.start / GRAIN..bytes.end / GRAIN] {
                // SAFETY: loom checks that no other access overlaps.
                grain.with_mut(|count| unsafe { *count = change(*count) });
            }
        }

        fn serve(&self) {
            while let Some((taken, _writing)) = self.work().take_to_write(GRAIN, &self.writing) {
                self.touch(taken.bytes, |count| count + 1);
            }
        }
    }

    /// Runs `getter` beside an owner that takes all it can.
    fn model(getter: fn(&Get), check: fn(&Get)) {
        loom::model(move || {
            let get = Arc::new(Get::default());
            let theirs = get.clone();
            let owner = thread::spawn(move || theirs.serve());
            getter(&get);
            owner.join().unwrap();
            check(&get);
        });
    }

    fn is_copied_once(get: &Get) {
        get.touch(0..GRAINS * GRAIN, |count| {
            assert_eq!(count, 1);
            count
        });
    }

    #[test]
    fn loom_each_grain_is_copied_by_one_side() {
        let getter = |get: &Get| {
            get.touch(get.work().open(), |count| count + 1);
            while let Some(piece) = get.work().take_back(GRAIN) {
                get.touch(piece, |count| count + 1);
            }
        };
        model(getter, is_copied_once);
    }

    #[test]
    fn loom_a_piece_that_is_given_back_goes_to_the_owner() {
        let getter = |get: &Get| {
            let piece = get.work().open();
            get.touch(piece.clone(), |count| count);
            get.work().give_back(piece);
        };
        // The getter asks again, in case the owner has dropped the job.
        model(getter, |get| {
            get.serve();
            is_copied_once(get);
        });
    }

    #[test]
    fn loom_a_failed_get_has_its_buffer_back_once_the_flag_is_clear() {
        let getter = |get: &Get| {
            get.work().close();
            if !get.writing.is_set() {
                get.touch(0..GRAINS * GRAIN, |_| 0);
            }
        };
        model(getter, |_| {});
    }
}
