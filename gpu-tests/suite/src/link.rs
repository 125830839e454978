//! A worker that is connected to the other rank's, with the steps that most cases share.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use memlane::{
    Address, Buffer, Completion, Config, Context, Endpoint, Filter, PluginState, Protocol, Request,
    Result, SendOptions, Worker,
};

use crate::gpu::{Kind, Memory};
use crate::pattern::{assert_same, pattern};
use crate::rank::Rank;

/// Bytes on either side of a received message that must stay as they were.
pub const GUARD: usize = 19;
/// A size that no route sends eagerly.
pub const LARGE: usize = (1 << 20) + 3;

const DATA: u64 = 1;
const MEETING: u64 = 2;
const UNREAD: u64 = 3;

pub struct Link {
    worker: Worker,
    pub peer: Endpoint,
    /// True in rank 0.
    pub sends: bool,
}

pub fn worker(settings: &[(&str, &str)]) -> Worker {
    let mut config = Config::new();
    for (name, value) in settings {
        config.set(name, value);
    }
    Context::with_config(&config).unwrap().worker().unwrap()
}

impl Memory {
    pub(crate) fn pointer(&self, offset: usize) -> *mut u8 {
        (self.address + offset as u64) as *mut u8
    }

    pub(crate) fn part(&self, offset: usize, length: usize) -> Buffer {
        Buffer::new(self.pointer(offset), length)
    }

    pub(crate) fn whole(&self) -> Buffer {
        self.part(0, self.length)
    }
}

impl Link {
    pub fn new(rank: &mut Rank, settings: &[(&str, &str)]) -> Self {
        let mut worker = worker(settings);
        let address = Address::from_bytes(&rank.swap(worker.address().as_bytes())).unwrap();
        let peer = worker.connect(&address).unwrap();
        let mut link = Self {
            worker,
            peer,
            sends: rank.index == 0,
        };
        link.meet();
        link
    }

    /// A worker that is its own peer.
    pub fn to_itself(settings: &[(&str, &str)]) -> Self {
        let mut worker = worker(settings);
        let peer = worker.connect(&worker.address().clone()).unwrap();
        Self {
            worker,
            peer,
            sends: true,
        }
    }

    /// Waits for the other rank, making progress meanwhile.
    pub fn meet(&mut self) {
        self.swap(&[]);
    }

    /// Swaps a few bytes with the other rank.
    pub fn swap(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut room = vec![0; 1024];
        self.worker.send(self.peer, MEETING, bytes).unwrap();
        let length = self
            .worker
            .receive(Filter::tag(MEETING), &mut room)
            .unwrap()
            .length;
        room[..length].into()
    }

    /// Cases keep a buffer's memory until its request has ended.
    pub fn start_send(&mut self, buffer: Buffer) -> Result<Request> {
        // SAFETY: see above.
        unsafe {
            self.worker
                .post_send(self.peer, DATA, buffer, SendOptions::new())
        }
    }

    /// Cases keep a buffer's memory until its request has ended.
    pub fn start_receive(&mut self, buffer: Buffer) -> Result<Request> {
        // SAFETY: see above.
        unsafe {
            self.worker
                .post_receive(Filter::tag(DATA).source(self.peer), buffer)
        }
    }

    /// Starts a send in rank 0, and a receive in rank 1.
    pub fn start(&mut self, buffer: Buffer) -> Result<Request> {
        match self.sends {
            true => self.start_send(buffer),
            false => self.start_receive(buffer),
        }
    }

    /// The same, and waits.
    pub fn transfer(&mut self, buffer: Buffer) -> Result<Completion> {
        let request = self.start(buffer)?;
        self.wait(request)
    }

    /// Returns once this rank's earlier messages have left. The other rank never receives it.
    pub fn push(&mut self) {
        self.worker.send(self.peer, UNREAD, &[]).unwrap();
    }

    /// The sum of a number over both ranks.
    pub fn total(&mut self, own: u64) -> u64 {
        own + u64::from_ne_bytes(self.swap(&own.to_ne_bytes()).try_into().unwrap())
    }

    #[track_caller]
    pub fn progress_until(&mut self, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < Duration::from_secs(60), "it never came");
            self.worker.progress();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Host memory that the other rank can map. It lasts as long as the worker.
    pub fn mappable(&mut self, length: usize) -> ManuallyDrop<Memory> {
        let (_, address) = self.worker.allocate("host", None, length).unwrap();
        ManuallyDrop::new(Memory {
            address: address as u64,
            length,
            kind: Kind::Host,
            gpu: None,
        })
    }

    pub fn has_gdrcopy(&self) -> bool {
        let mut plugins = self.context().plugins().iter();
        plugins.any(|plugin| plugin.name == "gdrcopy" && plugin.state == PluginState::Loaded)
    }

    /// Moves a pattern from rank 0's memory to rank 1's, and checks it and the bytes around it.
    #[track_caller]
    pub fn pass(&mut self, memory: &Memory, offset: usize, length: usize, seed: u64) {
        let (bytes, what) = (pattern(seed, length), (memory.kind, offset, length, seed));
        let around = offset.saturating_sub(GUARD)..(offset + length + GUARD).min(memory.length);
        let mut expected = pattern(!seed, around.len());
        if self.sends {
            memory.write(offset, &bytes);
        } else {
            memory.write(around.start, &expected);
        }
        let completion = self.transfer(memory.part(offset, length));
        let completion = completion.unwrap_or_else(|error| panic!("{what:?}: {error}"));
        if !self.sends {
            assert_eq!(completion.length, length, "{what:?}");
            expected[offset - around.start..][..length].copy_from_slice(&bytes);
            assert_same(&memory.read(around.start, around.len()), &expected, what);
        }
    }

    #[track_caller]
    pub fn pass_whole(&mut self, memory: &Memory, seed: u64) {
        self.pass(memory, 0, memory.length, seed);
    }

    /// Moves a pattern between two allocations of a worker that is its own peer.
    #[track_caller]
    pub fn pass_locally(&mut self, from: &Memory, to: &Memory, seed: u64) {
        let bytes = pattern(seed, from.length);
        from.write(0, &bytes);
        let requests = [
            self.start_receive(to.whole()),
            self.start_send(from.whole()),
        ];
        requests
            .into_iter()
            .for_each(|request| _ = self.wait(request.unwrap()).unwrap());
        assert_same(
            &to.read(0, bytes.len()),
            &bytes,
            (from.kind, to.kind, bytes.len()),
        );
    }

    pub fn counter(&mut self, name: &str) -> u64 {
        self.counters().get(name).copied().unwrap_or(0)
    }

    /// The longest eager message of each kind.
    pub fn eager_limits(&mut self) -> Vec<usize> {
        let routes = self.worker.routes(self.peer).unwrap().routes;
        let eager = routes
            .iter()
            .filter(|route| route.protocol == Protocol::Eager);
        eager.filter_map(|route| route.max_size).collect()
    }
}

impl Deref for Link {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}
