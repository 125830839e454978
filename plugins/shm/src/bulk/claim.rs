//! The word from which two processes take the pieces of one get, so that each byte is copied by
//! exactly one of them. It holds the job's serial number, and the first and the last untaken grain.
//!
//! A word that still holds the job before means that nothing is taken yet. So a get starts without a
//! store, and the word stays in the owner's cache for as long as only the owner takes pieces.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

pub const GRAIN: usize = 4096;
/// The longest get.
pub const MAX_LENGTH: usize = 1 << 30;
const BITS: u32 = 19;
const FIELD: u64 = (1 << BITS) - 1;
/// A word's serial numbers follow one another, modulo this.
pub const SERIALS: u32 = 1 << (u64::BITS - 2 * BITS);

/// Every access is sequentially consistent, to pair with the `writing` flag of the channel.
pub struct Claim<'a> {
    pub word: &'a AtomicU64,
    pub serial: u32,
    /// Of the whole get.
    pub length: usize,
    /// The grains that the getter left when it started.
    pub left: usize,
    /// Grains count from the last byte, so that the owner takes the end of the buffer.
    pub is_mirrored: bool,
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

impl Claim<'_> {
    fn pack(&self, grains: Range<usize>) -> u64 {
        u64::from(self.serial) << (2 * BITS) | (grains.start as u64) << BITS | grains.end as u64
    }

    fn mirror(&self, grains: Range<usize>) -> Range<usize> {
        let count = self.length.div_ceil(GRAIN);
        if self.is_mirrored {
            count - grains.end..count - grains.start
        } else {
            grains
        }
    }

    fn bytes(&self, grains: Range<usize>) -> Range<usize> {
        let Range { start, end } = self.mirror(grains);
        self.length.min(start * GRAIN)..self.length.min(end * GRAIN)
    }

    fn grains(&self, bytes: &Range<usize>) -> Range<usize> {
        self.mirror(bytes.start / GRAIN..bytes.end.div_ceil(GRAIN))
    }

    /// Whether the getter has come to the owner's end with these bytes.
    pub fn is_last_of_getter(&self, bytes: &Range<usize>) -> bool {
        self.grains(bytes).start == 0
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
        let (Ok(word) | Err(word)) = self.word.compare_exchange(0, 0, SeqCst, SeqCst);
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
            match self
                .word
                .compare_exchange(word, self.pack(left), SeqCst, SeqCst)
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
        _ = self.word.fetch_update(SeqCst, SeqCst, |word| {
            Some(self.pack(self.untaken(word)?.start..self.grains(&range).end))
        });
    }

    /// The getter leaves nothing to take.
    pub fn close(&self) {
        self.word.store(self.pack(0..0), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_ends_cover_every_byte_once() {
        let lengths = [1, GRAIN, 10 * GRAIN + 1, MAX_LENGTH];
        for (length, is_mirrored) in lengths
            .into_iter()
            .flat_map(|length| [(length, false), (length, true)])
        {
            let word = AtomicU64::new(u64::from(SERIALS - 1) << (2 * BITS));
            let claim = Claim {
                word: &word,
                serial: 0,
                length,
                left: left_by(GRAIN, length),
                is_mirrored,
            };
            assert_eq!(Claim { serial: 1, ..claim }.take_front(1), None);
            claim.give_back(claim.open());
            let stale = Claim {
                serial: SERIALS - 1,
                ..claim
            };
            assert_eq!(stale.take_front(1), None);
            claim.give_back(claim.take_back(3 * GRAIN).unwrap());
            let (mut front, mut back) = (0, length);
            let turned = |bytes: Range<usize>| match is_mirrored {
                true => length - bytes.end..length - bytes.start,
                false => bytes,
            };
            while let Some(piece) = claim.take_back(length / 7 + 1) {
                let (is_last, piece) = (claim.is_last_of_getter(&piece), turned(piece));
                assert_eq!(is_last, piece.start == 0);
                assert_eq!(std::mem::replace(&mut back, piece.start), piece.end);
                if let Some(Taken { bytes, is_last }) = claim.take_front(length / 5 + 1) {
                    let bytes = turned(bytes);
                    assert_eq!(std::mem::replace(&mut front, bytes.end), bytes.start);
                    assert_eq!(is_last, front == back);
                }
            }
            assert_eq!(front, back);
        }
    }

    #[test]
    fn a_job_finds_its_grains_however_the_last_one_ended() {
        let word = AtomicU64::new(0);
        let job = |serial, left| Claim {
            word: &word,
            serial,
            length: 4 * GRAIN,
            left,
            is_mirrored: false,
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
