//! Seeded numbers and bytes, which both processes of a case can make for themselves.

/// The SplitMix64 sequence.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.next() as usize % end
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Bytes that differ by seed and by position. Large ones repeat a block, which is quick even in an
/// unoptimised build; its length is prime, so pieces that swap places still show.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    const BLOCK: usize = 1021;
    let mut random = Random(seed);
    let words = (0..length.min(BLOCK).div_ceil(8)).flat_map(|_| random.next().to_le_bytes());
    let block: Vec<u8> = words.take(BLOCK).collect();
    let mut bytes = block.repeat(length.div_ceil(BLOCK));
    bytes.truncate(length);
    bytes
}

/// Panics at the first byte that differs.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    if got != expected {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        panic!(
            "{what:?}: {} bytes differ from the {} expected, first at {at:?}",
            got.len(),
            expected.len()
        );
    }
}
