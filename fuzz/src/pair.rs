//! Two real workers on the [`lane`](crate::lane), driven through the public API. Whatever they are
//! told, every request must end, and nothing may be written outside a buffer.

use std::time::Duration;

use memlane::{
    Atomic, AtomicOp, Buffer, Config, Context, Endpoint, Filter, MemoryHandle, RemoteKey, Request,
    Result, SendOptions, Worker,
};

use crate::guarded::Guarded;
use crate::input::Input;
use crate::lane::{LINKED, NETWORK, Network};
use crate::parsers::is_plain;

/// The length of the memory that each side registers.
const EXPOSED: usize = 16 << 10;
/// How many operations [`Side::act`] knows.
pub const OPERATIONS: u8 = 13;

thread_local! {
    static CONTEXT: Context = {
        let mut config = Config::new();
        config.link(LINKED).set("plugins", "bench").set("transports", "bench");
        config.set("net_devices", "").set("log", "off");
        config.set("unexpected_limit", "16k").set("eager_limit", "2k");
        Context::with_config(&config).unwrap()
    };
}

/// The worker comes first, so that it ends before its buffers do.
pub struct Side {
    pub worker: Worker,
    pub peer: Endpoint,
    /// For the other side's memory.
    pub key: Option<RemoteKey>,
    pub handle: MemoryHandle,
    requests: Vec<Request>,
    buffers: Vec<Guarded>,
    has_failed: bool,
}

pub struct Pair(pub [Side; 2]);

impl Pair {
    pub fn new(has_rdma: bool) -> Self {
        NETWORK.set(Network::default());
        NETWORK.with_borrow_mut(|network| network.has_rdma = has_rdma);
        let [one, other] = CONTEXT.with(|context| [(); 2].map(|()| context.worker().unwrap()));
        let addresses = [one.address().clone(), other.address().clone()];
        let sides = [(one, &addresses[1]), (other, &addresses[0])];
        let mut pair = Self(sides.map(|(mut worker, address)| {
            let mut exposed = Guarded::new(EXPOSED);
            worker.set_active_handler(0, |_, message| {
                std::hint::black_box((message.header().to_vec(), message.data().map(Vec::from)));
            });
            Side {
                peer: worker.connect(address).unwrap(),
                key: None,
                // SAFETY: the side keeps the buffer for longer than the worker.
                handle: unsafe { worker.register(exposed.start(), EXPOSED) }.unwrap(),
                worker,
                requests: Vec::new(),
                buffers: vec![exposed],
                has_failed: false,
            }
        }));
        for side in 0..2 {
            let key = pair.0[side ^ 1].packed_key();
            let side = &mut pair.0[side];
            side.key = Some(side.worker.unpack_key(side.peer, &key).unwrap());
        }
        pair
    }

    /// Lets the oldest frame through, after `change` has had it. False if there was none.
    pub fn deliver(&mut self, change: impl FnOnce(&mut Vec<u8>)) -> bool {
        let delivered = NETWORK.with_borrow_mut(|network| {
            let (end, mut frame) = network.in_flight.pop_front()?;
            frame.as_mut().map(change);
            network.ends[end].inbox.push_back(frame);
            Some(())
        });
        let count: usize = self.0.iter_mut().map(|side| side.worker.progress()).sum();
        delivered.is_some() || count > 0
    }

    /// Lets everything through, until the workers have no more to say.
    pub fn settle(&mut self) {
        let is_quiet = (0..10_000).any(|_| !self.deliver(|_| {}));
        assert!(is_quiet, "the workers talk for ever");
    }

    /// Closes the endpoints, and returns whether every operation had succeeded before that.
    pub fn finish(mut self) -> bool {
        self.settle();
        let mut all_went_well = true;
        for side in &mut self.0 {
            for request in std::mem::take(&mut side.requests) {
                match side.worker.test(request) {
                    Some(result) => _ = side.check(result),
                    None => side.requests.push(request),
                }
            }
            all_went_well &= side.requests.is_empty() && !side.has_failed;
        }
        for side in &mut self.0 {
            side.requests.extend(side.worker.force_close(side.peer));
        }
        self.settle();
        for side in &mut self.0 {
            for request in std::mem::take(&mut side.requests) {
                let result = side.worker.wait_timeout(request, Duration::from_secs(5));
                assert!(!side.worker.is_pending(request), "a request never ends");
                side.check(result);
            }
        }
        all_went_well
    }
}

impl Side {
    pub fn packed_key(&mut self) -> Vec<u8> {
        self.worker.pack_key(self.handle).unwrap()
    }

    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        self.has_failed |= result.is_err();
        result.map_err(|error| is_plain(error.message())).ok()
    }

    /// Starts one of the [`OPERATIONS`], with a length from `input`.
    pub fn act(&mut self, operation: u8, input: &mut Input<'_>) {
        let length = input.length() % (2 * EXPOSED);
        let mut memory = Guarded::new(length);
        let buffer = Buffer::new(memory.start(), length);
        self.buffers.push(memory);
        let (worker, peer) = (&mut self.worker, self.peer);
        let (options, add) = (SendOptions::new(), Atomic::u64(AtomicOp::Add, 1));
        // SAFETY: the side keeps the buffer for longer than the worker.
        let request = unsafe {
            match (operation % OPERATIONS, &self.key) {
                (0, _) => worker.routes(peer).map(|_| Request::done()),
                (1, _) => worker.post_send(peer, 7, buffer, options),
                (2, _) => worker.post_send(peer, 7, buffer, options.immediate(9).synchronous()),
                (3, _) => worker.post_receive(Filter::tag(7).source(peer), buffer),
                (4, _) => worker.post_active(peer, 0, b"header", buffer),
                (5, Some(key)) => worker.post_put(key, key.address(), buffer),
                (6, Some(key)) => worker.post_get(key, key.address(), buffer),
                (7, Some(key)) => worker.post_atomic(key, key.address(), add),
                (8, Some(key)) => worker.post_fetch_atomic(key, key.address(), add),
                (10, _) => worker.deregister(self.handle),
                (11, _) => worker.close(peer),
                (12, _) => match self.requests.last() {
                    Some(&last) => worker.cancel(last).map(|_| Request::done()),
                    None => Ok(Request::done()),
                },
                _ => worker.post_flush(peer),
            }
        };
        let request = self.check(request);
        self.requests.extend(request);
    }
}
