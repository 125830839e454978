//! Buffers that notice a write beside them, with or without a sanitizer.

const MARGIN: [u8; 32] = [0xa5; 32];

pub struct Guarded(Vec<u8>);

impl Guarded {
    pub fn new(length: usize) -> Self {
        Self([&MARGIN, &vec![0; length][..], &MARGIN].concat())
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(MARGIN.len())
    }

    /// Zeroes it, and returns its start.
    pub fn clear(&mut self) -> *mut u8 {
        let end = self.0.len() - MARGIN.len();
        self.0[MARGIN.len()..end].fill(0);
        self.start()
    }

    pub fn bytes(&self) -> &[u8] {
        let is_whole = self.0.starts_with(&MARGIN) && self.0.ends_with(&MARGIN);
        assert!(is_whole, "something wrote beside a buffer");
        &self.0[MARGIN.len()..self.0.len() - MARGIN.len()]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.bytes();
    }
}
