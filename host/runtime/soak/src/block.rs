//! Buffers of each kind of memory, with guard bytes on both sides. Each is a new allocation, so
//! addresses are reused all the time.

use std::sync::LazyLock;

use fastrand::Rng;
use memlane::{Allocation, Buffer, MemoryHandle};

use crate::node::Node;

const BLANK: u8 = 0xa5;
const GUARD: usize = 64;
/// A prime, so that no misplaced piece of a round size looks right.
const PERIOD: usize = 16381;

/// Bytes that differ with the seed and with their place.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    static NOISE: LazyLock<[u8; 2 * PERIOD]> = LazyLock::new(|| {
        let mut noise = [0; 2 * PERIOD];
        Rng::with_seed(1).fill(&mut noise);
        noise
    });
    let (mut random, mut bytes) = (Rng::with_seed(seed), Vec::with_capacity(length));
    while bytes.len() < length {
        let piece = PERIOD.min(length - bytes.len());
        bytes.extend_from_slice(&NOISE[random.usize(..PERIOD)..][..piece]);
    }
    bytes
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let wrong = || {
            (0..)
                .zip(found.iter().zip(expected))
                .filter(|(_, (a, b))| a != b)
        };
        let [first, last]: [Option<usize>; 2] =
            [wrong().next(), wrong().last()].map(|byte| Some(byte?.0));
        panic!(
            "wrong byte in {what}: {} of {} differ from the {} expected, from {first:?} to {last:?}",
            wrong().count(),
            found.len(),
            expected.len(),
        );
    }
}

enum Memory {
    Host {
        _bytes: Vec<u8>,
    },
    /// From `Worker::allocate`, which is `memlane_mem_alloc`.
    Allocated(MemoryHandle),
    Device(Allocation),
}

pub struct Block<'a> {
    node: &'a Node,
    memory: Memory,
    base: *mut u8,
    /// The guard in front, whose length varies the alignment.
    lead: usize,
    length: usize,
}

impl<'a> Block<'a> {
    /// Blank memory of any kind, at any alignment.
    pub fn new(node: &'a Node, length: usize) -> Self {
        let lead = GUARD + node.below(GUARD as u64) as usize;
        Self::of(node, node.gpu.as_deref(), lead, length)
    }

    /// Blank, aligned memory that the CPU can use.
    pub fn for_atomics(node: &'a Node, length: usize) -> Self {
        Self::of(node, None, GUARD, length)
    }

    fn of(node: &'a Node, gpu: Option<&str>, lead: usize, length: usize) -> Self {
        let whole = lead + length + GUARD;
        let (memory, base) = match (node.below(4), gpu) {
            (0 | 1, Some(kind)) => {
                let device = Some(node.below(2) as u32);
                let allocation = node.worker().context().allocate(kind, device, whole);
                let allocation = allocation.unwrap();
                let base = allocation.as_ptr();
                (Memory::Device(allocation), base)
            }
            (0 | 2, _) => {
                let (handle, base) = node.worker().allocate("host", None, whole).unwrap();
                (Memory::Allocated(handle), base)
            }
            _ => {
                let mut bytes = Vec::with_capacity(whole);
                let base = bytes.as_mut_ptr();
                (Memory::Host { _bytes: bytes }, base)
            }
        };
        let mut block = Self {
            node,
            memory,
            base,
            lead,
            length,
        };
        node.count(&format!("memory.{}", block.kind()), 1);
        block.blank();
        block
    }

    fn kind(&self) -> &str {
        match &self.memory {
            Memory::Host { .. } => "host",
            Memory::Allocated(_) => "allocated",
            Memory::Device(allocation) => allocation.kind(),
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.base.wrapping_add(self.lead)
    }

    /// Without a hint, so that Memlane must find out what it is.
    pub fn buffer(&self) -> Buffer {
        Buffer::new(self.start(), self.length)
    }

    /// The handle that came with the memory.
    pub fn handle(&self) -> Option<MemoryHandle> {
        match self.memory {
            Memory::Allocated(handle) => Some(handle),
            _ => None,
        }
    }

    /// All of it, if it started with `bytes` and nothing else had been written.
    fn image(&self, bytes: &[u8]) -> Vec<u8> {
        let mut image = vec![BLANK; self.lead + self.length + GUARD];
        image[self.lead..][..bytes.len()].copy_from_slice(bytes);
        image
    }

    pub fn blank(&mut self) {
        self.write(&[]);
    }

    /// Makes it start with `bytes`, and blanks the rest.
    pub fn write(&mut self, bytes: &[u8]) {
        let image = self.image(bytes);
        match &mut self.memory {
            Memory::Device(allocation) => allocation.write(0, &image).unwrap(),
            // SAFETY: it is host memory of that length.
            _ => unsafe { self.base.copy_from(image.as_ptr(), image.len()) },
        }
    }

    /// Checks that it starts with `bytes`, and that the rest and the guards are blank.
    #[track_caller]
    pub fn holds(&self, bytes: &[u8], what: &str) {
        let expected = self.image(bytes);
        let mut found = vec![0; expected.len()];
        match &self.memory {
            Memory::Device(allocation) => allocation.read(0, &mut found).unwrap(),
            // SAFETY: it is host memory of that length.
            _ => unsafe { self.base.copy_to(found.as_mut_ptr(), found.len()) },
        }
        let what = format!(
            "{what} ({} memory, {} guard bytes first)",
            self.kind(),
            self.lead
        );
        assert_same(&found, &expected, &what);
        self.node.count("bytes_checked", bytes.len() as u64);
    }

    /// Checks that nothing writes to it any more.
    pub async fn stays_untouched(&mut self) {
        self.blank();
        self.node.dawdle().await;
        self.holds(&[], "a buffer whose operation had ended");
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        if let Some(handle) = self.handle() {
            let mut worker = self.node.worker();
            let request = worker.deregister(handle).unwrap();
            worker.detach(request).unwrap();
        }
    }
}
