//! Test data, and blocks of each kind of memory with guard bytes on both sides.

use std::cell::RefCell;
use std::sync::LazyLock;

use memlane::{Allocation, Buffer, Worker};

/// A prime, so that no misplaced chunk of a round size looks right.
const PERIOD: usize = 16381;
const GUARD: usize = 64;
/// What a block holds where nothing has written.
pub const BLANK: u8 = 0xa5;

/// Bytes that differ with `seed` and with their place. They are copied from a table, which is
/// quick even without optimisation.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let word = |index: u64| (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let words = (0..PERIOD as u64 / 4 + 1).map(|index| word(word(index) >> 29).to_be_bytes());
        words.collect::<Vec<_>>().concat()
    });
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let start = seed
            .wrapping_mul(8191)
            .wrapping_add(bytes.len() as u64 / 4096) as usize;
        bytes.extend_from_slice(&NOISE[start % PERIOD..][..PERIOD.min(length - bytes.len())]);
    }
    bytes
}

/// Like `assert_eq!`, but it names only the first wrong byte.
#[track_caller]
pub fn same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the length is wrong");
    if found != expected {
        let at = found
            .iter()
            .zip(expected)
            .position(|(a, b)| a != b)
            .unwrap();
        let (length, found, expected) = (found.len(), found[at], expected[at]);
        panic!("byte {at} of {length} is {found:#x}, not {expected:#x}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Host,
    /// From `Worker::allocate`.
    Allocated,
    /// On an emulated device.
    Cuda,
}

impl Memory {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Allocated => "allocated",
            Self::Cuda => "cuda",
        }
    }

    /// The memory of each rank in this process's test.
    pub fn current() -> [Self; 2] {
        let names = std::env::var("TEST_MEMORY").unwrap_or("host,host".into());
        let mut kinds = [Self::Host, Self::Allocated, Self::Cuda]
            .into_iter()
            .cycle();
        let names: [&str; 2] = names.split_once(',').unwrap().into();
        names.map(|name| kinds.find(|kind| kind.name() == name).unwrap())
    }
}

/// Memory that lives as long as its worker.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: *mut u8,
    pub length: usize,
    device: Option<&'static RefCell<Allocation>>,
}

/// Cuts blocks from larger allocations, as applications' pools do.
pub struct Pool {
    memory: Memory,
    rest: Option<Block>,
}

impl Pool {
    pub fn new(memory: Memory) -> Self {
        Self { memory, rest: None }
    }

    /// A blank block.
    pub fn take(&mut self, worker: &mut Worker, length: usize) -> Block {
        let needed = length.next_multiple_of(8) + 2 * GUARD;
        let rest = self.rest.filter(|rest| rest.length >= needed);
        let rest = rest.unwrap_or_else(|| self.allocate(worker, needed.max(1 << 20)));
        self.rest = Some(rest.part(needed, rest.length - needed));
        rest.write(0, &vec![BLANK; needed]);
        rest.part(GUARD, length)
    }

    fn allocate(&self, worker: &mut Worker, length: usize) -> Block {
        let (start, device) = match self.memory {
            Memory::Host => (vec![0u8; length].leak().as_mut_ptr(), None),
            Memory::Allocated => (worker.allocate("host", None, length).unwrap().1, None),
            Memory::Cuda => {
                let allocation = worker.context().allocate("cuda", Some(0), length).unwrap();
                let start = allocation.as_ptr();
                (start, Some(&*Box::leak(Box::new(RefCell::new(allocation)))))
            }
        };
        Block {
            start,
            length,
            device,
        }
    }
}

impl Block {
    /// Blanks host memory that has no guards.
    pub fn on_host(start: *mut u8, length: usize) -> Self {
        unsafe { start.write_bytes(BLANK, length) };
        Self {
            start,
            length,
            device: None,
        }
    }

    /// All of it, without any hint.
    pub fn buffer(self) -> Buffer {
        Buffer::new(self.start, self.length)
    }

    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset + length <= self.length);
        let start = self.start.wrapping_add(offset);
        Self {
            start,
            length,
            ..self
        }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        let start = self.part(offset, bytes.len()).start;
        match self.device.map(RefCell::borrow_mut) {
            Some(mut device) => {
                let offset = start as usize - device.as_ptr() as usize;
                device.write(offset, bytes).unwrap();
            }
            None => unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) },
        }
    }

    pub fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        match self.device.map(RefCell::borrow) {
            Some(device) => {
                let offset = self.start as usize - device.as_ptr() as usize;
                device.read(offset, &mut bytes).unwrap();
            }
            None => unsafe { self.start.copy_to(bytes.as_mut_ptr(), self.length) },
        }
        bytes
    }

    /// A block from a pool starts with `bytes`, and the rest of it and its guards are blank.
    #[track_caller]
    pub fn holds(self, bytes: &[u8]) {
        let guarded = Self {
            start: self.start.wrapping_sub(GUARD),
            length: self.length + 2 * GUARD,
            ..self
        };
        let (found, end) = (guarded.read(), GUARD + bytes.len());
        same(&found[GUARD..end], bytes);
        same(&found[..GUARD], &[BLANK; GUARD]);
        same(&found[end..], &vec![BLANK; found.len() - end]);
    }
}
