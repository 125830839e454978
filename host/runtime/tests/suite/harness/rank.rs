//! One of the two sides of a test. Rank 0 is the parent of rank 1.
//!
//! On the lane `self` they are threads that hand one worker back and forth, so a test that runs
//! there waits only through the methods of [`Rank`].

use std::ops::{Deref, DerefMut};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{env, thread};

use memlane::{
    Address, Completion, Endpoint, Filter, MemoryHandle, RemoteKey, Request, SendOptions, Worker,
};

use super::memory::Pool;
use super::process::{self, Line, readable};
use super::{Block, Lane, Memory, Process, pattern, same};

type Baton = (Sender<Worker>, Receiver<Worker>);

pub struct Rank {
    pub index: usize,
    pub lane: Lane,
    pub memory: Memory,
    pub line: Line,
    pub peer_address: Address,
    /// The process of rank 1, until a test takes it to end it.
    pub child: Option<Process>,
    pub worker: Option<Worker>,
    baton: Option<Baton>,
    pool: Pool,
}

impl Deref for Rank {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        self.worker.as_ref().unwrap()
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Worker {
        self.worker.as_mut().unwrap()
    }
}

/// Whether this is the process of rank 1.
pub fn is_second() -> bool {
    env::var_os("TEST_RANK").is_some()
}

/// Runs `body` on both ranks, each with its endpoint for the other, which has not been used yet.
pub fn play(parent: Line, body: fn(&mut Rank, Endpoint)) {
    play_test(parent, body, "");
}

/// The same, but with tag offload on, a test of tagged messages starts when the NICs are in use.
pub fn play_test(parent: Line, body: fn(&mut Rank, Endpoint), test: &str) {
    let lane = Lane::current();
    if lane == Lane::ShmDenied {
        super::seccomp::deny_single_copy();
    }
    if lane == Lane::Myself {
        return play_alone(body);
    }
    let (index, child, line) = if is_second() {
        (1, None, parent)
    } else {
        let mut command = process::again();
        command
            .env("TEST_RANK", "1")
            .envs(env::vars().filter_map(|(name, value)| {
                Some((name.strip_prefix("TEST_RANK1_")?.to_owned(), value))
            }));
        let (child, line) = Process::start(command);
        (0, Some(child), line)
    };
    let worker = super::cases::context().worker().unwrap();
    line.tell(worker.address().as_bytes());
    let address = Address::from_bytes(&line.hear()).unwrap();
    let mut rank = Rank::new(index, line, address, worker, None);
    rank.child = child;
    let is_tagged = ["::tagged::", "::shapes::", "::flow::"]
        .iter()
        .any(|part| test.contains(part));
    let is_offloaded =
        is_tagged && !test.contains("::puts_") && rank.counters().contains_key("offload.additions");
    if is_offloaded {
        rank.switch_to_nics();
    }
    rank.perform(body);
    if index == 1 {
        let carried = rank.carried();
        rank.tell_number(carried);
        if is_offloaded {
            let offloaded = rank.offloaded();
            rank.tell_number(offloaded);
        }
        rank.hear();
    } else if let Some(mut child) = rank.child.take() {
        assert!(rank.hear_number() + rank.carried() > 0, "no bytes moved");
        assert!(
            !is_offloaded || rank.hear_number() + rank.offloaded() > 0,
            "no NIC got a message"
        );
        rank.tell(b"");
        drop(rank);
        assert!(child.reap().success());
    } else {
        rank.carried();
    }
}

fn play_alone(body: fn(&mut Rank, Endpoint)) {
    let worker = super::cases::context().worker().unwrap();
    let address = worker.address().clone();
    let ([near, far], (to_0, at_0), (to_1, at_1)) = (Line::pair(), channel(), channel());
    let mut rank = Rank::new(0, near, address.clone(), worker, Some((to_1, at_0)));
    thread::spawn(move || {
        let mut rank = Rank::new(1, far, address, at_1.recv().unwrap(), Some((to_0, at_1)));
        rank.perform(body);
        rank.tell(b"");
        let (to_0, at_1) = rank.baton.take().unwrap();
        drop(at_1);
        to_0.send(rank.worker.take().unwrap()).ok().unwrap();
    });
    rank.perform(body);
    rank.hear();
    assert!(rank.carried() > 0, "no bytes moved");
}

impl Rank {
    fn new(index: usize, line: Line, peer: Address, worker: Worker, baton: Option<Baton>) -> Self {
        let memory = Memory::current()[index];
        Self {
            index,
            lane: Lane::current(),
            memory,
            line,
            peer_address: peer,
            child: None,
            worker: Some(worker),
            baton,
            pool: Pool::new(memory),
        }
    }

    fn perform(&mut self, body: fn(&mut Rank, Endpoint)) {
        let peer = self.reconnect();
        body(self, peer);
    }

    pub fn switch_to_nics(&mut self) {
        let peer = self.reconnect();
        loop {
            let uses = super::cases::uses_nic(self, peer).expect("a lane matches tags");
            self.settle(peer);
            self.tell_number(uses.into());
            if self.hear_number() == 1 && uses {
                return;
            }
        }
    }

    /// How many messages this rank's NIC has seen.
    fn offloaded(&mut self) -> u64 {
        let counters = self.counters().into_iter();
        counters
            .filter(|(name, _)| name.starts_with("offload.") && name.contains("expected"))
            .map(|(_, count)| count)
            .sum()
    }

    pub fn reconnect(&mut self) -> Endpoint {
        let address = self.peer_address.clone();
        self.connect(&address).unwrap()
    }

    /// The bytes that the test's lane has carried for this rank. No other may have carried any.
    pub fn carried(&mut self) -> u64 {
        let (carrier, mut carried) = (self.lane.carrier(), 0);
        // On one node, memory that is mapped needs no transport.
        let is_local = self.lane.is_shm() || self.lane == Lane::Myself;
        for (name, bytes) in self.counters() {
            let lane = name.strip_prefix("lane.").unwrap_or_default();
            match lane.split(['/', '.']).next().unwrap() {
                _ if name == "one_sided.mapped.bytes" => carried += bytes,
                "" | "cuda_copy" => {}
                "shm" | "cuda_ipc" if is_local => carried += bytes,
                lane if lane == carrier => carried += bytes,
                lane => assert_eq!(bytes, 0, "{lane} carried bytes, and not {carrier}"),
            }
        }
        carried
    }

    pub fn counter(&mut self, name: &str) -> u64 {
        self.counters()[name]
    }

    /// Makes progress until `is_done` holds.
    pub fn until(&mut self, mut is_done: impl FnMut(&mut Worker) -> bool) {
        if self.baton.is_none() {
            assert!(self.wait_until(None, is_done));
            return;
        }
        while !is_done(self) {
            if self.progress() == 0 {
                self.pass_baton();
            }
        }
    }

    /// One round of progress, after which the other rank gets a turn.
    pub fn glance(&mut self) {
        self.progress();
        match self.baton {
            Some(_) => self.pass_baton(),
            None => thread::yield_now(),
        }
    }

    fn pass_baton(&mut self) {
        let (to_other, from_other) = self.baton.as_ref().unwrap();
        self.worker = Some(match to_other.send(self.worker.take().unwrap()) {
            Ok(()) => from_other.recv().unwrap(),
            Err(unsent) => unsent.0,
        });
    }

    pub fn result(&mut self, request: Request) -> memlane::Result<Completion> {
        self.until(|worker| !worker.is_pending(request));
        self.test(request).unwrap()
    }

    #[track_caller]
    pub fn succeeds(&mut self, request: Request) -> Completion {
        self.result(request).unwrap()
    }

    pub fn tell(&self, bytes: &[u8]) {
        self.line.tell(bytes);
    }

    /// Makes progress until the other rank says something. It sleeps on the wake-up descriptor
    /// without a time-out, so that a lost wake-up fails the test.
    pub fn hear(&mut self) -> Vec<u8> {
        while !self.line.has_news() {
            if self.progress() > 0 {
            } else if self.baton.is_some() {
                self.pass_baton();
            } else if self.arm() {
                readable([self.line.fd(), self.wakeup_fd()], None);
            }
        }
        self.line.hear()
    }

    pub fn tell_number(&self, number: u64) {
        self.tell(&number.to_ne_bytes());
    }

    pub fn hear_number(&mut self) -> u64 {
        u64::from_ne_bytes(self.hear().try_into().expect("a number"))
    }

    pub fn barrier(&mut self) {
        self.tell(b"barrier");
        assert_eq!(self.hear(), b"barrier");
    }

    /// Meets a barrier without any call on the worker.
    pub fn quiet_barrier(&self) {
        self.tell(b"barrier");
        assert_eq!(self.line.hear(), b"barrier");
    }

    /// Both ranks call it. Afterwards the connection is up, and every envelope that either had
    /// sent before has arrived.
    pub fn settle(&mut self, peer: Endpoint) {
        let channel = |rank: usize| 0x7000 + rank as u16;
        let (options, filter) = (
            SendOptions::new().channel(channel(self.index)),
            Filter::ANY.channel(channel(1 - self.index)),
        );
        let sent = self.start_send(peer, 0, Vec::new(), options);
        let received = self.start_receive(filter.source(peer), Vec::new());
        for transfer in [sent, received] {
            self.until(|worker| !worker.is_pending(transfer.request()));
            self.finish(transfer).0.unwrap();
        }
        self.barrier();
    }

    /// A blank block of this rank's memory.
    pub fn block(&mut self, length: usize) -> Block {
        self.pool.take(self.worker.as_mut().unwrap(), length)
    }

    pub fn filled(&mut self, seed: u64, length: usize) -> Block {
        let block = self.block(length);
        block.write(0, &pattern(seed, length));
        block
    }

    /// Starts to send the pattern of `tag`.
    pub fn sending(&mut self, peer: Endpoint, tag: u64, length: usize) -> Request {
        self.sending_with(peer, tag, length, SendOptions::new())
    }

    pub fn sending_with(
        &mut self,
        to: Endpoint,
        tag: u64,
        length: usize,
        options: SendOptions,
    ) -> Request {
        let block = self.filled(tag, length);
        unsafe { self.post_send(to, tag, block.buffer(), options) }.unwrap()
    }

    pub fn receiving(&mut self, filter: Filter, room: usize) -> (Request, Block) {
        let block = self.block(room);
        let request = unsafe { self.post_receive(filter, block.buffer()) };
        (request.unwrap(), block)
    }

    /// The receive ends with the message that `sending` makes of `tag` and `length`.
    #[track_caller]
    pub fn receives(
        &mut self,
        (request, block): (Request, Block),
        tag: u64,
        length: usize,
    ) -> Completion {
        let completion = self.succeeds(request);
        assert_eq!((completion.tag, completion.length), (tag, length));
        block.holds(&pattern(tag, length));
        completion
    }

    /// Both ranks call it, and one message goes from rank 0 to rank 1.
    #[track_caller]
    pub fn pass(&mut self, peer: Endpoint, tag: u64, length: usize) {
        if self.index == 0 {
            let request = self.sending(peer, tag, length);
            self.succeeds(request);
        } else {
            let receive = self.receiving(Filter::tag(tag).source(peer), length);
            self.receives(receive, tag, length);
        }
    }

    /// Both ranks call it, and get the first size of each of rank 0's routes but the smallest.
    pub fn thresholds(&mut self, peer: Endpoint) -> Vec<usize> {
        if self.index == 0 {
            let routes = self.routes(peer).unwrap().routes;
            let mut sizes: Vec<_> = routes.iter().map(|route| route.min_size).collect();
            sizes.retain(|&size| size > 0);
            sizes.sort_unstable();
            sizes.dedup();
            sizes.iter().for_each(|&size| self.tell_number(size as u64));
            self.tell_number(0);
            return sizes;
        }
        std::iter::from_fn(|| Some(self.hear_number() as usize).filter(|&size| size > 0)).collect()
    }

    /// The same for a few sizes that between them take every protocol, the largest last.
    pub fn sizes(&mut self, peer: Endpoint) -> Vec<usize> {
        let thresholds = self.thresholds(peer);
        let around = thresholds.iter().flat_map(|&size| [size - 1, size]);
        let largest = thresholds.last().unwrap() + 300_001;
        [0, 9].into_iter().chain(around).chain([largest]).collect()
    }

    /// Both ranks call it, and messages of every protocol, a put and a get go between them.
    pub fn exercise(&mut self, peer: Endpoint) {
        const SIZE: usize = 1 << 20;
        for size in self.sizes(peer).into_iter().chain([SIZE; 12]) {
            self.pass(peer, size as u64, size);
        }
        let (_, block) = self.expose(SIZE);
        let (key, mut room) = (self.key(peer), vec![0; SIZE]);
        let seed = self.index as u64;
        self.put(&key, key.address(), &pattern(seed, SIZE)).unwrap();
        self.flushed(peer).unwrap();
        self.get(&key, key.address(), &mut room).unwrap();
        same(&room, &pattern(seed, SIZE));
        self.barrier();
        same(&block.read(), &pattern(1 - seed, SIZE));
    }

    /// Registers a blank block, and gives its key to the other rank, which calls `key`.
    pub fn expose(&mut self, length: usize) -> (MemoryHandle, Block) {
        let (handle, block) = if self.memory == Memory::Allocated {
            let (handle, start) = self.allocate("host", None, length).unwrap();
            (handle, Block::on_host(start, length))
        } else {
            let block = self.block(length);
            (
                unsafe { self.register(block.start, length) }.unwrap(),
                block,
            )
        };
        let key = self.pack_key(handle).unwrap();
        self.tell(&key);
        (handle, block)
    }

    pub fn key(&mut self, peer: Endpoint) -> RemoteKey {
        let packed = self.hear();
        self.unpack_key(peer, &packed).unwrap()
    }

    pub fn flushed(&mut self, peer: Endpoint) -> memlane::Result<Completion> {
        let request = self.post_flush(peer)?;
        self.result(request)
    }
}
